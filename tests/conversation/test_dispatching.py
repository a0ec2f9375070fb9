import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import turnfold
from tests.support.histories import call, calling, filler, opened, user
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


def test_calls_that_share_an_id_each_get_their_own_result():
    conversation = opened()
    conversation.append(calling(call("0", path="a"), call("0", path="b")))
    for pending in conversation.pending_calls:
        conversation.dispatch(pending, lambda name, arguments: arguments["path"])
    assert [message.content for message in conversation.messages[1:]] == ["a", "b"]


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

    assert conversation.dispatch(asking(conversation), run).content.endswith("True")
    assert "The other was told" in str(conversation.prompt().to_openai())
