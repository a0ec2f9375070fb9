"""The application: every route, behind the guard."""

from typing import Any, cast

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response

import turnfold
from turnfold.errors import InvalidInput, TurnfoldError
from turnfold.server import prism
from turnfold.server.access import Access
from turnfold.server.api import add_api
from turnfold.server.guard import Guard
from turnfold.server.monitor import Metrics, Monitor
from turnfold.server.opened import Opened
from turnfold.server.proxy.relay import Proxy
from turnfold.server.replies import refusal, refusal_for
from turnfold.store.database import Location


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
    access, metrics = Access(token, host), Metrics()
    if upstream is None and any(given is not None for given in options.values()):
        raise InvalidInput("The proxy's options, such as --budget, need an --upstream.")
    app = FastAPI(
        title="turnfold",
        version=turnfold.__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.opened = Opened(store)
    app.state.access = access
    if upstream is not None:
        app.add_middleware(Proxy(upstream, app.state.opened.database, **options).before)
    app.add_middleware(Guard, access=access)
    app.add_exception_handler(TurnfoldError, _refused)
    app.add_exception_handler(404, _no_route)
    app.add_exception_handler(RequestValidationError, _malformed)
    add_api(app)
    app.include_router(prism.router())

    @app.get("/metrics", include_in_schema=False)
    async def report_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.add_middleware(Monitor, metrics=metrics)
    return app


async def _refused(request: Request, error: Exception) -> Response:
    return refusal_for(request, cast(TurnfoldError, error))


async def _no_route(request: Request, error: Exception) -> Response:
    advice = "/openapi.json lists the API. The proxy is under /v1, with --upstream."
    return refusal(request, 404, f"There is no such route. {advice}")


async def _malformed(request: Request, error: Exception) -> Response:
    faults = cast(RequestValidationError, error).errors()
    detail = "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in faults)
    return refusal(request, 422, detail)
