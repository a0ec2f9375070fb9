"""Each conversation's folder of files, which is as private as the store and is deleted with it.

Beside the folder is the list of copies, `<folder>.copies.json`. It maps the path of each copy of an
upload, wherever that was put, to its `sha256` and the `mtime_ns` at which it was written.
"""

import hashlib
import json
import re
import shutil
import uuid
import weakref
from contextlib import suppress
from pathlib import Path

from turnfold.errors import StoreError
from turnfold.store import files
from turnfold.store.database import DEFAULT, Database

_memory_roots: weakref.WeakKeyDictionary[Database, Path] = weakref.WeakKeyDictionary()


def make(database: Database, name: str) -> Path:
    """The conversation's folder. No other conversation has it, in this store or in another."""
    if database.in_memory and database not in _memory_roots:
        root = Path(files.FOLDER, "work", f"memory.{uuid.uuid4().hex[:12]}").resolve()
        # The conversations end with the process. What was made for the user stays.
        weakref.finalize(database, _remove_all_copies, root)
        _memory_roots[database] = root
    folder = _place(database, name)
    try:
        for each in (folder.parent.parent, folder.parent, folder):
            each.mkdir(0o700, parents=True, exist_ok=True)
        folder.parent.chmod(0o700)
        if not (ignore := folder.with_name(".gitignore")).exists() or not ignore.read_bytes():
            ignore.write_text("*\n")
    except OSError as error:
        raise StoreError(f"The folder {folder} cannot be made: {error.strerror}.") from error
    return folder


def remove(database: Database, name: str) -> None:
    """Remove the folder, and the copies of uploads that were put elsewhere."""
    if database.in_memory and database not in _memory_roots:
        return
    folder = _place(database, name)
    try:
        _remove_copies(Path(f"{folder}.copies.json"))
        if folder.is_dir():
            shutil.rmtree(folder)
    except OSError as error:
        raise StoreError(
            f"'{name}' was deleted, but {error.filename} was not: {error.strerror}. Remove it."
        ) from error


def slug(text: str, *more: str) -> str:
    """A readable name for a folder or a run, which differs when any of these does."""
    words = "-".join(re.findall(r"[a-z0-9]+", text[:200].lower()))[:40].strip("-")
    return f"{words or 'run'}-{hashlib.sha256(ascii([text, *more]).encode()).hexdigest()[:8]}"


def _place(database: Database, name: str) -> Path:
    if database.in_memory:
        root = _memory_roots[database]
    elif database.driver.remote:
        store_name = slug(database.place, database.driver.options)  # which may name a schema
        root = Path.home() / files.FOLDER / "work" / f"store.{store_name}"
    elif (store := Path(database.place)).match(DEFAULT):
        root = store.with_name("work")
    else:
        root = Path(f"{store}-work")
    return root / (name if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,80}", name) else slug(name))


def _remove_copies(listing: Path) -> None:
    if not listing.exists():
        return
    for path, facts in json.loads(listing.read_bytes()).items():
        # A file that was changed or replaced since is somebody's own, and no longer our copy.
        if (copy := Path(path)).is_file() and copy.stat().st_mtime_ns == facts.get("mtime_ns"):
            copy.unlink()
    listing.unlink()


def _remove_all_copies(root: Path) -> None:
    with suppress(OSError):
        for listing in root.glob("*.copies.json"):
            _remove_copies(listing)
