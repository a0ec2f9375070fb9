"""A project's items in its conversations' prompts."""

from turnfold.events.sources import Source
from turnfold.store.journal import Journal
from turnfold.tokens import Count


class ProjectSource(Source):
    def __init__(self, log: Journal, project: str, count: Count) -> None:
        self._log = log
