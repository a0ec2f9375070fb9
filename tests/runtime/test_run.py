"""`Runtime.run`, with a scripted model and the real kernel."""

import json
import re
import threading
import uuid

import pytest

import turnfold
from tests.support.planners import agent, plan, planning, python
from tests.support.standin import Call, Failure, Reply
from turnfold.runtime import LocalSandbox, ModelError, Runtime, SandboxError
from turnfold.runtime.assignment import is_question

FORMATS = pytest.mark.parametrize("format", ["openai", "responses", "anthropic", "gemini"])


def look(place: str) -> str:
    """Look in a place."""
    return f"nothing in {place}"


def statuses(runtime):
    tasks = runtime.conversation.plan.goal.tasks
    return {s.description: s.status for task in tasks for s in task.subtasks}


def new_plan(*subtasks):
    return json.dumps({"subtasks": subtasks})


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
    replies = [
        plan("Load", "Plot"),
        *[python(f"{load}\nprint(rates[3])"), "Half of the third class."],
        *[python("rates.plot.bar().figure.savefig('rates.png')"), "Plotted."],
        "Half, as the plot shows.",
        *[python("print(rates.idxmin()); rates.plot();"), "The third."],
    ]
    runtime = start(replies, format=format, sandbox=sandbox)
    (path,) = runtime.upload([upload])

    first = runtime.run("Plot survival by class")
    assert (first.status, first.answer, first.steps) == ("completed", replies[5], 6)
    assert runtime.run("Which class did worst?").answer == "The third."

    workspace = runtime.conversation.workspace.to_dict()
    assert [made["name"] for made in workspace["artifacts"]] == ["rates.png", "plot_1.png"]
    assert workspace["analyses"][0]["summary"] == first.answer
    assert (sandbox.folder / "plot_1.png").read_bytes().startswith(b"\x89PNG")
    requests = runtime.provider.requests
    assert (requests[2].results[-1][:3], requests[7].results[-1][:1]) == ("0.5", "3")
    assert path in requests[6].text
    assert not any(upload.name[:36] in request.text for request in requests)
    assert not runtime.provider.refusals


@FORMATS
def test_the_model_sees_the_plots_that_it_shows_saves_or_reads(start, sandbox, format):
    draw = "import matplotlib.pyplot as plt; plt.figure(figsize=(1, 1)); plt.plot([1, 2]); "
    calls = [python(draw + "plt.show()"), python(draw + "plt.savefig('a.png'); plt.close()")]
    runtime = start([*calls, Call("read_file", {"path": "a.png"})], format=format, sandbox=sandbox)
    assert runtime.run("Draw")
    assert [request.raw.count(b"iVBORw0KGg") for request in runtime.provider.requests] == [
        0,
        1,
        2,
        3,
    ]


@FORMATS
@pytest.mark.parametrize("stream", [False, True])
def test_a_simple_message_costs_one_call_and_no_plan(start, format, stream):
    seen = []
    reply = Reply("You are welcome.", thinking="Be kind.")
    runtime = start([reply], format=format, stream=stream, watch=seen.append)
    outcome = runtime.run("Thanks!")
    assert (outcome.status, outcome.answer, outcome.steps) == ("completed", reply.text, 1)
    assert outcome.tokens > runtime.provider.requests[0].tokens
    assert runtime.conversation.plan.goal is None
    assert "".join(p.text for p in seen if p.kind == "text") == (reply.text if stream else "")


@pytest.mark.parametrize(
    ("reply", "asks"),
    [
        ("Which column do you mean?", True),
        ("There are two dates. **Which one counts?**", True),
        ("Which sheet?\n\n1. Sales\n2. Costs", True),
        ("Would you like the mean or the median?", True),
        ("两列都是日期。你要哪一列？", True),
        ("The total is 42. Would you like a chart?", False),
        ("You are welcome! Anything else?", False),
        ("Who did best? The first class.", False),
        ("- 42", False),
    ],
)
def test_a_question_is_told_from_an_answer(reply, asks):
    assert is_question(reply) == asks


