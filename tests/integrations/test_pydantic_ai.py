import asyncio

import pytest
from pydantic import BaseModel
from pydantic_ai import BinaryContent, ModelRetry
from pydantic_ai import messages as ai

import turnfold
from tests.support.frameworks import RULES, pydantic_agent
from tests.support.standin import Call, Reply, StandIn
from tests.support.validators import extends
from turnfold.integrations.mirror import Mirror, Run
from turnfold.integrations.pydantic_ai import TurnfoldCapability
from turnfold.integrations.pydantic_ai_messages import pieces, recorded, restored


def page(number):
    return Call("read_page", {"number": number})


def fitted(run, history):
    return restored(run.fitted("", pieces(history), pieces(history), [])[1], history)


def contents(name):
    return [message.content for message in turnfold.open(name).messages]


@pytest.mark.parametrize("api", ["openai", "responses", "anthropic"])
def test_thinking_obeys_each_providers_rules_and_the_history_is_left_alone(api, book):
    script = [Reply(calls=[page(n)], thinking=f"Next is {n}.") for n in range(14)]
    with StandIn(script, window=3_000) as provider:
        agent = pydantic_agent(
            provider, [TurnfoldCapability("c", budget=3_000)], book.tool, api=api
        )
        history = asyncio.run(agent.run("Go.")).all_messages()
    assert not provider.refusals
    assert b"Next is 0." in provider.requests[1].raw or api == "responses"
    assert "[turnfold thread]" in provider.requests[-1].text
    assert len(history) == 30 and "[turnfold" not in str(history)


def test_a_history_that_is_passed_back_is_not_recorded_again():
    async def three_runs(agent):
        await agent.run("First.")
        second = await agent.run("Second.")
        stored = ai.ModelMessagesTypeAdapter.validate_json(second.all_messages_json())
        await agent.run("Third.", message_history=stored, capabilities=[])

    with StandIn(["One.", "Two.", "Three."]) as provider:
        options = {"instructions": None, "system_prompt": RULES}
        asyncio.run(three_runs(pydantic_agent(provider, [TurnfoldCapability("c")], **options)))
    assert contents("c") == [RULES, "First.", "One.", "Second.", "Two.", "Third.", "Three."]
    assert extends(provider.requests[2].body, provider.requests[1].body)


def test_without_a_name_each_conversation_id_has_its_own_history():
    async def runs(agent):
        for name, text in [("a", "First."), ("b", "Second."), ("a", "Third."), (None, "Fourth.")]:
            await agent.run(text, conversation_id=name)

    with StandIn(["One.", "Two.", "Three."]) as provider:
        asyncio.run(runs(pydantic_agent(provider, [TurnfoldCapability()])))
    assert contents("a") == [RULES, "First.", "One.", "Third.", "Three."]
    assert len(provider.requests[-1].turns) == 2


def test_the_user_is_chosen_for_each_run_and_a_delegate_is_a_context():
    async def ask(question: str) -> str:
        return (await inner.run(question)).output

    with StandIn([Call("ask", {"question": "Why?"}, "c1"), "Because."]) as provider:
        inner = pydantic_agent(provider, [TurnfoldCapability()])
        agent = pydantic_agent(provider, [TurnfoldCapability(user=lambda ctx: ctx.deps)], ask)
        asyncio.run(agent.run("Go.", deps="ann", conversation_id="a"))
    assert turnfold.conversations() == turnfold.conversations(user="ann") == ["a"]
    delegate = turnfold.open("a").contexts.get_context("ask c1")
    assert [message.content for message in delegate.messages] == [RULES, "Why?", "Because."]


def test_a_named_capability_that_is_given_to_each_run_keeps_one_conversation():
    async def runs(agent):
        for text in ("First.", "Second."):
            await agent.run(text, capabilities=[TurnfoldCapability("c")])

    with StandIn(["One.", "Two."]) as provider:
        asyncio.run(runs(pydantic_agent(provider, [])))
    assert contents("c") == [RULES, "First.", "One.", "Second.", "Two."]


def test_a_run_searches_only_its_own_history_when_another_came_between():
    mirror = Mirror(turnfold.open(store=":memory:"))
    runs = {text: Run(mirror, recorded) for text in ("My code is 1111.", "My code is 2222.")}
    for text, run in runs.items():
        run.refusal("turnfold_search", {}, [ai.UserPromptPart(text)])
    found, _ = runs["My code is 1111."].answer("c1", "turnfold_search", {"query": "code"})
    assert "1111" in found and "2222" not in found


def test_a_screenshot_is_not_the_user_speaking():
    shots = []

    def shoot():
        shots.append(ai.ImageUrl("https://example.com/a.png"))
        return ai.ToolReturn("Taken.", content=shots[-1:])

    with StandIn([Call("shoot")] * 8) as provider:
        asyncio.run(pydantic_agent(provider, [TurnfoldCapability()], shoot).run("Look."))
    assert len(shots) < 5


def test_retries_and_structured_output_work_and_are_recorded():
    class Stock(BaseModel):
        items: int

    def read_page(number: int) -> str:
        raise ModelRetry("Try another.")

    with StandIn([page(1), Call("final_result", {"items": 3})]) as provider:
        agent = pydantic_agent(provider, [TurnfoldCapability("c")], read_page, output_type=Stock)
        assert asyncio.run(agent.run("Go.")).output == Stock(items=3)
    assert "Try another." in provider.requests[1].results[0]
    conversation = turnfold.open("c")
    assert [m.is_error for m in conversation.messages if m.role == "tool"] == [True, False]
    assert not conversation.pending_calls


def test_a_notice_that_joins_a_question_leaves_its_attachments_as_they_are():
    asked = ["Watch.", ai.VideoUrl("https://example.com/v.mp4")]
    history = [ai.ModelRequest([ai.UserPromptPart("Hello.")])]
    run = Run(Mirror(turnfold.open(store=":memory:")), recorded)
    fitted(run, history)
    run.mirror.context.pin("Be brief.")
    history += [ai.ModelResponse([ai.TextPart("Hi.")]), ai.ModelRequest([ai.UserPromptPart(asked)])]
    *same, notice = fitted(run, history)[-1].parts[0].content
    assert same == asked and "Be brief." in notice


def test_media_and_steering_parts_come_back_in_place_and_steering_outlives_a_fold():
    reveal = ai.ToolAvailabilityDeltaPart(tools_added=["g"])
    sound = BinaryContent(b"\xff\x00", media_type="audio/wav")
    history = [
        ai.ModelRequest([ai.UserPromptPart(["Listen.", sound, ai.CachePoint()])]),
        ai.ModelResponse([ai.ToolCallPart("f", {"a": 1}, "c1", provider_details={"sign": "s"})]),
        ai.ModelRequest([ai.ToolReturnPart("f", {"rows": [1]}, "c1"), reveal]),
    ]
    run = Run(Mirror(turnfold.open(store=":memory:", budget=6_000)), recorded)
    assert fitted(run, history) == history
    for n in range(20):
        history.append(ai.ModelResponse([ai.TextPart(f"word{n} " * 300)]))
        history.append(ai.ModelRequest([ai.UserPromptPart("More.\ud800")]))
    folded = fitted(run, history)
    assert len(folded) < len(history) and reveal in pieces(folded)
