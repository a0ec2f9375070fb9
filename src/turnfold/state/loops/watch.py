"""Following a stream of calls and results, in bounded memory and constant time a call."""

from typing import NamedTuple

from msgspec import Struct, field

from turnfold.calls.outcomes import error_of
from turnfold.events.log import Event
from turnfold.messages import NATIVE, Media, Message, Text, ToolCall
from turnfold.state.conversion import fingerprint
from turnfold.state.loops import wording
from turnfold.state.loops.events import Acted, Escalated, Lifted, LimitsSet, Progressed, Restarted
from turnfold.state.loops.limits import ERROR_WINDOW, LONGEST_CYCLE, Allowances, Limits, trim
from turnfold.state.loops.steps import (
    Call,
    Step,
    content_text,
    error_key,
    is_harmless,
    is_measurement,
    is_ours,
    is_pending,
    is_refusal,
    read_call,
    result_key,
    shape_of,
    shows_progress,
)
from turnfold.state.loops.trail import OK, Block, Loop, Place, Tally, Trail, Verdict
from turnfold.text import safe_text

CALM = 3
"""An error's warning lapses after this many steps without the error."""
MOST_SEEN = 256
_MOST_ADDED = 8
"""How many messages a framework may add at each step, and still be recognised."""

_GRAVITY = {"ok": 0, "warn": 1, "block": 2}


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


