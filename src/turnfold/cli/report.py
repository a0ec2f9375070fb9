"""What `turnfold replay` prints."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import NamedTuple

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from turnfold.cli.chart import Bar, chart
from turnfold.cli.replaying import Run, longest_of
from turnfold.cli.terminal import console, one_line
from turnfold.cli.views import print_ways_to_look
from turnfold.messages import Json
from turnfold.replay.measures import POLICIES, Call, figures
from turnfold.text import counted, shorten

_MOST_LOOPS = 5
_HEADINGS = ("send everything", "plain trimming", "turnfold")


class Prices(NamedTuple):
    cache_read: float
    cache_write: float


def _figures(calls: Sequence[Call], prices: Prices) -> Json:
    return figures(calls, read=prices.cache_read, write=prices.cache_write)


def report_json(runs: Sequence[Run], skipped: list[Json], budget: int, prices: Prices) -> Json:
    return {
        "budget": budget,
        "prices": prices._asdict(),
        **_figures([call for run in runs for call in run.result.calls], prices),
        "loops_seen": sum(run.result.loops_seen for run in runs),
        "wasted_calls": sum(run.result.wasted_calls for run in runs),
        "runs": [
            {
                "source": run.source,
                "kind": run.kind,
                "messages": run.messages,
                "left_out": run.left_out,
                **_figures(run.result.calls, prices),
                "tokens_by_call": {
                    policy: [call.scores[policy].tokens for call in run.result.calls]
                    for policy in POLICIES
                },
                "loops_seen": run.result.loops_seen,
                "wasted_calls": run.result.wasted_calls,
                "loops": [asdict(loop) for loop in run.result.loops],
                "saved_as": run.saved_as,
            }
            for run in runs
        ],
        "skipped": skipped,
    }


def print_report(
    runs: Sequence[Run], budget: int, prices: Prices, store: str | None, *, offer: bool
) -> None:
    out = console()
    totals = _figures([call for run in runs for call in run.result.calls], prices)
    longest = longest_of(runs)
    title = f"{longest.name} ({longest.kind})" if len(runs) == 1 else counted(len(runs), "run")
    out.print(one_line(title), style="bold")
    messages, calls = sum(run.messages for run in runs), totals["calls"]
    out.print(f"{counted(messages, 'message')}, {counted(calls, 'model call')}, budget {budget:,}")
    if calls:
        which = f" in {one_line(shorten(longest.name, 40))}, the longest run" if runs[1:] else ""
        out.print(f"\nPrompt tokens by call{which}", style="bold")
        out.print(chart(list(map(_bar, longest.result.calls)), budget, out.width))
        out.print()
        out.print(_table(totals))
        out.print()
        out.print(_footnote(totals, prices), style="dim")
        _print_loops(out, runs)
    else:
        out.print("\nThere is no reply from a model here, so there is no call to measure.")
    _print_next(out, runs, longest, store, offer)


def _bar(call: Call) -> Bar:
    ours = call.scores["turnfold"]
    return Bar(ours.tokens, call.scores["everything"].tokens, ours.folded)


def _table(totals: Json) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold", padding=(0, 1))
    table.add_column(f"All {counted(totals['calls'], 'call')}")
    for heading in _HEADINGS:
        style = "bold cyan" if heading == "turnfold" else ""
        table.add_column(heading, justify="right", style=style)

    def row(label: str, key: str, form: Callable[[float], str], group: str = "") -> None:
        found = (totals["policies"][policy] for policy in POLICIES)
        values = ((each[group] if group else each)[key] for each in found)
        table.add_row(f"  {label}", *("-" if value is None else form(value) for value in values))

    number, share = "{:,}".format, "{:.1f}%".format
    row("peak tokens", "peak_tokens", number)
    row("folds or cuts", "folds", number)
    row("cache share", "cache_share", share)
    row("input cost", "input_cost", share)
    if over := totals["calls_over_budget"]:
        table.add_row(Text(f"The {over:,} over budget", "bold"))
        row("cache share", "cache_share", share, "over_budget")
        row("input cost", "input_cost", share, "over_budget")
        row("starved calls", "starved", share, "over_budget")
        row("needed lines missing", "lines_missing", share, "over_budget")
    else:
        row("starved calls", "starved_calls", number, "over_budget")
    return table


def _footnote(totals: Json, prices: Prices) -> str:
    cost = f"A cached token costs {prices.cache_read:g}, any other {prices.cache_write:g}."
    if not totals["calls_over_budget"]:
        peak = totals["policies"]["everything"]["peak_tokens"]
        hint = f" To see folds, try --budget {peak // 2_000}k." if peak >= 4_000 else ""
        return f"{cost} The whole history fits the budget at every call.{hint}"
    return (
        f"{cost} A call is starved when its prompt lacks over a fifth of what the agent's next "
        f"action copied from earlier ({counted(totals['calls_with_needs'], 'call')} copied "
        "something). That is a proxy for task success: no model was called."
    )


def _print_loops(out: Console, runs: Sequence[Run]) -> None:
    found = [(run, loop) for run in runs for loop in run.result.loops]
    if not found:
        out.print("\nNo loops seen.")
        return
    seen = sum(run.result.loops_seen for run in runs)
    wasted = counted(sum(run.result.wasted_calls for run in runs), "tool call")
    out.print(f"\n{counted(seen, 'loop')} seen, which wasted {wasted}", style="bold")
    for run, loop in sorted(found, key=lambda pair: -pair[1].wasted_calls)[:_MOST_LOOPS]:
        where = f"{shorten(run.name, 30)}, " if runs[1:] else ""
        verb = "blocked" if loop.level == "block" else "warned"
        out.print(one_line(f"  {where}call {loop.call}: {verb}, {loop.wasted_calls:,} wasted"))
        out.print(
            Padding(one_line(shorten(loop.description, 150)), (0, 0, 0, 4), expand=False),
            style="dim",
        )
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
