"""From the paths and records that a caller gives to files with clean, distinct names."""

import hashlib
import os
import re
from collections.abc import Container, Iterable, Mapping
from itertools import chain, count
from numbers import Real
from pathlib import Path
from typing import IO, Any

from msgspec.structs import replace

from turnfold.errors import InvalidInput
from turnfold.state.workspace.entries import masked
from turnfold.state.workspace.facts import Facts, File, Layout, basename, caseless, split_name
from turnfold.state.workspace.ids import strip_ids
from turnfold.state.workspace.layouts import read_layout, type_of

_MOST_NAME_BYTES = 240
"""File systems take 255, which leaves room for a number."""

_UNFIT = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FIELDS = ("filename", "type", "file_id", "source", "path")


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
        raise InvalidInput(f"{where} must be a name, a Path or a dict, not {type(given).__name__}.")
    text = {f: _text(given.get(f), f"{where}.{f}") for f in _FIELDS}
    source, placed, file_id = text["source"], text["path"], text["file_id"]
    stored = basename(text["filename"] or placed or source)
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
    kind, size = type_of(name, text["type"]), _size(given, where)
    local = _at_hand(source, where)
    if source and not local:
        raise InvalidInput(f"{where}.source: there is no file at {source!r}.")
    file = File(name, name, Layout(kind), size, tuple(dict.fromkeys(ids)), placed=masked(placed))
    if not local:
        return file
    try:
        with local.open("rb") as content:
            file = looked_into(file, content)
    except OSError as error:
        raise InvalidInput(f"{where}: {str(local)!r} cannot be read: {error.strerror}.") from None
    return replace(file, source=str(local), uploaded=file.checksum)


def looked_into(file: File, content: IO[bytes]) -> File:
    """The file with the size, the checksum and the layout of this content."""
    checksum = hashlib.sha256()
    while chunk := content.read(1 << 20):
        checksum.update(chunk)
    if (digest := checksum.hexdigest()[:32]) == file.checksum:
        return file
    size, kind = content.tell(), type_of(file.name, file.layout.type)
    return replace(file, size=size, checksum=digest, layout=read_layout(content, kind))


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
    if isinstance(size, str | Real) and (found := re.fullmatch(r"(\d{1,18})(?:\.0)?", str(size))):
        return int(found[1])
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


def merge(facts: Facts, new: File, settled: Container[str], reserved: Container[str]) -> File:
    """The known file that this one is, brought up to date; or this one under a free name.

    `settled` names the files that came earlier in the same call, and `reserved` has the paths at
    which the call's files say that they are.
    """
    old = _same_file(facts, new, settled)
    if old is None:
        return replace(new, name=_free_name(facts, new, reserved))
    if new.uploaded:
        changed = old.uploaded not in ("", new.uploaded)
        has_more = new.uploaded != old.uploaded
    else:
        changed = None not in (new.size, old.size) and new.size != old.size and not old.state
        has_more = (
            changed or old.layout.type == "other" or (old.size is None and not old.layout.seen)
        )
    if has_more:
        old = replace(old, layout=new.layout, uploaded=new.uploaded, checksum=new.checksum)
        old = replace(old, size=old.size if new.size is None else new.size)
    if changed:
        old = replace(old, revision=old.revision + 1, state="")
    ids = tuple(dict.fromkeys(old.ids + new.ids))
    return replace(old, ids=ids, source=new.source or old.source, placed=new.placed or old.placed)


def _same_file(facts: Facts, new: File, settled: Container[str]) -> File | None:
    if new.placed and (old := facts.by_path.get(facts.path_of(new))):
        return old
    for id_ in new.ids:
        _, old = facts.uploads.get(facts.ids.get(id_, ("",))[0], (0, None))
        # One upload's id may stand before several names.
        if old and id_ in old.ids and old.given == new.given:
            return old
    same = facts.by_source.get((new.given, new.source)) if new.source else None
    if same and not (same.ids and new.ids) and not (same.placed and new.placed):
        return same
    # A namesake is the same file unless both have an id, a place or a source.
    possible = (
        old
        for known_by, files in facts.namesakes.get(new.given, {}).items()
        if not any(map(all, zip(known_by, new.known_by, strict=True)))
        for old in files.values()
        if old.name not in settled
    )
    first = next(possible, None)
    if first is None or new.size in (None, first.size):
        return first
    return next((old for old in possible if old.size == new.size), first)


def _free_name(facts: Facts, file: File, reserved: Container[str]) -> str:
    def is_free(name: str) -> bool:
        path = caseless(facts.inside(name))
        in_the_way = not file.placed and (path in facts.taken or path in reserved)
        return caseless(name) not in facts.taken and not in_the_way

    stem, extension = split_name(file.given)
    namesakes = sum(map(len, facts.namesakes.get(file.given, {}).values()))
    numbered = (f"{stem}_{number}{extension}" for number in count(max(2, namesakes + 1)))
    return next(filter(is_free, chain([file.given], numbered)))