class Watch(Struct):
    allowances: Allowances = field(default_factory=Allowances)
    trail: Trail = field(default_factory=Trail)
    tally: Tally = field(default_factory=Tally)
    spoke: int = 0
    """When the user last spoke."""
    replies: int = 0
    said: dict[str, int] = {}
    """By its shape, after how many `replies` each user-role message last came.

    These are not in the trail, since a framework may take its message back at every step.
    """

    def check(self, name: str, arguments: str) -> Verdict:
        blocks = self.trail.blocks
        block = blocks.get(read_call(name, arguments).key) if blocks else None
        return block.verdict if block else OK

    def hear(self, message: Message, at: Place) -> None:
        trail = self.trail
        if message.role == "assistant" and not trail.in_turn:
            trail.turn, trail.asked = trail.turn + 1, {}
            self.replies += 1
            trim(trail.open)
        trail.in_turn = message.role == "assistant"
        verdicts = [self._asked(call) for call in message.tool_calls]
        for result in message.tool_results:
            if waiting := trail.open.get(result.call_id):
                call, text = waiting.pop(0), content_text(result.content)
                verdicts.append(self._answered(call, text, text, result.is_error, at))
                if not waiting:
                    del trail.open[result.call_id]
        if not trail.blocks:  # a later result of this message may have lifted them
            verdicts = [verdict for verdict in verdicts if verdict.level != "block"]
        trail.verdict = max(verdicts, key=lambda verdict: _GRAVITY[verdict.level], default=OK)
        if message.role in ("user", "tool") and self._is_news(message, at):
            trail.lift(trail.blocks, at)
            trail.start_over()

    def _is_news(self, message: Message, at: Place) -> bool:
        """Whether the user speaks in it, or it shows that the world has changed.

        While the model is calling tools, frameworks add user-role messages of their own: a tagged
        reminder, a line of state, a screenshot. An adapter marks them. Otherwise they are known by
        coming again at every step. One that has changed may show what the last call did.
        """
        is_working = bool(self.trail.asked or message.tool_results)
        texts = (part.text.strip() for part in message.parts if isinstance(part, Text))
        said = [text for text in texts if text and not is_ours(text)]
        said = [text for text in said if not (is_working and text[0] == "<" and text[-1] == ">")]
        media = [part for part in message.parts if isinstance(part, Media)]
        if not said and not media:
            return False
        shape = shape_of("\n".join([content_text(media), *said]))
        since = self.replies - self.said.pop(shape, self.replies)
        self.said[shape] = self.replies
        trim(self.said, _MOST_ADDED)
        # After a framework has taken its message back, the reply that followed is heard twice.
        if is_working and since in (1, 2):
            return False
        if message.original.get(NATIVE, {}).get("added"):
            return bool(media) or not any(step.error for step in self.trail.recent[-1:])
        self.spoke = self.spoke if is_working and media else at.seq
        return True

    def take(self, event: Event, at: Place) -> None:
        trail = self.trail
        match event:
            case Acted(result=result, error=error):
                trail.turn += 1
                call = self._call(event.name, event.arguments)
                text = f"{result}\n{error}" if error else result
                trail.verdict = self._answered(call, text, error or result, bool(error), at)
            case LimitsSet():
                self.allowances.choose(event.tool, event.limits)
            case Restarted():
                trail.lift(trail.blocks, at)
                self.trail = Trail(trail.open, trail.turn, trail.in_turn, trail.asked)
                self.trail.lifted = trail.lifted
                self.tally = Tally()
            case Lifted():
                trail.lift(event.blocks, at)
                trail.start_over()
            case Progressed():
                trail.start_over()
            case Escalated():
                what = wording.escalation(event.subtask, event.failures, event.reason)
                loop = Loop("escalation", "block", what, [], at, at.seq, event.failures)
                trail.verdict = self.tally.add(loop).verdict

    def _call(self, name: str, arguments: str) -> Call:
        call = read_call(name, arguments)
        call.turn = self.trail.turn
        if (read_only := self.allowances.limits(name).read_only) is not None:
            call.looks = read_only
        return call

    def _asked(self, asked: ToolCall) -> Verdict:
        trail, call = self.trail, self._call(asked.name, asked.arguments)
        call.copies = trail.asked.get(call.key, 0)
        trail.asked[call.key] = call.copies + 1
        twins = [twin for twin in trail.open.pop(asked.id, []) if twin.turn == call.turn]
        trail.open[asked.id] = [*twins, call]
        block = trail.blocks.get(call.key)
        return block.verdict if block else OK

    def _answered(self, call: Call, text: str, ending: str, flagged: bool, at: Place) -> Verdict:
        """`text` is the whole result, and `ending` the part of it that would name an error."""
        trail, limits = self.trail, self.allowances.limits(call.name)
        error = error_of(ending, flagged, by_mention=not call.looks)
        failed = bool(flagged or error)
        measured = not failed and is_measurement(call, text)
        # The number of a thing that was read may be news. That of a thing just made is not.
        result = fingerprint(text) if measured else result_key(text, failed or not call.looks)
        key = call.key if limits.strict else call.key + result
        block = trail.blocks.get(call.key)
        refused = wording.REFUSAL in text[:400]
        if block and not refused and (limits.strict or key not in block.steps):
            refused = is_refusal(text)
        if refused or is_ours(text):  # the tool did not run, so this is no evidence
            if refused and block and (loop := self.tally.behind(block)):
                loop.refused += 1
            return block.verdict if block else OK

        # A reply that asks for five key presses has decided once, before it saw any result.
        if key in trail.seen and 0 < call.copies < limits.ceiling and not (limits.strict or block):
            return OK

        known = trail.seen.pop(key, False)
        waiting = limits.poll or (known and not limits.strict and is_pending(text))
        step = Step(call, key, self._error_key(error, text), waiting, measured=measured)
        if (failed or measured or not call.looks) and not (limits.poll or shows_progress(text)):
            step.shape = "failed" if failed else shape_of(text)
        self._follow(step, known, limits)
        if block and key in block.steps:
            if loop := self.tally.behind(block):
                self.tally.charge(loop, [step], at)
            return block.verdict
        may_have_changed = not call.looks and (call.scripted or not failed)
        if block or (may_have_changed and not known):
            trail.lift(trail.blocks, at)
        return self._judge(limits, at)

    def _error_key(self, error: list[str], text: str) -> str:
        """An error that comes with a success too is only noise, also in the steps before."""
        trail = self.trail
        if error:
            trail.last_error = error[0]
        elif trail.last_error and is_harmless(trail.last_error, text):
            trail.noise, trail.last_error = trail.last_error, ""
            noisy = next((step.error for step in reversed(trail.recent) if step.error), "")
            for step in trail.recent:
                if step.error == noisy:
                    step.error = ""
        return "" if error == [trail.noise] else error_key(error)

    def _follow(self, step: Step, known: bool, limits: Limits) -> None:
        trail = self.trail
        for back, run in enumerate(trail.runs):
            same = back < len(trail.recent) and trail.recent[-back - 1].key == step.key
            trail.runs[back] = run + 1 if same else 0
        last = trail.recent[-1] if trail.recent else None
        if not (step.shape and last and (last.call.key, last.shape) == (step.call.key, step.shape)):
            trail.alike = 1
        elif last.call.turn != step.call.turn:
            trail.alike += 1
        trail.recent.append(step)
        del trail.recent[: -max(ERROR_WINDOW, min(2 * limits.errors, MOST_SEEN))]
        trail.seen[step.key] = True
        trim(trail.seen, MOST_SEEN)
        if known and not any(other.waiting for other in trail.recent[-LONGEST_CYCLE:]):
            trail.revisits += 1
        else:
            trail.revisits = 0
        before, count = trail.streak or (step, 0)
        if before.call.key == step.call.key and before.key != step.key and count > 1:
            self.allowances.reward(before, count)
        trail.streak = (step, count + 1 if before.key == step.key else 1)

    def _judge(self, limits: Limits, at: Place) -> Verdict:
        trail = self.trail
        if circle := _circle(trail, self.allowances):
            return self._block(circle, at)
        if (
            rut := _same_error(trail, limits)
            or _revisit(trail, limits)
            or _same_call(trail, limits)
        ):
            return self._warn(rut, at)
        if trail.warning:
            trail.calm += 1
            if trail.warning.kind != "same_error" or trail.calm >= CALM:
                trail.warning = None
        return OK

    def _block(self, circle: Circle, at: Place) -> Verdict:
        trail, steps = self.trail, circle.steps
        labels = [step.call.label for step in steps]
        loop = self.tally.add(Loop(circle.kind, "block", circle.what, labels, at))
        self.tally.charge(loop, trail.recent[-circle.length :], at, useful=len(steps))
        if circle.length > loop.count:
            self.tally.charge_forgotten(loop, circle.length - loop.count)
        for step in steps:
            keys = [other.key for other in steps if other.call.key == step.call.key]
            trail.lifted.pop(step.call.label, None)
            trail.blocks[step.call.key] = Block(step.call, keys, circle.kind, circle.what, at)
        trim(trail.blocks)
        trail.warning = None
        return loop.verdict

    def _warn(self, rut: Rut, at: Place) -> Verdict:
        """A warning that goes on is one loop, and is told again only after as many more calls."""
        trail, steps = self.trail, rut.steps
        goes_on = len(steps) > 1 and steps[-2].wasted
        if goes_on and (loop := self.tally.latest(rut.kind, rut.subject)):
            loop.what = rut.what
            self.tally.charge(loop, steps[-1:], at)
            if loop.count % rut.threshold == 0:
                trail.told = at.seq
        else:
            labels = list(dict.fromkeys(step.call.label for step in steps))[-LONGEST_CYCLE:]
            loop = self.tally.add(Loop(rut.kind, "warn", rut.what, labels, at, subject=rut.subject))
            self.tally.charge(loop, steps, at, rut.useful)
            trail.told = at.seq
        trail.warning, trail.calm = loop, 0
        return loop.verdict


