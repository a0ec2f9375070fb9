import threading

import pytest

import turnfold
from tests.support.histories import opened, text_of, work
from tests.support.standin import PLAIN_TEXT, StandIn
from tests.support.validators import count_text
from turnfold.conversation import summaries


def folds(summarize, steps=40, lines=20):
    conversation = opened(budget=3_000, summarize=summarize)
    conversation.user("Fix the login bug.")
    prompts = work(conversation, steps, lines)
    assert all(prompt.tokens <= 3_000 for prompt in prompts)
    return [prompt for prompt in prompts if prompt.fold_reason]


def test_a_summary_is_asked_for_once_a_fold_and_is_quoted_beside_the_users_words():
    asked = []
    made = folds(lambda text: asked.append(text) or f"Summary number {len(asked)}.")
    assert len(asked) == len(made) > 2
    assert "Summary number 1." in asked[1]
    assert f"```quoted\nSummary number {len(asked)}.\n```" in text_of(made[-1])
    assert "Fix the login bug." in text_of(made[-1])


@pytest.mark.parametrize("summarize", [lambda _: 1 / 0, lambda _: None, lambda _: "word " * 9_000])
def test_the_fold_goes_ahead_without_a_summary_that_failed(summarize, caplog):
    texts = list(map(text_of, folds(summarize)))
    assert texts and all("Fix the login bug." in t and "summary" not in t for t in texts)
    assert "without a new summary" in caplog.text


def test_a_summariser_that_hangs_is_left_behind(monkeypatch):
    monkeypatch.setattr(summaries, "SECONDS", 0.01)
    never = threading.Event()
    assert folds(lambda _: never.wait(), steps=15)
    never.set()


def test_the_summarisers_input_is_budgeted_too():
    sizes = []
    folds(lambda text: sizes.append(count_text(text)) or "Fine.", steps=8, lines=900)
    assert sizes and max(sizes) <= 1_500


def test_the_conversation_is_free_while_the_summariser_runs():
    def summarize(text):
        conversation.pin("Set meanwhile.")
        return "Fine."

    conversation = opened(budget=2_000, summarize=summarize)
    conversation.user("Go.")
    assert "Set meanwhile." in text_of(work(conversation, 12)[-1])


@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_the_ready_summariser_works_with_either_sdk(client):
    with StandIn() as scripted:
        summarize = turnfold.summarizer(getattr(scripted, client)(), "some-model")
        assert PLAIN_TEXT in text_of(folds(summarize, steps=15)[-1])
