"""What comes back when the user asks about something folded."""

import re

import pytest

import turnfold
from tests.support.histories import (
    assistant,
    call,
    calling,
    opened,
    result,
    step,
    text_of,
    user,
    work,
)
from tests.support.validators import check_anthropic

FACT = "The billing daemon is up, and listens on port 48213 for now."
PAGE = "\n".join([*(f"disk {n} has been mounted as usual" for n in range(40)), FACT])
QUESTION = "Which port does the billing daemon listen on?"


def after_folds(*early):
    """A conversation that has folded `early` away."""
    conversation = opened(budget=1_500)
    conversation.extend([user("Check the hosts."), *early])
    work(conversation, 60)
    conversation.append(assistant("All checked."))
    assert "48213" not in text_of(conversation.prompt())
    return conversation


def checked():
    return after_folds(calling(call("s", "status", host="alpha")), result("s", PAGE))


def reminders(prompt):
    return [block.text for block in prompt.explain().blocks if block.kind == "notice"]


def test_a_question_brings_back_its_answer_without_a_fold_and_says_where_it_is_from():
    conversation = checked()
    before, source = conversation.prompt().to_openai()["messages"], conversation.messages[2].ref
    conversation.user(QUESTION)
    prompt = conversation.prompt()
    *same, asked = prompt.to_openai()["messages"]
    assert same == before and prompt.tokens <= 1_500
    assert asked["content"].startswith(QUESTION) and "disk 3 " not in asked["content"]
    assert FACT in asked["content"].partition("```quoted")[2] and source in asked["content"]
    check_anthropic(prompt.to_anthropic())
    outcome = conversation.prompt_at(prompt.number).explain().messages[2]
    assert outcome.fate == "excerpted" and "question" in outcome.reason
    assert outcome.lines[-1][1] == 41


@pytest.mark.parametrize("padding", [0, 400, 700, 1_000])
def test_the_answer_comes_also_when_the_question_causes_a_fold(padding):
    conversation = checked()
    conversation.extend([user("Go on."), assistant("so " * padding), user(QUESTION)])
    prompt = conversation.prompt()
    assert FACT in text_of(prompt) and prompt.tokens <= 1_500
    assert prompt.fold_reason or padding < 1_000


def test_what_the_prompt_has_is_not_quoted_again():
    conversation = checked()
    conversation.user(QUESTION)
    conversation.prompt()
    conversation.extend([assistant("Let me see."), user(QUESTION)])
    assert text_of(conversation.prompt()).count(FACT) == 1


@pytest.mark.parametrize("said", ["Thanks, go on.", "Is the daemon a good idea?", "", "import"])
def test_a_message_about_nothing_folded_stays_as_it_is(said):
    conversation = checked()
    conversation.user(said)
    assert not reminders(conversation.prompt())


@pytest.mark.parametrize(
    ("said", "line"),
    [
        (" ".join(f"topic{n}" for n in range(40)) + " and RETRY_CEILING", "RETRY_CEILING = 48213"),
        ("数据库端口是多少？", "数据库端口是 48213"),
        (
            "検証環境のバックアップはどこに置いてありますか？",
            "検証環境のバックアップは大阪にあります",
        ),
    ],
)
def test_a_name_is_found_in_a_long_message_and_chinese_in_a_short_one(said, line):
    page = PAGE + "\n-" * 200 + f"\n{line}"
    conversation = after_folds(calling(call("s", "status")), result("s", page))
    conversation.user(said)
    assert line in reminders(conversation.prompt())[0]


def test_text_that_an_edit_replaced_does_not_come_back():
    conversation = after_folds(
        calling(call("r", path="notes/hosts.txt")),
        result("r", PAGE),
        calling(call("e", "change", path="notes/hosts.txt", old_text=FACT, new_text="Retired.")),
        result("e", "Done."),
    )
    conversation.user(QUESTION)
    assert "48213" not in text_of(conversation.prompt())


def test_a_focus_prompt_gets_no_reminder():
    conversation = checked()
    conversation.user(QUESTION)
    assert "48213" not in text_of(conversation.prompt(focus=True))


def test_a_long_history_that_comes_all_at_once_is_looked_through_too():
    conversation = opened(budget=1_500)
    conversation.extend([user("Check the hosts."), calling(call("s")), result("s", PAGE)])
    conversation.extend(message for n in range(60) for message in step(n))
    conversation.user(QUESTION)
    assert FACT in reminders(conversation.prompt())[0]
    assert FACT in text_of(conversation.prompt(conversation.tools())), "also after a new fold"


@pytest.mark.parametrize("steps", [0, 60])
def test_a_reminder_that_comes_back_as_history_is_not_taken_for_the_users_words(steps):
    conversation = checked()
    conversation.user(QUESTION)
    asked = conversation.prompt().to_openai()["messages"][-1]["content"]
    history = [user("Check the hosts."), user("so " * 3_000 + asked)]
    if steps:
        history.append(user("Now rename it to KESTREL."))
    for n in range(steps):
        history = turnfold.fit(history + step(n), 2_000)
    sent = "\n".join(message["content"] or "" for message in turnfold.fit(history, 2_000))
    assert "48213" not in re.sub(r"(?s)```quoted\n.*?\n```", "", sent)
    assert "KESTREL" in sent or not steps


def test_a_result_that_a_rule_has_outdated_does_not_come_back():
    conversation = opened(budget=1_500, results={"status": "latest"})
    conversation.user("Check the hosts.")
    for id, page in (("old", PAGE), ("new", "Nothing is running.")):
        conversation.extend([calling(call(id, "status")), result(id, page)])
    work(conversation, 20)
    conversation.user(QUESTION)
    assert "48213" not in text_of(conversation.prompt())


@pytest.mark.parametrize(
    ("other", "fact", "question"),
    [
        ("无关内容", "数据库的备份密码保存在蓝色保险柜里", "备份密码保存在哪里？"),
        (
            "別の話です",
            "バックアップの鍵は青い金庫にあります",
            "バックアップの鍵はどこ？",
        ),
    ],
)
def test_a_passage_in_a_dense_script_is_shortened_to_a_small_room(other, fact, question):
    page = "\n".join([*[other] * 60, fact, *[other] * 60])
    conversation = after_folds(calling(call("w", "wiki")), result("w", page))
    assert fact not in text_of(conversation.prompt())
    conversation.user(question)
    assert fact in text_of(conversation.prompt())


@pytest.mark.parametrize("said", [QUESTION, "Restart the billing daemon that listens on a port."])
def test_a_reminder_ends_on_a_short_question_and_never_repeats_an_order(said):
    conversation = checked()
    conversation.user(said)
    (reminder,) = reminders(conversation.prompt())
    assert FACT in reminder and reminder.endswith(said) == (said == QUESTION)
