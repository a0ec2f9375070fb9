"""Gathering what one piece of code prints and shows, within bounds."""

import base64
import json
import re
from typing import Any

from turnfold.runtime import prompts
from turnfold.runtime.sandbox import Execution
from turnfold.text import without_colours

MOST_IMAGES = 20
_MOST_UPDATED = 100
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_RICH_TEXT = ("text/markdown", "text/latex", "application/json", "text/html", "image/svg+xml")
_ONLY_ITS_TYPE = re.compile(r"<[\w.]+( object)?( at 0x\w+)?>|")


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
        gap = prompts.OUTPUT_CUT.format(count=lost) if lost else ""
        return without_colours(self._head + gap + self._tail)


class Cell:
    """Takes the messages of Jupyter's protocol that answer one request."""

    def __init__(self, id: str, limit: int) -> None:
        self.id = id
        self.exited = False
        self._idle = self._replied = False
        self._output, self._error = Clipped(limit), Clipped(limit)
        self._images: list[bytes] = []
        self._updated: dict[str, dict[str, Any]] = {}

    @property
    def done(self) -> bool:
        """The output and the reply come by different sockets, in either order."""
        return self._idle and self._replied

    def take(self, kind: str, content: dict[str, Any]) -> None:
        match kind:
            case "status":
                self._idle = content["execution_state"] == "idle"
            case "stream":
                self._output.add(content["text"])
            case "error":
                self._error.add("\n".join(content["traceback"]))
            case "execute_result" | "display_data":
                self._show(content["data"])
            case "update_display_data":
                # A progress bar has thousands of states, and only the last is worth reading.
                self._updated[content["transient"]["display_id"]] = content["data"]
                if len(self._updated) > _MOST_UPDATED:
                    self._show(self._updated.pop(next(iter(self._updated))))
            case "execute_reply" | "kernel_info_reply":
                self._replied = True
                for payload in content.get("payload", ()):
                    self.exited |= payload["source"] == "ask_exit"
                    if payload["source"] == "page":  # the help that `name?` gives
                        self._show(payload["data"])
        if self.done:
            while self._updated:
                self._show(self._updated.pop(next(iter(self._updated))))

    def execution(self, error: str = "") -> Execution:
        return Execution(str(self._output), error or str(self._error), tuple(self._images))

    def _show(self, data: dict[str, Any]) -> None:
        if kind := next(filter(data.get, _IMAGES), None):
            if len(self._images) < MOST_IMAGES:
                self._images.append(base64.b64decode(data[kind]))
            else:
                self._output.add(prompts.IMAGE_LEFT_OUT + "\n")
            return
        text = data.get("text/plain", "")
        if _ONLY_ITS_TYPE.fullmatch(text):
            text = next(filter(None, map(data.get, _RICH_TEXT)), text)
        self._output.add((text if isinstance(text, str) else json.dumps(text)) + "\n")
