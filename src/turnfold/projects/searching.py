"""Finding items by their words. A project is small enough to be read for each search."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from turnfold.store.projects import Row

_MOST_WORDS = 64
_MOST_REPEATS = 10
_NAME_WEIGHT = 3
_BEFORE, _SNIPPET = 60, 240
_ENDING = re.compile(r"(?<=\w{4})(?:ing|ed|es|s)$")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")


class Match(NamedTuple):
    row: Row
    snippet: str
    line: int


def best(items: Iterable[tuple[Row, str | None]], query: str, limit: int) -> list[Match]:
    """Ranked as BM25 does: rare words count most, and repeats count less and less."""
    words = (_ENDING.sub("", word) for word in re.findall(r"[^\W_]+", _lowered(query)))
    patterns = {word: _pattern(word) for word in list(dict.fromkeys(words))[:_MOST_WORDS]}
    if not patterns or not limit:
        return []
    found, holders, total = [], Counter[str](), 0
    for row, content in items:
        text, name, total = _lowered(content or ""), _lowered(row.name), total + 1
        counts, places = {}, []
        for word, pattern in patterns.items():
            starts = [match.start() for match in islice(pattern.finditer(text), _MOST_REPEATS)]
            places += [(len(starts), starts[0])] if starts else []
            if count := len(starts) + _NAME_WEIGHT * bool(pattern.search(name)):
                counts[word] = count
        if counts:
            holders.update(counts.keys())
            found.append((counts, _match(row, content or "", min(places, default=(0, 0))[1])))

    def score(counts: dict[str, int]) -> float:
        return sum(math.log(1 + total / holders[w]) * n / (n + 1.2) for w, n in counts.items())

    found.sort(key=lambda each: -score(each[0]))
    return [match for _, match in found[:limit]]


def _lowered(text: str) -> str:
    """Of the same length, so that a place in it is a place in the text."""
    return text.replace("\u0130", "i").lower()


def _pattern(word: str) -> re.Pattern[str]:
    if _UNSPACED.search(word):
        return re.compile(word)
    ending = "" if word.isalpha() and len(word) > 3 else r"(?![^\W_])"
    # With the word first and the check of its start after, the search skips quickly.
    return re.compile(rf"{word}(?<![^\W_]{word}){ending}")


def _match(row: Row, text: str, at: int) -> Match:
    start = max(text.rfind("\n", 0, at) + 1, at - _BEFORE)
    return Match(row, text[start : start + _SNIPPET], text.count("\n", 0, start) + 1)
