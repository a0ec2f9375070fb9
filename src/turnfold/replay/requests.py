"""Messages as the JSON that a provider takes."""

from collections.abc import Iterable
from itertools import takewhile

from turnfold.conversation.fitting import fit
from turnfold.messages import Format, Json, Message
from turnfold.replay.transcripts import Transcript

_NO_LIMIT = 10**12


def fitted(transcript: Transcript, budget: int) -> Json | list[Json]:
    """A request body for a request body, with its other fields as they were; else a list."""
    request, messages = transcript.request or {}, transcript.messages
    key, beside = (
        ("input", "instructions") if request.get("messages") is None else ("messages", "system")
    )
    system = request.get(beside) or None
    sent = fit(
        messages[1:] if system else messages,
        budget,
        tools=transcript.tools,
        system=system,
        format=transcript.format,
    )
    return {**request, key: sent} if request else sent


def whole(messages: Iterable[Message], format: Format) -> Json:
    """A request body with every message, repaired and translated as a prompt would be."""
    messages = list(messages)
    sent = fit(messages, _NO_LIMIT, format=format)
    if format != "anthropic":
        return {"input" if format == "responses" else "messages": sent}
    rules = [m.content for m in takewhile(lambda m: m.role == "system", messages)]
    return ({"system": "\n\n".join(rules)} if rules else {}) | {"messages": sent[len(rules) :]}
