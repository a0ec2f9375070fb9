"""JSON replies that carry any recorded text, and the status that goes with each error."""

from typing import Any

from starlette.requests import HTTPConnection
from starlette.responses import Response

from turnfold.conversation.port import KeyReused
from turnfold.errors import InvalidInput, NotFound, StoreBusy, StoreError, TurnfoldError, WrongUser
from turnfold.projects.items import DuplicateItemError, OutOfRange
from turnfold.server.monitor import note
from turnfold.server.proxy import wire
from turnfold.server.proxy.routes import is_proxied, route_for

_STATUSES: dict[type[TurnfoldError], int] = {
    WrongUser: 403,
    NotFound: 404,
    DuplicateItemError: 409,
    KeyReused: 409,
    OutOfRange: 400,
    InvalidInput: 422,
    StoreError: 503,
}
"""Any other, such as a budget that is exceeded or too small, is 400."""
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
"""What goes with a refusal of that status."""


class JsonReply(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return wire.encode(content)


def refusal(request: HTTPConnection, status: int, detail: str) -> Response:
    """An error in the shape that the request's client can read."""
    body = {"detail": detail}
    if is_proxied(request):
        body = route_for(request).error(status, f"turnfold: {detail}")
    return JsonReply(body, status, HEADERS.get(status))


def detail_of(request: HTTPConnection, error: TurnfoldError) -> str:
    """What a caller is told. Where the store is, and why it failed, go to the log alone."""
    if isinstance(error, StoreError):
        note(error=str(error))
        if isinstance(error, StoreBusy):
            return "The store is busy, and nothing was stored. Try again shortly."
        return "The store failed. Try again; the server's log has the cause."
    return str(error).replace(f" in {request.app.state.opened.database.driver.label}", "")


def status_of(error: TurnfoldError) -> int:
    return next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 400)
