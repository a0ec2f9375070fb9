"""The commands that look into a store's conversations, move them and delete them."""

import sys
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from turnfold.cli.app import AsJson, Name, Results, Store, app, rules_in
from turnfold.cli.store import Yes, confirm_erasure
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
OfUser = Annotated[str | None, typer.Option(metavar="ID", help="Only this user's.")]
OfProject = Annotated[str | None, typer.Option(metavar="ID", help="Only this project's.")]


def _existing(name: str, store: str | None) -> "Conversation":
    from turnfold.conversation.conversation import existing

    return existing(name, store)


@app.command("list")
def list_(
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="Only names that start so.")] = "",
    user: OfUser = None,
    project: OfProject = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """List a store's conversations."""
    from turnfold.cli import views
    from turnfold.conversation.conversation import conversations

    rows = []
    for name in conversations(store, prefix, user=user, project=project):
        try:
            rows.append(views.overview(_existing(name, store)))
        except NotFound:
            continue  # deleted since it was listed
    if as_json:
        print_json(rows)
    elif rows:
        views.print_overviews(rows)
    elif user is not None or project is not None:
        complain("No conversation matches.")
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
        messages = views.with_calls(conversation, stream.messages)
        if as_json:
            print_json({**overview, "history": [views.message_json(*each) for each in messages]})
        else:
            views.print_history(overview, messages)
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

    conversation = _existing(name, store)
    messages = views.with_calls(
        conversation, conversation.contexts.get_full_context(context or None)
    )
    if as_json:
        print_json([views.message_json(*each) for each in messages])
    else:
        views.print_timeline(messages)


@app.command()
def search(
    words: Annotated[list[str], typer.Argument(metavar="[NAME] QUERY...", help="Any text.")],
    everywhere: Annotated[
        bool, typer.Option("--all", help="Every conversation: no word is a NAME.")
    ] = False,
    since: Annotated[
        str | None, typer.Option(metavar="AGE|DATE", help="Only since 2d, 12h or 2026-03-01.")
    ] = None,
    user: OfUser = None,
    project: OfProject = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="The most hits to show.")] = 10,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Search what a conversation has recorded, or all have. The best hit comes first.

    A query alone, in quotes if it has several words, searches every conversation.
    """
    from turnfold.cli import views
    from turnfold.cli.store import time_of
    from turnfold.conversation import forks, retrieval
    from turnfold.conversation.inspection import Inspection
    from turnfold.store.database import connect

    start = time_of(since) if since else 0
    named = None if everywhere or len(words) == 1 else _existing(words[0], store)
    query = " ".join(words[1:] if named else words)
    if named and not since and user is None and project is None:
        hits = [(hit, Inspection(named).call_of(hit.ref)) for hit in named.search(query, limit)]
    else:
        filters = {"user": user, "project": project, "id": Inspection(named).id if named else None}
        found = retrieval.search_all(connect(store, create=False), query, limit, start, **filters)
        hits = [(hit, forks.call_of(log, seq) if seq else None) for hit, log, seq in found]
    if as_json:
        print_json([views.hit_json(*each) for each in hits])
    elif hits:
        views.print_hits(hits)
    else:
        complain("Nothing matches. Try other words.")


@app.command()
def fork(
    name: Name,
    new: Annotated[str, typer.Option("--as", metavar="NEW", help="The new conversation's name.")],
    call: Annotated[
        int | None, typer.Option(metavar="N", help="Before this model call. Default: as it is now.")
    ] = None,
    budget: Annotated[str | None, typer.Option(metavar="TOKENS", help="Another budget.")] = None,
    pin: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A further pin. May be repeated.")
    ] = None,
    results: Results = None,
    context: InContext = "main",
    store: Store = None,
) -> None:
    """Make a new conversation, as one stood before a model call.

    With other settings, its history is folded again as if they had held from the start.
    """
    from turnfold.cli import views
    from turnfold.conversation.conversation import existing_context

    old, rules = _existing(name, store), rules_in(results)
    made = old.fork(new, call, context=context, pins=pin or (), budget=budget, results=rules)
    print(one_line(f"Made '{new}', as '{name}' {f'stood before call {call}' if call else 'is'}."))
    before, after = (existing_context(each, context) for each in (old, made))
    if (budget or pin or rules) and (number := after.prompt_count):
        views.print_changes(before.prompt_at(number).explain(), after.prompt_at(number).explain())
        for text in pin or ():
            print(one_line(f"Gained the pin: {text}"))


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
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The conversation.")] = None,
    user: Annotated[
        str | None, typer.Option(metavar="ID", help="All of this user's, instead of one.")
    ] = None,
    project: Annotated[
        str | None, typer.Option(metavar="ID", help="With --user: only in this project.")
    ] = None,
    yes: Yes = False,
    store: Store = None,
) -> None:
    """Erase a conversation with all its contexts and state, or all of a user's."""
    from turnfold.conversation.conversation import delete_user

    if name is not None and user is None and project is None:
        conversation = _existing(name, store)
        confirm_erasure(f"'{name}'", yes)
        conversation.delete()
        print(f"Deleted '{name}'.")
    elif name is None and user is not None:
        confirm_erasure(f"every conversation of '{user}'", yes)
        print(f"Deleted {counted(delete_user(user, project, store=store), 'conversation')}.")
    else:
        raise InvalidInput("Give a conversation's name, or else --user.")
