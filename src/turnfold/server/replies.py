"""JSON replies that carry any recorded text, and the status that goes with each error."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response

from turnfold.errors import InvalidInput, NotFound, StoreError, TurnfoldError
from turnfold.projects.items import DuplicateItemError, OutOfRange

_STATUSES: dict[type[TurnfoldError], int] = {
    NotFound: 404,
    DuplicateItemError: 409,
    OutOfRange: 400,
    InvalidInput: 422,
    StoreError: 503,
}
"""Any other, such as a budget that is exceeded or too small, is 400."""


class JsonReply(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        try:
            return msgspec.json.encode(content)
        except UnicodeEncodeError:  # a lone surrogate, which only an escape can carry
            return json.dumps(msgspec.to_builtins(content), separators=(",", ":")).encode()


def refusal(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    return JsonReply({"detail": detail}, status, headers)


def status_of(error: TurnfoldError) -> int:
    return next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 400)
