"""OpenAI's Chat Completions, as OpenAI and the many servers that copy it speak it."""

from collections.abc import Sequence
from typing import ClassVar

from turnfold.formats.blocks import (
    DETAILS,
    OWN_BLOCKS,
    THOUGHTS,
    block_types,
    blocks_in,
    read_message,
)
from turnfold.formats.plain import expect, field_of, optional, sendable
from turnfold.formats.provider import (
    Provider,
    Stream,
    Unpacked,
    Usage,
    merge,
    merged,
    tokens_at,
    without,
)
from turnfold.formats.writer import Writer, joined, stand_in
from turnfold.messages import (
    NATIVE,
    Format,
    Json,
    Media,
    Message,
    Part,
    Reasoning,
    Text,
    ToolCall,
)

_UNSENDABLE = (
    *("annotations", "function_call", "parsed", "is_error", "images", "tool_calls"),
    *("type", "id", "status", "usage", "index", "tool_call_id", NATIVE),
)
_OWN_FIELDS = {"tool_calls", "tool_call_id", "function_call", "reasoning_content", "name", *DETAILS}
_OTHERS_BLOCKS = (OWN_BLOCKS["anthropic"] | OWN_BLOCKS["responses"]) - OWN_BLOCKS["openai"]
_IMAGES_FOLLOW = "[turnfold] The images in the tool results above:"


