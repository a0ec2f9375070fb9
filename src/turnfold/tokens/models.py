"""What is known of a model by its name: its window, its prices and the terms of its cache.

The figures are the maker's list prices, from the table that genai-prices bundles. Nothing is ever
fetched. The table takes half a second to load, so it is loaded when a model is first looked up.
"""

import re
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_OPENAI_OUTPUT = 128_000
"""What OpenAI's windows of these sizes set aside for output. The table gives only the total."""
_OPENAI_TOTALS = (400_000, 1_050_000)
_FAMILY_WINDOWS = {
    r"claude-.+": 200_000,
    r"gemini-[\d.]+-(pro|flash)(-lite)?(-preview)?": 1_048_576,
    r"gpt-[5-9](?!.*(chat|audio|realtime|image|search)).*": 272_000,
}
"""The table lags behind the newest models. One that it lacks gets its family's least window."""


class Cache(Struct, frozen=True):
    """A cache's prices, as shares of a plain input token, and its lifetime in seconds."""

    read: float
    write: float
    ttl: float


_CLAUDE_CACHE = {False: Cache(0.1, 1.25, 300), True: Cache(0.1, 2.0, 3_600)}


class Prices(Struct, frozen=True):
    """US dollars for one token of each kind."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    long_cache_write: float


def window_of(model: str) -> int | None:
    """The most tokens that the model takes as input."""
    if (found := _look_up(model)) and (window := found[1].context_window):
        is_total = found[0] == "openai" and window in _OPENAI_TOTALS
        return window - _OPENAI_OUTPUT if is_total else window
    name = _bare(model)
    return next((size for kin, size in _FAMILY_WINDOWS.items() if re.fullmatch(kin, name)), None)


def prices_of(model: str, size: int = 0, at: float | None = None) -> Prices | None:
    """The prices for a prompt of `size` tokens, since long ones may cost more, at the time `at`."""
    if (found := _look_up(model)) is None:
        return None
    listed = found[1].get_prices(
        datetime.now(UTC) if at is None else datetime.fromtimestamp(at, UTC)
    )

    def price(kind: str) -> float | None:
        value = getattr(listed, f"{kind}_mtok", None)
        if value is not None and hasattr(value, "tiers"):
            value = [value.base, *(tier.price for tier in value.tiers if size > tier.start)][-1]
        return None if value is None else float(value) / 1e6

    plain, output, read = price("input"), price("output"), price("cache_read")
    if not plain or output is None:
        return None
    write = price("cache_write") or plain
    # The table lacks the price of OpenAI's long lifetime, which is twice that of the short one.
    long_write = price("cache_write_1h") or (2 * write if write > plain else plain)
    return Prices(plain, output, plain if read is None else read, write, long_write)


def cache_of(model: str, long: bool = False) -> Cache | None:
    """The terms of the model's cache. `long` is for a request that asks for the longer lifetime."""
    if (found := _look_up(model)) is None or (prices := prices_of(model)) is None:
        return _CLAUDE_CACHE[long] if _bare(model).startswith("claude-") else None
    # The table has no lifetimes. Makers that charge for a write promise one, and others do not.
    if found[0] == "anthropic":
        ttl = _CLAUDE_CACHE[long].ttl
    elif found[0] == "openai" and prices.cache_write > prices.input:
        ttl = 43_200 if long else 1_800
    else:
        ttl = 600
    write = prices.long_cache_write if long else prices.cache_write
    return Cache(round(prices.cache_read / prices.input, 4), round(write / prices.input, 4), ttl)


def _bare(model: str) -> str:
    """A model's name without what a gateway or cloud adds to it."""
    name = model.lower().rpartition("/")[2]
    name = re.sub(r"^(\w+\.)?anthropic\.|-v\d+:\d+$|@\w+$|\[1m\]$", "", name)
    # A tag, as in deepseek-r1:7b, marks a local or special copy, with other prices and windows.
    return "" if ":" in name or len(name) > 100 else name


@lru_cache(maxsize=256)
def _look_up(model: str) -> "tuple[str, ModelInfo] | None":
    """A model's maker, and its entry in the table."""
    if not (name := _bare(model)):
        return None
    from genai_prices.data_snapshot import get_snapshot

    try:
        maker, info = get_snapshot().find_provider_model(name, None, None, None)
    except LookupError:
        return None
    return maker.id, info
