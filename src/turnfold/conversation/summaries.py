"""Calling the user's summariser, within bounds, so that its failure costs nothing."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

from turnfold.conversation.core import Core
from turnfold.errors import InvalidInput
from turnfold.fold import policy, wording
from turnfold.fold.clip import clip, shares
from turnfold.fold.steps import Step
from turnfold.messages import Json, text_of_all
from turnfold.text import fence, safe_text

SECONDS = 60.0
INPUT_SHARE = 0.5
MOST_INPUT = 24_000
MOST_OUTPUT = 2_000
_LEAST_PIECE = 40

logger = logging.getLogger("turnfold")


def summarise(core: Core, earlier: str, steps: Sequence[Step], room: int) -> str:
    """A summary of the last one and these steps, or empty text if there is none to be had."""
    count, summarize = core.count, core.summarize
    most = min(MOST_OUTPUT, int(room * policy.SUMMARY))
    left = min(MOST_INPUT, int(room * INPUT_SHARE)) - count(earlier) - count(wording.SUMMARISE)
    pieces = [piece for step in steps for piece in step.pieces][-max(1, left // _LEAST_PIECE) :]
    lines = [earlier] if earlier else []
    for piece, share in zip(pieces, shares([p.size + 4 for p in pieces], left), strict=True):
        message = piece.item.message
        text = text_of_all(message.parts[index] for index in piece.parts)
        lines.append(f"{message.role}: {clip(text, share - 4, count) or ''}")
    request = wording.SUMMARISE.format(words=most // 2, record=fence("\n".join(lines)))
    answers: queue.SimpleQueue[object] = queue.SimpleQueue()

    def call() -> None:
        try:
            answers.put(summarize and summarize(safe_text(request)))
        except Exception as error:
            answers.put(error)

    threading.Thread(target=call, name="turnfold-summary", daemon=True).start()
    try:
        answer = answers.get(timeout=SECONDS)
    except queue.Empty:
        answer = TimeoutError(f"no answer in {SECONDS:g} seconds")
    if isinstance(answer, str) and len(answer) <= most * 20 and 0 < count(answer.strip()) <= most:
        return answer.strip()
    problem = repr(answer) if isinstance(answer, Exception) else f"not 1 to {most} tokens of text"
    logger.warning("The fold went ahead without a new summary: %s", problem)
    return ""


def summarizer(client: Any, model: str, **options: Any) -> Callable[[str], str]:
    """A function for `summarize=`, from an OpenAI or Anthropic client. `options` go to its call."""
    if not hasattr(client, "chat") and not hasattr(client, "messages"):
        raise InvalidInput("summarizer takes an openai.OpenAI or an anthropic.Anthropic client.")

    def summarize(text: str) -> str:
        request: Json = {"model": model, "messages": [{"role": "user", "content": text}]}
        request |= {"timeout": SECONDS, **options}
        if hasattr(client, "chat"):
            return client.chat.completions.create(**request).choices[0].message.content or ""
        reply = client.messages.create(**{"max_tokens": MOST_OUTPUT, **request})
        return "".join(block.text for block in reply.content if block.type == "text")

    return summarize
