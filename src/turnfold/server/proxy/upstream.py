"""Calling the provider: where a request goes, and which headers cross in each direction."""

import math
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import quote

import anyio
import httpx2
from starlette.requests import Request

from turnfold.errors import InvalidInput, NotFound
from turnfold.server.replies import is_anthropic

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
_VERBATIM = "%/?:@!$&'()*+,;=[]"


class UpstreamFailed(Exception):
    """No whole answer came. The client reads this, so it holds no URL, which may be secret."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status


class Upstream:
    def __init__(self, url: str, timeout: float | None) -> None:
        try:
            self._base = httpx2.URL(url.strip())
        except (httpx2.InvalidURL, UnicodeError):
            self._base = httpx2.URL()
        port = self._base.port or 80
        if self._base.scheme not in ("http", "https") or not self._base.host or port >> 16:
            raise InvalidInput(
                "The upstream must be the base URL that the client had before, starting with "
                "http:// or https://, as in https://api.openai.com/v1."
            )
        self._silence = SILENCE_SECONDS if timeout is None else timeout
        if not 0 < self._silence < math.inf:
            raise InvalidInput(f"The timeout must be a number of seconds above 0, not {timeout}.")
        self._timeouts = httpx2.Timeout(self._silence, connect=min(CONNECT_SECONDS, self._silence))
        self._client: httpx2.AsyncClient | None = None

    def url_for(self, request: Request) -> httpx2.URL:
        """Anthropic's clients add /v1 to their base URL. OpenAI's have it in theirs."""
        path: str = request.scope["path"]
        if {".", ".."} & set(re.split(r"[/\\]", path)):
            raise NotFound("Only routes under /v1 are passed on, and '..' leads out of it.")
        base, _, query = self._base.raw_path.partition(b"?")
        base = base.rstrip(b"/")
        if not base.endswith(b"/v1") and (not base or is_anthropic(request)):
            base += b"/v1"
        rest = request.scope["raw_path"].removeprefix(b"/v1")
        query = b"&".join(filter(None, (query, request.scope["query_string"])))
        target = base + rest + (b"?" + query if query else b"")
        return self._base.copy_with(raw_path=quote(target, _VERBATIM).encode())

    @asynccontextmanager
    async def call(self, request: Request, body: bytes) -> AsyncIterator[httpx2.Response]:
        """The answer to the client's request with this body. Leaving early hangs up."""
        if self._client is None:
            limits = httpx2.Limits(max_connections=None, max_keepalive_connections=64)
            self._client = httpx2.AsyncClient(limits=limits)
        # Not `build_request`, which would add one caller's cookies to another's request.
        outgoing = httpx2.Request(
            request.method,
            self.url_for(request),
            headers=_crossing(request.headers.raw, _NOT_SENT),
            content=body,
            extensions={"timeout": self._timeouts.as_dict()},
        )
        response = None
        try:
            response = await self._client.send(outgoing, stream=True)
            yield response
        except httpx2.HTTPError as error:
            raise self._failure(error, began=response is not None) from None
        finally:
            if response is not None:
                with anyio.CancelScope(shield=True):
                    await response.aclose()

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()

    def _failure(self, error: httpx2.HTTPError, *, began: bool) -> UpstreamFailed:
        place, kind = f"The upstream at {self._base.netloc.decode()}", type(error).__name__
        if isinstance(error, httpx2.TimeoutException):
            connecting = isinstance(error, httpx2.ConnectTimeout)
            seconds = self._timeouts.connect if connecting else self._silence
            return UpstreamFailed(f"{place} was silent for {seconds:g} s. Try again.", 504)
        if began:
            return UpstreamFailed(f"{place} broke off its reply ({kind}). Try again.")
        why = f"{kind}: {error}" if isinstance(error, httpx2.ConnectError) else kind
        return UpstreamFailed(f"{place} gave no answer ({why}). Check that it is up.")


def returned_headers(response: httpx2.Response) -> Headers:
    return _crossing(response.headers.raw, _NOT_RETURNED)


def is_stream(response: httpx2.Response) -> bool:
    return response.is_success and "text/event-stream" in response.headers.get("content-type", "")


def _crossing(headers: Headers, unwanted: set[bytes]) -> Headers:
    lowered = [(name.lower(), value) for name, value in headers]
    named = b",".join(value for name, value in lowered if name == b"connection").lower()
    unwanted = unwanted | {name.strip() for name in named.split(b",")}
    return [(n, v) for n, v in lowered if n not in unwanted and not n.startswith(b"x-turnfold-")]
