"""One fold: dividing its room among the newest steps, the brief and the digest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from turnfold.events.core import Entry, Folded, Mention
from turnfold.events.sources import Section
from turnfold.fold import wording
from turnfold.fold.brief import Brief, least_brief, write_brief
from turnfold.fold.digest import Digest, Past, write_digest
from turnfold.fold.items import Item
from turnfold.fold.laying import CLIPPED, PAUSE, Laid, finish, lay, opening_reply, size
from turnfold.fold.policy import SECTIONS, Layout, Policy
from turnfold.fold.steps import Step
from turnfold.tokens import JOIN_OVERHEAD, MESSAGE_OVERHEAD

# Shares of the room that tools, system prompt and pins leave.
RECENT_WORK = 0.06
MAIN_ASKS = 0.3
PAST_ASK = 0.08
OTHER_ASKS = 0.05
COMPACTION = 0.3


@dataclass(slots=True)
class Material:
    """What a fold is made from. `steps` are the newest, and `asks` are the user's messages."""

    steps: Sequence[Step]
    asks: Sequence[Item]
    sections: Sequence[Section] = ()
    notices: Sequence[Section] = ()
    spent: Callable[[int], bool] = lambda seq: False
    compaction: Step | None = None
    before: Digest | None = None
    """The last fold's digest, or None for a caller that will not remember this one."""
    carried: Sequence[Step] = ()
    """Older steps that it quoted, which may be quoted again but are not whole."""
    for_summary: int = 0


def digest_of(folded: Folded) -> Digest:
    entries = [entry for entry in folded.entries if entry.kind == "digest"]
    mentions = [mention for mention in folded.mentions if mention.how in ("excerpt", "line")]
    return Digest(entries, mentions, folded.lasting)


def fold(policy: Policy, material: Material, *, focus: bool = False) -> Layout:
    """A new prompt. The caller has made sure of `LEAST_ROOM`."""
    return _Fold(policy, material).decide(focus)


