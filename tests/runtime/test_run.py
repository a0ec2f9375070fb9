"""`Runtime.run`, with a scripted model and the real kernel."""

import json
import threading
import uuid

import pytest

import turnfold
from tests.support.planners import agent, plan, python, subtask
from tests.support.standin import Call, Failure, Reply
from turnfold.runtime import LocalSandbox, ModelError, SandboxError

FORMATS = pytest.mark.parametrize("format", ["openai", "anthropic"])


def look(place: str) -> str:
    """Look in a place."""
    return f"nothing in {place}"


def statuses(runtime):
    tasks = runtime.conversation.plan.goal.tasks
    return {s.description: s.status for task in tasks for s in task.subtasks}


@pytest.fixture
def upload(tmp_path):
    path = tmp_path / f"{uuid.uuid4()}__titanic.csv"
    path.write_text("class,survived\n1,1\n1,1\n3,0\n3,1\n")
    return path


@FORMATS
def test_a_second_round_of_analysis_builds_on_the_first(start, sandbox, upload, format):
    load = (
        "import pandas as pd\nrates = pd.read_csv('titanic.csv').groupby('class').survived.mean()"
    )
    script = agent(
        [plan("Load", subtask("Plot", ["rates.png"])), plan("Lowest")],
        Load=[python(f"{load}\nprint(rates[3])"), lambda r: f"Third class: {r.results[-1][:3]}"],
        Plot=[python("rates.plot.bar().figure.savefig('rates.png')"), "Plotted."],
        Lowest=[python("print(rates.idxmin()); rates.plot();"), lambda r: r.results[-1][:1]],
    )
    runtime = start(script, format=format, sandbox=sandbox)
    (path,) = runtime.upload([upload])

    first = runtime.run("Plot survival by class")
    assert (first.status, first.answer, first.steps) == ("completed", "Plotted.", 5)
    assert runtime.conversation.plan.probe_state == {"rates.png exists": True}
    assert runtime.run("Which class did worst?").answer == "3"

    workspace = runtime.conversation.workspace.to_dict()
    assert [made["name"] for made in workspace["artifacts"]] == ["rates.png", "plot_1.png"]
    assert workspace["analyses"][0]["summary"] == "Third class: 0.5"
    assert (sandbox.folder / "plot_1.png").read_bytes().startswith(b"\x89PNG")
    second_plan = runtime.provider.requests[5].text
    assert path in second_plan
    assert "rates.png" in second_plan
    assert not any(upload.name[:36] in request.text for request in runtime.provider.requests)
    assert not runtime.provider.refusals


def test_a_wrong_path_is_mended_from_the_advice(start, sandbox, upload):
    def follow_advice(request):
        line = request.results[-1].partition("Load it with: ")[2].partition("\n")[0]
        return python(f"import pandas as pd\n{line}\nprint(len(df))")

    wrong = python("open('/mnt/data/Titanic.csv')")
    script = agent(plan("Count"), Count=[wrong, follow_advice, lambda r: r.results[-1]])
    runtime = start(script, sandbox=sandbox)
    runtime.upload(upload)
    assert runtime.run("Count the rows").answer == "4"
    summary = runtime.conversation.workspace.get_summary()
    assert (summary["wrong_path_errors"], summary["recovered"]) == (1, 1)


def test_a_loop_blocks_its_subtask_and_the_task_is_replanned(start, sandbox):
    script = agent(
        [plan("Circle", "Later"), json.dumps({"subtasks": [subtask("Other")]})],
        Circle=[python("print('the same')")],
        Other=[python("print('new')"), "Found."],
    )
    runtime = start(script, sandbox=sandbox)
    assert runtime.run("Find it").answer == "Found."
    assert statuses(runtime) == {"Other": "completed"}
    replanning = [r.text for r in runtime.provider.requests if not r.tools][1]
    assert "3 times in a row" in replanning.partition("is stuck")[2]


def test_replanning_is_bounded(start):
    script = agent(plan("Hopeless", "Later"), Hopeless=["FAILED: no such data"])
    runtime = start(script, max_replans=1)
    outcome = runtime.run("Find it")
    assert (outcome.status, outcome.steps) == ("failed", 6)
    assert "no such data" in outcome.reason
    assert not outcome
    assert statuses(runtime) == {"Hopeless": "blocked", "Later": "pending"}
    assert runtime.run("Find it").steps == 0


@pytest.mark.parametrize(
    ("planned", "moves", "reason"),
    [
        (subtask("Work", ["out.csv"]), ["All done!"], "out.csv exists"),
        ("Work", [python("1 / 0"), "All done!"], "ZeroDivisionError"),
        ("Work", [Reply("It is nearly", truncated=True)], "cut off"),
        ("Work", [" "], "empty"),
        ("Work", [lambda r: python(f"print({len(r.turns)})")], "not finished in 3 steps"),
    ],
)
def test_a_subtask_is_not_done_because_the_model_stops(start, sandbox, planned, moves, reason):
    script = agent(plan(planned), Work=moves)
    outcome = start(script, sandbox=sandbox, max_replans=0, subtask_steps=3).run("Do it")
    assert outcome.status == "failed"
    assert reason in outcome.reason


