"""From the paths and records that a caller gives to files with clean, distinct names."""

import os
import re
from collections.abc import Iterable, Mapping
from itertools import count
from numbers import Real
from pathlib import Path
from typing import Any
from unicodedata import normalize

from msgspec.structs import replace

from turnfold.errors import InvalidInput
from turnfold.state.workspace.facts import Facts, File, Layout, basename, split_name
from turnfold.state.workspace.ids import strip_ids
from turnfold.state.workspace.loading import type_of
from turnfold.state.workspace.secrets import without_passwords
from turnfold.state.workspace.sniffing import sniff

_MOST_NAME_BYTES = 240
"""File systems take 255, which leaves room for a number."""

_Marks = tuple[bool, bool, bool]

_UNFIT = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) ?([kmgt]?)(?:i?b|bytes)?")
_FIELDS = ("filename", "name", "size", "type", "content_type", "file_id", "id", "source", "path")


def read_uploads(files: Any) -> list[File]:
    """Check each path or record, and look into the files that are at hand."""
    if isinstance(files, str | os.PathLike | Mapping):
        files = [files]
    if not isinstance(files, Iterable) or isinstance(files, bytes):
        raise InvalidInput(f"Give a list of paths or records, not {type(files).__name__}.")
    return [_read(given, f"files[{place}]") for place, given in enumerate(files)]


def _read(given: Any, where: str) -> File:
    if isinstance(given, str | os.PathLike):
        # Text may have come from a web form, so only a path object hands over a local file.
        path = _text(given, where)
        is_local = isinstance(given, Path | os.DirEntry) and _at_hand(path, where)
        given = {"source" if is_local else "filename": path}
    elif not isinstance(given, Mapping):
        given = {field: getattr(given, field, None) for field in _FIELDS}
    text = {f: _text(given.get(f), f"{where}.{f}") for f in _FIELDS if f != "size"}
    source, placed, file_id = text["source"], text["path"], text["file_id"] or text["id"]
    stored = basename(text["filename"] or text["name"] or placed or source)
    id_name, id_ids = strip_ids(basename(file_id))
    name, ids = strip_ids(stored or (id_name if id_ids else ""), file_id)
    if not name.strip(". "):
        raise InvalidInput(f"{where} names no file. Give a path, or a record with a 'filename'.")
    if _UNFIT.search(placed):
        raise InvalidInput(f"{where}.path has a control character. Rename the file.")
    name = _clean(name)
    if id_ids and id_name != name:
        id_ids.append(file_id)
    if id_ids:
        ids += id_ids
    elif file_id not in ("", name, split_name(name)[0]):
        ids.append(file_id)
    for path in (source, placed):
        ids += strip_ids(basename(path), file_id)[1]
    kind, size = type_of(name, text["type"] or text["content_type"]), _size(given, where)
    local = _at_hand(source, where)
    if source and not local:
        raise InvalidInput(f"{where}.source: there is no file at {source!r}.")
    try:
        layout = sniff(local, kind) if local else Layout(kind)
        size = local.stat().st_size if local and size is None else size
    except OSError as error:
        raise InvalidInput(f"{where}: {str(local)!r} cannot be read: {error.strerror}.") from None
    source = str(local or "")
    return File(
        name, name, layout, size, tuple(dict.fromkeys(ids)), source, without_passwords(placed)
    )


def _text(value: Any, where: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, str) and not where.endswith("id"):
        raise InvalidInput(f"{where} must be text, not {type(value).__name__}.")
    return str(value)


def _size(given: Mapping[str, Any], where: str) -> int | None:
    size = given.get("size")
    if size is None:
        return None
    if isinstance(size, str | Real) and (found := _SIZE.fullmatch(str(size).strip().lower())):
        return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))
    raise InvalidInput(f"{where}.size must be a number of bytes, not {size!a:.60}.")


