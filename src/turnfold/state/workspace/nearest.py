"""Which real name was meant by a wrong one, and whether that is certain."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple
from unicodedata import combining, normalize
from urllib.parse import unquote

from turnfold.state.workspace.facts import basename, split_name
from turnfold.state.workspace.ids import strip_ids

MOST_CANDIDATES = 5
_ALIKE = 0.6
_LONGEST = 255


class Nearest(NamedTuple):
    """`candidates` are best first. With `sure`, there is just one."""

    candidates: list[str]
    sure: bool


def nearest_name(wrong: str, names: Sequence[str]) -> Nearest:
    if wrong in names:
        return Nearest([wrong], True)
    return _ranked({name: _distance(wrong, name) for name in _plausible(wrong, names)})


def nearest_path(wrong: str, paths: dict[str, str]) -> Nearest:
    """`paths` maps each real path to the name by which the model knows it."""
    name = strip_ids(basename(unquote(wrong)).strip())[0]
    spellings = {name, name.partition("__")[2] or name}
    folders = {*re.split(r"[/\\]", wrong)[:-1]}
    by_stem: dict[str, list[tuple[str, str]]] = {}
    for path, known_as in paths.items():
        for real in {known_as, strip_ids(basename(path))[0]}:
            by_stem.setdefault(split_name(real)[0], []).append((path, real))
    distances: dict[str, tuple[float, ...]] = {}
    for spelling in spellings:
        bare, extension = split_name(spelling)
        # A name may have lost its dot, or have its extension twice.
        for stem in {bare, split_name(bare)[0], spelling}:
            for real_stem in _plausible(stem, list(by_stem)):
                for path, real in by_stem[real_stem]:
                    slips, *likeness = min(_distance(stem, real_stem), _distance(spelling, real))
                    distance = (
                        slips + (spelling != name) / 4,
                        extension.lower() != split_name(real)[1].lower(),
                        *likeness,
                        -len(folders.intersection(re.split(r"[/\\]", path))),
                    )
                    distances[path] = min(distance, distances.get(path, distance))
    return _ranked(distances)


def _ranked(distances: dict[str, tuple[float, ...]]) -> Nearest:
    order = sorted(distances, key=distances.__getitem__)
    if not order:
        return Nearest([], False)
    best = distances[order[0]]
    # Between two slips of the same size, a finer measure would only be guessing.
    depth = None if best[0] < 1 else len(best) // 2
    rivals = [name for name in order if distances[name][:depth] == best[:depth]]
    if best[0] < _LONGEST:
        return Nearest(rivals[:MOST_CANDIDATES], len(rivals) == 1)
    return Nearest(order[:MOST_CANDIDATES], False)


def _plain(name: str) -> str:
    """Without case, accents and punctuation."""
    letters = normalize("NFKD", name[:_LONGEST]).casefold()
    return "".join(c for c in letters if c.isalnum() and not combining(c)) or letters


def _words(name: str) -> set[str]:
    return {word.casefold() for word in re.findall(r"[^\W\d_][^\W\d_A-Z]{2,}|[A-Z]{3,}", name)}


def _plausible(wrong: str, names: Sequence[str]) -> list[str]:
    matcher, words = SequenceMatcher(None, "", _plain(wrong), autojunk=False), _words(wrong)

    def alike(name: str) -> bool:
        matcher.set_seq1(_plain(name))
        return matcher.quick_ratio() >= _ALIKE and matcher.ratio() >= _ALIKE

    return [name for name in names if words & _words(name) or alike(name)]


def _distance(wrong: str, name: str) -> tuple[float, float]:
    """The number of slips, or `_LONGEST` if it is no mere slip; then how unlike they look."""
    a, b = _plain(wrong), _plain(name)
    if a == b:
        return 0, (wrong != name) + (wrong.casefold() != name.casefold())
    matcher = SequenceMatcher(None, a, b, autojunk=False)
    slips = max(len(a), len(b)) - sum(block.size for block in matcher.get_matching_blocks())
    # sales_2023 is not a misspelling of sales_2024.
    same_numbers = re.findall(r"\d+", a) == re.findall(r"\d+", b)
    allowed = 0 if len(b) < 4 else 1 if len(b) < 10 else 2
    is_slip = same_numbers and slips <= allowed
    return slips if is_slip else _LONGEST, 1 - matcher.ratio()
