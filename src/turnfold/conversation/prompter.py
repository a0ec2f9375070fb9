"""Building a context's next prompt: take a snapshot, decide, and append the decision."""

import logging
from collections.abc import Iterable
from contextlib import nullcontext
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from msgspec.structs import replace

from turnfold.conversation.core import Core
from turnfold.conversation.prompt import Frame, Prompt
from turnfold.conversation.snapshot import Items, LogSnapshot, Request
from turnfold.conversation.summaries import Summary
from turnfold.conversation.telemetry import traced
from turnfold.errors import NotFound
from turnfold.events.core import Folded, Prompted, ToolsOffered
from turnfold.fold.decision import Grown, NoRoom, Rebuilt, decide
from turnfold.formats.tools import read_tools
from turnfold.formats.writer import WRITER_VERSION
from turnfold.messages import Json

_HOPEFUL_TRIES = 3
"""After losing this many races with other writers, a prompt is decided with them shut out."""

logger = logging.getLogger("turnfold")


class Prompter:
    def __init__(self, core: Core) -> None:
        self._core, self._log, self._context = core, core.log, core.context
        self._items = Items(core)
        self._frame: Frame | None = None
        self._rollbacks = 0
        self._has_told = False
        self._tools: list[Json] = []

    def prompt(
        self,
        tools: Iterable[Any] | None,
        *,
        focus: bool = False,
        fold: bool = False,
        beside: int = 0,
    ) -> Prompt:
        """`beside` is room to leave for text that the caller adds to the request."""
        known = self._tools
        self._tools = offered = known if tools == known else read_tools(tools)
        request = Request(offered, focus, fold, beside)
        return traced(lambda: self._build(request), self._log.name, self._context)

    def _build(self, request: Request) -> Prompt:
        log, summary, tries = self._log, Summary(self._core), count(1)
        for source in self._core.state:
            source.refresh()
        while True:
            shut_out = log.writing() if next(tries) > _HOPEFUL_TRIES else nullcontext()
            with log.reading(), shut_out:
                now = LogSnapshot(self._items, self._current_frame(), request)
                self._tell_of_unknown_window()
                decision = decide(now)
                if isinstance(decision, NoRoom):
                    needed = self._core.correction.apply(self._core.room + decision.lacking)
                    raise self._core.settings.too_small(needed)
                if not summary.is_due(now, decision):
                    if prompt := self._append(now, decision, summary):
                        return prompt
                    continue
            summary.write()  # with no lock held
            if prompt := self._append(now, decision, summary):
                return prompt

    def prompt_at(self, number: int) -> Prompt:
        with self._log.reading():
            total = self._core.sent.count
            if type(number) is not int or not 1 <= number <= total:
                known = f"They are numbered 1 to {total}." if total else "None has been built."
                raise NotFound(f"There is no prompt {number!r} in '{self._context}'. {known}")
            late = number > total // 2
            skip = total - number if late else number - 1
            record = next(self._log.read("prompt", self._context, reverse=late, skip=skip))
            return Frame.ending_at(self._log, record).prompt()

    def _append(
        self, now: LogSnapshot, decision: Grown | Rebuilt, summary: Summary
    ) -> Prompt | None:
        """The prompt, or None if the log has moved since the snapshot was taken."""
        log, last = self._log, self._frame
        is_same = isinstance(decision, Grown) and not (now.has_news or decision.amended)
        # One that was over today's budget by an earlier correction is recorded with its new size.
        if last and is_same and last.last.tokens <= now.budget:
            self._core.asked = last.last
            return last.prompt()
        with log.writing():
            if (log.head, log.rollbacks) != now.taken_at:
                return None
            for event in now.events(rebuilt=isinstance(decision, Rebuilt)):
                log.emit(event)
            if isinstance(decision, Rebuilt):
                folded, grown = self._folded(now, decision, summary), Grown()
            elif decision.amended or now.inherits:
                folded, grown = self._amended(now, decision), decision
            else:
                assert last
                return self._record(last, now, decision, "", sum(last.last.sizes))
            cached = now.frame.shared_with(folded) if now.frame else 0
            frame = Frame(log, log.emit(folded), now.frame)
            prompt = self._record(frame, now, Grown(rent=grown.rent), decision.reason, cached)
        if decision.reason:
            told = "Folded call %d, because %s: %d tokens of a budget of %d, for a history of %d"
            sizes = prompt.tokens, prompt.budget, prompt.full_tokens
            logger.info(told, prompt.number, decision.reason, *sizes)
        return prompt

    def _amended(self, now: LogSnapshot, grown: Grown) -> Folded:
        """An earlier prompt's fold with new entries: after a rewind, for a rule, or in a branch."""
        assert now.frame
        return replace(
            now.frame.fold,
            context=self._context,
            entries=(*(grown.amended or ()), *grown.added),
            spans=tuple(self._core.history.spans),
            figures=(),
            continues=0 if grown.amended else now.frame.seq,
        )

    def _folded(self, now: LogSnapshot, decision: Rebuilt, summary: Summary) -> Folded:
        layout = decision.layout
        if now.frame and now.frame.tools == now.tools:
            tools = now.frame.fold.tools
        else:
            tools = self._log.emit(ToolsOffered(now.tools)).seq if now.tools else 0
        text = summary.text(now) if layout.summary_at is not None else ""
        return Folded(
            self._context,
            str(decision.reason),
            (*now.lead, *summary.added_to(layout, text)),
            tuple(self._core.history.spans),
            now.system,
            tools,
            now.tools_tokens,
            self._core.counter,
            tuple(layout.mentions),
            text,
            now.focus,
            WRITER_VERSION,
            layout.story,
            tuple(decision.figures.items()),
        )

    def _record(
        self, frame: Frame, now: LogSnapshot, grown: Grown, reason: str, cached: int
    ) -> Prompt:
        history, sizes = self._core.history, frame.sizes_with(grown.added)
        prompted = Prompted(
            self._context,
            number=self._core.sent.count + 1,
            base=frame.base,
            upto=history.last,
            tokens=self._core.correction.apply(sum(sizes)),
            budget=self._core.settings.budget,
            sizes=sizes,
            cached=cached,
            full=sizes[0] + history.tokens,
            added=tuple(grown.added),
            reason=str(reason),
            at=now.time,
            rent=grown.rent,
        )
        frame.extend(self._log.emit(prompted))
        self._frame, self._core.asked = frame, prompted
        self._log.local.setdefault("frames", WeakValueDictionary())[self._context] = frame
        return frame.prompt()

    def _tell_of_unknown_window(self) -> None:
        settings = self._core.settings
        if not self._has_told and settings.model and settings.lacks_window:
            self._has_told = True
            told = "The window of %r is not known, so prompts stay within %d tokens. Give window=."
            logger.warning(told, settings.model, settings.budget)

    def _current_frame(self) -> Frame | None:
        if self._rollbacks != self._log.rollbacks:
            self._rollbacks, self._frame = self._log.rollbacks, None
        last = self._core.sent.last
        if last and not (self._frame and self._frame.seq == last):
            self._frame = Frame.ending_at(self._log, self._log.get(last), self._frame)
        return self._frame
