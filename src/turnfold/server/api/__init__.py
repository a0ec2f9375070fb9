"""The JSON API. Each module has the routes of one subject, as thin functions over the library."""

from typing import Any

from fastapi import FastAPI

from turnfold.server.access import TOKEN_HEADER
from turnfold.server.api import (
    conversations,
    health,
    loops,
    messages,
    plan,
    projects,
    prompts,
    values,
    workspace,
)
from turnfold.server.api.routing import WholeSegments
from turnfold.server.guard import HEALTH

_SUBJECTS = (projects, conversations, messages, prompts, values, plan, loops, workspace, health)


def add_api(app: FastAPI) -> None:
    """Add the routes, and the OpenAPI document that describes them."""
    schemas: dict[str, Any] = {}
    for routes in (*(subject.route for subject in _SUBJECTS), conversations.user_route):
        routes.add_to(app.router, schemas)
    app.add_middleware(WholeSegments)
    generate = app.openapi

    def document() -> dict[str, Any]:
        found = generate()
        components = found.setdefault("components", {})
        components.setdefault("schemas", {}).update(schemas)
        components["securitySchemes"] = {
            "bearer": {"type": "http", "scheme": "bearer"},
            "header": {"type": "apiKey", "in": "header", "name": TOKEN_HEADER},
        }
        optional: list[dict[str, Any]] = [{}] if app.state.access.knows_owner else []
        found["security"] = [*optional, {"bearer": []}, {"header": []}]
        found["paths"][HEALTH]["get"]["security"] = []
        return found

    app.openapi = document  # type: ignore[method-assign]
