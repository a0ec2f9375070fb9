"""Finding a project's items: BM25, then a closer look at the best of them.

A project has no stored index. Each item's terms are counted at the first search, and kept.
"""

import heapq
from collections import Counter

from turnfold.store.projects import ProjectRows, Row
from turnfold.store.ranking import Match, Query, damping, examine, rarity, strength
from turnfold.terms import count_terms

_CANDIDATES = 50


class Searcher:
    def __init__(self, rows: ProjectRows) -> None:
        self._rows = rows
        self._terms: dict[Row, Counter[str]] = {}
        """A row has its revision, so an item that changes is counted again."""

    def find(self, text: str, limit: int) -> list[tuple[Row, Match]]:
        """The best first. Line 1 of a match is the item's name."""
        query = Query(text)
        if not query.terms:
            return []
        self._catch_up()
        scores, found = self._scores(query), []
        for row in heapq.nlargest(limit + _CANDIDATES, scores, key=scores.__getitem__):
            found.append((row, examine(query, self._text(row), scores[row])))
        return sorted(found, key=lambda pair: -pair[1].score)[:limit]

    def _catch_up(self) -> None:
        known, rows = self._terms, self._rows.listing()[1]
        self._terms = {row: known.get(row) or count_terms(self._text(row)) for row in rows}

    def _scores(self, query: Query) -> dict[Row, float]:
        lengths = {row: terms.total() for row, terms in self._terms.items()}
        usual = sum(lengths.values()) / max(1, len(lengths))
        scores: dict[Row, float] = {}
        for term in query.terms:
            holders = {row: terms[term] for row, terms in self._terms.items() if term in terms}
            for row, times in holders.items():
                weight = query.weights[term] = rarity(len(holders), len(lengths))
                worth = weight * strength(times, damping(lengths[row], usual))
                scores[row] = scores.get(row, 0) + worth
        return scores

    def _text(self, row: Row) -> str:
        _, content = self._rows.find(row.id) or (row, None)  # it may just have been removed
        return f"{' '.join(row.name.split())}\n{content or ''}"