def test_the_users_probes_hold_up_only_the_last_subtask(start):
    mended = []

    def mend() -> None:
        mended.append(True)

    last = [lambda r: Call("mend") if "✗ tests pass" in r.text and "Attempt 1" in r.text else "No."]
    script = agent(plan("First", "Last"), First=["Read it."], Last=[*last, "Mended."])
    runtime = start(script, tools=[mend], probes={"tests pass": lambda: mended})
    assert runtime.run("Mend it").answer == "Mended."
    assert [s.attempts for s in runtime.conversation.plan.goal.tasks[0].subtasks] == [1, 2]
    mended.clear()
    assert runtime.run("Mend it").status == "failed"


@pytest.mark.parametrize(
    "reply",
    ["Sure!", "{", "[1]", '{"tasks": []}', '{"tasks": [7, {"description": " "}]}', '{"a":' * 9_999],
    ids=lambda reply: reply[:20],
)
def test_an_unusable_plan_falls_back_to_one_task(start, reply):
    runtime = start(agent(reply, Greet=["Hello."]))
    assert runtime.run("Greet me").answer == "Hello."
    assert statuses(runtime) == {"Greet me": "completed"}


def test_the_plan_is_asked_for_with_a_schema_and_kept_out_of_main(start):
    runtime = start(agent(f"Here:\n```json\n{plan('Greet')}\n```", Greet=["Hello."]))
    runtime.run("Say hello")
    schema = runtime.provider.requests[0].body["response_format"]["json_schema"]["schema"]
    assert schema["required"] == ["tasks"]
    assert statuses(runtime) == {"Greet": "completed"}
    assert not any("subtasks" in message.content for message in runtime.conversation.messages)


def test_a_subtask_sees_its_own_branch_and_not_later_tasks(start):
    tasks = [{"description": f"{n} task", "subtasks": [n]} for n in ("Early", "Late")]
    runtime = start(agent(json.dumps({"tasks": tasks}), Early=["One."], Late=["Two."]))
    assert runtime.run("Do both").answer == "Two."
    _, early, late = (request.text for request in runtime.provider.requests)
    assert "Early task" in early
    assert "Late" not in early
    assert "Late task" in late


def test_independent_subtasks_run_at_once_in_their_own_contexts_and_kernels(start, sandbox):
    def meet(me, other):
        return python(
            f"import os, time\nmine = {me!r}\nopen(mine, 'w').close()\n"
            f"while not os.path.exists({other!r}): time.sleep(0.01)\nprint(mine)"
        )

    def echo(request):
        return f"Met as {request.results[-1].split()[0]}."

    apart = [subtask("A", depends_on=[]), subtask("B", depends_on=[])]
    script = agent(
        plan(*apart, subtask("Join", depends_on=[1, 2])),
        A=[meet("a", "b"), echo],
        B=[meet("b", "a"), echo],
        Join=[lambda r: f"{'Met as a.' in r.text} {'Met as b.' in r.text}"],
    )
    runtime = start(script, sandbox=sandbox, parallel=2)
    assert runtime.run("Meet").answer == "True True"
    own = [message.text for message in runtime.get_full_context(["subtask_1.1"])]
    assert own[-1] == "Met as a."
    assert not any(message.tool_calls for message in runtime.conversation.messages)


def test_a_blocked_parallel_subtask_is_replanned_before_what_needs_it(start):
    first = [subtask("Bad", depends_on=[]), subtask("Good", depends_on=[])]
    tasks = [
        {"description": "Gather", "subtasks": first},
        {"description": "Report", "subtasks": [subtask("Join", depends_on=[1, 2])]},
    ]
    script = agent(
        [json.dumps({"tasks": tasks}), json.dumps({"subtasks": ["Better"]})],
        Bad=["FAILED"],
        Good=["Good is in."],
        Better=["Better is in."],
        Join=[lambda r: str("Better is in." in r.text and "Good is in." in r.text)],
    )
    assert start(script, parallel=3).run("Report").answer == "True"


@pytest.mark.parametrize("parallel", [1, 2])
def test_the_step_limit_ends_a_run_and_the_next_goes_on(start, store, parallel):
    places = []

    def visit(place: str) -> str:
        places.append(place)
        return place

    moves = [*(Call("visit", {"place": place}) for place in "abc"), "Done."]
    script = agent(plan("Tour"), Tour=moves)
    options = {"tools": [visit], "parallel": parallel, "max_steps": 3}
    stopped = start(script, turnfold.open("tour", store=store), **options).run("Go")
    assert (stopped.status, stopped.steps) == ("step_limit", 3)
    resumed = start(script, turnfold.open("tour", store=store), **options).run("Go")
    assert (resumed.status, resumed.steps) == ("completed", 2)
    assert places == ["a", "b", "c"]


