"""What the contexts of one open conversation share, as one of them sees it."""

import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from turnfold import tokens
from turnfold.conversation.retrieval import Retrieval
from turnfold.errors import InvalidInput, NotFound
from turnfold.events.core import Pinned, Prompted
from turnfold.events.sources import Hit, Source
from turnfold.projects.source import ProjectSource
from turnfold.state.history import History, message_of
from turnfold.state.loops import LoopSource
from turnfold.state.plan import PlanSource
from turnfold.state.sent import Sent
from turnfold.state.settings import Pins, Settings
from turnfold.state.values import ValueSource
from turnfold.state.visibility import Setup, in_scope, reaches_model
from turnfold.state.workspace import WorkspaceSource
from turnfold.store.journal import Journal

MOST_HITS = 1_000


class Core:
    """Its views are current only inside a block of the log."""

    def __init__(
        self,
        log: Journal,
        counter: Any = None,
        summarize: Callable[[str], str] | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.log = log
        self.context = "main"
        self.count = tokens.as_count(counter)
        self.counter = tokens.fingerprint(self.count)
        self.summarize = summarize
        self.clock = clock
        self.asked: Prompted | None = None
        """The prompt that was last built here, until it is answered."""
        self.has_warned = False
        """Of silent truncation, which would otherwise be told again at every reply."""
        self.pins = Pins(log)
        self.plan = PlanSource(log)
        self.notes = ValueSource(log)
        self.state = (self.pins, self.plan, self.notes, WorkspaceSource(log), LoopSource(log))
        self.retrieval = Retrieval(log)
        self._projects: dict[str, Source] = {}

    def seen_from(self, context: str) -> "Core":
        core = copy.copy(self)
        core.context, core.asked = context, None
        return core

    @property
    def history(self) -> History:
        return self.log.view(History, self.context)

    @property
    def sent(self) -> Sent:
        return self.log.view(Sent, self.context)

    @property
    def setup(self) -> Setup:
        return self.log.view(Setup, self.context)

    @property
    def settings(self) -> Settings:
        """The conversation's, with the context's own laid over them."""
        settings, own = self.log.view(Settings), self.setup.own
        if self.context != settings.context:
            parent = self.setup.parent or settings.parent
            settings = replace(settings, context=self.context, parent=parent)
        if own.budget or own.window or own.auto:
            settings = replace(settings, given_budget=own.budget, window=own.window, reserve=None)
            settings.auto = own.auto or (settings.auto and not own.budget)
        return replace(settings, given_model=own.model) if own.model else settings

    @property
    def correction(self) -> tokens.Correction:
        return self.settings.correction(self.counter)

    @property
    def room(self) -> int:
        """The budget, in this conversation's own count."""
        return self.correction.room(self.settings.budget)

    def sources(self) -> Iterator[Source]:
        yield self.retrieval
        if self.setup.isolated:
            yield from (source for source in self.state if isinstance(source, LoopSource))
            return
        yield from self.state
        project = self.settings.project  # with none, an earlier one may need taking back
        if project not in self._projects:
            self._projects = {project: ProjectSource(self.log, project, self.count)}
        yield self._projects[project]

    def recall(self, ref: str, *, for_model: bool = False) -> str:
        ref = ref.strip() if isinstance(ref, str) else repr(ref)
        with self.log.reading():
            if seq := self.log.seq_of(ref):
                record = self.log.get(seq)
                if not (reaches_model if for_model else in_scope)(self.log, record, self.context):
                    raise NotFound(f"{ref} was taken back, or is another context's to read.")
                if record.message:
                    return record.message.text
                if isinstance(record.event, Pinned):
                    return record.event.text
            if not self.setup.isolated and (remembered := self.retrieval.remembered(ref)):
                return message_of(remembered[1]).text
            for source in self.sources():
                # Other contexts' notes may hold what a framework filtered out of a private history.
                is_barred = for_model and source is self.notes and self.setup.private
                if not is_barred and (text := source.recall(ref)) is not None:
                    return text
        raise NotFound(f"Nothing in this conversation has the ref {ascii(ref)[:60]}.")

    def search(self, query: str, limit: int, *, for_model: bool = False) -> list[Hit]:
        if not isinstance(query, str) or type(limit) is not int or not 0 <= limit <= MOST_HITS:
            raise InvalidInput(f"search takes text, and a limit from 0 to {MOST_HITS}.")
        with self.log.reading():
            return self.retrieval.find(query, limit, self.context, for_model=for_model)
