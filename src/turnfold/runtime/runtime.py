"""`Runtime`, the agent's public face, and the functions by which a tool reaches the running one."""

import dataclasses
import json
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial, wraps
from typing import Any, Literal, Self

import turnfold
from turnfold import Context, Conversation, InvalidInput, Message, NotFound
from turnfold.runtime import prompts
from turnfold.runtime.agent import Agent, record_analysis
from turnfold.runtime.assignment import code_in
from turnfold.runtime.errors import CodeError, SandboxError
from turnfold.runtime.models import Model
from turnfold.runtime.run import AnyModel, Progress, Run, Status, Stopped
from turnfold.runtime.sandbox import Sandbox
from turnfold.runtime.sandbox.local import LocalSandbox
from turnfold.runtime.tools import Function, Tool, as_tools
from turnfold.runtime.uploads import Upload, copy_uploads
from turnfold.runtime.workbench import Workbench

_SMALL_BUDGET = 8_000
"""A small window means a small model, which repeats calls and takes any way out."""
_RUNNING: ContextVar["tuple[Runtime, Run | None] | None"] = ContextVar("runtime", default=None)
"""The runtime in use here and, while one of its methods is at work, that call's `Run`."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a run ended. It is true only if the goal was completed; else `reason` says why not."""

    status: Status
    answer: str
    reason: str
    steps: int
    tokens: int

    def __bool__(self) -> bool:
        return self.status == "completed"


