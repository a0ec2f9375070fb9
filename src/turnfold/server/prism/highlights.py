"""Finding text as a person reads it: a phrase that was typed, and what was sent of a message.

Positions are in `visible(text)`, which is what the pages show.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from turnfold.text import safe_text, without_colours

Span = tuple[int, int]

LONGEST_PHRASE = 1_000
_SHORTEST_FRAGMENT = 12  # a shorter line of a prompt could be in the original by chance
_CONTROLS = re.compile("[\x01-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_JSON_ESCAPE = re.compile(
    r"\\u001b[^\\]*|\\ud[89ab]\w\w\\ud[c-f]\w\w|\\u\w{4}|\\[\\/\"'nrtbf]", re.IGNORECASE | re.ASCII
)
_JSON_LEVELS = 3
"""A result may be JSON that quotes JSON."""
_ACCENTS = re.compile("[\u0300-\u036f]{2,}")
_NO_MORE_OF_THE_LETTER = "(?![\u0300-\u036f\u1160-\u11ff\u3099\u309a])"
_GAP = re.compile(r"\[…[^\]\n]{0,200}\]|…")


def visible(text: str) -> str:
    """Without colour codes, and the control characters that a browser would draw as boxes."""
    return _CONTROLS.sub("", without_colours(safe_text(text)))


@dataclass(frozen=True)
class Phrase:
    """Matches through colour codes, JSON escapes, white space, case and Unicode forms."""

    pattern: re.Pattern[str]

    @classmethod
    def of(cls, typed: str) -> "Phrase | None":
        words = r"\s+".join(map(re.escape, _plain(visible(typed)).split()))
        return cls(re.compile(words + _NO_MORE_OF_THE_LETTER)) if words else None

    def __call__(self, text: str) -> bool:
        """Whether the text holds it."""
        return any(self.pattern.search(_plain(reading)) for reading in _readings(visible(text)))

    def spans(self, text: str) -> Iterator[Span]:
        text = visible(text)
        if not self(text):
            return
        places: Sequence[int] = range(len(text) + 1)  # where each character of a reading came from
        for reading in _readings(text):
            plain = [p for p, each in zip(places, reading, strict=False) for _ in _FORMS[ord(each)]]
            plain.append(places[-1])
            for match in self.pattern.finditer(_plain(reading)):
                yield plain[match.start()], max(plain[match.end()], plain[match.end() - 1] + 1)
            places = _places_unescaped(reading, places)


class _Forms(dict[int, str]):
    """For `str.translate`: each character in small letters, taken apart, or gone if unseen."""

    def __missing__(self, code: int) -> str:
        apart = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(code)).casefold())
        return self.setdefault(code, "" if unicodedata.category(chr(code)) == "Cf" else apart)


_FORMS = _Forms()


def _plain(text: str) -> str:
    if text.isascii():
        return text.lower()
    return _ACCENTS.sub(lambda run: "".join(sorted(run[0])), text.translate(_FORMS))


def _readings(text: str) -> Iterator[str]:
    """The text as it is, since C:\\new holds no line break, and then with its escapes undone."""
    yield text
    for _ in range(_JSON_LEVELS):
        text, escapes = _JSON_ESCAPE.subn(_unescaped, text)
        if not escapes:
            return
        yield text


def _unescaped(escape: re.Match[str]) -> str:
    written = escape[0]
    if written.lower().startswith("\\u001b"):
        return visible("\x1b" + written[6:])
    if len(written) == 2:
        return " " if written[1] in "nrtbf" else written[1]
    try:
        return bytes.fromhex(written.replace("\\u", "")).decode("utf-16-be")
    except ValueError:
        return written


def _places_unescaped(text: str, places: Sequence[int]) -> list[int]:
    kept, done = list[int](), 0
    for escape in _JSON_ESCAPE.finditer(text):
        start, end = escape.span()
        length = len(_unescaped(escape))
        first = end - length if escape[0].lower().startswith("\\u001b") else start
        kept += (*places[done:start], *places[first : first + length])
        done = end
    return [*kept, *places[done:]]


def sent_spans(original: str, lines: Sequence[Span], sent: Iterable[str]) -> Iterator[Span]:
    """What `sent` holds of the original. `lines`, counted from 1, are where it was quoted from."""
    original, said = visible(original), "\n…\n".join(map(visible, sent))
    if said and not lines:
        yield from _fragments(original, said, 0)
    rows = original.split("\n")
    starts = [0, *accumulate(len(row) + 1 for row in rows)]
    for first, last in lines:
        for n in range(first - 1, min(last, len(rows))):
            if rows[n].strip() in said:
                yield starts[n], starts[n + 1] - (n + 1 == last)
            else:
                yield from _fragments(rows[n], said, starts[n])


def _fragments(text: str, said: str, offset: int) -> Iterator[Span]:
    """Each stretch between two marks of a gap is looked for whole, and failing that, by lines."""
    stretches, end = [stretch.strip() for stretch in _GAP.split(said)], 0
    for n, stretch in enumerate(stretches):
        if n == len(stretches) - 1 > 0 and stretch and text.rstrip().endswith(stretch):
            end = text.rindex(stretch)  # a clip's tail, which may repeat what came before
        elif text.startswith(stretch):
            end = 0
        lines = (line.strip() for line in stretch.split("\n"))
        for piece in [stretch] if stretch in text else lines:
            is_edge = piece == stretch and (text.startswith(piece) or text.endswith(piece))
            if piece and (is_edge or len(piece) >= _SHORTEST_FRAGMENT) and piece in text:
                start = found if (found := text.find(piece, end)) >= 0 else text.find(piece)
                end = start + len(piece)
                yield offset + start, offset + end


def pieces(text: str, spans: Iterable[Span] = ()) -> Iterator[tuple[str, bool]]:
    """The visible text in pieces, each with whether it is highlighted."""
    text, joined = visible(text), list[list[int]]()
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(end, joined[-1][1])
        elif start < end:
            joined.append([start, end])
    done = 0
    for start, end in joined:
        yield text[done:start], False
        yield text[start:end], True
        done = end
    yield text[done:], False
