"""Reading from a context's messages what was asked, what came of it, and whether that will do."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from turnfold import Context, Message
from turnfold.runtime import prompts

_SUBTASK, _RETRY = (text.partition("{")[0] for text in (prompts.SUBTASK, prompts.RETRY))
"""How these messages begin."""
_GAVE_UP = re.compile(rf"\W*{prompts.GAVE_UP}\b")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n")
_LIST_ITEM = re.compile(r"^ *([-*•]|\w[.)]) .*[^?？\n]$", re.MULTILINE)
_OFFER = re.compile(
    r"\W*(would you like|(do you )?want (me|a|an|to)\b|shall i|should i also"
    r"|(is there |need )?anything else|(how|what( else)?) (can|may) i)",
    re.IGNORECASE,
)
_BLOCK = re.compile(r"^```(?:python3?|py)[ \t]*\n(.*?)^```", re.DOTALL | re.MULTILINE)
_FILE_BLOCK = re.compile(r"# *(file: *)?(\S+\.py) *\n(.*)", re.DOTALL)
_CALL_AS_TEXT = "<tool_call>"
"""A local server passes on as text a call that it did not expect, or could not parse."""


class Assignment:
    """The request or the instruction at hand, and all the attempts at it.

    With `whole`, it is the user's latest request, whatever the runtime has asked since.
    """

    def __init__(self, context: Context, *, whole: bool = False) -> None:
        self.asked = ""
        self.steps: list[Message] = []
        for m in reversed(context.messages):
            if m.role == "user" and not m.content.startswith(prompts.OWN if whole else _RETRY):
                self.asked = m.content
                break
            self.steps.append(m)
        self.steps.reverse()
        closing = takewhile(lambda m: m.role == "assistant", reversed(self.steps))
        self.reply = text_of([*closing][::-1]).strip()
        self.is_subtask = self.asked.startswith(_SUBTASK)
        self.gave_up = bool(_GAVE_UP.match(self.reply))

    def results_of(self, tool: str) -> list[Message]:
        return [m for m in self.steps if any(result.name == tool for result in m.tool_results)]

    def problem(self) -> str:
        """Why the steps, which end in a reply, did not do their job. Empty if nothing shows it."""
        if _was_cut_off(self.steps[-1]):
            return prompts.CUT_OFF
        if not self.reply or self.gave_up:
            return prompts.brief(self.reply) or prompts.NO_REPLY
        if self.reply.startswith(_CALL_AS_TEXT):
            return prompts.UNREAD_CALL
        for last in self.results_of("run_python")[-1:]:
            # A call that a crash cut off may well have worked.
            if last.is_error and "outcome unknown" not in last.content[:200]:
                return prompts.CODE_FAILED.format(error=prompts.last_line(last.content))
        return ""

    def written_call(self) -> dict[str, Any] | None:
        """The call that the reply stands for, if the model wrote it out instead of making it."""
        if self.reply.startswith(_CALL_AS_TEXT):
            with suppress(ValueError, RecursionError, LookupError):
                call = json_in(self.reply)
                if isinstance(call["arguments"], dict):
                    return {"name": str(call["name"]), "arguments": call["arguments"]}
        if not (code := code_in(self.reply)).strip():
            return None
        # Only the first block: a small model goes on to copy out, or invent, the other files.
        file = _FILE_BLOCK.match(_BLOCK.findall(self.reply)[0])
        if file and (file[1] or file[2] in self.asked):
            return {"name": "write_file", "arguments": {"path": file[2], "content": file[3]}}
        return {"name": "run_python", "arguments": {"code": code}}

    def is_quoted(self, call: dict[str, Any]) -> bool:
        """Whether the reply is an answer in words that shows the call which has just worked."""
        for made in [made for m in self.steps for made in m.tool_calls][-1:]:
            with suppress(ValueError, RecursionError):
                worked = not any(m.is_error for m in self.results_of(made.name)[-1:])
                has_words = bool(_BLOCK.sub("", self.reply).strip())
                return worked and has_words and json.loads(made.arguments) == call["arguments"]
        return False


def text_of(reply: Sequence[Message]) -> str:
    """In the Responses format, one reply is several messages."""
    return "\n\n".join(filter(None, (message.content for message in reply)))


def code_in(reply: str) -> str:
    """The Python blocks of a reply."""
    return "\n".join(_BLOCK.findall(reply))


def json_in(reply: str) -> Any:
    """The first JSON object of a reply, whatever stands around it."""
    return json.JSONDecoder().raw_decode(reply, reply.index("{"))[0]


def is_question(reply: str) -> bool:
    """Whether it ends on a question, or on one and its choices. An offer of more is none."""
    prose = _LIST_ITEM.sub("", reply)
    sentences = [s for part in _SENTENCE_END.split(prose) if (s := part.strip(" *_"))]
    if not sentences or not sentences[-1].endswith(("?", "？", "؟")):
        return False
    return len(sentences) == 1 or not _OFFER.match(sentences[-1])


def _was_cut_off(reply: Message) -> bool:
    """Whether it stopped at the output limit, in any provider's words."""
    response = reply.response or {}
    (choice, *_) = response.get("choices") or response.get("candidates") or [response]
    keys = ("finish_reason", "finishReason", "stop_reason", "status")
    reasons = {str(choice.get(key)).lower() for key in keys}
    return bool(reasons & {"length", "max_tokens", "incomplete"})
