"""One Jupyter kernel: connecting to it, and running code in it within the time limit."""

import json
import os
import queue
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.win_interrupt import send_interrupt

from turnfold.runtime import prompts
from turnfold.runtime.errors import SandboxError
from turnfold.runtime.sandbox import Execution, confinement
from turnfold.runtime.sandbox.cell import Cell
from turnfold.runtime.sandbox.process import Process

START_SECONDS = 120
GRACE_SECONDS = 5
# Other users cannot reach a socket in a private folder, but Jupyter has none such on Windows.
TRANSPORT = "tcp" if sys.platform == "win32" else "ipc"
_LONGEST_TEMP = 70
"""A socket's whole path may have 103 bytes on macOS, and 107 on Linux."""
CONNECTION, PORTS = "k.json", "ports.json"

# What a kernel's process runs. It is handed over as text, since the sandbox may not see turnfold.
# Its arguments are the memory limit in bytes, and the folder that holds the connection file.
_BOOT = f"""
import json, os, sys, traceback
memory, folder = int(sys.argv[1]), sys.argv[2]
if sys.platform != "win32":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if sys.platform == "linux":
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    memory = memory if hard == resource.RLIM_INFINITY else min(memory, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))

from ipykernel.kernelapp import IPKernelApp
app = IPKernelApp.instance()
app.initialize(["-f", folder + "/{CONNECTION}", "--HistoryManager.enabled=False",
                "--colors=nocolor", "--InteractiveShell.cache_size=0"])

def brief(shell, kind, error, trace, tb_offset=None):
    # The cell's own lines and the error. Libraries' frames would only fill the prompt.
    frames = [f for f in traceback.extract_tb(trace) if f.filename in shell.compile._filename_map]
    lines = ["Traceback (most recent call last):"]
    lines += [f'  File "<cell>", line {{f.lineno}}\\n    {{f.line}}' for f in frames[-3:]]
    if isinstance(error, SyntaxError):
        error.filename = "<cell>"
    lines.append("".join(traceback.format_exception_only(error)).rstrip())
    shell._showtraceback(kind, error, lines)
    return []

app.shell.set_custom_exc((Exception, KeyboardInterrupt), brief)
# A sum is shown as 117, and not as np.int64(117).
plain = app.shell.display_formatter.formatters["text/plain"]
for name in ("int32", "int64", "float32", "float64"):
    plain.for_type_by_name("numpy", name, lambda value, out, cycle: out.text(str(value)))
sys.path.append("")

# The kernel chooses its own ports, so that no other program can take one in between.
names = ("shell_port", "iopub_port", "stdin_port", "control_port")
with open(folder + "/draft", "w") as file:
    json.dump({{name: getattr(app, name) for name in names}}, file)
os.replace(folder + "/draft", folder + "/{PORTS}")
app.start()
"""


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_mb: int
    output_chars: int


