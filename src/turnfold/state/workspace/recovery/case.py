"""What a recovery rule is given, and what it gives."""

from collections.abc import Sequence
from typing import NamedTuple

from turnfold.state.workspace.facts import Facts, File
from turnfold.state.workspace.ids import Rewriter
from turnfold.state.workspace.loading import load_line

LIST_WIDTH = 600
MOST_FILES = 3


class Advice(NamedTuple):
    """`facts` bear on this very error, and only with them does advice reach a prompt unasked.

    There they are quoted and `action` is not, so beside facts it never holds recorded text.
    """

    facts: Sequence[str]
    action: str


class Case:
    """`error` is the whole text, and `code` is the call that failed, if that is known."""

    def __init__(self, facts: Facts, rewrite: Rewriter, error: str, code: str = "") -> None:
        self.facts = facts
        self.rewrite = rewrite
        self.error = error
        self.evidence = rewrite(f"{error}\n{code}")

    def named(self, files: list[File]) -> list[File]:
        """Those that the error or the code names."""
        return [file for file in files if file.name in self.evidence]

    def suspects(self, files: list[File]) -> list[File]:
        return self.named(files) or files

    def load_line(self, file: File) -> str:
        return load_line(self.facts.path_of(file), file.layout)

    def how_to_load(self, files: list[File]) -> list[str]:
        return [f"Load {file.name} with: {self.load_line(file)}" for file in files[-MOST_FILES:]]
