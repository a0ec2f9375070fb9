"""The need-to-know view."""

import pytest

from turnfold import ContextManager, InvalidInput

WHOLE = """\
Goal: Ship the parser
Done: Design it → LL(1)
Task 2/3: Write it
  Done: Lexer → 14 token kinds
Subtask 2/3 (now): Grammar
  Attempt 1 failed: left recursion
Last actions:
  run_tests() → failed: RecursionError
  run_tests() → failed: RecursionError
  run_tests() → failed: RecursionError
Next: Messages
Checks: ✗ tests pass; ✓ lexer.py exists; coverage: 81
Loops:
  Blocked: Called 3 times in a row with the same result: run_tests()"""


@pytest.fixture
def ctx():
    ctx = ContextManager("compact", store=":memory:")
    ctx.load_or_init("Ship the parser")
    ctx.add_task("Design it", ["Choose a method"])
    ctx.add_task("Write it", ["Lexer", "Grammar", "Messages"])
    ctx.add_task("Release it", ["Tag"])
    for outcome in ("LL(1)", "14 token kinds"):
        ctx.record_action("earlier", {"for": outcome})
        ctx.mark_subtask_complete(True, outcome)
        ctx.advance_to_next_subtask()
    ctx.mark_subtask_complete(False, "left recursion")
    ctx.record_action("write_file", {"path": "grammar.py"}, "success")
    for _ in range(3):
        ctx.record_action("run_tests", {}, "error", "RecursionError")
    ctx.update_probe_state({"lexer.py exists": True, "tests pass": False, "coverage": 81})
    return ctx


def test_it_holds_the_current_branch_and_no_more(ctx):
    assert ctx.get_compact_context() == WHOLE


def test_it_never_exceeds_its_size_and_gives_up_the_least_important_first(ctx):
    texts = [ctx.get_compact_context(max_chars=size) for size in range(len(WHOLE) + 1)]
    assert all(len(text) <= size for size, text in enumerate(texts))
    order = [
        "Design",
        "Lexer",
        "✓",
        "Next",
        "Last act",
        "✗",
        "Blocked",
        "Write it",
        "Grammar",
        "Go",
    ]
    needed = [min(size for size, text in enumerate(texts) if part in text) for part in order]
    assert needed == sorted(set(needed), reverse=True)


def test_a_long_goal_leaves_room_for_the_rest(ctx):
    ctx.load_or_init("Ship it. " * 100_000)
    ctx.add_task("Write it", ["Lexer"])
    ctx.record_action("cat", {"text": "x" * 100_000}, "y" * 100_000)
    text = ctx.get_compact_context()
    assert len(text) <= 2_000
    assert "Lexer" in text
    assert "cat(text=xxx" in text


def test_render_replaces_the_wording_and_is_given_less_until_it_fits(ctx):
    def render(facts):
        return f"{facts['subtask']['description']} {'!' * len(facts['actions'])}"

    sized = [ctx.get_compact_context(size, render=render) for size in (99, 9, 4)]
    assert sized == ["Grammar !!!", "Grammar !", "Gra…"]


@pytest.mark.parametrize(
    "options", [{"max_chars": -1}, {"max_chars": "9"}, {"render": "x"}, {"render": len}]
)
def test_bad_options_are_refused(ctx, options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        ctx.get_compact_context(**options)


def test_work_that_was_left_after_failing_stays_in_view_with_its_reason():
    plan = ContextManager("left", store=":memory:")
    plan.load_or_init("Ship")
    plan.add_task("Write", ["Lexer", "Grammar"])
    plan.add_task("Release", ["Tag"])
    plan.mark_subtask_complete(False, "no spec")
    plan.advance_to_next_subtask()
    assert "\n  Failed: Lexer → no spec\n" in plan.get_compact_context()
    for _ in range(2):
        plan.mark_subtask_complete(False, "ambiguous")
    plan.advance_to_next_subtask()
    assert plan.get_compact_context().splitlines() == [
        "Goal: Ship",
        "Blocked: Write → ambiguous",
        "Task 2/2: Release",
        "Subtask 1/1 (now): Tag",
    ]
