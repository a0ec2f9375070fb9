"""Counting text, in o200k or with the user's own counter."""

import copy
import math
import zlib
from collections.abc import Callable, Sized
from typing import Any, SupportsFloat

from turnfold.errors import InvalidInput
from turnfold.text import safe_text

Count = Callable[[str], int]
_PROBES = ("The quick brown fox", "def f(x_1):\n\treturn  {}", "你好，世界 é 🙂", "1234567890" * 5)


def o200k(text: str) -> int:
    import toktok  # type: ignore[import-untyped]

    return int(toktok.batch_count([safe_text(text)], "o200k_base", threads=1)[0]) if text else 0


def as_count(counter: Any) -> Count:
    """A counting function from a function, or from a tiktoken or Hugging Face tokenizer."""
    if counter is None or counter is o200k:
        return o200k
    if hasattr(counter, "truncation") and hasattr(counter, "padding"):
        counter = _without_limits(counter)
    methods = (getattr(counter, name, None) for name in ("encode_ordinary", "encode"))
    encode = next(filter(callable, (*methods, counter)), None)
    if encode is None or isinstance(counter, str):
        raise InvalidInput("counter must be a function from text to a number, or a tokenizer.")

    def count(text: str) -> int:
        tokens: Any = encode(safe_text(text)) if text else 0
        if not isinstance(tokens, Sized | SupportsFloat):
            raise InvalidInput(f"counter must return a number or tokens, not {tokens!r}.")
        return len(tokens) if isinstance(tokens, Sized) else math.ceil(tokens)

    return count


def _without_limits(tokenizer: Any) -> Any:
    """A copy of a `tokenizers.Tokenizer` that neither cuts nor pads, as published ones often do."""
    tokenizer = copy.deepcopy(tokenizer)
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def fingerprint(count: Count) -> int:
    """Tells counters apart, so that one's stored counts are never taken for another's."""
    return 0 if count is o200k else zlib.crc32(repr([count(p) for p in _PROBES]).encode())
