"""What a conversation's model calls used and cost, and what they might have cost without turnfold.

Nothing is stored for this. Each reply in the log carries its provider's report of usage, and the
prompt before it says what was folded. One pass over those events gives a `Charge` for each call,
and a `Bill` adds charges up.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import cast

from msgspec import Struct

from turnfold.events.core import Appended, Folded, Prompted, Reason, ToolsOffered
from turnfold.events.log import Log, Record
from turnfold.events.users import Forked
from turnfold.formats.provider import Usage
from turnfold.formats.registry import model_of, usage_of
from turnfold.formats.tools import tools_text
from turnfold.messages import OWN_TOOLS, READING_TOOLS, Message, ToolCall, ToolResult
from turnfold.state.history import message_of
from turnfold.state.settings import Settings
from turnfold.text import counted
from turnfold.tokens import o200k
from turnfold.tokens.models import cache_of, prices_of, window_of

CLIENT_WINDOW = 200_000
"""The window that coding agents keep to, also with a model that takes more."""
SUMMARISED_AT, SUMMARY_TOKENS = 0.8, 4_000
"""The share of its window at which a client is taken to summarise its history, and to what."""
HIT = 0.8
"""A call that reads this share of the prompt before it from the cache is no miss."""
_SURELY_CACHED = 4_096
"""Below this size, some models cache nothing."""


class Charge(Struct, frozen=True):
    """One model call. Its `usage` is empty if none was reported, and an unknown cost is None."""

    seq: int
    time: float
    context: str
    number: int
    """The prompt's number in its context, or 0 if turnfold did not build the prompt."""
    model: str
    usage: Usage
    cost: float | None = None
    cost_without: float | None = None
    """An estimate of the cost if the client had sent its own history."""
    miss: str = ""
    """Why the provider read the prompt anew and not from its cache, if it did."""


@dataclass(frozen=True)
class Bill:
    """Tokens by kind and money, in US dollars, for some model calls."""

    calls: int
    input_tokens: int
    """All of the input, whether it was cached or not."""
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    unpriced_calls: int
    """Calls that reported no usage, or whose model has no known price."""
    known_cost: float
    """The cost of the other calls."""
    estimate_without: float
    """What those other calls might have cost without turnfold."""
    charges: tuple[Charge, ...] = field(repr=False)

    @classmethod
    def of(cls, charges: Iterable[Charge]) -> "Bill":
        charges = tuple(charges)
        return cls(
            calls=len(charges),
            input_tokens=sum(charge.usage.input for charge in charges),
            output_tokens=sum(charge.usage.output for charge in charges),
            cache_read_tokens=sum(charge.usage.cache_read for charge in charges),
            cache_write_tokens=sum(charge.usage.cache_write for charge in charges),
            unpriced_calls=sum(charge.cost is None for charge in charges),
            known_cost=sum(charge.cost or 0.0 for charge in charges),
            estimate_without=sum(charge.cost_without or 0.0 for charge in charges),
            charges=charges,
        )

    @property
    def cost(self) -> float | None:
        """None if the cost of any call is unknown."""
        return None if self.unpriced_calls else self.known_cost

    @property
    def cached_share(self) -> float | None:
        return self.cache_read_tokens / self.input_tokens if self.input_tokens else None

    @property
    def by_model(self) -> dict[str, "Bill"]:
        return self.by(lambda charge: charge.model)

    @property
    def by_context(self) -> dict[str, "Bill"]:
        return self.by(lambda charge: charge.context)

    def by(self, key: Callable[[Charge], str]) -> dict[str, "Bill"]:
        groups = defaultdict[str, list[Charge]](list)
        for charge in self.charges:
            groups[key(charge)].append(charge)
        return {name: Bill.of(charges) for name, charges in groups.items()}

    def summary(self) -> list[str]:
        """A few plain sentences on what was used, spent and saved."""
        if not self.input_tokens:
            return [f"{counted(self.calls, 'model call')}. No usage was reported."]
        lines = [
            f"{counted(self.calls, 'model call')}: {self.input_tokens:,} tokens in "
            f"({self.cached_share:.0%} cached), {self.output_tokens:,} out."
        ]
        if self.unpriced_calls == self.calls:
            return [*lines, "The cost is unknown: there is no price for the model."]
        spent, without = self.known_cost, self.estimate_without
        verdict = "about the same"
        if without and abs(change := spent / without - 1) >= 0.005:
            verdict = f"turnfold cost {change:.0%} more" if change > 0 else f"{-change:.0%} saved"
        lines.append(
            f"Spent {dollars(spent)} at list prices. "
            f"Without turnfold, an estimated {dollars(without)}: {verdict}."
        )
        if self.unpriced_calls:
            others = counted(self.unpriced_calls, "call")
            lines.append(f"That leaves out {others} whose usage or price is unknown.")
        return lines


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    return f"${amount:,.2f}" if amount >= 0.1 or not amount else f"${max(amount, 0.0001):.4f}"


