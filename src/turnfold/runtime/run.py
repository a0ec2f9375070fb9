"""One run: calling the model and its tools within limits, and telling what happens."""

import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from turnfold import Context, Conversation, Message, Prompt, ToolCall
from turnfold.formats.registry import usage_of
from turnfold.runtime import prompts
from turnfold.runtime.assignment import text_of
from turnfold.runtime.errors import ModelError, SandboxError
from turnfold.runtime.models import Model
from turnfold.runtime.tools import Tool

AnyModel = Callable[[Prompt, dict[str, Any] | None], Any]
Kind = Literal["plan", "subtask", "step", "text", "call", "result", "error", "completed", "failed"]
Status = Literal["completed", "needs_input", "failed", "step_limit", "token_limit", "interrupted"]

_MOST_RETRIES = 3

_Chunks = Generator[Any, None, None]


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


@dataclass
class Run:
    """Shared by a run's threads. A step is one model call; tokens are those in and out."""

    model: AnyModel
    conversation: Conversation
    watch: Callable[[Progress], object] | None
    stream: bool
    focus: bool
    parallel: int
    max_steps: int
    max_tokens: int
    max_replans: int
    subtask_steps: int
    steps: int = 0
    tokens: int = 0
    interrupted: bool = False
    _prompt_tokens: int = 0
    _lock: threading.RLock = field(default_factory=threading.RLock)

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
            usage, guess = usage_of(reply[-1]), len(reply[-1].text) // 4
            with self._lock:  # the prompt's expected size is counted already
                self.tokens += usage.input + usage.output - prompt.tokens if usage.input else guess
            if prompt.tokens <= self.conversation.budget:
                return text_of(reply)
            # The reply's usage has shown that the server cut this prompt, so it answers another.
            context.rewind(length)
        raise ModelError("The server keeps cutting the prompt. Give it a larger context window.")

    def dispatch(self, context: Context, call: ToolCall, tools: Mapping[str, Tool]) -> Message:
        """The result or the error is recorded. A sandbox that cannot run also ends the run."""
        faults: list[SandboxError] = []

        def use(name: str, arguments: dict[str, Any]) -> Any:
            if name not in tools:
                raise LookupError(prompts.NO_SUCH_TOOL.format(name=name, names=", ".join(tools)))
            try:
                return tools[name].answer(arguments)
            except SandboxError as fault:
                faults.append(fault)
                raise

        self._end_if_interrupted()
        self.tell("call", f"{call.name} {call.arguments}", context)
        result = context.dispatch(call, use)
        if faults:
            raise faults[0]
        self.tell("error" if result.is_error else "result", result.content, context)
        return result

    def tell(self, kind: Kind, text: str, context: Context) -> None:
        with self._lock:
            if self.watch and not self.interrupted:
                spent = (self.steps, self.tokens, self._prompt_tokens)
                self.watch(Progress(kind, text, name_of(context), *spent))

    def _end_if_interrupted(self) -> None:
        """Ends the threads of a run that its caller has left."""
        if self.interrupted:
            raise Stopped("interrupted", "The run was interrupted.")

    def _spend(self, tokens: int) -> None:
        self._end_if_interrupted()
        with self._lock:
            if self.steps >= self.max_steps:
                raise Stopped("step_limit", f"The step limit of {self.max_steps} was reached.")
            if self.tokens + tokens > self.max_tokens:
                reason = f"The next step would pass the limit of {self.max_tokens:,} tokens."
                raise Stopped("token_limit", reason)
            self.steps += 1
            self.tokens += tokens
            self._prompt_tokens = tokens

    def _send(self, context: Context, prompt: Prompt, schema: dict[str, Any] | None) -> None:
        """Whole responses are recorded, since the library learns the window from their usage."""
        if self.stream and isinstance(self.model, Model) and not schema:
            with closing(cast(_Chunks, self.model.stream(prompt))) as stream:
                chunks = cast(_Chunks, context.record(stream))
                try:
                    for chunk in chunks:
                        self._end_if_interrupted()
                        if text := self.model.text_in(chunk):
                            self.tell("text", text, context)
                except BaseException as error:
                    # Merely closing it would record half a reply, which a resumed run would accept.
                    chunks.throw(error)
            return
        response = self.model(prompt, schema)
        self._end_if_interrupted()
        context.assistant(response) if isinstance(response, str) else context.append(response)


def name_of(context: Context) -> str:
    return "main" if isinstance(context, Conversation) else context.name
