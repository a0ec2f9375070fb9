"""Sections and recovery rules that users add. Being functions, they last for one opening."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from turnfold.events.log import Log

logger = logging.getLogger("turnfold.workspace")


@dataclass(slots=True)
class Extensions:
    sections: dict[str, Callable[[], str | None]] = field(default_factory=dict)
    rules: list[Callable[[str], str | None]] = field(default_factory=list)

    @staticmethod
    def of(log: Log) -> "Extensions":
        if "workspace" not in log.local:
            log.local["workspace"] = Extensions()
        return cast(Extensions, log.local["workspace"])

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
