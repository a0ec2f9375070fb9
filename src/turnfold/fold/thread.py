"""The thread: what happened in the folded steps, oldest first.

It is made of segments. Each fold adds one for the steps that leave, and earlier ones stay as they
are, so that they stay cached. When the thread outgrows its room, all are merged into one.

A segment's notes are chosen in three rounds:

1. *Guarded* notes stay whole within their own shares: the open request, the reply that it answers,
   skills and kept results.
2. The opening of each thing that the user said, newest first. Where room ends, everything earlier
   goes too, so that an order never stays without the words that withdrew it.
3. Detail competes for the rest: whole messages, replies, remarks and calls.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from turnfold.events.core import Entry, Mention
from turnfold.fold import tuning, wording
from turnfold.fold.clip import clip, shares
from turnfold.fold.notes import Note, cites, ending, opening
from turnfold.text import fence
from turnfold.tokens import MESSAGE_OVERHEAD, Count

_CALLS = ("did", "saw", "skill", "kept")


class Place(Struct, frozen=True, array_like=True):
    """How many steps, and how many of the user's messages, come before a point of the history."""

    step: int = 0
    asks: int = 0


class Segment(Struct, frozen=True, array_like=True):
    notes: list[Note]
    start: Place
    end: Place
    first: bool
    tokens: int = 0

    @property
    def entry(self) -> Entry:
        return Entry("thread", self.tokens, text=_written(self), lasts=True)


@dataclass(slots=True)
class Room:
    """`most` is all that the thread may take. Shares are of `free`, or for detail of `work`."""

    most: int
    free: int
    work: int
    detailed: bool = True


def extend(
    thread: Sequence[Segment],
    leaving: Segment,
    ahead: Sequence[Note],
    room: Room,
    count: Count,
    *,
    merge_early: bool,
) -> list[Segment]:
    """The thread with a segment for the notes that are `leaving`. `ahead` are those that stay.

    With `merge_early`, the cache is lost in any case, so a merge that is soon due is made now.
    Without it, the detail may run to twice its share first.
    """
    old = [note for segment in thread for note in segment.notes]
    choice = _Choice([*old, *leaving.notes], ahead, room, count)
    detail = room.work * tuning.share(tuning.DETAIL, room.work) * room.detailed
    words = room.work * tuning.share(tuning.WORDS, room.work)
    most = room.work * tuning.FINDINGS * room.detailed
    for_segment = detail * tuning.SEGMENT_DETAIL + min(most, _findings(leaving.notes))
    detail += min(most, _findings([*old, *leaving.notes]) / tuning.AFTER_MERGE)
    used = sum(segment.tokens for segment in thread)
    least, guarded = choice.needs(len(old))
    spare = detail - (sum(map(_cost, old)) - least - guarded)
    if thread and spare >= detail * (tuning.SEGMENT_DETAIL if merge_early else -1):
        if not leaving.notes and leaving.start == leaving.end and used <= room.most:
            return list(thread)
        new, is_whole = choice.choose(len(old), words - least, for_segment)
        segment = _sized(replace(leaving, notes=new, first=False), count)
        if is_whole and used + segment.tokens <= room.most:
            return [*thread, segment]
    whole = replace(leaving, start=thread[0].start if thread else leaving.start, first=True)
    words, detail = words * tuning.AFTER_MERGE, detail * tuning.AFTER_MERGE
    while True:
        merged = _sized(replace(whole, notes=choice.choose(0, words, detail)[0]), count)
        if (excess := merged.tokens - room.most) <= 0 and (merged.notes or room.detailed):
            return [merged]
        if not merged.notes or words < -room.free:
            return []
        if detail > 0:
            detail = min(detail, choice.detail_used) - excess - tuning.NOTE_OVERHEAD
        elif choice.shrink_guarded(excess):
            continue
        else:
            words = min(words, choice.words_used) - excess - tuning.NOTE_OVERHEAD


