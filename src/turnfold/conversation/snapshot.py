"""A context as the fold sees it at one moment: its messages as items, and what state has to add."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import cast

from msgspec.structs import replace

from turnfold.conversation import reminders
from turnfold.conversation.core import Core
from turnfold.conversation.prompt import Frame
from turnfold.events.core import Entry, Reason, Said
from turnfold.events.log import Event, Record
from turnfold.events.sources import Section
from turnfold.fold.digest import Digest
from turnfold.fold.folding import Material, digest_of
from turnfold.fold.items import Item
from turnfold.fold.laying import size, system_entries
from turnfold.fold.policy import ONE_SECTION, SUMMARY, Policy
from turnfold.fold.steps import Step, repair
from turnfold.formats.tools import tools_text
from turnfold.formats.writing import WRITER_VERSION
from turnfold.messages import OWN_TOOLS, Json
from turnfold.state.history import History, backwards, message_of
from turnfold.state.sent import Sent

_MOST_FRESH = 32
"""How many of the newest messages the sources are shown, when too many are new to send."""


class Items:
    """Keeps a context's items between prompts, so that each is measured and read once."""

    def __init__(self, core: Core, context: str) -> None:
        self.core = core
        self.context = context
        self._log = core.log
        self._items: dict[int, Item] = {}
        self._model = ""
        self._rewriters: list[Callable[[str], str]] = []
        self._rollbacks = 0

    def refresh(self) -> None:
        """Forget the items if they would now come out differently."""
        rewriters = [found for source in self.core.sources() if (found := source.rewriter())]
        now = self.core.settings.model, rewriters, self._log.rollbacks
        if now != (self._model, self._rewriters, self._rollbacks):
            self._model, self._rewriters, self._rollbacks = now
            self._items = {}

    def at(self, seqs: Iterable[int]) -> list[Item]:
        return [self._items.get(seq) or self._item(self._log.get(seq)) for seq in seqs]

    def newest_first(self, after: int = 0) -> Iterator[Item]:
        records = backwards(self._log, self._log.view(History, self.context).spans, after)
        return (self._items.get(record.seq) or self._item(record) for record in records)

    def keep_only(self, items: Iterable[Item]) -> None:
        self._items = {item.seq: item for item in items}

    def rewrite(self, text: str) -> str:
        for rewrite in self._rewriters:
            text = rewrite(text)
        return text

    def _item(self, record: Record) -> Item:
        said = cast(Said, record.event)
        item = self._items[record.seq] = Item(
            record.seq,
            message_of(record),
            self.core.count,
            counted=said.tokens if said.counter == self.core.counter else None,
            model=self._model,
            rewrite=self.rewrite if self._rewriters else None,
        )
        return item


