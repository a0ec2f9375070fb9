"""A project's items in its conversations' prompts.

A project lives outside the log, so each context records which revision it has been told of.
What came after that is news, and anything taken back since then forces a fold. Names and content
are always quoted.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import cast

from turnfold.events.log import ContextEvent, Event, Log, Record, View
from turnfold.events.sources import Section, Source
from turnfold.fold import wording
from turnfold.fold.clip import shrink
from turnfold.fold.tuning import ONE_SECTION
from turnfold.state.settings import Pins
from turnfold.store.journal import Journal
from turnfold.store.projects import Head, ProjectRows, Row
from turnfold.text import shorten
from turnfold.tokens import Count

PINNED = "Pinned project items"
LISTED = "Project items"
HOW_TO_READ = "Recall a ref to read an item."
CHANGED = "These were added or changed."

PINNED_SHARE = 0.3
"""Of the room that the tools, the system prompt and the conversation's own pins leave."""
LEAST_PINNED = 80
"""With fewer tokens than this for each, pinned items are only listed."""
_BYTES_A_TOKEN = 16
_MOST_NAMED = 10
_AROUND_THE_LIST = 48

Sized = tuple[Row, int]
"""An item and its content's size in bytes."""


class Told(ContextEvent, frozen=True, tag="project.told"):
    """The context's next prompt has the project at `revision`, and `share` tokens for its pins."""

    project: str = ""
    revision: int = 0
    share: int = 0


class LastTold(View):
    seq: int = 0

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("project", self.key)]

    def apply(self, record: Record, log: Log) -> None:
        self.seq = record.seq


