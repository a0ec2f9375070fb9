"""`turnfold run` and `turnfold chat`: one agent, for one goal or for a conversation."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import turnfold
from turnfold.cli.app import AsJson, Store, app
from turnfold.cli.terminal import printable
from turnfold.errors import InvalidInput, TurnfoldError

if TYPE_CHECKING:
    from turnfold.cli.screen import Screen
    from turnfold.runtime import LocalSandbox, Runtime

EXIT_CODES = {
    "completed": 0,
    "failed": 1,
    "step_limit": 3,
    "token_limit": 3,
    "needs_input": 4,
    "interrupted": 130,
}
_CHAT_HELP = "/file PATH adds a file, /plan shows the plan, Ctrl-C interrupts, and Ctrl-D leaves."
_RESUME = "/resume goes on with the last request."


def _option(metavar: str, help: str, *flags: str, **limits: Any) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, **limits)


@app.command("chat", help="Talk to the agent. The same command again resumes the conversation.")
@app.command("run", help="Run the agent on a goal. The same command again resumes it.")
def run(
    command: typer.Context,
    model: Annotated[str, _option("NAME", "The model's name.")],
    goal: Annotated[
        str | None,
        typer.Argument(metavar="GOAL", help="What the agent is to do. For chat, a first message."),
    ] = None,
    files: Annotated[
        list[Path] | None, _option("PATH", "A file to upload. May be repeated.", "--file")
    ] = None,
    base_url: Annotated[
        str | None, _option("URL", "The server, such as http://localhost:11434/v1.")
    ] = None,
    provider: Annotated[
        str | None,
        _option(
            "openai|responses|anthropic|gemini",
            "The API. Default: from the model's name and the URL.",
        ),
    ] = None,
    window: Annotated[str | None, _option("TOKENS", "The model's context window: 4k.")] = None,
    budget: Annotated[
        str | None, _option("TOKENS", "Or the size of a prompt. Default: 32k.")
    ] = None,
    expect: Annotated[
        list[str] | None, _option("PATH", "A file that must exist at the end. May be repeated.")
    ] = None,
    check: Annotated[
        list[str] | None, _option("COMMAND", "It must pass in the sandbox. May be repeated.")
    ] = None,
    focus: Annotated[
        bool, typer.Option("--focus", help="Send only the state and the newest step.")
    ] = False,
    parallel: Annotated[int, _option("N", "Subtasks to run at once.", min=1, max=64)] = 1,
    max_steps: Annotated[int, _option("N", "The most model calls.", min=1)] = 100,
    max_tokens: Annotated[str, _option("TOKENS", "The most tokens, in and out.")] = "2m",
    max_replans: Annotated[int, _option("N", "The most new tries or plans for a task.", min=0)] = 2,
    timeout: Annotated[float, _option("SECONDS", "For each piece of code.")] = 120,
    memory: Annotated[int, _option("MB", "For each Python kernel.", min=1)] = 4_096,
    workdir: Annotated[
        Path | None, _option("DIR", "The work folder. Default: .turnfold/work/NAME.")
    ] = None,
    name: Annotated[
        str | None,
        _option("NAME", "The conversation. Default: from the goal and files, or chat.", "--name"),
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
    from turnfold.cli.screen import Screen
    from turnfold.runtime import LocalSandbox, Model, Runtime
    from turnfold.store.work_folders import slug
    from turnfold.tokens import parse_amount

    chat = command.info_name == "chat"
    if goal is None and not chat:
        command.fail("Missing argument 'GOAL'.")
    if goal is not None and not goal.strip():
        raise InvalidInput("The goal is blank. Say what the agent is to do.")
    files = [_readable(file) for file in files or []]
    _check_apart(store, workdir)
    most_tokens = parse_amount(max_tokens, "--max-tokens")
    reply = min(4_096, parse_amount(window, "--window", least=4) // 4) if window else 4_096
    chosen: Any = provider
    client = Model(model, base_url=base_url, provider=chosen, max_tokens=reply)
    if not name:
        paths = [*([] if chat else files), *([workdir] if workdir else [])]
        words = "chat" if chat else " ".join((goal or "").split())
        name = slug(words, *sorted(str(p.resolve()) for p in paths)) if paths or not chat else words
    conversation = turnfold.open(name, store=store, window=window, budget=budget, model=model)
    sandbox = LocalSandbox(
        workdir or conversation.folder,
        timeout=timeout,
        memory_mb=memory,
        approve=(lambda code: True) if unsafe_run_unconfined else None,
    )
    expected = [_in_work_folder(sandbox, path) for path in expect or []]
    live = not chat and (sandbox.confined or unsafe_run_unconfined)  # else it must ask questions
    screen = Screen(conversation, sandbox, max_steps, most_tokens, live=live, chat=chat)
    with (
        _alone_in(sandbox.folder),
        Runtime(
            client,
            conversation,
            sandbox=sandbox,
            probes={f"{path} exists": partial(_exists, sandbox, path) for path in expected},
            checks=check or [],
            parallel=parallel,
            max_steps=max_steps,
            max_tokens=most_tokens,
            max_replans=max_replans,
            focus=focus,
            stream=chat and not as_json,
            watch=screen.show,
        ) as runtime,
    ):
        runtime.upload(files)
        if chat:
            return _chat(runtime, screen, goal, as_json, parallel > 1)
        try:
            outcome = screen.follow(runtime, goal or "", as_json)
        except KeyboardInterrupt:
            screen.say("Interrupted. Run the same command to resume.")
            raise typer.Exit(EXIT_CODES["interrupted"]) from None
    if outcome.answer and not as_json:
        print(printable(outcome.answer))
    raise typer.Exit(EXIT_CODES[outcome.status])


def _chat(
    runtime: "Runtime", screen: "Screen", line: str | None, as_json: bool, parallel: bool
) -> None:
    from turnfold.runtime.agent import open_request

    with suppress(ImportError):  # it gives `input` editing and a history, where there is one
        if sys.stdin.isatty():
            import readline  # noqa: F401
    conversation = runtime.conversation
    screen.say(f"{_CHAT_HELP} {_RESUME}" if open_request(conversation) else _CHAT_HELP)
    while True:
        try:
            said, line = line or input("> " if sys.stdin.isatty() else ""), None
            match said.strip().split(maxsplit=1):
                case ["/quit" | "/exit"]:
                    return
                case ["/plan"]:
                    screen.say(screen.plan() or "There is no plan.")
                case ["/file", path]:
                    (path,) = runtime.upload(_readable(Path(path.strip("'\"")).expanduser()))
                    screen.say(f"Added {path}")
                case ["/resume"] if request := open_request(conversation):
                    screen.follow(runtime, request, as_json)
                case ["/resume"]:
                    screen.say("There is nothing to resume.")
                case [word] if re.fullmatch(r"/\w+", word):
                    screen.say(_CHAT_HELP)
                case [_, *_]:
                    screen.follow(runtime, said, as_json)
        except EOFError:
            return
        except KeyboardInterrupt:
            if parallel:  # the other workers' code would go on running
                runtime.close()
            screen.say(f"\nInterrupted. {_RESUME if open_request(conversation) else _CHAT_HELP}")
        except TurnfoldError as error:
            screen.say(str(error))


def _readable(file: Path) -> Path:
    if not os.path.isfile(file) or not os.access(file, os.R_OK):  # noqa: PTH113
        raise InvalidInput(f"There is no readable file at {str(file)!r}.")
    return file


def _check_apart(store: str | None, workdir: Path | None) -> None:
    """The model could read and change every conversation of a store that is in its reach."""
    place = store or os.environ.get("TURNFOLD_STORE") or ".turnfold/turnfold.db"
    if workdir and place != ":memory:" and "://" not in place:
        file, folder = Path(place).expanduser().resolve(), workdir.expanduser().resolve()
        if folder in file.parents and folder / ".turnfold" not in file.parents:
            raise InvalidInput(
                f"The store {file} is in the work folder, where the model could read it. "
                f"Keep it elsewhere, or in {folder / '.turnfold'}."
            )


def _exists(sandbox: "LocalSandbox", path: str) -> bool:
    with suppress(OSError), sandbox.read(path):
        return True
    return False


def _in_work_folder(sandbox: "LocalSandbox", path: str) -> str:
    """A file that the model cannot make would fail the run only after all its tries."""
    with suppress(OSError):
        real = Path(os.path.realpath(sandbox.folder / path))  # as the user may have named it
        inside = real if sandbox.folder in real.parents else sandbox.locate(path)
        return inside.relative_to(sandbox.folder).as_posix()
    raise InvalidInput(f"--expect: {path!r} is not in the work folder, {sandbox.folder}.")


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """A second process would take the first one's subtask for cut off, and do it again."""
    from filelock import FileLock, Timeout

    from turnfold.store.files import FOLDER, make_folder

    make_folder(path := folder / FOLDER / "run.lock")  # out of the model's sight, and of git's
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise InvalidInput(f"Another run is working in {folder}. Wait for it to end.") from None
    with lock:
        yield
