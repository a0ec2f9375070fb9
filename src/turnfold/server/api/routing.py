"""Turning plain functions into routes.

A handler names what it needs: `opened`, a `body` of some Struct, the reply's `headers` to fill, and
FastAPI's usual parameters.

Bodies and replies go through msgspec, which is several times quicker than FastAPI's own way and
lets lone surrogates through. The OpenAPI document is made from the same types.
"""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Generic, NoReturn, Self, TypeVar, get_type_hints
from urllib.parse import unquote

import msgspec
from fastapi import APIRouter, Query, Request
from msgspec import Struct
from pydantic import AfterValidator
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from turnfold.errors import InvalidInput
from turnfold.server.replies import TOO_DEEP, JsonReply

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

AFTER_DOTS = "\t"
"""A browser resolves "." and ".." in a path however they are escaped, so it adds this to them."""


def name_in(segment: str) -> str:
    return segment[:-1] if segment in ("." + AFTER_DOTS, ".." + AFTER_DOTS) else segment


Segment = Annotated[str, AfterValidator(lambda segment: name_in(unquote(segment)))]
"""A name in a path, where a slash is written %2F."""
Offset = Annotated[int, Query(ge=0, le=10**12, description="How many to skip.")]
Limit = Annotated[int, Query(ge=1, le=1_000, description="How many to give, at most.")]
PAGE = 100

MEANINGS = {
    400: "It is well formed, but cannot be done.",
    401: "The token is missing or wrong.",
    403: "The Host or the Origin is foreign, or the conversation is another user's.",
    404: "Something that the request names does not exist.",
    409: "The id or the idempotency key is already taken.",
    412: "It has changed since the ETag in If-Match was read.",
    413: "The body is over the limit.",
    422: "The request is malformed.",
    503: "The store failed or is busy. `Retry-After` says when to try again.",
}
_SUPPLIED = ("opened", "body", "headers")
_KEPT_ESCAPES = re.compile("(%2F|%25)", re.IGNORECASE)


class Body(Struct, rename="camel", forbid_unknown_fields=True):
    """A misspelt field is refused, where ignoring it would do something else than was asked."""


class Reply(Struct, rename="camel"):
    @classmethod
    def picked(cls, data: Mapping[str, Any], /, **others: Any) -> Self:
        """From the library's plain data, so that a field added there is not promised here."""
        fields = {**data, **others}
        return cls(**{name: fields[name] for name in cls.__struct_fields__})


class Done(Struct):
    """An empty object."""


class Error(Struct):
    detail: str


class Page(Struct, Generic[T], rename="camel"):
    """`nextOffset` is null on the last page."""

    items: list[T]
    next_offset: int | None


def page(from_offset: list[T], offset: int, limit: int) -> Page[T]:
    """Give it one more than `limit`, if there are more."""
    return Page(from_offset[:limit], offset + limit if len(from_offset) > limit else None)


