"""turnfold as a middleware for LangChain and LangGraph agents."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from turnfold.conversation.context import Context
from turnfold.errors import needs_extra
from turnfold.formats.provider import Usage
from turnfold.integrations.mirror import Run, response_of
from turnfold.integrations.setup import Place, Setup, calling
from turnfold.messages import Json
from turnfold.recent import Recent

with needs_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain.agents.middleware.types import ToolCallRequest
    from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
    from langchain_core.tools import StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.config import get_config
    from langgraph.types import Command

    from turnfold.integrations.langchain_messages import recorded, restored

__all__ = ["TurnfoldMiddleware"]

_Request = ModelRequest[Any]
_Response = ModelResponse[Any]
_Result = ToolMessage | Command[Any]
_MOST_ENDINGS = 4_096


@dataclass(eq=False)
class _Visit:
    """One run of the agent, by itself or as a node of a graph."""

    place: Place
    run: Run
    outer: str
    step: object
    """The step of the outer graph, which may run the same node several times at once."""
    read_state: Callable[[str], Any] | None = None
    has_ended: bool = False


class TurnfoldMiddleware(AgentMiddleware[Any, Any]):
    """Records an agent's messages, fits each request, offers recall, and refuses blocked calls.

    `conversation` is a name or an open conversation. Without one, each `thread_id` has its own.
    `settings` are those of `turnfold.open`. `user` and `project` may be functions of the `Runtime`.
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
        self._setup = Setup(conversation, plan, notes, settings)
        self._visits = WeakKeyDictionary[Any, tuple[threading.Lock, dict[str, _Visit]]]()
        self._endings = Recent[str](_MOST_ENDINGS)
        """The conversations of runs with no thread, by the messages that each run ended with."""
        # They need no function, because `wrap_tool_call` answers them.
        self.tools = [
            StructuredTool(
                name=f["name"], description=f["description"], args_schema=f["parameters"]
            )
            for f in self._setup.functions
        ]

    def before_agent(self, state: Any, runtime: Any) -> None:
        self._visit(state, runtime, starts=True)

    async def abefore_agent(self, state: Any, runtime: Any) -> None:
        await asyncio.to_thread(self.before_agent, state, runtime)

    def wrap_model_call(
        self, request: _Request, handler: Callable[[_Request], _Response]
    ) -> _Response:
        run = self._visit(request.state, request.runtime).run
        for attempt in count(1):
            fitted = _fitted(run, request)
            try:
                response = handler(fitted)
                break
            except Exception as error:
                if not run.should_retry(error, attempt):
                    raise
        _replied(run, response)
        return response

    async def awrap_model_call(
        self, request: _Request, handler: Callable[[_Request], Awaitable[_Response]]
    ) -> _Response:
        run = (await asyncio.to_thread(self._visit, request.state, request.runtime)).run
        for attempt in count(1):
            fitted = await asyncio.to_thread(_fitted, run, request)
            try:
                response = await handler(fitted)
                break
            except Exception as error:
                if not await asyncio.to_thread(run.should_retry, error, attempt):
                    raise
        await asyncio.to_thread(_replied, run, response)
        return response

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _Result]
    ) -> _Result:
        place, answer = self._answer(request)
        with calling(place, request.tool_call["name"], request.tool_call["id"] or ""):
            return answer or handler(request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Result]]
    ) -> _Result:
        place, answer = await asyncio.to_thread(self._answer, request)
        with calling(place, request.tool_call["name"], request.tool_call["id"] or ""):
            return answer or await handler(request)

    def after_agent(self, state: Any, runtime: Any) -> None:
        visit = self._visit(state, runtime)
        visit.run.settle(state["messages"])
        visit.has_ended = True
        ending = _ending(state["messages"])
        if ending and not (visit.place.thread or visit.place.is_subagent):
            self._endings.put(visit.place.name, ending)

    async def aafter_agent(self, state: Any, runtime: Any) -> None:
        await asyncio.to_thread(self.after_agent, state, runtime)

    def _visit(self, state: Any, runtime: Any, starts: bool = False) -> _Visit:
        """LangGraph gives hooks no id of the run, but makes a new stream writer for each."""
        config = get_config()["configurable"]
        outer = config.get("checkpoint_ns", "").rpartition("|")[0]
        lock, visits = self._visits.setdefault(runtime.stream_writer, (threading.Lock(), {}))
        with lock:
            if starts or outer not in visits:
                visits[outer] = self._start(state["messages"], runtime, config, outer, starts)
            return visits[outer]

    def _start(self, given: Any, runtime: Any, config: Json, outer: str, starts: bool) -> _Visit:
        thread = "" if config.get("thread_id") is None else str(config["thread_id"])
        nodes = [each.partition(":")[0] for each in outer.split("|") if each]
        known = "" if thread else self._endings.pop(_ending(given)) or ""
        place = self._setup.place(thread, "/".join(nodes), runtime, known)
        step = list(config.get("checkpoint_map", {}).values())[: len(nodes)]
        with place.mirror.lock:
            last: _Visit | None = place.mirror.latest
            if is_twin := bool(last and step and last.step == step and last.outer != outer):
                twin = self._setup.beside(place.name, place.mirror, f"agent {outer[-300:]}")
                place = replace(place, mirror=twin)
            visit = place.mirror.latest = _Visit(place, Run(place.mirror, recorded), outer, step)
        # With a checkpointer, the graph's state is the whole history.
        stands_alone = config.get("__pregel_checkpointer") or place.is_subagent or is_twin
        if starts and not stands_alone and "tools" not in nodes:
            if last and last.read_state and last.run.is_current:
                # Middleware that is listed before ours has the last word, after ours has run.
                # A reply that ended its run in an error, such as a guardrail's, was never given.
                last.run.settle(last.read_state("messages"), failed=not last.has_ended)
            visit.read_state = config.get("__pregel_read")
            visit.run.follow(given)
        return visit

    def _answer(self, request: ToolCallRequest) -> tuple[Place, ToolMessage | None]:
        """With the result of a call that is not the agent's to run."""
        visit, call = self._visit(request.state, request.runtime), request.tool_call
        text = visit.run.refusal(call["name"], call["args"], request.state["messages"])
        failed = True
        if not text:
            if all(tool.name != call["name"] for tool in self.tools):
                return visit.place, None
            text, failed = visit.run.answer(call["id"] or "", call["name"], call["args"])
        status = "error" if failed else "success"
        answer = ToolMessage(text, tool_call_id=call["id"], name=call["name"], status=status)
        return visit.place, answer


