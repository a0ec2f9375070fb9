"""The plan's events, and the tree that they add up to.

Tasks and subtasks go by their number: from 0, in the order in which they were added to the goal.
A task keeps its number when it is moved. The tree grows with the plan, never with the steps taken.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import ClassVar, Literal, get_args

from msgspec import Struct

from turnfold.events.log import Event, Log, Record, View
from turnfold.messages import Json

Status = Literal["pending", "in_progress", "completed", "failed", "blocked", "cancelled"]
FINISHED: tuple[Status, ...] = ("completed", "cancelled")
UNFINISHED: tuple[Status, ...] = ("pending", "in_progress", "failed", "blocked")


class GoalSet(Event, frozen=True, tag="plan.goal_set"):
    description: str
    context: str = ""
    """The context whose model set it, if one did."""


class GoalDropped(Event, frozen=True, tag="plan.goal_dropped"):
    reason: str = ""
    taken_back: bool = False
    """Whether the turn that set it was taken back, so that no model may hear of it again."""


class TaskAdded(Event, frozen=True, tag="plan.task_added"):
    description: str


class TaskMoved(Event, frozen=True, tag="plan.task_moved"):
    """Without `before`, it goes to the end."""

    task: int
    before: int | None = None


class Cancelled(Event, frozen=True, tag="plan.cancelled"):
    """`subtasks` are those left of the task, and those of other tasks that needed them."""

    task: int
    subtasks: tuple[int, ...]
    reason: str = ""


class Draft(Struct, frozen=True, omit_defaults=True):
    id: str
    description: str
    depends_on: tuple[int, ...] = ()
    status: Status = "pending"


class SubtasksAdded(Event, frozen=True, tag="plan.subtasks_added"):
    task: int
    subtasks: tuple[Draft, ...]


class Replanned(Event, frozen=True, tag="plan.replanned"):
    """Whatever depended on a dropped subtask now depends on all the new ones."""

    task: int
    subtasks: tuple[Draft, ...]
    dropped: tuple[int, ...]
    reason: str = ""


Hold = Literal["first", "offered", "advanced", "claimed"]
"""How a context came to a subtask. One that is only "first" in the plan, or "offered" after a
change, is free for others to claim until the context calls a tool."""


class Started(Event, frozen=True, tag="plan.started"):
    context: str
    subtask: int
    how: Hold
    worker: str = ""
    lease: float = 0.0
    takes_over: bool = False


class Left(Event, frozen=True, tag="plan.left"):
    """The context is through with its subtask, and has no other to go to."""

    context: str


class Marked(Event, frozen=True, tag="plan.marked"):
    subtask: int
    status: Status
    reason: str = ""
    context: str = ""
    """The context whose model made the mark, if one did."""


class Unmarked(Event, frozen=True, tag="plan.unmarked"):
    """The latest mark of this context's model is undone, since its turn was taken back."""

    context: str


class Released(Event, frozen=True, tag="plan.released"):
    subtask: int


class Probed(Event, frozen=True, tag="plan.probed"):
    """A value of None removes its probe."""

    values: Json


class Stint(Struct, array_like=True):
    """A stretch of one context's log that was spent on a subtask. `upto` is 0 while it lasts."""

    context: str
    after: int
    upto: int = 0


class Claim(Struct, array_like=True):
    context: str
    worker: str
    lease: float
    time: int
    how: Hold


class SubtaskNode(Struct, omit_defaults=True):
    """`failure` and `outcome` are the `seq` of the events that hold those texts."""

    number: int
    task: int
    id: str
    description: str
    depends_on: list[int] = []
    status: Status = "pending"
    attempts: int = 0
    failures: int = 0
    failure: int = 0
    outcome: int = 0
    dropped: bool = False
    passed: bool = False
    """Whether a context moved past it unfinished, so that advancing does not come round again."""
    claim: Claim | None = None
    touched: int = 0
    taken_over: int = 0
    stints: list[Stint] = []

    @property
    def worker(self) -> str:
        return (self.claim.worker or self.claim.context) if self.claim else ""


BY_ID = -1
Names = dict[tuple[str, int | None], list[SubtaskNode]]
"""Subtasks by their id and `BY_ID`, and by their description and their task, or None for any."""


