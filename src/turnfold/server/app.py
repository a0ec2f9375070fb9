"""The application: every route, behind the guard."""

import os
from typing import Any, cast

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.responses import Response

import turnfold
from turnfold.errors import InvalidInput, TurnfoldError
from turnfold.server import prism, proxy
from turnfold.server.api import add_api
from turnfold.server.guard import Guard, is_loopback
from turnfold.server.opened import Opened
from turnfold.server.replies import refusal, status_of
from turnfold.store.database import Location


def create_app(
    store: Location = None,
    *,
    token: str | None = None,
    host: str = "127.0.0.1",
    upstream: str | None = None,
    budget: int | str | None = None,
    window: int | str | None = None,
    reserve: int | str | None = None,
    timeout: float | None = None,
) -> FastAPI:
    """`host` is where it will listen. `token` defaults to `$TURNFOLD_TOKEN`.

    With `upstream` it is also a proxy for that provider, whose prompts keep to the other options.
    """
    token = _checked_token(token, host)
    if upstream is None and any(given is not None for given in (budget, window, reserve, timeout)):
        raise InvalidInput("--budget, --window, --reserve and --timeout need an --upstream.")
    app = FastAPI(
        title="turnfold",
        version=turnfold.__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.opened = Opened(store)
    app.state.token = token
    app.add_middleware(Guard, token=token, loopback=is_loopback(host))
    app.add_exception_handler(TurnfoldError, _refused)
    app.add_exception_handler(404, _no_route)
    app.add_exception_handler(RequestValidationError, _malformed)
    if upstream is not None:  # first, so that its requests are not matched against every route
        limits: dict[str, Any] = {"budget": budget, "window": window, "reserve": reserve}
        app.include_router(
            proxy.router(upstream, store=app.state.opened, timeout=timeout, **limits)
        )
    add_api(app)
    app.include_router(prism.router())
    return app


def _checked_token(token: str | None, host: str) -> str | None:
    token = (token or os.environ.get("TURNFOLD_TOKEN", "")).strip() or None
    if token is None and not is_loopback(host):
        raise InvalidInput(
            f"Listening on {host!r} would open every conversation to the network. "
            "Set TURNFOLD_TOKEN to a long secret first, or listen on 127.0.0.1."
        )
    if token and not (token.isascii() and token.isprintable()):
        raise InvalidInput("TURNFOLD_TOKEN must be printable ASCII, since it is sent in a header.")
    return token


async def _refused(request: Request, error: Exception) -> Response:
    return refusal(request, status_of(cast(TurnfoldError, error)), str(error))


async def _no_route(request: Request, error: Exception) -> Response:
    advice = "/openapi.json lists the API. The proxy is under /v1, with --upstream."
    return refusal(request, 404, f"There is no such route. {advice}")


async def _malformed(request: Request, error: Exception) -> Response:
    faults = cast(RequestValidationError, error).errors()
    detail = "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in faults)
    return refusal(request, 422, detail)
