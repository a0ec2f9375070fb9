"""Recognising the runs in a file, checking their messages, and fitting or importing them."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from turnfold.conversation import transfer
from turnfold.conversation.conversation import Conversation, open
from turnfold.conversation.fit import fit
from turnfold.conversation.prompt import tools_of
from turnfold.errors import LONGEST_NAME, InvalidInput, InvalidMessage, check_name
from turnfold.formats.reader import detect, read
from turnfold.formats.registry import DEFAULT, PROVIDERS, model_of, provider
from turnfold.formats.tools import read_tools
from turnfold.messages import Format, Json, Message, Opaque
from turnfold.replay import agents, drafts, exports
from turnfold.replay.drafts import Draft, Report, fault_at, report_of, speaker_of, system_of
from turnfold.replay.files import Node, NoTranscript, load, stem
from turnfold.store.database import MEMORY, Location

FORMATS = (
    "It reads lists of messages, request bodies, its own exports, and the sessions of "
    "Claude Code, Codex, Gemini CLI, pi, SWE-agent and mini-swe-agent."
)
_UNKNOWN = "This may be a format that turnfold does not know."
_NO_LIMIT = 10**12
_STATE_TOPICS = ("plan", "project", "value", "values", "workspace")
_FOREIGN_CALL = re.compile(r"tool-.+|tool_?(call|request|response|invocation|use)?", re.IGNORECASE)
_RESULT_AS_TEXT = re.compile(r"\[\w+( for [^\n]{1,500})?\] Result:")
_MESSAGE_KEYS = {"role", "choices", "call_id", "content"}


@dataclass(frozen=True, slots=True)
class Transcript:
    """One recorded run. Its messages carry no usage, which described other prompts than ours."""

    source: str
    name: str
    kind: str
    format: Format
    messages: list[Message]
    """All of them, the system prompt first. Each one's `original` is the provider's shape."""
    tools: list[Json] = field(default_factory=list)
    request: Json | None = None
    """The request body, when that is what the file held."""
    left_out: dict[str, int] = field(default_factory=dict)
    """What the file held besides messages, and how many of each."""
    reports: dict[int, Report] = field(default_factory=dict)
    """What the file says of its model calls, by the place of their reply in `messages`."""
    can_fork: bool = False
    pins: list[str] = field(default_factory=list)


def read_transcript(path: str | os.PathLike[str]) -> Transcript:
    """The one run in a file."""
    runs = transcripts_in(values := load(path))
    if len(runs) > 1:
        raise InvalidInput(f"{values[0].file.name} holds {len(runs)} runs. Give a file with one.")
    return runs[0]


def read_transcripts(path: str | os.PathLike[str]) -> list[Transcript]:
    """Every run in a file, and at least one. "-" is standard input."""
    return transcripts_in(load(path))


def transcripts_in(values: list[Node]) -> list[Transcript]:
    source = values[0].file.name
    if exports.is_export(values):
        return [_exported(exports.read_export(values), source)]
    runs = [run for run in _runs(values) if run.messages]
    if not runs:
        raise NoTranscript(f"{source} holds no messages that turnfold knows. {FORMATS}")
    if len(runs) == 1:
        return [_checked(runs[0], source, stem(source))]
    numbered = enumerate(runs, 1)
    return [_checked(run, f"{source}, run {n}", f"{stem(source)}-{n}") for n, run in numbered]


def fitted(transcript: Transcript, budget: int, results: Json | None = None) -> Json | list[Json]:
    """A request body for a request body, with its other fields as they were; else a list."""
    request, messages = transcript.request, transcript.messages
    sent = fit(messages, budget, tools=transcript.tools, format=transcript.format, results=results)
    if not request or not (speaker := speaker_of(request)):
        return sent
    # A system prompt that stood beside the messages is counted, and stays where it was.
    return {**request, speaker.writer.key: sent[1:] if system_of(request, speaker) else sent}


def whole(messages: Iterable[Message], format: Format) -> Json:
    """A request body with every message, repaired and translated as a prompt would be."""
    return provider(format).request_of(fit(messages, _NO_LIMIT, format=format))


def import_file(
    path: str, store: Location, name: str | None
) -> tuple[list[Conversation], Counter[str]]:
    """The new conversations, and what was left out. The store is opened once all is read."""
    values, left_out = load(path), Counter[str]()
    if exports.is_export(values):
        found = [exports.read_export(values)]
    elif path == "-" and name is None:
        raise InvalidInput("A transcript on standard input has no name. Give one with --name.")
    else:
        found = []
        for transcript in transcripts_in(values):
            found.append(open(transcript.name, store=MEMORY))
            found[-1].extend(transcript.messages)
            left_out += Counter({**transcript.left_out, "tool schema": len(transcript.tools)})
    names = [conversation.name for conversation in found]
    if name is not None:
        check_name(name, "A conversation's name")
        names = [f"{name}-{n}" for n in range(1, len(found) + 1)] if found[1:] else [name]
    return transfer.copy_all(dict(zip(names, found, strict=True)), store), left_out


def _exported(conversation: Conversation, source: str) -> Transcript:
    messages = list(conversation.messages)
    if not messages:
        raise NoTranscript(f"{source} holds no messages.")
    count = conversation.prompt_count
    topics = (record.event.topic() for record in transfer.records_of(conversation)[1])
    left_out = Counter(f"{topic} event" for topic in topics if topic in _STATE_TOPICS)
    others = len(conversation.contexts.get_full_context()) - len(messages)
    # Its usage is that of turnfold's prompts, and says nothing of a client without them.
    reports = {
        place: Report(message.timestamp.timestamp(), model_of(message))
        for place, message in enumerate(messages)
        if message.timestamp
    }
    return Transcript(
        source,
        conversation.name,
        "turnfold export",
        _format(message.original for message in messages) or DEFAULT,
        [_bare(message) for message in messages],
        tools_of(conversation.prompt_at(count)) if count else [],
        left_out=dict(left_out + Counter({"hidden or side message": others})),
        reports=reports,
        pins=list(conversation.pins.values()),
    )


def _format(messages: Iterable[Any]) -> Format | None:
    """In a mixed list the registry's order decides."""
    shapes = {detect(message) for message in messages if isinstance(message, dict)}
    return next((format for format in PROVIDERS if format in shapes), None)


