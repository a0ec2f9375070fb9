"""Judging whether work is done, since a model's word is not enough."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile

from turnfold import Conversation, Message
from turnfold.runtime import prompts
from turnfold.runtime.caller import text_of, was_cut_off
from turnfold.runtime.errors import CodeError, SandboxError
from turnfold.runtime.sandbox import Sandbox

_CHECKING_KERNEL = 1_000
"""One that the model never gets, so that its code cannot change how a command is run."""
_COMMAND = """
import subprocess
ran = subprocess.run({!r}, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                     stderr=subprocess.STDOUT, text=True, errors="replace")
print(ran.returncode, ran.stdout[-1500:])
"""
_GAVE_UP = re.compile(rf"\W*{prompts.GAVE_UP}\b")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n")
_LIST_ITEM = re.compile(r"^ *([-*•]|\w[.)]) .*[^?？\n]$", re.MULTILINE)
_OFFER = re.compile(
    r"\W*(would you like|(do you )?want (me|a|an|to)\b|shall i|should i also"
    r"|(is there |need )?anything else|(how|what( else)?) (can|may) i)",
    re.IGNORECASE,
)


class Checks:
    """What must hold in the real world before a goal counts as done."""

    def __init__(
        self, conversation: Conversation, probes: Mapping[str, Callable[[], object]]
    ) -> None:
        self._conversation, self._probes = conversation, probes

    def problem(self) -> str:
        """Run them all, show the results in the plan, and say which failed."""
        faults = {name: _fault(probe) for name, probe in self._probes.items()}
        self._conversation.plan.update_probe_state({n: f is None for n, f in faults.items()})
        failed = [f"{n} ({f})" if f else n for n, f in faults.items() if f is not None]
        return prompts.CHECKS_FAILED.format(names="; ".join(failed)) if failed else ""


def run_command(sandbox: Sandbox, command: str) -> bool:
    """Run a shell command in the work folder. If it fails, the error has the end of its output."""
    execution = sandbox.run(_COMMAND.format(command), kernel=_CHECKING_KERNEL)
    code, _, output = execution.output.removeprefix(f"[{prompts.RESTARTED}]\n").partition(" ")
    if execution.error or code != "0":
        failure = prompts.COMMAND_FAILED.format(code=code, output=output.strip())
        raise CodeError(execution.error or failure)
    return True


def problem_with(work: Sequence[Message]) -> str:
    """Why these steps, which end in a reply, did not do their job. Empty if nothing shows that."""
    reply = last_reply(work)
    if was_cut_off(work[-1]):
        return prompts.CUT_OFF
    if not reply or gave_up(reply):
        return prompts.brief(reply) or prompts.NO_REPLY
    if reply.startswith("<tool_call>"):  # a local server passes on a call that it cannot parse
        return prompts.UNREAD_CALL
    # A call that a crash cut off may well have worked.
    last = next(reversed(code_results(work)), None)
    if last and last.is_error and "outcome unknown" not in last.content[:200]:
        return prompts.CODE_FAILED.format(error=prompts.brief(last.content.strip().split("\n")[-1]))
    return ""


def code_results(work: Sequence[Message]) -> list[Message]:
    return [m for m in work if any(result.name == "run_python" for result in m.tool_results)]


def last_reply(work: Sequence[Message]) -> str:
    return text_of([*takewhile(lambda m: m.role == "assistant", reversed(work))][::-1]).strip()


def gave_up(reply: str) -> bool:
    return bool(_GAVE_UP.match(reply))


def is_question(reply: str) -> bool:
    """Whether it ends on a question, or on one and its choices. An offer of more is none."""
    prose = _LIST_ITEM.sub("", reply)
    sentences = [s for part in _SENTENCE_END.split(prose) if (s := part.strip(" *_"))]
    if not sentences or not sentences[-1].endswith(("?", "？", "؟")):
        return False
    return len(sentences) == 1 or not _OFFER.match(sentences[-1])


def _fault(probe: Callable[[], object]) -> str | None:
    """None if it passes, else whatever it said."""
    try:
        return None if probe() else ""
    except CodeError as error:
        return str(error)
    except SandboxError:
        raise
    except Exception as error:
        return prompts.brief(f"{type(error).__name__}: {error}")
