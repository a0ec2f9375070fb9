"""Checking new subtasks, and working out what they depend on, before anything is recorded."""

import graphlib
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, get_args

from turnfold.errors import InvalidInput, NotFound
from turnfold.state.plan.nodes import Subtask, listed
from turnfold.state.plan.tree import (
    BY_ID,
    FINISHED,
    Draft,
    Names,
    Status,
    SubtaskNode,
    Tree,
    add_names,
    rewired,
)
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
    subtasks = []
    for item in listed(given):
        if isinstance(item, Mapping):
            if "description" not in item or {*item} - {"description", "depends_on", "id", "status"}:
                raise InvalidInput("A subtask takes a description, and may have depends_on and id.")
            item = Subtask(**item)
        subtask = item if isinstance(item, Subtask) else Subtask(item)
        described(subtask.description, "A subtask's description")
        if subtask.id != "":
            described(subtask.id, "A subtask's id", LONGEST_ID)
        if subtask.status not in get_args(Status):
            raise InvalidInput(f"A status must be one of {', '.join(get_args(Status))}.")
        subtasks.append(subtask)
    return subtasks


def find_subtask(
    name: object, near: int | None, indexes: Sequence[Names], dropping: Container[int] = ()
) -> SubtaskNode:
    """By its id, or else by its description, which is looked for in the task `near` first."""
    text = described(name, "A subtask's id or description")
    for where in (BY_ID, near, None):
        nodes = (node for names in indexes for node in names.get((text, where), ()))
        live = [node for node in nodes if not node.dropped and node.number not in dropping]
        # Work that is done again has the description of work that is finished.
        found = [node for node in live if node.status not in FINISHED] or live
        if len(found) > 1:
            raise InvalidInput(f"Several subtasks are called {shorten(text, 80)!r}. Use an id.")
        if found:
            return found[0]
    raise NotFound(f"The plan has no subtask {shorten(text, 80)!r}.")


class Drafts:
    """Subtasks on their way into a task.

    `numbers` has the number of each that was given, and `new` those that have to be recorded.
    """

    def __init__(
        self, tree: Tree, task: int, given: Sequence[Subtask], dropping: set[int] | None = None
    ) -> None:
        """A replan gives `dropping`. Otherwise, what the task has ever had is not added again."""
        self._tree, self._task, self._dropping = tree, task, dropping or set()
        self.numbers: list[int] = []
        new: list[Subtask] = []
        matched: Counter[str] = Counter()
        for subtask in given:
            text = subtask.description.strip()
            twins = tree.names.get((text, task), [])[matched[text] :] if dropping is None else []
            if twins and subtask.id.strip() in ("", twins[0].id):
                matched[text] += 1
                self.numbers.append(twins[0].number)
            else:
                self.numbers.append(len(tree.subtasks) + len(new))
                new.append(subtask)
        if max(len(tree.subtasks) + len(new), task + 1) > MOST_NODES:
            raise InvalidInput(f"A goal may have {MOST_NODES:,} tasks, and as many subtasks.")
        nodes = [
            SubtaskNode(len(tree.subtasks) + place, task, id_, new[place].description.strip())
            for place, id_ in enumerate(self._ids([subtask.id.strip() for subtask in new]))
        ]
        self._names = add_names({}, nodes)
        self._given = dict(zip(map(id, given), self.numbers, strict=True))
        self.new = tuple(map(self._draft, nodes, new))
        self._refuse_cycles(nodes)

    def _ids(self, wanted: list[str]) -> Iterator[str]:
        """Those that were chosen, and for the blank ones the next free, such as "2.3"."""
        chosen: set[str] = set()

        def is_taken(id_: str) -> bool:
            old = self._tree.names.get((id_, BY_ID), ())
            return id_ in chosen or any(not (n.dropped or n.number in self._dropping) for n in old)

        for id_ in filter(None, wanted):
            if is_taken(id_):
                raise InvalidInput(f"Two subtasks have the id {id_!r}. Give each its own.")
            chosen.add(id_)
        count = self._tree.tasks[self._task].added if self._task < len(self._tree.tasks) else 0
        for id_ in wanted:
            count += 1
            while not id_ and is_taken(f"{self._task + 1}.{count}"):
                count += 1
            yield id_ or f"{self._task + 1}.{count}"

    def _draft(self, node: SubtaskNode, subtask: Subtask) -> Draft:
        node.depends_on = list(dict.fromkeys(map(self._number_of, listed(subtask.depends_on))))
        # One that is attached elsewhere starts afresh here.
        is_fresh = subtask.task or subtask.status == "in_progress"
        status: Status = "pending" if is_fresh else subtask.status
        return Draft(node.id, node.description, tuple(node.depends_on), status)

    def _number_of(self, needed: object) -> int:
        if id(needed) in self._given:
            return self._given[id(needed)]
        name = (needed.id or needed.description) if isinstance(needed, Subtask) else needed
        try:
            node = find_subtask(name, self._task, [self._tree.names, self._names], self._dropping)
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
