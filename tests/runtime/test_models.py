"""The real SDKs against the scripted stand-in."""

import socket

import pytest

import turnfold
from tests.support.standin import Failure, StandIn
from turnfold.runtime import Model, ModelError

SCHEMA = {"type": "object", "properties": {"a": {"type": "array", "maxItems": 2}}}
AT_ONCE = {"retry-after-ms": "1"}


@pytest.fixture
def prompt():
    conversation = turnfold.open(store=":memory:")
    conversation.user("Hello")
    return conversation.prompt()


@pytest.fixture(params=["openai", "responses", "anthropic"])
def connect(request):
    def connect(provider, **options):
        if request.param == "responses":
            options["provider"] = "responses"
        is_claude = request.param == "anthropic"
        url = provider.anthropic_url if is_claude else provider.openai_url
        name = "claude-small" if is_claude else "small"
        return Model(name, base_url=url, api_key="scripted", **options)

    connect.format = request.param
    return connect


def test_the_name_and_the_url_choose_the_provider(connect, prompt):
    with StandIn() as provider:
        connect(provider, max_tokens=50)(prompt)
        Model("claude-by-a-gateway", base_url=provider.openai_url)(prompt)
    assert [request.format for request in provider.requests] == [connect.format, "openai"]
    body = provider.requests[0].body
    assert body.get("max_tokens", body.get("max_output_tokens")) == 50


def test_gemini_is_chosen_by_its_name_and_held_to_a_schema(prompt, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with StandIn(["{}", Failure(404, "no such model")]) as provider:
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", provider.url)
        model = Model("gemini-small", api_key="scripted", max_tokens=50, temperature=0)
        assert model(prompt, SCHEMA).text == "{}"
        with pytest.raises(ModelError, match=r"has no model 'gemini-small'.*: no such model$"):
            model(prompt)
    config = provider.requests[0].body["generationConfig"]
    assert (config["maxOutputTokens"], config["responseJsonSchema"]) == (50, SCHEMA)


def test_a_model_that_refuses_chat_is_spoken_to_through_responses(prompt):
    refusal = Failure(400, "Function tools are not supported here. Use /v1/responses instead.")
    with StandIn([refusal]) as provider:
        model = Model("new", base_url=provider.openai_url, reasoning_effort="low")
        model(prompt), model(prompt)
    assert [request.format for request in provider.requests] == ["openai", "responses", "responses"]
    body = provider.requests[-1].body
    assert (body["reasoning"], body["store"]) == ({"effort": "low"}, False)


def test_a_model_that_refuses_images_is_told_that_there_was_one(connect):
    conversation = turnfold.open(store=":memory:")
    conversation.user([{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}])
    with StandIn([Failure(400, "image input is not supported"), "Hi"]) as provider:
        connect(provider)(conversation.prompt())
    assert [b"a.png" in request.raw for request in provider.requests] == [True, False]
    assert "cannot see" in provider.requests[1].text


def test_rate_limits_and_passing_faults_are_retried(connect, prompt):
    with StandIn([Failure(429, headers=AT_ONCE), Failure(503, headers=AT_ONCE), "Hi"]) as provider:
        assert "Hi" in connect(provider)(prompt).to_json()


@pytest.mark.parametrize(
    ("failure", "said"),
    [
        (Failure(404, "no\nsuch model"), r"has no model '.*small'.*no such model$"),
        (Failure(401), "refused the API key"),
        (Failure(500, headers=AT_ONCE), "answered 500"),
        (Failure(200, body={"error": "out of credit"}), "out of credit"),
        (Failure(200, body=b"<html>"), "failed|did not answer"),
    ],
)
def test_a_refusal_is_one_clear_line(connect, prompt, failure, said):
    with StandIn(lambda _: failure) as provider, pytest.raises(ModelError, match=said) as error:
        connect(provider)(prompt)
    assert "\n" not in str(error.value)


def test_an_unreachable_server_is_named_without_its_password(prompt):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}/v1"
        with pytest.raises(ModelError, match=f"^Cannot reach http://{address}. Check"):
            Model("small", base_url=f"http://me:secret@{address}", retries=0)(prompt)


def test_a_server_that_knows_no_schemas_is_asked_again_without(connect, prompt):
    with StandIn([Failure(400, "unknown field"), "Hi"]) as provider:
        connect(provider)(prompt, SCHEMA)
    shaped = [b'"json_schema"' in request.raw for request in provider.requests]
    assert shaped == [True, False]


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("", {}, "name"),
        ("small", {"base_url": "localhost:8080"}, "http://"),
        ("small", {"provider": "other"}, "provider"),
        ("small", {}, "OPENAI_API_KEY"),
        ("claude-small", {}, "ANTHROPIC_API_KEY"),
    ],
)
def test_bad_settings_are_refused_before_any_request(monkeypatch, name, options, said):
    for prefix in ("OPENAI", "ANTHROPIC"):
        monkeypatch.delenv(f"{prefix}_API_KEY", raising=False)
        monkeypatch.delenv(f"{prefix}_BASE_URL", raising=False)
    with pytest.raises(turnfold.InvalidInput, match=said):
        Model(name, **options)
