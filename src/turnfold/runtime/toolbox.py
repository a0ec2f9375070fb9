"""The tools on offer, and running a model's calls to them."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

from turnfold import Context, Message, ToolCall
from turnfold.runtime import wording
from turnfold.runtime.asking import Asker
from turnfold.runtime.current import RUNNING, running
from turnfold.runtime.errors import SandboxError
from turnfold.runtime.tools import Tool

_FENCED = re.compile(r"^```(?:python3?|py)[ \t]*\n(.*?)^```", re.DOTALL | re.MULTILINE)


class Toolbox:
    def __init__(self, tools: Iterable[Tool], turnfolds_own: Iterable[Any] = ()) -> None:
        self._tools = {tool.name: tool for tool in tools}
        # A small model reaches for the last tool that it read, so the main ones come last.
        self.schemas = [tool.schema for tool in self._tools.values()]
        self._own = list(turnfolds_own)

    def schemas_for(self, context: Context) -> list[Any]:
        """Until a fold is near, recall and search would only distract from the other tools."""
        count = context.prompt_count
        last = context.prompt_at(count) if count else context.prompt(self.schemas)
        is_near = last.full_tokens + len(context.messages[-1].text) // 2 > last.budget // 2
        return [*self._own, *self.schemas] if is_near or not self.schemas else self.schemas

    def adopt_code(self, context: Context, reply: Message, *, bare: bool = False) -> None:
        """Small models often write code out instead of calling the tool. Make the call for them.

        With `bare`, a reply that marks no Python block is taken to be all code.
        """
        code = "\n".join(_FENCED.findall(reply.content))
        code = code or (reply.content.strip().strip("`") if bare else "")
        if code.strip() and not reply.tool_calls and "run_python" in self._tools:
            context.assistant(tool_calls=[{"name": "run_python", "arguments": {"code": code}}])

    def dispatch(self, context: Context, call: ToolCall, asker: Asker) -> Message:
        """The result or the error is recorded. A sandbox that cannot run also ends the run."""
        faults: list[SandboxError] = []

        def run(name: str, arguments: dict[str, Any]) -> Any:
            if name not in self._tools:
                raise LookupError(
                    wording.NO_SUCH_TOOL.format(name=name, names=", ".join(self._tools))
                )
            try:
                return call_tool(self._tools[name], self._tools[name].checked(arguments))
            except SandboxError as fault:
                faults.append(fault)
                raise

        asker.check()
        asker.tell("call", f"{call.name} {call.arguments}", context)
        result = context.dispatch(call, run)
        if faults:
            raise faults[0]
        asker.tell("error" if result.is_error else "result", result.content, context)
        return result


def call_tool(tool: Tool, arguments: dict[str, Any]) -> Any:
    state = RUNNING.get()
    assert state
    with running(dataclasses.replace(state, in_tool=True)):
        return tool(arguments)
