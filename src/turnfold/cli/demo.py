"""`turnfold demo`: running `demo_agent`, killing it, and telling what its store shows."""

import os
import subprocess
import sys
import textwrap
from bisect import bisect
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from turnfold.cli import demo_agent, serve
from turnfold.cli.app import Open, Port, Store, app
from turnfold.cli.chart import Bar, chart
from turnfold.cli.demo_agent import BUDGET, LIBRARY, MODULES, NAME, STALLED, TASK, shows
from turnfold.cli.terminal import console, printable
from turnfold.conversation.conversation import Conversation, existing
from turnfold.conversation.inspection import Inspection
from turnfold.conversation.transfer import keep
from turnfold.errors import TurnfoldError
from turnfold.installation import program
from turnfold.messages import arguments_of
from turnfold.state.sent import CACHE_READ, CACHE_WRITE, price
from turnfold.text import counted

_COLOURS = {"agent": "cyan", "fold": "yellow", "loop": "red", "killed": "red", "recall": "magenta"}
_LABEL = 9

Line = tuple[str, str]
"""A label, and what is told under it."""


@app.command()
def demo(
    save: Annotated[bool, typer.Option("--save", help="Keep the run as a conversation.")] = False,
    open_: Open = False,
    port: Port = None,
    store: Store = None,
) -> None:
    """Watch a scripted agent fold, get killed, resume and recall.

    It needs no key, model or network, and leaves nothing behind without --save.
    """
    if open_:
        serve.require_inspector()
    if not all((LIBRARY / path).is_file() for path in MODULES):
        raise TurnfoldError(f"The demo reads Python's own source, but {LIBRARY} lacks it.")
    with TemporaryDirectory(prefix="turnfold-demo-", ignore_cleanup_errors=True) as folder:
        scratch, name = str(Path(folder, "demo.db")), NAME
        _print_story(scratch)
        with existing(NAME, scratch) as conversation:
            _print_figures(conversation)
            if save:
                name = keep(conversation, store)
                print(f"\nSaved as '{name}'.")
            if open_:
                serve.open_inspector(store if save else scratch, name, port)
            elif save:
                serve.print_ways_to_look(name, store)
            else:
                typer.secho("\nNext", bold=True)
                print(f"  See each prompt in the web inspector: {program()} demo --open")
                print(f"  Price your own agent's sessions:      {program()} replay PATH")
                serve.print_inspector_needs()


def _print_story(store: str) -> None:
    typer.secho("turnfold demo", bold=True)
    typer.secho(
        "A scripted agent reads Python's standard library. No model is called: the\n"
        "replies are a script. The tools, the kill and every figure are real.\n",
        dim=True,
    )
    width = max(20, min(console().width, 79) - _LABEL - 1)
    for label, text in _story(store):
        typer.secho(f"{label:>{_LABEL}} ", fg=_COLOURS.get(label, "green"), bold=True, nl=False)
        typer.echo(f"\n{'':>{_LABEL}} ".join(textwrap.wrap(printable(text), width)))


def _story(store: str) -> Iterator[Line]:
    yield "user", TASK
    killed = _run_agent(store, STALLED)
    conversation = existing(NAME, store)
    yield from (told := _work(conversation))
    stored = len(conversation.messages)
    path = (arguments_of(conversation.pending_calls[0]) or {})["path"]
    how = " with SIGKILL" if os.name == "posix" else ""
    yield "killed", f"Process {killed} is killed{how} while it reads {path}."

    resumed = f"Process {_run_agent(store)} carries on from the {stored} stored messages."
    is_unknown = "outcome unknown" in conversation.messages[stored].text
    answer = "outcome unknown" if is_unknown else "failed"
    yield "resumed", f'{resumed} The model is told "{answer}" for the call that was cut off.'
    yield from _work(conversation)[len(told) :]
    yield from _recollection(conversation)


def _run_agent(*arguments: str) -> int:
    """Run the agent to its end, or until it stalls inside a tool call. Returns its process id."""
    command = [sys.executable, "-P", "-m", demo_agent.__name__, *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=environment
    ) as agent:
        try:
            last = ""
            for line in agent.stdout or ():
                if (last := line.decode(errors="replace").strip()) == STALLED:
                    return agent.pid
            if agent.wait() or STALLED in arguments:
                raise TurnfoldError(f"The demo's agent stopped early: {last}")
            return agent.pid
        finally:
            agent.kill()


def _work(conversation: Conversation) -> list[Line]:
    """The folds and loops so far in their order, up to the agent's first answer."""
    seen = Inspection(conversation)
    calls, lines = seen.calls("main"), []
    for call in (call for call in calls if call.reason):
        sizes = f"{call.full:,} tokens of history become a prompt of {call.tokens:,}"
        lines.append((call.seq, "fold", f"Call {call.number}: {sizes}."))
    for loop in conversation.loops.get_loop_summary()["loops"]:
        text = f"Call {_call_before(seen, loop['seq'])}: {loop['description'].rstrip('.')}."
        refusal = " The next try is refused." if loop["refused"] else ""
        lines.append((loop["seq"], "loop", text + refusal))
    answers = (m for m in conversation.messages if m.role == "assistant" and not m.tool_calls)
    if answer := next(answers, None):
        end = seen.seq_of(answer.ref)
        lines = [*(line for line in lines if line[0] < end), (end, "agent", answer.content)]
    return [(label, text) for _, label, text in sorted(lines)]


def _recollection(conversation: Conversation) -> Iterator[Line]:
    seen, messages = Inspection(conversation), list(conversation.messages)
    question, answer = next(m for m in reversed(messages) if m.role == "user"), messages[-1]
    yield "user", question.content
    ref = (arguments_of(messages[-3].tool_calls[0]) or {}).get("ref")
    if ref and answer.content in conversation.recall(ref):
        read, asked = (_call_before(seen, seen.seq_of(each)) for each in (ref, question.ref))
        fate = "still" if shows(conversation.prompt_at(asked + 1), answer.content) else "no longer"
        text = f"That line was read at call {read}, and is {fate} in the prompt."
        yield "recall", f"{text} The agent searches, and recalls {ref}."
    yield "agent", answer.content


def _call_before(seen: Inspection, seq: int) -> int:
    return bisect(seen.calls("main"), seq, key=lambda call: call.seq)


def _print_figures(conversation: Conversation) -> None:
    out, seen = console(), Inspection(conversation)
    calls, sent = seen.calls("main"), seen.totals()["main"]
    out.print("\nPrompt tokens by call", style="bold")
    bars = [Bar(call.tokens, call.full, bool(call.reason)) for call in calls]
    out.print(chart(bars, BUDGET, out.width, "everything"), end="\n\n")
    peak, whole = max(call.tokens for call in calls), max(call.full for call in calls)
    share, folds = sent.cached / sent.tokens, counted(sent.folds, "fold")
    cost = price(sent.tokens, sent.cached) / price(sent.full, sent.full_cached)
    prices = f"(a cached token {CACHE_READ:g}, any other {CACHE_WRITE:g})"
    for label, figure, rest in (
        ("Peak prompt", f"{peak:,}", f"tokens of {BUDGET:,}; the history grew to {whole:,}"),
        ("Cache share", f"{share:.0%}", f"of tokens, over {len(calls)} calls and {folds}"),
        ("Input cost", f"{cost:.0%}", f"of sending everything {prices}"),
    ):
        typer.echo(f"  {label:<11} {typer.style(f'{figure:>5}', fg='cyan', bold=True)} {rest}")
