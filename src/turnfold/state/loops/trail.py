"""What loop detection remembers, and what it concludes."""

from typing import Any, Literal

from msgspec import Struct, field

from turnfold.state.loops import wording
from turnfold.state.loops.calls import Call
from turnfold.state.loops.limits import LONGEST_CYCLE

Level = Literal["ok", "warn", "block"]

MOST_KEPT = 100
"""Of loops, blocks, counts, earned limits and unanswered calls, the newest are kept."""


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


class Step(Struct, array_like=True):
    call: Call
    key: str
    """Stands for the call and its result together."""
    error: str = ""
    waiting: bool = False
    wasted: bool = False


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
    recent: list[Step] = []
    runs: list[int] = field(default_factory=lambda: [0] * LONGEST_CYCLE)
    """For each period, how many steps running have matched the step that far back."""
    seen: dict[str, bool] = {}
    revisits: int = 0
    last_error: str = ""
    noise: str = ""
    """An error that is printed also when all goes well."""
    streak: tuple[Step, int] | None = None
    """The latest step and how often it came, kept over a lifted block to learn from."""
    blocks: dict[str, Block] = {}
    warning: Loop | None = None
    told: int = 0
    """When `warning` was last worth telling."""
    calm: int = 0
    """How many steps have gone by since `warning` last applied."""
    verdict: Verdict = OK

    def start_over(self) -> None:
        """What comes next continues no earlier pattern. Blocks stay."""
        self.seen = {}
        self.recent = []
        self.runs = [0] * LONGEST_CYCLE
        self.revisits = 0
        self.warning = None
        self.verdict = OK


def trim(newest_last: dict[str, Any], most: int = MOST_KEPT) -> None:
    """Drop the oldest entries, a batch at a time so that it costs little a call."""
    if len(newest_last) > most + most // 4:
        for key in list(newest_last)[:-most]:
            del newest_last[key]
