"""The workspace in words, within a number of tokens."""

from collections.abc import Iterable, Sequence
from typing import Any

from turnfold.messages import Json
from turnfold.state.workspace.facts import GONE, Facts, File, Kind
from turnfold.state.workspace.ids import Rewriter
from turnfold.state.workspace.layouts import LABELS, load_line
from turnfold.text import safe_text, shorten
from turnfold.tokens import o200k

MOST_TOKENS = 2_000
EXACTLY = "Use these paths exactly."

_SHOWN: dict[Kind, tuple[str, str, str, str]] = {
    "database": ("Databases", "name", "type", "connection"),
    "api": ("APIs", "service", "", "endpoint"),
    "model": ("Trained models", "model_type", "", ""),
    "analysis": ("Analyses done", "type", "", "summary"),
    "artifact": ("Generated files", "name", "type", "description"),
}
"""Each kind's heading, and the fields with which an entry starts, as in "name (sort): main"."""
_LABELS = {
    "env_var": "credential in environment variable",
    "python_version": "Python",
    "saved_path": "saved at",
}
_PATHS = ("path", "saved_path", "folder")
_OVERHEAD = 20
"""A group's heading, and its line that says how many are left out."""
_WHOLE = 10**9


class Describer:
    """With no `tokens`, nothing is left out. Ids are hidden before any is cut in two."""

    def __init__(self, facts: Facts, tokens: int | None) -> None:
        self._facts, self._rewrite = facts, Rewriter.of(facts)
        self._tokens = _WHOLE if tokens is None else tokens
        self._width = _WHOLE if tokens is None else max(80, min(400, tokens // 2))
        self.left_out = False

    def text(self, since: int = 0) -> str:
        """All that has changed after the event `since`."""
        facts = self._facts
        since = 0 if facts.folder_changed > since else since
        files = [file for seq, file in facts.uploads.values() if seq > since]
        groups = {kind: entries for kind in _SHOWN if (entries := self._entries(kind, since))}
        lines = []
        if facts.sandbox and facts.sandbox_changed > since:
            lines.append(f"Sandbox: {self._details({'folder': facts.folder} | facts.sandbox)}")
        room = self._tokens - self._size(lines) - _OVERHEAD * (len(groups) + bool(files))
        # Files come first in importance, but last in the text, which ends on their paths.
        spare = max(room // 3, room - self._newest(map(self._file, reversed(files)), room)[1])
        texts: dict[Kind, list[str]] = {}
        for place, kind in enumerate(sorted(groups, key=lambda kind: len(groups[kind]))):
            written = (self._entry(kind, fields) for fields in reversed(groups[kind]))
            texts[kind], used = self._newest(written, spare // (len(groups) - place))
            spare, room = spare - used, room - used
        for kind, listed in groups.items():
            total = facts.analyses if kind == "analysis" and not since else len(listed)
            lines += [f"{_SHOWN[kind][0]}:", *self._more(total - len(texts[kind])), *texts[kind]]
        if files:
            lines += ["Uploaded files:", *self._files(files, room)]
        if files or any("path" in fields for fields in groups.get("artifact", ())):
            lines.append(EXACTLY)
        return safe_text("\n".join(lines))

    def _entries(self, kind: Kind, since: int) -> list[Json]:
        """An analysis is news again when a file changes under it."""
        facts, found = self._facts, []
        for seq, fields in facts.entries.get(kind, {}).values():
            changed = facts.changed_after(seq, fields) if kind == "analysis" else []
            if max([seq, *(facts.revised[name] for name in changed)]) > since:
                mark = f"may be out of date, since {listed(changed, 120)} changed"
                found.append({"state": mark} | fields if changed else fields)
        return found

    def _files(self, files: Sequence[File], room: int) -> list[str]:
        """The newest in full, then the paths of as many others as fit."""
        full, used = self._newest(map(self._file, reversed(files)), room)
        if len(full) == len(files):
            return full
        full, used = self._newest(map(self._file, reversed(files)), room * 2 // 3)
        tables = len(files[-1].layout.tables)
        while not full and tables >= 0:
            full, used = self._newest([self._file(files[-1], tables)], room)
            tables = tables * 2 // 3 if tables else -1
        rest = files[: len(files) - len(full)]
        brief = (f"- {self._facts.path_of(f)}{f.state and f' ({f.state})'}" for f in rest[::-1])
        paths, _ = self._newest(brief, room - used)
        self.left_out = True
        return [*self._more(len(rest) - len(paths)), *paths, *full]

    def _more(self, number: int) -> list[str]:
        self.left_out = self.left_out or number > 0
        return [f"- ({number} more, not listed)"] if number > 0 else []

    def _newest(self, newest_first: Iterable[str], room: int) -> tuple[list[str], int]:
        taken, used = [], 0
        for text in newest_first:
            if used + (size := self._size([text])) > room:
                break
            taken.append(text)
            used += size
        return taken[::-1], used

    def _size(self, lines: Iterable[str]) -> int:
        return 0 if self._tokens == _WHOLE else sum(o200k(line) + 1 for line in lines)

    def _file(self, file: File, tables: int = _WHOLE) -> str:
        """With the columns of that many tables. The main one has its load line in any case."""
        path, layout = self._facts.path_of(file), file.layout
        about = [LABELS[layout.type], "" if file.size is None else size_text(file.size), file.state]
        lines = [f"- {file.name} ({', '.join(filter(None, about))})", f"  path: {path}"]
        if file.state == GONE:
            return "\n".join(lines)
        for place, table in enumerate(layout.tables[: max(1, tables)]):
            indent = "    " if place else "  "
            lines += [f"  sheet {table.options['sheet_name']!r}:"] if place else []
            lines.append(f"{indent}load: {load_line(path, layout, table)}")
            if not place and len(layout.sheets) > 1 and tables:
                lines.append(f"  sheets: {self._listed(map(repr, layout.sheets), 1)}")
            if table.columns and tables:
                lines.append(f"{indent}columns: {self._listed(map(repr, table.columns), 2)}")
            lines += (f"{indent}note: {note}" for note in table.notes)
        return "\n".join(lines)

    def _entry(self, kind: Kind, fields: Json) -> str:
        name, sort, main = (self._value(fields.get(lead, "")) for lead in _SHOWN[kind][1:])
        head = ": ".join(filter(None, [f"{name} ({sort})".strip() if sort else name, main]))
        rest = {key: value for key, value in fields.items() if key not in _SHOWN[kind][1:]}
        return "- " + "; ".join(filter(None, [head, self._details(rest)]))

    def _details(self, fields: Json) -> str:
        details = (
            f"{_LABELS.get(key) or shorten(key, 60)}: "
            + (self._path(str(value), key) if key in _PATHS else self._value(value))
            for key, value in sorted(fields.items(), key=lambda pair: pair[0] not in _PATHS)
            if key not in ("id", "file_id") and value not in ([], {}, "")
        )
        return self._listed(details, 4, "; ")

    def _path(self, path: str, key: str) -> str:
        path = path if key == "folder" else self._facts.resolve(path)
        return shorten(path, 1_000) if len(path) > 1_000 or not path.isprintable() else path

    def _value(self, value: Any) -> str:
        if isinstance(value, dict):
            return self._listed((f"{key} {self._nested(item)}" for key, item in value.items()), 1)
        if isinstance(value, list):
            return self._listed(map(self._nested, value), 1)
        if isinstance(value, float):
            return f"{value:.6g}" if abs(value) < 1e5 else str(round(value, 2))
        text = self._rewrite(str(value))
        self.left_out = self.left_out or len(text) > self._width
        return shorten(text, self._width)

    def _nested(self, value: Any) -> str:
        return f"({self._value(value)})" if isinstance(value, list | dict) else self._value(value)

    def _listed(self, items: Iterable[str], widths: int, joint: str = ", ") -> str:
        items = list(items)
        text = listed(map(self._rewrite, items), self._width * widths, joint)
        self.left_out = self.left_out or len(joint.join(items)) > len(text) + 1
        return text


def listed(items: Iterable[str], width: int, joint: str = ", ") -> str:
    """As many as fit in `width` characters, and the number of the others."""
    taken: list[str] = []
    remaining, room = iter(items), width
    for item in remaining:
        if taken and len(item) > room:
            return joint.join([*taken, f"and {1 + sum(1 for _ in remaining)} more"])
        taken.append(item if len(item) <= room else shorten(item, width))
        room -= len(item) + len(joint)
    return joint.join(taken)


def size_text(size: float) -> str:
    for unit in ("bytes", "KB", "MB", "GB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TB"