class ProjectSource(Source):
    """`project` is empty in a conversation that has none, which costs no query."""

    def __init__(self, log: Journal, project: str, count: Count) -> None:
        self._log = log
        self._project = project
        self._count = count
        self._rows = ProjectRows(log.database, project)
        self._just_read: Head | None = None
        """Passed from `withdrawn` to `notices`, so that a prompt asks the store once."""

    def sections(self, context: str, tokens: int) -> list[Section | Event]:
        self._just_read = None
        head = self._head()
        if not head.revision:
            return [Told(context)] if self._told(context, self._log.head).revision else []
        share = self._share(tokens)
        shown = self._shown(self._rows.changed(0), share, tokens, news=False)
        return [*shown, Told(context, self._project, head.revision, share)]

    def notices(
        self, context: str, since: int, unsent: Sequence[Record], tokens: int
    ) -> list[Section | Event]:
        head, self._just_read = self._just_read or self._head(), None
        told = self._told(context, since)
        if head.revision == told.revision or self._taken_back(told, head):
            return []
        upto = Told(context, self._project, head.revision, self._share(tokens))
        new, room = self._news(told.revision, upto.revision, upto.share)
        return [*self._shown(new, room, tokens, news=True), upto] if new else []

    def withdrawn(self, context: str, since: int) -> str:
        head = self._just_read = self._head()
        told = self._told(context, since)
        if reason := self._taken_back(told, head):
            return reason
        if told.revision in (0, head.revision):
            return ""
        new, room = self._news(told.revision, head.revision, told.share)
        is_crowded = room < told.share // 2 and self._size(_pinned(new), room) > room
        return "the pinned project items must share their room anew" if is_crowded else ""

    def recall(self, ref: str) -> str | None:
        if not self._project or not ref.isprintable():
            return None
        number = ref.removeprefix(ref_start(self._project))
        is_ref = number != ref and number.isascii() and number.isdigit() and len(number) < 19
        if found := (is_ref and self._rows.find(int(number))) or self._rows.find(ref):
            return found[1] or f"The project has no text for this item: {label(found[0])}"
        return None

    def _head(self) -> Head:
        return (self._rows.head() if self._project else None) or Head(0)

    def _told(self, context: str, upto: int) -> Told:
        seq = self._log.view(LastTold, context).seq
        if seq > upto:
            earlier = self._log.read("project", context, upto=upto, reverse=True)
            seq = next((record.seq for record in earlier), 0)
        return cast(Told, self._log.get(seq).event) if seq else Told(context)

    def _taken_back(self, told: Told, head: Head) -> str:
        if told.revision and told.project != self._project:
            return "the project changed"
        is_stale = 0 < told.revision < head.withdrawn
        return "a project item was removed, unpinned or replaced" if is_stale else ""

    def _share(self, tokens: int) -> int:
        pins = sum(self._count(text) for text in Pins(self._log).texts().values())
        return max(0, int((tokens / ONE_SECTION - pins) * PINNED_SHARE))

    def _news(self, told: int, upto: int, share: int) -> tuple[list[Sized], int]:
        """The items that changed between two revisions, and the room left for pinned ones."""
        new = [item for item in self._rows.changed(told) if item[0].revision <= upto]
        everything = self._rows.changed(0) if _pinned(new) else []
        sent = _pinned([item for item in everything if item[0].revision <= told])
        return new, max(0, share - self._size(sent, share))

    # The text

    def _shown(self, items: list[Sized], share: int, room: int, *, news: bool) -> list[Section]:
        """Pinned content within `share`. The others are listed: the pinned, then the newest."""
        sections, crowded_out = self._contents(_pinned(items), share)
        rows = [row for row, size in items if not (row.pinned and size)] + crowded_out
        lines, free = [], room - _AROUND_THE_LIST
        for row in sorted(rows, key=lambda row: (bool(row.pinned), row.position), reverse=True):
            line = f"{self._ref(row)} {label(row)}"
            if (free := free - self._count(line) - 1) < 0:
                break
            lines.append(line)
        advice, notes = [CHANGED, HOW_TO_READ] if news else [HOW_TO_READ], []
        if more := len(rows) - len(lines):
            advice.append(f"{more} more are not listed: search finds them.")
            notes.append(f"{more} of {len(rows)} project items were not listed, to fit.")
        if crowded_out:
            notes.append(f"{len(crowded_out)} pinned project items were clipped to their names.")
        listed = Section(LISTED, "\n".join(lines[::-1]), " ".join(advice), note=" ".join(notes))
        return [*sections, listed] if rows else sections

    def _contents(self, items: list[Sized], room: int) -> tuple[list[Section], list[Row]]:
        """The pinned content within `room`, and the items for which even that leaves no place."""
        if self._size(items, room) <= room:
            return [self._whole(items)] if items else [], []
        shown, free = items[: room // LEAST_PINNED], room - self._tokens(Section(PINNED, " "))
        while texts := self._shared(shown, free):
            text = "\n\n".join(texts[row.id][0] for row, _ in shown if row.id in texts)
            if (excess := self._tokens(Section(PINNED, text, required=True)) - room) <= 0:
                clipped = [row for row, _ in items if row.id not in texts or texts[row.id][1]]
                section = Section(PINNED, text, note=self._note(clipped, room), required=True)
                return [section], [row for row in clipped if row.id not in texts]
            free -= max(excess, 8)
        return [], [row for row, _ in items]

    def _size(self, pinned: list[Sized], most: int) -> int:
        """The tokens that these take whole, or more than `most` if that is all there is to know."""
        if sum(size for _, size in pinned) > most * _BYTES_A_TOKEN:
            return most + 1
        return self._tokens(self._whole(pinned)) if pinned else 0

    def _whole(self, items: list[Sized]) -> Section:
        return Section(PINNED, "\n\n".join(self._opening(*item) for item in items), required=True)

    def _shared(self, items: list[Sized], room: int) -> dict[str, tuple[str, bool]]:
        """Each one's text, and whether it is clipped. The large get what the small leave."""
        texts = {}
        for place, (row, size) in enumerate(sorted(items, key=lambda item: item[1])):
            tokens = max(0, room // (len(items) - place) - 1)
            text = self._opening(row, tokens * _BYTES_A_TOKEN)
            if is_clipped := size > tokens * _BYTES_A_TOKEN or self._count(text) > tokens:
                text = self._clipped(row, text, tokens) or ""
            if text:
                texts[row.id] = text, is_clipped
                room -= self._count(text) + 1
        return texts

    def _clipped(self, row: Row, opening: str, tokens: int) -> str | None:
        (heading, _, text), mark = opening.partition("\n"), wording.left_out(self._ref(row))
        return shrink(lambda n: f"{heading}\n{text[:n]}\n{mark}", len(text), tokens, self._count)

    def _opening(self, row: Row, size: int) -> str:
        return f"-- {self._ref(row)} {label(row)}\n{self._rows.opening(row.id, size)}"

    def _note(self, clipped: list[Row], room: int) -> str:
        named = [f"{shorten(row.name, 60)} (ref {self._ref(row)})" for row in clipped[:_MOST_NAMED]]
        if more := len(clipped) - len(named):
            named.append(f"and {more} more")
        return f"Pinned project items were clipped to their {room} tokens: {', '.join(named)}."

    def _tokens(self, section: Section) -> int:
        return self._count(wording.notice(section))

    def _ref(self, row: Row) -> str:
        return f"{ref_start(self._project)}{row.position}"


def ref_start(project: str) -> str:
    """It differs between projects, so that one's ref does not find another's item."""
    return f"item{zlib.crc32(project.encode()) % 1_000:03}-"


def label(row: Row) -> str:
    return f"{shorten(row.name, 200)} ({row.type})"


def _pinned(items: list[Sized]) -> list[Sized]:
    return [(row, size) for row, size in items if row.pinned and size]
