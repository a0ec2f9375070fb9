"""Turning plain functions into routes.

A handler's ordinary parameters are FastAPI's. Its keyword-only ones are the fields of its body, or
the whole of it if the only one is `body`. The first paragraph of its docstring sums it up.

Bodies and replies go through msgspec, which is several times quicker than FastAPI's own way and
lets lone surrogates through. The OpenAPI document is made from the same types.
"""

import functools
import inspect
import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, Any, NoReturn, Self, TypeVar

import msgspec
from fastapi import APIRouter, Depends, Request
from msgspec.structs import asdict
from pydantic.alias_generators import to_camel, to_pascal
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from turnfold.errors import InvalidInput
from turnfold.server.proxy.wire import TOO_DEEP
from turnfold.server.replies import JsonReply

F = TypeVar("F", bound=Callable[..., Any])

MEANINGS = {
    400: "It is well formed, but cannot be done.",
    401: "The token is missing or wrong.",
    403: "The Host or the Origin is foreign, or what is named is another user's or project's.",
    404: "Something that the request names does not exist.",
    409: "The id or the idempotency key is already taken.",
    412: "It has changed since the ETag in If-Match was read.",
    413: "The body is over the limit.",
    422: "The request is malformed.",
    503: "The store failed or is busy. `Retry-After` says when to try again.",
}


class Body(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """A misspelt field is refused, where ignoring it would do something else than was asked."""


class Reply(msgspec.Struct, rename="camel"):
    @classmethod
    def of(cls, source: object, /, **others: Any) -> Self:
        """From the library's object or plain data. A field added there is not promised here."""
        if isinstance(source, dict):
            source = SimpleNamespace(**source | others)
        elif others:
            rest = {name: getattr(source, name) for name in cls.__struct_fields__ - others.keys()}
            source = SimpleNamespace(**rest, **others)
        return msgspec.convert(source, cls, from_attributes=True)


class Done(Reply):
    """An empty object. It is the reply of a handler that returns nothing."""


class Error(Reply):
    detail: str


class Deferred(functools.partial[Any]):
    """What a dependency gives in place of a value that takes the store to find.

    It is found in the handler's thread, where FastAPI would queue for one more.
    """


class Routes:
    """A decorator for the routes under one prefix."""

    def __init__(self, prefix: str, tag: str) -> None:
        self.router = APIRouter(tags=[tag], default_response_class=Response)
        self.schemas: dict[str, Any] = {}
        """The components that the routes' documentation refers to."""
        self._prefix = prefix

    def __call__(self, method: str, path: str = "", *also: int) -> Callable[[F], F]:
        """`also` has the error statuses that it may give, beyond those of every route."""

        def register(handler: F) -> F:
            body, reply = _body_of(handler), inspect.signature(handler).return_annotation or Done
            statuses = sorted({400, 401, 403, 404, 422, 503, *also, *([413] if body else [])})
            summary, _, details = (inspect.getdoc(handler) or "").partition("\n\n")
            error = self._content(Error)
            self.router.add_api_route(
                self._prefix + path,
                _endpoint(handler, body),
                methods=[method],
                operation_id=to_camel(handler.__name__),
                summary=summary,
                description=details,
                responses={
                    200: {"description": "Done.", "content": self._content(reply)},
                    **{s: {"description": MEANINGS[s], "content": error} for s in statuses},
                },
                openapi_extra=body and {"requestBody": self._request_body(body)},
            )
            return handler

        return register

    def _content(self, kind: Any) -> dict[str, Any]:
        template = "#/components/schemas/{name}"
        (schema,), found = msgspec.json.schema_components([kind], ref_template=template)
        self.schemas |= {name: _for_generators(each) for name, each in found.items()}
        return {"application/json": {"schema": _for_generators(schema)}}

    def _request_body(self, kind: Any) -> dict[str, Any]:
        """A body whose fields all have defaults may be left out."""
        fields = getattr(msgspec.inspect.type_info(kind), "fields", ())
        return {"required": any(field.required for field in fields), "content": self._content(kind)}


def _body_of(handler: Callable[..., Any]) -> Any:
    """The type of a handler's body, or None if it takes none."""
    parameters = inspect.signature(handler).parameters
    if "body" in parameters:
        return parameters["body"].annotation
    fields = [
        (p.name, p.annotation, msgspec.NODEFAULT if p.default is p.empty else p.default)
        for p in parameters.values()
        if p.kind is p.KEYWORD_ONLY
    ]
    name = f"{to_pascal(handler.__name__)}Body"
    return msgspec.defstruct(name, fields, bases=(Body,)) if fields else None


def _endpoint(handler: Callable[..., Any], body: Any) -> Callable[..., Response]:
    """The handler as FastAPI calls it: with the body's bytes in place of its fields."""
    parameters = inspect.signature(handler).parameters

    def endpoint(data: Annotated[bytes, Depends(_received)], **arguments: Any) -> Response:
        if body:
            given = _decoded(data, body)
            arguments |= {"body": given} if "body" in parameters else asdict(given)
        reply = handler(**{k: v() if isinstance(v, Deferred) else v for k, v in arguments.items()})
        headers = arguments["response"].headers if "response" in arguments else None
        return JsonReply(Done() if reply is None else reply, headers=headers)

    data = inspect.signature(endpoint).parameters["data"]
    ordinary = (p for p in parameters.values() if p.kind is not p.KEYWORD_ONLY)
    endpoint.__signature__ = inspect.Signature([data, *ordinary])  # type: ignore[attr-defined]
    return endpoint


async def _received(request: Request) -> bytes:
    try:
        return await request.body()
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut short.") from None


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
