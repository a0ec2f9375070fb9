"""Gemini's `generateContent`.

Its fields may be spelled in camelCase, as on the wire, or in snake_case, as in Python. Both are
read, and go back as they came. What turnfold writes is in camelCase, which the SDK takes too.
"""

import re
from functools import cache
from typing import Any, TypeVar

from turnfold.errors import InvalidMessage
from turnfold.formats.blocks import as_text, read_id, read_message, read_name
from turnfold.formats.plain import expect, optional, safe, sendable
from turnfold.formats.provider import Provider, Stream, Unpacked, Usage, tokens_at, without
from turnfold.formats.writer import GO_ON, Writer, joined, stand_in
from turnfold.messages import (
    NATIVE,
    Content,
    Json,
    Media,
    Message,
    Opaque,
    Part,
    Reasoning,
    Role,
    Text,
    ToolCall,
    ToolResult,
    arguments_of,
)

T = TypeVar("T")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("user", "function", "tool"), "user"),
    **dict.fromkeys(("model", "assistant"), "assistant"),
    "system": "system",
}
_UNSIGNED = "skip_thought_signature_validator"
"""What Gemini takes in place of a signature, on a call that another model made."""
_DATA_URL = re.compile(r"data:(image/(?:png|jpeg|webp|hei[cf])|application/pdf);base64,")
_STANDARD_BASE64 = str.maketrans("-_", "+/")
_NOT_FROM_GEMINI = ("sdk_http_response", "automatic_function_calling_history", "parsed")


class GeminiWriter(Writer):
    format = "gemini"
    key = "contents"
    system_apart = True

    def __init__(self, *, markers: bool = False) -> None:
        super().__init__(markers=markers)
        self._system_parts: list[Json] = []
        self._asked: list[tuple[ToolCall, Json]] = []
        """The calls that wait for a response, each with the name and id that it must repeat."""
        self._answered_in: Json | None = None
        """The message that brought the last response, whose other parts belong in its turn."""

    def request(self, tools: list[Json], cache: str | None) -> Json:
        parts = safe(self._system_parts)
        return ({"systemInstruction": {"parts": parts}} if parts else {}) | super().request(
            tools, cache
        )

    def _system(self, run: list[Message]) -> None:
        for message in run:
            self._system_parts += self._parts(message)

    def _pause(self) -> None:
        if not self._items or self._items[-1].get("role") == "model":
            self._add({"role": "user", "parts": [{"text": GO_ON}]})

    def _user(self, message: Message) -> None:
        parts = self._parts(message)
        if message.original is self._answered_in:
            self._items[-1]["parts"] += safe(parts)
        elif parts:
            self._add(self._content(message, "user", parts))
        else:
            self._pause()

    def _turn(self, run: list[Message], following: list[Message]) -> None:
        turns = [self._content(m, "model", parts) for m in run if (parts := self._parts(m))]
        if turns and not self._items:
            self._pause()
        calls = [part for turn in turns for part in turn["parts"] if _get(part, "function_call")]
        if calls and not _get(calls[0], "thought_signature") and not all(map(self._own, run)):
            calls[0]["thoughtSignature"] = _UNSIGNED
        # A turn with calls must follow a turn of the user's, and be followed by the responses.
        if turns and (calls or not all(map(self._own, run))):
            turns = [turns[0] | {"parts": [part for turn in turns for part in turn["parts"]]}]
        for turn in turns:
            self._add(turn)

    def _results(self, run: list[Message]) -> None:
        """All in one turn. Without ids, only their order tells which call each answers."""
        places: dict[str, list[int]] = {}
        for place, (call, _) in enumerate(self._asked):
            places.setdefault(call.id, []).append(place)
        answers: list[tuple[int, Json]] = []
        for message in run:
            (result,) = message.tool_results
            place = places[result.call_id].pop(0)
            answers.append((place, self._response(message, result, self._asked[place][1])))
        if not all(map(self._own, run)):
            answers.sort(key=lambda answer: answer[0])
        self._add(self._content(run[0], "user", [part for _, part in answers]))
        self._asked, self._answered_in = [], self._own(run[-1]) or None

    def _response(self, message: Message, result: ToolResult, names: Json) -> Json:
        raw = sendable(self._raw(message, result))
        key = _key(raw, "function_response")
        came = without(sendable(raw.get(key, {})), "id")
        if raw and not message.edited:
            given = len(_read_response(came, "").content)
            if notices := joined(result.content[given:]):
                came["response"] = {**(came.get("response") or {}), "turnfold": notices}
            return raw | {key: came | names}
        media = [isinstance(part, Media) and _inline(part) for part in result.content]
        said = [part for part, inline in zip(result.content, media, strict=True) if not inline]
        body = without(came, "parts") | names
        # As text, the output cannot hold a "$ref" key, which Gemini would try to resolve.
        body["response"] = {"error" if result.is_error else "output": joined(said)}
        if parts := list(filter(None, media)):
            body["parts"] = parts
        return raw | {key: body}

    def _content(self, message: Message, role: str, parts: list[Json]) -> Json:
        own = sendable(self._own(message), NATIVE)
        is_as_given = own and own.get("role") in (role, None)
        return (own if is_as_given else own | {"role": role}) | {"parts": parts}

    def _parts(self, message: Message) -> list[Json]:
        return list(filter(None, (self._part(message, part) for part in message.parts)))

    def _part(self, message: Message, part: Part) -> Json | None:
        raw = sendable(self._raw(message, part))
        if isinstance(part, ToolCall):
            key, arguments = _key(raw, "function_call"), arguments_of(part)
            call = sendable(raw.get(key, {})) | {"name": part.name}
            if message.edited or not raw:
                call["args"] = {"input": part.arguments} if arguments is None else arguments
            self._asked.append((part, {k: call[k] for k in ("id", "name") if k in call}))
            return raw | {key: call}
        if isinstance(part, Reasoning) or (raw and raw != {"text": ""}):
            return raw
        if isinstance(part, Media) and message.role == "user" and (inline := _inline(part)):
            return inline
        return {"text": text} if (text := stand_in(part)) else None


