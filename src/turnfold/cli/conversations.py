"""The commands that look into a store's conversations, and `fork`."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Annotated

import typer
from msgspec.structs import asdict

from turnfold.cli.app import (
    Api,
    AsJson,
    Name,
    Prefix,
    Results,
    Since,
    Store,
    app,
    argument,
    option,
    rules_in,
    time_of,
)
from turnfold.cli.terminal import complain, one_line, print_json, print_table, printable
from turnfold.conversation import forks, retrieval
from turnfold.conversation.conversation import (
    Conversation,
    conversations,
    existing,
    existing_context,
)
from turnfold.conversation.explanation import Explanation
from turnfold.conversation.inspection import Inspection
from turnfold.errors import InvalidInput, NotFound
from turnfold.messages import Json, Message
from turnfold.store.database import connect
from turnfold.text import counted, shorten

_COLOURS = {"system": "magenta", "user": "green", "assistant": "cyan", "tool": "yellow"}
_LONGEST_LINE = 1_000
_MOST_CHANGES = 10
_HOW_MUCH = {"folded": 0, "excerpted": 1, "clipped": 2, "kept": 3}
_DAY_AND_TIME = "%Y-%m-%d %H:%M:%S"

InContext = Annotated[str, option("NAME", "The context to read.")]
OfUser = Annotated[str | None, option("ID", "Only this user's.")]
OfProject = Annotated[str | None, option("ID", "Only this project's.")]


@app.command("list")
def list_(
    prefix: Prefix = "",
    user: OfUser = None,
    project: OfProject = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """List a store's conversations."""
    rows = []
    for name in conversations(store, prefix, user=user, project=project):
        with suppress(NotFound):  # deleted since it was listed
            rows.append(overview(existing(name, store)))
    if as_json:
        print_json(rows)
    elif rows:
        whose = [name for name in ("user", "project") if any(row[name] for row in rows)]
        columns = ("name", *whose, "messages", "calls", "folds")
        cells = [(*(row[name] for name in columns), _local(row["updated"])) for row in rows]
        print_table((*columns, "updated"), cells)
    elif prefix or user is not None or project is not None:
        complain("No conversation matches.")
    else:
        complain("There are no conversations yet. To make one, try: turnfold demo --save")


def overview(conversation: Conversation, context: str = "main") -> Json:
    seen = Inspection(conversation)
    sent = seen.totals()[context]
    return {
        "name": conversation.name,
        "user": conversation.user_id,
        "project": conversation.project,
        "messages": len(conversation.contexts.get_context(context).messages),
        "calls": sent.count,
        "folds": sent.folds,
        "budget": conversation.budget,
        "updated": seen.updated(),
    }


