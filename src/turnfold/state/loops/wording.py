"""Everything that loop detection says to the model."""

from collections.abc import Sequence

BLOCKED = "Blocked calls"
WARNING = "You may be going in circles"
LIFTED = "No longer blocked"
LIFTED_ADVICE = "You may make these calls again."
REFUSAL = "This call is blocked as a loop."
BLOCK_ADVICE = "Repeating will not help. Use the result you have, or change something first."
ADVICE = {
    "repetition": BLOCK_ADVICE,
    "alternation": BLOCK_ADVICE,
    "cycle": BLOCK_ADVICE,
    "same_error": "Find the cause of this error before you try again, or take another approach.",
    "same_call": "If that is not what you intend, stop and take another approach.",
    "revisit": "You already have these results. Decide from them, or try something new.",
    "escalation": "Do not try it the same way again. Replan its task.",
}


def repetition(call: str, count: int, strict: bool) -> str:
    return f"Called {count} times in a row{_same(strict, 'result')}: {call}"


def cycle(calls: Sequence[str], rounds: int, strict: bool) -> str:
    return f"Went round {rounds} times{_same(strict, 'results')}: {', then '.join(calls)}"


def same_error(error: str, count: int) -> str:
    return f"{count} recent attempts ended in the same error: {error}"


def same_call(call: str, count: int, failed: bool) -> str:
    ending = "failed each time" if failed else "only numbers changed in its result"
    return f"Called {count} times in a row, and {ending}: {call}"


def revisit(call: str, count: int) -> str:
    return f"The last {count} calls repeated earlier ones and showed nothing new. Latest: {call}"


def escalation(subtask: str, failures: int, reason: str) -> str:
    times = "once" if failures == 1 else f"{failures} times"
    return (
        f'The subtask "{subtask}" failed {times} and is blocked{f": {reason}" if reason else "."}'
    )


def reason(kind: str, what: str) -> str:
    return f"{what}{'' if what.endswith(('.', '!', '?')) else '.'} {ADVICE[kind]}"


def refusal(why: str) -> str:
    return f"[turnfold] Not run. {why}"


def _same(strict: bool, results: str) -> str:
    return "" if strict else f" with the same {results}"
