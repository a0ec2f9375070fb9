"""Folded against taken back: what a history that got shorter leaves within the model's reach."""

import pytest

from tests.support.histories import assistant, opened, step, user
from turnfold.conversation.context import log_of
from turnfold.state.visibility import reaches_model

HISTORY = [
    user("The code is 7291."),
    *step(1),
    *step(2),
    assistant("I have read both files."),
]


def reaches(conversation, message):
    log = log_of(conversation)
    with log.reading():
        return reaches_model(log, log.get(log.seq_of(message.ref)), "main")


@pytest.mark.parametrize(
    ("shorter", "is_compaction"),
    [
        ([user("Summary so far: I have read both files.")], True),
        ([user("Here is a summary: a code was given."), *HISTORY[-3:]], True),
        ([user("Summarise the code 1234.")], False),
        ([user("The code is [removed]."), *HISTORY[-3:]], False),
        (HISTORY[-3:], False),
        ([], False),
    ],
)
def test_only_a_compaction_leaves_what_it_replaces_within_reach(shorter, is_compaction):
    conversation = opened()
    first = conversation.sync(HISTORY)[0]
    new = conversation.sync(shorter)
    assert reaches(conversation, first) == is_compaction
    assert all(reaches(conversation, message) for message in new)


def test_rewinds_take_back_only_what_they_hide():
    conversation = opened()
    kept, gone = [conversation.user("a")], [conversation.user("b")]
    conversation.rewind(1)
    kept.append(conversation.user("c"))
    for length in (3, 2):
        gone += conversation.extend([user("d"), user("e")])
        conversation.rewind(length)
    kept.append(conversation.user("f"))
    assert all(reaches(conversation, message) for message in kept)
    assert not any(reaches(conversation, message) for message in gone)
