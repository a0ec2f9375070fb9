"""The commands that read or write a file of messages: `fit`, `export` and `import`."""

import gzip
import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from turnfold.cli.app import Api, AsJson, Name, Results, Store, app, argument, option, rules_in
from turnfold.cli.conversations import overview
from turnfold.cli.plan import write_state
from turnfold.cli.terminal import complain, one_line, print_json
from turnfold.conversation.conversation import existing
from turnfold.errors import InvalidInput
from turnfold.replay.exports import export_lines
from turnfold.replay.transcripts import fitted, import_file, read_transcript, whole
from turnfold.text import counted
from turnfold.tokens import parse_amount


@app.command()
def fit(
    file: Annotated[str, argument("FILE", "Messages or a request; - is standard input.")],
    budget: Annotated[str, option("TOKENS", "Input tokens: 32000, 32k or 32,000.")] = "32k",
    results: Results = None,
) -> None:
    """Fit messages to a budget, and print them in their own format."""
    tokens = parse_amount(budget, "--budget")
    transcript = read_transcript(file)
    print_json(fitted(transcript, tokens, rules_in(results)))
    tell_left_out(transcript.left_out | {"pin": len(transcript.pins)})


@app.command()
def export(
    name: Name,
    output: Annotated[
        Path | None, option("FILE", "A new file; .gz is compressed.", "--output", "-o")
    ] = None,
    format: Annotated[Api | None, typer.Option(help="Only the messages, as this request.")] = None,
    state: Annotated[Path | None, option("DIR", "Only the plan and loops, as files there.")] = None,
    store: Store = None,
) -> None:
    """Write a conversation's whole log as JSON Lines, for import."""
    if state and (output or format):
        raise InvalidInput("--state writes its own files, so it takes no --output or --format.")
    conversation = existing(name, store)
    if state:
        write_state(conversation, state)
    elif format:
        _write([json.dumps(whole(conversation.messages, format), indent=2)], output)
    else:
        _write(export_lines(conversation), output)


def _write(lines: Iterable[str], path: Path | None) -> None:
    if path is None or str(path) == "-":
        sys.stdout.writelines(f"{line}\n" for line in lines)
        return
    try:
        # As private as the store that it came from.
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise InvalidInput(f"{path} cannot be made: {error.strerror}. Name a new file.") from error
    try:
        with os.fdopen(descriptor, "wb") as file:
            target: Any = gzip.GzipFile("", "wb", fileobj=file) if path.suffix == ".gz" else file
            with target:
                target.writelines(f"{line}\n".encode() for line in lines)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


@app.command("import")
def import_(
    file: Annotated[str, argument("FILE", "An export or a transcript; - is standard input.")],
    name: Annotated[
        str | None, option("NAME", "Default: the export's name, or the file's.", "--name")
    ] = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Add an export or a transcript to the store. It never overwrites."""
    imported, left_out = import_file(file, store, name)
    tell_left_out(left_out)
    rows = list(map(overview, imported))
    if as_json:
        print_json(rows)
    else:
        for row in rows:
            print(f"Imported '{one_line(row['name'])}': {counted(row['messages'], 'message')}.")


def tell_left_out(left_out: Mapping[str, int]) -> None:
    if kinds := [counted(number, kind) for kind, number in left_out.items() if number]:
        complain(f"Left out: {', '.join(kinds)}.")
