"""Copies of attached state that refuse changes, which would otherwise be lost in silence."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, Self, TypeVar

from turnfold.errors import InvalidInput

T = TypeVar("T")


def refuse(what: str, remedy: str) -> NoReturn:
    raise InvalidInput(f"{what} is derived from the log and cannot be changed so. Use {remedy}.")


class GuardedList(list[T]):
    """With `add`, appending is recorded: it takes the new items and returns the whole list."""

    def __init__(
        self,
        items: Iterable[T],
        what: str,
        remedy: str,
        add: Callable[[list[T]], list[T]] | None = None,
    ) -> None:
        super().__init__(items)
        self._what, self._remedy, self._add = what, remedy, add

    def append(self, item: T) -> None:
        self.extend([item])

    def extend(self, items: Iterable[T]) -> None:
        if self._add is None:
            self._refuse()
        list.__setitem__(self, slice(None), self._add(list(items)))

    def __iadd__(self, items: Iterable[T]) -> Self:  # type: ignore[override, misc]
        self.extend(items)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        refuse(self._what, self._remedy)

    insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __imul__ = _refuse


class GuardedDict(dict[str, T]):
    def __init__(self, items: Mapping[str, T], what: str, remedy: str) -> None:
        super().__init__(items)
        self._what, self._remedy = what, remedy

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        refuse(self._what, self._remedy)

    update = pop = popitem = clear = setdefault = _refuse
    __setitem__ = __delitem__ = __ior__ = _refuse
