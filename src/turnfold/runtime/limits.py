"""The limits of one run."""

from dataclasses import dataclass

from turnfold import InvalidInput


@dataclass(frozen=True, kw_only=True)
class Limits:
    parallel: int
    max_steps: int
    max_tokens: int
    max_replans: int
    subtask_steps: int

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            check_count(name, count, least=0 if name == "max_replans" else 1)


def check_count(name: str, count: object, least: int = 1) -> None:
    if type(count) is not int or count < least:
        raise InvalidInput(f"{name} must be a whole number from {least}, not {count!r}.")
