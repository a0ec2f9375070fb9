"""A run as a reader finds it, before its messages are checked; and the reader of API requests."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from turnfold.conversation.matcher import Point, essence
from turnfold.errors import InvalidInput, InvalidMessage
from turnfold.formats.provider import Provider, Usage
from turnfold.formats.reader import read
from turnfold.formats.registry import DEFAULT, PROVIDERS, model_of, provider, usage_of
from turnfold.messages import Format, Json, Message
from turnfold.replay.files import Node

_YEAR_3000 = 32_503_680_000


@dataclass(frozen=True, slots=True)
class Report:
    """What a file says of the model call that gave a reply."""

    time: float | None = None
    model: str = ""
    usage: Usage = field(default_factory=Usage)
    id: str = ""


@dataclass(slots=True)
class Draft:
    """A run before its messages are checked."""

    kind: str
    messages: list[Node] = field(default_factory=list)
    format: Format | None = None
    tools: Node | None = None
    request: Json | None = None
    left_out: Counter[str] = field(default_factory=Counter)
    reports: dict[int, Report] = field(default_factory=dict)
    """By the place of their reply in `messages`."""
    can_fork: bool = False
    """Whether the agent copies history from one file to another, when it forks or resumes."""

    def add(self, message: Node, report: Report | None = None) -> None:
        if report:
            self.reports[len(self.messages)] = report
        self.messages.append(message)


def time_of(value: Any) -> float | None:
    """Seconds since 1970, from such a number or from ISO 8601."""
    try:
        seconds = datetime.fromisoformat(value).timestamp() if isinstance(value, str) else value
        return seconds if 0 < seconds < _YEAR_3000 else None
    except (TypeError, ValueError, OverflowError):
        return None


def request(record: Node) -> Draft | None:
    """A list of messages, a request body, or a log entry that holds a request and its response."""
    if isinstance(record.value, list):
        return Draft("messages", record.items())
    wrapped = (record.at(key) for key in ("request", "body") if isinstance(record.get(key), dict))
    body = next(wrapped, record)
    draft = Draft("request", tools=body.at("tools"), request=body.value)
    if not isinstance(body.value, dict) or not (speaker := speaker_of(body.value)):
        return None
    given, rules = body.at(speaker.writer.key), system_of(body.value, speaker)
    if rules:
        draft.add(body.at(speaker.system_key).holding(rules))
    asked = given.holding({"role": "user", "content": given.value})
    draft.messages += [asked] if isinstance(given.value, str) else given.items()
    # Chat keeps its messages under the same key as Anthropic does.
    tools = body.get("tools") if isinstance(body.get("tools"), list) else []
    has_own_tools = any(isinstance(tool, dict) and speaker.claims_tool(tool) for tool in tools)
    if rules or has_own_tools or speaker.writer.key != provider(DEFAULT).writer.key:
        draft.format = speaker.name
    if isinstance(response := record.get("response"), dict):
        if {"choices", "output", "candidates", "role", "message"} & response.keys():
            draft.kind, draft.request = "log", None
            reported = (report_of(reply) for reply in _read(record.at("response"))[-1:])
            draft.add(record.at("response"), next(reported, None))
        else:
            draft.left_out["failed response"] += 1
    return draft


def report_of(reply: Message) -> Report:
    response = reply.response or {}
    time = time_of(response.get("created") or response.get("created_at"))
    return Report(time, model_of(reply), usage_of(reply))


def speaker_of(body: Json) -> Provider | None:
    """The provider whose fields a body has. Its messages may be in another's format."""
    apart = (each for each in PROVIDERS.values() if each.system_key)
    return next((p for p in apart if isinstance(body.get(p.writer.key), list | str)), None)


def system_of(body: Json, speaker: Provider) -> Json | None:
    return next(iter(speaker.messages_in({**body, speaker.writer.key: []})), None)


def joined(records: list[Node], drafts: list[Draft | None]) -> list[Draft]:
    """The runs of a file that has a request in each record. A later one supersedes its start."""
    runs: list[Draft] = []
    for record, run in zip(records, drafts, strict=True):
        if run is None:
            raise record.error("this is not a request or a list of messages, as the others are.")
        if runs and _continues(run, runs[-1]):
            run.reports = runs[-1].reports | run.reports
            run.left_out["superseded request"] += runs.pop().left_out.total() + 1
        runs.append(run)
    return runs


def _continues(run: Draft, earlier: Draft) -> bool:
    """Whether these are two requests of one run, as a log of every call has them."""
    start, asked = _sent(earlier), _sent(run)
    if len(asked) < len(start) or (len(asked) == len(start) and _is_answered(earlier)):
        return False
    # Clients move their cache markers on with each request, and respell a text to mark it.
    pairs = zip(start, asked, strict=False)
    return all(old.value == new.value or _says(old) == _says(new) for old, new in pairs)


def _is_answered(run: Draft) -> bool:
    """If it is not, the same request again is a retry."""
    return run.kind == "log" or any(node.get("role") == "assistant" for node in run.messages[-1:])


def _sent(run: Draft) -> list[Node]:
    return [node for node in run.messages if node.path[-1:] != ("response",)]


def _says(node: Node) -> list[Point]:
    return [point for message in _read(node) for point in essence(message)]


def _read(node: Node) -> list[Message]:
    try:
        return read(node.value, node.field)
    except InvalidMessage as error:
        raise fault_at(node, error) from error


def fault_at(node: Node, error: InvalidMessage) -> InvalidInput:
    return node.error(f"{error.field} {error.problem}.")
