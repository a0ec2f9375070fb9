"""Calling the model, within the limits of one run."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from turnfold import Context, Conversation, Message, Prompt
from turnfold.runtime.errors import ModelError
from turnfold.runtime.limits import Limits

AnyModel = Callable[[Prompt, dict[str, Any] | None], Any]
Kind = Literal["plan", "subtask", "step", "call", "result", "error", "completed", "failed"]
Status = Literal["completed", "failed", "step_limit", "token_limit", "interrupted"]

_MOST_OVERFLOWS = 3
_USAGE = (
    *("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens"),
    *("cache_creation_input_tokens", "cache_read_input_tokens"),
)


@dataclass(frozen=True)
class Progress:
    """One thing that happened, what the run has spent, and the size of the newest prompt."""

    kind: Kind
    text: str
    context: str
    steps: int
    tokens: int
    prompt_tokens: int


class Stopped(ModelError):
    """The model may be called no more."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status: Status = status


class Asker:
    """Shared by a run's threads. A step is one model call; tokens are those in and out."""

    def __init__(
        self, model: AnyModel, limits: Limits, watch: Callable[[Progress], object] | None
    ) -> None:
        self._model = model
        self._limits = limits
        self._watch = watch
        self._lock = threading.RLock()
        self._prompt_tokens = 0
        self.steps = self.tokens = 0
        self.interrupted = False

    def ask(
        self, context: Context, tools: Sequence[Any] = (), schema: dict[str, Any] | None = None
    ) -> Message:
        """Send the context's next prompt, and record the reply."""
        overflows = 0
        while True:
            prompt = context.prompt(tools)
            self._spend(prompt.tokens)
            self.tell("step", "", context)
            try:
                response = self._model(prompt, schema)
                break
            except Exception as error:
                overflows += 1
                if overflows > _MOST_OVERFLOWS or not context.overflowed(error.__cause__ or error):
                    raise
        self.check()
        reply = (
            context.assistant(response) if isinstance(response, str) else context.append(response)
        )
        if reply is None:
            raise ModelError("The model's response holds no message.")
        usage = (reply.response or {}).get("usage") or {}
        reported = sum(n for key in _USAGE if isinstance(n := usage.get(key), int))
        with self._lock:
            self.tokens += reported - prompt.tokens if reported else len(reply.text) // 4
        return reply

    def tell(self, kind: Kind, text: str, context: Context) -> None:
        name = name_of(context)
        with self._lock:
            if self._watch and not self.interrupted:
                self._watch(
                    Progress(kind, text, name, self.steps, self.tokens, self._prompt_tokens)
                )

    def check(self) -> None:
        """Ends the threads of a run that its caller has left."""
        if self.interrupted:
            raise Stopped("interrupted", "The run was interrupted.")

    def _spend(self, tokens: int) -> None:
        self.check()
        limits = self._limits
        with self._lock:
            if self.steps >= limits.max_steps:
                raise Stopped("step_limit", f"The step limit of {limits.max_steps} was reached.")
            if self.tokens + tokens > limits.max_tokens:
                reason = f"The next step would pass the limit of {limits.max_tokens:,} tokens."
                raise Stopped("token_limit", reason)
            self.steps += 1
            self.tokens += tokens
            self._prompt_tokens = tokens


def was_cut_off(reply: Message) -> bool:
    response = reply.response or {}
    choice = (response.get("choices") or [{}])[0]
    return choice.get("finish_reason") == "length" or response.get("stop_reason") == "max_tokens"


def name_of(context: Context) -> str:
    return "main" if isinstance(context, Conversation) else context.name
