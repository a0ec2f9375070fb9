"""The workspace's events, and what they add up to."""

import re
from collections.abc import Iterable
from typing import Any, ClassVar, Literal
from unicodedata import normalize

from msgspec import Struct

from turnfold.events.log import Event, Log, Record, View
from turnfold.messages import Json

DEFAULT_FOLDER = "/home/user"
KEPT_ANALYSES = 100
GONE = "gone from the disk"

Kind = Literal["artifact", "analysis", "database", "api", "model"]
Stamp = tuple[int, float]
"""A file's size, and the time of its last change."""

PATH_FIELDS: dict[Kind, str] = {"artifact": "path", "model": "saved_path"}

_ABSOLUTE = re.compile(r"[/\\~]|[A-Za-z]:[/\\]|\w+://")


class Table(Struct, frozen=True, omit_defaults=True):
    """`options` are the keyword arguments of its reader, and `notes` what they cannot put right."""

    options: Json = {}
    columns: tuple[str | int, ...] = ()
    notes: tuple[str, ...] = ()


class Layout(Struct, frozen=True, omit_defaults=True):
    """How to read a file. `options`, `columns` and `notes` are those of its main table."""

    type: str
    options: Json = {}
    columns: tuple[str | int, ...] = ()
    sheets: tuple[str, ...] = ()
    seen: bool = False
    """Whether this comes from the file's content, and not only from its name."""
    notes: tuple[str, ...] = ()
    other_sheets: tuple[Table, ...] = ()

    @property
    def tables(self) -> list[Table]:
        return [Table(self.options, self.columns, self.notes), *self.other_sheets]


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
    uploaded: str = ""
    """A checksum of the source, if there is one."""
    checksum: str = ""
    """That of the content which `layout` describes. It differs once the copy has been changed."""
    revision: int = 0
    """How often the content is known to have changed."""
    state: str = ""
    """What has become of it on the disk, in words."""

    @property
    def known_by(self) -> tuple[bool, bool, bool]:
        """Whether it has an id, a place and a source, any of which tells it from a namesake."""
        return bool(self.ids), bool(self.placed), bool(self.source)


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


class Stamped(Event, frozen=True, tag="workspace.stamped"):
    """Files were seen on the disk, by their paths. That alone is no news."""

    stamps: dict[str, Stamp]


class Reset(Event, frozen=True, tag="workspace.reset"):
    pass


class SectionChanged(Event, frozen=True, tag="workspace.section"):
    """A user's section gave new text. The prompts hold the text itself."""

    title: str
    digest: str


class PathMissed(Event, frozen=True, tag="workspace.missed"):
    """A caller asked for advice on a missing file."""

    path: str


