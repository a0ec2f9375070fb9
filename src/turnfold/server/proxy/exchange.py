"""Serving one request, from the client's body to the last byte of the reply."""

import functools
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress

import anyio
import httpx2
from anyio.to_thread import run_sync
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from turnfold.errors import InvalidInput, InvalidMessage, TurnfoldError
from turnfold.formats.streams import Assembler
from turnfold.messages import Json
from turnfold.server.monitoring import note
from turnfold.server.proxy import wire
from turnfold.server.proxy.chat import Chat
from turnfold.server.proxy.messages import Messages
from turnfold.server.proxy.recognising import Recogniser, caller_of, given_name
from turnfold.server.proxy.responses import Responses
from turnfold.server.proxy.route import Route, fields
from turnfold.server.proxy.upstream import (
    Headers,
    Upstream,
    UpstreamFailed,
    is_stream,
    returned_headers,
)
from turnfold.server.proxy.wire import Event, events_in
from turnfold.server.proxy.work import Lessons, Work
from turnfold.server.replies import HEADERS, detail_of, provider_error, status_of

_ROUTES: dict[str, type[Route]] = {
    "/v1/chat/completions": Chat,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
_JSON = [(b"content-type", b"application/json")]
# Whatever the upstream serves comes from this server's origin, which the inspector shares.
_INERT = [(b"content-security-policy", b"sandbox")]
_LINGER_SECONDS = 0.05


class Exchange(Response):
    def __init__(
        self, request: Request, upstream: Upstream, recogniser: Recogniser, lessons: Lessons
    ) -> None:
        self._request = request
        self._upstream = upstream
        self._recogniser = recogniser
        self._lessons = lessons
        self._turn = recogniser.turn()
        self._route = Route({}, b"")
        self._told: Headers = []
        self._began = self._is_stream = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            body = await self._request.body()
        except ClientDisconnect:
            return
        except HTTPException as error:
            await self._fail(error.status_code, error.detail)
            return
        async with anyio.create_task_group() as tasks:

            async def until_hang_up() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                tasks.cancel_scope.cancel()

            tasks.start_soon(until_hang_up)
            try:
                await self._serve(body)
            except UpstreamFailed as error:
                note(error=str(error))
                await self._fail(error.status, str(error))
            except TurnfoldError as error:
                status = 400 if isinstance(error, InvalidInput) else status_of(error)
                await self._fail(status, detail_of(self._request, error))
            finally:
                self._turn.end()
            tasks.cancel_scope.cancel()

    async def _serve(self, raw: bytes) -> None:
        request = self._request
        kind = _ROUTES.get(request.scope["path"].rstrip("/")) if request.method == "POST" else None
        if kind:
            note(route=request.scope["path"].rstrip("/"))
        if kind is None or request.headers.get("content-encoding", "identity") != "identity":
            return await self._pass_through(raw)
        route = self._route = kind(wire.request_in(raw), raw)
        caller = caller_of(request)
        if route.passes_through:
            sequel_of = functools.partial(self._lessons.get, "sequel", caller)
            return await self._pass_through(route.unfolded(sequel_of))
        work = Work(route, caller, self._lessons)
        if name := given_name(request, caller):
            await self._turn.wait_for(name)
        await run_sync(work.begin, self._recogniser, name, self._turn)
        again = True
        while again:
            self._told = work.headers
            async with self._upstream.call(request, work.body) as response:
                serve = self._stream if is_stream(response) else self._whole
                again = await serve(response, work)
        return None

    async def _whole(self, response: httpx2.Response, work: Work) -> bool:
        """Take in an answer that is no stream. Returns whether to call the upstream again."""
        route, raw, status = self._route, await response.aread(), response.status_code
        reply = wire.decode(raw) or {}
        if not response.is_success or reply.get("error"):
            # A failed response echoes the request, whose words are not the upstream's.
            said = wire.encode(reply["error"]) if reply.get("error") else raw
            if await run_sync(work.refused, status, said):
                return True
        elif not self._began and (recorded := route.as_recorded(reply)):
            with suppress(InvalidMessage):  # the client may yet make sense of it
                if await run_sync(work.replied, reply, recorded):
                    return True
                merged = route.merged(reply)
                raw = raw if merged == reply else wire.encode(merged)
        if not self._began:
            await self._answer(status, returned_headers(response), raw)
        elif fields(reply.get("error")):
            await self._end([route.error_event(reply)])
        else:
            raise UpstreamFailed(f"The upstream answered {status} in mid-stream. Try again.")
        return False

    async def _stream(self, response: httpx2.Response, work: Work) -> bool:
        route, assembler = self._route, Assembler()
        route.begin_round()
        await self._begin(response)
        batches, error = events_in(response.aiter_bytes()), None
        try:
            async for batch in batches:
                shown, ended = list[Event](), False
                for event in batch:
                    if error := _error_in(event):
                        break
                    assembler.feed(event.data)
                    shown += route.shown(event)
                    if ended := route.is_final(event):
                        break
                await self._show(shown)
                if error:
                    unseen = not assembler.has_output
                    if unseen and await run_sync(work.refused, 400, wire.encode(error)):
                        return True
                    await self._end(route.shown(event) or [event])
                    return False
                if ended:
                    await _drain(batches)
                    break
        except InvalidMessage as fault:
            raise UpstreamFailed(f"The upstream's stream is malformed at {fault}.") from None
        except httpx2.HTTPError:
            if assembler.response is None:
                raise
        reply = assembler.response
        if reply and (recorded := route.as_recorded(reply)):
            with suppress(InvalidMessage):
                if await run_sync(work.replied, reply, recorded):
                    await self._show(route.between_rounds())
                    return True
            await self._end(route.ending(reply))
        elif route.held and route.is_final(route.held[-1]):
            await self._end(route.held)  # it ended as the upstream meant, if with no whole reply
        else:
            raise UpstreamFailed("The upstream's stream ended before its reply did. Try again.")
        return False

    async def _pass_through(self, raw: bytes) -> None:
        async with self._upstream.call(self._request, raw) as response:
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
        body = provider_error(self._request, status, message)
        if not self._began:
            more = [(k.encode(), v.encode()) for k, v in HEADERS.get(status, {}).items()]
            await self._answer(status, _JSON + more, wire.encode(body))
        elif self._is_stream:
            await self._end([self._route.error_event(body)])
        # Any other body is left unfinished, which the server tells the client by closing.

    async def _answer(self, status: int, headers: Headers, body: bytes) -> None:
        if status not in (204, 304) and self._request.method != "HEAD":
            headers = [*headers, (b"content-length", b"%d" % len(body))]
        await self._start(status, headers)
        self._turn.end()
        await self._send({"type": "http.response.body", "body": body})

    async def _begin(self, response: httpx2.Response) -> None:
        if not self._began:
            self._is_stream = is_stream(response)
            await self._start(response.status_code, returned_headers(response))

    async def _start(self, status: int, headers: Headers) -> None:
        self._began, headers = True, headers + self._told + _INERT
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _show(self, events: Iterable[Event]) -> None:
        await self._write(b"".join(event.raw for event in events))

    async def _write(self, data: bytes) -> None:
        if data:
            await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _end(self, events: Iterable[Event]) -> None:
        self._turn.end()  # first, since the client's next request may follow the last event at once
        await self._send({"type": "http.response.body", "body": b"".join(e.raw for e in events)})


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
