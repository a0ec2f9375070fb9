"""turnfold as a capability for Pydantic AI agents."""

import asyncio
from dataclasses import replace
from typing import Any

from turnfold.conversation.context import Context
from turnfold.errors import needs_extra
from turnfold.integrations import link
from turnfold.integrations.mirror import Mirror, Mirrors
from turnfold.messages import Json

with needs_extra("pydantic-ai"):
    from pydantic_ai import AgentRunResult, FunctionToolset, RunContext, Tool
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import RetryModelRequest, ToolFailed
    from pydantic_ai.messages import ModelRequest, ModelResponse, ToolCallPart
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.tools import ToolDefinition

    from turnfold.integrations.pydantic_ai_messages import instructions, recorded, restored

__all__ = ["TurnfoldCapability"]


class TurnfoldCapability(AbstractCapability[Any]):
    """Records an agent's messages, fits each request, offers recall, and refuses blocked calls.

    It changes only the request: `all_messages()` stays whole. `conversation` is a name or an open
    conversation. Without one, each `conversation_id` has its own. `settings` are those of
    `turnfold.open`.
    """

    def __init__(
        self,
        conversation: Context | str | None = None,
        *,
        plan: bool = False,
        notes: bool = False,
        **settings: Any,
    ) -> None:
        setup = link.Setup(conversation, plan, notes, settings)
        self._mirrors = Mirrors(setup, recorded)
        self._toolset = FunctionToolset[Any]([self._tool(each) for each in setup.functions])

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_toolset(self) -> FunctionToolset[Any]:
        return self._toolset

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        return await asyncio.to_thread(_fitted, await self._mirror(ctx), request_context)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        used = link.usage(response.model_name, response.usage.input_tokens)
        # Models made for tests guess their usage, and not by counting tokens.
        guessed = request_context.model.system in ("function", "test")
        mirror = await self._mirror(ctx)
        await asyncio.to_thread(mirror.replied, [response], None if guessed else used)
        return response

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        conversation = (await self._mirror(ctx)).conversation
        if await conversation.aio.overflowed(error) and request_context.attempt < link.ATTEMPTS:
            raise RetryModelRequest from error
        raise error

    async def before_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Json
    ) -> Json:
        conversation, given = (await self._mirror(ctx)).conversation, call.args_as_json_str()
        if text := await asyncio.to_thread(link.refusal, conversation, call.tool_name, given):
            raise ToolFailed(text)
        return args

    async def after_run(
        self, ctx: RunContext[Any], *, result: AgentRunResult[Any]
    ) -> AgentRunResult[Any]:
        await self._ended(ctx, result.all_messages()[-1:])
        return result

    async def on_run_error(
        self, ctx: RunContext[Any], *, error: BaseException
    ) -> AgentRunResult[Any]:
        if isinstance(error, Exception):
            await self._ended(ctx, ctx.messages[-1:])
        raise error

    async def _ended(self, ctx: RunContext[Any], last: list[Any]) -> None:
        if last and isinstance(last[0], ModelRequest):
            await asyncio.to_thread((await self._mirror(ctx)).ended, last)

    async def _mirror(self, ctx: RunContext[Any]) -> Mirror:
        return await asyncio.to_thread(self._mirrors, str(ctx.conversation_id or ctx.run_id))

    def _tool(self, function: Json) -> Tool[Any]:
        name = function["name"]

        async def answer(ctx: RunContext[Any], /, **arguments: Any) -> str:
            conversation = (await self._mirror(ctx)).conversation
            text, failed = await asyncio.to_thread(link.answer, conversation, name, arguments)
            if failed:
                raise ToolFailed(text)
            return text

        about = function["description"]
        return Tool.from_schema(answer, name, about, function["parameters"], takes_ctx=True)


def _fitted(mirror: Mirror, request: ModelRequestContext) -> ModelRequestContext:
    parameters = request.model_request_parameters
    tools = [
        {"name": t.name, "description": t.description, "parameters": t.parameters_json_schema}
        for t in parameters.declared_tool_defs.values()
    ]
    if output := parameters.output_object:
        tools.append({"name": "output", "parameters": output.json_schema})
    shown = mirror.prompt(instructions(parameters), request.messages, tools)
    return replace(request, messages=restored(shown, request.messages))
