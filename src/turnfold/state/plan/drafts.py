"""Checking new subtasks, and working out what they depend on, before anything is recorded."""

import graphlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from turnfold.errors import InvalidInput, NotFound
from turnfold.state.plan.tree import Draft, Names, Status, SubtaskNode, Tree, find_subtask, rewired
from turnfold.text import shorten

MOST_NODES = 5_000
LONGEST_DESCRIPTION = 10_000
LONGEST_ID = 100


class NewSubtask(NamedTuple):
    """`needs` has names of subtasks, and places among those that are added together."""

    description: str
    id: str
    status: Status
    needs: list[int | str]


def described(text: object, what: str, longest: int = LONGEST_DESCRIPTION) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput(f"{what} must be text, and not blank: got {ascii(text)[:80]}.")
    if len(text) > longest:
        raise InvalidInput(f"{what} may have {longest:,} characters, not {len(text):,}.")
    return text.strip()


class Drafts:
    """Subtasks on their way into a task.

    `numbers` has the number of each that was given, and `new` those that have to be recorded.
    """

    def __init__(
        self, tree: Tree, task: int, given: Sequence[NewSubtask], dropping: set[int] | None = None
    ) -> None:
        """A replan gives `dropping`. Otherwise, what the task has ever had is not added again."""
        self._tree, self._task, self._dropping = tree, task, dropping or set()
        self.numbers: list[int] = []
        new: list[NewSubtask] = []
        matched: Counter[str] = Counter()
        for subtask in given:
            twins = tree.names.called(subtask.description, task) if dropping is None else []
            twin = next(iter(twins[matched[subtask.description] :]), None)
            if twin and subtask.id in ("", twin.id):
                matched[subtask.description] += 1
                self.numbers.append(twin.number)
            else:
                self.numbers.append(len(tree.subtasks) + len(new))
                new.append(subtask)
        if max(len(tree.subtasks) + len(new), task + 1) > MOST_NODES:
            raise InvalidInput(f"A goal may have {MOST_NODES:,} tasks, and as many subtasks.")
        nodes = [
            SubtaskNode(len(tree.subtasks) + place, task, id_, new[place].description)
            for place, id_ in enumerate(self._ids(new))
        ]
        self._names = Names(nodes)
        self.new = tuple(map(self._draft, nodes, new))
        self._refuse_cycles(nodes)

    def _ids(self, new: Sequence[NewSubtask]) -> list[str]:
        """Those that were chosen, and for the others the next free ones, such as "2.3"."""
        chosen: set[str] = set()

        def is_taken(id_: str) -> bool:
            old = self._tree.names.with_id(id_)
            return id_ in chosen or any(not (n.dropped or n.number in self._dropping) for n in old)

        for id_ in filter(None, (subtask.id for subtask in new)):
            if is_taken(id_):
                raise InvalidInput(f"Two subtasks have the id {id_!r}. Give each its own.")
            chosen.add(id_)
        tasks, ids = self._tree.tasks, []
        count = tasks[self._task].added if self._task < len(tasks) else 0
        for subtask in new:
            count += 1
            while not subtask.id and is_taken(f"{self._task + 1}.{count}"):
                count += 1
            ids.append(subtask.id or f"{self._task + 1}.{count}")
        return ids

    def _draft(self, node: SubtaskNode, subtask: NewSubtask) -> Draft:
        node.depends_on = list(dict.fromkeys(map(self._number_of, subtask.needs)))
        status: Status = "pending" if subtask.status == "in_progress" else subtask.status
        return Draft(node.id, node.description, tuple(node.depends_on), status)

    def _number_of(self, needed: int | str) -> int:
        if isinstance(needed, int):
            return self.numbers[needed]
        try:
            node = find_subtask(needed, self._task, [self._tree.names, self._names], self._dropping)
        except NotFound as error:
            raise InvalidInput(f"{error} Add it before what depends on it, or with it.") from None
        if node.status == "cancelled":
            raise InvalidInput(f"Subtask {node.id} was cancelled, so nothing can depend on it.")
        return node.number

    def _refuse_cycles(self, new: Sequence[SubtaskNode]) -> None:
        """Old subtasks can be in a cycle only after a replan, which makes them need new ones."""
        dropping, numbers = self._dropping, [node.number for node in new]
        old = (n for n in self._tree.in_order() if n.number not in dropping) if dropping else ()
        nodes = {node.number: node for node in (*old, *new)}
        graph = {n: rewired(node.depends_on, dropping, numbers) for n, node in nodes.items()}
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            ring = [repr(shorten(nodes[n].description, 40)) for n in reversed(error.args[1])]
            shown = " needs ".join(ring if len(ring) < 9 else [*ring[:7], "…", ring[-1]])
            raise InvalidInput(f"These subtasks form a cycle: {shown}. Drop a link.") from None
