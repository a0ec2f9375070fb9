"""turnfold as a session and an input filter for the OpenAI Agents SDK."""

import asyncio
import copy
import functools
import inspect
import threading
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, cast
from weakref import WeakKeyDictionary, WeakSet

from turnfold.conversation.context import Context
from turnfold.errors import needs_extra
from turnfold.formats.provider import Usage
from turnfold.integrations.mirror import response_of
from turnfold.integrations.openai_agents_session import Items, Stream
from turnfold.integrations.setup import Caller, Setup, caller, new_name
from turnfold.messages import OWN_TOOLS, Json, ToolCall, arguments_of

with needs_extra("openai-agents"):
    import agents
    from agents import Agent, FunctionTool, Handoff, RunConfig, TResponseInputItem
    from agents.retry import ModelRetrySettings, RetryDecision, RetryPolicyContext
    from agents.run import CallModelData, ModelInputData

__all__ = ["TurnfoldSession"]

_ANY_NUMBER = 1_000
_hooking = threading.Lock()

# The SDK's hooks share nothing but the wrapper of the run's context, so runs are known by that.
_attached = WeakKeyDictionary[Any, Items]()
_turns = WeakKeyDictionary[Any, "_Turn"]()
_turn = ContextVar["_Turn | None"]("turnfold_turn", default=None)
"""The model call that was last filtered here. The filter is not given the wrapper."""


class TurnfoldSession(agents.SessionABC):
    """A conversation as the SDK's session. It serves one run at a time.

    `conversation` is a name or an open conversation. Without one, it is a new conversation.
    `settings` are those of `turnfold.open`.
    """

    def __init__(
        self,
        conversation: Context | str | None = None,
        *,
        plan: bool = False,
        notes: bool = False,
        **settings: Any,
    ) -> None:
        setup = Setup(new_name() if conversation is None else conversation, plan, notes, settings)
        self._items = Items(setup)
        self.session_id = setup.name

    @property
    def conversation(self) -> Context:
        return self._items.main.mirror.context

    def attach(self, agent: Agent[Any], run_config: RunConfig | None = None) -> Json:
        """Everything at once: `Runner.run(**session.attach(agent), input=...)`.

        These arguments are the agent itself, the session, and `run_config` with the filter. In such
        a run, each agent has turnfold's tools and refuses blocked calls.
        """
        _offer_tools_in_attached_runs()
        self._items.is_attached = True
        config = run_config or RunConfig()
        settings = config.model_settings or agents.ModelSettings()
        fitting = config.call_model_input_filter
        if not isinstance(fitting, _Filter):
            theirs = None if fitting == self.filter else fitting
            fitting = _Filter(self._items, theirs, settings.retry)
        fitting = replace(fitting, items=self._items)
        # A limit of 0 also turns the client's own retries off, which must not be undone.
        if fitting.their_retries(agent).max_retries != 0:
            retry = replace(settings.retry or ModelRetrySettings(), max_retries=_ANY_NUMBER)
            settings = replace(settings, retry=replace(retry, policy=fitting.retry))
        config = replace(config, call_model_input_filter=fitting, model_settings=settings)
        return {"starting_agent": agent, "session": self, "run_config": config}

    async def filter(self, data: CallModelData[Any]) -> ModelInputData:
        """A `call_model_input_filter` that gives the model the fitted prompt."""
        return await _Filter(self._items, None, None)(data)

    async def get_items(
        self, limit: int | None = None, *, wrapper: Any = None
    ) -> "list[TResponseInputItem]":
        self._serves(wrapper)
        if limit is None and self.session_settings:
            limit = self.session_settings.limit
        return await asyncio.to_thread(lambda: self._items.main.get(limit))

    async def add_items(self, items: "list[TResponseInputItem]", *, wrapper: Any = None) -> None:
        self._serves(wrapper)
        await asyncio.to_thread(lambda: self._items.main.add(items))

    async def pop_item(self, *, wrapper: Any = None) -> "TResponseInputItem | None":
        item = await asyncio.to_thread(lambda: self._items.main.pop())
        return cast(TResponseInputItem | None, item)

    async def clear_session(self, *, wrapper: Any = None) -> None:
        """Take every item back from the model. Only `conversation.delete()` erases."""
        await asyncio.to_thread(lambda: self._items.main.clear())

    def _serves(self, wrapper: Any) -> None:
        if wrapper is not None and self._items.is_attached:
            _attached[wrapper] = self._items


