"""turnfold as a middleware for LangChain and LangGraph agents."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import count, takewhile
from typing import Any

from turnfold.conversation.context import Context
from turnfold.errors import needs_extra
from turnfold.integrations import link
from turnfold.integrations.mirror import Mirror, Mirrors
from turnfold.messages import Json

with needs_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain.agents.middleware.types import ToolCallRequest
    from langchain_core.messages import AIMessage, AnyMessage, SystemMessage, ToolMessage
    from langchain_core.tools import StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.config import get_config
    from langgraph.types import Command

    from turnfold.integrations.langchain_messages import recorded, restored

__all__ = ["TurnfoldMiddleware"]

_Request = ModelRequest[Any]
_Response = ModelResponse[Any]
_Result = ToolMessage | Command[Any]


class TurnfoldMiddleware(AgentMiddleware[Any, Any]):
    """Records an agent's messages, fits each request, offers recall, and refuses blocked calls.

    `conversation` is a name or an open conversation. Without one, each `thread_id` has its own.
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
        super().__init__()
        setup = link.Setup(conversation, plan, notes, settings)
        self._mirrors = Mirrors(setup, recorded)
        # They need no function, because `wrap_tool_call` answers them.
        self.tools = [
            StructuredTool(
                name=f["name"], description=f["description"], args_schema=f["parameters"]
            )
            for f in setup.functions
        ]

    def wrap_model_call(
        self, request: _Request, handler: Callable[[_Request], _Response]
    ) -> _Response:
        mirror = self._mirror(request.state)
        for attempt in count(1):
            fitted = _fitted(mirror, request)
            try:
                response = handler(fitted)
                break
            except Exception as error:
                if not mirror.conversation.overflowed(error) or attempt == link.ATTEMPTS:
                    raise
        _replied(mirror, response)
        return response

    async def awrap_model_call(
        self, request: _Request, handler: Callable[[_Request], Awaitable[_Response]]
    ) -> _Response:
        mirror = await asyncio.to_thread(self._mirror, request.state)
        for attempt in count(1):
            fitted = await asyncio.to_thread(_fitted, mirror, request)
            try:
                response = await handler(fitted)
                break
            except Exception as error:
                if not await mirror.conversation.aio.overflowed(error) or attempt == link.ATTEMPTS:
                    raise
        await asyncio.to_thread(_replied, mirror, response)
        return response

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _Result]
    ) -> _Result:
        return self._answer(request) or handler(request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Result]]
    ) -> _Result:
        return await asyncio.to_thread(self._answer, request) or await handler(request)

    def after_agent(self, state: Any, runtime: Any) -> None:
        last = takewhile(lambda m: isinstance(m, ToolMessage), reversed(state["messages"]))
        if results := list(last):
            self._mirror(state).ended(results[::-1])

    async def aafter_agent(self, state: Any, runtime: Any) -> None:
        await asyncio.to_thread(self.after_agent, state, runtime)

    def _mirror(self, state: Any) -> Mirror:
        try:
            config = get_config().get("configurable", {})
        except RuntimeError:  # called outside a graph
            config = {}
        if (thread := config.get("thread_id")) is None:
            # Runs without a thread may be different people's, so they must not share a history.
            first = next(iter(state.get("messages") or ()), None)
            return self._mirrors(f"run-{getattr(first, 'id', '')}")
        # An agent inside another graph inherits the thread, but has messages of its own.
        outer = config.get("checkpoint_ns", "").split("|")[:-1]
        return self._mirrors("/".join([str(thread), *outer]))

    def _answer(self, request: ToolCallRequest) -> ToolMessage | None:
        """The result of a call that is not the agent's to run."""
        call, conversation = request.tool_call, self._mirror(request.state).conversation
        text, failed = link.refusal(conversation, call["name"], call["args"]), True
        if not text:
            if all(tool.name != call["name"] for tool in self.tools):
                return None
            text, failed = link.answer(conversation, call["name"], call["args"])
        status = "error" if failed else "success"
        return ToolMessage(text, tool_call_id=call["id"], name=call["name"], status=status)


def _fitted(mirror: Mirror, request: _Request) -> _Request:
    system = recorded(request.system_message) if request.system_message else []
    shown = mirror.prompt(system, request.messages, _schemas(request))
    messages: list[AnyMessage] = [restored(message) for message in shown]
    if request.system_message and isinstance(messages[0], SystemMessage):
        return request.override(messages=messages[1:])
    return request.override(messages=messages)


def _schemas(request: _Request) -> Sequence[Json]:
    output = request.response_format
    schemas = [t if isinstance(t, dict) else convert_to_openai_tool(t) for t in request.tools]
    specs = getattr(output, "schema_specs", None) or [getattr(output, "schema_spec", None)]
    schemas += [{"name": s.name, "parameters": s.json_schema} for s in specs if s]
    # A provider's built-in tool may have neither of these. It only has to be counted.
    return [
        schema if schema.keys() & {"type", "name", "function"} else {"type": "other", **schema}
        for schema in schemas
    ]


def _replied(mirror: Mirror, response: _Response) -> None:
    used = None
    for message in response.result:
        if isinstance(message, AIMessage):
            about = message.response_metadata
            tokens = message.usage_metadata["input_tokens"] if message.usage_metadata else 0
            used = link.usage(about.get("model_name") or about.get("model"), tokens)
    mirror.replied(response.result, used)
