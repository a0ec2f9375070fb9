"""Each server's way of saying "too long". The texts follow their documentation and reports."""

import warnings

import anthropic
import openai
import pytest

import turnfold
from tests.support.standin import Failure, StandIn, error_body, too_long
from tests.support.validators import count_tokens
from turnfold.formats.overflow import Overflow, read_overflow

HI = [{"role": "user", "content": "Hi"}]


def said(message, format="openai"):
    return error_body(format, message)


LLAMA = {"message": "request (5000 tokens) exceeds the available context size (4096 tokens)"}
SIGNS = {
    "OpenAI Chat": (400, too_long("openai", 5_000, 4_096), (4_096, 5_000, 0)),
    "OpenAI Chat with a reply": (
        400,
        said(
            "This model's maximum context length is 4096 tokens. However, you requested 5500 "
            "tokens (5000 in the messages, 500 in the completion)."
        ),
        (4_096, 5_000, 500),
    ),
    "OpenAI Responses": (400, too_long("responses", 0, 0), (0, 0, 0)),
    "Anthropic": (400, too_long("anthropic", 5_000, 4_096), (4_096, 5_000, 0)),
    "Anthropic with max_tokens": (
        400,
        said("input length and `max_tokens` exceed context limit: 3900 + 500 > 4096, decrease it"),
        (4_096, 3_900, 500),
    ),
    "Anthropic 413": (413, b"<html>Too large</html>", (0, 0, 0, True)),
    "Gemini": (
        400,
        [said("The input token count (5000) exceeds the maximum number of tokens allowed (4096).")],
        (4_096, 5_000, 0),
    ),
    "llama.cpp": (
        400,
        {"error": {"type": "exceed_context_size_error", "n_prompt_tokens": 5_000, "n_ctx": 4_096}},
        (4_096, 5_000, 0),
    ),
    "llama.cpp's text alone": (400, {"error": LLAMA}, (4_096, 5_000, 0)),
    "vLLM, whose count is only a bound": (
        400,
        said(
            "This model's maximum context length is 4096 tokens. However, you requested 500 output "
            "tokens and your prompt contains at least 3597 input tokens."
        ),
        (4_096, 0, 500),
    ),
}


@pytest.fixture(scope="module")
def raised():
    """What each SDK raises for an answer."""
    with StandIn() as provider:
        calls = provider.openai().chat.completions.create, provider.anthropic().messages.create

        def errors(status, body):
            provider.script = lambda _: Failure(status, body=body)
            for create in calls:
                with pytest.raises((openai.APIError, anthropic.APIError)) as caught:
                    create(model="m", max_tokens=9, messages=HI)
                yield caught.value

        yield errors


@pytest.mark.parametrize("server", SIGNS)
def test_a_refusal_is_read_with_its_numbers(raised, server):
    status, body, numbers = SIGNS[server]
    for error in [*raised(status, body), *[body, str(body)] * (status == 400)]:
        assert read_overflow(error) == Overflow(*numbers)


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "max_tokens: 99999 > 8192, which is the maximum allowed number of output tokens"),
        (400, "Invalid 'messages[1].tool_calls[0].id': string too long."),
        (401, "Incorrect API key provided."),
        (429, "Request too large for gpt-5 on tokens per min (TPM): Limit 30000, Requested 40000."),
        (500, "The server had an error."),
    ],
)
def test_other_errors_are_not_taken_for_it(raised, status, message):
    conversation = turnfold.open("c", store=":memory:")
    for error in [*raised(status, said(message)), ValueError(message), None]:
        assert not conversation.overflowed(error)
    assert conversation.budget == 32_000


def test_a_stream_event_is_read_without_the_request_that_it_echoes():
    error = too_long("responses", 0, 0)["error"]
    echo = {"instructions": "The maximum context length is 12 tokens. " * 1_000}
    failed = {"type": "response.failed", "response": echo | {"error": error}}
    assert read_overflow({"type": "error", **error}) == Overflow(0, 0, 0)
    assert read_overflow(failed) == Overflow(0, 0, 0)
    event = openai.types.responses.ResponseFailedEvent.construct(**failed)
    assert read_overflow(event) == Overflow(0, 0, 0)
    assert read_overflow(failed | {"response": echo | {"error": {"code": "server_error"}}}) is None


@pytest.mark.parametrize("server", [name for name, sign in SIGNS.items() if sign[2][0]])
def test_the_next_prompt_fits_a_limit_that_was_told(raised, server):
    status, body, (limit, _, reply) = SIGNS[server]
    conversation = turnfold.open("c", store=":memory:")
    conversation.extend({"role": "user", "content": f"{n} " + "word " * 120} for n in range(38))
    assert count_tokens(conversation.prompt().to_openai()) > limit

    assert conversation.overflowed(next(raised(status, body)))
    assert count_tokens(conversation.prompt().to_openai()) <= limit - reply


def test_ollama_says_nothing_so_its_low_usage_is_a_warning():
    conversation = turnfold.open("c", store=":memory:")
    conversation.user("word " * 9_000)
    conversation.prompt()
    reply = {"model": "m", "message": {"role": "assistant", "content": "Hm."}, "done": True}
    with pytest.warns(turnfold.TruncationWarning, match="4096"):
        conversation.append(reply | {"prompt_eval_count": 4_096})
    assert conversation.budget == 32_000
    conversation.user("Go on.")
    conversation.prompt()
    with warnings.catch_warnings(action="error"):  # once is enough
        conversation.append(reply | {"prompt_eval_count": 4_095})
