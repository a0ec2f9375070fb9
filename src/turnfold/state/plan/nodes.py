"""Goal, Task and Subtask as users hold them.

One that a user makes is plain data. Once it is added to a plan it is attached: it has a `Link`
through which it reads its fields from the log, so it is always current, and it changes only
through the plan's methods. The functions at the end hand a user's objects to the `Editor`.
"""

# ruff: noqa: SLF001 (a node's link is private to this file, so that users never see it)

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar, cast, get_args

from turnfold.errors import InvalidInput, NotFound
from turnfold.state.plan.actions import Action, actions_in
from turnfold.state.plan.drafts import LONGEST_ID, NewSubtask, described
from turnfold.state.plan.editor import Editor
from turnfold.state.plan.guarded import GuardedList, refuse
from turnfold.state.plan.progress import Progress
from turnfold.state.plan.tree import Status, SubtaskNode, TaskNode

T = TypeVar("T")
N = TypeVar("N", bound="Node")

_MARK = "mark_subtask_complete(), advance_to_next_subtask() or release()"
_CHANGE = "add_task(), move_task(), cancel_task() or replan()"


@dataclass(frozen=True, slots=True)
class Link:
    """`editor` is that of the context which gave out the node, and records what is appended."""

    editor: Editor
    goal: int
    number: int = 0

    def to(self, number: int) -> "Link":
        return replace(self, number=number)

    @property
    def goal_ref(self) -> str:
        """The same through every opening of the conversation."""
        return self.editor.log.ref(self.goal)

    def read(self, reader: Callable[[Progress, "Link"], T]) -> T:
        with self.editor.log.reading():
            return reader(Progress(self.editor.log, self.goal), self)

    def subtask(self, progress: Progress) -> SubtaskNode:
        return progress.tree.subtasks[self.number]

    def task(self, progress: Progress) -> TaskNode:
        return progress.tree.tasks[self.number]


class Field(Generic[T]):
    """`default` is what an unattached node has, unless the field is one that it was given."""

    def __init__(self, read: Callable[[Progress, Link], T], remedy: str, default: Any = "") -> None:
        self._read = read
        self._remedy = remedy
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name
        self._what = f"{owner.__name__}.{name}"

    def __get__(self, node: "Node | None", owner: type) -> T:
        if node is None:
            return cast(T, self)
        if node._link is None:
            return cast(T, node._given.get(self._name, copy.copy(self._default)))
        return node._link.read(self._read)

    def __set__(self, node: "Node", value: T) -> None:
        if node._link is None and self._name in node._given:
            node._given[self._name] = value
        # `tasks += [...]` has already been recorded when it comes to assign the list back.
        elif not (isinstance(value, GuardedList) and value == self.__get__(node, type(node))):
            refuse(self._what, self._remedy)

    def __delete__(self, node: "Node") -> None:
        refuse(self._what, self._remedy)


class Node:
    __slots__ = ("_given", "_link")
    _shown: ClassVar[tuple[str, ...]] = ("description", "status")

    def __init__(self, **given: Any) -> None:
        self._given = given
        self._link: Link | None = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Node) or type(other) is not type(self):
            return NotImplemented
        mine, theirs = self._link, other._link
        if mine and theirs:
            return mine.goal_ref == theirs.goal_ref and mine.number == theirs.number
        return mine is theirs and self._given == other._given

    def __hash__(self) -> int:
        return hash(str(getattr(self, "description", "")).strip())

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """A copy or a pickle is unattached, and holds the fields as they now stand."""
        names = (name for name, each in vars(type(self)).items() if isinstance(each, Field))
        given = {name: getattr(self, name) for name in names} if self._link else dict(self._given)
        return None, {"_given": given, "_link": None}

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)
        return f"{type(self).__name__}({fields})"


def attached(kind: type[N], link: Link) -> N:
    """A new node for something that the plan already has."""
    node = kind.__new__(kind)
    Node.__init__(node)
    node._link = link
    return node


def _listed(items: Any) -> list[Any]:
    """A list of them, where one may stand alone. What is neither is refused when it is added."""
    if items is None:
        return []
    if isinstance(items, Iterable) and not isinstance(items, str | Mapping):
        return list(items)
    return [items]


