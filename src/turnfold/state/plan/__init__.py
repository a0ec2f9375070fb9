"""The plan."""

from turnfold.events.log import Log
from turnfold.events.sources import Source


class Plan:
    def __init__(self, log: Log, context: str) -> None:
        self._log = log


class PlanSource(Source):
    def __init__(self, log: Log) -> None:
        self._log = log
