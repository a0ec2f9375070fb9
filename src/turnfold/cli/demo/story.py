"""Running the demo's agent, killing it, and telling what its store shows."""

import os
import subprocess
import sys
import textwrap
from bisect import bisect

from rich.console import Console
from rich.text import Text

from turnfold.cli.chart import Bar, chart
from turnfold.cli.demo.agent import BUDGET, LIBRARY, MODULES, STALLED, TASK, shows
from turnfold.cli.terminal import printable
from turnfold.conversation.conversation import Conversation, existing
from turnfold.conversation.inspection import Call, Inspection
from turnfold.errors import TurnfoldError
from turnfold.messages import Message, arguments_of
from turnfold.state.sent import CACHE_READ, CACHE_WRITE, price
from turnfold.text import counted

_NAME = "demo"
_LABEL = 9


def tell(out: Console, store: str) -> Conversation:
    if not all((LIBRARY / path).is_file() for path in MODULES):
        raise TurnfoldError(f"The demo reads Python's own source, but {LIBRARY} lacks it.")
    out.print("turnfold demo", style="bold")
    out.print(
        "A scripted agent reads Python's standard library. No model is called: the\n"
        "replies are a script. The tools, the kill and every figure are real.\n",
        style="dim",
    )
    _say(out, "user", "green", TASK)

    killed = _run_agent(store, kill=True)
    conversation = existing(_NAME, store)
    story = _Story(out, conversation)
    story.tell_work()
    stored = len(conversation.messages)
    cut_off = conversation.pending_calls[0]
    path = (arguments_of(cut_off) or {})["path"]
    how = " with SIGKILL" if os.name == "posix" else ""
    _say(out, "killed", "red", f"Process {killed} is killed{how} while it reads {path}.")

    resumed = _run_agent(store, kill=False)
    messages = list(conversation.messages)
    answer = "outcome unknown" if "outcome unknown" in messages[stored].text else "failed"
    _say(
        out,
        "resumed",
        "green",
        f"Process {resumed} carries on from the {stored} stored messages. The model is told "
        f'"{answer}" for the call that was cut off.',
    )
    story.tell_work()
    story.tell_recall(messages)
    story.tell_figures()
    return conversation


def _run_agent(store: str, *, kill: bool) -> int:
    """Run the agent to its end, or until it is inside a tool call. Returns its process id."""
    command = [sys.executable, "-P", "-m", "turnfold.cli.demo.agent", store, _NAME]
    if kill:
        command.append(STALLED)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=environment
    ) as agent:
        try:
            last = ""
            for line in agent.stdout or ():
                last = line.decode(errors="replace").strip()
                if last == STALLED:
                    return agent.pid
            if agent.wait() or kill:
                raise TurnfoldError(f"The demo's agent stopped early: {last}")
            return agent.pid
        finally:
            agent.kill()


def _say(out: Console, label: str, style: str, text: str) -> None:
    lines = textwrap.wrap(printable(text), max(20, min(out.width, 79) - _LABEL - 1))
    body = f"\n{'':>{_LABEL + 1}}".join(lines)
    out.print(Text.assemble((f"{label:>{_LABEL}}", f"bold {style}"), f" {body}"), soft_wrap=True)


class _Story:
    def __init__(self, out: Console, conversation: Conversation) -> None:
        self._out, self._conversation, self._view = out, conversation, Inspection(conversation)
        self._told = 0

    def tell_work(self) -> None:
        """The folds, loops and findings since the last telling, in their order."""
        conversation, prompts = self._conversation, self._prompts()
        lines = [
            (seq, "fold", "yellow", f"Call {p.number}: {_fold(p)}")
            for seq, p in prompts.items()
            if p.reason
        ]
        for loop in conversation.loops.get_loop_summary()["loops"]:
            call = bisect(list(prompts), loop["seq"])
            text = f"Call {call}: {loop['description'].rstrip('.')}."
            if loop["refused"]:
                text += " The next try is refused."
            lines.append((loop["seq"], "loop", "red", text))
        messages = list(conversation.messages)
        answer = next((m for m in messages if m.role == "assistant" and not m.tool_calls), None)
        until = self._view.seq_of(answer.ref) if answer else self._view.version[1]
        if answer:
            lines.append((until, "agent", "cyan", answer.content))
        for seq, label, style, text in sorted(lines):
            if self._told < seq <= until:
                _say(self._out, label, style, text)
        self._told = until

    def tell_recall(self, messages: list[Message]) -> None:
        conversation, prompts = self._conversation, self._prompts()
        question, answer = next(m for m in reversed(messages) if m.role == "user"), messages[-1]
        _say(self._out, "user", "green", question.content)
        ref = (arguments_of(messages[-3].tool_calls[0]) or {}).get("ref")
        if ref and answer.content in conversation.recall(ref):
            read, asked = (bisect(list(prompts), self._view.seq_of(r)) for r in (ref, question.ref))
            is_gone = not shows(conversation.prompt_at(asked + 1), answer.content)
            fate = "is no longer in the prompt" if is_gone else "is still in the prompt"
            text = f"That line was read at call {read}, and {fate}."
            _say(self._out, "recall", "magenta", f"{text} The agent searches, and recalls {ref}.")
        _say(self._out, "agent", "cyan", answer.content)

    def tell_figures(self) -> None:
        out, prompts = self._out, self._prompts().values()
        sent = self._view.totals()["main"]
        share, folds = sent.cached / sent.tokens, counted(sent.folds, "fold")
        cost = price(sent.tokens, sent.cached) / price(sent.full, sent.full_cached)
        out.print("\nPrompt tokens by call", style="bold")
        out.print(
            chart([Bar(p.tokens, p.full, bool(p.reason)) for p in prompts], BUDGET, out.width)
        )
        out.print()
        peak, whole = max(p.tokens for p in prompts), max(p.full for p in prompts)
        prices = f"(a cached token {CACHE_READ:g}, any other {CACHE_WRITE:g})"
        for label, figure, rest in (
            ("Peak prompt", f"{peak:,}", f"tokens of {BUDGET:,}; the history grew to {whole:,}"),
            ("Cache share", f"{share:.0%}", f"of tokens, over {len(prompts)} calls and {folds}"),
            ("Input cost", f"{cost:.0%}", f"of sending everything {prices}"),
        ):
            out.print(Text.assemble(f"  {label:<11} ", (f"{figure:>5}", "bold cyan"), f" {rest}"))

    def _prompts(self) -> dict[int, Call]:
        return {call.seq: call for call in self._view.calls("main")}


def _fold(prompt: Call) -> str:
    return f"{prompt.full:,} tokens of history become a prompt of {prompt.tokens:,}."
