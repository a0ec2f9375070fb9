"""Building a context's next prompt: growing the last or making a new one, and recording it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from turnfold.conversation.core import Core
from turnfold.conversation.gathering import Gatherer
from turnfold.conversation.prompt import Frame, Prompt
from turnfold.conversation.summaries import summarise
from turnfold.errors import BudgetTooSmall, NotFound
from turnfold.events.core import Entry, Folded, Prompted, ToolsOffered
from turnfold.events.log import Record
from turnfold.events.sources import Section
from turnfold.fold.brief import least_brief
from turnfold.fold.digest import Digest
from turnfold.fold.folding import Material, digest_of, fold
from turnfold.fold.items import Item
from turnfold.fold.laying import size, system_entries
from turnfold.fold.policy import LEAST_ROOM, MOST_CANDIDATES, Decision, Policy
from turnfold.fold.reminding import Cue, remind
from turnfold.fold.showing import show
from turnfold.fold.steps import Step, repair
from turnfold.formats.tools import read_tools, tools_text
from turnfold.formats.writing import WRITER_VERSION
from turnfold.messages import OWN_TOOLS, Json
from turnfold.state.history import History, message_of
from turnfold.state.sent import Sent

FULL = "the prompt would not fit"
FOCUS = "focus"


@dataclass(slots=True)
class _Request:
    tools: list[Json]
    focus: bool
    summary: str | None = None


@dataclass(slots=True)
class _ToSummarise:
    earlier: str
    steps: Sequence[Step]
    room: int


@dataclass(slots=True)
class _Start:
    """What a new prompt is made with. `policy` has the room that its tools and `lead` leave."""

    tools_text: str
    tools_tokens: int
    lead: list[Entry]
    policy: Policy
    sections: list[Section]
    notices: list[Section]


class Prompter:
    def __init__(self, core: Core, context: str) -> None:
        self._core = core
        self._log = core.log
        self._context = context
        self._gather = Gatherer(core, context)
        self._frame: Frame | None = None
        self._rollbacks = 0
        self._last_tools: list[Json] = []

    def prompt(self, tools: Iterable[Any] | None, focus: bool) -> Prompt:
        known = self._last_tools
        request = _Request(known if tools == known else read_tools(tools), focus)
        self._last_tools = request.tools
        while True:
            with self._log.writing():
                outcome = self._next(request)
            if isinstance(outcome, Prompt):
                return outcome
            # No lock is held while the summariser runs; the fold is then decided afresh.
            request.summary = summarise(self._core, outcome.earlier, outcome.steps, outcome.room)

    def prompt_at(self, number: int) -> Prompt:
        with self._log.reading():
            total = self._sent.count
            if type(number) is not int or not 1 <= number <= total:
                known = f"They are numbered 1 to {total}." if total else "None has been built."
                raise NotFound(f"There is no prompt {number!r} in '{self._context}'. {known}")
            late = number > total // 2
            skip = total - number if late else number - 1
            record = next(self._log.read("prompt", self._context, reverse=late, skip=skip))
            return Frame.ending_at(self._log, record).prompt()

    def _next(self, request: _Request) -> Prompt | _ToSummarise:
        self._gather.refresh()
        sent, frame = self._sent, self._current_frame()
        reason = self._forced(frame, request) if frame else ""
        unsent = self._gather.since(sent.newest_sent)
        fresh = self._gather.fresh(sent.newest_sent, unsent)
        if frame and not reason:
            grown = self._grow(frame, unsent, fresh, request.focus)
            if isinstance(grown, Prompt):
                return grown
            reason = grown

        start, summary = self._start(request, fresh), ""
        decision = None if reason == FULL or request.focus else self._whole(start)
        if decision is None:
            reason = reason or (FOCUS if request.focus else FULL)
            summary = request.summary or (frame.fold.summary if frame and not sent.rewound else "")
            decision, steps = self._fold(start, reason, summary, request.focus)
            if self._core.summarize and request.summary is None and not request.focus:
                since = frame.kept_from if frame and summary else 0
                until = decision.kept_from or self._log.head + 1
                if leaving := [step for step in steps if since <= step.seq < until]:
                    return _ToSummarise(summary, leaving, start.policy.room)
            if not request.focus:
                reminder = self._reminder([], decision.entries, start.policy)
                if size(decision.entries + reminder) <= start.policy.room:
                    decision.entries += reminder
        folded = Folded(
            self._context,
            reason,
            (*start.lead, *decision.entries),
            tuple(self._history.spans),
            self._system,
            self._offer(request.tools),
            start.tools_tokens,
            self._core.counter,
            tuple(decision.mentions),
            summary,
            request.focus,
            decision.lasting,
            WRITER_VERSION,
        )
        cached = frame.shared_with(folded) if frame else 0
        return self._record(Frame(self._log, self._log.emit(folded)), [], reason, cached)

    def _grow(
        self, frame: Frame, unsent: list[Item] | None, fresh: list[Record], focus: bool
    ) -> Prompt | str:
        """The last prompt with what is new, or else the reason for a fold."""
        fixed, total = frame.last.sizes[0], sum(frame.last.sizes)
        policy = Policy(self._core.room - fixed, self._core.count)
        notices = self._gather.notices(self._sent.last, fresh, policy.room)
        if unsent == [] and not notices and total <= fixed + policy.room:
            return frame.prompt()
        if focus:
            return FOCUS
        steps = repair(unsent or ())
        grown = None if unsent is None else policy.grow(steps, notices, total - fixed)
        if grown is None:
            return FULL
        if any(piece.item.has_bound_thinking for step in steps[1:] for piece in step.said):
            return "signed thinking was made under another prompt"
        added = grown.entries
        if frame.fold.reason:
            added += self._reminder(frame.entries, added, policy)
        if total + size(added) > fixed + policy.room:
            return FULL
        return self._record(frame, added, "", total)

    def _start(self, request: _Request, fresh: list[Record]) -> _Start:
        core, gather = self._core, self._gather
        tools = tools_text(request.tools)
        tools_tokens = core.count(tools)
        lead = system_entries(gather.items(self._system))
        policy = Policy(core.room - tools_tokens - size(lead), core.count)
        sections = gather.sections(policy.room)
        notices = gather.notices(self._sent.last, fresh, policy.room)
        return _Start(tools, tools_tokens, lead, policy, sections, notices)

    def _whole(self, start: _Start) -> Decision | None:
        """A new prompt with the whole history in it, if that fits."""
        if (items := self._gather.since(0)) is None:
            return None
        spans = self._history.spans
        branched = bool(spans) and spans[0].context != self._context
        # No reply can have been made with our own tools on offer before our first prompt.
        offers_own = any(name in start.tools_text for name in OWN_TOOLS)
        moved = self._frame is not None or branched or offers_own
        return start.policy.start(repair(items), start.sections, start.notices, moved=moved)

    def _fold(
        self, start: _Start, reason: str, summary: str, focus: bool
    ) -> tuple[Decision, list[Step]]:
        """The decision, and the steps that it was made from."""
        core, gather, policy = self._core, self._gather, start.policy
        lacking = least_brief(start.sections, core.count) + LEAST_ROOM - policy.room
        if lacking > 0:
            raise BudgetTooSmall(core.correction.apply(core.room + lacking), core.settings.budget)
        before = digest_of(self._frame.fold) if self._frame and not self._sent.rewound else Digest()
        if reason != FULL:
            before.lasting = None
        steps = gather.steps(policy.reach(before, focus))
        carried = gather.carried(before, steps)
        material = Material(
            steps,
            gather.asks(),
            start.sections,
            start.notices,
            spent=gather.spent(),
            compaction=gather.compaction(),
            before=before,
            carried=carried,
            summary=summary,
        )
        return fold(policy, material, focus=focus), steps

    def _reminder(self, sent: list[Entry], added: list[Entry], policy: Policy) -> list[Entry]:
        """A notice of what was folded, if what is `added` ends in a user's question about it."""
        said = [entry for entry in added if not entry.joins]
        if not said or said[-1].kind != "message" or said[-1].seq != self._history.last:
            return []
        (ask,) = self._gather.items([said[-1].seq])
        if ask.message.role != "user" or not (cue := Cue(ask)):
            return []
        before = [*sent, *(entry for entry in added if entry is not said[-1])]
        shown = (show(entry, lambda seq: message_of(self._log.get(seq))) for entry in before)
        text = "\n".join(message.text for message in shown)
        earlier = self._gather.steps(MOST_CANDIDATES)[:-1]
        entry = remind(cue, earlier, text, policy.room, policy.count)
        return [entry] if entry else []

    def _record(self, frame: Frame, added: Sequence[Entry], reason: str, cached: int) -> Prompt:
        history, sizes = self._history, frame.sizes_with(added)
        prompted = Prompted(
            self._context,
            number=self._sent.count + 1,
            base=frame.base,
            upto=history.last,
            tokens=self._core.correction.apply(sum(sizes)),
            budget=self._core.settings.budget,
            sizes=sizes,
            cached=cached,
            full=sizes[0] + history.tokens,
            added=tuple(added),
            reason=reason,
        )
        frame.extend(self._log.emit(prompted))
        self._frame = frame
        return frame.prompt()

    def _current_frame(self) -> Frame | None:
        if self._rollbacks != self._log.rollbacks:
            self._rollbacks, self._frame = self._log.rollbacks, None
        last = self._sent.last
        if last and not (self._frame and self._frame.seq == last):
            self._frame = Frame.ending_at(self._log, self._log.get(last), self._frame)
        return self._frame

    def _forced(self, frame: Frame, request: _Request) -> str:
        """Why the last prompt cannot be extended, whatever its size."""
        if self._sent.rewound:
            return "the history was rewound"
        if frame.fold.system != self._system:
            return "the system prompt changed"
        if frame.tools != request.tools:
            return "the tools changed"
        if frame.fold.counter != self._core.counter:
            return "the counter changed"
        if frame.fold.writer != WRITER_VERSION:
            return "turnfold was upgraded"
        if frame.fold.focus != request.focus:
            return FOCUS if request.focus else "focus ended"
        return self._gather.withdrawn(self._sent.last)

    def _offer(self, tools: list[Json]) -> int:
        """The `seq` of the event that holds these tools, or 0 for none."""
        if self._frame and self._frame.tools == tools:
            return self._frame.fold.tools
        return self._log.emit(ToolsOffered(tools)).seq if tools else 0

    @property
    def _sent(self) -> Sent:
        return self._log.view(Sent, self._context)

    @property
    def _history(self) -> History:
        return self._log.view(History, self._context)

    @property
    def _system(self) -> tuple[int, ...]:
        """A context with no system prompt of its own has the conversation's."""
        return tuple(self._history.system or self._log.view(History, "main").system)
