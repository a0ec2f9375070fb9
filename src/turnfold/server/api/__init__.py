"""The JSON API: thin functions over the library, a module for each subject.

`endpoints` makes routes of those functions, and `parameters` finds what a request names.
"""

from typing import Any

from fastapi import FastAPI

from turnfold.server.access import TOKEN_HEADER
from turnfold.server.api import conversations, loops, plan, projects, prompts, values, workspace
from turnfold.server.api.parameters import whole_segments

_ROUTES = (
    projects.route,
    *conversations.ROUTES,
    prompts.route,
    values.route,
    plan.route,
    loops.route,
    workspace.route,
)


def add_api(app: FastAPI) -> None:
    """Add the routes, and the OpenAPI document that describes them."""
    for routes in _ROUTES:
        app.router.routes += routes.router.routes  # `include_router` would build each one again
    app.add_middleware(whole_segments)
    generate = app.openapi

    def document() -> dict[str, Any]:
        found = generate()
        components = found["components"]
        for routes in _ROUTES:
            components["schemas"] |= routes.schemas
        components["securitySchemes"] = {
            "bearer": {"type": "http", "scheme": "bearer"},
            "header": {"type": "apiKey", "in": "header", "name": TOKEN_HEADER},
        }
        optional: list[dict[str, Any]] = [{}] if app.state.access.knows_owner else []
        found["security"] = [*optional, {"bearer": []}, {"header": []}]
        return found

    app.openapi = document  # type: ignore[method-assign]
