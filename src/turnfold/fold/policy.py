"""When a prompt grows, and how deep it is folded when it cannot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from turnfold.events.core import Entry, Mention
from turnfold.events.sources import Section
from turnfold.fold import tuning, wording
from turnfold.fold.clip import shares
from turnfold.fold.entries import (
    PAUSE,
    finish,
    lay,
    notice,
    opening_reply,
    page_texts,
    shortened,
    size,
)
from turnfold.fold.steps import Step
from turnfold.tokens import JOIN_OVERHEAD, MESSAGE_OVERHEAD, Count


@dataclass(slots=True)
class Layout:
    entries: list[Entry]
    mentions: Sequence[Mention] = ()
    kept_from: int = 0
    """The `seq` of the oldest step that is kept."""
    story: bytes = b""
    summary_at: int | None = None
    """The place among the entries at which room has been left for a summary."""
    for_summary: int = 0


@dataclass(slots=True)
class Policy:
    """`room` is what the tools and the system prompt leave of the budget."""

    room: int
    count: Count
    work: int = tuning.WORK

    def grow(
        self, steps: Sequence[Step], notices: Sequence[Section], used: int, *, moved: bool
    ) -> Layout | None:
        """The entries that extend a prompt which takes `used` of the room, if they fit."""
        return self._whole(steps, self.notices(notices, self.room), self.room - used, moved=moved)

    def start(
        self,
        steps: Sequence[Step],
        sections: Sequence[Section],
        notices: Sequence[Section],
        *,
        moved: bool,
    ) -> Layout | None:
        """A new prompt with every step in it, if they fit."""
        standing = sections_entry(
            "standing", sections, self.count, int(self.room * tuning.SECTIONS)
        )
        told = self.notices(notices, self.room, sections)
        opens_in_reply = not standing and bool(steps) and steps[0].kind == "turn"
        room = self.room - (PAUSE.tokens if opens_in_reply else size(standing))
        rest = self._whole(steps, told, room, moved=moved or bool(standing))
        if rest and not moved and voids_thinking(steps, rest.entries):
            return self.start(steps, sections, notices, moved=True)
        if rest and not standing and not rest.entries:
            return Layout([PAUSE]) if PAUSE.tokens <= self.room else None
        if rest and opens_in_reply:
            return Layout(opening_reply(rest.entries))
        return rest and Layout([*standing, *rest.entries])

    def allowance(self, newest: Step | None, free: int) -> int:
        """The most that a fold keeps. It depends on sizes alone, so that `fit` can foresee it."""
        work = min(free, self.work)
        depth = work * tuning.share(tuning.DEPTH, work)
        if newest is None:
            return int(depth)
        wanted = self.newest_room(newest, free) + work * tuning.share(tuning.BESIDE_NEWEST, work)
        return int(min(free * tuning.FULLEST, max(depth, wanted, tuning.LEAST_KEPT)))

    def reach(self, deep: bool) -> int:
        """How many messages a fold reads back, besides those that the last one quoted."""
        shallow = min(self.room, self.work) // tuning.TOKENS_A_CANDIDATE
        return tuning.MOST_CANDIDATES if deep else max(tuning.FEWEST_CANDIDATES, shallow)

    def newest_room(self, step: Step, free: int) -> int:
        laid = lay(step, self.count)
        whole = laid.size if laid else 0
        if step.kind == "user":
            return min(whole, int(free * tuning.WHOLE_ASK))
        if whole > free * tuning.WHOLE_STEP:
            pages = page_texts(step, self.count).items()
            whole -= sum(item.tokens[part] - tokens for (item, part), (_, tokens) in pages)
        clipped = int(free * tuning.share(tuning.CLIPPED_STEP, free))
        return whole if whole <= free * tuning.WHOLE_STEP else clipped

    def _whole(
        self, steps: Sequence[Step], notices: list[Entry], room: int, *, moved: bool
    ) -> Layout | None:
        """Every step, with only the newest clipped, and only if a fold would clip it too."""
        laid = [step for each in steps if (step := lay(each, self.count, moved=moved))]
        if size(entries := finish(laid, notices)) <= room:
            return Layout(entries)
        if not steps or size(entries) - laid[-1].size >= room:
            return None
        tokens = self.newest_room(steps[-1], self.room)
        if size(entries) - laid[-1].size + tokens > room:
            return None
        clipped = lay(steps[-1], self.count, room=tokens, moved=moved)
        return Layout(finish([*laid[:-1], clipped], notices)) if clipped else None

    def notices(
        self, notices: Sequence[Section], free: int, sections: Sequence[Section] = ()
    ) -> list[Entry]:
        """Their entries, but for those that only repeat one of the prompt's `sections`."""
        titles = {section.title for section in sections}
        news = [section for section in notices if section.title not in titles]
        entries, room = [], int(free * tuning.NOTICES)
        for place, section in enumerate(news):
            share = room if place == len(news) - 1 else room * 2 // 3
            if entry := notice(section, self.count, share):
                entries.append(entry)
                room -= 0 if section.required else entry.tokens
        return entries


def least_standing(sections: Sequence[Section], count: Count) -> int:
    """The size of the sections that must be sent whole."""
    return size(sections_entry("standing", [s for s in sections if s.required], count, 0))


def sections_entry(
    kind: Literal["standing", "ledger"], sections: Sequence[Section], count: Count, room: int
) -> list[Entry]:
    """One entry, or none. The sections that are not required share `room`."""
    title = wording.STANDING if kind == "standing" else wording.LEDGER
    blocks = [wording.section(section) for section in sections if section.required]
    room -= 0 if blocks else MESSAGE_OVERHEAD + count(title)
    optional = [section for section in sections if not section.required]
    wanted = [count(wording.section(section)) + JOIN_OVERHEAD for section in optional]
    notes = [section.note for section in sections if section.note]
    for section, want, share in zip(optional, wanted, shares(wanted, room), strict=True):
        if text := shortened(section, share - JOIN_OVERHEAD, count):
            blocks.append(text)
        if share < want:
            notes.append(f"{section.title} was {'shortened' if text else 'left out'} to fit.")
    text, lasts = "\n\n".join([title, *blocks]), kind == "standing"
    entry = Entry(kind, MESSAGE_OVERHEAD + count(text), text=text, why=" ".join(notes), lasts=lasts)
    return [entry] if blocks else []


def voids_thinking(steps: Sequence[Step], entries: Sequence[Entry]) -> bool:
    """Whether signed thinking follows something that its model did not see as it now stands."""
    bound = {p.item.seq for step in steps for p in step.said if p.item.has_bound_thinking}
    changed = False
    for entry in entries:
        if changed and entry.seq in bound:
            return True
        is_as_given = entry.kind == "message" or entry.parts is not None
        changed = changed or not is_as_given or bool(entry.edits)
    return False
