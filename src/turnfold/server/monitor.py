"""One log line for each request, and the metrics at /metrics.

Neither holds recorded text, a key or a name: a request is known by its route, not by its path.
"""

import json
import logging
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import Scope

logger = logging.getLogger("turnfold.server")

HUNG_UP = 499
"""The status that is logged for a client that left before any reply, as nginx has it."""
_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 180, 600)
_noted: ContextVar[dict[str, Any]] = ContextVar("noted")


def note(**fields: object) -> None:
    """Add to the log line of the request in hand. `tokens` and `folded` describe its prompt."""
    _noted.get({}).update(fields)


def note_fault(error: BaseException) -> None:
    """Note a bug by its kind and place. Its message is left out, since it may quote anything."""
    frames = traceback.extract_tb(error.__traceback__)
    note(error=type(error).__name__, trace=[f"{at.filename}:{at.lineno}" for at in frames[-12:]])


class Monitor:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "turnfold", "registry": self.registry}
        by_route = ["method", "route"]
        self.requests = Counter("requests", "Requests answered.", [*by_route, "status"], **ours)
        self.seconds = Histogram(
            "request_seconds", "Time to the end of the reply.", by_route, buckets=_SECONDS, **ours
        )
        self.in_progress = Gauge("requests_in_progress", "Requests being answered.", **ours)
        self.prompts = Counter("prompts", "Prompts handed out or sent on.", ["folded"], **ours)
        self.tokens = Counter("prompt_tokens", "Input tokens of those prompts.", **ours)

    @contextmanager
    def request(self, scope: Scope) -> Iterator[dict[str, Any]]:
        """Log and count the request that the block serves. It gives what has been noted."""
        began, noted = time.perf_counter(), dict[str, Any]()
        _noted.set(noted)
        try:
            with self.in_progress.track_inprogress():
                yield noted
        finally:
            line = {"method": scope["method"], "route": _route_of(scope), "status": HUNG_UP}
            line |= {"ms": round((time.perf_counter() - began) * 1_000, 1), **noted}
            self._count(line)
            level = logging.ERROR if "error" in line else logging.INFO
            logger.log(level, "%s", _Worded(line), extra={"request": line})

    def _count(self, line: dict[str, Any]) -> None:
        self.requests.labels(line["method"], line["route"], line["status"]).inc()
        self.seconds.labels(line["method"], line["route"]).observe(line["ms"] / 1_000)
        if "tokens" in line:
            self.prompts.labels("true" if line.get("folded") else "false").inc()
            self.tokens.inc(line["tokens"])


def _route_of(scope: Scope) -> str:
    """The route's pattern. Where none was reached, only the part of the server that was meant."""
    parts = (part for part in ("/api/", "/v1/") if scope["path"].startswith(part))
    return getattr(scope.get("route"), "path", None) or f"{next(parts, '/')}*"


class _Worded(dict[str, Any]):
    def __str__(self) -> str:
        _, _, _, _, *rest = (f"{key}={value!r}" for key, value in self.items())
        return " ".join(["{method} {route} {status} {ms} ms".format_map(self), *rest])


class StderrLog(logging.Handler):
    """Writes words to a terminal, and JSON to anything else.

    A thread does the writing, so that a pipe which nobody reads loses lines and stops no request.
    """

    def __init__(self) -> None:
        super().__init__()
        self._as_json = not sys.stderr.isatty()
        self._lines: queue.Queue[str] = queue.Queue(10_000)
        threading.Thread(target=self._write, daemon=True).start()

    def install(self) -> None:
        logger.setLevel(logging.INFO)
        logging.getLogger().addHandler(self)
        logging.captureWarnings(True)

    def emit(self, record: logging.LogRecord) -> None:
        when = datetime.fromtimestamp(record.created, UTC)
        if self._as_json:
            fields = getattr(record, "request", None) or {"message": self.format(record)}
            stamp = when.isoformat(timespec="milliseconds")
            line = json.dumps({"time": stamp, "level": record.levelname.lower(), **fields})
        else:
            line = f"{when.astimezone():%H:%M:%S} {self.format(record)}"
        with suppress(queue.Full):
            self._lines.put_nowait(line)

    def flush(self) -> None:
        with self._lines.all_tasks_done:
            self._lines.all_tasks_done.wait_for(lambda: not self._lines.unfinished_tasks, 1)

    def _write(self) -> None:
        while True:
            line = self._lines.get()
            with suppress(OSError):  # not through sys.stderr, whose lock would hold up the exit
                os.write(2, f"{line}\n".encode(errors="replace"))
            self._lines.task_done()