@app.command()
def show(
    name: Name,
    call: Annotated[int | None, option("N", "The prompt of that model call, from 1.")] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Why each message is in or out.")
    ] = False,
    format: Annotated[Api | None, typer.Option(help="Print the prompt as this request.")] = None,
    context: InContext = "main",
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show a conversation, or what the model saw at one call.

    Without --call, --explain and --format are about the latest call.
    """
    if explain and format:
        raise InvalidInput("Give --explain or --format, not both.")
    conversation = existing(name, store)
    stream = existing_context(conversation, context)
    if call is None and not explain and not format:
        messages = _with_calls(conversation, stream.messages)
        _print_history(overview(conversation, context), messages, as_json)
        return
    prompt = stream.prompt_at(max(1, stream.prompt_count) if call is None else call)
    if explain and as_json:
        print_json(prompt.explain())
    elif explain:
        _print_explanation(prompt.explain())
    elif format or as_json:
        print_json(prompt.request(format or "openai"))
    else:
        _print_prompt(prompt.explain())


def _print_history(row: Json, messages: list[tuple[Message, int | None]], as_json: bool) -> None:
    if as_json:
        print_json({**row, "history": [_message_json(*each) for each in messages]})
        return
    counts = (counted(row[f"{noun}s"], noun) for noun in ("message", "call", "fold"))
    typer.secho(f"{row['name']}: {', '.join(counts)}, budget {row['budget']:,}", bold=True)
    for message, call in messages:
        error = "error" if message.is_error else ""
        facts = [message.ref, _call(call), _local(message.timestamp), error]
        _print_block(message.role, facts, message.text)


def _print_prompt(prompt: Explanation) -> None:
    _print_heading(prompt)
    for block in prompt.blocks:
        kind = "" if block.kind in ("message", "system") else block.kind
        facts = [kind, block.ref, counted(block.tokens, "token"), "cached" if block.cached else ""]
        _print_block(block.role, facts, block.text)


def _print_explanation(prompt: Explanation) -> None:
    _print_heading(prompt)
    outcomes = list(prompt.messages)
    fates = Counter(outcome.fate for outcome in outcomes)
    summary = ", ".join(f"{count:,} {fate}" for fate, count in fates.items())
    print(f"Of {counted(len(outcomes), 'message')}: {summary or 'none'}.")
    for block in prompt.blocks:
        if block.note and not block.ref:
            print(printable(block.note))
    print()
    cells = [(m.ref, m.role, m.tokens, m.fate, m.reason) for m in outcomes]
    print_table(("ref", "role", "tokens", "fate", "why"), cells)


def _print_heading(prompt: Explanation) -> None:
    parts = [f"{prompt.tokens:,} of {prompt.budget:,} tokens", f"{prompt.cached_tokens:,} cached"]
    if prompt.tools_tokens:
        parts.append(f"{prompt.tools_tokens:,} for tools")
    typer.secho(f"Call {prompt.number}: {', '.join(parts)}", bold=True)
    if prompt.fold_reason:
        print(printable(f"Folded: {prompt.fold_reason}."))


def _print_block(role: str, facts: Iterable[str], text: str) -> None:
    """The text is indented, so that it cannot pass for a heading."""
    typer.secho(f"\n{' · '.join(filter(None, (role, *facts)))}", fg=_COLOURS[role], bold=True)
    print("  " + printable(text).replace("\n", "\n  "))


@app.command()
def timeline(
    name: Name,
    context: Annotated[list[str] | None, option("NAME", "Only this one. May be repeated.")] = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show the messages of all contexts in time order."""
    conversation = existing(name, store)
    messages = _with_calls(conversation, conversation.contexts.get_full_context(context or None))
    if as_json:
        print_json([_message_json(*each) for each in messages])
        return
    days = {_local(message.timestamp, "%Y-%m-%d") for message, _ in messages}
    when, pattern = (days.pop(), "%H:%M:%S") if len(days) == 1 else ("time", _DAY_AND_TIME)
    cells = []
    for message, call in messages:
        role = f"{message.role}!" if message.is_error else message.role
        place = _local(message.timestamp, pattern), message.context, message.ref, str(call or "")
        cells.append((*place, role, shorten(message.text, _LONGEST_LINE)))
    print_table((when, "context", "ref", "call", "role", "text"), cells, clips=True)


