"""Finding items by their words. A project is small enough to be read for each search."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from turnfold.store.projects import Row

_MOST_WORDS = 64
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
    stems = (_ENDING.sub("", word) for word in re.findall(r"[^\W_]+", query.lower()))
    words = sorted(list(dict.fromkeys(stems))[:_MOST_WORDS], key=len, reverse=True)
    if not words or not limit:
        return []
    pattern = re.compile("|".join(f"({_pattern(word)})" for word in words), re.IGNORECASE)
    found, holders, total = [], Counter[int | None](), 0
    for row, content in items:
        text, total = content or "", total + 1
        counts, first = Counter[int | None](), dict[int | None, int]()
        for match in pattern.finditer(text):
            counts[match.lastindex] += 1
            first.setdefault(match.lastindex, match.start())
        rarest = min(counts, key=counts.__getitem__, default=None)
        for match in pattern.finditer(row.name):
            counts[match.lastindex] += _NAME_WEIGHT
        if counts:
            holders.update(counts.keys())
            found.append((counts, _match(row, text, first.get(rarest, 0))))

    def score(counts: Counter[int | None]) -> float:
        return sum(math.log(1 + total / holders[w]) * n / (n + 1.2) for w, n in counts.items())

    found.sort(key=lambda each: -score(each[0]))
    return [match for _, match in found[:limit]]


def _pattern(word: str) -> str:
    if _UNSPACED.search(word):
        return word
    ending = "" if word.isalpha() and len(word) > 3 else r"(?![^\W_])"
    return rf"(?<![^\W_]){word}{ending}"


def _match(row: Row, text: str, at: int) -> Match:
    start = max(text.rfind("\n", 0, at) + 1, at - _BEFORE)
    return Match(row, text[start : start + _SNIPPET], text.count("\n", 0, start) + 1)
