"""The conversations that a server keeps open, so that a request need not load their state."""

import threading
from collections import OrderedDict
from contextlib import suppress
from typing import Any, cast

from turnfold.conversation import conversation as library
from turnfold.conversation.context import log_of
from turnfold.conversation.conversation import Conversation
from turnfold.errors import NotFound
from turnfold.store.database import Database, Location, connect

MOST_OPEN = 64


class Opened:
    """One for each server, at `app.state.opened`. It is only a cache: others may use the store."""

    def __init__(self, store: Location | Database = None) -> None:
        self.database = connect(store)
        self._recent: OrderedDict[str, Conversation] = OrderedDict()
        self._lock = threading.Lock()

    def existing(self, name: str) -> Conversation:
        """The conversation of that name, or `NotFound`."""
        return self._cached(name) or self._keep(library.existing(name, self.database))

    def open(self, name: str, **settings: Any) -> Conversation:
        """As `turnfold.open`, with the settings that can be stored."""
        known = self._cached(name)
        if known and all(value is None for value in settings.values()):
            return known
        fresh = library.open(name, store=cast(Location, self.database), **settings)
        return known if known and log_of(known).id == log_of(fresh).id else self._keep(fresh)

    def _cached(self, name: str) -> Conversation | None:
        with self._lock:
            known = self._recent.get(name)
            if known is None:
                return None
            self._recent.move_to_end(name)
        with suppress(NotFound), log_of(known).reading():
            return known
        with self._lock:  # it has been deleted
            self._recent.pop(name, None)
        return None

    def _keep(self, conversation: Conversation) -> Conversation:
        with self._lock:
            self._recent[conversation.name] = conversation
            if len(self._recent) > MOST_OPEN:
                self._recent.popitem(last=False)
        return conversation
