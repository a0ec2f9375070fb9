"""What LangChain's and LangGraph's docs teach. Those that ask `QUESTION` have removed the code."""

from contextlib import suppress
from typing import Annotated, TypedDict

from langchain.agents import middleware as mw
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Send
from pydantic import BaseModel

from tests.support.differential import CODE, QUESTION, SECRET, look, looks, redact
from tests.support.frameworks import chat_model, langchain_agent
from tests.support.standin import Call, Failure, Reply
from turnfold.integrations.langchain import TurnfoldMiddleware

THREAD = {"configurable": {"thread_id": "t"}}


def make(stage, *before, after=(), tools=(), saves=True, **options):
    ours = [] if stage.settings is None else [TurnfoldMiddleware(**stage.settings)]
    saver = InMemorySaver() if saves else None
    middleware = [*before, *ours, *after]
    return langchain_agent(stage.provider, middleware, look, *tools, checkpointer=saver, **options)


def told(messages):
    return [(m.type, m.content, getattr(m, "tool_calls", None)) for m in messages]


async def chat(agent, *texts, config=THREAD):
    for text in texts:
        result = await agent.ainvoke({"messages": [("user", text)]}, config)
    return told(result["messages"])


def hiding(**where):
    return mw.PIIMiddleware("code", detector=CODE, **where)


async def turns_with_parallel_calls(stage):
    stage.script = [Reply("Looking.", looks("a", "b"))]
    return await chat(make(stage), "Go.", "More.")


async def reasoning_over_responses(stage):
    stage.script = [Reply(calls=looks("a"), thinking="Hm.")]
    return await chat(make(stage, responses=True), "Go.", "More.")


async def streaming(stage):
    stage.script = [looks("a")]
    events = make(stage).stream({"messages": [("user", "Go.")]}, THREAD, stream_mode="messages")
    return [chunk.content for chunk, _ in events]


async def structured_output_with_a_retry(stage):
    class Stock(BaseModel):
        items: int

    stage.script = [Call("Stock", {"items": n}) for n in ("many", 3, 4)]
    return await chat(make(stage, response_format=ToolStrategy(Stock)), "Count.", "Again.")


async def a_direct_result(stage):
    stage.script = [Call("direct", {"shelf": "a"})]
    return await chat(make(stage, tools=[tool("direct", return_direct=True)(look)]), "Go.", "More.")


async def removing_messages(stage):
    await chat(agent := make(stage), SECRET, "Thanks.", "More.")
    messages = agent.get_state(THREAD).values["messages"]
    agent.update_state(THREAD, {"messages": [RemoveMessage(id=m.id) for m in messages[:-4]]})
    return await chat(agent, QUESTION)


async def editing_a_result(stage):
    stage.script = [looks("vault")]
    await chat(agent := make(stage), "Go.", "Thanks.", "More.")
    result = agent.get_state(THREAD).values["messages"][2]
    agent.update_state(THREAD, {"messages": [result.model_copy(update={"content": "Empty."})]})
    return await chat(agent, QUESTION)


async def a_deleted_thread(stage):
    await chat(agent := make(stage), SECRET, "Thanks.")
    agent.checkpointer.delete_thread("t")
    return await chat(agent, QUESTION)


async def time_travel(stage):
    await chat(agent := make(stage), "Hello.")
    then = agent.get_state(THREAD).config
    await chat(agent, SECRET, "Thanks.")
    return await chat(agent, QUESTION, config=then)


async def replaying_from_before_the_tools(stage):
    stage.script = [looks("a")]
    await chat(agent := make(stage), "Go.", "More.")
    then = next(s for s in agent.get_state_history(THREAD) if s.next == ("tools",))
    return told(agent.invoke(None, then.config)["messages"])


@mw.before_model
def keep_the_last_question(state, runtime):
    start = max(n for n, m in enumerate(state["messages"]) if m.type == "human")
    return {"messages": [RemoveMessage(id=REMOVE_ALL_MESSAGES), *state["messages"][start:]]}


async def trimming_the_state(stage):
    return await chat(make(stage, after=[keep_the_last_question]), SECRET, QUESTION)


