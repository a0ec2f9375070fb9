"""One conversation's rows of events, as records. The most recent are kept in memory."""

import functools
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace
from sqlalchemy import ClauseElement, Integer, bindparam, select

from turnfold.errors import StoreError, TurnfoldError
from turnfold.events.core import Said
from turnfold.events.log import Event, Record, as_datetime
from turnfold.events.topics import event_type
from turnfold.formats.naming import with_ids
from turnfold.formats.parsing import parse
from turnfold.store import codec
from turnfold.store.database import Database
from turnfold.store.schema import blobs, conversations, events, inserting, matching

CACHED_RECORDS = 4_000
CACHED_BYTES = 32 * 1024 * 1024
_BYTES_PER_TOKEN = 4
_FEW = 32

LOCK = (
    select(conversations.c.id)
    .where(conversations.c.id == bindparam("conversation"))
    .with_for_update(key_share=True)  # FOR NO KEY UPDATE: it shuts out writers only
)
_ADD_EVENT = inserting(events)
_EVENT = select(events.c.time, events.c.body).where(*matching(events, "conversation", "seq"))
_ADD_BLOB = inserting(blobs)
_HAS_BLOB = select(blobs.c.digest).where(*matching(blobs, "conversation", "digest"))
_BLOB = _HAS_BLOB.with_only_columns(blobs.c.body)


@functools.cache
def _page(by_topic: bool, by_key: bool, reverse: bool) -> ClauseElement:
    names = ["conversation", *["topic"] * by_topic, *["key"] * by_key]
    return (
        select(events.c.seq, events.c.time, events.c.topic, events.c.body)
        .where(*matching(events, *names))
        .where(events.c.seq > bindparam("after"), events.c.seq <= bindparam("upto"))
        .order_by(events.c.seq.desc() if reverse else events.c.seq)
        .limit(bindparam("size", type_=Integer))
        .offset(bindparam("skip", type_=Integer))
    )


class Records:
    def __init__(self, database: Database, conversation: int, name: str) -> None:
        self._database = database
        self._conversation = conversation
        self._name = name
        self.mark = ""
        self.cached: dict[int, Record] = {}
        self._sizes: dict[int, int] = {}
        self._cached_bytes = 0

    def run(self, statement: ClauseElement, **parameters: Any) -> list[Any]:
        return self._database.run(statement, conversation=self._conversation, **parameters)

    def forget(self) -> None:
        self.cached.clear()
        self._sizes.clear()
        self._cached_bytes = 0

    def add(self, seq: int, time: int, event: Event) -> Record:
        record = self._record(seq, time, event)
        shared: dict[bytes, bytes] = {}
        body = codec.encode(event, shared)
        for digest, data in shared.items():
            if not self.run(_HAS_BLOB, digest=digest):
                self.run(_ADD_BLOB, digest=digest, body=data)
        key = codec.to_key(event.key)
        self.run(_ADD_EVENT, seq=seq, time=time, topic=event.topic(), key=key, body=body)
        self._database.link.receipt = functools.partial(self._holds, seq, time, body)
        self._remember(record, len(body) + sum(map(len, shared.values())))
        return record

    def read(
        self, topic: str | None, key: str | None, after: int, upto: int, reverse: bool, skip: int
    ) -> Iterator[Record]:
        if upto - after <= _FEW:
            seqs = range(upto, after, -1) if reverse else range(after + 1, upto + 1)
            found = [self.cached[seq] for seq in seqs if seq in self.cached]
            if len(found) == len(seqs):
                found = [r for r in found if topic is None or r.event.topic() == topic]
                yield from [r for r in found if key is None or r.event.key == key][skip:]
                return
        statement = _page(topic is not None, key is not None, reverse)
        where, size = {"topic": topic, "key": codec.to_key(key or "")}, 8
        while after < upto:
            rows = self.run(statement, after=after, upto=upto, size=size, skip=skip, **where)
            for row in rows:
                yield self.cached.get(row[0]) or self._decode(*row)
            if len(rows) < size:
                return
            after, upto = (after, rows[-1][0] - 1) if reverse else (rows[-1][0], upto)
            size, skip = min(size * 4, 256), 0

    def _holds(self, seq: int, time: int, body: bytes) -> bool:
        self.run(LOCK)  # waits for a commit that is still under way
        return self.run(_EVENT, seq=seq) == [(time, body)]

    def _decode(self, seq: int, time: int, topic: str, body: bytes) -> Record:
        sizes = []

        def blob(digest: bytes) -> bytes:
            data: bytes = self.run(_BLOB, digest=digest)[0][0]
            sizes.append(len(data))
            return data

        try:
            record = self._record(seq, time, codec.decode(body, event_type(topic), blob))
        except StoreError:
            raise
        except (*codec.DAMAGE, OverflowError, TurnfoldError) as error:
            raise StoreError(
                f"Event {seq} of '{self._name}' is damaged, or from a newer turnfold ({error}). "
                "Upgrade turnfold, or restore the store from a backup."
            ) from error
        self._remember(record, len(body) + sum(sizes))
        return record

    def _record(self, seq: int, time: int, event: Event) -> Record:
        if not isinstance(event, Said):
            return Record(seq, time, event)
        message = replace(
            with_ids(parse(event.original, event.format), event.ids),
            ref=f"{self.mark}{seq}",
            context=event.context,
            timestamp=as_datetime(time),
            response=event.response,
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
