"""The proxy answers recall and search itself, and the client sees one ordinary reply."""

import pytest

import turnfold
from tests.support.agents import TOOLS, every_format, streamed_and_not
from tests.support.standin import Call, Failure, Reply
from tests.support.validators import extends
from turnfold.server.proxy.call import MOST_OWN_ROUNDS

SEARCH = Call("turnfold_search", {"query": "heron"})
HI = [{"role": "user", "content": "Hi"}]


@every_format
@streamed_and_not
def test_rounds_become_one_reply_with_the_last_usage_and_prompts_only_grow(proxied, format, stream):
    proxy = proxied(
        [
            Reply("Looking.", [SEARCH], thinking="Search first."),
            Reply("Found.", [SEARCH, Call("read", {"path": "a"})], thinking="Now both."),
            Reply("Done.", thinking="Enough."),
        ]
    )
    agent = proxy.agent(format, stream=stream)

    heard = agent.say("Find the heron.")
    first, second = proxy.provider.requests
    assert heard.text.replace("\n", "") == "Looking.Found."
    assert [call[1:] for call in heard.calls] == [("read", {"path": "a"})]
    assert heard.tokens[0] == second.tokens
    if not (stream and format == "anthropic"):  # whose helper keeps only the fields that it knows
        assert heard.response.usage.hidden_rounds["input"] == first.tokens
    totals = agent.headers.get("x-turnfold-hidden-usage", "")
    assert stream or totals.startswith(f"rounds=1, input={first.tokens}, output=")
    assert "turnfold" not in heard.response.model_dump_json(warnings=False)
    assert first.tools == ["read", "turnfold_recall", "turnfold_search"]

    agent.answer(heard.calls, lambda _: "the file")
    assert agent.ask().text == "Done."
    assert extends(proxy.sent.body, second.body)
    assert ["heron" in result for result in proxy.sent.results] == [True, True, False]
    (name,) = turnfold.conversations(proxy.store)
    billed = turnfold.open(name, store=proxy.store).usage
    assert billed.input_tokens == sum(request.tokens for request in proxy.provider.requests)


@every_format
@streamed_and_not
def test_a_model_that_never_stops_searching_is_cut_off(proxied, format, stream):
    proxy = proxied(lambda request: Call("turnfold_search", {"query": str(request.tokens)}))

    heard = proxy.agent(format, stream=stream).say("Hi")

    assert not heard.calls
    assert len(proxy.provider.requests) == MOST_OWN_ROUNDS + 1
    assert proxy.sent.tools == ["read"]
    said = heard.response.model_dump_json(warnings=False)
    assert '_reason":"tool_' not in said


def test_a_client_with_a_tool_of_the_same_name_answers_it_itself(proxied):
    proxy = proxied([SEARCH, "Done."])
    agent = proxy.agent()
    agent.tools = [{"type": "function", "function": {"name": "turnfold_search"}}]

    assert agent.work("Hi", lambda _: "the client's own answer").text == "Done."
    assert proxy.sent.results == ["the client's own answer"]


def test_a_request_for_several_choices_is_offered_no_tools(proxied):
    proxy = proxied()
    proxy.post("openai", HI, n=2, tools=TOOLS["openai"])
    assert proxy.sent.tools == ["read"]


@pytest.mark.parametrize(
    "words",
    [
        "registry.ollama.ai/library/gemma3:1b does not support tools",
        "json mode cannot be combined with tool/function calling",
        "Function calling with a response mime type: 'application/json' is unsupported",
    ],
)
def test_a_model_that_takes_no_tools_is_asked_again_without_them_and_not_offered_them_again(
    proxied, words
):
    refusal = Failure(400, words)
    proxy = proxied(lambda request: refusal if request.tools else "Hello.")

    assert proxy.post("openai", HI).status_code == 200
    assert proxy.post("openai", [{"role": "user", "content": "Other"}]).status_code == 200
    assert [bool(request.tools) for request in proxy.provider.requests] == [True, False, False]


@streamed_and_not
def test_reasoning_that_led_to_a_hidden_call_is_left_out_of_a_copied_history(proxied, stream):
    read = Call("read", {"path": "a"})
    proxy = proxied(
        [
            Reply(calls=[SEARCH], thinking="Search first."),
            Reply(calls=[SEARCH, read], thinking="Now both."),
            Reply(calls=[read], thinking="Once more."),
        ]
    )
    first = proxy.agent("responses", stream=stream)
    first.answer(first.say("Find the heron.").calls, lambda _: "the file")
    first.answer(first.ask().calls, lambda _: "the file again")
    copy = proxy.agent("responses", stream=stream, key="sk-rotated")
    copy.turns = first.turns

    copy.ask()
    before = proxy.sent
    copy.say("Thanks.")

    assert len(proxy.provider.refusals) == 2
    assert extends(proxy.sent.body, before.body)
    assert [item.get("type") for item in before.turns].count("reasoning") == 1


@pytest.mark.parametrize("beside", [False, True])
def test_a_previous_response_id_leads_to_the_last_round_with_our_calls_answered(proxied, beside):
    proxy = proxied([SEARCH, [SEARCH, Call("read")] if beside else "Found."])
    agent = proxy.agent("responses", stream=True)
    seen = agent.say("Find the heron.").response

    agent.client.responses.create(model="gpt-5", previous_response_id=seen.id, input="Go on.")

    assert (seen.id, proxy.sent.body["previous_response_id"]) == ("resp_1", "resp_2")
    assert [item.get("call_id") for item in proxy.sent.turns] == ["call_2_0"] * beside + [None]


@every_format
def test_a_loop_becomes_a_header_and_a_notice(proxied, format):
    proxy = proxied(lambda _: Call("read", {"path": "a"}))
    agent = proxy.agent(format)
    heard = agent.say("Hi")
    assert "x-turnfold-loop" not in agent.headers

    for _ in range(3):
        agent.answer(heard.calls, lambda _: "the same")
        heard = agent.ask()

    assert agent.headers["x-turnfold-loop"] == "block; kind=repetition"
    assert "[turnfold notice]" in proxy.sent.results[-1]
    assert heard.calls
