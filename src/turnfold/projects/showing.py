"""Everything that a project says to the model. Names and content are always quoted."""

import zlib
from collections.abc import Callable, Sequence

from turnfold.events.sources import Section
from turnfold.fold import wording
from turnfold.fold.clip import shrink
from turnfold.store.projects import Row
from turnfold.text import shorten
from turnfold.tokens import Count

PINNED = "Pinned project items"
LISTED = "Project items"
HOW_TO_READ = "Recall a ref to read an item."
CHANGED = "These were added or changed."
NO_CONTENT = "The project has no text for this item: {label}"
MORE = "{count} more are not listed: search finds them."

LEAST_PINNED = 80
"""With fewer tokens than this for each, pinned items are only listed."""
_BYTES_A_TOKEN = 16
_MOST_NAMED = 10

Sized = tuple[Row, int]
"""An item and its content's size in bytes."""


def ref_start(project: str) -> str:
    """It differs between projects, so that one's ref does not find another's item."""
    return f"item{zlib.crc32(project.encode()) % 1_000:03}-"


def label(row: Row) -> str:
    return f"{shorten(row.name, 200)} ({row.type})"


class Showing:
    def __init__(self, project: str, opening: Callable[[str, int], str], count: Count) -> None:
        self._start = ref_start(project)
        self._opening = opening
        self._count = count

    def ref(self, row: Row) -> str:
        return f"{self._start}{row.position}"

    def size(self, pinned: Sequence[Sized], most: int) -> int:
        """The tokens that these take whole, or more than `most` if that is all there is to know."""
        if sum(size for _, size in pinned) > most * _BYTES_A_TOKEN:
            return most + 1
        return self._size_of(self._whole(pinned)) if pinned else 0

    def pinned(self, items: Sequence[Sized], room: int) -> tuple[list[Section], list[Row]]:
        """Their content within `room`, and those for which even that leaves no place."""
        if not items:
            return [], []
        if self.size(items, room) <= room:
            return [self._whole(items)], []
        shown = items[: room // LEAST_PINNED]
        free = room
        while shown and free > 0:
            texts = self._shared(shown, free - self._size_of(Section(PINNED, " ")))
            section = Section(
                PINNED,
                "\n\n".join(texts[row.id][0] for row, _ in shown if row.id in texts),
                note=self._note([r for r, _ in items if r.id not in texts or texts[r.id][1]], room),
                required=True,
            )
            if texts and (excess := self._size_of(section) - room) <= 0:
                return [section], [row for row, _ in items if row.id not in texts]
            free -= max(excess, 8) if texts else free
        return [], [row for row, _ in items]

    def listed(
        self, others: list[Row], crowded_out: list[Row], room: int, *, news: bool
    ) -> list[Section]:
        """A line for each, or for as many as fit in `room`: the pinned, then the newest."""
        if not (rows := others + crowded_out):
            return []
        lines: list[str] = []
        free = room - 48
        for row in sorted(rows, key=lambda row: (bool(row.pinned), row.position), reverse=True):
            line = f"{self.ref(row)} {label(row)}"
            if (free := free - self._count(line) - 1) < 0:
                break
            lines.append(line)
        advice, notes = [CHANGED, HOW_TO_READ] if news else [HOW_TO_READ], []
        if more := len(rows) - len(lines):
            advice.append(MORE.format(count=more))
            notes.append(f"{more} of {len(rows)} project items were not listed, to fit.")
        if crowded_out:
            notes.append(f"{len(crowded_out)} pinned project items were clipped to their names.")
        return [Section(LISTED, "\n".join(lines[::-1]), " ".join(advice), note=" ".join(notes))]

    def _whole(self, items: Sequence[Sized]) -> Section:
        texts = (self._heading(row) + self._opening(row.id, size) for row, size in items)
        return Section(PINNED, "\n\n".join(texts), required=True)

    def _shared(self, items: Sequence[Sized], room: int) -> dict[str, tuple[str, bool]]:
        """Each one's text, and whether it is clipped. The large get what the small leave."""
        texts = {}
        for place, (row, size) in enumerate(sorted(items, key=lambda item: item[1])):
            if made := self._within(row, size, room // (len(items) - place) - 1):
                texts[row.id] = made
                room -= self._count(made[0]) + 1
        return texts

    def _within(self, row: Row, size: int, tokens: int) -> tuple[str, bool] | None:
        most = max(0, tokens) * _BYTES_A_TOKEN
        heading, text = self._heading(row), self._opening(row.id, most)
        if size <= most and self._count(heading + text) <= tokens:
            return heading + text, False
        mark = wording.left_out(self.ref(row))
        clipped = shrink(lambda n: f"{heading}{text[:n]}\n{mark}", len(text), tokens, self._count)
        return (clipped, True) if clipped else None

    def _heading(self, row: Row) -> str:
        return f"-- {self.ref(row)} {label(row)}\n"

    def _size_of(self, section: Section) -> int:
        return self._count(wording.notice(section))

    def _note(self, clipped: list[Row], room: int) -> str:
        named = [f"{shorten(row.name, 60)} (ref {self.ref(row)})" for row in clipped[:_MOST_NAMED]]
        if more := len(clipped) - len(named):
            named.append(f"and {more} more")
        which = ", ".join(named)
        return f"Pinned project items were clipped to their share of {room} tokens: {which}."
