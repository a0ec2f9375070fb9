"""The agent's loop: take a subtask, work on it, check it, and replan when it is blocked.

All that it needs to go on is in the conversation, so starting and resuming are the same thing.
"""

import re
from dataclasses import dataclass

from turnfold import Context, Conversation, Message, Subtask
from turnfold.runtime import planning, wording
from turnfold.runtime.asking import Asker, was_cut_off
from turnfold.runtime.crew import Crew
from turnfold.runtime.limits import Limits
from turnfold.runtime.planning import subtasks_of
from turnfold.runtime.probing import Probes
from turnfold.runtime.toolbox import Toolbox

_GAVE_UP = re.compile(rf"\W*{wording.GAVE_UP}\b")


@dataclass
class Work:
    conversation: Conversation
    asker: Asker
    toolbox: Toolbox
    probes: Probes
    limits: Limits

    def pursue(self, goal: str) -> None:
        """Returns when every subtask is completed, or none can go on."""
        conversation, parallel = self.conversation, self.limits.parallel > 1
        conversation.plan.load_or_init(goal)
        if not subtasks_of(conversation):
            if _replies_since(conversation, goal) != []:
                conversation.user(goal)
            planning.make_plan(conversation, self.asker, goal, parallel=parallel)
        self.asker.tell("plan", "", conversation)
        with Crew(conversation, self.limits.parallel, self.attempt) as crew:
            while True:
                for subtask in subtasks_of(conversation):
                    if subtask.status == "blocked" and self._may_replan(subtask):
                        planning.replan(conversation, self.asker, subtask, parallel=parallel)
                        self.asker.tell("plan", subtask.failure_reason, conversation)
                        break
                else:
                    begun = [s for s in subtasks_of(conversation) if s.status == "in_progress"]
                    crew.take(begun + conversation.plan.ready())
                    if not crew.wait():
                        return

    def attempt(self, subtask: Subtask, context: Context, resumed: bool) -> None:
        """One try at a subtask. A second failure blocks it."""
        self.asker.tell("subtask", f"{subtask.id} {subtask.description}", context)
        instruction = _instruction(subtask)
        replies = _replies_since(context, instruction) if resumed else None
        if replies is None:
            context.user(instruction)
            replies = []
        problem = self._converse(context, replies) or self.probes.problem(subtask)
        answer = "" if problem else replies[-1].content
        if answer:
            self.probes.record_analysis(subtask, answer)
        context.plan.mark_subtask_complete(not problem, problem or answer, subtask=subtask)
        if answer and context is not self.conversation:
            said = {"role": "user", "content": instruction}
            self.conversation.extend([said, {"role": "assistant", "content": answer}])
        self.asker.tell("failed" if problem else "completed", problem or answer, context)

    def _converse(self, context: Context, replies: list[Message]) -> str:
        """Let the model use tools until it answers. Returns what went wrong, if anything did."""
        while not (replies and context.finished):
            calls = context.pending_calls
            verdicts = [context.loops.check(call.name, call.arguments) for call in calls]
            for call in calls:
                self.toolbox.dispatch(context, call, self.asker)
            if verdicts and not any(verdicts):  # it was told of the loop, and went on
                return verdicts[0].reason
            if len(replies) >= self.limits.subtask_steps:
                return wording.TOO_MANY_STEPS.format(steps=self.limits.subtask_steps)
            replies.append(self.asker.ask(context, self.toolbox.schemas_for(context)))
            if len(replies) == 1 or context.messages[-2].is_error:  # else it may only quote code
                self.toolbox.adopt_code(context, replies[-1])
        answer = replies[-1].content.strip()
        if was_cut_off(replies[-1]):
            return wording.CUT_OFF
        if _GAVE_UP.match(answer):
            return wording.brief(answer)
        return "" if answer else wording.NO_REPLY

    def _may_replan(self, subtask: Subtask) -> bool:
        return subtask.task is not None and subtask.task.replans < self.limits.max_replans


def _instruction(subtask: Subtask) -> str:
    return (wording.RETRY if subtask.attempts else wording.SUBTASK).format(
        id=subtask.id,
        subtask=wording.quoted(subtask.description),
        attempt=subtask.attempts,
        reason=wording.quoted(subtask.failure_reason),
        ending=wording.ENDING,
    )


def _replies_since(context: Context, said: str) -> list[Message] | None:
    """The model's replies to the user's latest message, or None if that says something else."""
    replies: list[Message] = []
    for message in reversed(context.messages):
        if message.role == "user":
            return replies[::-1] if message.content == said else None
        if message.role == "assistant":
            replies.append(message)
    return None
