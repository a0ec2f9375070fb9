"""Replaying a run, and pricing turnfold's prompts beside its own client's and plain trimming.

Every policy is priced by one method, so that none gains from a kinder model of the cache. Each
call pays for its prompt, with the system prompt and tools that the file leaves out, and for its
reply. The client's recorded usage sets the terms of that call for all of them: how large the
history really was, and whether the cache really held. Without usage, the times and our count do.
"""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from typing import Literal

from msgspec.structs import asdict

from turnfold.conversation.conversation import Conversation, open
from turnfold.conversation.usage import CLIENT_WINDOW, HIT, SUMMARISED_AT, SUMMARY_TOKENS, cost_of
from turnfold.errors import BudgetTooSmall
from turnfold.formats.provider import Usage
from turnfold.formats.registry import parse, provider
from turnfold.formats.tools import tools_text
from turnfold.messages import Json, Message
from turnfold.replay.agents import Report
from turnfold.replay.needs import LOOK_BACK, STARVED_SHARE, Needs, readable
from turnfold.replay.transcripts import Transcript
from turnfold.state.sent import CACHE_READ, CACHE_WRITE
from turnfold.store.database import MEMORY
from turnfold.tokens import MESSAGE_OVERHEAD, image_tokens, margin, o200k, text_tokens
from turnfold.tokens.models import Cache, cache_of, prices_of, window_of

Budget = int | Literal["auto"]

POLICIES = ("client", "trimming", "turnfold")
TRIED: tuple[Budget, ...] = ("auto", 16_000, 32_000, 64_000)
"""The budgets among which the best is looked for, beside the one that was asked for."""
MOST_STARVED = 5.0
"""The percentage of starved calls above which a cheaper budget is not the better one."""
_DEFAULT_CACHE, _DEFAULT_OUTPUT = Cache(CACHE_READ, CACHE_WRITE, 300), 5.0
_REFETCHED, _REFETCH_REPLY = 2_000, 100
"""The tokens that a starved call is charged for fetching, and for asking."""
_SHRUNK = 0.7
"""A client whose prompt falls below this share of the one before has summarised it."""


@dataclass(frozen=True, slots=True)
class Options:
    budget: Budget
    cache_read: float | None = None
    cache_write: float | None = None
    results: Json | None = None


@dataclass(frozen=True, slots=True)
class Score:
    """How one policy's prompt served one call. `cost` is in plain input tokens."""

    tokens: int
    cached: int
    cost: float
    folded: bool = False
    starved: bool = False
    lines_missing: int = 0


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
class Piece:
    """One message of a prompt. Two are equal when a provider's cache would take them to be."""

    sent: Json
    role: str = field(compare=False)
    tokens: int = field(compare=False)
    text: str = field(compare=False)

    @classmethod
    def of(cls, message: Message) -> "Piece":
        tokens = sum(text_tokens(part, o200k) + image_tokens(part, "") for part in message.parts)
        return cls(message.original, message.role, MESSAGE_OVERHEAD + tokens, readable(message))


class Terms:
    """What a run's calls cost, and the room that they have, as far as its file tells."""

    def __init__(self, transcript: Transcript, pieces: list[Piece], options: Options) -> None:
        reports = transcript.reports.values()
        billed = {place: r.usage for place, r in transcript.reports.items() if r.usage.input}
        models = Counter(report.model for report in reports if report.model)
        self.model = max(models, key=models.__getitem__, default="")
        self.scale = margin(self.model.lower()) if billed else 1.0
        """The model's tokens for one of ours, as first guessed. Only `tools` is in ours."""
        self.tools = o200k(tools_text(transcript.tools))
        self.is_billed = bool(billed)
        self.unrecorded = 0
        """The system prompt and tools that the first billed call had, and the file lacks."""
        if billed and not transcript.tools:
            place = min(billed)
            recorded = self.scale * sum(piece.tokens for piece in pieces[:place])
            self.unrecorded = max(0, round(billed[place].input - recorded))
        self.fixed = self.unrecorded + self.scale * self.tools
        window = min(window_of(self.model) or CLIENT_WINDOW, CLIENT_WINDOW)
        self.window = max([window, *(usage.input for usage in billed.values())])
        is_long = any(usage.long_cache_write for usage in billed.values())
        cache = cache_of(self.model, is_long) or _DEFAULT_CACHE
        self.cache = Cache(
            cache.read if options.cache_read is None else options.cache_read,
            cache.write if options.cache_write is None else options.cache_write,
            cache.ttl,
        )
        times = [report.time for report in reports if report.time]
        self.start = times[0] if times else None
        self.prices = prices_of(self.model, at=self.start)
        self.output = self.prices.output / self.prices.input if self.prices else _DEFAULT_OUTPUT


