"""Reading one call: what makes it the same as another, and whether it may change anything."""

from msgspec import Struct

from turnfold.calls.effects import effect_of
from turnfold.state.converting import fingerprint
from turnfold.text import safe_text, shorten


class Call(Struct, array_like=True):
    name: str
    key: str
    """The same for identical calls."""
    label: str
    looks: bool
    """Whether it plainly changes nothing. When in doubt, it may."""
    scripted: bool
    """Whether it runs commands, which may change things even though it fails."""
    turn: int = 0


def read_call(name: str, text: str) -> Call:
    """`text` has the arguments. Their order, their spacing and commentary do not count."""
    effect = effect_of(name, text)
    label = safe_text(f"{shorten(name, 64)}({shorten(effect.arguments, 120)})")
    return Call(
        name, fingerprint(name, effect.arguments), label, effect.looks, bool(effect.command)
    )
