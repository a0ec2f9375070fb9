"""Contexts as subagents. Replies are scripted."""

import json

import pytest

import turnfold
from turnfold.conversation.contexts import private_context
from turnfold.conversation.matcher import additions
from turnfold.state.visibility import reaches_model


@pytest.fixture
def boss():
    conversation = turnfold.open(store=":memory:", system="Be the boss.", budget=50_000)
    conversation.user("Write the report.")
    return conversation


def sent(context):
    return json.dumps(context.prompt().to_openai())


def delegates(context, *tasks):
    context.assistant("", [{"name": "delegate", "arguments": {"task": task}} for task in tasks])


def reaches(context, message):
    log = context._log
    with log.reading():
        return reaches_model(log, log.get(log.seq_of(message.ref)), context._core.context)


def test_a_context_keeps_its_own_size_and_its_branches_inherit_it(store):
    conversation = turnfold.open("c", store=store, budget=50_000)
    conversation.contexts.get_context("small", budget="2k", model="qwen3:8b").user("Hi.")
    contexts = turnfold.open("c", store=store).contexts
    assert contexts.get_context("small").prompt().budget == 2_000
    assert contexts.no_context(branch_from="small").prompt().budget == 2_000
    contexts.get_context("small", window=8_000).user("More.")
    assert contexts.get_context("small").prompt().budget == 6_000
    assert contexts.no_context(budget="auto", window=80_000).prompt().budget == 70_000
    assert conversation.budget == 50_000
    assert contexts.get_context_names() == ["main", "small", "_tmp_0", "_tmp_1"]


def test_a_workers_overflow_leaves_the_others_budget_alone(boss):
    worker = boss.contexts.get_context("worker", model="qwen3:8b")
    worker.user("words here " * 3_000)
    worker.prompt()
    assert worker.overflowed(Exception("This model's maximum context length is 4096 tokens."))
    assert worker.prompt().budget < 4_096
    assert boss.prompt().budget == 50_000


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("new", {"budget": 2_000, "window": 4_000}),
        ("new", {"budget": "much"}),
        ("main", {"budget": 2_000}),
        ("main", {"isolated": True}),
    ],
)
def test_options_that_cannot_hold_are_refused(boss, name, options):
    with pytest.raises(turnfold.InvalidInput):
        boss.contexts.get_context(name, **options)
    assert boss.contexts.get_context_names() == ["main"]


@pytest.mark.parametrize("returned", [None, "Checked: 42."])
def test_an_attempt_inside_a_dispatched_call_answers_that_call(boss, returned):
    def run(name, arguments):
        with boss.contexts.attempt(arguments["task"]) as worker:
            assert "unknown" not in sent(worker) and "Write the report." in sent(worker)
            worker.assistant(f"Did: {arguments['task']}")
        return returned

    delegates(boss, "Add.", "Plot.")
    for call in reversed(boss.pending_calls):
        boss.dispatch(call, run)
    assert [(m.role, m.content) for m in boss.messages[3:]] == [
        ("tool", returned or "Did: Plot."),
        ("tool", returned or "Did: Add."),
    ]


def test_without_dispatch_an_attempt_answers_the_call_that_asked_for_it(boss):
    delegates(boss, "Add.", "Plot.")
    adding = boss.pending_calls[0]
    with boss.contexts.attempt("Plot.") as worker:
        worker.assistant("Plotted.")
    assert (boss.pending_calls, boss.messages[-1].role) == ([adding], "tool")
    assert "unknown" not in sent(boss.contexts.no_context(branch_from="main"))


def test_an_isolated_context_and_its_branches_get_no_shared_state(boss):
    boss.pin("The pin is 7291.")
    boss.values.add("total", 7291)
    boss.values.show_in_brief("total")
    worker = boss.contexts.no_context(isolated=True)
    worker.user("Count.")
    for context in (worker, boss.contexts.no_context(branch_from=worker)):
        assert context.prompt().to_openai()["messages"] == [{"role": "user", "content": "Count."}]
    worker.assistant("", [{"name": "turnfold_notes", "arguments": {"key": "a", "text": "b"}}])
    assert worker.dispatch(worker.pending_calls[0]).is_error


def test_a_model_reaches_only_what_its_context_may_see(boss):
    early = boss.messages[-1]
    branch = boss.contexts.no_context(branch_from="main", isolated=True)
    late, own = boss.assistant("Later."), branch.user("Mine.")
    below = boss.contexts.no_context(branch_from=branch).user("Below.")
    assert [reaches(branch, m) for m in (early, late, own, below)] == [True, False, True, True]
    assert reaches(boss, own)

    apart = private_context(boss, "agent", isolated=False)
    assert not reaches(apart, early) and not reaches(boss, apart.user("Apart."))

    with pytest.raises(KeyError), boss.contexts.attempt("Try.") as failed:
        wrong = failed.assistant("A wrong turn.")
        raise KeyError
    assert reaches(failed, wrong) and not reaches(boss, wrong)

    draft = boss.contexts.no_context(branch_from="main")
    draft.rewind(2)
    assert reaches(boss, late) and not reaches(draft, late)


def test_a_replaced_system_prompt_is_taken_back(boss):
    old = boss.messages[0]
    assert reaches(boss, old)
    boss.sync([{"role": "system", "content": "Be kind."}, boss.messages[1]])
    assert not reaches(boss, old)


def test_what_a_summary_replaced_is_folded_for_as_long_as_the_summary_stays():
    def chat(*texts):
        return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]

    conversation = turnfold.open(store=":memory:")
    _, _, old, *_, copied = conversation.sync(chat("Monday.", *(f"{c}." for c in "ABCDEFG")))
    conversation.sync(chat("Monday.", "A summary of it.", "F.", "G."))
    assert reaches(conversation, old) and not reaches(conversation, copied)
    removed = conversation.user("A secret.")
    conversation.sync(chat("Tuesday.", "A summary of it.", "F.", "G."))
    assert reaches(conversation, old) and not reaches(conversation, removed)
    conversation.sync(chat("Afresh."))
    assert not reaches(conversation, old)


def test_a_providers_compaction_folds_what_goes_before_it_and_nothing_after():
    def item(role, text):
        return {"type": "message", "role": role, "content": text}

    ask, compaction = item("user", "Fix it."), {"type": "compaction", "encrypted_content": "x"}
    conversation = turnfold.open(store=":memory:")
    steps = [item("assistant", "A."), item("user", "B.")] * 2
    step = conversation.sync([ask, *steps, compaction])[1]
    late = conversation.sync([ask, compaction, item("user", "C.")])[-1]
    conversation.extend([item("assistant", "D."), item("user", "E."), item("assistant", "F.")])
    conversation.sync([item("user", "Mend it."), compaction])
    assert reaches(conversation, step) and not reaches(conversation, late)


@pytest.mark.parametrize(
    ("history", "asked", "added"),
    [
        ("abc", "abcx", {3}),
        ("abc", "xyabc", {0, 1}),
        ("aab", "axab", {1}),
        ("abc", "abca", {3}),
        ("abc", "cx", {1}),
        ("abc", "axc", set()),
        ("abc", "abx", set()),
        ("a", "x", set()),
    ],
)
def test_an_addition_is_told_from_an_edit(history, asked, added):
    assert additions(history, asked) == added
