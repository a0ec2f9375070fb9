"""The plan's methods, as one context uses them."""

import copy
import json
from collections.abc import Callable, Mapping
from typing import Any

from turnfold.errors import InvalidInput, NotFound
from turnfold.events.log import Log
from turnfold.formats.plain import MAX_CHARACTERS
from turnfold.messages import Json
from turnfold.state.converting import as_text
from turnfold.state.loops import Loops, Watched
from turnfold.state.loops.events import Progressed, Restarted
from turnfold.state.plan import compact
from turnfold.state.plan.describing import describe
from turnfold.state.plan.drafting import Drafting, as_subtasks, described
from turnfold.state.plan.events import GoalSet, Probed, Replanned, SubtasksAdded, TaskAdded
from turnfold.state.plan.guarded import GuardedDict
from turnfold.state.plan.nodes import Goal, Link, Node, Subtask, Subtasks, Task, attached, listed
from turnfold.state.plan.standing import DEFAULT_LEASE, Standing
from turnfold.state.plan.tree import SubtaskNode, TaskNode, Tree
from turnfold.state.plan.working import Work
from turnfold.text import shorten

MOST_PROBES = 1_000


def goal_text(goal: str | Goal) -> str:
    return described(goal.description if isinstance(goal, Goal) else goal, "A goal", MAX_CHARACTERS)


