"""Claiming subtasks and running them: in "main", or several at once in contexts of their own."""

import contextvars
import itertools
import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Self

from turnfold import Context, Conversation, Subtask
from turnfold.runtime.caller import name_of
from turnfold.runtime.workbench import KERNEL

_LEASE = 86_400
"""A slow model is silent for long, and a resumed run does not wait for a lease to end."""


class Workers:
    def __init__(
        self,
        conversation: Conversation,
        size: int,
        attempt: Callable[[Subtask, Context], None],
        *,
        apart: bool,
    ) -> None:
        """With `apart`, even a single worker leaves "main" alone."""
        self._in_main = size == 1 and not apart
        self._conversation, self._size = conversation, size
        self._attempt = attempt
        self._busy: dict[int, Subtask] = {}
        """By the number of the kernel that each uses."""
        self._places: dict[Subtask, tuple[int, Context]] = {}
        self._ended: queue.SimpleQueue[tuple[int, BaseException | None]] = queue.SimpleQueue()

    def take(self, subtasks: Iterable[Subtask]) -> None:
        """Start as many of these as there is room for."""
        for subtask in subtasks:
            free = [kernel for kernel in range(self._size) if kernel not in self._busy]
            if not free:
                return
            if subtask in self._busy.values():
                continue
            kernel, context = self._places.get(subtask) or (free[0], self._context_for(subtask))
            kernel = kernel if kernel in free else free[0]
            self._claim(subtask, context)
            self._busy[kernel], self._places[subtask] = subtask, (kernel, context)
            if self._size == 1:
                self._attempt(subtask, context)
                self._ended.put((kernel, None))
            else:
                job = (self._work, kernel, subtask, context)
                threading.Thread(
                    target=contextvars.copy_context().run, args=job, daemon=True
                ).start()

    def wait(self) -> bool:
        """Wait for one to end, and raise what it raised. False if none was under way."""
        if not self._busy:
            return False
        kernel, error = self._next_to_end()
        del self._busy[kernel]
        if error:
            raise error
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Those that are under way go as far as they can. Ctrl-C waits for none."""
        while self._size > 1 and self._busy and isinstance(error, Exception | None):
            del self._busy[self._next_to_end()[0]]

    def _next_to_end(self) -> tuple[int, BaseException | None]:
        while True:  # on Windows, Ctrl-C cannot end a wait that has no time limit
            with suppress(queue.Empty):
                return self._ended.get(timeout=0.2)

    def _work(self, kernel: int, subtask: Subtask, context: Context) -> None:
        KERNEL.set(kernel)
        try:
            self._attempt(subtask, context)
        except BaseException as error:
            self._ended.put((kernel, error))
        else:
            self._ended.put((kernel, None))

    def _context_for(self, subtask: Subtask) -> Context:
        """The one that it was cut off in, if any, however many workers that run had."""
        contexts = self._conversation.contexts
        known = set(contexts.get_context_names())
        if subtask.worker in known:
            return contexts.get_context(subtask.worker)
        if self._in_main:
            return self._conversation
        first = f"subtask_{subtask.id}"
        names = itertools.chain([first], (f"{first}_{n}" for n in itertools.count(2)))
        return contexts.get_context(next(n for n in names if n not in known), branch_from="main")

    def _claim(self, subtask: Subtask, context: Context) -> None:
        if not context.plan.claim(name_of(context), subtask=subtask, lease=_LEASE):
            context.plan.release(subtask)
            context.plan.claim(name_of(context), subtask=subtask, lease=_LEASE)