def cost_of(model: str, usage: Usage, at: float | None = None) -> float | None:
    """The list price of one call, or None if it is unknown."""
    if not usage.input or (prices := prices_of(model, usage.input, at)) is None:
        return None
    plain = max(0, usage.input - usage.cache_read - usage.cache_write)
    return (
        prices.input * plain
        + prices.cache_read * usage.cache_read
        + prices.cache_write * (usage.cache_write - usage.long_cache_write)
        + prices.long_cache_write * usage.long_cache_write
        + prices.output * usage.output
    )


def charges_in(log: Log) -> list[Charge]:
    """Every model call of a conversation, oldest first. Only what is new in the log is read."""
    with log.reading():
        meter: _Meter | None = log.local.get("meter")
        # A rollback gives an event's number to another, which has another time.
        if not meter or meter.seq > log.head or log.get(meter.seq).time != meter.time:
            meter = log.local["meter"] = _Meter(log)
        for record in log.read(None, after=meter.seq):
            meter.take(record)
        return list(meter.charges.values())


class _Meter:
    """Follows a log, and pairs each reply with the prompt that it answers."""

    def __init__(self, log: Log) -> None:
        self.seq, self.time = 1, log.get(1).time
        self.charges: dict[int, Charge] = {}
        self._log = log
        self._settings = Settings()
        self._contexts = defaultdict[str, _Calls](lambda: _Calls(self._settings))

    def take(self, record: Record) -> None:
        match event := record.event:
            case Prompted():
                calls = self._contexts[event.context]
                calls.wait_for_reply(record)
            case Forked():
                self.charges.clear()  # they were the other conversation's
            case Folded():
                self._contexts[event.context].own_tools = self._own_tools_in(event)
            case Appended():
                self._take_message(record, self._contexts[event.context], message_of(record))
            case _ if event.topic() == "settings":
                self._settings.apply(record, self._log)
        self.seq, self.time = record.seq, record.time

    def _take_message(self, record: Record, calls: "_Calls", message: Message) -> None:
        calls.count_recalls(message, cast(Appended, record.event).tokens)
        usage = usage_of(message)
        if message.role != "assistant":
            if calls.unreported:
                calls.asked, calls.unreported = None, 0
        elif usage.input or (calls.asked and not calls.unreported):
            # A reply can be several messages, of which only the last has the usage.
            self.charges.pop(calls.unreported, None)
            model = model_of(message) or self._settings.model
            self.charges[record.seq] = calls.charge(record, model, usage)

    def _own_tools_in(self, fold: Folded) -> int:
        offered = cast(ToolsOffered, self._log.get(fold.tools).event).schemas if fold.tools else []
        texts = (tools_text([schema]) for schema in offered)
        return sum(o200k(text) for text in texts if any(f'"{n}"' in text for n in OWN_TOOLS))


