"""Carrying one request over HTTP, from the client's body to the last byte of the reply."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import suppress
from typing import Any

import anyio
import httpx2
from anyio.to_thread import run_sync
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from turnfold.errors import NotFound, TurnfoldError, WrongUser
from turnfold.formats.streams import Assembler
from turnfold.messages import Json
from turnfold.recent import Recent
from turnfold.server.monitor import note, note_fault
from turnfold.server.proxy import wire
from turnfold.server.proxy.call import IN_STREAM, ModelCall
from turnfold.server.proxy.callers import NAME_HEADER, caller_of
from turnfold.server.proxy.routes import PROXIED, route_for
from turnfold.server.proxy.sessions import Sessions
from turnfold.server.proxy.upstream import Headers, Upstream, is_stream, returned_headers
from turnfold.server.proxy.wire import Event, events_in, fields
from turnfold.store.database import Database

MOST_LEARNED = 4_096

_JSON = [(b"content-type", b"application/json")]
# Whatever the upstream serves comes from this server's origin, which the inspector shares.
_INERT = [(b"content-security-policy", b"sandbox")]
_LINGER_SECONDS = 0.05


class Proxy:
    """What the requests of one server share. `timeout` is how long the upstream may stay silent.

    With `owner`, all are that one caller's. `settings` are as for `Sessions`.
    """

    def __init__(
        self,
        upstream: str | Mapping[str, str],
        database: Database,
        *,
        timeout: float | None = None,
        owner: str = "",
        **settings: Any,
    ) -> None:
        self.upstream = Upstream(upstream, timeout)
        self.sessions = Sessions(database, **settings)
        self.learned = Recent[Any](MOST_LEARNED)
        self.owner = owner
        self.served: set[str] = set()
        """The owner's conversations that have had a request."""

    def before(self, app: ASGIApp) -> ASGIApp:
        """Middleware that serves the proxy's paths, and leaves the others to `app`."""

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http" and PROXIED.match(scope["path"]):
                await Relay(self, Request(scope, receive), send).run()
            else:
                await app(scope, receive, send)
            if scope["type"] == "lifespan":
                await self.upstream.close()

        return serve


