"""Scripts for the stand-in that play the runtime's model."""

import json
import re

from tests.support.standin import Call


def python(code):
    return Call("run_python", {"code": code})


def plan(*subtasks):
    """The JSON of a plan with one task."""
    return json.dumps({"tasks": [{"description": "The task", "subtasks": subtasks}]})


def subtask(description, creates=(), **more):
    return {"description": description, "creates": list(creates), **more}


def agent(plans, **moves):
    """Plays `plans` in order, and for a subtask described as NAME, the list `moves[NAME]`.

    Its place in a list comes from the prompt alone, so it also serves parallel and resumed runs.
    The last move repeats, and a move may be a function of the request.
    """
    plans = [plans] if isinstance(plans, str) else list(plans)

    def script(request):
        if not request.tools:
            return plans.pop(0) if len(plans) > 1 else plans[0]
        replies = 0
        for turn in reversed(request.turns):
            replies += turn["role"] == "assistant"
            told = re.findall(r'(?:now|Try again): \\"(\w+)', json.dumps(turn["content"]))
            if told and turn["role"] == "user":
                listed = moves[told[-1]]
                move = listed[min(replies, len(listed) - 1)]
                return move(request) if callable(move) else move
        raise AssertionError("The prompt names no subtask.")

    return script
