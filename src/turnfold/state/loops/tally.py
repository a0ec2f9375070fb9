"""The loops that were found, and the calls that they wasted."""

from collections.abc import Sequence

from msgspec import Struct

from turnfold.state.loops.trail import MOST_KEPT, Block, Loop, Place, Step, trim


class Tally(Struct):
    loops: list[Loop] = []
    counts: dict[str, int] = {}
    """How often each call, by its label, took part in a loop."""
    total: int = 0
    wasted: int = 0

    def add(self, loop: Loop) -> Loop:
        self.loops.append(loop)
        del self.loops[:-MOST_KEPT]
        self.total += 1
        return loop

    def latest(self, kind: str, subject: str) -> Loop | None:
        for loop in reversed(self.loops):
            if loop.kind == kind and loop.subject == subject:
                return loop
        return None

    def behind(self, block: Block) -> Loop | None:
        """The loop that caused a block, if it is still kept."""
        for loop in reversed(self.loops):
            if loop.at == block.at and block.call.label in loop.calls:
                return loop
        return None

    def charge(self, loop: Loop, steps: Sequence[Step], at: Place, useful: int = 0) -> None:
        """Count steps towards a loop. All but the first `useful` were wasted, and none twice."""
        loop.count += len(steps)
        loop.last = at.seq
        for place, step in enumerate(steps):
            if step.wasted:
                continue
            self.counts[step.call.label] = self.counts.pop(step.call.label, 0) + 1
            if place >= useful:
                step.wasted = True
                loop.wasted += 1
                self.wasted += 1
        trim(self.counts)

    def charge_forgotten(self, loop: Loop, steps: int) -> None:
        """Count steps of a circle that is longer than the trail remembers."""
        loop.count += steps
        loop.wasted += steps
        self.wasted += steps
        for label in loop.calls:
            self.counts[label] = self.counts.get(label, 0) + steps // len(loop.calls)
