"""The plan as a tree in the terminal, and as readable files."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from turnfold.cli.app import AsJson, Name, Store, app
from turnfold.cli.terminal import complain, one_line, print_json
from turnfold.conversation.conversation import Conversation, existing
from turnfold.conversation.inspection import Inspection
from turnfold.errors import InvalidInput
from turnfold.formats.plain import safe
from turnfold.messages import Json
from turnfold.store.files import write_whole
from turnfold.text import counted, shorten

MARKS = {
    "pending": "·",
    "in_progress": "→",
    "completed": "✓",
    "failed": "✗",
    "blocked": "✗",
    "cancelled": "-",
}
_WIDTH = 200


@app.command()
def plan(name: Name, store: Store = None, as_json: AsJson = False) -> None:
    """Draw a conversation's plan, with its checks and blocked calls."""
    state = _state(existing(name, store))
    if as_json:
        print_json(state)
        return
    if state["goal"]:
        print(*tree(state), sep="\n")
    else:
        complain(f"'{name}' has no plan.")
    checks = [
        f"{'✓' if value else '✗'} {check}" if isinstance(value, bool) else f"{check}: {value}"
        for check, value in state["probe_state"].items()
    ]
    for heading, lines in (("Checks", checks), ("Blocked calls", state["blocked_actions"])):
        if lines:
            print(f"\n{heading}", *map(_short, lines), sep="\n  ")


def write_state(conversation: Conversation, folder: Path) -> None:
    """Write state.json, history.jsonl and loops.json."""
    contexts = conversation.contexts
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names = contexts.get_context_names()
        others = {name: contexts.get_context(name).loops.get_loop_summary() for name in names}
        loops = others.pop("main")
        loops["contexts"] = {name: seen for name, seen in others.items() if seen["loops"]}
        _write(folder / "state.json", [_state(conversation)], indent=2)
        _write(folder / "history.jsonl", Inspection(conversation).actions(names))
        _write(folder / "loops.json", [loops], indent=2)
    except OSError as error:
        raise InvalidInput(f"The state cannot be written to {folder}: {error.strerror}.") from error


def _write(path: Path, values: Iterable[Any], indent: int | None = None) -> None:
    lines = []
    for value in values:
        try:
            text = json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False)
        except ValueError:
            text = json.dumps(safe(value), indent=indent, ensure_ascii=False)
        # Some readers end a line at these too.
        for char in "\x85\u2028\u2029":
            text = text.replace(char, f"\\u{ord(char):04x}")
        lines.append(text + "\n")
    write_whole(path, "".join(lines).encode(errors="backslashreplace"))


def _state(conversation: Conversation) -> Json:
    summary = conversation.loops.get_loop_summary()
    return conversation.plan.to_dict() | {
        "loop_counts": summary["loop_counts"],
        "blocked_actions": [block["action"] for block in summary["blocked_actions"]],
    }


def tree(plan: Json) -> Iterator[str]:
    """The lines that draw `plan.to_dict()`, safe to print."""
    goal = plan["goal"]
    yield _label(goal)
    for task in goal["tasks"]:
        branch, trunk = ("└──", " ") if task is goal["tasks"][-1] else ("├──", "│")
        yield f"{branch} {_label(task)}"
        for subtask in task["subtasks"]:
            twig = "└──" if subtask is task["subtasks"][-1] else "├──"
            active = subtask["id"] == plan["active"] and subtask["status"] != "completed"
            yield f"{trunk}   {twig} {_label(subtask, active)}"


def _label(node: Json, active: bool = False) -> str:
    notes = [node["status"], "active"] if active else [node["status"]]
    if node.get("worker") not in (None, "", "main"):
        notes.append(f"by {node['worker']}")
    if node.get("depends_on"):
        notes.append(f"needs {', '.join(node['depends_on'])}")
    if node.get("attempts", 0) > (1 if node["status"] == "completed" else 0):
        notes.append(counted(node["attempts"], "attempt"))
    if node.get("replans"):
        notes.append(counted(node["replans"], "replan"))
    why = node.get("outcome" if node["status"] == "completed" else "failure_reason")
    title = _short(f"{node.get('id', '')} {node['description']}")
    text = f"{MARKS[node['status']]} {title} [{_short(', '.join(notes))}]"
    return f"{text}: {_short(why)}" if why and "subtasks" not in node else text


def _short(text: str) -> str:
    return one_line(shorten(text, _WIDTH))
