"""The digest: a line for each earlier step that matters, and excerpts chosen for likely use.

It has two layers. The first holds what matters most and lasts through a few folds unchanged, so
that it stays cached. The second is chosen anew at each fold.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from turnfold.events.core import Entry, Lasting, Mention
from turnfold.fold import wording
from turnfold.fold.attention import Attention
from turnfold.fold.choosing import Choice, Chooser
from turnfold.fold.items import Item
from turnfold.fold.passages import PADDING, Passage, line_keys
from turnfold.fold.steps import Step
from turnfold.text import fence
from turnfold.tokens import MESSAGE_OVERHEAD, Count

LASTING_SHARE = 0.55
LASTING_FOLDS = 4
LEAST_TO_LAST = 1_000  # providers cache nothing shorter
LOOK_BACK = 24  # how many digests' worth of results are looked into
_ESTIMATE_SLACK = 1.25


@dataclass(slots=True)
class Digest:
    entries: list[Entry] = field(default_factory=list)
    mentions: list[Mention] = field(default_factory=list)
    lasting: Lasting | None = None

    @property
    def may_last(self) -> bool:
        return self.lasting is not None and self.lasting.folds < LASTING_FOLDS


@dataclass(slots=True)
class Past:
    """The steps before `first` are folded. `held` messages are in the prompt whole."""

    steps: Sequence[Step]
    first: int
    asks: Sequence[Item]
    held: Sequence[Item]
    spent: Callable[[int], bool]


def write_digest(past: Past, room: int, count: Count, before: Digest | None) -> Digest:
    """A digest within `room`, which starts as the one `before` did if that is still sound.

    With no `before`, nobody will remember this digest, so it gets no lasting layer.
    """
    steps = past.steps
    attention = Attention(steps, past.asks)
    held = {item.seq for item in past.held}
    offered = attention.quotables(past.first, past.spent, room * LOOK_BACK)
    chooser = Chooser(
        [quotable for quotable in offered if quotable.item.seq not in held], attention
    )
    chooser.hold(reading for item in past.held for reading in item.readings)
    opening = wording.DIGEST + wording.DIGEST_REFS * bool(steps[0].said[0].item.message.ref)
    digest = Digest()
    if before and before.lasting and before.may_last:
        (entry, *_), lasting = before.entries, before.lasting
        lines = set(line_keys(entry.text))
        later = (e for step in steps if step.seq > lasting.upto for e in step.exchanges)
        if entry.tokens <= room * 0.9 and all(lines.isdisjoint(e.reading.removes) for e in later):
            chooser.hold_digest(entry.text, lines)
            aged = Lasting(lasting.upto, lasting.folds + 1, lasting.mentions)
            digest = Digest([entry], before.mentions[: lasting.mentions], aged)
    spare = room - sum(entry.tokens for entry in digest.entries) - count(opening) - 8
    chosen = chooser.choose(spare * _ESTIMATE_SLACK)
    if not digest.entries and before is not None and room * LASTING_SHARE >= LEAST_TO_LAST:
        cut = _prefix(chosen, spare * LASTING_SHARE)
        _add(digest, opening, chosen[:cut], room, count)
        digest.lasting = Lasting(steps[-1].seq, 1, len(digest.mentions)) if digest.entries else None
        chosen = chosen[cut:]
    if chosen or not digest.entries:
        left = room - sum(entry.tokens for entry in digest.entries)
        title = wording.DIGEST_MORE if digest.entries else opening
        _add(digest, title, chosen, left, count)
    return digest


def _prefix(chosen: Sequence[Choice], tokens: float) -> int:
    """How many of the choices make up about `tokens`."""
    for place, choice in enumerate(chosen):
        if (tokens := tokens - (choice.passage or choice.line).tokens) < 0:
            return place
    return len(chosen)


def _add(digest: Digest, title: str, chosen: list[Choice], room: int, count: Count) -> None:
    while True:
        body, mentions = render(chosen)
        text = f"{title}\n{fence(body)}" if body else title
        tokens = MESSAGE_OVERHEAD + count(text)
        if tokens <= room:
            digest.entries.append(Entry("digest", tokens, text=text))
            digest.mentions += mentions
        if tokens <= room or not chosen:
            return
        chosen = chosen[: -1 - _prefix(chosen[::-1], (tokens - room) * 1.05)]


def render(chosen: Iterable[Choice]) -> tuple[str, list[Mention]]:
    """Lines with their excerpts, oldest first, and what they hold of each message."""

    def place(choice: Choice) -> tuple[int, int, int, int]:
        quotable, exchange = choice.quotable, choice.quotable.exchange
        at = (
            (exchange.caller.seq, exchange.part) if exchange else (quotable.item.seq, quotable.part)
        )
        return *at, quotable.item.seq, choice.passage.start if choice.passage else -1

    out: list[str] = []
    mentions: dict[int, list[int]] = {}
    for line, under in groupby(sorted(chosen, key=place), lambda choice: choice.line):
        group = list(under)
        speech = group[0].quotable
        opens = not speech.exchange and any(c.passage and not c.passage.start for c in group)
        # The line of something said is its opening, which an excerpt need not repeat.
        out.append(wording.speaker_line(speech.item.message) if opens else line.text)
        for quotable, choices in groupby(group, lambda choice: choice.quotable):
            if exchange := quotable.exchange:
                mentions.setdefault(exchange.caller.seq, [])
                if exchange.result:
                    mentions.setdefault(exchange.result.item.seq, [])
            numbers = mentions.setdefault(quotable.item.seq, [])
            runs = _runs(choice.passage for choice in choices if choice.passage)
            for n, (start, end, first, last) in enumerate(runs):
                ref, changed = quotable.item.message.ref, quotable.edited_since
                title = "…" if n else wording.excerpt_title(ref, first, runs[-1][3], changed)
                text = PADDING.sub("", quotable.reading.text[start:end])
                if len(runs) > 1 or text.strip() not in out[-1]:  # a short result is in its line
                    out += (title, text)
                numbers += (first, last)
    return "\n".join(out), [
        Mention(seq, "excerpt" if lines else "line", tuple(lines))
        for seq, lines in mentions.items()
    ]


def _runs(passages: Iterable[Passage]) -> list[list[int]]:
    """Neighbouring passages as one: start, end, first line and last line."""
    runs: list[list[int]] = []
    for passage in passages:
        if runs and passage.start <= runs[-1][1] + 1:
            runs[-1][1], runs[-1][3] = passage.end, passage.last
        else:
            runs.append([passage.start, passage.end, passage.first, passage.last])
    return runs
