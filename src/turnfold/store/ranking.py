"""Scoring texts against a query, and choosing the lines to show. There is no I/O here."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec import Struct

from turnfold.terms import COMMON, WORD, count_terms, opening_of, terms_of
from turnfold.text import safe_text

MOST_TERMS = 64
SNIPPET = 240
_LONGEST_QUERY = 10_000
_SATURATION, _LENGTH_SHARE, _LONGEST = 1.2, 0.6, 4.0
_CLOSE, _EXACT = 0.5, 1.0
_PASSAGE = 2_000


class Query:
    def __init__(self, text: str) -> None:
        text = text[:_LONGEST_QUERY]
        terms = list(count_terms(text))
        self.terms = ([term for term in terms if term not in COMMON] or terms)[:MOST_TERMS]
        self.weights: dict[str, float] = {}
        """How telling each term that occurs at all is. The caller's index knows."""
        words = text.strip().strip("\"'`").lower().split()
        self.exact = re.compile(r"\s+".join(map(re.escape, words))) if words else None


class Match(Struct, frozen=True):
    """`line` is where the snippet starts in its text."""

    score: float
    snippet: str
    line: int


def rarity(holders: int, texts: int) -> float:
    return math.log(1 + (texts - holders + 0.5) / (holders + 0.5))


def damping(length: int, usual: float) -> float:
    """BM25's allowance for length, capped so that a line in a long log can still win."""
    return _SATURATION * (1 - _LENGTH_SHARE + _LENGTH_SHARE * min(_LONGEST, length / (usual or 1)))


def strength(times: int, damping: float) -> float:
    return times * (_SATURATION + 1) / (times + damping)


def examine(query: Query, text: str, score: float) -> Match:
    """Find the best passage, and raise the score for terms that are close, or just as asked."""
    best, start, exact = 0.0, 0, False
    for offset, passage in _passages(query, text):
        weight, at = _densest(query, passage)
        lowered = passage.lower()
        found = query.exact.search(lowered) if query.exact and weight else None
        if (bool(found), weight) > (exact, best):
            in_place = found and len(lowered) == len(passage)
            best, start, exact = (
                weight,
                offset + (found.start() if found and in_place else at),
                bool(found),
            )
    score += _CLOSE * best + _EXACT * exact * sum(query.weights.values())
    return Match(score, *_snippet(text, start))


def _passages(query: Query, text: str) -> Iterator[tuple[int, str]]:
    """The stretches that may be best. In a long text, plain string search picks them."""
    step = _PASSAGE - SNIPPET
    starts: Iterable[int] = range(0, max(1, len(text) - SNIPPET), step)
    if len(text) > 2 * _PASSAGE:
        needles = [(opening_of(term), weight) for term, weight in query.weights.items()]
        promise: Counter[int] = Counter()
        for start in starts:
            lowered = text[start : start + _PASSAGE].lower()
            if not lowered.isascii():
                lowered += " ".join(count_terms(lowered))
            if weight := sum(weight for needle, weight in needles if needle in lowered):
                exact = query.exact and query.exact.search(lowered)
                promise[start] = round(1_000 * weight * (2 if exact else 1))
        starts = (start for start, _ in promise.most_common())
    weigh = (start for start in starts if _has_term(query, text[start : start + _PASSAGE]))
    for start in islice(weigh, 3):
        yield start, text[start : start + _PASSAGE]


def _has_term(query: Query, passage: str) -> bool:
    return not query.weights.keys().isdisjoint(count_terms(passage))


def _densest(query: Query, passage: str) -> tuple[float, int]:
    """The weight of the most telling terms that one snippet can hold, and where they start."""
    found = list(_occurrences(query, passage))
    best, start, first = 0.0, 0, 0
    inside: Counter[str] = Counter()
    for at, term in found:
        inside[term] += 1
        while at - found[first][0] > SNIPPET * 0.7 or inside[found[first][1]] > 1:
            inside[found[first][1]] -= 1
            first += 1
        weight = sum(query.weights[term] for term, times in inside.items() if times)
        if weight > best + 1e-9:
            best, start = weight, found[first][0]
    return best, start


def _occurrences(query: Query, passage: str) -> Iterator[tuple[int, str]]:
    wanted = query.weights.keys()
    for word in WORD.finditer(passage):
        terms = terms_of(word[0])
        if word.start() and passage[word.start() - 1] in "\\[":  # it may begin with an escape
            terms += terms_of(word[0].lstrip("0123456789")[1:])
        if not wanted.isdisjoint(terms):
            lowered = word[0].lower()
            places = ((word.start() + max(0, lowered.find(t)), t) for t in wanted & set(terms))
            yield from sorted(places)


def _snippet(text: str, at: int) -> tuple[str, int]:
    """The text around `at`, from the start of its line if that is near, and the line's number."""
    lead = SNIPPET // 4
    start = text.rfind("\n", 0, at) + 1
    if cut := at - start > lead and text.find("\n", at, start + SNIPPET) < 0:
        cut = len(text) - start > SNIPPET
    if cut:
        start = text.find(" ", at - lead, at) + 1 or at - lead
    end = start + SNIPPET
    more = end < len(text)
    if more:
        end = max(text.rfind(gap, end - lead // 2, end) for gap in " \n") + 1 or end
    shown = " ".join(safe_text(text[start:end]).split())
    return f"{'…' * cut}{shown}{'…' * more}", text.count("\n", 0, start) + 1