def _inline(media: Media) -> Json | None:
    if match := _DATA_URL.match(media.url):
        return {"inlineData": {"mimeType": match[1], "data": media.url[match.end() :]}}
    return None


class GeminiStream(Stream):
    keys = ("candidates", "usageMetadata", "usage_metadata")

    def __init__(self) -> None:
        super().__init__()
        self._head: Json = {}
        self._candidate: Json = {}
        self._runs: list[list[Json]] = []
        """The parts so far, with the pieces of one text together."""

    def feed(self, chunk: Json) -> None:
        self._head |= sendable(chunk, "candidates")
        for candidate in optional(chunk, "candidates", list, "chunk"):
            if expect(candidate, dict, "chunk.candidates").get("index"):
                continue
            self._candidate |= sendable(candidate, "content")
            content = optional(candidate, "content", dict, "chunk.candidates")
            for part in optional(content, "parts", list, "chunk.candidates.content"):
                self._part(sendable(expect(part, dict, "chunk.candidates.content.parts")))
            self.ended |= bool(_get(candidate, "finish_reason"))

    def _part(self, part: Json) -> None:
        if part == {"text": ""}:
            return
        self.has_output = True
        self.said.append(None if part.get("thought") else part.get("text"))
        last = self._runs[-1][-1] if self._runs else {}
        # A part with a signature stays a part of its own, as Gemini asks.
        pair = (part, last)
        if all(
            isinstance(p.get("text"), str) and p.keys() <= {"text", "thought"} for p in pair
        ) and (part.get("thought") == last.get("thought")):
            self._runs[-1].append(part)
        else:
            self._runs.append([part])

    def response(self) -> Json:
        parts = [
            run[0] | {"text": "".join(part["text"] for part in run)} if run[1:] else run[0]
            for run in self._runs
        ]
        candidate = self._candidate | {"content": {"role": "model", "parts": parts}}
        return self._head | {"candidates": [candidate]}


