from itertools import groupby

import pytest
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    PIIDetectionError,
    PIIMiddleware,
    SummarizationMiddleware,
    after_agent,
    after_model,
    before_model,
    wrap_model_call,
)
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

import turnfold
from tests.support.frameworks import RULES, chat_model, langchain_agent
from tests.support.standin import PLAIN_TEXT, Call, Reply, StandIn
from turnfold.errors import WrongUser
from turnfold.integrations.langchain import TurnfoldMiddleware
from turnfold.integrations.langchain_messages import recorded, restored
from turnfold.integrations.mirror import Shown


def page(number):
    return Call("read_page", {"number": number})


def says(text):
    return {"messages": [("user", text)]}


def thread(name):
    return {"configurable": {"thread_id": name}}


def contents(name):
    return [message.content for message in turnfold.open(name).messages]


def test_a_sync_agent_is_fitted_and_guarded_and_its_state_stays_whole(book):
    script = [Reply(calls=[page(min(n, 9))], thinking=f"Step {n}.") for n in range(16)]
    with StandIn(script, window=2_500) as provider:
        middleware = [TurnfoldMiddleware("c", budget=20_000)]
        agent = langchain_agent(provider, middleware, book.tool, responses=True)
        messages = agent.invoke(says("Go."))["messages"]
    assert [refusal[:8] for refusal in provider.refusals] == ["Too long"]
    assert len(messages) == 34 and messages[2].text.count("\n") == 23
    assert book.read.count(9) < 6 and messages[-2].status == "error"


def test_each_thread_is_a_conversation_that_a_checkpointer_resumes(book, tmp_path):
    middleware = [TurnfoldMiddleware()]
    with StandIn(["One.", "Two.", "Three."]) as provider:
        for name, text in [("a", "First."), ("b", "Second."), ("a", "Third.")]:
            with SqliteSaver.from_conn_string(str(tmp_path / "graph.db")) as saver:
                agent = langchain_agent(provider, middleware, book.tool, checkpointer=saver)
                agent.invoke(says(text), thread(name))
    assert contents("a") == [RULES, "First.", "One.", "Third.", "Three."]
    assert contents("b") == [RULES, "Second.", "Two."]


def test_runs_without_a_name_or_a_thread_share_nothing():
    with StandIn() as provider:
        agent = langchain_agent(provider, [TurnfoldMiddleware()])
        agent.invoke(says("Mine."))
        agent.invoke(says("Yours."))
    assert "Mine." not in provider.requests[1].text
    assert len(turnfold.conversations()) == 2


def test_an_agent_inside_a_tool_does_not_disturb_the_threads_conversation():
    def ask(question: str) -> str:
        """Ask a colleague."""
        return inner.invoke(says(question))["messages"][-1].text

    with StandIn([Call("ask", {"question": "Why?"}), "Because.", "Done."]) as provider:
        inner = langchain_agent(provider, [TurnfoldMiddleware()])
        langchain_agent(provider, [TurnfoldMiddleware()], ask).invoke(says("Go."), thread("a"))
    assert "Go." not in provider.requests[1].text
    assert contents("a") == [RULES, "Go.", "", "Because.", "Done."]
    assert turnfold.conversations() == ["a"]


def test_a_subagent_has_its_own_budget_and_none_of_its_parents_pins(book):
    def ask(question: str) -> str:
        """Ask a colleague."""
        return inner.invoke(says(question))["messages"][-1].text

    turnfold.open("a").pin("Never restock item 9.")
    with StandIn([Call("ask", {"question": "Why?"}, "c1"), *map(page, range(9))]) as provider:
        inner = langchain_agent(provider, [TurnfoldMiddleware(budget=2_000)], book.tool)
        langchain_agent(provider, [TurnfoldMiddleware()], ask).invoke(says("Go."), thread("a"))
    first, *inside, last = provider.requests
    assert all(r.tokens <= 2_000 and "restock" not in r.text for r in inside)
    assert "restock" in first.text and "restock" in last.text
    timeline = turnfold.open("a").contexts.get_full_context()
    assert [name for name, _ in groupby(m.context for m in timeline)] == ["main", "ask c1", "main"]


