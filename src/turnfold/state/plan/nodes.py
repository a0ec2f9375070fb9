"""Goal, Task and Subtask as users hold them.

One that a user makes is plain data. Once it is added to a plan it is attached: it has a `Link`
through which it reads its fields from the log, so it is always current. It then refuses every
change but an append, since any other would be lost in silence.
"""

# ruff: noqa: SLF001 (a node's link is private to the plan, so that users never see it)

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, NamedTuple, NoReturn, Self, TypeVar, cast

from turnfold.errors import InvalidInput
from turnfold.events.log import Log
from turnfold.messages import Json
from turnfold.state.plan.actions import Action, actions_in
from turnfold.state.plan.progress import Progress
from turnfold.state.plan.tree import Status, Tree, tree_of

T = TypeVar("T")

_MARK = "mark_subtask_complete(), advance_to_next_subtask() or release()"


def refuse(what: str, remedy: str) -> NoReturn:
    raise InvalidInput(f"{what} is derived from the log and cannot be changed so. Use {remedy}.")


class _Guarded:
    """Attached state that refuses to change. A copy of it is a plain list or dict."""

    def __init__(self, items: Any, what: str, remedy: str) -> None:
        super().__init__(items)  # type: ignore[call-arg]
        self._what, self._remedy = what, remedy

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        refuse(self._what, self._remedy)

    def __reduce__(self) -> tuple[Any, ...]:
        plain: Any = dict if isinstance(self, dict) else list
        return plain, (plain(self),)

    insert = remove = pop = clear = sort = reverse = __setitem__ = __delitem__ = _refuse


class GuardedList(_Guarded, list[T]):
    append = extend = __iadd__ = __imul__ = _Guarded._refuse


class GuardedDict(_Guarded, dict[str, T]):
    update = popitem = setdefault = __ior__ = _Guarded._refuse


class Link(NamedTuple):
    """`extend` records what is appended, in the context that gave out the node."""

    log: Log
    goal: int
    number: int
    extend: Callable[["Node", list[Any]], None]

    @property
    def identity(self) -> tuple[str, int]:
        """The same through every opening of the conversation."""
        return self.log.ref(self.goal), self.number

    @contextmanager
    def reading(self) -> Iterator[Progress]:
        with self.log.reading():
            yield Progress(self.log, tree_of(self.log, self.goal))


class Field(Generic[T]):
    """`read` gives it from a part of the tree, unless that has it under the same name.

    `default` is what an unattached node has, unless the field is one that it was given.
    """

    def __init__(
        self, remedy: str, read: Callable[[Progress, Any], Any] | None = None, default: Any = ""
    ) -> None:
        self.read = read or (lambda _, part: getattr(part, self.name))
        self.remedy, self._default = remedy, default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.what = name, f"{owner.__name__}.{name}"

    def __get__(self, node: "Node | None", owner: type) -> T:
        if node is None:
            return cast(T, self)
        if node._link is None:
            return cast(T, node._given.get(self.name, copy.copy(self._default)))
        with node._link.reading() as progress:
            value = self.read(progress, node._part(progress.tree, node._link.number))
        if self.name in ("tasks", "subtasks"):
            return cast(T, Parts(node, self, value))
        return cast(T, GuardedList(value, self.what, self.remedy) if type(value) is list else value)

    def __set__(self, node: "Node", value: T) -> None:
        if node._link is None and self.name in node._given:
            node._given[self.name] = value
        # `tasks += [...]` has already been recorded when it comes to assign the list back.
        elif not (isinstance(value, Parts) and value._owner is node):
            refuse(self.what, self.remedy)


class Parts(_Guarded, Sequence[Any]):
    """A goal's tasks, or a task's subtasks. Each is made only when it is asked for."""

    def __init__(self, owner: "Node", field: Field[Any], numbers: list[int]) -> None:
        self._owner, self._name, self._numbers = owner, field.name, numbers
        self._what, self._remedy = field.what, field.remedy

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[each] for each in range(len(self))[place]]
        kind = Task if isinstance(self._owner, Goal) else Subtask
        return kind._at(cast(Link, self._owner._link)._replace(number=self._numbers[place]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Parts) and list(self) == list(other)

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __repr__(self) -> str:
        return repr(list(self))

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, items: Iterable[Any]) -> None:
        cast(Link, self._owner._link).extend(self._owner, list(items))
        self._numbers = getattr(self._owner, self._name)._numbers

    def __iadd__(self, items: Iterable[Any]) -> Self:
        self.extend(items)
        return self


