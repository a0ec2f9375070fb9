import asyncio

import agents
import pytest
from agents import RunConfig, Runner
from agents.extensions.handoff_filters import remove_all_tools
from agents.mcp import MCPServer
from agents.run import CallModelData, ModelInputData
from mcp import types

from tests.support.frameworks import RULES, agents_agent
from tests.support.standin import PLAIN_TEXT, Call, Reply, StandIn
from turnfold.integrations.openai_agents import TurnfoldSession


def page(number):
    return Call("read_page", {"number": number})


@pytest.fixture
def run():
    with asyncio.Runner() as loop:
        yield lambda *given, **options: loop.run(Runner.run(*given, **options, max_turns=50))


def test_it_keeps_items_as_the_sdks_own_session_does(store, run):
    items = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi\0"},
        {"role": "user", "content": "Hi\0"},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "function_call", "call_id": "c1", "name": "f", "arguments": "{}", "extra": 1},
        {"type": "function_call_output", "call_id": "c1", "output": "ok"},
    ]

    async def use(session):
        seen = [await session.pop_item(), await session.add_items([])]
        await session.add_items(items)
        seen += [await session.get_items(limit) for limit in (None, 0, 2, 99)]
        seen += [await session.pop_item() for _ in range(7)]
        await session.add_items(items)
        seen += [await session.get_items(), await session.clear_session()]
        await session.add_items(items[1:2])
        return [*seen, await session.get_items()]

    ours = TurnfoldSession("c", store=store)
    assert isinstance(ours, agents.Session)
    assert asyncio.run(use(ours)) == asyncio.run(use(agents.SQLiteSession("c")))
    with StandIn() as provider:
        run(**ours.attach(agents_agent(provider, instructions=None)), input="Go.")
    assert [item["content"] for item in provider.requests[0].turns] == ["Hi\ufffd", "Go."]


@pytest.mark.parametrize("own_session", [False, True])
def test_the_filter_fits_prompts_beside_either_session(own_session, book, run):
    ours = TurnfoldSession("c", budget=2_500)
    session = ours if own_session else agents.SQLiteSession("c")
    script = [Reply(calls=[page(n)], thinking=f"Next is {n}.") for n in range(12)]
    with StandIn(script, window=2_500) as provider:
        config = RunConfig(call_model_input_filter=ours.filter)
        run(agents_agent(provider, book.tool), "Go.", session=session, run_config=config)
    assert not provider.refusals
    assert provider.requests[-1].body["instructions"] == RULES
    assert sum(message.role == "tool" for message in ours.conversation.messages) == 12
    assert ours.conversation.prompt_count == 13


@pytest.mark.parametrize("limit", [None, 3])
def test_a_chat_model_gets_its_words_and_reasoning_back_whole_or_clipped(limit, book, run):
    session = TurnfoldSession("c", budget=2_500)
    steps = [Reply(f"Now {n}.", [page(n)], thinking=f"Next is {n}.") for n in range(10)]
    with StandIn([*steps[:2], "Long. " * 3_000, *steps[2:]], window=2_500) as provider:
        agent = agents_agent(provider, book.tool, chat=True)
        config = RunConfig(session_settings=agents.SessionSettings(limit=limit))
        run(**session.attach(agent), input="Go.")
        assert run(**session.attach(agent, config), input="More.").final_output == PLAIN_TEXT
    assert not provider.refusals
    assert "Long. " in provider.requests[3].text
    assert provider.requests[-1].turns[-2]["content"] == "Now 9."


def test_signed_thinking_from_litellm_goes_back_until_a_fold():
    session, agent = TurnfoldSession("c"), agents.Agent("Reader")
    signed = {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]}
    thought = {"type": "reasoning", "id": "__fake_id__", "summary": [], "provider_data": signed}
    items = []

    def thoughts_sent(instructions):
        items.append({"role": "user", "content": "Go."})
        data = CallModelData(ModelInputData(items, instructions), agent, None)
        sent = asyncio.run(session.filter(data)).input
        items.extend([dict(thought), {"role": "assistant", "content": "Gone."}])
        return sum(item.get("type") == "reasoning" for item in sent)

    assert [thoughts_sent(rules) for rules in "AAABB"] == [0, 1, 2, 0, 1]


def test_a_blocked_call_to_an_mcp_server_is_refused():
    class Shelf(MCPServer):
        name, calls = "shelf", 0
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, *_):
            return [types.Tool(name="look", input_schema={"type": "object"})]

        async def call_tool(self, *_, **__):
            self.calls += 1
            return types.CallToolResult(content=[types.TextContent(type="text", text="Empty.")])

    shelf = Shelf()
    with StandIn([Call("look")] * 6) as provider:
        attached = TurnfoldSession("c").attach(agents_agent(provider, mcp_servers=[shelf]))
        asyncio.run(Runner.run(**attached, input="Go."))
    assert shelf.calls == 3
    assert "Not run" in provider.requests[-1].results[-1]


