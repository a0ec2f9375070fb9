"""The workspace."""

from turnfold.events.log import Log
from turnfold.events.sources import Source


class Workspace:
    def __init__(self, log: Log) -> None:
        self._log = log


class WorkspaceSource(Source):
    def __init__(self, log: Log) -> None:
        self._log = log
