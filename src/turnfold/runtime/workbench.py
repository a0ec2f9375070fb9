"""The tools that work in the sandbox, and keeping the workspace true to it."""

import functools
import io
import itertools
import ntpath
import os
import posixpath
import threading
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from turnfold import Conversation, InvalidInput
from turnfold.runtime import sharing, wording
from turnfold.runtime.current import RUNNING
from turnfold.runtime.errors import CodeError
from turnfold.runtime.sandbox import Sandbox

Upload = str | os.PathLike[str] | Mapping[str, Any]

PAGE = 20_000
MOST_LISTED = 200
_IMAGES = ("png", "jpg", "jpeg", "svg", "gif", "webp")


class Workbench:
    """A tool's docstring is what the model reads."""

    def __init__(self, conversation: Conversation, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self._conversation = conversation
        self._workspace = conversation.workspace
        self._naming = threading.Lock()
        facts = dict(sandbox.describe())
        self._folder = facts["folder"]
        if self._workspace.to_dict()["sandbox"].get("python_version"):
            facts["state"] = wording.NEW_PROCESS.format(time=f"{datetime.now(UTC):%H:%M:%S} UTC")
        self._workspace.update_sandbox(facts)

    def run_python(self, code: str) -> str:
        """Run Python code and get what it prints. Use this to load, compute, plot and save."""
        state, before = RUNNING.get(), self.sandbox.files()
        answer = functools.partial(sharing.answer, self._conversation)
        kernel = state.kernel if state else 0
        execution = self.sandbox.run(code, kernel=kernel, setup=sharing.SETUP, answer=answer)
        saved = [path for path, stamp in self.sandbox.files().items() if before.get(path) != stamp]
        # A plot that the code both saved and showed needs no second file.
        if len(execution.images) > sum(_type_of(path) == "image" for path in saved):
            saved += map(self._save_plot, execution.images)
        self._register(saved)
        note = wording.FILES_SAVED.format(names=_listed(saved, ", ", 20)) if saved else ""
        text = "\n".join(filter(None, [execution.output.rstrip(), note, execution.error.rstrip()]))
        if execution.error:
            raise CodeError(text)
        return text or wording.NO_OUTPUT

    def read_file(self, path: str, offset: int = 0) -> str:
        """Read a text file."""
        with io.TextIOWrapper(self.sandbox.read(path), "utf-8", "replace", "") as file:
            skipped = 0
            while skipped < offset and (passed := file.read(min(PAGE, offset - skipped))):
                skipped += len(passed)
            text = file.read(PAGE)
            return text + (wording.MORE_TEXT.format(offset=skipped + PAGE) if file.read(1) else "")

    def write_file(self, path: str, content: str) -> str:
        """Write a text file."""
        self.sandbox.write(path, io.BytesIO(content.encode(errors="replace")))
        self._register([path])
        return wording.FILES_SAVED.format(names=path)

    def list_files(self) -> str:
        """List the files."""
        paths = [self._absolute(path) for path in self.sandbox.files()]
        return _listed(paths, "\n", MOST_LISTED) or "There are no files."

    def upload(self, files: Iterable[Upload] | Upload) -> list[str]:
        listed = [files] if isinstance(files, str | os.PathLike | Mapping) else files
        records = [file if isinstance(file, Mapping) else {"source": file} for file in listed]
        if not all(record.get("source") for record in records):
            raise InvalidInput("Each upload needs a path, or a record with a 'source'.")
        paths = self._workspace.update_uploaded_files(records)
        changed = {self._absolute(path): time for path, (_, time) in self.sandbox.files().items()}
        for record, path in zip(records, paths, strict=True):
            source = Path(record["source"]).expanduser()
            try:
                # A resumed run must not undo what the agent did to its copy.
                if source.stat().st_mtime > changed.get(path, -1.0) or not has(self.sandbox, path):
                    with source.open("rb") as content:
                        self.sandbox.write(path, content)
            except OSError as error:
                raise InvalidInput(f"{str(source)!r} could not be uploaded: {error}") from error
        return paths

    def _save_plot(self, image: bytes) -> str:
        with self._naming:
            taken = self.sandbox.files()
            name = next(p for n in itertools.count(1) if (p := f"plot_{n}.png") not in taken)
            self.sandbox.write(name, io.BytesIO(image))
        return name

    def _register(self, paths: list[str]) -> None:
        uploads = {file["path"] for file in self._workspace.to_dict()["files"]} if paths else ()
        for path in map(self._absolute, paths[:MOST_LISTED]):
            if path not in uploads:
                self._workspace.add_generated_artifact(path=path, type=_type_of(path))

    def _absolute(self, path: str) -> str:
        if ntpath.splitdrive(self._folder)[0]:
            return ntpath.normpath(ntpath.join(self._folder, path)).replace("\\", "/")
        return posixpath.normpath(posixpath.join(self._folder, path))


def has(sandbox: Sandbox, path: str) -> bool:
    try:
        sandbox.read(path).close()
    except (OSError, ValueError):
        return False
    return True


def _type_of(path: str) -> str:
    extension = posixpath.splitext(path)[1][1:].lower()
    return "image" if extension in _IMAGES else extension or "file"


def _listed(names: list[str], joint: str, most: int) -> str:
    more = [wording.MORE_FILES.format(count=len(names) - most)] if len(names) > most else []
    return joint.join(names[:most] + more)
