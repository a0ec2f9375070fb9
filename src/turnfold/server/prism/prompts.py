"""One call, laid out for reading: its prompt, what changed, and the fate of each message."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, get_args

from turnfold.conversation.context import Context, log_of
from turnfold.conversation.explaining import Block, Fate, Outcome
from turnfold.messages import Json
from turnfold.server.prism.paging import Page, page_of, sliced
from turnfold.text import safe_text

Filter = Literal[Fate, "left"]

_LONG_RUN = 6
_ALWAYS_LISTED = 3
"""The newest cached rows, which lead up to what is new."""


@dataclass(frozen=True, slots=True)
class Row:
    block: Block
    key: str
    new: bool
    """Whether the call before did not have it."""
    found: bool


class Inspection:
    def __init__(self, context: Context, number: int, pattern: re.Pattern[str] | None) -> None:
        prompt = context.prompt_at(number)
        self.explanation = prompt.explain()
        self.tools: list[Json] = prompt.to_openai().get("tools", [])
        before = context.prompt_at(number - 1).explain().blocks if number > 1 else []
        blocks = self.explanation.blocks
        refs = {block.ref for block in blocks}
        self._surviving = self.explanation.messages.surviving()
        refs |= {outcome.ref for outcome in self._surviving if outcome.fate == "kept"}
        self.left = [block for block in before if block.ref and block.ref not in refs]
        self.left_refs = {block.ref for block in self.left}
        self.rows = _rows(blocks, before, bool(prompt.fold_reason), pattern)
        self.added = [
            r.block for r in self.rows if r.new and r.block.kind not in ("brief", "digest")
        ]
        left = sorted(map(log_of(context).seq_of, self.left_refs))
        self.just_folded = self.explanation.messages.at(left)
        fates = Counter(outcome.fate for outcome in self._surviving)
        fates["folded"] = len(self.explanation.messages) - len(self._surviving)
        self.fates = {fate: fates[fate] for fate in get_args(Fate)}

    @property
    def cached(self) -> Iterator[list[Row]]:
        """The cached prefix, a row at a time, but for long runs of steps that need no attention."""
        rows = [row for row in self.rows if row.block.cached]

        def is_plain(row: Row) -> bool:
            return not row.found and row.block.kind not in ("system", "brief", "digest")

        for plain, group in groupby(rows[:-_ALWAYS_LISTED], is_plain):
            run = list(group)
            yield from [run] if plain and len(run) >= _LONG_RUN else ([row] for row in run)
        yield from ([row] for row in rows[-_ALWAYS_LISTED:])

    @property
    def uncached(self) -> list[Row]:
        return [row for row in self.rows if not row.block.cached]

    def history(self, fate: Filter | None, page: int) -> Page[Outcome]:
        outcomes = self.explanation.messages
        match fate:
            case None:
                return sliced(outcomes, page)
            case "folded":
                return page_of(self.fates["folded"], page, self._folded)
            case "left":
                return sliced(self.just_folded, page)
        return sliced([outcome for outcome in self._surviving if outcome.fate == fate], page)

    def _folded(self, start: int, stop: int) -> list[Outcome]:
        """Read from the nearer end. Only the survivors can shift a folded message's place."""
        outcomes, later = self.explanation.messages, self.fates["folded"] - start
        reach = outcomes[: stop + len(self._surviving)] if start < later else outcomes[start:]
        folded = [outcome for outcome in reach if outcome.fate == "folded"]
        return folded[start:stop] if start < later else folded[-later:][: stop - start]


def _rows(
    blocks: list[Block], before: list[Block], folded: bool, pattern: re.Pattern[str] | None
) -> list[Row]:
    known = {block.ref or block.text for block in before}
    seen: Counter[str] = Counter()
    rows = []
    for block in blocks:
        name = block.ref or block.kind
        seen[name] += 1
        new = not block.cached and not (folded and (block.ref or block.text) in known)
        found = bool(pattern and pattern.search(safe_text(block.text)))
        rows.append(Row(block, f"{name}-{seen[name]}", new, found))
    return rows