@pytest.mark.parametrize("parallel", [1, 2])
def test_a_question_waits_for_the_user_and_the_plan_then_goes_on(start, parallel):
    def opening(request):
        return planning("show") if "on hold" in request.text else plan("Sum")

    moves = [lambda r: "It is 7." if "The net one" in r.text else "Which column?"]
    runtime = start(agent(opening, Sum=moves), parallel=parallel)
    asked = runtime.run("Add it up")
    assert (bool(asked), asked.status, asked.answer) == (False, "needs_input", "Which column?")
    assert statuses(runtime) == {"Sum": "pending"}
    assert runtime.run("The net one")
    assert statuses(runtime) == {"Sum": "completed"}


@pytest.mark.parametrize("opening", [Call("look", {"place": "up"}), plan("Look")])
def test_a_finished_goal_is_done_again(start, opening):
    looking = [Call("look", {"place": "up"}), "Nothing."]
    runtime = start(agent(opening, "Nothing.", Look=looking), tools=[look])
    first, second = runtime.run("Look up"), runtime.run("Look up")
    assert first and second and first.steps == second.steps
    assert runtime.provider.requests[-1].results.count("nothing in up") == 2


@pytest.mark.parametrize("focus", [False, True])
def test_the_closing_answer_has_the_request_and_every_result_before_it(start, focus):
    script = agent(plan("Age", "Rate"), Age=["29.7 years"], Rate=["38%"], closing=["Both."])
    runtime = start(script, focus=focus)
    assert runtime.run("What are the age and the rate?").answer == "Both."
    assert ('this now: "Age"' in runtime.provider.requests[-2].text) != focus
    closing = runtime.provider.requests[-1].text.partition("The plan is over")[2]
    assert all(text in closing for text in ("29.7 years", "38%", "the age and the rate"))


def test_focus_sends_the_request_and_the_newest_step_only(start):
    calls = [Call("look", {"place": place}) for place in ("attic", "cellar", "shed")]
    runtime = start([*calls, "Nowhere."], tools=[look], focus=True)
    assert runtime.run("Find my keys")
    assert runtime.provider.requests[-1].results == ["nothing in shed"]
    assert "Find my keys" in runtime.provider.requests[-1].text


def test_the_model_changes_the_plan_as_it_works(start):
    tasks = [plan(name, task=name) for name in ("Read", "Deploy", "Mail", "Test")]
    changes = [
        planning("add", task="Fix", subtasks=["Fix"], before="Mail"),
        planning("move", task="Test", before="Mail"),
        planning("cancel", task="Deploy"),
    ]
    seen, done = [], dict.fromkeys(["Fix", "Test", "Mail"], ("Done.",))
    runtime = start(agent(tasks, Read=[changes, "Read."], **done), watch=seen.append)
    assert runtime.run("Ship it")
    assert [p.text[4:] for p in seen if p.kind == "subtask"] == ["Read", "Fix", "Test", "Mail"]
    assert statuses(runtime)["Deploy"] == "cancelled"


def test_a_goal_that_the_model_drops_goes_no_further(start):
    script = agent(plan("Check", "Delete"), Check=[planning("drop")], closing=["FAILED: no backup"])
    outcome = start(script).run("Delete the old server")
    assert (outcome.status, outcome.reason, outcome.steps) == ("failed", "FAILED: no backup", 3)


def test_new_work_does_not_take_up_the_plan_that_was_interrupted(start):
    def copy() -> None:
        raise KeyboardInterrupt

    calls = [Call("copy"), Call("look", {"place": "far"})]
    replies = [plan("Copy", "Delete"), calls, "Very well.", plan("Translate"), "Done.", "Closed."]
    runtime = start(replies, tools=[copy, look])
    with pytest.raises(KeyboardInterrupt):
        runtime.run("Move the shop")
    assert runtime.run("Wait, we may stay.").steps == 1
    cut_off, not_begun = runtime.provider.requests[-1].results[-2:]
    assert "outcome unknown" in cut_off and "before this call was run" in not_begun
    assert runtime.run("Translate the menu instead")
    assert statuses(runtime) == {"Translate": "completed"}


