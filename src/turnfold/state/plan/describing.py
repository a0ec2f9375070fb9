"""The plan as plain data."""

import bisect
import copy
import heapq
from collections.abc import Iterable, Iterator

from turnfold.messages import Json
from turnfold.state.plan.actions import action_data, actions_in
from turnfold.state.plan.standing import Standing
from turnfold.state.plan.tree import Stint, SubtaskNode, TaskNode


def describe(standing: Standing, context: str) -> Json:
    tree = standing.tree
    goal = {
        "description": standing.goal,
        "status": standing.goal_status(),
        "tasks": [_task(standing, task) for task in tree.tasks],
    }
    active, (task_idx, subtask_idx) = tree.current(context), standing.place(context)
    return {
        "goal": goal if tree.goal else None,
        "active": active.id if active else None,
        "current_task_idx": task_idx,
        "current_subtask_idx": subtask_idx,
        "probe_state": copy.deepcopy(standing.probes),
    }


def _task(standing: Standing, task: TaskNode) -> Json:
    return {
        "description": task.description,
        "status": standing.task_status(task),
        "failure_reason": standing.reason(task.failure),
        "outcome": standing.task_outcome(task),
        "replans": task.replans,
        "subtasks": [_subtask(standing, node) for node in standing.tree.of(task)],
    }


def _subtask(standing: Standing, node: SubtaskNode) -> Json:
    return {
        "id": node.id,
        "description": node.description,
        "status": standing.status(node),
        "depends_on": [standing.tree.subtasks[number].id for number in node.depends_on],
        "attempts": node.attempts,
        "failure_reason": standing.reason(node.failure),
        "outcome": standing.reason(node.outcome),
        "worker": node.worker,
    }


def action_history(standing: Standing, contexts: Iterable[str]) -> Iterator[Json]:
    """Every action in order. Those made for the current goal name their task and subtask."""
    tree = standing.tree
    stints = [(stint, node) for node in tree.subtasks for stint in node.stints]

    def made_in(context: str) -> Iterator[tuple[int, Json]]:
        own = [(stint, node) for stint, node in stints if stint.context == context]
        own.sort(key=lambda pair: pair[0].after)
        for seq, action in actions_in(standing.log, Stint(context, 0)):
            where = {"context": context, "task": None, "subtask": None}
            if begun := bisect.bisect_left(own, seq, key=lambda pair: pair[0].after):
                stint, node = own[begun - 1]
                if not stint.upto or seq <= stint.upto:
                    where["task"] = tree.tasks[node.task].description
                    where["subtask"] = node.description
            yield seq, action_data(action) | where

    merged = heapq.merge(*map(made_in, contexts), key=lambda pair: pair[0])
    return (data for _, data in merged)
