"""A prompt is decided with no write lock, and appended only if the log has not moved."""

import subprocess
import sys

import turnfold
from tests.support.histories import text_of, work
from tests.support.validators import extends

WRITE = "import sys, turnfold; turnfold.open(sys.argv[2], store=sys.argv[1]).user(sys.argv[3])"


def test_another_process_writes_during_a_decision_and_the_prompt_has_its_message(tmp_path):
    store, interruptions = tmp_path / "store.db", []

    def count(text):
        if interruptions:
            subprocess.run([sys.executable, "-c", WRITE, store, *interruptions.pop()], timeout=60)
        return len(text) // 4

    conversation = turnfold.open("job", store=store, budget=2_000, counter=count)
    conversation.user("Read on.")
    work(conversation, 12)
    conversation.unpin(conversation.pin("Gone again, which forces a fold."))
    interruptions.append(("job", "Said meanwhile."))
    prompt = conversation.prompt()
    assert not interruptions and "Said meanwhile." in text_of(prompt)
    assert conversation.prompt_count == 13


def test_each_fold_is_logged_without_recorded_text(caplog):
    conversation = turnfold.open(store=":memory:", budget=2_000)
    conversation.user("A secret task.")
    with caplog.at_level("INFO", "turnfold"):
        folds = [prompt for prompt in work(conversation, 20) if prompt.fold_reason]
    assert len(caplog.messages) == len(folds) > 0
    assert f"{folds[0].fold_reason}: {folds[0].tokens} tokens" in caplog.messages[0]
    assert "secret" not in caplog.text


def test_a_branch_goes_on_from_its_parents_prompt_and_is_rebuilt_alike(tmp_path):
    conversation = turnfold.open("job", store=tmp_path / "store.db", budget=4_000)
    conversation.user("Read on.")
    work(conversation, 30)
    parents = conversation.prompt(fold=True)
    with conversation.contexts.attempt("Try it.", name="try") as branch:
        first = branch.prompt()
        conversation.user("Said to the parent alone.")
        conversation.prompt()
        branch.assistant("Tried.")
    assert extends(first.to_openai(), parents.to_openai()) and first.fold_reason is None
    assert first.explain().cached_tokens == parents.tokens
    again = turnfold.open("job", store=tmp_path / "store.db").contexts.get_context("try")
    assert again.prompt_at(1).to_openai() == first.to_openai()
    assert "parent alone" not in text_of(again.prompt())
