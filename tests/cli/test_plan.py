import json

import pytest

import turnfold
from tests.support.commands import command
from turnfold import InvalidInput, Subtask
from turnfold.cli.plan import write_state

TREE = """\
→ Ship \\x1b[31m it [in_progress]
├── → Write it [in_progress]
│   ├── ✓ 1.1 Lexer [completed]: 14 kinds
│   └── ✗ 1.2 Grammar [failed, active, needs 1.1, 1 attempt]: ambiguous
└── · Release it [pending]
    └── · 2.1 Tag [pending]

Checks
  ✗ tests pass

Blocked calls
  ls()
"""


@pytest.fixture
def conversation():
    conversation = turnfold.open("parser")
    plan = conversation.plan
    plan.load_or_init("Ship \x1b[31m it")
    plan.add_task("Write it", ["Lexer", Subtask("Grammar", depends_on="Lexer")])
    plan.add_task("Release it", ["Tag"])
    conversation.assistant(tool_calls=[{"name": "cat", "arguments": '{"n": NaN}'}])
    conversation.tool("é\u2028")
    plan.mark_subtask_complete(True, "14 kinds")
    plan.advance_to_next_subtask()
    for _ in range(3):
        conversation.loops.record_action("ls", {}, "\0\ud800")
    plan.mark_subtask_complete(False, "ambiguous")
    plan.update_probe_state({"tests pass": False})
    return conversation


def test_plan_draws_the_tree(conversation):
    assert command("plan", "parser").out == TREE


def test_plan_says_when_there_is_none_or_no_such_conversation():
    turnfold.open("empty")
    assert "has no plan" in command("plan", "empty").err
    missing = command("plan", "other")
    assert (missing.status, "no conversation named 'other'" in missing.err) == (1, True)


def test_export_writes_the_state_as_readable_files(conversation, tmp_path):
    folder = tmp_path / "new" / "state"
    assert command("export", "parser", "--state", str(folder)).status == 0
    state, loops, history = (
        (folder / name).read_text("utf-8") for name in ("state.json", "loops.json", "history.jsonl")
    )
    assert json.loads(state)["goal"] == conversation.plan.to_dict()["goal"]
    assert json.loads(loops)["loop_counts"] == {"ls()": 3}
    actions = [json.loads(line, parse_constant=pytest.fail) for line in history.splitlines()]
    assert [(action["name"], action["subtask"], action["result"]) for action in actions] == [
        ("cat", "Lexer", "é\u2028"),
        *[("ls", "Grammar", "\0\ud800")] * 3,
    ]
    assert "é" in history


def test_a_folder_that_cannot_be_made_is_a_clear_error(conversation, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidInput, match="cannot be written"):
        write_state(conversation, tmp_path / "file")
