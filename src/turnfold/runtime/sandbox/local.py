"""The sandbox on this machine: Jupyter kernels in a work folder."""

import os
import platform
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import IO, Any

from turnfold import InvalidInput
from turnfold.runtime import prompts
from turnfold.runtime.errors import SandboxError
from turnfold.runtime.sandbox import Execution, confinement
from turnfold.runtime.sandbox.folder import Folder
from turnfold.runtime.sandbox.git import GitGuard
from turnfold.runtime.sandbox.kernel import Kernel, Limits
from turnfold.store.files import make_folder

_WORTH_NAMING = (
    *("pandas", "polars", "numpy", "scipy", "matplotlib", "seaborn", "plotly", "sklearn"),
    *("statsmodels", "torch", "sympy", "duckdb", "openpyxl", "pyarrow", "PIL", "pypdf"),
)
_NOBODY_TO_ASK = (
    "The model's code cannot be confined here, and there is no terminal to ask before running it. "
    "Install bubblewrap (Linux only), or accept the risk with --unsafe-run-unconfined "
    "(in Python: LocalSandbox(folder, approve=lambda code: True))."
)


@dataclass
class _Seat:
    lock: threading.Lock = field(default_factory=threading.Lock)
    kernel: Kernel | None = None
    setup: str = ""
    read_only: dict[Path, int] = field(default_factory=dict)


class LocalSandbox:
    """Confined by bubblewrap where that works. Elsewhere, code runs only if `approve(code)`."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        timeout: float = 120,
        memory_mb: int = 4_096,
        output_chars: int = 20_000,
        approve: Callable[[str], bool] | None = None,
    ) -> None:
        limits = {"timeout": timeout, "memory_mb": memory_mb, "output_chars": output_chars}
        for name, value in limits.items():
            if not isinstance(value, int | float) or not 0 < value < 10**9:
                raise InvalidInput(f"{name} must be a number above zero, not {value!r}.")
        try:
            self.folder = Path(folder).expanduser().resolve()
            self.folder.mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError, ValueError) as error:
            raise InvalidInput(f"{str(folder)!r} cannot be the work folder: {error}") from error
        self._limits = Limits(timeout, int(memory_mb), int(output_chars))
        self._approve = approve or ask_at_the_terminal
        self._bwrap = confinement.find_bubblewrap()
        # With forward slashes, a Windows path can be copied into a Python string as it is.
        self._seen_as = confinement.HOME if self._bwrap else self.folder.as_posix()
        self._files = Folder(self.folder, self._seen_as)
        self._git = GitGuard(self.folder)
        self._seats: dict[int, _Seat] = {}
        self._asking = threading.Lock()

    @property
    def confined(self) -> bool:
        return self._bwrap is not None

    def describe(self) -> dict[str, Any]:
        places = [str(path) for path in confinement.packages()]
        limits = {"time": f"{self._limits.seconds:g} s", "memory": f"{self._limits.memory_mb} MB"}
        return {
            "folder": self._seen_as,
            "python_version": platform.python_version(),
            "limits": limits | ({"network": "none"} if self.confined else {}),
            "packages": [name for name in _WORTH_NAMING if PathFinder.find_spec(name, places)],
        }

    def run(
        self, code: str, *, kernel: int = 0, setup: str = "", answer: Callable[[str], str] = str
    ) -> Execution:
        if not self.confined:
            with self._asking:
                if not self._approve(code):
                    return Execution(error=prompts.DECLINED)
        seat = self._seats.setdefault(kernel, _Seat())
        # Unconfined code was approved as it is, and could reach any repository anyway.
        watch: Any = self._git.watch() if self.confined else nullcontext()
        with seat.lock, watch as renamed:
            execution = self._run_in(seat, code, setup, answer)
        if renamed:
            refusal = prompts.GIT_DISABLED.format(names=", ".join(sorted(renamed)))
            return replace(execution, error=f"{execution.error}\n{refusal}".lstrip())
        return execution

    def files(self) -> dict[str, tuple[int, float]]:
        return self._files.files()

    def read(self, path: str) -> IO[bytes]:
        return self._files.read(path)

    def write(self, path: str, content: IO[bytes]) -> None:
        self._write(path, content, 0o666)

    def write_private(self, path: str, content: IO[bytes]) -> None:
        """As `write`, for a file that neither git nor the machine's other users are to see."""
        make_folder(self._files.locate(path))  # which has git ignore the file, as for a store
        self._write(path, content, 0o600)

    def close(self) -> None:
        for seat in list(self._seats.values()):
            if running := seat.kernel:
                running.kill()
            with seat.lock:
                self._vacate(seat)

    def _write(self, path: str, content: IO[bytes], mode: int) -> None:
        with self._git.watch() as renamed:
            if self._git.covers(self._files.locate(path)):
                raise PermissionError(prompts.GIT_REFUSED.format(path=path))
            self._files.write(path, content, mode)
        if renamed:
            raise PermissionError(prompts.GIT_DISABLED.format(names=", ".join(renamed)))

    def _run_in(
        self, seat: _Seat, code: str, setup: str, answer: Callable[[str], str]
    ) -> Execution:
        notice = ""
        read_only = self._git.read_only() if self.confined else {}
        if not seat.kernel or not seat.kernel.alive or read_only != seat.read_only:
            notice = f"[{prompts.RESTARTED}]\n" if seat.kernel else ""
            self._vacate(seat)
            seat.read_only = read_only
            seat.kernel = Kernel(partial(self._launch, read_only), self.folder, self._limits)
        if setup and setup != seat.setup:
            if (prepared := seat.kernel.run(setup, answer)).error:
                return prepared
            seat.setup = setup
        execution = seat.kernel.run(code.encode(errors="backslashreplace").decode(), answer)
        if execution.error.endswith(prompts.RESTARTED):
            self._vacate(seat)
        return replace(execution, output=notice + execution.output)

    def _vacate(self, seat: _Seat) -> None:
        if seat.kernel:
            seat.kernel.close()
        seat.kernel, seat.setup = None, ""

    def _launch(self, read_only: Collection[Path], scratch: Path) -> confinement.Launch:
        if not self._bwrap:
            return confinement.unconfined(self.folder, scratch)
        memory, fonts = self._limits.memory_mb * 2**20, confinement.font_list(self._bwrap)
        return confinement.confined(self._bwrap, self.folder, scratch, memory, read_only, fonts)


def ask_at_the_terminal(code: str) -> bool:
    """Show the code with nothing hidden in it, and ask."""
    if not sys.stdin or not sys.stdin.isatty():
        raise SandboxError(_NOBODY_TO_ASK)
    shown = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in code)
    question = "There is no sandbox: this code can reach your files and the network. Run it? [y/N] "
    print("", *(f"  | {line}" for line in shown.split("\n")), sep="\n", file=sys.stderr)
    print(question, end="", file=sys.stderr, flush=True)
    if not (reply := sys.stdin.readline()):  # on Windows, NUL passes for a terminal
        raise SandboxError(_NOBODY_TO_ASK)
    return reply.strip().lower() in ("y", "yes")
