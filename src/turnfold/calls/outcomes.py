"""How a call ended, judged from its result: whether it failed, and with which error."""

import re
from typing import Literal

from turnfold.text import shorten, without_colours

UNKNOWN = "outcome unknown"
"""What turnfold's own answer to a call that was cut off says. Such a call has not failed."""

_LINE = 160
_EXIT = re.compile(r"(?:exit(?:ed with)?|return)[ _]?(?:code|status)\W{1,3}?(-?\d+)", re.I)
_EXIT_LINE = re.compile(r"\n(?:Process exited with code|Exit [Cc]ode:) (-?\d+)\n")
_REFUSED = re.compile(
    r"\buser (?:\w+ )?(?:denied|rejected|declined|doesn't want|did not allow)|^\W*operation cancel"
    r"|^\[turnfold\b.*\b(?:refused|blocked|not run)",
    re.IGNORECASE,
)
_NOT_WRITTEN = re.compile(
    r"(?i)(?<![\w/.-])(?:failed|denied|rejected|not found|no (?:match|replacement)|unable to"
    r"|(?:did|could) not)(?![\w/-]|\.\w)"
)
_OPENS_BADLY = re.compile(
    r"""\W{0,4}(?:\w{0,60}(?:error|exception)\b(?!\W{1,4}(?:null|none|false|0)\b|": ?"")"""
    r'|fatal\b|fail(?:ed|ure)\b|traceback \(most|(?:success|ok)": ?false)',
    re.IGNORECASE,
)
_SAYS_FAILED = re.compile(
    r"(?:Error|Exception|ERROR|error|Failure|fatal): |\bFAIL(?:ED)?\b|Traceback \(most"
    r"|\b[1-9]\d{0,5} (?:tests? )?fail(?:ed|ing|ures?)\b"
    r"|\b(?:[Dd]id not|[Cc]ould not|[Uu]nable to)\b"
)
_ERROR_LINE = re.compile(
    r"error|exception|fail|fatal|panic|denied|no such|invalid|timed out|unable to"
    r"|not found|(?:did|could|can) ?not|can't"
)
_RAISED = re.compile(r"^(?:E +)?[\w.]{0,80}(?:Error|Exception|\.error)\b.*", re.MULTILINE)
_TALLY = re.compile(
    r"\b[1-9]\d* (?:tests? |specs? |examples? )?(?:fail(?:ed|ing|ures?)|errors?)\b"
    r"""|(?<!\d )\b[Ff]ail(?:ed|ures?)?"?[:= ] {0,8}[1-9]"""
    r"|^\W{0,4}FAIL(?:ED|URE)?\b|^Traceback \(most",
    re.MULTILINE,
)
_PASSED = re.compile(
    r"\bpass(?:ed|ing)\b|^\W{0,4}(?:ok|pass)\b|\bsucce(?:ss|ed)|\b(?:0|no) (?:issues|errors|fail)",
    re.IGNORECASE | re.MULTILINE,
)
_MARKUP = re.compile(r"</?[a-z_]{1,30}>")


def exit_code(text: str) -> str:
    """The code that a result states at its start or end, if any."""
    found = _EXIT.search(text[:60]) or _EXIT.search(text[-60:])
    found = found or _EXIT_LINE.search(text, 0, 300) or _EXIT_LINE.search(text[-300:])
    return found[1] if found else ""


def has_failed(text: str, flagged: bool) -> bool:
    """Whether it plainly failed: by its flag, by its exit code, or else by its first words."""
    if is_unknown(text):
        return False
    if flagged:
        return True
    if code := exit_code(text):
        return code != "0"
    # A harness may put a line of its own before a short error.
    openings = text.split("\n", 2)[:2] if len(text) <= 400 else [text]
    return any(map(_OPENS_BADLY.match, openings))


def was_refused(text: str) -> bool:
    """Whether the call never ran, because a person or a guard stopped it."""
    return bool(_REFUSED.search(text, 0, _LINE))


def write_failed(text: str) -> bool:
    """An editor says so in its first line, and often sets no error flag."""
    return bool(_NOT_WRITTEN.search(text[:_LINE].partition("\n")[0]))


def is_unknown(text: str) -> bool:
    return text.startswith("[turnfold") and UNKNOWN in text[:200]


def verdict(text: str, flagged: bool) -> tuple[Literal["passed", "failed", "unclear"], str]:
    """How a check came out, and the line that says so.

    A tally of failures outranks the exit code, which may be that of a `| tail` after the check.
    """
    ending = without_colours(text[-3_000:])
    if tally := _last_line(_TALLY, ending):
        raised = _RAISED.findall(ending) if tally.startswith("Traceback") else []
        return "failed", shorten(raised[-1], _LINE) if raised else tally
    if error := error_of(text, flagged, by_mention=True):
        return "failed", error[0]
    if has_failed(text, flagged):
        return "failed", ""
    passed = _last_line(_PASSED, ending)
    return "passed" if passed or exit_code(text) == "0" else "unclear", passed


def _last_line(pattern: re.Pattern[str], text: str) -> str:
    if not (found := list(pattern.finditer(text))):
        return ""
    start = text.rfind("\n", 0, found[-1].end()) + 1
    return shorten(text[start:].partition("\n")[0].strip("= "), _LINE)


def error_of(text: str, flagged: bool, *, by_mention: bool = False) -> list[str]:
    """The lines that name a failed result's error, the most telling first. Else none.

    With `by_mention`, a result that speaks of a failure near its start or end has failed too.
    That does not suit a call that only reads, which may well return a text about errors.
    """
    plainly = has_failed(text, flagged)
    if not plainly and not (by_mention and _mentions_failure(text)):
        return []
    edges = text if len(text) <= 4_000 else f"{text[:1_000]}\n{text[-3_000:]}"
    if raised := _RAISED.findall(edges):
        return [shorten(raised[-1], _LINE)]
    lines = (line.strip() for line in _MARKUP.sub("", _EXIT.sub("", edges)).splitlines())
    worded = [line for line in lines if any(map(str.isalpha, line))]
    named = _naming_errors(worded)
    if plainly and not exit_code(text):
        # The whole text is an error's message, which starts with what matters.
        chosen = named[:1] or worded[:1]
    elif named:
        # A program's output ends with it.
        chosen = [named[-1], *named[:-1][:4]]
    else:
        chosen = worded if len(worded) == 1 else []
    return [shorten(line, _LINE) for line in chosen]


def _mentions_failure(text: str) -> bool:
    found = _SAYS_FAILED.search(text, 0, 300)
    if not found and len(text) > 300:
        found = _SAYS_FAILED.search(text, len(text) - 300)
    return bool(found) and not exit_code(text)


def _naming_errors(lines: list[str]) -> list[str]:
    named = []
    for place, line in enumerate(lines):
        if _ERROR_LINE.search(line.lower()):
            # A line that ends in a colon only announces the error.
            named.append(" ".join(lines[place : place + 2]) if line.endswith(":") else line)
    return named
