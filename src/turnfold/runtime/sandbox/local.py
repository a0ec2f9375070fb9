"""The sandbox on this machine: Jupyter kernels in a work folder."""

import os
import platform
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from importlib.machinery import PathFinder
from typing import Any

from turnfold import InvalidInput
from turnfold.runtime import prompts
from turnfold.runtime.errors import SandboxError
from turnfold.runtime.sandbox import Execution, confinement
from turnfold.runtime.sandbox.folder import Folder
from turnfold.runtime.sandbox.kernel import Kernel, Limits

_WORTH_NAMING = (
    *("pandas", "polars", "numpy", "scipy", "matplotlib", "seaborn", "plotly", "sklearn"),
    *("statsmodels", "torch", "sympy", "duckdb", "openpyxl", "pyarrow", "PIL", "pypdf"),
)
_NOBODY_TO_ASK = (
    "The model's code cannot be confined here, and there is no terminal to ask before running it. "
    "Install bubblewrap (Linux only), or accept the risk with --unsafe-run-unconfined "
    "(in Python: LocalSandbox(folder, approve=lambda code: True))."
)


class LocalSandbox(Folder):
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
        self._bwrap = confinement.find_bubblewrap()
        self.confined = self._bwrap is not None
        super().__init__(folder, confinement.HOME if self.confined else None)
        self._limits = Limits(timeout, int(memory_mb), int(output_chars))
        self._approve = approve or ask_at_the_terminal
        self._kernels: dict[int, Kernel] = {}
        self._locks: dict[int, threading.Lock] = {}
        self._asking = threading.Lock()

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
        # Unconfined code was approved as it is, and could reach any repository anyway.
        watch: Any = self._git.watch() if self.confined else nullcontext()
        with self._locks.setdefault(kernel, threading.Lock()), watch as renamed:
            execution = self._run_in(kernel, code, setup, answer)
        if renamed:
            refusal = prompts.GIT_DISABLED.format(names=", ".join(sorted(renamed)))
            return replace(execution, error=f"{execution.error}\n{refusal}".lstrip())
        return execution

    def close(self) -> None:
        for number, lock in list(self._locks.items()):
            if running := self._kernels.get(number):
                running.process.kill()  # which ends the cell that may be holding the lock
            with lock:
                if kernel := self._kernels.pop(number, None):
                    kernel.close()

    def _run_in(
        self, number: int, code: str, setup: str, answer: Callable[[str], str]
    ) -> Execution:
        kernel, notice = self._kernels.get(number), ""
        read_only = self._git.read_only() if self.confined else {}
        if kernel and (not kernel.alive or kernel.read_only != read_only):
            self._kernels.pop(number).close()
            kernel, notice = None, f"[{prompts.RESTARTED}]\n"
        if not kernel:
            kernel = self._kernels[number] = Kernel(
                self._bwrap, self.folder, read_only, self._limits
            )
        if setup and setup != kernel.setup:
            if (prepared := kernel.run(setup, answer)).error:
                return prepared
            kernel.setup = setup
        execution = kernel.run(code.encode(errors="backslashreplace").decode(), answer)
        if execution.error.endswith(prompts.RESTARTED):  # so the next cell need not say it again
            self._kernels.pop(number).close()
        return replace(execution, output=notice + execution.output)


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
