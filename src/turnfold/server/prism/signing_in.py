"""The sign-in page, for a server with a token."""

import re
from typing import Annotated
from urllib.parse import parse_qs

from fastapi import APIRouter, Query, Request
from starlette.responses import RedirectResponse, Response

from turnfold.server import cookie
from turnfold.server.guard import SIGN_IN
from turnfold.server.prism.rendering import PageRoute, render

routes = APIRouter(route_class=PageRoute)

_Next = Annotated[str, Query(alias="next")]
_OWN_PAGE = re.compile(r"/(?![/\\])[!-~]*")


@routes.get(SIGN_IN)
def form(request: Request, target: _Next = "/") -> Response:
    if not request.app.state.token:
        return _onward(target)
    return render(request, "sign_in", inline_style=True, wrong=False)


@routes.post(SIGN_IN)
async def sign_in(request: Request, target: _Next = "/") -> Response:
    fields = parse_qs((await request.body()).decode("utf-8", "replace"))
    reply = _onward(target)
    if cookie.sign_in(request, reply, fields.get("token", [""])[0]):
        return reply
    return render(request, "sign_in", status=403, inline_style=True, wrong=True)


@routes.post("/sign-out")
def sign_out() -> Response:
    reply = _onward(SIGN_IN)
    reply.delete_cookie(cookie.NAME)
    return reply


def _onward(target: str) -> Response:
    return RedirectResponse(target if _OWN_PAGE.fullmatch(target) else "/", 303)