class Node:
    __slots__ = ("_given", "_link")
    _shown: ClassVar[tuple[str, ...]] = ("description", "status")

    def __init__(self, **given: Any) -> None:
        self._given = given
        self._link: Link | None = None

    @classmethod
    def _at(cls, link: Link) -> Self:
        node = cls.__new__(cls)
        node._given, node._link = {}, link
        return node

    @classmethod
    def _part(cls, tree: Tree, number: int) -> Any:
        if issubclass(cls, Goal):
            return tree
        return (tree.tasks if issubclass(cls, Task) else tree.subtasks)[number]

    @classmethod
    def _fields(cls) -> list[Field[Any]]:
        return [field for field in vars(cls).values() if isinstance(field, Field)]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Node) or type(other) is not type(self):
            return NotImplemented
        mine, theirs = self._link, other._link
        if mine and theirs:
            return mine.identity == theirs.identity
        return mine is theirs and self._given == other._given

    def __hash__(self) -> int:
        return hash(str(getattr(self, "description", "")).strip())

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """A copy or a pickle is unattached, and holds the fields as they now stand."""
        names = [field.name for field in self._fields()] if self._link else self._given
        return None, {"_given": {name: getattr(self, name) for name in names}, "_link": None}

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)
        return f"{type(self).__name__}({fields})"


def listed(items: Any) -> list[Any]:
    """A list of them, where one may stand alone. What is neither is refused when it is added."""
    if isinstance(items, Iterable) and not isinstance(items, str | Mapping):
        return list(items)
    return [] if items is None else [items]


class Subtask(Node):
    """One piece of work. `depends_on` names others: by object, by id or by description."""

    __slots__ = ()
    _shown = ("id", "description", "status")

    id = Field[str]("replan()")
    description = Field[str]("replan()")
    status = Field[Status](_MARK, Progress.status)
    depends_on = Field[list[Any]](
        "replan()", lambda progress, node: [progress.tree.subtasks[n].id for n in node.depends_on]
    )
    attempts = Field[int](_MARK, default=0)
    failure_reason = Field[str](_MARK, lambda progress, node: progress.reason(node.failure))
    outcome = Field[str](_MARK, lambda progress, node: progress.reason(node.outcome))
    worker = Field[str]("claim() or release()")
    actions = Field[list[Action]](
        "record_action()", lambda progress, node: actions_in(progress.log, node.stints), []
    )

    def __init__(
        self,
        description: str,
        *,
        depends_on: "Iterable[Subtask | str] | Subtask | str" = (),
        id: str = "",
        status: Status = "pending",
    ) -> None:
        needs = listed(depends_on)
        super().__init__(description=description, depends_on=needs, id=id, status=status)

    @property
    def task(self) -> "Task | None":
        if not (link := self._link):
            return None
        with link.reading() as progress:
            return Task._at(link._replace(number=progress.tree.subtasks[link.number].task))


Subtasks = Iterable[Subtask | str | Mapping[str, Any]]


class Task(Node):
    """A part of the goal. Its status follows from those of its subtasks."""

    __slots__ = ()

    description = Field[str]("add_task()")
    status = Field[Status](_MARK, Progress.task_status, "pending")
    failure_reason = Field[str](_MARK, lambda progress, task: progress.reason(task.failure))
    outcome = Field[str](_MARK, Progress.task_outcome)
    replans = Field[int]("replan()", default=0)
    subtasks = Field[list[Subtask]]("subtasks.append() or replan()", lambda _, t: t.subtasks[:])

    def __init__(self, description: str, subtasks: Subtasks = ()) -> None:
        super().__init__(description=description, subtasks=listed(subtasks))


class Goal(Node):
    __slots__ = ()

    description = Field[str]("load_or_init()", lambda progress, _: progress.goal)
    status = Field[Status](_MARK, lambda progress, _: progress.goal_status(), "pending")
    tasks = Field[list[Task]](
        "add_task(), move_task(), cancel_task() or replan()", lambda _, tree: tree.order[:]
    )

    def __init__(self, description: str, tasks: Iterable[Task] = ()) -> None:
        super().__init__(description=description, tasks=listed(tasks))


def as_data(progress: Progress, kind: type[Node] = Goal, number: int = 0) -> Json:
    """A part of the plan and all below it, without the actions."""
    part = kind._part(progress.tree, number)
    data = {f.name: f.read(progress, part) for f in kind._fields() if f.name != "actions"}
    for name, below in (("tasks", Task), ("subtasks", Subtask)):
        if name in data:
            data[name] = [as_data(progress, below, each) for each in data[name]]
    return data