class ChatWriter(Writer):
    format: ClassVar[Format] = "openai"

    def __init__(self, *, markers: bool = False) -> None:
        super().__init__(markers=markers)
        self._is_legacy = False
        """Whether this turn's call is a `function_call`, as they were before `tool_calls`."""

    def _system(self, run: list[Message]) -> None:
        # Some servers' templates allow only one, so several stay apart only at the caller's word.
        if len(run) > 1 and not all(message.declared and self._own(message) for message in run):
            self._add({"role": "system", "content": joined([p for m in run for p in m.parts])})
            return
        for message in run:
            role = "developer" if self._own(message).get("role") == "developer" else "system"
            self._add(self._message(role, message, message.parts))

    def _put_back(self, message: Message) -> bool:
        if is_own := message.role == "system" and bool(self._own(message)):
            self._system([message])
        return is_own

    def _user(self, message: Message) -> None:
        self._add(self._message("user", message, message.parts))

    def _results(self, run: list[Message]) -> None:
        """A tool's message cannot hold images, so they follow in one of the user's."""
        images: list[Json] = []
        for message in run:
            (result,) = message.tool_results
            shown = [
                p for p in result.content if isinstance(p, Media) and p.kind == "image" and p.url
            ]
            images += ({"type": "image_url", "image_url": {"url": image.url}} for image in shown)
            content = [Text("[image]") if part in shown else part for part in result.content]
            item = self._message("function" if self._is_legacy else "tool", message, content)
            call_id = self._result_id(result.call_id)
            self._add(item if self._is_legacy else item | {"tool_call_id": call_id})
        if images:
            self._add(
                {"role": "user", "content": [{"type": "text", "text": _IMAGES_FOLLOW}, *images]}
            )

    def _turn(self, run: list[Message], following: list[Message]) -> None:
        self._ids.clear()  # Chat pairs by position, so an id may return in a later turn.
        answers = [self._own(message).get("role") for message in following]
        self._is_legacy = answers == ["function"] and bool(self._own(run[-1]).get("function_call"))
        items = [self._assistant(message) for message in run]
        self._is_legacy &= all(map(self._own, run))
        if self._is_legacy:
            items[-1]["function_call"] = items[-1].pop("tool_calls")[0]["function"]
        if all(map(self._own, run)) and not any("tool_calls" in item for item in items[:-1]):
            for item in items:
                self._add(item)
            return
        merged = {key: value for item in items for key, value in item.items()}
        calls = [call for item in items for call in item.get("tool_calls", ())]
        text = joined([part for message in run for part in _content(message)])
        if text or calls:
            merged["content"] = text or None
            self._add({**merged, "tool_calls": calls} if calls else merged)

    def _assistant(self, message: Message) -> Json:
        item = self._message("assistant", message, _content(message))
        own = self._own(message)
        if own.get("refusal") and not own.get("content"):  # it was read as the message's text
            item["refusal"] = item.pop("content")
            item |= {"content": own["content"]} if "content" in own else {}
        for part in message.parts:
            if isinstance(part, Reasoning) and part.signed and not part.raw:
                item = without(item, *DETAILS)
            elif isinstance(part, Reasoning) and not part.signed:
                keys = [key for key in THOUGHTS if isinstance(own.get(key), str)]
                item = item | dict.fromkeys(keys, part.text) if part.text else without(item, *keys)
        if isinstance(audio := item.get("audio"), dict):
            item["audio"] = without(audio, "data", "expires_at", "transcript")
        if calls := message.tool_calls:
            item["tool_calls"] = [self._call(message, call) for call in calls]
        if (calls or "audio" in item) and not item.get("content") and own.get("content") != "":
            item["content"] = None
            if own and "content" not in own:
                del item["content"]
        return item

    def _call(self, message: Message, call: ToolCall) -> Json:
        raw = sendable(self._raw(message, call), "index")
        kind, key = (
            ("custom", "input") if raw.get("type") == "custom" else ("function", "arguments")
        )
        body = sendable(raw.get(kind, {}), "parsed_arguments", "index", "input", "arguments")
        body |= {"name": call.name, key: call.arguments}
        return {**raw, "id": self._call_id(message, call), "type": kind, kind: body}

    def _message(self, role: str, message: Message, parts: Sequence[Part]) -> Json:
        own = self._own(message)
        blocks = [self._block(role, message, part) for part in parts]
        as_list = isinstance(own.get("content"), list) and any(part.raw for part in parts)
        as_list = as_list or any(block["type"] != "text" for block in blocks)
        content = blocks if as_list else joined(parts)
        return {**sendable(own, *_UNSENDABLE), "role": role, "content": content}

    def _block(self, role: str, message: Message, part: Part) -> Json:
        raw = sendable(self._raw(message, part))
        if isinstance(part, Text) and raw.get("type") == "text":
            return {**raw, "text": part.text}
        if raw and (role == "user" or not isinstance(part, Media)):
            return raw
        if role == "user" and isinstance(part, Media):
            if part.kind == "image" and part.url:
                return {"type": "image_url", "image_url": {"url": part.url}}
            if part.url.startswith("data:application/pdf"):
                file = {"filename": part.name or "document.pdf", "file_data": part.url}
                return {"type": "file", "file": file}
        return {"type": "text", "text": stand_in(part)}


def _content(message: Message) -> list[Part]:
    return [part for part in message.parts if not isinstance(part, Reasoning | ToolCall)]


