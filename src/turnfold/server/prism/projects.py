"""The list of projects, and one project's budget."""

from collections.abc import Iterator
from contextlib import suppress

from fastapi import APIRouter, Request
from starlette.responses import RedirectResponse, Response

from turnfold import projects
from turnfold.errors import NotFound
from turnfold.projects.items import TYPES, ContextBudget, ContextItem, check_id
from turnfold.server.guard import BODY_LIMITS
from turnfold.server.prism.addresses import project_url, segment
from turnfold.server.prism.paging import sliced
from turnfold.server.prism.rendering import PageRoute, render, unchanged, version_of

routes = APIRouter(route_class=PageRoute)

_THINNEST = 0.05
"""In percent. Smaller items show only as part of what is used."""


@routes.get("/projects")
def project_list(request: Request, name: str = "", page: int = 1) -> Response:
    if name:
        check_id(name, "A project's id")
        return RedirectResponse(project_url(name), 303)
    found = projects.list_projects(store=request.app.state.opened.database)
    version = version_of(found)
    return unchanged(request, version) or render(
        request, "projects", version=version, page=sliced(found, page)
    )


@routes.get("/projects/{name:path}")
def project_page(request: Request, name: str, edit: str = "", page: int = 1) -> Response:
    store = request.app.state.opened.database
    budget = projects.calculate_budget(name, store=store)
    version = version_of(budget)
    if reply := unchanged(request, version):
        return reply
    edited = None
    with suppress(NotFound):  # removed meanwhile; the browser keeps the form, and what was typed
        edited = projects.get_item(name, edit, store=store) if edit else None
    return render(
        request,
        "project",
        version=version,
        api=f"/api/projects/{segment(name)}/context",
        budget=budget,
        bar=list(_bar(budget)),
        page=sliced(budget.items[::-1], page),
        edited=edited,
        types=TYPES,
        most_bytes=BODY_LIMITS["/api/"],
    )


def _bar(budget: ContextBudget) -> Iterator[tuple[ContextItem, float, float]]:
    """Each item with its left edge and its width, in percent."""
    left = 0.0
    for item in budget.items:
        width = 100 * (item.tokens or 0) / max(budget.total_tokens, 1)
        if width >= _THINNEST:
            yield item, round(left, 3), round(width, 3)
        left += width