def add_names(names: Names, nodes: Iterable[SubtaskNode]) -> Names:
    for node in nodes:
        for key in ((node.id, BY_ID), (node.description, node.task), (node.description, None)):
            names.setdefault(key, []).append(node)
    return names


class TaskNode(Struct, omit_defaults=True):
    number: int
    description: str
    subtasks: list[int] = []
    added: int = 0
    """How many subtasks it has ever had, which numbers the next one's id."""
    replans: int = 0
    failure: int = 0
    cancelled: bool = False
    """Whether work was called off in it, and none has been added since."""


class Cursor(Struct, array_like=True):
    """A context's subtask. Once `left`, it only says where the context last was."""

    subtask: int
    since: int
    how: Hold
    left: bool = False


class Mark(Struct, array_like=True):
    """A model's mark, with what it takes to undo it."""

    seq: int
    subtask: int
    earlier_failure: int
    was_active: bool


class Tree(View, dict=True):
    version: ClassVar[int] = 4

    goal: int = 0
    """The `seq` of the event that set it, or 0 while there is none."""
    origin: tuple[int, str] | None = None
    """If a model set the last goal: when, and in which context."""
    given_up: tuple[int, int] | None = None
    """While there is no goal, the events that set and dropped the last, if it was unfinished."""
    tasks: list[TaskNode] = []
    order: list[int] = []
    """The tasks' numbers, in the order in which they are to be done."""
    extended: int = 0
    """The newest event that added work."""
    subtasks: list[SubtaskNode] = []
    cursors: dict[str, Cursor] = {}
    probes: dict[str, int] = {}
    changed: int = 0
    """The newest change that every context should hear of."""
    moved: dict[str, int] = {}
    """The newest change to each context's own place."""
    marked: int = 0
    """The newest outcome, which is news to the contexts that have no subtask."""
    marks: dict[str, list[Mark]] = {}
    retracted: int = 0
    """The newest event that undid what a model had done."""

    def __post_init__(self) -> None:
        """Index the plan, so that a change to a large one costs no more than to a small one."""
        self.task_called = {task.description: task for task in self.tasks}
        self.names = add_names({}, self.subtasks)
        self.ranks: dict[int, int | Fraction] = {n: place for place, n in enumerate(self.order)}
        """They rise along `order`, and unlike places they stay when another task moves."""
        self._by_status: dict[Status, list[int]] = {status: [] for status in get_args(Status)}
        self._unsorted = set(self.order)

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("plan", "")]

    def apply(self, record: Record, log: Log) -> None:
        event, seq = record.event, record.seq
        match event:
            case GoalSet():
                self._clear()
                self.goal, self.given_up = seq, None
                self.origin = (seq, event.context) if event.context else None
            case GoalDropped(taken_back=True):
                self._clear()
                self.origin, self.given_up, self.retracted = None, None, seq
            case GoalDropped():
                finished = self.tasks and all(n.status in FINISHED for n in self.in_order())
                self.given_up = None if finished else (self.goal, seq)
                self._clear()
            case TaskAdded():
                task = TaskNode(len(self.tasks), event.description)
                self.task_called[task.description] = task
                self.tasks.append(task)
                self._unsorted.add(task.number)
                self._insert(task.number, len(self.order))
            case TaskMoved(before=before):
                self._unsort(event.task)
                del self.order[self.place(event.task)]
                self._insert(event.task, len(self.order) if before is None else self.place(before))
            case SubtasksAdded():
                self._add(self.tasks[event.task], event.subtasks)
                self.extended = seq
            case Cancelled():
                self._cancel(event, seq)
            case Replanned():
                self._replan(event, seq)
            case Probed():
                for name, value in event.values.items():
                    self.probes[name] = seq
                    if value is None:
                        del self.probes[name]
            case Started():
                self._start(event, record)
            case Left():
                self._leave(event.context, seq)
            case Marked():
                self._mark(event, seq)
            case Unmarked():
                self._unmark(event.context, record)
            case Released():
                node = self.subtasks[event.subtask]
                self._vacate(node, seq)
                node.status, node.failures, node.passed = "pending", 0, False
        if not isinstance(event, Started | Left | Marked | Released):
            self.changed = seq

    def current(self, context: str) -> SubtaskNode | None:
        cursor = self.cursors.get(context)
        return self.subtasks[cursor.subtask] if cursor and not cursor.left else None

    def of(self, task: TaskNode) -> list[SubtaskNode]:
        return [self.subtasks[number] for number in task.subtasks]

    def in_order(self) -> Iterator[SubtaskNode]:
        return (node for number in self.order for node in self.of(self.tasks[number]))

    def place(self, task: int) -> int:
        return bisect_left(self.order, self.ranks[task], key=self.ranks.__getitem__)

    def by_status(self) -> dict[Status, list[int]]:
        """The numbers of the tasks that have each status, in the plan's order."""
        while self._unsorted:
            task = self.tasks[self._unsorted.pop()]
            insort(self._by_status[self.status_of(task)], task.number, key=self.ranks.__getitem__)
        return self._by_status

    def tasks_that_are(self, *statuses: Status, reverse: bool = False) -> Iterator[TaskNode]:
        each = (self.by_status()[status] for status in statuses)
        lists = [reversed(numbers) if reverse else numbers for numbers in each]
        merged = heapq.merge(*lists, key=self.ranks.__getitem__, reverse=reverse)
        return (self.tasks[number] for number in merged)

    def status_of(self, task: TaskNode) -> Status:
        """As the plan's own events have it. A pending task may have begun with a tool call."""
        nodes = self.of(task)
        statuses = {node.status for node in nodes}
        if "blocked" in statuses:
            return "blocked"
        if any(node.status == "failed" and self.holder(node) for node in nodes):
            return "in_progress"  # it has another attempt coming
        return "cancelled" if task.cancelled and statuses <= {*FINISHED} else overall(statuses)

    def holder(self, node: SubtaskNode) -> str | None:
        """The context whose active subtask this is."""
        return node.stints[-1].context if node.stints and not node.stints[-1].upto else None

    def _clear(self) -> None:
        """Probes that were recorded while there was no goal are kept for the next."""
        self.probes = {} if self.goal else self.probes
        self.goal, self.tasks, self.order, self.subtasks = 0, [], [], []
        self.cursors, self.moved, self.marks = {}, {}, {}
        self.__post_init__()

    def _insert(self, task: int, place: int) -> None:
        """Its rank goes between those of its neighbours, or past that of its only one."""
        match [self.ranks[number] for number in self.order[max(0, place - 1) : place + 1]]:
            case [below, above]:
                self.ranks[task] = Fraction(below + above, 2)
            case ends:
                self.ranks[task] = sum(ends) + (1 if place else -1)
        self.order.insert(place, task)

    def _unsort(self, task: int) -> None:
        """The task's status or place may change, so it is sorted anew when that is asked for."""
        if task not in self._unsorted:
            self._unsorted.add(task)
            next(numbers for numbers in self._by_status.values() if task in numbers).remove(task)

    def _add(self, task: TaskNode, drafts: Sequence[Draft]) -> list[int]:
        numbers = list(range(len(self.subtasks), len(self.subtasks) + len(drafts)))
        nodes = [
            SubtaskNode(n, task.number, d.id, d.description, list(d.depends_on), d.status)
            for n, d in zip(numbers, drafts, strict=True)
        ]
        self.subtasks += nodes
        add_names(self.names, nodes)
        self._unsort(task.number)
        task.subtasks += numbers
        task.added += len(drafts)
        task.cancelled = any(draft.status == "cancelled" for draft in drafts)
        return numbers

    def _cancel(self, event: Cancelled, seq: int) -> None:
        nodes = [self.subtasks[number] for number in event.subtasks]
        for node in nodes:
            self._vacate(node, seq)
            node.status, node.failure = "cancelled", seq
        for number in {event.task, *(node.task for node in nodes)}:
            self._unsort(number)
            self.tasks[number].cancelled, self.tasks[number].failure = True, seq

    def _replan(self, event: Replanned, seq: int) -> None:
        task, dropped = self.tasks[event.task], set(event.dropped)
        for number in event.dropped:
            self.subtasks[number].dropped = True
            self._vacate(self.subtasks[number], seq)
        task.subtasks = [number for number in task.subtasks if number not in dropped]
        called_off = not event.subtasks and (bool(dropped) or not task.subtasks)
        task.replans += 1
        task.failure = seq if event.reason else task.failure
        new = self._add(task, event.subtasks)
        task.cancelled = task.cancelled or called_off
        for node in self.in_order():
            node.depends_on = rewired(node.depends_on, dropped, new)

    def _start(self, event: Started, record: Record) -> None:
        node, seq = self.subtasks[event.subtask], record.seq
        self._unsort(node.task)
        node.taken_over = seq if event.takes_over else node.taken_over
        if self.holder(node) != event.context:
            self._vacate(node, seq)
            if (before := self.current(event.context)) and event.how == "advanced":
                before.passed = True
            self._leave(event.context, seq, keep_claim=event.how == "claimed")
            node.stints.append(Stint(event.context, seq))
        self.cursors[event.context] = Cursor(node.number, seq, event.how)
        node.touched = self.moved[event.context] = seq
        if event.how in ("advanced", "claimed"):
            node.claim = Claim(event.context, event.worker, event.lease, record.time, event.how)
            node.status = "in_progress"

    def _mark(self, event: Marked, seq: int) -> None:
        node = self.subtasks[event.subtask]
        if event.context:
            mark = Mark(seq, node.number, node.failure, self.holder(node) == event.context)
            self.marks.setdefault(event.context, []).append(mark)
        self._unsort(node.task)
        node.status, node.claim, node.touched = event.status, None, seq
        node.attempts, self.marked = node.attempts + 1, seq
        if event.status == "completed":
            node.outcome = seq
        else:
            node.failure, node.failures = seq, node.failures + 1
        if event.status == "blocked":
            self.tasks[node.task].failure = seq
        if (context := self.holder(node)) is not None:
            self.cursors[context] = Cursor(node.number, seq, "first")
            self.moved[context] = seq

    def _unmark(self, context: str, record: Record) -> None:
        """What others have made of the subtask since the mark stays."""
        mark, self.retracted = self.marks[context].pop(), record.seq
        node = self.subtasks[mark.subtask]
        task = self.tasks[node.task]
        task.failure = 0 if task.failure == mark.seq else task.failure
        if node.dropped or max(node.outcome, node.failure) != mark.seq:
            return
        if node.failure == mark.seq:
            node.failure, node.failures = mark.earlier_failure, max(0, node.failures - 1)
        node.attempts, node.outcome, node.passed = node.attempts - 1, 0, False
        if node.claim and node.claim.context != context:
            return
        self._vacate(node, record.seq)
        node.status = "failed" if node.failures else "pending"
        if mark.was_active:
            self._start(Started(context, node.number, "offered"), record)

    def _leave(self, context: str, seq: int, *, keep_claim: bool = False) -> None:
        if node := self.current(context):
            self._unsort(node.task)
            node.stints[-1].upto = self.moved[context] = seq
            self.cursors[context].left = True
            if node.claim and not (keep_claim and node.claim.how == "claimed"):
                node.status, node.claim, node.touched = "pending", None, seq

    def _vacate(self, node: SubtaskNode, seq: int) -> None:
        if (context := self.holder(node)) is not None:
            self._leave(context, seq)
        self._unsort(node.task)
        node.claim, node.touched = None, seq


