"""Ranking the texts of some indexes against a query, and choosing the lines to show.

BM25 orders all the matches, from the postings alone. The best are then read, and gain for terms
that are close together or just as asked.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from msgspec import Struct

from turnfold.events.log import Record
from turnfold.store.index import MOST_TIMES, ROLES, Index, Matches
from turnfold.store.projects import Row
from turnfold.terms import COMMON, WORD, count_terms, opening_of, terms_of
from turnfold.text import safe_text

MOST_TERMS = 64
SNIPPET = 240
LONGEST_RECORD = 1_500
_LONGEST_QUERY = 10_000
_SATURATION, _LENGTH_SHARE = 1.2, 0.6
_LONGEST = 4.0
"""The most that length counts against a text, so that a line in a long log can still win."""
_CLOSE, _EXACT = 0.5, 1.0
_PASSAGE = 2_000
_READ_BEYOND = 15
_WEIGHED_PER_READ = 10
_SPEAKERS = [0.5 if role == "assistant" else 1.0 for role in ROLES]
"""The user and the tools are where facts come from. The assistant mostly says them again."""
_NEIGHBOURS = (0.15, 0.15, 0.08, 0.08)
"""The share of a message's score that goes to matches one, two, and more places away."""
_REPEATED = 0.5


class Query:
    def __init__(self, text: str = "", terms: Iterable[str] = ()) -> None:
        text = text[:_LONGEST_QUERY]
        terms = [*count_terms(text), *terms]
        self.terms = ([term for term in terms if term not in COMMON] or terms)[:MOST_TERMS]
        self.weights: dict[str, float] = {}
        """How telling each term that occurs at all is. A `Search` works it out."""
        words = text.strip().strip("\"'`").lower().split()
        self.exact = re.compile(r"\s+".join(map(re.escape, words))) if words else None


class Found(Struct):
    """A matching text. `at` is where its best passage starts."""

    index: Index
    stream: int
    item: Record | Row
    text: str
    score: float
    at: int = 0


class Search:
    """One query over several indexes, which are ranked as if they were one."""

    def __init__(self, query: Query) -> None:
        self.query = query
        self._parts: list[tuple[Index, Matches]] = []

    def add(self, index: Index, newest: int | None = None, but: int | None = None) -> None:
        """Search that many of the index's `newest` segments, or all, `but` for one stream."""
        if self.query.terms:
            self._parts.append((index, index.matches(self.query.terms, newest, but)))

    @property
    def count(self) -> int:
        return sum(matches.count for _, matches in self._parts)

    def holders(self) -> dict[str, int]:
        """How many texts have each term."""
        postings = [matches.postings for _, matches in self._parts]
        return {term: sum(len(each[term]) for each in postings) for term in self.query.terms}

    def best(
        self, limit: int, accept: Callable[[Found], bool], beyond: int = _READ_BEYOND
    ) -> list[Found]:
        """The best first. `beyond` more are read than `limit`, and they are given too."""
        texts = self.count
        self.query.weights = {
            term: math.log(1 + (texts - holders + 0.5) / (holders + 0.5))
            for term, holders in self.holders().items()
            if holders
        }
        candidates = filter(accept, self._candidates((limit + beyond) * _WEIGHED_PER_READ))
        read = list(islice(candidates, limit and limit + beyond))
        for found in read:
            bonus, found.at = _examine(self.query, found.text)
            found.score += bonus * _speaker_of(found)
        # The same lines, read ten times, should not fill the page.
        seen = set()
        for found in sorted(read, key=lambda found: -found.score):
            passage = found.text[found.at : found.at + SNIPPET]
            found.score *= _REPEATED if passage in seen else 1
            seen.add(passage)
        return sorted(read, key=lambda found: -found.score)

    def _candidates(self, most: int) -> Iterator[Found]:
        ranked = []
        for part, (_, matches) in enumerate(self._parts):
            scores = self._scores(matches)
            roles, get = matches.texts.roles, scores.get
            order = sorted(scores, key=scores.__getitem__, reverse=True)
            for place in order[:most]:
                score = scores[place]
                # A match among other matches is more likely to be on the subject.
                for away, share in enumerate(_NEIGHBOURS, 1):
                    score += share * max(get(place - away, 0), get(place + away, 0))
                ranked.append((score * _SPEAKERS[roles[place]], -part, place))
        for score, part, place in sorted(ranked, reverse=True):
            index, matches = self._parts[-part]
            stream = matches.texts.streams[place]
            if fetched := index.fetch(stream, matches.texts.seqs[place]):
                yield Found(index, stream, fetched[1], fetched[0], score)

    def _scores(self, matches: Matches) -> dict[int, float]:
        # A text is long or short among those of its own speaker, or tool output would never win.
        lengths, roles, usual = matches.texts.lengths, matches.texts.roles, matches.usual_lengths
        scores: dict[int, float] = defaultdict(float)
        for term, weight in self.query.weights.items():
            for posting in matches.postings[term]:
                place, times = posting // MOST_TIMES, posting % MOST_TIMES + 1
                length = min(_LONGEST, lengths[place] / usual[roles[place]])
                damping = _SATURATION * (1 - _LENGTH_SHARE + _LENGTH_SHARE * length)
                scores[place] += weight * times * (_SATURATION + 1) / (times + damping)
        return scores


def _speaker_of(found: Found) -> float:
    message = found.item.message if isinstance(found.item, Record) else None
    return _SPEAKERS[ROLES.index(message.role)] if message and not message.tool_results else 1.0


def _examine(query: Query, text: str) -> tuple[float, int]:
    """What a text gains for terms that are close, or just as asked, and where those start."""
    best, start, exact = 0.0, 0, False
    for offset, passage in _passages(query, text):
        weight, at = _densest(query, passage)
        lowered = passage.lower()
        found = query.exact.search(lowered) if query.exact and weight else None
        if (bool(found), weight) > (exact, best):
            if found and len(lowered) == len(passage):  # else lowering has moved it
                at = found.start()
            best, start, exact = weight, offset + at, bool(found)
    return _CLOSE * best + _EXACT * exact * sum(query.weights.values()), start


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
        starts = (
            start
            for start, _ in promise.most_common()
            if query.weights.keys() & count_terms(text[start : start + _PASSAGE])
        )
    for start in islice(starts, 3):
        yield start, text[start : start + _PASSAGE]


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


def snippet(text: str, at: int) -> tuple[str, int]:
    """The text around `at`, from the start of its line if that is near, and the line's number."""
    lead = SNIPPET // 4
    start = text.rfind("\n", 0, at) + 1
    if at - start > lead and (record := _record_around(text, start, at)):
        return f"…{safe_text(record)}…", text.count("\n", 0, start) + 1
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


def _record_around(text: str, line: int, at: int) -> str:
    """The largest JSON object of modest size that holds `at`, within the line that starts there."""
    start = max(line, at - LONGEST_RECORD)
    while (start := text.find('{"', start, at)) >= 0:
        piece = text[start : start + LONGEST_RECORD].partition("\n")[0]
        with suppress(ValueError, RecursionError):
            if start + (length := json.JSONDecoder().raw_decode(piece)[1]) > at:
                return piece[:length]
        start += 1
    return ""
