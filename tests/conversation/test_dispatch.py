import asyncio
import itertools
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import turnfold
from tests.support.histories import call, calling, filler, opened, result, user
from tests.support.validators import count_text


def asking(conversation, name="read", **arguments):
    conversation.assistant(tool_calls=[{"name": name, "arguments": arguments}])
    (pending,) = conversation.pending_calls
    return pending


def never(name, arguments):
    raise SystemExit("must not run")


def test_a_call_runs_once_with_parsed_arguments():
    conversation = opened()
    pending = asking(conversation, path="a.py")
    answer = conversation.dispatch(pending, lambda name, arguments: {name: arguments})
    assert answer.content == '{"read": {"path": "a.py"}}'
    assert conversation.dispatch(pending, never) == answer
    conversation.assistant("Done.")
    assert conversation.dispatch(pending, never) == answer


def test_an_exception_and_bad_json_become_error_results():
    conversation = opened()
    failed = conversation.dispatch(asking(conversation), lambda *_: {}["key"])
    assert (failed.is_error, failed.content) == (True, "KeyError: 'key'")
    conversation.append(calling({"id": "b", "function": {"name": "read", "arguments": "{oops"}}))
    refused = conversation.dispatch("b", never)
    assert refused.is_error and "JSON" in refused.content


def test_a_call_that_was_cut_off_is_not_run_again(store):
    conversation = turnfold.open("job", store=store)
    pending = asking(conversation)
    with pytest.raises(SystemExit):
        conversation.dispatch(pending, never)
    answer = turnfold.open("job", store=store).dispatch(pending, never)
    assert "outcome unknown" in answer.content


def test_two_threads_with_one_call_share_one_run_and_no_lock_is_held(store):
    conversation, runs = turnfold.open("job", store=store), []
    pending, running, may_end = asking(conversation), threading.Event(), threading.Event()

    def run(name, arguments):
        runs.append(name)
        running.set()
        return may_end.wait(60)

    with ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(conversation.dispatch, pending, run) for _ in range(2)]
        running.wait(60)
        conversation.pin("Written meanwhile.")
        may_end.set()
    assert runs == ["read"] and answers[0].result() == answers[1].result()


def pairs(conversation):
    """Each call's path with the result that the model is shown for it."""
    sent = conversation.prompt().to_openai()["messages"]
    asked = {c["id"]: c["function"]["arguments"] for m in sent for c in m.get("tool_calls", ())}
    results = (m for m in sent if m["role"] == "tool")
    return [(json.loads(asked[m["tool_call_id"]])["path"], m["content"]) for m in results]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("form", ["pending", "the server's"])
def test_calls_that_share_an_id_each_run_once_and_get_their_own_result(order, form):
    conversation, given, ran = opened(), [call("0", path=path) for path in "abc"], []
    conversation.append(calling(*given))
    calls = conversation.pending_calls if form == "pending" else given
    for place in order * 2:
        conversation.dispatch(calls[place], lambda _, a: ran.append(a["path"]) or a["path"])
    assert sorted(ran) == ["a", "b", "c"]
    assert pairs(conversation) == [("a", "a"), ("b", "b"), ("c", "c")]


def test_results_that_share_an_id_answer_their_calls_in_order():
    conversation = opened()
    history = [user("Go."), calling(call("0", path="a"), call("0", path="b"))]
    history += [result("0", "a"), result("0", "b")]
    conversation.sync(history)
    assert pairs(conversation) == [("a", "a"), ("b", "b")]
    assert conversation.sync(json.loads(json.dumps(history))) == []


def test_waiting_for_a_running_call_holds_no_thread():
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        return await asyncio.gather(*(conversation.aio.dispatch(pending, run) for _ in range(4)))

    async def run(name, arguments):
        runs.append(name)
        await asyncio.sleep(0.05)
        return "once"

    conversation, runs = opened(), []
    pending = asking(conversation)
    assert [answer.content for answer in asyncio.run(main())] == ["once"] * 4
    assert runs == ["read"]


