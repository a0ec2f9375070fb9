"""The thresholds of loop detection."""

from typing import TypedDict

from msgspec import Struct

from turnfold.errors import InvalidInput

LONGEST_CYCLE = 5
ERROR_WINDOW = 20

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
    chosen: Chosen = {}
    for name, value in thresholds.items():
        least = 1 if name == "failures" else 2
        if name not in kinds:
            raise InvalidInput(f"There is no threshold '{name}'. Choose from: {', '.join(kinds)}.")
        if name == "failures" and tool:
            raise InvalidInput("failures counts a subtask's failures, so set it without a tool.")
        if kinds[name] is bool and not isinstance(value, bool):
            raise InvalidInput(f"{name} must be True or False, not {value!r}.")
        if not isinstance(value, int) or (
            kinds[name] is int and (isinstance(value, bool) or not least <= value <= 10**9)
        ):
            raise InvalidInput(f"{name} must be a whole number from {least}, not {value!r}.")
        chosen[name] = value
    return chosen
