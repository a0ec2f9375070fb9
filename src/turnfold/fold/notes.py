"""Condensing a step, once, into the notes that the thread is made of."""

import re
import zlib
from collections.abc import Iterator
from typing import Literal, cast

from msgspec import Struct

from turnfold.fold import tuning, wording
from turnfold.fold.steps import Exchange, Piece, Step
from turnfold.messages import Media, Text, words_of
from turnfold.text import safe_text, shorten

Kind = Literal["user", "system", "answer", "reply", "said", "did", "saw", "skill", "kept"]
"""The user's message; a later system message; the user's answer to a question tool; a closing
reply; a remark on the way; a call that may have changed something; one that only looked, or whose
edit the ledger lists; a skill that was loaded; a result under the rule `keep`."""

_WRAPPED = re.compile(r"<[\w-][^>]*+>.*>|\[[^\n]*\]", re.DOTALL)
_SENTENCE = re.compile(r"(?<=[.!?。！？])\s+|(?<=[。！？])|\n+")
_ANNOUNCES = re.compile(r"(?i)\W*+(?:\w+[:,]? ){0,2}(?:let me|let's|i(?:'ll| will| need| want))\b")
_MOST_SAID = tuning.DETAIL_CHARACTERS["said"]
_SOURCE = re.compile(r"https?://[^\s\"'<>)\]]+")


class Note(Struct, frozen=True, array_like=True, omit_defaults=True):
    kind: Kind
    text: str
    seq: int
    ref: str
    step: int = 0
    """How many steps came before its own, so that a gap shows."""
    asks: int = 0
    """The same for the user's messages."""
    tokens: int = 0
    cut: bool = False
    topic: str = ""
    """For a call: what it was about. A later note on the topic outdates this one."""
    failed: bool = False
    answered: bool = False
    """For a request: whether a reply that is left out came after it."""
    attached: bool = False
    result: int = 0
    """For a call: the `seq` of its result."""
    inherited: bool = False
    """Whether it is from a thread that `fit` wrote, which has come back as history."""

    @property
    def is_words(self) -> bool:
        return self.kind in ("user", "system", "answer")

    @property
    def is_request(self) -> bool:
        return self.kind == "user" and not is_wrapped(self.text)


def is_wrapped(text: str) -> bool:
    """Whether it is in tags or brackets, as clients send what the user did not type."""
    text = text.strip()
    return text[:1] in ("<", "[") and bool(
        _WRAPPED.fullmatch(text) or (text.endswith(wording.CUT) and text[0] == "<")
    )


def notes_of(step: Step, before: Step | None) -> Iterator[Note]:
    """The step's notes, in order. `before` is the step before it, where a remark's source is."""
    message = step.said[0].item.message
    if step.kind != "turn":
        yield from _heard(step.said[0])
        return
    prose = [(piece.item, words_of(piece.item.message.parts)) for piece in step.said]
    for item, text in prose:
        if not step.exchanges and text.strip():
            yield Note("reply", safe_text(text.strip()), item.seq, item.message.ref)
        elif remark := _conclusions(text, before):
            yield Note("said", safe_text(remark), item.seq, message.ref, cut=remark != text.strip())
    for exchange in step.exchanges:
        if not exchange.is_told_elsewhere:
            yield _called(exchange)


def _heard(piece: Piece) -> Iterator[Note]:
    item, message = piece.item, piece.item.message
    parts = [message.parts[index] for index in piece.parts]
    texts = [part.text for part in parts if isinstance(part, Text)]
    parts = [p for p in parts if not (isinstance(p, Text) and wording.is_ours(p.text))]
    long = (p for p in parts if isinstance(p, Text) and len(p.text) > tuning.SHORT_REQUEST)
    added = [part for part in long if is_wrapped(part.text)]  # by the client, such as a reminder
    typed = [part for part in parts if part not in added]
    whole = words_of(parts).strip()
    if text := wording.without_quotes(words_of(typed).strip() or whole):
        yield Note(
            "system" if message.role == "system" else "user",
            safe_text(text) + wording.CUT * (text != whole),
            item.seq,
            message.ref,
            cut=text != whole,
            attached=any(isinstance(part, Media) for part in parts),
        )
    for kind, told in (pair for text in texts for pair in wording.notes_in(text)):
        yield Note(cast(Kind, kind), safe_text(told), item.seq, "", inherited=True)


def _conclusions(text: str, before: Step | None) -> str:
    """What a remark says has been found, without what it announces, and with its source."""
    if not text:
        return ""
    sentences = [s for each in _SENTENCE.split(text[: 8 * _MOST_SAID]) if (s := each.strip())]
    stated = (s for s in sentences if s and s[0] != "#" and not s.rstrip("*").endswith((":", "：")))
    found = [sentence for sentence in stated if not _ANNOUNCES.match(sentence)]
    said = " ".join(found)
    if len(said) <= tuning.BARE_ANSWER:
        return ""
    cited = _SOURCE.findall(said)
    if not cited and before:
        cited = [url for each in before.exchanges for url in _SOURCE.findall(each.reading.gist)]
    said = opening(said, _MOST_SAID)
    if len(found) < len(sentences) and not said.endswith(wording.CUT):
        said += wording.CUT
    return " ".join([said, *(wording.source(url) for url in cited[:2] if url not in said)])


def cites(text: str) -> bool:
    return bool(_SOURCE.search(text))


def _called(exchange: Exchange) -> Note:
    effect, caller, result = exchange.effect, exchange.caller, exchange.result
    what = wording.call_line(exchange.call.name, exchange.reading.gist)
    is_in_ledger = effect.writes and not (effect.command or exchange.failed)
    kind: Kind = "saw" if effect.looks or is_in_ledger else "did"
    text, ref = f"{what} → {exchange.outcome}", caller.message.ref
    if result and not exchange.failed:
        if exchange.rule == "keep" or effect.loads_skill:
            kind = "kept" if exchange.rule == "keep" else "skill"
            text, ref = f"{what} →\n{exchange.text}", result.item.message.ref
        elif effect.asks_user:
            kind, ref = "answer", result.item.message.ref
            text = wording.answer(exchange.text, shorten(what, tuning.QUESTION_CHARACTERS))
    seq = result.item.seq if result else 0
    topic, failed = exchange.topic, exchange.failed
    if kind in ("kept", "answer"):  # only the same text again outdates one of these
        topic = f"{zlib.crc32(ascii(exchange.text).encode()):x}"
    elif effect.shows_screen and not effect.looks:  # a click stays done when the page moves on
        topic = ""
    return Note(kind, safe_text(text), caller.seq, ref, topic=topic, failed=failed, result=seq)


def opening(text: str, characters: int) -> str:
    """The text's start, ending with a sentence if one ends near enough, and else with a word."""
    if len(text) <= characters * 1.3:
        return text
    end = _SENTENCE.search(text, characters, int(characters * 1.3))
    space = text.find(" ", characters, int(characters * 1.3))
    return text[: end.start() if end else max(space, characters)].rstrip() + wording.CUT


def ending(text: str, characters: int) -> str:
    """The same from its end."""
    if len(text) <= characters * 1.3:
        return text
    start = _SENTENCE.search(text, len(text) - characters, len(text) - characters // 4)
    return wording.CUT.lstrip() + " " + text[start.end() if start else -characters :]
