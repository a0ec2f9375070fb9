"""Reading the tree: how each part stands, and what can start. Used inside a block of the log."""

import copy
import time
from collections.abc import Iterator
from typing import cast

from turnfold.events.log import Log
from turnfold.messages import Json
from turnfold.state.loops import Watched
from turnfold.state.plan.tree import (
    FINISHED,
    GoalSet,
    Marked,
    Probed,
    Status,
    SubtaskNode,
    TaskNode,
    Tree,
    tree_of,
)

DEFAULT_LEASE = 900.0


class Progress:
    def __init__(self, log: Log, goal: int | None = None) -> None:
        self.log = log
        self.tree: Tree = log.view(Tree) if goal is None else tree_of(log, goal)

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
        nodes = self.tree.of(task)
        statuses = set(map(self.status, nodes))
        if "blocked" in statuses:
            return "blocked"
        if any(node.status == "failed" and self.tree.holder(node) for node in nodes):
            return "in_progress"  # it has another attempt coming
        if task.cancelled and statuses <= {*FINISHED}:
            return "cancelled"
        return _overall(statuses)

    def goal_status(self) -> Status:
        statuses = set(map(self.task_status, self.tree.tasks))
        if "blocked" in statuses:
            running = any(self.status(node) == "in_progress" for node in self.tree.in_order())
            return "in_progress" if running or any(self.ready("")) else "blocked"
        return _overall(statuses)

    def task_outcome(self, task: TaskNode) -> str:
        """What was said of the last of its subtasks to be completed with a word."""
        done = sorted(n.outcome for n in self.tree.of(task) if n.status == "completed")
        return next(filter(None, map(self.reason, reversed(done))), "")

    def unmet(self, node: SubtaskNode) -> Iterator[SubtaskNode]:
        needed = (self.tree.subtasks[number] for number in node.depends_on)
        return (other for other in needed if other.status != "completed")

    def ready(self, context: str) -> Iterator[SubtaskNode]:
        return (node for node in self.tree.in_order() if self.can_start(node, context))

    def can_start(self, node: SubtaskNode, context: str) -> bool:
        status = self.status(node)
        if status == "in_progress":
            return self._is_abandoned(node, context)
        return status in ("pending", "failed") and not any(self.unmet(node))

    def following(self, context: str) -> SubtaskNode | None:
        """Where advancing leads: the next that can start, coming round to earlier ones last."""
        cursor = self.tree.cursors.get(context)
        here = self.tree.subtasks[cursor.subtask] if cursor else None
        places = {task: place for place, task in enumerate(self.tree.order)}
        fresh = (n for n in self.ready(context) if not n.passed and n.status != "failed")
        earlier = None
        for node in fresh:
            if here is None or (places[node.task], node.number) > (places[here.task], here.number):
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
        return self.tree.order.index(node.task), sum(n < node.number for n in siblings)

    def task_at_hand(self, context: str) -> TaskNode | None:
        """The active subtask's task; else the first that is blocked, or else unfinished."""
        if node := self.tree.current(context):
            return self.tree.tasks[node.task]
        left = [t for t in self.tree.tasks_in_order() if self.task_status(t) not in FINISHED]
        return min(left, key=lambda task: self.task_status(task) != "blocked", default=None)

    def to_dict(self, context: str) -> Json:
        goal = {
            "description": self.goal,
            "status": self.goal_status(),
            "tasks": list(map(self._task_data, self.tree.tasks_in_order())),
        }
        active, (task_idx, subtask_idx) = self.tree.current(context), self.place(context)
        return {
            "goal": goal if self.tree.goal else None,
            "active": active.id if active else None,
            "ready": [node.id for node in self.ready(context)],
            "current_task_idx": task_idx,
            "current_subtask_idx": subtask_idx,
            "probe_state": copy.deepcopy(self.probes),
        }

    def _task_data(self, task: TaskNode) -> Json:
        return {
            "description": task.description,
            "status": self.task_status(task),
            "failure_reason": self.reason(task.failure),
            "outcome": self.task_outcome(task),
            "replans": task.replans,
            "subtasks": list(map(self._subtask_data, self.tree.of(task))),
        }

    def _subtask_data(self, node: SubtaskNode) -> Json:
        return {
            "id": node.id,
            "description": node.description,
            "status": self.status(node),
            "depends_on": [self.tree.subtasks[number].id for number in node.depends_on],
            "attempts": node.attempts,
            "failure_reason": self.reason(node.failure),
            "outcome": self.reason(node.outcome),
            "worker": node.worker,
        }

    def _is_abandoned(self, node: SubtaskNode, asking: str) -> bool:
        """Whether its worker has recorded nothing for a whole lease."""
        claim, holder = node.claim, self.tree.holder(node)
        if holder == asking and not (claim and claim.how == "claimed"):
            return False
        heard = claim.time if claim else 0
        if holder is not None:
            heard = max(heard, self.log.view(Watched, holder).active)
        return time.time() - heard / 1e6 >= (claim.lease if claim else DEFAULT_LEASE)


def _overall(statuses: set[Status]) -> Status:
    """The status of a whole. Parts that were cancelled do not count, unless all were."""
    if statuses == {"cancelled"}:
        return "cancelled"
    statuses = statuses - {"cancelled"}
    if statuses <= {"pending"}:
        return "pending"
    if statuses == {"completed"}:
        return "completed"
    return "failed" if statuses <= {"completed", "failed"} else "in_progress"
