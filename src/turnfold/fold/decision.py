"""The decision before each model call: the same prompt, a grown one, or a new one.

`decide` is a pure function of a snapshot, which holds the prices and the time since the last call.
It takes no lock, reads no clock and writes nothing, so its caller can drop the answer and ask again
when the log has moved on.

Under `auto`, a prompt that fits may still be folded. Each call pays to read what a fold would have
removed, as one pays rent. A fold costs the writing of a new prompt, and what the model may then
miss. Folding once the rent has added up to that cost gives the lowest bill for a history that grows
steadily, and never costs much more than the best choice for one that is about to end.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

from msgspec.structs import replace

from turnfold.events.core import Entry, Reason
from turnfold.events.sources import Section
from turnfold.fold import tuning
from turnfold.fold.entries import OUTDATED, size, stub_for
from turnfold.fold.items import Item, has_too_many_images
from turnfold.fold.layout import Material, fold
from turnfold.fold.policy import Layout, Policy, least_standing
from turnfold.fold.steps import Step, apply_rules, pattern_of, repair
from turnfold.messages import Reasoning, ToolResult
from turnfold.tokens import Count

Figures = dict[str, int]


@dataclass(frozen=True, slots=True)
class Prices:
    """What a cached token and a new one cost, against a plain one."""

    read: float
    write: float
    is_cold: bool = False
    """Whether the cache has expired since the last call."""


class Snapshot(ABC):
    """A context at one moment. Its methods only read, and are there so that little need be read.

    The defaults are those of a bare list of messages, which has no last prompt and no state.
    """

    count: Count
    room: int
    """What the tools and the system prompt leave of the budget."""
    work: int = tuning.WORK
    focus: bool = False
    rules: Mapping[str, str] = MappingProxyType({})
    auto: bool = False
    last: Sequence[Entry] | None = None
    """The entries of the prompt to go on from: the last, or after a rewind an earlier one."""
    used: int = 0
    """How much of the room that prompt takes."""
    rent: int = 0
    """The tokens sent since the last fold, beyond what a fold would have kept."""
    went_back: bool = False
    forced: str = ""
    """Why that prompt cannot be extended, whatever its size; else empty."""
    has_folded: bool = False

    @abstractmethod
    def item(self, seq: int) -> Item: ...

    @abstractmethod
    def material(self, policy: Policy) -> Material: ...

    def prices(self) -> Prices:
        return Prices(1, 1)

    def moved(self) -> bool:
        """Whether the history's replies were made under another prompt than a new one would be."""
        return False

    def unsent(self) -> Sequence[Item] | None:
        """The messages since that prompt, or None if they plainly cannot all fit."""
        return None

    def whole(self) -> Sequence[Item] | None:
        """The same for the whole history."""
        return None

    def notices(self) -> Sequence[Section]:
        return ()

    def sections(self) -> Sequence[Section]:
        return ()

    def reminder(self, sent: Sequence[Entry], added: list[Entry], folded: bool) -> list[Entry]:
        """A notice that bears on the user's question, if what is `added` ends in one."""
        return []


@dataclass(slots=True)
class Grown:
    """The last prompt, with `added` after it. With nothing added, it is the same prompt."""

    added: list[Entry] = field(default_factory=list)
    rent: int = 0
    amended: Sequence[Entry] | None = None
    """What stands before `added` instead, for the `reason` given, if it is not the last prompt."""
    reason: str = ""


@dataclass(slots=True)
class Rebuilt:
    """A new prompt. A context's first has no `reason` if the whole history is in it."""

    reason: str
    layout: Layout
    left: Sequence[Step] = ()
    """The steps that have just been folded, as far back as they were read."""
    figures: Figures = field(default_factory=dict)


@dataclass(slots=True)
class NoRoom:
    lacking: int


def decide(now: Snapshot) -> Grown | Rebuilt | NoRoom:
    policy = Policy(now.room, now.count, tuning.AUTO_WORK if now.auto else now.work)
    reason, figures = now.forced, {"room": now.room}
    if now.last is not None and not reason:
        grown = _grow(now, now.last, policy, figures)
        if isinstance(grown, Grown):
            return grown
        reason = grown
    must_shrink = reason in (Reason.FULL, Reason.PAYS, Reason.COLD, Reason.ASKED) or now.focus
    items = None if must_shrink else now.whole()
    if items is not None and not has_too_many_images(items):
        apply_rules(steps := repair(items), now.rules)
        whole = policy.start(steps, now.sections(), now.notices(), moved=now.moved())
        # A new prompt is written in full in any case, as when the cache has expired.
        if whole and not _pays(now, policy, size(whole.entries), 0, True, figures):
            _remind(now, whole, folded=False)
            return Rebuilt(reason, whole)
        reason = reason or (Reason.PAYS if whole else Reason.FULL)
    return _fold(now, policy, reason or (Reason.FOCUS if now.focus else Reason.FULL), figures)


