"""The search index: plain rows, so that both engines rank alike.

An index covers some *streams* of texts: one conversation, all of a user's, or a project's items.
It is a cache, and catches up with its streams before each search. Texts are gathered in memory
until they fill a segment, which is then stored and never changed. A segment's terms are spread
over several rows, so that a query reads only a small share of it.
"""

import copy
import functools
import operator
import threading
import time
import zlib
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Struct
from sqlalchemy import delete, select

from turnfold.errors import StoreError
from turnfold.events.log import Record
from turnfold.messages import READING_TOOLS, Message, ToolCall, ToolResult, text_of_all
from turnfold.store import codec
from turnfold.store.database import Database
from turnfold.store.journal import Journal
from turnfold.store.projects import ProjectRows, Row
from turnfold.store.records import Records
from turnfold.store.schema import IS_LIVE, conversations, inserting, matching, segments
from turnfold.terms import count_terms

VERSION = 2
SEGMENT_POSTINGS = 40_000
ROLES = ("user", "assistant", "tool", "system", "project")
MOST_TIMES = 4
"""A posting is a text's place times this, plus how often the text has the term, less one."""
KEPT_IN_MEMORY = 64
"""How many users' and projects' indexes a process keeps."""
_SHARDS = 32
_CONTENTS = -1  # the shard that lists a segment's texts
_KEPT_SHARDS = 128

_SCOPE = matching(segments, "conversation", "scope")
_SHARD = (*_SCOPE, *matching(segments, "version", "shard"))
_NUMBERS = select(segments.c.number).where(*_SHARD).order_by(segments.c.number)
_BODY = select(segments.c.body).where(*_SHARD, *matching(segments, "number"))
_ADD = inserting(segments)
_DROP = delete(segments).where(*_SCOPE)
_HEADS = select(conversations.c.id, conversations.c.head).order_by(conversations.c.id)
_OF_USER = _HEADS.where(*matching(conversations, "owner", "project"))
_LOCK_USER = _OF_USER.with_for_update(key_share=True)
_LOCK_ONE = _HEADS.where(*matching(conversations, "id"), IS_LIVE).with_for_update(key_share=True)


class Contents(Struct, array_like=True):
    """A segment's texts, and how far each stream has been read by its end."""

    streams: list[int]
    gaps: list[int]
    """Each text's `seq`, less that of the one before."""
    lengths: list[int]
    roles: list[int]
    read: dict[int, int]
    own_calls: list[str]
    """The recalls and searches that await their answers, which only repeat other messages."""


class Texts:
    """What is known of each indexed text. The arrays go by its place."""

    def __init__(self) -> None:
        self.streams, self.seqs, self.lengths, self.roles = (array("q") for _ in range(4))
        self._counts, self._totals = [0] * len(ROLES), [0] * len(ROLES)

    def __len__(self) -> int:
        return len(self.seqs)

    def add(self, stream: int, seq: int, length: int, role: int) -> None:
        self.streams.append(stream)
        self.seqs.append(seq)
        self.lengths.append(length)
        self.roles.append(role)
        self._counts[role] += 1
        self._totals[role] += length

    def usual_lengths(self) -> list[float]:
        """By role."""
        return [total / max(1, n) for total, n in zip(self._totals, self._counts, strict=True)]


class Matches(Struct):
    """What an index has for a query, and how many of its texts were searched."""

    postings: dict[str, list[int]]
    count: int
    texts: Texts
    usual_lengths: list[float]