def _ending(messages: Sequence[Any]) -> int:
    """Stands for the messages up to the last reply, whose ids no other history has."""
    replies = [place for place, m in enumerate(messages, 1) if isinstance(m, AIMessage)]
    return hash(tuple((m.id, m.text) for m in messages[: replies[-1]])) if replies else 0


def _fitted(run: Run, request: _Request) -> _Request:
    own = request.system_message.text if request.system_message else ""
    rules, shown = run.fitted(own, request.state["messages"], request.messages, _schemas(request))
    messages = list(map(restored, shown))
    return request.override(
        messages=[SystemMessage(rules), *messages] if rules != own else messages
    )


def _schemas(request: _Request) -> list[Json]:
    output = request.response_format
    schemas = [t if isinstance(t, dict) else convert_to_openai_tool(t) for t in request.tools]
    specs = getattr(output, "schema_specs", None) or [getattr(output, "schema_spec", None)]
    schemas += [{"name": s.name, "parameters": s.json_schema} for s in specs if s]
    # A provider's built-in tool may have neither of these. It only has to be counted.
    return [
        schema if schema.keys() & {"type", "name", "function"} else {"type": "other", **schema}
        for schema in schemas
    ]


def _replied(run: Run, response: _Response) -> None:
    reported = None
    for message in response.result:
        if isinstance(message, AIMessage):
            about, used = message.response_metadata, dict[str, Any](message.usage_metadata or {})
            cache = used.get("input_token_details", {})
            for_long = cache.get("ephemeral_1h_input_tokens") or 0
            for_short = cache.get("ephemeral_5m_input_tokens") or 0
            usage = Usage(
                used.get("input_tokens", 0),
                used.get("output_tokens", 0),
                cache.get("cache_read") or 0,
                cache.get("cache_creation") or for_short + for_long,
                for_long,
            )
            reported = response_of(about.get("model_name") or about.get("model"), usage)
    run.replied(response.result, reported)
