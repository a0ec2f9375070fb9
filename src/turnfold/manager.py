"""`ContextManager`: a conversation's state as one flat class. It only delegates."""

import functools
import re
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from turnfold.conversation import transfer
from turnfold.conversation.conversation import Conversation, open
from turnfold.messages import Json
from turnfold.state.conversion import fingerprint
from turnfold.state.loops import Loops, Verdict
from turnfold.state.plan import Goal, Plan, Subtask
from turnfold.state.plan.nodes import GuardedDict, GuardedList, refuse
from turnfold.state.plan.plan import goal_text
from turnfold.state.values import Values
from turnfold.state.workspace import Workspace
from turnfold.store.database import MEMORY, Location, connect

P = ParamSpec("P")
R = TypeVar("R")

_REMEDIES = {
    "goal": "load_or_init()",
    "current_task_idx": "advance_to_next_subtask() or claim()",
    "current_subtask_idx": "advance_to_next_subtask() or claim()",
    "probe_state": "update_probe_state()",
    "loop_counts": "record_action()",
    "blocked_actions": "record_action() or unblock()",
}


def _flat(
    part: str, method: Callable[Concatenate[Any, P], R]
) -> Callable[Concatenate["ContextManager", P], R]:
    @functools.wraps(method)
    def delegate(self: "ContextManager", /, *args: P.args, **options: P.kwargs) -> R:
        return method(getattr(self.conversation, part), *args, **options)

    return delegate


class ContextManager:
    """Plan, loops, values and workspace, without a conversation loop.

    It lives in memory until it has a name. `load_or_init` derives one from the goal.
    """

    def __init__(self, name: str | None = None, store: Location = None) -> None:
        self._store = store
        self._named = name is not None
        self._placed = self._named
        self._conversation = open(store=MEMORY) if name is None else open(name, store=store)

    @property
    def conversation(self) -> Conversation:
        """What lies behind it. Without a given name, `load_or_init` puts another in its place."""
        return self._conversation

    @property
    def state(self) -> "State":
        return State(self)

    @property
    def active(self) -> Subtask | None:
        return self.conversation.plan.active

    @property
    def verdict(self) -> Verdict:
        return self.conversation.loops.verdict

    def load_or_init(self, goal: str | Goal) -> bool:
        """Resume this goal and return True, or start it."""
        old, name = self.conversation, _name_for(goal_text(goal))
        if self._named or old.name == name:
            return old.plan.load_or_init(goal)
        if not connect(self._store).in_memory:
            transfer.check_storable(old)
        new = open(name, store=self._store)
        resumed = transfer.move_to_goal(old, new, goal, with_work=not self._placed)
        self._conversation, self._placed = new, True
        return resumed

    add_task = _flat("plan", Plan.add_task)
    move_task = _flat("plan", Plan.move_task)
    cancel_task = _flat("plan", Plan.cancel_task)
    drop_goal = _flat("plan", Plan.drop_goal)
    replan = _flat("plan", Plan.replan)
    mark_subtask_complete = _flat("plan", Plan.mark_subtask_complete)
    advance_to_next_subtask = _flat("plan", Plan.advance_to_next_subtask)
    ready = _flat("plan", Plan.ready)
    claim = _flat("plan", Plan.claim)
    release = _flat("plan", Plan.release)
    update_probe_state = _flat("plan", Plan.update_probe_state)
    get_compact_context = _flat("plan", Plan.get_compact_context)

    record_action = _flat("loops", Loops.record_action)
    check = _flat("loops", Loops.check)
    unblock = _flat("loops", Loops.unblock)
    configure = _flat("loops", Loops.configure)
    get_loop_summary = _flat("loops", Loops.get_loop_summary)

    add = _flat("values", Values.add)
    set = _flat("values", Values.set)
    update = _flat("values", Values.update)
    remove = _flat("values", Values.remove)
    get = _flat("values", Values.get)
    get_history = _flat("values", Values.get_history)
    get_timed_history = _flat("values", Values.get_timed_history)
    keys = _flat("values", Values.keys)
    limit_history = _flat("values", Values.limit_history)
    show_in_brief = _flat("values", Values.show_in_brief)
    hide_from_brief = _flat("values", Values.hide_from_brief)

    update_uploaded_files = _flat("workspace", Workspace.update_uploaded_files)
    add_generated_artifact = _flat("workspace", Workspace.add_generated_artifact)
    record_analysis = _flat("workspace", Workspace.record_analysis)
    add_database_connection = _flat("workspace", Workspace.add_database_connection)
    add_api_credential = _flat("workspace", Workspace.add_api_credential)
    record_model_training = _flat("workspace", Workspace.record_model_training)
    update_sandbox = _flat("workspace", Workspace.update_sandbox)
    follow = _flat("workspace", Workspace.follow)
    generate_system_context = _flat("workspace", Workspace.generate_system_context)
    generate_error_recovery_context = _flat("workspace", Workspace.generate_error_recovery_context)
    add_section = _flat("workspace", Workspace.add_section)
    add_recovery_rule = _flat("workspace", Workspace.add_recovery_rule)
    get_summary = _flat("workspace", Workspace.get_summary)
    reset = _flat("workspace", Workspace.reset)

    def __repr__(self) -> str:
        return f"<ContextManager {repr(self.conversation.name) if self._placed else 'in memory'}>"


class State:
    """Where things stand, read afresh each time."""

    _owner: ContextManager

    def __init__(self, owner: ContextManager) -> None:
        object.__setattr__(self, "_owner", owner)

    @property
    def goal(self) -> Goal | None:
        return self._owner.conversation.plan.goal

    @property
    def current_task_idx(self) -> int:
        return self._owner.conversation.plan.current_task_idx

    @property
    def current_subtask_idx(self) -> int:
        return self._owner.conversation.plan.current_subtask_idx

    @property
    def probe_state(self) -> Json:
        return self._owner.conversation.plan.probe_state

    @property
    def loop_counts(self) -> dict[str, int]:
        counts = self._owner.get_loop_summary()["loop_counts"]
        return GuardedDict(counts, "state.loop_counts", _REMEDIES["loop_counts"])

    @property
    def blocked_actions(self) -> list[str]:
        actions = (block["action"] for block in self._owner.get_loop_summary()["blocked_actions"])
        return GuardedList(actions, "state.blocked_actions", _REMEDIES["blocked_actions"])

    def __setattr__(self, name: str, value: object) -> None:
        refuse(f"state.{name}", _REMEDIES.get(name, "set(key, value) for data of your own"))

    def __repr__(self) -> str:
        return f"State({', '.join(f'{name}={getattr(self, name)!r}' for name in _REMEDIES)})"


def _name_for(goal: str) -> str:
    """Readable, and different for goals that differ anywhere but in their spacing."""
    words = "-".join(re.findall(r"[^\W_]+", goal[:400].lower()))[:40].strip("-")
    return f"{words or 'goal'}-{fingerprint(*goal.split())[:8]}"
