"""What a model call needed from its prompt, judged by what the agent's next action copied."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from turnfold.messages import Message, ToolCall, arguments_of, leaves, text_of

STARVED_SHARE = 0.2  # smaller gaps are mostly common idioms, which a model knows anyway
SHORTEST_NAME, SHORTEST_LINE = 6, 30
MARGIN = 20

# These three bound the work for one call, however long the run is.
LOOK_BACK = 4_000_000
MOST_NEEDS = 1_000
MOST_SIGHTINGS = 200

_WORD = re.compile(r"[\w/.-]+")
_LIKE_CODE = re.compile(r"[/_]|\w\.\w|[a-z][A-Z]|\d[A-Za-z]|[A-Za-z]\d")


def readable(message: Message) -> str:
    """All the text of a message, with no blank lines and single spaces."""
    return _squeezed(_values(p) if isinstance(p, ToolCall) else text_of(p) for p in message.parts)


def _squeezed(texts: Iterable[str]) -> str:
    lines = (" ".join(line.split()) for text in texts for line in text.splitlines())
    return "\n".join(line for line in lines if line)


def _values(call: ToolCall) -> str:
    arguments = arguments_of(call)
    if arguments is None:
        return call.arguments
    return "\n".join(value for _, value in leaves(arguments) if isinstance(value, str))


@dataclass(frozen=True, slots=True)
class Needs:
    """The names and the whole lines that an action copied from the text `earlier`."""

    names: list[str]
    lines: list[str]
    earlier: str

    @classmethod
    def of(cls, calls: Iterable[ToolCall], earlier: str) -> "Needs":
        text = _squeezed(map(_values, calls))
        words = (word.lstrip(".-").rstrip("/.-") for word in _WORD.findall(text))
        names = (word for word in words if len(word) >= SHORTEST_NAME and _LIKE_CODE.search(word))
        lines = (line for line in text.split("\n") if len(line) >= SHORTEST_LINE)

        def copied(candidates: Iterable[str]) -> list[str]:
            distinct = islice(dict.fromkeys(candidates), MOST_NEEDS)
            return [each for each in distinct if earlier.rfind(each) >= 0]

        return cls(copied(names), copied(lines), earlier)

    def __len__(self) -> int:
        return len(self.names) + len(self.lines)

    def missing_from(self, prompt: str) -> tuple[int, int]:
        """How many names and lines the prompt lacks. A name counts only amid its own words."""
        kept = (n in prompt and any(s in prompt for s in self._sightings(n)) for n in self.names)
        return len(self.names) - sum(kept), sum(line not in prompt for line in self.lines)

    def _sightings(self, name: str) -> Iterator[str]:
        """The name with what stood around it on its line, newest first."""
        text, seen = self.earlier, set[str]()
        start = text.rfind(name)
        while start >= 0 and len(seen) < MOST_SIGHTINGS:
            end = start + len(name)
            left = text[max(0, start - MARGIN) : start].split("\n")[-1]
            right = text[end : end + MARGIN].split("\n")[0]
            if (sighting := f"{left}{name}{right}".strip()) not in seen:
                seen.add(sighting)
                yield sighting
            start = text.rfind(name, 0, start)
