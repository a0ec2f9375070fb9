"""Everything that turnfold raises or warns of."""

from collections.abc import Iterator
from contextlib import contextmanager

LONGEST_NAME = 400


class TurnfoldError(Exception):
    """The base of every error that turnfold raises."""


class InvalidInput(TurnfoldError, ValueError):
    """An argument, a setting or a file cannot be used as given. Nothing was stored."""


class InvalidMessage(InvalidInput):
    """A message or a tool schema is malformed. `field` is the path to the fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class WrongUser(InvalidInput):
    """The conversation belongs to another user. The error does not say to whom."""


class NotFound(TurnfoldError, LookupError):
    """No conversation, ref, prompt, call or item goes by that name."""


class BudgetTooSmall(TurnfoldError):
    """Tools, system prompt and pins leave no room. A budget of `needed` would do."""

    def __init__(self, needed: int, budget: int, learned: bool = False) -> None:
        super().__init__(needed, budget, learned)
        self._learned = learned
        self.needed = needed
        self.budget = budget

    def __str__(self) -> str:
        if self._learned:
            return (
                f"The model has turned out to take prompts of only {self.budget} tokens, and the "
                f"tools, system prompt and pins need {self.needed}. Shorten them, or enlarge the "
                "server's window (Ollama: OLLAMA_CONTEXT_LENGTH) and give its size as the window."
            )
        return (
            f"A budget of {self.budget} tokens leaves no room beside the tools, system prompt and "
            f"pins. Raise it to at least {self.needed}, or shorten them."
        )


class StoreError(TurnfoldError):
    """The store could not be opened, read or written."""


class StoreBusy(StoreError):
    """Other writers kept the store for too long. Nothing was stored, so try again."""


class MissingExtra(TurnfoldError, ImportError):
    """A feature needs packages that are not installed."""


class TruncationWarning(UserWarning):
    """A reply reported far fewer input tokens than were sent."""


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= LONGEST_NAME:
        raise InvalidInput(
            f"{what} must be 1 to {LONGEST_NAME} printable characters, not {ascii(name)[:80]}."
        )
    return name


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional feature, so that their absence names the cure."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_extra(error, extra) from error


def missing_extra(error: ModuleNotFoundError, extra: str) -> MissingExtra:
    from turnfold.installation import install_command

    cure = install_command(extra)
    return MissingExtra(f"This needs the package '{error.name}'. Install it with: {cure}")
