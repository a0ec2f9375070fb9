"""What the runtime raises, beyond turnfold's own errors."""

from turnfold import TurnfoldError


class ModelError(TurnfoldError):
    """The model's server could not be reached, or refused a request."""


class SandboxError(TurnfoldError):
    """The sandbox could not start, or may not run code."""


class CodeError(TurnfoldError):
    """Code ran in the sandbox and failed."""
