"""`conversation.values`."""

import reprlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from itertools import chain, islice
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from turnfold.errors import InvalidInput
from turnfold.events.log import Event, Log, Record
from turnfold.formats.plain import safe
from turnfold.state.conversion import jsonable
from turnfold.state.own_calls import call_key, is_undone
from turnfold.state.values.codec import Unstorable, pack, unpack
from turnfold.state.values.events import (
    Added,
    AllLimited,
    Choices,
    Hidden,
    KeyEvent,
    KeyLimited,
    Keys,
    Removed,
    Shown,
)

LONGEST_KEY = 400


class _Pair(NamedTuple):
    value: Any
    timestamp: datetime


class TimedValue(_Pair):
    """It unpacks as `value, timestamp`."""

    context: str | None = None
    """The context that wrote it, or None if that was not recorded."""
    taken_back: bool = False
    """Whether it is a note from turns that were taken back, which the model no longer gets."""


class Values:
    """Keys whose values keep their history. They belong to the whole conversation."""

    def __init__(self, log: Log, context: str = "main") -> None:
        self._log = log
        self._context = context

    def add(self, key: str, value: Any) -> None:
        """Append a value to the key's history."""
        self._write({_checked(key): value}, replaces=False)

    def set(self, key: str, value: Any) -> None:
        """Replace the key's history with this one value."""
        self._write({_checked(key): value}, replaces=True)

    def update(self, mapping: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Set every pair, or none."""
        try:
            pairs = dict(mapping)
        except (TypeError, ValueError):
            raise InvalidInput(f"update takes a mapping, not {type(mapping).__name__}.") from None
        self._write({_checked(key): value for key, value in pairs.items()}, replaces=True)

    def remove(self, key: str) -> bool:
        """Remove the key and its history, also from the next prompt. False if it had no value."""
        log = self._log
        with log.writing():
            if not (last := next(history(log, _checked(key)), None)):
                return False
            log.emit(Removed(key, 0, _extent(log, key)[1]))
            _release(log, key, 0)
            if key in log.view(Choices).shown or key in log.view(Choices).unnoted:
                log.emit(Hidden(key, withdrawn=True))
                if not cast(Added, last.event).note:  # the program's choice holds for later values
                    log.emit(Shown(key))
            return True

    def get(self, key: str, default: Any = None) -> Any:
        """The key's latest value, leaving out notes that were taken back."""
        with self._log.reading():
            record = next(self._standing(key), None)
            return value_of(self._log, record) if record else default

    def get_history(self, key: str) -> list[Any]:
        """The key's values, oldest first, in a new list, without notes that were taken back."""
        with self._log.reading():
            return [value_of(self._log, record) for record in self._standing(key)][::-1]

    def get_timed_history(self, key: str) -> list[TimedValue]:
        """Each value with when and by which context it was added, and whether it was taken back."""
        with self._log.reading():
            return [timed(self._log, record) for record in history(self._log, _checked(key))][::-1]

    def keys(self) -> list[str]:
        """Every key that has a value, in the order of first use."""
        with self._log.reading():
            names = self._log.view(Keys).names
            return [key for key, is_note in names.items() if not is_note or key in self]

    def limit_history(self, limit: int | None, key: str | None = None) -> None:
        """Keep only the last `limit` values of every key, or of one, whose own limit then wins.

        None lifts the limit. Values that were dropped do not come back.
        """
        if limit is not None and (type(limit) is not int or not 0 < limit < 2**63):
            raise InvalidInput(f"A limit is a whole number from 1, or None, not {limit!r}.")
        log, wanted = self._log, limit or 0
        with log.writing():
            for_all = log.view(Choices).limit
            if key is not None:
                length, own = _extent(log, _checked(key))
                if wanted != own:
                    log.emit(KeyLimited(key, _capped(length, wanted or for_all), wanted))
            elif wanted != for_all:
                log.emit(AllLimited(wanted))
            for name in _objects(log) if key is None else [key]:
                _release(log, name, _extent(log, name)[0])

    def show_in_brief(self, *keys: str) -> None:
        """Show the model the latest value of these keys, now and whenever it changes."""
        with self._log.writing():
            for key in map(_checked, keys):
                if key not in self._log.view(Choices).shown:
                    self._log.emit(Shown(key))

    def hide_from_brief(self, *keys: str) -> None:
        """Take these keys out of the next prompt, which forces a fold. Their values stay."""
        with self._log.writing():
            for key in map(_checked, keys):
                if key in self._log.view(Choices).shown:
                    self._log.emit(Hidden(key, withdrawn=key in self))

    def __contains__(self, key: object) -> bool:
        with self._log.reading():
            return _is_key(key) and any(self._standing(cast(str, key)))

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def _standing(self, key: str) -> Iterator[Record]:
        """What a program reads may go into a prompt, where nothing would mark it as taken back."""
        return (r for r in history(self._log, _checked(key)) if stands(self._log, r))

    def _write(self, pairs: dict[str, Any], *, replaces: bool) -> None:
        log = self._log
        events = [_event(key, value, log.in_memory) for key, value in pairs.items()]
        with log.writing():
            records = [append(log, event, self._context, replaces) for event in events]
            for record, (key, value) in zip(records, pairs.items(), strict=True):
                if log.in_memory:
                    _objects(log).setdefault(key, OrderedDict())[record.seq] = value
                    _release(log, key, cast(Added, record.event).length)
                if key in log.view(Choices).shown:
                    log.emit(Shown(key))
                elif key in log.view(Choices).unnoted:  # no rewind may show the program's value
                    log.emit(Hidden(key))


def append(log: Log, event: Added, context: str, replaces: bool = False) -> Record:
    """Emit the event with its key's new standing."""
    length, own = _extent(log, event.name)
    length = 1 if replaces else _capped(length + 1, own or log.view(Choices).limit)
    return log.emit(replace(event, length=length, limit=own, context=context))


def history(log: Log, key: str) -> Iterator[Record]:
    """The key's values, the newest first, with those that were taken back."""
    records = log.read("value", key, reverse=True)
    if newest := next(records, None):
        added = (r for r in chain([newest], records) if isinstance(r.event, Added))
        yield from islice(added, _length_after(log, newest))


def timed(log: Log, record: Record) -> TimedValue:
    value = TimedValue(value_of(log, record), record.timestamp)
    value.context, value.taken_back = _writer(log, record) or None, not stands(log, record)
    return value


def stands(log: Log, record: Record) -> bool:
    """False for a note whose turn was taken back."""
    event = cast(Added, record.event)
    key = call_key(event.name, event.value) if event.note else ""
    return not key or not is_undone(log, record.seq, _writer(log, record), key)


def _writer(log: Log, record: Record) -> str:
    event = cast(Added, record.event)
    if event.note and not event.context:  # in format 0001, only the next event names it
        return cast(Shown, log.get(record.seq + 1).event).known_to
    return event.context


def value_of(log: Log, record: Record) -> Any:
    event = cast(Added, record.event)
    held = _objects(log).get(event.name)
    if held and record.seq in held:
        return held[record.seq]
    return f"<{event.unstorable}>" if event.unstorable else unpack(event.value)


def as_json(value: Any) -> Any:
    """Any value as JSON that is safe to send, to look at."""
    try:
        return safe(jsonable(value, "The value"))
    except InvalidInput:  # only memory can hold one so deep
        return safe(reprlib.repr(value))


def storable(log: Log, record: Record) -> Event:
    """A log's event, fit to be copied from memory to a disk. Raises if its value is not."""
    event = record.event
    if not isinstance(event, Added) or record.seq not in _objects(log).get(event.name, {}):
        return event
    return replace(event, value=_event(event.name, value_of(log, record), False).value)


def _event(key: str, value: Any, in_memory: bool) -> Added:
    try:
        return Added(key, 1, value=pack(value))
    except Unstorable as kind:
        if in_memory:
            return Added(key, 1, unstorable=type(value).__qualname__)
        raise InvalidInput(
            f"The value for {key!r} cannot be stored, because of the type {kind}. Convert it to "
            "JSON-like data, a dataclass or a Pydantic model, or use store=':memory:'."
        ) from None


def _extent(log: Log, key: str) -> tuple[int, int]:
    """The length of the key's history, and its own limit."""
    newest = next(log.read("value", key, reverse=True), None)
    return (_length_after(log, newest), cast(KeyEvent, newest.event).limit) if newest else (0, 0)


def _length_after(log: Log, newest: Record) -> int:
    """A limit for all keys may have come since the key's newest event."""
    event = cast(KeyEvent, newest.event)
    since = (limit for seq, limit in log.view(Choices).limits if seq > newest.seq and limit)
    return event.length if event.limit else min([event.length, *since])


def _capped(length: int, limit: int) -> int:
    return min(length, limit or length)


def _objects(log: Log) -> dict[str, OrderedDict[int, Any]]:
    """The very objects that an in-memory conversation was given, by key and `seq`."""
    return cast(dict[str, OrderedDict[int, Any]], log.local.setdefault("values", {}))


def _release(log: Log, key: str, length: int) -> None:
    held = _objects(log).get(key)
    while held and len(held) > length:
        held.popitem(last=False)


def _is_key(key: object) -> bool:
    return isinstance(key, str) and len(key) <= LONGEST_KEY


def _checked(key: str) -> str:
    if not _is_key(key):
        raise InvalidInput(f"A key is text of up to {LONGEST_KEY} characters, not {key!a:.80}.")
    return str.__str__(key)
