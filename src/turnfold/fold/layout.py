"""One fold: dividing its room among standing context, thread, ledger, excerpts and newest steps."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from turnfold.events.core import Entry
from turnfold.events.sources import Section
from turnfold.fold import thread, tuning, wording
from turnfold.fold.clip import shares, shrink
from turnfold.fold.entries import CLIPPED, PAUSE, Laid, finish, lay, opening_reply, size
from turnfold.fold.excerpts import Excerpts, Lasting, Past, choose_excerpts
from turnfold.fold.items import Item, has_too_many_images
from turnfold.fold.ledger import Ledger
from turnfold.fold.notes import Note, is_wrapped, notes_of
from turnfold.fold.policy import Layout, Policy, least_standing, sections_entry
from turnfold.fold.steps import Piece, Step, repair
from turnfold.fold.thread import Place, Segment
from turnfold.messages import Media, Opaque, Text, has_compaction, words_of
from turnfold.tokens import MESSAGE_OVERHEAD

_VERSION = 2
"""Raise it when a story's fields change. Stored ones are then worked out again from the log."""


class Story(Struct):
    """What a fold hands to the next, so that no step is condensed twice. It is only a cache."""

    version: int = _VERSION
    upto: int = 0
    """The `seq` of the newest step that has been folded."""
    newest: int = 0
    """That of the newest message in those steps. The story holds until that is hidden."""
    opening: int = 0
    """That of the last step of the opening."""
    end: Place = Place()
    replied: bool = False
    standing: list[list[int]] = []
    """The messages of each step that outlasts every fold, other than the opening."""
    compaction: list[int] = []
    """Those of the provider's newest compaction."""
    thread: list[Segment] = []
    ledger: Ledger = msgspec.field(default_factory=Ledger)
    lasting: Lasting | None = None
    sources: list[tuple[str, list[int]]] = []
    """Steps that later ones may need, such as code that is still making calls, by their keys."""
    quoted: list[int] = []
    """The messages that excerpts were taken from."""

    def encoded(self) -> bytes:
        """Without the lasting excerpts' text, which the fold's entries have."""
        lasting = self.lasting and replace(self.lasting, entry=PAUSE)
        return msgspec.msgpack.encode(replace(self, lasting=lasting))

    @staticmethod
    def decoded(data: bytes, entries: Iterable[Entry]) -> "Story | None":
        with suppress(msgspec.DecodeError):
            story = msgspec.msgpack.decode(data, type=Story)
            entry = next((e for e in entries if e.kind == "excerpts" and e.lasts), None)
            story.lasting = replace(story.lasting, entry=entry) if story.lasting and entry else None
            return story if story.version == _VERSION else None
        return None


@dataclass(slots=True)
class Material:
    """What a fold is made from."""

    steps: Sequence[Step]
    """The newest."""
    first_steps: Sequence[Step]
    """The oldest, as far as the first reply."""
    item: Callable[[int], Item]
    story: Story = field(default_factory=Story)
    backlog: Iterable[Step] = ()
    """Those that are older than `steps` and not yet in the story."""
    carried: Sequence[Step] = ()
    """Older steps that the last fold quoted, which may be quoted again but are not whole."""
    sections: Sequence[Section] = ()
    notices: Sequence[Section] = ()
    spent: Callable[[int], bool] = lambda seq: False
    for_summary: int = 0
    remembered: bool = True
    """Whether there will be a next fold to hand the story to."""


def opening_of(first_steps: Iterable[Step]) -> list[Step]:
    """The messages before the first reply: a client's rules files, and the first request."""
    steps = islice(first_steps, tuning.OPENING_STEPS + 1)
    found = list(takewhile(lambda step: step.kind != "turn" and _theirs(step), steps))
    found = found if len(found) <= tuning.OPENING_STEPS else found[:1]
    return [Step(step.kind, [Piece(step.said[0].item, _theirs(step))]) for step in found]


def rules_size(opening: Sequence[Step], room: int) -> int:
    """The size of the opening without its request, which is the last text that the user typed."""
    texts = [
        (part.text, piece.item.tokens[index])
        for piece in (step.said[0] for step in opening if step.kind == "user")
        for index in piece.parts
        if isinstance(part := piece.item.message.parts[index], Text)
    ]
    typed = [tokens for text, tokens in texts if not is_wrapped(text)] or [n for _, n in texts]
    return min(sum(tokens for _, tokens in texts) - sum(typed[-1:]), int(room * tuning.RULES))


def _theirs(step: Step) -> tuple[int, ...]:
    """A message's parts, but for turnfold's own text in a prompt that has come back as history."""
    piece = step.said[0]
    parts = ((index, piece.item.message.parts[index]) for index in piece.parts)
    return tuple(i for i, p in parts if not (isinstance(p, Text) and wording.is_ours(p.text)))


