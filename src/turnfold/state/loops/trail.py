"""What loop detection remembers, and what it concludes."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct, field

from turnfold.state.loops import wording
from turnfold.state.loops.limits import LONGEST_CYCLE, MOST_KEPT, trim
from turnfold.state.loops.steps import Call, Step

Level = Literal["ok", "warn", "block"]


class Verdict(Struct, frozen=True):
    """A judgement of the latest message, or of one call. It is false when `level` is "block"."""

    level: Level = "ok"
    kind: str = ""
    reason: str = ""

    def __bool__(self) -> bool:
        return self.level != "block"


OK = Verdict()


class Place(Struct, frozen=True, array_like=True):
    seq: int = 0
    ref: str = ""


class Loop(Struct):
    kind: str
    level: Level
    what: str
    calls: list[str]
    at: Place
    last: int = 0
    count: int = 0
    wasted: int = 0
    refused: int = 0
    subject: str = ""

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.level, self.kind, wording.reason(self.kind, self.what))


class Block(Struct):
    call: Call
    steps: list[str]
    kind: str
    what: str
    at: Place

    @property
    def verdict(self) -> Verdict:
        reason = wording.reason(self.kind, self.what)
        return Verdict("block", self.kind, f"{wording.REFUSAL} {reason}")


class Trail(Struct):
    """What the latest calls add up to. A rewind rebuilds it."""

    open: dict[str, list[Call]] = {}
    """The unanswered calls by id, which some servers give to several in one turn."""
    turn: int = 0
    in_turn: bool = False
    asked: dict[str, int] = {}
    """How often the newest reply made each call."""
    recent: list[Step] = []
    runs: list[int] = field(default_factory=lambda: [0] * LONGEST_CYCLE)
    """For each period, how many steps running have matched the step that far back."""
    seen: dict[str, bool] = {}
    revisits: int = 0
    last_error: str = ""
    noise: str = ""
    """An error that is printed also when all goes well."""
    alike: int = 0
    """How many steps running have been one call, with results of one shape."""
    streak: tuple[Step, int] | None = None
    """The latest step and how often it came, kept over a lifted block to learn from."""
    blocks: dict[str, Block] = {}
    lifted: dict[str, tuple[int, int]] = {}
    """By a call's label, when its last block began and when it lifted."""
    warning: Loop | None = None
    told: int = 0
    """When `warning` was last worth telling."""
    calm: int = 0
    """How many steps have gone by since `warning` last applied."""
    verdict: Verdict = OK

    def lift(self, keys: Iterable[str], at: Place) -> None:
        for block in filter(None, [self.blocks.pop(key, None) for key in list(keys)]):
            self.lifted.pop(block.call.label, None)
            self.lifted[block.call.label] = (block.at.seq, at.seq)
        trim(self.lifted)

    def start_over(self) -> None:
        """What comes next continues no earlier pattern. Blocks stay."""
        self.seen = {}
        self.recent = []
        self.runs = [0] * LONGEST_CYCLE
        self.revisits = 0
        self.warning = None
        self.verdict = OK


class Tally(Struct):
    """The loops that were found, and the calls that they wasted."""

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
