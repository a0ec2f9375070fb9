"""Asking the model for a plan, and making what can be made of its reply."""

import json
import re
from typing import Any

from turnfold import Conversation, Subtask, Task
from turnfold.runtime import wording
from turnfold.runtime.asking import Asker

MOST_ITEMS = 6
"""Of tasks, of each one's subtasks, and of each one's files, where the server obeys the schema."""
MOST_SUBTASKS = 100
LONGEST = 2_000
# Small models also list variables, for which no check could ever pass.
_FILE = re.compile(r".{1,240}\.\w{1,12}")
_CREATES = re.compile(r" \(saves (\[.*\])\)\Z")


def make_plan(conversation: Conversation, asker: Asker, goal: str, *, parallel: bool) -> None:
    subtasks, shape, notes = _subtasks_schema(parallel)
    schema = _object(tasks=_list(_object(description={"type": "string"}, subtasks=subtasks), 1))
    whole_shape = json.dumps({"tasks": [{"description": "...", "subtasks": [shape]}]})
    reply = _ask(conversation, asker, wording.PLAN.format(shape=whole_shape) + notes, schema)
    made: list[Subtask] = []
    tasks: dict[str, list[Subtask]] = {}
    for task in _items(reply, "tasks"):
        if description := _description(task):
            listed = _items(task, "subtasks") or [task]
            tasks.setdefault(description, []).extend(_read_subtasks(listed, made, []))
    if not 0 < len(made) <= MOST_SUBTASKS:
        whole = goal if len(goal) <= LONGEST else wording.WHOLE_GOAL
        tasks = {whole: [Subtask(whole)]}
    assert conversation.plan.goal
    # One call, so that a crash leaves the whole plan or none.
    conversation.plan.goal.tasks.extend(Task(name, parts) for name, parts in tasks.items() if parts)


def replan(conversation: Conversation, asker: Asker, blocked: Subtask, *, parallel: bool) -> None:
    task, reason = blocked.task, blocked.failure_reason
    assert task
    subtasks, shape, notes = _subtasks_schema(parallel)
    request = wording.REPLAN.format(
        task=wording.quoted(task.description),
        subtask=wording.quoted(blocked.description),
        reason=wording.quoted(reason),
        shape=json.dumps({"subtasks": [shape]}),
    )
    reply = _ask(conversation, asker, request + notes, _object(subtasks=subtasks))
    left = [s for s in task.subtasks if s.status not in ("completed", "in_progress")]
    outside = sorted({needed for s in left for needed in s.depends_on} - {s.id for s in left})
    listed = _items(reply, "subtasks") or [
        subtask for given in _items(reply, "tasks") for subtask in _items(given, "subtasks")
    ]
    new = _read_subtasks(listed[:MOST_SUBTASKS], [], outside)
    # With no usable reply, what was left gets a fresh start.
    new = new or _read_subtasks([subtask.description for subtask in left], [], outside)
    conversation.plan.replan(new, task, reason=reason)


def promised_files(subtask: Subtask) -> list[str]:
    """They are part of its description, where the model sees them and a crash cannot lose them."""
    found = _CREATES.search(subtask.description)
    try:
        return [str(path) for path in json.loads(found[1])] if found else []
    except ValueError:
        return []


def _ask(conversation: Conversation, asker: Asker, request: str, schema: dict[str, Any]) -> Any:
    context = conversation.contexts.no_context(branch_from="main")
    context.user(request)
    text = asker.ask(context, schema=schema).content.rpartition("</think>")[2]
    try:
        return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    except (ValueError, RecursionError):
        return None


def _read_subtasks(listed: list[Any], made: list[Subtask], always: list[str]) -> list[Subtask]:
    """Adds them to `made`. Only an earlier one can be waited for, so there is never a cycle."""
    start = len(made)
    for given in listed:
        if not (description := _description(given)):
            continue
        files = [f for f in _items(given, "creates") if isinstance(f, str) and _FILE.fullmatch(f)]
        if files:
            description += f" (saves {json.dumps(files[:MOST_ITEMS], ensure_ascii=False)})"
        numbers = given.get("depends_on") if isinstance(given, dict) else None
        if not isinstance(numbers, list):
            needs = made[-1:]
        elif all(type(number) is int and 0 < number <= len(made) for number in numbers):
            needs = [made[number - 1] for number in numbers]
        else:
            needs = made[:MOST_SUBTASKS]
        made.append(Subtask(description, depends_on=[*always, *needs]))
    return made[start:]


def _description(given: Any) -> str:
    text = given.get("description") if isinstance(given, dict) else given
    return text.strip()[:LONGEST] if isinstance(text, str) and text.strip(". \n\t") else ""


def _items(given: Any, key: str) -> list[Any]:
    items = given.get(key) if isinstance(given, dict) else None
    return items if isinstance(items, list) else []


def _subtasks_schema(parallel: bool) -> tuple[dict[str, Any], dict[str, Any], str]:
    """Their schema, an example of one, and what its fields mean."""
    fields = {"description": {"type": "string"}, "creates": _list({"type": "string"})}
    shape = {"description": "...", "creates": []}
    if not parallel:
        return _list(_object(**fields), 1), shape, wording.CREATES
    fields["depends_on"] = {"type": "array", "items": {"type": "integer"}}
    notes = wording.CREATES + wording.DEPENDS_ON
    return _list(_object(**fields), 1), shape | {"depends_on": []}, notes


def _object(**properties: Any) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _list(items: dict[str, Any], least: int = 0) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": least, "maxItems": MOST_ITEMS}


def subtasks_of(conversation: Conversation) -> list[Subtask]:
    goal = conversation.plan.goal
    return [subtask for task in (goal.tasks if goal else []) for subtask in task.subtasks]
