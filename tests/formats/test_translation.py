import json

import ollama
import pytest

import turnfold
from tests.support.histories import assistant, call, calling, opened, png, result, user
from tests.support.standin import Call, Reply, StandIn
from tests.support.validators import CHECKS, KEYS, without_markers

IMAGE, PDF = png(64, 64), "JVBERi0xLjQK"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}

HISTORIES = {
    "openai": [
        {
            "role": "user",
            "name": "secret-name",
            "content": [
                {"type": "text", "text": "Look."},
                {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE}"}},
                {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{PDF}"}},
            ],
        },
        {
            **calling({**call("a", path="x"), "extra_content": "secret-sign"}, call("b", path="y")),
            "reasoning_content": "secret-thought",
        },
        result("a", "first"),
        result("b", "second"),
    ],
    "responses": [
        user(
            [
                {"type": "input_text", "text": "Look."},
                {"type": "input_image", "image_url": f"data:image/png;base64,{IMAGE}"},
                {"type": "input_file", "file_data": f"data:application/pdf;base64,{PDF}"},
            ]
        ),
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "secret-thought"},
        {
            "type": "message",
            "id": "msg_1",
            "role": "assistant",
            "phase": "secret-phase",
            "content": [{"type": "output_text", "text": "On it.", "annotations": []}],
        },
        {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "read", "arguments": "{}"},
        {"type": "function_call", "id": "fc_2", "call_id": "b", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "first"},
        {"type": "function_call_output", "call_id": "b", "output": "second"},
    ],
    "anthropic": [
        user(
            [
                {"type": "text", "text": "Look."},
                {
                    "type": "image",
                    "source": {"type": "base64", "media_type": "image/png", "data": IMAGE},
                },
                {
                    "type": "document",
                    "source": {"type": "base64", "media_type": "application/pdf", "data": PDF},
                },
            ]
        ),
        assistant(
            [
                {"type": "thinking", "thinking": "secret-thought", "signature": "secret-sign"},
                {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
                {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
                {"type": "tool_use", "id": "a", "name": "read", "input": {}, "caller": "secret-by"},
                {"type": "tool_use", "id": "b", "name": "read", "input": {"path": "y"}},
            ]
        ),
        user(
            [
                {"type": "tool_result", "tool_use_id": "a", "content": "first", "is_error": True},
                {
                    "type": "tool_result",
                    "tool_use_id": "b",
                    "content": [{"type": "text", "text": "second"}],
                },
                {"type": "text", "text": "Hurry."},
            ]
        ),
    ],
    "gemini": [
        {
            "role": "user",
            "parts": [
                {"text": "Look."},
                {"inlineData": {"mimeType": "image/png", "data": IMAGE}},
                {"inline_data": {"mime_type": "application/pdf", "data": PDF}},
            ],
        },
        {
            "role": "model",
            "parts": [
                {"text": "secret-thought", "thought": True},
                {"functionCall": {"name": "read"}, "thoughtSignature": "secret-sign"},
                {"functionCall": {"name": "read", "args": {"path": "y"}}},
            ],
        },
        {
            "role": "user",
            "parts": [
                {"functionResponse": {"name": "read", "response": {"error": "first"}}},
                {"functionResponse": {"name": "read", "response": {"rows": ["second"]}}},
                {"text": "Hurry."},
            ],
        },
    ],
}
TOOLS = {
    "gemini": {"functionDeclarations": [{"name": "read", "parametersJsonSchema": SCHEMA}]},
    "openai": {"type": "function", "function": {"name": "read", "parameters": SCHEMA}},
    "responses": {"type": "function", "name": "read", "parameters": SCHEMA, "strict": False},
    "anthropic": {"name": "read", "input_schema": SCHEMA},
}


def request_for(format, history, tools=None, **settings):
    conversation = opened(**settings)
    conversation.extend(history)
    request = getattr(conversation.prompt(tools), f"to_{format}")()
    CHECKS[format](request)
    return request | request.pop("config", {})


@pytest.mark.parametrize("format", KEYS)
def test_a_history_goes_back_to_its_own_format_as_it_came(format):
    request = without_markers(request_for(format, HISTORIES[format], [TOOLS[format]]))
    assert request == {KEYS[format]: HISTORIES[format], "tools": [TOOLS[format]]}


@pytest.mark.parametrize(("source", "target"), [(a, b) for a in KEYS for b in KEYS if a != b])
def test_content_crosses_to_another_format_and_private_fields_do_not(source, target):
    request = request_for(target, HISTORIES[source], [TOOLS[source]])
    text = json.dumps(request)
    assert all(piece in text for piece in ("Look.", IMAGE, PDF, "first", "second"))
    assert "secret" not in text
    (tool,) = without_markers(request["tools"])
    assert SCHEMA in tool.get("functionDeclarations", [tool.get("function", tool)])[0].values()


def send(provider, format, request):
    if format == "anthropic":
        return provider.anthropic().messages.create(model="claude-x", max_tokens=99, **request)
    if format == "gemini":
        return provider.gemini().models.generate_content(model="gemini-x", **request)
    client = provider.openai()
    api = client.responses if format == "responses" else client.chat.completions
    return api.create(model="gpt-5", **request)


def test_one_conversation_passes_through_every_real_sdk():
    def script(request):
        return Reply("Reading.", [Call("read", {"path": "a"}), Call("read", {"path": "b"})], "Hm.")

    conversation = opened(system="Rules.")
    conversation.user("Go.")
    with StandIn(script) as scripted:
        for n, format in enumerate([*KEYS, *reversed(KEYS)]):
            prompt = conversation.prompt([TOOLS["openai"]])
            conversation.append(send(scripted, format, getattr(prompt, f"to_{format}")()))
            assert len(conversation.pending_calls) == 2
            for pending in conversation.pending_calls:
                conversation.dispatch(pending, lambda name, arguments, n=n: f"{arguments} {n}")
    assert not scripted.refusals
    assert conversation.messages[2].response["usage"]["prompt_tokens"] > 0


def test_ollama_objects_get_stable_ids(store):
    conversation = turnfold.open("job", store=store)
    calls = [{"function": {"name": name, "arguments": {"a": 1}}} for name in ("ls", "cat")]
    conversation.append(
        ollama.Message(role="user", content="Go.", images=[ollama.Image(value=b"GIF89a")])
    )
    conversation.append(
        ollama.ChatResponse(message=ollama.Message(role="assistant", tool_calls=calls))
    )
    ids = [pending.id for pending in turnfold.open("job", store=store).pending_calls]
    conversation.append({"role": "tool", "tool_name": "cat", "content": "meow"})
    conversation.tool("files")
    CHECKS["openai"](request := conversation.prompt().to_openai())
    assert request["messages"][2:] == [result(ids[0], "files"), result(ids[1], "meow")]
    assert "data:image/gif" in json.dumps(request)


def test_fields_that_cannot_be_sent_are_stripped():
    echoed = {
        **assistant("Hi."),
        "tool_calls": [],
        "refusal": None,
        "annotations": [],
        "audio": None,
    }
    failed = {**result("a", "no"), "is_error": True}
    request = request_for(
        "openai", [user("Go."), echoed, user("More."), calling(call("a")), failed]
    )
    assert request["messages"][1::3] == [assistant("Hi."), result("a", "no")]


def test_what_cannot_be_translated_becomes_a_placeholder():
    audio = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    (message,) = request_for("anthropic", [user([audio])])["messages"]
    assert "input_audio not shown" in message["content"][0]["text"]


def test_a_built_in_tool_is_offered_only_to_its_provider():
    tools = [{"type": "web_search"}, {"type": "web_search_20250305", "name": "web_search"}]
    tools.append({"googleSearch": {}})
    offered = [without_markers(request_for(f, [user("Go.")], tools)).get("tools") for f in KEYS]
    assert offered == [None, *([tool] for tool in tools)]


def test_the_callers_cache_markers_give_way_to_ours():
    marked = [
        user([{"type": "text", "text": str(n), "cache_control": {"type": "ephemeral"}}])
        for n in range(9)
    ]
    conversation = opened(system="Rules.")
    conversation.extend(marked)
    request = conversation.prompt().to_anthropic(cache="1h")
    marker = {"type": "ephemeral", "ttl": "1h"}
    assert request["cache_control"] == request["system"][-1]["cache_control"] == marker
    assert "cache_control" not in json.dumps(request["messages"])
    assert "cache_control" not in json.dumps(conversation.prompt().to_anthropic(cache=None))


def test_a_providers_compaction_item_outlasts_a_fold():
    item = {"type": "compaction", "id": "cmp_1", "encrypted_content": "opaque"}
    chatter = [m for n in range(200) for m in (user(f"Question {n}?"), assistant(f"Answer {n}."))]
    assert request_for("responses", [item, *chatter], budget=1_000)["input"][0] == item


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ("hello", "message"),
        ({"content": "x"}, "message.role"),
        ({"role": "wizard", "content": "x"}, "message.role"),
        ({"role": "user"}, "message.content"),
        (user(5), "message.content"),
        (user([{"type": "text", "text": 5}]), "message.content[0].text"),
        (user([{"type": "image", "source": None}]), "message.content[0].source"),
        ({**user("x"), "when": object()}, "message.when"),
        ({**user("x"), "deep": nested(5_000)}, "message"),
        ({"type": "function_call", "call_id": "a"}, "message.name"),
        ({"choices": []}, "message.choices[0]"),
        ({"role": "user", "parts": [{"text": 5}]}, "message.parts[0].text"),
        ({"role": "user", "parts": [{"functionCall": {"name": "a"}}]}, "message.parts[0]"),
        ({"promptFeedback": {"blockReason": "SAFETY"}}, "message.candidates"),
    ],
)
def test_a_bad_message_names_its_field(message, field):
    with pytest.raises(turnfold.InvalidMessage) as raised:
        opened().append(message)
    assert raised.value.field == field
