"""The patterns that the newest step of a trail may complete. Each looks, and changes nothing."""

from typing import NamedTuple

from turnfold.state.loops import wording
from turnfold.state.loops.limits import Limits
from turnfold.state.loops.patience import Patience
from turnfold.state.loops.trail import Step, Trail
from turnfold.text import safe_text


class Circle(NamedTuple):
    """`steps` are one round of it, and `length` counts the steps of all its rounds."""

    kind: str
    what: str
    steps: list[Step]
    length: int


class Rut(NamedTuple):
    """Steps that get nowhere without repeating exactly. The first `useful` were not wasted."""

    kind: str
    what: str
    steps: list[Step]
    threshold: int
    useful: int = 0
    subject: str = ""


def circle(trail: Trail, patience: Patience) -> Circle | None:
    """One step, or a few, again and again with the same results."""
    for period, run in enumerate(trail.runs, 1):
        if run < period:
            continue
        steps, rounds = trail.recent[-period:], run // period + 1
        needed = patience.repeats(steps[0]) if period == 1 else max(map(patience.rounds, steps))
        if rounds < needed or _has_shorter_period([step.key for step in steps]):
            continue
        labels = [step.call.label for step in steps]
        strict = any(step.key == step.call.key for step in steps)
        if period == 1:
            kind, what = "repetition", wording.repetition(labels[0], rounds, strict)
        else:
            kind = "alternation" if period == 2 else "cycle"
            what = wording.cycle(labels, rounds, strict)
        return Circle(kind, what, steps, run + period)
    return None


def same_error(trail: Trail, limits: Limits) -> Rut | None:
    """Different attempts that end in one error."""
    newest = trail.recent[-1]
    if not newest.error or newest.waiting:
        return None
    places = [place for place, step in enumerate(trail.recent) if step.error == newest.error]
    alike = [trail.recent[place] for place in places]
    # Calls that were made together are one attempt: none could learn from another.
    attempts = len({step.call.turn for step in alike})
    tried = {step.call.key for step in trail.recent[places[0] :]}
    if attempts < limits.errors or len(tried) < 2:
        return None
    what = wording.same_error(safe_text(trail.last_error), attempts)
    return Rut("same_error", what, alike, limits.errors, useful=1, subject=newest.error)


def revisit(trail: Trail, limits: Limits) -> Rut | None:
    """Old calls with their old results, unless they are all one call, which may yet be a circle."""
    if trail.revisits < limits.revisits or trail.runs[0] >= trail.revisits - 1:
        return None
    steps = trail.recent[-trail.revisits :]
    what = wording.revisit(steps[-1].call.label, trail.revisits)
    return Rut("revisit", what, steps, limits.revisits)


def _has_shorter_period(keys: list[str]) -> bool:
    return any(keys == keys[shift:] + keys[:shift] for shift in range(1, len(keys)))