class Gemini(Provider):
    name = "gemini"
    title = "Gemini"
    writer = GeminiWriter
    stream = GeminiStream
    system_key = "systemInstruction"

    def claims(self, message: Json) -> bool:
        has_parts = isinstance(message.get("parts"), list) or message.get("role") == "model"
        return has_parts and not message.keys() & {"content", "type"}

    def parse(self, message: Json, field: str) -> Message:
        if "content" in message:  # plain text, as every other provider takes it
            return read_message(message, "openai", field)
        name = optional(message, "role", str, field).strip().lower() or "user"
        if name not in _ROLES:
            raise InvalidMessage(f"{field}.role", f"is {name!r}; use user or model")
        role, parts = _ROLES[name], []
        if role != "assistant":
            expect(message.get("parts"), list, f"{field}.parts")
        for index, given in enumerate(optional(message, "parts", list, field)):
            parts.append(part := _read_part(given, path := f"{field}.parts[{index}]"))
            if isinstance(part, ToolCall | Reasoning) and role != "assistant":
                raise InvalidMessage(path, "needs the role model")
            if isinstance(part, ToolResult) and role != "user":
                raise InvalidMessage(path, "needs the role user")
        only_results = parts and all(isinstance(part, ToolResult) for part in parts)
        return Message("tool" if only_results else role, tuple(parts), self.name, message)

    def unpack(self, data: Json, field: str) -> Unpacked | None:
        if "role" in data or not ("candidates" in data or _get(data, "prompt_feedback")):
            return None
        first, *others = optional(data, "candidates", list, field) or [None]
        if first is None:
            why = as_text(_get(data, "prompt_feedback"))[:200]
            raise InvalidMessage(f"{field}.candidates", f"is empty, so there is no reply: {why}")
        path = f"{field}.candidates[0]"
        content = {"role": "model"} | optional(expect(first, dict, path), "content", dict, path)
        rest = without(data, *_NOT_FROM_GEMINI, *map(_camel, _NOT_FROM_GEMINI))
        rest["candidates"] = [without(first, "content"), *others]
        return Unpacked({f"{path}.content": content}, rest)

    def usage(self, response: Json) -> Usage:
        usage = _get(response, "usage_metadata")
        kinds = ("prompt", "candidates", "thoughts", "cached_content")
        names = (f"{kind}_token_count" for kind in kinds)
        prompt, reply, thoughts, cached = (tokens_at(_get(usage, name)) for name in names)
        return Usage(prompt, reply + thoughts, cached)

    def model(self, response: Json) -> str:
        return super().model({"model": _get(response, "model_version") or response.get("model")})

    def claims_tool(self, schema: Json) -> bool:
        """Its tools have neither type nor name, as in `{"googleSearch": {}}`."""
        named = schema.keys() & {"type", "name", "function", "custom", "parameters", "description"}
        return not named and any(isinstance(value, dict | list) for value in schema.values())

    def functions(self, schema: Json, field: str) -> list[Json]:
        declared = _optional(schema, "function_declarations", list, field)
        return [_function(expect(each, dict, f"{field}.functionDeclarations")) for each in declared]

    def tools(self, functions: list[Json]) -> list[Json]:
        declarations = [
            without(function, "parameters", "strict")
            | {"parametersJsonSchema": {"type": "object", **function["parameters"]}}
            for function in functions
        ]
        return [{"functionDeclarations": declarations}] if declarations else []

    def messages_in(self, request: Json) -> list[Json]:
        return super().messages_in(request | {self.system_key: _get(request, "system_instruction")})

    def system_message(self, system: Any) -> Json:
        parts = system.get("parts", [system]) if isinstance(system, dict) else system
        parts = parts if isinstance(parts, list) else [parts]
        return {
            "role": "system",
            "parts": [{"text": p} if isinstance(p, str) else p for p in parts],
        }