@app.command()
def search(
    words: Annotated[list[str], argument("[NAME] QUERY...", "Any text.")],
    everywhere: Annotated[bool, typer.Option("--all", help="Search all: give no NAME.")] = False,
    since: Since = None,
    user: OfUser = None,
    project: OfProject = None,
    limit: Annotated[int, option("N", "The most hits to show.", min=1, max=10**9)] = 10,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Search what a conversation has recorded, or all have. The best hit comes first.

    A query alone, in quotes if it has several words, searches every conversation.
    """
    start = time_of(since)
    named = None if everywhere or len(words) == 1 else existing(words[0], store)
    query = " ".join(words[1:] if named else words)
    if named and not since and user is None and project is None:
        hits = [(hit, Inspection(named).call_of(hit.ref)) for hit in named.search(query, limit)]
    else:
        filters = {"user": user, "project": project, "id": Inspection(named).id if named else None}
        found = retrieval.search_all(connect(store, create=False), query, limit, start, **filters)
        hits = [(hit, forks.call_of(log, seq) if seq else None) for hit, log, seq in found]
    if as_json:
        print_json([asdict(hit) | {"call": call} for hit, call in hits])
        return
    if not hits:
        complain("Nothing matches. Try other words.")
    for hit, call in hits:
        context = "" if hit.context == "main" else hit.context
        facts = (hit.conversation, hit.ref, hit.role, context, _call(call), f"line {hit.line}")
        more = (_local(hit.time), hit.source, "taken back" if hit.taken_back else "")
        typer.secho(printable(" · ".join(filter(None, facts + more))), fg=_COLOURS.get(hit.role))
        print(f"  {printable(hit.snippet)}")


@app.command()
def recall(
    name: Name,
    ref: Annotated[str, argument("REF", "As search and show give it.")],
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Print the whole text behind a ref."""
    text = existing(name, store).recall(ref)
    if as_json:
        print_json({"ref": ref, "text": text})
    else:
        print(printable(text))


@app.command()
def fork(
    name: Name,
    new: Annotated[str, option("NEW", "The new conversation's name.", "--as")],
    call: Annotated[int | None, option("N", "Before this model call. Default: now.")] = None,
    budget: Annotated[str | None, option("TOKENS", "Another budget.")] = None,
    pin: Annotated[list[str] | None, option("TEXT", "A further pin. May be repeated.")] = None,
    results: Results = None,
    context: InContext = "main",
    store: Store = None,
) -> None:
    """Make a new conversation, as one stood before a model call.

    With other settings, its history is folded again as if they had held from the start.
    """
    old, rules = existing(name, store), rules_in(results)
    made = old.fork(new, call, context=context, pins=pin or (), budget=budget, results=rules)
    print(one_line(f"Made '{new}', as '{name}' {f'stood before call {call}' if call else 'is'}."))
    before, after = (existing_context(each, context) for each in (old, made))
    if (budget or pin or rules) and (number := after.prompt_count):
        _print_changes(before.prompt_at(number).explain(), after.prompt_at(number).explain())
        for text in pin or ():
            print(one_line(f"Gained the pin: {text}"))


def _print_changes(old: Explanation, new: Explanation) -> None:
    """What a call's prompt gained and lost in a fork. Refs are the fork's."""
    print(f"Call {new.number} now has {new.tokens:,} tokens, and had {old.tokens:,}.")
    # Both have the same messages, but for a system prompt, which comes first.
    pairs = list(zip(reversed(old.messages), reversed(new.messages), strict=False))[::-1]
    for verb, sign in (("Gained", 1), ("Lost", -1)):
        changes = [
            (now.ref, now.role, was.fate, now.fate, now.opening)
            for was, now in pairs
            if sign * (_HOW_MUCH[now.fate] - _HOW_MUCH[was.fate]) > 0
        ]
        some = f" The newest {_MOST_CHANGES}:" if len(changes) > _MOST_CHANGES else ""
        print(f"\n{verb} text of {counted(len(changes), 'message')}.{some}")
        if changes:
            print_table(("ref", "role", "was", "now", "text"), changes[-_MOST_CHANGES:], clips=True)


def _with_calls(
    conversation: Conversation, messages: Iterable[Message]
) -> list[tuple[Message, int | None]]:
    """Each message, and for a reply the model call that gave it."""
    seen = Inspection(conversation)
    return [(m, seen.call_of(m.ref) if m.role == "assistant" else None) for m in messages]


def _message_json(message: Message, call: int | None) -> Json:
    fields = ("ref", "context", "role", "timestamp", "text", "original")
    return {"call": call} | {name: getattr(message, name) for name in fields}


def _call(number: int | None) -> str:
    return f"call {number}" if number else ""


def _local(time: datetime | None, pattern: str = _DAY_AND_TIME) -> str:
    return time.astimezone().strftime(pattern) if time else ""
