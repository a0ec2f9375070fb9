"""Values with their history."""

from turnfold.events.log import Log
from turnfold.events.sources import Source


class Values:
    def __init__(self, log: Log) -> None:
        self._log = log


class ValueSource(Source):
    def __init__(self, log: Log) -> None:
        self._log = log