def _dependencies(progress: Progress, link: Link) -> list[Any]:
    ids = (progress.tree.subtasks[number].id for number in link.subtask(progress).depends_on)
    return GuardedList(ids, "Subtask.depends_on", "replan()")


def _actions(progress: Progress, link: Link) -> list[Action]:
    stints = link.subtask(progress).stints
    actions = (action for stint in stints for _, action in actions_in(progress.log, stint))
    return GuardedList(actions, "Subtask.actions", "record_action()")


class Subtask(Node):
    """One piece of work. `depends_on` names others: by object, by id or by description."""

    __slots__ = ()
    _shown = ("id", "description", "status")

    id = Field[str](lambda s, link: link.subtask(s).id, "replan()")
    description = Field[str](lambda s, link: link.subtask(s).description, "replan()")
    depends_on = Field[list[Any]](_dependencies, "replan()")
    status = Field[Status](lambda s, link: s.status(link.subtask(s)), _MARK)
    attempts = Field[int](lambda s, link: link.subtask(s).attempts, _MARK, 0)
    failure_reason = Field[str](lambda s, link: s.reason(link.subtask(s).failure), _MARK)
    outcome = Field[str](lambda s, link: s.reason(link.subtask(s).outcome), _MARK)
    worker = Field[str](lambda s, link: link.subtask(s).worker, "claim() or release()")
    actions = Field[list[Action]](_actions, "record_action()", [])

    def __init__(
        self,
        description: str,
        *,
        depends_on: "Iterable[Subtask | str] | Subtask | str" = (),
        id: str = "",
        status: Status = "pending",
    ) -> None:
        needs = _listed(depends_on)
        super().__init__(description=description, depends_on=needs, id=id, status=status)

    @property
    def task(self) -> "Task | None":
        if self._link is None:
            return None
        return self._link.read(lambda s, link: attached(Task, link.to(link.subtask(s).task)))


Subtasks = Iterable[Subtask | str | Mapping[str, Any]]


def _subtasks(progress: Progress, link: Link) -> list[Subtask]:
    def add(new: list[Subtask]) -> list[Subtask]:
        add_subtasks(link, new)
        return link.read(_subtasks)

    numbers = link.task(progress).subtasks
    nodes = (attached(Subtask, link.to(number)) for number in numbers)
    return GuardedList(nodes, "Task.subtasks", "subtasks.append() or replan()", add)


class Task(Node):
    """A part of the goal. Its status follows from those of its subtasks."""

    __slots__ = ()

    description = Field[str](lambda s, link: link.task(s).description, "add_task()")
    subtasks = Field[list[Subtask]](_subtasks, "subtasks.append() or replan()")
    status = Field[Status](lambda s, link: s.task_status(link.task(s)), _MARK, "pending")
    failure_reason = Field[str](lambda s, link: s.reason(link.task(s).failure), _MARK)
    outcome = Field[str](lambda s, link: s.task_outcome(link.task(s)), _MARK)
    replans = Field[int](lambda s, link: link.task(s).replans, "replan()", 0)

    def __init__(self, description: str, subtasks: Subtasks = ()) -> None:
        super().__init__(description=description, subtasks=_listed(subtasks))


def _tasks(progress: Progress, link: Link) -> list[Task]:
    def add(new: list[Task]) -> list[Task]:
        add_tasks(link, new)
        return link.read(_tasks)

    nodes = (attached(Task, link.to(number)) for number in progress.tree.order)
    return GuardedList(nodes, "Goal.tasks", _CHANGE, add)


class Goal(Node):
    __slots__ = ()

    description = Field[str](lambda s, link: s.goal, "load_or_init()")
    tasks = Field[list[Task]](_tasks, _CHANGE)
    status = Field[Status](lambda s, link: s.goal_status(), _MARK, "pending")

    def __init__(self, description: str, tasks: Iterable[Task] = ()) -> None:
        super().__init__(description=description, tasks=_listed(tasks))


def current(editor: Editor, number: int = 0) -> Link:
    """A link to the current goal, or to a task or subtask of it."""
    return Link(editor, editor.tree.goal, number)


def task_of(editor: Editor, task: object) -> TaskNode:
    """The task that an object, a description or a place stands for; for None, the one at hand."""
    if isinstance(task, Task) and task._link:
        return editor.tree.tasks[_number_in(editor, task._link)]
    return editor.find_task(task.description if isinstance(task, Task) else task)


