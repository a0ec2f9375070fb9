"""`Runtime`, the agent's public face, and the functions by which a tool reaches the running one."""

import dataclasses
import json
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, Literal, Self

import turnfold
from turnfold import Context, Conversation, InvalidInput, Message, NotFound
from turnfold.runtime import prompts
from turnfold.runtime.agent import Agent
from turnfold.runtime.caller import AnyModel, Caller, Limits, Progress, Status, Stopped, check_count
from turnfold.runtime.checks import Checks, run_command
from turnfold.runtime.errors import CodeError, SandboxError
from turnfold.runtime.models import Model
from turnfold.runtime.sandbox import Sandbox
from turnfold.runtime.sandbox.local import LocalSandbox
from turnfold.runtime.tools import Function, Tool, Toolbox, as_tools, code_in
from turnfold.runtime.uploads import Upload, copy_uploads
from turnfold.runtime.workbench import Workbench

# A small model reaches for the last tool that it read, so the main one comes last.
_BUILT_IN = ("list_files", "read_file", "write_file", "run_python")
_SMALL_BUDGET = 8_000
_RUNNING: ContextVar["tuple[Runtime, Caller | None] | None"] = ContextVar("runtime", default=None)
"""The runtime in use here and, while one of its methods is at work, that call's `Caller`."""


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
        limits = Limits(
            parallel=parallel,
            max_steps=max_steps,
            max_tokens=max_tokens,
            max_replans=max_replans,
            subtask_steps=subtask_steps,
        )
        model = Model(model) if isinstance(model, str) else model
        if not callable(model):
            raise InvalidInput("Give a model's name, or for a client, Model(name, client=client).")
        if not isinstance(conversation, Conversation | None):
            raise InvalidInput("Give a conversation from turnfold.open().")
        self.conversation: Conversation = conversation or turnfold.open(store=":memory:")
        self.CTX = ContextMap(lambda: self.conversation)
        self._tools = as_tools(tools)
        self._sandbox = sandbox
        self._probes = dict(probes or {})
        for command in [checks] if isinstance(checks, str) else checks:
            _check_text(command, "A check")
            self._probes[command] = partial(run_command, self.sandbox, command)
        self._new_caller = partial(
            Caller, model, self.conversation, limits, watch, stream=stream, focus=focus
        )
        self._outer: list[tuple[Runtime, Caller | None] | None] = []
        if self.conversation.is_new and not self.conversation.messages:
            system = prompts.SYSTEM.format("" if self._is_small() else prompts.WAYS_OUT)
            self.conversation.system(system + ("" if sandbox is False else prompts.WITH_SANDBOX))

    def run(self, goal: str) -> Outcome:
        """Answer one message of the user's, or go on from where the same one was left."""
        _check_text(goal, "A goal")
        if self._caller():
            raise InvalidInput("A tool cannot call run(). Use jit(), ask() or execute().")
        if self._workbench:
            self._workbench.begin(goal)
        with self._running() as caller:
            tools = [*self._built_in(), *self._tools.values()]
            toolbox = Toolbox(tools, caller, nudge=self._is_small())
            checks = Checks(self.conversation, self._probes)
            try:
                answer = Agent(self.conversation, caller, toolbox, checks, goal).answer()
            except Stopped as stop:
                if stop.status == "needs_input":
                    reason = "The agent has a question."
                    return Outcome(stop.status, str(stop), reason, caller.steps, caller.tokens)
                return Outcome(stop.status, "", str(stop), caller.steps, caller.tokens)
            except KeyboardInterrupt:
                caller.interrupted = True
                raise
        return Outcome("completed", answer, "", caller.steps, caller.tokens)

    def jit(self, request: str, *, attempts: int = 3) -> str:
        """Have the model write Python for a request, and return what the code printed."""
        _check_text(request, "A request")
        check_count("attempts", attempts)
        workbench, contexts = self._require_workbench(), self.conversation.contexts
        parent = self.no_context() if self._caller() else self.conversation
        name = f"_temp_jit_{uuid.uuid4().hex[:8]}"
        with (
            self._running() as caller,
            contexts.attempt(request, parent=parent, name=name) as branch,
        ):
            toolbox = Toolbox([Tool(workbench.run_python)], caller, images=False)
            for attempt in range(attempts):
                branch.user(prompts.FIX_THE_CODE if attempt else prompts.WRITE_CODE)
                reply = caller.ask(branch, toolbox.schemas)
                # A reply that marks no Python block is taken to be all code.
                toolbox.run_as_call(branch, code_in(reply) or reply.strip().strip("`"))
                results = [toolbox.dispatch(branch, call) for call in branch.pending_calls]
                results = results or [branch.tool(prompts.NO_REPLY, "run_python", is_error=True)]
                if not results[-1].is_error:
                    branch.assistant(result := results[-1].content)
                    self.conversation.workspace.record_analysis(
                        type=prompts.brief(request, 80), summary=prompts.brief(result)
                    )
                    return result
            last_line = results[-1].content.strip().rpartition("\n")[2]
            raise CodeError(
                f"No code worked in {attempts} attempts; they are in the context '{name}'. "
                f"The last error: {prompts.brief(last_line)}"
            )

    def execute(self, tool: str | Function, /, **arguments: Any) -> Any:
        """Run one tool, record the call, and return its result or raise its error."""
        chosen = self._find(tool)
        # Between another call and its result there is no room for this one.
        busy = self._caller() or self.conversation.pending_calls
        with self._running():
            context = self.no_context() if busy else self.conversation
            call = {"name": chosen.name, "arguments": _as_text(arguments)}
            call_id = context.assistant(tool_calls=[call]).tool_calls[0].id
            try:
                result = chosen(arguments)
            except Exception as error:
                context.tool(
                    f"{type(error).__name__}: {error}", chosen.name, call_id, is_error=True
                )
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
        with self._running() as caller:
            return caller.ask(context)

    def upload(self, files: Iterable[Upload] | Upload) -> list[str]:
        """Copy local files into the sandbox under their clean names. Returns their paths there."""
        return copy_uploads(self.conversation, self.sandbox, files)

    @property
    def sandbox(self) -> Sandbox:
        return self._require_workbench().sandbox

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

    def _is_small(self) -> bool:
        """A small window means a small model, which repeats calls and takes any way out."""
        return self.conversation.budget <= _SMALL_BUDGET

    def _caller(self) -> Caller | None:
        """That of the call which is at work here, as it is when a tool uses the runtime."""
        runtime, caller = _RUNNING.get() or (None, None)
        return caller if runtime is self else None

    @contextmanager
    def _running(self) -> Iterator[Caller]:
        """What a tool asks of the runtime counts against the limits of the run that called it."""
        caller = self._caller() or self._new_caller()
        token = _RUNNING.set((self, caller))
        try:
            yield caller
        finally:
            _RUNNING.reset(token)

    @cached_property
    def _workbench(self) -> Workbench | None:
        if self._sandbox is False:
            return None
        sandbox = self._sandbox
        if sandbox is None:
            sandbox = LocalSandbox(self.conversation.folder)
            weakref.finalize(self, sandbox.close)
        return Workbench(self.conversation, sandbox)

    def _require_workbench(self) -> Workbench:
        if not self._workbench:
            raise SandboxError("This needs a sandbox, and the runtime was made with sandbox=False.")
        return self._workbench

    def _built_in(self) -> list[Tool]:
        workbench = self._workbench
        return [Tool(getattr(workbench, name)) for name in _BUILT_IN] if workbench else []

    def _find(self, tool: str | Function) -> Tool:
        if not isinstance(tool, str):
            return next((t for t in self._tools.values() if t.function == tool), None) or Tool(tool)
        if tool in self._tools:
            return self._tools[tool]
        if tool in _BUILT_IN:
            return Tool(getattr(self._require_workbench(), tool))
        names = ", ".join(dict.fromkeys([*self._tools, *_BUILT_IN]))
        raise NotFound(prompts.NO_SUCH_TOOL.format(name=tool, names=names))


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


def _check_text(text: object, what: str) -> None:
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput(f"{what} must be text, and not blank.")
