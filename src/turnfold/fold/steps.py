"""Repair: any history becomes whole steps, in which each call is followed by exactly one result."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal, cast

from turnfold.calls.effects import Effect
from turnfold.calls.outcomes import error_of, is_unknown, verdict, was_refused, write_failed
from turnfold.errors import InvalidInput, check_name
from turnfold.fold import wording
from turnfold.fold.items import Item
from turnfold.fold.passages import Reading
from turnfold.messages import READING_TOOLS, ToolCall, ToolResult, loaded_by, text_of
from turnfold.text import shorten

_POINTS_BACK = re.compile(r"(?i)unchanged|not (?:been )?(?:changed|modified)|same as|already read")
_LONGEST_POINTER = 100  # tokens
REACH = 3
"""How many turns back a result may still move to join its call."""


@dataclass(slots=True)
class Piece:
    """Some parts of a message. Each result is a piece of its own."""

    item: Item
    parts: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.item.size if self.is_whole else self.item.size_of(self.parts)

    @property
    def is_whole(self) -> bool:
        return len(self.parts) == len(self.item.tokens)


@dataclass(slots=True)
class Exchange:
    call: ToolCall
    caller: Item
    part: int
    turn: int
    result: Piece | None = None
    rule: str = ""
    """The rule for its result, if the program gave one."""
    outdated: bool = False
    """Whether a newer result under the same rule `latest` has come."""

    @property
    def reading(self) -> Reading:
        return self.caller.reading(self.part)

    @property
    def effect(self) -> Effect:
        return self.caller.reading(self.part).effect

    @property
    def topic(self) -> str:
        return self.reading.topic

    @property
    def page(self) -> Reading | None:
        """Its result's text, if that is a web page. A local file may be edited, so it is none."""
        effect, piece = self.effect, self.result
        is_local = (effect.reads or effect.command) and not effect.shows_screen
        if not piece or (is_local and "://" not in effect.arguments):
            return None
        page = piece.item.pages.get(piece.parts[0])
        return None if page and self.failed else page

    @property
    def seen(self) -> Reading:
        """Its result, as an excerpt would quote it."""
        assert self.result
        return self.page or self.result.item.reading(self.result.parts[0])

    @property
    def answer(self) -> ToolResult | None:
        piece = self.result
        return cast(ToolResult, piece.item.message.parts[piece.parts[0]]) if piece else None

    @property
    def text(self) -> str:
        return text_of(answer) if (answer := self.answer) else ""

    @property
    def flagged(self) -> bool:
        return bool((answer := self.answer) and answer.is_error)

    @property
    def failed(self) -> bool:
        if not self.result or self.rule == "keep":  # the program vouches for what these say
            return self.flagged
        if self.result.item.failures[self.result.parts[0]]:
            return True
        effect = self.effect
        if not effect.writes:
            return False
        return was_refused(self.text) or (not effect.command and write_failed(self.text))

    @property
    def is_known(self) -> bool:
        return self.result is not None and not is_unknown(self.text)

    @property
    def points_back(self) -> bool:
        """Whether its result says no more than "as before"."""
        piece = self.result
        is_short = piece is not None and piece.item.tokens[piece.parts[0]] < _LONGEST_POINTER
        return is_short and self.effect.looks and bool(_POINTS_BACK.search(self.text))

    @property
    def is_told_elsewhere(self) -> bool:
        """The ledger has the to-do list, and what a search found is quoted from its source."""
        return self.call.name in READING_TOOLS or (self.effect.keeps_list and not self.rule)

    @property
    def outcome(self) -> str:
        """Its result in a few words."""
        if not self.result or not self.is_known:
            return wording.NO_OUTCOME
        ref, text = self.result.item.message.ref, self.text
        if self.outdated:
            return wording.outdated(ref)
        if self.effect.writes and not (self.effect.command or self.failed):
            return wording.DONE
        if self.effect.check:
            said, line = verdict(text, self.flagged)
            return wording.verdict(ref, said, shorten(line, 60) if said == "failed" else "")
        error = (error_of(text, self.flagged) or [text])[0] if self.failed else ""
        return wording.outcome(ref, error or text, self.failed)


