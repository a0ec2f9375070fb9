"""Finding loops in a stream of calls and results, in bounded memory and constant time a call."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct, field

from turnfold.calls.outcomes import error_of
from turnfold.events.log import Event
from turnfold.messages import NATIVE, Media, Message, Text, ToolCall
from turnfold.state.conversion import fingerprint
from turnfold.state.loops import steps as read
from turnfold.state.loops.events import Acted, Escalated, Lifted, LimitsSet, Progressed, Restarted
from turnfold.state.loops.limits import MOST_KEPT, Allowances, Limits, trim
from turnfold.state.loops.steps import Call, Step
from turnfold.text import safe_text

LONGEST_CYCLE = 5
ERROR_WINDOW = 20
CALM = 3
"""An error's warning lapses after this many steps without the error."""
MOST_SEEN = 256
_MOST_ADDED = 8
"""How many messages a framework may add at each step, and still be recognised."""

REFUSAL = "This call is blocked as a loop."
BLOCK_ADVICE = "Repeating will not help. Use the result you have, or change something first."
ADVICE = dict.fromkeys(("repetition", "alternation", "cycle"), BLOCK_ADVICE) | {
    "same_error": "Find the cause of this error before you try again, or take another approach.",
    "same_call": "If that is not what you intend, stop and take another approach.",
    "revisit": "You already have these results. Decide from them, or try something new.",
    "escalation": "Do not try it the same way again. Replan its task.",
}

Level = Literal["ok", "warn", "block"]


class Verdict(Struct, frozen=True):
    """A judgement of the latest message, or of one call. It is false when `level` is "block"."""

    level: Level = "ok"
    kind: str = ""
    reason: str = ""

    def __bool__(self) -> bool:
        return self.level != "block"


OK = Verdict()


class Loop(Struct):
    """`seq` and `ref` say where it was seen. `subject` is the error or call that it is about."""

    kind: str
    level: Level
    description: str
    actions: list[str]
    seq: int
    ref: str
    count: int = 0
    wasted: int = 0
    refused: int = 0
    subject: str = ""

    def verdict(self, opening: str = "") -> Verdict:
        stop = "" if self.description.endswith((".", "!", "?")) else "."
        return Verdict(
            self.level, self.kind, f"{opening}{self.description}{stop} {ADVICE[self.kind]}"
        )


class Block(Struct):
    """`steps` are the keys of the results with which the call took part in the loop."""

    call: Call
    steps: list[str]
    loop: Loop

    @property
    def verdict(self) -> Verdict:
        return self.loop.verdict(f"{REFUSAL} ")


class Trail(Struct):
    """What the latest calls add up to. A rewind rebuilds it."""

    open: dict[str, list[Call]] = {}
    """The unanswered calls by id, which some servers give to several in one turn."""
    turn: int = 0
    in_turn: bool = False
    asked: dict[str, int] = {}
    """How often the newest reply made each call."""
    recent: list[Step] = []
    runs: list[int] = field(default_factory=lambda: [0] * LONGEST_CYCLE)
    """For each period, how many steps running have matched the step that far back."""
    seen: dict[str, bool] = {}
    revisits: int = 0
    last_error: str = ""
    noise: str = ""
    """An error that is printed also when all goes well."""
    alike: int = 0
    """How many steps running have been one call, with results of one shape."""
    streak: tuple[Step, int] | None = None
    """The latest step and how often it came, kept over a lifted block to learn from."""
    blocks: dict[str, Block] = {}
    lifted: dict[str, tuple[int, int]] = {}
    """By a call's label, when its last block began and when it lifted."""
    warning: Loop | None = None
    told: int = 0
    """When `warning` was last worth telling."""
    calm: int = 0
    """How many steps have gone by since `warning` last applied."""
    verdict: Verdict = OK

    def lift(self, keys: Iterable[str], seq: int) -> None:
        for block in filter(None, [self.blocks.pop(key, None) for key in list(keys)]):
            self.lifted.pop(block.call.label, None)
            self.lifted[block.call.label] = (block.loop.seq, seq)
        trim(self.lifted)

    def start_over(self) -> None:
        """What comes next continues no earlier pattern. Blocks stay."""
        self.seen = {}
        self.recent = []
        self.runs = [0] * LONGEST_CYCLE
        self.revisits = 0
        self.warning = None
        self.verdict = OK