class Runtime:
    """An agent over a conversation. The limits count afresh for each call of `run` or `jit`.

    `model` is a `Model`, a model's name, or a function `(prompt, schema)` that returns a reply.
    """

    def __init__(
        self,
        model: AnyModel | str,
        conversation: Conversation | None = None,
        tools: Iterable[Function] | Mapping[str, Function] | None = None,
        *,
        sandbox: Sandbox | Literal[False] | None = None,
        probes: Mapping[str, Callable[[], object]] | None = None,
        checks: Iterable[str] = (),
        parallel: int = 1,
        max_steps: int = 100,
        max_tokens: int = 2_000_000,
        max_replans: int = 2,
        subtask_steps: int = 20,
        focus: bool = False,
        stream: bool = False,
        watch: Callable[[Progress], object] | None = None,
    ) -> None:
        _check_counts(1, parallel=parallel, max_steps=max_steps, max_tokens=max_tokens)
        _check_counts(1, subtask_steps=subtask_steps)
        _check_counts(0, max_replans=max_replans)
        model = Model(model) if isinstance(model, str) else model
        if not callable(model):
            raise InvalidInput("Give a model's name, or for a client, Model(name, client=client).")
        if not isinstance(conversation, Conversation | None):
            raise InvalidInput("Give a conversation from turnfold.open().")
        self.conversation: Conversation = conversation or turnfold.open(store=":memory:")
        self.CTX = ContextMap(lambda: self.conversation)
        self._tools, self._sandbox, self._probes = as_tools(tools), sandbox, dict(probes or {})
        self._checks = [checks] if isinstance(checks, str) else list(checks)
        for command in self._checks:
            _check_text(command, "A check")
            self._probes[command] = partial(self._workbench.check, command)
        limits = (parallel, max_steps, max_tokens, max_replans, subtask_steps)
        self._new_run = partial(Run, model, self.conversation, watch, stream, focus, *limits)
        self._outer: list[tuple[Runtime, Run | None] | None] = []
        if not self.conversation.messages:
            self.conversation.system(self._system_prompt())

    def run(self, goal: str) -> Outcome:
        """Answer one message of the user's, or go on from where the same one was left."""
        _check_text(goal, "A goal")
        if self._current_run():
            raise InvalidInput("A tool cannot call run(). Use jit(), ask() or execute().")
        writes_blocks, instruction = False, ""
        if self._sandbox is not False:
            self._workbench.begin(goal)
            was_told = any(m.content == prompts.WITH_BLOCKS for m in self.conversation.messages[:1])
            writes_blocks = was_told and not self._tools
            if writes_blocks and self._workbench.show_sources(goal, self._checks):
                instruction = prompts.FILE_BLOCKS
        with self._running() as run:
            agent = Agent(run, goal, self._all_tools(), self._probes, writes_blocks, instruction)
            try:
                answer = agent.answer()
            except Stopped as stop:
                if stop.status == "needs_input":
                    reason = "The agent has a question."
                    return Outcome(stop.status, str(stop), reason, run.steps, run.tokens)
                return Outcome(stop.status, "", str(stop), run.steps, run.tokens)
            except KeyboardInterrupt:
                run.interrupted = True
                raise
        return Outcome("completed", answer, "", run.steps, run.tokens)

    def jit(self, request: str, *, attempts: int = 3) -> str:
        """Have the model write Python for a request, and return what the code printed."""
        _check_text(request, "A request")
        _check_counts(1, attempts=attempts)
        run_python, contexts = self._workbench.run_python, self.conversation.contexts
        tool = Tool(wraps(run_python)(lambda code: str(run_python(code))))  # the text, and no plots
        parent = self.no_context() if self._current_run() else self.conversation
        name = f"_temp_jit_{uuid.uuid4().hex[:8]}"
        with self._running() as run, contexts.attempt(request, parent=parent, name=name) as branch:
            for attempt in range(attempts):
                branch.user(prompts.FIX_THE_CODE if attempt else prompts.WRITE_CODE)
                reply = run.ask(branch, [tool.schema])
                # A reply that marks no Python block is taken to be all code.
                if branch.finished and (code := code_in(reply) or reply.strip().strip("`")):
                    branch.assistant(tool_calls=[{"name": tool.name, "arguments": {"code": code}}])
                results = [run.dispatch(branch, c, {tool.name: tool}) for c in branch.pending_calls]
                last = (
                    results[-1]
                    if results
                    else branch.tool(prompts.NO_REPLY, tool.name, is_error=True)
                )
                if not last.is_error:
                    branch.assistant(last.content)
                    record_analysis(self.conversation, request, last.content)
                    return last.content
            raise CodeError(
                f"No code worked in {attempts} attempts; they are in the context '{name}'. "
                f"The last error: {prompts.last_line(last.content)}"
            )

    def execute(self, tool: str | Function, /, **arguments: Any) -> Any:
        """Run one tool, record the call, and return its result or raise its error."""
        chosen = self._find(tool)
        # Between another call and its result there is no room for this one.
        busy = self._current_run() or self.conversation.pending_calls
        with self._running():
            context = self.no_context() if busy else self.conversation
            call = {"name": chosen.name, "arguments": _as_text(arguments)}
            call_id = context.assistant(tool_calls=[call]).tool_calls[0].id
            try:
                result = chosen(arguments)
            except Exception as error:
                said = f"{type(error).__name__}: {error}"
                context.tool(said, chosen.name, call_id, is_error=True)
                raise
        context.tool(_as_text(result), chosen.name, call_id)
        return result

    def ask(self, text: str, context: Context | str | None = None) -> str:
        """One model call, without tools. With no context, it is recorded in a temporary one."""
        _check_text(text, "A question")
        if isinstance(context, str):
            context = self.get_context(context)
        context = context or self.no_context()
        context.user(text)
        with self._running() as run:
            return run.ask(context)

    def upload(self, files: Iterable[Upload] | Upload) -> list[str]:
        """Copy local files into the sandbox under their clean names. Returns their paths there."""
        return copy_uploads(self.conversation, self.sandbox, files)

    @property
    def sandbox(self) -> Sandbox:
        return self._workbench.sandbox

    def get_context(self, name: str = "main") -> Context:
        return self.conversation.contexts.get_context(name)

    def no_context(self) -> Context:
        return self.conversation.contexts.no_context()

    def get_full_context(self, names: Iterable[str] | None = None) -> list[Message]:
        return self.conversation.contexts.get_full_context(names)

    def get_context_names(self) -> list[str]:
        return self.conversation.contexts.get_context_names()

    def get_temp_contexts(self) -> dict[str, Context]:
        return self.conversation.contexts.get_temp_contexts()

    def close(self) -> None:
        """End the sandbox's kernels. Its files stay."""
        if workbench := vars(self).get("_workbench"):
            workbench.sandbox.close()

    def __enter__(self) -> Self:
        self._outer.append(_RUNNING.get())
        _RUNNING.set((self, None))
        return self

    def __exit__(self, *error: object) -> None:
        _RUNNING.set(self._outer.pop())
        self.close()

    def _system_prompt(self) -> str:
        is_small, has_sandbox = (
            self.conversation.budget <= _SMALL_BUDGET,
            self._sandbox is not False,
        )
        if is_small and has_sandbox and not self._tools:
            return prompts.WITH_BLOCKS
        system = prompts.SYSTEM.format("" if is_small else prompts.WAYS_OUT)
        return system + (prompts.WITH_SANDBOX if has_sandbox else "")

    def _current_run(self) -> Run | None:
        """That of the call which is at work here, as it is when a tool uses the runtime."""
        runtime, run = _RUNNING.get() or (None, None)
        return run if runtime is self else None

    @contextmanager
    def _running(self) -> Iterator[Run]:
        """What a tool asks of the runtime counts against the limits of the run that called it."""
        run = self._current_run() or self._new_run()
        token = _RUNNING.set((self, run))
        try:
            yield run
        finally:
            _RUNNING.reset(token)

    @cached_property
    def _workbench(self) -> Workbench:
        if (sandbox := self._sandbox) is False:
            raise SandboxError("This needs a sandbox, and the runtime was made with sandbox=False.")
        if sandbox is None:
            sandbox = LocalSandbox(self.conversation.folder)
            weakref.finalize(self, sandbox.close)
        return Workbench(self.conversation, sandbox)

    def _all_tools(self) -> dict[str, Tool]:
        reminder = prompts.ENOUGH if self.conversation.budget <= _SMALL_BUDGET else ""
        return ({} if self._sandbox is False else self._workbench.tools(reminder)) | self._tools

    def _find(self, tool: str | Function) -> Tool:
        if not isinstance(tool, str):
            return next((t for t in self._tools.values() if t.function == tool), None) or Tool(tool)
        if tool not in (tools := self._tools if tool in self._tools else self._all_tools()):
            raise NotFound(prompts.NO_SUCH_TOOL.format(name=tool, names=", ".join(tools)))
        return tools[tool]


