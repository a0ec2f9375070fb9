"""From a template to a reply: escaped, under a strict policy, and skipped when unchanged."""

import base64
import functools
import hashlib
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from starlette.responses import HTMLResponse, Response

from turnfold.errors import TurnfoldError
from turnfold.server.prism.addresses import address, conversation_url, project_url
from turnfold.server.prism.calls import PARTS
from turnfold.server.prism.filters import FILTERS
from turnfold.server.replies import HEADERS, detail_of, status_of
from turnfold.text import safe_text

ASSETS = Path(__file__).with_name("assets")

_templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(FILTERS)
_templates.globals.update(conversation_url=conversation_url, project_url=project_url, PARTS=PARTS)


def render(
    request: Request,
    template: str,
    *,
    version: str = "",
    status: int = 200,
    inline_style: bool = False,
    **values: Any,
) -> Response:
    """A page with a `version` is polled, and `inline_style` is for those who cannot load files."""
    query = dict(request.query_params)
    path = request.scope["raw_path"].decode("latin-1")
    text = _templates.get_template(f"{template}.html").render(
        request=request,
        version=version,
        query=query,
        path=path,
        here=lambda **changes: address("", **(query | changes)) or path,
        signed_in=request.app.state.access.is_signed_in(request),
        style=_stylesheet() if inline_style else None,
        **values,
    )
    styles = f"'sha256-{_digest(_stylesheet())}'" if inline_style else "'self'"
    headers = {
        "Content-Security-Policy": (
            f"default-src 'none'; script-src 'self'; style-src {styles}; img-src 'self'; "
            "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
        ),
        "Cache-Control": "no-store",
        "Referrer-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
        **HEADERS.get(status, {}),
    }
    return HTMLResponse(safe_text(text), status, headers | ({"ETag": version} if version else {}))


def version_of(*state: object) -> str:
    return f'"{_digest(ascii(state))[:16]}"'


def unchanged(request: Request, version: str) -> Response | None:
    return Response(status_code=304) if request.headers.get("if-none-match") == version else None


class PageRoute(APIRoute):
    """Answers a refusal with a page, where the API would answer with JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_explain(request: Request) -> Response:
            try:
                return await handle(request)
            except TurnfoldError as error:
                status, detail = status_of(error), detail_of(request, error)
            except RequestValidationError as error:
                fault = error.errors()[0]
                status, detail = 422, f"The address has a bad '{fault['loc'][-1]}'. {fault['msg']}."
            version = version_of(detail)
            return render(request, "error", version=version, status=status, detail=detail)

        return handle_or_explain


@functools.cache
def _stylesheet() -> Markup:
    return Markup((ASSETS / "prism.css").read_text("utf-8"))


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
