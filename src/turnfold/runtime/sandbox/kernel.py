"""One Jupyter kernel process: starting it, running code in it within limits, and ending it."""

import base64
import json
import os
import queue
import re
import secrets
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil  # type: ignore[import-untyped]
import zmq
from jupyter_client.blocking.client import BlockingKernelClient

from turnfold.runtime import wording
from turnfold.runtime.errors import SandboxError
from turnfold.runtime.sandbox import Execution
from turnfold.runtime.sandbox.confinement import Launch

START_SECONDS = 120
GRACE_SECONDS = 5
MOST_PROCESSES = 128
MOST_IMAGES = 20
_PORTS = {"shell_port": 1, "iopub_port": 2, "stdin_port": 3, "control_port": 4, "hb_port": 5}
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_BOOT = """
import resource, sys, traceback
memory, connection = int(sys.argv[1]), sys.argv[2]
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
from ipykernel.kernelapp import IPKernelApp
app = IPKernelApp.instance()
app.initialize(["-f", connection, "--HistoryManager.enabled=False", "--colors=nocolor",
                "--InteractiveShell.cache_size=0"])

def brief(shell, kind, error, trace, tb_offset=None):
    # The cell's own lines and the error. Libraries' frames would only fill the prompt.
    frames = [f for f in traceback.extract_tb(trace) if f.filename in shell.compile._filename_map]
    lines = ["Traceback (most recent call last):"]
    lines += [f'  File "<cell>", line {f.lineno}\\n    {f.line}' for f in frames[-3:]]
    if isinstance(error, SyntaxError):
        error.filename = "<cell>"
    lines.append("".join(traceback.format_exception_only(error)).rstrip())
    shell._showtraceback(kind, error, lines)
    return []

app.shell.set_custom_exc((Exception, KeyboardInterrupt), brief)
sys.path.append("")
app.start()
"""


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_mb: int
    output_chars: int


