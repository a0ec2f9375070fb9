"""What particular models demand of a prompt, beyond what their API does. Names are lower-case."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from turnfold.messages import Message, Reasoning

# Claude's thinking is bound to its prefix from version 5, and so is taken to be that of any model
# that is not known here.
_UNBOUND = re.compile(r"claude-(?:[a-z]+-)?[2-4]\b|deepseek|kimi|minimax|glm|qwen")
_MOST_IMAGES = 100
_MOST_LARGE_IMAGES, _LARGE_SIDE = 20, 2_000


def takes_one_system_message(model: str) -> bool:
    return "qwen" in model


def with_thinking_rules(message: Message, model: str) -> Message:
    """The message with the facts of its reasoning as they are for this model."""
    if not any(isinstance(part, Reasoning) for part in message.parts) or not _UNBOUND.search(model):
        return message
    # Without the thinking that led to a call, these stop thinking or refuse the prompt.
    needed = bool(message.tool_calls) or "deepseek" in model
    parts = (
        replace(part, bound=False, needed=part.needed or needed)
        if isinstance(part, Reasoning)
        else part
        for part in message.parts
    )
    return replace(message, parts=tuple(parts))


def too_many_images(sides: Sequence[int], model: str) -> bool:
    """Whether the model refuses a prompt with images whose longer sides are these."""
    if "claude" not in model or len(sides) <= _MOST_LARGE_IMAGES:
        return False
    return len(sides) > _MOST_IMAGES or max(sides) > _LARGE_SIDE