@dataclass(eq=False)
class _Turn:
    """One model call, and the tool calls of its reply."""

    fitting: "_Filter"
    history: list[Any]
    asked: CallModelData[Any]
    stream: Stream | None = None
    sent: ModelInputData | None = None
    has_started: bool = False
    refusals: int = 0

    async def fit(self) -> ModelInputData:
        given, items = self.asked.model_data, self.fitting.items
        own = items.functions if items.is_attached else []
        tools = [{"type": "function", **each} for each in await _functions(self.asked) + own]
        self.stream, fitted, instructions = await asyncio.to_thread(
            items.fitted, given.instructions or "", self.history, given.input, tools
        )
        # The SDK does not filter again for a retry, but it reads the filter's result anew.
        self.sent = self.sent or ModelInputData([], instructions or given.instructions)
        self.sent.input = cast(Any, fitted)
        return self.sent


@dataclass(eq=False)
class _Filter:
    """turnfold's filter after the caller's own, and its retries before the caller's own."""

    items: Items
    theirs: Any
    retries: ModelRetrySettings | None

    async def __call__(self, data: CallModelData[Any]) -> ModelInputData:
        history = list(data.model_data.input)
        if self.theirs:
            given = self.theirs(data)
            data = replace(data, model_data=await given if inspect.isawaitable(given) else given)
        _turn.set(turn := _Turn(self, history, data))
        with _hooking:
            if not isinstance(data.agent.hooks, _Hooks):
                data.agent.hooks = _Hooks(data.agent.hooks)
            data.agent.hooks.waiting.add(turn)
        return await turn.fit()

    def their_retries(self, agent: Agent[Any]) -> ModelRetrySettings:
        settings = agent.model_settings.resolve(agents.ModelSettings(retry=self.retries))
        return settings.retry or ModelRetrySettings()

    async def retry(self, failure: RetryPolicyContext) -> Any:
        if not ((turn := _turn.get()) and turn.stream):
            return False
        if await asyncio.to_thread(turn.stream.should_retry, failure.error, turn.refusals + 1):
            turn.refusals += 1
            await turn.fit()
            return RetryDecision(retry=True, delay=0)
        theirs, attempt = self.their_retries(turn.asked.agent), failure.attempt - turn.refusals
        if not theirs.policy or attempt > (most := theirs.max_retries or 0):
            return False
        decision = theirs.policy(replace(failure, attempt=attempt, max_retries=most))
        return await decision if inspect.isawaitable(decision) else decision