class _Fold:
    """Each part takes what it needs of `left`, the most important first."""

    def __init__(self, policy: Policy, material: Material) -> None:
        self.policy, self.count = policy, policy.count
        self.material, self.steps = material, material.steps
        self.pins = least_brief(material.sections, self.count)
        self.free = policy.room - self.pins
        newest = self.steps[-1] if self.steps else None
        self.left = policy.allowance(newest, self.free) - PAUSE.tokens
        if not material.asks:  # the prompt may then open with a pause, as well as end with one
            self.left -= PAUSE.tokens
        self.kept: list[Laid] = []

    @property
    def first(self) -> int:
        """The place of the oldest step that is kept."""
        return len(self.steps) - len(self.kept)

    def decide(self, focus: bool) -> Layout:
        told = self.policy.notices(self.material.notices, self.free, self.material.sections)
        self.left -= size(told)
        # However large the newest step is, the task keeps its opening.
        for_task = min(self.left, max(100, min(self.left // 2, 220), self.free // 8))
        for_task = for_task if len(self.steps) > 1 else 0
        self._keep_newest(self.left - for_task)
        lead = self._compaction(self.left - for_task)

        brief = self._brief()
        if self.kept and not focus:
            room = (self.left - size(brief.whole) + self.pins) // 2
            self._keep_recent(room, lead[0].seq if lead else 0)
        kept_from = self.steps[self.first].seq if self.kept else 0
        if self.kept and any(mention.seq >= kept_from for mention in brief.mentions):
            brief = self._brief()
        opening, rest = brief.halves
        self.left -= max(size(brief.whole), size(opening + rest)) - self.pins

        for_summary = max(0, min(self.material.for_summary, self.left // 3)) if self.first else 0
        self.left -= for_summary
        digest = Digest() if focus and self.kept else self._digest(brief.mentions)
        if digest.lasting:
            entries = [*lead, *opening, digest.entries[0], *rest, *digest.entries[1:]]
        else:
            entries = [*lead, *brief.whole, *digest.entries]
        steps, summary_at = finish(self.kept, told), len(entries) if for_summary else None
        opens_in_reply = not entries and self.kept and self.steps[self.first].kind == "turn"
        entries += opening_reply(steps) if opens_in_reply else steps
        if entries == lead:
            entries.append(self._ending(self.free - size(lead)))
        mentions = [*brief.mentions, *digest.mentions]
        return Layout(entries, mentions, kept_from, digest.lasting, summary_at, for_summary)

    def _keep(self, laid: Laid) -> None:
        self.kept.insert(0, laid)
        self.left -= laid.size

    def _keep_newest(self, room: int) -> None:
        for step in self.steps[-1:]:
            usual = min(room, self.policy.newest_room(step, self.free))
            laid = lay(step, self.count, room=usual, moved=True)
            if laid := laid or lay(step, self.count, room=room, moved=True):
                self._keep(laid)

    def _keep_recent(self, room: int, after: int) -> None:
        """Whole steps before the newest. Excerpts serve tool work better; talk needs its thread."""
        for_work = self.free * RECENT_WORK
        for step in reversed(self.steps[: self.first]):
            if step.seq <= after or self.material.spent(step.seq):
                return
            if not (laid := lay(step, self.count, moved=True)):
                return
            room -= laid.size
            for_work -= laid.size if step.exchanges else 0
            if room < 0 or for_work < 0:
                return
            self._keep(laid)

    def _compaction(self, room: int) -> list[Entry]:
        """A provider's own compaction, which leads the prompt if it is small enough."""
        step = self.material.compaction
        if step and self.first and step.seq <= self.steps[self.first - 1].seq:
            laid = lay(step, self.count, moved=True)
            if laid and laid.size <= min(self.free * COMPACTION, room):
                self.left -= laid.size
                return laid.entries
        return []

    def _brief(self) -> Brief:
        """A brief that takes no more than is left, beyond its pins."""
        sections, asks, free = self.material.sections, self.material.asks, self.free
        latest = max((ask.seq for ask in asks if ask.message.role == "user"), default=0)
        if self.kept:
            asks = [ask for ask in asks if ask.seq < self.steps[self.first].seq]
        optional = (section for section in sections if not section.required)
        wanted = sum(self.count(wording.section(section)) + JOIN_OVERHEAD for section in optional)
        share = MAIN_ASKS if any(ask.seq == latest for ask in asks) else PAST_ASK
        usable = self.left - 32
        while True:
            state = min(wanted, int(free * SECTIONS), usable * (3 if asks else 5) // 5)
            main = min(max(int(free * share), 240), usable - state)
            brief = write_brief(
                sections,
                asks,
                self.count,
                for_sections=state,
                for_main_asks=main,
                for_other_asks=min(int(free * OTHER_ASKS), usable - state - main),
                latest=latest,
            )
            if (excess := size(brief.whole) - self.pins - self.left) <= 0 or usable <= 0:
                return brief
            usable -= max(excess, 8)

    def _digest(self, in_brief: Sequence[Mention]) -> Digest:
        material = self.material
        if not (folded := len(material.carried) + self.first):
            return Digest()
        whole = {mention.seq for mention in in_brief if mention.how == "brief"}
        whole |= {entry.seq for laid in self.kept for entry in laid.entries if entry.why != CLIPPED}
        kept = (piece.item for step in self.steps[self.first :] for piece in step.pieces)
        held = [item for item in (*material.asks, *kept) if item.seq in whole]
        steps = [*material.carried, *self.steps]
        past = Past(steps, folded, material.asks, held, material.spent)
        return write_digest(past, self.left, self.count, material.before)

    def _ending(self, room: int) -> Entry:
        """For a prompt that would otherwise hold nothing to answer."""
        tokens = MESSAGE_OVERHEAD + self.count(wording.ONLY_FOLDED)
        return Entry("digest", tokens, text=wording.ONLY_FOLDED) if tokens <= room else PAUSE
