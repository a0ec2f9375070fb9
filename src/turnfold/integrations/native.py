"""The shape in which LangChain's and Pydantic AI's messages are recorded.

Each is recorded in a provider's shape, so that it can be counted, folded and searched. The
framework's own form of it is kept under `NATIVE`, for a later run that does not bring it again.
"""

from typing import Any

from turnfold.messages import NATIVE, Json, Message, ToolCall, arguments_of


def field(framework: str, key: str, form: Json | None) -> Json:
    """The field for a recorded message. `key` tells it from another that says the same."""
    return {NATIVE: {"framework": framework, "key": key, "form": form}}


def key_of(recorded: Json) -> str:
    return str(recorded.get(NATIVE, {}).get("key", ""))


def form_of(message: Message, framework: str) -> Json | None:
    kept = message.original.get(NATIVE, {})
    return kept["form"] if kept.get("framework") == framework else None


def reply(blocks: list[Json], calls: list[ToolCall], thinking: str, *, signed: bool) -> Json:
    """A model's turn. Signed thinking takes Anthropic's shape, whose rules a fold then keeps."""
    if signed:
        uses = [
            {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_of(call)}
            for call in calls
        ]
        thought = {"type": "thinking", "thinking": thinking, "signature": ""}
        return {"role": "assistant", "content": [thought, *blocks, *uses]}
    functions = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in calls
    ]
    fields = {"tool_calls": functions, "reasoning_content": thinking}
    return {
        "role": "assistant",
        "content": content(blocks),
        **{k: v for k, v in fields.items() if v},
    }


def content(blocks: list[Json]) -> str | list[Json]:
    plain = len(blocks) <= 1 and all(block["type"] == "text" for block in blocks)
    return "".join(block["text"] for block in blocks) if plain else blocks


def unreadable(kind: str, data: Any) -> Json:
    """A block that only the framework understands. It is recorded so that it is counted."""
    return {"type": "framework_block", "kind": kind, "data": data}


def noted(recorded: Json, **facts: Any) -> Json:
    """A copy with more under `NATIVE`."""
    return {**recorded, NATIVE: {**recorded.get(NATIVE, {}), **facts}}
