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
from turnfold.state.loops import Watched
from turnfold.state.own_calls import PLAN_TOOL, is_undone, took_back_since
from turnfold.state.plan import compact
from turnfold.state.plan.drafts import described
from turnfold.state.plan.nodes import Subtask, as_subtasks
from turnfold.state.plan.plan import Plan, goal_text
from turnfold.state.plan.progress import Progress
from turnfold.state.plan.tree import FINISHED, GoalDropped, GoalSet, Tree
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
    "Nothing was marked: the user has spoken since {subtask!r} began. Name the one you mean in "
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

    def sections(self, context: str, tokens: int) -> list[Section]:
        """The compact context. Its loops have their own section, so they are not said twice."""
        if not self._log.view(Tree).changed or self._taken_back_in():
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

    def withdrawn(self, context: str, since: int) -> str:
        owner = self._taken_back_in()
        is_stale = owner not in ("", context) and took_back_since(self._log, owner, since)
        return "the plan was taken back" if is_stale else ""

    def _taken_back_in(self) -> str:
        """The context whose model set the goal, if that turn has been taken back."""
        origin = self._log.view(Tree).origin
        return origin[1] if origin and is_undone(self._log, *origin, PLAN_TOOL) else ""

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
            if self._taken_back_in():
                self._log.emit(GoalDropped(taken_back=True))
            remark = _PlanTool(self._log, context, arguments).run()
            text = self._compact(context, MOST_CHARACTERS // 2, actions=False) or NO_PLAN
            return "\n".join(filter(None, [remark, text, self._later(context)]))

    def _compact(self, context: str, characters: int, *, actions: bool = True) -> str:
        progress = Progress(self._log)
        facts = compact.gather(progress, context, progress.tree.current(context))
        return compact.fit(facts if actions else facts | {"actions": []}, characters)

    def _later(self, context: str) -> str:
        """The other open tasks. The compact context has none, and the model names them to move."""
        progress = Progress(self._log)
        here = progress.task_at_hand(context)
        others = (task for task in progress.tree.tasks_in_order() if task is not here)
        later = [t.description for t in others if progress.task_status(t) not in FINISHED]
        shown = [safe_text(shorten(text, compact.NARROW)) for text in later[:_MOST_LATER]]
        more = f"; and {len(later) - len(shown)} more" if len(later) > len(shown) else ""
        return f"Other tasks: {'; '.join(shown)}{more}" if later else ""


def _shows_plan(record: Record) -> bool:
    results = record.message.tool_results if record.message else []
    return any(result.name == PLAN_TOOL and not result.is_error for result in results)


class _PlanTool:
    """One call of the tool. Nothing here lifts a block, so a model cannot replan its way out."""

    def __init__(self, log: Log, context: str, arguments: Json) -> None:
        self._log, self._context, self._plan = log, context, Plan(log, context)
        # Models fill in the arguments that they do not need with blanks.
        self._given = {name: value for name, value in arguments.items() if value}
        self._spoke = log.view(Watched, context).watch.spoke

    def run(self) -> str:
        """Make the change, and return what the model must know besides the plan."""
        plan, get = self._plan, self._given.get
        action, note = get("action"), get("note", "")
        if action not in _ACTIONS:
            raise InvalidInput(f"Give 'action' as one of: {', '.join(_ACTIONS)}.")
        if plan.goal is None and action not in ("add", "show"):
            raise InvalidInput(NO_PLAN)
        match action:
            case "add":
                return self._add()
            case "done" | "failed":
                self._mark(action == "done", note)
            case "replan":
                if not (subtasks := _subtasks(get("subtasks"))):
                    raise InvalidInput("Give 'subtasks': the steps that replace what is left.")
                plan.replan(subtasks, self._task("task"), reason=note)
            case "move":
                plan.move_task(described(get("task"), "'task'"), self._task("before"))
            case "cancel":
                plan.cancel_task(self._task("task"), reason=note)
            case "drop":
                plan.drop_goal(note)
        return ""

    def _task(self, argument: str) -> str | None:
        """Only by its description: the model counts tasks from 1, and the library from 0."""
        name = self._given.get(argument)
        return None if name is None else described(name, f"'{argument}'")

    def _add(self) -> str:
        plan, get = self._plan, self._given.get
        task = described(get("task") or get("goal"), "'task'")
        subtasks = _subtasks(get("subtasks")) or [Subtask(task)]
        self._settle_goal(goal_text(get("goal", task)))
        before = self._log.view(Tree).changed
        plan.add_task(
            task, subtasks, before=self._task("before"), again=self._is_redo(task, subtasks)
        )
        remark = _ALREADY_THERE if self._log.view(Tree).changed == before else ""
        if (active := plan.active) and active.status == "completed":
            plan.advance_to_next_subtask()
        return remark

    def _settle_goal(self, goal: str) -> None:
        """Models reword their goal as they go, so other words alone do not replace it."""
        progress = Progress(self._log)
        is_other = "goal" in self._given and goal.split() != progress.goal.split()
        if not progress.tree.goal or (is_other and progress.goal_status() in FINISHED):
            self._log.emit(GoalSet(goal, self._context))
        elif is_other and self._spoke > progress.tree.goal:
            raise InvalidInput(_OTHER_GOAL.format(goal=shorten(progress.goal, compact.NARROW)))

    def _is_redo(self, task: str, subtasks: Sequence[Subtask]) -> bool:
        """Whether the model asks for work a second time, and is not just adding to a task."""
        progress = Progress(self._log)
        tree = progress.tree
        if not (same := tree.task_called.get(task)):
            return False
        status = progress.task_status(same)
        twins = [tree.names.called(each.description.strip(), same.number) for each in subtasks]
        if status in FINISHED or any(
            t and (t[-1].dropped or t[-1].status in FINISHED) for t in twins
        ):
            return True
        # A task that has been tried is now wanted after others, as tests are after a fix.
        return all(twins) and status != "pending" and tree.order[-1] != same.number

    def _mark(self, success: bool, note: str) -> None:
        plan, named = self._plan, self._given.get("subtask")
        active, tree = plan.active, self._log.view(Tree)
        if named is None:
            if (
                active is None or active.status == "completed"
            ) and not plan.advance_to_next_subtask():
                raise InvalidInput("No subtask is under way. Use action=add or action=replan.")
            # The user spoke, and new work was added: the model may well mean that, and not this.
            if active and tree.cursors[self._context].since < self._spoke < tree.extended:
                raise InvalidInput(
                    _WHICH.format(subtask=shorten(active.description, compact.NARROW))
                )
        plan.mark_subtask_complete(success, note, subtask=named)
        if success and ((active := plan.active) is None or active.status == "completed"):
            plan.advance_to_next_subtask()


def _subtasks(given: Any) -> list[Subtask]:
    """Small models often send the list as one string: of JSON, or with a step on each line."""
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(given), list):
                return as_subtasks(parsed)
        given = [line for line in given.splitlines() if line.strip()]
    return as_subtasks(given)
