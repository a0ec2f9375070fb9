"""Did the model see this? The calls whose prompts held a phrase, read from what was stored."""

import json
import re
from dataclasses import dataclass
from typing import cast

from turnfold.events.core import Entry, Folded, Prompted, ToolsOffered
from turnfold.events.log import Log
from turnfold.fold.showing import show
from turnfold.messages import Message, leaves, safe_text
from turnfold.state.history import message_of

LONGEST_PHRASE = 1_000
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
        self._log = log
        self._context = context
        self._read = 0
        self._base = 0
        self._kinds: frozenset[str] = frozenset()
        self._searched = 0
        self._recorded: list[Message] = []

    @property
    def calls(self) -> int:
        return sum(stay.last - stay.first + 1 for stay in self.stays)

    def holds(self, number: int) -> bool:
        return any(stay.first <= number <= stay.last for stay in self.stays)

    def catch_up(self) -> None:
        for record in self._log.read("prompt", self._context, after=self._read):
            self._take(cast(Prompted, record.event))
            self._read = record.seq

    def recorded(self) -> list[Message]:
        """The first few messages of any context that hold the phrase, sent or not."""
        for record in self._log.read("message", after=self._searched):
            if len(self._recorded) == _MOST_RECORDED:
                break
            if self._is_in(message := message_of(record)):
                self._recorded.append(message)
            self._searched = record.seq
        return self._recorded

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
    known: dict[tuple[str, str], Sighting] = log.local.setdefault("prism.phrases", {})
    found = known.pop((context, phrase), None) or Sighting(log, context, phrase)
    known[context, phrase] = found
    if len(known) > _REMEMBERED:
        del known[next(iter(known))]
    found.catch_up()
    return found
