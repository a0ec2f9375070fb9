"""Finding a table's separator, header and way of writing numbers, as pandas must be told them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from turnfold.messages import Json
from turnfold.state.workspace.facts import Layout

SAMPLE_ROWS = 300

_SEPARATORS = ("\t", ";", "|", ",")
_DECLARED = re.compile(r'"?sep=(.)"?[;,\t]*(?:\r\n?|\n)', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(?:\d[\d.,]*|\.\d+)(?:[eE][-+]?\d+)?")
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}(?:[ T][\d:.+Z]+)?")
_YEAR = re.compile(r"(?:19|20)\d\d")
_CODE = re.compile(r"0\d{2,}")
# None of these matches 1,234 or 1.234, which could be either.
_COMMA_DECIMAL = re.compile(r"[-+]?(?:[\d.' \xa0\u202f]*\d,(?:\d\d?|\d{4,})|(?:0|[\d.]{4,}),\d+)")
_POINT_DECIMAL = re.compile(r"[-+]?(?:[\d,' ]*\d\.(?:\d\d?|\d{4,})|(?:0|[\d,]{4,})\.\d+)")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,.' \xa0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")

Row = Sequence[Any]


def delimited(text: str, kind: str, options: Json) -> Layout:
    """The layout of a CSV or TSV file that starts with the whole lines of `text`."""
    declared = _DECLARED.match(text)
    readings = {sep: _rows(text, sep) for sep in ([declared[1]] if declared else _SEPARATORS)}
    sep = max(readings, key=lambda sep: _fit(readings[sep]))
    if not declared and not _fit(readings[sep])[0]:
        sep = "\t" if kind == "tsv" or _has_decimal_commas(readings["\t"]) else ","
    rows = readings[sep]
    if declared:
        rows[0] = []
    top = header_row(rows)
    if top is None:
        return Layout("text", options, seen=True)
    options = ({} if sep == "," else {"sep": sep}) | options
    if len(rows[top]) > 1 and all(cell.startswith(" ") for cell in rows[top][1:]):
        options["skipinitialspace"] = True
        rows = _rows(text, sep, skipinitialspace=True)
    if top:
        options["skiprows"] = top
    header, body = rows[top], [row for row in rows[top + 1 :] if _filled(row)]
    columns = column_names(header)
    if _is_data(header, body):
        options["header"], columns, body = None, tuple(range(len(header))), [header, *body]
    elif body and len(body[0]) > len(header) and not any(body[0][len(header) :]):
        options["index_col"] = False
    # pandas stops at a row that is longer than both the header and the first.
    if any(len(row) > max(len(header), len(body[0])) for row in body):
        options["on_bad_lines"] = "warn"
    options |= number_options(body, columns, sep)
    if not options.get("thousands", "").isascii():
        options["engine"] = "python"
    return Layout("tsv" if sep == "\t" else "csv", options, columns, seen=True)


def header_row(rows: Sequence[Row]) -> int | None:
    """The first row that is as full as a table's, and so is no title or remark above it."""
    filled = [(place, row) for place, row in enumerate(rows) if _filled(row)]
    if not filled:
        return None
    width, usual = _commonest(len(row) for _, row in filled), _commonest(map(_filled, rows))
    for order, (place, row) in enumerate(filled):
        if str(row[0]).startswith("#") and len(row) != width:
            continue
        set_apart = order + 1 < len(filled) and filled[order + 1][0] > place + 1
        least = usual if set_apart else max(min(2, usual), (usual + 1) // 2)
        # A table's index may have no heading, and its rows may end in a separator.
        one_short = len(row) == width - 1 and not set_apart and not _is_heading(filled, order + 1)
        wide = len(row) >= width or one_short
        if wide and (_filled(row) >= least or (not _filled(row[:1]) and _filled(row) == usual - 1)):
            return place
    return filled[0][0]


def column_names(header: Row) -> tuple[str | int, ...]:
    """As pandas names them, when some are blank or repeated."""
    names: dict[str | int, None] = {}
    repeats: Counter[str | int] = Counter()
    for place, cell in enumerate(header):
        first = cell if type(cell) is int else str("" if cell is None else cell)
        name = first = f"Unnamed: {place}" if first == "" else first
        while name in names:
            repeats[first] += 1
            name = f"{first}.{repeats[first]}"
        names[name] = None
    return tuple(names)


def _rows(text: str, sep: str, *, skipinitialspace: bool = False) -> list[list[str]]:
    rows: list[list[str]] = []
    reader = csv.reader(io.StringIO(text, ""), delimiter=sep, skipinitialspace=skipinitialspace)
    with suppress(csv.Error):  # a field beyond the module's limit: the rows before it will do
        rows.extend(islice(reader, SAMPLE_ROWS))
    return rows


def _fit(rows: list[list[str]]) -> tuple[int, bool, int]:
    """How many rows agree with a header of several columns, then how cleanly they split."""
    top = header_row(rows)
    if top is None or len(rows[top]) < 2:
        return 0, False, 0
    width, table = len(rows[top]), [row for row in rows[top:] if _filled(row)]
    agreeing = sum(1 < len(row) <= width + 1 for row in table)
    # What only decimal commas split is one column, under a heading that they leave whole.
    lone_heading = top > 0 and len(rows[top - 1]) == 1 and _is_data(rows[top], table[1:])
    if agreeing * 2 <= len(table) or (lone_heading and width == 2):
        return 0, False, 0
    others = any(mark in cell for cell in rows[top] for mark in '\t;|"')
    return agreeing + sum(len(row) == width for row in table), not others, width


def _has_decimal_commas(rows: list[list[str]]) -> bool:
    return any(_COMMA_DECIMAL.fullmatch(cell) for row in rows for cell in row) and not any(
        '"' in cell for row in rows for cell in row
    )


def _filled(row: Row) -> int:
    return sum(cell is not None and str(cell).strip() != "" for cell in row)


def _commonest(counts: Iterable[int]) -> int:
    tally = Counter(filter(None, counts))
    return max(tally, key=lambda count: (tally[count] * min(count, 3), count))


def _is_value(cell: object) -> bool:
    text = str(cell).strip()
    return bool(_NUMBER.fullmatch(text) or _DATE.fullmatch(text))


def _is_heading(filled: Sequence[tuple[int, Row]], order: int) -> bool:
    """Whether this row is all words, above one that is not."""
    rows = [row for _, row in filled[order : order + 2]]
    return [any(map(_is_value, row)) for row in rows] == [False, True]


def _is_data(first: Row, body: Sequence[Row]) -> bool:
    """Whether the first row is like the others. Years, dates and 0, 1, 2 can head columns."""
    numbers = [cell.strip() for cell in first if _NUMBER.fullmatch(cell.strip())]
    counting = len(numbers) > 1 and numbers == [str(n) for n in range(len(numbers))]
    if not body or counting or all(_YEAR.fullmatch(n) or _DATE.fullmatch(n) for n in numbers):
        return False
    measured = _is_value(first[0]) or any(not number.isdigit() for number in numbers)
    return measured and list(map(_is_value, first)) == list(map(_is_value, body[0]))


def number_options(body: Sequence[Row], columns: Sequence[str | int], sep: str = "") -> Json:
    """How numbers are written, and which columns only look like numbers."""
    options = _number_marks(body, sep)
    texts = {
        column: "str"
        for row in body
        for column, cell in zip(columns, row, strict=False)
        if is_misread_as_number(cell.strip(), options.get("thousands", ""))
    }
    # Options are stored as JSON, whose keys cannot be the numbers of unnamed columns.
    if texts and all(isinstance(column, str) for column in texts):
        options["dtype"] = texts
    return options


def is_misread_as_number(cell: str, thousands: str = "") -> bool:
    """pandas would drop the zero of the postcode 01234, and the dots of 01.02.2024."""
    if thousands and thousands in cell:
        return bool(_NUMBER.fullmatch(cell.replace(thousands, ""))) and not _GROUPED.fullmatch(cell)
    return bool(_CODE.fullmatch(cell))


def _number_marks(body: Sequence[Row], sep: str) -> Json:
    """The marks for decimals and thousands, where the cells leave no doubt of them."""
    cells = [cell.strip() for row in body for cell in row]
    plain = [cell for cell in cells if not _DATE.fullmatch(cell)]
    commas = sum(bool(_COMMA_DECIMAL.fullmatch(cell)) for cell in plain)
    points = sum(bool(_POINT_DECIMAL.fullmatch(cell)) for cell in plain)
    grouped = [found for found in map(_GROUPED.fullmatch, plain) if found]
    options: Json = {"decimal": ","} if commas > points else {}
    decimal = options.get("decimal", ".")
    sure = commas or points or sep == ","
    marks = Counter(found[1] for found in grouped if found[1] != decimal and sure)
    # Digits in spaced groups with no decimals might be phone numbers.
    marks = Counter({m: n for m, n in marks.items() if m in ",." or _has_fraction(grouped, m)})
    if marks:
        options["thousands"] = marks.most_common(1)[0][0]
    return options


def _has_fraction(grouped: Iterable[re.Match[str]], mark: str) -> bool:
    return any(found[1] == mark and not found[0].replace(mark, "").isdigit() for found in grouped)
