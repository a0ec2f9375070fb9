"""Replaying a run, and scoring turnfold's prompts beside its own client's and plain trimming."""

from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import dropwhile, groupby, takewhile

from msgspec.structs import asdict

from turnfold.conversation.conversation import Conversation, open
from turnfold.conversation.usage import cost_of
from turnfold.errors import BudgetTooSmall
from turnfold.formats.registry import parse, provider
from turnfold.messages import Json, Message
from turnfold.replay.drafts import Report
from turnfold.replay.needs import LOOK_BACK, STARVED_SHARE, Needs, readable
from turnfold.replay.tariffs import Budget, Client, Options, Score, Tariff, Terms
from turnfold.replay.transcripts import Transcript
from turnfold.store.database import MEMORY
from turnfold.tokens import MESSAGE_OVERHEAD, image_tokens, o200k, text_tokens

POLICIES = ("client", "trimming", "turnfold")
TRIED: tuple[Budget, ...] = ("auto", 16_000, 32_000, 64_000)
"""The budgets among which the best is looked for, beside the one that was asked for."""
MOST_STARVED = 5.0
"""The percentage of starved calls above which a cheaper budget is not the better one."""
_REFETCHED, _REFETCH_REPLY = 2_000, 100
"""The tokens that a starved call is charged for fetching, and for asking."""


@dataclass(frozen=True, slots=True)
class Piece:
    """One message of a prompt."""

    sent: Json
    role: str
    tokens: int
    text: str

    @classmethod
    def of(cls, message: Message) -> "Piece":
        tokens = sum(text_tokens(part, o200k) + image_tokens(part, "") for part in message.parts)
        return cls(message.original, message.role, MESSAGE_OVERHEAD + tokens, readable(message))


@dataclass(frozen=True, slots=True)
class Call:
    scores: dict[Budget | str, Score]
    """By policy, and for turnfold also by each budget that was tried."""
    needs: int
    lines: int
    token_price: float | None
    """Of a plain input token, in dollars."""
    reported_cost: float | None


@dataclass(frozen=True, slots=True)
class Run:
    """What is kept of a replay. Its `figures` are as `--json` gives them."""

    name: str
    calls: list[Call]
    terms: Terms
    figures: Json


