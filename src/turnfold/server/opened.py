"""The conversations that a server keeps open, so that a request need not load their state."""

import copy
import threading
from collections import OrderedDict
from contextlib import suppress
from typing import Any, cast

from starlette.requests import HTTPConnection

from turnfold.conversation import conversation as library
from turnfold.conversation.conversation import Conversation
from turnfold.conversation.port import Port
from turnfold.errors import NotFound, WrongUser
from turnfold.projects import list_projects
from turnfold.projects.items import ProjectSummary
from turnfold.store.database import Database, Location, connect

USER_HEADER, PROJECT_HEADER = "X-Turnfold-User", "X-Turnfold-Project"
MOST_OPEN = 64
WAIT_SECONDS = 5
"""How long a request waits for other writers before it is refused."""


class Opened:
    """One for each server, at `app.state.opened`. It is only a cache: others may use the store."""

    def __init__(self, store: Location | Database = None) -> None:
        self.database = connect(store)
        self.database.limit_waiting(WAIT_SECONDS)
        self.user: str | None = None
        self.project: str | None = None
        self._recent: OrderedDict[str, Conversation] = OrderedDict()
        self._lock = threading.Lock()

    def for_request(self, request: HTTPConnection) -> "Opened":
        """The same cache, held to the user and the project that the request's headers name."""
        held = copy.copy(self)
        held.user, held.project = (
            name and name.encode("latin-1").decode(errors="replace")
            for name in map(request.headers.get, (USER_HEADER, PROJECT_HEADER))
        )
        return held

    def require_project(self, project: str) -> str:
        if self.project not in (None, project):
            raise WrongUser("The request's header names another project.")
        return project

    def projects(self) -> list[ProjectSummary]:
        found = list_projects(store=self.database)
        return [each for each in found if self.project in (None, each.project_id)]

    def whose(self, user: str | None, project: str | None = None) -> dict[str, Any]:
        """Filters for a list of conversations, in which the headers have the last word."""
        return {
            "user": user if self.user is None else self.user,
            "project": project if self.project is None else self.project,
        }

    def existing(self, name: str) -> Conversation:
        """The conversation of that name, or `NotFound`."""
        found = self._cached(name) or self._keep(library.existing(name, self.database))
        if self.user is not None or self.project is not None:
            theirs = {"user": found.user_id, "project": found.project}
            if (ours := self.whose(**theirs)) != theirs:
                library.require_user(found, **ours)
                raise NotFound(f"This user has no conversation named '{name}'.")
        return found

    def open(self, name: str, **settings: Any) -> Conversation:
        """As `turnfold.open`, with the settings that can be stored."""
        if self.project is not None:  # with no user named, the library would move it to the project
            with suppress(NotFound):
                self.existing(name)
        for key, value in (("user", self.user), ("project", self.project)):
            if value is not None and settings.get(key) not in (None, value):
                raise WrongUser(f"The request's header and its body do not name the same {key}.")
            settings[key] = settings.get(key) if value is None else value
        known = self._cached(name)
        if known and all(value is None for value in settings.values()):
            return known
        fresh = library.open(name, store=cast(Location, self.database), **settings)
        return known if known and Port(known).exists else self._keep(fresh)

    def _cached(self, name: str) -> Conversation | None:
        with self._lock:
            known = self._recent.get(name)
            if known is None:
                return None
            self._recent.move_to_end(name)
        if Port(known).exists:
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
