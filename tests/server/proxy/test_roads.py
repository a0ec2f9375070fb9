"""Gemini, the clouds' paths, compressed bodies, cache markers and WebSockets."""

import gzip
import json

import pytest
import zstandard
from google import genai
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import turnfold
from tests.support.agents import TOOLS, streamed_and_not
from tests.support.server import serving
from tests.support.standin import Call, Failure, Reply
from turnfold.server.proxy import wire

HI = [{"role": "user", "content": "Hi"}]
CONTENTS = [{"role": "user", "parts": [{"text": "Hi"}]}]
SEARCH = Call("turnfold_search", {"query": "heron"})


@streamed_and_not
def test_geminis_sdk_sees_one_reply_and_stays_in_one_conversation(proxied, stream):
    read = Call("read", {"path": "a"})
    proxy = proxied([Reply("Looking.", [SEARCH]), [SEARCH, read], "Done."], upstream_bare=True)
    config = {
        "system_instruction": "Be exact.",
        "tools": [{"function_declarations": [{"name": "read"}]}],
    }
    with genai.Client(api_key="k", http_options={"base_url": proxy.url}) as client:
        chat = client.chats.create(model="gemini-3-pro", config=config)

        def send(message):
            return (
                list(chat.send_message_stream(message)) if stream else [chat.send_message(message)]
            )

        chunks = send("Find the heron.")
        second = proxy.sent
        send(genai.types.Part.from_function_response(name="read", response={"output": "the file"}))

    parts = [part for chunk in chunks for part in chunk.parts]
    assert "".join(part.text or "" for part in parts) == "Looking."
    assert [part.function_call.name for part in parts if part.function_call] == ["read"]
    assert chunks[-1].usage_metadata.prompt_token_count == second.tokens
    assert (len(second.body["tools"]), len(second.tools)) == (1, 3)
    assert proxy.sent.turns[: len(second.turns)] == second.turns
    assert not proxy.provider.refusals
    assert len(proxy.histories()) == 1


def test_a_google_logins_envelope_is_kept_both_ways(proxied):
    seen = []
    replies = iter(
        [{"functionCall": {"name": SEARCH.name, "args": SEARCH.arguments}}, {"text": "Yes."}]
    )

    async def answer(request):
        seen.append(await request.json())
        candidate = {"content": {"role": "model", "parts": [next(replies)]}, "finishReason": "STOP"}
        event = json.dumps({"response": {"candidates": [candidate]}, "traceId": "t"})
        return Response(f"data: {event}\r\n\r\n", media_type="text/event-stream")

    path = "/v1internal:streamGenerateContent"
    asked = {"contents": CONTENTS, "tools": [{"functionDeclarations": [{"name": "read"}]}]}
    body = {"model": "gemini-3-pro", "project": "p", "request": asked | {"session_id": "s1"}}
    with serving(Starlette(routes=[Route(path, answer, methods=["POST"])])) as url:
        response = proxied(upstream=url).http.post(f"{path}?alt=sse", json=body)

    shown = json.loads(response.text.removeprefix("data: "))
    assert shown["response"]["candidates"][0]["content"]["parts"] == [{"text": "Yes."}]
    assert (seen[1]["project"], len(seen[1]["request"]["contents"])) == ("p", 3)
    assert response.headers["x-turnfold-conversation"].startswith("gemini-s1@")


def test_the_clouds_paths_are_folded_and_keep_their_own_error_shapes(proxied):
    proxy = proxied(upstream_bare=True)
    vertex = "/v1/projects/p/locations/global/publishers"
    for path, body, model in [
        (
            "/openai/deployments/d/chat/completions?api-version=1",
            {"messages": HI, "model": "d"},
            "d",
        ),
        ("/openai/v1/responses", {"input": "Hello", "model": "gpt-5"}, "gpt-5"),
        ("/api/v1/chat/completions", {"messages": HI, "model": "a/b"}, "a/b"),
        (f"{vertex}/anthropic/models/claude-x@1:streamRawPredict", {"messages": HI}, "claude-x@1"),
        (
            f"{vertex}/google/models/gemini-3-pro:generateContent",
            {"contents": CONTENTS},
            "gemini-3-pro",
        ),
    ]:
        name = proxy.http.post(path, json=body).headers["x-turnfold-conversation"]
        assert (proxy.sent.path, b"turnfold_search" in proxy.sent.raw) == (path, True)
        assert proxy.http.get(f"/api/conversations/{name}").json()["model"] == model

    foreign = {"origin": "https://elsewhere.invalid"}
    refused = proxy.http.post("/v1beta/models/m:generateContent", headers=foreign)
    assert refused.json()["error"]["status"] == "PERMISSION_DENIED"


