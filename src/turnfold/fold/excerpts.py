"""Excerpts: verbatim text from the folded steps, chosen for likely use, each under its step's line.

They come in two layers. The first holds what matters most and lasts through a few folds unchanged,
so that it stays cached. The second is chosen anew at each fold.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from turnfold.events.core import Entry, Mention
from turnfold.fold import tuning, wording
from turnfold.fold.attention import Attention
from turnfold.fold.items import Item
from turnfold.fold.passages import PADDING, Passage, line_keys, names_in
from turnfold.fold.selection import Choice, Chooser
from turnfold.fold.steps import Step
from turnfold.text import fence, safe_text
from turnfold.tokens import MESSAGE_OVERHEAD, Count


class Lasting(Struct, frozen=True):
    """The first layer."""

    entry: Entry
    mentions: list[Mention]
    after: int
    """How many of the thread's segments come before it."""
    upto: int
    """The newest step when it was written."""
    views: dict[str, int]
    """The results that it quotes, by the topic on which a newer one would replace each."""
    files: list[str]
    """The files that it quotes."""
    folds: int = 1

    @property
    def may_last(self) -> bool:
        return self.folds < tuning.LASTING_FOLDS


@dataclass(slots=True)
class Excerpts:
    lasting: Lasting | None = None
    fresh: list[Entry] = field(default_factory=list)
    mentions: list[Mention] = field(default_factory=list)


@dataclass(slots=True)
class Past:
    """The steps before `first` are folded. The prompt has `held` whole, and the text `told`."""

    steps: Sequence[Step]
    first: int
    requests: Sequence[Item]
    held: Sequence[Item]
    told: Sequence[str]
    item: Callable[[int], Item]
    spent: Callable[[int], bool]
    talk_from: int
    """What was said before this `seq` may have been withdrawn in words that the prompt lacks."""


def choose_excerpts(
    past: Past, room: int, count: Count, before: Lasting | None, after: int | None
) -> Excerpts:
    """Excerpts within `room`, with the lasting layer from `before` if that is still true.

    A new one stands `after` so many of the thread's segments. With None, none is made.
    """
    attention, held = Attention(past.steps, past.requests), {item.seq for item in past.held}
    offered = [
        quotable
        for quotable in attention.quotables(past.first, past.spent, room * tuning.LOOK_BACK)
        if quotable.item.seq not in held
        and (quotable.exchange or quotable.item.seq >= past.talk_from)
    ]
    chooser, found = Chooser(offered, attention), Excerpts()
    chooser.hold(item.reading(part) for item in past.held for part in range(len(item.tokens)))
    told = list(past.told)
    if (
        before
        and _is_true(before, past)
        and _size(before, past, count) <= room * tuning.LASTING_ROOM
    ):
        found = Excerpts(replace(before, folds=before.folds + 1), [], list(before.mentions))
        told.append(before.entry.text)
        found.fresh = _changes_since(before, past, count)
        room -= before.entry.tokens + sum(entry.tokens for entry in found.fresh)
    read = [_names_and_lines(text) for text in told]
    chooser.hold_text(set().union(*(r[0] for r in read)), set().union(*(r[1] for r in read)))
    title = wording.EXCERPTS + wording.REFS * bool(past.steps[0].said[0].item.message.ref)
    spare = room - count(title) - tuning.NOTE_OVERHEAD
    chosen = chooser.choose(spare * tuning.ESTIMATE_SLACK)
    is_worth_caching = room * tuning.LASTING_SHARE >= tuning.LEAST_TO_LAST
    if not found.lasting and after is not None and is_worth_caching:
        settled = [choice for choice in chosen if not _is_passing(choice)]
        settled = settled[: _prefix(settled, spare * tuning.LASTING_SHARE)]
        if written := _written(title, settled, room, count):
            views = dict(filter(None, map(_view, settled)))
            calls = (c.quotable.exchange for c in settled if c.passage)
            files = {file for call in calls if call for file in call.reading.files}
            entry, upto = replace(written[0], lasts=True), past.steps[-1].seq
            found = Excerpts(
                Lasting(entry, written[1], after, upto, views, sorted(files)), [], written[1][:]
            )
            taken, room = set(map(id, settled)), room - entry.tokens
            chosen = [choice for choice in chosen if id(choice) not in taken]
    if written := _written(wording.MORE_EXCERPTS if found.lasting else title, chosen, room, count):
        found.fresh.append(written[0])
        found.mentions += written[1]
    return found


def _is_true(lasting: Lasting, past: Past) -> bool:
    """Whether it may last, and no step since has replaced a line or a view that it quotes."""
    if not lasting.may_last:
        return False
    lines = _names_and_lines(lasting.entry.text)[1]
    for exchange in (e for step in past.steps if step.seq > lasting.upto for e in step.exchanges):
        if not lines.isdisjoint(exchange.reading.removes):
            return False
        if (seq := lasting.views.get(exchange.topic)) and exchange.result:
            is_same = past.item(seq).message.content == exchange.result.item.message.content
            if not (is_same or exchange.points_back):
                return False
    return True


