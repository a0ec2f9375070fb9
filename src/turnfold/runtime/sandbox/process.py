"""A kernel's process and those that it starts: holding them to their limits, and ending them."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Literal

import psutil  # type: ignore[import-untyped]
from jupyter_client.launcher import launch_kernel
from jupyter_client.win_interrupt import send_interrupt

from turnfold.runtime import prompts
from turnfold.runtime.errors import SandboxError
from turnfold.runtime.sandbox.cell import Clipped
from turnfold.runtime.sandbox.confinement import Launch

MOST_PROCESSES = 128


class Process:
    def __init__(self, launch: Launch, arguments: list[str], folder: Path, memory_mb: int) -> None:
        self.ended = threading.Event()
        self.cause = prompts.KERNEL_DIED
        self._memory_mb = memory_mb
        self._said = Clipped(2_000)
        self._paused: set[Any] = set()
        spawned: Future[subprocess.Popen[bytes]] = Future()
        job = (launch, arguments, folder, spawned)
        threading.Thread(target=self._keep, args=job, daemon=True).start()
        self._popen = spawned.result()
        self._listener = threading.Thread(
            target=self._drain, args=[self._popen.stdout], daemon=True
        )
        self._listener.start()

    def kill(self) -> None:
        """Safe from any thread."""
        if not self.ended.is_set():
            _signal(_family(self._popen.pid), "kill")
            self._popen.kill()

    def pause(self) -> None:
        """Stop them all, and any that they start meanwhile."""
        while not self.ended.is_set() and (new := set(_family(self._popen.pid)) - self._paused):
            self._paused |= new
            _signal(new, "suspend")

    def resume(self) -> None:
        _signal(self._paused, "resume")
        self._paused = set()

    def last_words(self, patience: float) -> str:
        """The last line that it printed, once it has been killed."""
        self._listener.join(patience)
        return str(self._said).strip().rpartition("\n")[2]

    def interrupt_on_windows(self) -> None:
        popen: Any = self._popen
        send_interrupt(popen.win32_interrupt_event)

    def _keep(
        self,
        launch: Launch,
        arguments: list[str],
        folder: Path,
        spawned: "Future[subprocess.Popen[bytes]]",
    ) -> None:
        """Start the process and watch it. bubblewrap dies with the thread that began it."""
        try:
            popen = launch_kernel(
                [*launch.command, *arguments],
                env=launch.environment,
                cwd=str(folder),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # An unconfined kernel watches this process, and ends when it is killed.
                independent=launch.confined,
            )
        except Exception as error:
            spawned.set_exception(SandboxError(f"The Python kernel did not start: {error}"))
            return
        spawned.set_result(popen)
        family: list[Any] = []
        while popen.poll() is None:
            family = _family(popen.pid) or family
            if excess := self._excess(family):
                self.cause = excess
                _signal(family, "kill")
            time.sleep(0.2)
        _signal(family, "kill")
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(popen.pid, signal.SIGKILL)
        self.ended.set()

    def _excess(self, family: list[Any]) -> str:
        """Linux limits each process by itself. This limits them together, on any system."""
        if len(family) > MOST_PROCESSES:
            return prompts.TOO_MANY_PROCESSES.format(most=MOST_PROCESSES)
        most = self._memory_mb * 2**20
        # Forks share pages. The measure that allows for this is slow, so it comes second.
        if sum(map(_resident, family)) > most and sum(map(_share, family)) > most:
            return prompts.OUT_OF_MEMORY.format(mb=self._memory_mb)
        return ""

    def _drain(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := os.read(pipe.fileno(), 2**16):
                self._said.add(chunk.decode(errors="replace"))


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


def _resident(member: Any) -> int:
    try:
        return int(member.memory_info().rss)
    except psutil.Error:
        return 0


def _share(member: Any) -> int:
    """Only Linux tells it, and macOS refuses the question unless root asks."""
    if sys.platform == "linux":
        with suppress(psutil.Error):
            return int(member.memory_full_info().pss)
    return _resident(member)
