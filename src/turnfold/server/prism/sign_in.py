"""The sign-in page, and the link that signs a browser in."""

import re
from typing import Annotated
from urllib.parse import parse_qs

from fastapi import APIRouter, Query, Request
from starlette.responses import RedirectResponse, Response

from turnfold.server.guard import SIGN_IN, SIGN_OUT
from turnfold.server.prism.rendering import PageRoute, render

routes = APIRouter(route_class=PageRoute)

_Next = Annotated[str, Query(alias="next")]
_OWN_PAGE = re.compile(r"/(?![/\\])[!-~]*")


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
