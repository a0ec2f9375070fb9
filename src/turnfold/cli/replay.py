"""`turnfold replay`: working through its files, and the report that it prints."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.markup import escape
from rich.padding import Padding
from rich.progress import track
from rich.table import Table

from turnfold.cli.app import AsJson, Open, Port, Results, Store, app, argument, option, rules_in
from turnfold.cli.chart import Bar, chart
from turnfold.cli.files import tell_left_out
from turnfold.cli.serve import open_inspector, print_ways_to_look, require_inspector
from turnfold.cli.terminal import complain, console, one_line, print_json
from turnfold.conversation.transfer import keep
from turnfold.conversation.usage import dollars
from turnfold.errors import BudgetTooSmall, InvalidInput, check_name
from turnfold.messages import Json
from turnfold.replay.files import NoTranscript, files_under
from turnfold.replay.measures import POLICIES, Replay, Run, totals_of
from turnfold.replay.tariffs import Budget, Options, Terms
from turnfold.replay.transcripts import Transcript, read_transcripts
from turnfold.text import counted, shorten
from turnfold.tokens import parse_amount

_MOST_LOOPS = 5
_HEADINGS = ("its own client", "plain trimming", "turnfold")


@app.command()
def replay(
    paths: Annotated[list[str], argument("PATH...", "Files or folders; - is standard input.")],
    budget: Annotated[str, option("TOKENS", "auto, or input tokens, as in 32k.")] = "auto",
    results: Results = None,
    cache_read: Annotated[
        float | None, option("FACTOR", "A cached token's price. Default: the model's.")
    ] = None,
    cache_write: Annotated[
        float | None, option("FACTOR", "Any other token's price. Default: the model's.")
    ] = None,
    save: Annotated[bool, typer.Option("--save", help="Keep each run as a conversation.")] = False,
    name: Annotated[str | None, option("NAME", "Save under this name.", "--name")] = None,
    open_: Open = False,
    port: Port = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Price recorded runs with turnfold, against what their own client did. No model is called.

    It reads message lists and request bodies, and the sessions of Claude Code, Codex, Gemini CLI,
    pi, SWE-agent and mini-swe-agent, gzipped or not.
    """
    if not all(price is None or 0 <= price <= 1_000 for price in (cache_read, cache_write)):
        raise InvalidInput("A price must be a factor from 0 to 1000, as in 0.1.")
    if name is not None:
        check_name(name, "A conversation's name")
    if open_:
        require_inspector()
    tokens = None if budget.strip().lower() == "auto" else parse_amount(budget, "--budget")
    options = Options(tokens or "auto", cache_read, cache_write, rules_in(results))
    files, left_out = _files(paths)
    runs, skipped, failed, seen = list[Run](), [], False, set[int]()
    for number, (file, is_named) in enumerate(files.items(), 1):
        before = len(runs)
        try:
            for transcript in read_transcripts(file):
                replayed = _replayed(transcript, options, seen)
                is_kept = save or open_ or name
                saved_as = keep(replayed.conversation, store, name) if is_kept else None
                runs.append(replayed.run(saved_as))
                left_out.update(transcript.left_out)
        except InvalidInput as error:  # the other files are still measured
            failed |= is_named or not isinstance(error, NoTranscript)
            skipped.append({"source": file, "reason": str(error)})
            complain(str(error))
        else:
            calls = counted(sum(len(run.calls) for run in runs[before:]), "call")
            print(f"[{number}/{len(files)}] {one_line(file)}: {calls}", file=sys.stderr)
    tell_left_out(left_out)
    if not runs:
        raise typer.Exit(1)
    longest = max(runs, key=lambda run: len(run.calls))
    if as_json:
        each = {"runs": [run.figures for run in runs], "skipped": skipped}
        print_json({"budget": options.budget, **totals_of(runs), **each})
    else:
        _print_report(runs, longest, options.budget, store, offer=not open_)
    if open_:
        open_inspector(store, longest.figures["saved_as"], port)
    raise typer.Exit(1 if failed else 0)


