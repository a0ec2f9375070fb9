"""One page of a long list."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")
PAGE = 50


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    items: Sequence[T]
    number: int
    start: int
    total: int

    @property
    def pages(self) -> int:
        return _pages(self.total)


def page_of(total: int, number: int, between: Callable[[int, int], Sequence[T]]) -> Page[T]:
    """A number beyond the last page gives the last, since a list may have shrunk."""
    number = max(1, min(number, _pages(total)))
    start = (number - 1) * PAGE
    return Page(between(start, min(start + PAGE, total)), number, start, total)


def sliced(items: Sequence[T], number: int) -> Page[T]:
    return page_of(len(items), number, lambda start, stop: items[start:stop])


def _pages(total: int) -> int:
    return max(1, math.ceil(total / PAGE))
