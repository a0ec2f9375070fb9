"""`record` turns the real SDKs' streams into the reply that would have come whole."""

import asyncio
import contextlib

import anthropic
import httpx2
import ollama
import openai
import pytest

import turnfold
from tests.support.standin import Call, Reply, StandIn
from turnfold.formats.streams import CUT_OFF, Assembler

HI = [{"role": "user", "content": "Hi"}]
CALLS = [Call("read", {"path": "é.py", "lines": [1, 2]}, "a"), Call("list", {}, "b")]
WHOLE = Reply("Let me look at both.", CALLS, thinking="Read, then list.")
APIS = {
    "openai": lambda client: (client.chat.completions, {"messages": HI}),
    "responses": lambda client: (client.responses, {"input": HI}),
    "anthropic": lambda client: (client.messages, {"messages": HI, "max_tokens": 99}),
}
every_format = pytest.mark.parametrize("format", APIS)
raw_and_helper = pytest.mark.parametrize("helper", [False, True], ids=["raw", "helper"])


@pytest.fixture(scope="module")
def provider():
    with StandIn() as provider:
        yield provider


@pytest.fixture
def conversation():
    conversation = turnfold.open("c", store=":memory:")
    conversation.extend(HI)
    return conversation


def opening(client, format, helper):
    api, request = APIS[format](client)
    request |= {"stream_options": {"include_usage": True}} if format == "openai" else {}
    if helper:
        return api.stream(model="m", **request)
    return api.create(model="m", stream=True, **request)


def client_of(provider, format):
    return provider.anthropic() if format == "anthropic" else provider.openai()


def assert_whole(conversation, provider, format):
    api, request = APIS[format](client_of(provider, format))
    expected = turnfold.open("whole", store=":memory:")
    expected.extend([*HI, api.create(model="m", **request)])
    assert [m.text for m in conversation.messages] == [m.text for m in expected.messages]
    assert conversation.messages[-1].response["usage"] == expected.messages[-1].response["usage"]
    assert [call.id for call in conversation.pending_calls] == ["a", "b"]
    for call in conversation.pending_calls:
        conversation.dispatch(call, lambda *_: "ok")
    sent = getattr(conversation.prompt(), f"to_{format}")()
    api.create(model="m", **request | sent)
    assert "Read, then list." in provider.requests[-1].raw.decode()


@every_format
@raw_and_helper
def test_a_stream_is_recorded_as_the_whole_reply(conversation, provider, format, helper):
    provider.script = lambda _: WHOLE
    with opening(client_of(provider, format), format, helper) as stream:
        lengths = [len(conversation.messages) for _ in conversation.record(stream)]
    assert len(lengths) > 10
    assert set(lengths) == {1}
    assert_whole(conversation, provider, format)


@every_format
@raw_and_helper
def test_an_async_stream_is_too(conversation, provider, format, helper):
    provider.script = lambda _: WHOLE
    kind, url = (openai.AsyncOpenAI, provider.openai_url)
    if format == "anthropic":
        kind, url = anthropic.AsyncAnthropic, provider.anthropic_url

    async def listen():
        http = httpx2.AsyncClient(verify=False)
        async with kind(base_url=url, api_key="scripted", http_client=http) as client:
            opened = opening(client, format, helper)
            async with opened if helper else await opened as stream:
                return [chunk async for chunk in conversation.aio.record(stream)]

    assert len(asyncio.run(listen())) > 10
    assert_whole(conversation, provider, format)


@every_format
def test_half_a_reply_from_a_stream_that_broke_is_never_recorded(conversation, provider, format):
    client = client_of(provider, format)
    for fault in ({"cut_after": 6}, {"end_after": 6}):
        provider.script = lambda _, fault=fault: Reply(WHOLE.text, CALLS, **fault)
        with contextlib.suppress(httpx2.HTTPError, openai.APIError, anthropic.APIError):
            list(conversation.record(opening(client, format, False)))
    assert len(conversation.messages) == 1


@every_format
def test_what_was_read_of_an_abandoned_stream_is_recorded_as_cut_off(
    conversation, provider, format
):
    provider.script = lambda _: WHOLE
    for last in ("", "Let me "):  # first before any text, which leaves nothing to record
        with opening(client_of(provider, format), format, False) as stream:
            for piece in (chunks := conversation.record(stream)):
                if last in str(piece):
                    chunks.close()
    assert [m.text for m in conversation.messages[1:]] == [f"Let me \n{CUT_OFF}"]


