"""Keeping the model from changing what git runs in the work folder.

Git runs what its settings and hooks name, as the user and outside any sandbox. Those that exist
are mounted read-only. A mount cannot keep a name from being made, so a repository or a settings
file that appears while the model is at work is renamed to something that git does not read.
"""

import itertools
import os
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from turnfold.runtime.sandbox import PRIVATE


class GitGuard:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()
        self._watchers = 0
        self._targets: dict[Path, Path | None] = {}
        """Each path that git would read, and where it really leads if it exists."""

    def read_only(self) -> dict[Path, int]:
        """What to mount read-only, with its inode, since a mount is lost with its inode."""
        real = (path for path in self._targets.values() if path and path.exists())
        return {path: path.stat().st_ino for path in real if path.is_relative_to(self._root)}

    def covers(self, path: Path) -> bool:
        named = any(part.casefold() == ".git" for part in path.relative_to(self._root).parts)
        return named or any(map(path.is_relative_to, [*self._targets, *self.read_only()]))

    @contextmanager
    def watch(self) -> Iterator[list[str]]:
        """The model may write only inside this block. The list gets the paths that were renamed."""
        with self._lock:
            if not self._watchers:  # whatever has changed meanwhile is the user's doing
                marks = list(self._repositories())
                folders = {self._root, *(mark.parent for mark in marks)}
                paths = [*marks, *(path for folder in folders for path in _read_by_git(folder))]
                paths = [Path(os.path.normpath(path)) for path in paths]
                self._targets = {path: _target(path) for path in paths}
            self._watchers += 1
        renamed: list[str] = []
        try:
            yield renamed
        finally:
            with self._lock:
                self._watchers -= 1
                for path in {*self._targets, *self._repositories()}:
                    is_new = _target(path) not in (None, self._targets.get(path))
                    if is_new and self._root in path.parents:
                        renamed.append(self._disable(path))

    def _repositories(self) -> Iterator[Path]:
        """Each `.git`, and the `HEAD` of each folder that git would take for a bare repository."""
        folders, private = [self._root], str(self._root / PRIVATE)
        while folders:
            folder = folders.pop()
            with suppress(OSError):
                _allow(folder, os.R_OK | os.X_OK)
                entries = {entry.name: entry for entry in os.scandir(folder)}
                names = {name.casefold(): name for name in entries}
                for name, entry in entries.items():
                    is_head = name == "HEAD" and ("objects" in names or "commondir" in names)
                    if is_head or name.casefold() == ".git":
                        yield folder / name
                    elif entry.is_dir(follow_symlinks=False) and entry.path != private:
                        folders.append(folder / name)

    def _disable(self, path: Path) -> str:
        # If the way there is a link, which may lead anywhere, it is the link that goes.
        inside = (step for step in reversed(path.parents) if self._root in step.parents)
        path = next((step for step in inside if step.is_symlink()), path)
        names = (Path(f"{path}.disabled-{number}") for number in itertools.count(1))
        _allow(path.parent, os.W_OK)
        path.rename(next(name for name in names if not os.path.lexists(name)))
        return path.relative_to(self._root).as_posix()


def _read_by_git(folder: Path) -> Iterator[Path]:
    """The settings and hooks that git finds from this folder, and the scripts that they name."""
    places = _git(folder, "rev-parse", "--git-dir", "--git-common-dir", "--git-path", "hooks")
    if not places:
        return
    *stores, hooks = (folder / line for line in places.splitlines())
    yield from [*stores, hooks, *hooks.glob("*")]
    top = folder / _git(folder, "rev-parse", "--show-cdup").strip()
    listed = _git(folder, "config", "--list", "--show-origin", "--null").split("\0")
    for origin, setting in zip(listed[::2], listed[1::2], strict=False):
        key, _, value = setting.partition("\n")
        yield (file := top / origin.removeprefix("file:"))
        if key.startswith("include") and key.endswith(".path"):
            yield file.parent / os.path.expanduser(value)  # noqa: PTH111
        words = (top / word.strip("!\"'") for word in value.split())
        yield from filter(os.path.isfile, words)


def _git(folder: Path, *arguments: str) -> str:
    """What git prints, or nothing if there is no git or no repository."""
    try:
        ran = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return os.fsdecode(ran.stdout)


def _target(path: Path) -> Path | None:
    return Path(os.path.realpath(path)) if os.path.lexists(path) else None


def _allow(folder: Path, access: int) -> None:
    """Code could take the owner's rights away from a folder, to hide or to keep what is in it."""
    if not os.access(folder, access):
        folder.chmod(folder.stat().st_mode | access << 6)