class WholeSegments:
    """Keeps an escaped slash in an API path from splitting a name. `Segment` unescapes it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path", "").startswith("/api/") and b"%" in scope["raw_path"]:
            pieces = _KEPT_ESCAPES.split(scope["raw_path"].decode("latin-1"))
            pieces[::2] = (unquote(piece).replace("%", "%25") for piece in pieces[::2])
            scope["path"] = "".join(pieces)
        await self._app(scope, receive, send)


class Routes:
    """The routes under one prefix. The first paragraph of a handler's docstring sums it up."""

    def __init__(self, prefix: str, tag: str) -> None:
        self._prefix = prefix
        self._tag = tag
        self._handlers: list[tuple[str, str, Callable[..., Any], tuple[int, ...]]] = []

    def __call__(self, method: str, path: str = "", *also: int) -> Callable[[F], F]:
        """`also` has the error statuses that it may give, beyond those of every route."""

        def register(handler: F) -> F:
            self._handlers.append((method, self._prefix + path, handler, also))
            return handler

        return register

    def add_to(self, router: APIRouter, schemas: dict[str, Any]) -> None:
        """`schemas` gathers the components that the routes' documentation refers to."""

        def content(kind: Any) -> dict[str, Any]:
            (schema,), found = msgspec.json.schema_components(
                [kind], ref_template="#/components/schemas/{name}"
            )
            schemas.update({name: _for_generators(each) for name, each in found.items()})
            return {"application/json": {"schema": _for_generators(schema)}}

        error = content(Error)
        for method, path, handler, also in self._handlers:
            hints = get_type_hints(handler, include_extras=True)
            body = hints.get("body")
            statuses = {400, 401, 403, 404, 422, 503, *also}
            if body:
                statuses.add(413)
            summary, _, details = (inspect.getdoc(handler) or "").partition("\n\n")
            router.add_api_route(
                path,
                _endpoint(handler, body),
                methods=[method],
                tags=[self._tag],
                operation_id=re.sub("_(.)", lambda found: found[1].upper(), handler.__name__),
                summary=summary,
                description=details,
                response_class=Response,
                responses={
                    200: {"description": "Done.", "content": content(hints["return"])},
                    **{s: {"description": MEANINGS[s], "content": error} for s in sorted(statuses)},
                },
                openapi_extra=body and {"requestBody": _request_body(body, content(body))},
            )


def _for_generators(schema: dict[str, Any]) -> dict[str, Any]:
    """The same schema, put so that generators of clients such as openapi-typescript read it right.

    They take an object with no stated fields for an empty one, and a field with a default for one
    that must be sent.
    """
    schema = dict(schema)
    if schema.get("type") == "object" and "properties" not in schema:
        schema.setdefault("additionalProperties", True)
    if (default := schema.pop("default", None)) is not None:
        said = f"{schema.get('description', '')} Default: {json.dumps(default)}."
        schema["description"] = said.strip()
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = _for_generators(schema[key])
    if "anyOf" in schema:
        schema["anyOf"] = list(map(_for_generators, schema["anyOf"]))
    if "properties" in schema:
        schema["properties"] = {k: _for_generators(v) for k, v in schema["properties"].items()}
    return schema


def _request_body(kind: Any, content: dict[str, Any]) -> dict[str, Any]:
    """A body whose fields all have defaults may be left out."""
    is_struct = isinstance(kind, type) and issubclass(kind, Struct)
    fields = msgspec.structs.fields(kind) if is_struct else ()
    return {"required": any(field.required for field in fields), "content": content}


def _endpoint(handler: Callable[..., Any], body: Any) -> Callable[..., Any]:
    parameters = inspect.signature(handler).parameters

    def serve(data: bytes, arguments: dict[str, Any]) -> Response:
        headers: dict[str, str] = {}
        if body:
            arguments["body"] = _decoded(data, body)
        if "headers" in parameters:
            arguments["headers"] = headers
        return JsonReply(handler(**arguments), headers=headers)

    async def endpoint(request: Request, **arguments: Any) -> Response:
        try:
            data = await request.body() if body else b""
        except ClientDisconnect:
            raise HTTPException(400, "The body was cut short.") from None
        opened = arguments["opened"] = request.app.state.opened.for_request(request)
        if "projectId" in request.path_params:
            opened.require_project(arguments["project"])
        if inspect.iscoroutinefunction(handler):
            return JsonReply(await handler(**arguments))
        return await run_in_threadpool(serve, data, arguments)

    keyword = inspect.Parameter.KEYWORD_ONLY
    wanted = [p.replace(kind=keyword) for n, p in parameters.items() if n not in _SUPPLIED]
    request = inspect.Parameter("request", keyword, annotation=Request)
    endpoint.__signature__ = inspect.Signature([request, *wanted])  # type: ignore[attr-defined]
    return endpoint


def _decoded(data: bytes, kind: Any) -> Any:
    try:
        return msgspec.convert(json.loads(data or b"{}", parse_constant=_no_constant), kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"The body is malformed: {error}") from error
    except RecursionError as error:
        raise InvalidInput(TOO_DEEP) from error
    except ValueError as error:
        raise InvalidInput(f"The body is not valid JSON: {error}") from error


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
