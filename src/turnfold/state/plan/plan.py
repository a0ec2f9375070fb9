"""The plan's methods, as one context uses them."""

import copy
import json
from collections.abc import Callable, Mapping
from typing import Any

from turnfold.errors import InvalidInput
from turnfold.events.log import Log
from turnfold.messages import Json
from turnfold.state.converting import as_text
from turnfold.state.loops import Loops, Watched
from turnfold.state.plan import compact
from turnfold.state.plan.attaching import attached
from turnfold.state.plan.building import Builder
from turnfold.state.plan.describing import describe
from turnfold.state.plan.drafting import described
from turnfold.state.plan.events import Probed
from turnfold.state.plan.guarded import GuardedDict
from turnfold.state.plan.nodes import Goal, Subtask, Subtasks, Task
from turnfold.state.plan.standing import DEFAULT_LEASE, Standing
from turnfold.state.plan.tree import SubtaskNode
from turnfold.state.plan.working import Work

MOST_PROBES = 1_000


class Plan:
    """The conversation's plan. The active subtask is that of the context which it came from."""

    def __init__(self, log: Log, context: str) -> None:
        self._log = log
        self._context = context
        self._work = Work(log, context)
        self._builder = Builder(log, context, self._work)

    @property
    def goal(self) -> Goal | None:
        with self._log.reading():
            link = self._builder.link()
            return attached(Goal, link) if link.goal else None

    @property
    def active(self) -> Subtask | None:
        """The subtask at hand. It stays so once it is marked, until the context moves on."""
        with self._log.reading():
            return self._subtask(self._work.active())

    @property
    def current_task_idx(self) -> int:
        with self._log.reading():
            return Standing(self._log).place(self._context)[0]

    @property
    def current_subtask_idx(self) -> int:
        with self._log.reading():
            return Standing(self._log).place(self._context)[1]

    @property
    def probe_state(self) -> Json:
        with self._log.reading():
            probes = copy.deepcopy(Standing(self._log).probes)
        return GuardedDict(probes, "probe_state", "update_probe_state()")

    def load_or_init(self, goal: str | Goal) -> bool:
        """Resume this goal and return True, or start it in the place of any other."""
        return self._builder.set_goal(goal)

    def add_task(self, description: str | Task, subtasks: Subtasks = ()) -> Task:
        """Add a task. One that the goal already has gains only the subtasks that it lacks."""
        return self._builder.add_task(description, subtasks)

    def replan(self, subtasks: Subtasks | Task, task: Any = None, *, reason: str = "") -> Task:
        """Replace what is left of a task, by default the one at hand, with these subtasks.

        Completed subtasks stay, and so do those that other workers have claimed.
        """
        if isinstance(subtasks, Task | str | int) and isinstance(task, list | tuple):
            subtasks, task = task, subtasks  # replan(task, subtasks) is as natural
        return self._builder.replan(task, subtasks, _reason(reason))

    def mark_subtask_complete(
        self, success: bool = True, reason: str = "", *, subtask: Subtask | str | None = None
    ) -> None:
        """Say how the active subtask went. A second failure blocks it, and its task with it."""
        if isinstance(success, Subtask | str):
            raise InvalidInput("success must be True or False. Name a subtask with subtask=.")
        with self._log.writing():
            self._work.mark(bool(success), _reason(reason), subtask)

    def advance_to_next_subtask(self) -> bool:
        """Move to the next subtask that can start. False means that there is none."""
        with self._log.writing():
            return self._work.advance()

    def ready(self) -> list[Subtask]:
        """The subtasks that can start: free or abandoned, with all that they depend on done."""
        with self._log.reading():
            nodes = list(Standing(self._log).ready(self._context))
            return [attached(Subtask, self._builder.link(node.number)) for node in nodes]

    def claim(
        self,
        worker: str | Subtask | None = None,
        *,
        subtask: Subtask | str | None = None,
        lease: float = DEFAULT_LEASE,
    ) -> Subtask | None:
        """Take the first ready subtask, or the one named. None means that it cannot be had.

        Others may take it over once this context has recorded nothing for `lease` seconds.
        """
        if isinstance(worker, Subtask):
            worker, subtask = None, worker
        with self._log.writing():
            return self._subtask(self._work.claim(worker, subtask, lease))

    def release(self, subtask: Subtask | str | None = None) -> None:
        """Make a claimed, failed or blocked subtask pending again. By default, the active one."""
        with self._log.writing():
            self._work.release(subtask)

    def update_probe_state(self, probes: Mapping[str, Any]) -> None:
        """Record checks of the real world. They merge with earlier ones; None removes one."""
        if not isinstance(probes, Mapping):
            raise InvalidInput(f"Probes must be a dict of names, not {type(probes).__name__}.")
        given = json.loads(as_text(probes, "The probes"))
        for name in given:
            described(name, "A probe's name", 1_000)
        with self._log.writing():
            now = Standing(self._log).probes
            changed = {k: v for k, v in given.items() if json.dumps(v) != json.dumps(now.get(k))}
            if sum(value is not None for value in (now | changed).values()) > MOST_PROBES:
                raise InvalidInput(f"A goal may have {MOST_PROBES:,} probes. Set some to None.")
            if changed:
                self._log.emit(Probed(changed))
            if any(type(v) is type(now.get(name)) is bool for name, v in changed.items()):
                # A check that has flipped shows that the world has changed.
                Loops(self._log, self._context).unblock()

    def get_compact_context(
        self, max_chars: int = 2_000, render: Callable[[Json], str] | None = None
    ) -> str:
        """What the next step needs to know, in at most `max_chars` characters."""
        if type(max_chars) is not int or max_chars < 0:
            raise InvalidInput(f"max_chars must be a whole number from 0, not {max_chars!r}.")
        if render is not None and not callable(render):
            raise InvalidInput("render must be a function from a dict to text.")
        with self._log.reading():
            facts = compact.gather(Standing(self._log), self._context, self._work.active())
            facts["loops"] = compact.loops_of(self._log.view(Watched, self._context))
        return compact.fit(facts, max_chars, render)

    def to_dict(self) -> Json:
        """The whole tree and this context's place in it, as plain data, without the actions."""
        with self._log.reading():
            return describe(Standing(self._log), self._context)

    def _subtask(self, node: SubtaskNode | None) -> Subtask | None:
        return attached(Subtask, self._builder.link(node.number)) if node else None


def _reason(reason: object) -> str:
    return "" if reason is None else as_text(str(reason), "The reason")
