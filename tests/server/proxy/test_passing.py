"""What crosses the proxy unchanged, and where it goes."""

import asyncio
import http.client
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.requests import Request

from tests.support.agents import FORMATS, PATHS
from tests.support.server import client_for, serving_process
from tests.support.standin import PLAIN_TEXT, Failure, Reply, StandIn
from turnfold import InvalidInput
from turnfold.server.app import create_app
from turnfold.server.proxy.upstream import Upstream
from turnfold.server.proxy.wire import events_in

HI = [{"role": "user", "content": "Hi"}]


def test_the_command_serves_the_proxy(tmp_path):
    with StandIn() as provider:
        options = ["--upstream", provider.url, "--budget", "32k", "--store", tmp_path / "s.db"]
        with serving_process(*options) as url, client_for(url) as client:
            response = client.post("/v1/chat/completions", json={"model": "m", "messages": HI})
    assert response.json()["choices"][0]["message"]["content"] == PLAIN_TEXT


def test_unknown_fields_and_headers_pass_both_ways(proxied):
    headers = {"x-ratelimit-remaining-tokens": "9", "set-cookie": "a=b"}
    proxy = proxied(lambda _: Reply("Yes.", extra={"novel": {"a": [1]}}, headers=headers))
    for format in FORMATS:
        for stream in (False, True):
            turns = [{"role": "user", "content": [{"type": "text", "text": format, "novel": 2}]}]
            turns[0]["content"][0]["type"] = "input_text" if format == "responses" else "text"
            response = proxy.post(format, turns, stream=stream, novel=None, headers={"X-Beta": "1"})

            assert proxy.sent.turns == turns
            assert (proxy.sent.body["novel"], proxy.sent.headers["x-beta"]) == (None, "1")
            assert "cookie" not in proxy.sent.headers
            assert '"novel":{"a":[1]}' in response.text.replace(" ", "")
            assert response.headers["x-ratelimit-remaining-tokens"] == "9"


def test_a_system_prompt_stays_where_and_how_the_client_put_it(proxied):
    proxy = proxied()
    for format, key in (("responses", "instructions"), ("anthropic", "system")):
        proxy.agent(format).say("Hi")
        assert (proxy.sent.body[key], proxy.sent.turns) == ("Be exact.", HI)


def test_a_lone_surrogate_is_stored_as_it_came_and_sent_safely(proxied):
    proxy = proxied()
    assert proxy.post("openai", [{"role": "user", "content": "a\ud83d\0"}]).status_code == 200
    assert proxy.histories() == [["a\ud83d\0", PLAIN_TEXT]]


def test_a_prefill_stays_last_and_is_recorded_with_the_reply(proxied):
    proxy = proxied(['"a": 1}'])
    proxy.provider._check = lambda _: None  # as older models do, it accepts a prefill
    turns = [*HI, {"role": "assistant", "content": "{"}]

    assert proxy.post("anthropic", turns).json()["content"][0]["text"] == '"a": 1}'
    assert proxy.sent.turns == turns
    proxy.post("anthropic", [*HI, {"role": "assistant", "content": '{"a": 1}'}, *HI])
    assert proxy.histories() == [["Hi", '{\n"a": 1}', "Hi", PLAIN_TEXT]]


def test_a_request_that_leans_on_the_providers_state_passes_byte_for_byte(proxied):
    proxy = proxied()
    for format, turns, fields in [
        ("responses", HI, {"previous_response_id": "resp_9"}),
        ("responses", HI, {"conversation": "conv_9", "stream": True}),
        ("responses", [{"type": "item_reference", "id": "msg_9"}, *HI], {}),
        ("anthropic", HI, {"thread": {"type": "continue", "previous_message_id": "msg_9"}}),
        ("openai", HI, {"functions": [{"name": "f"}]}),
    ]:
        request = proxy.request(format, turns, **fields)
        response = proxy.http.send(request)
        assert PLAIN_TEXT in response.text
        assert response.headers["x-turnfold-notice"].startswith("forwarded as it came")
        assert proxy.sent.raw == request.content
    assert not proxy.histories()


def test_other_routes_pass_through(proxied):
    proxy = proxied()
    assert proxy.agent().client.models.list().data[0].id == "scripted"
    counted = proxy.agent("anthropic").client.messages.count_tokens(model="m", messages=HI)
    assert counted.input_tokens == 4

    response = proxy.http.put("/v1/files/a%2Fb?x=%20&x=2", content=b"\0\xff")
    sent = proxy.sent
    assert (sent.method, sent.path, sent.raw) == ("PUT", "/v1/files/a%2Fb?x=%20&x=2", b"\0\xff")
    assert response.status_code == 404


def test_a_page_from_the_upstream_cannot_run_as_the_inspector(proxied):
    page = Failure(502, body=b"<script></script>", headers={"content-type": "text/html"})
    response = proxied([page]).post("openai", HI)
    assert (response.status_code, response.content) == (502, page.body)
    assert response.headers["content-security-policy"] == "sandbox"