@pytest.mark.filterwarnings("error::turnfold.TruncationWarning")
@pytest.mark.parametrize("filtered", [False, True])
def test_a_handoff_is_equipped_and_what_its_filter_hides_stays_hidden(filtered, book, run):
    session, heard = TurnfoldSession("c"), []

    class Hooks(agents.AgentHooks):
        async def on_start(self, context, agent):
            heard.append("start")

        async def on_llm_end(self, context, agent, response):
            heard.append("reply")

    with StandIn([page(1), Call("transfer_to_clerk"), "One.", "Two."] * 2) as provider:
        clerk = agents_agent(provider, name="clerk", instructions="Be a clerk.", hooks=Hooks())
        target = agents.handoff(clerk, input_filter=remove_all_tools) if filtered else clerk
        reader = agents_agent(provider, book.tool, handoffs=[target])
        clerk.handoffs.append(reader)
        result = run(**session.attach(reader), input="Go.")
        clerks = provider.requests[-1]
        assert ("Page 1" in clerks.text) != filtered
        assert clerks.body["instructions"] == "Be a clerk."
        assert heard == ["start", "reply"]
        run(**session.attach(result.last_agent), input="More.")
        assert provider.requests[-1].tools.count("turnfold_recall") == 1
        theirs = agents.SQLiteSession("c")
        run(run(reader, "Go.", session=theirs).last_agent, "More.", session=theirs)
    assert not provider.refusals
    assert [tool.name for tool in reader.tools] == ["read_page"] and reader.hooks is None
    kinds = [[item.get("type") for item in asyncio.run(s.get_items())] for s in (session, theirs)]
    assert kinds[0] == kinds[1]


def test_a_run_paused_for_approval_resumes_with_another_session_object(book):
    async def paused_and_resumed(agent):
        first = await Runner.run(**TurnfoldSession("c").attach(agent), input="Go.")
        attached = TurnfoldSession("c").attach(agent)
        state = await agents.RunState.from_json(
            attached["starting_agent"], first.to_state().to_json()
        )
        state.approve(state.get_interruptions()[0])
        return await Runner.run(**attached, input=state), await attached["session"].get_items()

    with StandIn([page(1)]) as provider:
        tool = agents.function_tool(book.tool, needs_approval=True)
        result, items = asyncio.run(paused_and_resumed(agents_agent(provider, tool)))
    assert (result.final_output, book.read, provider.refusals) == (PLAIN_TEXT, [1], [])
    kinds = [item.get("role") or item["type"] for item in items]
    assert kinds == ["user", "function_call", "function_call_output", "assistant"]


def test_an_agent_as_a_tool_is_a_context_whose_overflow_stays_its_own(book, run):
    session = TurnfoldSession("c", budget=100_000)
    outer = StandIn([Call("ask", {"input": "Read."}, "c1")])
    with outer, StandIn([page(n) for n in range(9)], window=2_500) as inner:
        clerk = agents_agent(inner, book.tool, chat=True, name="clerk")
        run(**session.attach(agents_agent(outer, clerk.as_tool("ask", "Ask."))), input="Go.")
    assert (len(inner.refusals), book.read) == (1, list(range(9)))
    assert "turnfold_recall" in inner.requests[-1].tools
    assert session.conversation.budget == 100_000
    assert session.conversation.contexts.get_context("ask c1").messages[-1].content == PLAIN_TEXT


def test_a_filtered_request_is_folded_and_has_the_pins(book, run):
    session = TurnfoldSession("c", budget=2_500)
    session.conversation.pin("Never restock item 9.")
    config = RunConfig(session_settings=agents.SessionSettings(limit=0))
    with StandIn(["Hello.", *map(page, range(9))], window=2_500) as provider:
        for text in ("The code is 7391.", "Go."):
            run(**session.attach(agents_agent(provider, book.tool), config), input=text)
    last = provider.requests[-1].text
    assert not provider.refusals and "restock" in last and "The code is" not in last
    assert session.conversation.contexts.get_context("filtered").prompt_count == 10


def test_too_long_is_tried_again_beside_the_agents_own_retries(book, run):
    settings = agents.ModelSettings(retry=agents.ModelRetrySettings(max_retries=1))
    with StandIn([page(n) for n in range(9)], window=2_500) as provider:
        agent = agents_agent(provider, book.tool, model_settings=settings)
        assert run(**TurnfoldSession().attach(agent), input="Go.").final_output == PLAIN_TEXT
    assert len(provider.refusals) == 1


def test_a_reply_that_a_guardrail_blocks_is_not_recorded(run):
    @agents.output_guardrail
    def nothing_passes(context, agent, output):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=True)

    session = TurnfoldSession("c")
    with StandIn(["A secret."]) as provider, pytest.raises(agents.OutputGuardrailTripwireTriggered):
        run(
            **session.attach(agents_agent(provider, output_guardrails=[nothing_passes])),
            input="Go.",
        )
    assert session.conversation.search("Go") and not session.conversation.search("secret")
