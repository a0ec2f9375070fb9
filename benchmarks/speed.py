"""turnfold's speed and size beside its peers'. docs/benchmarks.md gives the method.

A whole run rewrites that page's table and chart. With --quick or --only, it only prints.
"""

import argparse
import multiprocessing
import os
import platform
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from importlib.metadata import version
from itertools import count
from pathlib import Path
from statistics import median

from benchmarks import speed_probes as probes
from benchmarks.speed_chart import Series, chart
from benchmarks.speed_contenders import (
    Agents,
    Contender,
    Floor,
    LangGraph,
    Turnfold,
    TurnfoldChat,
    TurnfoldUnflushed,
)

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
START, END = "<!-- speed:start -->", "<!-- speed:end -->"
SECTIONS = ("step", "reopen", "memory", "search", "disk", "start")
KINDS = (Turnfold, Agents, LangGraph, Floor)
COLUMNS = (Turnfold, TurnfoldUnflushed, *KINDS[1:])
SMALL, LARGE = 8_000, 32_000
Kind = type[Contender]


class Bench:
    def __init__(self, folder: Path, *, quick: bool, runs: list[Path]) -> None:
        self.folder, self.quick, self.runs = folder, quick, runs
        self.sizes = (100,) if quick else (100, 1_000, 10_000, 100_000)
        self.long = self.sizes[-1] if quick else 10_000
        self.repeats, self.kept_steps = (1, 20) if quick else (3, 200)
        self.rows: dict[str, dict[Kind, str]] = defaultdict(dict)
        self.panels: dict[str, Series] = defaultdict(lambda: defaultdict(dict))
        self._filled: dict[tuple[Kind, int], tuple[str, float]] = {}
        self._stepped: dict[tuple[Kind, int, int], tuple[str, probes.Took, float]] = {}
        self._kept: dict[Kind, float] = {}
        self._numbers = count()
        self._unused_steps = count(10**6, 100)

    def prepare(self) -> None:
        """Do all that is not timed now, two at a time, to shorten a whole run."""
        cases = [(kind, size) for size in reversed(self.sizes) for kind in _at(size)]
        with ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(self.filled, *case) for case in cases]
            jobs.append(pool.submit(self.kept))
        for job in jobs:
            job.result()

    def step(self) -> None:
        for budget in (SMALL, LARGE):
            for size in self.sizes:
                for kind in COLUMNS if size == self.long else _at(size):
                    _, took, _ = self.stepped(kind, size, budget)
                    self.rows[f"A step at {size:,} steps, {budget // 1000}k"][kind] = _times(took)
                    if kind is not TurnfoldUnflushed:
                        self.panels[f"Budget of {budget:,} tokens"][kind.label][size] = took.cpu
        for size in self.sizes[1:3] or self.sizes:
            took = self.stepped(TurnfoldChat, size, LARGE)[1]
            self.rows[f"A chat turn at {size:,} turns, 32k"][Turnfold] = _times(took)

    def reopen(self) -> None:
        loads = defaultdict(list)
        for size in self.sizes:
            for kind in (Turnfold, Agents, LangGraph) if size == self.long else (Turnfold,):
                path = self.stepped(kind, size, LARGE)[0]
                tries = [
                    apart(probes.reopen, kind, path, LARGE, next(self._unused_steps))
                    for _ in range(self.repeats)
                ]
                loads[kind] += [load for load, _ in tries]
                took = probes.middle([took for _, took in tries])
                self.rows[f"Reopen and build a prompt at {size:,} steps"][kind] = _times(took)
        for kind, times in loads.items():
            self.rows["Load the tokenizer, once a process"][kind] = _times(probes.middle(times))

    def memory(self) -> None:
        for size in self.sizes[-3:]:
            for kind in _at(size):
                used = self.stepped(kind, size, LARGE)[2]
                self.rows[f"Memory, resumed at {size:,} steps"][kind] = f"{used:,.0f} MB"
        for size in self.sizes[-3:]:
            used = self.filled(Turnfold, size)[1]
            self.rows[f"Memory, having appended {size:,} steps"][Turnfold] = f"{used:,.0f} MB"

    def search(self) -> None:
        path = self.stepped(Turnfold, self.long, LARGE)[0]
        first, later = apart(probes.search, path, LARGE, next(self._unused_steps))
        self.rows[f"First search at {self.long:,} steps"][Turnfold] = _times(first)
        self.rows["A later search"][Turnfold] = _times(later)

    def disk(self) -> None:
        material = f"{len(self.runs):,} recorded runs" if self.runs else f"{self.kept_steps} steps"
        for kind, ratio in self.kept().items():
            self.rows[f"Disk over raw JSON, {material}"][kind] = f"{ratio:.2f}×"

    def start(self) -> None:
        for kind in KINDS:
            opening = f"import sys\npath = sys.argv[1]\n{kind.imports}\n{kind.opens}"
            self.rows["Start Python and import"][kind] = self._launch(kind.imports)
            self.rows["Start, import and open a new store"][kind] = self._launch(opening)
        asking = "from turnfold.cli import main\nmain(['--help'])"
        self.rows["`turnfold --help`"][Turnfold] = self._launch(asking)

    def filled(self, kind: Kind, size: int) -> tuple[str, float]:
        """A store that lacks only its warm-up steps, and the memory of the process that made it."""
        kind = Turnfold if kind is TurnfoldUnflushed else kind
        if (kind, size) not in self._filled:
            path = self._new_path()
            used = apart(probes.fill, kind, path, size - self._counts(kind)[0])
            self._filled[kind, size] = path, used
        return self._filled[kind, size]

    def stepped(self, kind: Kind, size: int, budget: int) -> tuple[str, probes.Took, float]:
        """A copy of that store after the timed steps, their mean, and the memory in use."""
        if (kind, size, budget) not in self._stepped:
            print(f"  {kind.label}, {size:,} steps, {budget:,} tokens", file=sys.stderr)
            path = self._new_path()
            shutil.copy(_settled(self.filled(kind, size)[0]), path)
            with Path(path).open("r+b") as copy:
                os.fsync(copy.fileno())  # or the first timed checkpoint would pay for the copy
            warm_up, timed = self._counts(kind)
            spans = range(size - warm_up, size), range(size, size + timed)
            took, used = apart(probes.take_steps, kind, path, budget, *spans)
            self._stepped[kind, size, budget] = path, took, used
        return self._stepped[kind, size, budget]

    def kept(self) -> dict[Kind, float]:
        """Each store's size over that of the JSON that it was given."""
        probe = probes.keep_runs if self.runs else probes.keep_steps
        for kind in (Turnfold, Agents) if self.runs else KINDS:
            if kind not in self._kept:
                path = self._new_path()
                raw = apart(probe, kind, path, LARGE, self.runs or self.kept_steps)
                self._kept[kind] = _settled(path).stat().st_size / raw
        return self._kept

    def table(self) -> str:
        lines = [["", *(kind.label for kind in COLUMNS)], ["---", *["--:"] * len(COLUMNS)]]
        lines += [[name, *(row.get(k, "") for k in COLUMNS)] for name, row in self.rows.items()]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def _new_path(self) -> str:
        return str(self.folder / f"{next(self._numbers)}.db")

    def _counts(self, kind: Kind) -> tuple[int, int]:
        most = 30 if self.quick else sys.maxsize
        return min(kind.warm_up, most), min(kind.timed, most)

    def _launch(self, code: str) -> str:
        def once() -> float:
            start = time.perf_counter()
            command = [sys.executable, "-c", code, self._new_path()]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            return time.perf_counter() - start

        return f"{median(once() for _ in range(self.repeats)):.2f} s"


