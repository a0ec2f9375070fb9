import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import chain, repeat
from types import SimpleNamespace

import pytest

import turnfold
from turnfold.store import journal


@pytest.fixture
def conversation(store):
    return turnfold.open("work", store=store, system="Be brief.")


def said(messages):
    return [message.content for message in messages]


def sent(context):
    return json.dumps(context.prompt().to_openai())


def test_main_is_the_conversation_itself(conversation):
    assert conversation.contexts.get_context() is conversation
    assert conversation.contexts.get_context_names() == ["main"]


def test_side_work_stays_out_of_the_main_prompt_and_survives_reopening(conversation, store):
    conversation.user("main question")
    side = conversation.contexts.get_context("research")
    side.user("side question")
    side.assistant("", [{"name": "look", "arguments": {}}])
    side.tool("side result")

    assert "side" not in sent(conversation)
    assert "side result" in sent(side)
    assert "Be brief." in sent(side)
    assert "main question" not in sent(side)
    again = turnfold.open("work", store=store).contexts
    assert again.get_context_names() == ["main", "research"]
    assert said(again.get_context("research").messages) == ["side question", "", "side result"]


def test_a_branch_shares_the_past_and_nothing_after_it(conversation):
    shared = conversation.user("shared")
    branch = conversation.contexts.get_context("idea", branch_from="main")
    conversation.assistant("only main")
    branch.assistant("only branch")
    twig = conversation.contexts.get_context("twig", branch_from=branch)
    conversation.rewind(1)

    assert said(twig.messages) == said(branch.messages) == ["Be brief.", "shared", "only branch"]
    assert branch.messages[1].ref == shared.ref
    assert said(conversation.contexts.get_full_context()).count("shared") == 1


def test_branching_copies_no_message(conversation):
    conversation.extend({"role": "user", "content": f"turn {n}"} for n in range(300))
    before = conversation._log.head
    branch = conversation.contexts.get_context("idea", branch_from=conversation)
    assert len(branch.messages) == 301
    assert conversation._log.head - before == 2


def test_a_branch_from_nowhere_makes_no_context(conversation):
    with pytest.raises(turnfold.NotFound, match="'nowhere'"):
        conversation.contexts.get_context("idea", branch_from="nowhere")
    with pytest.raises(turnfold.InvalidInput, match="another conversation"):
        conversation.contexts.no_context(branch_from=turnfold.open("other", store=":memory:"))
    assert conversation.contexts.get_context_names() == ["main"]


@pytest.mark.parametrize("name", ["", None, 7, "a\nb", "x" * 401])
def test_a_bad_name_is_refused(conversation, name):
    with pytest.raises(turnfold.InvalidInput, match="context's name"):
        conversation.contexts.get_context(name)


def test_throwaway_contexts_are_numbered_and_recorded(conversation, store):
    conversation.contexts.no_context().user("scratch")
    conversation.contexts.get_context("named")
    conversation.contexts.get_context("jit", temporary=True)
    again = turnfold.open("work", store=store).contexts

    assert again.no_context().name == "_tmp_1"
    temporary = again.get_temp_contexts()
    assert list(temporary) == ["_tmp_0", "jit", "_tmp_1"]
    assert said(temporary["_tmp_0"].messages) == ["scratch"]


def test_threads_get_distinct_throwaway_contexts(conversation):
    with ThreadPoolExecutor(4) as pool:
        names = set(pool.map(lambda _: conversation.contexts.no_context().name, range(20)))
    assert names == {f"_tmp_{n}" for n in range(20)}


WORKER = """
import sys, turnfold
contexts = turnfold.open("work", store=sys.argv[1]).contexts
print("ready", flush=True)
sys.stdin.read()
for n in range(15):
    contexts.no_context().user(f"{sys.argv[2]}{n}")
"""


def test_processes_get_distinct_throwaway_contexts(conversation, store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, store, w], **pipes) for w in "abc"]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    for worker in workers:
        with worker:
            assert worker.wait() == 0

    temporary = conversation.contexts.get_temp_contexts()
    assert list(temporary) == [f"_tmp_{n}" for n in range(45)]
    assert sorted(said(context.messages) for context in temporary.values()) == sorted(
        [f"{worker}{n}"] for worker in "abc" for n in range(15)
    )