def test_code_that_a_crash_cut_off_has_not_failed(start, sandbox):
    def crash(code: str) -> None:
        raise KeyboardInterrupt

    crashed = start([python("save()")], tools={"run_python": crash})
    with pytest.raises(KeyboardInterrupt):
        crashed.run("Save it")
    resumed = start(["It was saved."], crashed.conversation, sandbox=sandbox)
    assert resumed.run("Save it").answer == "It was saved."
    assert "outcome unknown" in resumed.provider.requests[0].results[0]


def test_a_wrong_path_is_mended_from_the_advice(start, sandbox, upload):
    def follow_advice(request):
        line = request.text.partition("Load it with: ")[2].partition("\n")[0]
        return python(f"import pandas as pd\n{line}\nprint(len(df))")

    wrong = python("open('/mnt/data/Titanic.csv')")
    runtime = start(agent(wrong, follow_advice, lambda r: r.results[-1]), sandbox=sandbox)
    runtime.upload(upload)
    assert runtime.run("Count the rows").answer == "4"
    summary = runtime.conversation.workspace.get_summary()
    assert (summary["wrong_path_errors"], summary["recovered"]) == (1, 1)


def test_a_loop_blocks_its_subtask_and_the_task_is_replanned(start, sandbox):
    script = agent(
        plan("Circle", "Later"),
        replan=f"Here:\n```json\n{new_plan('Other')}\n```",
        Circle=[python("print('the same')")],
        Other=[python("print('new')"), "Found."],
    )
    runtime = start(script, sandbox=sandbox)
    assert runtime.run("Find it")
    assert statuses(runtime) == {"Other": "completed"}
    (replanning,) = [r for r in runtime.provider.requests if "response_format" in r.body]
    assert "3 times in a row" in replanning.text.partition("is stuck")[2]
    assert replanning.body["response_format"]["json_schema"]["schema"]["required"] == ["subtasks"]


@pytest.mark.parametrize(
    "reply",
    ["Sure!", "{", '{"subtasks": "a"}', '{"subtasks": [7, "..."]}', '{"a":' * 9_999],
    ids=lambda reply: reply[:20],
)
def test_replanning_is_bounded_whatever_the_reply(start, reply):
    script = agent(plan("Hopeless", "Later"), replan=reply, Hopeless=["FAILED: no such data"])
    runtime = start(script, max_replans=1)
    for _ in range(2):  # a goal that has failed is tried afresh
        outcome = runtime.run("Find it")
        assert (bool(outcome), outcome.status, outcome.steps) == (False, "failed", 6)
        assert "no such data" in outcome.reason
        assert statuses(runtime) == {"Hopeless": "blocked", "Later": "pending"}


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize(
    ("moves", "reason"),
    [
        ([python("1 / 0"), "All done!"], "ZeroDivisionError"),
        ([Reply("It is nearly", truncated=True)], "cut off"),
        ([" "], "empty"),
        (["<tool_call>[{"], "could not be read"),
        (["FAILED: no data"], "no data"),
        ([lambda r: python(f"print({len(r.turns)})")], "not finished in 3 steps"),
    ],
)
def test_work_is_not_done_because_the_model_stops(start, sandbox, planned, moves, reason):
    script = agent(plan("Work"), Work=moves) if planned else agent(*moves)
    outcome = start(script, sandbox=sandbox, max_replans=0, subtask_steps=3).run("Do it")
    assert outcome.status == "failed"
    assert reason in outcome.reason


@FORMATS
def test_a_reply_that_is_cut_off_is_no_answer(start, format):
    replies = [Reply("It is nearly", truncated=True), "It is 7."]
    assert start(replies, format=format).run("How many?").answer == "It is 7."