class Replay:
    """One run, fed turn by turn to conversations that build a prompt before each of its replies.

    `seen` marks the calls of the runs before. A fork repeats them, and they are left out.
    """

    def __init__(self, transcript: Transcript, options: Options, seen: set[int]) -> None:
        self._transcript, self._options, self._seen = transcript, options, seen
        self._pieces = pieces = [Piece.of(message) for message in transcript.messages]
        groups = groupby(range(len(pieces)), lambda at: pieces[at].role == "assistant")
        self.turns = [list(places) for _, places in groups]
        """The places of each reply's messages, and of those between two replies."""
        self.calls: list[Call] = []
        self.terms = terms = Terms(transcript, [piece.tokens for piece in pieces], options)
        self._now, self._earlier, self._marks = terms.start or 0.0, "", list[int]()
        self.conversation = self._opened(options.budget)
        pinned = sum(map(o200k, transcript.pins))
        self._client = Client(terms, pinned)
        self._last: dict[Budget | str, list[Piece]] = {}
        self._policies: dict[Budget | str, Conversation | int] = {
            "trimming": self.conversation.budget - terms.tools - pinned,
            options.budget: self.conversation,
        }
        """Each is a conversation that folds, or the room to trim to."""
        whole = terms.tools + _size(pieces)
        for budget in (each for each in TRIED if each != options.budget):
            # A budget that the run never nears sends it whole, which needs no conversation.
            if budget != "auto" and whole < budget * 0.8 and not (options.results or pinned):
                self._policies[budget] = budget
            else:
                self._policies[budget] = self._opened(budget)

    def _opened(self, budget: Budget) -> Conversation:
        terms = self.terms
        window = max(2, round((terms.window - terms.unrecorded) / terms.scale))
        conversation = open(
            self._transcript.name,
            store=MEMORY,
            budget=budget,
            window=window if budget == "auto" else None,
            results=self._options.results,
            cache=asdict(terms.cache),
            clock=lambda: self._now,
        )
        for text in self._transcript.pins:
            conversation.pin(text)
        return conversation

    def take(self, turn: list[int]) -> None:
        """Add the next turn, and if it is a reply, first score the call that gave it."""
        transcript, start, end = self._transcript, turn[0], turn[-1] + 1
        messages, pieces = transcript.messages[start:end], self._pieces[start:end]
        if start and pieces[0].role == "assistant":
            report = next(filter(None, map(transcript.reports.get, turn)), Report())
            needs = Needs.of((call for m in messages for call in m.tool_calls), self._earlier)
            call = self._call(report, needs, start, _size(pieces))
            around = [piece.sent for piece in self._pieces[start - 1 : end]]
            self._marks.append(hash((report.id, repr(around))))
            if not (transcript.can_fork and self._marks[-1] in self._seen):
                self.calls.append(call)
        for policy in self._policies.values():
            if isinstance(policy, Conversation):
                policy.extend(messages)
        self._client.history += _size(pieces)
        self._earlier = "\n".join([self._earlier, *(piece.text for piece in pieces)])[-LOOK_BACK:]

    def _call(self, report: Report, needs: Needs, upto: int, reply: int) -> Call:
        terms, before, self._now = self.terms, self._now, max(self._now, report.time or 0)
        is_warm = bool(self._last) and self._now - before < terms.cache.ttl
        tariff, theirs = self._client.call(report.usage, is_warm, reply)
        scores: dict[Budget | str, Score] = {"client": theirs}
        for name, policy in list(self._policies.items()):
            last = self._last.get(name, [])
            try:
                if isinstance(policy, Conversation):
                    self._last[name] = self._folded(policy, last)
                else:
                    self._last[name] = _trimmed(self._pieces, upto, policy)
                scores[name] = _score(self._last[name], last, needs, tariff)
            except BudgetTooSmall:
                if name == self._options.budget:
                    raise
                del self._policies[name]
        scores["turnfold"] = scores[self._options.budget]
        reported = cost_of(report.model or terms.model, report.usage, report.time)
        token_price = terms.prices.input if terms.prices else None
        return Call(scores, len(needs), len(needs.lines), token_price, reported)

    def _folded(self, conversation: Conversation, last: list[Piece]) -> list[Piece]:
        """turnfold's prompt, read back from its request, so that what is scored is what is sent."""
        format = self._transcript.format
        request = conversation.prompt(self._transcript.tools).request(format, cache=None)
        items = provider(format).messages_in(request)
        known = _shared(last, items)
        return known + [Piece.of(parse(item, format)) for item in items[len(known) :]]

    def run(self, saved_as: str | None = None) -> Run:
        """Call it after the last turn."""
        self._seen.update(self._marks)
        transcript, terms, calls = self._transcript, self.terms, self.calls
        looped = self.conversation.loops.get_loop_summary()
        replies = [charge.seq for charge in self.conversation.usage.charges]
        facts = {
            "source": transcript.source,
            "kind": transcript.kind,
            "messages": len(transcript.messages),
            "left_out": transcript.left_out,
            "loops_seen": looped["total_loops"],
            "wasted_calls": looped["wasted_calls"],
            "loops": [
                {"call": bisect(replies, loop["seq"]), "wasted_calls": loop["wasted"]}
                | {key: loop[key] for key in ("kind", "level", "description")}
                for loop in looped["loops"]
            ],
            "model": terms.model,
            "cache": asdict(terms.cache),
            "unrecorded_tokens": terms.unrecorded,
            **figures(calls),
            "tokens_by_call": {each: [c.scores[each].tokens for c in calls] for each in POLICIES},
            "saved_as": saved_as,
        }
        return Run(transcript.name, calls, terms, facts)


