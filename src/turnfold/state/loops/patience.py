"""How often a step may come before it is blocked: what was chosen, and what its tool has earned."""

from msgspec import Struct
from msgspec.structs import replace

from turnfold.state.loops.limits import Chosen, Limits
from turnfold.state.loops.trail import Step, trim

_DEFAULTS = Limits()


class Patience(Struct):
    chosen: dict[str, Chosen] = {}
    """What was set for each tool, and under "" for all of them."""
    earned: dict[str, int] = {}

    def choose(self, tool: str, thresholds: Chosen) -> None:
        self.chosen[tool] = self.chosen.get(tool, {}) | thresholds

    def limits(self, tool: str = "") -> Limits:
        if not self.chosen:
            return _DEFAULTS
        own = self.chosen.get(tool, {}) if tool else {}
        # A number given for one tool holds for it even while its results say that they are pending.
        implied = {"poll_repeats": own["repeats"]} if "repeats" in own else {}
        return replace(_DEFAULTS, **(self.chosen.get("", {}) | implied | own))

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
    """Patience with a tool's pending results is earned apart from patience with its others."""
    return f"{'waiting' if step.waiting else 'plain'} {step.call.name}"
