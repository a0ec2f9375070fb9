"""The pages around a conversation's: the lists, a project's budget, and signing in."""

import functools
import re
from collections.abc import Iterator
from typing import Annotated
from urllib.parse import parse_qs

from fastapi import APIRouter, Query, Request
from starlette.responses import RedirectResponse, Response

from turnfold import projects
from turnfold.conversation.inspection import Inspection
from turnfold.errors import InvalidInput, NotFound, TurnfoldError
from turnfold.messages import Json
from turnfold.projects.items import LARGEST_TOTAL, LONGEST_LABEL, TYPES, ContextBudget, ContextItem
from turnfold.server.api.parameters import name_in
from turnfold.server.guard import BODY_LIMITS, SIGN_IN, SIGN_OUT
from turnfold.server.opened import Opened, Store
from turnfold.server.prism import conversation, renderer
from turnfold.server.prism.highlights import Phrase
from turnfold.server.prism.renderer import page_of, render, sliced, version_or_304
from turnfold.server.replies import detail_of
from turnfold.store import catalog
from turnfold.store.projects import ProjectRows

routes = APIRouter(include_in_schema=False)
routes.include_router(conversation.routes)

_SKETCHED_CALLS = 70
_THINNEST = 0.05
"""In percent. Smaller items show only as part of what is used."""
_Next = Annotated[str, Query(alias="next")]
_OWN_PAGE = re.compile(r"/(?![/\\])[!-~]*")
# Not left to `mimetypes`, which on Windows takes whatever the registry says.
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_ASSETS = {path.name: path for path in renderer.ASSETS.iterdir() if path.suffix in _TYPES}


def error_page(request: Request, status: int, detail: str) -> Response:
    return render(
        request, "error", version=renderer.version_of(detail), status=status, detail=detail
    )


@routes.get("/assets/{name}")
def asset(name: str) -> Response:
    if not (path := _ASSETS.get(name)):
        raise NotFound(f"The inspector has no file named {name!r}.")
    headers = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
    return Response(path.read_bytes(), 200, headers, _TYPES[path.suffix])


# Conversations


@routes.get("/")
def conversations(
    request: Request, store: Store, q: str = "", user: str = "", page: int = 1
) -> Response:
    whose = store.whose(user or None)
    total, newest = catalog.summary(store.database, **whose)
    version = version_or_304(request, total, newest)
    find = functools.partial(catalog.find, store.database, **whose, latest_first=True)
    if words := list(filter(None, map(Phrase.of, q.split()))):  # SQL knows no Unicode forms
        shown = sliced([r for r in find() if all(w(f"{r.name} {r.user}") for w in words)], page)
    else:
        shown = page_of(total, page, lambda start, stop: find(offset=start, limit=stop - start))
    rows = [row._asdict() | _summary(request, store, row.name) for row in shown.items]
    return render(request, "conversations", version=version, stored=total, page=shown, rows=rows)


def _summary(request: Request, store: Opened, name: str) -> Json:
    try:
        inspection = Inspection(store.existing(name))
        totals = inspection.totals()
        # One context's cost stands for all: a branch's would count none of its parent's cache.
        busiest = max(totals, key=lambda context: totals[context].count)
        skipped = max(0, totals[busiest].count - _SKETCHED_CALLS)
        latest = inspection.some_calls(busiest, skipped, _SKETCHED_CALLS)
        return {
            "calls": sum(sent.count for sent in totals.values()),
            "tokens": sum(sent.tokens for sent in totals.values()),
            "cost": renderer.cost(totals[busiest]),
            "loops": conversation.loop_state(inspection.conversation),
            "opening": inspection.first_request(busiest),
            "shape": [max(2, 100 * call.tokens // call.budget) for call in latest],
        }
    except TurnfoldError as error:  # one damaged conversation must not hide the others
        return {"problem": detail_of(request, error)}


# Projects


@routes.get("/projects")
def project_list(
    request: Request, store: Store, name: str | None = None, page: int = 1
) -> Response:
    if name is not None:
        if not name.strip():
            raise InvalidInput("A project needs a name that is not blank.")
        return RedirectResponse(renderer.project_url(name.strip()), 303)
    version = version_or_304(request, found := store.projects())
    return render(request, "projects", version=version, page=sliced(found, page))


@routes.get("/projects/{path:path}")
def project_page(
    request: Request, store: Store, path: str, item: str = "", page: int = 1
) -> Response:
    name, database = store.require_project(name_in(path)), store.database
    if item:
        return render(
            request, "item", name=name, item=projects.get_item(name, item, store=database)
        )
    budget = projects.calculate_budget(name, store=database)
    return render(
        request,
        "project",
        version=version_or_304(request, budget, ProjectRows(database, name).head()),
        api=f"/api/projects/{renderer.segment(name)}/context",
        budget=budget,
        bar=list(_bar(budget)),
        page=sliced(budget.items[::-1], page),
        types=TYPES,
        most={"bytes": BODY_LIMITS["/api/"], "tokens": LARGEST_TOTAL, "name": LONGEST_LABEL},
    )


def _bar(budget: ContextBudget) -> Iterator[tuple[ContextItem, float, float]]:
    """Each item with its left edge and its width, in percent."""
    left = 0.0
    for item in budget.items:
        width = 100 * (item.tokens or 0) / max(budget.total_tokens, 1)
        if width >= _THINNEST:
            yield item, round(left, 3), round(width, 3)
        left += width


# Signing in


@routes.get(SIGN_IN)
def form(request: Request, target: _Next = "/", token: str = "") -> Response:
    access = request.app.state.access
    if access.is_owner(request) or access.is_signed_in(request):
        return _onward(target)
    if token:
        return _try(request, token, target)
    return render(request, "sign_in", inline_style=True, wrong=False)


@routes.post(SIGN_IN)
async def sign_in(request: Request, target: _Next = "/") -> Response:
    fields = parse_qs((await request.body()).decode("utf-8", "replace"))
    return _try(request, fields.get("token", [""])[0], target)


@routes.post(SIGN_OUT)
def sign_out(request: Request) -> Response:
    reply = _onward(SIGN_IN)
    request.app.state.access.sign_out(request, reply)
    return reply


def _try(request: Request, token: str, target: str) -> Response:
    if not request.app.state.access.is_token(token):
        return render(request, "sign_in", status=403, inline_style=True, wrong=True)
    reply = _onward(target)
    request.app.state.access.sign_in(request, reply)
    return reply


def _onward(target: str) -> Response:
    return RedirectResponse(target if _OWN_PAGE.fullmatch(target) else "/", 303)
