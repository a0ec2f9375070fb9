"""Search and recall: over this conversation, its project's items, and its user's memory.

The program gets everything. A model never gets what was taken back.

A message of another conversation has a ref that names that conversation, and is given only
if that one has the same user and project.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, cast

from msgspec.structs import replace

from turnfold.errors import NotFound, TurnfoldError
from turnfold.events.core import Appended
from turnfold.events.log import Record
from turnfold.events.sources import Hit, Source
from turnfold.events.users import Owner
from turnfold.messages import text_of
from turnfold.projects.source import ref_start
from turnfold.state.history import message_of
from turnfold.state.settings import Settings
from turnfold.state.visibility import Setup, in_scope, is_taken_back, reaches_model
from turnfold.store import catalog, codec, index
from turnfold.store.database import Database
from turnfold.store.index import ConversationIndex, Index, ProjectIndex, UserIndex
from turnfold.store.journal import Journal
from turnfold.store.projects import Row
from turnfold.store.search import Found, Query, Search, snippet
from turnfold.text import shorten

UNINDEXED_EVENTS = 3_000
"""Up to this length, a conversation is quick enough to index when it is first searched."""
INDEX_EVERY = 600
_SEARCHED_AT_ONCE = 200
_LONGEST_CALL = 300
_MOST_PARALLEL = 200


class Retrieval(Source):
    """Call its methods inside a block of the log."""

    def __init__(self, log: Journal) -> None:
        self._log = log
        self.own = ConversationIndex(log)
        self._indexed_at = max(log.head // INDEX_EVERY * INDEX_EVERY, UNINDEXED_EVENTS)
        log.after_writing = self._keep_up

    def withdrawn(self, context: str, since: int) -> str:
        is_stale = self._log.view(Owner).last_erasure > since
        return "a conversation that it had quoted was erased" if is_stale else ""

    def others(self, context: str) -> list[Index]:
        """The indexes of what lies outside this conversation, unless the context is isolated."""
        if self._log.view(Setup, context).isolated:
            return []
        database, owner = self._log.database, self._log.view(Owner)
        project, found = self._log.view(Settings).project, list[Index]()
        if owner.memory:
            found.append(index.shared(UserIndex, database, owner.user, project))
        if project:
            found.append(index.shared(ProjectIndex, database, project))
        return found

    def find(self, query: str, limit: int, context: str, *, for_model: bool) -> list[Hit]:
        search = self.begin(Query(query), [self.own, *self.others(context)])
        best = search.best(limit, lambda found: self.may_read(found, context, for_model))
        return list(islice(filter(None, map(self.hit, best)), limit))

    def begin(self, query: Query, indexes: list[Index], newest: int | None = None) -> Search:
        """With `newest`, only that many of the conversation's own segments are searched."""
        search = Search(query)
        for each in indexes:
            is_own = each is self.own
            search.add(each, newest if is_own else None, None if is_own else self._log.id)
        return search

    def may_read(self, found: Found, context: str, for_model: bool) -> bool:
        if isinstance(record := found.item, Row):
            return True
        if found.index is self.own:
            return (reaches_model if for_model else in_scope)(self._log, record, context)
        return not self._is_too_late(record)

    def hit(self, found: Found) -> Hit | None:
        """None if it is of another conversation, which has taken it back or has just gone."""
        text, line = snippet(found.text, found.at)
        if isinstance(row := found.item, Row):
            ref = f"{ref_start(self._log.view(Settings).project)}{row.position}"
            named = f"{shorten(row.name, 60)}: {text}" if line > 1 else text
            return Hit(ref, named, "project", line=max(1, line - 1))  # the name is not content
        message = message_of(row)
        place = message.role, message.context, line
        if found.index is self.own:
            hidden = is_taken_back(self._log, row.seq, message.context)
            return Hit(message.ref, text, *place, source_of(self._log, row, found.at), hidden)
        if not (remembered := self.remembered(codec.quote_ref(found.stream, row.seq))):
            return None
        log = remembered[0]
        source = source_of(log, row, found.at)
        ref = codec.quote_ref(log.id, row.seq)
        return Hit(ref, text, *place, source, conversation=log.name, time=row.timestamp)

    def remembered(self, ref: str) -> tuple[Journal, Record] | None:
        """The message behind a ref into one of the user's conversations, with its log."""
        owner, database = self._log.view(Owner), self._log.database
        if not owner.memory or not (named := codec.QUOTE_REF.fullmatch(ref)):
            return None
        conversation, seq = map(int, named.groups())
        project = self._log.view(Settings).project
        for row in catalog.find(database, id=conversation, user=owner.user, project=project):
            if owner.origin and owner.origin.name == row.name:
                return None  # a fork has its own copy of all that it may know of that one
            with suppress(NotFound), (log := Journal(database, row.name, create=False)).reading():
                record = log.get(seq) if log.id == conversation and 0 < seq <= log.head else None
                if record and _is_memorable(log, record) and not self._is_too_late(record):
                    return log, record
        return None

    def _is_too_late(self, record: Record) -> bool:
        origin = self._log.view(Owner).origin
        return origin is not None and 0 < origin.until < record.time

    def _keep_up(self) -> None:
        """Index a long conversation as it grows, while its new messages are still in memory."""
        if self._log.head >= self._indexed_at + INDEX_EVERY:
            self._indexed_at = self._log.head
            with suppress(TurnfoldError, *codec.DAMAGE), self._log.reading():
                self.own.update()