def _trimmed(pieces: list[Piece], upto: int, room: int) -> list[Piece]:
    """All that comes before the first reply, then the newest whole steps that fit."""
    opening = list(takewhile(lambda piece: piece.role != "assistant", pieces))
    start, room = upto, room - _size(opening)
    while start > len(opening) and (room := room - pieces[start - 1].tokens) >= 0:
        start -= 1
    return [*opening, *dropwhile(lambda piece: piece.role == "tool", pieces[start:upto])]


def _score(prompt: list[Piece], last: list[Piece], needs: Needs, tariff: Tariff) -> Score:
    same = _shared(last, [piece.sent for piece in prompt])
    score = tariff.score(_size(prompt), _size(same))
    names, lines = needs.missing_from("\n".join(piece.text for piece in prompt) if needs else "")
    starved = names + lines > STARVED_SHARE * len(needs)
    again = tariff.cost(score.tokens + _REFETCHED, score.tokens, _REFETCH_REPLY)
    cost = score.cost + starved * again
    return Score(score.tokens, score.cached, cost, len(same) < len(last), starved, lines)


def _shared(last: list[Piece], sent: Sequence[Json]) -> list[Piece]:
    """The start of the last prompt that is sent again, which a provider's cache would have."""
    pairs = zip(last, sent, strict=False)
    return [piece for piece, _ in takewhile(lambda pair: pair[0].sent == pair[1], pairs)]


def _size(pieces: Iterable[Piece]) -> int:
    return sum(piece.tokens for piece in pieces)


def totals_of(runs: Sequence[Run]) -> Json:
    loops = {key: sum(run.figures[key] for run in runs) for key in ("loops_seen", "wasted_calls")}
    return figures([call for run in runs for call in run.calls]) | loops


def figures(calls: Sequence[Call]) -> Json:
    """The totals of some calls. Shares are percentages, and None when there is nothing to share."""
    needy = sum(call.needs > 0 for call in calls)
    # Runs of several models are weighed in money, unless a price is unknown.
    is_priced = bool(calls) and all(call.token_price for call in calls)

    def cost(policy: Budget | str) -> float:
        return sum(c.scores[policy].cost * ((is_priced and c.token_price) or 1) for c in calls)

    def of(policy: Budget | str) -> Json:
        scores = [call.scores[policy] for call in calls]
        tokens, starved = sum(s.tokens for s in scores), sum(s.starved for s in scores)
        missing = sum(score.lines_missing for score in scores)
        is_judged = policy != "client"  # its actions are the measure of what was needed
        return {
            "bill": _percent(cost(policy), cost("client")),
            "cost": cost(policy) if is_priced else None,
            "peak_tokens": max((score.tokens for score in scores), default=0),
            "folds": sum(score.folded for score in scores),
            "input_tokens": tokens,
            "cache_share": _percent(sum(score.cached for score in scores), tokens),
            "starved_calls": starved,
            "starved": _percent(starved, needy * is_judged),
            "lines_missing": _percent(missing, sum(call.lines for call in calls) * is_judged),
        }

    budgets = [name for name in (calls[0].scores if calls else ()) if name not in POLICIES]
    budgets.sort(key=lambda budget: budget if isinstance(budget, int) else 0)
    tried = [{"budget": b, **of(b)} for b in budgets if all(b in call.scores for call in calls)]
    reported = [call.reported_cost for call in calls if call.reported_cost is not None]
    return {
        "calls": len(calls),
        "calls_with_needs": needy,
        "reported_cost": sum(reported) if reported else None,
        "policies": {policy: of(policy) for policy in POLICIES},
        "budgets": tried,
        "best": _best(tried),
    }


def _best(tried: Iterable[Json]) -> Budget | None:
    """The cheapest budget that starves few calls, if it saves anything. `auto` wins a near tie."""
    fair = [t for t in tried if (t["starved"] or 0) <= MOST_STARVED and (t["bill"] or 100) < 99.5]
    best = min(fair, key=lambda each: each["bill"] - (each["budget"] == "auto"), default=None)
    return best["budget"] if best else None


def _percent(part: float, whole: float) -> float | None:
    return round(100 * part / whole, 1) if whole else None
