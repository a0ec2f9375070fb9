"""A built prompt, and the frame from which it and its neighbours are rebuilt."""

import threading
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, cast

import msgspec

from turnfold.conversation.explanation import Explanation, explain
from turnfold.errors import InvalidInput
from turnfold.events.core import SHARES, Entry, Folded, Prompted, ToolsOffered
from turnfold.events.log import Log, Record
from turnfold.fold.entries import show_all
from turnfold.formats.gemini import sdk_arguments
from turnfold.formats.registry import provider
from turnfold.formats.tools import write_tools
from turnfold.formats.writer import WRITER_VERSION, Writer
from turnfold.messages import Format, Json, Message, loaded_by
from turnfold.state.history import message_of


class Frame:
    """A fold and the prompts that have extended it. It only grows, so its prompts can share it."""

    last: Prompted
    seq: int

    def __init__(self, log: Log, record: Record, parent: "Frame | None" = None) -> None:
        self.log = log
        self.base = record.seq
        self.fold = cast(Folded, record.event)
        offered = self.fold.tools and cast(ToolsOffered, log.get(self.fold.tools).event)
        self.tools: list[Json] = offered.schemas if offered else []
        self.entries: list[Entry] = []
        self.messages: list[Message] = []
        self.lock = threading.Lock()
        self._ends = [0]
        self._sizes = [self.fold.tools_tokens, 0, 0, 0]
        self._writers: dict[Format, tuple[Writer, int, list[Json]]] = {}
        if self.fold.continues:
            parent = parent or Frame.ending_at(log, log.get(self.fold.continues))
            self.entries, self.messages = list(parent.entries), list(parent.messages)
            self._sizes = list(parent.last.sizes)
        self._add(self.fold.entries)

    @classmethod
    def ending_at(cls, log: Log, record: Record, known: "Frame | None" = None) -> "Frame":
        prompted = cast(Prompted, record.event)
        if known and known.base == prompted.base:
            frame, after = known, known.seq
        else:
            frame, after = cls(log, log.get(prompted.base)), prompted.base
        for each in log.read("prompt", prompted.context, after=after, upto=record.seq):
            frame.extend(each)
        return frame

    def extend(self, record: Record) -> None:
        self.last, self.seq = cast(Prompted, record.event), record.seq
        self._add(self.last.added)

    def prompt(self) -> "Prompt":
        return Prompt(self, self.last, len(self.entries), len(self._ends))

    def sizes_with(self, added: Sequence[Entry]) -> tuple[int, int, int, int]:
        fixed, brief, digest, steps = self._sizes
        return fixed, brief, digest, steps + sum(entry.tokens for entry in added)

    def messages_in(self, batches: int) -> list[Message]:
        with self.lock:
            return self.messages[: self._ends[batches - 1]]

    def shared_with(self, fold: Folded) -> int:
        """The size of the prefix that a new fold has in common with this frame."""
        if fold.continues:
            return sum(self.last.sizes)
        if fold.tools != self.fold.tools:
            return 0
        shared = fold.tools_tokens
        for old, new in zip(self.entries, fold.entries, strict=False):
            if old != new:
                break
            shared += new.tokens
        return shared

    def request(self, format: Format, batches: int, cache: str | None) -> Json:
        """The request of the first `batches`. Only what is new since the last one is written."""
        kind = provider(format).writer
        with self.lock:
            writer, done, tools = self._writers.pop(format, None) or (None, 1, [])
            if writer is None or done > batches:
                writer, done, tools = kind(), 1, write_tools(self.tools, format)
            for start, end in pairwise(self._ends[done - 1 : batches]):
                writer.write(self.messages[start:end])
                if any(message.stands for message in self.messages[start:end]):
                    loaded = loaded_by(part for m in self.messages[:end] for part in m.parts)
                    tools = write_tools(self.tools, format, loaded)
            self._writers[format] = writer, batches, tools
            return writer.request(msgspec.to_builtins(tools), cache)

    def _add(self, entries: Sequence[Entry]) -> None:
        shown = show_all(entries, lambda seq: message_of(self.log.get(seq)))
        with self.lock:
            self.entries += entries
            self.messages += shown
            self._ends.append(len(self.messages))
        for entry in entries:
            self._sizes[SHARES.get(entry.kind, 3)] += entry.tokens


def entries_of(log: Log, fold: Folded) -> Sequence[Entry]:
    """All of a fold's entries, also those that a branch has from its parent."""
    before = Frame.ending_at(log, log.get(fold.continues)).entries if fold.continues else ()
    return (*before, *fold.entries)


class Prompt:
    """What to send for one model call. Each `to_…` gives that SDK call's keyword arguments."""

    def __init__(self, frame: Frame, prompted: Prompted, entries: int, batches: int) -> None:
        self._frame = frame
        self._prompted = prompted
        self._entries = entries
        self._batches = batches

    @property
    def number(self) -> int:
        return self._prompted.number

    @property
    def tokens(self) -> int:
        """The input tokens that the provider is expected to count, tools included."""
        return self._prompted.tokens

    @property
    def budget(self) -> int:
        return self._prompted.budget

    @property
    def full_tokens(self) -> int:
        """The size of sending the whole history instead."""
        return self._prompted.full

    @property
    def fold_reason(self) -> str | None:
        """Why this prompt was folded, or None if it was not."""
        return self._prompted.reason or None

    @property
    def written_anew(self) -> bool:
        """Whether another version built it, so that its request may be spelled otherwise today."""
        return self._frame.fold.writer != WRITER_VERSION

    def request(self, format: Format, *, cache: Literal["5m", "1h"] | None = "5m") -> Json:
        """The JSON body for the API of that name, without the model and its settings."""
        if cache not in ("5m", "1h", None):
            raise InvalidInput(f"cache must be '5m', '1h' or None, not {cache!r}.")
        return self._frame.request(format, self._batches, cache)

    def to_openai(self) -> Json:
        return self.request("openai")

    def to_responses(self) -> Json:
        return self.request("responses")

    def to_anthropic(self, *, cache: Literal["5m", "1h"] | None = "5m") -> Json:
        """`cache` is how long Anthropic keeps the prefix. None sends no cache markers."""
        return self.request("anthropic", cache=cache)

    def to_gemini(self) -> Json:
        return sdk_arguments(self.request("gemini"))

    def explain(self) -> Explanation:
        """What was sent, and what became of each message of the history."""
        frame = self._frame
        return explain(frame.log, frame.fold, frame.entries[: self._entries], self._prompted)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prompt) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[str, int]:
        return self._frame.log.ref(self._frame.base), self.number

    def __repr__(self) -> str:
        return f"<Prompt {self.number}: {self.tokens} of {self.budget} tokens>"


def messages_of(prompt: Prompt) -> list[Message]:
    """What the model reads, for a way in that writes a framework's types itself."""
    return prompt._frame.messages_in(prompt._batches)  # noqa: SLF001


def tools_of(prompt: Prompt) -> list[Json]:
    """The schemas, in the shapes that they were given in."""
    return prompt._frame.tools  # noqa: SLF001


def event_of(prompt: Prompt) -> Prompted:
    return prompt._prompted  # noqa: SLF001
