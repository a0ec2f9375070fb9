"""JSON replies that carry any recorded text, and the status that goes with each error."""

import json
from typing import Any

import msgspec
from starlette.requests import HTTPConnection
from starlette.responses import Response

from turnfold.errors import InvalidInput, NotFound, StoreError, TurnfoldError
from turnfold.messages import Json
from turnfold.projects.items import DuplicateItemError, OutOfRange

_STATUSES: dict[type[TurnfoldError], int] = {
    NotFound: 404,
    DuplicateItemError: 409,
    OutOfRange: 400,
    InvalidInput: 422,
    StoreError: 503,
}
"""Any other, such as a budget that is exceeded or too small, is 400."""
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}


class JsonReply(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        try:
            return msgspec.json.encode(content)
        except UnicodeEncodeError:  # a lone surrogate, which only an escape can carry
            return json.dumps(msgspec.to_builtins(content), separators=(",", ":")).encode()


def refusal(request: HTTPConnection, status: int, detail: str) -> Response:
    """An error in the shape that the request's client can read."""
    body = provider_error(request, status, detail) if is_proxied(request) else {"detail": detail}
    return JsonReply(body, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


def provider_error(request: HTTPConnection, status: int, detail: str) -> Json:
    message = f"turnfold: {detail}"
    if is_anthropic(request):
        kind = (
            _ANTHROPIC_KINDS.get(status, "invalid_request_error") if status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, "message": message}}
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"type": kind, "message": message, "param": None, "code": None}}


def is_proxied(request: HTTPConnection) -> bool:
    path: str = request.scope["path"]
    return path.startswith("/v1/")


def is_anthropic(request: HTTPConnection) -> bool:
    path: str = request.scope["path"]
    return "anthropic-version" in request.headers or path.startswith("/v1/messages")


def status_of(error: TurnfoldError) -> int:
    return next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 400)
