"""The compact context: gathering its facts, wording them, and giving them up to fit."""

import copy
import json
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from turnfold.errors import InvalidInput
from turnfold.messages import Json
from turnfold.state.loops import Watched
from turnfold.state.plan.actions import Action, actions_in
from turnfold.state.plan.progress import Progress
from turnfold.state.plan.tree import FINISHED, Status, SubtaskNode, TaskNode
from turnfold.text import safe_text, shorten

ACTIONS = 3
MOST_LISTED = 5
SHOWN_PROBES = 20
WIDE, MEDIUM, NARROW = 4_000, 240, 100
_ENDINGS: dict[Status, str] = {
    "completed": "Done",
    "failed": "Failed",
    "blocked": "Blocked",
    "cancelled": "Cancelled",
}


def gather(progress: Progress, context: str, node: SubtaskNode | None) -> Json:
    """The facts that `render` is given. Every text is one line, of bounded length."""
    tree = progress.tree
    task = tree.tasks[node.task] if node else progress.task_at_hand(context)
    ended = (other for other in tree.tasks_that_are(*_ENDINGS, reverse=True) if other is not task)
    siblings = tree.of(task) if task else []
    finished = [s for s in siblings if s is not node and progress.status(s) in _ENDINGS]
    probes = sorted(progress.probes.items(), key=lambda probe: probe[1] is not False)
    actions = actions_in(progress.log, node.stints, ACTIONS) if node else []
    return {
        "goal": _line(progress.goal, WIDE),
        "status": progress.goal_status(),
        "dropped_goal": _dropped_goal(progress, *tree.given_up) if tree.given_up else None,
        "cancelled": len(tree.by_status()["cancelled"]),
        "finished_tasks": [_finished_task(progress, t) for t in islice(ended, MOST_LISTED)][::-1],
        "task": _task(progress, task) if task else None,
        "finished_subtasks": [_finished_subtask(progress, s) for s in finished[-MOST_LISTED:]],
        "subtask": _subtask(progress, node, siblings) if node else None,
        "actions": [_action(action) for action in actions],
        "next": _next(progress, node, siblings),
        "probes": {_line(name, NARROW): _probe(value) for name, value in probes[:SHOWN_PROBES]},
        "loops": [],
    }


def loops_of(watched: Watched) -> list[str]:
    trail = watched.watch.trail
    blocked = dict.fromkeys(f"Blocked: {b.loop.description}" for b in trail.blocks.values())
    warned = [f"Warning: {trail.warning.description}"] if trail.warning else []
    return [*warned, *blocked][-MOST_LISTED:]


def _line(text: str, width: int = MEDIUM) -> str:
    return safe_text(shorten(text, width))


def _finished(description: str, status: str, outcome: str) -> Json:
    return {"description": _line(description, NARROW), "status": status, "outcome": _line(outcome)}


def _dropped_goal(progress: Progress, set_at: int, dropped_at: int) -> Json:
    return _finished(progress.goal_at(set_at), "cancelled", progress.reason(dropped_at))


def _finished_task(progress: Progress, task: TaskNode) -> Json:
    status = progress.task_status(task)
    if status == "completed":
        return _finished(task.description, status, progress.task_outcome(task))
    if status == "cancelled":
        return _finished(task.description, status, progress.reason(task.failure))
    failures = (s.failure for s in progress.tree.of(task) if s.status != "completed")
    return _finished(task.description, status, progress.reason(max(failures)))


def _finished_subtask(progress: Progress, node: SubtaskNode) -> Json:
    said = node.outcome if node.status == "completed" else node.failure
    return _finished(node.description, node.status, progress.reason(said))


def _task(progress: Progress, task: TaskNode) -> Json:
    return {
        "description": _line(task.description, WIDE),
        "status": progress.task_status(task),
        "number": progress.tree.place(task.number) + 1,
        "of": len(progress.tree.tasks),
        "failure_reason": _line(progress.reason(task.failure)),
    }


def _subtask(progress: Progress, node: SubtaskNode, siblings: list[SubtaskNode]) -> Json:
    return {
        "description": _line(node.description, WIDE),
        "status": progress.status(node),
        "number": sum(other.number <= node.number for other in siblings),
        "of": len(siblings),
        "attempts": node.attempts,
        "failure_reason": _line(progress.reason(node.failure)),
    }


def _action(action: Action) -> Json:
    args = action.args
    if isinstance(args, dict):
        args = ", ".join(f"{key}={shorten(_written(v), 70)}" for key, v in list(args.items())[:8])
    return {
        "name": _line(action.name, 64),
        "args": _line(args, NARROW),
        "result": None if action.result is None else _line(action.result, NARROW),
        "error": _line(action.error, NARROW),
    }


def _probe(value: Any) -> bool | str:
    return value if isinstance(value, bool) else _line(_written(value))


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _next(progress: Progress, node: SubtaskNode | None, siblings: list[SubtaskNode]) -> str:
    """The next subtask of this task: one that can start once the active one is done."""
    waiting = [s for s in siblings if s is not node and progress.status(s) == "pending"]
    waiting.sort(key=lambda s: node is not None and s.number < node.number)
    able = (s for s in waiting if not s.passed and all(o is node for o in progress.unmet(s)))
    following = next(able, None)
    return _line(following.description) if following else ""


