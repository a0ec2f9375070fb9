"""What `turnfold run` and `turnfold chat` show while the agent works."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.live import Live
from rich.text import Text

from turnfold import Conversation
from turnfold.cli.plan import MARKS, tree
from turnfold.cli.terminal import console, printable
from turnfold.runtime import Progress
from turnfold.text import shorten

_SIGNS = {"subtask": "▶", "call": "  →", "result": "  ←", "error": "  !", **MARKS}


class Screen:
    """A line for each event, on stderr. On a terminal, the plan and the budget stay below them.

    With `chat`, the model's words go to stdout as they come, and the budget is left out.
    """

    def __init__(
        self,
        conversation: Conversation,
        heading: str,
        *,
        steps: int,
        tokens: int,
        live: bool,
        chat: bool,
    ) -> None:
        self._chat, self._mid_line = chat, False
        self._conversation = conversation
        self._limit_steps = steps
        self._limit_tokens = tokens
        self._console = console(stderr=True)
        # Held back until there is news, so that a server's refusal is the only line.
        self._heading = heading
        self._steps_told = 0
        self._live = None
        if live and not chat and self._console.is_interactive:
            self._live = Live("", console=self._console, auto_refresh=False, transient=True)

    @contextmanager
    def open(self) -> Iterator[None]:
        with self._live or nullcontext():
            yield
        self.end_line()
        if not self._chat:
            self.show_plan()

    def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            print(flush=True)

    def show_plan(self, otherwise: str = "") -> None:
        if plan := self._plan() or otherwise:
            self.say(plan)

    def say(self, text: str) -> None:
        self.end_line()
        heading, self._heading = self._heading, ""
        self._console.print(printable(f"{heading}\n{text}" if heading else text), soft_wrap=True)

    def show(self, progress: Progress) -> None:
        if progress.kind == "text":
            if progress.context == "main":
                self._mid_line = True
                print(printable(progress.text), end="", flush=True)
            return
        self.end_line()
        spent = (
            f"step {progress.steps} of {self._limit_steps} · prompt {progress.prompt_tokens:,} of "
            f"{self._conversation.budget:,} · {progress.tokens:,} of {self._limit_tokens:,} tokens"
        )
        is_quiet = self._live or self._chat or progress.kind == "step"
        if not is_quiet and progress.steps > self._steps_told:
            self._steps_told = progress.steps
            self.say(f"  ({spent})")
        if progress.kind in _SIGNS:
            last_line = progress.text.strip().rpartition("\n")[2]
            text = last_line if progress.kind == "error" else progress.text
            where = "" if progress.context == "main" else f"[{progress.context}] "
            self.say(f"{_SIGNS[progress.kind]} {where}{shorten(text, 200)}")
        elif progress.kind == "plan" and progress.text:
            self.say("The task is blocked, and has a new plan.")
        if self._live:
            below = Text(f"\n{self._plan()}\n{spent}", no_wrap=True, overflow="ellipsis")
            self._live.update(below, refresh=True)
        elif progress.kind == "plan":
            self.show_plan()

    def _plan(self) -> str:
        plan = self._conversation.plan.to_dict()
        return "\n".join(tree(plan)) if plan["goal"] and plan["goal"]["tasks"] else ""