class Index(ABC):
    scope = ""
    """What its stored segments go by. An index with none is kept in memory only."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.RLock()
        self._heads: dict[int, int] = {}
        self._clear()

    @abstractmethod
    def heads(self, lock: bool = False) -> dict[int, int]:
        """How far each stream now goes. With `lock`, none can be erased in this transaction."""

    @abstractmethod
    def texts(self, stream: int, after: int, upto: int) -> Iterator[tuple[int, str, str]]:
        """The `seq`, role and text of what a stream has to index."""

    @abstractmethod
    def fetch(self, stream: int, seq: int) -> tuple[str, Record | Row] | None:
        """A text with what it is of, unless that has just gone."""

    def matches(self, terms: list[str], newest_segments: int | None, but: int | None) -> Matches:
        try:
            return self._matches(terms, newest_segments, but)
        except codec.DAMAGE:  # or the segments were dropped under us, to erase a conversation
            with suppress(StoreError):
                self._run(_DROP)
            with self._lock:
                self._clear()
            return self._matches(terms, newest_segments, but)

    def update(self) -> None:
        # Our lock is let go for storing, since a writer may be waiting for it.
        may_store = bool(self.scope) and not self._database.in_transaction
        while rows := self._gather(may_store):
            may_store = self._store(*rows)

    def _matches(self, terms: list[str], newest_segments: int | None, but: int | None) -> Matches:
        self.update()
        with self._lock:
            numbers = list(self._starts)[-(newest_segments or 0) :]
            found: dict[str, list[int]] = {term: [] for term in terms}
            for term, postings in found.items():
                for number in numbers:
                    if raw := self._shard(number, _shard_of(term)).get(term):
                        postings += accumulate(msgspec.msgpack.decode(raw))
                postings += self._postings.get(term, ())
            count = len(self._texts) - (self._starts[numbers[0]] if numbers else 0)
            if unwanted := self._read.keys() - (self._heads.keys() - {but}):
                streams = self._texts.streams
                count -= streams.count(but) if but in unwanted else 0
                for postings in found.values():
                    postings[:] = (p for p in postings if streams[p // MOST_TIMES] not in unwanted)
            return Matches(found, count, self._texts, self._texts.usual_lengths())

    def _clear(self) -> None:
        self._stored = Texts()
        self._starts: dict[int, int] = {}  # by a stored segment's number, its first text's place
        self._shard = functools.lru_cache(_KEPT_SHARDS)(self._read_shard)
        self._read_when_stored: dict[int, int] = {}
        self._begin_segment([])

    def _begin_segment(self, own_calls: list[str]) -> None:
        # A copy, also since another thread may be ranking from the one before.
        self._texts, self._size = copy.deepcopy(self._stored), 0
        self._read = dict(self._read_when_stored)
        self._own_calls = own_calls
        self._postings: defaultdict[str, list[int]] = defaultdict(list)

    def _gather(self, may_store: bool) -> tuple[list[int], set[int], dict[int, bytes]] | None:
        """Take in what is new. It stops at a full segment, and gives what `_store` needs."""
        with self._lock:
            try:
                self._heads = self.heads()
                self._follow_stored()
                for stream, head in self._heads.items():
                    if (after := self._read.get(stream, 0)) >= head:
                        continue
                    for seq, role, text in self.texts(stream, after, head):
                        self._add(stream, seq, role, text)
                        if may_store and self._size >= SEGMENT_POSTINGS:
                            self._read[stream] = seq
                            return list(self._starts), set(self._read), self._rows()
                    self._read[stream] = head
                return None
            except BaseException:
                self._clear()
                raise

    def _follow_stored(self) -> None:
        """Load the segments that anybody has stored, and forget streams that are gone."""
        stored, known = self._numbers(), list(self._starts)
        gone = sum(self._heads.get(stream, 0) < seq for stream, seq in self._read.items())
        # A text that is gone is never found. But it must not be stored, nor take up much memory.
        if stored[: len(known)] != known or gone > (0 if self.scope else len(self._heads)):
            self._clear()
        contents = None
        for number in stored[len(self._starts) :]:
            body = self._run(_BODY, shard=_CONTENTS, number=number)[0][0]
            contents = codec.decode(body, Contents)
            self._starts[number] = len(self._stored)
            columns = contents.streams, accumulate(contents.gaps), contents.lengths, contents.roles
            for text in zip(*columns, strict=True):
                self._stored.add(*text)
            self._read_when_stored |= contents.read
        if contents:
            self._begin_segment(contents.own_calls)

    def _add(self, stream: int, seq: int, role: str, text: str) -> None:
        if not (counts := count_terms(text)):
            return
        postings, base = self._postings, len(self._texts) * MOST_TIMES - 1
        for term, times in counts.items():
            postings[term].append(base + (times if times < MOST_TIMES else MOST_TIMES))
        self._texts.add(stream, seq, counts.total(), ROLES.index(role))
        self._size += len(counts)

    def _said(self, stream: int, records: Iterator[Record]) -> Iterator[tuple[int, str, str]]:
        for record in (record for record in records if record.event.topic() == "message"):
            message, kept = cast(Message, record.message), []
            for part in message.parts:
                if isinstance(part, ToolCall) and part.name.endswith(READING_TOOLS):
                    self._own_calls = [*self._own_calls[-1_000:], f"{stream} {part.id}"]
                elif isinstance(part, ToolResult) and f"{stream} {part.call_id}" in self._own_calls:
                    self._own_calls.remove(f"{stream} {part.call_id}")
                else:
                    kept.append(part)
            role = "tool" if message.tool_results else message.role
            yield record.seq, role, codec.without_quotes(text_of_all(kept))

    def _rows(self) -> dict[int, bytes]:
        columns = self._texts.streams, self._texts.seqs, self._texts.lengths, self._texts.roles
        streams, seqs, lengths, roles = (each[len(self._stored) :].tolist() for each in columns)
        read = dict(self._read.items() - self._read_when_stored.items())
        contents = Contents(streams, _gaps(seqs), lengths, roles, read, self._own_calls)
        shards: list[dict[str, list[int]]] = [{} for _ in range(_SHARDS)]
        for term, postings in sorted(self._postings.items()):
            shards[_shard_of(term)][term] = _gaps(postings)
        return {_CONTENTS: codec.encode(contents), **dict(enumerate(map(codec.encode, shards)))}

    def _store(self, follows: list[int], streams: set[int], rows: dict[int, bytes]) -> bool:
        """Whether to go on storing. The next round loads this segment, or one that beat it."""
        number = max([time.time_ns(), *follows]) + 1
        # With a full disk, say, it just stays in memory.
        with suppress(StoreError), self._database.session(write=True, flush=False):
            if streams <= self.heads(lock=True).keys() and self._numbers() == follows:
                if not follows:
                    self._run(_DROP)  # those of an older version
                for shard, body in rows.items():
                    self._run(_ADD, shard=shard, number=number, body=body)
            return self._numbers() != follows
        return False

    def _numbers(self) -> list[int]:
        return [number for (number,) in self._run(_NUMBERS, shard=_CONTENTS)] if self.scope else []

    def _read_shard(self, number: int, shard: int) -> dict[str, msgspec.Raw]:
        body = self._run(_BODY, shard=shard, number=number)[0][0]
        return cast(dict[str, msgspec.Raw], codec.decode(body, dict[str, msgspec.Raw]))

    def _run(self, statement: Any, **parameters: Any) -> list[Any]:
        """Segments are stored with the oldest conversation that they cover."""
        where = {"conversation": min(self._heads, default=0), "scope": self.scope}
        return self._database.run(statement, version=VERSION, **where, **parameters)


class ConversationIndex(Index):
    """Use it inside a block of the log."""

    scope = "conversation"

    def __init__(self, log: Journal) -> None:
        super().__init__(log.database)
        self._log, self._rollbacks = log, log.rollbacks

    def heads(self, lock: bool = False) -> dict[int, int]:
        if lock:
            return dict(self._database.run(_LOCK_ONE, id=self._log.id))
        if self._rollbacks != self._log.rollbacks:
            self._rollbacks = self._log.rollbacks
            self._clear()
        return {self._log.id: self._log.head}

    def texts(self, stream: int, after: int, upto: int) -> Iterator[tuple[int, str, str]]:
        return self._said(stream, self._log.read(None, after=after, upto=upto))

    def fetch(self, stream: int, seq: int) -> tuple[str, Record]:
        record = self._log.get(seq)
        return cast(Message, record.message).text, record


class UserIndex(Index):
    """A user's conversations in one project. A stream is a conversation's id."""

    scope = "user"

    def __init__(self, database: Database, user: str, project: str) -> None:
        super().__init__(database)
        self._whose = {"owner": user, "project": project}

    def heads(self, lock: bool = False) -> dict[int, int]:
        return dict(self._database.run(_LOCK_USER if lock else _OF_USER, **self._whose))

    def texts(self, stream: int, after: int, upto: int) -> Iterator[tuple[int, str, str]]:
        return self._said(stream, self._records(stream, after, upto))

    def fetch(self, stream: int, seq: int) -> tuple[str, Record] | None:
        record = next(self._records(stream, seq - 1, seq), None)
        return (record.message.text, record) if record and record.message else None

    def _records(self, stream: int, after: int, upto: int) -> Iterator[Record]:
        # One conversation that is damaged, or being erased, must not stop the user's others.
        with suppress(codec.Damaged):
            records = Records(self._database, stream, f"#{stream}")
            yield from records.read(None, None, after, upto, False, 0)


class ProjectIndex(Index):
    """Each version of an item is a stream of one text, whose first line is the item's name."""

    def __init__(self, database: Database, project: str) -> None:
        super().__init__(database)
        self._rows_of = ProjectRows(database, project)
        self._items: dict[int, Row] = {}

    def heads(self, lock: bool = False) -> dict[int, int]:
        self._items = {hash((row.created, row.revision)): row for row in self._rows_of.listing()[1]}
        return dict.fromkeys(self._items, 1)

    def texts(self, stream: int, after: int, upto: int) -> Iterator[tuple[int, str, str]]:
        if found := self.fetch(stream, 1):
            yield 1, "project", found[0]

    def fetch(self, stream: int, seq: int) -> tuple[str, Row] | None:
        listed = self._items.get(stream)
        if found := listed and self._rows_of.find(listed.id):
            return f"{' '.join(found[0].name.split())}\n{found[1] or ''}", found[0]
        return None


Shared = TypeVar("Shared", bound=Index)


def shared(kind: Callable[..., Shared], database: Database, *whose: str) -> Shared:
    """The index that all of this process's conversations use for that user or project."""
    make = database.local.setdefault("indexes", functools.lru_cache(KEPT_IN_MEMORY)(operator.call))
    return cast(Shared, make(kind, database, *whose))


def _shard_of(term: str) -> int:
    return zlib.crc32(codec.to_bytes(term)) % _SHARDS


def _gaps(numbers: list[int]) -> list[int]:
    return numbers if len(numbers) < 2 else list(map(operator.sub, numbers, [0, *numbers]))