@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("zstd", zstandard.compress)])
def test_a_compressed_body_is_folded_within_the_limit(proxied, monkeypatch, name, pack):
    proxy = proxied()

    def post(data):
        return proxy.http.post("/v1/responses", content=data, headers={"content-encoding": name})

    packed = pack(json.dumps({"model": "m", "input": "Hi " * 400}).encode())
    assert post(packed).status_code == 200
    assert ("content-encoding" in proxy.sent.headers, len(proxy.sent.tools)) == (False, 2)
    post(packed[:20])
    assert (proxy.sent.raw, proxy.sent.headers["content-encoding"]) == (packed[:20], name)
    monkeypatch.setattr(wire, "MOST_BYTES", 1_000)
    assert post(packed).status_code == 413


def marked(text, **ttl):
    return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral", **ttl}}]


@pytest.mark.parametrize("format", ["openai", "anthropic"])
@pytest.mark.parametrize(("fixed", "history"), [("5m", "5m"), ("1h", "5m"), ("1h", "1h")])
def test_cache_markers_keep_the_lifetimes_that_the_client_chose(proxied, format, fixed, history):
    proxy = proxied()
    agent = proxy.agent(format, system=marked("Be exact.", ttl=fixed))
    agent.tools = [{"name": "wait", "input_schema": {"type": "object", "enum": ["1h"]}}]
    agent.tools *= format == "anthropic"

    agent.say(marked("Hi", ttl=history))

    body = proxy.sent.body
    rules = body.get("system") or body["messages"][0]["content"]
    last = body.get("cache_control") or body["messages"][-1]["content"][-1]["cache_control"]
    assert (rules[-1]["cache_control"].get("ttl", "5m"), last.get("ttl", "5m")) == (fixed, history)


def test_a_websocket_is_told_at_once_to_use_http(proxied):
    proxy = proxied()
    upgrade = {"connection": "Upgrade", "upgrade": "websocket"}
    assert proxy.http.get("/v1/responses", headers=upgrade).status_code == 426
    assert not proxy.provider.requests


def test_a_client_at_the_limit_of_tools_is_offered_no_more(proxied):
    proxy = proxied()
    for count, offered in ((126, 128), (127, 127)):
        tools = [{"type": "function", "function": {"name": f"t{n}"}} for n in range(count)]
        response = proxy.post("openai", HI, tools=tools)
        assert len(proxy.sent.tools) == offered
    assert "not offered" in response.headers["x-turnfold-notice"]


def test_usage_is_asked_for_in_a_chat_stream_and_hidden_from_a_client_that_did_not_ask(proxied):
    proxy = proxied([SEARCH, "Yes."])

    response = proxy.post("openai", HI, stream=True, tools=TOOLS["openai"])

    assert "usage" not in response.text
    assert response.text.endswith("data: [DONE]\n\n")
    conversation = turnfold.open(response.headers["x-turnfold-conversation"], store=proxy.store)
    assert conversation.usage.input_tokens == sum(r.tokens for r in proxy.provider.requests)


def test_a_server_that_refuses_to_be_asked_for_usage_is_not_asked_again(proxied):
    refusal = Failure(422, "Extra inputs are not permitted: stream_options")
    proxy = proxied(lambda request: refusal if "stream_options" in request.body else "Yes.")
    assert [proxy.post("openai", HI, stream=True).status_code for _ in range(2)] == [200, 200]
    assert [len(request.tools) for request in proxy.provider.requests] == [2, 2, 2]


def test_a_server_that_cuts_prompts_silently_is_fitted_and_else_refused(proxied):
    def cutting(request):
        said = {"message": {"role": "assistant", "content": "Yes."}, "finish_reason": "stop"}
        usage = {"prompt_tokens": min(request.tokens, 2_048)}
        return Failure(200, body={"model": "local", "choices": [said], "usage": usage})

    proxy = proxied(cutting)
    turns, named = [], {"X-Turnfold-Conversation": "job"}
    for step in range(14):
        turns.append({"role": "user", "content": " ".join(f"note {step}.{n}" for n in range(80))})
        response = proxy.post("openai", turns, headers=named)
        turns.append(response.json()["choices"][0]["message"])

    assert max(request.tokens for request in proxy.provider.requests[-4:]) <= 2_048
    assert "cuts long prompts" in response.headers["x-turnfold-notice"]
    rules = [{"role": "system", "content": "rule " * 3_000}]
    refused = proxy.post("openai", rules + HI, headers=named)
    assert (refused.status_code, "enlarge the server's window" in refused.text) == (400, True)