@pytest.mark.parametrize("saves", [False, True])
def test_the_nodes_of_a_graph_keep_one_conversation_across_turns(saves):
    with StandIn(["One.", "Two.", "Three.", "Four."]) as provider:
        graph = StateGraph(MessagesState).add_edge(START, "first").add_edge("first", "second")
        for name in ("first", "second"):
            graph.add_node(name, langchain_agent(provider, [TurnfoldMiddleware()]))
        team = graph.compile(InMemorySaver() if saves else None)
        team.invoke(says("Go."), thread("a"))
        turnfold.open("a").pin("Never restock item 9.")
        team.invoke(says("More."), thread("a"))
    assert turnfold.conversations() == ["a"]
    assert turnfold.open("a").contexts.get_context_names() == ["main", "agent second"]
    assert "One." in provider.requests[2].text
    assert all("restock" in request.text for request in provider.requests[2:])


def test_a_caller_who_passes_the_history_back_keeps_one_conversation():
    with StandIn() as provider:
        agent, messages = langchain_agent(provider, [TurnfoldMiddleware()]), []
        for text in ("First.", "Second.", "Third."):
            messages = agent.invoke({"messages": [*messages, ("user", text)]})["messages"]
    assert len(turnfold.conversations()) == 1


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("hook", [after_model, after_agent])
def test_a_run_with_only_new_input_follows_the_reply_as_middleware_left_it(hook, is_first):
    @hook
    def hide(state, runtime):
        return {"messages": [AIMessage("[hidden]", id=state["messages"][-1].id)]}

    ours = TurnfoldMiddleware()
    with StandIn(["The code is 7391."]) as provider:
        agent = langchain_agent(provider, [hide, ours] if is_first else [ours, hide])
        agent.invoke(says("Go."), thread("a"))
        agent.invoke(says("More."), thread("a"))
    assert [t["content"] for t in provider.requests[1].turns[1:]] == ["Go.", "[hidden]", "More."]


def test_a_reply_that_a_guardrail_raised_on_is_not_followed():
    block = PIIMiddleware("email", strategy="block", apply_to_output=True)
    with StandIn(["Write to kim@example.com"]) as provider:
        agent = langchain_agent(provider, [block, TurnfoldMiddleware()])
        with pytest.raises(PIIDetectionError):
            agent.invoke(says("Go."), thread("a"))
        agent.invoke(says("More."), thread("a"))
    assert [turn["content"] for turn in provider.requests[1].turns[1:]] == ["Go.", "More."]


def test_what_the_framework_summarised_can_still_be_searched():
    script = ["One.", "Two.", "They spoke.", Call("turnfold_search", {"query": "vault"})]
    with StandIn(script) as provider:
        options = {"trigger": ("messages", 5), "keep": ("messages", 2)}
        middleware = [
            SummarizationMiddleware(chat_model(provider), **options),
            TurnfoldMiddleware(),
        ]
        agent = langchain_agent(provider, middleware, checkpointer=InMemorySaver())
        for text in ("The vault code is 7391.", "Thanks.", "More."):
            agent.invoke(says(text), thread("a"))
    assert "7391" not in provider.requests[3].text
    assert "7391" in provider.requests[-1].results[0]


def test_a_node_that_is_resumed_keeps_its_context(book):
    middleware = [HumanInTheLoopMiddleware({"read_page": True}), TurnfoldMiddleware()]
    with StandIn([page(1)]) as provider:
        graph = StateGraph(MessagesState).add_edge(START, "reader")
        graph.add_node("reader", langchain_agent(provider, middleware, book.tool))
        (team := graph.compile(InMemorySaver())).invoke(says("Go."), thread("a"))
        team.invoke(Command(resume={"decisions": [{"type": "approve"}]}), thread("a"))
    assert turnfold.open("a").contexts.get_context_names() == ["main"]
    assert contents("a")[-1] == PLAIN_TEXT


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_line_that_middleware_adds_takes_room_and_lifts_no_block(is_kept, book):
    line = "These files are open: " + "a.py " * 200

    @wrap_model_call
    def add(request, handler):
        return handler(request.override(messages=[*request.messages, HumanMessage(line)]))

    @before_model
    def keep(state, runtime):
        return {"messages": [HumanMessage(line)]}

    with StandIn([page(min(n, 6)) for n in range(14)], window=3_000) as provider:
        middleware = [keep if is_kept else add, TurnfoldMiddleware("c", budget=3_000)]
        langchain_agent(provider, middleware, book.tool).invoke(says("Go."))
    assert not provider.refusals and book.read.count(6) < 5
    assert (line in contents("c")) == is_kept


