"""A small, complete agent, built on turnfold's public names alone. Its loop is in `agent`."""

from turnfold.errors import needs_extra
from turnfold.runtime.errors import CodeError, ModelError, SandboxError

with needs_extra("runtime"):
    from turnfold.runtime.models import Model
    from turnfold.runtime.run import Progress
    from turnfold.runtime.runtime import (
        CTX,
        Outcome,
        Runtime,
        get_context,
        get_context_names,
        get_full_context,
        get_runtime,
        get_temp_contexts,
        no_context,
    )
    from turnfold.runtime.sandbox import Execution, Sandbox
    from turnfold.runtime.sandbox.local import LocalSandbox

__all__ = [
    "CTX",
    "CodeError",
    "Execution",
    "LocalSandbox",
    "Model",
    "ModelError",
    "Outcome",
    "Progress",
    "Runtime",
    "Sandbox",
    "SandboxError",
    "get_context",
    "get_context_names",
    "get_full_context",
    "get_runtime",
    "get_temp_contexts",
    "no_context",
]