def test_the_servers_token_is_needed_and_never_forwarded(proxied):
    proxy = proxied(token="server-secret")
    key = {"Authorization": "Bearer sk-one"}
    assert proxy.post("openai", HI, headers=key).status_code == 401
    assert not proxy.provider.requests

    headers = key | {"X-Turnfold-Token": "server-secret", "Cookie": "turnfold_session=1.a"}
    assert proxy.post("openai", HI, headers=headers).status_code == 200
    assert proxy.http.get("/v1/models", headers=headers).status_code == 200
    for request in proxy.provider.requests:
        assert request.headers["authorization"] == "Bearer sk-one"
        assert "turnfold" not in json.dumps(request.headers)


def test_a_client_cannot_lead_the_proxy_elsewhere(proxied):
    with StandIn() as elsewhere:
        moved = Failure(307, headers={"location": f"{elsewhere.openai_url}/models"})
        proxy = proxied([moved])
        assert proxy.post("openai", HI).status_code == 307
        connection = http.client.HTTPConnection("127.0.0.1", proxy.http.base_url.port)
        place = elsewhere.url.removeprefix("http:")
        for path in ("/v1/../admin", "/v1/%2e%2e/admin", f"/v1{place}/v1/models"):
            connection.request("GET", path)
            response = connection.getresponse()
            assert (response.status, bool(response.read())) == (404, True)
        connection.close()
        assert not elsewhere.requests
    assert all(request.path.startswith("/v1/") for request in proxy.provider.requests)
    assert len(proxy.provider.requests) == 2


@pytest.mark.parametrize(
    ("base", "format", "expected"),
    [
        ("/v1/", "openai", "/v1/chat/completions"),
        ("/v1", "anthropic", "/v1/messages"),
        ("", "responses", "/v1/responses"),
        ("/", "anthropic", "/v1/messages"),
        ("/v1beta/openai/", "openai", "/v1beta/openai/chat/completions"),
        ("/anthropic", "anthropic", "/anthropic/v1/messages"),
        ("/openai/v1?api-version=1", "responses", "/openai/v1/responses?api-version=1"),
        ("/v1beta", "/v1beta/models/m:generateContent", "/v1beta/models/m:generateContent"),
        ("/gemini", "/v1/models/m:generateContent", "/gemini/v1/models/m:generateContent"),
        ("/x/openai", "/openai/deployments/d/embeddings", "/x/openai/deployments/d/embeddings"),
    ],
)
def test_the_upstream_is_the_base_url_that_the_client_had(base, format, expected):
    path = f"/v1/{PATHS[format]}" if format in PATHS else format
    scope = {"path": path, "raw_path": path.encode(), "query_string": b"", "headers": []}
    url = Upstream(f"https://host.invalid{base}", None).url_for(Request({"type": "http", **scope}))
    assert str(url) == f"https://host.invalid{expected}"


def test_a_chatgpt_login_goes_to_its_own_service():
    upstream = Upstream(
        {"codex": "https://api.invalid/v1", "codex login": "https://x.invalid/c"}, 1
    )
    path = "/via/codex/responses"
    scope = {"type": "http", "path": path, "raw_path": path.encode(), "query_string": b""}
    logins = ([], [(b"chatgpt-account-id", b"1")])
    urls = [str(upstream.url_for(Request(scope | {"headers": each}))) for each in logins]
    assert urls == ["https://api.invalid/v1/responses", "https://x.invalid/c/responses"]


@pytest.mark.parametrize(
    "options",
    [
        *({"upstream": url} for url in ("", "localhost:8080", "ftp://h", "http://", "http://h:x")),
        {"budget": "lots"},
        {"budget": "8k", "window": "8k"},
        {"timeout": 0},
    ],
)
def test_a_bad_option_is_refused_at_the_start(options):
    with pytest.raises(InvalidInput):
        create_app(**{"upstream": "http://host.invalid", "store": ":memory:", **options})


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.integers(1, 40))
def test_events_are_the_same_however_the_bytes_are_split_and_the_lines_end(ending, size):
    stream = ': ping\n\nevent: a\ndata:{"x":\ndata: "é\u2028"}\n\ndata: [DONE]\n\n'.encode()
    stream = stream.replace(b"\n", ending)

    async def chunks():
        for at in range(0, len(stream), size):
            yield stream[at : at + size]
        yield b'data: {"cut": '

    async def read():
        return [event async for batch in events_in(chunks()) for event in batch]

    events = asyncio.run(read())
    assert b"".join(event.raw for event in events) == stream
    assert [(event.name, event.data, event.is_done) for event in events] == [
        (b"", {}, False),
        (b"a", {"x": "é\u2028"}, False),
        (b"", {}, True),
    ]
