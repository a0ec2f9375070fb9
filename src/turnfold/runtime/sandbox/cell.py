"""Gathering what one piece of code prints and shows, within bounds."""

import base64
import re
from typing import Any

from turnfold.runtime import wording
from turnfold.runtime.sandbox import Execution

MOST_IMAGES = 20
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Clipped:
    """Text that keeps only its beginning and its end."""

    def __init__(self, limit: int) -> None:
        self._half = max(1, limit // 2)
        self._head = self._tail = ""
        self._length = 0

    def add(self, text: str) -> None:
        self._length += len(text)
        room = self._half - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:][-self._half :])[-self._half :]

    def __str__(self) -> str:
        lost = self._length - len(self._head) - len(self._tail)
        gap = wording.OUTPUT_CUT.format(count=lost) if lost else ""
        return _COLOURS.sub("", self._head + gap + self._tail)


class Cell:
    def __init__(self, id: str, limit: int) -> None:
        self.id = id
        self.done = False
        self._output, self._error = Clipped(limit), Clipped(limit)
        self._images: list[bytes] = []

    def take(self, kind: str, content: dict[str, Any]) -> None:
        match kind:
            case "status":
                self.done = content["execution_state"] == "idle"
            case "stream":
                self._output.add(content["text"])
            case "error":
                self._error.add("\n".join(content["traceback"]))
            case "execute_result" | "display_data":
                if "image/png" not in content["data"]:
                    self._output.add(content["data"].get("text/plain", "") + "\n")
                elif len(self._images) < MOST_IMAGES:
                    self._images.append(base64.b64decode(content["data"]["image/png"]))

    def execution(self, error: str = "") -> Execution:
        return Execution(str(self._output), error or str(self._error), tuple(self._images))
