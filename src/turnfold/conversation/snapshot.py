"""A context as the fold sees it at one moment: its messages as items, and what state has to add."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, takewhile
from typing import cast

from msgspec.structs import replace

from turnfold.conversation import reminders
from turnfold.conversation.core import Core
from turnfold.conversation.prompt import Frame, entries_of
from turnfold.events.core import Appended, Entry, Folded, Prompted, Reason, Said
from turnfold.events.log import Event, Record
from turnfold.events.sources import Section
from turnfold.fold import tuning, wording
from turnfold.fold.decision import Prices, Snapshot
from turnfold.fold.entries import size, system_entries
from turnfold.fold.items import Item
from turnfold.fold.layout import Material, Story
from turnfold.fold.policy import Policy
from turnfold.fold.steps import Step, apply_rules, repair
from turnfold.formats.tools import deferred_tools, tools_text
from turnfold.formats.writer import WRITER_VERSION
from turnfold.messages import OWN_TOOLS, Json, words_of
from turnfold.state.history import History, backwards, forwards, message_of
from turnfold.state.sent import Sent

_MOST_FRESH = 32
"""How many of the newest messages the sources are shown, when too many are new to send."""
_FIRST_MESSAGES = tuning.OPENING_STEPS + 1
_LOOKED_BACK = 24
"""How many prompts or folds are tried, for one that a rewind has left standing."""
_CHUNK = 400


class Items:
    """Keeps a context's items between prompts, so that each is measured and read once."""

    def __init__(self, core: Core) -> None:
        self.core, self._log = core, core.log
        self._items: dict[int, Item] = {}
        self._model = ""
        self._rewriters: list[Callable[[str], str]] = []
        self._rollbacks = 0
        self._deferred: dict[str, Json] = {}

    def refresh(self, tools: list[Json]) -> None:
        """Forget the items if they would now come out differently."""
        rewriters = [found for source in self.core.sources() if (found := source.rewriter())]
        now = self.core.settings.model, rewriters, self._log.rollbacks, deferred_tools(tools)
        if now != (self._model, self._rewriters, self._rollbacks, self._deferred):
            self._model, self._rewriters, self._rollbacks, self._deferred = now
            self._items = {}

    def at(self, seqs: Iterable[int]) -> list[Item]:
        return [self._items.get(seq) or self._item(self._log.get(seq)) for seq in seqs]

    def newest_first(self, after: int = 0) -> Iterator[Item]:
        records = backwards(self._log, self.core.history.spans, after)
        return (self._items.get(record.seq) or self._item(record) for record in records)

    def keep_only(self, items: Iterable[Item]) -> None:
        self._items = {item.seq: item for item in items}

    def rewrite(self, text: str) -> str:
        for rewrite in self._rewriters:
            text = rewrite(text)
        return text

    def _item(self, record: Record) -> Item:
        item = self._items[record.seq] = self.passing(record)
        return item

    def passing(self, record: Record) -> Item:
        """An item that is not kept."""
        said = cast(Said, record.event)
        return Item(
            record.seq,
            message_of(record),
            self.core.count,
            counted=said.tokens if said.counter == self.core.counter else None,
            model=self._model,
            rewrite=self.rewrite if self._rewriters else None,
            deferred=self._deferred,
        )


@dataclass(slots=True)
class Request:
    """What a caller asks of the next prompt. `beside` is room for text that it adds itself."""

    tools: list[Json]
    focus: bool = False
    fold: bool = False
    beside: int = 0


