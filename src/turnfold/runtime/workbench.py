"""The tools that work in the sandbox, and keeping the workspace true to it."""

import base64
import functools
import hashlib
import io
import itertools
import ntpath
import posixpath
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from pathlib import PurePosixPath

from turnfold import Conversation
from turnfold.runtime import bridge, prompts
from turnfold.runtime.errors import CodeError
from turnfold.runtime.sandbox import Sandbox
from turnfold.runtime.tools import Illustrated, Tool

KERNEL = ContextVar("kernel", default=0)
"""Which of the sandbox's kernels this worker uses."""

_CHECKING_KERNEL = 1_000
"""One that the model never gets, so that its code cannot change how a command is run."""
_COMMAND = """
import subprocess
ran = subprocess.run({!r}, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                     stderr=subprocess.STDOUT, text=True, errors="replace")
print(ran.returncode, ran.stdout[-1500:])
"""

PAGE = 20_000
MOST_SOURCE = 2_000
"""In bytes, of the files that a request names."""
MOST_LISTED = 200
MOST_SEEN = 4
LARGEST_IMAGE = 3_500_000
"""In bytes. Anthropic takes 5 MB, once encoded."""
_PYTHON_FILE = re.compile(r"[\w./-]+\.py\b")
_IMAGES = ("png", "jpg", "jpeg", "svg", "gif", "webp")
_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"WEBP": "webp"}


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
            facts["state"] = prompts.NEW_PROCESS.format(time=f"{datetime.now(UTC):%H:%M:%S} UTC")
        self._workspace.update_sandbox(facts)
        self._workspace.follow(sandbox)
        self._purpose = self._others = self._sources = ""
        self._workspace.add_section(prompts.FILES_PRESENT, lambda: self._others)
        self._workspace.add_section(prompts.FILES_NAMED, lambda: self._sources)

    def tools(self, reminder: str = "") -> dict[str, Tool]:
        """A small model reaches for the last tool that it read, so the main one comes last."""
        working = (Tool(f, reminder=reminder) for f in (self.write_file, self.run_python))
        return {tool.name: tool for tool in (Tool(self.list_files), Tool(self.read_file), *working)}

    def begin(self, request: str) -> None:
        """Tell the model of the files that were neither uploaded nor made here."""
        known = self._workspace.to_dict()
        told = {entry.get("path") for entry in (*known["files"], *known["artifacts"])}
        others = [path for path in self.sandbox.files() if self._absolute(path) not in told]
        self._purpose, self._others = request, _listed(others, ", ", 40)

    def show_sources(self, request: str, checks: Iterable[str]) -> bool:
        """Show the short Python files that the request names. True if there is any to work on.

        Those that a check names are left out, since a small model rewrites what it is shown.
        """
        named = set(_PYTHON_FILE.findall(request)) - set(_PYTHON_FILE.findall(" ".join(checks)))
        files, sources, room = self.sandbox.files(), [], MOST_SOURCE
        for path, (size, _) in files.items():
            if path in named and size <= room:
                with suppress(OSError, ValueError):
                    sources.append(f"# file: {path}\n{self.read_file(path)}")
                    room -= size
        self._sources = "\n".join(sources)
        return bool(named) or any(path.endswith(".py") for path in files)

    def check(self, command: str) -> bool:
        """Run a shell command in the work folder. A failure raises with the end of its output."""
        execution = self.sandbox.run(_COMMAND.format(command), kernel=_CHECKING_KERNEL)
        code, _, output = execution.output.removeprefix(f"[{prompts.RESTARTED}]\n").partition(" ")
        if execution.error or code != "0":
            failure = prompts.COMMAND_FAILED.format(code=code, output=output.strip())
            raise CodeError(execution.error or failure)
        return True

    def run_python(self, code: str) -> str:
        """Run Python code and get what it prints. Use this to load, compute, plot and save."""
        before = self.sandbox.files()
        titles: dict[str, str] = {}
        answer = functools.partial(bridge.answer, self._conversation, titles)
        execution = self.sandbox.run(code, kernel=KERNEL.get(), setup=bridge.SETUP, answer=answer)
        changed = (path for path, now in self.sandbox.files().items() if before.get(path) != now)
        saved = {path: titles.get(PurePosixPath(path).stem, "") for path in changed}
        pictured = [title for path, title in saved.items() if _type_of(path) == "image"]
        for image in execution.images:
            title = titles.get(hashlib.sha256(image).hexdigest(), "")
            if title in pictured:  # a plot that was both saved and shown needs no second file
                pictured.remove(title)
            else:
                saved[self._save_plot(image)] = title
        self._register(saved)
        note = prompts.FILES_SAVED.format(names=_listed([*saved], ", ", 20)) if saved else ""
        text = "\n".join(filter(None, [execution.output.rstrip(), note, execution.error.rstrip()]))
        if execution.error:
            raise CodeError(text)
        images = [*map(_data_url, execution.images)] or map(self._image, saved)
        seen = itertools.islice(filter(None, images), MOST_SEEN)
        return Illustrated(text, seen) if text else prompts.NO_OUTPUT

    def read_file(self, path: str, offset: int = 0) -> str:
        """Read a text file."""
        if image := self._image(path):
            return Illustrated(prompts.IS_IMAGE.format(path=path), [image])
        with (
            suppress(UnicodeDecodeError),
            io.TextIOWrapper(self.sandbox.read(path), "utf-8", newline="") as file,
        ):
            skipped = 0
            while skipped < offset and (passed := file.read(min(PAGE, offset - skipped))):
                skipped += len(passed)
            if "\0" not in (text := file.read(PAGE)) and not text.startswith("%PDF-"):
                more = prompts.MORE_TEXT.format(offset=skipped + PAGE) if file.read(1) else ""
                return text + more
        raise ValueError(prompts.NOT_TEXT.format(path=path))

    def write_file(self, path: str, content: str) -> str:
        """Write a text file."""
        self.sandbox.write(path, io.BytesIO(content.encode(errors="replace")))
        self._register({path: ""})
        return Illustrated(prompts.FILES_SAVED.format(names=path))

    def list_files(self) -> str:
        """List the files."""
        paths = [self._absolute(path) for path in self.sandbox.files()]
        return _listed(paths, "\n", MOST_LISTED) or "There are no files."

    def _image(self, path: str) -> str:
        """The file as a data URL, if it is an image that a model can take."""
        if _type_of(path) == "image":
            with suppress(OSError), self.sandbox.read(path) as file:
                return _data_url(file.read(LARGEST_IMAGE + 1))
        return ""

    def _save_plot(self, image: bytes) -> str:
        with self._naming:
            taken = self.sandbox.files()
            names = (f"plot_{n}.{_format_of(image) or 'png'}" for n in itertools.count(1))
            name = next(name for name in names if name not in taken)
            self.sandbox.write(name, io.BytesIO(image))
        return name

    def _register(self, titles: dict[str, str]) -> None:
        """A file that has no title is described by the work that it was made for."""
        if not titles:
            return
        uploads = {file["path"] for file in self._workspace.to_dict()["files"]}
        purpose = f"Made for: {self._purpose}" if self._purpose else "Made by the agent"
        for name, title in itertools.islice(titles.items(), MOST_LISTED):
            if (path := self._absolute(name)) not in uploads:
                description = prompts.brief(title or purpose, 100)
                self._workspace.add_generated_artifact(
                    path=path, type=_type_of(path), description=description
                )

    def _absolute(self, path: str) -> str:
        if ntpath.splitdrive(self._folder)[0]:
            return ntpath.normpath(ntpath.join(self._folder, path)).replace("\\", "/")
        return posixpath.normpath(posixpath.join(self._folder, path))


def _format_of(image: bytes) -> str:
    return next((kind for mark, kind in _SIGNATURES.items() if mark in image[:12]), "")


def _data_url(image: bytes) -> str:
    if len(image) > LARGEST_IMAGE or not (kind := _format_of(image)):
        return ""
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def _type_of(path: str) -> str:
    extension = posixpath.splitext(path)[1][1:].lower()
    return "image" if extension in _IMAGES else extension or "file"


def _listed(names: list[str], joint: str, most: int) -> str:
    more = [prompts.MORE_FILES.format(count=len(names) - most)] if len(names) > most else []
    return joint.join(names[:most] + more)
