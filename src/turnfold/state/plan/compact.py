"""The need-to-know view: gathering its facts, wording them, and giving them up to fit."""

import copy
import json
from collections.abc import Callable, Iterator
from typing import Any

from turnfold.errors import InvalidInput
from turnfold.messages import Json
from turnfold.state.loops import Watched
from turnfold.state.plan.actions import Action, latest_actions
from turnfold.state.plan.standing import Standing
from turnfold.state.plan.tree import SubtaskNode, TaskNode
from turnfold.text import safe_text, shorten

ACTIONS = 3
MOST_LISTED = 5
MOST_PROBES = 20
WIDE, MEDIUM, NARROW = 4_000, 240, 100


def gather(standing: Standing, context: str, node: SubtaskNode | None) -> Json:
    """The facts that `render` is given. Every text is one line, of bounded length."""
    tree = standing.tree
    task = tree.tasks[node.task] if node else standing.task_at_hand(context)
    done = [t for t in tree.tasks if t is not task and standing.task_status(t) == "completed"]
    siblings = tree.of(task) if task else []
    finished = [s for s in siblings if s.status == "completed" and s is not node]
    probes = sorted(standing.probes.items(), key=lambda probe: probe[1] is not False)
    actions = latest_actions(standing.log, node.stints, ACTIONS) if node else []
    return {
        "goal": _line(standing.goal, WIDE),
        "status": standing.goal_status(),
        "finished_tasks": [
            _finished(t.description, standing.task_outcome(t)) for t in done[-MOST_LISTED:]
        ],
        "task": _task(standing, task) if task else None,
        "finished_subtasks": [
            _finished(s.description, standing.reason(s.outcome)) for s in finished[-MOST_LISTED:]
        ],
        "subtask": _subtask(standing, node, siblings) if node else None,
        "actions": [_action(action) for action in actions],
        "next": _next(standing, node, siblings),
        "probes": {_line(name, NARROW): _probe(value) for name, value in probes[:MOST_PROBES]},
        "loops": [],
    }


def loops_of(watched: Watched) -> list[str]:
    trail = watched.watch.trail
    blocked = dict.fromkeys(f"Blocked: {block.what}" for block in trail.blocks.values())
    warned = [f"Warning: {trail.warning.what}"] if trail.warning else []
    return [*warned, *blocked][-MOST_LISTED:]


def _line(text: str, width: int = MEDIUM) -> str:
    return safe_text(shorten(text, width))


def _finished(description: str, outcome: str) -> Json:
    return {"description": _line(description, NARROW), "outcome": _line(outcome)}


def _task(standing: Standing, task: TaskNode) -> Json:
    return {
        "description": _line(task.description, WIDE),
        "status": standing.task_status(task),
        "number": task.number + 1,
        "of": len(standing.tree.tasks),
        "failure_reason": _line(standing.reason(task.failure)),
    }


def _subtask(standing: Standing, node: SubtaskNode, siblings: list[SubtaskNode]) -> Json:
    return {
        "description": _line(node.description, WIDE),
        "status": standing.status(node),
        "number": sum(other.number <= node.number for other in siblings),
        "of": len(siblings),
        "attempts": node.attempts,
        "failure_reason": _line(standing.reason(node.failure)),
    }


def _action(action: Action) -> Json:
    args = action.args
    if isinstance(args, dict):
        args = ", ".join(f"{key}={_value(value)}" for key, value in list(args.items())[:8])
    return {
        "name": _line(action.name, 64),
        "args": _line(args, NARROW),
        "result": None if action.result is None else _line(action.result, NARROW),
        "error": _line(action.error, NARROW),
    }


def _value(value: Any) -> str:
    return shorten(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 70)


def _probe(value: Any) -> bool | str:
    if isinstance(value, bool):
        return value
    return _line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _next(standing: Standing, node: SubtaskNode | None, siblings: list[SubtaskNode]) -> str:
    """The next subtask of this task: one that can start once the active one is done."""
    waiting = [s for s in siblings if s is not node and standing.status(s) == "pending"]
    waiting.sort(key=lambda s: node is not None and s.number < node.number)
    able = (s for s in waiting if not s.passed and all(o is node for o in standing.unmet(s)))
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
    lines += map(_done, facts["finished_tasks"])
    if task:
        lines.append(f"Task {task['number']}/{task['of']}: {task['description']}")
        lines += (f"  {_done(done)}" for done in facts["finished_subtasks"])
        lines += _trouble(task, subtask)
    if subtask:
        state = subtask["status"] if subtask["status"] in ("completed", "blocked") else "now"
        place = f"{subtask['number']}/{subtask['of']}"
        lines.append(f"Subtask {place} ({state}): {subtask['description']}")
        if subtask["failure_reason"] and state != "completed":
            lines.append(f"  Attempt {subtask['attempts']} failed: {subtask['failure_reason']}")
    lines += ["Last actions:"] * bool(facts["actions"]) + [*map(_acted, facts["actions"])]
    lines += [f"Next: {facts['next']}"] * bool(facts["next"])
    lines += ["All tasks are completed."] * (facts["status"] == "completed")
    if probes := [_checked(name, value) for name, value in facts["probes"].items()]:
        lines.append(f"Checks: {'; '.join(probes)}")
    lines += ["Loops:"] * bool(facts["loops"]) + [f"  {loop}" for loop in facts["loops"]]
    return "\n".join(lines)


def _done(part: Json) -> str:
    return f"Done: {part['description']}" + (f" → {part['outcome']}" if part["outcome"] else "")


def _trouble(task: Json, subtask: Json | None) -> list[str]:
    told = subtask is not None and subtask["failure_reason"] == task["failure_reason"]
    why = "" if told or not task["failure_reason"] else f" Last problem: {task['failure_reason']}"
    if task["status"] == "blocked":
        return [f"  This task is blocked and needs a new plan.{why}"]
    return [f" {why}"] if why and task["status"] != "completed" else []


def _acted(action: Json) -> str:
    result = "no result" if action["result"] is None else action["result"] or "(empty)"
    ending = f"failed: {action['error']}" if action["error"] else result
    return f"  {action['name']}({action['args']}) → {ending}"


def _checked(name: str, value: bool | str) -> str:
    return f"{'✓' if value else '✗'} {name}" if isinstance(value, bool) else f"{name}: {value}"
