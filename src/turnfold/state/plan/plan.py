"""The plan's methods, as one context uses them."""

import copy
import json
from collections.abc import Callable, Mapping
from typing import Any

from turnfold.errors import InvalidInput
from turnfold.events.log import Log
from turnfold.formats.plain import MAX_CHARACTERS
from turnfold.messages import Json
from turnfold.state.conversion import as_text
from turnfold.state.loops import Loops, Watched
from turnfold.state.loops.events import Restarted
from turnfold.state.plan import compact, nodes
from turnfold.state.plan.drafts import described
from turnfold.state.plan.editor import Editor
from turnfold.state.plan.guarded import GuardedDict
from turnfold.state.plan.nodes import (
    Goal,
    Subtask,
    Subtasks,
    Task,
    attached,
    current,
    subtask_of,
    task_of,
)
from turnfold.state.plan.progress import DEFAULT_LEASE, Progress
from turnfold.state.plan.tree import GoalDropped, GoalSet, Probed, SubtaskNode

MOST_PROBES = 1_000

TaskName = Task | str | int
"""A task, its description, or its place in the plan from 0."""


class Plan:
    """The conversation's plan. The active subtask is that of the context which it came from."""

    def __init__(self, log: Log, context: str) -> None:
        self._log = log
        self._context = context
        self._editor = Editor(log, context)

    def __copy__(self) -> "Plan":
        """The same plan, without the memory of which thread claimed what."""
        return Plan(self._log, self._context)

    @property
    def goal(self) -> Goal | None:
        with self._log.reading():
            link = current(self._editor)
            return attached(Goal, link) if link.goal else None

    @property
    def active(self) -> Subtask | None:
        """The subtask at hand. It stays so once it is marked, until the context moves on."""
        with self._log.reading():
            return self._subtask(self._editor.active())

    @property
    def current_task_idx(self) -> int:
        with self._log.reading():
            return Progress(self._log).place(self._context)[0]

    @property
    def current_subtask_idx(self) -> int:
        with self._log.reading():
            return Progress(self._log).place(self._context)[1]

    @property
    def probe_state(self) -> Json:
        with self._log.reading():
            probes = copy.deepcopy(Progress(self._log).probes)
        return GuardedDict(probes, "probe_state", "update_probe_state()")

    def load_or_init(self, goal: str | Goal) -> bool:
        """Resume this goal and return True, or start it in the place of any other."""
        text = goal_text(goal)
        with self._log.writing():
            resumed = Progress(self._log).goal.split() == text.split()
            if not resumed:
                self._log.emit(GoalSet(text))
                self._log.emit(Restarted())
            if isinstance(goal, Goal):
                nodes.add_goal(self._editor, goal)
            return resumed

    def drop_goal(self, reason: str = "") -> None:
        """End the goal, finished or not. Giving it to `load_or_init` again starts it afresh."""
        with self._log.writing():
            if self._editor.tree.goal:
                self._log.emit(GoalDropped(_reason(reason)))

    def add_task(
        self,
        description: str | Task,
        subtasks: Subtasks = (),
        *,
        before: TaskName | None = None,
        again: bool = False,
    ) -> Task:
        """Add a task, at the end or before another.

        One that the goal already has stays where it is and gains only the subtasks that it lacks,
        unless it is to be done `again`.
        """
        editor = self._editor
        with self._log.writing():
            following = None if before is None else task_of(editor, before)
            count = len(editor.tree.tasks)
            task = nodes.add_task(editor, description, subtasks, again)
            if following and len(editor.tree.tasks) > count:
                editor.move(editor.tree.tasks[-1], following)
            return task

    def move_task(self, task: TaskName, before: TaskName | None = None) -> None:
        """Put a task before another, or at the end."""
        with self._log.writing():
            following = None if before is None else task_of(self._editor, before)
            self._editor.move(task_of(self._editor, task), following)

    def cancel_task(self, task: TaskName | None = None, *, reason: str = "") -> None:
        """Call off what is left of a task, by default the one at hand, and all that needs it."""
        with self._log.writing():
            self._editor.cancel(task_of(self._editor, task), _reason(reason))

    def replan(self, subtasks: Subtasks, task: TaskName | None = None, *, reason: str = "") -> Task:
        """Replace what is left of a task, by default the one at hand, with these subtasks.

        Completed subtasks stay, and so do those that other workers have claimed.
        """
        with self._log.writing():
            node = task_of(self._editor, task)
            nodes.replace_subtasks(self._editor, node, subtasks, _reason(reason))
            return attached(Task, current(self._editor, node.number))

    def mark_subtask_complete(
        self, success: bool = True, reason: str = "", *, subtask: Subtask | str | None = None
    ) -> None:
        """Say how the active subtask went. A second failure blocks it, and its task with it."""
        if isinstance(success, Subtask | str):
            raise InvalidInput("success must be True or False. Name a subtask with subtask=.")
        with self._log.writing():
            self._editor.mark(bool(success), _reason(reason), subtask_of(self._editor, subtask))

    def advance_to_next_subtask(self) -> bool:
        """Move to the next subtask that can start. False means that there is none."""
        with self._log.writing():
            return self._editor.advance()

    def ready(self) -> list[Subtask]:
        """The subtasks that can start: free or abandoned, with all that they depend on done."""
        with self._log.reading():
            ready = list(Progress(self._log).ready(self._context))
            return [attached(Subtask, current(self._editor, node.number)) for node in ready]

    def claim(
        self,
        worker: str | None = None,
        *,
        subtask: Subtask | str | None = None,
        lease: float = DEFAULT_LEASE,
    ) -> Subtask | None:
        """Take the first ready subtask, or the one named. None means that it cannot be had.

        Others may take it over once this context has recorded nothing for `lease` seconds.
        """
        with self._log.writing():
            wanted = subtask_of(self._editor, subtask)
            return self._subtask(self._editor.claim(worker, wanted, lease))

    def release(self, subtask: Subtask | str | None = None) -> None:
        """Make a claimed, failed or blocked subtask pending again. By default, the active one."""
        with self._log.writing():
            self._editor.release(subtask_of(self._editor, subtask))

    def update_probe_state(self, probes: Mapping[str, Any]) -> None:
        """Record checks of the real world. They merge with earlier ones; None removes one."""
        if not isinstance(probes, Mapping):
            raise InvalidInput(f"Probes must be a dict of names, not {type(probes).__name__}.")
        given = json.loads(as_text(probes, "The probes"))
        for name in given:
            described(name, "A probe's name", 1_000)
        with self._log.writing():
            now = Progress(self._log).probes
            changed = {k: v for k, v in given.items() if json.dumps(v) != json.dumps(now.get(k))}
            if sum(value is not None for value in (now | changed).values()) > MOST_PROBES:
                raise InvalidInput(f"A goal may have {MOST_PROBES:,} probes. Set some to None.")
            if changed:
                self._log.emit(Probed(changed))
            if any(type(v) is type(now.get(name)) is bool for name, v in changed.items()):
                # A check that has flipped shows that the world has changed.
                Loops(self._log, self._context).unblock()

    def get_compact_context(
        self, max_chars: int = 2_000, render: Callable[[Json], str] | None = None
    ) -> str:
        """What the next step needs to know, in at most `max_chars` characters."""
        if type(max_chars) is not int or max_chars < 0:
            raise InvalidInput(f"max_chars must be a whole number from 0, not {max_chars!r}.")
        if render is not None and not callable(render):
            raise InvalidInput("render must be a function from a dict to text.")
        with self._log.reading():
            facts = compact.gather(Progress(self._log), self._context, self._editor.active())
            facts["loops"] = compact.loops_of(self._log.view(Watched, self._context))
        return compact.fit(facts, max_chars, render)

    def to_dict(self) -> Json:
        """The whole tree and this context's place in it, as plain data, without the actions."""
        with self._log.reading():
            return Progress(self._log).to_dict(self._context)

    def _subtask(self, node: SubtaskNode | None) -> Subtask | None:
        return attached(Subtask, current(self._editor, node.number)) if node else None


def goal_text(goal: str | Goal) -> str:
    return described(goal.description if isinstance(goal, Goal) else goal, "A goal", MAX_CHARACTERS)


def _reason(reason: object) -> str:
    return "" if reason is None else as_text(str(reason), "The reason")