def test_an_attempt_hands_up_only_the_request_and_the_answer(conversation):
    conversation.user("earlier")
    conversation.assistant("noted")
    before = conversation.prompt().to_openai()["messages"]
    with conversation.contexts.attempt("Plot it") as branch:
        assert "earlier" in sent(branch)
        branch.assistant("first try", [{"name": "run", "arguments": {}}])
        branch.tool("ZeroDivisionError", is_error=True)
        branch.assistant("Here is the plot.")

    assert said(conversation.messages)[3:] == ["Plot it", "Here is the plot."]
    assert conversation.prompt().to_openai()["messages"][: len(before)] == before
    assert "ZeroDivisionError" not in sent(conversation)
    assert "ZeroDivisionError" in said(conversation.contexts.get_temp_contexts()["_tmp_0"].messages)


def test_an_attempt_that_raises_keeps_its_error_to_itself(conversation):
    with pytest.raises(RuntimeError), conversation.contexts.attempt("Plot it") as branch:
        branch.assistant("half an answer")
        raise RuntimeError("gave up")

    assert conversation.is_new
    assert branch.messages[-1].content == "RuntimeError: gave up"
    assert branch.messages[-1].is_error


def test_an_attempt_without_an_answer_of_its_own_hands_up_nothing(conversation):
    conversation.user("earlier")
    conversation.assistant("an old answer")
    with conversation.contexts.attempt("unanswered"):
        pass
    with conversation.contexts.attempt("taken back") as branch:
        branch.rewind(3)
    assert said(conversation.messages) == ["Be brief.", "earlier", "an old answer"]


def test_attempts_nest(conversation):
    with conversation.contexts.attempt("outer", name="job") as outer:
        with conversation.contexts.attempt("inner", parent=outer) as inner:
            inner.assistant("inner answer")
        outer.assistant("outer answer")

    assert said(outer.messages)[1:] == ["outer", "inner", "inner answer", "outer answer"]
    assert said(conversation.messages)[1:] == ["outer", "outer answer"]
    with pytest.raises(turnfold.InvalidInput, match="already"):
        conversation.contexts.attempt("again", name="job").__enter__()


def test_a_bad_request_leaves_no_context_behind(conversation):
    with pytest.raises(turnfold.InvalidInput):
        conversation.contexts.attempt(object()).__enter__()
    assert conversation.contexts.get_context_names() == ["main"]


def test_timestamps_are_aware_and_never_sent(conversation):
    message = conversation.user("hello")
    prompt = conversation.prompt()
    assert message.timestamp.utcoffset() == timedelta(0)
    for request in (prompt.to_openai(), prompt.to_responses(), prompt.to_anthropic()):
        assert "timestamp" not in json.dumps(request)
        assert str(message.timestamp.year) not in json.dumps(request)


@pytest.mark.parametrize("seconds", [[5, 5, 5, 5], [9, 7, 5, 3], [1, 9, 2, 9]], ids=str)
def test_the_timeline_keeps_its_order_when_the_clock_ties_or_steps_back(
    store, monkeypatch, seconds
):
    conversation = turnfold.open("work", store=store)
    other = turnfold.open("work", store=store)
    speakers = [other.contexts.get_context("b"), conversation.contexts.get_context("a")] * 2
    start = journal.time.time_ns()
    ticks = (start + second * 10**9 for second in chain(seconds, repeat(0)))
    monkeypatch.setattr(journal, "time", SimpleNamespace(time_ns=lambda: next(ticks)))
    for n, speaker in enumerate(speakers):
        speaker.user(str(n))

    timeline = conversation.contexts.get_full_context()
    assert [m.context + m.content for m in timeline] == ["b0", "a1", "b2", "a3"]
    times = [message.timestamp for message in timeline]
    assert times == sorted(times)


def test_the_timeline_can_be_narrowed(conversation):
    contexts = conversation.contexts
    for name in ("a", "b", "main", "a"):
        contexts.get_context(name).user(f"in {name}")

    assert said(contexts.get_full_context(["b", "a", "a"])) == ["in a", "in b", "in a"]
    assert said(contexts.get_full_context("main")) == ["Be brief.", "in main"]
    assert contexts.get_full_context([]) == []
    with pytest.raises(turnfold.NotFound, match="'c'"):
        contexts.get_full_context(["c"])
    with pytest.raises(turnfold.InvalidInput):
        contexts.get_full_context(7)
