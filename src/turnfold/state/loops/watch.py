"""Following a stream of calls and results, in bounded memory and constant time a call."""

from msgspec import Struct, field

from turnfold.calls.outcomes import error_of
from turnfold.events.log import Event
from turnfold.messages import Media, Message, Text, ToolCall
from turnfold.state.loops import patterns, results, wording
from turnfold.state.loops.calls import Call, read_call
from turnfold.state.loops.events import Acted, Escalated, Lifted, LimitsSet, Progressed, Restarted
from turnfold.state.loops.limits import ERROR_WINDOW, LONGEST_CYCLE, Limits
from turnfold.state.loops.patience import Patience
from turnfold.state.loops.tally import Tally
from turnfold.state.loops.trail import OK, Block, Loop, Place, Step, Trail, Verdict, trim

CALM = 3
"""An error's warning lapses after this many steps without the error."""
MOST_SEEN = 256

_GRAVITY = {"ok": 0, "warn": 1, "block": 2}


class Watch(Struct):
    patience: Patience = field(default_factory=Patience)
    trail: Trail = field(default_factory=Trail)
    tally: Tally = field(default_factory=Tally)

    def check(self, name: str, arguments: str) -> Verdict:
        blocks = self.trail.blocks
        block = blocks.get(read_call(name, arguments).key) if blocks else None
        return block.verdict if block else OK

    def hear(self, message: Message, at: Place) -> None:
        trail = self.trail
        if message.role == "assistant" and not trail.in_turn:
            trail.turn += 1
            trim(trail.open)
        trail.in_turn = message.role == "assistant"
        verdicts = [self._asked(call) for call in message.tool_calls]
        for result in message.tool_results:
            if waiting := trail.open.get(result.call_id):
                call, text = waiting.pop(0), results.result_text(result)
                verdicts.append(self._answered(call, text, text, result.is_error, at))
                if not waiting:
                    del trail.open[result.call_id]
        if not trail.blocks:  # a later result of this message may have lifted them
            verdicts = [verdict for verdict in verdicts if verdict.level != "block"]
        trail.verdict = max(verdicts, key=lambda verdict: _GRAVITY[verdict.level], default=OK)
        if user_speaks(message):
            trail.blocks = {}
            trail.start_over()

    def take(self, event: Event, at: Place) -> None:
        trail = self.trail
        match event:
            case Acted(result=result, error=error):
                trail.turn += 1
                call = self._call(event.name, event.arguments)
                text = f"{result}\n{error}" if error else result
                trail.verdict = self._answered(call, text, error or result, bool(error), at)
            case LimitsSet():
                self.patience.choose(event.tool, event.limits)
            case Restarted():
                self.trail = Trail(trail.open, trail.turn, trail.in_turn)
                self.tally = Tally()
            case Lifted():
                trail.blocks = {k: b for k, b in trail.blocks.items() if k not in event.blocks}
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
        if (read_only := self.patience.limits(name).read_only) is not None:
            call.looks = read_only
        return call

    def _asked(self, asked: ToolCall) -> Verdict:
        trail, call = self.trail, self._call(asked.name, asked.arguments)
        twins = [twin for twin in trail.open.pop(asked.id, []) if twin.turn == call.turn]
        trail.open[asked.id] = [*twins, call]
        block = trail.blocks.get(call.key)
        return block.verdict if block else OK

    def _answered(self, call: Call, text: str, ending: str, flagged: bool, at: Place) -> Verdict:
        """`text` is the whole result, and `ending` the part of it that would name an error."""
        trail, limits = self.trail, self.patience.limits(call.name)
        key = call.key if limits.strict else call.key + results.result_key(text)
        block = trail.blocks.get(call.key)
        refused = wording.REFUSAL in text[:400]
        if block and not refused and (limits.strict or key not in block.steps):
            refused = results.is_refusal(text)
        if refused or results.is_ours(text):  # the tool did not run, so this is no evidence
            if refused and block and (loop := self.tally.behind(block)):
                loop.refused += 1
            return block.verdict if block else OK

        error = error_of(ending, flagged, by_mention=not call.looks)
        known = trail.seen.pop(key, False)
        waiting = limits.poll or (known and not limits.strict and results.is_pending(text))
        step = Step(call, key, self._error_key(error, text), waiting)
        self._follow(step, known, limits)
        if block and key in block.steps:
            if loop := self.tally.behind(block):
                self.tally.charge(loop, [step], at)
            return block.verdict
        may_have_changed = not call.looks and (call.scripted or not (flagged or error))
        if block or (may_have_changed and not known):
            trail.blocks = {}
        return self._judge(limits, at)

    def _error_key(self, error: list[str], text: str) -> str:
        """An error that comes with a success too is only noise, also in the steps before."""
        trail = self.trail
        if error:
            trail.last_error = error[0]
        elif trail.last_error and results.is_harmless(trail.last_error, text):
            trail.noise, trail.last_error = trail.last_error, ""
            noisy = next((step.error for step in reversed(trail.recent) if step.error), "")
            for step in trail.recent:
                if step.error == noisy:
                    step.error = ""
        return "" if error == [trail.noise] else results.error_key(error)

    def _follow(self, step: Step, known: bool, limits: Limits) -> None:
        trail = self.trail
        for back, run in enumerate(trail.runs):
            same = back < len(trail.recent) and trail.recent[-back - 1].key == step.key
            trail.runs[back] = run + 1 if same else 0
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
            self.patience.reward(before, count)
        trail.streak = (step, count + 1 if before.key == step.key else 1)

    def _judge(self, limits: Limits, at: Place) -> Verdict:
        trail = self.trail
        if circle := patterns.circle(trail, self.patience):
            return self._block(circle, at)
        if rut := patterns.same_error(trail, limits) or patterns.revisit(trail, limits):
            return self._warn(rut, at)
        if trail.warning:
            trail.calm += 1
            if trail.warning.kind == "revisit" or trail.calm >= CALM:
                trail.warning = None
        return OK

    def _block(self, circle: patterns.Circle, at: Place) -> Verdict:
        trail, steps = self.trail, circle.steps
        labels = [step.call.label for step in steps]
        loop = self.tally.add(Loop(circle.kind, "block", circle.what, labels, at))
        self.tally.charge(loop, trail.recent[-circle.length :], at, useful=len(steps))
        if circle.length > loop.count:
            self.tally.charge_forgotten(loop, circle.length - loop.count)
        for step in steps:
            keys = [other.key for other in steps if other.call.key == step.call.key]
            trail.blocks[step.call.key] = Block(step.call, keys, circle.kind, circle.what, at)
        trim(trail.blocks)
        trail.warning = None
        return loop.verdict

    def _warn(self, rut: patterns.Rut, at: Place) -> Verdict:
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


def user_speaks(message: Message) -> bool:
    """Whether a person said something. Harnesses send tagged reminders along with results."""
    if message.role not in ("user", "tool"):
        return False
    texts = (part.text.strip() for part in message.parts if isinstance(part, Text))
    said = [text for text in texts if text and not results.is_ours(text)]
    if message.tool_results:
        return any(not (text[0] == "<" and text[-1] == ">") for text in said)
    return bool(said) or any(isinstance(part, Media) for part in message.parts)
