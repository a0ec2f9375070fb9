"""Every change to a plan: building it, changing it, and working through it."""

import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from turnfold.errors import InvalidInput, NotFound
from turnfold.events.log import Log
from turnfold.state.loops import Watched
from turnfold.state.loops.events import Escalated, Progressed
from turnfold.state.plan.drafts import LONGEST_ID, Drafts, NewSubtask, described
from turnfold.state.plan.progress import DEFAULT_LEASE, Progress
from turnfold.state.plan.tree import (
    FINISHED,
    Cancelled,
    Hold,
    Left,
    Marked,
    Released,
    Replanned,
    Started,
    Status,
    SubtaskNode,
    SubtasksAdded,
    TaskAdded,
    TaskMoved,
    TaskNode,
    Tree,
    find_subtask,
)
from turnfold.text import safe_text, shorten

LONGEST_LEASE = 1e10
"""As good as for ever, and unlike infinity it survives an export as JSON."""


class _Claimed(NamedTuple):
    goal: int
    subtask: int
    touched: int
    """The `seq` at which this thread last changed the subtask."""


class _Held(threading.local):
    """This thread's claim, so that workers who share a context each finish their own."""

    claim: _Claimed | None = None


class Editor:
    """Changes the plan for one context. Its methods run inside a block of the log."""

    def __init__(self, log: Log, context: str) -> None:
        self.log = log
        self._context = context
        self._held = _Held()

    @property
    def tree(self) -> Tree:
        return self.log.view(Tree)

    def active(self) -> SubtaskNode | None:
        tree = self.tree
        if (claim := self._held.claim) and claim.goal == tree.goal:
            node = tree.subtasks[claim.subtask]
            if node.touched == claim.touched:
                return node
        return tree.current(self._context)

    def find_subtask(self, name: object) -> SubtaskNode:
        here = self.tree.current(self._context)
        return find_subtask(name, here.task if here else None, [self.tree.names])

    def find_task(self, name: object) -> TaskNode:
        """By its description or its place. None stands for the one at hand."""
        tree = self._tree_with_goal()
        if name is None:
            here = self.active()
            found = (
                tree.tasks[here.task] if here else Progress(self.log).task_at_hand(self._context)
            )
            if found is None:
                raise InvalidInput("No task is left to change. Name one, or use add_task().")
            return found
        if type(name) is int and 0 <= name < len(tree.order):
            return tree.tasks[tree.order[name]]
        if isinstance(name, str) and name.strip() in tree.task_called:
            return tree.task_called[name.strip()]
        raise NotFound(f"The plan has no task {shorten(str(name), 80)!r}.")

    def add_task(
        self, description: str, subtasks: Sequence[NewSubtask], again: bool
    ) -> tuple[int, list[int]]:
        """The task's number, and those of the subtasks."""
        tree = self._tree_with_goal()
        same = None if again else tree.task_called.get(description)
        number = same.number if same else len(tree.tasks)
        return number, self.add_subtasks(number, subtasks, "" if same else description)

    def add_subtasks(self, task: int, given: Sequence[NewSubtask], new_task: str = "") -> list[int]:
        """With `new_task`, a task of that description is added first, if the subtasks are valid."""
        drafts = Drafts(self.tree, task, given)
        if new_task:
            self.log.emit(TaskAdded(new_task))
        if drafts.new:
            self.log.emit(SubtasksAdded(task, drafts.new))
            if not self.tree.current(self._context):
                pairs = zip(given, drafts.numbers, strict=True)
                under_way = [number for each, number in pairs if each.status == "in_progress"]
                begun = self._context in self.tree.cursors
                self._offer("offered" if begun else "first", under_way + drafts.numbers)
        return drafts.numbers

    def replan(self, task: TaskNode, given: Sequence[NewSubtask], reason: str) -> list[int]:
        progress, here = Progress(self.log), self.active()
        dropped = tuple(
            node.number
            for node in progress.tree.of(task)
            if node.status != "completed"
            and (node is here or not node.claim or progress.can_start(node, self._context))
        )
        drafts = Drafts(progress.tree, task.number, given, set(dropped))
        self.log.emit(Replanned(task.number, drafts.new, dropped, reason))
        self.log.emit(Progressed(self._context))
        if not here or here.dropped or here.status in ("completed", "blocked"):
            self._offer("offered", [*drafts.numbers, *self._untried()])
        return drafts.numbers

    def move(self, task: TaskNode, before: TaskNode | None) -> None:
        """If that puts other work ahead of the context's own, the context turns to it."""
        if task is before:
            return
        tree, here = self.tree, self.active()
        ahead = set(tree.order[: tree.order.index(here.task)]) if here else set()
        self.log.emit(TaskMoved(task.number, before.number if before else None))
        if here and not (here.claim and here.claim.how == "claimed"):
            newly_ahead = (t for t in tree.order[: tree.order.index(here.task)] if t not in ahead)
            how: Hold = "first" if self._has_not_begun(here) else "offered"
            self._offer(how, (n for number in newly_ahead for n in tree.tasks[number].subtasks))

    def cancel(self, task: TaskNode, reason: str) -> None:
        """What needs a cancelled subtask could never start, so it is cancelled too."""
        status, here = Progress(self.log).task_status(task), self.active()
        if status == "completed":
            raise InvalidInput(f"The task {shorten(task.description, 80)!r} is already completed.")
        if status == "cancelled":
            return
        needed_by: dict[int, list[int]] = {}
        for node in (node for node in self.tree.in_order() if node.status not in FINISHED):
            for number in node.depends_on:
                needed_by.setdefault(number, []).append(node.number)
        numbers = [node.number for node in self.tree.of(task) if node.status not in FINISHED]
        for number in numbers:
            numbers += needed_by.pop(number, [])
        self.log.emit(Cancelled(task.number, tuple(dict.fromkeys(numbers)), reason))
        self.log.emit(Progressed(self._context))
        if here and here.status in FINISHED:
            self._held.claim = None
            self._offer("offered", self._untried())

    def claim(
        self, worker: str | None, node: SubtaskNode | None, lease: float
    ) -> SubtaskNode | None:
        name = "" if worker is None else described(worker, "A worker's name", LONGEST_ID)
        if isinstance(lease, bool) or not isinstance(lease, int | float) or not lease >= 0:
            raise InvalidInput(f"lease must be a number of seconds, not {lease!r}.")
        progress = Progress(self.log)
        if node is None:
            node = next(progress.ready(self._context), None)
        elif not progress.can_start(node, self._context) and not self._is_own(node, name):
            return None
        if node:
            self._start(node, "claimed", name, float(min(lease, LONGEST_LEASE)))
            self._held.claim = _Claimed(progress.tree.goal, node.number, node.touched)
        return node

    def advance(self) -> bool:
        progress = Progress(self.log)
        node, cursor = self.active(), progress.tree.cursors.get(self._context)
        self._held.claim = None
        # A change of plan has already moved the context on, to a subtask that is not to be missed.
        offered = cursor and cursor.how == "offered" and node and progress.status(node) == "pending"
        if following := node if offered else progress.following(self._context):
            self._start(following, "advanced", "", DEFAULT_LEASE)
        elif node and node.status in ("completed", "blocked"):
            self.log.emit(Left(self._context))
        return following is not None

    def mark(self, success: bool, reason: str, node: SubtaskNode | None) -> None:
        node = node or self._to_mark()
        if node and node.status == "cancelled":
            raise InvalidInput(f"Subtask {node.id} was cancelled. Go on with another.")
        if node is None or node.status == ("completed" if success else "blocked"):
            return
        allowed = self.log.view(Watched, self._context).watch.allowances.limits().failures
        failed: Status = "blocked" if node.failures + 1 >= allowed else "failed"
        own = node is self.active()
        self.log.emit(Marked(node.number, "completed" if success else failed, reason))
        if own and self._held.claim:
            self._held.claim = _Claimed(self._held.claim.goal, node.number, node.touched)
        if success:
            self.log.emit(Progressed(self._context))
        elif failed == "blocked":
            what, why = (safe_text(shorten(text, 200)) for text in (node.description, reason))
            self.log.emit(Escalated(self._context, what, node.failures, why))

    def release(self, node: SubtaskNode | None) -> None:
        node = node or self.active()
        if node is None:
            raise InvalidInput("There is no active subtask to release. Name one.")
        if node.status in FINISHED:
            raise InvalidInput(f"Subtask {node.id} is {node.status}. To do it again, use replan().")
        own = node is self.tree.current(self._context)
        was_blocked = node.status == "blocked"
        self.log.emit(Released(node.number))
        if was_blocked:
            self.log.emit(Progressed(self._context))
            if own or not self.active():
                self._offer("offered", [node.number])

    def _tree_with_goal(self) -> Tree:
        if not self.tree.goal:
            raise InvalidInput("There is no goal yet. Call load_or_init(goal) first.")
        return self.tree

    def _untried(self) -> list[int]:
        return [node.number for node in Progress(self.log).ready(self._context) if not node.passed]

    def _has_not_begun(self, node: SubtaskNode) -> bool:
        """Whether the context is at this subtask only because it came first in the plan."""
        cursor = self.tree.cursors.get(self._context)
        return (
            bool(cursor and cursor.how == "first") and Progress(self.log).status(node) == "pending"
        )

    def _offer(self, how: Hold, numbers: Iterable[int]) -> None:
        """Make the first of these that can start the active subtask."""
        progress = Progress(self.log)
        nodes = (progress.tree.subtasks[number] for number in numbers)
        free = (n for n in nodes if not n.dropped and progress.status(n) == "pending")
        if node := next((n for n in free if not any(progress.unmet(n))), None):
            self._held.claim = None
            self.log.emit(Started(self._context, node.number, how))

    def _to_mark(self) -> SubtaskNode | None:
        progress = Progress(self.log)
        tree, claim = progress.tree, self._held.claim
        if claim and claim.goal == tree.goal:
            claimed = tree.subtasks[claim.subtask]
            if claimed.status == "cancelled":
                return claimed
            if claimed.taken_over > claim.touched:
                raise InvalidInput(
                    f"Subtask {claimed.id} was taken over when its lease ran out. "
                    "Use claim() to get another."
                )
        if (node := self.active()) or progress.goal_status() in FINISHED:
            return node
        raise InvalidInput(
            "There is no active subtask. Add one with add_task(), or take one with claim()."
        )

    def _is_own(self, node: SubtaskNode, worker: str) -> bool:
        if not (claim := node.claim):
            here = self.tree.holder(node) == self._context
            return here and node.status in ("pending", "failed")
        if (claim.context, claim.worker) != (self._context, worker):
            return False
        # Many workers may share the main context, so there only a name or a thread proves it.
        named = bool(worker) or self._context != "main" or claim.how != "claimed"
        return named or (self._held.claim is not None and self._held.claim.touched == node.touched)

    def _start(self, node: SubtaskNode, how: Hold, worker: str, lease: float) -> None:
        takes_over = node.claim is not None and not self._is_own(node, worker)
        self.log.emit(Started(self._context, node.number, how, worker, lease, takes_over))
