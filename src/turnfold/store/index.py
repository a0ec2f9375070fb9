"""A conversation's search index: plain rows, so that both engines rank alike.

It is a cache of the log, brought up to date when a search is made, so appending pays nothing.
Messages are gathered in memory until they fill a segment, which is then stored and never changed.
A segment's terms are spread over a few rows, so that a query reads only a small share of it.
"""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

import msgspec
from msgspec import Struct
from sqlalchemy import bindparam, delete, select

from turnfold.errors import StoreError
from turnfold.events.log import Record
from turnfold.messages import READING_TOOLS, Message, ToolCall, ToolResult, text_of_all
from turnfold.store import codec
from turnfold.store.journal import Journal
from turnfold.store.schema import inserting, matching, segments
from turnfold.terms import count_terms

VERSION = 1
SEGMENT_POSTINGS = 40_000
ROLES = ("user", "assistant", "tool", "system")
_SHARDS = 8
_CONTENTS = -1  # the shard that lists a segment's messages
_MOST_TIMES = 4
_BATCH = 200

_THIS = matching(segments, "conversation", "version", "shard")
_SHARD = (
    select(segments.c.upto, segments.c.body)
    .where(*_THIS, segments.c.upto > bindparam("after"), segments.c.upto <= bindparam("upto"))
    .order_by(segments.c.upto)
)
_ADD = inserting(segments)
_OF_CONVERSATION = delete(segments).where(*matching(segments, "conversation"))
_DROP_OLD = _OF_CONVERSATION.where(segments.c.version < bindparam("version"))

Postings = list[int]
"""For each message that has a term: its distance from the last, and how many times it has it."""


class Contents(Struct, array_like=True):
    gaps: list[int] = []
    """Each message's `seq`, less that of the one before."""
    lengths: list[int] = []
    roles: list[int] = []
    own_calls: list[str] = []
    """The recalls and searches that await their answers, which only repeat other messages."""


class Index:
    """Use it inside a block of the log, but for `update`."""

    def __init__(self, log: Journal) -> None:
        self._log = log
        self._clear()

    def _clear(self) -> None:
        self._rollbacks = self._log.rollbacks
        self.seqs: list[int] = []
        self.lengths: list[int] = []
        self.roles: list[int] = []
        self._starts: dict[int, int] = {}  # by a stored segment's `upto`, its first message's place
        self._stored = 0
        self._begin_segment(0, [])

    def _begin_segment(self, after: int, own_calls: list[str]) -> None:
        self._stored = self._upto = after
        self._start, self._size = len(self.seqs), 0
        self._own_calls = own_calls
        self._postings: dict[str, Postings] = {}
        self._last: dict[str, int] = {}

    def update(self) -> None:
        """Take in what is new, a little at a time, so that writers are never kept waiting long."""
        while True:
            with self._log.reading():
                try:
                    if self._update_some():
                        return
                except BaseException:
                    self._clear()
                    raise

    def postings(self, terms: list[str]) -> dict[str, list[tuple[int, int]]]:
        """For each term, the place of each message that has it, and how many times."""
        found: dict[str, list[tuple[int, int]]] = {term: [] for term in terms}
        for shard in set(map(_shard_of, terms)):
            wanted = [term for term in terms if _shard_of(term) == shard]
            rows = self._read(shard, 0, self._stored) if self._stored else []
            for upto, body in rows:
                held = codec.decode(body, dict[str, msgspec.Raw])
                for term in filter(held.__contains__, wanted):
                    found[term] += _expand(msgspec.msgpack.decode(held[term]), self._starts[upto])
        for term in terms:
            found[term] += _expand(self._postings.get(term, []), self._start)
        return found

    def discard(self) -> None:
        """Throw the index away. The next update makes it anew."""
        with self._log.writing():
            self._log.run(_OF_CONVERSATION)
            self._clear()

    def _read(self, shard: int, after: int, upto: int) -> list[tuple[int, bytes]]:
        return self._log.run(_SHARD, version=VERSION, shard=shard, after=after, upto=upto)

    def _update_some(self) -> bool:
        log = self._log
        if self._rollbacks != log.rollbacks:
            self._clear()
        if self._upto == log.head:
            return True
        for upto, body in self._read(_CONTENTS, self._stored, log.head):
            self._load(upto, codec.decode(body, Contents))
        upto = min(log.head, self._upto + _BATCH)
        for record in log.read(None, after=self._upto, upto=upto):
            if record.message and record.event.topic() == "message":
                self._add(record, record.message)
                if self._size >= SEGMENT_POSTINGS and self._store(record.seq):
                    return False
        self._upto = upto
        return upto == log.head

    def _load(self, upto: int, contents: Contents) -> None:
        """Put a stored segment in the place of the one being gathered, which is its start."""
        self.seqs[self._start :] = accumulate(contents.gaps)
        self.lengths[self._start :] = contents.lengths
        self.roles[self._start :] = contents.roles
        self._starts[upto] = self._start
        self._begin_segment(upto, contents.own_calls)

    def _add(self, record: Record, message: Message) -> None:
        counts = count_terms(self._text_of(message))
        if not counts:
            return
        place = len(self.seqs) - self._start
        self.seqs.append(record.seq)
        self.lengths.append(counts.total())
        self.roles.append(ROLES.index("tool" if message.tool_results else message.role))
        self._size += len(counts)
        postings, last = self._postings, self._last
        for term, times in counts.items():
            posting = (place - last.get(term, 0)) * _MOST_TIMES + min(times, _MOST_TIMES) - 1
            postings.setdefault(term, []).append(posting)
            last[term] = place

    def _text_of(self, message: Message) -> str:
        kept = []
        for part in message.parts:
            if isinstance(part, ToolCall) and part.name.endswith(READING_TOOLS):
                self._own_calls = [*self._own_calls[-1_000:], part.id]
            elif isinstance(part, ToolResult) and part.call_id in self._own_calls:
                self._own_calls.remove(part.call_id)
            else:
                kept.append(part)
        return text_of_all(kept)

    def _store(self, upto: int) -> bool:
        seqs = self.seqs[self._start :]
        gaps = [seq - before for before, seq in zip([0, *seqs], seqs, strict=False)]
        contents = Contents(
            gaps, self.lengths[self._start :], self.roles[self._start :], self._own_calls
        )
        shards: list[dict[str, Postings]] = [{} for _ in range(_SHARDS)]
        for term in sorted(self._postings):
            shards[_shard_of(term)][term] = self._postings[term]
        rows = {_CONTENTS: codec.encode(contents), **dict(enumerate(map(codec.encode, shards)))}
        log = self._log
        with suppress(StoreError):  # with a full disk, say, it just stays in memory
            with log.writing():
                if self._rollbacks == log.rollbacks and not self._read(
                    _CONTENTS, self._stored, log.head
                ):
                    log.run(_DROP_OLD, version=VERSION)
                    for shard, body in rows.items():
                        log.run(_ADD, version=VERSION, shard=shard, upto=upto, body=body)
            self._upto = upto - 1  # the next round loads it, or the one that another has stored
            return True
        self._size = 0
        return False


def _shard_of(term: str) -> int:
    return zlib.crc32(codec.to_bytes(term)) % _SHARDS


def _expand(postings: Postings, place: int) -> Iterator[tuple[int, int]]:
    for posting in postings:
        gap, times = divmod(posting, _MOST_TIMES)
        place += gap
        yield place, times + 1
