"""The list of projects, and one project's budget."""

from collections.abc import Iterator

from fastapi import APIRouter, Request
from starlette.responses import RedirectResponse, Response

from turnfold import projects
from turnfold.errors import InvalidInput
from turnfold.projects.items import LARGEST_TOTAL, LONGEST_LABEL, TYPES, ContextBudget, ContextItem
from turnfold.server.api.routing import name_in
from turnfold.server.guard import BODY_LIMITS
from turnfold.server.prism.rendering import (
    PageRoute,
    project_url,
    render,
    segment,
    sliced,
    unchanged,
    version_of,
)
from turnfold.store.projects import ProjectRows

routes = APIRouter(route_class=PageRoute)

_THINNEST = 0.05
"""In percent. Smaller items show only as part of what is used."""


@routes.get("/projects")
def project_list(request: Request, name: str | None = None, page: int = 1) -> Response:
    if name is not None:
        if not name.strip():
            raise InvalidInput("A project needs a name that is not blank.")
        return RedirectResponse(project_url(name.strip()), 303)
    found = request.app.state.opened.for_request(request).projects()
    version = version_of(found)
    return unchanged(request, version) or render(
        request, "projects", version=version, page=sliced(found, page)
    )


@routes.get("/projects/{path:path}")
def project_page(request: Request, path: str, item: str = "", page: int = 1) -> Response:
    opened = request.app.state.opened.for_request(request)
    store, name = opened.database, opened.require_project(name_in(path))
    if item:
        return render(request, "item", name=name, item=projects.get_item(name, item, store=store))
    budget = projects.calculate_budget(name, store=store)
    version = version_of(budget, ProjectRows(store, name).head())
    if reply := unchanged(request, version):
        return reply
    return render(
        request,
        "project",
        version=version,
        api=f"/api/projects/{segment(name)}/context",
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