class Facts(View, dict=True):
    """Files and entries are in the order of their last change, each with its `seq`."""

    version: ClassVar[int] = 3

    changed: int = 0
    reset: int = 0
    sections: dict[str, tuple[int, str]] = {}
    uploads: dict[str, tuple[int, File]] = {}
    added: dict[str, int] = {}
    revised: dict[str, int] = {}
    """By a file's name, when it was added, and when its content last changed."""
    stamps: dict[str, Stamp] = {}
    entries: dict[Kind, dict[str, tuple[int, Json]]] = {}
    analyses: int = 0
    sandbox: Json = {}
    sandbox_changed: int = 0
    folder_changed: int = 0
    ids: dict[str, tuple[str, str]] = {}
    """Each id's `name` and `given`. They outlast a reset, as the messages that hold them do."""

    def __post_init__(self) -> None:
        """Index the files, so that adding one costs no more among many than among few."""
        self.derived: dict[str, Any] = {}
        """What others have worked out from these facts, until they change."""
        self.by_path: dict[str, File] = {}
        self.by_source: dict[tuple[str, str], File] = {}
        self.namesakes: dict[str, dict[tuple[bool, ...], dict[str, File]]] = {}
        self.taken = set(map(caseless, self.made_paths()))
        """The names and paths that a new file must not get."""
        for file in self.files:
            self._index(file)

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("workspace", "")]

    def apply(self, record: Record, log: Log) -> None:
        match event := record.event:
            case Uploaded():
                for file in event.files:
                    self._upload(file, record.seq)
            case Noted():
                self._note(event, record.seq)
            case Stamped():
                self.stamps |= event.stamps
            case SandboxSet():
                moved = event.fields.get("folder", DEFAULT_FOLDER) != self.folder
                self.sandbox, self.sandbox_changed = event.fields, record.seq
                if moved:
                    self.folder_changed = record.seq
                    self.__post_init__()
            case SectionChanged():
                self.sections[event.title] = (record.seq, event.digest)
            case Reset() if self.changed > self.reset:
                self.reset = self.changed = record.seq
                self.uploads, self.entries, self.sandbox, self.analyses = {}, {}, {}, 0
                self.added, self.revised, self.stamps = {}, {}, {}
                self.__post_init__()
        if isinstance(event, Uploaded | Noted | SandboxSet):
            self.changed, self.derived = record.seq, {}

    def _upload(self, file: File, seq: int) -> None:
        if file.name in self.uploads:
            _, old = self.uploads.pop(file.name)
            self.by_path.pop(self.path_of(old), None)
            self.by_source.pop((old.given, old.source), None)
            del self.namesakes[old.given][old.known_by][old.name]
            if file.revision != old.revision:
                self.revised[file.name] = seq
        self.uploads[file.name] = (seq, file)
        self.added.setdefault(file.name, seq)
        self.ids |= dict.fromkeys(file.ids, (file.name, file.given))
        self._index(file)

    def _index(self, file: File) -> None:
        self.by_path[self.path_of(file)] = self.by_source[file.given, file.source] = file
        self.namesakes.setdefault(file.given, {}).setdefault(file.known_by, {})[file.name] = file
        self.taken |= {caseless(file.name), caseless(self.path_of(file))}

    def _note(self, event: Noted, seq: int) -> None:
        entries = self.entries.setdefault(event.kind, {})
        entries.pop(event.identity, None)
        entries[event.identity or f"\0{seq}"] = (seq, event.fields)
        if path := self.made_path(event.kind, event.fields):
            self.taken.add(caseless(path))
            self.stamps.pop(path, None)  # it was made anew, which is not a change to report
        if event.kind == "analysis":
            self.analyses += 1
            if len(entries) > KEPT_ANALYSES:
                del entries[next(iter(entries))]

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

    def made_path(self, kind: Kind, fields: Json) -> str:
        """Where an artifact or a trained model is. Empty for any other entry."""
        path = fields.get(PATH_FIELDS[kind]) if kind in PATH_FIELDS else ""
        return self.resolve(path) if path else ""

    def made_paths(self) -> list[str]:
        paths = (self.made_path(kind, fields) for kind in PATH_FIELDS for fields in self.all(kind))
        return list(filter(None, paths))

    def changed_after(self, seq: int, analysis: Json) -> list[str]:
        """The files of an analysis that have changed since. If it names none, any may be its."""
        changed = [name for name, at in self.revised.items() if self.added[name] < seq < at]
        text = " ".join(map(str, analysis.values()))
        if changed and any(is_named(name, text) for name in self.uploads):
            return [name for name in changed if is_named(name, text)]
        return changed


def caseless(text: str) -> str:
    """Some file systems tell neither cases nor composed letters apart."""
    return normalize("NFC", text).casefold()


def is_named(name: str, text: str) -> bool:
    """Whether the text has this file's name, and not just a longer one that ends in it."""
    return name in text and bool(re.search(rf"(?<![\w.-]){re.escape(name)}(?!\w)", text, re.A))


def basename(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def split_name(name: str) -> tuple[str, str]:
    """The stem and the extension, which includes that of a compression."""
    found = re.search(r"(?<=.)\.[A-Za-z0-9]{1,10}(?:\.(?:gz|bz2|xz))?\Z", name)
    return (name[: found.start()], found[0]) if found else (name, "")