def _is_memorable(log: Journal, record: Record) -> bool:
    # What is said in a fork may never have happened.
    if not isinstance(said := record.event, Appended) or log.view(Owner).origin:
        return False
    return not (
        log.view(Setup, said.context).private or is_taken_back(log, record.seq, said.context)
    )


def source_of(log: Journal, record: Record, at: int | None = None) -> str:
    """The calls that a message answers, or only the one whose result holds the offset `at`."""
    message, end = message_of(record), 0
    if not (results := message.tool_results):
        return ""
    for part in message.parts if at is not None and len(results) > 1 else ():
        end += len(text := text_of(part)) + bool(text)
        if cast(int, at) < end:
            results = [result for result in results if result is part]
            break
    wanted, calls = {result.call_id for result in results}, []
    earlier: Iterable[Record] = log.read("message", message.context, upto=record.seq, reverse=True)
    for before in islice(earlier, _MOST_PARALLEL):
        for call in reversed(message_of(before).tool_calls):
            if call.id in wanted:
                wanted.remove(call.id)
                calls.append(f"{shorten(call.name, 64)}({shorten(call.arguments, _LONGEST_CALL)})")
        if not wanted:
            break
    return ", ".join(reversed(calls))


def search_all(
    database: Database, query: str, limit: int, since: int = 0, **filters: Any
) -> list[tuple[Hit, Journal, int]]:
    """The best messages from `since` on, each with its log and `seq`. See `catalog.find`."""
    rows = [row for row in catalog.find(database, **filters) if row.updated >= since]
    best: list[tuple[float, Hit, Journal, int]] = []
    for start in range(0, len(rows), _SEARCHED_AT_ONCE):
        search, homes = Search(Query(query)), {}
        for row in rows[start : start + _SEARCHED_AT_ONCE]:
            with suppress(NotFound), (log := Journal(database, row.name, create=False)).reading():
                homes[log.id] = Retrieval(log), log
                search.add(homes[log.id][0].own)
        for found in search.best(limit, lambda found: cast(Record, found.item).time >= since):
            (retrieval, log), record = homes[found.stream], cast(Record, found.item)
            with log.reading():
                hit = replace(cast(Hit, retrieval.hit(found)), conversation=log.name)
            best.append((found.score, replace(hit, time=record.timestamp), log, record.seq))
        best = sorted(best, key=lambda each: -each[0])[:limit]
    return [each[1:] for each in best]
