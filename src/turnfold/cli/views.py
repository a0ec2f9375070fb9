"""Conversations, prompts and hits, as text and as JSON."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from shutil import get_terminal_size
from typing import Any

import typer
from msgspec.structs import asdict

from turnfold.cli.terminal import printable
from turnfold.conversation.context import log_of
from turnfold.conversation.conversation import Conversation
from turnfold.conversation.explaining import Explanation
from turnfold.events.sources import Hit
from turnfold.messages import Json, Message
from turnfold.state.sent import Sent
from turnfold.text import counted, shorten

_COLOURS = {"system": "magenta", "user": "green", "assistant": "cyan", "tool": "yellow"}
_NARROWEST_TEXT = 30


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
    numbers = ("messages", "calls", "folds")
    cells = [
        (
            row["name"],
            *(row[key] for key in numbers),
            _local(datetime.fromisoformat(row["updated"])),
        )
        for row in rows
    ]
    _print_table(("name", *numbers, "updated"), cells)


def print_history(row: Json, messages: Iterable[Message]) -> None:
    counts = (counted(row[f"{noun}s"], noun) for noun in ("message", "call", "fold"))
    typer.secho(f"{row['name']}: {', '.join(counts)}, budget {row['budget']:,}", bold=True)
    for message in messages:
        facts = [message.ref, _local(message.timestamp), "error" * message.is_error]
        _print_block(message.role, facts, message.text)


def print_prompt(prompt: Explanation) -> None:
    _print_heading(prompt)
    for block in prompt.blocks:
        kind = "" if block.kind in ("message", "system") else block.kind
        facts = [kind, block.ref, counted(block.tokens, "token"), "cached" * block.cached]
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
    _print_table(("ref", "role", "tokens", "fate", "why"), cells)


def print_timeline(messages: Sequence[Message]) -> None:
    days = {message.timestamp.astimezone().date() for message in messages if message.timestamp}
    pattern = "%Y-%m-%d %H:%M:%S" if len(days) > 1 else "%H:%M:%S"
    cells = [
        (_local(m.timestamp, pattern), m.context, m.ref, m.role + "!" * m.is_error, m.text)
        for m in messages
    ]
    _print_table((str(*days) if len(days) == 1 else "time", *_TIMELINE), cells, clips=True)


_TIMELINE = ("context", "ref", "role", "text")


def print_hits(hits: Sequence[Hit]) -> None:
    for hit in hits:
        facts = (hit.ref, hit.role, hit.context * (hit.context != "main"), f"line {hit.line}")
        typer.secho(printable(" · ".join(filter(None, facts))), fg=_COLOURS.get(hit.role))
        print(f"  {printable(shorten(hit.snippet, 300))}")


def _print_heading(prompt: Explanation) -> None:
    parts = [f"{prompt.tokens:,} of {prompt.budget:,} tokens", f"{prompt.cached_tokens:,} cached"]
    parts += [f"{prompt.tools_tokens:,} for tools"] * bool(prompt.tools_tokens)
    typer.secho(f"Call {prompt.number}: {', '.join(parts)}", bold=True)
    if prompt.fold_reason:
        print(printable(f"Folded: {prompt.fold_reason}."))


def _print_block(role: str, facts: Iterable[str], text: str) -> None:
    """The text is indented, so that it cannot pass for a heading."""
    typer.secho(f"\n{' · '.join(filter(None, (role, *facts)))}", fg=_COLOURS[role], bold=True)
    print("  " + printable(text).replace("\n", "\n  "))


def _print_table(header: Sequence[str], rows: Sequence[Sequence[Any]], clips: bool = False) -> None:
    """A line for each row, for grep. With `clips`, the last column is cut to the terminal."""
    is_number = [isinstance(cell, int) for cell in (rows[0] if rows else header)]
    lines = [header, *([f"{c:,}" if isinstance(c, int) else c for c in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header) - 1)]
    room = max(_NARROWEST_TEXT, get_terminal_size((120, 0)).columns - sum(widths) - 2 * len(widths))
    for line in lines:
        padded = zip(line, widths, is_number, strict=False)
        cells = [cell.rjust(width) if right else cell.ljust(width) for cell, width, right in padded]
        text = printable("  ".join([*cells, shorten(line[-1], room) if clips else line[-1]]))
        typer.secho(text, bold=line is header or None)


def _local(time: datetime | None, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.astimezone().strftime(pattern) if time else ""
