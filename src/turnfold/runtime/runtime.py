"""`Runtime`: the agent's public face."""

import dataclasses
import json
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal, Self

import turnfold
from turnfold import Context, Conversation, InvalidInput, Message, NotFound
from turnfold.runtime import wording
from turnfold.runtime.asking import AnyModel, Asker, Progress, Status, Stopped
from turnfold.runtime.current import RUNNING, ContextMap, Running, running
from turnfold.runtime.errors import SandboxError
from turnfold.runtime.jit import jit
from turnfold.runtime.limits import Limits, check_count
from turnfold.runtime.models import Model
from turnfold.runtime.naming import default_folder
from turnfold.runtime.planning import subtasks_of
from turnfold.runtime.probing import Probes
from turnfold.runtime.sandbox import Sandbox
from turnfold.runtime.sandbox.local import LocalSandbox
from turnfold.runtime.toolbox import Toolbox, call_tool
from turnfold.runtime.tools import Function, Tool, as_tools
from turnfold.runtime.workbench import Upload, Workbench
from turnfold.runtime.working import Work

_BUILT_IN = ("list_files", "read_file", "write_file", "run_python")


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
        parallel: int = 1,
        max_steps: int = 100,
        max_tokens: int = 2_000_000,
        max_replans: int = 2,
        subtask_steps: int = 20,
        watch: Callable[[Progress], object] | None = None,
    ) -> None:
        self._limits = Limits(
            parallel=parallel,
            max_steps=max_steps,
            max_tokens=max_tokens,
            max_replans=max_replans,
            subtask_steps=subtask_steps,
        )
        self._model = Model(model) if isinstance(model, str) else model
        if not callable(self._model):
            raise InvalidInput("Give a model's name, or for a client, Model(name, client=client).")
        if not isinstance(conversation, Conversation | None):
            raise InvalidInput("Give a conversation from turnfold.open().")
        self.conversation: Conversation = conversation or turnfold.open(store=":memory:")
        self.CTX = ContextMap(lambda: self.conversation)
        self._tools = as_tools(tools)
        self._sandbox = sandbox
        self._probes = dict(probes or {})
        self._watch = watch
        self._outer: list[Running | None] = []
        if self.conversation.is_new and not self.conversation.messages:
            self.conversation.system(wording.SYSTEM)

    def run(self, goal: str) -> Outcome:
        """Plan the goal and work through it, or go on from where the same goal was left."""
        _check_text(goal, "A goal")
        conversation, workbench = self.conversation, self._workbench
        toolbox = Toolbox([*self._built_in(), *self._tools.values()], conversation.tools())
        probes = Probes(conversation, workbench.sandbox if workbench else None, self._probes)
        with self._running() as state:
            if state.in_tool:
                raise InvalidInput("A tool cannot call run(). Use jit(), ask() or execute().")
            asker = state.asker
            try:
                Work(conversation, asker, toolbox, probes, self._limits).pursue(goal)
            except Stopped as stop:
                return Outcome(stop.status, "", str(stop), asker.steps, asker.tokens)
            except KeyboardInterrupt:
                asker.interrupted = True
                raise
            subtasks = subtasks_of(conversation)
            left = sorted((s for s in subtasks if s.status != "completed"), key=_unexplained)
            reason = _stuck(left[0]) if left else probes.goal_problem()
        if reason:
            return Outcome("failed", "", reason, asker.steps, asker.tokens)
        needed = {name for subtask in subtasks for name in subtask.depends_on}
        answer = "\n\n".join(s.outcome for s in subtasks if s.id not in needed and s.outcome)
        return Outcome("completed", answer, "", asker.steps, asker.tokens)

    def jit(self, request: str, *, attempts: int = 3) -> str:
        """Have the model write Python for a request, and return what the code printed."""
        _check_text(request, "A request")
        check_count("attempts", attempts)
        toolbox = Toolbox([Tool(self._require_workbench().run_python)])
        with self._running() as state:
            parent = self.no_context().name if state.in_tool else "main"
            return jit(
                self.conversation, state.asker, toolbox, request, parent=parent, attempts=attempts
            )

    def execute(self, tool: str | Function, /, **arguments: Any) -> Any:
        """Run one tool, record the call, and return its result or raise its error."""
        chosen = self._find(tool)
        with self._running() as state:
            # Between another call and its result there is no room for this one.
            busy = state.in_tool or self.conversation.pending_calls
            context = self.no_context() if busy else self.conversation
            call = {"name": chosen.name, "arguments": _as_text(arguments)}
            call_id = context.assistant(tool_calls=[call]).tool_calls[0].id
            try:
                result = call_tool(chosen, arguments)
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
        with self._running() as state:
            return state.asker.ask(context).content

    def upload(self, files: Iterable[Upload] | Upload) -> list[str]:
        """Copy local files into the sandbox under their clean names. Returns their paths there."""
        return self._require_workbench().upload(files)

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
        self._outer.append(RUNNING.get())
        RUNNING.set(Running(self, self._new_asker()))
        return self

    def __exit__(self, *error: object) -> None:
        RUNNING.set(self._outer.pop())
        self.close()

    @contextmanager
    def _running(self) -> Iterator[Running]:
        """What a tool asks of the runtime counts against the limits of the run that called it."""
        state = RUNNING.get()
        if not state or state.runtime is not self or not state.in_tool:
            state = Running(self, self._new_asker())
        with running(state):
            yield state

    def _new_asker(self) -> Asker:
        return Asker(self._model, self._limits, self._watch)

    @cached_property
    def _workbench(self) -> Workbench | None:
        if self._sandbox is False:
            return None
        sandbox = self._sandbox
        if sandbox is None:
            sandbox = LocalSandbox(default_folder(self.conversation.name))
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
        raise NotFound(wording.NO_SUCH_TOOL.format(name=tool, names=names))


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError):
        return str(value)


def _unexplained(subtask: turnfold.Subtask) -> bool:
    return not subtask.failure_reason


def _stuck(subtask: turnfold.Subtask) -> str:
    what = wording.quoted(wording.brief(subtask.description, 100))
    return f"Subtask {subtask.id}, {what}, is {subtask.status}. {subtask.failure_reason}".strip()


def _check_text(text: object, what: str) -> None:
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput(f"{what} must be text, and not blank.")
