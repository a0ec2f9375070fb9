"""Conversations, prompts and hits, as text and as JSON."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from importlib.util import find_spec

import typer
from msgspec.structs import asdict

from turnfold.cli.terminal import one_line, print_table, printable
from turnfold.conversation.conversation import Conversation
from turnfold.conversation.explanation import Explanation
from turnfold.conversation.inspection import Inspection
from turnfold.events.sources import Hit
from turnfold.installation import for_shell, install_command, program
from turnfold.messages import Json, Message
from turnfold.text import counted, shorten

_COLOURS = {"system": "magenta", "user": "green", "assistant": "cyan", "tool": "yellow"}
_LONGEST_LINE = 1_000
_MOST_CHANGES = 10
_HOW_MUCH = {"folded": 0, "excerpted": 1, "clipped": 2, "kept": 3}

Numbered = tuple[Message, int | None]
"""A message, and for a reply the model call that gave it."""


def overview(conversation: Conversation, context: str = "main") -> Json:
    seen, messages = Inspection(conversation), conversation.contexts.get_context(context).messages
    sent = seen.totals()[context]
    return {
        "name": conversation.name,
        "user": conversation.user_id,
        "project": conversation.project,
        "messages": len(messages),
        "calls": sent.count,
        "folds": sent.folds,
        "budget": conversation.budget,
        "updated": seen.updated().isoformat(),
    }


def with_calls(conversation: Conversation, messages: Iterable[Message]) -> list[Numbered]:
    seen = Inspection(conversation)
    return [(m, seen.call_of(m.ref) if m.role == "assistant" else None) for m in messages]


def hit_json(hit: Hit, call: int | None) -> Json:
    return asdict(hit) | {"time": hit.time and hit.time.isoformat(), "call": call}


def message_json(message: Message, call: int | None) -> Json:
    return {
        "ref": message.ref,
        "call": call,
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
    whose = [name for name in ("user", "project") if any(row[name] for row in rows)]
    columns = ("name", *whose, "messages", "calls", "folds")
    cells = [
        (*(row[name] for name in columns), _local(datetime.fromisoformat(row["updated"])))
        for row in rows
    ]
    print_table((*columns, "updated"), cells)


def print_history(row: Json, messages: Iterable[Numbered]) -> None:
    counts = (counted(row[f"{noun}s"], noun) for noun in ("message", "call", "fold"))
    typer.secho(f"{row['name']}: {', '.join(counts)}, budget {row['budget']:,}", bold=True)
    for message, call in messages:
        error = "error" if message.is_error else ""
        facts = [message.ref, _call(call), _local(message.timestamp), error]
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


def print_changes(old: Explanation, new: Explanation) -> None:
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


def print_timeline(messages: Sequence[Numbered]) -> None:
    days = {message.timestamp.astimezone().date() for message, _ in messages if message.timestamp}
    pattern = "%Y-%m-%d %H:%M:%S" if len(days) > 1 else "%H:%M:%S"
    cells = []
    for message, call in messages:
        role = f"{message.role}!" if message.is_error else message.role
        place = _local(message.timestamp, pattern), message.context, message.ref, str(call or "")
        cells.append((*place, role, shorten(message.text, _LONGEST_LINE)))
    when = str(*days) if len(days) == 1 else "time"
    print_table((when, "context", "ref", "call", "role", "text"), cells, clips=True)


def print_hits(hits: Sequence[tuple[Hit, int | None]]) -> None:
    for hit, call in hits:
        context = "" if hit.context == "main" else hit.context
        facts = (hit.conversation, hit.ref, hit.role, context, _call(call), f"line {hit.line}")
        more = (_local(hit.time), hit.source, "taken back" if hit.taken_back else "")
        typer.secho(printable(" · ".join(filter(None, facts + more))), fg=_COLOURS.get(hit.role))
        print(f"  {printable(hit.snippet)}")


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


def _call(number: int | None) -> str:
    return f"call {number}" if number else ""


def _local(time: datetime | None, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.astimezone().strftime(pattern) if time else ""
