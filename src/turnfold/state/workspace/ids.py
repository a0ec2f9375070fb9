"""Internal ids: telling them from names, and replacing them in what the model reads."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import quote

from turnfold.state.workspace.facts import Facts, split_name

NAMELESS = "upload"

_HEX = "[0-9a-fA-F]"
_UUID = rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}|{_HEX}{{32,64}}"
# Shorter ids need the double underscore, and a mix that no date or word has.
_SHORT = rf"(?={_HEX}*[a-fA-F])(?={_HEX}*\d){_HEX}{{8,}}|(?=[A-Z]*\d)[0-9A-Z]{{26}}"
_PREFIX = re.compile(rf"(?:((?:file[-_])?(?:{_UUID}))(?:__|[-_])|({_SHORT})__)(?=[^.])")
_JOINTS = ("__", "_", "-", "/", "\\")
_WORD_BEFORE = re.compile(r"(?<!\\)[A-Za-z0-9]\Z|[A-Za-z0-9][-_]\Z")
_WORD_AFTER = re.compile(r"[-_]?[A-Za-z0-9]")
_OPAQUE = re.compile(rf"{_UUID}|(?=[A-Za-z]*\d)[A-Za-z0-9]{{12}}")
_UNMISTAKABLE = 16


def strip_ids(stored: str, file_id: str = "") -> tuple[str, list[str]]:
    """A stored name without its ids, and what must be replaced with that."""
    name, ids = stored, []
    if file_id and name.startswith(f"{file_id}__"):
        name = name.removeprefix(f"{file_id}__")
    while found := _PREFIX.match(name):
        ids.append(found[1] or found[2])
        name = name[found.end() :]
    stem, extension = split_name(name)
    if re.fullmatch(_UUID, stem):
        return NAMELESS + extension, [*ids, stem]
    if _OPAQUE.search(file_id) and file_id in stem:
        rest = "_".join(filter(None, (part.strip("_-. ") for part in stem.split(file_id))))
        return (rest + extension, [*ids, name]) if rest else (NAMELESS + extension, ids)
    return name, ids


def _stands_alone(id_: str) -> bool:
    """Whether it could not be an ordinary word or number, as "7", "f1" and "data" could."""
    if id_.isdigit() or id_.isalpha():
        return len(id_) >= (7 if id_.isdigit() else 12)
    return len(id_) >= 4


@dataclass(frozen=True, slots=True)
class Rewriter:
    """Replaces ids and stored names with clean names, except inside the real paths in `kept`."""

    ids: dict[str, tuple[str, str]]
    kept: tuple[str, ...]
    shortest: int

    @classmethod
    def of(cls, facts: Facts) -> "Rewriter":
        real = [*map(facts.path_of, facts.files), *facts.made_paths(), *facts.uploads]
        sizes = set(map(len, facts.ids))

        def holds_id(path: str) -> bool:
            pieces = (path[at : at + n] for n in sizes for at in range(len(path) - n + 1))
            return not facts.ids.keys().isdisjoint(pieces)

        return cls(dict(facts.ids), tuple(filter(holds_id, real)), min(sizes, default=0))

    def __call__(self, text: str) -> str:
        if len(text) < self.shortest:
            return text
        spans = [span for id_ in self.ids if id_ in text for span in self._spans(text, id_)]
        if not spans:
            return text
        kept = [(at, at + len(path), path) for path in self.kept for at in _places(text, path)]
        pieces, done = [], 0
        for start, end, name in sorted(kept + spans, key=lambda span: (span[0], -span[1])):
            if start >= done:
                pieces += [text[done:start], name]
                done = end
        return "".join([*pieces, text[done:]])

    def _spans(self, text: str, id_: str) -> Iterator[tuple[int, int, str]]:
        name, given = self.ids[id_]
        is_long, alone = len(id_) >= _UNMISTAKABLE, _stands_alone(id_)
        spellings = (given, json.dumps(given)[1:-1], quote(given))
        tails = [j + spelling for j in (_JOINTS if alone else ("__",)) for spelling in spellings]
        if alone and (extension := split_name(given)[1]):
            tails.append(extension)
        for start in _places(text, id_):
            end = start + len(id_)
            if not is_long and _WORD_BEFORE.search(text, max(0, start - 2), start):
                continue
            if tail := next((tail for tail in tails if text.startswith(tail, end)), ""):
                yield start, end + len(tail), name
            elif alone and text.startswith("__", end):
                # The id is glued to some other name, which is all that the model needs.
                yield start, end + 2, ""
            elif alone:
                goes_on = _WORD_AFTER.match(text, end)
                if not goes_on or (is_long and len(goes_on[0]) == 2):
                    yield start, end, name


def _places(text: str, part: str) -> Iterator[int]:
    at = text.find(part)
    while at >= 0:
        yield at
        at = text.find(part, at + len(part))
