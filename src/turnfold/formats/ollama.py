"""Ollama's own chat API, which is close to OpenAI Chat."""

from turnfold.formats.call_ids import MADE_ID
from turnfold.formats.chat import Chat, ChatWriter
from turnfold.formats.plain import expect, field_of, optional
from turnfold.formats.provider import Stream, Unpacked, Usage, merge, merged, tokens_at, without
from turnfold.messages import Json, ToolCall, arguments_of


class OllamaWriter(ChatWriter):
    format = "ollama"

    def items(self) -> list[Json]:
        items, names = super().items(), {}
        for item in items:
            if isinstance(blocks := item.get("content"), list):
                urls = (block["image_url"]["url"] for block in blocks if "image_url" in block)
                item["images"] = [url.rpartition(";base64,")[2] for url in urls]
                item["content"] = "\n\n".join(block["text"] for block in blocks if "text" in block)
            item["content"] = item.get("content") or ""
            for call in item.get("tool_calls", ()):
                body = call.pop(call.pop("type"))
                text = body.pop("input", None) or body.get("arguments", "")
                call["function"] = body | {"arguments": arguments_of(ToolCall("", "", text)) or {}}
                names[call["id"]] = body["name"]
                _forget_made_id(call, "id")
            if item["role"] == "tool":
                item["tool_name"] = names[item["tool_call_id"]]
                _forget_made_id(item, "tool_call_id")
        return items


def _forget_made_id(data: Json, key: str) -> None:
    if data[key].startswith(MADE_ID):
        del data[key]


class OllamaStream(Stream):
    keys = ("message",)

    def __init__(self) -> None:
        super().__init__()
        self._head: Json = {}
        self._message: Json = {}

    def feed(self, chunk: Json) -> None:
        message = optional(chunk, "message", dict, "chunk")
        for call in optional(message, "tool_calls", list, "chunk.message"):
            expect(call, dict, "chunk.message.tool_calls")
        merge(self._message, message)
        self.said.append(message.get("content"))
        self.has_output |= any(without(message, "role").values())
        if chunk.get("done"):
            self.ended, self._head = True, chunk

    def response(self) -> Json:
        message = {"role": "assistant", "content": None} | merged(self._message)
        return {**self._head, "message": message}


class Ollama(Chat):
    name = "ollama"
    title = "Ollama"
    writer = OllamaWriter
    stream = OllamaStream

    def claims(self, message: Json) -> bool:
        calls = message.get("tool_calls")
        first = calls[0] if isinstance(calls, list) and calls else None
        arguments = field_of(field_of(first, "function"), "arguments")
        return "role" in message and bool(
            (isinstance(message.get("images"), list) and str in map(type, message["images"]))
            or message.get("tool_name")
            or isinstance(message.get("thinking"), str)
            or (isinstance(arguments, dict) and not field_of(first, "type"))
        )

    def unpack(self, data: Json, field: str) -> Unpacked | None:
        if data.keys() & {"role", "type", "finish_reason"} or not isinstance(
            data.get("message"), dict
        ):
            return None
        return Unpacked({f"{field}.message": data["message"]}, without(data, "message"))

    def usage(self, response: Json) -> Usage:
        return Usage(tokens_at(response, "prompt_eval_count"), tokens_at(response, "eval_count"))

    def claims_tool(self, schema: Json) -> bool:
        return False  # they are written as Chat's are
