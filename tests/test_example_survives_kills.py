"""The README's loop, on the real clients, is killed at each point and run again.

The model is scripted. A point is each line of the loop as it is reached, the inside of a tool,
and the inside of each transaction. The runs are forked from a process that has done its imports.
"""

import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import turnfold
from tests.support.standin import Call, Reply, StandIn
from turnfold.store.journal import Journal

RULES, TASK = "Be exact.", "Fix the login bug"
MY_TOOLS = [{"name": "edit", "parameters": {"type": "object", "properties": {}}}]


def agent(ask, run_my_tool):
    conversation = turnfold.open("fix-login", system=RULES, budget=32_000)
    if conversation.is_new:
        conversation.user(TASK)

    while not conversation.finished:
        for call in conversation.pending_calls:
            conversation.dispatch(call, run_my_tool)
        prompt = conversation.prompt(tools=MY_TOOLS + conversation.tools())
        conversation.append(ask(prompt))


def script(request):
    if request.results:
        return Reply("Fixed.", thinking="Both are done.")
    return Reply(calls=[Call("edit", {"file": name}) for name in "ab"], thinking="Two edits.")


def run_once(ask, folder, fatal):
    """In a child process, which kills itself at point number `fatal`. Returns its exit code."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    points, emit = iter(range(1, 1_000)), Journal.emit

    def point(*_):
        if next(points) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def emit_uncommitted(*arguments, **options):
        record = emit(*arguments, **options)
        point()
        return record

    def run_my_tool(name, arguments):
        point()
        with (folder / "ran").open("a") as ran:
            ran.write(arguments["file"])
        point()
        return "edited"

    def each_line(frame, event, _):
        point()
        return each_line

    try:
        os.environ["TURNFOLD_STORE"] = str(folder / "store.db")
        Journal.emit = emit_uncommitted
        sys.settrace(lambda frame, *_: each_line if frame.f_code is agent.__code__ else None)
        agent(ask, run_my_tool)
        os._exit(0)
    except BaseException as error:
        print(repr(error), file=sys.stderr, flush=True)
        os._exit(1)


def kill_at_every_point(sdk, root):
    import httpx2

    # A connection that is kept alive would be shared with the children.
    http = httpx2.Client(verify=False, limits=httpx2.Limits(max_keepalive_connections=0))
    if sdk == "openai":
        from openai import OpenAI

        create = OpenAI(http_client=http).chat.completions.create

        def ask(prompt):
            return create(model="gpt-5", **prompt.to_openai())
    else:
        from anthropic import Anthropic

        create = Anthropic(http_client=http).messages.create

        def ask(prompt):
            return create(model="claude", max_tokens=500, **prompt.to_anthropic())

    os.environ["TURNFOLD_STORE"] = ":memory:"
    agent(ask, lambda *_: "edited")
    gc.disable()  # a collection would copy every page of the parent into each child
    for fatal in range(1, 1_000):
        (folder := root / str(fatal)).mkdir()
        (folder / "ran").touch()
        first = run_once(ask, folder, fatal)
        if first != -signal.SIGKILL:
            break
        print(json.dumps([str(folder), run_once(ask, folder, 0)]), flush=True)
    sys.exit(first)


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_killed_at_any_point_it_carries_on_with_one_task_and_runs_no_call_twice(sdk, tmp_path):
    with StandIn(script) as provider:
        done = subprocess.run(
            [sys.executable, "-m", "tests.test_example_survives_kills", sdk, tmp_path],
            cwd=Path(__file__).parent.parent,
            env=os.environ | provider.environ,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    assert not provider.refusals

    outcomes = set()
    for folder, code in map(json.loads, done.stdout.splitlines()):
        assert code == 0, done.stderr
        messages = turnfold.open("fix-login", store=Path(folder, "store.db")).messages
        rules, task, calling, *results, final = messages
        assert (rules.text, task.text, final.content) == (RULES, TASK, "Fixed.")
        assert len(calling.tool_calls) == 2
        ran = Path(folder, "ran").read_text()
        for file, result in zip("ab", results, strict=True):
            known = result.text == "edited"
            assert known or "outcome unknown" in result.text
            outcomes.add((known, ran.count(file)))
    assert outcomes == {(True, 1), (False, 0), (False, 1)}


if __name__ == "__main__":
    kill_at_every_point(sys.argv[1], Path(sys.argv[2]))