def _bare(message: Message) -> Message:
    return Message(message.role, message.parts, message.format, message.original)


def _runs(records: list[Node]) -> list[Draft]:
    for reader in (agents.gemini_cli, agents.pi, agents.claude_code, agents.codex):
        if draft := reader(records):
            return [draft]
    if any(isinstance(r.value, dict) and _MESSAGE_KEYS & r.value.keys() for r in records):
        return [Draft("messages", records)]
    whole = [agents.swe_agent(r) or agents.mini_swe_agent(r) or drafts.request(r) for r in records]
    return drafts.joined(records, whole) if any(whole) else []


def _checked(draft: Draft, source: str, name: str) -> Transcript:
    format = _format(node.value for node in draft.messages) or draft.format or DEFAULT
    messages: list[Message] = []
    reports: dict[int, Report] = {}
    faults: list[tuple[Node, InvalidMessage]] = []
    for place, node in enumerate(draft.messages):
        try:
            new = read(node.value, node.field, format)
            for message in new:  # the file's format is only our guess, so it excuses nothing
                provider(message.format).check(message.original, node.field)
        except InvalidMessage as error:
            faults.append((node, error))
            continue
        if new and (place in draft.reports or new[-1].response):
            reports[len(messages)] = draft.reports.get(place) or report_of(new[-1])
        messages += map(_bare, new)
    if faults:
        fault = fault_at(*faults[0])
        is_unknown = faults[0][0] is draft.messages[0] or len(faults) > len(messages)
        raise NoTranscript(f"{fault} {_UNKNOWN} {FORMATS}") if is_unknown else fault
    if not messages:
        raise NoTranscript(f"{source} holds no messages.")
    if draft.kind in ("messages", "request", "log"):
        if _is_foreign(messages):
            raise NoTranscript(f"{source} writes messages in its own way. {_UNKNOWN} {FORMATS}")
        draft.kind = f"{provider(format).title} {draft.kind}"
    try:
        tools = read_tools(draft.tools.value) if draft.tools else []
    except InvalidMessage as error:
        raise fault_at(draft.tools or draft.messages[0], error) from error
    # The name must do for a conversation, with room left for a number.
    name = "".join(char if char.isprintable() else "_" for char in name)[-(LONGEST_NAME - 10) :]
    facts = draft.request, dict(+draft.left_out), reports, draft.can_fork
    return Transcript(source, name, draft.kind, format, messages, tools, *facts)


def _is_foreign(messages: list[Message]) -> bool:
    """Whether calls would be lost, or results pass for the user's words, as with Cline's files."""
    kinds = (part.kind for m in messages for part in m.parts if isinstance(part, Opaque))
    if any(map(_FOREIGN_CALL.fullmatch, kinds)):
        return True
    # Several programs call their typed blocks "parts", which would pass for Gemini's.
    parts = (p for m in messages if m.format == "gemini" for p in m.original.get("parts") or ())
    if any("type" in part for part in parts):
        return True
    if any(m.role == "user" and _RESULT_AS_TEXT.match(m.content) for m in messages[1:]):
        return True
    unanswered = sum(bool(m.tool_calls) and after.role == "user" for m, after in pairwise(messages))
    return unanswered > 2 and not any(message.tool_results for message in messages)
