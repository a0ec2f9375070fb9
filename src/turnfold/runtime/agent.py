"""The agent's loop: let the model use tools until it answers, check the answer, and try again.

If the model makes a plan, each subtask goes through the same loop, and a closing answer follows.
All that is needed to go on is in the conversation, so starting and resuming are the same thing.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from turnfold import Context, Conversation
from turnfold.runtime import prompts
from turnfold.runtime.assignment import Assignment, is_question
from turnfold.runtime.errors import CodeError, SandboxError
from turnfold.runtime.plans import PLAN_TOOL, Planner, subtasks
from turnfold.runtime.run import Run, Stopped
from turnfold.runtime.tools import Tool

_MOST_DOUBTS = 2
"""Some questions about an upload, such as what its columns are, need no code."""


@dataclass
class Agent:
    run: Run
    request: str
    tools: Mapping[str, Tool]
    probes: Mapping[str, Callable[[], object]]
    writes_blocks: bool
    """Whether the model has been told to write its code out, and not to call the sandbox."""
    instruction: str
    """What else it should know before a new request, if anything."""

    def __post_init__(self) -> None:
        self.main = self.run.conversation
        self.planner = Planner(self.run, self.request, self._converse)

    def answer(self) -> str:
        """The answer to the whole request. Any other ending raises `Stopped`."""
        main, planner, tries_left = self.main, self.planner, self.run.max_replans
        self._begin()
        while True:
            if planner.has_work() or Assignment(main).is_subtask:
                planner.work_through()
            problem = self._converse(main, planner.has_work)
            if planner.has_work():
                continue
            if not problem and self._is_a_guess():
                main.user(prompts.LOOK_FIRST)
                continue
            if not problem and (problem := self._failed_checks()):
                planner.reopen(problem)
            if not problem:
                return self._accept()
            if not tries_left or Assignment(main).gave_up:
                raise Stopped("failed", problem)
            tries_left -= 1
            if not planner.has_work():
                main.user(prompts.RETRY.format(reason=prompts.quoted(problem), work=self.request))

    def _converse(self, context: Context, until: Callable[[], bool]) -> str:
        """Let the model use tools until it answers. Returns what went wrong, if anything did."""
        steps = 0
        while not context.finished:
            calls = context.pending_calls
            verdicts = [context.loops.check(call.name, call.arguments) for call in calls]
            for call in calls:
                if call.name == PLAN_TOOL:
                    self.planner.dispatch(context, call)
                else:
                    self.run.dispatch(context, call, self.tools)
            if until():
                return ""
            if verdicts and not any(verdicts):  # it was told of the loop, and went on
                return verdicts[0].reason
            if (steps := steps + 1) > self.run.subtask_steps:
                return prompts.TOO_MANY_STEPS.format(steps=self.run.subtask_steps)
            self.run.ask(context, self._tools_for(context))
            if context.finished and (written := self._written_call(Assignment(context))):
                context.assistant(tool_calls=[written])
        assignment = Assignment(context)
        if is_question(assignment.reply):
            raise Stopped("needs_input", assignment.reply)
        return assignment.problem()

    def _begin(self) -> None:
        """Record the request, unless this run resumes it."""
        main, latest = self.main, Assignment(self.main, whole=True)
        if open_request(main) == self.request and self.planner.resume(latest):
            return
        for call in main.pending_calls:
            main.dispatch(call, _not_run)
        if self.instruction:
            main.system(self.instruction)
        main.user(self.request)
        if self.planner.start():
            main.system(prompts.ON_HOLD)
        elif latest.asked == self.request:
            main.system(prompts.ASKED_AGAIN)

    def _tools_for(self, context: Context) -> list[Any]:
        """Until text is about to leave the prompt, recall and search would only distract."""
        planning = self.planner.tools()
        offered = [*planning, *(tool.schema for tool in self.tools.values())]
        if not self.run.focus:
            fewest = [] if self.writes_blocks and not planning else offered
            count = context.prompt_count
            last = context.prompt_at(count) if count else context.prompt(fewest)
            if last.full_tokens + len(context.messages[-1].text) // 2 <= last.budget // 2:
                return fewest
        return [*self.main.tools(), *offered]

    def _written_call(self, assignment: Assignment) -> dict[str, Any] | None:
        """Code in a reply may also be an example for the user, or quote what has been run."""
        call = assignment.written_call()
        if not call or call["name"] not in self.tools or assignment.is_quoted(call):
            return None
        if self.writes_blocks:
            is_meant = True
        elif results := [message for message in assignment.steps if message.tool_results]:
            is_meant = results[-1].is_error
        elif assignment.asked.startswith(prompts.OWN):
            is_meant = assignment.is_subtask
        else:
            is_meant = self._names_an_upload(str(call["arguments"]))
        return call if is_meant else None

    def _is_a_guess(self) -> bool:
        """Whether a small model tells of an upload, though no code has shown it anything."""
        assignment = Assignment(self.main, whole=True)
        results = [message.content for message in assignment.steps if message.tool_results]
        has_seen = any(result != prompts.NO_OUTPUT for result in results)
        may_insist = sum(message.role == "user" for message in assignment.steps) >= _MOST_DOUBTS
        is_doubted = self.writes_blocks and not has_seen and not may_insist
        return is_doubted and self._names_an_upload(self.request)

    def _names_an_upload(self, text: str) -> bool:
        return any(upload["name"] in text for upload in self.main.workspace.to_dict()["files"])

    def _failed_checks(self) -> str:
        """Run them all, show the results in the plan, and say which failed."""
        faults = {name: _fault(probe) for name, probe in self.probes.items()}
        self.main.plan.update_probe_state({name: f is None for name, f in faults.items()})
        failed = [f"{name} ({f})" if f else name for name, f in faults.items() if f is not None]
        return prompts.CHECKS_FAILED.format(names="; ".join(failed)) if failed else ""

    def _accept(self) -> str:
        assignment = Assignment(self.main)
        if assignment.results_of("run_python") or self.planner.has_used("run_python"):
            record_analysis(self.main, self.request, assignment.reply)
        return assignment.reply


def open_request(conversation: Conversation) -> str:
    """The user's latest request if its run was cut short, and else nothing."""
    latest = Assignment(conversation, whole=True)
    if not conversation.finished:
        return latest.asked
    if is_question(latest.reply) or not Assignment(conversation).is_subtask:
        return ""
    return "" if any(s.status == "blocked" for s in subtasks(conversation)) else latest.asked


def record_analysis(conversation: Conversation, request: str, result: str) -> None:
    title = prompts.brief(request, 80)
    conversation.workspace.record_analysis(type=title, summary=prompts.brief(result))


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


def _not_run(name: str, arguments: object) -> NoReturn:
    raise InterruptedError(prompts.NOT_RUN)
