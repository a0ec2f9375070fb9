"""The decision before each model call: the same prompt, a grown one, or a new one.

`decide` is a pure function of a snapshot. It takes no lock, reads no clock and writes nothing, so
its caller can drop the answer and ask again when the log has moved on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from turnfold.events.core import Entry, Reason
from turnfold.events.sources import Section
from turnfold.fold.brief import least_brief
from turnfold.fold.folding import Material, fold
from turnfold.fold.items import Item
from turnfold.fold.laying import size
from turnfold.fold.policy import LEAST_ROOM, Layout, Policy
from turnfold.fold.steps import Step, repair
from turnfold.tokens import Count


class Snapshot(Protocol):
    """A context at one moment. Its methods only read, and are there so that little need be read."""

    count: Count
    room: int
    """What the tools and the system prompt leave of the budget."""
    focus: bool
    last: Sequence[Entry] | None
    """The entries of the last prompt, if there was one."""
    used: int
    """How much of the room that prompt takes."""
    forced: str
    """Why it cannot be extended, whatever its size; else empty."""
    has_folded: bool

    @property
    def moved(self) -> bool:
        """Whether the history's replies were made under another prompt than a new one would be."""

    def unsent(self) -> Sequence[Item] | None:
        """The messages since the last prompt, or None if they plainly cannot all fit."""

    def whole(self) -> Sequence[Item] | None:
        """The same for the whole history."""

    def notices(self) -> Sequence[Section]: ...

    def sections(self) -> Sequence[Section]: ...

    def material(self, policy: Policy, reason: str) -> Material: ...

    def reminder(self, sent: Sequence[Entry], added: list[Entry], folded: bool) -> list[Entry]:
        """A notice of what was folded, if what is `added` ends in a user's question about it."""


@dataclass(slots=True)
class Grown:
    """The last prompt, with `added` after it. With nothing added, it is the same prompt."""

    added: list[Entry] = field(default_factory=list)


@dataclass(slots=True)
class Rebuilt:
    """A new prompt. A context's first has no `reason` if the whole history is in it."""

    reason: str
    layout: Layout
    left: Sequence[Step] = ()
    """The steps that were folded, as far back as they were read."""


@dataclass(slots=True)
class NoRoom:
    lacking: int


def decide(now: Snapshot) -> Grown | Rebuilt | NoRoom:
    policy, reason = Policy(now.room, now.count), now.forced
    if now.last is not None and not reason:
        grown = _grow(now, policy)
        if isinstance(grown, Grown):
            return grown
        reason = grown
    if reason != Reason.FULL and not now.focus and (items := now.whole()) is not None:
        whole = policy.start(repair(items), now.sections(), now.notices(), moved=now.moved)
        if whole:
            _remind(now, whole, folded=False)
            return Rebuilt(reason, whole)
    return _fold(now, policy, reason or (Reason.FOCUS if now.focus else Reason.FULL))


def _grow(now: Snapshot, policy: Policy) -> Grown | Reason:
    """The last prompt with what is new, or else the reason for a fold."""
    unsent, notices = now.unsent(), now.notices()
    if unsent == [] and not notices and now.used <= now.room:
        return Grown()
    if now.focus:
        return Reason.FOCUS
    steps = repair(unsent or ())
    grown = None if unsent is None else policy.grow(steps, notices, now.used)
    if grown is None:
        return Reason.FULL
    if any(piece.item.has_bound_thinking for step in steps[1:] for piece in step.said):
        return Reason.THINKING
    added = grown.entries
    added += now.reminder(now.last or (), added, now.has_folded)
    return Grown(added) if now.used + size(added) <= now.room else Reason.FULL


def _fold(now: Snapshot, policy: Policy, reason: str) -> Rebuilt | NoRoom:
    if (lacking := least_brief(now.sections(), now.count) + LEAST_ROOM - now.room) > 0:
        return NoRoom(lacking)
    material = now.material(policy, reason)
    layout = fold(policy, material, focus=now.focus)
    if not now.focus:
        _remind(now, layout, folded=True)
    left = [step for step in material.steps if not 0 < layout.kept_from <= step.seq]
    return Rebuilt(reason, layout, left)


def _remind(now: Snapshot, layout: Layout, *, folded: bool) -> None:
    reminder = now.reminder((), layout.entries, folded)
    if size(layout.entries + reminder) <= now.room:
        layout.entries += reminder
