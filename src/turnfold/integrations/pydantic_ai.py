"""turnfold as a capability for Pydantic AI agents."""

import asyncio
import copy
import secrets
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from turnfold.conversation.context import Context
from turnfold.errors import needs_extra
from turnfold.formats.provider import Usage
from turnfold.integrations.mirror import Run, response_of
from turnfold.integrations.setup import Place, Setup, calling
from turnfold.messages import Json

with needs_extra("pydantic-ai"):
    from pydantic_ai import AgentRunResult, FunctionToolset, RunContext, Tool
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
    from pydantic_ai.exceptions import RetryModelRequest, ToolFailed
    from pydantic_ai.messages import ModelRequest, ModelResponse, SystemPromptPart, ToolCallPart
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.tools import ToolDefinition

    from turnfold.integrations.pydantic_ai_messages import pieces, recorded, restored

__all__ = ["TurnfoldCapability"]

_UNASKED = "7f01d7f0"
"""How a conversation id ends that no caller gave."""


class TurnfoldCapability(AbstractCapability[Any]):
    """Records an agent's messages, fits each request, offers recall, and refuses blocked calls.

    It changes only the request: `all_messages()` stays whole. `conversation` is a name or an open
    conversation. Without one, each `conversation_id` has its own. `settings` are those of
    `turnfold.open`. `user` and `project` may be functions of the `RunContext`.
    """

    _place: Place
    _run: Run
    _starts_with: list[Any] | None
    """These three are set on the copy that `for_run` makes."""
    _history: Sequence[Any] = ()
    """The run's own list of messages, once it has made a request."""

    def __init__(
        self,
        conversation: Context | str | None = None,
        *,
        plan: bool = False,
        notes: bool = False,
        **settings: Any,
    ) -> None:
        self._setup = Setup(conversation, plan, notes, settings)

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        """Nearest to the model, so that it fits what is really sent."""
        return CapabilityOrdering(position="innermost")

    def get_default_conversation_id(self, run_id: str) -> str:
        """A UUID7 as the framework would make, but one that can be told from a caller's."""
        now, chance = f"{time.time_ns() // 1_000_000:012x}", secrets.token_hex(5)
        return str(uuid.UUID(f"{now}7{chance[:3]}8{chance[3:]}{_UNASKED}"))

    def get_toolset(self) -> FunctionToolset[Any]:
        return FunctionToolset[Any]([self._tool(each) for each in self._setup.functions])

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        return copy.copy(self)

    async def before_run(self, ctx: RunContext[Any]) -> None:
        given = str(ctx.conversation_id)
        thread = "" if given.endswith(_UNASKED) else given
        self._place = await asyncio.to_thread(self._setup.place, thread, "", ctx, given)
        self._run = Run(self._place.mirror, recorded)
        self._starts_with = None if self._place.is_subagent else pieces(ctx.messages)

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> Any:
        await self._follow(ctx)  # before history processors, and after the prompt is added
        return await handler(request_context)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._history = ctx.messages
        return await asyncio.to_thread(_fitted, self._run, ctx, request_context)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        used = response.usage
        usage = Usage(
            used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens
        )
        # Models made for tests guess their usage, and not by counting tokens.
        guessed = all(each in ("function", "test") for each in _systems(request_context.model))
        reported = None if guessed else response_of(response.model_name, usage)
        await asyncio.to_thread(self._run.replied, [response], reported)
        return response

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        if await asyncio.to_thread(self._run.should_retry, error, request_context.attempt):
            raise RetryModelRequest from error
        raise error

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Json,
        handler: Any,
    ) -> Any:
        await self._follow(ctx)
        name, given = call.tool_name, call.args_as_json_str()
        if text := await asyncio.to_thread(self._run.refusal, name, given, pieces(ctx.messages)):
            raise ToolFailed(text)
        with calling(self._place, name, call.tool_call_id):
            return await handler(args)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        try:
            result: AgentRunResult[Any] = await handler()
        except Exception:
            await self._settle(self._history)
            raise
        await self._settle(result.all_messages())
        return result

    async def _follow(self, ctx: RunContext[Any]) -> None:
        if (given := self._starts_with) is not None:
            self._starts_with = None
            await asyncio.to_thread(self._run.follow, given or pieces(ctx.messages))

    async def _settle(self, messages: Sequence[Any]) -> None:
        if self._history:
            await asyncio.to_thread(self._run.settle, pieces(messages))

    def _tool(self, function: Json) -> Tool[Any]:
        name = function["name"]

        async def answer(ctx: RunContext[Any], /, **arguments: Any) -> str:
            call_id = ctx.tool_call_id or ""
            text, failed = await asyncio.to_thread(self._run.answer, call_id, name, arguments)
            if failed:
                raise ToolFailed(text)
            return text

        about = function["description"]
        return Tool.from_schema(answer, name, about, function["parameters"], takes_ctx=True)


def _systems(model: Any) -> list[str]:
    """Those of a model, or of all that a fallback model tries."""
    return [each.system for each in getattr(model, "models", [model])]


def _fitted(run: Run, ctx: RunContext[Any], request: ModelRequestContext) -> ModelRequestContext:
    parameters = request.model_request_parameters
    tools = [
        {"name": t.name, "description": t.description, "parameters": t.parameters_json_schema}
        for t in parameters.declared_tool_defs.values()
    ]
    if output := parameters.output_object:
        tools.append({"name": "output", "parameters": output.json_schema})
    own = "\n\n".join(part.content for part in parameters.instruction_parts or ())
    rules, shown = run.fitted(own, pieces(ctx.messages), pieces(request.messages), tools)
    stored = [ModelRequest([SystemPromptPart(rules)])] if rules != own else []
    return replace(request, messages=[*stored, *restored(shown, request.messages)])