class _Hooks(agents.AgentHooks[Any]):
    """Stands in for an agent's hooks during a model call, to hear the reply with its usage."""

    def __init__(self, theirs: Any) -> None:
        self.waiting, self._given = WeakSet[_Turn](), theirs
        self._theirs = theirs or agents.AgentHooks[Any]()
        for name in dir(agents.AgentHooks):
            if name.startswith("on_") and not name.startswith("on_llm_"):
                setattr(self, name, getattr(self._theirs, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_theirs"), name)

    async def on_llm_start(self, context: Any, agent: Any, *request: Any, **more: Any) -> None:
        _turns.pop(context, None)
        if (turn := _turn.get()) and not turn.has_started and turn.asked.agent is agent:
            turn.has_started, _turns[context] = True, turn
        await self._theirs.on_llm_start(context, agent, *request, **more)

    async def on_llm_end(self, context: Any, agent: Any, response: agents.ModelResponse) -> None:
        turn = _turns.get(context)
        with _hooking:
            if turn:
                self.waiting.discard(turn)
            if not self.waiting and agent.hooks is self:
                agent.hooks = self._given
        if turn and turn.stream:
            used, details = response.usage, response.usage.input_tokens_details
            written = getattr(details, "cache_write_tokens", 0) or 0
            usage = Usage(used.input_tokens, used.output_tokens, details.cached_tokens, written)
            reported = response_of(getattr(agent.model, "model", agent.model), usage)
            await asyncio.to_thread(turn.stream.replied, response.to_input_items(), reported)
        await self._theirs.on_llm_end(context, agent, response)


@functools.cache
def _offer_tools_in_attached_runs() -> None:
    """Extend `Agent.get_all_tools`, once.

    The SDK has no way to add a tool to one run. A copy of the agent would not do: the result and
    the hooks would then name the copy, and `result.last_agent is agent` would be false.
    """
    listed = Agent.get_all_tools

    @functools.wraps(listed)
    async def get_all_tools(agent: Agent[Any], run_context: Any) -> list[Any]:
        tools = await listed(agent, run_context)
        # An agent that runs as a tool has no session, but inherits its caller's config.
        fitting = getattr(getattr(run_context, "run_config", None), "call_model_input_filter", None)
        items = fitting.items if isinstance(fitting, _Filter) else _attached.get(run_context)
        if items is None:
            return tools
        tools = [tool for tool in tools if tool.name not in OWN_TOOLS]
        tools += (_own_tool(each, items, run_context) for each in items.functions)
        return [_guarded(tool, items, run_context) for tool in tools]

    Agent.get_all_tools = get_all_tools  # type: ignore[method-assign,assignment]


def _stream(items: Items, run_context: Any) -> Stream:
    """A run that resumes after an approval comes to its tools before any model call."""
    turn = _turns.get(run_context)
    return turn.stream if turn and turn.stream else items.current()


def _own_tool(function: Json, items: Items, run_context: Any) -> FunctionTool:
    name = function["name"]

    def answer(call_id: str, arguments: str) -> str:
        given = arguments_of(ToolCall("", name, arguments)) or {}
        return _stream(items, run_context).answer(call_id, name, given)[0]

    async def invoke(context: agents.tool_context.ToolContext[Any], arguments: str) -> str:
        return await asyncio.to_thread(answer, context.tool_call_id, arguments)

    about, schema = function["description"], function["parameters"]
    return FunctionTool(name, about, schema, invoke, strict_json_schema=False)


def _guarded(tool: Any, items: Items, run_context: Any) -> Any:
    if not isinstance(tool, FunctionTool):
        return tool

    async def guard(data: agents.ToolInputGuardrailData) -> Any:
        call, output = data.context, agents.ToolGuardrailFunctionOutput
        stream = await asyncio.to_thread(_stream, items, run_context)
        text = await asyncio.to_thread(stream.refusal, call.tool_name, call.tool_arguments)
        # Each call has a task of its own, in which the tool runs next.
        caller.set(Caller(stream.place, call.tool_name, call.tool_call_id))
        return output.reject_content(text) if text else output.allow()

    guarded = copy.copy(tool)
    ours = agents.ToolInputGuardrail[Any](guard, "turnfold")
    guarded.tool_input_guardrails = [*(tool.tool_input_guardrails or ()), ours]
    return guarded


async def _functions(data: CallModelData[Any]) -> list[Json]:
    """All that is sent beside the input and takes room. The filter is not told, so it asks."""
    agent = data.agent
    tools = list(agent.tools)
    if agent.mcp_servers:
        tools += await agent.get_mcp_tools(agents.RunContextWrapper(data.context))
    found = [
        (tool.name, getattr(tool, "description", ""), getattr(tool, "params_json_schema", {}))
        for tool in tools
    ]
    for target in agent.handoffs:
        handoff = target if isinstance(target, Handoff) else agents.handoff(target)
        found.append((handoff.tool_name, handoff.tool_description, handoff.input_json_schema))
    if (output := agent.output_type) not in (None, str):
        if not isinstance(output, agents.AgentOutputSchemaBase):
            output = agents.AgentOutputSchema(cast(Any, output), strict_json_schema=False)
        found.append(("output", "", {} if output.is_plain_text() else output.json_schema()))
    return [{"name": n, "description": about, "parameters": schema} for n, about, schema in found]
