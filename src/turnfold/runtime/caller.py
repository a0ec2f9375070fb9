"""Calling the model, within the limits of one run."""

import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal, cast

from turnfold import Context, Conversation, InvalidInput, Message, Prompt
from turnfold.formats.registry import usage_of
from turnfold.runtime.errors import ModelError
from turnfold.runtime.models import Model

AnyModel = Callable[[Prompt, dict[str, Any] | None], Any]
Kind = Literal["plan", "subtask", "step", "text", "call", "result", "error", "completed", "failed"]
Status = Literal["completed", "needs_input", "failed", "step_limit", "token_limit", "interrupted"]

_MOST_RETRIES = 3

_Chunks = Generator[Any, None, None]


@dataclass(frozen=True, kw_only=True)
class Limits:
    parallel: int
    max_steps: int
    max_tokens: int
    max_replans: int
    subtask_steps: int

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            check_count(name, count, least=0 if name == "max_replans" else 1)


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
    """The run cannot go on, for a reason that its outcome tells."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status: Status = status


class Caller:
    """Shared by a run's threads. A step is one model call; tokens are those in and out."""

    def __init__(
        self,
        model: AnyModel,
        conversation: Conversation,
        limits: Limits,
        watch: Callable[[Progress], object] | None,
        *,
        stream: bool,
        focus: bool,
    ) -> None:
        self._model, self._watch = model, watch
        self._conversation = conversation
        self.limits, self.focus, self.stream = limits, focus, stream
        self._lock = threading.RLock()
        self._prompt_tokens = 0
        self.steps = self.tokens = 0
        self.interrupted = False

    def ask(
        self, context: Context, tools: Sequence[Any] = (), schema: dict[str, Any] | None = None
    ) -> str:
        """Send the context's next prompt, record the reply, and return its text."""
        length = len(context.messages)
        for retries_left in range(_MOST_RETRIES, -1, -1):
            prompt = context.prompt(tools, focus=self.focus)
            self._spend(prompt.tokens)
            self.tell("step", "", context)
            try:
                self._send(context, prompt, schema)
            except Exception as error:
                if retries_left and context.overflowed(error.__cause__ or error):
                    continue
                raise
            if not (reply := context.messages[length:]):
                raise ModelError("The model's reply was empty, or broke off. Try again.")
            self._count(prompt, reply)
            if prompt.tokens <= self._conversation.budget:
                return text_of(reply)
            # The reply's usage has shown that the server cut this prompt, so it answers another.
            context.rewind(length)
        raise ModelError("The server keeps cutting the prompt. Give it a larger context window.")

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
        limits = self.limits
        with self._lock:
            if self.steps >= limits.max_steps:
                raise Stopped("step_limit", f"The step limit of {limits.max_steps} was reached.")
            if self.tokens + tokens > limits.max_tokens:
                reason = f"The next step would pass the limit of {limits.max_tokens:,} tokens."
                raise Stopped("token_limit", reason)
            self.steps += 1
            self.tokens += tokens
            self._prompt_tokens = tokens

    def _send(self, context: Context, prompt: Prompt, schema: dict[str, Any] | None) -> None:
        """Whole responses are recorded, since the library learns the window from their usage."""
        if self.stream and isinstance(self._model, Model) and not schema:
            with closing(cast(_Chunks, self._model.stream(prompt))) as stream:
                chunks = cast(_Chunks, context.record(stream))
                try:
                    for chunk in chunks:
                        self.check()
                        if text := self._model.text_in(chunk):
                            self.tell("text", text, context)
                except BaseException as error:
                    # Merely closing it would record half a reply, which a resumed run would accept.
                    chunks.throw(error)
            return
        response = self._model(prompt, schema)
        self.check()
        context.assistant(response) if isinstance(response, str) else context.append(response)

    def _count(self, prompt: Prompt, reply: Sequence[Message]) -> None:
        usage = usage_of(reply[-1])
        # The prompt's expected size is counted already.
        more = (
            usage.input + usage.output - prompt.tokens if usage.input else len(reply[-1].text) // 4
        )
        with self._lock:
            self.tokens += more


def text_of(reply: Sequence[Message]) -> str:
    """In the Responses format, one reply is several messages."""
    return "\n\n".join(filter(None, (message.content for message in reply)))


def was_cut_off(reply: Message) -> bool:
    """Whether it stopped at the output limit, in any provider's words."""
    response = reply.response or {}
    (choice, *_) = response.get("choices") or response.get("candidates") or [response]
    keys = ("finish_reason", "finishReason", "stop_reason", "status")
    return any(
        str(choice.get(key)).lower() in ("length", "max_tokens", "incomplete") for key in keys
    )


def check_count(name: str, count: object, least: int = 1) -> None:
    if type(count) is not int or count < least:
        raise InvalidInput(f"{name} must be a whole number from {least}, not {count!r}.")


def name_of(context: Context) -> str:
    return "main" if isinstance(context, Conversation) else context.name