class ChatStream(Stream):
    keys = ("choices", "usage")

    def __init__(self) -> None:
        super().__init__()
        self._head: Json = {}
        self._message: Json = {}
        self._calls: dict[tuple[str, str], Json] = {}
        self._details: dict[str, list[Json]] = {}
        self._finish = ""

    def feed(self, chunk: Json) -> None:
        self._head |= {k: v for k, v in chunk.items() if v is not None and k != "choices"}
        for choice in optional(chunk, "choices", list, "chunk"):
            if expect(choice, dict, "chunk.choices").get("index"):
                continue
            delta = optional(choice, "delta", dict, "chunk.choices")
            for call in optional(delta, "tool_calls", list, "chunk.choices.delta"):
                self._call(dict(expect(call, dict, "chunk.choices.delta.tool_calls")))
            for key in DETAILS:
                for piece in optional(delta, key, list, "chunk.choices.delta"):
                    self._detail(self._details.setdefault(key, []), expect(piece, dict, key))
            merge(self._message, without(delta, "tool_calls", *DETAILS))
            self.said.append(delta.get("content"))
            self.has_output |= any(without(delta, "role").values())
            if choice.get("finish_reason"):
                self.ended, self._finish = True, choice["finish_reason"]
                self.failed |= self._finish == "error"

    def _call(self, call: Json) -> None:
        # Some servers give every call the index 0, or none, and tell them apart by id alone.
        index, call_id = str(call.pop("index", None)), str(call.get("id") or "")
        open_key = next((key for key in reversed(self._calls) if key[0] == index), None)
        if open_key is None or (call_id and open_key[1] and call_id != open_key[1]):
            open_key = (index, call_id)
        merge(self._calls.setdefault(open_key, {}), call)

    def _detail(self, blocks: list[Json], piece: Json) -> None:
        """A block of thinking comes in fragments, and ends with its signature or hidden data."""
        last = blocks[-1] if blocks else {}
        is_same = all(last.get(key) == piece.get(key) for key in ("type", "index"))
        if not (blocks and is_same) or any(last.get("signature") or ()) or "data" in last:
            blocks.append({})
        merge(blocks[-1], piece)

    def response(self) -> Json:
        message = {"role": "assistant", "content": None} | merged(self._message)
        message |= {key: list(map(merged, blocks)) for key, blocks in self._details.items()}
        if self._calls:
            message["tool_calls"] = [merged(call) for call in self._calls.values()]
        choice = {"index": 0, "message": message, "finish_reason": self._finish}
        return {**self._head, "object": "chat.completion", "choices": [choice]}


class Chat(Provider):
    name: ClassVar[Format] = "openai"
    title = "OpenAI Chat"
    writer: ClassVar[type[Writer]] = ChatWriter
    stream: ClassVar[type[Stream]] = ChatStream

    def claims(self, message: Json) -> bool:
        if "role" not in message:
            return False
        if message.keys() & _OWN_FIELDS or str(message["role"]).lower() in ("tool", "function"):
            return True
        kinds = block_types(message)
        has_sound = any("input_audio" in block for block in blocks_in(message))
        return bool(has_sound or kinds & {"image_url", "file"}) and not kinds & _OTHERS_BLOCKS

    def parse(self, message: Json, field: str) -> Message:
        return read_message(message, self.name, field)

    def unpack(self, data: Json, field: str) -> Unpacked | None:
        if "role" in data:
            return None
        if "choices" in data:
            choices = expect(data["choices"], list, f"{field}.choices")
            first = dict(expect(next(iter(choices), None), dict, f"{field}.choices[0]"))
            path = f"{field}.choices[0].message"
            message = {"role": "assistant", **expect(first.pop("message", None), dict, path)}
            return Unpacked({path: message}, {**data, "choices": [first, *choices[1:]]})
        if "finish_reason" in data and isinstance(data.get("message"), dict):  # one of the choices
            return Unpacked({f"{field}.message": data["message"]}, without(data, "message"))
        return None

    def usage(self, response: Json) -> Usage:
        usage = response.get("usage") or response
        details = field_of(usage, "prompt_tokens_details")
        return Usage(
            tokens_at(usage, "prompt_tokens"),
            tokens_at(usage, "completion_tokens"),
            tokens_at(details, "cached_tokens")
            or tokens_at(usage, "prompt_cache_hit_tokens"),  # DeepSeek
            tokens_at(details, "cache_write_tokens")
            or tokens_at(usage, "cache_creation_input_tokens"),  # LiteLLM
            tokens_at(details, "cache_creation_token_details", "ephemeral_1h_input_tokens"),
        )

    def read_as_sent(self, reply: Message) -> bool:
        cites = reply.original.get("annotations") or field_of(reply.response, "citations")
        return not cites  # else a search has put its results in the prompt

    def claims_tool(self, schema: Json) -> bool:
        return schema.get("type") in ("function", "custom") and bool(
            schema.keys() & {"function", "custom"}
        )

    def tools(self, functions: list[Json]) -> list[Json]:
        return [{"type": "function", "function": function} for function in functions]