def overall(statuses: set[Status]) -> Status:
    """The status of a whole. Parts that were cancelled do not count, unless all were."""
    if statuses == {"cancelled"}:
        return "cancelled"
    statuses = statuses - {"cancelled"}
    if statuses <= {"pending"}:
        return "pending"
    if statuses == {"completed"}:
        return "completed"
    return "failed" if statuses <= {"completed", "failed"} else "in_progress"


def rewired(depends_on: list[int], dropped: set[int], new: Sequence[int]) -> list[int]:
    if dropped.isdisjoint(depends_on):
        return depends_on
    return [*(number for number in depends_on if number not in dropped), *new]


def tree_of(log: Log, goal: int) -> Tree:
    """The tree of the goal that was set at that `seq`: the current one, or as it was left."""
    if (tree := log.view(Tree)).goal == goal:
        return tree
    tree = Tree()
    for record in log.read("plan", "", after=goal - 1):
        if tree.goal and isinstance(record.event, GoalSet | GoalDropped):
            endings: list[Event] = [Left(context) for context in tree.cursors]
            for task in tree.tasks if isinstance(record.event, GoalDropped) else ():
                left = tuple(n.number for n in tree.of(task) if n.status not in FINISHED)
                endings += [Cancelled(task.number, left)] if left or not task.subtasks else []
            for ending in endings:
                tree.apply(Record(record.seq, record.time, ending), log)
            break
        tree.apply(record, log)
    return tree