def fold(policy: Policy, material: Material, *, focus: bool = False) -> Layout:
    """A new prompt. The caller has made sure of `LEAST_ROOM`."""
    return _Fold(policy, material, focus).decide()


class _Fold:
    """Each part takes what it needs of `left`, the most important first."""

    def __init__(self, policy: Policy, material: Material, focus: bool) -> None:
        self.policy, self.count, self.focus = policy, policy.count, focus
        self.material, self.steps, self.story = material, material.steps, material.story
        self.opening = opening_of(material.first_steps)
        if self.story.upto:  # it stays what it was when it was first folded
            self.opening = [step for step in self.opening if step.seq <= self.story.opening]
        elif self.steps:
            self.opening = [step for step in self.opening if step.seq < self.steps[-1].seq]
        room = policy.room - least_standing(material.sections, self.count)
        self.rules = rules_size(self.opening, max(0, room - tuning.LEAST_KEPT))
        self.free = room - self.rules
        self.work = min(self.free, policy.work)
        self.left = policy.allowance(self.steps[-1] if self.steps else None, self.free)
        self.spare = int(min(self.free - self.work, self.free - self.left) * tuning.BORROWED)
        self.left -= PAUSE.tokens
        self.kept: list[Laid] = []
        self.shown = self.story.thread

    @property
    def first(self) -> int:
        """The place of the oldest step that is kept."""
        return len(self.steps) - len(self.kept)

    def decide(self) -> Layout:
        material, story = self.material, self.story
        told = self.policy.notices(material.notices, self.free, material.sections)
        self.left -= size(told)
        least, usual, share = tuning.FOR_TASK
        for_task = min(self.left, max(least, min(self.left // 2, usual), int(self.work * share)))
        for_task *= len(self.steps) > 1 or bool(story.upto)
        self._keep_newest(self.left - for_task)
        self._keep_recent()

        leaving, ahead = self._condense()
        compaction = [story.compaction] if story.compaction else []
        lead = self._whole(compaction, tuning.COMPACTION, for_task)
        needs = {key for s in self.steps[-1:] for p in s.pieces for key in p.item.message.needs}
        needed = {seqs[0]: seqs for key, seqs in story.sources if key in needs and self.kept}
        sources = self._whole(list(needed.values()), tuning.RULES, for_task)
        setup = self._whole(story.standing, tuning.RULES, for_task)
        replied = story.replied or any(note.kind == "reply" for note in ahead)
        said_later = story.end.asks > len(self.opening) or any(n.kind == "user" for n in ahead)
        pins = [section for section in material.sections if section.required]
        standing = sections_entry("standing", pins, self.count, 0)
        standing += self._opening(replied and said_later, len(self.steps) > 1 and said_later)
        standing += setup
        ledger = self._ledger()
        segments = self._thread(leaving, ahead)
        pictures = self._pictures(ahead)
        for_summary = max(0, min(material.for_summary, self.left // 3)) if story.upto else 0
        self.left -= for_summary

        held = [*standing, *segments, *ledger]
        excerpts = Excerpts() if self.focus and self.kept else self._excerpts(held)
        story.lasting, story.quoted = excerpts.lasting, sorted({m.seq for m in excerpts.mentions})
        if story.lasting:
            segments.insert(story.lasting.after, story.lasting.entry)
        entries = [*lead, *standing, *segments, *pictures]
        summary_at = len(entries) if for_summary else None
        entries += (*ledger, *excerpts.fresh)
        steps = [*sources, *finish(self.kept, told)]
        if not entries and self.kept and self.steps[self.first].kind == "turn":
            steps = opening_reply(steps)
        if not steps and not segments:
            steps = [self._ending(self.free - size(entries))]
        mentions = [*thread.mentions(self.shown), *excerpts.mentions]
        stored = story.encoded() if material.remembered else b""
        kept_from = self.steps[self.first].seq if self.kept else 0
        return Layout([*entries, *steps], mentions, kept_from, stored, summary_at, for_summary)

    def _take(self, tokens: int, whole: int = 0) -> None:
        """Of `tokens`, the `whole` that is long text may come out of the room beyond the work."""
        borrowed = max(0, min(self.spare, max(whole, tokens - self.left)))
        self.spare -= borrowed
        self.left -= tokens - borrowed

    def _keep(self, laid: Laid) -> None:
        self.kept.insert(0, laid)
        self.left -= laid.size

    def _keep_newest(self, room: int) -> None:
        for step in self.steps[-1:]:
            usual = min(room, self.policy.newest_room(step, self.free))
            laid = lay(step, self.count, room=usual, moved=True)
            laid = laid or lay(step, self.count, room=room, moved=True)
            if laid and step.seq > self.story.upto:
                self._keep(laid)

    def _keep_recent(self) -> None:
        """Whole steps before the newest."""
        after = max((self.story.upto, *(step.seq for step in self.opening)))
        request = sum(step.said[0].size for step in self.opening) - self.rules
        taken = min(request, self.free * tuning.OPEN_REQUEST)
        room = (self.left - taken - sum(s.tokens for s in self.story.thread)) * tuning.RECENT_TALK
        for_work = self.work * tuning.RECENT_WORK
        for step in reversed(self.steps[: self.first]) if self.kept and not self.focus else ():
            if step.seq <= after or self.material.spent(step.seq):
                return
            if not (laid := lay(step, self.count, moved=True)):
                return
            room -= laid.size
            for_work -= laid.size if step.exchanges else 0
            # Half of a model's images are left for the steps to come.
            items = (p.item for each in self.steps[self.first - 1 :] for p in each.pieces)
            if room < 0 or for_work < 0 or has_too_many_images(items, times=2):
                return
            self._keep(laid)

    def _whole(self, steps: Sequence[list[int]], share: float, spared: int) -> list[Entry]:
        """Folded steps that only their provider understands: as many as fit, the newest first."""
        room, entries = min(self.free * share, self.left + self.spare - spared), list[Entry]()
        for seqs in reversed(steps):
            step = repair(map(self.material.item, seqs))[0].without_work()
            if (laid := lay(step, self.count, moved=True)) and laid.size + size(entries) <= room:
                entries[:0] = laid.entries
        self._take(size(entries), size(entries))
        return entries

    def _note_what_stands(self, step: Step) -> None:
        items = list(dict.fromkeys(piece.item for piece in step.pieces))
        seqs = sorted(item.seq for item in items)
        if not step.exchanges and any(has_compaction(item.message) for item in items):
            self.story.compaction = seqs
        elif any(item.message.stands for item in items):
            self.story.standing = [*self.story.standing[-tuning.MOST_STANDING :], seqs]
        else:
            parts = (part for item in items for part in item.message.parts)
            found = [(part.key, seqs) for part in parts if isinstance(part, Opaque) and part.key]
            self.story.sources = [*self.story.sources, *found][-tuning.MOST_STANDING :]

    def _condense(self) -> tuple[Segment, list[Note]]:
        """Take the steps that leave into the story. Returns their notes, and those of the rest."""
        story, notes, before = self.story, list[Note](), None
        story.opening = max((story.opening, *(step.seq for step in self.opening)))
        start, (steps, asks) = story.end, (story.end.step, story.end.asks)
        for step in chain(self.material.backlog, self.steps[: self.first]):
            if step.seq > story.upto:
                for note in notes_of(step, before):
                    if step.seq > story.opening or note.inherited:
                        tokens = max(1, self.count(note.text))
                        notes.append(replace(note, step=steps, asks=asks, tokens=tokens))
                    asks += note.kind == "user"
                    story.replied = story.replied or note.kind == "reply"
                for exchange in step.exchanges:
                    story.ledger.hear(exchange)
                if step.seq > story.opening:
                    self._note_what_stands(step)
                steps, story.upto = steps + 1, step.seq
                story.newest = max(story.newest, *(piece.item.seq for piece in step.pieces))
                start = Place(steps, asks) if step.seq <= story.opening else start
            before = step
        story.end = Place(steps, asks)
        talk = (step for step in self.steps[self.first :] if not step.exchanges)
        ahead = [note for step in talk for note in notes_of(step, None)]
        return Segment(notes, start, story.end, first=True), ahead

    def _opening(self, is_past: bool, leaves_room: bool) -> list[Entry]:
        """The rules files whole, and the first request within its share."""
        share = self.work * tuning.PAST_REQUEST if is_past else self.free * tuning.OPEN_REQUEST
        most = (self.left + self.spare) // (2 if leaves_room else 1)
        if any(not section.required for section in self.material.sections):
            most = most * 3 // 5
        room = self.rules + min(max(int(share), tuning.LEAST_REQUEST), most)
        wanted = [(lay(step, self.count) or Laid([], False)).size for step in self.opening]
        entries: list[Entry] = []
        for step, tokens in zip(self.opening, shares(wanted, room), strict=True):
            laid = lay(step, self.count, room=tokens, moved=True)
            if laid and laid.size <= tokens:
                entries += laid.entries
            elif step.kind == "user":
                entries += self._start(words_of(step.said[0].item.message.parts), tokens)
        tokens = size(entries) - self.rules
        self._take(tokens, tokens - tuning.LEAST_REQUEST)
        return entries

    def _start(self, words: str, tokens: int) -> list[Entry]:
        """A message's first few words, for when there is no room even for a clip's mark."""

        def cut(length: int) -> str:
            return wording.note("user", "", words.lstrip()[: length + 12] + wording.CUT)

        room = tokens - MESSAGE_OVERHEAD
        text = shrink(cut, tuning.OPENING_CHARACTERS, room, self.count)
        return [Entry("standing", MESSAGE_OVERHEAD + self.count(text), text=text)] if text else []

    def _ledger(self) -> list[Entry]:
        state = [section for section in self.material.sections if not section.required]
        own = [] if self.focus else list(self.story.ledger.sections(self.work))
        wanted = sum(self.count(wording.section(section)) for section in state)
        room = min(wanted + self.work * tuning.LEDGER, self.free * tuning.SECTIONS)
        has_thread = self.story.end.asks > len(self.opening)
        room = min(room, self.left * (0.6 if has_thread else 0.9))
        entries = sections_entry("ledger", [*own, *state], self.count, int(room))
        self._take(size(entries))
        return entries

    def _thread(self, leaving: Segment, ahead: Sequence[Note]) -> list[Entry]:
        story, old = self.story, self.story.thread
        if not old and not leaving.notes and (self.focus or leaving.start == leaving.end):
            return []
        most = self.left + self.spare
        room = thread.Room(max(self.free, tuning.SMALL_ROOM), self.free, self.work, not self.focus)
        renews = not (story.lasting and story.lasting.may_last)
        story.thread = thread.extend(old, leaving, ahead, room, self.count, merge_early=renews)
        self.shown, notes = story.thread, [n for segment in story.thread for n in segment.notes]
        if sum(segment.tokens for segment in story.thread) > most:
            # A large step has left too little room. The story keeps more, for the folds after this.
            whole, room.most = replace(story.thread[0], notes=notes, end=story.end), most
            self.shown = thread.extend([], whole, ahead, room, self.count, merge_early=True)
        if self.shown[: len(old)] != old:
            story.lasting = None
        entries = [segment.entry for segment in self.shown]
        latest = [note for note in (*notes, *ahead) if note.kind == "user"][-1:]
        shown = {note.seq for segment in self.shown for note in segment.notes}
        if latest and latest[0] not in ahead and latest[0].seq not in shown:
            self.shown, story.lasting, entries = [], None, self._start(latest[0].text, most)
        self._take(size(entries), thread.guarded_tokens(self.shown))
        return entries

    def _pictures(self, ahead: Sequence[Note]) -> list[Entry]:
        """What is attached to the open request, which the thread can only name."""
        notes = [*(note for segment in self.story.thread for note in segment.notes), *ahead]
        room, entries = min(self.left + self.spare, self.free * tuning.PICTURES), list[Entry]()
        for place in thread.open_requests(notes):
            if notes[place].attached and place < len(notes) - len(ahead):
                item = self.material.item(notes[place].seq)
                parts = [i for i, part in enumerate(item.message.parts) if isinstance(part, Media)]
                label = wording.attached(item.message.ref)
                both = [
                    Entry("message", item.size_of(parts), item.seq, tuple(parts), why=_ATTACHED),
                    Entry("notice", MESSAGE_OVERHEAD + self.count(label), text=label, joins=True),
                ]
                if size(entries + both) <= room:
                    entries[:0] = both
        self._take(size(entries), size(entries))
        return entries

    def _excerpts(self, held: Sequence[Entry]) -> Excerpts:
        material, story = self.material, self.story
        if not (folded := len(material.carried) + self.first):
            return Excerpts()
        sent = chain(held, *(laid.entries for laid in self.kept))
        whole = {entry.seq for entry in sent if entry.seq and entry.why != CLIPPED}
        notes = [note for segment in story.thread for note in segment.notes]
        requests = [step.seq for step in self.opening[-1:]]
        requests += [note.seq for note in notes if note.kind == "user"][-1:]
        past = Past(
            [*material.carried, *self.steps],
            folded,
            [material.item(seq) for seq in requests],
            [material.item(seq) for seq in sorted(whole)],
            [entry.text for entry in held if entry.text],
            material.item,
            material.spent,
            thread.told_from(self.shown) if self.shown else story.upto,
        )
        after = len(self.shown) if material.remembered and self.shown is story.thread else None
        return choose_excerpts(past, self.left, self.count, story.lasting, after)

    def _ending(self, room: int) -> Entry:
        """For a prompt that would otherwise hold nothing to answer."""
        tokens = MESSAGE_OVERHEAD + self.count(wording.ONLY_FOLDED)
        return Entry("thread", tokens, text=wording.ONLY_FOLDED) if tokens <= room else PAUSE


_ATTACHED = "its words are in the thread, and its attachments stay while it is open"
