"""Putting a streamed reply back together, whichever provider's it is."""

from typing import Any

from turnfold.formats.plain import expect, field_of, plain
from turnfold.formats.provider import Stream
from turnfold.formats.registry import PROVIDERS
from turnfold.messages import Json

CUT_OFF = "[turnfold] The reply was cut off here."
_STREAMS = [provider.stream for provider in PROVIDERS.values()]


class Assembler:
    """Feed it a stream's chunks. `response` is None until the reply is whole."""

    def __init__(self) -> None:
        self._streams: dict[type[Stream], Stream] = {}
        self._failed = False

    def feed(self, chunk: Any) -> None:
        event = field_of(chunk, "type")
        self._failed |= event == "error"
        if event == "chunk":  # OpenAI's helper wraps each of Chat's chunks
            chunk, event = field_of(chunk, "chunk"), None
        kind = None
        if isinstance(event, str):
            kind = next((each for each in _STREAMS if event.startswith(each.events)), None)
            if kind is None:
                return  # pings, and the SDKs' own convenience events, which repeat the raw ones
        data = expect(plain(_without_snapshots(chunk), "chunk"), dict, "chunk")
        kind = kind or next((each for each in _STREAMS if data.keys() & each.keys), None)
        if data.get("error"):
            self._failed = True
        elif kind:
            stream = self._streams.get(kind) or self._streams.setdefault(kind, kind())
            stream.feed(data)
            self._failed |= stream.failed

    @property
    def has_output(self) -> bool:
        """Whether any of the reply has come, and not only the events that announce it."""
        return any(stream.has_output for stream in self._streams.values())

    @property
    def response(self) -> Json | None:
        """The whole response, as if it had not been streamed."""
        ended = next((stream for stream in self._streams.values() if stream.ended), None)
        return ended.response() if ended and not self._failed else None

    @property
    def cut_off(self) -> Json | None:
        """The text so far as a message, for a reader who has left. Calls in it were never made."""
        pieces = (piece for stream in self._streams.values() for piece in stream.said)
        text = "".join(piece for piece in pieces if isinstance(piece, str))
        return {"role": "assistant", "content": f"{text}\n{CUT_OFF}"} if text.strip() else None


def _without_snapshots(chunk: Any) -> Any:
    """OpenAI's helper events carry all the text so far, which would make copying quadratic."""
    if hasattr(chunk, "snapshot") and hasattr(chunk, "type"):
        return {"type": chunk.type}
    return chunk
