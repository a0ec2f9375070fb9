"""turnfold: the context engine for LLM agents.

Names are loaded on first use, so that importing the package costs next to nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from turnfold.errors import (
    BudgetTooSmall,
    InvalidInput,
    InvalidMessage,
    MissingExtra,
    NotFound,
    StoreBusy,
    StoreError,
    TruncationWarning,
    TurnfoldError,
    WrongUser,
)

if TYPE_CHECKING:
    from turnfold.conversation.context import Context
    from turnfold.conversation.conversation import Conversation, conversations, delete_user, open
    from turnfold.conversation.explanation import Explanation
    from turnfold.conversation.fit import fit
    from turnfold.conversation.prompt import Prompt
    from turnfold.conversation.summaries import summarizer
    from turnfold.events.sources import Hit
    from turnfold.manager import ContextManager
    from turnfold.messages import Message, ToolCall
    from turnfold.state.loops import LoopDetector, Verdict
    from turnfold.state.plan import Action, Goal, Subtask, Task

__version__ = "0.1.0"

__all__ = [
    "Action",
    "BudgetTooSmall",
    "Context",
    "ContextManager",
    "Conversation",
    "Explanation",
    "Goal",
    "Hit",
    "InvalidInput",
    "InvalidMessage",
    "LoopDetector",
    "Message",
    "MissingExtra",
    "NotFound",
    "Prompt",
    "StoreBusy",
    "StoreError",
    "Subtask",
    "Task",
    "ToolCall",
    "TruncationWarning",
    "TurnfoldError",
    "Verdict",
    "WrongUser",
    "conversations",
    "delete_user",
    "fit",
    "open",
    "summarizer",
]

_HOMES = {
    "conversation.context": ["Context"],
    "conversation.conversation": ["Conversation", "conversations", "delete_user", "open"],
    "conversation.explanation": ["Explanation"],
    "conversation.fit": ["fit"],
    "conversation.prompt": ["Prompt"],
    "conversation.summaries": ["summarizer"],
    "events.sources": ["Hit"],
    "manager": ["ContextManager"],
    "messages": ["Message", "ToolCall"],
    "state.loops": ["LoopDetector", "Verdict"],
    "state.plan": ["Action", "Goal", "Subtask", "Task"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("aio", "projects"):
            return import_module(f"turnfold.{name}")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"turnfold.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'turnfold' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *globals()})
