"""The agent's loop: let the model use tools until it answers, check the answer, and try again.

If the model makes a plan, each subtask goes through the same loop, and a closing answer follows.
All that is needed to go on is in the conversation, so starting and resuming are the same thing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from turnfold import Context, Conversation, Message, Subtask, ToolCall
from turnfold.runtime import plans, prompts
from turnfold.runtime.caller import Caller, Stopped
from turnfold.runtime.checks import (
    Checks,
    code_results,
    gave_up,
    is_question,
    last_reply,
    problem_with,
)
from turnfold.runtime.tools import Toolbox, code_in
from turnfold.runtime.workers import Workers

_SUBTASK, _RETRY = (text.partition("{")[0] for text in (prompts.SUBTASK, prompts.RETRY))
"""How these messages begin."""


@dataclass
class Agent:
    conversation: Conversation
    caller: Caller
    toolbox: Toolbox
    checks: Checks
    request: str
    planned: bool = False
    """Whether the plan serves this request. One that an earlier request left is on hold."""

    def answer(self) -> str:
        """The answer to the whole request. Any other ending raises `Stopped`."""
        main, tries_left = self.conversation, self.caller.limits.max_replans
        self._begin()
        while True:
            if self._has_subtasks() or _last_said(main).startswith(_SUBTASK):
                self._work_through_plan()
                main.user(prompts.CLOSE.format(results=plans.results(main), work=self.request))
            problem = self._converse(main, until=self._has_subtasks)
            if self._has_subtasks():
                continue
            if not problem and (problem := self.checks.problem()) and self.planned:
                plans.reopen(main, problem)
            if not problem:
                return self._accept()
            if not tries_left or gave_up(last_reply(_work_so_far(main))):
                raise Stopped("failed", problem)
            tries_left -= 1
            if not self._has_subtasks():
                main.user(prompts.RETRY.format(reason=prompts.quoted(problem), work=self.request))

    def _converse(self, context: Context, until: Callable[[], bool]) -> str:
        """Let the model use tools until it answers. Returns what went wrong, if anything did."""
        steps, most = 0, self.caller.limits.subtask_steps
        while not context.finished:
            calls = context.pending_calls
            verdicts = [context.loops.check(call.name, call.arguments) for call in calls]
            for call in calls:
                self._dispatch(context, call)
            if until():
                return ""
            if verdicts and not any(verdicts):  # it was told of the loop, and went on
                return verdicts[0].reason
            if (steps := steps + 1) > most:
                return prompts.TOO_MANY_STEPS.format(steps=most)
            work = _work_so_far(context)
            code = code_in(self.caller.ask(context, self._tools_for(context)))
            if self._is_meant_to_run(code, context, work):
                self.toolbox.run_as_call(context, code)
        work = _work_so_far(context)
        if is_question(reply := last_reply(work)):
            raise Stopped("needs_input", reply)
        return problem_with(work)

    def _work_through_plan(self) -> None:
        main, limits = self.conversation, self.caller.limits
        with Workers(main, limits.parallel, self._attempt, apart=self.caller.focus) as workers:
            while True:
                for subtask in plans.unfinished(main):
                    if subtask.status == "blocked":
                        if _is_stuck(subtask, limits.max_replans):
                            _give_up_on(subtask)
                        plans.replan(main, self.caller, subtask)
                        break
                else:
                    workers.take(plans.up_next(main))
                    if not workers.wait():
                        break
        if left := plans.unfinished(main):
            _give_up_on(left[0])

    def _attempt(self, subtask: Subtask, context: Context) -> None:
        """One try at a subtask. A second failure blocks it."""
        self.caller.tell("subtask", f"{subtask.id} {subtask.description}", context)
        work = prompts.quoted(subtask.description)
        instruction = prompts.SUBTASK.format(id=subtask.id, work=work)
        if _last_said(context) != instruction:
            context.user(instruction)
        if subtask.attempts > sum(m.role == "user" for m in _work_so_far(context)):
            reason = prompts.quoted(subtask.failure_reason)
            context.user(prompts.RETRY.format(reason=reason, work=work))

        def is_withdrawn() -> bool:
            is_left = subtask in plans.unfinished(self.conversation)
            return not is_left or subtask.status != "in_progress"

        try:
            problem = self._converse(context, until=is_withdrawn)
        except Stopped as stop:
            if stop.status == "needs_input":
                self._report(context, instruction, str(stop))
                context.plan.release(subtask)
                if self.caller.stream and context is not self.conversation:
                    self.caller.tell("text", str(stop), self.conversation)
            raise
        if not is_withdrawn():
            answer = "" if problem else last_reply(_work_so_far(context))
            if not self.caller.focus:  # compact prompts have only what the plan shows of it
                self._report(context, instruction, answer)
            context.plan.mark_subtask_complete(not problem, problem or answer, subtask=subtask)
            self.caller.tell("failed" if problem else "completed", problem or answer, context)

    def _begin(self) -> None:
        """Record the request, unless this run resumes it."""
        main = self.conversation
        said, since = _latest_request(main)
        left = plans.unfinished(main)
        stuck = any(_is_stuck(subtask, self.caller.limits.max_replans) for subtask in left)
        if open_request(main) == self.request and not stuck:
            self.planned = plans.is_for(main, self.request) or any(map(_used_the_plan, since))
            return
        for call in main.pending_calls:
            main.dispatch(call, _not_run)
        if stuck or (plans.is_for(main, self.request) and plans.subtasks(main) and not left):
            main.plan.drop_goal()
        main.user(self.request)
        self.planned = plans.is_for(main, self.request)
        if plans.unfinished(main) and not self.planned:
            main.system(prompts.ON_HOLD)
        elif said == self.request:
            main.system(prompts.ASKED_AGAIN)

    def _dispatch(self, context: Context, call: ToolCall) -> None:
        plan = self.conversation.plan
        if call.name == plans.TOOL and plans.adds_at_the_end(call):
            if plan.goal and not self.planned:  # new work must not tick off an old plan's steps
                plan.drop_goal()
            if not plan.goal:
                plan.load_or_init(plans.goal_for(self.request))
        if _used_the_plan(self.toolbox.dispatch(context, call)):
            self.planned = True
            self.caller.tell("plan", "", context)

    def _tools_for(self, context: Context) -> list[Any]:
        """Until text is about to leave the prompt, recall and search would only distract."""
        main, tools = self.conversation, self.toolbox.schemas
        parallel = self.caller.limits.parallel > 1
        if parallel or self.caller.focus or plans.may_help(main, self.request):
            tools = [plans.tool_schema(main, parallel=parallel), *tools]
        if not self.caller.focus:
            count = context.prompt_count
            last = context.prompt_at(count) if count else context.prompt(tools)
            if last.full_tokens + len(context.messages[-1].text) // 2 <= last.budget // 2:
                return tools
        return [*main.tools(), *tools]

    def _is_meant_to_run(self, code: str, context: Context, work: list[Message]) -> bool:
        """Code in a reply may be an example for the user, or quote what has been run already."""
        if results := [message for message in work if message.tool_results]:
            return work[-1] is results[-1] and results[-1].is_error
        said = _last_said(context)
        if said.startswith(prompts.OWN):
            return said.startswith(_SUBTASK)
        uploads = self.conversation.workspace.to_dict()["files"] if code else []
        return any(upload["name"] in code for upload in uploads)

    def _accept(self) -> str:
        main = self.conversation
        answer = last_reply(work := _work_so_far(main))
        actions = (action for s in plans.subtasks(main) if self.planned for action in s.actions)
        if code_results(work) or any(action.name == "run_python" for action in actions):
            title = prompts.brief(self.request, 80)
            main.workspace.record_analysis(type=title, summary=prompts.brief(answer))
        return answer

    def _report(self, context: Context, instruction: str, reply: str) -> None:
        """What a worker found in a context of its own reaches the main one."""
        if reply and context is not self.conversation:
            said = {"role": "user", "content": instruction}
            self.conversation.extend([said, {"role": "assistant", "content": reply}])

    def _has_subtasks(self) -> bool:
        return self.planned and bool(plans.unfinished(self.conversation))


def open_request(conversation: Conversation) -> str | None:
    """The user's latest request, if its run was cut short."""
    request, since = _latest_request(conversation)
    if not conversation.finished:
        return request
    if is_question(last_reply(since)) or not _last_said(conversation).startswith(_SUBTASK):
        return None
    return None if any(s.status == "blocked" for s in plans.subtasks(conversation)) else request


