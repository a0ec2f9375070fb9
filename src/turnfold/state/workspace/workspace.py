"""`conversation.workspace`."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import msgspec

from turnfold.errors import InvalidInput
from turnfold.events.log import Log
from turnfold.messages import Json
from turnfold.state.workspace.advice import Case, advise
from turnfold.state.workspace.description import MOST_TOKENS, Describer
from turnfold.state.workspace.disk import Disk, Folder
from turnfold.state.workspace.entries import read_entry, read_sandbox
from turnfold.state.workspace.facts import (
    Facts,
    File,
    Kind,
    PathMissed,
    Reset,
    SandboxSet,
    Uploaded,
    caseless,
)
from turnfold.state.workspace.failures import Misses, error_text, wrong_path
from turnfold.state.workspace.ids import Rewriter
from turnfold.state.workspace.layouts import load_line
from turnfold.state.workspace.source import Extensions, WorkspaceSource
from turnfold.state.workspace.uploads import merge, read_uploads
from turnfold.text import safe_text, shorten
from turnfold.tokens import o200k, parse_amount

Fields = Mapping[str, Any] | None
Upload = str | os.PathLike[str] | Mapping[str, Any]

_PLURALS: dict[Kind, str] = {
    "artifact": "artifacts",
    "analysis": "analyses",
    "database": "databases",
    "api": "apis",
    "model": "models",
}
_NO_ADVICE = "Read the error's last line, and change the code before you run it again."

logger = logging.getLogger("turnfold.workspace")


class Workspace:
    """What a model needs to know of its surroundings. It belongs to the whole conversation."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._refresh = WorkspaceSource(log).refresh

    def update_uploaded_files(self, files: Iterable[Upload] | Upload) -> list[str]:
        """Merge these files with the known ones, and return the path to copy each to.

        A record has a `filename`, and may have `size`, `type`, `file_id`, `source` (a local
        file to look into) and `path` (where it already is in the sandbox).
        """
        given = read_uploads(files)
        paths: dict[str, str] = {}
        names, changed = [], []
        with self._log.writing():
            facts = self._facts
            reserved = {caseless(facts.path_of(file)) for file in given if file.placed}
            for new in given:
                file = merge(facts, new, paths, reserved)
                if file != facts.uploads.get(file.name, (0, None))[1]:
                    self._log.emit(Uploaded((file,)))
                    changed.append(file)
                paths[file.name] = facts.path_of(file)
                names.append(file.name)
        for file in changed:
            logger.info("File %r is at %r.", file.name, paths[file.name])
            if any(len(id_) > 6 and id_ in file.placed for id_ in file.ids):
                logger.warning("The path of %r holds its id, so the model will see it.", file.name)
        return [paths[name] for name in names]

    def add_generated_artifact(self, /, artifact: Fields = None, **fields: Any) -> None:
        """A file that was made: `name`, `type`, `path`, `description`. One path has one entry."""
        self._note("artifact", artifact, fields)

    def record_analysis(self, /, analysis: Fields = None, **fields: Any) -> None:
        """Work that is done: `type`, `summary`."""
        self._refresh()  # so that a change before the analysis does not count against it
        self._note("analysis", analysis, fields)

    def add_database_connection(self, database: Fields = None, /, **fields: Any) -> None:
        """`name`, `type`, `connection`, `tables`, `env_var`. A password is never recorded."""
        self._note("database", database, fields)

    def add_api_credential(self, credential: Fields = None, /, **fields: Any) -> None:
        """`service`, `endpoint`, `usage`, and `env_var`: the variable that holds the key."""
        self._note("api", credential, fields)

    def record_model_training(self, training: Fields = None, /, **fields: Any) -> None:
        """`model_type`, `features`, `saved_path`, and any metrics, such as `accuracy`."""
        self._note("model", training, fields)

    def update_sandbox(self, sandbox: Fields = None, /, **fields: Any) -> None:
        """`folder`, `python_version`, `limits`, `packages`. What is left out keeps its value.

        A `folder` that is given as a `Path` is on this machine, and its files are followed.
        """
        with self._log.writing():
            known = self._facts.sandbox
            if (now := read_sandbox(known, sandbox, fields)) != known:
                self._log.emit(SandboxSet(now))
                logger.info("The sandbox was updated. Its folder is %r.", self._facts.folder)
            added, folder = Extensions.of(self._log), {**(sandbox or {}), **fields}.get("folder")
            if folder and isinstance(added.disk, Folder | None):
                added.disk = Folder(folder) if isinstance(folder, Path) else None

    def follow(self, sandbox: Disk) -> None:
        """Follow the files of a sandbox that has `files()` and `read(path)`, for this opening."""
        if not all(callable(getattr(sandbox, name, None)) for name in ("files", "read")):
            raise InvalidInput("follow takes an object that has files() and read(path).")
        Extensions.of(self._log).disk = sandbox

    def generate_system_context(self, *, max_tokens: int = MOST_TOKENS) -> str:
        """The workspace as text for a model, followed by any sections that were added."""
        room = parse_amount(max_tokens, "max_tokens", least=300)
        self._refresh()
        with self._log.reading():
            rewrite = Rewriter.of(self._facts)
            texts = [Describer(self._facts, room).text()]
            added = Extensions.of(self._log).texts().items()
        texts += [f"{title}:\n{rewrite(text)}" for title, text in added if text]
        return safe_text("\n\n".join(filter(None, texts)))

    def generate_error_recovery_context(self, error: BaseException | str) -> str:
        """Advice for an exception or a traceback's text, from what is known."""
        text = error_text(error)
        self._refresh()
        if (path := wrong_path(text)) is not None:
            with self._log.writing():
                self._log.emit(PathMissed(path))
        with self._log.reading():
            case, lines = Case(self._facts, text), Extensions.of(self._log).advice(text)
            if advice := advise(case):
                lines += [*advice.facts, advice.action]
        return safe_text(case.rewrite("\n".join(lines))) or _NO_ADVICE

    def add_section(self, title: str, function: Callable[[], str | None]) -> None:
        """Put `function()` in the brief. It is called for each prompt; add it at each opening."""
        if not isinstance(title, str) or not title.strip() or not callable(function):
            raise InvalidInput("add_section takes a title, and a function that returns text.")
        with self._log.reading():
            Extensions.of(self._log).sections[shorten(title, 100)] = function

    def add_recovery_rule(self, rule: Callable[[str], str | None]) -> None:
        """`rule(error_text)` returns advice or None. Add it at each opening."""
        if not callable(rule):
            raise InvalidInput("add_recovery_rule takes a function of the error's text.")
        with self._log.reading():
            if rule not in (rules := Extensions.of(self._log).rules):
                rules.append(rule)

    def get_summary(self) -> dict[str, int]:
        """Counts of what is known, the size of its text, and how wrong paths have gone."""
        tokens = o200k(self.generate_system_context())
        with self._log.reading():
            facts, misses = self._facts, self._log.view(Misses)
            return {
                "files": len(facts.uploads),
                **{plural: len(facts.all(kind)) for kind, plural in _PLURALS.items()},
                "analyses": facts.analyses,
                "tokens": tokens,
                "wrong_path_errors": misses.errors,
                "recovered": misses.recovered,
            }

    def to_dict(self) -> Json:
        """All that is known, as plain JSON-able data without internal ids of files."""
        self._refresh()
        with self._log.reading():
            facts = self._facts
            files = [_file_data(file, facts.path_of(file)) for file in facts.files]
            entries = {plural: facts.all(kind) for kind, plural in _PLURALS.items()}
            sandbox = {"folder": facts.folder} | facts.sandbox
            return cast(Json, msgspec.to_builtins({"sandbox": sandbox, "files": files, **entries}))

    def reset(self) -> None:
        """Clear the workspace and its counts. The log keeps what was there."""
        with self._log.writing():
            self._log.emit(Reset())
        logger.info("The workspace was reset.")

    @property
    def _facts(self) -> Facts:
        return self._log.view(Facts)

    def _note(self, kind: Kind, given: Fields, keywords: Json) -> None:
        event = read_entry(kind, given, keywords)
        with self._log.writing():
            known = self._facts.entries.get(kind, {}).get(event.identity)
            is_remade = self._facts.made_path(kind, event.fields) in self._facts.stamps
            if not known or known[1] != event.fields or is_remade:
                self._log.emit(event)
                logger.info("Recorded the %s %r.", kind, event.identity or event.fields.get("type"))


def _file_data(file: File, path: str) -> Json:
    tables = {
        table.options.get("sheet_name"): {
            "columns": [str(column) for column in table.columns],
            "load": load_line(path, file.layout, table),
            "notes": list(table.notes),
        }
        for table in file.layout.tables
    }
    sheets = [{"name": name} | table for name, table in tables.items() if name]
    about = {"name": file.name, "path": path, "type": file.layout.type, "size": file.size}
    return about | next(iter(tables.values())) | {"sheets": sheets, "state": file.state}
