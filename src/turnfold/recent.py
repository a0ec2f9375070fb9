"""A cache that forgets what was put in longest ago."""

from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import Generic, TypeVar

V = TypeVar("V")


class Recent(Generic[V]):
    """The values that were put last, up to a number and a total size. Threads may share it."""

    def __init__(self, most: int, most_size: int = 0) -> None:
        self._most, self._most_size = most, most_size
        self._values: OrderedDict[Hashable, V] = OrderedDict()
        self._sizes: dict[Hashable, int] = {}

    def get(self, *key: Hashable) -> V | None:
        return self._values.get(key)

    def pop(self, *key: Hashable) -> V | None:
        self._sizes.pop(key, None)
        return self._values.pop(key, None)

    def put(self, value: V, *key: Hashable, size: int = 0) -> V:
        with suppress(KeyError):  # another thread has dropped it meanwhile
            self._values[key] = value
            self._values.move_to_end(key)
            if size:
                self._sizes[key] = size
            while len(self._values) > self._most or sum(self._sizes.values()) > self._most_size:
                self._sizes.pop(self._values.popitem(last=False)[0], None)
        return value
