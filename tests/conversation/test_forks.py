import itertools
import re

import pytest

import turnfold
from tests.support.commands import command
from tests.support.histories import assistant, text_of, work
from turnfold import InvalidInput, NotFound, WrongUser

RULE = "Never close an account that has a balance."


def run(name, store=None, pin=None, **settings):
    conversation = turnfold.open(name, store=store, **{"budget": 2_000, "user": "ann"} | settings)
    if pin:
        conversation.pin(pin)
    conversation.user("Tidy up the accounts.")
    passing = conversation.pin("For a while.")
    work(conversation, 10, tools=conversation.tools())
    conversation.unpin(passing)
    conversation.prompt(conversation.tools(), fold=True)
    conversation.user("A slip.")
    conversation.rewind(len(conversation.messages) - 1)
    conversation.values.set("stage", "early")
    with conversation.contexts.attempt("Is it safe?") as branch:
        branch.assistant("It is.")
    work(conversation, 20, start=10, tools=conversation.tools())
    conversation.values.set("stage", "late")
    conversation.append(assistant("Closed the walrus account."))
    return conversation


@pytest.mark.parametrize("budget", [2_000, "auto"])
def test_a_fork_is_the_conversation_as_it_stood_before_the_call(store, budget):
    old = run("old", store, budget=budget, clock=itertools.count(1, 1_000).__next__)
    head = old._log.head
    for call in (1, 17, old.prompt_count):
        fork = old.fork(f"at-{call}", call)
        assert fork.prompt(old.tools()).to_anthropic() == old.prompt_at(call).to_anthropic()
        assert fork.prompt_count == call and not fork.search("walrus")
        assert (fork.origin, fork.user_id) == (("old", "main", call), "ann")
        assert fork.values.get("stage") == (None if call == 1 else "early")
        assert fork.usage.calls == 0
    assert old._log.head == head and old.fork("now").search("walrus")


@pytest.mark.parametrize(
    "settings",
    [
        {"budget": 3_000},
        {"budget": 32_000},
        {"pin": RULE},
        {"results": {"read": "latest"}},
        {"system": "Be careful."},
    ],
)
def test_with_other_settings_it_is_as_if_they_had_held_from_the_start(settings):
    def plain(prompt):
        return re.sub(r"\b[a-z]{2}\d+\b", "REF", text_of(prompt))

    old, expected = run("old"), run("expected", **settings)
    given = {"pins": [RULE]} if "pin" in settings else settings
    fork = old.fork("fork", 25, **given)
    assert plain(fork.prompt(old.tools())) == plain(expected.prompt_at(25))
    assert fork.prompt_count == 25 and fork.messages[-1].timestamp < old.messages[-1].timestamp
    with pytest.raises(NotFound):
        fork.recall(old.messages[3].ref)


def test_a_fork_remembers_nothing_later_than_its_call():
    turnfold.open("before", user="ann").user("The walrus was here before.")
    old = run("old", memory=True)
    turnfold.open("after", user="ann").user("The walrus came back.")
    assert [hit.conversation for hit in old.fork("f", 5).search("walrus")] == ["before"]


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("old", {}, InvalidInput),
        ("old", {"budget": 3_000}, InvalidInput),
        ("new", {"call": 99}, NotFound),
        ("new", {"call": 0}, NotFound),
        ("new", {"user": "bob"}, WrongUser),
        ("new", {"budget": "lots"}, InvalidInput),
        ("new", {"pins": ["word " * 5_000]}, turnfold.BudgetTooSmall),
    ],
)
def test_a_fork_that_cannot_be_made_leaves_nothing(name, options, error):
    old = run("old")
    with pytest.raises(error):
        old.fork(name, **options)
    assert turnfold.conversations() == ["old"] and old.search("walrus")


def test_from_a_search_of_every_conversation_to_a_fork():
    old = run("old")
    turnfold.open("other").user("No such animal.")
    (hit,) = command("search", "walrus account", "--since", "1d", "--limit=1", "--json").json
    assert (hit["conversation"], hit["role"], hit["call"]) == ("old", "assistant", old.prompt_count)
    assert command("search", "--all", "walrus", "--since", "2999-01-01", "--json").json == []
    assert "Give a date" in command("search", "walrus", "--since", "2026-13-01").problem
    assert f"call {hit['call']} " in command("show", "old").out
    assert command("timeline", "old", "--json").json[-1]["call"] == hit["call"]

    told = command(
        "fork", "old", "--call", hit["call"], "--as=f", "--budget=32k", "--pin", RULE
    ).out
    assert re.search(r"Gained text of \d\d messages.*Lost text of 0", told, re.DOTALL)
    assert RULE in told and RULE in text_of(turnfold.open("f").prompt(old.tools()))


def test_a_refolded_fork_of_a_compacted_history_finds_each_message_once():
    old = turnfold.open("compacted", store=":memory:")
    history = [{"role": "user", "content": "Go."}]
    for n in range(12):
        old.sync(history)
        old.prompt()
        history += [assistant(f"Found walrus{n}."), {"role": "user", "content": f"More {n}."}]
    old.sync(history)
    old.sync([{"role": "user", "content": "A summary of the work."}, *history[-4:]])
    fork = old.fork("again", budget=3_000)
    for conversation in (old, fork):
        hits = conversation.search("walrus11")
        assert sorted(hit.taken_back for hit in hits if "walrus11" in hit.snippet) == [False, True]
