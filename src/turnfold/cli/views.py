"""Conversations, prompts and hits, as text and as JSON."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from importlib.util import find_spec

import typer
from msgspec.structs import asdict

from turnfold.cli.terminal import one_line, print_table, printable
from turnfold.conversation.context import log_of
from turnfold.conversation.conversation import Conversation
from turnfold.conversation.explaining import Explanation
from turnfold.events.sources import Hit
from turnfold.installation import for_shell, install_command, program
from turnfold.messages import Json, Message
from turnfold.state.sent import Sent
from turnfold.text import counted, shorten

_COLOURS = {"system": "magenta", "user": "green", "assistant": "cyan", "tool": "yellow"}
_LONGEST_LINE = 1_000


def overview(conversation: Conversation, context: str = "main") -> Json:
    log = log_of(conversation)
    with log.reading():
        sent = log.view(Sent, context)
        return {
            "name": conversation.name,
            "messages": len(conversation.contexts.get_context(context).messages),
            "calls": sent.count,
            "folds": sent.folds,
            "budget": conversation.budget,
            "updated": log.get(log.head).timestamp.isoformat(),
        }


def message_json(message: Message) -> Json:
    return {
        "ref": message.ref,
        "context": message.context,
        "role": message.role,
        "timestamp": message.timestamp and message.timestamp.isoformat(),
        "text": message.text,
        "original": message.original,
    }


def explanation_json(explanation: Explanation) -> Json:
    return asdict(explanation) | {
        "blocks": [asdict(block) for block in explanation.blocks],
        "messages": [asdict(outcome) for outcome in explanation.messages],
    }


def print_overviews(rows: Sequence[Json]) -> None:
    cells = []
    for row in rows:
        updated = _local(datetime.fromisoformat(row["updated"]))
        cells.append((row["name"], row["messages"], row["calls"], row["folds"], updated))
    print_table(("name", "messages", "calls", "folds", "updated"), cells)


def print_history(row: Json, messages: Iterable[Message]) -> None:
    counts = (counted(row[f"{noun}s"], noun) for noun in ("message", "call", "fold"))
    typer.secho(f"{row['name']}: {', '.join(counts)}, budget {row['budget']:,}", bold=True)
    for message in messages:
        facts = [message.ref, _local(message.timestamp), "error" if message.is_error else ""]
        _print_block(message.role, facts, message.text)


def print_prompt(prompt: Explanation) -> None:
    _print_heading(prompt)
    for block in prompt.blocks:
        kind = "" if block.kind in ("message", "system") else block.kind
        facts = [kind, block.ref, counted(block.tokens, "token"), "cached" if block.cached else ""]
        _print_block(block.role, facts, block.text)


def print_explanation(prompt: Explanation) -> None:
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


def print_timeline(messages: Sequence[Message]) -> None:
    days = {message.timestamp.astimezone().date() for message in messages if message.timestamp}
    pattern = "%Y-%m-%d %H:%M:%S" if len(days) > 1 else "%H:%M:%S"
    cells = []
    for message in messages:
        role = f"{message.role}!" if message.is_error else message.role
        text = shorten(message.text, _LONGEST_LINE)
        cells.append((_local(message.timestamp, pattern), message.context, message.ref, role, text))
    when = str(*days) if len(days) == 1 else "time"
    print_table((when, "context", "ref", "role", "text"), cells, clips=True)


def print_hits(hits: Sequence[Hit]) -> None:
    for hit in hits:
        context = "" if hit.context == "main" else hit.context
        facts = (hit.ref, hit.role, context, f"line {hit.line}")
        typer.secho(printable(" · ".join(filter(None, facts))), fg=_COLOURS.get(hit.role))
        print(f"  {printable(shorten(hit.snippet, 300))}")


def print_ways_to_look(name: str, store: str | None) -> None:
    """The commands that show a conversation which has just been saved."""
    option = ""
    if store:
        is_url = "=" in store or "://" in store  # it can hold a password, so it is not repeated
        option = f" --store {'URL' if is_url else for_shell(store)}"
    print(one_line(f"  In the terminal:      {program()} show {for_shell(name)} --explain{option}"))
    print(one_line(f"  In the web inspector: {program()} serve{option}"))
    print_inspector_needs()


def print_inspector_needs() -> None:
    if not find_spec("fastapi"):
        print(f"The web inspector first needs: {install_command('server')}")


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


def _local(time: datetime | None, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.astimezone().strftime(pattern) if time else ""
