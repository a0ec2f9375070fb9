"""A kernel's process and those that it starts: holding them to their limits, and ending them."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import psutil  # type: ignore[import-untyped]
from jupyter_client.launcher import launch_kernel

from turnfold.runtime import prompts
from turnfold.runtime.errors import SandboxError
from turnfold.runtime.sandbox.confinement import Launch
from turnfold.text import without_colours

MOST_PROCESSES = 128


class Process:
    def __init__(self, launch: Launch, arguments: list[str], folder: Path, memory_mb: int) -> None:
        self.ended = threading.Event()
        self.cause = prompts.KERNEL_DIED
        self.popen: Any = None
        self._said = b""
        self._paused: set[Any] = set()
        start = partial(
            launch_kernel,
            [*launch.command, *arguments],
            env=launch.environment,
            cwd=str(folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # An unconfined kernel watches this process, and ends when it is killed.
            independent=launch.confined,
        )
        started: Future[None] = Future()
        threading.Thread(target=self._keep, args=[start, started, memory_mb], daemon=True).start()
        started.result()
        self._listener = threading.Thread(target=self._drain, daemon=True)
        self._listener.start()

    def kill(self) -> None:
        """Safe from any thread."""
        if not self.ended.is_set():
            _signal(_family(self.popen.pid), "kill")
            self.popen.kill()

    def pause(self) -> None:
        """Stop them all, and any that they start meanwhile."""
        while not self.ended.is_set() and (new := set(_family(self.popen.pid)) - self._paused):
            self._paused |= new
            _signal(new, "suspend")

    def resume(self) -> None:
        _signal(self._paused, "resume")
        self._paused = set()

    def last_words(self, patience: float) -> str:
        """Kill it, and return the last line that it printed."""
        self.kill()
        self._listener.join(patience)
        return prompts.last_line(without_colours(self._said.decode(errors="replace")))

    def _keep(self, start: Callable[[], Any], started: Future[None], memory_mb: int) -> None:
        """Start the process and watch it. bubblewrap dies with the thread that began it."""
        try:
            self.popen = start()
        except Exception as error:
            started.set_exception(SandboxError(f"The Python kernel did not start: {error}"))
            return
        started.set_result(None)
        family: list[Any] = []
        while self.popen.poll() is None:
            family = _family(self.popen.pid) or family
            if excess := _excess(family, memory_mb):
                self.cause = excess
                _signal(family, "kill")
            time.sleep(0.2)
        _signal(family, "kill")
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self.popen.pid, signal.SIGKILL)
        self.ended.set()

    def _drain(self) -> None:
        with self.popen.stdout as pipe:
            while chunk := os.read(pipe.fileno(), 2**16):
                self._said = (self._said + chunk)[-2_000:]


def _family(pid: int) -> list[Any]:
    try:
        parent = psutil.Process(pid)
        return [*parent.children(recursive=True), parent]
    except psutil.Error:
        return []


def _signal(family: Iterable[Any], action: Literal["kill", "suspend", "resume"]) -> None:
    for member in family:
        with suppress(psutil.Error):
            getattr(member, action)()


def _excess(family: list[Any], memory_mb: int) -> str:
    """Linux limits each process by itself. This limits them together, on any system."""
    if len(family) > MOST_PROCESSES:
        return prompts.TOO_MANY_PROCESSES.format(most=MOST_PROCESSES)
    # Forks share pages. The measure that allows for this is slow, so it comes second.
    totals = (sum(_memory(member, shared) for member in family) for shared in (False, True))
    is_over = all(total > memory_mb * 2**20 for total in totals)
    return prompts.OUT_OF_MEMORY.format(mb=memory_mb) if is_over else ""


def _memory(member: Any, shared: bool) -> int:
    """Only Linux tells a process's share, and macOS refuses the question unless root asks."""
    if shared and sys.platform == "linux":
        with suppress(psutil.Error):
            return int(member.memory_full_info().pss)
    with suppress(psutil.Error):
        return int(member.memory_info().rss)
    return 0
