"""Why a prompt is as it is, read from what was stored when it was built."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct

from turnfold.conversation.messages import Lazy
from turnfold.events.core import Entry, Folded, Mention, Prompted
from turnfold.events.log import Log, Record
from turnfold.fold.entries import CLIPPED, OUTDATED, show
from turnfold.messages import Message
from turnfold.state.history import between, message_of, size_of
from turnfold.text import shorten

Fate = Literal["kept", "clipped", "excerpted", "folded"]


class Block(Struct, frozen=True):
    """One item of the prompt as the model read it. `ref` is empty for turnfold's own text."""

    kind: str
    role: str
    text: str
    tokens: int
    ref: str
    cached: bool
    note: str


class Outcome(Struct, frozen=True):
    """What became of one message of the history. `tokens` is its whole size."""

    ref: str
    role: str
    fate: Fate
    reason: str
    tokens: int
    opening: str
    lines: tuple[tuple[int, int], ...] = ()
    """The first and last line of each excerpt, counted from 1."""


class Outcomes(Lazy[Outcome]):
    """An outcome for each message that the history held when the prompt was built."""

    def __init__(self, log: Log, fold: Folded, entries: Sequence[Entry]) -> None:
        self._log = log
        self._fold = fold
        self._sent: dict[int, list[Entry]] = {}
        for entry in entries:
            if entry.seq:
                self._sent.setdefault(entry.seq, []).append(entry)
        self._mentions = _merged(
            [*fold.mentions, *(m for entry in entries for m in entry.mentions)]
        )
        upto = fold.spans[-1].last if fold.spans else 0
        self._since = sorted(seq for seq in self._sent if seq > upto and seq not in fold.system)
        self._spanned = sum(span.count for span in fold.spans)
        self._length = len(fold.system) + self._spanned + len(self._since)

    def surviving(self) -> list[Outcome]:
        """Those that are not folded, found without reading the others."""
        named = dict.fromkeys([*self._fold.system, *sorted({*self._sent, *self._mentions})])
        return self.at(seq for seq in named if self._fate(seq)[0] != "folded")

    def at(self, seqs: Iterable[int]) -> list[Outcome]:
        """Those of the messages at these places in the log, but for any that a rewind hid."""
        with self._log.reading():
            return [self._of(self._log.get(seq)) for seq in seqs if self._holds(seq)]

    def _holds(self, seq: int) -> bool:
        spanned = any(span.first <= seq <= span.last for span in self._fold.spans)
        return spanned or seq in self._sent or seq in self._fold.system

    def _between(self, start: int, stop: int) -> list[Outcome]:
        log, system = self._log, self._fold.system
        low, high = max(0, start - len(system)), max(0, stop - len(system))
        late = self._since[max(0, low - self._spanned) : max(0, high - self._spanned)]
        with log.reading():
            records = [log.get(seq) for seq in system[start:stop]]
            if low < min(high, self._spanned):
                records += between(log, self._fold.spans, low, min(high, self._spanned))
            return [self._of(record) for record in (*records, *map(log.get, late))]

    def _of(self, record: Record) -> Outcome:
        message = message_of(record)
        fate, reason = self._fate(record.seq)
        lines = _ranges(self._mentions[record.seq]) if fate == "excerpted" else ()
        opening = shorten(message.text, 120)
        return Outcome(message.ref, message.role, fate, reason, size_of(record), opening, lines)

    def _fate(self, seq: int) -> tuple[Fate, str]:
        return _fate(seq, self._sent.get(seq, []), self._mentions.get(seq), self._fold)


class Explanation(Struct, frozen=True):
    """`str()` gives it as text. Sizes other than `tokens` are before any correction."""

    number: int
    tokens: int
    budget: int
    cached_tokens: int
    tools_tokens: int
    fold_reason: str | None
    blocks: list[Block]
    messages: Outcomes
    figures: dict[str, int]
    """The numbers behind a fold, by their labels."""

    def __str__(self) -> str:
        lines = [f"Prompt {self.number}: {self.tokens} of {self.budget} tokens"]
        if self.fold_reason:
            lines.append(f"Folded, because {self.fold_reason}.")
        lines += [block.note for block in self.blocks if block.note and not block.ref]
        lines += [f"{m.ref:<8} {m.role:<9} {m.fate:<9} {m.reason}" for m in self.messages]
        return "\n".join(lines)


