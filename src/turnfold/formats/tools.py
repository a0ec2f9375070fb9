"""Tool schemas, from any provider's shape to any other."""

import json
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

from turnfold.errors import InvalidMessage
from turnfold.formats.blocks import read_name
from turnfold.formats.plain import expect, field_of, optional, plain, safe, sendable
from turnfold.formats.registry import DEFAULT, provider, tool_format
from turnfold.messages import Format, Json

_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema")


def read_tools(tools: Iterable[Any] | None) -> list[Json]:
    """Checked copies, without cache markers."""
    if tools is None:
        return []
    if isinstance(tools, str | dict) or not isinstance(tools, Iterable):
        raise InvalidMessage("tools", "must be a list of tool schemas")
    schemas = []
    for index, tool in enumerate(tools):
        field = f"tools[{index}]"
        schema = expect(plain(tool, field), dict, field)
        schema.pop("cache_control", None)
        _functions(schema, field)
        schemas.append(schema)
    return schemas


def write_tools(schemas: list[Json], format: Format, loaded: Collection[str] = ()) -> list[Json]:
    """The schemas in `format`.

    A provider's built-in tool is offered to that provider only, and so is one that waits for its
    search to load it, until it is `loaded`.
    """
    written: list[Json] = []
    for is_own, run in groupby(schemas, lambda schema: tool_format(schema) == format):
        if is_own:
            written += run
        else:
            shown = (each for each in run if not _is_deferred(each) or each.get("name") in loaded)
            written += provider(format).tools([f for s in shown for f in _functions(s, "tool")])
    return [safe(schema) for schema in written]


def tools_text(schemas: list[Json]) -> str:
    """The schemas as text to count: each in the longer of its own shape and OpenAI Chat's.

    A deferred tool takes no room here. It is counted with the message that loads it.
    """
    schemas = [_undeferred(schema) for schema in schemas if not _is_deferred(schema)]
    shapes = (([schema], write_tools([schema], DEFAULT)) for schema in schemas)
    longest = (
        max((json.dumps(s, ensure_ascii=False)[1:-1] for s in two), key=len) for two in shapes
    )
    return f"[{', '.join(longest)}]" if schemas else ""


def deferred_tools(schemas: list[Json]) -> dict[str, Json]:
    return {str(schema.get("name")): schema for schema in schemas if _is_deferred(schema)}


def _is_deferred(schema: Any) -> bool:
    return field_of(schema, "defer_loading") is True


def _undeferred(schema: Json) -> Json:
    """A namespace without its deferred tools."""
    if not isinstance(inner := schema.get("tools"), list):
        return schema
    return schema | {"tools": [tool for tool in inner if not _is_deferred(tool)]}


def _functions(schema: Json, field: str) -> list[Json]:
    declared = provider(tool_format(schema)).functions(schema, field)
    return list(filter(None, (_function(each, field) for each in declared)))


def _function(schema: Json, field: str) -> Json | None:
    """What every format can say of a tool, or None for a built-in one."""
    body, kind = schema, schema.get("type")
    for key in ("function", "custom"):
        if key in schema:
            body, field = expect(schema[key], dict, f"{field}.{key}"), f"{field}.{key}"
    if kind not in (None, "function", "custom"):
        return None
    found = (optional(body, key, dict, field) for key in _SCHEMA_KEYS)
    default = _TEXT_INPUT if kind == "custom" else {"type": "object", "properties": {}}
    return sendable(
        {
            "name": read_name(body, field),
            "description": optional(body, "description", str, field) or None,
            "parameters": next(filter(None, found), default),
            "strict": body.get("strict"),
        }
    )
