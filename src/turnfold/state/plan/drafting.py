"""Checking new subtasks, and working out what they depend on, before anything is recorded."""

import graphlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from turnfold.errors import InvalidInput, NotFound
from turnfold.state.plan.attaching import link_of
from turnfold.state.plan.events import Draft, Status
from turnfold.state.plan.nodes import Subtask, listed
from turnfold.state.plan.tree import SubtaskNode, Tree, rewired
from turnfold.text import shorten

MOST_NODES = 5_000
LONGEST_DESCRIPTION = 10_000
LONGEST_ID = 100


def described(text: object, what: str, longest: int = LONGEST_DESCRIPTION) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput(f"{what} must be text, and not blank: got {ascii(text)[:80]}.")
    if len(text) > longest:
        raise InvalidInput(f"{what} may have {longest:,} characters, not {len(text):,}.")
    return text.strip()


def as_subtasks(given: Any) -> list[Subtask]:
    subtasks = [_as_subtask(item) for item in listed(given)]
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


class Drafting:
    """Subtasks on their way into a task. `numbers` has the place of each, old or new."""

    def __init__(
        self, tree: Tree, task: int, subtasks: Sequence[Subtask], dropped: set[int] | None = None
    ) -> None:
        """`dropped` is given for a replan. Otherwise those that the task already has are kept."""
        self._tree, self._task, self._dropped = tree, task, dropped or set()
        self._live = [node for node in tree.in_order() if node.number not in self._dropped]
        ever = [node for node in tree.subtasks if node.task == task]
        known: dict[str, list[int]] = defaultdict(list)
        for node in reversed(ever if dropped is None else []):
            known[node.description].append(node.number)
        self.numbers: list[int] = []
        new: list[Subtask] = []
        for subtask in subtasks:
            twins = known[subtask.description.strip()]
            if twins and subtask.id.strip() in ("", tree.subtasks[twins[-1]].id):
                self.numbers.append(twins.pop())
            else:
                self.numbers.append(len(tree.subtasks) + len(new))
                new.append(subtask)
        if max(len(tree.subtasks) + len(new), task + 1) > MOST_NODES:
            raise InvalidInput(f"A goal may have {MOST_NODES:,} tasks, and as many subtasks.")
        self._objects = dict(zip(map(id, subtasks), self.numbers, strict=True))
        ids = self._ids(new, len(ever))
        nodes = [
            SubtaskNode(len(tree.subtasks) + place, task, ids[place], subtask.description.strip())
            for place, subtask in enumerate(new)
        ]
        self._names = Names([*self._live, *nodes])
        self.drafts = tuple(map(self._draft, nodes, new))
        self._refuse_cycles(nodes)

    def _ids(self, new: Sequence[Subtask], count: int) -> list[str]:
        taken = {node.id for node in self._live}
        for name in (subtask.id.strip() for subtask in new if subtask.id):
            if name in taken:
                raise InvalidInput(f"Two subtasks have the id {name!r}. Give each its own.")
            taken.add(name)
        ids = []
        for subtask in new:
            count += 1
            while not subtask.id and f"{self._task + 1}.{count}" in taken:
                count += 1
            ids.append(subtask.id.strip() or f"{self._task + 1}.{count}")
        return ids

    def _draft(self, node: SubtaskNode, subtask: Subtask) -> Draft:
        node.depends_on = list(dict.fromkeys(map(self._number_of, listed(subtask.depends_on))))
        fresh = link_of(subtask) is not None or subtask.status == "in_progress"
        status: Status = "pending" if fresh else subtask.status
        return Draft(node.id, node.description, tuple(node.depends_on), status)

    def _number_of(self, needed: Any) -> int:
        if id(needed) in self._objects:
            return self._objects[id(needed)]
        if isinstance(needed, Subtask):
            needed = needed.id or needed.description
        try:
            return self._names.find(needed, self._task).number
        except NotFound as error:
            raise InvalidInput(f"{error} Add it before what depends on it, or with it.") from None

    def _refuse_cycles(self, new: Sequence[SubtaskNode]) -> None:
        if not self._dropped and not any(node.depends_on for node in new):
            return
        numbers = [node.number for node in new]
        nodes = {node.number: node for node in (*(self._live if self._dropped else ()), *new)}
        graph = {n: rewired(node.depends_on, self._dropped, numbers) for n, node in nodes.items()}
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            ring = [repr(shorten(nodes[n].description, 40)) for n in reversed(error.args[1])]
            shown = " needs ".join(ring if len(ring) < 9 else [*ring[:7], "…", ring[-1]])
            raise InvalidInput(f"These subtasks form a cycle: {shown}. Drop a link.") from None


class Names:
    """Finds a subtask by its id, or else by its description."""

    def __init__(self, nodes: Sequence[SubtaskNode]) -> None:
        self._ids = {node.id: node for node in nodes}
        self._descriptions: dict[str, list[SubtaskNode]] = defaultdict(list)
        for node in nodes:
            self._descriptions[node.description].append(node)

    def find(self, name: object, near: int | None = None) -> SubtaskNode:
        """A description is looked for in the task `near` first."""
        if not isinstance(name, str):
            raise InvalidInput(f"Name a subtask by object, id or description, not {name!r}.")
        if node := self._ids.get(name.strip()):
            return node
        found = self._descriptions.get(name.strip(), [])
        found = [node for node in found if node.task == near] or found
        if len(found) > 1:
            raise InvalidInput(f"Several subtasks are called {shorten(name, 80)!r}. Use an id.")
        if not found:
            raise NotFound(f"The plan has no subtask {shorten(name, 80)!r}.")
        return found[0]
