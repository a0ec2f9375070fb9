"""The proxy: a provider's routes, with a conversation between the client and the model.

`exchange` serves one request. `recognising` finds its conversation, `work` records and folds it,
and `upstream` is called as often as turnfold's own tools need. A `route` (chat, responses or
messages) knows the provider's shapes, and shows the client those rounds as one reply.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI, Request
from starlette.responses import Response

from turnfold.server.opened import Opened
from turnfold.server.proxy.exchange import Exchange
from turnfold.server.proxy.recognising import Recogniser
from turnfold.server.proxy.upstream import Upstream
from turnfold.server.proxy.work import Lessons
from turnfold.store.database import Location

_METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


def router(
    upstream: str,
    *,
    store: Location | Opened = None,
    budget: int | str | None = None,
    window: int | str | None = None,
    reserve: int | str | None = None,
    timeout: float | None = None,
) -> APIRouter:
    """Every route under /v1. `timeout` is how many seconds the upstream may stay silent."""
    provider = Upstream(upstream, timeout)
    opened = store if isinstance(store, Opened) else Opened(store)
    recogniser = Recogniser(opened, budget=budget, window=window, reserve=reserve)
    lessons = Lessons()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await provider.close()

    async def proxy(request: Request) -> Response:
        return Exchange(request, provider, recogniser, lessons)

    routes = APIRouter(lifespan=lifespan)
    routes.add_route("/v1/{rest:path}", proxy, methods=_METHODS, include_in_schema=False)
    return routes
