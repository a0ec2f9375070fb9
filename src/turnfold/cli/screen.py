"""What `turnfold run` and `turnfold chat` show while the agent works."""

import shlex
from contextlib import nullcontext

from rich.live import Live
from rich.text import Text

from turnfold import Conversation
from turnfold.cli.plan import MARKS, tree
from turnfold.cli.terminal import console, print_json, printable
from turnfold.runtime import LocalSandbox, Outcome, Progress, Runtime
from turnfold.text import counted, shorten

_SIGNS = {"subtask": "▶", "call": "  →", "result": "  ←", "error": "  !", **MARKS}
_UNCONFINED = "The model's code is not confined: that needs Linux and a working bubblewrap.\n"
_ADVICE = {
    "needs_input": "Give your answer as the goal, with --name {name}.",
    "failed": "Run the same command to try again.",
}


class Screen:
    """A line for each event, on stderr. On a terminal, the plan and the budget stay below them.

    With `chat`, the model's words go to stdout as they come, and the budget is left out.
    """

    def __init__(
        self,
        conversation: Conversation,
        sandbox: LocalSandbox,
        steps: int,
        tokens: int,
        *,
        live: bool,
        chat: bool,
    ) -> None:
        self._conversation, self._sandbox = conversation, sandbox
        self._most_steps, self._most_tokens = steps, tokens
        self._chat, self._mid_line, self._steps_told = chat, False, 0
        self._console = console(stderr=True)
        # Held back until there is news, so that a server's refusal is the only line.
        self._heading = f"Conversation {conversation.name}, working in {sandbox.folder}\n"
        if not sandbox.confined:
            self._heading += _UNCONFINED
        self._live = None
        if live and self._console.is_interactive:
            self._live = Live("", console=self._console, auto_refresh=False, transient=True)

    def follow(self, runtime: Runtime, request: str, as_json: bool) -> Outcome:
        """Run one request, and tell which files it made and how it ended."""
        sandbox, name, before = self._sandbox, self._conversation.name, self._sandbox.files()
        with self._live or nullcontext():
            outcome = runtime.run(request)
        self._end_line()
        if not self._chat and (plan := self.plan()):
            self.say(plan)
        home, present = sandbox.describe()["folder"], sandbox.files()
        artifacts = self._conversation.workspace.to_dict()["artifacts"]
        paths = (artifact.get("path", "").removeprefix(f"{home}/") for artifact in artifacts)
        made = {path: str(sandbox.folder / path) for path in paths if path in present}
        for path in made:
            if before.get(path) != present[path]:
                self.say(f"Made {made[path]}")
        why_not = f"Not completed ({outcome.status}). {outcome.reason}"
        if self._chat:
            if not as_json and outcome.status not in ("completed", "needs_input"):
                self.say(why_not)
        elif outcome:
            self.say(
                f"Completed in {counted(outcome.steps, 'step')} and {outcome.tokens:,} tokens."
            )
        else:
            advice = _ADVICE.get(outcome.status, "Run the same command to go on.")
            self.say(f"{why_not}\n{advice.format(name=shlex.quote(name))}")
        if as_json:
            print_json({"name": name, **vars(outcome), "files": [*made.values()]})
        return outcome

    def say(self, text: str) -> None:
        self._end_line()
        heading, self._heading = self._heading, ""
        self._console.print(printable(heading + text), soft_wrap=True)

    def show(self, progress: Progress) -> None:
        if progress.kind == "text":
            if progress.context == "main":
                self._mid_line = True
                print(printable(progress.text), end="", flush=True)
            return
        self._end_line()
        spent = (
            f"step {progress.steps} of {self._most_steps} · prompt {progress.prompt_tokens:,} of "
            f"{self._conversation.budget:,} · {progress.tokens:,} of {self._most_tokens:,} tokens"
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
            below = Text(f"\n{self.plan()}\n{spent}", no_wrap=True, overflow="ellipsis")
            self._live.update(below, refresh=True)
        elif progress.kind == "plan" and (plan := self.plan()):
            self.say(plan)

    def plan(self) -> str:
        plan = self._conversation.plan.to_dict()
        return "\n".join(tree(plan)) if plan["goal"] and plan["goal"]["tasks"] else ""

    def _end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            print(flush=True)