def _since(context: Context, skipping: str) -> tuple[str | None, list[Message]]:
    """The newest user message that does not start with `skipping`, and what came after it."""
    after: list[Message] = []
    for message in reversed(context.messages):
        if message.role == "user" and not message.content.startswith(skipping):
            return message.content, after[::-1]
        after.append(message)
    return None, after[::-1]


def _latest_request(context: Context) -> tuple[str | None, list[Message]]:
    return _since(context, prompts.OWN)


def _last_said(context: Context) -> str:
    """The request or the instruction at hand."""
    return _since(context, _RETRY)[0] or ""


def _work_so_far(context: Context) -> list[Message]:
    """All the attempts at the request or the instruction at hand."""
    return _since(context, _RETRY)[1]


def _used_the_plan(message: Message) -> bool:
    return any(r.name == plans.TOOL and not r.is_error for r in message.tool_results)


def _is_stuck(subtask: Subtask, max_replans: int) -> bool:
    return subtask.status == "blocked" and (not subtask.task or subtask.task.replans >= max_replans)


def _give_up_on(subtask: Subtask) -> NoReturn:
    what = prompts.quoted(prompts.brief(subtask.description, 100))
    reason = f"Subtask {subtask.id}, {what}, is {subtask.status}. {subtask.failure_reason}"
    raise Stopped("failed", reason.strip())


def _not_run(name: str, arguments: object) -> NoReturn:
    raise InterruptedError(prompts.NOT_RUN)
