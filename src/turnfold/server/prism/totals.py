"""What a context, or a whole conversation, has sent, and whether it is stuck."""

from collections.abc import Iterable
from dataclasses import dataclass

from turnfold.conversation.context import Context
from turnfold.conversation.conversation import Conversation
from turnfold.state.sent import Sent, price


@dataclass(frozen=True, slots=True)
class Totals:
    calls: int = 0
    folds: int = 0
    tokens: int = 0
    cached: int = 0
    full: int = 0
    full_cached: int = 0

    @classmethod
    def sum(cls, parts: Iterable["Totals"]) -> "Totals":
        rows = ((p.calls, p.folds, p.tokens, p.cached, p.full, p.full_cached) for p in parts)
        return cls(*map(sum, zip(*rows, strict=True)))

    @property
    def cached_share(self) -> float:
        return self.cached / max(self.tokens, 1)

    @property
    def cost(self) -> float:
        """The input bill as a share of that of sending everything, both with a cache."""
        everything = price(self.full, self.full_cached)
        return price(self.tokens, self.cached) / everything if everything else 1.0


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


def totals_by_context(conversation: Conversation) -> dict[str, Totals]:
    names = conversation.contexts.get_context_names()
    views = (conversation._log.view(Sent, name) for name in names)
    return {
        s.key: Totals(s.count, s.folds, s.tokens, s.cached, s.full, s.full_cached) for s in views
    }
