"""One conversation's rows of events, as records. The most recent are kept in memory.

New events are `pending`, and are read from here like any other, until `append` writes them all.
"""

import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import ClauseElement, Integer, bindparam, func, select, update

from turnfold.errors import StoreError, TurnfoldError
from turnfold.events.core import Configured, Said
from turnfold.events.log import Event, Record, as_datetime
from turnfold.events.topics import event_type
from turnfold.events.users import UserSet
from turnfold.formats.call_ids import with_ids
from turnfold.formats.registry import parse
from turnfold.messages import Message
from turnfold.store import codec
from turnfold.store.database import Database
from turnfold.store.schema import IS_LIVE, blobs, conversations, events, inserting, matching, quotes

CACHED_RECORDS = 4_000
CACHED_BYTES = 32 * 1024 * 1024
_BYTES_PER_TOKEN = 4
_FEW = 32

_UPDATE = update(conversations).where(conversations.c.id == bindparam("conversation"))
_SET_HEAD = _UPDATE.values(head=bindparam("seq"), updated=bindparam("time"))
_SET_OWNER = _UPDATE.values(owner=bindparam("value"))
_SET_PROJECT = _UPDATE.values(project=bindparam("value"))
_ADD_EVENT = inserting(events)
_EVENT = select(events.c.time, events.c.body).where(*matching(events, "conversation", "seq"))
_ADD_BLOB = inserting(blobs)
_HAS_BLOB = select(blobs.c.digest).where(*matching(blobs, "conversation", "digest"))
_BLOB = _HAS_BLOB.with_only_columns(blobs.c.body)
_WHOSE = (
    select(conversations.c.owner, conversations.c.project)
    .where(conversations.c.id == bindparam("id"), IS_LIVE)
    .with_for_update(read=True, key_share=True)  # it cannot be erased until we have committed
)
_ADD_QUOTE = inserting(quotes)
_QUOTE = select(quotes.c.body).where(*matching(quotes, "conversation", "digest"))


class _Row(NamedTuple):
    seq: int
    time: int
    topic: str
    body: bytes
    key: bytes
    blobs: dict[bytes, bytes]
    copied: tuple[ClauseElement, str] | None
    """What the event says that the conversation's own row repeats."""
    quoting: Event | None
    """The event, if it may hold quotes, which are set aside when it is appended."""
    imported: bool


@functools.cache
def _queries(by_topic: bool, by_key: bool, reverse: bool) -> tuple[ClauseElement, ClauseElement]:
    """For a page of events, and for how many there are."""
    names = ["conversation", *["topic"] * by_topic, *["key"] * by_key]
    within = events.c.seq > bindparam("after"), events.c.seq <= bindparam("upto")
    count = select(func.count()).where(*matching(events, *names), *within)
    page = (
        count.with_only_columns(events.c.seq, events.c.time, events.c.topic, events.c.body)
        .order_by(events.c.seq.desc() if reverse else events.c.seq)
        .limit(bindparam("size", type_=Integer))
        .offset(bindparam("skip", type_=Integer))
    )
    return page, count


