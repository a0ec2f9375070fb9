"""Making a store's file: private to its owner, and out of git."""

import errno
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

FOLDER = ".turnfold"
SIDE_FILES = ("-wal", "-shm", "-journal")
_HEADING = "# Written by turnfold, to keep its stores out of git.\n"


def create(path: Path) -> None:
    """Make an empty file for a store, unless another process has just done so."""
    make_folder(path)
    with locked(path.parent):
        if path.exists():
            return
        # A deleted store's side files may still be in use, and must not be taken for this one's.
        remove_side_files(path)
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
        flush_folders(path)


def make_folder(path: Path) -> None:
    """Get ready for a store at `path`, which git is then told to ignore."""
    own_folder = not path.parent.exists() or path.parent.name == FOLDER
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    try:
        with locked(path.parent):
            _keep_out_of_git(path, own_folder)
    except OSError as error:
        # Where we may not write to the repository, each later opening tries again.
        if not isinstance(error, PermissionError) and error.errno != errno.EROFS:
            raise


def write_whole(path: Path, data: bytes) -> None:
    """Replace a file in one step, so that a failure leaves the old one as it was."""
    with drafted(path.resolve()) as draft:
        draft.write_bytes(data)


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A file to write, which is flushed and takes the place of `path` if the block succeeds."""
    with tempfile.TemporaryDirectory(prefix=".turnfold-", dir=path.parent) as folder:
        yield (draft := Path(folder, "draft"))
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)


def flush_folders(path: Path) -> None:
    """Make a new file's name outlast a power cut, and its folder's name too."""
    for folder in path.parents[:2]:
        with suppress(OSError):  # Windows cannot open a folder, and has no need to
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def remove_side_files(path: Path) -> None:
    for ending in SIDE_FILES:
        Path(f"{path}{ending}").unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Shut out others who make or remove a store's files. Windows does so by itself."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some file systems have no such locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):  # closing would not unlock it, had another thread just forked
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _keep_out_of_git(path: Path, own_folder: bool) -> None:
    """Name the store's files exactly, in a list that git does not track."""
    ignore = path.with_name(".gitignore")
    if own_folder and not (ignore.exists() and ignore.read_bytes()):
        write_whole(ignore, f"{_HEADING}/.gitignore\n".encode())
    if ignore.exists() and ignore.read_bytes().startswith(_HEADING.strip().encode()):
        _add_rules(ignore, path.name)
    elif root := next((folder for folder in path.parents if (folder / ".git").exists()), None):
        exclude = _git_folder(root) / "info" / "exclude"
        exclude.parent.mkdir(exist_ok=True)
        _add_rules(exclude, path.relative_to(root).as_posix())


def _git_folder(root: Path) -> Path:
    git = root / ".git"
    if git.is_file():  # a worktree or a submodule
        git = root / os.fsdecode(git.read_bytes()).removeprefix("gitdir:").strip()
    common = git / "commondir"
    return git / os.fsdecode(common.read_bytes()).strip() if common.exists() else git


def _add_rules(file: Path, name: str) -> None:
    if "\n" in name or "\r" in name:  # a rule cannot hold these
        return
    exact = re.sub(r"[\\*?\[ ]", r"\\\g<0>", name)
    known = file.read_bytes() if file.exists() else b""
    rules = (os.fsencode(f"/{exact}{ending}") for ending in ("", *SIDE_FILES))
    if new := [rule + b"\n" for rule in rules if rule not in known.splitlines()]:
        gap = b"\n" if known and not known.endswith(b"\n") else b""
        write_whole(file, known + gap + b"".join(new))
