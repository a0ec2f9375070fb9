"""From our count to a provider's: by the model's name at first, then by its reported usage."""

import math
import re

from msgspec import Struct

FAR_BELOW = 0.75
MOST_SCALE = 4.0
_UNSEEN = 1.04


def margin(model: str) -> float:
    """How far a model's tokenizer is taken to exceed o200k until a reply reports its usage."""
    if "claude" in model:
        return 1.25 if is_early_claude(model) else 1.5
    return 1.0 if not model or is_openai(model) else 1.2


def is_openai(model: str) -> bool:
    return bool(re.search(r"gpt-|codex|(^|/)o\d", model))


def is_early_claude(model: str) -> bool:
    return bool(re.search(r"claude-[23]|claude-[a-z]+-4(?![-.][7-9]\b)", model))


class Correction(Struct, frozen=True):
    """Turns our count into the provider's, and back.

    A provider that counted less than we did is believed only up to the size that it has seen.
    """

    scale: float = 1.0
    offset: int = 0
    seen: int = 0

    @classmethod
    def from_usage(cls, counted: int, reported: int) -> "Correction | None":
        """What one reply teaches, or None when it reports too little to be believed."""
        if counted <= 0 or reported < counted * FAR_BELOW:
            return None
        # In a short prompt the provider's fixed preamble would pass for a huge ratio.
        scale = min(reported / counted, max(2.0, (reported - 600) / counted), MOST_SCALE)
        return cls(scale, max(0, round(reported - scale * counted)), counted)

    @property
    def _beyond(self) -> float:
        """The scale for text that the provider has not seen, which its tokenizer may like less."""
        return self.scale * _UNSEEN if self.seen and self.scale > 1 else max(self.scale, 1.0)

    def apply(self, counted: int) -> int:
        known = min(counted, self.seen)
        scaled = known * self.scale + (counted - known) * self._beyond
        return self.offset + math.ceil(scaled - 1e-6)

    def room(self, budget: int) -> int:
        """The largest count that stays within `budget` once it is corrected."""
        free = budget - self.offset
        known = min(free / self.scale, self.seen)
        return math.floor(known + (free - known * self.scale) / self._beyond + 1e-7)
