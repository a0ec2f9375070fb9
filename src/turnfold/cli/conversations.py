"""The commands that look into a store's conversations, move them and delete them."""

import sys
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from turnfold.cli.app import AsJson, Name, Store, app
from turnfold.cli.terminal import complain, one_line, print_json, printable
from turnfold.errors import InvalidInput, NotFound
from turnfold.text import counted

if TYPE_CHECKING:
    from turnfold import Conversation


class Shape(StrEnum):
    openai = "openai"
    responses = "responses"
    anthropic = "anthropic"
    gemini = "gemini"


InContext = Annotated[str, typer.Option(metavar="NAME", help="The context to read.")]


def _existing(name: str, store: str | None) -> "Conversation":
    from turnfold.conversation.conversation import existing

    return existing(name, store)


@app.command("list")
def list_(
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="Only names that start so.")] = "",
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """List a store's conversations."""
    from turnfold.cli import views
    from turnfold.conversation.conversation import conversations

    rows = []
    for name in conversations(store, prefix):
        try:
            rows.append(views.overview(_existing(name, store)))
        except NotFound:
            continue  # deleted since it was listed
    if as_json:
        print_json(rows)
    elif rows:
        views.print_overviews(rows)
    elif prefix:
        complain(f"No conversation's name starts with '{prefix}'.")
    else:
        complain("There are no conversations yet. To make one, try: turnfold demo --save")


@app.command()
def show(
    name: Name,
    call: Annotated[
        int | None, typer.Option(metavar="N", help="The prompt of that model call, from 1.")
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="What became of each message, and why.")
    ] = False,
    format: Annotated[
        Shape | None, typer.Option(help="Print the prompt as that provider's request.")
    ] = None,
    context: InContext = "main",
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show a conversation, or what the model saw at one call.

    Without --call, --explain and --format are about the latest call.
    """
    from turnfold.cli import views
    from turnfold.conversation.conversation import existing_context

    if explain and format:
        raise InvalidInput("Give --explain or --format, not both.")
    conversation = _existing(name, store)
    stream = existing_context(conversation, context)
    if call is None and not explain and not format:
        overview = views.overview(conversation, context)
        if as_json:
            print_json({**overview, "history": list(map(views.message_json, stream.messages))})
        else:
            views.print_history(overview, stream.messages)
        return
    prompt = stream.prompt_at(max(1, stream.prompt_count) if call is None else call)
    if explain and as_json:
        print_json(views.explanation_json(prompt.explain()))
    elif explain:
        views.print_explanation(prompt.explain())
    elif format or as_json:
        print_json(prompt.request((format or Shape.openai).value))
    else:
        views.print_prompt(prompt.explain())


@app.command()
def timeline(
    name: Name,
    context: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this context. May be repeated.")
    ] = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show the messages of all contexts in time order."""
    from turnfold.cli import views

    messages = _existing(name, store).contexts.get_full_context(context or None)
    if as_json:
        print_json(list(map(views.message_json, messages)))
    else:
        views.print_timeline(messages)


@app.command()
def search(
    name: Name,
    query: Annotated[list[str], typer.Argument(metavar="QUERY...", help="Any text.")],
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="The most hits to show.")] = 10,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Search everything that a conversation has recorded. The best hit comes first."""
    from msgspec.structs import asdict

    from turnfold.cli import views

    hits = _existing(name, store).search(" ".join(query), limit)
    if as_json:
        print_json([asdict(hit) for hit in hits])
    elif hits:
        views.print_hits(hits)
    else:
        complain("Nothing matches. Try other words.")


@app.command()
def recall(
    name: Name,
    ref: Annotated[str, typer.Argument(metavar="REF", help="As search and show give it.")],
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Print the whole text behind a ref."""
    text = _existing(name, store).recall(ref)
    if as_json:
        print_json({"ref": ref, "text": text})
    else:
        print(printable(text))


@app.command()
def export(
    name: Name,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="A new file; .gz is compressed."),
    ] = None,
    format: Annotated[
        Shape | None, typer.Option(help="Only the messages, as that provider's request.")
    ] = None,
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Only the plan and loops, as files there.")
    ] = None,
    store: Store = None,
) -> None:
    """Write a conversation's whole log as JSON Lines, for import."""
    import json

    from turnfold.replay.exports import export_lines
    from turnfold.replay.transcripts import whole

    if state and (output or format):
        raise InvalidInput("--state writes its own files, so it takes no --output or --format.")
    conversation = _existing(name, store)
    if state:
        from turnfold.cli.plan import write_state

        write_state(conversation, state)
    elif format:
        _write([json.dumps(whole(conversation.messages, format.value), indent=2)], output)
    else:
        _write(export_lines(conversation), output)


def _write(lines: Iterable[str], path: Path | None) -> None:
    import gzip
    import os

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
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="An export or a transcript; - is standard input.")
    ],
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="Default: the export's name, or the file's."),
    ] = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Add an export or a transcript to the store. It never overwrites."""
    from turnfold.cli import views
    from turnfold.cli.transcripts import tell_left_out
    from turnfold.replay.transcripts import import_file

    imported, left_out = import_file(file, store, name)
    tell_left_out(left_out)
    rows = [views.overview(conversation) for conversation in imported]
    if as_json:
        print_json(rows)
    else:
        for row in rows:
            print(f"Imported '{one_line(row['name'])}': {counted(row['messages'], 'message')}.")


@app.command()
def delete(
    name: Name,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="At a terminal, do not ask.")] = False,
    store: Store = None,
) -> None:
    """Erase a conversation, with all its contexts and state."""
    conversation = _existing(name, store)
    asks = not yes and sys.stdin is not None and sys.stdin.isatty()
    if asks and not typer.confirm(f"Erase '{name}' for good?", err=True):
        raise InvalidInput("Nothing was deleted.")
    conversation.delete()
    print(f"Deleted '{name}'.")
