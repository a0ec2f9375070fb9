"""Calling the user's summariser, within bounds, so that its failure costs nothing."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from turnfold.conversation.core import Core
from turnfold.conversation.snapshot import LogSnapshot
from turnfold.errors import InvalidInput
from turnfold.events.core import Entry
from turnfold.fold import wording
from turnfold.fold.clip import clip, shares
from turnfold.fold.decision import Grown, Rebuilt
from turnfold.fold.policy import Layout
from turnfold.fold.steps import Step
from turnfold.messages import Json, text_of_all
from turnfold.text import fence, safe_text
from turnfold.tokens import MESSAGE_OVERHEAD

SECONDS = 60.0
INPUT_SHARE = 0.5
MOST_INPUT = 24_000
MOST_OUTPUT = 2_000
_LEAST_PIECE = 40
_AROUND = 30  # tokens, for its title and fence

logger = logging.getLogger("turnfold")


class Summary:
    """The summary in one new prompt. The fold leaves room for it, and it is written once."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._job: Callable[[], str] | None = None
        self._written, self._written_at = "", 0

    def is_due(self, now: LogSnapshot, decision: Grown | Rebuilt) -> bool:
        """Whether `write` is to be called before this decision is appended."""
        if self._job or not self._core.summarize or now.focus or isinstance(decision, Grown):
            return False
        leaving = decision.left
        if leaving and (most := decision.layout.for_summary - _AROUND) > 0:
            self._job = partial(_summarise, self._core, now.summary, leaving, now.room, most)
            self._written_at = leaving[-1].seq
        return self._job is not None

    def write(self) -> None:
        self._written = self._job() if self._job else ""

    def text(self, now: LogSnapshot) -> str:
        """The new summary, unless a rewind has meanwhile hidden what it tells of; else the last."""
        return (now.holds(self._written_at) and self._written) or now.summary

    def added_to(self, layout: Layout, text: str) -> list[Entry]:
        entries, shown = list(layout.entries), wording.summary(text)
        tokens = MESSAGE_OVERHEAD + self._core.count(shown)
        if text and layout.summary_at is not None and tokens <= layout.for_summary:
            entries.insert(layout.summary_at, Entry("thread", tokens, text=shown))
        return entries


def _summarise(core: Core, earlier: str, steps: Sequence[Step], room: int, most: int) -> str:
    """A summary of the last one and these steps, or empty text if there is none to be had."""
    count, summarize = core.count, core.summarize
    most = min(MOST_OUTPUT, most)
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
