"""Recognising a provider's "too long", in an SDK's exception, an error body or a stream event."""

import re
from typing import Any

from msgspec import Struct

from turnfold.formats.plain import field_of

_SIGNS = re.compile(
    r"context_length_exceeded|exceed_context_size_error|request_too_large|prompt is too long"
    r"|maximum context length"
    r"|exceeds? (?:the )?(?:model's |available )?context (?:limit|window|size)"
    r"|input token count.{0,40}exceeds the maximum|input is too long",
    re.IGNORECASE,
)
_N = r"(\d[\d,]{0,14})"
_LIMITS = (
    rf"maximum context length (?:is|of) {_N}",
    rf"tokens > {_N} maximum",
    rf"\+ [\d,]+ > {_N}",
    rf"n_ctx\W+{_N}",
    rf"context size \({_N}",
    rf"exceeds the maximum[^(]{{0,40}}\({_N}\)",
    rf"configured limit of {_N}",
)
_COUNTS = (
    rf"too long: {_N} tokens",
    rf"limit: {_N} \+",
    rf"resulted in {_N} tokens",
    rf"\({_N} in the messages",
    rf"n_prompt_tokens\W+{_N}",
    rf"request \({_N} tokens",
    rf"input token count \({_N}\)",
)
_REPLIES = (rf"\+ {_N} >", rf"{_N} in the completion", rf"requested {_N} output tokens")


class Overflow(Struct, frozen=True):
    """The model's window, the prompt's true size and the room asked for the reply; 0 if untold."""

    limit: int
    count: int
    reply: int
    of_bytes: bool = False
    """Whether the request was too heavy to carry, which tells nothing of the window."""


def read_overflow(error: Any) -> Overflow | None:
    status = getattr(error, "status_code", None)
    if field_of(error, "type") == "response.failed":  # the rest of it echoes the request
        error = field_of(field_of(error, "response"), "error")
    text = f"{str(error)[:20_000]} {str(getattr(error, 'body', ''))[:20_000]}"
    if status != 413 and (status == 429 or not _SIGNS.search(text)):
        return None

    def number(patterns: tuple[str, ...]) -> int:
        matches = (re.search(pattern, text) for pattern in patterns)
        return next((int(match[1].replace(",", "")) for match in matches if match), 0)

    limit = number(_LIMITS)
    of_bytes = not limit and (status == 413 or "request_too_large" in text)
    return Overflow(limit, number(_COUNTS), number(_REPLIES), of_bytes)
