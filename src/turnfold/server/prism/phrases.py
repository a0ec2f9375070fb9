"""Did the model see this? The calls whose prompts held a phrase, read from what was stored."""

import json
import re
from dataclasses import dataclass
from itertools import islice
from typing import cast

from turnfold.events.core import Entry, Folded, Prompted, ToolsOffered
from turnfold.events.log import Log
from turnfold.fold.showing import show
from turnfold.messages import Message, leaves
from turnfold.state.history import message_of, recorded
from turnfold.text import safe_text

LONGEST_PHRASE = 1_000
_BATCH = 160
_REMEMBERED = 8
_MOST_RECORDED = 5


def pattern_of(phrase: str) -> re.Pattern[str]:
    """Matches the phrase whatever its case, and wherever its lines were broken."""
    return re.compile(r"\s+".join(map(re.escape, phrase.split())), re.IGNORECASE)


@dataclass(slots=True)
class Stay:
    """A run of calls that held the phrase in the same kinds of entry."""

    first: int
    last: int
    kinds: frozenset[str]
    left_because: str | None = None
    """The reason for the fold after which it was nowhere in the prompt."""


class Sighting:
    def __init__(self, log: Log, context: str, phrase: str) -> None:
        self.pattern = pattern_of(phrase)
        self.stays: list[Stay] = []
        self.recorded: list[Message] = []
        """If no prompt held the phrase: the first few messages, of any context, that do."""
        self._log = log
        self._context = context
        self._read = 0
        self._base = 0
        self._kinds: frozenset[str] = frozenset()
        self._searched = 0

    @property
    def calls(self) -> int:
        return sum(stay.last - stay.first + 1 for stay in self.stays)

    def holds(self, number: int) -> bool:
        return any(stay.first <= number <= stay.last for stay in self.stays)

    def catch_up(self) -> None:
        """In batches, so that an agent which shares this log is not kept waiting by a long look."""
        more = True
        while more:
            with self._log.reading():
                more = self._read_prompts() or (not self.stays and self._read_messages())

    def _read_prompts(self) -> bool:
        records = list(islice(self._log.read("prompt", self._context, after=self._read), _BATCH))
        prompts = [cast(Prompted, record.event) for record in records]
        if seqs := [entry.seq for p in prompts for entry in p.added if entry.seq]:
            # One query puts them in the log's cache, where each would otherwise take its own.
            list(self._log.read("message", self._context, after=min(seqs) - 1, upto=max(seqs)))
        for record, prompted in zip(records, prompts, strict=True):
            self._take(prompted)
            self._read = record.seq
        return bool(records)

    def _read_messages(self) -> bool:
        if len(self.recorded) >= _MOST_RECORDED:
            return False
        records = list(islice(recorded(self._log, after=self._searched), _BATCH))
        self.recorded += filter(self._is_in, map(message_of, records))
        del self.recorded[_MOST_RECORDED:]
        self._searched = records[-1].seq if records else self._searched
        return bool(records)

    def _take(self, prompted: Prompted) -> None:
        entries, kinds = prompted.added, set(self._kinds)
        if prompted.base != self._base:
            fold = cast(Folded, self._log.get(prompted.base).event)
            entries = (*fold.entries, *entries)
            kinds = {"tools"} if self._is_in_tools(fold) else set()
        for entry in entries:
            if entry.kind not in kinds and self._is_shown_by(entry):
                kinds.add(entry.kind)
        if kinds and kinds == self._kinds:
            self.stays[-1].last = prompted.number
        elif kinds:
            self.stays.append(Stay(prompted.number, prompted.number, frozenset(kinds)))
        elif self._kinds:
            self.stays[-1].left_because = prompted.reason
        self._base, self._kinds = prompted.base, frozenset(kinds)

    def _is_shown_by(self, entry: Entry) -> bool:
        if entry.kind == "pause":
            return False
        return self._is_in(show(entry, lambda seq: message_of(self._log.get(seq))))

    def _is_in(self, message: Message) -> bool:
        texts = (message.text, *(call.arguments for call in message.tool_calls))
        return any(self.pattern.search(safe_text(text)) for text in texts)

    def _is_in_tools(self, fold: Folded) -> bool:
        if not fold.tools:
            return False
        schemas = cast(ToolsOffered, self._log.get(fold.tools).event).schemas
        texts = [json.dumps(schemas), *(str(value) for _, value in leaves(schemas))]
        return any(map(self.pattern.search, texts))


def sighting(log: Log, context: str, phrase: str) -> Sighting:
    """The last few are kept, since stepping through calls asks the same question each time."""
    with log.reading():
        known: dict[tuple[str, str], Sighting] = log.local.setdefault("prism.phrases", {})
        found = known.pop((context, phrase), None) or Sighting(log, context, phrase)
        known[context, phrase] = found
        if len(known) > _REMEMBERED:
            del known[next(iter(known))]
    found.catch_up()
    return found
