"""Prism, the inspector: pages that show exactly what a model saw, and why.

Every page is rendered here, from Jinja templates that escape all recorded text. The scripts in
`assets` only fetch those pages and merge them in, and make changes through the HTTP API.
"""

from fastapi import APIRouter
from starlette.responses import Response

from turnfold.errors import NotFound
from turnfold.server.prism import conversation, listing, projects, sign_in
from turnfold.server.prism.rendering import ASSETS

# Not left to `mimetypes`, which on Windows takes whatever the registry says.
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def router() -> APIRouter:
    """The pages. They find the store and the access in the application's `state`."""
    pages = APIRouter(include_in_schema=False)
    for room in (listing, conversation, projects, sign_in):
        pages.include_router(room.routes)
    assets = {path.name: path for path in ASSETS.iterdir() if path.suffix in _TYPES}

    @pages.get("/assets/{name}")
    def asset(name: str) -> Response:
        if name not in assets:
            raise NotFound(f"The inspector has no file named {name!r}.")
        headers = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
        return Response(assets[name].read_bytes(), 200, headers, _TYPES[assets[name].suffix])

    return pages
