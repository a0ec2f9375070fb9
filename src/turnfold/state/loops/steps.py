"""Reading one step: what makes a call or a result the same as another, and what it shows.

Results are compared in two ways. Their *key* ignores what surely means nothing, such as a time or
a request's id, and equal keys make a loop. Their *shape* ignores every number, some of which may
matter, so equal shapes earn only a warning.
"""

import re
from collections.abc import Iterable

from msgspec import Struct

from turnfold.calls.effects import effect_of
from turnfold.calls.outcomes import exit_code
from turnfold.messages import Media, Opaque, Part, Text
from turnfold.state.conversion import fingerprint
from turnfold.text import safe_text, shorten

_OWN_VOICE = "[turnfold"
_SEARCHED = 128 * 1024
_EDGE_LINES = 50
_EDGE = 300
"""Ids are looked for in this many characters at either end, since looking is slow."""
_LONGEST_VALUE = 100
_LONGEST_SHAPED = 2_000
_AS_LETTERS = str.maketrans("0123456789", "ghijklmnop")

# These start with a set of characters, which lets the engine skip other text quickly.
_CLOCK = re.compile(
    r"""\d(?<![\d.]\d)(?:
        \d{3}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d)?(?:[.,]\d{1,9})?
      | \d?:\d\d:\d\d(?:[.,]\d{1,9})?(?![:\d])
      | (?<![A-Za-z_]\d)\d{0,9}(?:\.\d{1,12})?(?:(?:h\d\d?)?m\ ?\d\d?(?:\.\d{1,9})?)?\ ?
        (?:[nµum]?s|(?:milli|micro)?sec(?:ond)?s?|min(?:ute)?s?)\b
    )""",
    re.VERBOSE | re.ASCII,
)
_CLOCK_FIELD = re.compile(r"""[:=] ?["']?\d[\d.]{0,30}""")
_CLOCK_NAME = re.compile(
    r"""(?:time(?:stamp)?|duration|elapsed|took|latency|_at|_ms|\bts)"""
    r"""(?:_?(?:[mn]?s|sec(?:ond)?s?))?["']? ?$""",
    re.IGNORECASE,
)
_COUNTER = re.compile(
    r"((?:\b(?:p?id|port|localhost|attempt|retry|ref(?:erence)?|seq|nonce|ticket|order|request)"
    r"""|_id|(?-i:(?<=[a-z])I[dD]))["']? ?[:= ] ?["']?|#)(?:[A-Z]{1,5}-)?\d+\b""",
    re.IGNORECASE | re.ASCII,
)
# A UUID, an address, a temporary name, and a long word in which letters and digits take turns.
_RANDOM = re.compile(
    r"\b(?:[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}|0x[0-9a-fA-F]{6,}|tmp\.?\w{6,12}"
    r"|[a-z]{2,10}_(?=[A-Za-z]{0,40}\d|[a-z]{0,40}[A-Z])[A-Za-z\d]{8,64}"
    r"|(?=[a-f]{0,64}\d)(?=\d{0,64}[a-f])[0-9a-f]{7,64}"
    r"|(?=(?:[A-Za-z]{0,20}\d{1,20}[A-Za-z]){2})[A-Za-z\d]{8,64})\b",
    re.ASCII,
)
_ONLY_A_VALUE = re.compile(r"""\W*(?:\w[\w ]{0,30}["']? ?[:=])?[^\w\0]*\0[^\w\0]*""")
_NAMES_AN_ID = re.compile(r"id\W|sent|created", re.IGNORECASE)
_MEASURING_TOOL = re.compile(
    r"(?<![a-z])(?:tim(?:e|ing|eit)|bench(?:mark)?|measure|latency|ping|speed|clock|uuid|random)"
    r"(?![a-z])",
    re.IGNORECASE,
)
_MEASURING_COMMAND = re.compile(
    r"(?:^|[;&|(/] ?)(?:time|hyperfine|ping|perf|uuidgen)(?: |$)|timeit|perf_counter|\bbench|%time"
    r"|time_total|time\.time\(\)",
    re.MULTILINE,
)
_NUMBERED = re.compile(r"(?<![\w-])[\w-]*?\d[\w-]*")
_PROGRESS = re.compile(r"\d ?%|\d(?:/| of )\d|progress|remaining|\bleft\b", re.IGNORECASE)
_PENDING = re.compile(
    r"\b(?:still (?:\w+ing|in)|pending|in[ _-]progress|queued|not (?:yet )?(?:ready|done|finished)"
    r"|please wait|try again (?:later|in)|(?:status|state)\W{1,5}(?:running|processing|waiting)"
    r"|eta|(?:time|seconds?|minutes?) (?:left|remaining)"
    r"|is (?:running|processing|starting))\b|^\W*(?:running|processing|waiting)\W*$"
)
_REFUSED = re.compile(r"\b(?:refused|blocked)\b.*\b(?:loop|repeat)|^\W*(?:refused|blocked)\b", re.I)
_POSITION = re.compile(r"(?<=line )\d+|(?<=:)\d+(?=[:)])|0x[0-9a-f]+")