def apart(probe: Callable, *arguments: object):
    """Run it in a fresh process, so that no import, cache or garbage of another's is there."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(probe, *arguments).result()


def _at(size: int) -> list[Kind]:
    return [kind for kind in KINDS if size <= kind.largest]


def _settled(path: str) -> Path:
    """The store, with its write-ahead log moved into the file."""
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return Path(path)


def _times(took: probes.Took) -> str:
    return " / ".join(f"{ms:,.{(ms < 100) + (ms < 10)}f}" for ms in took) + " ms"


def _setting(folder: Path) -> str:
    with closing(sqlite3.connect(folder / "defaults.db")) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("CREATE TABLE t (x)")
        (level,) = connection.execute("PRAGMA synchronous").fetchone()
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    packages = ("turnfold", "openai-agents", "langgraph", "langgraph-checkpoint-sqlite")
    return (
        f"Times in pairs are CPU / wall. Measured on {next(models, platform.machine())} with "
        f"{os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}, "
        f"{', '.join(f'{name} {version(name)}' for name in packages)} and SQLite "
        f"{sqlite3.sqlite_version}, which gives the peers "
        f"`synchronous={('OFF', 'NORMAL', 'FULL', 'EXTRA')[level]}`."
    )


def publish(page: Path, report: str, drawing: str) -> None:
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    _, found, after = rest.partition(END)
    if not found:
        sys.exit(f"{page} needs the lines {START} and {END}, to hold the table.")
    page.with_name("speed.svg").write_text(drawing, encoding="utf-8")
    image = "![The time of a step as a conversation grows](speed.svg)"
    page.write_text(f"{before}{START}\n{image}\n\n{report}\n{END}{after}", encoding="utf-8")


def _transcripts(paths: list[Path]) -> list[Path]:
    """Read now, so that a bad file stops the run at its start."""
    from turnfold import TurnfoldError
    from turnfold.replay.files import files_under
    from turnfold.replay.transcripts import read_transcript

    try:
        files = [f for path in paths for f in (files_under(path)[0] if path.is_dir() else [path])]
        for file in files:
            read_transcript(file)
    except TurnfoldError as error:
        sys.exit(str(error))
    return files or sys.exit("--runs found no transcripts.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it works")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, help="measure only these")
    parser.add_argument(
        "--runs", nargs="+", type=Path, metavar="PATH", help="transcripts for the disk row"
    )
    options = parser.parse_args()
    runs = _transcripts(options.runs) if options.runs else []
    with tempfile.TemporaryDirectory(prefix="turnfold-speed-") as folder:
        bench = Bench(Path(folder), quick=options.quick, runs=runs)
        if not options.only:
            print("Filling the stores", file=sys.stderr)
            bench.prepare()
        for section in options.only or SECTIONS:
            print(f"Measuring: {section}", file=sys.stderr)
            getattr(bench, section)()
        report = f"{bench.table()}\n\n{_setting(Path(folder))}"
    print(report)
    if not options.quick and not options.only:
        publish(PAGE, report, chart(bench.panels))


if __name__ == "__main__":
    main()
