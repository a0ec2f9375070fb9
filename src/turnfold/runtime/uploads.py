"""Copying the user's files into the sandbox, without ever writing over another file."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Any

from turnfold import Conversation, InvalidInput
from turnfold.runtime.agent import open_request
from turnfold.runtime.sandbox import Sandbox
from turnfold.runtime.sandbox.local import LocalSandbox
from turnfold.store.files import write_whole

Upload = str | os.PathLike[str] | Mapping[str, Any]


def copy_uploads(
    conversation: Conversation, sandbox: Sandbox, files: Iterable[Upload] | Upload
) -> list[str]:
    """Returns their paths in the sandbox."""
    listed = [files] if isinstance(files, str | os.PathLike | Mapping) else files
    records = [file if isinstance(file, Mapping) else {"source": file} for file in listed]
    if not all(record.get("source") for record in records):
        raise InvalidInput("Each upload needs a path, or a record with a 'source'.")
    paths = conversation.workspace.update_uploaded_files(records)
    for place, record in enumerate(records):
        source = Path(record["source"]).expanduser()
        try:
            with source.open("rb") as content:
                path = _copy(conversation, sandbox, content, paths[place], taken=paths)
        except OSError as error:
            raise InvalidInput(f"{str(source)!r} could not be uploaded: {error}") from error
        if path != paths[place]:
            name = record.get("filename") or record.get("name") or source.name
            moved = {**record, "filename": name, "path": path}
            (paths[place],) = conversation.workspace.update_uploaded_files(moved)
    return paths


def _copy(
    conversation: Conversation, sandbox: Sandbox, content: IO[bytes], path: str, taken: list[str]
) -> str:
    """Put the content at `path`, or at a numbered name if another file is there."""
    # Deleting the conversation removes the copies in this list. The model cannot reach it.
    listing = Path(f"{conversation.folder}.copies.json")
    copies = json.loads(listing.read_bytes()) if listing.exists() else {}
    digest, there = _digest(content), _digest_at(sandbox, path)
    copied = copies.get(_key(sandbox, path), {}).get("sha256")
    if there and copied == digest and open_request(conversation):
        return path  # a resumed run must not undo what the agent did to its copy
    if there not in (None, digest, copied):
        first = PurePosixPath(path)
        stem, dot, endings = first.name.partition(".")
        names = (str(first.with_name(f"{stem}_{n}{dot}{endings}")) for n in itertools.count(2))
        path = next(p for p in names if p not in taken and _digest_at(sandbox, p) in (None, digest))
    if _digest_at(sandbox, path) == digest:
        return path
    content.seek(0)
    key, facts = _key(sandbox, path), dict[str, Any](sha256=digest)
    if isinstance(sandbox, LocalSandbox):
        sandbox.write_private(path, content)
        facts["mtime_ns"] = Path(key).stat().st_mtime_ns
    else:
        sandbox.write(path, content)
    write_whole(listing, json.dumps(copies | {key: facts}).encode())
    return path


def _key(sandbox: Sandbox, path: str) -> str:
    """A hosted sandbox's path must not be taken for one on this machine."""
    if isinstance(sandbox, LocalSandbox):
        return str(sandbox.folder / path.removeprefix(f"{sandbox.describe()['folder']}/"))
    return f"hosted:{path}"


def _digest_at(sandbox: Sandbox, path: str) -> str | None:
    """None if the name is free."""
    try:
        with sandbox.read(path) as content:
            return _digest(content)
    except FileNotFoundError:
        return None
    except OSError:
        return "not a file"


def _digest(content: Any) -> str:
    return hashlib.file_digest(content, "sha256").hexdigest()
