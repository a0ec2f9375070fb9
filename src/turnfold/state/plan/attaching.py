"""What ties a public Goal, Task or Subtask to the log, without giving it public names for that.

One that a user makes is plain data. Once it is added to a plan it is attached: it reads its
fields from the log, so it is always current, and it changes only through the plan's methods.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, cast

from turnfold.state.plan.guarded import GuardedList, refuse
from turnfold.state.plan.standing import Standing
from turnfold.state.plan.tree import SubtaskNode, TaskNode

if TYPE_CHECKING:
    from turnfold.state.plan.building import Builder

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Link:
    """`builder` is that of the context which gave out the node, and records what is appended."""

    builder: "Builder"
    goal: int
    number: int = 0

    def to(self, number: int) -> "Link":
        return replace(self, number=number)

    @property
    def goal_ref(self) -> str:
        """The same through every opening of the conversation."""
        return self.builder.log.ref(self.goal)

    def read(self, reader: Callable[[Standing, "Link"], T]) -> T:
        with self.builder.log.reading():
            return reader(Standing(self.builder.log, self.goal), self)

    def subtask(self, standing: Standing) -> SubtaskNode:
        return standing.tree.subtasks[self.number]

    def task(self, standing: Standing) -> TaskNode:
        return standing.tree.tasks[self.number]


class Field(Generic[T]):
    """`default` is what an unattached node has, unless the field is one that it was given."""

    def __init__(self, read: Callable[[Standing, Link], T], remedy: str, default: Any = "") -> None:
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


N = TypeVar("N", bound=Node)


def link_of(node: Node) -> Link | None:
    return node._link


def set_link(node: Node, link: Link | None) -> None:
    node._link = link


def attached(kind: type[N], link: Link) -> N:
    """A new node for something that the plan already has."""
    node = kind.__new__(kind)
    Node.__init__(node)
    node._link = link
    return node