# The patterns that the newest step of a trail may complete. Each looks, and changes nothing.


def _circle(trail: Trail, allowances: Allowances) -> Circle | None:
    """One step, or a few, again and again with the same results."""
    for period, run in enumerate(trail.runs, 1):
        if run < period:
            continue
        steps, rounds = trail.recent[-period:], run // period + 1
        needed = allowances.repeats(steps[0]) if period == 1 else max(map(allowances.rounds, steps))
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


def _same_error(trail: Trail, limits: Limits) -> Rut | None:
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


def _same_call(trail: Trail, limits: Limits) -> Rut | None:
    """One call that keeps failing, or keeps changing things and saying so in the same words."""
    newest = trail.recent[-1]
    threshold = limits.ceiling if newest.measured else limits.errors
    if trail.alike < threshold or trail.runs[0] >= trail.alike - 1:
        return None
    what = wording.same_call(newest.call.label, trail.alike, bool(newest.error))
    return Rut("same_call", what, trail.recent[-trail.alike :], threshold, 1, newest.call.key)


def _revisit(trail: Trail, limits: Limits) -> Rut | None:
    """Old calls with their old results, unless they are all one call, which may yet be a circle."""
    if trail.revisits < limits.revisits or trail.runs[0] >= trail.revisits - 1:
        return None
    steps = trail.recent[-trail.revisits :]
    what = wording.revisit(steps[-1].call.label, trail.revisits)
    return Rut("revisit", what, steps, limits.revisits)


def _has_shorter_period(keys: list[str]) -> bool:
    return any(keys == keys[shift:] + keys[:shift] for shift in range(1, len(keys)))