def sdk_arguments(request: Json) -> Json:
    """A request's body as the keyword arguments of google-genai's `generate_content`."""
    config = {"system_instruction": request.get("systemInstruction"), "tools": request.get("tools")}
    return {"contents": request["contents"], "config": sendable(config)}


def _read_part(given: Any, field: str) -> Part:
    raw = expect(given, dict, field)
    if call := _optional(raw, "function_call", dict, field):
        if _get(call, "will_continue") or _get(call, "partial_args"):
            raise InvalidMessage(
                field, "is a piece of a call. Turn off streamFunctionCallArguments"
            )
        arguments = as_text(call.get("args") or {})
        return ToolCall(read_id(call, "id", field), read_name(call, field), arguments, raw)
    if response := _optional(raw, "function_response", dict, field):
        return _read_response(response, field, raw)
    if raw.get("thought"):
        return Reasoning(optional(raw, "text", str, field), raw, signed=True, needed=True)
    if raw.get("text") is not None:
        return Text(expect(raw["text"], str, f"{field}.text"), raw)
    return _read_other(raw, field)


def _read_response(response: Json, field: str, raw: Json | None = None) -> ToolResult:
    output = optional(response, "response", dict, field)
    only = next(iter(output.values())) if len(output) == 1 else None
    is_text = isinstance(only, str) and output.keys() <= {"output", "result", "content", "error"}
    others = (expect(part, dict, field) for part in optional(response, "parts", list, field))
    content = (Text(as_text(only if is_text else output)), *(_read_other(p, field) for p in others))
    call_id, name = read_id(response, "id", field), optional(response, "name", str, field)
    return ToolResult(call_id, content, name, bool(output.get("error")), raw)


def _read_other(raw: Json, field: str) -> Content:
    """An image or a document; or else sound, video, code that Gemini ran, or something new."""
    inline = _optional(raw, "inline_data", dict, field)
    source = inline or _optional(raw, "file_data", dict, field)
    mime = _optional(source, "mime_type", str, field)
    if not mime.startswith(("image/", "text/", "application/pdf")):
        kind = next((key for key in sendable(raw) if "ignature" not in key), "part")
        return Opaque(re.sub("([A-Z])", r"_\1", kind).lower(), raw)
    # No other provider can fetch a file that was uploaded to Google, so it has no URL here.
    data = optional(inline, "data", str, field).translate(_STANDARD_BASE64)
    url, name = data and f"data:{mime};base64,{data}", _optional(source, "display_name", str, field)
    return Media("image" if mime.startswith("image/") else "document", url, name, raw)


def _function(declaration: Json) -> Json:
    schema = _get(declaration, "parameters_json_schema")
    return declaration | {"parameters": schema or _json_schema(declaration.get("parameters"))}


def _json_schema(schema: Any) -> Any:
    """Gemini's own dialect, with its upper-case types and `nullable`, as JSON Schema."""
    if not isinstance(schema, dict):
        return list(map(_json_schema, schema)) if isinstance(schema, list) else schema
    made = without({_camel(k): v for k, v in sendable(schema).items()}, "propertyOrdering")
    made |= {key: _json_schema(made[key]) for key in ("items", "anyOf") if key in made}
    if isinstance(properties := made.get("properties"), dict):
        made["properties"] = {name: _json_schema(each) for name, each in properties.items()}
    if isinstance(kind := made.get("type"), str):
        made["type"] = [kind.lower(), "null"] if made.pop("nullable", False) else kind.lower()
    return made


@cache
def _camel(name: str) -> str:
    return re.sub("_(.)", lambda match: match[1].upper(), name)


def _key(data: Json, name: str) -> str:
    """How `data` spells a field."""
    return name if data.get(name) is not None else _camel(name)


def _get(data: Any, name: str) -> Any:
    return data.get(_key(data, name)) if isinstance(data, dict) else None


def _optional(data: Json, name: str, kind: type[T], field: str) -> T:
    return optional(data, _key(data, name), kind, field)
