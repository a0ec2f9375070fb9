"""The views of one log that are in memory: kept up to date, and snapshotted now and then."""

import heapq
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from sqlalchemy import bindparam, delete, func, select

from turnfold.events.log import Log, Record, V, View
from turnfold.store import codec
from turnfold.store.schema import inserting, matching, snapshots

SNAPSHOT_EVERY = 200

_THE_VIEW = matching(snapshots, "conversation", "view", "key")
_SNAPSHOT = (
    select(snapshots.c.seq, snapshots.c.body)
    .where(*_THE_VIEW, *matching(snapshots, "version"), snapshots.c.seq <= bindparam("head"))
    .order_by(snapshots.c.seq.desc())
    .limit(1)
)
# The one before stays, for a reader who has not yet caught up with the new one.
_NEWEST = select(func.max(snapshots.c.seq)).where(*_THE_VIEW).correlate(None)
_DROP_OLDER = delete(snapshots).where(*_THE_VIEW, snapshots.c.seq < _NEWEST.scalar_subquery())
_ADD = inserting(snapshots)


class Views:
    """It is false while none is loaded. `run` runs a statement on the log's conversation."""

    def __init__(self, run: Callable[..., list[Any]]) -> None:
        self._run = run
        self._loaded: dict[tuple[type[View], str], View] = {}
        self._followers: dict[tuple[str, str | None], list[View]] = {}
        self._used: set[tuple[type[View], str]] = set()
        self._unsaved = 0
        """The most events that loading a view would now have to read."""

    def __bool__(self) -> bool:
        return bool(self._loaded)

    def get(self, log: Log, kind: type[V], key: str) -> V:
        self._used.add((kind, key))
        view = self._loaded.get((kind, key))
        if view is None:
            view = self._loaded[kind, key] = self._load(log, kind, key)
            for followed in view.follows():
                self._followers.setdefault(followed, []).append(view)
        return cast(V, view)

    def apply(self, record: Record, log: Log) -> None:
        self._unsaved += 1
        topic = record.event.topic()
        for followed in ((topic, record.event.key), (topic, None)):
            for view in self._followers.get(followed, ()):
                view.apply(record, log)

    def save_if_due(self, head: int) -> None:
        """Save every loaded view, and unload those that have lain idle since the last time."""
        if self._unsaved < SNAPSHOT_EVERY:
            return
        for (kind, key), view in list(self._loaded.items()):
            names = _names(kind, key)
            self._run(_DROP_OLDER, **names)
            self._run(_ADD, seq=head, body=codec.encode(view), **names)
            if (kind, key) not in self._used:
                self._unload(kind, key)
        self._used.clear()
        self._unsaved = 0

    def _load(self, log: Log, kind: type[V], key: str) -> V:
        view, seq = kind(key=key), 0
        for at, body in self._run(_SNAPSHOT, head=log.head, **_names(kind, key)):
            with suppress(*codec.DAMAGE):  # only a cache: the log is read from its start instead
                view, seq = codec.decode(body, kind), at
        followed = list(view.follows())
        streams = [log.read(topic, its_key, after=seq) for topic, its_key in followed]
        replayed = 0
        for record in heapq.merge(*streams, key=lambda record: record.seq):
            view.apply(record, log)
            replayed += 1
        scanned = any(its_key is None for _, its_key in followed)
        self._unsaved = max(self._unsaved, log.head - seq if scanned else replayed)
        return view

    def _unload(self, kind: type[View], key: str) -> None:
        view = self._loaded.pop((kind, key))
        for followed in view.follows():
            if others := [other for other in self._followers.pop(followed) if other is not view]:
                self._followers[followed] = others


def _names(kind: type[View], key: str) -> dict[str, Any]:
    """A snapshot goes by its class's name, which no two views share, wherever they are defined."""
    return {"view": kind.__name__, "key": codec.to_key(key), "version": kind.version}