@pytest.mark.parametrize("kind", ["thread", "coroutine"])
def test_a_cancelled_and_retried_call_has_one_result(kind):
    conversation, running, may_end = opened(), threading.Event(), threading.Event()
    pending = asking(conversation)

    def in_thread(name, arguments):
        running.set()
        return may_end.wait(60) and "refunded"

    async def on_loop(name, arguments):
        running.set()
        await asyncio.sleep(60)

    async def main():
        run = in_thread if kind == "thread" else on_loop
        first = asyncio.ensure_future(conversation.aio.dispatch(pending, run))
        await asyncio.to_thread(running.wait, 60)
        first.cancel()
        retry = asyncio.ensure_future(conversation.aio.dispatch(pending, never))
        await asyncio.sleep(0.05)
        may_end.set()
        return await retry

    answer = asyncio.run(main())
    assert ("refunded" if kind == "thread" else "outcome unknown") in answer.content
    assert [message for message in conversation.messages if message.role == "tool"] == [answer]


def test_a_call_that_was_rewound_while_it_ran_does_not_answer_a_new_one_with_its_id():
    conversation = opened()
    conversation.extend([user("Go."), calling(call("0", path="a"))])

    def run(name, arguments):
        conversation.rewind(1)
        conversation.append(calling(call("0", path="b")))
        return "a"

    conversation.dispatch(conversation.pending_calls[0], run)
    assert [pending.arguments for pending in conversation.pending_calls] == ['{"path": "b"}']


def test_an_unrecorded_call_is_refused():
    with pytest.raises(turnfold.NotFound):
        opened().dispatch(call("a"), never)


@pytest.mark.parametrize("text", [filler("x", 300), "one long line " * 900], ids=["lines", "line"])
def test_recall_pages_through_everything_and_each_page_fits(text):
    conversation, pages = opened(budget=2_000), []
    ref = conversation.user(text).ref
    while not pages or "That is all" not in pages[-1]:
        pending = asking(conversation, "turnfold_recall", ref=ref, page=len(pages) + 1)
        pages.append(conversation.dispatch(pending).content)
    assert max(map(count_text, pages)) <= 400
    bodies = [page.rpartition("\n")[0] for page in pages]
    assert ("\n" if "\n" in text else "").join(bodies) == text


def test_recall_picks_lines_and_search_finds_refs():
    conversation = opened()
    ref = conversation.append(user(filler("x", 50) + "\nthe vault code is 7391")).ref
    found = conversation.dispatch(asking(conversation, "turnfold_search", query="vault code"))
    assert re.match(rf"{ref} .*7391", found.content)
    pending = asking(conversation, "turnfold_recall", ref=ref, first_line="2", last_line=3)
    assert conversation.dispatch(pending).content.split("\n")[:2] == filler("x", 3).split("\n")[1:]


@pytest.mark.parametrize(
    "arguments", [{}, {"ref": "zz9"}, {"first_line": 9}, {"page": 2}, {"page": -1}, {"page": [1]}]
)
def test_a_bad_recall_tells_the_model_why(arguments):
    conversation = opened()
    given = {"ref": conversation.user("Short.").ref, **arguments} if arguments else {}
    assert conversation.dispatch(asking(conversation, "turnfold_recall", **given)).is_error


def test_a_call_that_another_process_is_running_is_not_run_twice(tmp_path):
    store = tmp_path / "shared.db"
    conversation = turnfold.open("job", store=store)
    other = (
        "import sys, turnfold; c = turnfold.open('job', store=sys.argv[1]);"
        "print(c.dispatch(c.pending_calls[0], lambda *_: 'ran twice').content)"
    )

    def run(name, arguments):
        told = subprocess.check_output([sys.executable, "-c", other, store], text=True)
        return f"The other was told: {'outcome unknown' in told}"

    pending = asking(conversation)
    assert conversation.dispatch(pending, run).content.endswith("True")
    answered = [r.call_id for message in conversation.messages for r in message.tool_results]
    assert answered.count(pending.id) == 1
    assert "The other was told" in str(conversation.prompt().to_openai())


def test_messages_that_are_recorded_again_keep_the_ids_that_were_made_for_them():
    conversation = opened()
    conversation.user("Go.")
    conversation.dispatch(asking(conversation, path="a"), lambda *_: "a")
    conversation.sync([user("Edited."), *conversation.messages[1:]])
    assert pairs(conversation) == [("a", "a")]
