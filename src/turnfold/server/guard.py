"""Who is let in, and how much they may send. Every request passes here first."""

import ipaddress
import re
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnfold.server import cookie
from turnfold.server.replies import is_proxied, refusal

HEALTH = "/healthz"
SIGN_IN = "/sign-in"
TOKEN_HEADER = "X-Turnfold-Token"

MIB = 1024 * 1024
BODY_LIMITS = {"/api/conversations": 128 * MIB, "/v1/": 128 * MIB, "/api/": 16 * MIB, "": MIB}
"""By the start of the path; the first that matches counts."""

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\[\]:/@\s]+))(?::(\d{1,5}))?")


def is_loopback(host: str) -> bool:
    """Judged by how it is written: a name that merely resolves to loopback may be anyone's."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Guard:
    def __init__(self, app: ASGIApp, *, token: str | None, loopback: bool) -> None:
        self._app = app
        self._token = token
        self._loopback = loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = HTTPConnection(scope)
        limit = next(size for start, size in BODY_LIMITS.items() if scope["path"].startswith(start))
        refused = self._foreign(request) or self._unknown(request) or _too_large(request, limit)
        await (refused or self._app)(scope, _limited(receive, limit), send)

    def _foreign(self, request: HTTPConnection) -> Response | None:
        if not self._loopback:
            return None
        if not _loopback_port(request.headers.get("host", "")):
            return refusal(request, 403, "The Host is foreign. Call this server as localhost.")
        if "origin" in request.headers and not _is_own_origin(request):
            return refusal(request, 403, "This server does not answer pages from another Origin.")
        return None

    def _unknown(self, request: HTTPConnection) -> Response | None:
        token, headers = self._token, request.headers
        path, method = request.scope["path"], request.scope["method"]
        if not token or path in (HEALTH, SIGN_IN):
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        proxied = is_proxied(request)  # where Authorization holds the provider's key
        if cookie.is_token(headers.get(TOKEN_HEADER, ""), token) or (
            not proxied and scheme.lower() == "bearer" and cookie.is_token(bearer.strip(), token)
        ):
            return None
        if cookie.is_signed_in(request, token):
            if method in ("GET", "HEAD") or _is_own_origin(request):
                return None
            return refusal(request, 403, "With the cookie, a change needs this server's Origin.")
        is_page = not proxied and not path.startswith("/api/")
        if is_page and method == "GET" and "text/html" in headers.get("accept", ""):
            target = request.scope["raw_path"] + b"?" + request.scope["query_string"]
            return RedirectResponse(f"{SIGN_IN}?next={quote(target.rstrip(b'?'), safe='')}", 303)
        ways = TOKEN_HEADER if proxied else f"Authorization: Bearer, or as {TOKEN_HEADER}"
        detail = f"The token is missing or wrong. Send the server's TURNFOLD_TOKEN as {ways}."
        return refusal(request, 401, detail)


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


def _too_large(request: HTTPConnection, limit: int) -> Response | None:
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