class Kernel:
    def __init__(self, launch: Callable[[Path], Launch], folder: Path, limits: Limits) -> None:
        self._limits = limits
        self._cause = wording.KERNEL_DIED
        self._ended = threading.Event()
        self._client = BlockingKernelClient(context=zmq.Context.instance())
        sockets = Path(tempfile.mkdtemp(prefix="turnfold-"))
        try:
            self._start(launch(sockets), folder, sockets)
        finally:
            # Open connections outlive their files, and code finds nothing there to tamper with.
            shutil.rmtree(sockets, ignore_errors=True)

    @property
    def alive(self) -> bool:
        return not self._ended.is_set()

    def run(self, code: str, answer: Callable[[str], str]) -> Execution:
        cell = _Cell(self._client.execute(code, stop_on_error=False), self._limits.output_chars)
        try:
            if self._follow(cell, answer, self._limits.seconds):
                return cell.execution()
            if self.alive:
                late = wording.TIMED_OUT.format(seconds=self._limits.seconds)
                self._client.control_channel.send(self._client.session.msg("interrupt_request", {}))
                if self._follow(cell, answer, GRACE_SECONDS):
                    return cell.execution(late)
                self._cause = late
        except BaseException:
            self.close()
            raise
        self.close()
        return cell.execution(f"{self._cause} {wording.RESTARTED}")

    def kill(self) -> None:
        """Safe from any thread, unlike `close`."""
        if self.alive:
            with suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        child.kill()
            self._process.kill()

    def close(self) -> None:
        self.kill()
        self._ended.wait(GRACE_SECONDS)
        for channel in self._channels:
            channel.close()

    def _start(self, launch: Launch, folder: Path, sockets: Path) -> None:
        connection: Any = {"transport": "ipc", "key": secrets.token_hex(16), **_PORTS}
        (sockets / "k.json").write_text(json.dumps({**connection, "ip": f"{launch.sockets}/k"}))
        self._client.load_connection_info(connection | {"ip": f"{sockets}/k"})
        self._channels: list[Any] = []
        memory = str(self._limits.memory_mb * 2**20)
        # -P: files in the work folder must not stand in for the modules that start the kernel.
        command = [*launch.command, "-P", "-c", _BOOT, memory, f"{launch.sockets}/k.json"]
        spawned: Future[subprocess.Popen[bytes]] = Future()
        arguments = (command, launch.environment, folder, spawned)
        threading.Thread(target=self._keep, args=arguments, daemon=True).start()
        self._process = spawned.result()
        said = _Clipped(2_000)
        listener = threading.Thread(target=_drain, args=(self._process.stdout, said), daemon=True)
        listener.start()
        try:
            if not self._connect(sockets):
                self.kill()
                listener.join(GRACE_SECONDS)
                last = str(said).strip().rpartition("\n")[2] or "it gave no reason"
                raise SandboxError(
                    f"The Python kernel did not start ({last}). Check that ipykernel is "
                    f"installed, and that {self._limits.memory_mb} MB of memory is enough."
                )
        except BaseException:
            self.close()
            raise

    def _connect(self, sockets: Path) -> bool:
        deadline, client = time.monotonic() + START_SECONDS, self._client
        while not all((sockets / f"k-{port}").exists() for port in _PORTS.values()):
            if self._ended.wait(0.02) or time.monotonic() > deadline:
                return False
        self._channels += [client.iopub_channel, client.stdin_channel]
        self._channels += [client.shell_channel, client.control_channel]
        # What is published before our subscription arrives is lost, so ask until we hear back.
        while self.alive and time.monotonic() < deadline:
            if self._follow(_Cell(client.kernel_info(), 0), str, 1):
                return True
        return False

    def _keep(
        self,
        command: list[str],
        environment: dict[str, str],
        folder: Path,
        spawned: "Future[subprocess.Popen[bytes]]",
    ) -> None:
        """Start the process and watch its memory. bubblewrap dies with the thread that began it."""
        try:
            process = subprocess.Popen(
                command,
                env=environment,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            spawned.set_exception(SandboxError(f"The Python kernel did not start: {error}"))
            return
        spawned.set_result(process)
        while process.poll() is None:
            time.sleep(0.2)
            if excess := self._excess(process.pid):
                self._cause = excess
                self.kill()
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        self._ended.set()

    def _excess(self, pid: int) -> str:
        """The system limits each process by itself. This limits them together."""
        with suppress(psutil.Error):
            family = [parent := psutil.Process(pid), *parent.children(recursive=True)]
            if len(family) > MOST_PROCESSES:
                return wording.TOO_MANY_PROCESSES.format(most=MOST_PROCESSES)
            most = self._limits.memory_mb * 2**20
            # Forks share pages. The measure that allows for this is slow, so it comes second.
            if sum(member.memory_info().rss for member in family) > most:
                shares = (member.memory_full_info() for member in family)
                if sum(getattr(share, "pss", share.rss) for share in shares) > most:
                    return wording.OUT_OF_MEMORY.format(mb=self._limits.memory_mb)
        return ""

    def _follow(self, cell: "_Cell", answer: Callable[[str], str], seconds: float) -> bool:
        """Take in the kernel's messages, and tell whether the cell ended in time."""
        poller = zmq.Poller()
        for channel in self._channels:
            poller.register(channel.socket, zmq.POLLIN)
        deadline = time.monotonic() + seconds
        while not cell.done and time.monotonic() < deadline:
            ready = dict(poller.poll(100))
            if not ready and not self.alive:
                break
            for channel in (c for c in self._channels if c.socket in ready):
                # Code can write to these sockets too, so a message may be anything.
                with suppress(queue.Empty, ValueError, TypeError, LookupError, AttributeError):
                    message = channel.get_msg(timeout=0)
                    if message["msg_type"] == "input_request":
                        self._client.input(answer(message["content"]["prompt"]))
                    elif message["parent_header"].get("msg_id") == cell.id:
                        cell.take(message["msg_type"], message["content"])
        return cell.done


class _Clipped:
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


class _Cell:
    def __init__(self, id: str, limit: int) -> None:
        self.id = id
        self.done = False
        self._output, self._error = _Clipped(limit), _Clipped(limit)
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


def _drain(pipe: IO[bytes], said: _Clipped) -> None:
    with pipe:
        while chunk := os.read(pipe.fileno(), 2**16):
            said.add(chunk.decode(errors="replace"))