async def trimming_a_history_that_the_caller_keeps(stage):
    await chat(agent := make(stage, keep_the_last_question, saves=False), SECRET)
    history = [("user", SECRET), ("assistant", "Noted."), ("user", QUESTION)]
    return told(agent.invoke({"messages": history}, THREAD)["messages"])


async def trimming_each_request(stage):
    @mw.wrap_model_call
    async def trim(request, handler):
        starts = [n for n, m in enumerate(request.messages) if m.type == "human"]
        return await handler(request.override(messages=request.messages[starts[-2:][0] :]))

    return await chat(make(stage, trim), SECRET, "Thanks.", "More.", QUESTION)


async def clearing_old_results(stage):
    stage.script = [looks("vault"), looks("a")]
    edits = [mw.ClearToolUsesEdit(trigger=1, keep=1)]
    return await chat(make(stage, mw.ContextEditingMiddleware(edits=edits)), "Go.", QUESTION)


async def redacting_input_before_ours(stage):
    return await chat(make(stage, hiding()), SECRET, "Thanks.", QUESTION)


async def redacting_output_and_results_after_ours(stage):
    stage.script = [looks("vault"), SECRET]
    theirs = hiding(apply_to_output=True, apply_to_tool_results=True)
    return await chat(make(stage, after=[theirs]), "Go.", "Thanks.", QUESTION)


async def redacting_each_request(stage):
    @mw.wrap_model_call
    async def hide(request, handler):
        hidden = [m.model_copy(update={"content": redact(m.text)}) for m in request.messages]
        return await handler(request.override(messages=hidden))

    stage.script = [SECRET]
    return await chat(make(stage, hide), SECRET, "Thanks.", QUESTION)


@mw.after_agent
def change_the_reply_in_place(state, runtime):
    state["messages"][-1].content = redact(state["messages"][-1].text)


async def a_guardrail_that_changes_the_reply_in_place(stage):
    stage.script = [SECRET]
    agent, messages = make(stage, change_the_reply_in_place, saves=False), []
    for text in ("Go.", "Thanks.", QUESTION):
        messages = (await agent.ainvoke({"messages": [*messages, ("user", text)]}))["messages"]
    return told(messages)


async def summarising(stage):
    model = chat_model(stage.provider)
    theirs = mw.SummarizationMiddleware(model, trigger=("messages", 5), keep=("messages", 2))
    return await chat(make(stage, theirs), "One.", "Two.", "Three.", "Four.")


async def lines_added_to_each_request(stage):
    @mw.wrap_model_call
    async def add(request, handler):
        said, n = request.messages, len(request.messages)
        lines = [HumanMessage(f"Files: {n}"), *said, SystemMessage(f"Step {n}."), HumanMessage("!")]
        return await handler(request.override(messages=lines))

    stage.script = [looks("a"), looks("b")]
    return await chat(make(stage, add, responses=True), "Go.", "More.")


async def examples_added_to_each_request(stage):
    @mw.wrap_model_call
    async def add(request, handler):
        examples = [HumanMessage("Hi."), AIMessage("Ahoy.")]
        return await handler(request.override(messages=[*examples, *request.messages]))

    return await chat(make(stage, add), "Go.", "More.")


async def a_system_prompt_that_changes_and_goes(stage):
    @mw.wrap_model_call
    async def rules(request, handler):
        n = len(request.messages)
        return await handler(
            request.override(system_message=SystemMessage(f"{n}") if n < 4 else None)
        )

    return await chat(make(stage, rules), "One.", "Two.", "Three.")


async def system_messages_in_the_history(stage):
    agent = make(stage, responses=True)
    agent.invoke({"messages": [("system", "Be kind."), ("user", "Go.")]}, THREAD)
    given = {"messages": [("system", "Now be brief."), ("user", "More.")]}
    return told(agent.invoke(given, THREAD)["messages"])


async def a_field_set_on_the_newest_message_only(stage):
    @mw.wrap_model_call
    async def mark(request, handler):
        *older, last = request.messages
        marked = last.model_copy(update={"name": "newest"})
        return await handler(request.override(messages=[*older, marked]))

    return await chat(make(stage, mark), "One.", "Two.")