def _grow(now: Snapshot, last: Sequence[Entry], policy: Policy, figures: Figures) -> Grown | Reason:
    """The prompt with what is new, or else the reason for a fold."""
    unsent, notices = now.unsent(), now.notices()
    if unsent == [] and not notices and now.used <= now.room and not now.went_back:
        return Grown(rent=now.rent)
    if now.focus:
        return Reason.FOCUS
    steps = repair(unsent or ())
    amended = _without_outdated(now, last, apply_rules(steps, now.rules))
    used = now.used - (size(last) - size(amended) if amended else 0)
    grown = None if unsent is None else policy.grow(steps, notices, used, moved=bool(amended))
    if grown is None:
        new = sum(item.size for item in unsent or ())
        figures |= {"last prompt": used} | ({"new messages": new} if unsent else {})
        return Reason.FULL
    if any(item.image_sides for item in unsent or ()):
        sent = (e for e in (*(amended or last), *grown.entries) if e.seq and e.why != OUTDATED)
        if has_too_many_images(now.item(entry.seq) for entry in sent):
            return Reason.IMAGES
    if any(piece.item.has_bound_thinking for step in steps[1:] for piece in step.said):
        return Reason.THINKING
    added = grown.entries + now.reminder(last, grown.entries, now.has_folded)
    figures |= {"last prompt": used, "new messages": size(added)}
    if (used := used + size(added)) > now.room:
        return Reason.FULL
    rent = now.rent + max(0, used - policy.allowance(None, now.room))
    if now.auto and _pays(now, policy, used, rent, is_cold := now.prices().is_cold, figures):
        return Reason.COLD if is_cold else Reason.PAYS
    if amended or now.went_back:
        reason = Reason.REWOUND if now.went_back else Reason.OUTDATED
        return Grown(added, rent, amended or last, reason)
    return Grown(added, rent)


def _pays(now: Snapshot, policy: Policy, used: int, rent: int, cold: bool, to: Figures) -> bool:
    """Whether to fold a prompt that fits. If so, the reckoning is added `to` the figures."""
    kept = policy.allowance(None, now.room)
    if not now.auto or used < kept * tuning.LEAST_GAIN:
        return False
    prices = now.prices()
    saving = prices.read * rent + (prices.write * (used - kept) if cold else 0)
    cost = tuning.MISSED + (0 if cold else (prices.write - prices.read) * kept)
    if saving >= cost:
        to |= {"expected saving": int(saving), "expected cost": int(cost)}
    return saving >= cost


def _without_outdated(now: Snapshot, last: Sequence[Entry], patterns: set[str]) -> list[Entry]:
    """The prompt with a stub for each result under these patterns, if that pays. Else nothing."""
    entries, names, changed, rewritten = list(last), dict[str, str](), False, 0
    for place, entry in enumerate(last if patterns else ()):
        if entry.kind == "message" and entry.why != OUTDATED:
            item = now.item(entry.seq)
            names |= {call.id: call.name for call in item.message.tool_calls}
            for index in entry.parts or range(len(item.tokens)):
                part, edits = item.message.parts[index], entry.edits or {}
                if isinstance(part, Reasoning) and part.bound and changed and index not in edits:
                    tokens = entry.tokens - item.tokens[index]
                    entry = replace(entry, tokens=tokens, edits=edits | {index: ""})
                elif isinstance(part, ToolResult):
                    is_old = pattern_of(names.get(part.call_id, ""), now.rules) in patterns
                    if is_old and (stub := stub_for(item, index, now.count)):
                        tokens, changed = item.size_of([index], {index: stub[1]}), True
                        entry = replace(entry, tokens=tokens, edits={index: stub[0]}, why=OUTDATED)
        entries[place] = entry
        rewritten += entry.tokens * changed
    if not changed:
        return []
    prices = now.prices()
    saving = (size(last) - size(entries)) * prices.read * tuning.CALLS_AHEAD
    return entries if prices.is_cold or saving >= rewritten * (prices.write - prices.read) else []


def _fold(now: Snapshot, policy: Policy, reason: str, figures: Figures) -> Rebuilt | NoRoom:
    if (lacking := least_standing(now.sections(), now.count) + tuning.LEAST_ROOM - now.room) > 0:
        return NoRoom(lacking)
    material = now.material(policy)
    before = material.story.upto
    layout = fold(policy, material, focus=now.focus)
    if not now.focus:
        _remind(now, layout, folded=True)
    left = [step for step in material.steps if before < step.seq <= material.story.upto]
    return Rebuilt(reason, layout, left, figures)


def _remind(now: Snapshot, layout: Layout, *, folded: bool) -> None:
    reminder = now.reminder((), layout.entries, folded)
    if size(layout.entries + reminder) + layout.for_summary <= now.room:
        layout.entries += reminder
