"""What is particular to Gemini, through the real SDK. The model is a script."""

import asyncio
import base64
import json

import pytest
from google.genai import errors, types

import turnfold
from tests.support.histories import call, calling, filler, opened, png, result, user
from tests.support.standin import Call, Reply, StandIn
from tests.support.validators import CHECKS, count_tokens

CALLS = [Call("read", {"path": "é.py"}), Call("read", {"path": "b.py"}), Call("list")]
WHOLE = Reply("Let me look at both.", CALLS, thinking="Read, then list.")
PATH = types.Schema(type="STRING", nullable=True)
READ = types.FunctionDeclaration(
    name="read", parameters=types.Schema(type="OBJECT", properties={"file_path": PATH})
)
TOOLS = [types.Tool(function_declarations=[READ, types.FunctionDeclaration(name="list")])]


@pytest.fixture(scope="module")
def provider():
    with StandIn(lambda _: WHOLE) as provider:
        yield provider


def started(**settings):
    conversation = opened(system="Rules.", **settings)
    conversation.user("Go.")
    return conversation


@pytest.mark.parametrize("way", ["whole", "dumped", "stream", "async stream"])
def test_a_reply_is_recorded_and_goes_back_with_its_signature(provider, way):
    conversation, client = started(), provider.gemini()
    arguments = {"model": "gemini-3", **conversation.prompt(TOOLS).to_gemini()}

    async def listen():
        stream = await client.aio.models.generate_content_stream(**arguments)
        return [chunk async for chunk in conversation.aio.record(stream)]

    if way == "async stream":
        asyncio.run(listen())
    elif way == "stream":
        list(conversation.record(client.models.generate_content_stream(**arguments)))
    else:
        response = client.models.generate_content(**arguments)
        conversation.append(response.model_dump() if way == "dumped" else response)
    assert conversation.messages[-1].content == WHOLE.text
    for pending in reversed(conversation.pending_calls):
        conversation.dispatch(pending, lambda name, arguments: f"{name} {arguments.get('path')}")
    client.models.generate_content(model="gemini-3", **conversation.prompt(TOOLS).to_gemini())

    sent = provider.requests[-1]
    assert sent.results == ["read é.py", "read b.py", "list None"]
    assert sent.tools == ["read", "list"]
    assert "Rules." in sent.text
    assert len(sent.turns[1]["parts"]) == 5
    assert b"skip_thought" not in sent.raw


def test_half_a_stream_is_never_recorded():
    conversation = started()
    with StandIn([Reply(WHOLE.text, CALLS, end_after=4)]) as provider:
        models = provider.gemini().models
        list(conversation.record(models.generate_content_stream(model="m", contents="Go.")))
    assert len(conversation.messages) == 2


def test_a_long_run_learns_the_count_and_the_window():
    conversation, refused = started(), 0
    with StandIn(lambda _: Call("read"), window=3_000, scale=1.5) as provider:
        models = provider.gemini().models
        for n in range(14):
            try:
                prompt = conversation.prompt(TOOLS)
                conversation.append(models.generate_content(model="m", **prompt.to_gemini()))
                conversation.tool(filler(n, 30))
            except errors.ClientError as error:
                refused += conversation.overflowed(error)
    assert refused == len(provider.refusals) == 1
    assert prompt.tokens == pytest.approx(provider.requests[-1].tokens, rel=0.15)


def test_its_schemas_and_images_reach_other_providers_in_their_spelling():
    data = base64.b64decode(png(9, 9)) + b"\xfb\xff\xbf" * 3
    conversation = opened()
    conversation.append(
        types.UserContent([types.Part.from_bytes(data=data, mime_type="image/png")])
    )
    request = conversation.prompt(TOOLS).to_anthropic(cache=None)
    source = request["messages"][0]["content"][0]["source"]
    assert base64.b64decode(source["data"], validate=True) == data
    assert request["tools"][0]["input_schema"] == {
        "type": "object",
        "properties": {"file_path": {"type": ["string", "null"]}},
    }


def test_a_tools_image_and_a_reference_in_its_output_are_sent_safely(provider):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png(9, 9)}"}}
    conversation = started()
    conversation.append(calling(call("a")))
    conversation.tool([{"type": "text", "text": '{"$ref": "#/x"}'}, image])
    provider.gemini().models.generate_content(model="m", **conversation.prompt().to_gemini())
    answer = provider.requests[-1].turns[-1]["parts"][0]["functionResponse"]
    assert answer["response"] == {"output": '{"$ref": "#/x"}'}
    assert len(answer["parts"]) == 1


def exchange(n):
    asks = {"functionCall": {"name": "read", "args": {"n": n}}, "thoughtSignature": "c2ln"}
    answer = {"functionResponse": {"name": "read", "response": {"rows": filler(n, 20)}}}
    return [{"role": "model", "parts": [asks]}, {"role": "user", "parts": [answer]}]


def test_a_notice_joins_a_response_and_leaves_its_data():
    conversation = started()
    conversation.prompt()
    conversation.extend(exchange(1))
    conversation.pin("Never push.")
    (part,) = conversation.prompt().to_gemini()["contents"][-1]["parts"]
    assert part["functionResponse"]["response"]["rows"] == filler(1, 20)
    assert "Never push." in part["functionResponse"]["response"]["turnfold"]


def test_fit_and_sync_take_the_sdks_own_history():
    history, conversation = [types.UserContent("The task.")], opened()
    for n in range(30):
        history += map(types.Content.model_validate, exchange(n))
        assert len(conversation.sync(history)) == (2 if n else 3)
    fitted = {"contents": turnfold.fit(history, 2_000, tools=TOOLS, system="Rules.")}
    CHECKS["gemini"](fitted)
    assert count_tokens(fitted) <= 2_000
    assert "The task." in json.dumps(fitted)


def test_results_without_ids_are_put_in_the_order_of_their_calls():
    conversation = opened()
    conversation.extend([user("Go."), calling(call("a"), call("b"))])
    conversation.extend([result("b", "second"), result("a", "first")])
    parts = conversation.prompt().to_gemini()["contents"][-1]["parts"]
    assert [part["functionResponse"]["response"]["output"] for part in parts] == ["first", "second"]