def fit(facts: Json, max_chars: int, render: Callable[[Json], str] | None = None) -> str:
    text = ""
    for _ in _giving_up(facts, max_chars):
        text = render(copy.deepcopy(facts)) if render else worded(facts)
        if not isinstance(text, str):
            raise InvalidInput(f"render must return text, not {type(text).__name__}.")
        if len(text) <= max_chars:
            return text
    return text[: max_chars - 1] + "…" if max_chars else ""


def _giving_up(facts: Json, max_chars: int) -> Iterator[None]:
    """Yields before any change to the facts, then after each, the least important first."""
    task, subtask, probes = facts["task"] or {}, facts["subtask"] or {}, facts["probes"]

    def narrow(width: int, *places: tuple[Json, str]) -> Iterator[None]:
        for part, key in places:
            if isinstance(part.get(key), str) and len(part[key]) > width:
                part[key] = shorten(part[key], width) if width else ""
                yield

    def drop(key: str, keep: int = 0) -> Iterator[None]:
        while len(facts[key]) > keep:
            del facts[key][0]
            yield

    def drop_probes(failed: bool) -> Iterator[None]:
        for name in [name for name in reversed(probes) if (probes[name] is False) == failed]:
            del probes[name]
            yield

    heads = (task, "description"), (facts, "goal"), (subtask, "description")
    reasons = (task, "failure_reason"), (subtask, "failure_reason")
    yield
    yield from narrow(max(NARROW, max_chars // 4), *heads)
    yield from drop("finished_tasks")
    yield from drop("finished_subtasks")
    yield from narrow(NARROW, *reasons, (facts, "next"), *((probes, name) for name in probes))
    yield from drop("actions", keep=1)
    yield from drop_probes(failed=False)
    yield from drop("loops", keep=1)
    yield from narrow(0, (facts, "next"))
    yield from drop("actions")
    yield from drop_probes(failed=True)
    facts["loops"] = [shorten(loop, NARROW) for loop in facts["loops"]]
    yield
    yield from narrow(0, *reasons)
    yield from drop("loops")
    facts["task"] = None if subtask else facts["task"]
    yield
    for width in (80, 60, 45, 30, 20, 12):
        yield from narrow(width, *heads)


def worded(facts: Json) -> str:
    task, subtask = facts["task"], facts["subtask"]
    lines = [f"Goal: {facts['goal']}"] if facts["goal"] else []
    if facts["dropped_goal"]:
        lines += ["There is no goal now.", _ending(facts["dropped_goal"])]
    lines += map(_ending, facts["finished_tasks"])
    if task:
        lines.append(f"Task {task['number']}/{task['of']}: {task['description']}")
        lines += (f"  {_ending(each)}" for each in facts["finished_subtasks"])
        lines += _trouble(facts)
    if subtask:
        state = subtask["status"] if subtask["status"] in ("completed", "blocked") else "now"
        place = f"{subtask['number']}/{subtask['of']}"
        lines.append(f"Subtask {place} ({state}): {subtask['description']}")
        if subtask["failure_reason"] and state != "completed":
            lines.append(f"  Attempt {subtask['attempts']} failed: {subtask['failure_reason']}")
    if facts["actions"]:
        lines += ["Last actions:", *map(_acted, facts["actions"])]
    if facts["next"]:
        lines.append(f"Next: {facts['next']}")
    if facts["status"] in FINISHED:
        lines.append("No task is left." if facts["cancelled"] else "All tasks are completed.")
    if probes := [_checked(name, value) for name, value in facts["probes"].items()]:
        lines.append(f"Checks: {'; '.join(probes)}")
    if facts["loops"]:
        lines += ["Loops:", *(f"  {loop}" for loop in facts["loops"])]
    return "\n".join(lines)


def _ending(part: Json) -> str:
    line = f"{_ENDINGS[part['status']]}: {part['description']}"
    return f"{line} → {part['outcome']}" if part["outcome"] else line


def _trouble(facts: Json) -> list[str]:
    """What stands in the task's way, without a reason that a subtask's line already gives."""
    task, subtask = facts["task"], facts["subtask"] or {}
    told = [subtask.get("failure_reason"), *(s["outcome"] for s in facts["finished_subtasks"])]
    sentences = []
    if task["status"] == "blocked":
        sentences.append("This task is blocked and needs a new plan.")
    if task["status"] != "completed" and task["failure_reason"] not in ("", *told):
        sentences.append(f"Last problem: {task['failure_reason']}")
    return [f"  {' '.join(sentences)}"] if sentences else []


def _acted(action: Json) -> str:
    result = "no result" if action["result"] is None else action["result"] or "(empty)"
    ending = f"failed: {action['error']}" if action["error"] else result
    return f"  {action['name']}({action['args']}) → {ending}"


def _checked(name: str, value: bool | str) -> str:
    return f"{'✓' if value else '✗'} {name}" if isinstance(value, bool) else f"{name}: {value}"
