"""The plan's part in prompts, and the tool with which a model keeps the plan itself."""

import bisect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from turnfold.errors import InvalidInput
from turnfold.events.log import Log, Record
from turnfold.events.sources import Section, Source
from turnfold.messages import Json
from turnfold.state.plan import compact
from turnfold.state.plan.actions import TOOL
from turnfold.state.plan.drafting import as_subtasks, described
from turnfold.state.plan.nodes import Subtask
from turnfold.state.plan.plan import Plan
from turnfold.state.plan.standing import Standing
from turnfold.state.plan.tree import Tree

TITLE = "The plan"
NO_PLAN = "There is no plan yet. Make one with action=add."
MOST_CHARACTERS = 2_000
CHARACTERS_A_TOKEN = 3
_ACTIONS = ["add", "done", "failed", "replan", "show"]
_SCHEMA = {
    "type": "function",
    "function": {
        "name": TOOL,
        "description": (
            "Keep your plan. add: a task with its subtasks. done, failed: how the current subtask "
            "went, with a note. replan: new subtasks for the rest of the task."
        ),
        "parameters": {
            "type": "object",
            "properties": {
                "action": {"type": "string", "enum": _ACTIONS},
                "goal": {"type": "string"},
                "task": {"type": "string"},
                "subtasks": {"type": "array", "items": {"type": "string"}},
                "note": {"type": "string"},
            },
            "required": ["action"],
        },
    },
}


class PlanSource(Source):
    tool = _SCHEMA

    def __init__(self, log: Log) -> None:
        self._log = log

    def sections(self, context: str, tokens: int) -> list[Section]:
        """The compact context. Its loops have their own section, so they are not said twice."""
        if not self._log.view(Tree).changed:
            return []
        text = self._compact(context, min(MOST_CHARACTERS, tokens * CHARACTERS_A_TOKEN))
        return [Section(TITLE, text)] if text else []

    def notices(
        self, context: str, since: int, unsent: Sequence[Record], tokens: int
    ) -> list[Section]:
        tree = self._log.view(Tree)
        others = 0 if tree.current(context) else tree.marked
        changed = max(tree.changed, tree.moved.get(context, 0), others)
        if changed <= since or any(r.seq > changed and _shows_plan(r) for r in unsent):
            return []
        return self.sections(context, tokens)

    def spent(self, context: str) -> Callable[[int], bool] | None:
        over = (n for n in self._log.view(Tree).subtasks if n.status == "completed" or n.dropped)
        stretches = sorted(
            (stint.after, stint.upto or node.touched)
            for node in over
            for stint in node.stints
            if stint.context == context
        )

        def is_spent(seq: int) -> bool:
            place = bisect.bisect_left(stretches, (seq, 0))
            return place > 0 and seq <= stretches[place - 1][1]

        return is_spent if stretches else None

    def answer(self, context: str, arguments: Json) -> str:
        plan, action = Plan(self._log, context), arguments.get("action")
        note = arguments.get("note") or ""
        with self._log.writing():
            if action not in _ACTIONS:
                raise InvalidInput(f"Give 'action' as one of: {', '.join(_ACTIONS)}.")
            if action == "add":
                _add(plan, arguments)
            elif plan.goal is None:
                if action != "show":
                    raise InvalidInput(NO_PLAN)
            elif action == "replan":
                if not (subtasks := _subtasks(arguments.get("subtasks"))):
                    raise InvalidInput("Give 'subtasks': the steps that replace what is left.")
                plan.replan(subtasks, reason=note)
            elif action != "show":
                _mark(plan, action == "done", note)
            return self._compact(context, MOST_CHARACTERS // 2, actions=False) or NO_PLAN

    def _compact(self, context: str, characters: int, *, actions: bool = True) -> str:
        standing = Standing(self._log)
        facts = compact.gather(standing, context, standing.tree.current(context))
        return compact.fit(facts if actions else facts | {"actions": []}, characters)


def _shows_plan(record: Record) -> bool:
    results = record.message.tool_results if record.message else []
    return any(result.name == TOOL and not result.is_error for result in results)


def _add(plan: Plan, arguments: Json) -> None:
    """A model may start a goal only when none is under way, so it cannot shed its blocks so."""
    task = described(arguments.get("task") or arguments.get("goal"), "'task'")
    subtasks = _subtasks(arguments.get("subtasks")) or [Subtask(task)]
    goal = plan.goal
    if goal is None or (goal.status == "completed" and arguments.get("goal")):
        plan.load_or_init(arguments.get("goal") or task)
    plan.add_task(task, subtasks)
    if (active := plan.active) and active.status == "completed":
        plan.advance_to_next_subtask()


def _mark(plan: Plan, success: bool, note: str) -> None:
    active = plan.active
    if (active is None or active.status == "completed") and not plan.advance_to_next_subtask():
        raise InvalidInput("No subtask is under way. Use action=add or action=replan.")
    plan.mark_subtask_complete(success, note)
    if success:
        plan.advance_to_next_subtask()


def _subtasks(given: Any) -> list[Subtask]:
    """Small models often send the list as one string: of JSON, or with a step on each line."""
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(given), list):
                return as_subtasks(parsed)
        given = [line for line in given.splitlines() if line.strip()]
    return as_subtasks(given)
