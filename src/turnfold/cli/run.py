"""`turnfold run`: the runtime, from a terminal."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import turnfold
from turnfold.cli.app import AsJson, Store, app
from turnfold.cli.terminal import print_json, printable
from turnfold.errors import InvalidInput
from turnfold.text import counted

if TYPE_CHECKING:
    from turnfold.cli.screen import Screen
    from turnfold.runtime import LocalSandbox, Outcome

EXIT_CODES = {"completed": 0, "failed": 1, "step_limit": 3, "token_limit": 3, "interrupted": 130}


@app.command()
def run(
    goal: Annotated[str, typer.Argument(metavar="GOAL", help="What the agent is to do.")],
    model: Annotated[str, typer.Option(metavar="NAME", help="The model's name.")],
    files: Annotated[
        list[Path] | None,
        typer.Option("--file", metavar="PATH", help="A file to upload. May be repeated."),
    ] = None,
    base_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The server, such as http://localhost:11434/v1."),
    ] = None,
    provider: Annotated[
        str | None,
        typer.Option(
            metavar="openai|anthropic", help="Default: from the model's name and the URL."
        ),
    ] = None,
    window: Annotated[
        str | None, typer.Option(metavar="TOKENS", help="The model's context window: 4k.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="TOKENS", help="Or the size of a prompt. Default: 32k.")
    ] = None,
    expect: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="A file that must exist at the end. May be repeated."),
    ] = None,
    parallel: Annotated[
        int, typer.Option(metavar="N", help="Subtasks to run at once.", min=1, max=64)
    ] = 1,
    max_steps: Annotated[int, typer.Option(metavar="N", help="The most model calls.", min=1)] = 100,
    max_tokens: Annotated[
        str, typer.Option(metavar="TOKENS", help="The most tokens, in and out.")
    ] = "2m",
    max_replans: Annotated[
        int, typer.Option(metavar="N", help="The most new plans for one task.", min=0)
    ] = 2,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For each piece of code.")
    ] = 120,
    memory: Annotated[
        int, typer.Option(metavar="MB", help="For each Python kernel.", min=1)
    ] = 4_096,
    workdir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The work folder. Default: .turnfold/work/NAME."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="The conversation. Default: from the goal and the files."
        ),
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
    from turnfold.cli.screen import Screen
    from turnfold.runtime import LocalSandbox, Model, Runtime
    from turnfold.runtime.naming import default_folder, name_for
    from turnfold.runtime.workbench import has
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
    sandbox = LocalSandbox(
        workdir or default_folder(name),
        timeout=timeout,
        memory_mb=memory,
        approve=(lambda code: True) if unsafe_run_unconfined else None,
    )
    expected = [_in_work_folder(sandbox, path) for path in expect or []]
    conversation = turnfold.open(name, store=store, window=window, budget=budget, model=model)
    asks = not sandbox.confined and not unsafe_run_unconfined
    heading = f"Conversation {name}, working in {sandbox.folder}"
    if not sandbox.confined:
        heading += "\nThe model's code is not confined: that needs Linux and a working bubblewrap."
    screen = Screen(conversation, heading, steps=max_steps, tokens=most_tokens, live=not asks)
    runtime = Runtime(
        client,
        conversation,
        sandbox=sandbox,
        probes={f"{path} exists": partial(has, sandbox, path) for path in expected},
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


def _in_work_folder(sandbox: "LocalSandbox", path: str) -> str:
    """A file that the model cannot make would fail the run only after all its tries."""
    home = sandbox.describe()["folder"]
    real = Path(os.path.realpath(sandbox.folder / path.removeprefix(f"{home}/")))
    if sandbox.folder not in real.parents:
        raise InvalidInput(f"--expect: {path!r} is not in the work folder, {sandbox.folder}.")
    return real.relative_to(sandbox.folder).as_posix()


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """A second process would take the first one's subtask for cut off, and do it again."""
    if sys.platform == "win32":  # it cannot lock a folder, and removes this file at any exit
        from msvcrt import LK_NBLCK, locking

        handle = os.open(folder / ".turnfold-run", os.O_CREAT | os.O_RDWR | os.O_TEMPORARY)
        lock = partial(locking, handle, LK_NBLCK, 1)
        taken = OSError
    else:
        from fcntl import LOCK_EX, LOCK_NB, flock

        handle = os.open(folder, os.O_RDONLY)
        lock = partial(flock, handle, LOCK_EX | LOCK_NB)
        taken = BlockingIOError
    try:
        try:
            lock()
        except taken:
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
    screen: "Screen",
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
        screen.say(f"Completed in {counted(outcome.steps, 'step')} and {outcome.tokens:,} tokens.")
    else:
        again = "Run the same command to go on."
        if outcome.status == "failed":
            again = "Raise --max-replans to go on, or give another --name to start afresh."
        screen.say(f"Not completed ({outcome.status}). {outcome.reason}\n{again}")
    if as_json:
        print_json({"name": conversation.name, **vars(outcome), "files": files})
    elif outcome.answer:
        print(printable(outcome.answer))
