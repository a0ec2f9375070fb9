"""The work folder, seen from outside the sandbox, where its links cannot be trusted."""

import os
import re
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import IO

from turnfold import InvalidInput
from turnfold.runtime import prompts
from turnfold.runtime.sandbox import PRIVATE
from turnfold.runtime.sandbox.git import GitGuard
from turnfold.store.files import make_folder

MOST_FILES = 20_000
_UNLISTED = ("__pycache__", "node_modules")
_JUNCTION = 0xA0000003
"""The tag of a Windows link that passes for a folder."""
_DEVICE = re.compile(
    r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\..*)?", re.IGNORECASE
)
# Without O_NONBLOCK, opening a named pipe would wait for ever.
_CAUTIOUS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class Folder:
    def __init__(self, folder: str | os.PathLike[str], seen_as: str | None) -> None:
        """`seen_as` is its path for code in the sandbox, if that is not the real one."""
        try:
            self.folder = Path(folder).expanduser().resolve()
            self.folder.mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError, ValueError) as error:
            raise InvalidInput(f"{str(folder)!r} cannot be the work folder: {error}") from error
        # With forward slashes, a Windows path can be copied into a Python string as it is.
        self._seen_as = seen_as or self.folder.as_posix()
        self._git = GitGuard(self.folder)

    def files(self) -> dict[str, tuple[int, float]]:
        """Regular files that are not hidden, the shallowest first."""
        found: dict[str, tuple[int, float]] = {}
        folders = [""]
        for folder in folders:
            with suppress(OSError), os.scandir(self.folder / folder) as entries:
                for entry in entries:
                    if len(found) + len(folders) > MOST_FILES:
                        return found
                    if entry.name.startswith(".") or entry.name in _UNLISTED:
                        continue
                    try:
                        facts = entry.stat(follow_symlinks=False)
                    except OSError:  # removed meanwhile, which must not hide the files after it
                        continue
                    if getattr(facts, "st_reparse_tag", 0) == _JUNCTION:
                        continue
                    if stat.S_ISDIR(facts.st_mode):
                        folders.append(f"{folder}{entry.name}/")
                    elif stat.S_ISREG(facts.st_mode):
                        found[folder + entry.name] = (facts.st_size, facts.st_mtime)
        return found

    def read(self, path: str) -> IO[bytes]:
        with self._parent(path, make=False) as (parent, name):
            handle = os.open(name, os.O_RDONLY | _CAUTIOUS, dir_fd=parent)
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            os.close(handle)
            raise OSError(f"{path!r} is not a regular file.")
        return os.fdopen(handle, "rb")

    def write(self, path: str, content: IO[bytes]) -> None:
        self._write(path, content, 0o666)

    def write_private(self, path: str, content: IO[bytes]) -> None:
        """As `write`, for a file that neither git nor the machine's other users are to see."""
        make_folder(self.locate(path))  # which has git ignore the file, as for a store
        self._write(path, content, 0o600)

    def locate(self, path: str) -> Path:
        """Where `path` really is on this machine."""
        seen = PurePath(self._seen_as, path)
        if seen.is_relative_to(self._seen_as):
            asked = seen.relative_to(self._seen_as)
            if sys.platform == "win32" and any(map(_is_special, asked.parts)):
                raise PermissionError(f"{path!r} cannot name a file on Windows. Use another name.")
            real = Path(os.path.realpath(self.folder / asked))
            if real == self.folder:
                raise IsADirectoryError(f"{path!r} is the work folder, and not a file in it.")
            if real.is_relative_to(self.folder):
                top = real.relative_to(self.folder).parts[0]
                if top.casefold() != PRIVATE:  # macOS ignores letter case
                    return real
        raise PermissionError(f"{path!r} is outside the work folder, {self._seen_as}.")

    def _write(self, path: str, content: IO[bytes], mode: int) -> None:
        with self._git.watch() as renamed:
            if self._git.covers(self.locate(path)):
                raise PermissionError(prompts.GIT_REFUSED.format(path=path))
            self._replace(path, content, mode)
        if renamed:
            raise PermissionError(prompts.GIT_DISABLED.format(names=", ".join(renamed)))

    def _replace(self, path: str, content: IO[bytes], mode: int) -> None:
        """Whole or not at all, so that a crash leaves no half of an upload."""
        with self._parent(path, make=True) as (parent, name):
            draft = name.parent / f".{uuid.uuid4().hex}"
            handle = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=parent)
            try:
                with os.fdopen(handle, "wb") as file:
                    shutil.copyfileobj(content, file)
                    if sys.platform != "win32":
                        with suppress(FileNotFoundError):
                            old = os.stat(name, dir_fd=parent, follow_symlinks=False)
                            os.fchmod(handle, old.st_mode & 0o777)
                os.replace(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            except BaseException:
                os.unlink(draft, dir_fd=parent)
                raise

    @contextmanager
    def _parent(self, path: str, *, make: bool) -> Iterator[tuple[int | None, Path]]:
        """The open folder that holds `path`, and its name there."""
        inner = self.locate(path).relative_to(self.folder)
        try:
            if sys.platform != "win32":
                with self._walk(inner.parent, make) as parent:
                    yield parent, Path(inner.name)
            else:  # there is no such walk, but unconfined code gains nothing by a swap
                if make:
                    (self.folder / inner.parent).mkdir(parents=True, exist_ok=True)
                yield None, self.folder / inner
        except OSError as error:
            if error.errno is None:
                raise
            raise OSError(error.errno, error.strerror, path) from None

    @contextmanager
    def _walk(self, folder: Path, make: bool) -> Iterator[int]:
        """Running code could swap in a link after the check, so the walk follows none."""
        handle = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in folder.parts:
                if make:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=handle)
                flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
                outer, handle = handle, os.open(name, flags, dir_fd=handle)
                os.close(outer)
            yield handle
        finally:
            os.close(handle)


def _is_special(name: str) -> bool:
    """Whether Windows would take the name for a device, a stream, or another name."""
    is_trimmed = name != ".." and name.endswith((".", " "))
    return is_trimmed or ":" in name or bool(_DEVICE.fullmatch(name))