class Tally(Struct):
    """The loops that were found, and the calls that they wasted."""

    loops: list[Loop] = []
    counts: dict[str, int] = {}
    """How often each call, by its label, took part in a loop."""
    total: int = 0
    wasted: int = 0

    def add(self, loop: Loop) -> Loop:
        self.loops.append(loop)
        del self.loops[:-MOST_KEPT]
        self.total += 1
        return loop

    def behind(self, block: Block) -> Loop:
        """The loop that caused a block, as it is counted here if it is still kept."""
        same = (loop for loop in reversed(self.loops) if loop.seq == block.loop.seq)
        return next((loop for loop in same if block.call.label in loop.actions), block.loop)

    def charge(self, loop: Loop, steps: Sequence[Step], useful: int = 0) -> None:
        """Count steps towards a loop. All but the first `useful` were wasted, and none twice."""
        loop.count += len(steps)
        for place, step in enumerate(steps):
            if step.wasted:
                continue
            self.counts[step.call.label] = self.counts.pop(step.call.label, 0) + 1
            if place >= useful:
                step.wasted = True
                loop.wasted += 1
                self.wasted += 1
        trim(self.counts)


class Watch(Struct):
    allowances: Allowances = field(default_factory=Allowances)
    trail: Trail = field(default_factory=Trail)
    tally: Tally = field(default_factory=Tally)
    seq: int = 0
    ref: str = ""
    """Those of what is being taken in."""
    spoke: int = 0
    """When the user last spoke."""
    replies: int = 0
    said: dict[str, int] = {}
    """By its shape, after how many `replies` each user-role message last came.

    These are not in the trail, since a framework may take its message back at every step.
    """

    def check(self, name: str, arguments: str) -> Verdict:
        blocks = self.trail.blocks
        block = blocks.get(read.call_of(name, arguments).key) if blocks else None
        return block.verdict if block else OK

    # Taking in messages and events

    def hear(self, message: Message, seq: int, ref: str) -> None:
        trail, self.seq, self.ref = self.trail, seq, ref
        if message.role == "assistant" and not trail.in_turn:
            trail.turn, trail.asked = trail.turn + 1, {}
            self.replies += 1
            trim(trail.open)
        trail.in_turn = message.role == "assistant"
        verdicts = [self._asked(call) for call in message.tool_calls]
        for result in message.tool_results:
            if waiting := trail.open.get(result.call_id):
                call, text = waiting.pop(0), read.content_text(result.content)
                verdicts.append(self._answered(call, text, text, result.is_error))
                if not waiting:
                    del trail.open[result.call_id]
        # A later result of this message may have lifted the blocks.
        blocks = [verdict for verdict in verdicts if verdict.level == "block" and trail.blocks]
        warnings = [verdict for verdict in verdicts if verdict.level == "warn"]
        trail.verdict = [*blocks, *warnings, OK][0]
        if message.role in ("user", "tool") and self._is_news(message):
            trail.lift(trail.blocks, seq)
            trail.start_over()

    def take(self, event: Event, seq: int) -> None:
        trail, self.seq, self.ref = self.trail, seq, ""
        match event:
            case Acted(result=result, error=error):
                trail.turn += 1
                call = self._call(event.name, event.arguments)
                text = f"{result}\n{error}" if error else result
                trail.verdict = self._answered(call, text, error or result, bool(error))
            case LimitsSet(tool=tool):
                self.allowances.chosen[tool] = self.allowances.chosen.get(tool, {}) | event.limits
            case Restarted():
                trail.lift(trail.blocks, seq)
                self.trail = Trail(trail.open, trail.turn, trail.in_turn, trail.asked)
                self.trail.lifted, self.tally = trail.lifted, Tally()
            case Lifted():
                trail.lift(event.blocks, seq)
                trail.start_over()
            case Progressed():
                trail.start_over()
            case Escalated(subtask=subtask, failures=failures):
                times = "once" if failures == 1 else f"{failures} times"
                why = f": {event.reason}" if event.reason else "."
                what = f'The subtask "{subtask}" failed {times} and is blocked{why}'
                loop = self.tally.add(Loop("escalation", "block", what, [], seq, "", failures))
                trail.verdict = loop.verdict()

    def _is_news(self, message: Message) -> bool:
        """Whether the user speaks in it, or it shows that the world has changed.

        While the model is calling tools, frameworks add user-role messages of their own: a tagged
        reminder, a line of state, a screenshot. An adapter marks them. Otherwise they are known by
        coming again at every step. One that has changed may show what the last call did.
        """
        is_working = bool(self.trail.asked or message.tool_results)
        texts = (part.text.strip() for part in message.parts if isinstance(part, Text))
        said = [text for text in texts if text and not read.is_ours(text)]
        said = [text for text in said if not (is_working and text[0] == "<" and text[-1] == ">")]
        media = [part for part in message.parts if isinstance(part, Media)]
        if not said and not media:
            return False
        shape = read.shape_of("\n".join([read.content_text(media), *said]))
        since = self.replies - self.said.pop(shape, self.replies)
        self.said[shape] = self.replies
        trim(self.said, _MOST_ADDED)
        # After a framework has taken its message back, the reply that followed is heard twice.
        if is_working and since in (1, 2):
            return False
        if message.original.get(NATIVE, {}).get("added"):
            return bool(media) or not any(step.error for step in self.trail.recent[-1:])
        self.spoke = self.spoke if is_working and media else self.seq
        return True

    def _call(self, name: str, arguments: str) -> Call:
        call = read.call_of(name, arguments)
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

    def _answered(self, call: Call, text: str, ending: str, flagged: bool) -> Verdict:
        """`text` is the whole result, and `ending` the part of it that would name an error."""
        trail, limits = self.trail, self.allowances.limits(call.name)
        error = error_of(ending, flagged, by_mention=not call.looks)
        failed = bool(flagged or error)
        measured = not failed and read.is_measurement(call, text)
        # The number of a thing that was read may be news. That of a thing just made is not.
        result = fingerprint(text) if measured else read.result_key(text, failed or not call.looks)
        key = call.key if limits.strict else call.key + result
        block = trail.blocks.get(call.key)
        refused = REFUSAL in text[:400]
        if block and not refused and (limits.strict or key not in block.steps):
            refused = read.is_refusal(text)
        if refused or read.is_ours(text):  # the tool did not run, so this is no evidence
            if refused and block:
                self.tally.behind(block).refused += 1
            return block.verdict if block else OK

        # A reply that asks for five key presses has decided once, before it saw any result.
        if key in trail.seen and 0 < call.copies < limits.ceiling and not (limits.strict or block):
            return OK

        known = trail.seen.pop(key, False)
        waiting = limits.poll or (known and not limits.strict and read.is_pending(text))
        step = Step(call, key, self._error_key(error, text), waiting, measured=measured)
        if (failed or measured or not call.looks) and not (
            limits.poll or read.shows_progress(text)
        ):
            step.shape = "failed" if failed else read.shape_of(text)
        self._follow(step, known, limits)
        if block and key in block.steps:
            self.tally.charge(self.tally.behind(block), [step])
            return block.verdict
        may_have_changed = not call.looks and (call.scripted or not failed)
        if block or (may_have_changed and not known):
            trail.lift(trail.blocks, self.seq)
        return self._judge(limits)

    def _error_key(self, error: list[str], text: str) -> str:
        """An error that comes with a success too is only noise, also in the steps before."""
        trail = self.trail
        if error:
            trail.last_error = error[0]
        elif trail.last_error and read.is_harmless(trail.last_error, text):
            trail.noise, trail.last_error = trail.last_error, ""
            noisy = next((step.error for step in reversed(trail.recent) if step.error), "")
            for step in trail.recent:
                if step.error == noisy:
                    step.error = ""
        return "" if error == [trail.noise] else read.error_key(error)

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

    # The patterns that the newest step may complete

    def _judge(self, limits: Limits) -> Verdict:
        trail = self.trail
        loop = self._circle() or self._same_error(limits) or self._revisit(limits)
        if loop := loop or self._same_call(limits):
            return loop.verdict()
        if trail.warning:
            trail.calm += 1
            if trail.warning.kind != "same_error" or trail.calm >= CALM:
                trail.warning = None
        return OK

    def _circle(self) -> Loop | None:
        """One step, or a few, again and again with the same results."""
        for period, run in enumerate(self.trail.runs, 1):
            if run < period:
                continue
            steps, rounds = self.trail.recent[-period:], run // period + 1
            allowed = self.allowances.repeats if period == 1 else self.allowances.rounds
            keys = [step.key for step in steps]
            has_shorter_period = any(keys == keys[n:] + keys[:n] for n in range(1, period))
            if rounds >= max(map(allowed, steps)) and not has_shorter_period:
                return self._block(steps, rounds, run + period)
        return None

    def _same_error(self, limits: Limits) -> Loop | None:
        """Different attempts that end in one error."""
        recent, error = self.trail.recent, self.trail.recent[-1].error
        if not error or recent[-1].waiting:
            return None
        places = [place for place, step in enumerate(recent) if step.error == error]
        alike = [recent[place] for place in places]
        # Calls that were made together are one attempt: none could learn from another.
        attempts = len({step.call.turn for step in alike})
        if attempts < limits.errors or len({step.call.key for step in recent[places[0] :]}) < 2:
            return None
        what = f"{attempts} recent attempts ended in the same error: {self.trail.last_error}"
        return self._warn("same_error", safe_text(what), alike, limits.errors, error)

    def _revisit(self, limits: Limits) -> Loop | None:
        """Old calls with their old results, unless all are one call, which may yet be a circle."""
        count, steps = self.trail.revisits, self.trail.recent
        if count < limits.revisits or self.trail.runs[0] >= count - 1:
            return None
        what = f"The last {count} calls repeated earlier ones and showed nothing new"
        what += f". Latest: {steps[-1].call.label}"
        return self._warn("revisit", what, steps[-count:], limits.revisits, "")

    def _same_call(self, limits: Limits) -> Loop | None:
        """One call that keeps failing, or keeps changing things and saying so in the same words."""
        count, newest = self.trail.alike, self.trail.recent[-1]
        threshold = limits.ceiling if newest.measured else limits.errors
        if count < threshold or self.trail.runs[0] >= count - 1:
            return None
        ending = "failed each time" if newest.error else "only numbers changed in its result"
        what = f"Called {count} times in a row, and {ending}: {newest.call.label}"
        return self._warn("same_call", what, self.trail.recent[-count:], threshold, newest.call.key)

    def _block(self, steps: list[Step], rounds: int, length: int) -> Loop:
        """`steps` are one round of a circle, and `length` counts the steps of all its rounds."""
        trail, tally, labels = self.trail, self.tally, [step.call.label for step in steps]
        same = "" if any(step.key == step.call.key for step in steps) else " with the same result"
        if len(steps) == 1:
            kind, what = "repetition", f"Called {rounds} times in a row{same}: {labels[0]}"
        else:
            kind = "alternation" if len(steps) == 2 else "cycle"
            what = f"Went round {rounds} times{same and same + 's'}: {', then '.join(labels)}"
        loop = tally.add(Loop(kind, "block", what, labels, self.seq, self.ref))
        # A circle may be longer than the trail remembers.
        forgotten = [Step(steps[n % len(steps)].call, "") for n in range(len(trail.recent), length)]
        tally.charge(loop, trail.recent[-length:] + forgotten, useful=len(steps))
        for step in steps:
            keys = [other.key for other in steps if other.call.key == step.call.key]
            trail.lifted.pop(step.call.label, None)
            trail.blocks[step.call.key] = Block(step.call, keys, loop)
        trim(trail.blocks)
        trail.warning = None
        return loop

    def _warn(self, kind: str, what: str, steps: list[Step], threshold: int, subject: str) -> Loop:
        """A warning that goes on is one loop, and is told again only after as many more calls."""
        earlier = (e for e in reversed(self.tally.loops) if (e.kind, e.subject) == (kind, subject))
        if len(steps) > 1 and steps[-2].wasted and (loop := next(earlier, None)):
            loop.description = what
            self.tally.charge(loop, steps[-1:])
            self.trail.told = self.trail.told if loop.count % threshold else self.seq
        else:
            labels = list(dict.fromkeys(step.call.label for step in steps))[-LONGEST_CYCLE:]
            loop = Loop(kind, "warn", what, labels, self.seq, self.ref, subject=subject)
            # Only a revisit has no first attempt that was worth making.
            self.tally.charge(self.tally.add(loop), steps, useful=int(kind != "revisit"))
            self.trail.told = self.seq
        self.trail.warning, self.trail.calm = loop, 0
        return loop