class Plan:
    """The conversation's plan. The active subtask is that of the context which it came from."""

    def __init__(self, log: Log, context: str) -> None:
        self._log = log
        self._context = context
        self._work = Work(log, context)

    @property
    def goal(self) -> Goal | None:
        with self._log.reading():
            return attached(Goal, self._link(0)) if self._tree.goal else None

    @property
    def active(self) -> Subtask | None:
        """The subtask at hand. It stays so once it is marked, until the context moves on."""
        with self._log.reading():
            return self._subtask(self._work.active())

    @property
    def current_task_idx(self) -> int:
        with self._log.reading():
            return Standing(self._log).place(self._context)[0]

    @property
    def current_subtask_idx(self) -> int:
        with self._log.reading():
            return Standing(self._log).place(self._context)[1]

    @property
    def probe_state(self) -> Json:
        with self._log.reading():
            probes = copy.deepcopy(Standing(self._log).probes)
        return GuardedDict(probes, "probe_state", "update_probe_state()")

    def load_or_init(self, goal: str | Goal) -> bool:
        """Resume this goal and return True, or start it in the place of any other."""
        text = goal_text(goal)
        with self._log.writing():
            resumed = Standing(self._log).goal.split() == text.split()
            if not resumed:
                self._log.emit(GoalSet(text))
                self._log.emit(Restarted())
            if isinstance(goal, Goal) and goal._link is None:
                self._add_tasks(listed(goal.tasks))
                goal._link = self._link(0)
            return resumed

    def add_task(self, description: str | Task, subtasks: Subtasks = ()) -> Task:
        """Add a task. One that the goal already has gains only the subtasks that it lacks."""
        task = description if isinstance(description, Task) else Task(description)
        text = described(task.description, "A task's description")
        new = as_subtasks(task.subtasks) + as_subtasks(subtasks)
        with self._log.writing():
            tasks = self._require_goal().tasks
            number = next((t.number for t in tasks if t.description == text), len(tasks))
            drafting = Drafting(self._tree, number, new)
            if number == len(tasks):
                self._log.emit(TaskAdded(text))
            self._record(number, new, drafting)
            self._attach([task], [number])
            return task if self._is_here(task) else attached(Task, self._link(number))

    def replan(
        self,
        subtasks: Subtasks | Task,
        task: Any = None,
        *,
        reason: str = "",
    ) -> Task:
        """Replace what is left of a task, by default the one at hand, with these subtasks.

        Completed subtasks stay, and so do those that other workers have claimed.
        """
        if isinstance(subtasks, Task | str | int) and isinstance(task, list | tuple):
            subtasks, task = task, subtasks
        new = as_subtasks(subtasks)
        with self._log.writing():
            standing, here = Standing(self._log), self._work.active()
            node = self._find_task(task)
            left = (s for s in standing.tree.of(node) if s.status != "completed")
            dropped = [
                s.number
                for s in left
                if s is here or not s.claim or standing.can_start(s, self._context)
            ]
            drafting = Drafting(standing.tree, node.number, new, set(dropped))
            self._log.emit(Replanned(node.number, drafting.drafts, tuple(dropped), _reason(reason)))
            self._log.emit(Progressed(self._context))
            self._attach(new, drafting.numbers)
            if not here or here.dropped or here.status in ("completed", "blocked"):
                rest = (s.number for s in standing.ready(self._context) if not s.passed)
                self._work.offer("offered", [*drafting.numbers, *rest])
            return attached(Task, self._link(node.number))

    def mark_subtask_complete(
        self, success: bool = True, reason: str = "", *, subtask: Subtask | str | None = None
    ) -> None:
        """Say how the active subtask went. A second failure blocks it, and its task with it."""
        if isinstance(success, Subtask | str):
            raise InvalidInput("success must be True or False. Name a subtask with subtask=.")
        with self._log.writing():
            self._work.mark(bool(success), _reason(reason), subtask)

    def advance_to_next_subtask(self) -> bool:
        """Move to the next subtask that can start. False means that there is none."""
        with self._log.writing():
            return self._work.advance()

    def ready(self) -> list[Subtask]:
        """The subtasks that can start: free or abandoned, with all that they depend on done."""
        with self._log.reading():
            nodes = list(Standing(self._log).ready(self._context))
            return [attached(Subtask, self._link(node.number)) for node in nodes]

    def claim(
        self,
        worker: str | Subtask | None = None,
        *,
        subtask: Subtask | str | None = None,
        lease: float = DEFAULT_LEASE,
    ) -> Subtask | None:
        """Take the first ready subtask, or the one named. None means that it cannot be had.

        Others may take it over once this context has recorded nothing for `lease` seconds.
        """
        if isinstance(worker, Subtask):
            worker, subtask = None, worker
        with self._log.writing():
            return self._subtask(self._work.claim(worker, subtask, lease))

    def release(self, subtask: Subtask | str | None = None) -> None:
        """Make a claimed, failed or blocked subtask pending again. By default, the active one."""
        with self._log.writing():
            self._work.release(subtask)

    def update_probe_state(self, probes: Mapping[str, Any]) -> None:
        """Record checks of the real world. They merge with earlier ones; None removes one."""
        if not isinstance(probes, Mapping):
            raise InvalidInput(f"Probes must be a dict of names, not {type(probes).__name__}.")
        given = json.loads(as_text(probes, "The probes"))
        for name in given:
            described(name, "A probe's name", 1_000)
        with self._log.writing():
            now = Standing(self._log).probes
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
            facts = compact.gather(Standing(self._log), self._context, self._work.active())
            facts["loops"] = compact.loops_of(self._log.view(Watched, self._context))
        return compact.fit(facts, max_chars, render)

    def to_dict(self) -> Json:
        """The whole tree and this context's place in it, as plain data, without the actions."""
        with self._log.reading():
            return describe(Standing(self._log), self._context)

    @property
    def _tree(self) -> Tree:
        return self._log.view(Tree)

    def _link(self, number: int) -> Link:
        return Link(self, self._tree.goal, number)

    def _subtask(self, node: SubtaskNode | None) -> Subtask | None:
        return attached(Subtask, self._link(node.number)) if node else None

    def _is_here(self, node: Node) -> bool:
        link = node._link
        return link is not None and link.plan._log is self._log and link.goal == self._tree.goal

    def _attach(self, nodes: list[Any], numbers: list[int]) -> None:
        for node, number in zip(nodes, numbers, strict=True):
            node._link = node._link or self._link(number)

    def _require_goal(self) -> Tree:
        if not self._tree.goal:
            raise InvalidInput("There is no goal yet. Call load_or_init(goal) first.")
        return self._tree

    def _require_current(self, link: Link) -> None:
        self._work.require_current(link)

    def _add_tasks(self, tasks: list[Task]) -> None:
        """All or none. If one is refused, none of the caller's objects is left attached."""
        loose = [task for task in tasks if isinstance(task, Task) and task._link is None]
        inner = (each for task in loose for each in as_subtasks(task.subtasks))
        nodes: list[Node] = [*loose, *(each for each in inner if each._link is None)]
        try:
            for task in tasks:
                self.add_task(task)
        except InvalidInput:
            for node in nodes:
                node._link = None
            raise

    def _add_subtasks(self, task: Task, subtasks: Subtasks) -> None:
        new = as_subtasks(subtasks)
        with self._log.writing():
            number = self._find_task(task).number
            self._record(number, new, Drafting(self._tree, number, new))

    def _record(self, task: int, given: list[Subtask], drafting: Drafting) -> None:
        if drafting.drafts:
            self._log.emit(SubtasksAdded(task, drafting.drafts))
            if not self._tree.current(self._context):
                begun = self._context in self._tree.cursors
                pairs = zip(given, drafting.numbers, strict=True)
                ordered = sorted(pairs, key=lambda pair: pair[0].status != "in_progress")
                self._work.offer("offered" if begun else "first", [n for _, n in ordered])
        self._attach(given, drafting.numbers)

    def _find_task(self, task: object) -> TaskNode:
        tasks = self._require_goal().tasks
        if isinstance(task, Task) and task._link:
            self._require_current(task._link)
            return tasks[task._link.number]
        if task is None:
            here = self._work.active()
            found = tasks[here.task] if here else Standing(self._log).task_at_hand(self._context)
            if found is None:
                raise InvalidInput("No task is left to replan. Name one, or use add_task().")
            return found
        name = task.description if isinstance(task, Task) else task
        for node in tasks:
            if name in (node.number, node.description):
                return node
        raise NotFound(f"The plan has no task {shorten(str(name), 80)!r}.")


def _reason(reason: object) -> str:
    return "" if reason is None else as_text(str(reason), "The reason")
