"""Writing messages to a context's history, and learning from the usage that comes with them."""

import warnings
from collections.abc import Sequence
from itertools import takewhile
from typing import cast

from turnfold.conversation.core import Core
from turnfold.conversation.prompt import entries_of
from turnfold.errors import TruncationWarning
from turnfold.events.core import (
    Appended,
    Folded,
    Measured,
    Overflowed,
    Prompted,
    Rewound,
    Said,
    SystemSet,
)
from turnfold.fold.tuning import LEAST_ROOM
from turnfold.formats.call_ids import name_parts
from turnfold.formats.overflow import Overflow
from turnfold.formats.reader import read
from turnfold.formats.registry import DEFAULT, model_of, provider, usage_of
from turnfold.messages import Format, Message, Opaque, Text, ToolCall, ToolResult, gist_of
from turnfold.state.history import backwards, between, message_of
from turnfold.state.loops import Watched
from turnfold.tokens import FAR_BELOW, text_tokens
from turnfold.tokens.calibration import Report

_WORTH_A_WARNING = 100
_ALWAYS_READ = (Text, ToolCall, ToolResult)
_DEEPER = 0.7
_LEAST_GUESS = 256


class Recorder:
    def __init__(self, core: Core) -> None:
        self._core, self._log, self._context = core, core.log, core.context

    def record(self, messages: Sequence[Message]) -> list[Message]:
        """Append them all or none, and return them as recorded."""
        counts = [self._counted(message) for message in messages]
        recorded, doubts = [], []
        with self._log.writing():
            asked = self._open_prompt()
            unseen = self._unseen(asked) if messages and messages[0].role == "assistant" else ()
            # Only loaded views are snapshotted, and a reader must not have to replay this one.
            self._log.view(Watched, self._context)
            for message, counted in zip(messages, counts, strict=True):
                if message.role == "assistant":
                    self._core.asked = None
                else:
                    unseen = ()
                recorded.append(self._emit(message, counted, unseen=unseen))
                if message.response is not None:
                    doubts += self._measure(message, recorded, asked)
                    asked = None
            settings = self._core.settings
            if settings.slot in settings.passing and any(m.role == "assistant" for m in messages):
                self._limit(0, passing=True)
        if doubts and not self._core.has_warned:
            self._core.has_warned = True
            warnings.warn(doubts[0], TruncationWarning, stacklevel=4)
        return recorded

    def set_system(self, messages: Sequence[Message], *, additions_stay: bool = False) -> None:
        """Replace the system prompt, unless it already says the same."""
        with self._log.writing():
            system = self._core.history.system
            system = system[: len(messages)] if additions_stay else system
            current = [gist_of(message_of(self._log.get(seq))) for seq in system]
            if current != list(map(gist_of, messages)):
                for place, message in enumerate(messages):
                    self._emit(message, self._counted(message), system=True, replaces=not place)

    def clear_system(self, format: Format | None = None) -> None:
        """A blank system prompt is how a context forgets the one that it had."""
        self.set_system(read({"role": "system", "content": ""}, format=format))

    def rewind(self, length: int, *, compacted: bool = False) -> None:
        """Hide all but the first `length` messages after the system prompt.

        They are taken back, unless a client has `compacted` them: the model may then still search.
        """
        with self._log.writing():
            history = self._core.history
            if length < history.length:
                last = between(self._log, history.spans, length - 1, length) if length else []
                self._log.emit(Rewound(self._context, last[0].seq if last else 0, compacted))

    def overflowed(self, overflow: Overflow) -> None:
        with self._log.writing():
            core, last = self._core, self._last_prompt()
            settings, counted = core.settings, sum(last.sizes) if last else 0
            refused = max(last.tokens, overflow.count) if last else settings.budget
            if last and refused > last.tokens:
                self._report("", Report(counted, refused))
            fixed = self._fixed(last)

            def guess(size: int) -> int:
                """Well below `size`, without cutting into what no fold can shorten."""
                least = min(size - 1, core.correction.apply(fixed))
                return int(max(size * _DEEPER, (least + size) / 2, _LEAST_GUESS))

            ceiling = guess(refused)
            if overflow.limit:
                reply = overflow.reply or settings.reserve_in(overflow.limit)
                fitting = overflow.limit - min(reply + overflow.limit // 50, overflow.limit // 2)
                ceiling = fitting if fitting < refused else ceiling
            self._limit(min(ceiling, core.settings.budget), passing=overflow.of_bytes)
            expected = core.correction.apply(counted)
            if last and expected <= core.settings.budget:
                # The count was too far from ours to learn from, but this prompt must still shrink.
                self._limit(guess(expected), passing=True)

    def limit(self, ceiling: int) -> None:
        """Keep later prompts within `ceiling`, in place of what earlier refusals taught."""
        with self._log.writing():
            self._limit(ceiling)
            if (settings := self._core.settings).slot in settings.passing:
                self._limit(0, passing=True)

    def _limit(self, ceiling: int, *, passing: bool = False) -> None:
        settings = self._core.settings
        self._log.emit(Overflowed(ceiling, passing, settings.context, settings.given_model))

    def _report(self, model: str, report: Report, least: int = 0, certain: int = 0) -> None:
        settings, counter = self._core.settings, self._core.counter
        where = settings.context, settings.given_model
        self._log.emit(
            Measured(model, report.counted, report.reported, counter, *where, least, certain)
        )

    def _fixed(self, prompt: Prompted | None) -> int:
        """What no fold can shorten: the tools, the system prompt and the pins."""
        pins = sum(map(self._core.count, self._core.pins.texts().values()))
        return pins + (prompt.sizes[0] if prompt else 0)

    def _counted(self, message: Message) -> tuple[int, ...]:
        return tuple(text_tokens(part, self._core.count) for part in message.parts)

    def _emit(
        self,
        message: Message,
        counted: tuple[int, ...],
        *,
        system: bool = False,
        replaces: bool = False,
        unseen: tuple[int, ...] = (),
    ) -> Message:
        history = self._core.history
        opens_turn = message.role == "assistant" and not history.in_turn
        waiting = ((c.id, c.name) for c in history.calls if not (c.result or opens_turn))
        ids = name_parts(message, self._log.ref(self._log.head + 1), waiting)
        format = message.format or DEFAULT
        fields = (self._context, format, message.original, counted, self._core.counter, ids)
        event: Said = Appended(*fields, message.response, message.declared, unseen)
        if system or (message.role == "system" and not history.spans):
            event = SystemSet(*fields, None, message.declared, replaces)
        return message_of(self._log.emit(event, parsed=message))

    def _last_prompt(self) -> Prompted | None:
        seq = self._core.sent.last
        event = self._log.get(seq).event if seq else None
        return event if isinstance(event, Prompted) else None

    def _unseen(self, asked: Prompted | None) -> tuple[int, ...]:
        """What the user has said since the prompt, and since the last reply."""
        spans = self._core.history.spans
        since = backwards(self._log, spans, asked.upto) if asked else ()
        late = takewhile(lambda record: message_of(record).role != "assistant", since)
        said = (r for r in late if any(isinstance(p, Text) for p in message_of(r).parts))
        return tuple(record.seq for record in said if message_of(record).role == "user")[::-1]

    def _open_prompt(self) -> Prompted | None:
        """The prompt that a reply answers: the one that this opening built, or else the newest."""
        if asked := self._core.asked:
            since = backwards(self._log, self._core.history.spans, asked.upto)
            if all(message_of(record).role != "assistant" for record in since):
                return asked
        return None if self._core.sent.answered else self._last_prompt()

    def _measure(self, reply: Message, turn: list[Message], asked: Prompted | None) -> list[str]:
        """Learns from a reply's usage, and returns what there is to warn of."""
        model, reported, before = model_of(reply), usage_of(reply).input, self._core.settings
        # With the provider's own tools, usage adds up several prompts that we never saw.
        is_ours = not any(isinstance(p, Opaque) for m in turn for p in m.parts)
        if not (asked and reported and is_ours and provider(reply.format).read_as_sent(reply)):
            if model and (
                model != before.replying.get(before.slot) or before.slot in before.refused
            ):
                self._report(model, Report())
            return []
        report, window = Report(sum(asked.sizes), reported), before.learned.window
        certain = self._certain(asked, reported) if before.learned.may_be_cut(report) else 0
        self._report(model, report, self._fixed(asked) + 2 * LEAST_ROOM, certain)
        now = self._core.settings
        told = f"The reply reports {reported} input tokens for a prompt of about {report.counted}."
        if certain and now.learned.window not in (0, window):
            return [f"{told} The server cuts long prompts, so they now stay within {now.budget}."]
        if reported < min(certain * FAR_BELOW, certain - _WORTH_A_WARNING):
            return [f"{told} The server may be cutting prompts silently: check its context window."]
        return []

    def _certain(self, asked: Prompted, reported: int) -> int:
        """What any server would count of a prompt, or 0 if a cache can explain the report.

        Servers may drop old thinking, price an image as they like, and write tools briefly.
        """
        fold = cast(Folded, self._log.get(asked.base).event)
        prompts = self._log.read("prompt", self._context, after=asked.base)
        added = (entry for each in prompts for entry in cast(Prompted, each.event).added)
        certain, newest = fold.tools_tokens // 3, 0
        for entry in (*entries_of(self._log, fold), *added):
            size, role = entry.tokens, "user"
            if entry.seq:
                record = self._log.get(entry.seq)
                message, sizes = message_of(record), cast(Said, record.event).tokens
                parts = zip(message.parts, sizes, strict=False)
                size = min(size, sum(n for p, n in parts if isinstance(p, _ALWAYS_READ)))
                role = message.role
            certain += size
            newest = 0 if role == "assistant" else newest + size
        # A cache may hold anything up to the server's own last reply, and at least the prefix.
        is_cached = newest * FAR_BELOW <= reported <= (sum(asked.sizes) - asked.cached) * 1.5 + 64
        return 0 if asked.cached and is_cached else certain
