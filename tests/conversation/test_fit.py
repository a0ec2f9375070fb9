import json
from itertools import pairwise

import pytest

import turnfold
from tests.support.histories import assistant, filler, step, user
from tests.support.validators import CHECKS, count_tokens

CHAT = [
    {"role": "system", "content": "Rules."},
    user("Go."),
    *(m for n in range(60) for m in step(n)),
]


def test_a_list_that_fits_comes_back_as_it_is():
    history = [*CHAT[:6], assistant("Done.")]
    assert turnfold.fit(history, "32k") == history
    assert turnfold.fit([], 100) == []


def test_a_growing_list_keeps_its_prefix_between_rare_folds():
    fitted = [turnfold.fit(CHAT[:end], 4_000) for end in range(2, len(CHAT) + 1, 2)]
    folds = sum(later[: len(earlier)] != earlier for earlier, later in pairwise(fitted))
    assert 1 <= folds <= 10
    assert all(count_tokens({"messages": messages}) <= 4_000 for messages in fitted)
    assert fitted[-1][0] == CHAT[0] and fitted[-1][-2:] == CHAT[-2:]
    assert "Go." in json.dumps(fitted[-1]) and "ref" not in json.dumps(fitted[-1])


@pytest.mark.parametrize(("format", "key"), [("anthropic", "messages"), ("responses", "input")])
def test_the_format_that_goes_in_comes_out(format, key):
    conversation = turnfold.open(store=":memory:")
    conversation.extend(CHAT[1:])
    history = getattr(conversation.prompt(), f"to_{format}")()[key]
    fitted = turnfold.fit(history, 2_000)
    CHECKS[format]({key: fitted})
    assert fitted[-2:] == history[-2:] and len(fitted) < len(history)


def test_ollama_messages_stay_ollama_messages():
    asking = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "ls", "arguments": {"a": 1}}}],
    }
    history = [user("Go."), asking, {"role": "tool", "tool_name": "ls", "content": "ok"}]
    _, asked, answered = turnfold.fit(history, 1_000)
    assert asked["tool_calls"][0]["function"] == {"name": "ls", "arguments": {"a": 1}}
    assert (answered["tool_name"], answered["content"]) == ("ls", "ok")


def test_tools_and_a_system_prompt_sent_beside_the_list_take_room():
    system, tools = filler("rule", 100), [{"name": "read", "description": filler("doc", 50)}]
    fitted = turnfold.fit(CHAT[1:], 3_000, system=system, tools=tools)
    assert count_tokens({"messages": fitted, "system": system, "tools": tools}) <= 3_000
    with pytest.raises(turnfold.BudgetTooSmall):
        turnfold.fit(CHAT[1:], 1_000, system=system)
