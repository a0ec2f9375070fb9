"""Scripts for the stand-in that play the runtime's model."""

import json
import re

from tests.support.standin import Call


def python(code):
    return Call("run_python", {"code": code})


def planning(action, **arguments):
    return Call("turnfold_plan", {"action": action, **arguments})


def plan(*subtasks, task="The task"):
    return planning("add", task=task, subtasks=subtasks)


def agent(*opening, closing=("Closed.",), replan="", **moves):
    """Plays `opening` for a request, `moves[NAME]` for a subtask described as NAME, and `closing`.

    Its place in a list comes from the prompt alone, so it also serves parallel and resumed runs.
    The last move repeats, and a move may be a function of the request. A retry starts a list anew.
    """

    def script(request):
        if "response_format" in request.body:
            return replan
        replies, listed = 0, opening
        for turn in reversed(request.turns):
            replies += (
                turn.get("role") in ("assistant", "model") or turn.get("type") == "function_call"
            )
            said = (
                json.dumps(turn.get("content") or turn.get("parts"))
                if turn.get("role") == "user"
                else ""
            )
            if told := re.findall(r'(?:this now|Try again): \\"(\w+)|(The plan is over)', said):
                listed = moves[told[-1][0]] if told[-1][0] else closing
                break
            if said and not re.search(
                r'"\[turnfold notice|tool_result|functionResponse', said[:40]
            ):
                break
        move = listed[min(replies, len(listed) - 1)]
        return move(request) if callable(move) else move

    return script