class LogSnapshot(Snapshot):
    """The fold's `Snapshot`, read from the log. Make and use it inside one block of the log."""

    def __init__(self, items: Items, frame: Frame | None, request: Request) -> None:
        items.refresh(request.tools)
        core, context, log = items.core, items.core.context, items.core.log
        self._core, self._context, self._log, self._items = core, context, log, items
        self._history, self._sent = core.history, core.sent
        self._settings = core.settings
        self.budget = self._settings.budget
        self.taken_at = log.head, log.rollbacks
        self.tools, self.focus, self.count = request.tools, request.focus, core.count
        self.auto, self.rules = self._settings.auto, self._settings.results
        self.time = float(core.clock()) if self.auto or self.rules else 0.0
        self.system = tuple(self._history.system)
        if not (self.system or core.setup.isolated or core.setup.private):
            self.system = tuple(log.view(History, "main").system)

        earlier = self._earlier_frame() if self._sent.rewound else None
        self.went_back = earlier is not None
        inherited = None if frame else self._parents_frame(request)
        self.inherits = inherited is not None
        frame = self.frame = earlier or frame or inherited
        self._since_prompt, self._since_message = (frame.seq, frame.last.upto) if frame else (0, 0)
        self.forced = self._forced(frame) if frame else ""
        if request.fold and not (frame and frame.last.reason == Reason.ASKED and not self._unsent):
            self.forced = Reason.ASKED
        self.last = frame.entries if frame else None
        self.has_folded = bool(frame and frame.fold.reason)
        self.used, self.rent = (sum(frame.last.sizes[1:]), frame.last.rent) if frame else (0, 0)
        extends = frame and not self.forced
        fixed = frame.last.sizes[0] if frame and extends else self.tools_tokens + size(self.lead)
        self.room = core.room - fixed - request.beside
        is_true = frame and (self.went_back or not self._sent.rewound)
        self.summary = frame.fold.summary if frame and is_true else ""

    def prices(self) -> Prices:
        sent, terms = self._sent, self._settings.cache_terms(self._sent.long_cache)
        is_cold = bool(sent.at) and self.time - sent.at >= sent.lifetime(terms.ttl)
        return Prices(terms.read, terms.write, is_cold)

    @cached_property
    def lead(self) -> list[Entry]:
        return system_entries(self._items.at(self.system))

    @cached_property
    def tools_tokens(self) -> int:
        return self.count(tools_text(self.tools))

    def moved(self) -> bool:
        spans = self._history.spans
        branched = bool(spans) and spans[0].context != self._context
        # No reply can have been made with our own tools on offer before our first prompt.
        offers_own = any(map(tools_text(self.tools).__contains__, OWN_TOOLS))
        return self.frame is not None or branched or offers_own

    @property
    def has_news(self) -> bool:
        return self._unsent != [] or bool(self._notices) or self.inherits

    def holds(self, seq: int) -> bool:
        """Whether the message at `seq` is in the history."""
        spans = (span for span in self._history.spans if span.first <= seq <= span.last)
        return any(span.context == self._log.get(seq).event.key for span in spans)

    def item(self, seq: int) -> Item:
        return self._items.at([seq])[0]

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

    def material(self, policy: Policy) -> Material:
        story, spans = self._story(), self._history.spans
        is_deep = not (self.focus or (story.lasting and story.lasting.may_last))
        steps = self._steps(policy.reach(is_deep))
        unfolded = (e for step in steps if step.seq > story.upto for e in step.exchanges)
        if not is_deep and any(exchange.points_back for exchange in unfolded):
            steps = self._steps(policy.reach(deep=True))
        oldest = steps[0].seq if steps else 0
        quoted = self._items.at(seq for seq in story.quoted if seq < oldest)
        first = self._items.at(r.seq for r in islice(forwards(self._log, spans), _FIRST_MESSAGES))
        if is_deep or self.focus:  # no fold reads further back than this one, so forget the rest
            found = (piece.item for step in steps for piece in step.pieces)
            self._items.keep_only([*first, *quoted, *found])
        carried = repair(quoted)
        for step in carried:  # a result that is missing here was only not quoted
            step.exchanges = [exchange for exchange in step.exchanges if exchange.result]
        apply_rules([*carried, *steps], self.rules)
        tests = [test for source in self._core.sources() if (test := source.spent(self._context))]
        summarises = (self._core.summarize and not self.focus) or self.summary
        return Material(
            steps,
            repair(first),
            self.item,
            story,
            self._backlog(story.upto, oldest) if story.upto < oldest else (),
            carried,
            self.sections(),
            self.notices(),
            spent=lambda seq: any(test(seq) for test in tests),
            for_summary=int(min(self.room, tuning.WORK) * tuning.SUMMARY) if summarises else 0,
        )

    def reminder(self, sent: Sequence[Entry], added: list[Entry], folded: bool) -> list[Entry]:
        said = [entry for entry in added if not entry.joins]
        if not said or said[-1].kind != "message" or said[-1].seq != self._history.last:
            return []
        (ask,) = self._items.at([said[-1].seq])
        if ask.message.role != "user":
            return []
        before = [*sent, *(entry for entry in added if entry is not said[-1])]
        entry = reminders.reminder(self._core, ask, before, self.room, folded=folded)
        return [entry] if entry else []

    def _forced(self, frame: Frame) -> str:
        if self._sent.rewound and not self.went_back:
            return Reason.REWOUND
        if self._settings.results_changed > frame.seq:
            return Reason.RULES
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
        reasons = (s.withdrawn(self._context, frame.seq) for s in self._core.sources())
        return next(filter(None, reasons), "")

    @cached_property
    def _unsent(self) -> list[Item] | None:
        return self._since(self._since_message)

    @cached_property
    def _notices(self) -> list[Section | Event]:
        fresh = self._unsent
        if fresh is None:
            fresh = list(islice(self._items.newest_first(self._since_message), _MOST_FRESH))
            fresh.reverse()
        records = [self._log.get(item.seq) for item in fresh]
        asked = self._context, self._since_prompt, records, self._share
        told = [source.notices(*asked) for source in self._core.sources()]
        unseen = dict.fromkeys(seq for r in records for seq in cast(Appended, r.event).unseen)
        if said := "\n\n".join(words_of(item.message.parts) for item in self._items.at(unseen)):
            told.append([Section(wording.UNSEEN, said, quoted=False)])
        return self._rewritten(told)

    @cached_property
    def _sections(self) -> list[Section | Event]:
        return self._rewritten(s.sections(self._context, self._share) for s in self._core.sources())

    @property
    def _share(self) -> int:
        return max(0, int(self.room * tuning.ONE_SECTION))

    def _rewritten(self, told: Iterable[Sequence[Section | Event]]) -> list[Section | Event]:
        return [
            replace(each, text=self._items.rewrite(each.text))
            if isinstance(each, Section) and not each.required
            else each
            for some in told
            for each in some
        ]

    def _since(self, seq: int) -> list[Item] | None:
        items, total = [], 0
        for item in self._items.newest_first(seq):
            items.append(item)
            if (total := total + min(item.size, self.budget // 2)) > 3 * self.budget:
                return None
        return items[::-1]

    def _earlier_frame(self) -> Frame | None:
        """The newest prompt that holds nothing which has been hidden since."""
        for record in islice(self._log.read("prompt", self._context, reverse=True), _LOOKED_BACK):
            if self.holds(cast(Prompted, record.event).upto):
                return Frame.ending_at(self._log, record)
        return None

    def _parents_frame(self, request: Request) -> Frame | None:
        """For a branch's first prompt: its parent's last, if it would be told just the same."""
        core, parent = self._core, self._core.setup.parent
        if not parent or core.setup.isolated or core.setup.private or self._settings.project:
            return None
        frame = cast(Frame | None, self._log.local.get("frames", {}).get(parent))
        if not frame or frame.seq != self._log.view(Sent, parent).last or request.fold:
            return None
        if not self.holds(frame.last.upto) or self._forced(frame):
            return None
        share = int(core.room * tuning.ONE_SECTION)
        is_alike = all(
            source.sections(self._context, share) == source.sections(parent, share)
            for source in core.sources()
        )
        return frame if is_alike else None

    def _story(self) -> Story:
        """The newest that still holds: this context's, or that of one which it branched from."""
        since = self._settings.results_changed
        for context in dict.fromkeys(
            [self._context, *(s.context for s in self._history.spans[::-1])]
        ):
            folds = self._log.read("fold", context, after=since, reverse=True)
            if self.frame and context == self._context and self.frame.base > since:
                folds = chain([self._log.get(self.frame.base)], folds)
            for fold in (cast(Folded, record.event) for record in islice(folds, _LOOKED_BACK)):
                is_alike = (fold.counter, fold.focus) == (self._core.counter, self.focus)
                story = is_alike and Story.decoded(fold.story, entries_of(self._log, fold))
                if story and self.holds(story.newest):
                    return story
        return Story()

    def _backlog(self, start: int, stop: int) -> Iterator[Step]:
        """The steps from `start` and before `stop`, read a few at a time."""
        newer = forwards(self._log, self._history.spans, after=max(0, start - 1))
        records = takewhile(lambda record: record.seq < stop, newer)
        chunk: list[Item] = []
        for item in chain(map(self._items.passing, records), [None]):
            ends_step = len(chunk) >= _CHUNK and chunk[-1].message.role != "assistant"
            if item is None or (ends_step and item.message.role == "assistant"):
                apply_rules(steps := repair(chunk), self.rules)
                yield from steps
                chunk = []
            chunk += [item] if item else []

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
