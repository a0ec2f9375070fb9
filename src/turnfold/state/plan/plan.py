"""`conversation.plan`: building a plan, changing it, and working through it."""

# ruff: noqa: SLF001 (a node's link is private to the plan, so that users never see it)

import copy
import json
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from turnfold.errors import InvalidInput, NotFound
from turnfold.events.log import Log
from turnfold.formats.plain import MAX_CHARACTERS
from turnfold.messages import Json
from turnfold.state.conversion import as_text
from turnfold.state.loops import Loops, Watched
from turnfold.state.loops.events import Escalated, Progressed, Restarted
from turnfold.state.plan import compact
from turnfold.state.plan import tree as events
from turnfold.state.plan.drafts import LONGEST_ID, Drafts, as_subtasks, described, find_subtask
from turnfold.state.plan.nodes import (
    Goal,
    GuardedDict,
    Link,
    Node,
    Subtask,
    Subtasks,
    Task,
    as_data,
    listed,
)
from turnfold.state.plan.progress import DEFAULT_LEASE, Progress
from turnfold.state.plan.tree import FINISHED, Hold, Status, SubtaskNode, TaskNode, Tree
from turnfold.text import safe_text, shorten

MOST_PROBES = 1_000
LONGEST_LEASE = 1e10
"""As good as for ever, and unlike infinity it survives an export as JSON."""

TaskName = Task | str | int
"""A task, its description, or its place in the plan from 0."""


class _Claimed(NamedTuple):
    goal: int
    subtask: int
    touched: int
    """The `seq` at which this thread last changed the subtask."""


class _Held(threading.local):
    """This thread's claim, so that workers who share a context each finish their own."""

    claim: _Claimed | None = None


