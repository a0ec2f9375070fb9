"""A fitted history as the input of any model of the OpenAI Agents SDK.

For Chat Completions and LiteLLM, the SDK makes up Responses items. They all have one id, which a
Responses request may hold only once, and keep the rest of the reply under `provider_data`.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from turnfold.conversation.context import Context, log_of
from turnfold.conversation.fitting import fit
from turnfold.conversation.prompt import event_of, messages_of
from turnfold.formats.responses import ResponsesWriter
from turnfold.messages import Json

_NO_ID = "__fake_id__"


def next_input(conversation: Context, tools: list[Json]) -> list[Json]:
    """The conversation's next prompt."""
    prompt, messages = conversation.prompt(tools), []
    for message in messages_of(prompt):
        item = message.original
        # Claude's signed thinking is valid only under the prompt that it was made with.
        if _is_signed(item) and log_of(conversation).seq_of(message.ref) < event_of(prompt).base:
            continue
        if item.get("id") == _NO_ID:
            message = replace(message, original=_unnamed(item))
        messages.append(message)
    writer = ResponsesWriter()
    writer.write(messages)
    return list(map(_convertible, writer.items()))


def cut_input(
    given: Iterable[Json], budget: int, tools: list[Json], instructions: str | None
) -> list[Json]:
    """The items within the budget, with nothing recorded."""
    cut = fit(map(_unnamed, given), budget, tools=tools, system=instructions, format="responses")
    return list(map(_convertible, cut))


def _is_signed(item: Json) -> bool:
    return item.get("type") == "reasoning" and "thinking_blocks" in (
        item.get("provider_data") or ()
    )


def _unnamed(item: Json) -> Json:
    return {key: value for key, value in item.items() if (key, value) != ("id", _NO_ID)}


def _convertible(item: Json) -> Json:
    """A clipped reply is written as plain text, beside which the SDK takes no `provider_data`."""
    if "provider_data" in item and item.get("role") == "assistant":
        text = item.get("content")
        if isinstance(text, str):
            return item | {"content": [{"type": "output_text", "text": text, "annotations": []}]}
    return item
