"""The plan in prompts, and the plan tool. The model's replies are scripted."""

import pytest

import turnfold
from tests.support.validators import check_openai, count_tokens, extends


def call(conversation, name, result="", **arguments):
    conversation.assistant(tool_calls=[{"name": name, "arguments": arguments}])
    return conversation.dispatch(conversation.pending_calls[0], lambda *_: result)


def tool(conversation, action, **arguments):
    return call(conversation, "turnfold_plan", action=action, **arguments)


def text_of(prompt):
    return "\n".join(message["content"] or "" for message in prompt.to_openai()["messages"])


@pytest.fixture
def conversation():
    conversation = turnfold.open(store=":memory:", system="Be careful.", budget=3_000)
    conversation.user("Ship the parser, please.")
    return conversation


@pytest.fixture
def plan(conversation):
    conversation.plan.load_or_init("Ship the parser")
    conversation.plan.add_task("Write it", ["Lexer", "Grammar"])
    return conversation.plan


def test_without_a_plan_the_prompt_says_nothing_of_one(conversation):
    assert text_of(conversation.prompt()) == "Be careful.\nShip the parser, please."


def test_the_brief_quotes_the_compact_context(conversation, plan):
    assert f"```quoted\n{plan.get_compact_context()}\n```" in text_of(conversation.prompt())


def test_a_notice_goes_out_when_the_plan_moves_and_not_at_each_action(conversation, plan):
    first = conversation.prompt()
    plan.update_probe_state({})
    plan.add_task("Write it", ["Lexer"])
    call(conversation, "write", "ok")
    assert "[turnfold notice]" not in text_of(conversation.prompt())
    plan.mark_subtask_complete(True)
    plan.advance_to_next_subtask()
    moved = conversation.prompt()
    assert text_of(moved).count("[turnfold notice] The plan") == 1
    assert "(now): Grammar" in text_of(moved)
    assert extends(moved.to_openai(), first.to_openai())
    assert conversation.prompt() == moved


def test_a_worker_is_not_told_of_anothers_progress(conversation, plan):
    one, two = map(conversation.contexts.get_context, ("one", "two"))
    one.plan.claim()
    before = one.prompt()
    two.plan.claim()
    two.plan.mark_subtask_complete(True)
    assert one.prompt() == before


@pytest.mark.parametrize("finished", [False, True])
def test_a_finished_subtasks_steps_are_folded_first(conversation, plan, finished):
    for n in range(30):
        call(conversation, "read", f"text{n} " * 100, n=n)
    call(conversation, "write", "wrote the lexer")
    if finished:
        plan.mark_subtask_complete(True)
    plan.advance_to_next_subtask()
    call(conversation, "write", "wrote the grammar")
    results = [m["content"] for m in conversation.prompt().to_openai()["messages"]]
    assert ("wrote the lexer" in results) is not finished


def test_a_focus_prompt_is_the_brief_and_the_newest_step(conversation, plan):
    for n in range(6):
        call(conversation, "read", f"text {n}", n=n)
    messages = conversation.prompt(focus=True).to_openai()["messages"]
    *_, state, newest, answer = messages
    assert [message["role"] for message in messages] == [
        "system",
        *["user"] * 2,
        "assistant",
        "tool",
    ]
    assert plan.get_compact_context() in state["content"]
    assert newest["tool_calls"] and answer["content"] == "text 5"


def test_the_tool_is_offered_only_on_request(conversation):
    assert "turnfold_plan" not in str(conversation.tools())
    assert "turnfold_plan" in str(conversation.tools(plan=True))


def test_a_model_keeps_the_plan_itself(conversation):
    conversation.prompt()
    added = tool(conversation, "add", goal="Ship", task="Write it", subtasks=["Lexer", "Grammar"])
    assert "(now): Lexer" in added.content
    assert "Done: Lexer → easy" in tool(conversation, "done", note="easy").content
    tool(conversation, "failed", note="ambiguous")
    assert "needs a new plan" in tool(conversation, "failed", note="still so").content
    assert "(now): Library" in tool(conversation, "replan", subtasks=["Library"]).content
    assert "All tasks are completed." in tool(conversation, "done").content
    assert tool(conversation, "done").is_error
    assert "[turnfold notice] The plan" not in text_of(conversation.prompt())


@pytest.mark.parametrize("subtasks", ['["a", "b"]', "a\nb", [{"description": "a"}, "b"]])
def test_the_tool_takes_a_list_as_small_models_write_it(conversation, subtasks):
    tool(conversation, "add", task="Do", subtasks=subtasks)
    assert [s.description for s in conversation.plan.goal.tasks[0].subtasks] == ["a", "b"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"action": "fly"},
        {"action": ["add"]},
        {"action": "done"},
        {"action": "add"},
        {"action": "add", "task": "Do", "subtasks": [1]},
        {"action": "add", "task": "Do", "goal": 5},
        {"action": "add", "task": "Do", "subtasks": [{"description": "a", "depends_on": "a"}]},
    ],
)
def test_a_bad_call_gets_an_error_and_changes_nothing(conversation, arguments):
    assert tool(conversation, **arguments).is_error
    assert conversation.plan.goal is None


def test_a_model_cannot_shed_its_blocks_with_a_new_goal(conversation, plan):
    for _ in range(3):
        call(conversation, "ls")
    tool(conversation, "add", goal="Something else", task="Other")
    assert plan.goal.description == "Ship the parser"
    assert not conversation.loops.check("ls")


@pytest.mark.parametrize("focus", [False, True])
def test_a_hundred_steps_of_coding_fit_a_small_budget_with_every_tool(conversation, focus):
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    own = [{"name": name, "parameters": parameters} for name in ("read", "edit", "test")]
    tools = own + conversation.tools(plan=True, notes=True)
    tool(conversation, "add", task="Write it", subtasks=[f"Module {n}" for n in range(25)])
    for n in range(25):
        source = "".join(f"def rule_{n}_{i}(tokens):\n    return {i}\n" for i in range(12 * n))
        for step in (
            {"name": "read", "result": source, "path": f"m{n}.py"},
            {"name": "edit", "result": "Edited.", "path": f"m{n}.py"},
            {"name": "test", "result": f"{n + 1} passed"},
            {"name": "turnfold_plan", "action": "done"},
        ):
            prompt = conversation.prompt(tools, focus=focus)
            check_openai(prompt.to_openai())
            assert count_tokens(prompt.to_openai()) <= 3_000
            assert "Ship the parser, please." in text_of(prompt)
            assert f"(now): Module {n}\n" in text_of(prompt) + "\n"
            assert not call(conversation, **step).is_error
    assert conversation.plan.goal.status == "completed"
    assert conversation.loops.get_loop_summary()["loops"] == []
