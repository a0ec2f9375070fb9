"""Following the disk: which of the known files have been changed, moved or deleted.

Nothing is said of a file until it has been seen at its path, since it may not have been copied yet.
"""

import io
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Protocol

from msgspec.structs import replace

from turnfold.events.log import Event
from turnfold.state.workspace.facts import (
    GONE,
    PATH_FIELDS,
    Facts,
    File,
    Noted,
    Stamp,
    Stamped,
    Uploaded,
)
from turnfold.state.workspace.uploads import looked_into

_CHANGED = "changed on the disk"
_MOST_SEARCHED = 20_000
_CAUTIOUS = sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))


class Disk(Protocol):
    """A sandbox's files, by their paths relative to its folder."""

    def files(self) -> Mapping[str, Stamp]: ...

    def read(self, path: str) -> IO[bytes]: ...


class Folder:
    """A folder on this machine. The model's code writes there, so no link is followed."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    def files(self) -> dict[str, Stamp]:
        paths = (Path(top, name) for top, _, names in os.walk(self._root) for name in names)
        relative = (path.relative_to(self._root).as_posix() for path in paths)
        return self.stamps(islice(relative, _MOST_SEARCHED))

    def stamps(self, paths: Iterable[str]) -> dict[str, Stamp]:
        found = {}
        for path in paths:
            with suppress(OSError, ValueError):
                if stat.S_ISREG((facts := os.lstat(f"{self._root}/{path}")).st_mode):
                    found[path] = (facts.st_size, facts.st_mtime)
        return found

    def read(self, path: str) -> IO[bytes]:
        whole = self._root / path
        file = os.fdopen(os.open(whole, os.O_RDONLY | _CAUTIOUS), "rb")
        # Checked after opening, so that a link which was there only for a moment is caught too.
        if whole.resolve() != whole or not os.path.samestat(os.fstat(file.fileno()), whole.lstat()):
            file.close()
            raise OSError(f"{path!r} is reached through a link.")
        return file


class Survey:
    """One look at the disk. `events()` bring the facts into line with it."""

    def __init__(self, facts: Facts, disk: Disk) -> None:
        self._facts, self._disk = facts, disk
        self._folder = facts.inside("")
        self._known = {*facts.by_path, *facts.made_paths()}
        inside = [self._relative(path) for path in self._known if path.startswith(self._folder)]
        # A folder may hold a whole repository, so it is listed only to find a file that has left.
        found = disk.stamps(inside) if isinstance(disk, Folder) else disk.files() if inside else {}
        self._stamps = {facts.inside(path): stamp for path, stamp in found.items()}
        self._seen: dict[str, Stamp] = {}

    def events(self) -> Iterator[Event]:
        facts = self._facts
        if files := tuple(new for old in facts.files if (new := self._file(old)) != old):
            yield Uploaded(files)
        for kind, field in PATH_FIELDS.items():
            for identity, (_, old) in facts.entries.get(kind, {}).items():
                path = facts.made_path(kind, old)
                now, state = self._fate(path, old.get("state", ""))
                if state != old.get("state", ""):
                    moved = {field: now} if now != path else {}
                    yield Noted(kind, identity, old | moved | {"state": state})
        if self._seen:
            yield Stamped(self._seen)

    def _file(self, old: File) -> File:
        path = self._facts.path_of(old)
        now, state = self._fate(path, old.state)
        if now != path or path not in self._seen:
            return replace(old, state=state, placed=old.placed if now == path else now)
        if not old.checksum:  # it was not handed over to be read, so only its stamp can tell
            if self._facts.stamps.get(path, self._seen[path]) == self._seen[path]:
                return replace(old, state=state)
            return replace(old, state=state, size=self._seen[path][0], revision=old.revision + 1)
        try:
            with self._disk.read(self._relative(path)) as content:
                new = looked_into(
                    old, content if content.seekable() else io.BytesIO(content.read())
                )
        except (OSError, ValueError):
            return replace(old, state=state)
        if new is old:
            return replace(old, state="" if old.state == GONE else old.state)
        state = "" if new.checksum == new.uploaded else _CHANGED
        return replace(new, state=state, revision=old.revision + 1)

    def _fate(self, path: str, state: str) -> tuple[str, str]:
        """Where the file of that path is now, and its state in words."""
        before, stamp = self._facts.stamps.get(path), self._stamps.get(path)
        if stamp:
            if stamp != before or state == GONE:
                self._seen[path] = stamp
            return path, _CHANGED if before not in (None, stamp) else "" if state == GONE else state
        if not before or state == GONE or self._is_readable(path):
            return path, state
        # Moving keeps a file's size and time.
        if len(found := self._strangers.get(before, [])) != 1:
            return path, GONE
        self._seen[found[0]] = before
        return found[0], f"moved from {path}"

    @cached_property
    def _strangers(self) -> dict[Stamp, list[str]]:
        """The files that have not been seen before, by their stamps."""
        by_stamp: dict[Stamp, list[str]] = {}
        for relative, stamp in self._disk.files().items():
            # A program may have recorded the new path already, as a file that was made.
            path = self._facts.inside(relative)
            if path.isprintable() and not (path in self._known and path in self._facts.stamps):
                by_stamp.setdefault(stamp, []).append(path)
        return by_stamp

    def _is_readable(self, path: str) -> bool:
        """A sandbox's list of files may be cut short."""
        try:
            self._disk.read(self._relative(path)).close()
        except (OSError, ValueError):
            return False
        return True

    def _relative(self, path: str) -> str:
        return path.removeprefix(self._folder)
