"""Writing messages to a context's history, and learning from the usage that comes with them."""

import warnings
from collections.abc import Sequence
from typing import cast

from turnfold.conversation.core import Core
from turnfold.errors import TruncationWarning
from turnfold.events.core import (
    Appended,
    Folded,
    Measured,
    Overflowed,
    Prompted,
    Rewound,
    SystemSet,
)
from turnfold.formats.naming import name_parts
from turnfold.formats.overflow import Overflow
from turnfold.formats.reading import read
from turnfold.formats.registry import DEFAULT, model_of, usage_of
from turnfold.messages import Format, Message, Opaque
from turnfold.state.history import History, between, message_of
from turnfold.state.loops import Watched
from turnfold.state.sent import Sent
from turnfold.tokens import FAR_BELOW, text_tokens

_WORTH_A_WARNING = 100
_DEEPER = 0.7
_LEAST_GUESS = 256


class Recorder:
    def __init__(self, core: Core, context: str) -> None:
        self._core = core
        self._log = core.log
        self._context = context

    def record(self, messages: Sequence[Message]) -> list[Message]:
        """Append them all or none, and return them as recorded."""
        counts = [self._counted(message) for message in messages]
        recorded, doubts = [], []
        with self._log.writing():
            asked = self._open_prompt()
            # Only loaded views are snapshotted, and a reader must not have to replay this one.
            self._log.view(Watched, self._context)
            for message, counted in zip(messages, counts, strict=True):
                recorded.append(self._emit(message, counted))
                if message.response is not None:
                    doubts += self._measure(message, recorded, asked)
                    asked = None
            if self._core.settings.passing_ceiling and any(m.role == "assistant" for m in messages):
                self._log.emit(Overflowed(0, passing=True))
        if doubts and not self._core.has_warned:
            self._core.has_warned = True
            warnings.warn(doubts[0], TruncationWarning, stacklevel=4)
        return recorded

    def set_system(self, messages: Sequence[Message], *, additions_stay: bool = False) -> None:
        """Replace the system prompt, unless it already says the same."""
        with self._log.writing():
            system = self._log.view(History, self._context).system
            system = system[: len(messages)] if additions_stay else system
            current = [message_of(self._log.get(seq)).text for seq in system]
            if current != [message.text for message in messages]:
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
            history = self._log.view(History, self._context)
            if length < history.length:
                last = between(self._log, history.spans, length - 1, length) if length else []
                self._log.emit(Rewound(self._context, last[0].seq if last else 0, compacted))

    def overflowed(self, overflow: Overflow) -> None:
        with self._log.writing():
            core, last = self._core, self._last_prompt()
            settings, counted = core.settings, sum(last.sizes) if last else 0
            refused = max(last.tokens, overflow.count) if last else settings.budget
            if last and refused > last.tokens:
                self._log.emit(Measured("", counted, refused, core.counter))
            fixed = (last.sizes[0] if last else 0) + sum(
                map(core.count, core.pins.texts().values())
            )

            def guess(size: int) -> int:
                """Well below `size`, without cutting into what no fold can shorten."""
                least = min(size - 1, core.correction.apply(fixed))
                return int(max(size * _DEEPER, (least + size) / 2, _LEAST_GUESS))

            ceiling = guess(refused)
            if overflow.limit:
                reply = overflow.reply or settings.reserve_in(overflow.limit)
                fitting = overflow.limit - min(reply + overflow.limit // 50, overflow.limit // 2)
                ceiling = fitting if fitting < refused else ceiling
            self._log.emit(Overflowed(min(ceiling, settings.budget), overflow.of_bytes))
            expected = core.correction.apply(counted)
            if last and expected <= settings.budget:
                # The count was too far from ours to learn from, but this prompt must still shrink.
                self._log.emit(Overflowed(guess(expected), passing=True))

    def limit(self, ceiling: int) -> None:
        """Keep later prompts within `ceiling`, in place of what earlier refusals taught."""
        with self._log.writing():
            self._log.emit(Overflowed(ceiling))

    def _counted(self, message: Message) -> tuple[int, ...]:
        return tuple(text_tokens(part, self._core.count) for part in message.parts)

    def _emit(
        self,
        message: Message,
        counted: tuple[int, ...],
        *,
        system: bool = False,
        replaces: bool = False,
    ) -> Message:
        history = self._log.view(History, self._context)
        opens_turn = message.role == "assistant" and not history.in_turn
        waiting = ((c.id, c.name) for c in history.calls if not (c.result or opens_turn))
        ids = name_parts(message, self._log.ref(self._log.head + 1), waiting)
        format = message.format or DEFAULT
        fields = (self._context, format, message.original, counted, self._core.counter, ids)
        if system or (message.role == "system" and not history.spans):
            return message_of(self._log.emit(SystemSet(*fields, replaces=replaces)))
        return message_of(self._log.emit(Appended(*fields, message.response)))

    def _last_prompt(self) -> Prompted | None:
        seq = self._log.view(Sent, self._context).last
        event = self._log.get(seq).event if seq else None
        return event if isinstance(event, Prompted) else None

    def _open_prompt(self) -> Prompted | None:
        return None if self._log.view(Sent, self._context).answered else self._last_prompt()

    def _measure(self, reply: Message, turn: list[Message], asked: Prompted | None) -> list[str]:
        model, reported = model_of(reply), usage_of(reply).input
        # With the provider's own tools, usage adds up several prompts that we never saw.
        if asked and reported and not any(isinstance(p, Opaque) for m in turn for p in m.parts):
            counted = sum(asked.sizes)
            self._log.emit(Measured(model, counted, reported, self._core.counter))
            # Providers write tool schemas far more briefly than the JSON that we count.
            least = counted - cast(Folded, self._log.get(asked.base).event).tools_tokens * 2 // 3
            if reported < min(least * FAR_BELOW, least - _WORTH_A_WARNING):
                return [
                    f"The reply reports {reported} input tokens for a prompt of about {counted}. "
                    "The server may be cutting prompts silently: check its context window."
                ]
        elif model and model != self._core.settings.replying_model:
            self._log.emit(Measured(model))
        return []