def test_a_check_runs_in_the_sandbox_and_must_pass(start, sandbox):
    (sandbox.folder / "check.py").write_text("import calc\nassert calc.N == 2, f'N is {calc.N}'")
    writes = [Call("write_file", {"path": "calc.py", "content": f"N = {n}"}) for n in (1, 2, 3)]
    meddle = python("import subprocess; real, subprocess.run = subprocess.run, None")
    replies = [[writes[0], meddle], "Done.", writes[1], "Mended.", writes[2], "Done.", "Done."]
    runtime = start(replies, sandbox=sandbox, checks=["python check.py"], max_replans=1)
    assert runtime.run("Mend it").answer == "Mended."
    runtime.execute("run_python", code="subprocess.run = real")
    assert "check.py" in runtime.provider.requests[0].text  # a file that was there already
    assert "AssertionError: N is 1" in runtime.provider.requests[2].text
    outcome = runtime.run("Tidy it")
    assert (outcome.status, "N is 3" in outcome.reason) == ("failed", True)


def test_a_goal_is_not_completed_while_a_probe_fails(start):
    mended = []
    script = agent(plan("Work"), Work=["Worked."], These=[lambda r: mended.append(1) or "Mended."])
    runtime = start(script, probes={"tests pass": lambda: mended}, max_replans=0)
    assert runtime.run("Mend it").reason == "These checks failed: tests pass"
    assert runtime.conversation.plan.goal.status != "completed"
    assert runtime.run("Mend it")
    assert runtime.conversation.plan.goal.status == "completed"


def test_the_subtasks_of_a_task_run_at_once_in_their_own_contexts_and_kernels(start, sandbox):
    def meet(me, other):
        return python(
            f"import os, time\nmine = {me!r}\nopen(mine, 'w').close()\n"
            f"while not os.path.exists({other!r}): time.sleep(0.01)\nprint(mine)"
        )

    def echo(request):
        return f"Met as {request.results[-1].split()[0]}."

    script = agent(
        [plan("A", "B"), plan("Join", task="Later")],
        A=[meet("a", "b"), echo],
        B=[meet("b", "a"), echo],
        Join=[lambda r: f"{'Met as a.' in r.text} {'Met as b.' in r.text}"],
    )
    runtime = start(script, sandbox=sandbox, parallel=3)
    assert runtime.run("Meet")
    assert runtime.conversation.plan.goal.tasks[1].subtasks[0].outcome == "True True"
    assert runtime.get_full_context(["subtask_1.1"])[-1].text == "Met as a."
    assert not any("run_python(" in message.text for message in runtime.conversation.messages)


def test_a_blocked_parallel_subtask_is_replanned_before_the_next_task(start):
    script = agent(
        [plan("Bad", "Good"), plan("Join", task="Report")],
        replan=new_plan("Better"),
        Bad=["FAILED"],
        Good=["Good is in."],
        Better=["Better is in."],
        Join=[lambda r: str("Better is in." in r.text and "Good is in." in r.text)],
    )
    runtime = start(script, parallel=3)
    assert runtime.run("Report")
    assert runtime.conversation.plan.goal.tasks[1].subtasks[0].outcome == "True"


@pytest.mark.parametrize("parallel", [1, 2])
def test_the_step_limit_ends_a_run_and_the_next_goes_on(start, store, parallel):
    places = []

    def visit(place: str) -> str:
        places.append(place)
        return place

    moves = [*(Call("visit", {"place": place}) for place in "abc"), "Done."]
    script = agent(plan("Tour"), Tour=moves)
    options = {"tools": [visit], "parallel": parallel, "max_steps": 1}
    outcomes = [
        start(script, turnfold.open("tour", store=store), **options).run("Go") for _ in range(6)
    ]
    assert [outcome.status for outcome in outcomes] == [*["step_limit"] * 5, "completed"]
    assert places == ["a", "b", "c"]


@FORMATS
def test_the_token_limit_counts_what_the_server_reports(start, format):
    script = agent(lambda r: Call("look", {"place": str(len(r.turns))}))
    runtime = start(script, format=format, tools=[look], max_tokens=2_000)
    outcome = runtime.run("Go")
    assert outcome.status == "token_limit"
    assert sum(request.tokens for request in runtime.provider.requests) < outcome.tokens < 2_100


