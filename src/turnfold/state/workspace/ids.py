"""Uploads' internal ids: telling them from names, and hiding them from the model.

An id is replaced only where the text is naming the file: in the name under which it was stored,
as in `<id>__sales.csv`, or in a sentence, if the id is too random to mean anything else. A cell of
a table, a value in JSON and a URL are data that the model may compute with, so they stay.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast
from urllib.parse import quote

from turnfold.state.workspace.facts import Facts, basename, split_name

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
# A UUID, a ULID, or an id such as providers give. Plain hex is not among them: it may be a
# checksum or a commit, and then it means more than the file.
_RANDOM = re.compile(
    rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}|[0-7](?=.*[G-Z].*[G-Z].*[G-Z].*[G-Z])[0-9A-Z]{{25}}"
    r"|file[-_](?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9-]{8,}"
    r"|(?:[a-z]+[-_])?(?=.*[a-z]\d*[A-Z].*[a-z]\d*[A-Z])(?=.*\d)[A-Za-z0-9]{16,}"
)
_SENTENCE_BEFORE = re.compile(r"(?:[^\W\d][ ]|[^\W\0-\x7f])\Z")
_SENTENCE_AFTER = re.compile(r"[ ][^\W\d]|[^\W\0-\x7f]")
_IN_URL = re.compile(r"://[^\s\"'<>]*\Z")
_LONGEST_URL = 2_000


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


@dataclass(frozen=True, slots=True)
class Rewriter:
    """Replaces ids and stored names with clean names, except inside the real paths in `kept`."""

    ids: dict[str, tuple[str, str]]
    kept: tuple[str, ...]
    shortest: int

    @classmethod
    def of(cls, facts: Facts) -> "Rewriter":
        if known := facts.derived.get("rewriter"):
            return cast(Rewriter, known)
        sizes = set(map(len, facts.ids))

        def holds_id(path: str) -> bool:
            pieces = (path[at : at + n] for n in sizes for at in range(len(path) - n + 1))
            return not facts.ids.keys().isdisjoint(pieces)

        kept = tuple(filter(holds_id, [*facts.by_path, *facts.made_paths(), *facts.uploads]))
        made = facts.derived["rewriter"] = cls(dict(facts.ids), kept, min(sizes, default=0))
        return made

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

    def path(self, path: str) -> str:
        """For a path that was not found. There, an id on its own can only mean its file."""
        last = basename(path)
        known = self.ids.get(last) or self.ids.get(split_name(last)[0])
        return path.removesuffix(last) + known[0] if known else self(path)

    def _spans(self, text: str, id_: str) -> Iterator[tuple[int, int, str]]:
        """Where the text names this id's file, and what to put there."""
        name, given = self.ids[id_]
        is_random = bool(_RANDOM.fullmatch(id_))
        is_opaque = is_random or bool(re.search(_UUID, id_))
        is_stored_name = bool(split_name(id_)[1] and _OPAQUE.search(id_))
        spellings = (given, json.dumps(given)[1:-1], quote(given))
        tails = [
            j + spelling for j in (_JOINTS if is_opaque else ("__",)) for spelling in spellings
        ]
        if is_opaque and (extension := split_name(given)[1]):
            tails.append(extension)
        for start in _places(text, id_):
            end = start + len(id_)
            in_word = _WORD_BEFORE.search(text, max(0, start - 2), start)
            if in_word and len(id_) < _UNMISTAKABLE:
                continue
            if _IN_URL.search(text, max(0, start - _LONGEST_URL), start):
                continue
            tail = next((tail for tail in tails if text.startswith(tail, end)), "")
            if _WORD_AFTER.match(text, end + len(tail)):
                continue
            if tail or is_stored_name or (is_random and _in_sentence(text, start, end)):
                yield start, end + len(tail), name


def _in_sentence(text: str, start: int, end: int) -> bool:
    """Whether a word comes just before, or the line begins here and a word follows."""
    if _SENTENCE_BEFORE.search(text, max(0, start - 2), start):
        return not text.startswith(("_", "/"), end)
    return text[start - 1 : start] in ("", "\n") and bool(_SENTENCE_AFTER.match(text, end))


def _places(text: str, part: str) -> Iterator[int]:
    at = text.find(part)
    while at >= 0:
        yield at
        at = text.find(part, at + len(part))