def test_a_cancelled_reader_leaves_the_same_unless_the_next_call_has_begun(conversation):
    async def stream():
        yield chunk({"content": "Half"})
        asyncio.current_task().cancel()
        await asyncio.sleep(9)

    async def listen():
        return [piece async for piece in conversation.aio.record(stream())]

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(listen())
    next(late := conversation.record([chunk({"content": "Late"})]))
    conversation.prompt()
    late.close()
    assert [m.text for m in conversation.messages[1:]] == [f"Half\n{CUT_OFF}"]


@every_format
def test_a_reply_that_met_its_output_limit_is_whole(conversation, provider, format):
    provider.script = lambda _: Reply("As far as it", truncated=True)
    list(conversation.record(opening(client_of(provider, format), format, False)))
    assert conversation.messages[-1].content == "As far as it"


def chunk(delta, finish=None, index=0):
    return {"choices": [{"index": index, "delta": delta, "finish_reason": finish}]}


def test_calls_that_share_an_index_or_have_none_are_told_apart(conversation):
    def piece(arguments, **fields):
        function = {"arguments": arguments} | ({"name": "read"} if "id" in fields else {})
        return chunk({"role": "assistant", "tool_calls": [{"function": function, **fields}]})

    signed = {"extra_content": {"google": {"thought_signature": "sig"}}}
    chunks = [piece('{"a"', id="a", index=0, **signed), piece(": 1}", id="a", index=0)]
    chunks += [piece("{}", id="b", index=0), piece("{", id="c"), piece("}")]
    list(conversation.record([*chunks, chunk({"content": "other"}, index=1), chunk({}, "stop")]))

    calls = conversation.pending_calls
    assert [(c.id, c.name, c.arguments) for c in calls] == [
        ("a", "read", '{"a": 1}'),
        ("b", "read", "{}"),
        ("c", "read", "{}"),
    ]
    assert calls[0].raw["extra_content"] == signed["extra_content"]
    assert conversation.messages[-1].content == ""


def test_ollamas_chunks_are_joined(conversation):
    call = {"function": {"name": "read", "arguments": {"a": 1}}}
    pieces = [
        {"thinking": "Hm"},
        {"content": "Let "},
        {"content": "me."},
        {"tool_calls": [call]},
        {},
    ]
    chunks = [ollama.ChatResponse(message={"role": "assistant", **p}, done=not p) for p in pieces]
    list(conversation.record(chunks))
    assert conversation.messages[-1].text == 'Hm\nLet me.\nread({"a": 1})'


def test_anthropics_opening_content_citations_and_cut_off_input_are_kept(conversation):
    def delta(index, **fields):
        return {"type": "content_block_delta", "index": index, "delta": fields}

    opened = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "A"}]}
    use = {"type": "tool_use", "id": "a", "name": "read", "input": {}}
    events = [
        {"type": "message_start", "message": opened},
        {"type": "content_block_start", "index": 1, "content_block": {"type": "text", "text": ""}},
        *(delta(1, type="citations_delta", citation={"n": n}) for n in (1, 2)),
        delta(1, type="text_delta", text="B"),
        {"type": "content_block_start", "index": 2, "content_block": use},
        delta(2, type="input_json_delta", partial_json='{"pa'),
        {"type": "message_stop"},
    ]
    list(conversation.record(events))
    reply = conversation.messages[-1]
    assert reply.content == "A\nB"
    assert reply.original["content"][1]["citations"] == [{"n": 1}, {"n": 2}]
    assert conversation.dispatch("a", lambda *_: "ran").is_error


@pytest.mark.parametrize(
    "failure", [chunk({}, "error"), {"error": {"message": "Overloaded"}}, {"type": "error"}]
)
def test_a_stream_that_reports_an_error_has_no_reply(failure):
    assembler = Assembler()
    for piece in (chunk({"content": "Half"}), failure, chunk({}, "stop")):
        assembler.feed(piece)
    assert assembler.response is None


@pytest.mark.parametrize("piece", ["only text", {"type": "chunk"}])
def test_what_is_no_chunk_is_refused_in_plain_words(conversation, piece):
    with pytest.raises(turnfold.InvalidMessage, match="chunk: must be an object"):
        list(conversation.record([piece]))
