"""Text as search terms. A change here needs a new `VERSION` in `store.index`."""

import re
import unicodedata
from collections import Counter
from itertools import chain

from turnfold.text import without_colours

_LONGEST_TERM = 24
_LONGEST_NAME = 80  # beyond this it is data, such as base64, whose pieces mean nothing
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_MARKS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # \w leaves out accents and Indic vowel signs
WORD = re.compile(f"[\\w{_MARKS}]+")
_RUN = re.compile(f"([{_UNSPACED}]+)")
_PIECE = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_HEX = re.compile(r"(?=.*\d)[0-9a-fA-F]{7,}")
_ACCENT = re.compile("[\u0300-\u036f]")
_ESCAPE = re.compile(r"\\[nrt]")
_ASCII_GAPS = {code: code if WORD.match(chr(code)) else 32 for code in range(128)}
_KEPT_WORDS = 50_000
_VOWEL = re.compile("[aeiouy]")
_ENDINGS = re.compile("(?<=....)(ation|ment|ness|ly|ion)$")

_COMMON_WORDS = """
a about after again all also am an and any are as at be been before being but by can could d did do
does doing for from had has have having he her here him his how i if in into is it its just ll m
many me much my of on or our re s she should so some t than that the their them then there these
they this those to us ve was we were what when where which who whom why will with would you your
"""
COMMON = frozenset(_COMMON_WORDS.split())
"""Words that say little. They count only in a query that has no others."""


class _Terms(dict[str, tuple[str, ...]]):
    """Each word's terms. Indexing looks up every word, and no function call is as quick."""

    def __missing__(self, word: str) -> tuple[str, ...]:
        terms = _terms_of(word)
        if len(self) >= _KEPT_WORDS:
            self.clear()
        if len(word) <= _LONGEST_NAME:
            self[word] = terms
        return terms


terms_of = _Terms().__getitem__
"""The whole word, and the pieces of a name: readFile and read_file give the same terms."""


def count_terms(text: str) -> Counter[str]:
    words = _words(text)
    if "\\" in text or "\x1b" in text:
        # In "one\ntwo", as JSON writes it, the word is "two"; in C:\new it is "new". Keep both.
        plain = _ESCAPE.sub(" ", without_colours(text.replace("\\u001b", "\x1b")))
        words += sorted(set(_words(plain)).difference(words))
    return Counter(chain.from_iterable(map(terms_of, words)))


def is_unspaced(term: str) -> bool:
    """Whether it is a character or a pair from a script that does not space its words."""
    return bool(_RUN.match(term))


def _words(text: str) -> list[str]:
    return text.translate(_ASCII_GAPS).split() if text.isascii() else WORD.findall(text)


def opening_of(term: str) -> str:
    """How the words that give this term begin: not with a y that became an i, or a lost middle."""
    return term[: _LONGEST_TERM // 2].removesuffix("i") or term


def _terms_of(word: str) -> tuple[str, ...]:
    if not word.isascii():
        # A piece at a time, since sorting a run of combining marks takes quadratic time.
        starts = range(0, len(word), _LONGEST_NAME)
        word = "".join(_without_accents(word[at : at + _LONGEST_NAME]) for at in starts)
        runs = _RUN.split(word)
        if len(runs) > 1:
            spaced = (term for run in runs[::2] if run for term in terms_of(run))
            return (*spaced, *(term for run in runs[1::2] for term in _characters(run)))
    if _HEX.fullmatch(word):  # a commit or an id, which is often quoted by its start
        return tuple({word[:7].lower(): 0, word[:_LONGEST_TERM].lower(): 0})
    pieces = _PIECE.findall(word) if word.isascii() else list(filter(None, word.split("_")))
    whole = [word.replace("_", "")] if len(pieces) > 1 else []
    kept = whole if whole and len(word) > _LONGEST_NAME and "_" not in word else whole + pieces
    return tuple(_capped(stem(piece.casefold())) for piece in kept)


def _without_accents(text: str) -> str:
    return unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text)))


def _capped(term: str) -> str:
    half = _LONGEST_TERM // 2
    return term if len(term) <= _LONGEST_TERM else f"{term[:half]}{term[-half:]}"


def _characters(run: str) -> list[str]:
    """Where words are not spaced, each character and each pair stands for one."""
    return [*run, *(run[at : at + 2] for at in range(len(run) - 1))]


def stem(word: str) -> str:
    """An English word without its inflection."""
    if len(word) < 4 or word in COMMON or not word.isalpha():
        return word
    if word.endswith("s") and not word.endswith(("ss", "us", "is")):
        word = word[:-1]
    for ending in ("ing", "ed"):
        root = word.removesuffix(ending)
        if root != word and len(root) > 2 and _VOWEL.search(root) and not word.endswith("eed"):
            doubled = len(root) > 3 and root[-1] == root[-2] and root[-1] not in "lsfz"
            word = root[:-1] if doubled else root
            break
    word = _ENDINGS.sub(lambda ending: "at" if ending[0] == "ation" else "", word)
    if len(word) > 3:
        word = word.removesuffix("e")
    return word[:-1] + "i" if word.endswith("y") else word
