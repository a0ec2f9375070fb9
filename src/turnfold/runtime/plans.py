"""The agent's use of the plan. The model makes and changes it through turnfold's own tool.

Subtasks are worked in "main", or with `parallel` or `focus` in contexts of their own.
"""

import contextvars
import itertools
import json
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from turnfold import Context, Conversation, Subtask, ToolCall
from turnfold.runtime import prompts
from turnfold.runtime.assignment import Assignment, json_in
from turnfold.runtime.run import Run, Stopped, name_of
from turnfold.runtime.workbench import KERNEL

PLAN_TOOL = "turnfold_plan"
MOST_SUBTASKS = 10
LONGEST_TEXT = 2_000
LONG_REQUEST_CHARS = 200
LONG_CONVERSATION_MESSAGES = 16
_LEASE = 86_400
"""A slow model is silent for long, and a resumed run does not wait for a lease to end."""
_STEPS = {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": MOST_SUBTASKS}
_NEW_PLAN = {
    "type": "object",
    "properties": {"subtasks": _STEPS},
    "required": ["subtasks"],
    "additionalProperties": False,
}

Converse = Callable[[Context, Callable[[], bool]], str]


class Planner:
    """The plan as one request sees it. One that an earlier request left is on hold."""

    def __init__(self, run: Run, request: str, converse: Converse) -> None:
        self._run, self._request, self._converse = run, request, converse
        self._main, self._plan = run.conversation, run.conversation.plan
        self._serves_request = False

    def start(self) -> bool:
        """A goal that has ended is done again. True if another request's plan is now on hold."""
        has_ended = self._is_for_request() and subtasks(self._main) and not self._left()
        if has_ended or any(map(self._is_stuck, self._left())):
            self._plan.drop_goal()
        self._serves_request = self._is_for_request()
        return bool(self._left()) and not self._serves_request

    def resume(self, so_far: Assignment) -> bool:
        """False if the plan is stuck, so that the request must start afresh."""
        was_used = any(not result.is_error for result in so_far.results_of(PLAN_TOOL))
        self._serves_request = was_used or self._is_for_request()
        return not any(map(self._is_stuck, self._left()))

    def has_work(self) -> bool:
        return self._serves_request and bool(self._left())

    def has_used(self, tool: str) -> bool:
        actions = (action for s in subtasks(self._main) for action in s.actions)
        return self._serves_request and any(action.name == tool for action in actions)

    def tools(self) -> list[Any]:
        """Offered it sooner, a small model plans what one call would do, and never does it."""
        parallel, request = self._run.parallel > 1, self._request
        is_asked_for = parallel or self._run.focus or self._plan.goal or "plan" in request.lower()
        is_long = len(self._main.messages) > LONG_CONVERSATION_MESSAGES
        if not (is_asked_for or is_long or len(request) > LONG_REQUEST_CHARS):
            return []
        schema = next(s for s in self._main.tools(plan=True) if s["function"]["name"] == PLAN_TOOL)
        function = schema["function"]
        function["description"] = prompts.PLAN_TOOL + (prompts.AT_ONCE if parallel else "")
        # The goal is the user's request, and the runtime says what is done.
        fields = function["parameters"]["properties"]
        del fields["goal"], fields["subtask"]
        actions = fields["action"]["enum"]
        fields["action"]["enum"] = [a for a in actions if a not in ("done", "failed")]
        return [schema]

    def dispatch(self, context: Context, call: ToolCall) -> None:
        if _adds_at_the_end(call):
            # New work must not tick off an old plan's steps.
            if self._plan.goal and not self._serves_request:
                self._plan.drop_goal()
            if not self._plan.goal:
                self._plan.load_or_init(_as_goal(self._request))
        if not self._run.dispatch(context, call, {}).is_error:
            self._serves_request = True
            self._run.tell("plan", "", context)

    def reopen(self, problem: str) -> None:
        """A goal whose checks fail must not read as completed."""
        if self._serves_request and self._plan.goal:
            work = [prompts.brief(problem, LONGEST_TEXT)]
            self._plan.add_task(prompts.PASS_CHECKS, work, again=True)

    def work_through(self) -> None:
        """Do every subtask, and then ask for the closing answer."""
        while left := self._left():
            blocked = next((s for s in left if s.status == "blocked"), None)
            if blocked and not self._is_stuck(blocked):
                self._replan(blocked)
            elif blocked or not (ready := self._up_next()):
                s = blocked or left[0]
                what = prompts.quoted(prompts.brief(s.description, 100))
                reason = f"Subtask {s.id}, {what}, is {s.status}. {s.failure_reason}"
                raise Stopped("failed", reason.strip())
            elif self._run.parallel == 1:
                self._work_on(ready[0])
            else:
                _at_once(self._work_on, deque(ready), self._run.parallel)
        # The steps that found the results may have left the prompt.
        results = "\n".join(
            f"{s.id} {prompts.quoted(prompts.brief(s.outcome or s.status, 1_000))}"
            for s in subtasks(self._main)[-50:]
        )
        self._main.user(prompts.CLOSE.format(results=results or "none", work=self._request))

    def _work_on(self, subtask: Subtask) -> None:
        """Try until it is done, withdrawn, or blocked by a second failure."""
        context = None
        while subtask in self._up_next():
            context = context or self._context_for(subtask)
            if not context.plan.claim(name_of(context), subtask=subtask, lease=_LEASE):
                context.plan.release(subtask)
                context.plan.claim(name_of(context), subtask=subtask, lease=_LEASE)
            self._attempt(subtask, context)

    def _attempt(self, subtask: Subtask, context: Context) -> None:
        run, work = self._run, prompts.quoted(subtask.description)
        run.tell("subtask", f"{subtask.id} {subtask.description}", context)
        instruction = prompts.SUBTASK.format(id=subtask.id, work=work)
        if Assignment(context).asked != instruction:
            context.user(instruction)
        if subtask.attempts > sum(m.role == "user" for m in Assignment(context).steps):
            reason = prompts.quoted(subtask.failure_reason)
            context.user(prompts.RETRY.format(reason=reason, work=work))

        def is_withdrawn() -> bool:
            return subtask not in self._left() or subtask.status != "in_progress"

        def report(reply: str) -> None:
            """What is found in a context of its own reaches the main one."""
            if reply and context is not self._main:
                said = {"role": "user", "content": instruction}
                self._main.extend([said, {"role": "assistant", "content": reply}])

        try:
            problem = self._converse(context, is_withdrawn)
        except Stopped as stop:
            if stop.status == "needs_input":
                report(str(stop))
                context.plan.release(subtask)
                if run.stream and context is not self._main:
                    run.tell("text", str(stop), self._main)
            raise
        if not is_withdrawn():
            outcome = problem or Assignment(context).reply
            if not problem and not run.focus:  # compact prompts have what the plan shows of it
                report(outcome)
            context.plan.mark_subtask_complete(not problem, outcome, subtask=subtask)
            run.tell("failed" if problem else "completed", outcome, context)

    def _context_for(self, subtask: Subtask) -> Context:
        """The one that it was cut off in, if any, however many workers that run had."""
        contexts = self._main.contexts
        known = set(contexts.get_context_names())
        if subtask.worker in known:
            return contexts.get_context(subtask.worker)
        if self._run.parallel == 1 and not self._run.focus:
            return self._main
        first = f"subtask_{subtask.id}"
        names = itertools.chain([first], (f"{first}_{n}" for n in itertools.count(2)))
        return contexts.get_context(next(n for n in names if n not in known), branch_from="main")

    def _replan(self, blocked: Subtask) -> None:
        """Have the model plan the rest of the task anew, outside the main context."""
        task, reason = blocked.task, blocked.failure_reason
        assert task
        context = self._main.contexts.no_context(branch_from="main")
        named = {"task": task.description, "subtask": blocked.description, "reason": reason}
        context.user(prompts.REPLAN.format(**{k: prompts.quoted(v) for k, v in named.items()}))
        reply = self._run.ask(context, schema=_NEW_PLAN).rpartition("</think>")[2]
        left = [s for s in self._left() if s.task == task and s.status != "in_progress"]
        needs: list[Any] = sorted({n for s in left for n in s.depends_on} - {s.id for s in left})
        new: list[Subtask] = []
        # With no usable reply, what was left gets a fresh start.
        for description in _steps_in(reply) or [subtask.description for subtask in left]:
            new.append(Subtask(description, depends_on=new[-1:] or needs))
        self._plan.replan(new, task, reason=reason)
        self._run.tell("plan", reason, self._main)

    def _left(self) -> list[Subtask]:
        return [s for s in subtasks(self._main) if s.status not in ("completed", "cancelled")]

    def _up_next(self) -> list[Subtask]:
        """Those that are under way or can start, of the first task that has any."""
        ready = set(self._plan.ready())
        able = [s for s in self._left() if s.status == "in_progress" or s in ready]
        return sorted((s for s in able if s.task == able[0].task), key=lambda s: s in ready)

    def _is_stuck(self, subtask: Subtask) -> bool:
        task = subtask.task
        return subtask.status == "blocked" and (not task or task.replans >= self._run.max_replans)

    def _is_for_request(self) -> bool:
        goal, asked = self._plan.goal, _as_goal(self._request).split()
        return goal is not None and _as_goal(goal.description).split() == asked


def subtasks(conversation: Conversation) -> list[Subtask]:
    goal = conversation.plan.goal
    return [subtask for task in (goal.tasks if goal else []) for subtask in task.subtasks]


def _at_once(work: Callable[[Subtask], None], waiting: deque[Subtask], workers: int) -> None:
    """After an error, those under way go as far as they can. Ctrl-C waits for none."""
    errors: list[BaseException] = []

    def worker(kernel: int) -> None:
        KERNEL.set(kernel)
        while not errors:
            try:
                subtask = waiting.popleft()
            except IndexError:
                return
            try:
                work(subtask)
            except BaseException as error:
                errors.append(error)

    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=(worker, n), daemon=True)
        for n in range(min(workers, len(waiting)))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive() and all(isinstance(error, Exception) for error in errors):
            thread.join(0.2)  # on Windows, Ctrl-C cannot end a wait that has no time limit
    if errors:
        raise errors[0]


def _as_goal(request: str) -> str:
    return request if len(request) <= LONGEST_TEXT else prompts.brief(request, LONGEST_TEXT)


def _adds_at_the_end(call: ToolCall) -> bool:
    with suppress(ValueError, RecursionError, AttributeError):
        arguments = json.loads(call.arguments)
        return bool(arguments.get("action") == "add" and not arguments.get("before"))
    return False


def _steps_in(reply: str) -> list[str]:
    with suppress(ValueError, RecursionError, LookupError):
        if isinstance(listed := json_in(reply)["subtasks"], list):
            steps = (step.strip()[:LONGEST_TEXT] for step in listed if isinstance(step, str))
            return [step for step in steps if step.strip(".")][:MOST_SUBTASKS]
    return []
