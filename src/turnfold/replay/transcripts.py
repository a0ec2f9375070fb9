"""Recognising the runs in a file, and checking their messages."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from turnfold.conversation.conversation import Conversation
from turnfold.conversation.matching import Point, essence
from turnfold.conversation.prompt import tools_of
from turnfold.errors import InvalidInput, InvalidMessage
from turnfold.formats.reading import detect, read
from turnfold.formats.tools import read_tools
from turnfold.messages import Format, Json, Message
from turnfold.replay import agents, exports
from turnfold.replay.agents import Found
from turnfold.replay.files import Node, NoTranscript, load, stem

# In a mixed list the earliest decides: Chat messages often carry Anthropic's cache markers.
_LABELS: dict[Format, str] = {
    "ollama": "Ollama",
    "responses": "OpenAI Responses",
    "openai": "OpenAI Chat",
    "anthropic": "Anthropic",
}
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


def read_transcript(path: str | os.PathLike[str]) -> Transcript:
    """The one run in a file."""
    first, *others = read_transcripts(path)
    if others:
        raise InvalidInput(f"{path} holds {len(others) + 1} runs. Give a file that holds one.")
    return first


def read_transcripts(path: str | os.PathLike[str]) -> list[Transcript]:
    """Every run in a file, and at least one. "-" is standard input."""
    return transcripts_in(load(path))


def transcripts_in(values: list[Node]) -> list[Transcript]:
    source = values[0].file.name
    if exports.is_export(values):
        return [_exported(exports.read_export(values), source)]
    runs = [run for run in _runs(values) if run.messages]
    if not runs:
        raise NoTranscript(
            f"{source} holds no messages. Give a list of messages, a request body, or a "
            "transcript of Claude Code, Codex, SWE-agent or mini-swe-agent."
        )
    if len(runs) == 1:
        return [_checked(runs[0], source, stem(source))]
    numbered = enumerate(runs, 1)
    return [_checked(run, f"{source}, run {n}", f"{stem(source)}-{n}") for n, run in numbered]


def _exported(conversation: Conversation, source: str) -> Transcript:
    messages = [_bare(message) for message in conversation.messages]
    if not messages:
        raise NoTranscript(f"{source} holds no messages.")
    count = conversation.prompt_count
    tools = tools_of(conversation.prompt_at(count)) if count else []
    others = len(conversation.contexts.get_full_context()) - len(messages)
    left_out = {"hidden or side message": others} if others else {}
    format = _format(message.original for message in messages) or "openai"
    kind = "turnfold export"
    return Transcript(source, conversation.name, kind, format, messages, tools, None, left_out)


def _format(messages: Iterable[Any]) -> Format | None:
    shapes = {detect(message) for message in messages if isinstance(message, dict)}
    return next((format for format in _LABELS if format in shapes), None)


def _bare(message: Message) -> Message:
    return Message(message.role, message.parts, message.format, message.original)


def _runs(records: list[Node]) -> list[Found]:
    if found := agents.claude_code(records) or agents.codex(records):
        return [found]
    if any(isinstance(r.value, dict) and _MESSAGE_KEYS & r.value.keys() for r in records):
        return [Found("messages", records)]
    whole = [agents.swe_agent(r) or agents.mini_swe_agent(r) or _body(r) for r in records]
    if not any(whole):
        return []
    runs: list[Found] = []
    for record, run in zip(records, whole, strict=True):
        if run is None:
            raise record.error("this is not a request or a list of messages, as the others are.")
        if runs and _continues(run, runs[-1]):
            run.left_out["superseded request"] += runs.pop().left_out.total() + 1
        runs.append(run)
    return runs


def _continues(run: Found, earlier: Found) -> bool:
    """Whether these are two requests of one run, as a log of every call has them."""
    start, asked = _sent(earlier), _sent(run)
    if len(asked) < len(start) or (len(asked) == len(start) and _is_answered(earlier)):
        return False
    # Clients move their cache markers on with each request, and respell a text to mark it.
    pairs = zip(start, asked, strict=False)
    return all(old.value == new.value or _says(old) == _says(new) for old, new in pairs)


def _is_answered(run: Found) -> bool:
    """If it is not, the same request again is a retry."""
    return run.kind == "log" or any(node.get("role") == "assistant" for node in run.messages[-1:])


def _sent(run: Found) -> list[Node]:
    return [node for node in run.messages if node.path[-1:] != ("response",)]


def _says(node: Node) -> list[Point]:
    return [point for message in _read(node) for point in essence(message)]


def _body(record: Node) -> Found | None:
    """A list of messages, a request body, or a log entry that holds a request and its response."""
    if isinstance(record.value, list):
        return Found("messages", record.items())
    wrapped = (record.at(key) for key in ("request", "body") if isinstance(record.get(key), dict))
    body = next(wrapped, record)
    found = Found("request", tools=body.at("tools"), request=body.value)
    if body.get("messages") is not None:
        rules, found.messages = body.at("system"), body.at("messages").items()
        tools = body.get("tools") if isinstance(body.get("tools"), list) else []
        if rules.value or any(isinstance(tool, dict) and "input_schema" in tool for tool in tools):
            found.format = "anthropic"
    elif isinstance(text := body.get("input"), str | list):
        rules, given, found.format = body.at("instructions"), body.at("input"), "responses"
        asked = given.holding({"role": "user", "content": text})
        found.messages = [asked] if isinstance(text, str) else given.items()
    else:
        return None
    if rules.value:
        found.messages.insert(0, rules.holding({"role": "system", "content": rules.value}))
    if isinstance(response := record.get("response"), dict):
        if {"choices", "output", "role", "message"} & response.keys():
            found.kind, found.request = "log", None
            found.messages.append(record.at("response"))
        else:
            found.left_out["failed response"] += 1
    return found


def _checked(found: Found, source: str, name: str) -> Transcript:
    format = _format(node.value for node in found.messages) or found.format or "openai"
    messages: list[Message] = []
    for node in found.messages:
        messages += _read(node, format)
    tools: list[Json] = []
    if found.tools:
        with _at(found.tools):
            tools = read_tools(found.tools.value)
    is_plain = found.kind in ("messages", "request", "log")
    kind = f"{_LABELS[format]} {found.kind}" if is_plain else found.kind
    if not messages:
        raise NoTranscript(f"{source} holds no messages.")
    bare = [_bare(message) for message in messages]
    return Transcript(source, name, kind, format, bare, tools, found.request, dict(+found.left_out))


def _read(node: Node, format: Format | None = None) -> list[Message]:
    with _at(node):
        return read(node.value, node.field, format)


@contextmanager
def _at(node: Node) -> Iterator[None]:
    try:
        yield
    except InvalidMessage as error:
        raise node.error(f"{error.field} {error.problem}.") from error
