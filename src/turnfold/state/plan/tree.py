"""The plan as its events leave it. It grows with the plan, never with the steps taken."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from turnfold.events.log import Log, Record, View
from turnfold.state.plan.events import (
    Draft,
    GoalSet,
    Hold,
    Left,
    Marked,
    Probed,
    Released,
    Replanned,
    Started,
    Status,
    SubtasksAdded,
    TaskAdded,
)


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


class TaskNode(Struct, omit_defaults=True):
    number: int
    description: str
    subtasks: list[int] = []
    replans: int = 0
    failure: int = 0


class Cursor(Struct, array_like=True):
    """A context's subtask. Once `left`, it only says where the context last was."""

    subtask: int
    since: int
    how: Hold
    left: bool = False


class Tree(View):
    goal: int = 0
    """The `seq` of the event that set it."""
    tasks: list[TaskNode] = []
    subtasks: list[SubtaskNode] = []
    cursors: dict[str, Cursor] = {}
    probes: dict[str, int] = {}
    changed: int = 0
    """The newest change that every context should hear of."""
    moved: dict[str, int] = {}
    """The newest change to each context's own place."""
    marked: int = 0
    """The newest outcome, which is news to the contexts that have no subtask."""

    def follows(self) -> Iterable[tuple[str, str | None]]:
        return [("plan", "")]

    def apply(self, record: Record, log: Log) -> None:
        event, seq = record.event, record.seq
        match event:
            case GoalSet():
                self.probes = {} if self.goal else self.probes
                self.goal, self.tasks, self.subtasks = seq, [], []
                self.cursors, self.moved = {}, {}
            case TaskAdded():
                self.tasks.append(TaskNode(len(self.tasks), event.description))
            case SubtasksAdded():
                self._add(self.tasks[event.task], event.subtasks)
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
        return (self.subtasks[number] for task in self.tasks for number in task.subtasks)

    def holder(self, node: SubtaskNode) -> str | None:
        """The context whose active subtask this is."""
        return node.stints[-1].context if node.stints and not node.stints[-1].upto else None

    def _add(self, task: TaskNode, drafts: Sequence[Draft]) -> list[int]:
        numbers = list(range(len(self.subtasks), len(self.subtasks) + len(drafts)))
        self.subtasks += [
            SubtaskNode(n, task.number, d.id, d.description, list(d.depends_on), d.status)
            for n, d in zip(numbers, drafts, strict=True)
        ]
        task.subtasks += numbers
        return numbers

    def _replan(self, event: Replanned, seq: int) -> None:
        task, dropped = self.tasks[event.task], set(event.dropped)
        for number in event.dropped:
            self.subtasks[number].dropped = True
            self._vacate(self.subtasks[number], seq)
        task.subtasks = [number for number in task.subtasks if number not in dropped]
        task.replans += 1
        task.failure = seq if event.reason else task.failure
        new = self._add(task, event.subtasks)
        for node in self.in_order():
            node.depends_on = rewired(node.depends_on, dropped, new)

    def _start(self, event: Started, record: Record) -> None:
        node, seq = self.subtasks[event.subtask], record.seq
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

    def _leave(self, context: str, seq: int, *, keep_claim: bool = False) -> None:
        if node := self.current(context):
            node.stints[-1].upto = self.moved[context] = seq
            self.cursors[context].left = True
            if node.claim and not (keep_claim and node.claim.how == "claimed"):
                node.status, node.claim, node.touched = "pending", None, seq

    def _vacate(self, node: SubtaskNode, seq: int) -> None:
        if (context := self.holder(node)) is not None:
            self._leave(context, seq)
        node.claim, node.touched = None, seq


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
        if tree.goal and isinstance(record.event, GoalSet):
            for context in tree.cursors:
                tree.apply(Record(record.seq, record.time, Left(context)), log)
            break
        tree.apply(record, log)
    return tree
