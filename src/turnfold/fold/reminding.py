"""Bringing back the folded lines that a user's new message asks about.

A fold can only guess what will be needed. A question says so, and a small model will not think to
search. Errors and other tool output make poor questions: what they match is seldom worth its room.
"""

import math
import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from turnfold.events.core import Entry
from turnfold.events.sources import Section
from turnfold.fold import wording
from turnfold.fold.attention import Attention, Quotable
from turnfold.fold.choosing import Choice, line_of
from turnfold.fold.digest import render
from turnfold.fold.items import Item
from turnfold.fold.laying import notice
from turnfold.fold.passages import MOST_CHARACTERS, Passage, line_keys, names_in
from turnfold.fold.steps import Step
from turnfold.messages import words_of
from turnfold.terms import COMMON, count_terms, opening_of
from turnfold.tokens import Count

SHARE = 0.04  # of the room, but in a small one enough for a passage
LEAST, MOST = 200, 1_000
MOST_NAMES = 24
MOST_WORDS = 24  # a longer message is no question, and only its names are looked for
COVERAGE = 0.35  # how much of a question a passage must match
SURPRISE = 1.2  # and how unlikely by chance, against one word that no other message has
RIVAL = 0.7  # how near the best match the others must be
OWN_WORDS = 0.7  # facts come from the user and the tools; the model mostly says them again
_LOOKED_INTO = 12
_LONGEST_CUE = 4_000


class Cue:
    """What a message asks about. It is false if that is nothing."""

    def __init__(self, ask: Item) -> None:
        text = words_of(ask.message.parts)[:_LONGEST_CUE]
        words = [term for term in count_terms(text) if term not in COMMON]
        self.names = set(sorted(name.lower() for name in names_in(text))[:MOST_NAMES])
        self.words = set(map(opening_of, words)) if len(words) <= MOST_WORDS else set()
        # A word counts from its start, so that "port" is not found in "import".
        self._patterns = {
            word: re.compile(re.escape(word) + rf"(?<![a-z0-9].{{{len(word)}}})" * word.isascii())
            for word in self.names | self.words
        }

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def found_in(self, text: str) -> set[str]:
        lowered = text[:MOST_CHARACTERS].lower()
        return {word for word, pattern in self._patterns.items() if pattern.search(lowered)}


def remind(cue: Cue, steps: Sequence[Step], shown: str, room: int, count: Count) -> Entry | None:
    """A notice to join the message. `steps` came before it, and `shown` is the prompt's text."""
    tokens = min(MOST, max(int(room * SHARE), min(LEAST, room // 4)))
    chosen: list[Choice] = []
    spare = float(tokens)
    for quotable, passage in _matches(cue, steps, shown):
        text = quotable.reading.text[passage.start : passage.end]
        if any(line not in shown for line in line_keys(text)) and passage.tokens < spare:
            chosen.append(Choice(quotable, line_of(quotable), passage))
            shown, spare = f"{shown}\n{text}", spare - passage.tokens
    while chosen:
        text, mentions = render(chosen)
        entry = notice(Section(wording.REMINDER, text), count)
        if entry and entry.tokens <= tokens:
            quoted = tuple(replace(each, how="reminder") for each in mentions if each.lines)
            return replace(entry, joins=True, mentions=quoted)
        chosen.pop()
    return None


def _matches(cue: Cue, steps: Sequence[Step], shown: str) -> Iterator[tuple[Quotable, Passage]]:
    """The passages that answer best, even if the prompt has them: lesser ones are then spared."""
    found = {step.seq: cue.found_in(_text_of(step)) for step in steps}
    weights = {
        word: math.log((len(steps) + 1) / holders)
        for word in cue.names | cue.words
        if (holders := sum(word in words for words in found.values()))
    }
    chance = math.log(len(steps) + 1)
    needed = max(SURPRISE * chance, COVERAGE * sum(weights.values()))
    # A name that the prompt no longer has anywhere is reason enough.
    weights |= dict.fromkeys((cue.names & weights.keys()) - cue.found_in(shown), needed)

    def worth(words: set[str]) -> float:
        return sum(sorted(weights.get(word, 0.0) for word in words))

    likely = [step for step in reversed(steps) if worth(found[step.seq]) >= needed]
    likely = sorted(likely, key=lambda step: -worth(found[step.seq]))[:_LOOKED_INTO]
    items = {piece.item for step in likely for piece in step.pieces}
    since = [step for step in steps if any(step.seq >= other.seq for other in likely)]
    scored = []
    for quotable in Attention(since, ()).quotables(len(since), lambda seq: False, math.inf):
        if quotable.weight and quotable.item in items:
            reading, is_own = quotable.reading, quotable.item.message.role == "assistant"
            about = cue.found_in(quotable.exchange.reading.gist) if quotable.exchange else set()
            for passage in reading.passages:
                if quotable.stale.isdisjoint(passage.lines):
                    words = about | cue.found_in(reading.text[passage.start : passage.end])
                    if (score := worth(words)) >= needed:
                        scored.append((score * (OWN_WORDS if is_own else 1), quotable, passage))
    scored.sort(key=lambda match: -match[0])
    return (match[1:] for match in scored if match[0] >= RIVAL * scored[0][0])


def _text_of(step: Step) -> str:
    return "\n".join(item.message.text for item in dict.fromkeys(p.item for p in step.pieces))
