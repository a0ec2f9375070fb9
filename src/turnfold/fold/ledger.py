"""The ledger: where the work stands, as far as the folded steps show it.

It hears every step that leaves the prompt, so age erases nothing from it.
"""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from turnfold.calls.outcomes import verdict, was_refused
from turnfold.events.sources import Section
from turnfold.fold import tuning, wording
from turnfold.fold.steps import Exchange
from turnfold.messages import OWN_TOOLS, Json, arguments_of, leaves
from turnfold.text import safe_text, shorten

_LIST_KEY = re.compile(r"(?i)todo|task|plan|steps|checklist")
_ADDS = re.compile(r"(?i)create|add|new")
_ENDINGS = {
    "done": re.compile(r"(?i)(?<!un)(?<!in)(?:complete|done|finish)"),
    "removed": re.compile(r"(?i)delete|remove|cancel"),
}
_TEXT_KEYS = ("subject", "title", "content", "step", "task", "text", "name", "description")
_STATUS_KEYS = ("status", "state", "done", "completed")
_ID_KEY = re.compile(r"(?i)(?:task|todo|item)?_?id")
_NEW_ID = re.compile(r"""(?:#|\bid\W{1,4})([\w-]+)|\b(\d+)\b""", re.IGNORECASE)
_BOX = re.compile(r"^[ \t]*+(?:[-*]|\d++\.)? *+\[(.)\] +(.+)", re.MULTILINE)
_BOXES = {" ": "pending", "x": "done", "X": "done"}
_LINE = 120


class Check(Struct, array_like=True):
    verdict: str
    line: str
    ref: str
    edited_since: bool = False


class Ledger(Struct):
    """Each of its tables has the newest last."""

    files: dict[str, bool] = {}
    """Each file that a call set out to change, and whether it is known to have."""
    checks: dict[str, Check] = {}
    todo: dict[str, tuple[str, str]] = {}
    """The agent's own list: each item's status and text, by its id."""

    def hear(self, exchange: Exchange) -> None:
        effect = exchange.effect
        if was_refused(exchange.text):
            return
        # A command that fails at its end, such as "write a script and run it", has still written.
        if effect.writes and (effect.command or not exchange.failed):
            for path in map(safe_text, effect.writes):
                is_known = self.files.pop(path, False)
                self.files[path] = is_known or exchange.is_known
            for check in self.checks.values():
                check.edited_since = True
        if effect.check:
            name = safe_text(shorten(effect.check, _LINE))
            result = exchange.result.item.message.ref if exchange.result else ""
            said, line = verdict(exchange.text, exchange.flagged)
            self.checks.pop(name, None)
            self.checks[name] = Check(said, safe_text(line), result)
        if not exchange.failed and exchange.call.name not in OWN_TOOLS and not effect.command:
            self._follow_list(exchange)
        for table, most in (
            (self.files, tuning.MOST_FILES),
            (self.checks, tuning.MOST_CHECKS[1]),
            (self.todo, tuning.MOST_TODO),
        ):
            while len(table) > most:
                del table[next(iter(table))]

    def _follow_list(self, exchange: Exchange) -> None:
        """To-do tools write the whole list each time, or add and update one item by its id."""
        is_list_tool = exchange.effect.keeps_list
        if not is_list_tool and not _LIST_KEY.search(exchange.call.arguments, 0, _LINE):
            return
        arguments = arguments_of(exchange.call) or {}
        if (items := _whole_list(arguments, is_list_tool)) is not None:
            self.todo = self.todo if arguments.get("merge") else {}
            for place, item in enumerate(items):
                self._set(str(item.get("id", place)), item)
        elif is_list_tool:
            given = [str(value) for key, value in arguments.items() if _ID_KEY.fullmatch(key)]
            verb = f"{exchange.call.name} {arguments.get('action', '')}"
            if given and given[0] in self.todo:
                ending = next((each for each, says in _ENDINGS.items() if says.search(verb)), "")
                self._set(given[0], arguments, ending)
            elif _ADDS.search(verb):
                made = _NEW_ID.search(exchange.text, 0, _LINE)
                self._set(made[1] or made[2] if made else f"at {exchange.caller.seq}", arguments)

    def _set(self, key: str, item: Json, ending: str = "") -> None:
        status, text = self.todo.get(key, ("pending", ""))
        keys = _TEXT_KEYS[:-1] if text else _TEXT_KEYS  # an update's description is not its title
        text = next((item[k] for k in keys if item.get(k) and isinstance(item[k], str)), text)
        said = next((item[k] for k in _STATUS_KEYS if k in item), ending or status)
        status = ("done" if said else "pending") if isinstance(said, bool) else str(said)
        if text:
            self.todo[safe_text(key)] = safe_text(status[:20]), safe_text(shorten(text, _LINE))

    def sections(self, room: int) -> Iterator[Section]:
        if self.files:
            yield Section(wording.FILES, "\n".join(self._file_lines()))
        if self.checks:
            newest = list(self.checks.items())[-round(tuning.share(tuning.MOST_CHECKS, room)) :]
            lines = (wording.check(k, c.verdict, c.line, c.ref, c.edited_since) for k, c in newest)
            yield Section(wording.CHECKS, "\n".join(lines))
        if self.todo:
            items = (f"- [{status}] {text}" for status, text in self.todo.values())
            yield Section(wording.TODO, "\n".join(items))

    def _file_lines(self) -> Iterator[str]:
        """By folder, which is said once. The newest come first, since a clip keeps the head."""
        folders: dict[str, list[str]] = {}
        for path, is_known in reversed(self.files.items()):
            folder, name = posixpath.split(path)
            folders.setdefault(folder, []).append(name if is_known else wording.maybe(name))
        for folder, names in folders.items():
            is_alone = len(names) == 1 or not folder
            yield f"- {posixpath.join(folder, ', '.join(names) if is_alone else _set_of(names))}"


def _set_of(names: list[str]) -> str:
    return "{" + ", ".join(names) + "}"


def _whole_list(arguments: Json, is_list_tool: bool) -> list[Json] | None:
    for key, value in arguments.items():
        if isinstance(value, list) and (is_list_tool or _LIST_KEY.search(key)):
            items: list[Any] = [{"text": v} if isinstance(v, str) else v for v in value]
            if not all(isinstance(item, dict) for item in items):
                continue
            has_status = any(key in item for item in items for key in _STATUS_KEYS)
            if has_status or (is_list_tool and _LIST_KEY.search(key)):
                return items
    texts = (value for _, value in leaves(arguments) if isinstance(value, str) and is_list_tool)
    boxes = next(filter(None, map(_BOX.findall, texts)), ())
    return [{"status": _BOXES.get(mark, "in progress"), "text": t} for mark, t in boxes] or None
