"""When a prompt grows, and how deep it is folded when it cannot."""

from collections.abc import Sequence
from dataclasses import dataclass

from turnfold.events.core import Entry, Lasting, Mention
from turnfold.events.sources import Section
from turnfold.fold.brief import write_brief
from turnfold.fold.digest import Digest
from turnfold.fold.laying import PAUSE, finish, lay, notice, opening_reply, size
from turnfold.fold.steps import Step
from turnfold.tokens import Count

LEAST_ROOM = 128
LEAST_KEPT = 200  # in a tiny room, the first and the latest message come before a deep fold
MOST_CANDIDATES = 600
FEWEST_CANDIDATES = 60
TOKENS_A_CANDIDATE = 130

# Shares of the room that tools, system prompt and pins leave. A pair is for a small room and for
# a large one: the work at hand is much the same size in both, so a small one keeps more of itself.
SMALL, LARGE = 8_000, 32_000
DEPTH = (0.62, 0.57)  # all that a fold keeps
BESIDE_NEWEST = (0.5, 0.4)  # what it keeps besides a large newest step
FULLEST = 0.95
WHOLE_STEP = 0.6  # a step up to this size is never clipped
CLIPPED_STEP = (0.4, 0.25)
WHOLE_ASK = 0.85
SECTIONS = 0.3
ONE_SECTION = 0.2
NOTICES = 0.25
SUMMARY = 0.1


@dataclass(slots=True)
class Layout:
    entries: list[Entry]
    mentions: Sequence[Mention] = ()
    kept_from: int = 0
    """The `seq` of the oldest step that is kept."""
    lasting: Lasting | None = None
    summary_at: int | None = None
    """The place among the entries at which room has been left for a summary."""
    for_summary: int = 0


@dataclass(slots=True)
class Policy:
    """`room` is what the tools and the system prompt leave of the budget."""

    room: int
    count: Count

    def grow(self, steps: Sequence[Step], notices: Sequence[Section], used: int) -> Layout | None:
        """The entries that extend a prompt which takes `used` of the room, if they fit."""
        return self._whole(steps, self.notices(notices, self.room), self.room - used, moved=False)

    def start(
        self,
        steps: Sequence[Step],
        sections: Sequence[Section],
        notices: Sequence[Section],
        *,
        moved: bool,
    ) -> Layout | None:
        """A new prompt with every step in it, if they fit."""
        brief = write_brief(sections, (), self.count, for_sections=int(self.room * SECTIONS)).whole
        told = self.notices(notices, self.room, sections)
        opens_in_reply = not brief and bool(steps) and steps[0].kind == "turn"
        room = self.room - (PAUSE.tokens if opens_in_reply else size(brief))
        rest = self._whole(steps, told, room, moved=moved or bool(brief))
        if rest and not moved and voids_thinking(steps, rest.entries):
            return self.start(steps, sections, notices, moved=True)
        if rest and not brief and not rest.entries:
            return Layout([PAUSE]) if PAUSE.tokens <= self.room else None
        if rest and opens_in_reply:
            return Layout(opening_reply(rest.entries))
        return rest and Layout([*brief, *rest.entries])

    def allowance(self, newest: Step | None, free: int) -> int:
        """The most that a fold keeps. It depends on sizes alone, so that `fit` can foresee it."""
        if newest is None:
            return _share(DEPTH, free)
        wanted = self.newest_room(newest, free) + _share(BESIDE_NEWEST, free)
        return int(min(free * FULLEST, max(_share(DEPTH, free), wanted, LEAST_KEPT)))

    def reach(self, before: Digest, focus: bool) -> int:
        """How many messages a fold reads back, besides those that the one `before` quoted."""
        if focus:
            return FEWEST_CANDIDATES
        shallow = max(FEWEST_CANDIDATES, self.room // TOKENS_A_CANDIDATE)
        return min(shallow, MOST_CANDIDATES) if before.may_last else MOST_CANDIDATES

    def newest_room(self, step: Step, free: int) -> int:
        laid = lay(step, self.count)
        whole = laid.size if laid else 0
        if step.kind == "user":
            return min(whole, int(free * WHOLE_ASK))
        return whole if whole <= free * WHOLE_STEP else _share(CLIPPED_STEP, free)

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
        """Their entries, but for those that only repeat one of the brief's `sections`."""
        titles = {section.title for section in sections}
        news = [section for section in notices if section.title not in titles]
        entries, room = [], int(free * NOTICES)
        for place, section in enumerate(news):
            share = room if place == len(news) - 1 else room * 2 // 3
            if entry := notice(section, self.count, share):
                entries.append(entry)
                room -= 0 if section.required else entry.tokens
        return entries


def _share(pair: tuple[float, float], room: int) -> int:
    largeness = min(1.0, max(0.0, (room - SMALL) / (LARGE - SMALL)))
    return int(room * (pair[0] + (pair[1] - pair[0]) * largeness))


def voids_thinking(steps: Sequence[Step], entries: Sequence[Entry]) -> bool:
    """Whether signed thinking follows something that its model did not see as it now stands."""
    bound = {p.item.seq for step in steps for p in step.said if p.item.has_bound_thinking}
    changed = False
    for entry in entries:
        if changed and entry.seq in bound:
            return True
        changed = changed or entry.kind != "message" or bool(entry.edits)
    return False