@dataclass(frozen=True, slots=True)
class _Tariff:
    """The terms of one call, which are the same for every policy."""

    terms: Terms
    weight: float
    """The model's tokens for one of ours in the history, as the provider counted this call."""
    reply: float
    most_cached: float
    """How much of a prompt's start the provider still had."""

    def size(self, history: int) -> float:
        return self.terms.fixed + self.weight * history

    def cost(self, tokens: float, cached: float, reply: float) -> float:
        cache = self.terms.cache
        return cache.read * cached + cache.write * (tokens - cached) + self.terms.output * reply

    def score(self, history: int, shared: int) -> Score:
        """For a prompt with so much history, of which the call before had `shared`."""
        tokens, cached = self.size(history), min(self.size(shared), self.most_cached)
        return Score(round(tokens), round(cached), self.cost(tokens, cached, self.reply))


class _Client:
    """The run's own client, which sends everything since its latest summary."""

    def __init__(self, terms: Terms, pinned: int) -> None:
        self._terms = terms
        self._history, self._weight = pinned, terms.scale
        self._last, self._last_tokens = 0, 0

    def add(self, piece: Piece) -> None:
        self._history += piece.tokens

    def call(self, usage: Usage, is_warm: bool, reply: int) -> tuple[_Tariff, Score]:
        terms, before = self._terms, self._last_tokens
        tokens = usage.input or terms.fixed + self._weight * self._history
        if not usage.input and before and tokens > terms.window * SUMMARISED_AT:
            tokens = terms.fixed + SUMMARY_TOKENS
        has_summarised = tokens < before * _SHRUNK
        most_cached = math.inf if is_warm else 0
        if has_summarised:
            self._history = round(max(0, tokens - terms.fixed) / self._weight)
        elif usage.input:
            weight = (tokens - terms.fixed) / max(1, self._history)
            self._weight = min(max(weight, terms.scale / 2), terms.scale * 2)
            most_cached = math.inf if usage.cache_read >= HIT * before > 0 else usage.cache_read
        # Claude Code often records the output as it stood when the stream began.
        output = usage.output if usage.output > reply / 4 else terms.scale * reply
        tariff = _Tariff(terms, self._weight, output, most_cached)
        score = tariff.score(self._history, 0 if has_summarised else self._last)
        if has_summarised:
            summary = min(self._weight * self._history, SUMMARY_TOKENS)
            cost = score.cost + tariff.cost(before, before, summary)
            score = replace(score, cost=cost, folded=True)
        self._last, self._last_tokens = self._history, round(tokens)
        return tariff, score


