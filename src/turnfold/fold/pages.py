"""Web pages as their text, which is what a clip or an excerpt shows of them."""

import json
import re
from contextlib import suppress

from turnfold.messages import leaves
from turnfold.text import safe_text

_LONGEST_PAGE = 2_000_000
_LONGEST_LEAD = 2_000  # a status line and headers, or a tool's own words
_MOST_TEXT = 0.8  # of the source. Beyond that, its markup is not in the way
_DEEPEST = 128
_LEFT_OUT = ["nav", "footer", "svg", "[role=navigation]", "[role=contentinfo]", "[role=menu]"]

_DOCUMENT = re.compile(r"<(?i:!doctype html|html\b)")
_FRAGMENT = re.compile(r"(?i)\s*+(?=<(?:body|main|div)\b)")
_TITLE = re.compile(r"(?i)<title>([^<]{1,300})<")
_WIDE_CELL = re.compile(r"""(?i)\b(?:col|row)span\s*+=\s*+["']?\d\d++["']?""")
_OWN_LINK = re.compile(r"\[([^\[\]\n]{0,200})\]\(#[^()\n]{0,300}\)")
_TOOLTIP = re.compile(r'(\]\([^\s()]{1,500}+) "[^"\n]{0,300}"\)')


def page_text(result: str) -> str:
    """An HTML page as Markdown with its links, also from within JSON. Empty for other text."""
    values: list[tuple[str, object]] = [("", result)]
    if result.startswith(("{", "[")) and "<" in result:
        with suppress(ValueError, RecursionError):
            values = list(leaves(json.loads(result)))
    pages = [_converted(value) if isinstance(value, str) else "" for _, value in values]
    if not any(pages):
        return ""
    told = ((key, page or value) for (key, value), page in zip(values, pages, strict=True))
    return safe_text("\n".join(f"{key}: {value}" if key else str(value) for key, value in told))


def _converted(source: str) -> str:
    if found := _FRAGMENT.match(source):
        at = found.end()
    elif found := _DOCUMENT.search(source, 0, _LONGEST_LEAD):
        at = found.start()
    # An editor's view starts each line with its number, and code has a quotation mark there.
    if not found or source[:at].rstrip(" \t")[-1:] not in ("", "\n", ">", "\ufeff"):
        return ""
    import html_to_markdown as library  # most conversations never meet a page

    page = _WIDE_CELL.sub("", safe_text(source[at:_LONGEST_PAGE]))
    options = library.ConversionOptions(
        extract_metadata=False,
        compact_tables=True,
        inline_data_media="alt_text_only",
        exclude_selectors=_LEFT_OUT,
        max_depth=_DEEPEST,
        preprocessing=library.PreprocessingOptions(enabled=False),  # it would drop forms
    )
    try:
        text = library.convert(page, options).content or ""
    except library.ConversionError:
        return ""
    text = _OWN_LINK.sub(r"\1", _TOOLTIP.sub(r"\1)", text)).strip()
    if not text or len(text) > len(page) * _MOST_TEXT:
        return ""
    return "\n".join(filter(None, (source[:at].strip(), *_TITLE.findall(page)[:1], text)))
