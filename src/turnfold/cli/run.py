"""`turnfold run`: the runtime, from a terminal."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import turnfold
from turnfold.cli.app import AsJson, Store, app
from turnfold.cli.terminal import console, print_json, printable
from turnfold.errors import InvalidInput
from turnfold.text import shorten

if TYPE_CHECKING:
    from turnfold.runtime import LocalSandbox, Outcome, Progress

EXIT_CODES = {"completed": 0, "failed": 1, "step_limit": 3, "token_limit": 3, "interrupted": 130}
_MARKS = {"completed": "✓", "in_progress": "▶", "pending": "·", "failed": "✗", "blocked": "✗"}
_SIGNS = {"subtask": "▶", "call": "  →", "result": "  ←", "error": "  !", **_MARKS}


def _option(metavar: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, **more)


@app.command()
def run(
    goal: Annotated[str, typer.Argument(metavar="GOAL", help="What the agent is to do.")],
    model: Annotated[str, _option("NAME", "The model's name.")],
    files: Annotated[
        list[Path] | None, _option("PATH", "A file to upload. May be repeated.", "--file")
    ] = None,
    base_url: Annotated[
        str | None, _option("URL", "The server, such as http://localhost:11434/v1.")
    ] = None,
    provider: Annotated[
        str | None, _option("openai|anthropic", "Default: from the model's name and the URL.")
    ] = None,
    window: Annotated[str | None, _option("TOKENS", "The model's context window: 4k.")] = None,
    budget: Annotated[
        str | None, _option("TOKENS", "Or the size of a prompt. Default: 32k.")
    ] = None,
    expect: Annotated[
        list[str] | None, _option("PATH", "A file that must exist at the end. May be repeated.")
    ] = None,
    parallel: Annotated[int, _option("N", "Subtasks to run at once.", min=1, max=64)] = 1,
    max_steps: Annotated[int, _option("N", "The most model calls.", min=1)] = 100,
    max_tokens: Annotated[str, _option("TOKENS", "The most tokens, in and out.")] = "2m",
    max_replans: Annotated[int, _option("N", "The most new plans for one task.", min=0)] = 2,
    timeout: Annotated[float, _option("SECONDS", "For each piece of code.")] = 120,
    memory: Annotated[int, _option("MB", "For each Python kernel.", min=1)] = 4_096,
    workdir: Annotated[
        Path | None, _option("DIR", "The work folder. Default: .turnfold/work/NAME.")
    ] = None,
    name: Annotated[
        str | None, _option("NAME", "The conversation. Default: from the goal and the files.")
    ] = None,
    store: Store = None,
    unsafe_run_unconfined: Annotated[
        bool,
        typer.Option(
            "--unsafe-run-unconfined",
            help="Where bubblewrap does not work, run the model's code without asking. "
            "It can then reach all your files and the network.",
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run an agent on a goal. The same command again resumes it."""
    from turnfold.runtime import LocalSandbox, Model, Runtime
    from turnfold.runtime.runtime import default_folder, name_for
    from turnfold.tokens import parse_amount

    files = files or []
    if not goal.strip():
        raise InvalidInput("The goal is blank. Say what the agent is to do.")
    for file in files:
        if not os.path.isfile(file) or not os.access(file, os.R_OK):  # noqa: PTH113
            raise InvalidInput(f"--file: there is no readable file at {str(file)!r}.")
    most_tokens = parse_amount(max_tokens, "--max-tokens")
    reply = min(4_096, parse_amount(window, "--window", least=4) // 4) if window else 4_096
    chosen: Any = provider
    client = Model(model, base_url=base_url, provider=chosen, max_tokens=reply)
    name = name or name_for(" ".join(goal.split()), *sorted(str(f.resolve()) for f in files))
    conversation = turnfold.open(name, store=store, window=window, budget=budget, model=model)
    sandbox = LocalSandbox(
        workdir or default_folder(name),
        timeout=timeout,
        memory_mb=memory,
        approve=(lambda code: True) if unsafe_run_unconfined else None,
    )
    asks = not sandbox.confined and not unsafe_run_unconfined
    heading = f"Conversation {name}, working in {sandbox.folder}"
    if not sandbox.confined:
        heading += "\nbubblewrap does not work here, so the model's code is not confined."
    screen = _Screen(conversation, heading, max_steps, most_tokens, live=not asks)
    runtime = Runtime(
        client,
        conversation,
        sandbox=sandbox,
        probes={f"{path} exists": partial(_has, sandbox, path) for path in expect or []},
        parallel=parallel,
        max_steps=max_steps,
        max_tokens=most_tokens,
        max_replans=max_replans,
        watch=screen.show,
    )
    try:
        with _alone_in(sandbox.folder), runtime, screen.open():
            runtime.upload(files)
            outcome = runtime.run(goal)
    except KeyboardInterrupt:
        screen.say("Interrupted. Run the same command to resume.")
        raise typer.Exit(EXIT_CODES["interrupted"]) from None
    _report(outcome, conversation, sandbox, screen, as_json)
    raise typer.Exit(EXIT_CODES[outcome.status])


def _has(sandbox: "LocalSandbox", path: str) -> bool:
    try:
        sandbox.read(path).close()
    except FileNotFoundError:
        return False
    return True


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """A second process would take the first one's subtask for cut off, and do it again."""
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidInput(f"Another run is working in {folder}. Wait for it to end.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        os.close(handle)


def _report(
    outcome: "Outcome",
    conversation: "turnfold.Conversation",
    sandbox: "LocalSandbox",
    screen: "_Screen",
    as_json: bool,
) -> None:
    home = sandbox.describe()["folder"]
    made = (artifact.get("path", "") for artifact in conversation.workspace.to_dict()["artifacts"])
    present = sandbox.files()
    names = [name for path in made if (name := path.removeprefix(f"{home}/")) in present]
    files = [str(sandbox.folder / name) for name in names]
    for file in files:
        screen.say(f"Made {file}")
    if outcome and not outcome.steps:
        screen.say("This goal was already completed. To do it afresh, give another --name.")
    elif outcome:
        screen.say(f"Completed in {outcome.steps} steps and {outcome.tokens:,} tokens.")
    else:
        again = "Raise --max-replans to go on, or give another --name to start afresh."
        again = again if outcome.status == "failed" else "Run the same command to go on."
        screen.say(f"Not completed ({outcome.status}). {outcome.reason}\n{again}")
    if as_json:
        print_json({"name": conversation.name, **vars(outcome), "files": files})
    elif outcome.answer:
        print(printable(outcome.answer))


class _Screen:
    """A line for each event, on stderr. On a terminal, the plan and the budget stay below them."""

    def __init__(
        self,
        conversation: "turnfold.Conversation",
        heading: str,
        steps: int,
        tokens: int,
        *,
        live: bool,
    ) -> None:
        from rich.live import Live

        self._conversation, self._steps, self._tokens = conversation, steps, tokens
        self._console = console(stderr=True)
        # Held back until there is news, so that a server's refusal is the only line.
        self._heading = heading
        self._steps_told = 0
        self._live = None
        if live and self._console.is_interactive:
            self._live = Live("", console=self._console, auto_refresh=False, transient=True)

    @contextmanager
    def open(self) -> Iterator[None]:
        with self._live or nullcontext():
            yield
        self.say(self._plan())

    def say(self, text: str) -> None:
        heading, self._heading = self._heading, ""
        self._console.print(printable(f"{heading}\n{text}" if heading else text), soft_wrap=True)

    def show(self, progress: "Progress") -> None:
        from rich.text import Text

        spent = (
            f"step {progress.steps} of {self._steps} · prompt {progress.prompt_tokens:,} of "
            f"{self._conversation.budget:,} · {progress.tokens:,} of {self._tokens:,} tokens"
        )
        if not self._live and progress.kind != "step" and progress.steps > self._steps_told:
            self._steps_told = progress.steps
            self.say(f"  ({spent})")
        if progress.kind in _SIGNS:
            lines = progress.text.strip().split("\n")
            text = lines[-1] if progress.kind == "error" else progress.text
            where = "" if progress.context == "main" else f"[{progress.context}] "
            self.say(f"{_SIGNS[progress.kind]} {where}{shorten(text, 200)}")
        elif progress.kind == "plan" and progress.text:
            self.say("The task is blocked, and has a new plan.")
        if self._live:
            self._live.update(Text(printable(f"\n{self._plan()}\n{spent}")), refresh=True)
        elif progress.kind == "plan":
            self.say(self._plan())

    def _plan(self) -> str:
        goal = self._conversation.plan.goal
        if not goal or not goal.tasks:
            return "Planning…"
        lines = []
        for task in goal.tasks:
            lines.append(f"{_MARKS[task.status]} {shorten(task.description, 100)}")
            for subtask in task.subtasks:
                what = shorten(subtask.description, 100)
                lines.append(f"    {_MARKS[subtask.status]} {subtask.id} {what}")
        return "\n".join(lines)