def guarded_tokens(thread: Sequence[Segment]) -> int:
    """What the thread holds of long text, which only a guarded note can be."""
    sizes = (note.tokens for segment in thread for note in segment.notes)
    return sum(size for size in sizes if size > tuning.LEAST_REQUEST)


def open_requests(notes: Sequence[Note]) -> Iterator[int]:
    """The places of the user's messages since the last reply, newest first."""
    for place in range(len(notes))[::-1]:
        if notes[place].kind == "reply":
            return
        if notes[place].kind == "user":
            yield place


class _Choice:
    """Which of `notes` to keep, and how much of each."""

    def __init__(self, notes: list[Note], ahead: Sequence[Note], room: Room, count: Count) -> None:
        self._notes, self._count = notes, count
        self._all = [*notes, *ahead]
        self._guarded = self._guard(room)
        self._newest = {n.topic: place for place, n in enumerate(notes) if n.topic}
        self.words_used = self.detail_used = 0.0

    def needs(self, end: int) -> tuple[float, float]:
        """What the first and the second round would take of the notes before `end`."""
        guarded = [place for place in self._guarded if place < end]
        least = (self._least(place) for place in range(end) if place not in self._guarded)
        return sum(_cost(n) for n in least if n), sum(_cost(self._notes[p]) for p in guarded)

    def shrink_guarded(self, excess: int) -> bool:
        """Take from the largest guarded notes, unless they are down to their openings."""
        total = sum(self._guarded.values())
        smaller = shares(list(self._guarded.values()), total - excess - tuning.NOTE_OVERHEAD)
        floor = tuning.OPENING_CHARACTERS // 2
        self._guarded = {
            place: tokens
            for (place, before), tokens in zip(self._guarded.items(), smaller, strict=True)
            if tokens >= min(before, floor)
        }
        return total > 0

    def choose(self, start: int, words: float, detail: float) -> tuple[list[Note], bool]:
        """Of the notes from `start` on. Also, whether all of the user's words are among them."""
        notes = self._notes
        kept = {p: self._within(notes[p], n) for p, n in self._guarded.items() if p >= start}
        floor = self._add_words(kept, start, words)
        self._add_detail(kept, start, floor, detail)
        replied = False
        for place in range(start, len(notes))[::-1]:
            if notes[place].kind == "reply":
                replied = place not in kept
            elif replied and place in kept and notes[place].kind == "user":
                kept[place] = replace(kept[place], answered=True)
        return [kept[place] for place in sorted(kept)], floor == start

    def _guard(self, room: Room) -> dict[int, int]:
        """The tokens that each guarded note may take."""
        notes, guarded = self._all, dict[int, int]()

        def give(places: Sequence[int], share: float, least: int = 0) -> None:
            places = [place for place in places if place < len(self._notes)]
            wanted = [notes[place].tokens for place in places]
            given = shares(wanted, max(least, int(room.free * share)))
            guarded.update(zip(places, given, strict=True))

        users = [place for place, note in enumerate(notes) if note.kind == "user"]
        request = next((place for place in reversed(users) if notes[place].is_request), -1)
        current = {*list(open_requests(notes))[: tuning.OPENING_STEPS], *users[-1:], request} - {-1}
        give(sorted(current), tuning.OPEN_REQUEST, tuning.LEAST_REQUEST)

        replies = [place for place, note in enumerate(notes) if note.kind == "reply"]
        answered = [place for place in replies if place < request][-1:]
        if request < 0 or len(notes[request].text) > tuning.SHORT_REQUEST:
            answered = []
        answered = answered or [place for place in replies[-1:] if place > request]
        give(answered, tuning.share(tuning.ANSWERED_REPLY, room.work))

        # A skill serves the request that loaded it, and the bare answers that follow that.
        anew = [p for p in users if notes[p].is_request and not _is_bare(notes[p])]
        began = max((p for p in replies if anew and p < anew[-1]), default=-1)
        left, topics = int(room.free * tuning.KEPT_RESULTS), set[str]()
        for place in range(len(self._notes))[::-1]:
            note = notes[place]
            stays = note.kind == "kept" or (note.kind == "skill" and place > began)
            if stays and note.topic not in topics and (left >= note.tokens or not topics):
                guarded[place] = min(left, note.tokens)
                left -= note.tokens
                topics.add(note.topic)
            elif stays and note.topic not in topics:
                left = 0  # the oldest go first
        return guarded

    def _add_words(self, kept: dict[int, Note], start: int, room: float) -> int:
        """Returns the place from which none of the user's words is missing."""
        notes, self.words_used = self._notes, 0.0

        def add(places: Sequence[int]) -> bool:
            least = {p: n for p in places if p not in kept and (n := self._least(p))}
            if (cost := sum(map(_cost, least.values()))) + self.words_used > room:
                return False
            kept.update(least)
            self.words_used += cost
            return True

        words = [place for place in range(start, len(notes)) if notes[place].is_words]
        replies = [place for place in range(start, len(notes)) if notes[place].kind == "reply"]
        # A request in an earlier segment, or before the thread, gets its outcome.
        for place in replies[:1]:
            if place not in kept and _cost(outcome := self._outcome(place)) < room:
                kept[place], self.words_used = outcome, _cost(outcome)
        for place in words[: tuning.FIRST_WORDS]:
            is_short = len(notes[place].text) <= tuning.CORRECTION or not notes[place].asks
            if start or not is_short or notes[place].asks > tuning.FIRST_WORDS:
                break
            if not add([place, *[p for p in replies if p < place][-1:]]):
                break
        end = len(notes)
        for place in reversed(words):
            question = place - 1 if place > start and notes[place - 1].kind == "reply" else place
            if not add(range(question, end)):
                return end
            end = question
        return start if add(range(start, end)) else end

    def _add_detail(self, kept: dict[int, Note], start: int, floor: int, room: float) -> None:
        notes, bids = self._notes, []
        failed = {note.topic for note in notes[:start] if note.failed}
        for place in range(floor, len(notes)):
            note = notes[place]
            if place in self._guarded or (note.topic and self._newest[note.topic] != place):
                continue
            if note.topic in failed and not note.failed:  # a failure never outlives its fix
                kept[place] = self._line(note)
                continue
            age = notes[-1].step - note.step
            worth = tuning.NOTE_WORTH.get(note.kind, tuning.NOTE_WORTH["user"])
            worth *= tuning.FINDING if note.kind == "said" and cites(note.text) else 1
            worth /= 1 + age / tuning.NOTE_HALF_LIFE
            for version in self._versions(place):
                bids.append((worth / _cost(version), place, version))
        self.detail_used = 0.0
        for _, place, note in sorted(bids, key=lambda bid: (-bid[0], -bid[1])):
            more = _cost(note) - (_cost(kept[place]) if place in kept else 0)
            if more > 0 and self.detail_used + more <= room:
                kept[place] = note
                self.detail_used += more

    def _least(self, place: int) -> Note | None:
        """What the second round keeps of a note."""
        note = self._notes[place]
        if note.is_words:
            # The first message is the task, and an answer has its question after it.
            longer = 2 if not note.asks or note.kind == "answer" else 1
            return _as(note, opening(note.text, tuning.OPENING_CHARACTERS * longer))
        if note.kind == "reply" and any(map(_is_bare, self._all[place + 1 : place + 2])):
            return _as(note, ending(note.text, tuning.QUESTION_CHARACTERS))
        return None

    def _outcome(self, place: int) -> Note:
        """A reply's opening, and its question if a bare answer follows."""
        note, question = self._notes[place], self._least(place)
        text = opening(note.text, tuning.OPENING_CHARACTERS)
        if question and text != note.text:
            text = f"{text.removesuffix(wording.CUT)} {question.text}"
        return _as(note, text if len(text) < len(note.text) else note.text)

    def _versions(self, place: int) -> Iterator[Note]:
        note = self._notes[place]
        if note.kind in _CALLS:
            yield self._line(note)
        elif note.kind == "said":
            yield note
        else:
            text = opening(note.text, tuning.DETAIL_CHARACTERS[note.kind])
            if note.kind == "reply":
                yield self._outcome(place)
            if note.kind != "reply" or text == note.text or not self._least(place):
                yield _as(note, text)

    def _line(self, note: Note) -> Note:
        """A skill or a kept result that has lost its room is only named."""
        if note.kind in ("did", "saw"):
            return note
        call = note.text.partition(" →\n")[0]
        return replace(_as(note, f"{call} → {wording.left_out(note.ref)}"), kind="did")

    def _within(self, note: Note, tokens: int) -> Note:
        if note.tokens <= tokens:
            return note
        start = tuning.OPENING_CHARACTERS * 2
        text = clip(note.text, tokens, self._count, note.ref, opening=start)
        is_sound = text and text[:start] == note.text[:start]
        return _as(note, text if text and is_sound else opening(note.text, start))


