"""Replaying a run, and scoring turnfold's prompts beside sending everything and plain trimming."""

from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile

from turnfold.conversation.context import log_of
from turnfold.conversation.conversation import Conversation
from turnfold.formats.tools import tools_text
from turnfold.messages import Json, ToolCall
from turnfold.replay.needs import LOOK_BACK, STARVED_SHARE, Needs
from turnfold.replay.policies import Piece, Reader, Trimming
from turnfold.replay.transcripts import Transcript
from turnfold.state.sent import CACHE_READ, CACHE_WRITE, price
from turnfold.tokens import o200k

POLICIES = ("everything", "trimming", "turnfold")


@dataclass(frozen=True, slots=True)
class Score:
    """How one policy's prompt served one call."""

    tokens: int
    cached: int
    folded: bool = False
    starved: bool = False
    lines_missing: int = 0


@dataclass(frozen=True, slots=True)
class Call:
    scores: dict[str, Score]
    is_over: bool
    """Whether the history was over the budget. Needs are looked for only then."""
    needs: int
    lines: int


@dataclass(frozen=True, slots=True)
class Loop:
    call: int
    """The model call at which it was seen."""
    kind: str
    level: str
    description: str
    wasted_calls: int


@dataclass(frozen=True, slots=True)
class Replay:
    calls: list[Call]
    loops: list[Loop]
    """The newest; the two totals count them all."""
    loops_seen: int
    wasted_calls: int


def replay(
    transcript: Transcript, conversation: Conversation, advance: Callable[[int], None]
) -> Replay:
    """Feed a run to a new conversation, building a prompt before each of its replies.

    `advance` is told how many more messages are done.
    """
    scorer, reader = _Scorer(transcript, conversation.budget), Reader(transcript.format)
    calls: list[Call] = []
    starts: list[int] = []
    turns = groupby(transcript.messages, lambda message: message.role == "assistant")
    for place, (is_reply, group) in enumerate(turns):
        messages = list(group)
        if is_reply and place:
            prompt = conversation.prompt(transcript.tools)
            needs = scorer.needs(call for message in messages for call in message.tool_calls)
            calls.append(scorer.score(reader.pieces(prompt), bool(prompt.fold_reason), needs))
            starts.append(log_of(conversation).head)
        conversation.extend(messages)
        for message in messages:
            scorer.add(Piece.of(message))
        advance(len(messages))
    seen = conversation.loops.get_loop_summary()
    loops = [
        Loop(bisect(starts, it["seq"]), it["kind"], it["level"], it["description"], it["wasted"])
        for it in seen["loops"]
    ]
    return Replay(calls, loops, seen["total_loops"], seen["wasted_calls"])


class _Scorer:
    def __init__(self, transcript: Transcript, budget: int) -> None:
        self._budget = budget
        self._tools = self._size = o200k(tools_text(transcript.tools))
        self._last_size = 0
        self._earlier = ""
        self._unread: list[str] = []
        self._trimming = Trimming(budget - self._tools)
        self._last: dict[str, list[Piece]] = {}

    def add(self, piece: Piece) -> None:
        self._size += piece.tokens
        self._unread.append(piece.text)
        self._trimming.add(piece)

    def needs(self, calls: Iterable[ToolCall]) -> Needs:
        if self._size <= self._budget:
            return Needs([], [], "")
        self._earlier = "\n".join([self._earlier, *self._unread])[-LOOK_BACK:]
        self._unread = []
        return Needs.of(calls, self._earlier)

    def score(self, sent: list[Piece], folded: bool, needs: Needs) -> Call:
        scores = {
            "everything": Score(self._size, self._last_size),
            "trimming": self._scored("trimming", self._trimming.prompt(), needs),
            "turnfold": replace(self._scored("turnfold", sent, needs), folded=folded),
        }
        self._last_size = self._size
        return Call(scores, self._size > self._budget, len(needs), len(needs.lines))

    def _scored(self, policy: str, prompt: list[Piece], needs: Needs) -> Score:
        last, self._last[policy] = self._last.get(policy), prompt
        pairs = zip(last or (), prompt, strict=False)
        same = [new for _, new in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        names, lines = needs.missing_from("\n".join(p.text for p in prompt) if needs else "")
        return Score(
            tokens=self._tools + sum(piece.tokens for piece in prompt),
            cached=0 if last is None else self._tools + sum(piece.tokens for piece in same),
            folded=len(same) < len(last or ()),
            starved=names + lines > STARVED_SHARE * len(needs),
            lines_missing=lines,
        )


def figures(calls: Sequence[Call], *, read: float = CACHE_READ, write: float = CACHE_WRITE) -> Json:
    """The totals of some calls. Shares are percentages, and None when there is nothing to share."""
    over = [call for call in calls if call.is_over]
    needy = sum(call.needs > 0 for call in over)

    def bill(some: Sequence[Call], policy: str) -> float:
        return sum(price(s.tokens, s.cached, read, write) for s in _scores(some, policy))

    def spending(some: Sequence[Call], policy: str) -> Json:
        tokens = sum(score.tokens for score in _scores(some, policy))
        return {
            "input_tokens": tokens,
            "cache_share": _percent(sum(score.cached for score in _scores(some, policy)), tokens),
            "input_cost": _percent(bill(some, policy), bill(some, "everything")),
        }

    def of(policy: str) -> Json:
        scores = _scores(calls, policy)
        starved = sum(score.starved for score in scores)
        missing = sum(score.lines_missing for score in scores)
        return {
            "peak_tokens": max((score.tokens for score in scores), default=0),
            "folds": sum(score.folded for score in scores),
            **spending(calls, policy),
            "over_budget": {
                **spending(over, policy),
                "starved_calls": starved,
                "starved": _percent(starved, needy),
                "lines_missing": _percent(missing, sum(call.lines for call in over)),
            },
        }

    return {
        "calls": len(calls),
        "calls_over_budget": len(over),
        "calls_with_needs": needy,
        "policies": {policy: of(policy) for policy in POLICIES},
    }


def _scores(calls: Sequence[Call], policy: str) -> list[Score]:
    return [call.scores[policy] for call in calls]


def _percent(part: float, whole: float) -> float | None:
    return round(100 * part / whole, 1) if whole else None
