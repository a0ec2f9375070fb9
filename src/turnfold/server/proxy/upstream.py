"""Calling the provider: where a request goes, and which headers cross in each direction."""

import math
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from urllib.parse import quote

import anyio
import httpx2
from starlette.exceptions import HTTPException
from starlette.requests import Request

from turnfold.errors import InvalidInput, NotFound
from turnfold.server.proxy.routes import route_for

SILENCE_SECONDS = 600
CONNECT_SECONDS = 10

Headers = list[tuple[bytes, bytes]]

_ONE_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"te"),
    *(b"proxy-connection", b"trailer", b"transfer-encoding", b"upgrade", b"content-length"),
}
# Cookies and origins belong to this server's own address, and so does the inspector's sign-in.
_NOT_SENT = _ONE_HOP | {b"host", b"accept-encoding", b"expect", b"cookie", b"origin", b"referer"}
_NOT_RETURNED = _ONE_HOP | {b"content-encoding", b"date", b"set-cookie", b"alt-svc"}
_OF_THE_BODY = {b"content-encoding", b"content-md5", b"content-digest"}
_VIA = re.compile(rb"/via/(\w+)(?=/)")
_VERBATIM = "%/?:@!$&'()*+,;=[]"


class Upstream:
    """`bases` is the base URL that clients had before, or several by name, each at /via/NAME."""

    def __init__(self, bases: str | Mapping[str, str], timeout: float | None) -> None:
        named = {"": bases} if isinstance(bases, str) else bases
        self._bases = {name: _checked(url) for name, url in named.items()}
        silence = SILENCE_SECONDS if timeout is None else timeout
        if not 0 < silence < math.inf:
            raise InvalidInput(f"The timeout must be a number of seconds above 0, not {timeout}.")
        self._timeouts = httpx2.Timeout(silence, connect=min(CONNECT_SECONDS, silence))
        self._client: httpx2.AsyncClient | None = None

    def url_for(self, request: Request) -> httpx2.URL:
        if {".", ".."} & set(re.split(r"[/\\]", request.scope["path"])):
            raise NotFound("Only a provider's routes are passed on, and '..' leads out of them.")
        path: bytes = request.scope["raw_path"]
        name = ""
        if via := _VIA.match(path):
            name, path = via[1].decode(), path[via.end() :]
        # Codex has one base URL for a key and for a ChatGPT login, whose requests go elsewhere.
        login = (
            self._bases.get(f"{name} login") if "chatgpt-account-id" in request.headers else None
        )
        if not (url := login or self._bases.get(name)):
            raise NotFound("There is no upstream for this path.")
        base, _, query = url.raw_path.partition(b"?")
        base = base.rstrip(b"/")
        path = base + path if via else _joined(base, path, route_for(request).adds_version)
        query = b"&".join(filter(None, (query, request.scope["query_string"])))
        return url.copy_with(
            raw_path=quote(path + (b"?" + query if query else b""), _VERBATIM).encode()
        )

    @asynccontextmanager
    async def call(self, request: Request, body: bytes | None) -> AsyncIterator[httpx2.Response]:
        """The answer to the client's request, with another body if given. Leaving hangs up."""
        if self._client is None:
            limits = httpx2.Limits(max_connections=None, max_keepalive_connections=64)
            self._client = httpx2.AsyncClient(limits=limits)
        # Not `build_request`, which would add one caller's cookies to another's request.
        outgoing = httpx2.Request(
            request.method,
            self.url_for(request),
            headers=_crossing(
                request.headers.raw, _NOT_SENT if body is None else _NOT_SENT | _OF_THE_BODY
            ),
            content=await request.body() if body is None else body,
            extensions={"timeout": self._timeouts.as_dict()},
        )
        response = None
        try:
            response = await self._client.send(outgoing, stream=True)
            yield response
        except httpx2.HTTPError as error:
            raise self._failure(error, outgoing.url, began=response is not None) from None
        finally:
            if response is not None:
                with anyio.CancelScope(shield=True):
                    await response.aclose()

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()

    def _failure(self, error: httpx2.HTTPError, url: httpx2.URL, *, began: bool) -> HTTPException:
        """The client reads this, so it names only the host: the rest of a URL may be secret."""
        place, kind = f"The upstream at {url.netloc.decode()}", type(error).__name__
        if isinstance(error, httpx2.TimeoutException):
            connecting = isinstance(error, httpx2.ConnectTimeout)
            seconds = self._timeouts.connect if connecting else self._timeouts.read
            return HTTPException(504, f"{place} was silent for {seconds:g} s. Try again.")
        if began:
            return HTTPException(502, f"{place} broke off its reply ({kind}). Try again.")
        why = f"{kind}: {error}" if isinstance(error, httpx2.ConnectError) else kind
        return HTTPException(502, f"{place} gave no answer ({why}). Check that it is up.")


def _checked(given: str) -> httpx2.URL:
    try:
        url = httpx2.URL(given.strip())
    except (httpx2.InvalidURL, UnicodeError):
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) >> 16:
        raise InvalidInput(
            "The upstream must be the base URL that the client had before, starting with "
            "http:// or https://, as in https://api.openai.com/v1."
        )
    return url


def _joined(base: bytes, path: bytes, adds_version: bool) -> bytes:
    """The upstream's path. What the base already ends with is not said twice."""
    if base and path.startswith(b"/v1/") and not adds_version:
        return base + path.removeprefix(b"/v1")  # here /v1 stands for the whole of the old base
    starts = (path[: slash.start()] for slash in re.finditer(b"/", path))
    return base + path.removeprefix(max(filter(base.endswith, starts), key=len))


def returned_headers(response: httpx2.Response) -> Headers:
    return _crossing(response.headers.raw, _NOT_RETURNED)


def is_stream(response: httpx2.Response) -> bool:
    return response.is_success and "text/event-stream" in response.headers.get("content-type", "")


def _crossing(headers: Headers, unwanted: set[bytes]) -> Headers:
    lowered = [(name.lower(), value) for name, value in headers]
    named = b",".join(value for name, value in lowered if name == b"connection").lower()
    unwanted = unwanted | {name.strip() for name in named.split(b",")}
    return [(n, v) for n, v in lowered if n not in unwanted and not n.startswith(b"x-turnfold-")]