def read(page: int) -> str:
    return " ".join(f"word{page}x{n}" for n in range(250))


@FORMATS
@pytest.mark.parametrize("stream", [False, True])
def test_a_window_smaller_than_the_budget_is_learned(start, format, stream):
    replies = [*(Call("read", {"page": page}) for page in range(5)), "Read."]
    runtime = start(replies, format=format, window=3_000, tools=[read], stream=stream)
    assert runtime.run("Read the book").answer == "Read."
    assert len(runtime.provider.refusals) == 1


@pytest.mark.filterwarnings("ignore::turnfold.TruncationWarning")
def test_a_reply_to_a_prompt_that_the_server_cut_in_silence_is_asked_for_again():
    def truncating_server(prompt, schema):
        """Scripted: it keeps half its window of a prompt that is too long, as Ollama does."""
        was_cut = prompt.tokens > 4_000
        usage = {"prompt_tokens": 2_000 if was_cut else prompt.tokens, "completion_tokens": 1}
        message = {"role": "assistant", "content": "Cut." if was_cut else "Whole."}
        return {"object": "chat.completion", "choices": [{"message": message}], "usage": usage}

    runtime = Runtime(truncating_server, sandbox=False)
    assert {runtime.run(read(page)).answer for page in range(12)} == {"Whole."}
    assert runtime.conversation.budget <= 4_000


def test_an_analysis_of_an_upload_that_has_changed_is_marked(start, sandbox, upload):
    count = python("print(len(open('titanic.csv').readlines()))")
    runtime = start(agent(count, lambda r: f"{r.results[-1][0]} lines."), sandbox=sandbox)
    runtime.upload(upload)
    assert runtime.run("Count the lines").answer == "5 lines."
    upload.write_text("class,survived\n")
    runtime.upload(upload)
    assert runtime.run("Count the lines").answer == "1 lines."
    assert re.search("5 lines.*changed", runtime.provider.requests[2].text)


@pytest.mark.parametrize("fault", [Failure(500), Reply("Hel", end_after=2)])
def test_a_fault_of_the_server_costs_no_attempt(start, fault):
    runtime = start([fault, "Hello."], stream=True)
    with pytest.raises(ModelError, match=r"500|broke off"):
        runtime.run("Say hello")
    assert runtime.run("Say hello").answer == "Hello."
    assert [m.role for m in runtime.conversation.messages] == ["system", "user", "assistant"]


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
    script = agent(plan("A", "B"), A=[Call("wait"), "Done."], B=[Call("interrupt")])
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
        start([python("1")], sandbox=sandbox).run("Do it")


def test_a_plan_that_the_user_made_is_worked_as_it_is(start):
    conversation = turnfold.open(store=":memory:", system="Be brief.")
    conversation.plan.load_or_init("Greet")
    conversation.plan.add_task("Greetings", ["Hello", "Bye"])
    conversation.plan.advance_to_next_subtask()
    runtime = start(agent(Hello=["Hello."], Bye=["Bye."]), conversation)
    assert runtime.run("Greet").steps == 3
    assert statuses(runtime) == {"Hello": "completed", "Bye": "completed"}
    assert runtime.provider.requests[0].turns[0]["content"] == "Be brief."


def test_code_that_is_written_out_is_run_unless_it_is_an_example(start, sandbox, upload):
    block = "Like this:\n```python\nprint({})\n```".format
    size = block("len(open('titanic.csv').read())")
    runtime = start([block("1"), block("titanic.csv"), size, size], sandbox=sandbox)
    runtime.upload(upload)
    assert runtime.run("How do I print?").steps == 1
    assert runtime.run("How long is the file?").steps == 3
    assert runtime.provider.requests[-1].results[1:] == ["31"]
    assert not runtime.provider.refusals


def small():
    return turnfold.open(store=":memory:", budget="4k")


def block(code):
    return f"```python\n{code}\n```"


