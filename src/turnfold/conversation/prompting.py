"""Building a context's next prompt: gathering what the fold needs, and recording its decision."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

from msgspec.structs import replace

from turnfold.conversation.core import Core
from turnfold.conversation.prompt import Frame, Prompt
from turnfold.conversation.summaries import summarise
from turnfold.errors import BudgetTooSmall, NotFound
from turnfold.events.core import Entry, Folded, Prompted, Said, ToolsOffered
from turnfold.events.log import Record
from turnfold.events.sources import Section
from turnfold.fold import policy
from turnfold.fold.brief import least_brief
from turnfold.fold.digest import Digest
from turnfold.fold.items import Item
from turnfold.fold.laying import size, system_entries
from turnfold.fold.policy import Decision, Policy
from turnfold.fold.steps import Step, repair
from turnfold.formats.tools import read_tools, tools_text
from turnfold.messages import OWN_TOOLS, Json
from turnfold.state.history import History, backwards, message_of
from turnfold.state.sent import Sent

FULL = "the prompt would not fit"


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


class Prompter:
    def __init__(self, core: Core, context: str) -> None:
        self._core = core
        self._log = core.log
        self._context = context
        self._frame: Frame | None = None
        self._items: dict[int, Item] = {}
        self._model = ""
        self._rollbacks = 0
        self._rewriters: list[Callable[[str], str]] = []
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
            total = self._log.view(Sent, self._context).count
            if type(number) is not int or not 1 <= number <= total:
                known = f"They are numbered 1 to {total}." if total else "None has been built."
                raise NotFound(f"There is no prompt {number!r} in '{self._context}'. {known}")
            late = number > total // 2
            skip = total - number if late else number - 1
            record = next(self._log.read("prompt", self._context, reverse=late, skip=skip))
            return Frame.ending_at(self._log, record).prompt()

    def _next(self, request: _Request) -> Prompt | _ToSummarise:
        core, log = self._core, self._log
        sent, history = log.view(Sent, self._context), log.view(History, self._context)
        self._drop_what_is_stale()
        frame = self._current_frame(sent.last)
        system = tuple(history.system or log.view(History, "main").system)
        reason = self._forced(frame, sent, system, request) if frame else ""
        unsent = self._tail(history, sent.newest_sent)
        newest = self._newest(history, sent) if unsent is None else unsent
        fresh = [log.get(item.seq) for item in newest]
        room = core.settings.correction(core.counter).room(core.settings.budget)
        if frame and not reason:
            fixed = frame.last.sizes[0]
            notices = self._notices(sent.last, fresh, room - fixed)
            used = sum(frame.last.sizes) - fixed
            if unsent == [] and not notices and fixed + used <= room:
                return frame.prompt()
            steps = repair(unsent or ())
            grown = Policy(room - fixed, core.count).grow(steps, notices, used)
            if request.focus or not grown or unsent is None:
                reason = "focus" if request.focus else FULL
            elif any(p.item.has_bound_thinking for step in steps[1:] for p in step.said):
                reason = "signed thinking was made under another prompt"
            else:
                return self._record(frame, grown.entries, history, "", sum(frame.last.sizes))
        return self._rebuild(request, frame, reason, system, fresh, room)

    def _rebuild(
        self,
        request: _Request,
        frame: Frame | None,
        reason: str,
        system: tuple[int, ...],
        fresh: list[Record],
        room: int,
    ) -> Prompt | _ToSummarise:
        core, log = self._core, self._log
        sent, history = log.view(Sent, self._context), log.view(History, self._context)
        same_tools = frame is not None and frame.tools == request.tools
        schemas = tools_text(request.tools)
        tools_tokens = core.count(schemas)
        lead = system_entries([self._item(log.get(seq)) for seq in system])
        fixed = tools_tokens + size(lead)
        rules = Policy(room - fixed, core.count)
        share = max(0, int(rules.room * policy.ONE_SECTION))
        found = (s for source in core.sources() for s in source.sections(self._context, share))
        sections = self._rewritten(found)
        notices = self._notices(sent.last, fresh, rules.room)
        whole = None if reason == FULL or request.focus else self._tail(history, 0)
        decision: Decision | None = None
        if whole is not None:
            branched = bool(history.spans) and history.spans[0].context != self._context
            # No reply can have been made with our own tools on offer before our first prompt.
            ours = any(name in schemas for name in OWN_TOOLS)
            moved = frame is not None or branched or ours
            decision = rules.start(repair(whole), sections, notices, moved=moved)
        summary = ""
        if decision is None:
            least = fixed + least_brief(sections, core.count) + policy.LEAST_ROOM
            if room < least:
                needed = core.settings.correction(core.counter).apply(least)
                raise BudgetTooSmall(needed, core.settings.budget)
            reason = reason or ("focus" if request.focus else FULL)
            before = policy.digest_of(frame.fold) if frame and not sent.rewound else Digest()
            before.lasting = before.lasting if reason == FULL else None
            carried, steps = self._candidates(history, before, rules.room)
            summary = request.summary or ("" if sent.rewound or not frame else frame.fold.summary)
            compaction = repair(self._items_at([history.compaction] if history.compaction else []))
            decision = rules.fold(
                steps,
                self._items_at(seq for seq, _ in history.asks),
                sections,
                notices,
                spent=self._spent(),
                compaction=next((step for step in compaction if not step.exchanges), None),
                before=before,
                carried=carried,
                summary=summary,
                focus=request.focus,
            )
            if core.summarize and request.summary is None and not request.focus:
                since = frame.kept_from if frame and summary else 0
                until = decision.kept_from or log.head + 1
                if leaving := [step for step in steps if since <= step.seq < until]:
                    return _ToSummarise(summary, leaving, rules.room)
        tools = frame.fold.tools if frame and same_tools else self._offer(request.tools)
        folded = Folded(
            self._context,
            reason,
            (*lead, *decision.entries),
            tuple(history.spans),
            system,
            tools,
            tools_tokens,
            core.counter,
            tuple(decision.mentions),
            summary,
            request.focus,
            decision.lasting,
        )
        cached = frame.shared_with(folded) if frame else 0
        return self._record(Frame(log, log.emit(folded)), [], history, reason, cached)

    def _record(
        self, frame: Frame, added: Sequence[Entry], history: History, reason: str, cached: int
    ) -> Prompt:
        settings = self._core.settings
        sizes = frame.sizes_with(added)
        prompted = Prompted(
            self._context,
            number=self._log.view(Sent, self._context).count + 1,
            base=frame.base,
            upto=history.last,
            tokens=settings.correction(self._core.counter).apply(sum(sizes)),
            budget=settings.budget,
            sizes=sizes,
            cached=cached,
            full=sizes[0] + history.tokens,
            added=tuple(added),
            reason=reason,
        )
        frame.extend(self._log.emit(prompted))
        self._frame = frame
        return frame.prompt()

    def _current_frame(self, last: int) -> Frame | None:
        if last and not (self._frame and self._frame.seq == last):
            self._frame = Frame.ending_at(self._log, self._log.get(last), self._frame)
        return self._frame if last else None

    def _forced(self, frame: Frame, sent: Sent, system: tuple[int, ...], request: _Request) -> str:
        """Why the last prompt cannot be extended, whatever its size."""
        changes = {
            "the history was rewound": sent.rewound,
            "the system prompt changed": frame.fold.system != system,
            "the tools changed": frame.tools != request.tools,
            "the counter changed": frame.fold.counter != self._core.counter,
            "focus" if request.focus else "focus ended": frame.fold.focus != request.focus,
        }
        withdrawn = (source.withdrawn(self._context, sent.last) for source in self._core.sources())
        return next((why for why, so in changes.items() if so), "") or next(
            filter(None, withdrawn), ""
        )

    def _offer(self, tools: list[Json]) -> int:
        return self._log.emit(ToolsOffered(tools)).seq if tools else 0

    def _notices(self, since: int, fresh: list[Record], room: int) -> list[Section]:
        share = max(0, int(room * policy.ONE_SECTION))
        sources = self._core.sources()
        return self._rewritten(
            notice
            for source in sources
            for notice in source.notices(self._context, since, fresh, share)
        )

    def _rewritten(self, sections: Iterable[Section]) -> list[Section]:
        return [
            section if section.required else replace(section, text=self._rewrite(section.text))
            for section in sections
        ]

    def _rewrite(self, text: str) -> str:
        for rewrite in self._rewriters:
            text = rewrite(text)
        return text

    def _spent(self) -> Callable[[int], bool]:
        tests = [test for source in self._core.sources() if (test := source.spent(self._context))]
        return lambda seq: any(test(seq) for test in tests)

    def _drop_what_is_stale(self) -> None:
        if self._rollbacks != self._log.rollbacks:
            self._rollbacks, self._frame, self._items = self._log.rollbacks, None, {}
        rewriters = [found for source in self._core.sources() if (found := source.rewriter())]
        if (self._core.settings.model, rewriters) != (self._model, self._rewriters):
            self._model, self._rewriters, self._items = self._core.settings.model, rewriters, {}

    def _item(self, record: Record) -> Item:
        item = self._items.get(record.seq)
        if item is None:
            said = cast(Said, record.event)
            item = self._items[record.seq] = Item(
                record.seq,
                message_of(record),
                self._core.count,
                counted=said.tokens if said.counter == self._core.counter else None,
                model=self._model,
                rewrite=self._rewrite if self._rewriters else None,
            )
        return item

    def _items_at(self, seqs: Iterable[int]) -> list[Item]:
        return [self._items.get(seq) or self._item(self._log.get(seq)) for seq in seqs]

    def _back(self, history: History, after: int = 0) -> Iterator[Item]:
        return map(self._item, backwards(self._log, history.spans, after))

    def _tail(self, history: History, after: int) -> list[Item] | None:
        """The messages after `after`, or None once it is plain that they cannot all be sent."""
        budget = self._core.settings.budget
        items, total = [], 0
        for item in self._back(history, after):
            items.append(item)
            if (total := total + min(item.size, budget // 2)) > 3 * budget:
                return None
        return items[::-1]

    def _newest(self, history: History, sent: Sent) -> list[Item]:
        return list(islice(self._back(history, sent.newest_sent), 32))[::-1]

    def _candidates(
        self, history: History, before: Digest, room: int
    ) -> tuple[list[Step], list[Step]]:
        """The older steps that the last digest quoted, and the newest steps, whole."""
        reach, found, later = policy.reach(room, before), list[Item](), ""
        for item in self._back(history):
            role = item.message.role
            at_a_step = role != "assistant" and (later == "assistant" or not history.calls)
            if len(found) >= reach and at_a_step:
                break
            found.append(item)
            later = role
        oldest = found[-1].seq if found else 0
        quoted = self._items_at(sorted({m.seq for m in before.mentions if m.seq < oldest}))
        if not before.may_last:
            asks = self._items_at(seq for seq, _ in history.asks)
            self._items = {item.seq: item for item in (*asks, *quoted, *found)}
        carried = repair(quoted)
        for step in carried:  # a result that is missing here was only not quoted
            step.exchanges = [exchange for exchange in step.exchanges if exchange.result]
        return carried, repair(reversed(found))
