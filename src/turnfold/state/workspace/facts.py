"""The workspace's events, and what they add up to."""

import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from turnfold.events.log import Event, Log, Record, View
from turnfold.messages import Json

DEFAULT_FOLDER = "/home/user"
KEPT_ANALYSES = 100

Kind = Literal["artifact", "analysis", "database", "api", "model"]

_ABSOLUTE = re.compile(r"[/\\~]|[A-Za-z]:[/\\]|\w+://")


class Layout(Struct, frozen=True, omit_defaults=True):
    """How to read a file. `options` are the keyword arguments of its reader."""

    type: str
    options: Json = {}
    columns: tuple[str | int, ...] = ()
    sheets: tuple[str, ...] = ()
    seen: bool = False
    """Whether this comes from the file's content, and not only from its name."""


class File(Struct, frozen=True, omit_defaults=True):
    name: str
    """Clean, and unique in the workspace."""
    given: str
    """Clean, but perhaps shared with another file."""
    layout: Layout
    size: int | None = None
    ids: tuple[str, ...] = ()
    source: str = ""
    placed: str = ""


class Uploaded(Event, frozen=True, tag="workspace.uploaded"):
    """Each file replaces the one of its `name`."""

    files: tuple[File, ...]


class Noted(Event, frozen=True, tag="workspace.noted"):
    """An entry that replaces the one of its kind and `identity`, if it has one."""

    kind: Kind
    identity: str
    fields: Json


class SandboxSet(Event, frozen=True, tag="workspace.sandbox"):
    fields: Json


class Reset(Event, frozen=True, tag="workspace.reset"):
    pass


class SectionChanged(Event, frozen=True, tag="workspace.section"):
    """A user's section gave new text. The prompts hold the text itself."""

    title: str
    digest: str


class PathMissed(Event, frozen=True, tag="workspace.missed"):
    """A caller asked for advice on a missing file."""

    path: str


class Pulse(View):
    """The little that every prompt needs, so that `Facts` is loaded only when there is news."""

    changed: int = 0
    changed_at: int = 0
    """With `changed`, tells a state from one that was rolled back."""
    reset: int = 0
    has_ids: bool = False
    sections: dict[str, tuple[int, str]] = {}

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("workspace", "")]

    def apply(self, record: Record, log: Log) -> None:
        match event := record.event:
            case SectionChanged():
                self.sections[event.title] = (record.seq, event.digest)
            case Reset() if self.changed > self.reset:
                self.reset = self.changed = record.seq
            case Uploaded() | Noted() | SandboxSet():
                self.changed, self.changed_at = record.seq, record.time
                files = event.files if isinstance(event, Uploaded) else ()
                self.has_ids = self.has_ids or any(file.ids for file in files)


class Facts(View):
    """Files and entries are in the order of their last change, each with its `seq`."""

    uploads: dict[str, tuple[int, File]] = {}
    entries: dict[Kind, dict[str, tuple[int, Json]]] = {}
    analyses: int = 0
    sandbox: Json = {}
    sandbox_changed: int = 0
    folder_changed: int = 0
    ids: dict[str, tuple[str, str]] = {}
    """Each id's `name` and `given`. They outlast a reset, as the messages that hold them do."""

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("workspace", "")]

    def apply(self, record: Record, log: Log) -> None:
        match event := record.event:
            case Uploaded():
                for file in event.files:
                    self.uploads.pop(file.name, None)
                    self.uploads[file.name] = (record.seq, file)
                    self.ids |= dict.fromkeys(file.ids, (file.name, file.given))
            case Noted():
                entries = self.entries.setdefault(event.kind, {})
                entries.pop(event.identity, None)
                entries[event.identity or f"\0{record.seq}"] = (record.seq, event.fields)
                if event.kind == "analysis":
                    self.analyses += 1
                    if len(entries) > KEPT_ANALYSES:
                        del entries[next(iter(entries))]
            case SandboxSet():
                if event.fields.get("folder", DEFAULT_FOLDER) != self.folder:
                    self.folder_changed = record.seq
                self.sandbox, self.sandbox_changed = event.fields, record.seq
            case Reset():
                self.uploads, self.entries, self.sandbox, self.analyses = {}, {}, {}, 0

    @property
    def folder(self) -> str:
        return str(self.sandbox.get("folder", DEFAULT_FOLDER))

    @property
    def files(self) -> list[File]:
        return [file for _, file in self.uploads.values()]

    def all(self, kind: Kind) -> list[Json]:
        return [fields for _, fields in self.entries.get(kind, {}).values()]

    def path_of(self, file: File) -> str:
        return self.resolve(file.placed) if file.placed else self.inside(file.name)

    def resolve(self, path: str) -> str:
        return path if _ABSOLUTE.match(path) else self.inside(path.removeprefix("./"))

    def inside(self, name: str) -> str:
        separator = "\\" if "\\" in self.folder and "/" not in self.folder else "/"
        return self.folder.removesuffix(separator) + separator + name

    def made_paths(self) -> list[str]:
        """Where artifacts and trained models are."""
        paths = [fields.get("path") for fields in self.all("artifact")]
        paths += [fields.get("saved_path") for fields in self.all("model")]
        return [self.resolve(path) for path in paths if path]


def basename(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def split_name(name: str) -> tuple[str, str]:
    """The stem and the extension, which includes that of a compression."""
    found = re.search(r"(?<=.)\.[A-Za-z0-9]{1,10}(?:\.(?:gz|bz2|xz))?\Z", name)
    return (name[: found.start()], found[0]) if found else (name, "")