def _findings(notes: Sequence[Note]) -> float:
    """The size of the remarks that cite a source."""
    return sum(_cost(note) for note in notes if note.kind == "said" and cites(note.text))


def _is_bare(note: Note) -> bool:
    return note.kind == "user" and len(note.text) <= tuning.BARE_ANSWER


def _cost(note: Note) -> float:
    return note.tokens + tuning.NOTE_OVERHEAD


def _as(note: Note, text: str) -> Note:
    """The note with a shorter text."""
    if text == note.text:
        return note
    return replace(note, text=text, tokens=note.tokens * len(text) // len(note.text) + 1, cut=True)


def _sized(segment: Segment, count: Count) -> Segment:
    return replace(segment, tokens=MESSAGE_OVERHEAD + count(_written(segment)))


def _written(segment: Segment) -> str:
    """The user's words stand in the open. All else is quoted."""
    lines: list[tuple[bool, str]] = []
    step, asks = segment.start.step, segment.start.asks
    for note in (*segment.notes, None):
        at = Place(note.step, note.asks) if note else segment.end
        if at.step > step:
            lines.append((True, wording.gap(at.step - step, at.asks - asks)))
        if note:
            step, asks = note.step + 1, note.asks + (note.kind == "user")
            text = wording.note(note.kind, note.ref, note.text, answered=note.answered)
            lines.append((note.kind not in ("user", "system"), text))
    blocks = [wording.THREAD if segment.first else wording.THREAD_MORE]
    for quoted, group in groupby(lines, lambda line: line[0]):
        texts = [text for _, text in group]
        is_only_a_gap = len(texts) == 1 and texts[0].startswith(wording.GAP)
        blocks.append(fence("\n".join(texts)) if quoted and not is_only_a_gap else "\n".join(texts))
    return "\n".join(blocks)


def mentions(thread: Sequence[Segment]) -> Iterator[Mention]:
    for note in (note for segment in thread for note in segment.notes):
        if note.kind in ("did", "saw", "said"):
            yield from (Mention(seq, "line") for seq in (note.seq, note.result) if seq)
        else:
            whole: Literal["kept", "thread"] = "kept" if note.kind == "kept" else "thread"
            yield Mention(note.result or note.seq, "thread-clipped" if note.cut else whole)


def told_from(thread: Sequence[Segment]) -> int:
    """The `seq` from which the thread has all of the user's messages."""
    asks, since = thread[0].start.asks if thread else 0, 0
    for note in (note for segment in thread for note in segment.notes if note.kind == "user"):
        since, asks = note.seq if note.asks > asks else since, note.asks + 1
    return since
