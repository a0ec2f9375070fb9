"""Bringing back the folded lines that a user's new message asks about.

A fold can only guess what will be needed. A question says so, and a small model will not think to
search. Errors and other tool output make poor questions: what they match is seldom worth its room.
"""

import math
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import cast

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
MOST_SOUGHT = 8  # of its names and of its words, since each is a pass over the history
MOST_WORDS = 24  # a longer message is no question, and only its names are looked for
COVERAGE = 0.35  # how much of a question a passage must match
SURPRISE = 1.2  # and how unlikely by chance, against one word that no other message has
RIVAL = 0.7  # how near the best match the others must be
OWN_WORDS = 0.7  # facts come from the user and the tools; the model mostly says them again
_LOOKED_INTO = 12
_LONGEST_CUE = 4_000
_REST_OF_WORD = re.compile("[a-z0-9]+")


class Cue:
    """What a message asks about. It is false if that is nothing."""

    def __init__(self, ask: Item) -> None:
        text = words_of(ask.message.parts)[:_LONGEST_CUE]
        words = [term for term in count_terms(text) if term not in COMMON]
        self.names = _longest(name.lower() for name in names_in(text))
        self.words = _longest(map(opening_of, words)) if len(words) <= MOST_WORDS else set()

    def __bool__(self) -> bool:
        return bool(self.names or self.words)

    def found_in(self, text: str) -> set[str]:
        lowered = text.lower()
        return {word for word in self.names | self.words if _find(word, lowered, 0) >= 0}

    def holders(self, steps: Sequence[Step]) -> dict[str, list[Step]]:
        """The steps that have each word. They are searched as one text, which is far quicker."""
        texts = ["".join(map(_lowered, _items_of(step))) for step in steps]
        text, ends = "".join(texts), list(accumulate(map(len, texts)))
        found: dict[str, list[Step]] = {}
        for word in sorted(self.names | self.words):
            at = _find(word, text, 0)
            while at >= 0:
                place = bisect(ends, at)
                found.setdefault(word, []).append(steps[place])
                at = _find(word, text, ends[place])
        return found


def remind(cue: Cue, steps: Sequence[Step], shown: str, room: int, count: Count) -> Entry | None:
    """A notice to join the message. `steps` came before it, and `shown` is the prompt's text."""
    tokens = min(MOST, max(int(room * SHARE), min(LEAST, room // 4)))
    chosen: list[Choice] = []
    spare = float(tokens)
    for quotable, passage in _matches(cue, steps, shown):
        text = quotable.reading.text[passage.start : passage.end]
        if passage.tokens < spare and any(line not in shown for line in line_keys(text)):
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
    holders, chance = cue.holders(steps), math.log(len(steps) + 1)
    weights = {word: chance - math.log(len(found)) for word, found in holders.items()}
    needed = max(SURPRISE * chance, COVERAGE * sum(weights.values()))
    # A name that the prompt no longer has anywhere is reason enough.
    if names := cue.names & weights.keys():
        weights |= dict.fromkeys(names - cue.found_in(shown), needed)

    promise: defaultdict[int, float] = defaultdict(float)
    for word, found in holders.items():
        for step in found:
            promise[step.seq] += weights[word]
    likely = [step for step in reversed(steps) if promise[step.seq] >= needed > 0]
    likely.sort(key=lambda step: -promise[step.seq])

    scored = []
    for quotable, passage in _passages(likely[:_LOOKED_INTO], steps):
        about = quotable.exchange.reading.gist if quotable.exchange else ""
        words = cue.found_in(f"{about}\n{quotable.reading.text[passage.start : passage.end]}")
        if (score := math.fsum(weights.get(word, 0.0) for word in words)) >= needed:
            is_own = quotable.item.message.role == "assistant"
            scored.append((score * OWN_WORDS if is_own else score, quotable, passage))
    scored.sort(key=lambda match: -match[0])
    return (match[1:] for match in scored if match[0] >= RIVAL * scored[0][0])


def _passages(some: Sequence[Step], steps: Sequence[Step]) -> Iterator[tuple[Quotable, Passage]]:
    """Those of `some` of the steps, newest first, but for text that a later one replaced."""
    items = {item for step in some for item in _items_of(step)}
    calls = (exchange.reading for step in some for exchange in step.exchanges)
    files = {file.lower() for call in calls for file in call.files}
    oldest = min((step.seq for step in some), default=math.inf)

    def matters(step: Step) -> bool:
        """Reading a call is costly, and only one that names a file can have edited it."""
        said = [piece.item for piece in step.said]
        return said[0] in items or any(file in _lowered(item) for item in said for file in files)

    since = [step for step in steps if step.seq >= oldest and matters(step)]
    for quotable in Attention(since, ()).quotables(len(since), lambda seq: False, math.inf):
        if quotable.weight and quotable.item in items:
            for passage in quotable.reading.passages:
                if quotable.stale.isdisjoint(passage.lines):
                    yield quotable, passage


def _longest(words: Iterable[str]) -> set[str]:
    """Long words are likelier to be rare."""
    return set(sorted(set(words), key=lambda word: (-len(word), word))[:MOST_SOUGHT])


def _find(word: str, text: str, start: int) -> int:
    """Where a word next begins, so that "port" is not found in "import"; or -1."""
    at = text.find(word, start)
    while at > 0 and word.isascii() and (rest := _REST_OF_WORD.match(text, at - 1)):
        at = text.find(word, max(at + 1, rest.end()))
    return at


def _items_of(step: Step) -> Iterable[Item]:
    return dict.fromkeys(piece.item for piece in step.pieces)


def _lowered(item: Item) -> str:
    if "lowered" not in item.memo:
        item.memo["lowered"] = item.message.text[:MOST_CHARACTERS].lower() + "\n"
    return cast(str, item.memo["lowered"])
