"""Making any text safe to send, short enough to show, or a quotation."""

import re

_UNSAFE = re.compile("[\0\ud800-\udfff]")


def safe_text(text: str) -> str:
    """The text without NULs and lone surrogates, which providers and tokenizers refuse."""
    try:
        if "\0" not in text and (text.isascii() or text.encode()):  # far quicker than a search
            return text
    except UnicodeEncodeError:
        pass
    return _UNSAFE.sub("\ufffd", text)


def without_colours(text: str) -> str:
    """The text without the escape codes that a terminal obeys and does not show."""
    if "\x1b" not in text:
        return text
    from rich.ansi import re_ansi  # rich is slow to load, and most text has no codes

    # Of the reset that tput writes, rich's pattern would leave the B. It also looks far ahead for
    # the end of a link, so it gets one link at a time.
    pieces = re.split(r"(?=\x1b\])", text.replace("\x1b(B", ""))
    return "".join(re_ansi.sub("", piece) for piece in pieces)


def shorten(text: str, limit: int) -> str:
    """The text's opening as one line of at most `limit` characters."""
    line = " ".join(text[: limit * 8].split())
    whole = len(line) <= limit and len(text) <= limit * 8
    return line if whole else line[: limit - 1] + "…"


def fence(text: str) -> str:
    """The text, verbatim, inside a block that it cannot close."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    mark = "`" * max(3, longest + 1)
    return f"{mark}quoted\n{text}\n{mark}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
