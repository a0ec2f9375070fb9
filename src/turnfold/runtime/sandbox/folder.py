"""The work folder, seen from outside the sandbox, where its links cannot be trusted."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO

PRIVATE = ".turnfold"
"""Holds the default store, which would be in reach when the work folder is the current one."""
MOST_FILES = 20_000
_UNLISTED = ("__pycache__", "node_modules")


class Folder:
    def __init__(self, root: Path, seen_as: str) -> None:
        self._root = root
        self._seen_as = seen_as

    def files(self) -> dict[str, tuple[int, float]]:
        """Regular files that are not hidden, the shallowest first."""
        found: dict[str, tuple[int, float]] = {}
        folders = [""]
        for folder in folders:
            with suppress(OSError), os.scandir(self._root / folder) as entries:
                for entry in entries:
                    if len(found) + len(folders) > MOST_FILES:
                        return found
                    if entry.name.startswith(".") or entry.name in _UNLISTED:
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(f"{folder}{entry.name}/")
                    elif entry.is_file(follow_symlinks=False):
                        facts = entry.stat(follow_symlinks=False)
                        found[folder + entry.name] = (facts.st_size, facts.st_mtime)
        return found

    def read(self, path: str) -> IO[bytes]:
        with self._parent(path, make=False) as (parent, name):
            # Without O_NONBLOCK, opening a named pipe would wait for ever.
            handle = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            os.close(handle)
            raise OSError(f"{path!r} is not a regular file.")
        return os.fdopen(handle, "rb")

    def write(self, path: str, content: IO[bytes]) -> None:
        """Whole or not at all, so that a crash leaves no half of an upload."""
        with self._parent(path, make=True) as (parent, name):
            draft = f".{uuid.uuid4().hex}"
            handle = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=parent)
            try:
                with os.fdopen(handle, "wb") as file:
                    shutil.copyfileobj(content, file)
                    with suppress(FileNotFoundError):
                        old = os.stat(name, dir_fd=parent, follow_symlinks=False)
                        os.fchmod(handle, old.st_mode & 0o777)
                os.replace(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            except BaseException:
                os.unlink(draft, dir_fd=parent)
                raise

    @contextmanager
    def _parent(self, path: str, *, make: bool) -> Iterator[tuple[int, str]]:
        """The open folder that holds `path`, and its name there.

        Running code could swap in a link after the check, so the walk follows none.
        """
        *folders, name = self._parts(path)
        handle = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for folder in folders:
                if make:
                    with suppress(FileExistsError):
                        os.mkdir(folder, dir_fd=handle)
                flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
                outer, handle = handle, os.open(folder, flags, dir_fd=handle)
                os.close(outer)
            yield handle, name
        except OSError as error:
            if error.errno is None:
                raise
            raise OSError(error.errno, error.strerror, path) from None
        finally:
            os.close(handle)

    def _parts(self, path: str) -> tuple[str, ...]:
        seen = PurePosixPath(self._seen_as, path)
        if seen.is_relative_to(self._seen_as):
            real = Path(os.path.realpath(self._root / seen.relative_to(self._seen_as)))
            if real.is_relative_to(self._root) and not real.is_relative_to(self._root / PRIVATE):
                return real.relative_to(self._root).parts or (".",)
        raise PermissionError(f"{path!r} is outside the work folder, {self._seen_as}.")
