"""`turnfold replay` and `turnfold fit`: the commands that work on a file, with no store."""

from collections.abc import Mapping
from typing import Annotated

import typer

from turnfold.cli.app import AsJson, Budget, Open, Port, Results, Store, app, rules_in
from turnfold.cli.serve import open_inspector, require_inspector
from turnfold.cli.terminal import complain, print_json
from turnfold.errors import InvalidInput
from turnfold.text import counted


@app.command()
def replay(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Transcripts or folders; - is standard input."),
    ],
    budget: Annotated[
        str, typer.Option(metavar="TOKENS", help="auto, or input tokens, as in 32k.")
    ] = "auto",
    results: Results = None,
    cache_read: Annotated[
        float | None,
        typer.Option(metavar="FACTOR", help="A cached token's price. Default: the model's."),
    ] = None,
    cache_write: Annotated[
        float | None,
        typer.Option(metavar="FACTOR", help="Any other token's price. Default: the model's."),
    ] = None,
    save: Annotated[bool, typer.Option("--save", help="Keep each run as a conversation.")] = False,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="Save under this name, not the file's."),
    ] = None,
    open_: Open = False,
    port: Port = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Price recorded runs with turnfold, against what their own client did. No model is called.

    It reads message lists and request bodies, and the sessions of Claude Code, Codex, Gemini CLI,
    pi, SWE-agent and mini-swe-agent, gzipped or not.
    """
    from turnfold.cli.report import Replayer, longest_of, print_report, report_json
    from turnfold.replay.measures import Options
    from turnfold.tokens import parse_amount

    if not all(price is None or 0 <= price <= 1_000 for price in (cache_read, cache_write)):
        raise InvalidInput("A price must be a factor from 0 to 1000, as in 0.1.")
    if open_:
        require_inspector()
    tokens = None if budget.strip().lower() == "auto" else parse_amount(budget, "--budget")
    options = Options(tokens or "auto", cache_read, cache_write, rules_in(results))
    replayer = Replayer(options, save=save or open_ or name is not None, store=store, name=name)
    runs = replayer.replay_all(paths)
    tell_left_out(replayer.left_out)
    if runs and as_json:
        print_json(report_json(runs, replayer.skipped, options.budget))
    elif runs:
        print_report(runs, options.budget, store, offer=not open_)
    if runs and open_:
        open_inspector(store, longest_of(runs).saved_as or "", port)
    if replayer.failed or not runs:
        raise typer.Exit(1)


@app.command()
def fit(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="Messages or a request; - is standard input.")
    ],
    budget: Budget = "32k",
    results: Results = None,
) -> None:
    """Fit messages to a budget, and print them in their own format."""
    from turnfold.replay.transcripts import fitted, read_transcript
    from turnfold.tokens import parse_amount

    tokens = parse_amount(budget, "--budget")
    transcript = read_transcript(file)
    print_json(fitted(transcript, tokens, rules_in(results)))
    tell_left_out(transcript.left_out | {"pin": len(transcript.pins)})


def tell_left_out(left_out: Mapping[str, int]) -> None:
    if kinds := [counted(number, kind) for kind, number in left_out.items() if number]:
        complain(f"Left out: {', '.join(kinds)}.")
