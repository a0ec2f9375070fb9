"""Working through the files of `turnfold replay`, with progress."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from turnfold.cli.terminal import complain, console, one_line
from turnfold.conversation.conversation import open
from turnfold.errors import BudgetTooSmall, InvalidInput, check_name
from turnfold.messages import Json
from turnfold.replay.files import NoTranscript, files_under
from turnfold.replay.importing import as_name, keep
from turnfold.replay.measures import Replay, replay
from turnfold.replay.transcripts import Transcript, read_transcripts
from turnfold.store.database import MEMORY
from turnfold.text import counted, shorten


@dataclass(frozen=True, slots=True)
class Run:
    result: Replay
    source: str
    name: str
    kind: str
    messages: int
    left_out: dict[str, int]
    saved_as: str | None


def longest_of(runs: Sequence[Run]) -> Run:
    return max(runs, key=lambda run: len(run.result.calls))


class Replayer:
    """Goes on past a file that it cannot use, and says so."""

    def __init__(self, budget: int, *, save: bool, store: str | None, name: str | None) -> None:
        self._budget, self._save, self._store = budget, save, store
        self._name = None if name is None else check_name(name, "A conversation's name")
        self.left_out = Counter[str]()
        self.skipped: list[Json] = []
        self.failed = False

    def replay_all(self, paths: Sequence[str]) -> list[Run]:
        files, runs = self._files(paths), list[Run]()
        screen = console(stderr=True)
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
        )
        hidden = not screen.is_terminal
        with Progress(*columns, console=screen, transient=True, disable=hidden) as progress:
            task = progress.add_task("", total=len(files))
            for number, (file, is_named) in enumerate(files.items(), 1):
                label = one_line(shorten(Path(file).name, 30))
                progress.update(task, completed=number - 1, description=f"{label:<30}")
                try:
                    found = self._replay_file(file, lambda share: progress.advance(task, share))
                except InvalidInput as error:
                    self.failed |= is_named or not isinstance(error, NoTranscript)
                    self.skipped.append({"source": file, "reason": str(error)})
                    complain(str(error))
                    continue
                runs += found
                if hidden:
                    calls = counted(sum(len(run.result.calls) for run in found), "call")
                    print(f"[{number}/{len(files)}] {one_line(file)}: {calls}", file=sys.stderr)
        return runs

    def _files(self, paths: Sequence[str]) -> dict[str, bool]:
        """Each file, and whether it was named rather than found in a folder."""
        files: dict[str, bool] = {}
        for path in paths:
            if path in ("-", "") or not os.path.isdir(path):  # noqa: PTH112 (this never raises)
                files[path] = True
                continue
            found, others = files_under(Path(path))
            if not found:
                raise InvalidInput(f"{path} has no .json, .jsonl, .ndjson or .traj files.")
            for file in found:
                files.setdefault(str(file), False)
            self.left_out += Counter({"other file": len(others)})
        return files

    def _replay_file(self, file: str, advance: Callable[[float], None]) -> list[Run]:
        transcripts = read_transcripts(file)
        total = sum(len(transcript.messages) for transcript in transcripts)
        return [self._replay(each, lambda done: advance(done / total)) for each in transcripts]

    def _replay(self, transcript: Transcript, advance: Callable[[int], None]) -> Run:
        conversation = open(as_name(transcript.name), store=MEMORY, budget=self._budget)
        try:
            result = replay(transcript, conversation, advance)
        except BudgetTooSmall as error:
            raise InvalidInput(f"{transcript.source}: {error}") from error
        self.left_out.update(transcript.left_out)
        return Run(
            result,
            source=transcript.source,
            name=transcript.name,
            kind=transcript.kind,
            messages=len(transcript.messages),
            left_out=transcript.left_out,
            saved_as=keep(conversation, self._store, self._name) if self._save else None,
        )
