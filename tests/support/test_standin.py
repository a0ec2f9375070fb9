"""The judges are judged: they pass what the real clients do, and refuse each broken rule."""

import anthropic
import openai
import pytest

from tests.support.standin import Call, Reply, StandIn
from tests.support.validators import CHECKS, extends

HI = {"role": "user", "content": "Hi"}
REPLY = Reply("Let me look.", [Call("read", {"path": "a.py"})], thinking="Read it first.")
CHAT_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CHAT_RESULT = {"role": "tool", "tool_call_id": "a", "content": "ok"}
CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "ok"}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "ok"}


def user(*content):
    return {"role": "user", "content": list(content)}


def calling(*calls):
    return {"role": "assistant", "content": "x", "tool_calls": list(calls)}


@pytest.mark.parametrize(
    ("format", "turns", "rule"),
    [
        ("openai", [HI, calling(CHAT_CALL)], "needs a result"),
        ("openai", [HI, calling(CHAT_CALL), HI, CHAT_RESULT], "needs a result"),
        ("openai", [HI, calling(CHAT_CALL), CHAT_RESULT, CHAT_RESULT], "once"),
        ("openai", [HI, calling()], "No empty tool_calls"),
        ("openai", [HI, calling({**CHAT_CALL, "id": "a.b"})], "safe characters"),
        ("openai", [HI, {"role": "system", "content": "x"}], "One system message"),
        ("openai", [{"role": "user", "content": "\ud800"}], "UTF-8"),
        ("responses", [HI, CALL, HI, OUTPUT], "needs an output"),
        ("responses", [HI, OUTPUT], "follow its call"),
        ("responses", [{"type": "reasoning", "summary": []}, HI], "item that followed"),
        ("anthropic", [HI, HI], "merged"),
        ("anthropic", [HI, USE], "must not end"),
        ("anthropic", [HI, USE, user({"type": "text", "text": "x"}, RESULT)], "come first"),
        ("anthropic", [HI, USE, user(RESULT), USE, user(RESULT)], "unique"),
        ("anthropic", [user({"type": "text", "text": " "})], "blank"),
    ],
)
def test_a_broken_rule_is_named(format, turns, rule):
    with pytest.raises(AssertionError, match=rule):
        CHECKS[format]({"input" if format == "responses" else "messages": turns, "model": "qwen"})


def test_only_a_longer_request_with_the_same_start_extends_another():
    marked = user({"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}})
    assert extends({"messages": [HI, USE]}, {"messages": [marked]})
    assert not extends({"messages": [HI]}, {"messages": [HI, USE]})
    assert not extends({"messages": [HI, USE], "system": "x"}, {"messages": [HI]})


def test_the_openai_client_reads_the_same_reply_streamed_and_not():
    with StandIn(lambda _: REPLY) as provider:
        client = provider.openai()
        with client.chat.completions.stream(model="m", messages=[HI]) as stream:
            streamed = stream.get_final_completion()
        for reply in (streamed, client.chat.completions.create(model="m", messages=[HI])):
            assert reply.choices[0].message.content == "Let me look."
            assert reply.choices[0].message.tool_calls[0].function.arguments == '{"path": "a.py"}'
        with client.responses.stream(model="m", input="Hi") as stream:
            streamed = stream.get_final_response()
        for reply in (streamed, client.responses.create(model="m", input="Hi")):
            assert [item.type for item in reply.output] == ["reasoning", "message", "function_call"]
        with pytest.raises(openai.BadRequestError, match="needs its reasoning"):
            client.responses.create(model="m", input=[HI, reply.output[1], HI])


def test_thinking_is_bound_to_what_came_before_and_may_be_dropped_only_from_the_start():
    with StandIn(lambda _: REPLY) as provider:
        client, turns = provider.anthropic().messages, [HI]
        for _ in range(3):
            with client.stream(model="m", max_tokens=9, messages=turns) as stream:
                content = stream.get_final_message().content
            result = {**RESULT, "tool_use_id": content[-1].id}
            turns += [{"role": "assistant", "content": content}, user(result)]

        def without_thinking(at):
            return [
                *turns[:at],
                {**turns[at], "content": turns[at]["content"][1:]},
                *turns[at + 1 :],
            ]

        client.create(model="m", max_tokens=9, messages=without_thinking(1))
        for change in ({"messages": without_thinking(3)}, {"messages": turns, "system": "New"}):
            with pytest.raises(anthropic.BadRequestError, match="bound to a different"):
                client.create(model="m", max_tokens=9, **change)


def test_a_request_beyond_the_window_is_refused():
    with StandIn(window=10) as provider, pytest.raises(openai.BadRequestError) as refused:
        provider.openai().responses.create(model="m", input="word " * 20)
    assert refused.value.code == "context_length_exceeded"