@dataclass(slots=True)
class Step:
    """A model's turn with its results, a user's message, or an aside, which becomes a notice.

    An aside is a system message after the first turn, or a result that answers nothing.
    """

    kind: Literal["turn", "user", "aside"]
    said: list[Piece]
    exchanges: list[Exchange] = field(default_factory=list)

    @property
    def pieces(self) -> Iterator[Piece]:
        yield from self.said
        yield from (exchange.result for exchange in self.exchanges if exchange.result)

    @property
    def seq(self) -> int:
        return self.said[0].item.seq

    def pages(self) -> dict[tuple[Item, int], Reading]:
        """The web pages among its results and attachments, by their message and part."""
        said = ((piece.item, part) for piece in self.said for part in piece.parts)
        found = {(item, part): item.pages[part] for item, part in said if part in item.pages}
        for each in self.exchanges:
            if each.result and (page := each.page):
                found[each.result.item, each.result.parts[0]] = page
        return found

    def without_work(self) -> "Step":
        """The step without its calls and their results, but for those that loaded a tool."""
        kept = [each for each in self.exchanges if each.answer and loaded_by([each.answer])]
        gone = {(each.caller, each.part) for each in self.exchanges if each not in kept}
        left = ([i for i in p.parts if (p.item, i) not in gone] for p in self.said)
        said = [
            Piece(p.item, tuple(parts)) for p, parts in zip(self.said, left, strict=True) if parts
        ]
        return Step(self.kind, said, kept) if gone else self


def repair(items: Iterable[Item]) -> list[Step]:
    steps: list[Step] = []
    waiting: dict[str, deque[Exchange]] = {}
    turns, in_turn = 0, False
    for item in items:
        parts, role = item.message.parts, item.message.role
        if role == "assistant":
            if not in_turn:
                turns += 1
                steps.append(Step("turn", []))
            steps[-1].said.append(Piece(item, tuple(range(len(parts)))))
            for index, call in enumerate(parts):
                if not isinstance(call, ToolCall):
                    continue
                queue = waiting.setdefault(call.id, deque())
                if queue and queue[0].turn != turns:
                    queue.clear()  # the id is being used again
                queue.append(Exchange(call, item, index, turns))
                steps[-1].exchanges.append(queue[-1])
        else:
            for index, part in enumerate(parts):
                if isinstance(part, ToolResult):
                    asked = waiting.get(part.call_id)
                    if asked and _may_join(asked[0], turns, steps):
                        asked.popleft().result = Piece(item, (index,))
                    else:
                        steps.append(Step("aside", [Piece(item, (index,))]))
            if role != "tool":
                rest = tuple(i for i, part in enumerate(parts) if not isinstance(part, ToolResult))
                steps.append(Step("user" if role == "user" else "aside", [Piece(item, rest)]))
        in_turn = role == "assistant"
    return steps


def _may_join(exchange: Exchange, turns: int, steps: list[Step]) -> bool:
    """Whether a result may move up to its call. One that is meant to be late stays where it is."""
    if exchange.call.answered_later:
        return steps[-1].kind == "turn" and exchange.turn == turns
    return turns - exchange.turn < REACH


def result_rules(given: object) -> dict[str, str]:
    """The rules that a program gave as `results=`, checked."""
    if not isinstance(given, Mapping) or any(r not in ("keep", "latest") for r in given.values()):
        example = '{"get_policy": "keep", "browser_*": "latest"}'
        raise InvalidInput(f"results gives tools the rule keep or latest, as in {example}.")
    return {check_name(pattern, "A tool's name or pattern"): r for pattern, r in given.items()}


def pattern_of(name: str, rules: Mapping[str, str]) -> str:
    """The pattern whose rule holds for a tool: its own name, or else the first that matches."""
    return name if name in rules else next((p for p in rules if fnmatchcase(name, p)), "")


def apply_rules(steps: Sequence[Step], rules: Mapping[str, str]) -> set[str]:
    """Mark each exchange with its rule. Returns the `latest` patterns that have a result."""
    seen: set[str] = set()
    for step in reversed(steps) if rules else ():
        for exchange in reversed(step.exchanges):
            pattern = pattern_of(exchange.call.name, rules)
            exchange.rule, exchange.outdated = rules.get(pattern, ""), pattern in seen
            # An error shows nothing newer, so the last good result stays beside it.
            if exchange.rule == "latest" and exchange.is_known and not exchange.failed:
                seen.add(pattern)
    return seen
