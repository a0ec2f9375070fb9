"""When a prompt grows, and how its room is divided when it folds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from turnfold.events.core import Entry, Folded, Lasting, Mention
from turnfold.events.sources import Section
from turnfold.fold import wording
from turnfold.fold.brief import least_brief, write_brief
from turnfold.fold.digest import Digest, Material, write_digest
from turnfold.fold.items import Item
from turnfold.fold.laying import CLIPPED, PAUSE, Laid, finish, lay, notice, size
from turnfold.fold.steps import Step
from turnfold.tokens import JOIN_OVERHEAD, MESSAGE_OVERHEAD, Count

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
RECENT_WORK = 0.06
MAIN_ASKS = 0.3
PAST_ASK = 0.08
OTHER_ASKS = 0.05
SECTIONS = 0.3
ONE_SECTION = 0.2
NOTICES = 0.25
SUMMARY = 0.1
COMPACTION = 0.3


@dataclass(slots=True)
class Decision:
    entries: list[Entry]
    mentions: Sequence[Mention] = ()
    kept_from: int = 0
    """The `seq` of the oldest step that is kept."""
    lasting: Lasting | None = None


def reach(room: int, before: Digest) -> int:
    """How many messages a fold reads back, besides those that the one `before` quoted."""
    shallow = max(FEWEST_CANDIDATES, room // TOKENS_A_CANDIDATE)
    return min(shallow, MOST_CANDIDATES) if before.may_last else MOST_CANDIDATES


def digest_of(fold: Folded) -> Digest:
    entries = [entry for entry in fold.entries if entry.kind == "digest"]
    mentions = [mention for mention in fold.mentions if mention.how in ("excerpt", "line")]
    return Digest(entries, mentions, fold.lasting)


@dataclass(slots=True)
class Policy:
    """`room` is what the tools and the system prompt leave of the budget."""

    room: int
    count: Count

    def grow(self, steps: Sequence[Step], notices: Sequence[Section], used: int) -> Decision | None:
        """The entries that extend a prompt which takes `used` of the room, if they fit."""
        return self._whole(steps, self._notices(notices, self.room), self.room - used, moved=False)

    def start(
        self,
        steps: Sequence[Step],
        sections: Sequence[Section],
        notices: Sequence[Section],
        *,
        moved: bool,
    ) -> Decision | None:
        """A new prompt with every step in it, if they fit."""
        brief, _ = write_brief(sections, (), self.count, for_sections=int(self.room * SECTIONS))
        told = self._notices(_news(notices, sections), self.room)
        rest = self._whole(steps, told, self.room - size(brief), moved=moved or bool(brief))
        if rest and not moved and voids_thinking(steps, rest.entries):
            return self.start(steps, sections, notices, moved=True)
        if rest and not brief and not rest.entries:
            return Decision([PAUSE]) if PAUSE.tokens <= self.room else None
        return rest and Decision([*brief, *rest.entries])

    def allowance(self, newest: Step, free: int) -> int:
        """The most that a fold keeps. It depends on sizes alone, so that `fit` can foresee it."""
        wanted = self._newest_room(newest, free) + _share(BESIDE_NEWEST, free)
        return int(min(free * FULLEST, max(_share(DEPTH, free), wanted, LEAST_KEPT)))

    def fold(
        self,
        steps: Sequence[Step],
        asks: Sequence[Item],
        sections: Sequence[Section] = (),
        notices: Sequence[Section] = (),
        *,
        spent: Callable[[int], bool] = lambda seq: False,
        compaction: Step | None = None,
        before: Digest | None = None,
        carried: Sequence[Step] = (),
        summary: str = "",
        focus: bool = False,
    ) -> Decision:
        """A new prompt from candidate steps. The caller has made sure of `LEAST_ROOM`.

        `before` is the last fold's digest, or None for a caller that will not remember this one.
        `carried` are older steps that it quoted, which may be quoted again but are not whole.
        """
        pins = least_brief(sections, self.count)
        free = self.room - pins
        left = (self.allowance(steps[-1], free) if steps else _share(DEPTH, free)) - PAUSE.tokens
        told = self._notices(_news(notices, sections), free)
        left -= size(told)
        # However large the newest step is, the task keeps its opening.
        reserved = min(left, max(100, min(left // 2, 220), free // 8)) if steps[:-1] else 0
        kept = self._newest(steps, free, left - reserved)
        left -= sum(step.size for step in kept)
        first = len(steps) - len(kept)
        lead: list[Entry] = []
        if compaction and first and compaction.seq <= steps[first - 1].seq:
            laid = lay(compaction, self.count, moved=True)
            if laid and laid.size <= min(free * COMPACTION, left - reserved):
                lead, left = laid.entries, left - laid.size

        def brief_before(first: int, room: int) -> tuple[list[Entry], list[Mention]]:
            start = steps[first].seq if first < len(steps) else float("inf")
            folded = [ask for ask in asks if ask.seq < start]
            latest = max((ask.seq for ask in asks if ask.message.role == "user"), default=0)
            return self._brief(sections, folded, latest, free, pins, room)

        brief, mentions = brief_before(first, left)
        if kept and not focus:
            earliest = lead[0].seq if lead else 0
            earlier = takewhile(
                lambda s: s.seq > earliest and not spent(s.seq), steps[:first][::-1]
            )
            recent = self._recent(earlier, free, (left - size(brief) + pins) // 2)
            kept[:0] = recent
            first, left = first - len(recent), left - sum(step.size for step in recent)
        if any(first < len(steps) and mention.seq >= steps[first].seq for mention in mentions):
            brief, mentions = brief_before(first, left)
        left -= size(brief) - pins
        digest = Digest()
        if (first or carried) and not (focus and kept):
            whole = {mention.seq for mention in mentions if mention.how == "brief"}
            whole |= {e.seq for step in kept for e in step.entries if e.why != CLIPPED}
            items = (*asks, *(piece.item for step in steps[first:] for piece in step.pieces))
            held = [item for item in items if item.seq in whole]
            material = Material(
                [*carried, *steps], len(carried) + first, asks, held, spent, summary
            )
            digest = write_digest(material, left, self.count, before)
        entries = [*lead, *brief, *digest.entries, *finish(kept, told)]
        if entries == lead:
            tokens = MESSAGE_OVERHEAD + self.count(wording.ONLY_FOLDED)
            last = Entry("digest", tokens, text=wording.ONLY_FOLDED)
            entries.append(last if tokens <= free - size(lead) else PAUSE)
        kept_from = steps[first].seq if kept else 0
        return Decision(entries, [*mentions, *digest.mentions], kept_from, digest.lasting)

    def _brief(
        self,
        sections: Sequence[Section],
        asks: Sequence[Item],
        latest: int,
        free: int,
        pins: int,
        room: int,
    ) -> tuple[list[Entry], list[Mention]]:
        """A brief that takes no more than `room` beyond its pins."""
        wanted = [
            self.count(wording.section(s)) + JOIN_OVERHEAD for s in sections if not s.required
        ]
        usable = room - 32
        while True:
            state = min(sum(wanted), int(free * SECTIONS), usable * (3 if asks else 5) // 5)
            share = MAIN_ASKS if any(ask.seq == latest for ask in asks) else PAST_ASK
            main = min(max(int(free * share), 240), usable - state)
            brief, mentions = write_brief(
                sections,
                asks,
                self.count,
                for_sections=state,
                for_main_asks=main,
                for_other_asks=min(int(free * OTHER_ASKS), usable - state - main),
                latest=latest,
            )
            if (excess := size(brief) - pins - room) <= 0 or usable <= 0:
                return brief, mentions
            usable -= max(excess, 8)

    def _recent(self, newest_first: Iterable[Step], free: int, room: int) -> list[Laid]:
        """Whole steps before the newest. Excerpts serve tool work better; talk needs its thread."""
        kept, for_work = list[Laid](), free * RECENT_WORK
        for step in newest_first:
            laid = lay(step, self.count, moved=True)
            if not laid:
                break
            room -= laid.size
            for_work -= laid.size if step.exchanges else 0
            if room < 0 or for_work < 0:
                break
            kept.append(laid)
        return kept[::-1]

    def _newest(self, steps: Sequence[Step], free: int, room: int) -> list[Laid]:
        if not steps:
            return []
        for tokens in (min(room, self._newest_room(steps[-1], free)), room):
            if laid := lay(steps[-1], self.count, room=tokens, moved=True):
                return [laid]
        return []

    def _newest_room(self, step: Step, free: int) -> int:
        laid = lay(step, self.count)
        whole = laid.size if laid else 0
        if step.kind == "user":
            return min(whole, int(free * WHOLE_ASK))
        return whole if whole <= free * WHOLE_STEP else _share(CLIPPED_STEP, free)

    def _whole(
        self, steps: Sequence[Step], notices: list[Entry], room: int, *, moved: bool
    ) -> Decision | None:
        """Every step, with only the newest clipped, and only if a fold would clip it too."""
        laid = [step for each in steps if (step := lay(each, self.count, moved=moved))]
        if size(entries := finish(laid, notices)) <= room:
            return Decision(entries)
        if not steps or size(entries) - laid[-1].size >= room:
            return None
        tokens = self._newest_room(steps[-1], self.room)
        if size(entries) - laid[-1].size + tokens > room:
            return None
        clipped = lay(steps[-1], self.count, room=tokens, moved=moved)
        return Decision(finish([*laid[:-1], clipped], notices)) if clipped else None

    def _notices(self, sections: Sequence[Section], free: int) -> list[Entry]:
        entries, room = [], int(free * NOTICES)
        for place, section in enumerate(sections):
            share = room if place == len(sections) - 1 else room * 2 // 3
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


def _news(notices: Sequence[Section], sections: Sequence[Section]) -> list[Section]:
    titles = {section.title for section in sections}
    return [section for section in notices if section.title not in titles]