class _Calls:
    """One context's calls, beside those of an imagined client that has no turnfold.

    That client sends its whole history, and summarises it near its window. Its cache is hit
    whenever ours was, and also at our folds. It has none of turnfold's tools, nor calls to them.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.asked: Record | None = None
        """The prompt that waits for its reply."""
        self.unreported = 0
        """The reply to it that has come without usage so far."""
        self.own_tools = 0
        """The tokens of turnfold's own tool schemas."""
        self._recalls = set[str]()
        self._recalled = self._recalled_before = 0
        self._last: Charge | None = None
        self._caches = self._is_long = False
        self._client_size = self._summarised = 0

    def wait_for_reply(self, prompt: Record) -> None:
        self.asked, self.unreported, self._recalled_before = prompt, 0, self._recalled

    def count_recalls(self, message: Message, tokens: tuple[int, ...]) -> None:
        """Add up the calls to recall and search, and their results, which the client would lack."""
        for part, size in zip(message.parts, tokens, strict=False):
            if isinstance(part, ToolCall) and part.name in READING_TOOLS:
                self._recalls.add(part.id)
                self._recalled += size
            elif isinstance(part, ToolResult) and part.call_id in self._recalls:
                self._recalls.remove(part.call_id)
                self._recalled += size

    def charge(self, reply: Record, model: str, usage: Usage) -> Charge:
        prompt = cast(Prompted, self.asked.event) if self.asked else None
        time = (self.asked or reply).time / 1e6
        place = reply.seq, time, reply.event.key, prompt.number if prompt else 0
        if not usage.input:
            self.unreported = reply.seq
            return Charge(*place, model, usage)
        self._caches |= bool(usage.cache_read or usage.cache_write)
        self._is_long |= bool(usage.long_cache_write)
        cost = without = cost_of(model, usage, time)
        miss, is_ours = self._miss(prompt, model, usage, time)
        if prompt and cost is not None:
            called = {call.name for call in message_of(reply).tool_calls}
            is_hidden = called and called <= set(READING_TOOLS)
            client_hits = self._caches and (is_ours or not miss)
            client = [] if is_hidden else self._client_calls(prompt, model, usage, client_hits)
            without = sum(cost_of(model, each, time) or 0.0 for each in client)
        self.asked, self.unreported = None, 0
        self._last = Charge(*place, model, usage, cost, without, miss)
        return self._last

    def _miss(
        self, prompt: Prompted | None, model: str, usage: Usage, time: float
    ) -> tuple[str, bool]:
        """The cause of a cache miss, if there was one, and whether turnfold alone caused it."""
        if (last := self._last) is None:
            return ("" if usage.cache_read >= HIT * usage.input else "it is the first call"), False
        reason = prompt.reason if prompt else ""
        if not reason and usage.cache_read >= HIT * min(last.usage.input, usage.input):
            return "", False
        cache, pause = cache_of(model, self._is_long), time - last.time
        if model != last.model:
            return "the model changed", False
        if pause >= self._settings.cache.get("ttl", cache.ttl if cache else math.inf):
            return f"the cache had expired, after {round(pause / 60):,} minutes", False
        if reason:
            return f"it was folded, because {reason}", reason not in (Reason.SYSTEM, Reason.TOOLS)
        if last.usage.input < _SURELY_CACHED and not last.usage.cache_write:
            return "the prompt before may have been too short to be cached", False
        if not self._caches:
            return "the provider has reported no caching", False
        return "the provider dropped it, or a setting of the request changed", False

    def _client_calls(self, prompt: Prompted, model: str, usage: Usage, hits: bool) -> list[Usage]:
        """What the client would have used for this reply: one call, or two if it summarised."""
        counted_by_us = max(1, sum(prompt.sizes))
        # The provider's own tools add up several prompts in one report, so trust it only so far.
        scale = min(usage.input / counted_by_us, 2.0)
        beyond = prompt.full - counted_by_us - self.own_tools - self._recalled_before
        whole, fixed = usage.input + round(beyond * scale), round(prompt.sizes[0] * scale)
        if prompt.reason == Reason.REWOUND:
            self._summarised = 0
        before, size = self._client_size, max(1, whole - self._summarised)
        read = usage.cache_read
        if hits and self._last:
            read = before if prompt.reason else before + read - self._last.usage.input
        calls = []
        window = min(window_of(model) or CLIENT_WINDOW, CLIENT_WINDOW)
        if size > max(window * SUMMARISED_AT, usage.input, fixed + 2 * SUMMARY_TOKENS):
            calls.append(Usage(size, SUMMARY_TOKENS, max(0, min(read, size))))
            size, read = fixed + SUMMARY_TOKENS, min(read, fixed)
            self._summarised = whole - size
        self._client_size, read = size, max(0, min(read, size))
        # Of what was not read, the client writes to the cache as large a share as we did.
        share = (size - read) / max(1, usage.input - usage.cache_read)
        written = round(usage.cache_write * share), round(usage.long_cache_write * share)
        return [*calls, Usage(size, usage.output, read, *written)]