def test_the_user_and_the_project_are_chosen_for_each_run():
    chosen = {"user": lambda run: run.context["user"], "project": lambda run: "shop"}
    with StandIn() as provider:
        agent = langchain_agent(provider, [TurnfoldMiddleware(**chosen, memory=True)])
        for name, user in [("a", "ann"), ("b", "bob"), ("c", None)]:
            agent.invoke(says("Go."), thread(name), context={"user": user})
        for user in ("bob", None):
            with pytest.raises(WrongUser):
                agent.invoke(says("Go."), thread("a"), context={"user": user})
        turnfold.delete_user("ann")
        agent.invoke(says("Again."), thread("a"), context={"user": "bob"})
    assert turnfold.conversations(user="bob", project="shop") == ["a", "b"]
    assert "Go." not in provider.requests[-1].text


def test_a_thread_stays_in_its_project():
    with StandIn() as provider:
        shop, bank = (langchain_agent(provider, [TurnfoldMiddleware(project=p)]) for p in "sb")
        shop.invoke(says("A secret."), thread("a"))
        with pytest.raises(WrongUser):
            bank.invoke(says("Go."), thread("a"))
    assert turnfold.conversations(project="s") == ["a"] and len(provider.requests) == 1


def test_a_name_is_its_first_threads_and_an_open_conversation_refuses_a_second():
    with StandIn(["One.", "Two.", "Three."]) as provider:
        for name in "aba":
            langchain_agent(provider, [TurnfoldMiddleware("c")]).invoke(says(name), thread(name))
        agent = langchain_agent(provider, [TurnfoldMiddleware(turnfold.open("c"))])
        with pytest.raises(turnfold.InvalidInput, match="another thread"):
            agent.invoke(says("Go."), thread("b"))
    assert contents("c") == [RULES, "a", "One.", "a", "Three."]
    assert contents("c/b") == [RULES, "b", "Two."]


def test_a_caller_may_send_the_whole_history_again_as_plain_data():
    history = [("user", "First."), ("assistant", "One."), ("user", "Second.")]
    with StandIn(["One.", "Two."]) as provider:
        agent = langchain_agent(provider, [TurnfoldMiddleware("c")])
        agent.invoke({"messages": history[:1]})
        agent.invoke({"messages": history})
    assert contents("c") == [RULES, "First.", "One.", "Second.", "Two."]


def test_an_interrupted_call_runs_once_it_is_approved(book):
    middleware = [TurnfoldMiddleware(), HumanInTheLoopMiddleware({"read_page": True})]
    with StandIn([page(1)]) as provider, SqliteSaver.from_conn_string(":memory:") as saver:
        agent = langchain_agent(provider, middleware, book.tool, checkpointer=saver)
        assert agent.invoke(says("Go."), thread("a"))["__interrupt__"]
        agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), thread("a"))
    assert (book.read, contents("a")[-1], len(contents("a"))) == ([1], PLAIN_TEXT, 5)


def test_a_result_that_ends_the_run_is_recorded(book):
    with StandIn([page(1)]) as provider:
        direct = tool(book.tool, return_direct=True)
        langchain_agent(provider, [TurnfoldMiddleware("c")], direct).invoke(says("Go."))
    assert contents("c")[-1].startswith("Page 1")


@pytest.mark.parametrize(
    "message",
    [
        HumanMessage("Hi.", name="ada", id="1"),
        HumanMessage(
            [
                {"type": "text", "text": "Listen.", "cache_control": {"type": "ephemeral"}},
                {"type": "audio", "base64": "AAAA", "mime_type": "audio/wav"},
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
            ]
        ),
        AIMessage(
            [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "new", "x": 1}],
            tool_calls=[{"id": "c1", "name": "f", "args": {"a": [1]}}],
            response_metadata={"model_provider": "anthropic"},
        ),
        AIMessage("", invalid_tool_calls=[{"id": "c1", "name": "f", "args": "{", "error": None}]),
        ToolMessage("Failed.", tool_call_id="c1", status="error"),
    ],
)
def test_a_message_comes_back_as_it_went_in(message):
    conversation = turnfold.open(store=":memory:")
    assert restored(Shown(None, conversation.append(recorded(message)), [])) == message
    assert "turnfold_native" not in str(conversation.prompt().to_anthropic())