@FORMATS
def test_the_token_limit_counts_what_the_server_reports(start, format):
    script = agent(plan("Tour"), Tour=[lambda r: Call("look", {"place": str(len(r.turns))})])
    runtime = start(script, format=format, tools=[look], max_tokens=2_000)
    outcome = runtime.run("Go")
    assert outcome.status == "token_limit"
    assert sum(request.tokens for request in runtime.provider.requests) < outcome.tokens < 2_100


@FORMATS
def test_a_window_smaller_than_the_budget_is_learned(start, format):
    def read(page: int) -> str:
        return " ".join(f"word{page}x{n}" for n in range(250))

    pages = iter(range(5))
    moves = [lambda r: Call("read", {"page": p}) if (p := next(pages, -1)) >= 0 else "Read."]
    script = agent(plan("Read"), Read=moves)
    runtime = start(script, format=format, window=3_000, tools=[read])
    assert runtime.run("Read the book").answer == "Read."
    assert len(runtime.provider.refusals) == 1


def test_a_fault_of_the_server_costs_no_attempt(start):
    replies = [plan("Greet"), Failure(500), "Hello."]
    runtime = start(replies)
    with pytest.raises(ModelError, match="500"):
        runtime.run("Say hello")
    assert runtime.run("Say hello").answer == "Hello."
    assert [m.role for m in runtime.conversation.messages] == [
        "system",
        "user",
        "user",
        "assistant",
    ]


def test_ctrl_c_stops_the_other_workers(start):
    resume, workers = threading.Event(), []

    def wait() -> None:
        workers.append(threading.current_thread())
        both.wait(60)
        resume.wait(60)

    def interrupt() -> None:
        both.wait(60)
        raise KeyboardInterrupt

    both = threading.Barrier(2)
    apart = plan(subtask("A", depends_on=[]), subtask("B", depends_on=[]))
    script = agent(apart, A=[Call("wait"), "Done."], B=[Call("interrupt")])
    runtime = start(script, tools=[wait, interrupt], parallel=2)
    with pytest.raises(KeyboardInterrupt):
        runtime.run("Go")
    resume.set()
    workers[0].join(60)
    assert len(runtime.provider.requests) == 3
    assert statuses(runtime) == {"A": "in_progress", "B": "in_progress"}


def test_a_sandbox_that_cannot_run_ends_the_run(start, tmp_path):
    def nobody(code):
        raise SandboxError("There is nobody to ask.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shutil.which", lambda name: None)
        sandbox = LocalSandbox(tmp_path / "work", approve=nobody)
    with pytest.raises(SandboxError, match="nobody"):
        start(agent(plan("Work"), Work=[python("1")]), sandbox=sandbox).run("Do it")


def test_a_plan_that_the_user_made_is_worked_as_it_is(start):
    conversation = turnfold.open(store=":memory:", system="Be brief.")
    conversation.plan.load_or_init("Greet")
    conversation.plan.add_task("Greetings", ["Hello", "Bye"])
    conversation.plan.advance_to_next_subtask()
    runtime = start(agent("unused", Hello=["Hello."], Bye=["Bye."]), conversation)
    assert runtime.run("Greet").answer == "Hello.\n\nBye."
    assert runtime.provider.requests[0].turns[0]["content"] == "Be brief."


def test_code_that_is_written_out_is_run_but_not_when_the_answer_quotes_it(start, sandbox):
    block = "Like this:\n```python\nprint({})\n```".format
    runtime = start([plan("Work"), block("1 / 0"), block("6 * 7"), block("6 * 7")], sandbox=sandbox)
    assert runtime.run("Do it").steps == 4
    assert runtime.provider.requests[-1].results[1:] == ["42"]
    assert not runtime.provider.refusals


def test_a_new_plan_still_follows_what_was_completed(start):
    plans = [plan("Load", "Bad"), json.dumps({"subtasks": ["Better"]})]
    runtime = start(agent(plans, Load=["Loaded."], Bad=["FAILED"], Better=["Found."]))
    assert runtime.run("Find it").answer == "Found."


def test_recall_is_offered_only_once_a_fold_is_near(start):
    def read() -> str:
        """Read it all."""
        return "many words " * 5_000

    runtime = start(agent(plan("Read"), Read=[Call("read"), "Done."]), tools=[read])
    assert runtime.run("Read it")
    _, before, after = runtime.provider.requests
    assert "turnfold_recall" not in str(before.tools) and "turnfold_recall" in str(after.tools)


def test_a_promised_variable_is_not_checked_as_a_file(start, sandbox):
    script = agent(plan(subtask("Load", ["df"])), Load=[python("df = 1"), "Loaded."])
    assert start(script, sandbox=sandbox).run("Load it").status == "completed"
