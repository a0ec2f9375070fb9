"""Stored events keep their tags, fields and places, also those that no frozen store holds.

To pin what a change adds: python -m tests.stores.test_events > tests/stores/events.txt
"""

from pathlib import Path

from msgspec import inspect

import turnfold
from turnfold.events.log import Event

PINNED = Path(__file__).with_name("events.txt")


def kinds(base):
    for kind in base.__subclasses__():
        if kind.__struct_config__.tag and kind.__module__.startswith("turnfold."):
            yield kind
        yield from kinds(kind)


def lines(path, kind):
    """A line for each value that it can hold."""
    match kind:
        case inspect.StructType():
            yield path
            for place, field in enumerate(kind.fields):
                name = f"{path}[{place}]" if kind.array_like else f"{path}.{field.encode_name}"
                yield from lines(name, field.type)
                if not field.required:  # which is left out when stored, and so can never change
                    made = field.default_factory
                    yield f"{name} defaults to {made() if callable(made) else field.default!r}"
        case inspect.LiteralType():
            yield from (f"{path}: {value!r}" for value in kind.values)
        case inspect.UnionType():
            yield from (line for each in kind.types for line in lines(path, each))
        case inspect.CollectionType():
            yield from lines(f"{path}[]", kind.item_type)
        case _:
            yield f"{path}: {type(kind).__name__.removesuffix('Type').lower()}"


def stored():
    turnfold.open(store=":memory:")  # which loads every kind of event
    described = map(inspect.type_info, kinds(Event))
    return {line for kind in described for line in lines(kind.tag, kind)}


def test_the_stored_events_are_exactly_what_is_pinned():
    pinned, present = set(PINNED.read_text().splitlines()), stored()
    assert not pinned - present, "Released stores hold these"
    assert not present - pinned, "Pin these. A new field needs a default"


if __name__ == "__main__":
    print("\n".join(sorted(stored())))