class Call(Struct, array_like=True):
    name: str
    key: str
    """The same for identical calls."""
    label: str
    looks: bool
    """Whether it plainly changes nothing. When in doubt, it may."""
    scripted: bool
    """Whether it runs commands, which may change things even though it fails."""
    measures: bool
    """Whether it asks for a timing or a random value, so that those are the point of its result."""
    turn: int = 0
    copies: int = 0
    """How many identical calls its reply made before it."""


class Step(Struct, array_like=True):
    call: Call
    key: str
    """Stands for the call and its result together."""
    error: str = ""
    waiting: bool = False
    shape: str = ""
    """Empty if the result's numbers are expected to change, as those of a poll are."""
    measured: bool = False
    wasted: bool = False


def call_of(name: str, text: str) -> Call:
    """`text` has the arguments. Their order, their spacing and commentary do not count."""
    effect = effect_of(name, text)
    label = safe_text(f"{shorten(name, 64)}({shorten(effect.arguments, 120)})")
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200])
    measures = bool(
        _MEASURING_TOOL.search(words) or _MEASURING_COMMAND.search(effect.command[:400])
    )
    key = fingerprint(name, effect.arguments)
    return Call(name, key, label, effect.looks, bool(effect.command), measures)


def content_text(parts: Iterable[Part]) -> str:
    """The text, with a fingerprint in the place of each image or other block."""
    texts = []
    for part in parts:
        if isinstance(part, Text):
            texts.append(part.text)
        elif isinstance(part, Media | Opaque):
            content = part.url if isinstance(part, Media) and part.url else repr(part.raw)
            # In letters alone, so that it is never taken for an id or a number.
            texts.append(f"[{part.kind} {fingerprint(content).translate(_AS_LETTERS)}]")
    return "\n".join(texts)


def is_measurement(call: Call, text: str) -> bool:
    """Whether a timing or a random value is the point of this result.

    One that stands alone is, unless it is the id of what the call has made yet again.
    """
    if call.measures or len(text) > _LONGEST_VALUE:
        return call.measures
    plain = _without_noise(text.strip(), counters=True)
    return bool(_ONLY_A_VALUE.fullmatch(plain) and (call.looks or not _NAMES_AN_ID.search(plain)))


def result_key(text: str, counters: bool) -> str:
    """The same for results that differ only in times and random ids, and perhaps in `counters`.

    Of a huge result, only the first and last lines are searched for them.
    """
    if len(text) <= _SEARCHED:
        return fingerprint(_without_noise(text.strip(), counters))
    head = "\n".join(text[: _SEARCHED // 2].split("\n", _EDGE_LINES)[:_EDGE_LINES])
    tail = "\n".join(text[-_SEARCHED // 2 :].rsplit("\n", _EDGE_LINES)[-_EDGE_LINES:])
    middle = text[len(head) : len(text) - len(tail)]
    return fingerprint(_without_noise(head, counters), middle, _without_noise(tail, counters))


def _without_noise(text: str, counters: bool) -> str:
    """The text with a NUL in the place of each time, and of each id near its start or end."""

    def without_time(field: re.Match[str]) -> str:
        name = field.string[max(0, field.start() - 24) : field.start()]
        return ":\0" if _CLOCK_NAME.search(name) else field[0]

    def without_ids(part: str) -> str:
        part = _RANDOM.sub("\0", part)
        return _COUNTER.sub("\\1\0", part) if counters else part

    text = _CLOCK_FIELD.sub(without_time, _CLOCK.sub("\0", text))
    if len(text) <= 2 * _EDGE:
        return without_ids(text)
    return without_ids(text[:_EDGE]) + text[_EDGE:-_EDGE] + without_ids(text[-_EDGE:])


def shape_of(text: str) -> str:
    """The same for short texts that differ only in words that have digits."""
    return fingerprint(_NUMBERED.sub("#", text) if len(text) <= _LONGEST_SHAPED else text)


def shows_progress(text: str) -> bool:
    return is_pending(text) or bool(_PROGRESS.search(text[-400:]))


def is_pending(text: str) -> bool:
    edges = text if len(text) <= 400 else f"{text[:200]}\n{text[-200:]}"
    return bool(_PENDING.search(edges.lower()))


def is_ours(text: str) -> bool:
    """Whether turnfold wrote this in the tool's place, so that it says nothing of the tool."""
    return text.startswith(_OWN_VOICE)


def is_refusal(text: str) -> bool:
    """Whether a blocked call's result says, in the caller's own words, that it was not run."""
    return len(text) < 400 and bool(_REFUSED.search(text))


def is_harmless(error: str, text: str) -> bool:
    """Whether a command printed this error and still succeeded, which makes it mere noise."""
    return exit_code(text) == "0" and error.removesuffix("…") in " ".join(text[:2_000].split())


def error_key(error: list[str]) -> str:
    """The same for errors that differ only in times, ids, line numbers and addresses."""
    lines = [_POSITION.sub("#", _without_noise(line, True)) for line in error]
    return fingerprint(*lines) if lines else ""