def subtask_of(editor: Editor, subtask: Subtask | str | None) -> SubtaskNode | None:
    """The subtask that an object, an id or a description stands for."""
    if not isinstance(subtask, Subtask):
        return None if subtask is None else editor.find_subtask(subtask)
    if not subtask._link:
        return editor.find_subtask(subtask.id or subtask.description)
    if (node := editor.tree.subtasks[_number_in(editor, subtask._link)]).dropped:
        raise NotFound(f"Subtask {node.id} was replaced when its task was replanned.")
    return node


def add_goal(editor: Editor, goal: Goal) -> None:
    """Add the tasks of a user's object for the current goal."""
    if not goal._link:
        add_tasks(current(editor), _listed(goal.tasks))
        goal._link = current(editor)


def add_tasks(goal: Link, tasks: Sequence[Task]) -> None:
    """All or none. If one is refused, none of the caller's objects is left attached."""
    loose: list[Node] = [task for task in tasks if isinstance(task, Task) and not task._link]
    for task in cast(list[Task], list(loose)):
        loose += (each for each in as_subtasks(task.subtasks) if not each._link)
    try:
        with goal.editor.log.writing():
            _number_in(goal.editor, goal)
            for task in tasks:
                add_task(goal.editor, task)
    except InvalidInput:
        for node in loose:
            node._link = None
        raise


def add_task(
    editor: Editor, given: str | Task, subtasks: Subtasks = (), again: bool = False
) -> Task:
    task = given if isinstance(given, Task) else Task(given)
    text = described(task.description, "A task's description")
    new = as_subtasks(task.subtasks) + as_subtasks(subtasks)
    number, numbers = editor.add_task(text, _as_data(new), again)
    _attach(editor, [task, *new], [number, *numbers])
    # A task from another plan stays attached there.
    link = current(editor, number)
    return task if task._link == link else attached(Task, link)


def add_subtasks(task: Link, subtasks: Subtasks) -> None:
    editor, new = task.editor, as_subtasks(subtasks)
    with editor.log.writing():
        _attach(editor, new, editor.add_subtasks(_number_in(editor, task), _as_data(new)))


def replace_subtasks(editor: Editor, task: TaskNode, subtasks: Subtasks, reason: str) -> None:
    new = as_subtasks(subtasks)
    _attach(editor, new, editor.replan(task, _as_data(new), reason))


def as_subtasks(given: Any) -> list[Subtask]:
    subtasks = [_as_subtask(item) for item in _listed(given)]
    for subtask in subtasks:
        described(subtask.description, "A subtask's description")
        if subtask.id != "":
            described(subtask.id, "A subtask's id", LONGEST_ID)
        if subtask.status not in get_args(Status):
            raise InvalidInput(f"A status must be one of {', '.join(get_args(Status))}.")
    return subtasks


def _as_subtask(item: Any) -> Subtask:
    if isinstance(item, Mapping):
        if "description" not in item or item.keys() - {"description", "depends_on", "id", "status"}:
            raise InvalidInput("A subtask takes a description, and may have depends_on and an id.")
        return Subtask(**item)
    return item if isinstance(item, Subtask) else Subtask(item)


def _as_data(subtasks: Sequence[Subtask]) -> list[NewSubtask]:
    places = {id(subtask): place for place, subtask in enumerate(subtasks)}

    def needed(other: object) -> int | str:
        if isinstance(other, Subtask):
            return places.get(id(other), other.id or other.description)
        return described(other, "What a subtask depends on")

    return [
        NewSubtask(
            subtask.description.strip(),
            subtask.id.strip(),
            # One that is attached elsewhere starts afresh here.
            "pending" if subtask._link else subtask.status,
            list(map(needed, _listed(subtask.depends_on))),
        )
        for subtask in subtasks
    ]


def _attach(editor: Editor, nodes: Sequence[Node], numbers: Sequence[int]) -> None:
    for node, number in zip(nodes, numbers, strict=True):
        node._link = node._link or current(editor, number)


def _number_in(editor: Editor, link: Link) -> int:
    """The link's number, if it is to a part of this editor's goal."""
    if link.goal_ref != current(editor).goal_ref:
        raise InvalidInput("That belongs to another goal than this plan's. Use plan.goal.")
    return link.number
