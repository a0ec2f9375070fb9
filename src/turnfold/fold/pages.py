"""Web pages as their text, which is what a clip or an excerpt shows of them."""

import json
import re
from contextlib import suppress

from turnfold.fold import wording
from turnfold.messages import leaves
from turnfold.text import safe_text

_LONGEST_PAGE = 2_000_000
_LONGEST_LEAD = 2_000  # a status line and headers, or a tool's own words
_MOST_TEXT = 0.8  # of the source. Beyond that, its markup is not in the way
_DEEPEST = 128
_MENUS = ["nav", "svg", "[role=navigation]", "[role=contentinfo]", "[role=menu]"]

_START = re.compile(r"<(?:!--|(?i:!doctype html|html|head|body|main|article|section|div|table)\b)")
_TITLE = re.compile(r"(?i)<title>([^<]{1,300})<")
_WIDE_CELL = re.compile(r"""(?i)\b(?:col|row)span\s*+=\s*+["']?\d\d++["']?""")
_OWN_LINK = re.compile(r"\[([^\[\]\n]{0,200})\]\(#[^()\n]{0,300}\)")
_TOOLTIP = re.compile(r'(\]\([^\s()]{1,500}+) "[^"\n]{0,300}"\)')


def page_text(result: str) -> str:
    """The result with its HTML page as Markdown, links included. Empty if it is not mostly one."""
    text = ""
    if result.startswith(("{", "[")) and "<" in result:
        with suppress(ValueError, RecursionError):
            data = json.loads(result)
            longest = max((v for _, v in leaves(data) if isinstance(v, str)), key=len)
            if page := _without_markup(longest):
                whole, value = (json.dumps(each, ensure_ascii=False) for each in (data, longest))
                text = f"{whole.replace(value, wording.PAGE_FOLLOWS)}\n{page}"
    text = text or _without_markup(result)
    return safe_text(text) if len(text) <= len(result) * _MOST_TEXT else ""


def _without_markup(source: str) -> str:
    """What stands before the first tag and after the last closing one stays as it is."""
    if not (found := _START.search(source, 0, _LONGEST_LEAD)):
        return ""
    start, last = found.start(), source.rfind("</", 0, _LONGEST_PAGE)
    end = source.find(">", max(start, last), last + 40) + 1
    # An editor puts a line's number before the tag, a diff a sign, and code a quotation mark.
    if last < start or not end or source[:start].rstrip(" \t")[-1:] not in "\n>:\ufeff":
        return ""
    page = _WIDE_CELL.sub("", safe_text(source[start:end]))
    if not (text := _markdown(page)):
        return ""
    pieces = (source[:start].strip(), *_TITLE.findall(page)[:1], text, source[end:].strip())
    return "\n".join(filter(None, pieces))


def _markdown(page: str) -> str:
    import html_to_markdown as library  # most conversations never meet a page

    options = library.ConversionOptions(
        extract_metadata=False,
        compact_tables=True,
        sup_symbol="^",
        inline_data_media="alt_text_only",
        exclude_selectors=_MENUS,
        max_depth=_DEEPEST,
        preprocessing=library.PreprocessingOptions(enabled=False),  # it would drop forms
    )
    try:
        converted = library.convert(page, options)
    except library.ConversionError:
        return ""
    if converted.warnings:  # some of it was skipped, and nothing would mark the gap
        return ""
    return _OWN_LINK.sub(r"\1", _TOOLTIP.sub(r"\1)", converted.content or "")).strip()