class LogSnapshot:
    """The fold's `Snapshot`, read from the log. Make and use it inside one block of the log."""

    def __init__(
        self, items: Items, frame: Frame | None, tools: list[Json], focus: bool, beside: int
    ) -> None:
        items.refresh()
        core, context, log = items.core, items.context, items.core.log
        self._core, self._context, self._log, self._items = core, context, log, items
        self._history, self._sent = log.view(History, context), log.view(Sent, context)
        self.taken_at = log.head, log.rollbacks
        self.frame, self.tools, self.focus, self.count = frame, tools, focus, core.count
        self.system = tuple(self._history.system)
        if not (self.system or core.setup.isolated or core.setup.private):
            self.system = tuple(log.view(History, "main").system)
        self.forced = self._forced(frame) if frame else ""
        self.last: Sequence[Entry] | None = frame.entries if frame else None
        self.has_folded = bool(frame and frame.fold.reason)
        self.used = sum(frame.last.sizes[1:]) if frame else 0
        extends = frame and not self.forced
        fixed = frame.last.sizes[0] if frame and extends else self.tools_tokens + size(self.lead)
        self.room = core.room - fixed - beside
        self.summary = frame.fold.summary if frame and not self._sent.rewound else ""

    @cached_property
    def lead(self) -> list[Entry]:
        return system_entries(self._items.at(self.system))

    @cached_property
    def tools_tokens(self) -> int:
        return self.count(tools_text(self.tools))

    @property
    def moved(self) -> bool:
        spans = self._history.spans
        branched = bool(spans) and spans[0].context != self._context
        # No reply can have been made with our own tools on offer before our first prompt.
        offers_own = any(name in tools_text(self.tools) for name in OWN_TOOLS)
        return self.frame is not None or branched or offers_own

    @property
    def has_news(self) -> bool:
        return self._unsent != [] or bool(self._notices)

    def holds(self, seq: int) -> bool:
        """Whether the message at `seq`, which was once in the history, still is."""
        return any(span.first <= seq <= span.last for span in self._history.spans)

    def unsent(self) -> list[Item] | None:
        return self._unsent

    def whole(self) -> list[Item] | None:
        return self._since(0)

    def notices(self) -> list[Section]:
        return [each for each in self._notices if isinstance(each, Section)]

    def sections(self) -> list[Section]:
        return [each for each in self._sections if isinstance(each, Section)]

    def events(self, *, rebuilt: bool) -> list[Event]:
        """What the sources want recorded with the prompt."""
        told = [*self._notices, *(self._sections if rebuilt else ())]
        return [each for each in told if isinstance(each, Event)]

    def material(self, policy: Policy, reason: str) -> Material:
        before = digest_of(self.frame.fold) if self.frame and not self._sent.rewound else Digest()
        if reason != Reason.FULL:
            before.lasting = None
        steps = self._steps(policy.reach(before, self.focus))
        asks = self._items.at(seq for seq, _ in self._history.asks)
        tests = [test for source in self._core.sources() if (test := source.spent(self._context))]
        summarises = (self._core.summarize and not self.focus) or self.summary
        return Material(
            steps,
            asks,
            self.sections(),
            self.notices(),
            spent=lambda seq: any(test(seq) for test in tests),
            carried=self._carried(before, steps, asks),
            compaction=self._compaction(),
            before=before,
            for_summary=int(self.room * SUMMARY) if summarises else 0,
        )

    def reminder(self, sent: Sequence[Entry], added: list[Entry], folded: bool) -> list[Entry]:
        said = [entry for entry in added if not entry.joins]
        if not said or said[-1].kind != "message" or said[-1].seq != self._history.last:
            return []
        (ask,) = self._items.at([said[-1].seq])
        if ask.message.role != "user":
            return []
        before = [*sent, *(entry for entry in added if entry is not said[-1])]
        entry = reminders.reminder(self._core, self._context, ask, before, self.room, folded=folded)
        return [entry] if entry else []

    def _forced(self, frame: Frame) -> str:
        if self._sent.rewound:
            return Reason.REWOUND
        if frame.fold.system != self.system:
            return Reason.SYSTEM
        if frame.tools != self.tools:
            return Reason.TOOLS
        if frame.fold.counter != self._core.counter:
            return Reason.COUNTER
        if frame.fold.writer != WRITER_VERSION:
            return Reason.UPGRADED
        if frame.fold.focus != self.focus:
            return Reason.FOCUS if self.focus else Reason.FOCUS_ENDED
        reasons = (s.withdrawn(self._context, self._sent.last) for s in self._core.sources())
        return next(filter(None, reasons), "")

    @cached_property
    def _unsent(self) -> list[Item] | None:
        return self._since(self._sent.newest_sent)

    @cached_property
    def _notices(self) -> list[Section | Event]:
        fresh = self._unsent
        if fresh is None:
            fresh = list(islice(self._items.newest_first(self._sent.newest_sent), _MOST_FRESH))
            fresh.reverse()
        asked = self._context, self._sent.last, [self._log.get(i.seq) for i in fresh], self._share
        return self._rewritten(source.notices(*asked) for source in self._core.sources())

    @cached_property
    def _sections(self) -> list[Section | Event]:
        return self._rewritten(s.sections(self._context, self._share) for s in self._core.sources())

    @property
    def _share(self) -> int:
        return max(0, int(self.room * ONE_SECTION))

    def _rewritten(self, told: Iterable[Sequence[Section | Event]]) -> list[Section | Event]:
        return [
            replace(each, text=self._items.rewrite(each.text))
            if isinstance(each, Section) and not each.required
            else each
            for some in told
            for each in some
        ]

    def _since(self, seq: int) -> list[Item] | None:
        budget = self._core.settings.budget
        items, total = [], 0
        for item in self._items.newest_first(seq):
            items.append(item)
            if (total := total + min(item.size, budget // 2)) > 3 * budget:
                return None
        return items[::-1]

    def _compaction(self) -> Step | None:
        seq = self._history.compaction
        steps = repair(self._items.at([seq])) if seq else []
        return next((step for step in steps if not step.exchanges), None)

    def _steps(self, reach: int) -> list[Step]:
        """The newest `reach` messages, and as many more as make the oldest step whole."""
        has_calls = bool(self._history.calls)
        found: list[Item] = []
        for item in self._items.newest_first():
            may_end = len(found) >= reach and item.message.role != "assistant"
            if may_end and (found[-1].message.role == "assistant" or not has_calls):
                break
            found.append(item)
        return repair(reversed(found))

    def _carried(self, before: Digest, steps: list[Step], asks: list[Item]) -> list[Step]:
        """The steps that the last digest quoted and that are older than `steps`."""
        oldest = steps[0].seq if steps else 0
        quoted = self._items.at(sorted({m.seq for m in before.mentions if m.seq < oldest}))
        if not before.may_last:  # no fold reads further back than this one, so forget the rest
            found = (piece.item for step in steps for piece in step.pieces)
            self._items.keep_only([*asks, *quoted, *found])
        carried = repair(quoted)
        for step in carried:  # a result that is missing here was only not quoted
            step.exchanges = [exchange for exchange in step.exchanges if exchange.result]
        return carried
