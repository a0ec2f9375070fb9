"""Who is let in, and how much they may send. Every request passes here first, and is logged."""

import re
from urllib.parse import quote, unquote, unquote_to_bytes

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnfold.server.access import TOKEN_HEADER, Access, is_loopback
from turnfold.server.monitor import Monitor, note_fault
from turnfold.server.proxy.routes import PROXIED, is_proxied
from turnfold.server.proxy.wire import MOST_BYTES
from turnfold.server.replies import refusal

HEALTH = "/healthz"
SIGN_IN = "/sign-in"
SIGN_OUT = "/sign-out"

MIB = 1024 * 1024
BODY_LIMITS = {"/api/conversations": 128 * MIB, "/api/": 16 * MIB, "": MIB}
"""By the start of the path; the first that matches counts."""

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\[\]:/@\s]+))(?::(\d{1,5}))?")
_TOKEN_IN_PATH = re.compile(rb"/t/([^/]+)(?=%b)" % PROXIED.pattern.encode())


class Guard:
    def __init__(self, app: ASGIApp, *, access: Access, monitor: Monitor | None = None) -> None:
        self._app = app
        self._access = access
        self._monitor = monitor or Monitor()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        if given := _TOKEN_IN_PATH.match(scope["raw_path"]):
            _move_to_header(scope, given)
        request = HTTPConnection(scope)
        limit = next(size for start, size in BODY_LIMITS.items() if scope["path"].startswith(start))
        limit = MOST_BYTES if is_proxied(request) else limit
        with self._monitor.request(scope) as noted:

            async def sending(message: Message) -> None:
                noted.setdefault("status", message.get("status"))
                await send(message)

            try:
                refused = self._foreign(request) or self._unknown(request) or _long(request, limit)
                await (refused or self._app)(scope, _limited(receive, limit), sending)
            except Exception as error:
                note_fault(error)
                # A reply that has begun is left unfinished, which closes the connection.
                if "status" not in noted:
                    detail = "The server met a fault of its own. Its log says where."
                    await refusal(request, 500, detail)(scope, receive, sending)

    def _foreign(self, request: HTTPConnection) -> Response | None:
        if not self._access.loopback:
            return None
        if not _loopback_port(request.headers.get("host", "")):
            return refusal(request, 403, "The Host is foreign. Call this server as localhost.")
        if "origin" in request.headers and not _is_own_origin(request):
            return refusal(request, 403, "This server does not answer pages from another Origin.")
        return None

    def _unknown(self, request: HTTPConnection) -> Response | None:
        access, headers = self._access, request.headers
        path, method = request.scope["path"], request.scope["method"]
        # A tab may sign out after another has, when the cookie is already gone.
        if path in (HEALTH, SIGN_IN) or (path == SIGN_OUT and _is_own_origin(request)):
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        proxied = is_proxied(request)  # where Authorization holds the provider's key
        if (
            access.is_owner(request)
            or access.is_token(headers.get(TOKEN_HEADER, ""))
            or (not proxied and scheme.lower() == "bearer" and access.is_token(bearer))
        ):
            return None
        if access.is_signed_in(request):
            if method in ("GET", "HEAD") or _is_own_origin(request):
                return None
            return refusal(request, 403, "With the cookie, a change needs this server's Origin.")
        is_page = not proxied and not path.startswith("/api/")
        if is_page and method == "GET" and "text/html" in headers.get("accept", ""):
            target = request.scope["raw_path"] + b"?" + request.scope["query_string"]
            return RedirectResponse(f"{SIGN_IN}?next={quote(target.rstrip(b'?'), safe='')}", 303)
        ways = TOKEN_HEADER if proxied else f"Authorization: Bearer, or as {TOKEN_HEADER}"
        detail = f"The token is missing or wrong. Send the server's TURNFOLD_TOKEN as {ways}."
        if access.made_token:
            detail = (
                f"This needs the server's token, as {ways}. Use the one that it printed when it "
                "started, or start it with TURNFOLD_TOKEN set to a secret of your own."
            )
        return refusal(request, 401, detail)


def _move_to_header(scope: Scope, given: re.Match[bytes]) -> None:
    """A client of the proxy that can set only its base URL has the token there."""
    scope["raw_path"] = scope["raw_path"][given.end() :]
    scope["path"] = unquote(scope["raw_path"])
    token = TOKEN_HEADER.lower().encode(), unquote_to_bytes(given[1])
    scope["headers"] = [token, *scope["headers"]]


def _loopback_port(authority: str) -> str | None:
    """The port of a host and port, if the host is loopback."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[3] or "80") if match and is_loopback(match[1] or match[2]) else None


def _is_own_origin(request: HTTPConnection) -> bool:
    scheme, _, origin = request.headers.get("origin", "").lower().partition("://")
    host = request.headers.get("host", "").lower()
    if scheme not in ("http", "https") or not origin:
        return False
    port = _loopback_port(origin)
    return origin == host or (port is not None and port == _loopback_port(host))


def _long(request: HTTPConnection, limit: int) -> Response | None:
    length = request.headers.get("content-length", "")
    if length.isdecimal() and int(length) > limit:
        return refusal(request, 413, _over(limit))
    return None


def _limited(receive: Receive, limit: int) -> Receive:
    """For a body that comes in chunks, with no stated length."""
    received = 0

    async def counting() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise HTTPException(413, _over(limit))
        return message

    return counting


def _over(limit: int) -> str:
    return f"The body is over the limit of {limit // MIB} MiB ({limit} bytes). Send less at once."
