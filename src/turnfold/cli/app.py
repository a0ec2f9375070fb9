"""The `turnfold` command, and the options that its subcommands share."""

from typing import Annotated, Any

import typer

import turnfold
from turnfold.errors import InvalidInput

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The conversation's name.")]
Store = Annotated[
    str | None,
    typer.Option(
        metavar="PATH|URL",
        help="The store. Default: $TURNFOLD_STORE, else .turnfold/turnfold.db.",
    ),
]
Budget = Annotated[str, typer.Option(metavar="TOKENS", help="Input tokens: 32000, 32k or 32,000.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Open = Annotated[bool, typer.Option("--open", help="Open the result in the web inspector.")]
Port = Annotated[
    int | None, typer.Option(metavar="NUMBER", min=0, max=65_535, help="The port for --open.")
]
Results = Annotated[
    list[str] | None,
    typer.Option(metavar="TOOL=RULE", help="As in get_policy=keep,browser_*=latest."),
]


def rules_in(results: list[str] | None) -> dict[str, Any] | None:
    """What `--results` says, as `open` takes it."""
    pairs = [each.rpartition("=") for given in results or () for each in given.split(",")]
    if any(not tool.strip() or rule.strip() not in ("keep", "latest") for tool, _, rule in pairs):
        raise InvalidInput("--results takes TOOL=keep or TOOL=latest, as in browser_*=latest.")
    return {tool.strip(): rule.strip() for tool, _, rule in pairs} or None


def _show_version(asked: bool) -> None:
    if asked:
        print(f"turnfold {turnfold.__version__}")
        raise typer.Exit


@app.callback()
def _turnfold(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """The context engine for LLM agents: one durable log in, a prompt that fits out."""
