"""Where model-written code runs. `Sandbox` is all that the runtime knows of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any, Protocol

PRIVATE = ".turnfold"
"""Holds the default store, which would be in reach when the work folder is the current one."""


@dataclass(frozen=True)
class Execution:
    """What came of one piece of code. `error` is empty if it worked; `images` were shown."""

    output: str = ""
    error: str = ""
    images: tuple[bytes, ...] = ()


class Sandbox(Protocol):
    """Paths are relative to the work folder, or absolute as code in the sandbox sees them."""

    def describe(self) -> Mapping[str, Any]:
        """Its `folder`, and any of `python_version`, `limits` and `packages`."""

    def run(
        self, code: str, *, kernel: int = 0, setup: str = "", answer: Callable[[str], str] = str
    ) -> Execution:
        """Run code. Each `kernel` number has its own variables, and all share the folder.

        `setup` is run first in a kernel that has not yet run it. `answer` replies to `input()`.
        """

    def files(self) -> Mapping[str, tuple[int, float]]:
        """The size and the time of last change of each file, by its relative path."""

    def read(self, path: str) -> IO[bytes]:
        """The file, open for reading."""

    def write(self, path: str, content: IO[bytes]) -> None:
        """Make or replace the file."""

    def close(self) -> None:
        """End the kernels. The files stay, and a later `run` starts afresh."""