def explain(log: Log, fold: Folded, entries: Sequence[Entry], prompted: Prompted) -> Explanation:
    with log.reading():
        blocks = list(_blocks(log, entries, fold.tools_tokens, prompted.cached))
    return Explanation(
        prompted.number,
        prompted.tokens,
        prompted.budget,
        prompted.cached,
        fold.tools_tokens,
        prompted.reason or None,
        blocks,
        Outcomes(log, fold, entries),
        dict(fold.figures) if prompted.reason else {},
    )


def _blocks(log: Log, entries: Sequence[Entry], total: int, cached: int) -> Iterator[Block]:
    def message_at(seq: int) -> Message:
        return message_of(log.get(seq))

    for entry in entries:
        total += entry.tokens
        if entry.kind != "pause":
            shown, ref = show(entry, message_at), log.ref(entry.seq) if entry.seq else ""
            is_cached = total <= cached
            yield Block(entry.kind, shown.role, shown.text, entry.tokens, ref, is_cached, entry.why)


def _merged(mentions: Sequence[Mention]) -> dict[int, Mention]:
    """One for each message, though the thread, the excerpts and reminders may all have it."""
    merged: dict[int, Mention] = {}
    for mention in mentions:
        known = merged.setdefault(mention.seq, mention)
        if known is not mention and known.how in ("line", "excerpt", "reminder"):
            how = known.how if mention.how == "line" else mention.how
            merged[mention.seq] = Mention(mention.seq, how, known.lines + mention.lines)
    return merged


def _ranges(mention: Mention) -> tuple[tuple[int, int], ...]:
    """In order, with those that touch joined."""
    ranges: list[tuple[int, int]] = []
    for first, last in sorted(zip(mention.lines[::2], mention.lines[1::2], strict=True)):
        if ranges and first <= ranges[-1][1] + 1:
            first, last = ranges[-1][0], max(last, ranges.pop()[1])
        ranges.append((first, last))
    return tuple(ranges)


def _lines(mention: Mention) -> str:
    spans = [f"{first}-{last}" if last > first else str(first) for first, last in _ranges(mention)]
    if not (listed := ", ".join(spans)):
        return "some of the page's text is"
    return f"line {listed} is" if listed.isdigit() else f"lines {listed} are"


def _fate(seq: int, sent: list[Entry], mention: Mention | None, fold: Folded) -> tuple[Fate, str]:
    if seq in fold.system:
        return "kept", "the system prompt is always sent"
    if sent:
        if cut := next((entry.why for entry in sent if entry.why in (CLIPPED, OUTDATED)), ""):
            return "clipped" if cut == CLIPPED else "folded", cut
        is_opening = any(entry.kind == "thread" for entry in fold.entries) and _opens(seq, fold)
        usual = "part of the standing context" if is_opening else "one of the newest steps"
        return "kept", next((entry.why for entry in sent if entry.why), usual)
    match mention:
        case Mention(how="thread" | "brief"):
            return "kept", "whole in the thread"
        case Mention(how="thread-clipped" | "brief-clipped"):
            return "clipped", "shortened in the thread"
        case Mention(how="kept"):
            return "kept", 'quoted in the thread, under the rule "keep"'
        case Mention(how="excerpt"):
            return "excerpted", f"{_lines(mention)} quoted, as likely to be used again"
        case Mention(how="reminder"):
            return "excerpted", f"{_lines(mention)} quoted, for the user's question"
        case Mention():
            return "folded", "its step is told in a line"
    if fold.focus:
        return "folded", "a focus prompt sends only the newest step"
    return "folded", "older than the newest steps, and less likely to be used than what is quoted"


def _opens(seq: int, fold: Folded) -> bool:
    """Whether the message comes before the thread."""
    return next(e for e in fold.entries if e.seq == seq or e.kind == "thread").seq == seq
