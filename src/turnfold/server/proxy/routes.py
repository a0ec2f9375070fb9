"""The routes that the proxy folds. A new provider adds its own to `ROUTES`."""

import re
from itertools import chain

from starlette.requests import HTTPConnection

from turnfold.server.proxy.chat import Chat
from turnfold.server.proxy.gemini import CodeAssist, Gemini
from turnfold.server.proxy.messages import Messages
from turnfold.server.proxy.responses import Responses
from turnfold.server.proxy.route import Route

ROUTES: tuple[type[Route], ...] = (Chat, Responses, Messages, CodeAssist, Gemini)

PROXIED = re.compile(r"(/api)?/v\d\w*[/:]|/(openai|anthropic|gemini|via)/")
"""How the proxy's paths start: with a version, or with what a cloud or a gateway puts before it."""


def is_proxied(request: HTTPConnection) -> bool:
    return bool(PROXIED.match(request.scope["path"]))


def route_for(request: HTTPConnection) -> type[Route]:
    """The route that folds this request, or else the one whose clients would send it."""
    path = request.scope["path"].rstrip("/")
    folding = (route for route in ROUTES if route.paths.search(path))
    known = (r for r in ROUTES if f"{r.label}/" in path or {*r.signs} & {*request.headers})
    return next(chain(folding, known), Chat)
