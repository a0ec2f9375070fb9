"""Checking a subtask against the real state, since a model's word is not enough."""

from collections.abc import Callable, Mapping

from turnfold import Conversation, Subtask
from turnfold.runtime import wording
from turnfold.runtime.planning import promised_files, subtasks_of
from turnfold.runtime.sandbox import Sandbox
from turnfold.runtime.workbench import has


class Probes:
    def __init__(
        self,
        conversation: Conversation,
        sandbox: Sandbox | None,
        checks: Mapping[str, Callable[[], object]],
    ) -> None:
        self._conversation = conversation
        self._sandbox = sandbox
        self._checks = checks

    def problem(self, subtask: Subtask) -> str:
        """Why the subtask is not done, if it is not. The last must also pass the goal's checks."""
        runs = [action for action in subtask.actions if action.name == "run_python"]
        if runs and runs[-1].error:
            last_line = runs[-1].error.strip().rpartition("\n")[2]
            return wording.CODE_FAILED.format(error=wording.brief(last_line))
        files = {}
        if self._sandbox is not None:
            files = {f"{path} exists": has(self._sandbox, path) for path in promised_files(subtask)}
        own, whole = self._failed(files), self.goal_problem()
        others = (s for s in subtasks_of(self._conversation) if s != subtask)
        return own or (whole if whole and all(s.status == "completed" for s in others) else "")

    def goal_problem(self) -> str:
        return self._failed({name: _outcome(check) for name, check in self._checks.items()})

    def record_analysis(self, subtask: Subtask, answer: str) -> None:
        if any(action.name == "run_python" for action in subtask.actions):
            self._conversation.workspace.record_analysis(
                type=wording.brief(subtask.description, 80), summary=wording.brief(answer)
            )

    def _failed(self, results: Mapping[str, bool | str]) -> str:
        self._conversation.plan.update_probe_state(results)
        names = [n if r is False else f"{n} ({r})" for n, r in results.items() if r is not True]
        return wording.CHECKS_FAILED.format(names="; ".join(names)) if names else ""


def _outcome(check: Callable[[], object]) -> bool | str:
    try:
        return bool(check())
    except Exception as error:
        return wording.brief(f"{type(error).__name__}: {error}")
