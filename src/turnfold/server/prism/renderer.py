"""From values to a page: addresses, paging, the templates' filters, and the reply itself.

Every template escapes recorded text, and nothing here makes markup of it.
"""

import base64
import functools
import hashlib
import json
import math
import pprint
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import quote, urlencode

from fastapi import HTTPException, Request
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from starlette.responses import HTMLResponse, Response

from turnfold.conversation.usage import dollars
from turnfold.events.core import SHARES
from turnfold.events.log import as_datetime
from turnfold.server.api.parameters import AFTER_DOTS
from turnfold.server.prism.highlights import Phrase, pieces, visible
from turnfold.server.replies import HEADERS
from turnfold.state.sent import Sent, price
from turnfold.state.values import as_json
from turnfold.text import counted, safe_text, shorten

T = TypeVar("T")

ASSETS = Path(__file__).with_name("assets")
PAGE = 50
PARTS = ("Tools and system", "Context and ledger", "Thread and excerpts", "Messages")


def segment(name: str) -> str:
    """A name as one segment of a path, whatever it holds."""
    return quote(name + AFTER_DOTS if name in (".", "..") else name, safe="")


def address(path: str, /, **query: object) -> str:
    given = {key: value for key, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


def conversation_url(name: str, **query: object) -> str:
    if query.get("context") == "main":
        del query["context"]
    return address(f"/conversations/{segment(name)}", **query)


def project_url(name: str, **query: object) -> str:
    return address(f"/projects/{segment(name)}", **query)


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    """One page of a long list."""

    items: Sequence[T]
    number: int
    pages: int
    start: int
    total: int


def page_of(total: int, number: int, between: Callable[[int, int], Sequence[T]]) -> Page[T]:
    """A number beyond the last page gives the last, since a list may have shrunk."""
    pages = max(1, math.ceil(total / PAGE))
    number = max(1, min(number, pages))
    start = (number - 1) * PAGE
    return Page(between(start, min(start + PAGE, total)), number, pages, start, total)


def sliced(items: Sequence[T], number: int) -> Page[T]:
    return page_of(len(items), number, lambda start, stop: items[start:stop])


def number(value: float) -> str:
    return f"{round(value):,}"


def rounded(value: float) -> str:
    """Three figures at most: 950, 32k, 1.25M."""
    value = float(f"{value:.3g}")
    size, unit = next((s for s in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if value >= s[0]), (1, ""))
    return f"{value / size:g}{unit}"


def percent(share: float) -> str:
    """Never rounded to all or nothing."""
    if 0 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def cost(sent: Sent) -> float:
    """The input bill as a share of that of sending everything, both with a cache."""
    everything = price(sent.full, sent.full_cached)
    return price(sent.tokens, sent.cached) / everything if everything else 1.0


def literal(value: Any) -> str:
    """With its type plain to see: text in quotes, and as Python has it where JSON cannot."""
    if isinstance(value, str):
        return f'"{value}"'
    if as_json(value) != value:
        return pprint.pformat(value, sort_dicts=False)
    line = json.dumps(value, ensure_ascii=False)
    return line if len(line) <= 60 else json.dumps(value, indent=2, ensure_ascii=False)


def pretty(value: Any) -> str:
    return value if isinstance(value, str) else literal(as_json(value))


def opening(text: str, limit: int) -> str:
    return shorten(visible(text[: limit * 64]), limit)


def marked(text: str, phrase: Phrase | None = None) -> Iterator[tuple[str, bool]]:
    return pieces(text, phrase.spans(text) if phrase else ())


_templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: visible(value) if type(value) is str else value,
)
_FILTERS = [as_datetime, cost, counted, dollars, literal, marked, number, opening, percent, pieces]
_templates.filters |= {each.__name__: each for each in (*_FILTERS, pretty, rounded, segment)}
_templates.globals |= {"conversation_url": conversation_url, "project_url": project_url}
_templates.globals |= {"PARTS": PARTS, "SHARES": SHARES}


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


def version_or_304(request: Request, *state: object) -> str:
    """The version of a page that shows this state, unless the browser has that page already."""
    if (version := version_of(*state)) == request.headers.get("if-none-match"):
        raise HTTPException(304)
    return version


@functools.cache
def _stylesheet() -> Markup:
    return Markup((ASSETS / "prism.css").read_text("utf-8"))


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
