import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

import turnfold
from tests.support.frameworks import RULES, langchain_agent
from tests.support.standin import PLAIN_TEXT, Call, Reply, StandIn
from turnfold.integrations.langchain import TurnfoldMiddleware
from turnfold.integrations.langchain_messages import recorded, restored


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
    assert len(turnfold.conversations(prefix="a/")) == 1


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
    assert restored(*conversation.extend(recorded(message))) == message
    assert "turnfold_native" not in str(conversation.prompt().to_anthropic())
