"""What a prompt costs in a replay, and what the run's own client paid.

Every policy is priced by one method, so that none gains from a kinder model of the cache. Each
call pays for its prompt, with the system prompt and tools that the file leaves out, and for its
reply. The client's recorded usage sets the terms of that call for all of them: how large the
history really was, and whether the cache really held. Without usage, the times and our count do.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

from turnfold.conversation.usage import CLIENT_WINDOW, HIT, SUMMARISED_AT, SUMMARY_TOKENS
from turnfold.formats.provider import Usage
from turnfold.formats.tools import tools_text
from turnfold.messages import Json
from turnfold.replay.transcripts import Transcript
from turnfold.state.sent import CACHE_READ, CACHE_WRITE
from turnfold.tokens import margin, o200k
from turnfold.tokens.models import Cache, cache_of, prices_of, window_of

Budget = int | Literal["auto"]

_DEFAULT_CACHE, _DEFAULT_OUTPUT = Cache(CACHE_READ, CACHE_WRITE, 300), 5.0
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


class Terms:
    """What a run's calls cost, and the room that they have, as far as its file tells.

    `sizes` has the tokens of each message.
    """

    def __init__(self, transcript: Transcript, sizes: list[int], options: Options) -> None:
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
            recorded = self.scale * sum(sizes[:place])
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
class Tariff:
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


class Client:
    """The run's own client, which sends everything since its latest summary."""

    def __init__(self, terms: Terms, pinned: int) -> None:
        self._terms = terms
        self.history, self._weight = pinned, terms.scale
        self._last, self._last_tokens = 0, 0

    def call(self, usage: Usage, is_warm: bool, reply: int) -> tuple[Tariff, Score]:
        terms, before = self._terms, self._last_tokens
        tokens = usage.input or terms.fixed + self._weight * self.history
        if not usage.input and before and tokens > terms.window * SUMMARISED_AT:
            tokens = terms.fixed + SUMMARY_TOKENS
        has_summarised = tokens < before * _SHRUNK
        most_cached = math.inf if is_warm else 0
        if has_summarised:
            self.history = round(max(0, tokens - terms.fixed) / self._weight)
        elif usage.input:
            weight = (tokens - terms.fixed) / max(1, self.history)
            self._weight = min(max(weight, terms.scale / 2), terms.scale * 2)
            most_cached = math.inf if usage.cache_read >= HIT * before > 0 else usage.cache_read
        # Claude Code often records the output as it stood when the stream began.
        output = usage.output if usage.output > reply / 4 else terms.scale * reply
        tariff = Tariff(terms, self._weight, output, most_cached)
        score = tariff.score(self.history, 0 if has_summarised else self._last)
        if has_summarised:
            summary = min(self._weight * self.history, SUMMARY_TOKENS)
            cost = score.cost + tariff.cost(before, before, summary)
            score = replace(score, cost=cost, folded=True)
        self._last, self._last_tokens = self.history, round(tokens)
        return tariff, score