@FORMATS
def test_a_small_model_gets_no_tools_and_its_blocks_are_run_once(start, sandbox, format):
    answer = f"It is 42, by this code:\n{block('print(6 * 7)')}"
    runtime = start([block("print(6 * 7)"), answer], small(), format=format, sandbox=sandbox)
    assert runtime.run("What is six times seven?").answer == answer
    first, second = runtime.provider.requests
    assert (first.tools, second.tools, second.results[0][:2]) == ([], [], "42")
    assert not runtime.provider.refusals


@pytest.mark.parametrize(("request_", "tools"), [("Plan a trip", []), ("Go", [look])])
def test_a_small_model_that_needs_other_tools_gets_the_sandboxs_too(
    start, sandbox, request_, tools
):
    runtime = start(["Done."], small(), sandbox=sandbox, tools=tools)
    assert runtime.run(request_)
    assert "run_python" in runtime.provider.requests[0].tools


def test_a_small_model_sees_a_named_file_and_replaces_it_with_its_first_block(start, sandbox):
    (sandbox.folder / "rates.py").write_text("VAT = 0.19")
    (sandbox.folder / "verify.py").write_text("import rates; assert rates.VAT == 0.2")
    replies = [block("# rates.py\nVAT = 0.2") + "\n" + block("# file: verify.py\npass"), "Changed."]
    runtime = start(replies, small(), sandbox=sandbox, checks=["python verify.py"])
    assert runtime.run("Raise the VAT in rates.py, so that verify.py passes.").steps == 2
    shown = runtime.provider.requests[0].text
    assert "VAT = 0.19" in shown and "# file: NAME" in shown and "assert" not in shown
    assert "assert" in (sandbox.folder / "verify.py").read_text()


def test_a_script_that_only_names_itself_is_run_and_so_is_a_call_left_as_text(start, sandbox):
    as_text = '<tool_call>[{"name": "run_python", "arguments": {"code": "print(2)"}}]</tool_call>'
    runtime = start([block("# count.py\nprint(1)"), as_text, "Two."], small(), sandbox=sandbox)
    assert runtime.run("Count").answer == "Two."
    assert [result[0] for result in runtime.provider.requests[-1].results] == ["1", "2"]
    assert not sandbox.files()


def test_a_small_models_guess_about_an_upload_is_sent_back_twice_at_most(start, sandbox, upload):
    replies = ["Ten rows.", block("# ten rows"), "Ten rows.", "It has a class column.", "Welcome."]
    runtime = start(replies, small(), sandbox=sandbox)
    runtime.upload(upload)
    assert runtime.run("What is in titanic.csv?").answer == "It has a class column."
    assert runtime.provider.requests[-1].text.count("That was a guess") == 2
    assert "# file:" not in runtime.provider.requests[-1].text
    assert runtime.run("Thanks!").steps == 1


def test_recall_is_offered_only_once_a_fold_is_near(start):
    def read() -> str:
        """Read it all."""
        return "many words " * 5_000

    runtime = start([Call("read"), "Done."], tools=[read])
    assert runtime.run("Read it")
    before, after = runtime.provider.requests
    assert "turnfold_recall" not in before.tools and "turnfold_recall" in after.tools


def test_the_plan_tool_is_offered_only_for_long_work(start):
    runtime = start(agent("Done."))
    for request in ["Add it up", "Plan a trip", "Add it up. " * 30, *"abcdef"]:
        runtime.run(request)
    offered = ["turnfold_plan" in request.tools for request in runtime.provider.requests]
    assert offered == [False, True, True, *[False] * 5, True]


@pytest.mark.parametrize(("budget", "reminded"), [("4k", True), ("32k", False)])
def test_only_a_small_model_is_reminded_to_answer(start, sandbox, budget, reminded):
    conversation = turnfold.open(store=":memory:", budget=budget)
    runtime = start([python("print(7)")], conversation, sandbox=sandbox)
    assert runtime.run("Count")
    request = runtime.provider.requests[1]
    assert ("answer now" in request.text) == ("FAILED" not in request.text) == reminded
