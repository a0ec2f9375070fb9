"""Messages as the JSON that a provider takes."""

from collections.abc import Iterable

from turnfold.conversation.fitting import fit
from turnfold.formats.registry import PROVIDERS, provider
from turnfold.messages import Format, Json, Message
from turnfold.replay.transcripts import Transcript

_NO_LIMIT = 10**12


def fitted(transcript: Transcript, budget: int) -> Json | list[Json]:
    """A request body for a request body, with its other fields as they were; else a list."""
    request, messages = transcript.request or {}, transcript.messages
    # The body's own fields decide, since its messages may be in another provider's format.
    speaker = next(
        (p for p in PROVIDERS.values() if p.system_key and request.get(p.writer.key) is not None),
        None,
    )
    key, system = (speaker.writer.key, request.get(speaker.system_key)) if speaker else ("", None)
    sent = fit(
        messages[1:] if system else messages,
        budget,
        tools=transcript.tools,
        system=system or None,
        format=transcript.format,
    )
    return {**request, key: sent} if request else sent


def whole(messages: Iterable[Message], format: Format) -> Json:
    """A request body with every message, repaired and translated as a prompt would be."""
    return provider(format).request_of(fit(messages, _NO_LIMIT, format=format))