def _files(paths: Sequence[str]) -> tuple[dict[str, bool], Counter[str]]:
    """Each file, with whether it was named rather than found in a folder; and what is left out."""
    files, left_out = dict[str, bool](), Counter[str]()
    for path in paths:
        if path == "-" or not os.path.isdir(path):  # noqa: PTH112 (this never raises)
            files[path] = True
            continue
        found, others = files_under(Path(path))
        if not found:
            raise InvalidInput(f"{path} has no .json, .jsonl, .ndjson or .traj files.")
        for file in found:
            files.setdefault(str(file), False)
        left_out["other file"] += len(others)
    return files, left_out


def _replayed(transcript: Transcript, options: Options, seen: set[int]) -> Replay:
    replay, screen = Replay(transcript, options, seen), console(stderr=True)
    name, hidden = escape(shorten(transcript.name, 30)), not screen.is_terminal
    try:
        for turn in track(replay.turns, name, console=screen, transient=True, disable=hidden):
            replay.take(turn)
    except BudgetTooSmall as error:
        raise InvalidInput(f"{transcript.source}: {error}") from error
    return replay


def _print_report(
    runs: Sequence[Run], longest: Run, budget: Budget, store: str | None, *, offer: bool
) -> None:
    out, totals, several = console(), totals_of(runs), len(runs) > 1
    title = counted(len(runs), "run") if several else f"{longest.name} ({longest.figures['kind']})"
    out.print(one_line(title), style="bold")
    messages = counted(sum(run.figures["messages"] for run in runs), "message")
    out.print(f"{messages}, {counted(totals['calls'], 'model call')}, budget {_typed(budget)}")
    if totals["calls"]:
        which = f" in {one_line(shorten(longest.name, 40))}, the longest run" if several else ""
        out.print(f"\nPrompt tokens by call{which}", style="bold")
        scores = [(call.scores["turnfold"], call.scores["client"]) for call in longest.calls]
        bars = [Bar(ours.tokens, theirs.tokens, ours.folded) for ours, theirs in scores]
        out.print(chart(bars, max(bar.sent for bar in bars), out.width, "its own client"))
        out.print("", _table(totals), "", sep="\n")
        out.print(_method(totals, [run.terms for run in runs]), style="dim")
        _print_loops(out, totals, runs)
    else:
        out.print("\nThere is no reply from a model here, so there is no call to measure.")
    if name := longest.figures["saved_as"]:
        print(f"\nSaved as {counted(len(runs), 'conversation') if several else repr(name)}.")
        if offer:
            print_ways_to_look(name, store)
    else:
        out.print("\nTo see every prompt in the web inspector, add --open.")
    if totals["calls"]:
        out.print(f"\n{_advice(totals, longest.terms)}")


def _typed(budget: Budget) -> str:
    return budget if isinstance(budget, str) else f"{budget:,}"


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


def _method(totals: Json, terms: Sequence[Terms]) -> str:
    said = ["These are estimates for whole sessions, replies included. No model was called."]
    if totals["reported_cost"]:
        said.append(f"The usage that was recorded comes to {dollars(totals['reported_cost'])}.")
    if unrecorded := max(each.unrecorded for each in terms):
        said.append(
            f"Each prompt carries {'up to ' if terms[1:] else ''}{unrecorded:,} tokens of system "
            "prompt and tools, which were billed but not recorded, on top of the budget."
        )
    if not all(each.is_billed for each in terms):
        said.append("Where no usage was recorded, only what the file holds is counted.")
    if any(each.start is None for each in terms):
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


def _print_loops(out: Console, totals: Json, runs: Sequence[Run]) -> None:
    found = [(run, loop) for run in runs for loop in run.figures["loops"]]
    if not found:
        out.print("\nNo loops seen.")
        return
    seen, wasted = totals["loops_seen"], counted(totals["wasted_calls"], "tool call")
    out.print(f"\n{counted(seen, 'loop')} seen, which wasted {wasted}", style="bold")
    for run, loop in sorted(found, key=lambda pair: -pair[1]["wasted_calls"])[:_MOST_LOOPS]:
        where = f"{shorten(run.name, 30)}, " if runs[1:] else ""
        verb = "blocked" if loop["level"] == "block" else "warned"
        heading = f"  {where}call {loop['call']}: {verb}, {loop['wasted_calls']:,} wasted"
        out.print(one_line(heading))
        description = one_line(shorten(loop["description"], 150))
        out.print(Padding(description, (0, 0, 0, 4), expand=False), style="dim")
    if seen > _MOST_LOOPS:
        out.print(f"  and {seen - _MOST_LOOPS:,} more; see --json", style="dim")
