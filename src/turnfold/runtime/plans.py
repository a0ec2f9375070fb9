"""The agent's use of the plan. The model makes and changes it through turnfold's own tool."""

import json
from contextlib import suppress
from typing import Any

from turnfold import Conversation, Subtask, ToolCall
from turnfold.runtime import prompts
from turnfold.runtime.caller import Caller

TOOL = "turnfold_plan"
MOST_SUBTASKS = 10
LONGEST = 2_000
LONG_REQUEST = 200
"""In characters."""
LONG_CONVERSATION = 16
"""In messages."""
_STEPS = {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": MOST_SUBTASKS}
_NEW_PLAN = {
    "type": "object",
    "properties": {"subtasks": _STEPS},
    "required": ["subtasks"],
    "additionalProperties": False,
}


def may_help(conversation: Conversation, request: str) -> bool:
    """Offered the tool, a small model plans what one call would do, and never gets to the work."""
    is_long = len(request) > LONG_REQUEST or len(conversation.messages) > LONG_CONVERSATION
    return is_long or "plan" in request.lower() or conversation.plan.goal is not None


def tool_schema(conversation: Conversation, *, parallel: bool) -> dict[str, Any]:
    """The goal is the user's request, and the runtime says what is done, so those are left out."""
    schema = next(s for s in conversation.tools(plan=True) if s["function"]["name"] == TOOL)
    schema["function"]["description"] = prompts.PLAN_TOOL + (prompts.AT_ONCE if parallel else "")
    fields = schema["function"]["parameters"]["properties"]
    del fields["goal"], fields["subtask"]
    fields["action"]["enum"] = [a for a in fields["action"]["enum"] if a not in ("done", "failed")]
    return schema


def adds_at_the_end(call: ToolCall) -> bool:
    with suppress(ValueError, RecursionError, AttributeError):
        arguments = json.loads(call.arguments)
        return bool(arguments.get("action") == "add" and not arguments.get("before"))
    return False


def goal_for(request: str) -> str:
    return request if len(request) <= LONGEST else prompts.brief(request, LONGEST)


def is_for(conversation: Conversation, request: str) -> bool:
    goal = conversation.plan.goal
    return goal is not None and goal_for(goal.description).split() == goal_for(request).split()


def subtasks(conversation: Conversation) -> list[Subtask]:
    goal = conversation.plan.goal
    return [subtask for task in (goal.tasks if goal else []) for subtask in task.subtasks]


def unfinished(conversation: Conversation) -> list[Subtask]:
    return [s for s in subtasks(conversation) if s.status not in ("completed", "cancelled")]


def up_next(conversation: Conversation) -> list[Subtask]:
    """Those that are under way or can start, of the first task that has any."""
    ready = set(conversation.plan.ready())
    able = [s for s in unfinished(conversation) if s.status == "in_progress" or s in ready]
    return sorted((s for s in able if s.task == able[0].task), key=lambda s: s in ready)


def results(conversation: Conversation) -> str:
    """For the closing answer, since the steps that found them may have left the prompt."""
    lines = [
        f"{s.id} {prompts.quoted(prompts.brief(s.outcome or s.status, 1_000))}"
        for s in subtasks(conversation)
    ]
    return "\n".join(lines[-50:]) or "none"


def reopen(conversation: Conversation, problem: str) -> None:
    """A goal whose checks fail must not read as completed."""
    if conversation.plan.goal:
        work = [prompts.brief(problem, LONGEST)]
        conversation.plan.add_task(prompts.PASS_CHECKS, work, again=True)


def replan(conversation: Conversation, caller: Caller, blocked: Subtask) -> None:
    """Have the model plan the rest of the task anew, outside the main context."""
    task, reason = blocked.task, blocked.failure_reason
    assert task
    context = conversation.contexts.no_context(branch_from="main")
    named = {"task": task.description, "subtask": blocked.description, "reason": reason}
    context.user(prompts.REPLAN.format(**{k: prompts.quoted(text) for k, text in named.items()}))
    reply = caller.ask(context, schema=_NEW_PLAN).rpartition("</think>")[2]
    left = [s for s in task.subtasks if s.status not in ("completed", "cancelled", "in_progress")]
    needs: list[Any] = sorted({n for s in left for n in s.depends_on} - {s.id for s in left})
    new: list[Subtask] = []
    # With no usable reply, what was left gets a fresh start.
    for description in _steps_in(reply) or [subtask.description for subtask in left]:
        new.append(Subtask(description, depends_on=new[-1:] or needs))
    conversation.plan.replan(new, task, reason=reason)
    caller.tell("plan", reason, conversation)


def _steps_in(reply: str) -> list[str]:
    with suppress(ValueError, RecursionError, LookupError):
        listed = json.JSONDecoder().raw_decode(reply, reply.index("{"))[0]["subtasks"]
        if isinstance(listed, list):
            steps = (step.strip()[:LONGEST] for step in listed if isinstance(step, str))
            return [step for step in steps if step.strip(".")][:MOST_SUBTASKS]
    return []
