"""The application: every route, behind the guard."""

import asyncio
from typing import Any, Literal

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

import turnfold
from turnfold.errors import InvalidInput, StoreError, TurnfoldError
from turnfold.server.access import Access
from turnfold.server.api import add_api
from turnfold.server.guard import HEALTH, Guard
from turnfold.server.monitor import Monitor, note
from turnfold.server.opened import Opened
from turnfold.server.prism import pages
from turnfold.server.proxy.relay import Proxy
from turnfold.server.replies import detail_of, refusal, status_of
from turnfold.store.database import Location

_HEALTH_DOCS: dict[str, Any] = {
    "tags": ["server"],
    "operation_id": "checkHealth",
    "responses": {503: {"description": "The store does not answer."}},
    "openapi_extra": {"security": []},
}


class Health(BaseModel):
    status: Literal["ok"]


def create_app(
    store: Location = None,
    *,
    token: str | None = None,
    host: str = "127.0.0.1",
    upstream: str | None = None,
    **options: Any,
) -> FastAPI:
    """`host` is where it will listen. `token` defaults to `$TURNFOLD_TOKEN`.

    With `upstream` it is also a proxy for that provider, and takes the `options` of `Proxy`.
    """
    access, monitor = Access(token, host), Monitor()
    if upstream is None and any(given is not None for given in options.values()):
        raise InvalidInput("The proxy's options, such as --budget, need an --upstream.")
    app = FastAPI(
        title="turnfold",
        version=turnfold.__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    opened = app.state.opened = Opened(store)
    app.state.access = access
    add_api(app)
    app.include_router(pages.routes)
    if upstream is not None:
        app.add_middleware(Proxy(upstream, opened.database, **options).before)
    app.add_middleware(Guard, access=access, monitor=monitor)
    for kind in (TurnfoldError, RequestValidationError, 404):
        app.add_exception_handler(kind, _refused)

    @app.get(HEALTH, **_HEALTH_DOCS)
    async def check_health() -> Health:
        """Check that the store answers. It needs no token."""
        try:
            # Not on the threads of other requests, which may all be waiting for the store.
            await asyncio.to_thread(opened.database.ping)
        except StoreError as error:
            note(error=str(error))
            raise HTTPException(503, "The store does not answer.") from error
        return Health(status="ok")

    @app.get("/metrics", include_in_schema=False)
    async def report_metrics() -> Response:
        return Response(generate_latest(monitor.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _refused(request: Request, error: Exception) -> Response:
    """The API answers with JSON, and the inspector with a page."""
    is_api = request.scope["path"].startswith("/api/")
    answer = refusal if is_api else pages.error_page
    if isinstance(error, TurnfoldError):
        return answer(request, status_of(error), detail_of(request, error))
    if isinstance(error, RequestValidationError):
        faults = {fault["loc"][1]: fault["msg"] for fault in error.errors()}
        listed = "; ".join(f"{name}: {why}" for name, why in faults.items())
        worded = f"The '{next(iter(faults))}' in this address is not one that works."
        return answer(request, 422, listed if is_api else worded)
    advice = "/openapi.json lists the API. The proxy is under /v1, with --upstream."
    return refusal(request, 404, f"There is no such route. {advice}")
