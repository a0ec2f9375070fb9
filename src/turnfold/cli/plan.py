"""The plan as a tree in the terminal, and as readable files."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnfold.cli.app import AsJson, Name, Store, app
from turnfold.cli.terminal import complain, one_line, print_json
from turnfold.errors import InvalidInput
from turnfold.text import counted, shorten

if TYPE_CHECKING:
    from turnfold import Conversation
    from turnfold.messages import Json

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
    from turnfold.conversation.conversation import existing

    state = _state(existing(name, store))
    if as_json:
        print_json(state)
        return
    if state["goal"] is None:
        complain(f"'{name}' has no plan.")
    for line in _drawn(state):
        print(line)


def write_state(conversation: "Conversation", directory: Path | str) -> None:
    """Write state.json, history.jsonl and loops.json."""
    from turnfold.conversation.inspection import Inspection

    directory, contexts = Path(directory), conversation.contexts
    try:
        directory.mkdir(parents=True, exist_ok=True)
        names = contexts.get_context_names()
        others = {name: contexts.get_context(name).loops.get_loop_summary() for name in names}
        loops = others.pop("main")
        loops["contexts"] = {name: seen for name, seen in others.items() if seen["loops"]}
        _write(directory / "state.json", [_state(conversation)], indent=2)
        _write(directory / "history.jsonl", Inspection(conversation).actions(names))
        _write(directory / "loops.json", [loops], indent=2)
    except OSError as error:
        raise InvalidInput(
            f"The state cannot be written to {directory}: {error.strerror}."
        ) from error


def _write(path: Path, values: Iterable[Any], indent: int | None = None) -> None:
    from turnfold.formats.plain import safe
    from turnfold.store.files import write_whole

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


def _state(conversation: "Conversation") -> "Json":
    summary = conversation.loops.get_loop_summary()
    return conversation.plan.to_dict() | {
        "loop_counts": summary["loop_counts"],
        "blocked_actions": [block["action"] for block in summary["blocked_actions"]],
    }


def tree(plan: "Json") -> Iterator[str]:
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


def _drawn(state: "Json") -> Iterator[str]:
    if state["goal"]:
        yield from tree(state)
    if state["probe_state"]:
        yield "\nChecks"
    for name, value in state["probe_state"].items():
        mark = f"{'✓' if value else '✗'} {name}" if isinstance(value, bool) else f"{name}: {value}"
        yield f"  {_short(mark)}"
    if state["blocked_actions"]:
        yield "\nBlocked calls"
    yield from (f"  {_short(action)}" for action in state["blocked_actions"])


def _label(node: "Json", active: bool = False) -> str:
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
