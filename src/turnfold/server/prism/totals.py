"""What a context, or a whole conversation, has sent, and whether it is stuck."""

from collections.abc import Iterable
from dataclasses import dataclass

from turnfold.conversation.context import Context, log_of
from turnfold.conversation.conversation import Conversation
from turnfold.state.sent import Sent, price


def cost(sent: Sent) -> float:
    """The input bill as a share of that of sending everything, both with a cache."""
    everything = price(sent.full, sent.full_cached)
    return price(sent.tokens, sent.cached) / everything if everything else 1.0


@dataclass(frozen=True, slots=True)
class LoopState:
    level: str = "ok"
    total: int = 0

    @classmethod
    def of(cls, contexts: Iterable[Context]) -> "LoopState":
        """The worst of them as things now stand, and how many loops they have ever had."""
        levels, total = set(), 0
        for context in contexts:
            summary = context.loops.get_loop_summary()
            levels.add("block" if summary["blocked_actions"] else context.loops.verdict.level)
            total += summary["total_loops"]
        return cls(next((level for level in ("block", "warn") if level in levels), "ok"), total)


def totals_by_context(conversation: Conversation) -> dict[str, Sent]:
    names = conversation.contexts.get_context_names()
    return {name: log_of(conversation).view(Sent, name) for name in names}