class Kernel:
    """With `bwrap` it is confined, and cannot change the `read_only` paths in its folder."""

    def __init__(
        self, bwrap: str | None, folder: Path, read_only: dict[Path, int], limits: Limits
    ) -> None:
        self.read_only, self.setup = read_only, ""
        self._confined, self._limits = bool(bwrap), limits
        self._client = BlockingKernelClient(context=zmq.Context.instance())
        self._channels: list[Any] = []
        too_long = TRANSPORT == "ipc" and len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMP
        self._scratch = Path(tempfile.mkdtemp(prefix="turnfold-", dir="/tmp" if too_long else None))
        try:
            self._start(bwrap, folder)
        finally:
            # Open connections outlive their files, and code finds nothing there to tamper with.
            shutil.rmtree(self._scratch, ignore_errors=True)

    @property
    def alive(self) -> bool:
        return not self.process.ended.is_set()

    def run(self, code: str, answer: Callable[[str], str]) -> Execution:
        """A confined kernel stands still between cells, so that nothing changes files unwatched."""
        self.process.resume()
        try:
            return self._run(code, answer)
        finally:
            if self._confined:
                self.process.pause()

    def _run(self, code: str, answer: Callable[[str], str]) -> Execution:
        cell = Cell(self._client.execute(code, stop_on_error=False), self._limits.output_chars)
        try:
            if self._follow(cell, answer, self._limits.seconds):
                if cell.exited:
                    self.close()
                return cell.execution()
            cause = self.process.cause
            if self.alive:
                cause = prompts.TIMED_OUT.format(seconds=self._limits.seconds)
                self._interrupt()
                if self._follow(cell, answer, GRACE_SECONDS):
                    return cell.execution(cause)
        except BaseException:
            stopped = False
            try:  # after Ctrl-C, the variables are kept if the code lets itself be stopped
                self._interrupt()
                stopped = self._follow(cell, answer, GRACE_SECONDS)
            finally:
                if not stopped:
                    self.close()
            raise
        self.close()
        return cell.execution(f"{cause} {prompts.RESTARTED}")

    def close(self) -> None:
        """Not safe from another thread, as `process.kill` is."""
        self.process.kill()
        self.process.ended.wait(GRACE_SECONDS)
        for channel in self._channels:
            channel.close()
        # An unconfined kernel makes it anew, for its caches.
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _start(self, bwrap: str | None, folder: Path) -> None:
        memory_mb, scratch = self._limits.memory_mb, self._scratch
        if bwrap:
            mounts = (self.read_only, confinement.font_list(bwrap))
            launch = confinement.confined(bwrap, folder, scratch, memory_mb * 2**20, *mounts)
        else:
            launch = confinement.unconfined(folder, scratch)
        connection: Any = {"transport": TRANSPORT, "key": secrets.token_hex(16)}
        if TRANSPORT == "tcp":  # any user can connect, and the key only signs
            public, secret = (key.decode() for key in zmq.curve_keypair())
            connection |= {"curve_publickey": public, "curve_secretkey": secret}
        theirs = connection | {"ip": _address(launch.scratch)}
        (scratch / CONNECTION).write_text(json.dumps(theirs))
        # -P: files in the work folder must not stand in for the modules that start the kernel.
        arguments = ["-P", "-c", _BOOT, str(memory_mb * 2**20), launch.scratch]
        self.process = Process(launch, arguments, folder, memory_mb)
        try:
            if not self._connect(connection | {"ip": _address(str(scratch))}):
                said = self.process.last_words(GRACE_SECONDS) or "it gave no reason"
                raise SandboxError(
                    f"The Python kernel did not start ({said}). Check that ipykernel is "
                    f"installed, and that {memory_mb} MB of memory is enough."
                )
        except BaseException:
            self.close()
            raise

    def _connect(self, connection: Any) -> bool:
        client, ports = self._client, self._scratch / PORTS
        deadline = time.monotonic() + START_SECONDS
        while not ports.exists():
            if self.process.ended.wait(0.02) or time.monotonic() > deadline:
                return False
        client.load_connection_info(connection | json.loads(ports.read_text()))
        self._channels += [client.iopub_channel, client.stdin_channel]
        self._channels += [client.shell_channel, client.control_channel]
        # What is published before our subscription arrives is lost, so ask until we hear back.
        while self.alive and time.monotonic() < deadline:
            if self._follow(Cell(client.kernel_info(), 0), str, 1):
                return True
        return False

    def _interrupt(self) -> None:
        if sys.platform == "win32":  # where the kernel ignores the request
            send_interrupt(self.process.popen.win32_interrupt_event)
        else:
            self._client.control_channel.send(self._client.session.msg("interrupt_request", {}))

    def _follow(self, cell: Cell, answer: Callable[[str], str], seconds: float) -> bool:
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


def _address(scratch: str) -> str:
    return f"{scratch}/k" if TRANSPORT == "ipc" else "127.0.0.1"
