"""Finding a conversation's messages: BM25, then a closer look at the best of them."""

import heapq
from collections import defaultdict
from typing import cast

from turnfold.events.sources import Hit
from turnfold.messages import Message
from turnfold.store import codec
from turnfold.store.index import ROLES, Index
from turnfold.store.journal import Journal
from turnfold.store.ranking import Query, damping, examine, rarity, strength

_CANDIDATES = 50
_SPEAKERS = {"user": 1.0, "assistant": 0.5, "tool": 1.0, "system": 1.0}
"""The user and the tools are where facts come from. The assistant mostly says them again."""
_NEIGHBOURS = (0.15, 0.15, 0.08, 0.08)
"""The share of a message's score that goes to matches one, two, and more places away."""
_REPEATED = 0.5


def find(log: Journal, query: str, limit: int) -> list[Hit]:
    """The conversation's best matches. Call it outside any block of the log."""
    asked = Query(query)
    with log.reading():
        if not asked.terms or not limit:
            return []
        index = cast(Index, log.local.get("search") or log.local.setdefault("search", Index(log)))
    try:
        return _find(log, index, asked, limit)
    except codec.DAMAGE:
        index.discard()
        return _find(log, index, asked, limit)


def _find(log: Journal, index: Index, query: Query, limit: int) -> list[Hit]:
    index.update()
    with log.reading():
        index.update()  # what came in between
        scores = _with_neighbours(_scores(index, query))
        weights = [_SPEAKERS[role] for role in ROLES]

        def worth(place: int) -> tuple[float, int]:
            return scores[place] * weights[index.roles[place]], place

        best = heapq.nlargest(limit + _CANDIDATES, scores, key=worth)
        ranked, seen = [], set()
        for place in best:
            message = cast(Message, log.get(index.seqs[place]).message)
            match = examine(query, message.text, scores[place])
            hit = Hit(message.ref, match.snippet, message.role, message.context, match.line)
            ranked.append((match.score * weights[index.roles[place]], place, hit))
        # The same lines, read ten times, should not fill the page.
        varied = []
        for score, place, hit in sorted(ranked, reverse=True):
            varied.append((score * (_REPEATED if hit.snippet in seen else 1), place, hit))
            seen.add(hit.snippet)
        return [hit for _, _, hit in sorted(varied, reverse=True)[:limit]]


def _scores(index: Index, query: Query) -> dict[int, float]:
    totals, counts = [0] * len(ROLES), [0] * len(ROLES)
    for role, length in zip(index.roles, index.lengths, strict=True):
        totals[role] += length
        counts[role] += 1
    # A text is long or short among those of its own speaker, or tool output would never win.
    usual = [total / max(1, count) for total, count in zip(totals, counts, strict=True)]
    scores: dict[int, float] = defaultdict(float)
    for term, postings in index.postings(query.terms).items():
        if postings:
            weight = query.weights[term] = rarity(len(postings), len(index.seqs))
            for place, times in postings:
                norm = damping(index.lengths[place], usual[index.roles[place]])
                scores[place] += weight * strength(times, norm)
    return scores


def _with_neighbours(scores: dict[int, float]) -> dict[int, float]:
    """A match among other matches is more likely to be on the subject."""
    get = scores.get
    return {
        place: score
        + sum(
            share * max(get(place - away, 0), get(place + away, 0))
            for away, share in enumerate(_NEIGHBOURS, 1)
        )
        for place, score in scores.items()
    }