class _Policy:
    """A way to choose a prompt from the history."""

    def __init__(self) -> None:
        self._last: list[Piece] = []

    def add(self, messages: list[Message], pieces: list[Piece]) -> None:
        raise NotImplementedError

    def prompt(self) -> list[Piece]:
        raise NotImplementedError

    def score(self, needs: Needs, tariff: _Tariff) -> Score:
        last, prompt = self._last, self.prompt()
        pairs = zip(last, prompt, strict=False)
        same = [new for _, new in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        self._last = prompt
        score = tariff.score(sum(p.tokens for p in prompt), sum(p.tokens for p in same))
        names, lines = needs.missing_from("\n".join(p.text for p in prompt) if needs else "")
        starved = names + lines > STARVED_SHARE * len(needs)
        again = tariff.cost(score.tokens + _REFETCHED, score.tokens, _REFETCH_REPLY)
        cost = score.cost + starved * again
        return Score(score.tokens, score.cached, cost, len(same) < len(last), starved, lines)


class _Trimming(_Policy):
    """All that comes before the first reply, then the newest whole steps that fit."""

    def __init__(self, room: int) -> None:
        super().__init__()
        self._room = room
        self._opening: list[Piece] = []
        self._steps: list[Piece] = []
        self._start = 0

    def add(self, messages: list[Message], pieces: list[Piece]) -> None:
        is_step = self._steps or pieces[0].role == "assistant"
        (self._steps if is_step else self._opening).extend(pieces)
        self._room -= sum(piece.tokens for piece in pieces)

    def prompt(self) -> list[Piece]:
        steps = self._steps
        while self._start < len(steps) and (self._room < 0 or steps[self._start].role == "tool"):
            self._room += steps[self._start].tokens
            self._start += 1
        return self._opening + steps[self._start :]


class _Folding(_Policy):
    """turnfold's prompts, read back from their requests, so that what is scored is what is sent."""

    def __init__(self, transcript: Transcript, conversation: Conversation) -> None:
        super().__init__()
        self._transcript = transcript
        self._conversation = conversation

    def add(self, messages: list[Message], pieces: list[Piece]) -> None:
        self._conversation.extend(messages)

    def prompt(self) -> list[Piece]:
        format, last = self._transcript.format, self._last
        request = self._conversation.prompt(self._transcript.tools).request(format, cache=None)
        items, known = provider(format).messages_in(request), 0
        while known < min(len(items), len(last)) and last[known].sent == items[known]:
            known += 1
        return last[:known] + [Piece.of(parse(item, format)) for item in items[known:]]


class Replay:
    """One run, fed to new conversations that build a prompt before each of its replies."""

    def __init__(self, transcript: Transcript, options: Options) -> None:
        self._transcript, self._options = transcript, options
        self._pieces = [Piece.of(message) for message in transcript.messages]
        self.terms = terms = Terms(transcript, self._pieces, options)
        self._now = terms.start or 0.0
        self.conversation = self._opened(options.budget)
        pinned = sum(map(o200k, transcript.pins))
        self._client = _Client(terms, pinned)
        self._policies: dict[Budget | str, _Policy] = {
            "trimming": _Trimming(self.conversation.budget - terms.tools - pinned),
            options.budget: _Folding(transcript, self.conversation),
        }
        whole = terms.tools + sum(piece.tokens for piece in self._pieces)
        for budget in (each for each in TRIED if each != options.budget):
            # A budget that the run never nears sends it whole, which needs no conversation.
            if budget != "auto" and whole < budget * 0.8 and not (options.results or pinned):
                self._policies[budget] = _Trimming(budget)
            else:
                self._policies[budget] = _Folding(transcript, self._opened(budget))
        self._last_time: float | None = None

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

    def calls(self, counted: set[int], advance: Callable[[int], None]) -> list[Call]:
        """Score each call. `advance` is told how many more messages are done.

        `counted` marks the calls of the runs before. A fork repeats them, and they are left out.
        """
        transcript, calls, marks, earlier = self._transcript, [], [], ""
        places = range(len(transcript.messages))
        for is_reply, group in groupby(places, lambda at: self._pieces[at].role == "assistant"):
            turn = list(group)
            span = slice(turn[0], turn[-1] + 1)
            messages, pieces = transcript.messages[span], self._pieces[span]
            if is_reply and span.start:
                report = next(filter(None, map(transcript.reports.get, turn)), Report())
                needs = Needs.of((call for m in messages for call in m.tool_calls), earlier)
                call = self._call(report, needs, sum(piece.tokens for piece in pieces))
                around = self._pieces[span.start - 1 : span.stop]
                marks.append(hash((report.id, repr([piece.sent for piece in around]))))
                if not (transcript.can_fork and marks[-1] in counted):
                    calls.append(call)
            for policy in self._policies.values():
                policy.add(messages, pieces)
            for piece in pieces:
                self._client.add(piece)
            earlier = "\n".join([earlier, *(piece.text for piece in pieces)])[-LOOK_BACK:]
            advance(len(messages))
        counted.update(marks)
        return calls

    def _call(self, report: Report, needs: Needs, reply: int) -> Call:
        terms, self._now = self.terms, max(self._now, report.time or 0)
        is_warm = self._last_time is not None and self._now - self._last_time < terms.cache.ttl
        self._last_time = self._now
        tariff, theirs = self._client.call(report.usage, is_warm, reply)
        scores: dict[Budget | str, Score] = {"client": theirs}
        for name, policy in list(self._policies.items()):
            try:
                scores[name] = policy.score(needs, tariff)
            except BudgetTooSmall:
                if name == self._options.budget:
                    raise
                del self._policies[name]
        scores["turnfold"] = scores[self._options.budget]
        reported = cost_of(report.model or terms.model, report.usage, report.time)
        token_price = terms.prices.input if terms.prices else None
        return Call(scores, len(needs), len(needs.lines), token_price, reported)

    def loops(self) -> Json:
        """What loop detection saw: the totals, and the newest loops with their model calls."""
        seen = self.conversation.loops.get_loop_summary()
        replies = [charge.seq for charge in self.conversation.usage.charges]
        loops = [
            {"call": bisect(replies, loop["seq"]), "wasted_calls": loop["wasted"]}
            | {key: loop[key] for key in ("kind", "level", "description")}
            for loop in seen["loops"]
        ]
        return {
            "loops_seen": seen["total_loops"],
            "wasted_calls": seen["wasted_calls"],
            "loops": loops,
        }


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
