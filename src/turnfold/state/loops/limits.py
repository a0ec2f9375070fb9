"""The thresholds of loop detection."""

from typing import Any, TypedDict, cast

from msgspec import Struct

from turnfold.errors import InvalidInput
from turnfold.state.loops.steps import Step

MOST_KEPT = 100
"""Of loops, blocks, counts, earned limits and unanswered calls, the newest are kept."""

Chosen = dict[str, bool | int]


class Thresholds(TypedDict, total=False):
    repeats: int
    rounds: int
    poll: bool
    poll_repeats: int
    ceiling: int
    strict: bool
    read_only: bool
    errors: int
    revisits: int
    failures: int


class Limits(Struct, frozen=True):
    repeats: int = 3
    rounds: int = 2
    poll: bool = False
    poll_repeats: int = 10
    ceiling: int = 20
    strict: bool = False
    read_only: bool | None = None
    errors: int = 5
    revisits: int = 4
    failures: int = 2


def checked(thresholds: Thresholds, tool: str) -> Chosen:
    kinds = Thresholds.__annotations__
    for name, value in thresholds.items():
        least = 1 if name == "failures" else 2
        if name not in kinds:
            raise InvalidInput(f"There is no threshold '{name}'. Choose from: {', '.join(kinds)}.")
        if name == "failures" and tool:
            raise InvalidInput("failures counts a subtask's failures, so set it without a tool.")
        if kinds[name] is bool and not isinstance(value, bool):
            raise InvalidInput(f"{name} must be True or False, not {value!r}.")
        if kinds[name] is int and not (type(value) is int and least <= value <= 10**9):
            raise InvalidInput(f"{name} must be a whole number from {least}, not {value!r}.")
    return cast(Chosen, thresholds)


class Allowances(Struct):
    """How often a step may come before it is blocked: what was chosen, and what was earned."""

    chosen: dict[str, Chosen] = {}
    """What was set for each tool, and under "" for all of them."""
    earned: dict[str, int] = {}

    def limits(self, tool: str = "") -> Limits:
        own = self.chosen.get(tool, {}) if tool else {}
        # A number given for one tool holds for it even while its results say that they are pending.
        implied = {"poll_repeats": own["repeats"]} if "repeats" in own else {}
        return Limits(**cast(Any, self.chosen.get("", {}) | implied | own))

    def repeats(self, step: Step) -> int:
        """How many times in a row this step may come."""
        limits = self.limits(step.call.name)
        start = max(limits.poll_repeats, limits.repeats) if step.waiting else limits.repeats
        earned = 0 if limits.strict else self.earned.get(_earner(step), 0)
        return max(start, min(earned, limits.ceiling))

    def rounds(self, step: Step) -> int:
        """How often a cycle with this step may go round. More, if the step may repeat more."""
        rounds, repeats = self.limits(step.call.name).rounds, self.repeats(step)
        if step.waiting:
            return max(rounds, repeats)
        if repeats > self.limits().repeats and "rounds" not in self.chosen.get(step.call.name, {}):
            return max(rounds, repeats - 1)
        return rounds

    def reward(self, step: Step, count: int) -> None:
        """The step came `count` times in a row, and then its call gave a new result."""
        ceiling = self.limits(step.call.name).ceiling
        self.earned[_earner(step)] = min(ceiling, max(self.repeats(step) + 1, 2 * count))
        trim(self.earned)


def _earner(step: Step) -> str:
    """A tool earns one limit for its pending results, and another for the rest."""
    return f"{'waiting' if step.waiting else 'plain'} {step.call.name}"


def trim(newest_last: dict[str, Any], most: int = MOST_KEPT) -> None:
    """Drop the oldest entries, a batch at a time so that it costs little a call."""
    if len(newest_last) > most + most // 4:
        for key in list(newest_last)[:-most]:
            del newest_last[key]
