"""The workspace's part in prompts."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, islice
from typing import cast

from turnfold.events.log import Event, Log, Record
from turnfold.events.sources import Section, Source
from turnfold.messages import ToolResult, text_of
from turnfold.state.conversion import fingerprint
from turnfold.state.workspace.advice import Advice, Case, advise
from turnfold.state.workspace.description import MOST_TOKENS, Describer
from turnfold.state.workspace.disk import Disk, Survey
from turnfold.state.workspace.facts import Facts, Noted, SandboxSet, SectionChanged, Uploaded
from turnfold.state.workspace.failures import failure_of
from turnfold.state.workspace.ids import Rewriter

_TITLE = "Workspace"
_FIX = "About this error"
_EMPTIED = "(nothing now)"
_AROUND_THE_TEXT = 30
"""The tokens of the title, the fence and the line that offers a recall."""
_MOST_ADVISED = 3
_FARTHEST_CALL = 64

logger = logging.getLogger("turnfold.workspace")


@dataclass(slots=True)
class Extensions:
    """What a program hands over for one opening, since functions cannot be stored."""

    sections: dict[str, Callable[[], str | None]] = field(default_factory=dict)
    rules: list[Callable[[str], str | None]] = field(default_factory=list)
    disk: Disk | None = None

    @staticmethod
    def of(log: Log) -> "Extensions":
        return cast(Extensions, log.local.setdefault("workspace", Extensions()))

    def texts(self) -> dict[str, str]:
        """Each section's text, but for those whose function fails."""
        found = ((title, _called(write)) for title, write in list(self.sections.items()))
        return {title: text for title, text in found if text is not None}

    def advice(self, error: str) -> list[str]:
        return [text for rule in list(self.rules) if (text := _called(rule, error))]


def _called(function: Callable[..., object], *arguments: str) -> str | None:
    """A fault in an extension must not stop the agent, so it is logged instead."""
    try:
        return str(function(*arguments) or "").strip()
    except Exception:
        logger.exception("%r failed, so its text is left out.", function)
        return None


class WorkspaceSource(Source):
    def __init__(self, log: Log) -> None:
        self._log = log

    def refresh(self) -> None:
        """Record what has become of the known files, if a disk is followed."""
        log = self._log
        if not (disk := Extensions.of(log).disk):
            return
        with log.reading():
            changed = log.view(Facts).changed
            if not (events := list(Survey(log.view(Facts), disk).events())):
                return
        with log.writing():
            # If another writer came between, the next look starts from what it recorded.
            for event in events if log.view(Facts).changed == changed else ():
                log.emit(event)

    def sections(self, context: str, tokens: int) -> list[Section | Event]:
        texts, known = Extensions.of(self._log).texts(), self._log.view(Facts).sections
        # This brief goes without these, so each will be news when its function is back.
        gone = [title for title, (_, digest) in known.items() if digest and title not in texts]
        added = (Section(*pair) for pair in texts.items() if pair[1])
        return [*self._described(0, tokens), *added, *(SectionChanged(t, "") for t in gone)]

    def notices(
        self, context: str, since: int, unsent: Sequence[Record], tokens: int
    ) -> list[Section | Event]:
        news = self._described(since, tokens) if since else []
        return [*news, *self._changed_sections(since), *self._advice(context, unsent)]

    def withdrawn(self, context: str, since: int) -> str:
        return "the workspace was reset" if self._log.view(Facts).reset > since else ""

    def rewriter(self) -> Callable[[str], str] | None:
        facts = self._log.view(Facts)
        return Rewriter.of(facts) if facts.ids else None

    def recall(self, ref: str) -> str | None:
        seq = self._log.seq_of(ref)
        if not seq or not isinstance(self._log.get(seq).event, Uploaded | Noted | SandboxSet):
            return None
        return Describer(self._log.view(Facts), None).text()

    def _described(self, since: int, tokens: int) -> list[Section]:
        changed = self._log.view(Facts).changed
        if changed <= since:
            return []
        room = min(MOST_TOKENS, tokens - _AROUND_THE_TEXT)
        describer = Describer(self._log.view(Facts), room)
        text = describer.text(since)
        more = f"Recall ref {self._log.ref(changed)} for all of it." if describer.left_out else ""
        return [Section(_TITLE, text, more)] if text else []

    def _changed_sections(self, since: int) -> Iterator[Section | Event]:
        """A change is recorded, so that each context is told of it once, by whichever process."""
        known = self._log.view(Facts).sections
        for title, text in Extensions.of(self._log).texts().items():
            digest, (changed, before) = text and fingerprint(text), known.get(title, (0, ""))
            if digest != before:
                yield SectionChanged(title, digest)
            if since and (digest != before or changed > since):
                yield Section(title, text or _EMPTIED)

    def _advice(self, context: str, unsent: Sequence[Record]) -> list[Section]:
        facts, added = self._log.view(Facts), Extensions.of(self._log)
        if facts.changed <= facts.reset and not added.rules:
            return []
        found: list[Advice] = []
        for record in reversed(unsent):
            if record.message is None or record.message.role == "assistant":
                break  # the model has already answered whatever came before
            for result in record.message.tool_results:
                if len(found) < _MOST_ADVISED and (error := failure_of(result)):
                    case = Case(facts, error, self._calls(context, record, result))
                    advised = (Advice(added.advice(error), ""), advise(case))
                    found += [a for a in advised if a and a.facts and a not in found]
        return [Section(_FIX, "\n".join(lines), action) for lines, action in reversed(found)]

    def _calls(self, context: str, record: Record, result: ToolResult) -> Iterator[str]:
        """The text of the call that has this result, and then of those before it."""
        earlier = self._log.read("message", context, upto=record.seq, reverse=True)
        messages = filter(None, (r.message for r in islice(earlier, _FARTHEST_CALL)))
        calls = (call for message in messages for call in reversed(message.tool_calls))
        return map(text_of, dropwhile(lambda call: call.id != result.call_id, calls))