class Relay:
    def __init__(self, proxy: Proxy, request: Request, send: Send) -> None:
        self._proxy = proxy
        self._request = request
        self._send = send
        self._route = route_for(request)(request.scope["path"].rstrip("/"), {}, b"")
        self._call: ModelCall | None = None
        self._began = self._is_stream = False

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:

            async def until_hang_up() -> None:
                while (await self._request.receive())["type"] != "http.disconnect":
                    pass
                tasks.cancel_scope.cancel()

            try:
                body = await self._request.body()
                tasks.start_soon(until_hang_up)
                await self._serve(body)
            except ClientDisconnect:
                pass
            except HTTPException as error:
                note(error=error.detail)
                await self._fail(error.status_code, error.detail)
            except TurnfoldError as error:
                await self._fail({WrongUser: 403, NotFound: 404}.get(type(error), 400), str(error))
            finally:
                self._leave()
            tasks.cancel_scope.cancel()

    async def _serve(self, raw: bytes) -> None:
        request, route = self._request, self._route
        note(route="/v1/*")
        if request.headers.get("upgrade", "").lower() == "websocket":
            # On this status Codex turns to HTTP at once. On any other, it tries six more times.
            return await self._fail(426, "The proxy does not carry WebSockets. Use HTTP.")
        if request.method != "POST" or not route.paths.search(route.path):
            return await self._pass_through(None)
        note(route=route.label)
        call = await run_sync(self._begin_call, raw)
        if not call.is_folded:
            return await self._pass_through(call.body)
        again = True
        while again:
            async with self._proxy.upstream.call(request, call.body) as response:
                serve = self._stream if is_stream(response) else self._whole
                again = await serve(response, call)
        return None

    def _begin_call(self, raw: bytes) -> ModelCall:
        proxy, request = self._proxy, self._request
        caller = caller_of(request, proxy.owner)
        raw = wire.unpacked(raw, request.headers.get("content-encoding", ""))
        self._route = type(self._route)(self._route.path, wire.decode(raw, refuse_deep=True), raw)
        self._call = ModelCall(self._route, caller, proxy.sessions, proxy.learned)
        self._call.begin()
        if proxy.owner and (name := self._call.headers.get(NAME_HEADER)):
            proxy.served.add(str(name))
        return self._call

    async def _whole(self, response: httpx2.Response, call: ModelCall) -> bool:
        """Take in an answer that is no stream. Returns whether to call the upstream again."""
        route, raw, status = self._route, await response.aread(), response.status_code
        reply = wire.decode(raw)
        if not response.is_success or reply.get("error"):
            # A failed response echoes the request, whose words are not the upstream's.
            said = wire.encode(reply["error"]) if reply.get("error") else raw
            if await run_sync(call.refused, status, said):
                return True
        elif not self._began and (recorded := route.as_recorded(reply)):
            if await run_sync(call.replied, reply, recorded):
                return True
            try:
                merged = route.merged(reply)
                raw = raw if merged == reply else wire.encode(merged)
            except Exception as error:  # the reply is paid for, so the client gets it as it came
                note_fault(error)
        if not self._began:
            await self._answer(status, returned_headers(response), raw)
        elif fields(reply.get("error")):
            await self._end([route.error_event(reply)])
        else:
            raise HTTPException(502, f"The upstream answered {status} in mid-stream. Try again.")
        return False

    async def _stream(self, response: httpx2.Response, call: ModelCall) -> bool:
        route, assembler = self._route, Assembler()
        route.begin_round()
        await self._begin(response)
        batches, error, is_readable = events_in(response.aiter_bytes()), None, True
        try:
            async for batch in batches:
                shown, ended = list[Event](), False
                for event in batch:
                    if error := _error_in(event):
                        break
                    if event.is_done and not route.is_final(event):
                        continue  # a client would stop here, and miss that the reply was cut off
                    try:
                        assembler.feed(route.unwrapped(event.data))
                    except Exception as fault:  # the client may yet make sense of it
                        is_readable = False
                        note_fault(fault)
                    shown += route.shown(event)
                    if ended := route.is_final(event):
                        break
                await self._show(shown)
                if error:
                    unseen = not assembler.has_output
                    if unseen and await run_sync(call.refused, IN_STREAM, wire.encode(error)):
                        return True
                    await self._end(route.shown(event) or [event])
                    return False
                if ended:
                    await _drain(batches)
                    break
        except httpx2.HTTPError:
            if assembler.response is None:
                raise
        reply = assembler.response if is_readable else None
        if reply and (recorded := route.as_recorded(reply)):
            if await run_sync(call.replied, reply, recorded):
                await self._show(route.between_rounds())
                return True
            await self._end(route.ending(reply))
        elif reply or not is_readable or route.has_ended:
            await self._end(route.held)  # it ended as the upstream meant, if with no whole reply
        else:
            raise HTTPException(502, "The upstream's stream ended before its reply did. Try again.")
        return False

    async def _pass_through(self, body: bytes | None) -> None:
        async with self._proxy.upstream.call(self._request, body) as response:
            if "json" in response.headers.get("content-type", ""):
                body = await response.aread()
                return await self._answer(response.status_code, returned_headers(response), body)
            await self._begin(response)
            if is_stream(response):
                async for batch in events_in(response.aiter_bytes()):
                    await self._show(batch)
            else:
                async for chunk in response.aiter_bytes():
                    await self._write(chunk)
            return await self._end([])

    async def _fail(self, status: int, message: str) -> None:
        body = self._route.error(status, f"turnfold: {message}")
        if not self._began:
            await self._answer(status, _JSON, wire.encode(body))
        elif self._is_stream:
            await self._end([self._route.error_event(body)])
        # Any other body is left unfinished, which the server tells the client by closing.

    async def _answer(self, status: int, headers: Headers, body: bytes) -> None:
        if status not in (204, 304) and self._request.method != "HEAD":
            headers = [*headers, (b"content-length", b"%d" % len(body))]
        await self._start(status, headers)
        self._leave()
        await self._send({"type": "http.response.body", "body": body})

    async def _begin(self, response: httpx2.Response) -> None:
        if not self._began:
            self._is_stream = is_stream(response)
            await self._start(response.status_code, returned_headers(response))

    async def _start(self, status: int, headers: Headers) -> None:
        told = dict(self._call.headers) if self._call else {}
        if self._route.rounds:
            totals = self._route.hidden_usage.items()
            told["X-Turnfold-Hidden-Usage"] = ", ".join(f"{kind}={n}" for kind, n in totals)
        ours = [(name.lower().encode(), str(value).encode()) for name, value in told.items()]
        self._began, headers = True, headers + ours + _INERT
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _show(self, events: Iterable[Event]) -> None:
        await self._write(b"".join(event.raw for event in events))

    async def _write(self, data: bytes) -> None:
        if data:
            await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _end(self, events: Iterable[Event]) -> None:
        self._leave()  # first, since the client's next request may follow the last event at once
        await self._send({"type": "http.response.body", "body": b"".join(e.raw for e in events)})

    def _leave(self) -> None:
        if self._call:
            self._call.end()


def _error_in(event: Event) -> object:
    data: Json = event.data
    if data.get("type") == "response.failed":
        return fields(data.get("response")).get("error") or data["type"]
    return data if data.get("type") == "error" or data.get("error") else None


async def _drain(rest: AsyncIterator[object]) -> None:
    """Read to the end, so that the connection can be used again, unless the upstream dawdles."""
    with anyio.move_on_after(_LINGER_SECONDS), suppress(httpx2.HTTPError):
        async for _ in rest:
            pass
