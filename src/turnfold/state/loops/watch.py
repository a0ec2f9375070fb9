"""Finding loops in a stream of calls and results, in bounded memory and constant time a call."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct, field

from turnfold.events.log import Event
from turnfold.messages import Message
from turnfold.state.loops import signs, wording
from turnfold.state.loops.events import Acted, Escalated, Lifted, LimitsSet, Progressed, Restarted
from turnfold.state.loops.limits import ERROR_WINDOW, LONGEST_CYCLE, Chosen, Limits, limits_of
from turnfold.state.loops.trail import OK, Block, Call, Loop, Place, Step, Trail, Verdict
from turnfold.text import safe_text

CALM = 3
"""An error's warning lapses after this many steps without the error."""
MOST_SEEN = 256
MOST_KEPT = 100
"""Of loops, blocks, counts, earned limits and unanswered calls, the newest are kept."""


class Watch(Struct):
    chosen: dict[str, Chosen] = {}
    earned: dict[str, int] = {}
    trail: Trail = field(default_factory=Trail)
    loops: list[Loop] = []
    counts: dict[str, int] = {}
    total: int = 0
    wasted: int = 0

    def check(self, name: str, arguments: str) -> Verdict:
        blocks = self.trail.blocks
        block = blocks.get(signs.read_call(name, arguments)[0]) if blocks else None
        return block.verdict if block else OK

    def hear(self, message: Message, at: Place) -> None:
        trail, verdicts = self.trail, []
        if message.role == "assistant" and not trail.in_turn:
            trail.turn += 1
            _trim(trail.open, MOST_KEPT)
        trail.in_turn = message.role == "assistant"
        for asked in message.tool_calls:
            call = self._call(asked.name, asked.arguments)
            twins = trail.open.pop(asked.id, [])
            trail.open[asked.id] = twins if twins and twins[0].turn == call.turn else []
            trail.open[asked.id].append(call)
            if block := trail.blocks.get(call.key):
                verdicts.append(block.verdict)
        for result in message.tool_results:
            if waiting := trail.open.get(result.call_id):
                text = signs.result_text(result)
                error = signs.error_of(text, result.is_error, waiting[0].looks)
                failed = result.is_error or bool(error)
                verdicts.append(self._answered(waiting.pop(0), text, error, failed, at))
                if not waiting:
                    del trail.open[result.call_id]
        if not trail.blocks:
            verdicts = [verdict for verdict in verdicts if verdict]
        trail.verdict = max(verdicts, key=lambda v: (not v, v.level == "warn"), default=OK)
        if signs.user_speaks(message):
            trail.blocks, trail.seen = {}, {}
            trail.start_over()

    def take(self, event: Event, at: Place) -> None:
        trail = self.trail
        match event:
            case Acted():
                text = f"{event.result}\n{event.error}" if event.error else event.result
                trail.turn += 1
                call = self._call(event.name, event.arguments)
                error = signs.error_of(event.error or event.result, bool(event.error), call.looks)
                trail.verdict = self._answered(call, text, error, bool(error or event.error), at)
            case LimitsSet():
                self.chosen[event.tool] = self.chosen.get(event.tool, {}) | event.limits
            case Restarted():
                self.trail = Trail(trail.open, trail.turn, trail.in_turn)
                self.loops, self.counts, self.total, self.wasted = [], {}, 0, 0
            case Lifted():
                trail.blocks = {k: b for k, b in trail.blocks.items() if k not in event.blocks}
                trail.seen = {}
                trail.start_over()
            case Progressed():
                trail.seen = {}
                trail.start_over()
            case Escalated():
                what = wording.escalation(event.subtask, event.failures, event.reason)
                loop = Loop("escalation", "block", what, [], at, at.seq, event.failures)
                trail.verdict = self._add(loop).verdict

    def _call(self, name: str, text: str) -> Call:
        key, label, arguments = signs.read_call(name, text)
        looks = limits_of(self.chosen, name).read_only
        looks = signs.only_looks(name, arguments) if looks is None else looks
        return Call(name, key, label, looks, bool(signs.command_of(arguments)), self.trail.turn)

    def _answered(
        self, call: Call, text: str, error: list[str], failed: bool, at: Place
    ) -> Verdict:
        trail, limits = self.trail, limits_of(self.chosen, call.name)
        block = trail.blocks.get(call.key)
        key = call.key + ("" if limits.strict else signs.result_key(text))
        refused = wording.REFUSAL in text[:400]
        if block and (
            refused or ((limits.strict or key not in block.steps) and signs.is_refusal(text))
        ):
            if loop := self._behind(block):
                loop.refused += 1
            return block.verdict
        if refused or signs.is_ours(text):
            return block.verdict if block else OK
        known = trail.seen.pop(key, False)
        waiting = limits.poll or (known and not limits.strict and signs.is_pending(text))
        step = Step(call, key, self._error_key(error, text), waiting)
        self._follow(step, known)
        if block and key in block.steps:
            if loop := self._behind(block):
                self._charge(loop, [step], at)
            return block.verdict
        if block or (not known and not call.looks and (call.scripted or not failed)):
            trail.blocks = {}
        loop = self._circle(at) or self._same_error(error, limits, at) or self._revisit(limits, at)
        if loop and loop.level == "warn":
            trail.warning, trail.calm = loop, 0
        elif warning := trail.warning:
            trail.calm += 1
            if warning.kind == "revisit" or trail.calm >= CALM:
                trail.warning = None
        return loop.verdict if loop else OK

    def _error_key(self, error: list[str], text: str) -> str:
        trail = self.trail
        if error:
            trail.last_error = error[0]
        elif trail.last_error and signs.is_harmless(trail.last_error, text):
            trail.noise, trail.last_error = trail.last_error, ""
            failed = [step for step in trail.recent if step.error]
            for step in [step for step in failed if step.error == failed[-1].error]:
                step.error = ""
        return "" if error == [trail.noise] else signs.error_key(error)

    def _follow(self, step: Step, known: bool) -> None:
        trail = self.trail
        for back, run in enumerate(trail.runs):
            same = back < len(trail.recent) and trail.recent[-back - 1].key == step.key
            trail.runs[back] = run + 1 if same else 0
        trail.recent.append(step)
        limits = limits_of(self.chosen, step.call.name)
        del trail.recent[: -max(ERROR_WINDOW, min(2 * limits.errors, MOST_SEEN))]
        trail.seen[step.key] = True
        _trim(trail.seen, MOST_SEEN)
        polling = step.waiting or any(other.waiting for other in trail.recent[-LONGEST_CYCLE:])
        trail.revisits = trail.revisits + 1 if known and not polling else 0
        before, count = trail.streak or (step, 0)
        if before.call.key == step.call.key and before.key != step.key and count > 1:
            earned = min(limits.ceiling, max(self._allowed(before) + 1, 2 * count))
            self.earned[_earner(before)] = earned
            _trim(self.earned, MOST_KEPT)
        trail.streak = (step, count + 1 if before.key == step.key else 1)

    def _allowed(self, step: Step) -> int:
        """How many times in a row this step may come before it is blocked."""
        limits = limits_of(self.chosen, step.call.name)
        start = max(limits.poll_repeats, limits.repeats) if step.waiting else limits.repeats
        earned = 0 if limits.strict else self.earned.get(_earner(step), 0)
        return max(start, min(earned, limits.ceiling))

    def _rounds(self, step: Step) -> int:
        """A tool that may repeat more often than others may also go round more often."""
        own = self.chosen.get(step.call.name, {})
        extra = self._allowed(step) - limits_of(self.chosen, "").repeats
        if step.waiting or (extra > 0 and "rounds" not in own):
            return max(self._allowed(step) - (not step.waiting), self._plain_rounds(step))
        return self._plain_rounds(step)

    def _plain_rounds(self, step: Step) -> int:
        return limits_of(self.chosen, step.call.name).rounds

    def _circle(self, at: Place) -> Loop | None:
        trail = self.trail
        for period, run in enumerate(trail.runs, 1):
            if run < period:
                continue
            steps, rounds = trail.recent[-period:], run // period + 1
            needed = self._allowed(steps[0]) if period == 1 else max(map(self._rounds, steps))
            if rounds < needed or _has_shorter_period([step.key for step in steps]):
                continue
            labels = [step.call.label for step in steps]
            strict = any(step.key == step.call.key for step in steps)
            kind = {1: "repetition", 2: "alternation"}.get(period, "cycle")
            what = (
                wording.repetition(labels[0], rounds, strict)
                if period == 1
                else wording.cycle(labels, rounds, strict)
            )
            loop = self._add(Loop(kind, "block", what, labels, at))
            self._charge(loop, trail.recent[-run - period :], at, first=period)
            if (older := run + period - loop.count) > 0:
                loop.count, loop.wasted = loop.count + older, loop.wasted + older
                self.wasted += older
                for label in labels:
                    self.counts[label] = self.counts.get(label, 0) + older // period
            for step in steps:
                keys = [other.key for other in steps if other.call.key == step.call.key]
                trail.blocks[step.call.key] = Block(step.call, keys, kind, what, at)
            _trim(trail.blocks, MOST_KEPT)
            trail.warning = None
            return loop
        return None

    def _same_error(self, error: list[str], limits: Limits, at: Place) -> Loop | None:
        recent = self.trail.recent
        alike = [step for step in recent if step.error == recent[-1].error != ""]
        # Calls that were made together are one attempt: none could learn from another.
        attempts = len({step.call.turn for step in alike})
        if attempts < limits.errors or recent[-1].waiting:
            return None
        since = recent[next(i for i, step in enumerate(recent) if step is alike[0]) :]
        if len({step.call.key for step in since}) < 2:
            return None
        what = wording.same_error(safe_text(error[0]), attempts)
        return self._warn("same_error", recent[-1].error, what, alike, limits.errors, at)

    def _revisit(self, limits: Limits, at: Place) -> Loop | None:
        trail = self.trail
        steps = trail.recent[-trail.revisits :]
        if trail.revisits < limits.revisits or trail.runs[0] >= trail.revisits - 1 > 0:
            return None
        what = wording.revisit(steps[-1].call.label, trail.revisits)
        return self._warn("revisit", "", what, steps, limits.revisits, at)

    def _warn(
        self, kind: str, subject: str, what: str, steps: Sequence[Step], every: int, at: Place
    ) -> Loop:
        """A warning that goes on is one loop, and is told again only after as many more calls."""
        same = (loop for loop in self.loops[::-1] if (loop.kind, loop.subject) == (kind, subject))
        loop = next(same, None) if len(steps) > 1 and steps[-2].wasted else None
        if loop is None:
            labels = list(dict.fromkeys(step.call.label for step in steps))[-LONGEST_CYCLE:]
            loop = self._add(Loop(kind, "warn", what, labels, at, subject=subject))
            self._charge(loop, steps, at, first=int(kind == "same_error"))
            self.trail.told = at.seq
        else:
            loop.what = what
            self._charge(loop, steps[-1:], at)
            self.trail.told = self.trail.told if loop.count % every else at.seq
        return loop

    def _add(self, loop: Loop) -> Loop:
        self.loops.append(loop)
        del self.loops[:-MOST_KEPT]
        self.total += 1
        return loop

    def _behind(self, block: Block) -> Loop | None:
        made = (loop for loop in reversed(self.loops) if loop.at == block.at)
        return next((loop for loop in made if block.call.label in loop.calls), None)

    def _charge(self, loop: Loop, steps: Iterable[Step], at: Place, first: int = 0) -> None:
        """Count steps towards a loop. All but the `first` were wasted, and none is so twice."""
        for place, step in enumerate(steps):
            loop.count, loop.last = loop.count + 1, at.seq
            if not step.wasted:
                self.counts[step.call.label] = self.counts.pop(step.call.label, 0) + 1
                if place >= first:
                    step.wasted, loop.wasted, self.wasted = True, loop.wasted + 1, self.wasted + 1
        _trim(self.counts, MOST_KEPT)


def _earner(step: Step) -> str:
    """Patience with a tool's pending results is earned apart from patience with its others."""
    return f"{'waiting' if step.waiting else 'plain'} {step.call.name}"


def _has_shorter_period(keys: list[str]) -> bool:
    return any(keys == keys[shift:] + keys[:shift] for shift in range(1, len(keys)))


def _trim(newest_last: dict[str, Any], most: int) -> None:
    if len(newest_last) > most + most // 4:
        for key in list(newest_last)[:-most]:
            del newest_last[key]