def _at_hand(path: str, where: str) -> Path | None:
    try:
        local = Path(path).expanduser()
        if not path or not local.exists():
            return None
    except (OSError, ValueError, RuntimeError):
        return None
    if not local.is_file():
        raise InvalidInput(f"{where}: {path!r} is not a regular file. List a folder's files.")
    return local.resolve()


def _clean(name: str) -> str:
    stem, extension = split_name(_UNFIT.sub("_", name).strip())
    return stem.encode()[: _MOST_NAME_BYTES - len(extension)].decode(errors="ignore") + extension


def _folded(text: str) -> str:
    """Some file systems tell neither cases nor composed letters apart."""
    return normalize("NFC", text).casefold()


def _marks(file: File) -> _Marks:
    return bool(file.ids), bool(file.placed), bool(file.source)


class Merger:
    """Settles one call's files against those that are known."""

    def __init__(self, facts: Facts, files: list[File]) -> None:
        self._facts = facts
        self._files: dict[str, File] = {}
        self._by_id: dict[str, str] = {}
        self._by_path: dict[str, str] = {}
        self._by_source: dict[tuple[str, str], File] = {}
        self._unclaimed: dict[str, dict[_Marks, dict[str, File]]] = {}
        self._names: set[str] = set()
        self._numbers: dict[tuple[str, bool], count[int]] = {}
        placed = [facts.path_of(file) for file in files if file.placed]
        self._occupied = set(map(_folded, [*placed, *facts.made_paths()]))
        for file in facts.files:
            self._keep(file)
            alike = self._unclaimed.setdefault(file.given, {}).setdefault(_marks(file), {})
            alike[file.name] = file

    def merge(self, new: File) -> File:
        old = self._match(new)
        if old is None:
            file = replace(new, name=self._free_name(new))
        else:
            keeps_layout = not new.layout.seen and new.size in (None, old.size)
            file = replace(
                old,
                layout=old.layout if keeps_layout and old.layout.type != "other" else new.layout,
                size=old.size if new.size is None else new.size,
                ids=tuple(dict.fromkeys(old.ids + new.ids)),
                source=new.source or old.source,
                placed=new.placed or old.placed,
            )
            self._by_path.pop(self._facts.path_of(old), None)
            self._unclaimed.get(old.given, {}).get(_marks(old), {}).pop(old.name, None)
        self._keep(file)
        return file

    def _keep(self, file: File) -> None:
        path = self._facts.path_of(file)
        self._files[file.name], self._by_path[path] = file, file.name
        self._by_id |= dict.fromkeys(file.ids, file.name)
        self._by_source[file.given, file.source] = file
        self._names.add(_folded(file.name))
        self._occupied.add(_folded(path))

    def _match(self, new: File) -> File | None:
        if new.placed and (name := self._by_path.get(self._facts.path_of(new))):
            return self._files[name]
        for old in (self._files[self._by_id[id_]] for id_ in new.ids if id_ in self._by_id):
            # One upload's id may stand before several names.
            if old.given == new.given:
                return old
        same = self._by_source.get((new.given, new.source)) if new.source else None
        if same and not (same.ids and new.ids) and not (same.placed and new.placed):
            return same
        # A namesake is the same file unless both have an id, a place or a source.
        possible = (
            old
            for marks, files in self._unclaimed.get(new.given, {}).items()
            if not any(map(all, zip(marks, _marks(new), strict=True)))
            for old in files.values()
        )
        first = next(possible, None)
        if first is None or new.size in (None, first.size):
            return first
        return next((old for old in possible if old.size == new.size), first)

    def _free_name(self, file: File) -> str:
        stem, extension = split_name(file.given)
        numbers = self._numbers.setdefault((file.given, bool(file.placed)), count(1))
        while True:
            number = next(numbers)
            name = f"{stem}_{number}{extension}" if number > 1 else file.given
            in_the_way = not file.placed and _folded(self._facts.inside(name)) in self._occupied
            if _folded(name) not in self._names and not in_the_way:
                return name
