"""Gathering what a fold needs: a context's messages as items, and what state has to add."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import cast

from msgspec.structs import replace

from turnfold.conversation.core import Core
from turnfold.events.core import Said
from turnfold.events.log import Record
from turnfold.events.sources import Section
from turnfold.fold.digest import Digest
from turnfold.fold.items import Item
from turnfold.fold.policy import ONE_SECTION
from turnfold.fold.steps import Step, repair
from turnfold.state.history import History, backwards, message_of

_MOST_FRESH = 32


class Gatherer:
    """Keeps items from one prompt to the next, so that a message is measured and read once.

    Use it inside a block of the log, after `refresh`.
    """

    def __init__(self, core: Core, context: str) -> None:
        self._core = core
        self._log = core.log
        self._context = context
        self._items: dict[int, Item] = {}
        self._model = ""
        self._rewriters: list[Callable[[str], str]] = []
        self._rollbacks = 0

    def refresh(self) -> None:
        """Forget the items if they would now come out differently."""
        rewriters = [found for source in self._core.sources() if (found := source.rewriter())]
        now = self._core.settings.model, rewriters, self._log.rollbacks
        if now != (self._model, self._rewriters, self._rollbacks):
            self._model, self._rewriters, self._rollbacks = now
            self._items = {}

    def items(self, seqs: Iterable[int]) -> list[Item]:
        return [self._items.get(seq) or self._item(self._log.get(seq)) for seq in seqs]

    def since(self, seq: int) -> list[Item] | None:
        """The messages after `seq`, or None once it is plain that they cannot all be sent."""
        budget = self._core.settings.budget
        items, total = [], 0
        for item in self._newest_first(seq):
            items.append(item)
            if (total := total + min(item.size, budget // 2)) > 3 * budget:
                return None
        return items[::-1]

    def fresh(self, seq: int, unsent: list[Item] | None) -> list[Record]:
        """The messages after `seq` that notices may be about: `unsent`, or else the newest."""
        if unsent is None:
            unsent = list(islice(self._newest_first(seq), _MOST_FRESH))[::-1]
        return [self._log.get(item.seq) for item in unsent]

    def asks(self) -> list[Item]:
        return self.items(seq for seq, _ in self._history.asks)

    def compaction(self) -> Step | None:
        seq = self._history.compaction
        steps = repair(self.items([seq])) if seq else []
        return next((step for step in steps if not step.exchanges), None)

    def steps(self, reach: int) -> list[Step]:
        """The newest `reach` messages, and as many more as make the oldest step whole."""
        has_calls = bool(self._history.calls)
        found: list[Item] = []
        for item in self._newest_first():
            may_end = len(found) >= reach and item.message.role != "assistant"
            if may_end and (found[-1].message.role == "assistant" or not has_calls):
                break
            found.append(item)
        return repair(reversed(found))

    def carried(self, before: Digest, steps: list[Step]) -> list[Step]:
        """What the last digest quoted from before these steps."""
        oldest = steps[0].seq if steps else 0
        quoted = self.items(sorted({m.seq for m in before.mentions if m.seq < oldest}))
        if not before.may_last:  # this fold reaches furthest, so no later one needs the rest
            found = (piece.item for step in steps for piece in step.pieces)
            self._items = {item.seq: item for item in (*self.asks(), *quoted, *found)}
        carried = repair(quoted)
        for step in carried:  # a result that is missing here was only not quoted
            step.exchanges = [exchange for exchange in step.exchanges if exchange.result]
        return carried

    def sections(self, room: int) -> list[Section]:
        share = _share(room)
        found = (source.sections(self._context, share) for source in self._core.sources())
        return [self._rewritten(section) for sections in found for section in sections]

    def notices(self, since: int, fresh: list[Record], room: int) -> list[Section]:
        asked = self._context, since, fresh, _share(room)
        found = (source.notices(*asked) for source in self._core.sources())
        return [self._rewritten(notice) for notices in found for notice in notices]

    def withdrawn(self, since: int) -> str:
        reasons = (source.withdrawn(self._context, since) for source in self._core.sources())
        return next(filter(None, reasons), "")

    def spent(self) -> Callable[[int], bool]:
        tests = [test for source in self._core.sources() if (test := source.spent(self._context))]
        return lambda seq: any(test(seq) for test in tests)

    @property
    def _history(self) -> History:
        return self._log.view(History, self._context)

    def _newest_first(self, after: int = 0) -> Iterator[Item]:
        records = backwards(self._log, self._history.spans, after)
        return (self._items.get(record.seq) or self._item(record) for record in records)

    def _item(self, record: Record) -> Item:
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

    def _rewritten(self, section: Section) -> Section:
        return section if section.required else replace(section, text=self._rewrite(section.text))

    def _rewrite(self, text: str) -> str:
        for rewrite in self._rewriters:
            text = rewrite(text)
        return text


def _share(room: int) -> int:
    return max(0, int(room * ONE_SECTION))
