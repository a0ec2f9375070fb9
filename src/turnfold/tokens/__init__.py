"""Counting tokens: `counters` for text, `sizes` for parts, and `correction` for whole prompts."""

from turnfold.tokens.amounts import parse_amount, parse_size
from turnfold.tokens.correction import FAR_BELOW, Correction, margin
from turnfold.tokens.counters import Count, as_count, fingerprint, o200k
from turnfold.tokens.sizes import JOIN_OVERHEAD, MESSAGE_OVERHEAD, image_tokens, text_tokens

__all__ = [
    "FAR_BELOW",
    "JOIN_OVERHEAD",
    "MESSAGE_OVERHEAD",
    "Correction",
    "Count",
    "as_count",
    "fingerprint",
    "image_tokens",
    "margin",
    "o200k",
    "parse_amount",
    "parse_size",
    "text_tokens",
]
