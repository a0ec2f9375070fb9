"""turnfold as a session and an input filter for the OpenAI Agents SDK."""

import asyncio
import copy
import inspect
from dataclasses import replace
from typing import Any, cast

from turnfold.conversation.context import Context
from turnfold.errors import needs_extra
from turnfold.integrations import link
from turnfold.integrations.response_items import Items
from turnfold.messages import OWN_TOOLS, Json, ToolCall, arguments_of

with needs_extra("openai-agents"):
    import agents
    from agents import Agent, FunctionTool, Handoff, RunConfig, TResponseInputItem
    from agents.retry import ModelRetrySettings, RetryDecision, RetryPolicyContext
    from agents.run import CallModelData, ModelInputData

__all__ = ["TurnfoldSession"]


class TurnfoldSession(agents.SessionABC):
    """A conversation as the SDK's session. It serves one run at a time.

    `conversation` is a name or an open conversation. `settings` are those of `turnfold.open`.
    """

    def __init__(
        self,
        conversation: Context | str = "default",
        *,
        plan: bool = False,
        notes: bool = False,
        **settings: Any,
    ) -> None:
        self._setup = link.Setup(conversation, plan, notes, settings)
        self._items = Items(self._setup)
        self.session_id = self._setup.name or "default"

    @property
    def conversation(self) -> Context:
        return self._items.conversation

    def attach(self, agent: Agent[Any], run_config: RunConfig | None = None) -> Json:
        """Everything at once: `Runner.run(**session.attach(agent), input=...)`.

        These arguments are the session, `run_config` with the filter, and a copy of the agent that
        has turnfold's tools and refuses blocked calls.
        """
        config = run_config or RunConfig()
        fitting = _Fitting(self, config.call_model_input_filter)
        settings = config.model_settings or agents.ModelSettings()
        if not (settings.retry or agent.model_settings.retry):
            retry = ModelRetrySettings(max_retries=link.ATTEMPTS - 1, policy=fitting.retry)
            settings = replace(settings, retry=retry)
        config = replace(config, call_model_input_filter=fitting.filter, model_settings=settings)
        return {"starting_agent": self._equipped(agent, {}), "session": self, "run_config": config}

    async def filter(self, data: CallModelData[Any]) -> ModelInputData:
        """A `call_model_input_filter` that gives the model the fitted prompt."""
        given, tools = data.model_data, await _schemas(data)
        items, instructions = await asyncio.to_thread(
            self._items.fitted, given.input, given.instructions, tools
        )
        return ModelInputData(input=cast(Any, items), instructions=instructions)

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        if limit is None and self.session_settings:
            limit = self.session_settings.limit
        return cast(list[TResponseInputItem], await asyncio.to_thread(self._items.get, limit))

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        await asyncio.to_thread(self._items.add, items)

    async def pop_item(self) -> TResponseInputItem | None:
        return cast(TResponseInputItem | None, await asyncio.to_thread(self._items.pop))

    async def clear_session(self) -> None:
        """Hide every item. Only `conversation.delete()` erases."""
        await asyncio.to_thread(self._items.clear)

    def _equipped(self, agent: Agent[Any], done: dict[int, Agent[Any]]) -> Agent[Any]:
        """A copy, as are those it hands off to. What an earlier copy added is replaced."""
        if id(agent) not in done:
            theirs = agent.hooks.theirs if isinstance(agent.hooks, _Hooks) else agent.hooks
            tools = [tool for tool in agent.tools if tool.name not in OWN_TOOLS]
            tools += map(self._tool, self._setup.functions)
            made = agent.clone(
                tools=[*map(self._guarded, tools)], hooks=_Hooks(self._items, theirs)
            )
            done[id(agent)] = done[id(made)] = made
            made.handoffs = [self._handoff(target, done) for target in agent.handoffs]
            self._guard_mcp_tools(made)
        return done[id(agent)]

    def _guard_mcp_tools(self, agent: Agent[Any]) -> None:
        """They are listed anew at each step, from servers that other agents may share."""
        listed = agent.get_mcp_tools

        async def guarded(run_context: Any) -> list[Any]:
            return list(map(self._guarded, await listed(run_context)))

        agent.get_mcp_tools = guarded  # type: ignore[method-assign]

    def _handoff(self, target: Any, done: dict[int, Agent[Any]]) -> Any:
        if not isinstance(target, Handoff):
            return self._equipped(target, done)

        async def invoke(context: Any, arguments: str) -> Agent[Any]:
            return self._equipped(await target.on_invoke_handoff(context, arguments), done)

        handoff = copy.copy(target)
        handoff.on_invoke_handoff = invoke
        return handoff

    def _tool(self, function: Json) -> FunctionTool:
        name = function["name"]

        def answer(arguments: str) -> str:
            given = arguments_of(ToolCall("", name, arguments)) or {}
            return link.answer(self.conversation, name, given)[0]

        async def invoke(context: Any, arguments: str) -> str:
            return await asyncio.to_thread(answer, arguments)

        about, schema = function["description"], function["parameters"]
        return FunctionTool(name, about, schema, invoke, strict_json_schema=False)

    def _guarded(self, tool: Any) -> Any:
        if not isinstance(tool, FunctionTool):
            return tool
        guarded = copy.copy(tool)
        theirs = (each for each in tool.tool_input_guardrails or () if each.name != "turnfold")
        guard = agents.ToolInputGuardrail[Any](self._guard, "turnfold")
        guarded.tool_input_guardrails = [guard, *theirs]
        return guarded

    async def _guard(self, data: agents.ToolInputGuardrailData) -> Any:
        call, output = data.context, agents.ToolGuardrailFunctionOutput
        text = await asyncio.to_thread(self._items.refusal, call.tool_name, call.tool_arguments)
        return output.reject_content(text) if text else output.allow()


class _Fitting:
    """One run's filter, after the caller's own, and its retries of a prompt that is too long."""

    def __init__(self, session: TurnfoldSession, theirs: Any) -> None:
        self._session = session
        self._theirs = None if theirs == session.filter else theirs

    async def filter(self, data: CallModelData[Any]) -> ModelInputData:
        if self._theirs:
            given = self._theirs(data)
            data = replace(data, model_data=await given if inspect.isawaitable(given) else given)
        self._asked, self._sent = data, await self._session.filter(data)
        return self._sent

    async def retry(self, failure: RetryPolicyContext) -> RetryDecision:
        if not await self._session.conversation.aio.overflowed(failure.error):
            return RetryDecision(retry=False)
        # The SDK does not filter again, but it reads the filter's result anew for each attempt.
        self._sent.input = (await self._session.filter(self._asked)).input
        return RetryDecision(retry=True, delay=0)


class _Hooks(agents.AgentHooks[Any]):
    """Hears each reply with its usage, which a session is not told."""

    def __init__(self, items: Items, theirs: Any) -> None:
        self._items, self.theirs = items, theirs
        for name in dir(agents.AgentHooks) if theirs else ():
            if name.startswith("on_") and name != "on_llm_end":
                setattr(self, name, getattr(theirs, name))

    async def on_llm_end(self, context: Any, agent: Any, response: agents.ModelResponse) -> None:
        used = link.usage(getattr(agent.model, "model", agent.model), response.usage.input_tokens)
        await asyncio.to_thread(self._items.heard, response.to_input_items(), used)
        if self.theirs:
            await self.theirs.on_llm_end(context, agent, response)


async def _schemas(data: CallModelData[Any]) -> list[Json]:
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
    return [
        {"type": "function", "name": name, "description": about, "parameters": schema}
        for name, about, schema in found
    ]