def _changes_since(lasting: Lasting, past: Past, count: Count) -> list[Entry]:
    """The layer cannot be marked without losing its cache, so what has changed is said after it."""
    later = (e for step in past.steps if step.seq > lasting.upto for e in step.exchanges)
    written = (e.reading.files for e in later if e.effect.writes and not e.failed)
    if not (changed := sorted(set(lasting.files) & set().union(*written))):
        return []
    text = wording.edited_since(changed)
    return [Entry("excerpts", MESSAGE_OVERHEAD + count(text), text=text)]


def _size(lasting: Lasting, past: Past, count: Count) -> int:
    return sum(entry.tokens for entry in (lasting.entry, *_changes_since(lasting, past, count)))


def _is_passing(choice: Choice) -> bool:
    """Whether the next few steps are likely to make it untrue."""
    exchange = choice.quotable.exchange
    if not exchange:
        return False
    effect = exchange.effect
    return bool(exchange.failed or effect.check or effect.shows_screen or exchange.rule == "latest")


def _view(choice: Choice) -> tuple[str, int] | None:
    exchange, item = choice.quotable.exchange, choice.quotable.item
    quotes_result = exchange and choice.passage and item is not exchange.caller
    return (
        (exchange.topic, item.seq)
        if exchange and quotes_result and not exchange.effect.writes
        else None
    )


@lru_cache(maxsize=64)
def _names_and_lines(text: str) -> tuple[frozenset[str], frozenset[str]]:
    return frozenset(names_in(text)), frozenset(line_keys(text))


def _prefix(chosen: Sequence[Choice], tokens: float) -> int:
    """How many of the choices make up about `tokens`."""
    for place, choice in enumerate(chosen):
        if (tokens := tokens - (choice.passage or choice.line).tokens) < 0:
            return place
    return len(chosen)


def _written(
    title: str, chosen: list[Choice], room: int, count: Count
) -> tuple[Entry, list[Mention]] | None:
    """As many of the choices as fit."""
    while chosen:
        body, mentions = render(chosen)
        text = f"{title}\n{fence(safe_text(body))}"
        if (tokens := MESSAGE_OVERHEAD + count(text)) <= room:
            return Entry("excerpts", tokens, text=text), mentions
        chosen = chosen[: -1 - _prefix(chosen[::-1], tokens - room + tuning.NOTE_OVERHEAD)]
    return None


def render(chosen: Sequence[Choice]) -> tuple[str, list[Mention]]:
    """Lines with their excerpts, oldest first, and what they hold of each message."""

    def place(choice: Choice) -> tuple[int, int, int, int]:
        quotable, exchange = choice.quotable, choice.quotable.exchange
        at = (
            (exchange.caller.seq, exchange.part) if exchange else (quotable.item.seq, quotable.part)
        )
        return *at, quotable.item.seq, choice.passage.start if choice.passage else -1

    out: list[str] = []
    mentions: dict[int, list[int]] = {}
    pages: set[int] = set()
    endings = Counter(map(_ending, {name for choice in chosen for name in choice.line.names}))
    spelled: set[str] = set()
    for line, under in groupby(sorted(chosen, key=place), lambda choice: choice.line):
        group = list(under)
        speech = group[0].quotable
        opens = not speech.exchange and any(c.passage and not c.passage.start for c in group)
        # The line of something said is its opening, which an excerpt need not repeat.
        out.append(wording.speaker_line(speech.item.message) if opens else line.text)
        if line.path in spelled and endings[ending := _ending(line.path)] == 1:
            out[-1] = out[-1].replace(line.path, f"…/{ending}", 1)
        elif line.path:
            spelled.add(line.path)
        for quotable, choices in groupby(group, lambda choice: choice.quotable):
            if exchange := quotable.exchange:
                mentions.setdefault(exchange.caller.seq, [])
                if exchange.result:
                    mentions.setdefault(exchange.result.item.seq, [])
            numbers = mentions.setdefault(quotable.item.seq, [])
            runs = _runs(choice.passage for choice in choices if choice.passage)
            for n, (start, end, first, last) in enumerate(runs):
                ref, changed = quotable.item.message.ref, quotable.edited_since
                span = (0, 0) if quotable.reading.is_page else (first, runs[-1][3])
                title = "…" if n else wording.excerpt_title(ref, *span, changed)
                text = PADDING.sub("", quotable.reading.text[start:end])
                if len(runs) > 1 or text.strip() not in out[-1]:  # a short result is in its line
                    out += (title, text)
                if quotable.reading.is_page:
                    pages.add(quotable.item.seq)
                else:
                    numbers += (first, last)
    return "\n".join(out), [
        Mention(seq, "excerpt" if lines or seq in pages else "line", tuple(lines))
        for seq, lines in mentions.items()
    ]


def _ending(path: str) -> str:
    """A file's name with its folder, which tells it from others of that name."""
    return "/".join(path.split("/")[-2:])


def _runs(passages: Iterable[Passage]) -> list[list[int]]:
    """Neighbouring passages as one: start, end, first line and last line."""
    runs: list[list[int]] = []
    for passage in passages:
        if runs and passage.start <= runs[-1][1] + 1:
            runs[-1][1], runs[-1][3] = passage.end, passage.last
        else:
            runs.append([passage.start, passage.end, passage.first, passage.last])
    return runs
