"""The plan's part in prompts, and the tool with which a model keeps the plan itself."""

import bisect
import copy
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, cast

from turnfold.errors import InvalidInput
from turnfold.events.log import Event, Log, Record
from turnfold.events.sources import Section, Source
from turnfold.messages import Json
from turnfold.state.loops import Watched
from turnfold.state.own_calls import PLAN_TOOL, call_key, is_undone
from turnfold.state.plan import compact
from turnfold.state.plan.drafts import as_subtasks, described
from turnfold.state.plan.nodes import Subtask
from turnfold.state.plan.plan import Plan, goal_text
from turnfold.state.plan.progress import Progress
from turnfold.state.plan.tree import (
    FINISHED,
    UNFINISHED,
    GoalDropped,
    GoalSet,
    Marked,
    Tree,
    Unmarked,
)
from turnfold.state.visibility import is_taken_back
from turnfold.text import safe_text, shorten

TITLE = "The plan"
NO_PLAN = "There is no plan yet. Make one with action=add."
MOST_CHARACTERS = 2_000
CHARACTERS_A_TOKEN = 3
_MOST_LATER = 8
_ALREADY_THERE = "Nothing was added: the plan already has that task, and it is still to be done."
_OTHER_GOAL = (
    "Nothing was added: the goal {goal!r} is under way. If the user called it off, use "
    "action=drop first. To add to it, leave out 'goal'."
)
_WHICH = (
    "Nothing was marked: the user has spoken since {!r} began. Name the one you mean in "
    "'subtask'. If the user called that work off, use action=cancel."
)
_ACTIONS = ["add", "done", "failed", "replan", "move", "cancel", "drop", "show"]
_SCHEMA = {
    "type": "function",
    "function": {
        "name": PLAN_TOOL,
        "description": (
            "Keep your plan. add: a task with its subtasks. done, failed: how the current subtask "
            "went, with a note. replan: new subtasks for the rest of the task. move: a task before "
            "another. cancel: a task. drop: the whole goal."
        ),
        "parameters": {
            "type": "object",
            "properties": {
                "action": {"type": "string", "enum": _ACTIONS},
                **{name: {"type": "string"} for name in ("goal", "task", "before", "subtask")},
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

    def sections(self, context: str, tokens: int) -> list[Section | Event]:
        """The compact context. Its loops have their own section, so they are not said twice."""
        log, tree = self._log, self._log.view(Tree)
        if not tree.changed:
            return []
        if retractions := self._retractions():  # they are recorded only with the prompt
            tree = copy.deepcopy(tree)
            for event in retractions:
                tree.apply(Record(log.head, 0, event), log)
        facts = compact.gather(Progress(log, tree), context, tree.current(context))
        text = compact.fit(facts, min(MOST_CHARACTERS, tokens * CHARACTERS_A_TOKEN))
        return [Section(TITLE, text), *retractions] if text else [*retractions]

    def notices(
        self, context: str, since: int, unsent: Sequence[Record], tokens: int
    ) -> list[Section | Event]:
        tree = self._log.view(Tree)
        others = 0 if tree.current(context) else tree.marked
        changed = max(tree.changed, tree.moved.get(context, 0), others)
        if changed <= since or any(r.seq > changed and _shows_plan(r) for r in unsent):
            return []
        return [] if self._retractions() else self.sections(context, tokens)

    def withdrawn(self, context: str, since: int) -> str:
        is_stale = self._log.view(Tree).retracted > since or self._retractions()
        return "the plan was taken back" if is_stale else ""

    def _retractions(self) -> list[Event]:
        """What undoes the goal or the marks of a model, where their turns have been taken back."""
        log, tree = self._log, self._log.view(Tree)
        if tree.origin and is_undone(log, *tree.origin, call_key(f"{PLAN_TOOL} add")):
            return [GoalDropped(taken_back=True)]
        found: list[Event] = []
        for context, marks in tree.marks.items():
            for mark in reversed(marks):
                if not is_taken_back(log, mark.seq, context):
                    break
                event = cast(Marked, log.get(mark.seq).event)
                action = "done" if event.status == "completed" else "failed"
                if not is_undone(
                    log, mark.seq, context, call_key(f"{PLAN_TOOL} {action}", event.reason)
                ):
                    break
                found.append(Unmarked(context))
        return found

    def spent(self, context: str) -> Callable[[int], bool] | None:
        over = (n for n in self._log.view(Tree).subtasks if n.status in FINISHED or n.dropped)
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
        with self._log.writing():
            for event in self._retractions():
                self._log.emit(event)
            return _PlanTool(self._log, context, arguments).run()


def _shows_plan(record: Record) -> bool:
    results = record.message.tool_results if record.message else []
    return any(result.name == PLAN_TOOL and not result.is_error for result in results)


class _PlanTool(Plan):
    """One call of the tool. Nothing here lifts a block, so a model cannot replan its way out."""

    _is_for_model = True

    def __init__(self, log: Log, context: str, arguments: Json) -> None:
        super().__init__(log, context)
        # Models fill in the arguments that they do not need with blanks.
        self._given = {name: value for name, value in arguments.items() if value}
        self._spoke = log.view(Watched, context).watch.spoke

    def run(self) -> str:
        """Make the change, and return the plan as it then stands."""
        action, note, remark = self._given.get("action"), self._given.get("note", ""), ""
        if action not in _ACTIONS:
            raise InvalidInput(f"Give 'action' as one of: {', '.join(_ACTIONS)}.")
        if not self._tree.goal and action not in ("add", "show"):
            raise InvalidInput(NO_PLAN)
        match action:
            case "add":
                remark = self._add()
            case "done" | "failed":
                self._mark(action == "done", note)
            case "replan":
                if not (subtasks := _subtasks(self._given.get("subtasks"))):
                    raise InvalidInput("Give 'subtasks': the steps that replace what is left.")
                self.replan(subtasks, self._named("task"), reason=note)
            case "move":
                self.move_task(described(self._given.get("task"), "'task'"), self._named("before"))
            case "cancel":
                self.cancel_task(self._named("task"), reason=note)
            case "drop":
                self.drop_goal(note)
        facts = compact.gather(self._progress, self._context, self._active())
        text = compact.fit({**facts, "actions": []}, MOST_CHARACTERS // 2) or NO_PLAN
        return "\n".join(filter(None, [remark, text, self._other_tasks()]))

    def _other_tasks(self) -> str:
        """The compact context names no later task, and the model needs their names to move them."""
        tree, here = self._tree, self._progress.task_at_hand(self._context)
        others = (task for task in tree.tasks_that_are(*UNFINISHED) if task is not here)
        shown = [shorten(task.description, compact.NARROW) for task in islice(others, _MOST_LATER)]
        more = sum(len(tree.by_status()[status]) for status in UNFINISHED) - len(shown)
        if more := more - bool(here and tree.status_of(here) in UNFINISHED):
            shown.append(f"and {more} more")
        return safe_text(f"Other tasks: {'; '.join(shown)}") if shown else ""

    def _named(self, argument: str) -> str | None:
        """Only by its description: the model counts tasks from 1, and the library from 0."""
        name = self._given.get(argument)
        return None if name is None else described(name, f"'{argument}'")

    def _add(self) -> str:
        task = described(self._given.get("task") or self._given.get("goal"), "'task'")
        subtasks = _subtasks(self._given.get("subtasks")) or [Subtask(task)]
        self._settle_goal(goal_text(self._given.get("goal", task)))
        changed, again = self._tree.changed, self._is_redo(task, subtasks)
        self.add_task(task, subtasks, before=self._named("before"), again=again)
        if (active := self._active()) and active.status == "completed":
            self.advance_to_next_subtask()
        return _ALREADY_THERE if self._tree.changed == changed else ""

    def _settle_goal(self, goal: str) -> None:
        """Models reword their goal as they go, so other words alone do not replace it."""
        progress = self._progress
        is_other = "goal" in self._given and goal.split() != progress.goal.split()
        if not progress.tree.goal or (is_other and progress.goal_status() in FINISHED):
            self._log.emit(GoalSet(goal, self._context))
        elif is_other and self._spoke > progress.tree.goal:
            raise InvalidInput(_OTHER_GOAL.format(goal=shorten(progress.goal, compact.NARROW)))

    def _is_redo(self, task: str, subtasks: Sequence[Subtask]) -> bool:
        """Whether the model asks for work a second time, and is not just adding to a task."""
        if not (same := self._tree.task_called.get(task)):
            return False
        status = self._progress.task_status(same)
        twins = [self._tree.names.get((each.description.strip(), same.number)) for each in subtasks]
        is_over = any(t and (t[-1].dropped or t[-1].status in FINISHED) for t in twins)
        # A task that has been tried is now wanted after others, as tests are after a fix.
        comes_later = all(twins) and status != "pending" and self._tree.order[-1] != same.number
        return status in FINISHED or is_over or comes_later

    def _mark(self, success: bool, note: str) -> None:
        named, active = self._given.get("subtask"), self._active()
        if named is None:
            if (not active or active.status == "completed") and not self.advance_to_next_subtask():
                raise InvalidInput("No subtask is under way. Use action=add or action=replan.")
            # The user spoke, and new work was added: the model may well mean that, and not this.
            began = self._tree.cursors[self._context].since
            if active and began < self._spoke < self._tree.extended:
                raise InvalidInput(_WHICH.format(shorten(active.description, compact.NARROW)))
        self.mark_subtask_complete(success, note, subtask=named)
        if success and (not (active := self._active()) or active.status == "completed"):
            self.advance_to_next_subtask()


def _subtasks(given: Any) -> list[Subtask]:
    """Small models often send the list as one string: of JSON, or with a step on each line."""
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(given), list):
                return as_subtasks(parsed)
        given = [line for line in given.splitlines() if line.strip()]
    return as_subtasks(given)