class ContextMap(Mapping[str, Context]):
    """A conversation's contexts by name, as they stand."""

    def __init__(self, conversation: Callable[[], Conversation]) -> None:
        self._conversation = conversation

    def __getitem__(self, name: str) -> Context:
        contexts = self._conversation().contexts
        if name not in contexts.get_context_names():
            raise KeyError(name)
        return contexts.get_context(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._conversation().contexts.get_context_names())

    def __len__(self) -> int:
        return len(self._conversation().contexts.get_context_names())


CTX = ContextMap(lambda: get_runtime().conversation)


def get_runtime() -> Runtime:
    """The runtime whose tool is running, or whose `with` block this is."""
    if running := _RUNNING.get():
        return running[0]
    raise NotFound("No runtime is running. Call this from a tool, or inside `with runtime:`.")


def get_context(name: str = "main") -> Context:
    return get_runtime().get_context(name)


def no_context() -> Context:
    return get_runtime().no_context()


def get_full_context(names: Iterable[str] | None = None) -> list[Message]:
    return get_runtime().get_full_context(names)


def get_context_names() -> list[str]:
    return get_runtime().get_context_names()


def get_temp_contexts() -> dict[str, Context]:
    return get_runtime().get_temp_contexts()


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError):
        return str(value)


def _check_counts(least: int, **counts: object) -> None:
    for name, count in counts.items():
        if type(count) is not int or count < least:
            raise InvalidInput(f"{name} must be a whole number from {least}, not {count!r}.")


def _check_text(text: object, what: str) -> None:
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput(f"{what} must be text, and not blank.")
