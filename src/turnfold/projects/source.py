"""A project's items in its conversations' prompts.

A project lives outside the log, so each context records which revision it has been told of.
What came after that is news, and anything taken back since then forces a fold.
"""

from collections.abc import Iterable, Sequence
from typing import cast

from turnfold.events.log import ContextEvent, Event, Log, Record, View
from turnfold.events.sources import Section, Source
from turnfold.fold.tuning import ONE_SECTION
from turnfold.projects import showing
from turnfold.projects.showing import Showing, Sized
from turnfold.state.settings import Pins
from turnfold.store.journal import Journal
from turnfold.store.projects import Head, ProjectRows
from turnfold.tokens import Count

PINNED_SHARE = 0.3
"""Of the room that the tools, the system prompt and the conversation's own pins leave."""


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
        self._showing = Showing(project, self._rows.opening, count)
        self._just_read: Head | None = None
        """Passed from `withdrawn` to `notices`, so that a prompt asks the store once."""

    def sections(self, context: str, tokens: int) -> list[Section | Event]:
        self._just_read = None
        head = self._head()
        if not head.revision:
            return self._tell(Told(context))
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
        old, new = self._split(told.revision, upto.revision)
        room = upto.share - self._showing.size(old, upto.share)
        return [*self._shown(new, max(0, room), tokens, news=True), upto] if new else []

    def withdrawn(self, context: str, since: int) -> str:
        head = self._just_read = self._head()
        told = self._told(context, since)
        if reason := self._taken_back(told, head):
            return reason
        if told.revision in (0, head.revision):
            return ""
        old, new = self._split(told.revision, head.revision)
        room = max(0, told.share - self._showing.size(old, told.share))
        is_crowded = room < told.share // 2 and self._showing.size(_pinned(new), room) > room
        return "the pinned project items must share their room anew" if is_crowded else ""

    def recall(self, ref: str) -> str | None:
        if not self._project or not ref.isprintable():
            return None
        number = ref.removeprefix(showing.ref_start(self._project))
        is_ref = number != ref and number.isascii() and number.isdigit() and len(number) < 19
        if found := (is_ref and self._rows.find(int(number))) or self._rows.find(ref):
            return found[1] or showing.NO_CONTENT.format(label=showing.label(found[0]))
        return None

    def _head(self) -> Head:
        return (self._rows.head() if self._project else None) or Head(0)

    def _told(self, context: str, upto: int) -> Told:
        seq = self._log.view(LastTold, context).seq
        if seq > upto:
            earlier = self._log.read("project", context, upto=upto, reverse=True)
            seq = next((record.seq for record in earlier), 0)
        return cast(Told, self._log.get(seq).event) if seq else Told(context)

    def _tell(self, told: Told) -> list[Section | Event]:
        return [] if told == self._told(told.context, self._log.head) else [told]

    def _taken_back(self, told: Told, head: Head) -> str:
        if told.revision and told.project != self._project:
            return "the project changed"
        is_stale = 0 < told.revision < head.withdrawn
        return "a project item was removed, unpinned or replaced" if is_stale else ""

    def _share(self, tokens: int) -> int:
        pins = sum(self._count(text) for text in Pins(self._log).texts().values())
        return max(0, int((tokens / ONE_SECTION - pins) * PINNED_SHARE))

    def _split(self, told: int, upto: int) -> tuple[list[Sized], list[Sized]]:
        """The pinned content that was sent, if more is to come, and the items that are news."""
        new = [item for item in self._rows.changed(told) if item[0].revision <= upto]
        everything = self._rows.changed(0) if _pinned(new) else []
        return _pinned([item for item in everything if item[0].revision <= told]), new

    def _shown(self, items: list[Sized], share: int, tokens: int, *, news: bool) -> list[Section]:
        pinned = _pinned(items)
        sections, crowded_out = self._showing.pinned(pinned, share)
        others = [row for row, size in items if not (row.pinned and size)]
        return sections + self._showing.listed(others, crowded_out, tokens, news=news)


def _pinned(items: list[Sized]) -> list[Sized]:
    return [(row, size) for row, size in items if row.pinned and size]
