"""Reading the tree: how each part stands, and what can start. Used inside a block of the log."""

import time
from collections.abc import Iterator
from itertools import chain
from typing import cast

from turnfold.events.log import Log
from turnfold.messages import Json
from turnfold.state.loops import Watched
from turnfold.state.plan.tree import (
    UNFINISHED,
    GoalSet,
    Marked,
    Probed,
    Status,
    SubtaskNode,
    TaskNode,
    Tree,
    overall,
)

DEFAULT_LEASE = 900.0


class Progress:
    def __init__(self, log: Log, tree: Tree | None = None) -> None:
        self.log, self.tree = log, tree or log.view(Tree)

    @property
    def goal(self) -> str:
        return self.goal_at(self.tree.goal)

    def goal_at(self, seq: int) -> str:
        return cast(GoalSet, self.log.get(seq).event).description if seq else ""

    @property
    def probes(self) -> Json:
        events = ((name, self.log.get(seq).event) for name, seq in self.tree.probes.items())
        return {name: cast(Probed, event).values[name] for name, event in events}

    def reason(self, seq: int) -> str:
        """The reason that an event gave: a mark, a replan, a cancellation or a dropped goal."""
        return cast(Marked, self.log.get(seq).event).reason if seq else ""

    def status(self, node: SubtaskNode) -> Status:
        """A subtask that was only offered to a context is under way once that calls a tool."""
        if node.status in ("pending", "failed") and (context := self.tree.holder(node)) is not None:
            begun = self.log.view(Watched, context).called > self.tree.cursors[context].since
            return "in_progress" if begun else node.status
        return node.status

    def task_status(self, task: TaskNode) -> Status:
        status = self.tree.status_of(task)
        begun = status == "pending" and "in_progress" in map(self.status, self.tree.of(task))
        return "in_progress" if begun else status

    def goal_status(self) -> Status:
        statuses = {status for status, tasks in self.tree.by_status().items() if tasks}
        if "blocked" in statuses:
            goes_on = (
                self.status(n) == "in_progress" or self.can_start(n, "") for n in self._left()
            )
            return "in_progress" if any(goes_on) else "blocked"
        active = filter(None, map(self.tree.current, self.tree.cursors))
        return "in_progress" if "in_progress" in map(self.status, active) else overall(statuses)

    def task_outcome(self, task: TaskNode) -> str:
        """What was said of the last of its subtasks to be completed with a word."""
        done = sorted(n.outcome for n in self.tree.of(task) if n.status == "completed")
        return next(filter(None, map(self.reason, reversed(done))), "")

    def unmet(self, node: SubtaskNode) -> Iterator[SubtaskNode]:
        needed = (self.tree.subtasks[number] for number in node.depends_on)
        return (other for other in needed if other.status != "completed")

    def ready(self, context: str) -> Iterator[SubtaskNode]:
        return (node for node in self._left() if self.can_start(node, context))

    def can_start(self, node: SubtaskNode, context: str) -> bool:
        status = self.status(node)
        if status == "in_progress":
            return self._is_abandoned(node, context)
        return status in ("pending", "failed") and not any(self.unmet(node))

    def following(self, context: str) -> SubtaskNode | None:
        """Where advancing leads: the next that can start, coming round to earlier ones last."""
        cursor = self.tree.cursors.get(context)
        here = self.tree.subtasks[cursor.subtask] if cursor else None
        ranks = self.tree.ranks
        fresh = (n for n in self.ready(context) if not n.passed and n.status != "failed")
        earlier = None
        for node in fresh:
            if here is None or (ranks[node.task], node.number) > (ranks[here.task], here.number):
                return node
            if node is not self.tree.current(context):
                earlier = earlier or node
        return earlier

    def place(self, context: str) -> tuple[int, int]:
        """The positions of the context's task, and of its subtask in that task."""
        if not (cursor := self.tree.cursors.get(context)):
            return 0, 0
        node = self.tree.subtasks[cursor.subtask]
        siblings = self.tree.tasks[node.task].subtasks
        return self.tree.place(node.task), sum(n < node.number for n in siblings)

    def task_at_hand(self, context: str) -> TaskNode | None:
        """The active subtask's task; else the first that is blocked, or else unfinished."""
        if node := self.tree.current(context):
            return self.tree.tasks[node.task]
        those = self.tree.tasks_that_are
        return next(chain(those("blocked"), those(*UNFINISHED)), None)

    def _left(self) -> Iterator[SubtaskNode]:
        """The subtasks of the unfinished tasks, in order."""
        return chain.from_iterable(map(self.tree.of, self.tree.tasks_that_are(*UNFINISHED)))

    def _is_abandoned(self, node: SubtaskNode, asking: str) -> bool:
        """Whether its worker has recorded nothing for a whole lease."""
        claim, holder = node.claim, self.tree.holder(node)
        if holder == asking and not (claim and claim.how == "claimed"):
            return False
        heard = claim.time if claim else 0
        if holder is not None:
            heard = max(heard, self.log.view(Watched, holder).active)
        return time.time() - heard / 1e6 >= (claim.lease if claim else DEFAULT_LEASE)
