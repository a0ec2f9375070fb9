"""Each server's way of saying "too long". The texts follow their documentation and reports."""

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


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        (
            "Prompt contains 9000 tokens, too large for model with 8192 maximum context length",
            8_192,
        ),
        ("This model's maximum prompt length is 8192 but the request contains 9000 tokens.", 8_192),
        ("Your request exceeded model token limit: 8192 (requested: 9000)", 8_192),
        ("The input (9000 tokens) is longer than the model's context length (8192 tokens).", 8_192),
        ("`inputs` tokens + `max_new_tokens` must be <= 8192.", 8_192),
        ("prompt token count of 9000 exceeds the limit of 8192", 8_192),
        ("Input length 9000 exceeds the maximum allowed input length of 8,192 tokens", 8_192),
        ("prompt too long; exceeded max context length by 1000 tokens", 0),
        ("Number of input tokens exceeds maximum length.", 0),
        ("too many tokens: size limit exceeded by 1000 tokens", 0),
        ("Please reduce the length of the messages or completion.", 0),
        ("The conversation does not fit in the model's context window", 0),
        ("Range of input length should be [1, 8192]", 0),
        ("model_context_window_exceeded", 0),
        ("Reached context length of this model", 0),
    ],
)
def test_other_wordings_of_the_same_idea_are_recognised(words, limit):
    assert read_overflow(said(words)).limit == limit


@pytest.mark.parametrize(
    "words",
    [
        "Request too large for model m on tokens per minute (TPM): Limit 6000, Requested 9000",
        "ThrottlingException: Too many tokens, please wait before trying again.",
        "Quota exceeded for metric: input_token_count, limit: 250000",
        "context deadline exceeded",
        "Invalid 'input[3].call_id': string too long. Expected a maximum length of 64.",
        "max_tokens is too large: 99999. This model supports at most 4096 completion tokens.",
        "The request took too long.",
    ],
)
def test_limits_of_other_kinds_are_not_even_without_their_status(words):
    assert read_overflow(said(words)) is None


@pytest.mark.parametrize(
    "words",
    ["too many images and documents: 105 + 0 > 100", "exceed max size for many-image requests"],
)
def test_too_many_images_tell_nothing_of_the_window(words):
    assert read_overflow(said(words)) == Overflow(0, 0, 0, of_bytes=True)


def test_a_refusal_is_found_inside_other_exceptions_and_by_its_class(raised):
    class ContextOverflowError(Exception):
        pass

    def caused(error, by):
        error.__cause__ = by
        return error

    refusal = next(raised(400, too_long("openai", 5_000, 4_096)))
    group = ExceptionGroup(
        "All models failed", [OSError(), caused(ContextOverflowError(), refusal)]
    )
    assert read_overflow(caused(RuntimeError("The run failed"), group)) == Overflow(4_096, 5_000, 0)
    assert read_overflow(ContextOverflowError("Refused.")) == Overflow(0, 0, 0)
    assert read_overflow(caused(next(raised(429, said("Slow down"))), refusal)) is None
    assert read_overflow(caused(endless := OSError(), endless)) is None