class Records:
    def __init__(self, database: Database, conversation: int, name: str) -> None:
        self._database = database
        self._conversation = conversation
        self._name = name
        self.mark = ""
        self.pending: list[_Row] = []
        self._last = 0, 0, b""
        self.holds_erased = False
        """Whether what is in memory has a quote that was erased before it could be stored."""
        self.cached: dict[int, Record] = {}
        self._sizes: dict[int, int] = {}
        self._cached_bytes = 0

    def run(self, statement: ClauseElement, **parameters: Any) -> list[Any]:
        return self._database.run(statement, conversation=self._conversation, **parameters)

    def forget(self) -> None:
        self.holds_erased = False
        self.cached.clear()
        self._sizes.clear()
        self._cached_bytes = 0

    def add(
        self,
        seq: int,
        time: int,
        event: Event,
        imported: bool = False,
        parsed: Message | None = None,
    ) -> Record:
        record = self._record(seq, time, event, parsed)
        shared: dict[bytes, bytes] = {}
        body = codec.encode(event, shared)
        copied = None
        if isinstance(event, UserSet):
            copied = _SET_OWNER, event.user
        elif isinstance(event, Configured) and event.project is not None:
            copied = _SET_PROJECT, event.project
        key = codec.to_key(event.key)
        quoting = event if codec.has_quotes(event) else None
        row = _Row(seq, time, event.topic(), body, key, shared, copied, quoting, imported)
        self.pending.append(row)
        self._remember(record, len(body) + sum(map(len, shared.values())))
        return record

    def append(self) -> None:
        """Write the pending events. They stay pending, since the commit may yet fail."""
        for seq, time, topic, body, key, shared, copied, quoting, imported in self.pending:
            if quoting:
                shared = {}
                body = codec.encode(quoting, shared, functools.partial(self._set_aside, imported))
            self._last = seq, time, body
            for digest, data in shared.items():
                if not self.run(_HAS_BLOB, digest=digest):
                    self.run(_ADD_BLOB, digest=digest, body=data)
            self.run(_ADD_EVENT, seq=seq, time=time, topic=topic, key=key, body=body)
            if copied:
                self.run(copied[0], value=copied[1])
        self.run(_SET_HEAD, seq=self.pending[-1].seq, time=self.pending[-1].time)

    def were_appended(self) -> bool:
        seq, time, body = self._last
        return self.run(_EVENT, seq=seq) == [(time, body)]

    def _set_aside(self, imported: bool, source: int, text: str) -> bytes | None:
        mine, theirs = (self._database.run(_WHOSE, id=id) for id in (self._conversation, source))
        # Only the same user's conversation can have been quoted. The rest just looks like it.
        if not mine or not mine[0][0] or (theirs != mine and (theirs or imported)):
            return None
        digest = os.urandom(12)  # a true digest would give away a short text once it is erased
        if theirs:
            self.run(_ADD_QUOTE, digest=digest, source=source, body=codec.encode(text))
        else:
            self.holds_erased = True
        return digest

    def _quote(self, digest: bytes) -> str:
        found = self.run(_QUOTE, digest=digest)
        return str(codec.decode(found[0][0], str)) if found else codec.ERASED

    def read(
        self, topic: str | None, key: str | None, after: int, upto: int, reverse: bool, skip: int
    ) -> Iterator[Record]:
        # The cache answers for as long as it has each event in turn, and enough of them match.
        passed = 0
        while after < upto and (record := self.cached.get(upto if reverse else after + 1)):
            if (passed := passed + 1) > _FEW or skip > _FEW:
                break
            after, upto = (after, upto - 1) if reverse else (after + 1, upto)
            if topic in (None, record.event.topic()) and key in (None, record.event.key):
                if not skip:
                    yield record
                passed, skip = 0, max(0, skip - 1)
        if after >= upto:
            return
        pending = self.pending
        first = pending[0].seq if pending else upto + 1
        places = range(max(0, after + 1 - first), min(len(pending), upto + 1 - first))
        indexed = None if key is None else codec.to_key(key)
        fresh = (
            row
            for row in map(pending.__getitem__, reversed(places) if reverse else places)
            if topic in (None, row.topic) and indexed in (None, row.key)
        )
        page, count = _queries(topic is not None, key is not None, reverse)
        where = {"topic": topic, "key": indexed, "after": after, "upto": min(upto, first - 1)}
        if not reverse:
            yield from self._stored(page, where, skip, reverse)
            if skip and places:
                skip -= self.run(count, **where)[0][0]
        for row in fresh:
            if (skip := skip - 1) < 0:
                yield self.cached.get(row.seq) or self._decode(
                    row.seq, row.time, row.topic, row.body, row.blobs
                )
        if reverse:
            yield from self._stored(page, where, max(0, skip), reverse)

    def _stored(
        self, page: ClauseElement, where: dict[str, Any], skip: int, reverse: bool
    ) -> Iterator[Record]:
        size = 8
        while where["after"] < where["upto"]:
            rows = self.run(page, size=size, skip=skip, **where)
            for seq, time, topic, body in rows:
                yield self.cached.get(seq) or self._decode(seq, time, topic, body, {})
            if len(rows) < size:
                return
            where = where | ({"upto": rows[-1][0] - 1} if reverse else {"after": rows[-1][0]})
            size, skip = min(size * 4, 256), 0

    def _decode(
        self, seq: int, time: int, topic: str, body: bytes, at_hand: dict[bytes, bytes]
    ) -> Record:
        sizes = []

        def blob(digest: bytes) -> bytes:
            data: bytes = at_hand.get(digest) or self.run(_BLOB, digest=digest)[0][0]
            sizes.append(len(data))
            return data

        try:
            record = self._record(
                seq, time, codec.decode(body, event_type(topic), blob, self._quote)
            )
        except StoreError:
            raise
        except (*codec.DAMAGE, OverflowError, TurnfoldError) as error:
            raise codec.Damaged(
                f"Event {seq} of '{self._name}' is damaged, or from a newer turnfold ({error}). "
                "Upgrade turnfold, or restore the store from a backup."
            ) from error
        self._remember(record, len(body) + sum(sizes))
        return record

    def _record(self, seq: int, time: int, event: Event, parsed: Message | None = None) -> Record:
        if not isinstance(event, Said):
            return Record(seq, time, event)
        message = replace(
            with_ids(parsed or parse(event.original, event.format), event.ids),
            ref=f"{self.mark}{seq}",
            context=event.context,
            timestamp=as_datetime(time),
            response=event.response,
            declared=event.declared,
        )
        return Record(seq, time, event, message)

    def _remember(self, record: Record, stored: int) -> None:
        size = stored  # which is deflated, and may be a thousandth of what memory holds
        if isinstance(record.event, Said):
            size = max(size, _BYTES_PER_TOKEN * sum(record.event.tokens))
        self.cached[record.seq], self._sizes[record.seq] = record, size
        self._cached_bytes += size
        if len(self.cached) > CACHED_RECORDS or self._cached_bytes > CACHED_BYTES:
            for seq in list(self.cached)[: (len(self.cached) + 2) // 4]:
                del self.cached[seq]
                self._cached_bytes -= self._sizes.pop(seq)
