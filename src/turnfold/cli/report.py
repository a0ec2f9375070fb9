"""Working through the files of `turnfold replay`, and the report that it prints."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict
from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table

from turnfold.cli.chart import Bar, chart
from turnfold.cli.terminal import complain, console, one_line
from turnfold.cli.views import print_ways_to_look
from turnfold.conversation.transfer import keep
from turnfold.conversation.usage import dollars
from turnfold.errors import BudgetTooSmall, InvalidInput, check_name
from turnfold.messages import Json
from turnfold.replay.files import NoTranscript, files_under
from turnfold.replay.measures import POLICIES, Budget, Call, Options, Replay, Terms, figures
from turnfold.replay.transcripts import Transcript, read_transcripts
from turnfold.text import counted, shorten

_MOST_LOOPS = 5
_HEADINGS = ("its own client", "plain trimming", "turnfold")


@dataclass(frozen=True, slots=True)
class Run:
    name: str
    calls: list[Call]
    terms: Terms
    facts: Json
    """Its source, kind, messages and loops, as `--json` gives them."""
    saved_as: str | None


def longest_of(runs: Sequence[Run]) -> Run:
    return max(runs, key=lambda run: len(run.calls))


class Replayer:
    """Goes on past a file that it cannot use, and says so."""

    def __init__(
        self, options: Options, *, save: bool, store: str | None, name: str | None
    ) -> None:
        self._options, self._save, self._store = options, save, store
        self._name = None if name is None else check_name(name, "A conversation's name")
        self.left_out = Counter[str]()
        self.skipped: list[Json] = []
        self.failed = False
        self._counted = set[int]()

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
                    calls = counted(sum(len(run.calls) for run in found), "call")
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
        replay = Replay(transcript, self._options)
        try:
            calls = replay.calls(self._counted, advance)
        except BudgetTooSmall as error:
            raise InvalidInput(f"{transcript.source}: {error}") from error
        self.left_out.update(transcript.left_out)
        facts = {
            "source": transcript.source,
            "kind": transcript.kind,
            "messages": len(transcript.messages),
            "left_out": transcript.left_out,
            **replay.loops(),
        }
        saved_as = keep(replay.conversation, self._store, self._name) if self._save else None
        return Run(transcript.name, calls, replay.terms, facts, saved_as)


def report_json(runs: Sequence[Run], skipped: list[Json], budget: Budget) -> Json:
    return {
        "budget": budget,
        **figures([call for run in runs for call in run.calls]),
        **{key: sum(run.facts[key] for run in runs) for key in ("loops_seen", "wasted_calls")},
        "runs": [
            {
                **run.facts,
                "model": run.terms.model,
                "cache": asdict(run.terms.cache),
                "unrecorded_tokens": run.terms.unrecorded,
                **figures(run.calls),
                "tokens_by_call": {
                    policy: [call.scores[policy].tokens for call in run.calls]
                    for policy in POLICIES
                },
                "saved_as": run.saved_as,
            }
            for run in runs
        ],
        "skipped": skipped,
    }


def print_report(runs: Sequence[Run], budget: Budget, store: str | None, *, offer: bool) -> None:
    out, longest = console(), longest_of(runs)
    totals = figures([call for run in runs for call in run.calls])
    title = counted(len(runs), "run") if runs[1:] else f"{longest.name} ({longest.facts['kind']})"
    out.print(one_line(title), style="bold")
    messages = counted(sum(run.facts["messages"] for run in runs), "message")
    out.print(f"{messages}, {counted(totals['calls'], 'model call')}, budget {_typed(budget)}")
    if totals["calls"]:
        which = f" in {one_line(shorten(longest.name, 40))}, the longest run" if runs[1:] else ""
        out.print(f"\nPrompt tokens by call{which}", style="bold")
        bars = list(map(_bar, longest.calls))
        out.print(chart(bars, max(bar.sent for bar in bars), out.width, "its own client"))
        out.print("", _table(totals), "", sep="\n")
        out.print(_method(totals, runs), style="dim")
        _print_loops(out, runs)
    else:
        out.print("\nThere is no reply from a model here, so there is no call to measure.")
    _print_next(out, runs, longest, store, offer)
    if totals["calls"]:
        out.print(f"\n{_advice(totals, longest.terms)}")


def _typed(budget: Budget) -> str:
    return budget if isinstance(budget, str) else f"{budget:,}"


def _bar(call: Call) -> Bar:
    ours = call.scores["turnfold"]
    return Bar(ours.tokens, call.scores["client"].tokens, ours.folded)


def _table(totals: Json) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold", padding=(0, 1))
    table.add_column(f"All {counted(totals['calls'], 'call')}")
    for heading in _HEADINGS:
        style = "bold cyan" if heading == "turnfold" else ""
        table.add_column(heading, justify="right", style=style)

    def row(label: str, key: str, form: Callable[[float], str], unknown: str = "-") -> None:
        values = (totals["policies"][policy][key] for policy in POLICIES)
        table.add_row(f"  {label}", *(unknown if each is None else form(each) for each in values))

    number, share = "{:,}".format, "{:.1f}%".format
    row("bill", "bill", share)
    row("at list prices", "cost", dollars, "unknown")
    row("peak tokens", "peak_tokens", number)
    row("folds or cuts", "folds", number)
    row("cache share", "cache_share", share)
    row("starved calls", "starved", share)
    row("needed lines missing", "lines_missing", share)
    return table


def _method(totals: Json, runs: Sequence[Run]) -> str:
    said = ["These are estimates for whole sessions, replies included. No model was called."]
    if totals["reported_cost"]:
        said.append(f"The usage that was recorded comes to {dollars(totals['reported_cost'])}.")
    if unrecorded := max(run.terms.unrecorded for run in runs):
        said.append(
            f"Each prompt carries {'up to ' if runs[1:] else ''}{unrecorded:,} tokens of system "
            "prompt and tools, which were billed but not recorded, on top of the budget."
        )
    if not all(run.terms.is_billed for run in runs):
        said.append("Where no usage was recorded, only what the file holds is counted.")
    if any(run.terms.start is None for run in runs):
        said.append("Where no times were recorded, the cache is taken never to expire.")
    needy = counted(totals["calls_with_needs"], "call")
    said.append(
        "A call is starved, and charged for one more, when its prompt lacks over a fifth of what "
        f"the agent's next action copied from earlier ({needy} copied something). "
        "That is a proxy for task success."
    )
    return " ".join(said)


def _advice(totals: Json, terms: Terms) -> str:
    lines = [f"{'Budget':<9}{'bill':>7}{'starved':>9}"]
    for each in totals["budgets"]:
        starved = each["starved"] or 0.0
        lines.append(f"  {_typed(each['budget']):<7}{each['bill']:>6}%{starved:>8}%")
    if (best := totals["best"]) is None:
        return "\n".join([*lines, "None of these would have saved money without starving calls."])
    setting = f"Best: --budget {best if best == 'auto' else f'{best / 1_000:g}k'}"
    if best != "auto" and (terms.unrecorded or terms.scale != 1):
        whole = (best * terms.scale + terms.unrecorded) / 1_000
        setting += f". With all that the model counts, that is {whole:.0f}k for wrap or serve"
    return "\n".join([*lines, f"{setting}."])


def _print_loops(out: Console, runs: Sequence[Run]) -> None:
    found = [(run, loop) for run in runs for loop in run.facts["loops"]]
    if not found:
        out.print("\nNo loops seen.")
        return
    seen = sum(run.facts["loops_seen"] for run in runs)
    wasted = counted(sum(run.facts["wasted_calls"] for run in runs), "tool call")
    out.print(f"\n{counted(seen, 'loop')} seen, which wasted {wasted}", style="bold")
    for run, loop in sorted(found, key=lambda pair: -pair[1]["wasted_calls"])[:_MOST_LOOPS]:
        where = f"{shorten(run.name, 30)}, " if runs[1:] else ""
        verb = "blocked" if loop["level"] == "block" else "warned"
        out.print(
            one_line(f"  {where}call {loop['call']}: {verb}, {loop['wasted_calls']:,} wasted")
        )
        description = one_line(shorten(loop["description"], 150))
        out.print(Padding(description, (0, 0, 0, 4), expand=False), style="dim")
    if seen > _MOST_LOOPS:
        out.print(f"  and {seen - _MOST_LOOPS:,} more; see --json", style="dim")


def _print_next(
    out: Console, runs: Sequence[Run], longest: Run, store: str | None, offer: bool
) -> None:
    if longest.saved_as is None:
        out.print("\nTo see every prompt in the web inspector, add --open.")
        return
    saved = f"'{longest.saved_as}'" if len(runs) == 1 else counted(len(runs), "conversation")
    out.print(f"\nSaved as {saved}.", soft_wrap=True)
    if offer:
        print_ways_to_look(longest.saved_as, store)
