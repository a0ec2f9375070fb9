"""One call, laid out for reading: its prompt, what changed, and the fate of each message."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, get_args

from turnfold.conversation.explanation import Block, Fate, Outcome
from turnfold.conversation.inspection import Inspection
from turnfold.conversation.prompt import Prompt, messages_of, tools_of
from turnfold.events.core import SHARES
from turnfold.messages import Json, Media, Opaque, Reasoning, Text, ToolResult, leaves
from turnfold.server.prism.highlights import Phrase, Span, sent_spans
from turnfold.server.prism.renderer import Page, page_of, sliced
from turnfold.text import counted, safe_text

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


class CallLayout:
    def __init__(
        self, inspection: Inspection, context: str, number: int, phrase: Phrase | None
    ) -> None:
        prompt_at = inspection.conversation.contexts.get_context(context).prompt_at
        prompt, earlier = prompt_at(number), prompt_at(number - 1) if number > 1 else None
        self.explanation = prompt.explain()
        self.tools = tools_of(prompt)
        self.tools_changed = bool(earlier and tools_of(earlier) != self.tools)
        self._before = before = earlier.explain().blocks if earlier else []
        blocks = self.explanation.blocks
        self._surviving = self.explanation.messages.surviving()
        refs = {block.ref for block in blocks}
        refs |= {outcome.ref for outcome in self._surviving if outcome.fate == "kept"}
        self.left = [block for block in before if block.ref and block.ref not in refs]
        self.left_refs = {block.ref for block in self.left}
        self.rows = _rows(blocks, before, bool(prompt.fold_reason), phrase)
        self.added = [row.block for row in self.rows if row.new and not _is_written(row.block)]
        left = sorted(map(inspection.seq_of, self.left_refs))
        self.just_folded = self.explanation.messages.at(left)
        fates = Counter(outcome.fate for outcome in self._surviving)
        fates["folded"] = len(self.explanation.messages) - len(self._surviving)
        self.fates = {fate: fates[fate] for fate in get_args(Fate)}

    def cached(self, held: Collection[str]) -> Iterator[list[Row]]:
        """The cached prefix, a row at a time, but for long runs of steps that need no attention.

        `held` has the keys of the rows that the reader is using, which must stay where they are.
        """
        rows = [row for row in self.rows if row.block.cached]

        def is_plain(row: Row) -> bool:
            return not (row.found or row.key in held or row.block.kind in SHARES)

        for plain, group in groupby(rows[:-_ALWAYS_LISTED], is_plain):
            run = list(group)
            yield from [run] if plain and len(run) >= _LONG_RUN else ([row] for row in run)
        yield from ([row] for row in rows[-_ALWAYS_LISTED:])

    @property
    def uncached(self) -> list[Row]:
        return [row for row in self.rows if not row.block.cached]

    @property
    def rewritten(self) -> Iterator[tuple[str, list[str], list[str]]]:
        """Each kind of standing text that differs from the call before: lines gone, lines new."""
        for kind in SHARES:
            old, new = (
                [line for b in blocks if b.kind == kind for line in b.text.split("\n")]
                for blocks in (self._before, self.explanation.blocks)
            )
            gone, came = _lacking(old, new), _lacking(new, old)
            if gone or came:
                yield kind, gone, came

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


def sent_of(prompt: Prompt, ref: str, seq: int, original: str) -> list[Span]:
    """Where in a clipped or excerpted message's text are the parts that the prompt held."""
    explanation = prompt.explain()
    outcome = next(iter(explanation.messages.at([seq])), None)
    if outcome is None or outcome.fate == "folded":
        return []
    own = [block.text for block in explanation.blocks if block.ref == ref]
    # What turnfold's own text has of a message may follow a label with its ref on the same line.
    label = re.compile(rf"\b{ref}\b[^:\n]{{0,80}}: ")
    written = [label.sub("…", block.text) for block in explanation.blocks if not block.ref]
    return [span for sent in (own, written) for span in sent_spans(original, outcome.lines, sent)]


def left_out_of(request: Json, prompt: Prompt) -> list[str]:
    """What the page shows of a prompt that this request for it lacks, such as "2 images"."""
    strings = {value for _, value in leaves(request) if isinstance(value, str)}
    whole, missing = "\n".join(strings), Counter[str]()
    parts = (part for message in messages_of(prompt) for part in message.parts)
    for part in (each for p in parts for each in (p.content if isinstance(p, ToolResult) else [p])):
        match part:
            case Text():
                noun, sign = "text", part.text
            case Reasoning():
                noun, sign = "reasoning block", part.text
            case Media():
                noun, sign = part.kind, part.url[-80:].rpartition(",")[2] or _longest(part.raw)
            case Opaque():
                noun, sign = f"{part.kind} block", _longest(part.raw)
            case _:
                continue
        if (sign := safe_text(sign)) not in strings and sign.strip() not in whole:
            missing[noun] += 1
    if tools := len(tools_of(prompt)) * (not request.get("tools")):
        missing["tool"] = tools
    return [counted(count, noun) for noun, count in missing.items()]


def _longest(block: Json | None) -> str:
    return max((v for _, v in leaves(block) if isinstance(v, str)), key=len, default="")


def _is_written(block: Block) -> bool:
    """Whether a fold wrote it, in place of messages."""
    return block.kind in SHARES and not block.ref


def _lacking(lines: list[str], others: list[str]) -> list[str]:
    known = set(others)
    return [line for line in lines if line.strip() and line not in known]


def _rows(
    blocks: list[Block], before: list[Block], folded: bool, phrase: Phrase | None
) -> list[Row]:
    known = {block.ref or block.text for block in before}
    seen: Counter[str] = Counter()
    rows = []
    for block in blocks:
        name = block.ref or block.kind
        seen[name] += 1
        new = not block.cached and not (folded and (block.ref or block.text) in known)
        rows.append(Row(block, f"{name}-{seen[name]}", new, bool(phrase and phrase(block.text))))
    return rows