class Plan:
    """The conversation's plan. The active subtask is that of the context which it came from."""

    _is_for_model = False

    def __init__(self, log: Log, context: str) -> None:
        self._log = log
        self._context = context
        self._held = _Held()

    def __copy__(self) -> "Plan":
        """The same plan, without the memory of which thread claimed what."""
        return Plan(self._log, self._context)

    # Reading

    @property
    def goal(self) -> Goal | None:
        with self._log.reading():
            return Goal._at(self._link(0)) if self._tree.goal else None

    @property
    def active(self) -> Subtask | None:
        """The subtask at hand. It stays so once it is marked, until the context moves on."""
        with self._log.reading():
            return Subtask._at(self._link(node.number)) if (node := self._active()) else None

    @property
    def current_task_idx(self) -> int:
        with self._log.reading():
            return self._progress.place(self._context)[0]

    @property
    def current_subtask_idx(self) -> int:
        with self._log.reading():
            return self._progress.place(self._context)[1]

    @property
    def probe_state(self) -> Json:
        with self._log.reading():
            probes = copy.deepcopy(self._progress.probes)
        return GuardedDict(probes, "probe_state", "update_probe_state()")

    def ready(self) -> list[Subtask]:
        """The subtasks that can start: free or abandoned, with all that they depend on done."""
        with self._log.reading():
            return [Subtask._at(self._link(n.number)) for n in self._progress.ready(self._context)]

    def get_compact_context(
        self, max_chars: int = 2_000, render: Callable[[Json], str] | None = None
    ) -> str:
        """What the next step needs to know, in at most `max_chars` characters."""
        if type(max_chars) is not int or max_chars < 0:
            raise InvalidInput(f"max_chars must be a whole number from 0, not {max_chars!r}.")
        if render is not None and not callable(render):
            raise InvalidInput("render must be a function from a dict to text.")
        with self._log.reading():
            facts = compact.gather(self._progress, self._context, self._active())
            facts["loops"] = compact.loops_of(self._log.view(Watched, self._context))
        return compact.fit(facts, max_chars, render)

    def to_dict(self) -> Json:
        """The whole tree and this context's place in it, as plain data, without the actions."""
        with self._log.reading():
            progress, active = self._progress, self._tree.current(self._context)
            return {
                "goal": as_data(progress) if self._tree.goal else None,
                "active": active.id if active else None,
                "ready": [node.id for node in progress.ready(self._context)],
                "current_task_idx": self.current_task_idx,
                "current_subtask_idx": self.current_subtask_idx,
                "probe_state": dict(self.probe_state),
            }

    # Building and changing

    def load_or_init(self, goal: str | Goal) -> bool:
        """Resume this goal and return True, or start it in the place of any other."""
        text = goal_text(goal)
        with self._log.writing():
            resumed = self._progress.goal.split() == text.split()
            if not resumed:
                self._log.emit(events.GoalSet(text))
                self._log.emit(Restarted())
            if isinstance(goal, Goal) and not goal._link:
                self._add_tasks(listed(goal.tasks))
                goal._link = self._link(0)
            return resumed

    def drop_goal(self, reason: str = "") -> None:
        """End the goal, finished or not. Giving it to `load_or_init` again starts it afresh."""
        with self._log.writing():
            if self._tree.goal:
                self._log.emit(events.GoalDropped(_reason(reason)))

    def add_task(
        self,
        description: str | Task,
        subtasks: Subtasks = (),
        *,
        before: TaskName | None = None,
        again: bool = False,
    ) -> Task:
        """Add a task, at the end or before another.

        One that the goal already has stays where it is and gains only the subtasks that it lacks,
        unless it is to be done `again`.
        """
        task = description if isinstance(description, Task) else Task(description)
        text = described(task.description, "A task's description")
        new = as_subtasks(task.subtasks) + as_subtasks(subtasks)
        with self._log.writing():
            following = None if before is None else self._task(before)
            same = None if again else self._tree_with_goal().task_called.get(text)
            number = same.number if same else len(self._tree_with_goal().tasks)
            self._add_subtasks(number, new, "" if same else text)
            if following and not same:
                self._move(self._tree.tasks[number], following)
            self._attach([task], [number])
            # A task from another plan stays attached there.
            return task if task._link == self._link(number) else Task._at(self._link(number))

    def move_task(self, task: TaskName, before: TaskName | None = None) -> None:
        """Put a task before another, or at the end."""
        with self._log.writing():
            self._move(self._task(task), None if before is None else self._task(before))

    def cancel_task(self, task: TaskName | None = None, *, reason: str = "") -> None:
        """Call off what is left of a task, by default the one at hand, and all that needs it."""
        with self._log.writing():
            tree, part, here = self._tree, self._task(task), self._active()
            if (status := tree.status_of(part)) == "completed":
                raise InvalidInput(
                    f"The task {shorten(part.description, 80)!r} is already completed."
                )
            if status == "cancelled":
                return
            self._log.emit(events.Cancelled(part.number, _cut_off(tree, part), _reason(reason)))
            self._log.emit(Progressed(self._context))
            if here and here.status in FINISHED:
                self._held.claim = None
                self._offer("offered", self._untried())

    def replan(self, subtasks: Subtasks, task: TaskName | None = None, *, reason: str = "") -> Task:
        """Replace what is left of a task, by default the one at hand, with these subtasks.

        Completed subtasks stay, and so do those that other workers have claimed.
        """
        new = as_subtasks(subtasks)
        with self._log.writing():
            part, here = self._task(task), self._active()
            dropped = tuple(
                node.number
                for node in self._tree.of(part)
                if node.status != "completed"
                and (
                    node is here or not node.claim or self._progress.can_start(node, self._context)
                )
            )
            drafts = Drafts(self._tree, part.number, new, set(dropped))
            self._log.emit(events.Replanned(part.number, drafts.new, dropped, _reason(reason)))
            self._log.emit(Progressed(self._context))
            if not here or here.dropped or here.status in ("completed", "blocked"):
                self._offer("offered", [*drafts.numbers, *self._untried()])
            self._attach(new, drafts.numbers)
            return Task._at(self._link(part.number))

    def update_probe_state(self, probes: Mapping[str, Any]) -> None:
        """Record checks of the real world. They merge with earlier ones; None removes one."""
        if not isinstance(probes, Mapping):
            raise InvalidInput(f"Probes must be a dict of names, not {type(probes).__name__}.")
        given = json.loads(as_text(probes, "The probes"))
        for name in given:
            described(name, "A probe's name", 1_000)
        with self._log.writing():
            now = self._progress.probes
            changed = {k: v for k, v in given.items() if json.dumps(v) != json.dumps(now.get(k))}
            if sum(value is not None for value in (now | changed).values()) > MOST_PROBES:
                raise InvalidInput(f"A goal may have {MOST_PROBES:,} probes. Set some to None.")
            if changed:
                self._log.emit(events.Probed(changed))
            if any(type(v) is type(now.get(name)) is bool for name, v in changed.items()):
                # A check that has flipped shows that the world has changed.
                Loops(self._log, self._context).unblock()

    # Working through it

    def mark_subtask_complete(
        self, success: bool = True, reason: str = "", *, subtask: Subtask | str | None = None
    ) -> None:
        """Say how the active subtask went. A second failure blocks it, and its task with it."""
        if isinstance(success, Subtask | str):
            raise InvalidInput("success must be True or False. Name a subtask with subtask=.")
        log, context, reason = self._log, self._context, _reason(reason)
        with log.writing():
            node = self._subtask(subtask) or self._to_mark()
            if node and node.status == "cancelled":
                raise InvalidInput(f"Subtask {node.id} was cancelled. Go on with another.")
            if node is None or node.status == ("completed" if success else "blocked"):
                return
            allowed = log.view(Watched, context).watch.allowances.limits().failures
            failed: Status = "blocked" if node.failures + 1 >= allowed else "failed"
            is_held = self._held.claim and node is self._active()
            by = context if self._is_for_model else ""
            log.emit(events.Marked(node.number, "completed" if success else failed, reason, by))
            if is_held:
                self._hold(node)
            if success:
                log.emit(Progressed(context))
            elif failed == "blocked":
                what, why = (safe_text(shorten(text, 200)) for text in (node.description, reason))
                log.emit(Escalated(context, what, node.failures, why))

    def advance_to_next_subtask(self) -> bool:
        """Move to the next subtask that can start. False means that there is none."""
        with self._log.writing():
            node, self._held.claim = self._active(), None
            # A change of plan has already moved the context on, to a subtask not to be missed.
            stays = self._has_not_begun(node, "offered")
            if following := node if stays else self._progress.following(self._context):
                self._start(following, "advanced", "", DEFAULT_LEASE)
            elif node and node.status in ("completed", "blocked"):
                self._log.emit(events.Left(self._context))
            return following is not None

    def claim(
        self,
        worker: str | None = None,
        *,
        subtask: Subtask | str | None = None,
        lease: float = DEFAULT_LEASE,
    ) -> Subtask | None:
        """Take the first ready subtask, or the one named. None means that it cannot be had.

        Others may take it over once this context has recorded nothing for `lease` seconds.
        """
        name = "" if worker is None else described(worker, "A worker's name", LONGEST_ID)
        if isinstance(lease, bool) or not isinstance(lease, int | float) or not lease >= 0:
            raise InvalidInput(f"lease must be a number of seconds, not {lease!r}.")
        with self._log.writing():
            progress = self._progress
            node = self._subtask(subtask) or next(progress.ready(self._context), None)
            if not node or not (progress.can_start(node, self._context) or self._owns(node, name)):
                return None
            self._start(node, "claimed", name, float(min(lease, LONGEST_LEASE)))
            self._hold(node)
            return Subtask._at(self._link(node.number))

    def release(self, subtask: Subtask | str | None = None) -> None:
        """Make a claimed, failed or blocked subtask pending again. By default, the active one."""
        with self._log.writing():
            if not (node := self._subtask(subtask) or self._active()):
                raise InvalidInput("There is no active subtask to release. Name one.")
            if node.status in FINISHED:
                raise InvalidInput(f"Subtask {node.id} is {node.status}. To redo it, use replan().")
            is_own, status = node is self._tree.current(self._context), node.status
            self._log.emit(events.Released(node.number))
            if status == "blocked":
                self._log.emit(Progressed(self._context))
                if is_own or not self._active():
                    self._offer("offered", [node.number])

    # Between users' objects and the tree. From here on, all runs inside a block of the log.

    @property
    def _tree(self) -> Tree:
        return self._log.view(Tree)

    @property
    def _progress(self) -> Progress:
        return Progress(self._log)

    def _tree_with_goal(self) -> Tree:
        if not self._tree.goal:
            raise InvalidInput("There is no goal yet. Call load_or_init(goal) first.")
        return self._tree

    def _link(self, number: int) -> Link:
        return Link(self._log, self._tree.goal, number, self._extend)

    def _attach(self, nodes: Sequence[Node], numbers: Sequence[int]) -> None:
        for node, number in zip(nodes, numbers, strict=True):
            node._link = node._link or self._link(number)

    def _number_of(self, attached: Node) -> int:
        link = cast(Link, attached._link)
        if link.identity != self._link(link.number).identity:
            raise InvalidInput("That belongs to another goal than this plan's. Use plan.goal.")
        return link.number

    def _task(self, name: TaskName | None) -> TaskNode:
        """None stands for the one at hand."""
        if isinstance(name, Task):
            if name._link:
                return self._tree.tasks[self._number_of(name)]
            name = name.description
        tree = self._tree_with_goal()
        if name is None:
            here = self._active()
            if (
                found := tree.tasks[here.task]
                if here
                else self._progress.task_at_hand(self._context)
            ):
                return found
            raise InvalidInput("No task is left to change. Name one, or use add_task().")
        if type(name) is int and 0 <= name < len(tree.order):
            return tree.tasks[tree.order[name]]
        if isinstance(name, str) and name.strip() in tree.task_called:
            return tree.task_called[name.strip()]
        raise NotFound(f"The plan has no task {shorten(str(name), 80)!r}.")

    def _subtask(self, name: Subtask | str | None) -> SubtaskNode | None:
        if isinstance(name, Subtask):
            if not name._link:
                return self._subtask(name.id or name.description)
            if (node := self._tree.subtasks[self._number_of(name)]).dropped:
                raise NotFound(f"Subtask {node.id} was replaced when its task was replanned.")
            return node
        here = self._tree.current(self._context)
        near = here.task if here else None
        return None if name is None else find_subtask(name, near, [self._tree.names])

    # Adding and moving

    def _extend(self, owner: Node, new: list[Any]) -> None:
        """Record what was appended to a goal's tasks, or to a task's subtasks."""
        with self._log.writing():
            number = self._number_of(owner)
            if isinstance(owner, Task):
                self._add_subtasks(number, as_subtasks(new))
            else:
                self._add_tasks(new)

    def _add_tasks(self, tasks: list[Any]) -> None:
        """All or none. If one is refused, none of the caller's objects is left attached."""
        loose = [task for task in tasks if isinstance(task, Task) and not task._link]
        below = [each for task in loose for each in as_subtasks(task.subtasks) if not each._link]
        try:
            for task in tasks:
                self.add_task(task)
        except InvalidInput:
            for node in (*loose, *below):
                node._link = None
            raise

    def _add_subtasks(self, task: int, new: list[Subtask], new_task: str = "") -> None:
        """With `new_task`, a task of that description is added first, if the subtasks are valid."""
        drafts = Drafts(self._tree, task, new)
        if new_task:
            self._log.emit(events.TaskAdded(new_task))
        if drafts.new:
            self._log.emit(events.SubtasksAdded(task, drafts.new))
            if not self._tree.current(self._context):
                pairs = zip(new, drafts.numbers, strict=True)
                under_way = [n for s, n in pairs if s.status == "in_progress" and not s._link]
                how: Hold = "offered" if self._context in self._tree.cursors else "first"
                self._offer(how, under_way + drafts.numbers)
        self._attach(new, drafts.numbers)

    def _move(self, task: TaskNode, before: TaskNode | None) -> None:
        """If that puts other work ahead of the context's own, the context turns to it."""
        if task is before:
            return
        tree, here = self._tree, self._active()
        was = tree.place(here.task) if here else 0
        self._log.emit(events.TaskMoved(task.number, before.number if before else None))
        if here and not (here.claim and here.claim.how == "claimed"):
            passing = tree.order[was : tree.place(here.task)]
            if passing and here.task != task.number:
                passing = [task.number]
            how: Hold = "first" if self._has_not_begun(here, "first") else "offered"
            self._offer(how, (n for number in passing for n in tree.tasks[number].subtasks))

    # The context's place

    def _active(self) -> SubtaskNode | None:
        claim, node = self._held.claim, self._claimed()
        is_held = claim and node and node.touched == claim.touched
        return node if is_held else self._tree.current(self._context)

    def _claimed(self) -> SubtaskNode | None:
        """What this thread claimed, whatever has become of it."""
        claim = self._held.claim
        return (
            self._tree.subtasks[claim.subtask] if claim and claim.goal == self._tree.goal else None
        )

    def _hold(self, node: SubtaskNode) -> None:
        self._held.claim = _Claimed(self._tree.goal, node.number, node.touched)

    def _to_mark(self) -> SubtaskNode | None:
        if (claim := self._held.claim) and (claimed := self._claimed()):
            if claimed.status == "cancelled":
                return claimed
            if claimed.taken_over > claim.touched:
                raise InvalidInput(
                    f"Subtask {claimed.id} was taken over when its lease ran out. "
                    "Use claim() to get another."
                )
        if (node := self._active()) or self._progress.goal_status() in FINISHED:
            return node
        raise InvalidInput(
            "There is no active subtask. Add one with add_task(), or take one with claim()."
        )

    def _untried(self) -> list[int]:
        return [node.number for node in self._progress.ready(self._context) if not node.passed]

    def _has_not_begun(self, node: SubtaskNode | None, how: Hold) -> bool:
        """Whether the context came to this subtask in that way, and has done nothing for it."""
        cursor = self._tree.cursors.get(self._context)
        return bool(
            node and cursor and cursor.how == how and self._progress.status(node) == "pending"
        )

    def _offer(self, how: Hold, numbers: Iterable[int]) -> None:
        """Make the first of these that can start the active subtask."""
        progress = self._progress
        nodes = (progress.tree.subtasks[number] for number in numbers)
        free = (n for n in nodes if not n.dropped and progress.status(n) == "pending")
        if node := next((n for n in free if not any(progress.unmet(n))), None):
            self._held.claim = None
            self._log.emit(events.Started(self._context, node.number, how))

    def _start(self, node: SubtaskNode, how: Hold, worker: str, lease: float) -> None:
        takes_over = node.claim is not None and not self._owns(node, worker)
        self._log.emit(events.Started(self._context, node.number, how, worker, lease, takes_over))

    def _owns(self, node: SubtaskNode, worker: str) -> bool:
        if not (claim := node.claim):
            return self._tree.holder(node) == self._context and node.status in ("pending", "failed")
        if (claim.context, claim.worker) != (self._context, worker):
            return False
        # Many workers may share the main context, so there only a name or a thread proves it.
        named = bool(worker) or self._context != "main" or claim.how != "claimed"
        return named or (self._held.claim is not None and self._held.claim.touched == node.touched)


def _cut_off(tree: Tree, task: TaskNode) -> tuple[int, ...]:
    """What is left of a task, and all that needs that and so could never start without it."""
    needed_by: dict[int, list[int]] = {}
    for node in (node for node in tree.in_order() if node.status not in FINISHED):
        for number in node.depends_on:
            needed_by.setdefault(number, []).append(node.number)
    numbers = [node.number for node in tree.of(task) if node.status not in FINISHED]
    for number in numbers:
        numbers += needed_by.pop(number, [])
    return tuple(dict.fromkeys(numbers))


def goal_text(goal: str | Goal) -> str:
    return described(goal.description if isinstance(goal, Goal) else goal, "A goal", MAX_CHARACTERS)


def _reason(reason: object) -> str:
    return "" if reason is None else as_text(str(reason), "The reason")
