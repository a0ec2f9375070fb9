"""Working through a plan: taking a subtask, saying how it went, and moving on."""

import threading
from typing import NamedTuple

from turnfold.errors import InvalidInput, NotFound
from turnfold.events.log import Log
from turnfold.state.loops import Watched
from turnfold.state.loops.events import Escalated, Progressed
from turnfold.state.plan.attaching import Link, link_of
from turnfold.state.plan.drafting import LONGEST_ID, Names, described
from turnfold.state.plan.events import Hold, Left, Marked, Released, Started, Status
from turnfold.state.plan.nodes import Subtask
from turnfold.state.plan.standing import DEFAULT_LEASE, Standing
from turnfold.state.plan.tree import SubtaskNode, Tree
from turnfold.text import safe_text, shorten

LONGEST_LEASE = 1e10
"""As good as for ever, and unlike infinity it survives an export as JSON."""


class _Claimed(NamedTuple):
    goal: int
    subtask: int
    touched: int
    """The `seq` at which this thread last changed the subtask."""


class _Held(threading.local):
    """This thread's claim, so that workers who share a context each finish their own."""

    claim: _Claimed | None = None


class Work:
    """Its methods run inside a writing block of the log."""

    def __init__(self, log: Log, context: str) -> None:
        self._log = log
        self._context = context
        self._held = _Held()

    def active(self) -> SubtaskNode | None:
        tree = self._log.view(Tree)
        if (claim := self._held.claim) and claim.goal == tree.goal:
            node = tree.subtasks[claim.subtask]
            if node.touched == claim.touched:
                return node
        return tree.current(self._context)

    def claim(
        self, worker: str | None, subtask: Subtask | str | None, lease: float
    ) -> SubtaskNode | None:
        name = "" if worker is None else described(worker, "A worker's name", LONGEST_ID)
        if isinstance(lease, bool) or not isinstance(lease, int | float) or not lease >= 0:
            raise InvalidInput(f"lease must be a number of seconds, not {lease!r}.")
        standing = Standing(self._log)
        if subtask is None:
            node = next(standing.ready(self._context), None)
        else:
            node = self.find(subtask)
            if not standing.can_start(node, self._context) and not self._is_own(node, name):
                return None
        if node:
            self._start(node, "claimed", name, float(min(lease, LONGEST_LEASE)))
            self._held.claim = _Claimed(standing.tree.goal, node.number, node.touched)
        return node

    def advance(self) -> bool:
        standing = Standing(self._log)
        node, cursor = self.active(), standing.tree.cursors.get(self._context)
        self._held.claim = None
        # A change of plan has already moved the context on, to a subtask that is not to be missed.
        offered = cursor and cursor.how == "offered" and node and standing.status(node) == "pending"
        if following := node if offered else standing.following(self._context):
            self._start(following, "advanced", "", DEFAULT_LEASE)
        elif node and node.status in ("completed", "blocked"):
            self._log.emit(Left(self._context))
        return following is not None

    def offer(self, how: Hold, numbers: list[int]) -> None:
        """Make the first of these that can start the active subtask."""
        standing = Standing(self._log)
        nodes = (standing.tree.subtasks[number] for number in numbers)
        free = (n for n in nodes if not n.dropped and standing.status(n) == "pending")
        if node := next((n for n in free if not any(standing.unmet(n))), None):
            self._held.claim = None
            self._log.emit(Started(self._context, node.number, how))

    def mark(self, success: bool, reason: str, subtask: Subtask | str | None) -> None:
        node = self._to_mark() if subtask is None else self.find(subtask)
        if node is None or node.status == ("completed" if success else "blocked"):
            return
        allowed = self._log.view(Watched, self._context).watch.patience.limits().failures
        failed: Status = "blocked" if node.failures + 1 >= allowed else "failed"
        own = node is self.active()
        self._log.emit(Marked(node.number, "completed" if success else failed, reason))
        if own and self._held.claim:
            self._held.claim = _Claimed(self._held.claim.goal, node.number, node.touched)
        if success:
            self._log.emit(Progressed(self._context))
        elif failed == "blocked":
            what, why = (safe_text(shorten(text, 200)) for text in (node.description, reason))
            self._log.emit(Escalated(self._context, what, node.failures, why))

    def release(self, subtask: Subtask | str | None) -> None:
        node = self.active() if subtask is None else self.find(subtask)
        if node is None:
            raise InvalidInput("There is no active subtask to release. Name one.")
        if node.status == "completed":
            raise InvalidInput(f"Subtask {node.id} is completed. To do it again, use replan().")
        own = node is self._log.view(Tree).current(self._context)
        was_blocked = node.status == "blocked"
        self._log.emit(Released(node.number))
        if was_blocked:
            self._log.emit(Progressed(self._context))
            if own or not self.active():
                self.offer("offered", [node.number])

    def find(self, subtask: Subtask | str) -> SubtaskNode:
        tree = self._log.view(Tree)
        if isinstance(subtask, Subtask) and (link := link_of(subtask)):
            self.require_current(link)
            if (node := tree.subtasks[link.number]).dropped:
                raise NotFound(f"Subtask {node.id} was replaced when its task was replanned.")
            return node
        name = subtask.id or subtask.description if isinstance(subtask, Subtask) else subtask
        here = tree.current(self._context)
        return Names(list(tree.in_order())).find(name, here.task if here else None)

    def require_current(self, link: Link) -> None:
        if link.goal_ref != self._log.ref(self._log.view(Tree).goal):
            raise InvalidInput("That belongs to another goal than this plan's. Use plan.goal.")

    def _to_mark(self) -> SubtaskNode | None:
        standing = Standing(self._log)
        tree, claim = standing.tree, self._held.claim
        if claim and claim.goal == tree.goal:
            claimed = tree.subtasks[claim.subtask]
            if claimed.taken_over > claim.touched:
                raise InvalidInput(
                    f"Subtask {claimed.id} was taken over when its lease ran out. "
                    "Use claim() to get another."
                )
        if (node := self.active()) or standing.goal_status() == "completed":
            return node
        raise InvalidInput(
            "There is no active subtask. Add one with add_task(), or take one with claim()."
        )

    def _is_own(self, node: SubtaskNode, worker: str) -> bool:
        if not (claim := node.claim):
            here = self._log.view(Tree).holder(node) == self._context
            return here and node.status in ("pending", "failed")
        if (claim.context, claim.worker) != (self._context, worker):
            return False
        # Many workers may share the main context, so there only a name or a thread proves it.
        named = bool(worker) or self._context != "main" or claim.how != "claimed"
        return named or (self._held.claim is not None and self._held.claim.touched == node.touched)

    def _start(self, node: SubtaskNode, how: Hold, worker: str, lease: float) -> None:
        takes_over = node.claim is not None and not self._is_own(node, worker)
        self._log.emit(Started(self._context, node.number, how, worker, lease, takes_over))