async def retrying_a_call_on_either_side(stage):
    outcomes = []
    for side in ("before", "after"):
        stage.script = [looks("a"), Failure(), "Done."]
        retry = mw.ModelRetryMiddleware(initial_delay=0, jitter=False)
        agent = make(stage, retry) if side == "before" else make(stage, after=[retry])
        outcomes.append(await chat(agent, "Go.", config={"configurable": {"thread_id": side}}))
    return outcomes


async def retrying_a_run(stage):
    stage.script = [Failure(400)]
    agent = make(stage, saves=False)
    with suppress(Exception):
        await chat(agent, "Go.")
    return await chat(agent, "Go.")


async def resuming_a_failed_run(stage):
    stage.script = [looks("a"), Failure(400)]
    with suppress(Exception):
        await chat(agent := make(stage), "Go.")
    return told(agent.invoke(None, THREAD)["messages"])


async def a_fallback_model(stage):
    stage.script = [Failure(), looks("a")]
    other = chat_model(stage.provider, "other")
    return await chat(make(stage, mw.ModelFallbackMiddleware(other)), "Go.", "More.")


async def approving_editing_and_rejecting(stage):
    stage.script = [looks("a", "b", "c")]
    await chat(agent := make(stage, mw.HumanInTheLoopMiddleware({"look": True})), "Go.")
    edit = {"type": "edit", "edited_action": {"name": "look", "args": {"shelf": "z"}}}
    decisions = [{"type": "approve"}, edit, {"type": "reject", "message": "No."}]
    return told(agent.invoke(Command(resume={"decisions": decisions}), THREAD)["messages"])


async def a_limit_on_tool_calls(stage):
    stage.script = [looks("a"), looks("b")]
    limit = mw.ToolCallLimitMiddleware(run_limit=1, exit_behavior="end")
    return await chat(make(stage, limit), "Go.", "More.")


async def runs_with_no_thread(stage):
    agent = make(stage, saves=False, responses=True)
    opening = [SystemMessage("Be kind."), HumanMessage("Hello.")]
    agent.invoke({"messages": [*opening, HumanMessage(SECRET)]})
    return told(agent.invoke({"messages": [*opening, HumanMessage(QUESTION)]})["messages"])


async def a_second_thread_of_a_named_middleware(stage):
    stage.settings = stage.settings and {**stage.settings, "conversation": "desk"}
    await chat(agent := make(stage, saves=False), SECRET)
    await chat(agent, "Hello.", config={})
    return await chat(agent, QUESTION, config={"configurable": {"thread_id": "other"}})


async def an_agent_as_a_tool(stage):
    async def ask(question: str) -> str:
        """Ask a colleague."""
        return (await inner.ainvoke({"messages": [("user", question)]}))["messages"][-1].text

    inner = make(stage, saves=False)
    stage.script = [Call("ask", {"question": "Why?"}), looks("a"), "Because.", "Done."] * 2
    return await chat(make(stage, tools=[ask]), "Go.", "Again.")


async def agents_as_nodes(stage):
    graph = StateGraph(MessagesState).add_edge(START, "first").add_edge("turn", "second")
    graph.add_node("turn", lambda state: {"messages": [("user", "And you?")]})
    for name in ("first", "second"):
        graph.add_node(name, make(stage, saves=False))
    team = graph.add_edge("first", "turn").compile(InMemorySaver())
    await chat(team, SECRET)
    team.update_state(THREAD, {"messages": [RemoveMessage(id=REMOVE_ALL_MESSAGES)]})
    return await chat(team, QUESTION)


async def one_node_for_each_of_many_tasks(stage):
    class Tasks(TypedDict):
        messages: Annotated[list, lambda old, new: old + new]

    def share_out(state):
        return [Send("worker", {"messages": [("user", task)]}) for task in ("One.", "Two.")]

    graph = StateGraph(Tasks).add_node("worker", make(stage, saves=False))
    team = graph.add_conditional_edges(START, share_out).compile()
    return told(team.invoke({"messages": []}, {**THREAD, "max_concurrency": 1})["messages"])


async def nothing_removed(stage):
    return await chat(make(stage), SECRET, "Thanks.", "More.", QUESTION)
