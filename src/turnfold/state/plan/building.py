"""Building a plan: setting its goal, adding tasks and subtasks, and replacing them."""

from collections.abc import Sequence

from turnfold.errors import InvalidInput, NotFound
from turnfold.events.log import Log
from turnfold.formats.plain import MAX_CHARACTERS
from turnfold.state.loops.events import Progressed, Restarted
from turnfold.state.plan.attaching import Link, Node, attached, link_of, set_link
from turnfold.state.plan.drafting import Drafting, as_subtasks, described
from turnfold.state.plan.events import GoalSet, Replanned, SubtasksAdded, TaskAdded
from turnfold.state.plan.nodes import Goal, Subtask, Subtasks, Task, listed
from turnfold.state.plan.standing import Standing
from turnfold.state.plan.tree import TaskNode, Tree
from turnfold.state.plan.working import Work
from turnfold.text import shorten


def goal_text(goal: str | Goal) -> str:
    return described(goal.description if isinstance(goal, Goal) else goal, "A goal", MAX_CHARACTERS)


class Builder:
    """Each change is one transaction. What the caller gave is attached once it is recorded."""

    def __init__(self, log: Log, context: str, work: Work) -> None:
        self.log = log
        self._context = context
        self._work = work

    def link(self, number: int = 0) -> Link:
        """To the current goal, or to a task or subtask of it."""
        return Link(self, self._tree.goal, number)

    def set_goal(self, goal: str | Goal) -> bool:
        text = goal_text(goal)
        with self.log.writing():
            resumed = Standing(self.log).goal.split() == text.split()
            if not resumed:
                self.log.emit(GoalSet(text))
                self.log.emit(Restarted())
            if isinstance(goal, Goal) and link_of(goal) is None:
                self.add_tasks(self.link(), listed(goal.tasks))
                set_link(goal, self.link())
            return resumed

    def add_tasks(self, goal: Link, tasks: Sequence[Task]) -> None:
        """All or none. If one is refused, none of the caller's objects is left attached."""
        loose: list[Node] = []
        for task in tasks:
            if isinstance(task, Task) and link_of(task) is None:
                loose.append(task)
                loose += (each for each in as_subtasks(task.subtasks) if link_of(each) is None)
        try:
            with self.log.writing():
                self._work.require_current(goal)
                for task in tasks:
                    self.add_task(task)
        except InvalidInput:
            for node in loose:
                set_link(node, None)
            raise

    def add_task(self, given: str | Task, subtasks: Subtasks = ()) -> Task:
        task = given if isinstance(given, Task) else Task(given)
        text = described(task.description, "A task's description")
        new = as_subtasks(task.subtasks) + as_subtasks(subtasks)
        with self.log.writing():
            tasks = self._tasks()
            number = next((t.number for t in tasks if t.description == text), len(tasks))
            drafting = Drafting(self._tree, number, new)
            if number == len(tasks):
                self.log.emit(TaskAdded(text))
            self._record(number, new, drafting)
            self._attach([task], [number])
            # A task from another plan stays attached there.
            return task if link_of(task) == self.link(number) else attached(Task, self.link(number))

    def add_subtasks(self, task: Link, subtasks: Subtasks) -> None:
        new = as_subtasks(subtasks)
        with self.log.writing():
            self._work.require_current(task)
            self._record(task.number, new, Drafting(self._tree, task.number, new))

    def replan(self, task: object, subtasks: Subtasks | Task, reason: str) -> Task:
        new = as_subtasks(subtasks)
        with self.log.writing():
            standing, here = Standing(self.log), self._work.active()
            node = self._find_task(task)
            left = (s for s in standing.tree.of(node) if s.status != "completed")
            dropped = [
                s.number
                for s in left
                if s is here or not s.claim or standing.can_start(s, self._context)
            ]
            drafting = Drafting(standing.tree, node.number, new, set(dropped))
            self.log.emit(Replanned(node.number, drafting.drafts, tuple(dropped), reason))
            self.log.emit(Progressed(self._context))
            self._attach(new, drafting.numbers)
            if not here or here.dropped or here.status in ("completed", "blocked"):
                rest = (s.number for s in standing.ready(self._context) if not s.passed)
                self._work.offer("offered", [*drafting.numbers, *rest])
            return attached(Task, self.link(node.number))

    @property
    def _tree(self) -> Tree:
        return self.log.view(Tree)

    def _tasks(self) -> list[TaskNode]:
        if not self._tree.goal:
            raise InvalidInput("There is no goal yet. Call load_or_init(goal) first.")
        return self._tree.tasks

    def _attach(self, nodes: Sequence[Node], numbers: Sequence[int]) -> None:
        for node, number in zip(nodes, numbers, strict=True):
            if link_of(node) is None:
                set_link(node, self.link(number))

    def _record(self, task: int, given: list[Subtask], drafting: Drafting) -> None:
        if drafting.drafts:
            self.log.emit(SubtasksAdded(task, drafting.drafts))
            if not self._tree.current(self._context):
                pairs = zip(given, drafting.numbers, strict=True)
                under_way = [number for each, number in pairs if each.status == "in_progress"]
                begun = self._context in self._tree.cursors
                self._work.offer("offered" if begun else "first", under_way + drafting.numbers)
        self._attach(given, drafting.numbers)

    def _find_task(self, task: object) -> TaskNode:
        tasks = self._tasks()
        if isinstance(task, Task) and (link := link_of(task)):
            self._work.require_current(link)
            return tasks[link.number]
        if task is None:
            here = self._work.active()
            found = tasks[here.task] if here else Standing(self.log).task_at_hand(self._context)
            if found is None:
                raise InvalidInput("No task is left to replan. Name one, or use add_task().")
            return found
        name = task.description if isinstance(task, Task) else task
        for node in tasks:
            if name in (node.number, node.description):
                return node
        raise NotFound(f"The plan has no task {shorten(str(name), 80)!r}.")
