"""Values drawn from the installed SDKs' own request types, with unknown fields mixed in."""

import base64
import collections.abc
import enum
import functools
import types
import typing

import typing_extensions as te

from tests.support.histories import png

_WRAPPERS = (te.Required, te.NotRequired, te.Annotated, te.ReadOnly)
_UNIONS = (typing.Union, types.UnionType)
_MARKERS = ("cache_control", "prompt_cache_breakpoint")
_IMAGE = png(40, 30)


def members(kind):
    """The dict types of a union, however it is nested or listed."""
    if te.is_typeddict(kind):
        return [kind]
    if te.get_origin(kind) in (typing.Literal, te.Literal):
        return []
    inner = te.get_args(kind)[:1] if te.get_origin(kind) in _WRAPPERS else te.get_args(kind)
    return [member for each in inner for member in members(each)]


@functools.cache
def fields(kind):
    return te.get_type_hints(kind, include_extras=True)


def tag(kind, key="type"):
    """The literal by which a union tells this member from the others, if it has one."""
    value = fields(kind).get(key)
    while te.get_args(value):
        value = te.get_args(value)[0]
    return value if isinstance(value, str) else None


def tagged(union, key="type"):
    found = {}
    for member in members(union):
        found.setdefault(tag(member, key), []).append(member)
    return found


class Draw:
    def __init__(self, random, unknown=0.3):
        self.random, self._unknown, self._serial = random, unknown, 0

    def word(self):
        self._serial += 1
        return f"w{self._serial}"

    def some(self, make, least=0, most=3):
        return [make() for _ in range(self.random.randint(least, most))]

    def one(self, kinds, **given):
        return self.value(self.random.choice(kinds)) | given

    def value(self, kind, name="", depth=0):
        origin, inner = te.get_origin(kind), te.get_args(kind)
        if origin in _WRAPPERS:
            return self.value(inner[0], name, depth)
        if origin in (typing.Literal, te.Literal):
            return self.random.choice(inner)
        if origin in _UNIONS:
            plain = [each for each in inner if _is_data(each)]
            return self.value(self.random.choice(plain or [object]), name, depth)
        if te.is_typeddict(kind):
            return self._dict(kind, depth)
        if isinstance(kind, type) and issubclass(kind, enum.Enum):
            return self.random.choice(list(kind)).value
        if origin in (dict, collections.abc.Mapping) or kind in (object, dict, typing.Any):
            return {"key": self.word()}
        if inner:
            return self.some(lambda: self.value(inner[0], name, depth + 1), 1, 2)
        if kind is bytes:
            return base64.b64encode(self.word().encode()).decode()
        simple = {bool: self.random.random() < 0.5, int: 3, float: 0.5}
        return simple.get(kind, _IMAGE if name == "data" else self.word())

    def _dict(self, kind, depth):
        made = {
            name: self.value(field, name, depth + 1)
            for name, field in fields(kind).items()
            if te.get_origin(field) is te.Required
            or (name not in _MARKERS and depth < 5 and self.random.random() < 0.4)
        }
        return self.with_unknown(made)

    def with_unknown(self, data):
        is_added = self.random.random() < self._unknown
        return data | ({"new_field": {"value": [self.word(), None]}} if is_added else {})


def _is_data(kind):
    """Not None, an open file or one of the SDK's response classes."""
    kind = te.get_args(kind)[0] if te.get_origin(kind) is te.Annotated else kind
    if te.get_origin(kind) in _UNIONS:
        return any(map(_is_data, te.get_args(kind)))
    is_file = "IO" in str(kind)[:12] or "PathLike" in str(kind)[:16]
    return kind is not type(None) and not hasattr(kind, "model_fields") and not is_file
