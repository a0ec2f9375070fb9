"""Finding where a table is in its file: its separator, its header, and rows that do not fit.

The header is judged from the first rows. `cells` then goes through all the rest.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TextIO

from turnfold.messages import Json
from turnfold.state.workspace.cells import COMMA_DECIMAL, DATE, NUMBER, Cells, quoted
from turnfold.state.workspace.facts import Table
from turnfold.text import counted

SAMPLE_ROWS = 300
_SAMPLE = 1 << 18
_MOST_CELLS = 5_000_000
"""A few seconds' reading. The model is told if a table has more."""

_SEPARATORS = ("\t", ";", "|", ",")
_DECLARED = re.compile(r'"?sep=(.)"?[;,\t]*(?:\r\n?|\n)', re.IGNORECASE)
_YEAR = re.compile(r"(?:19|20)\d\d")

Row = Sequence[Any]


def delimited(file: TextIO, kind: str) -> Table | None:
    """The table in a CSV or TSV file, or None if the file is empty."""
    text = file.read(_SAMPLE) + file.readline(_SAMPLE)
    declared = _DECLARED.match(text)
    readings = {sep: _rows(text, sep) for sep in ([declared[1]] if declared else _SEPARATORS)}
    sep = max(readings, key=lambda sep: _fit(readings[sep]))
    if not declared and not _fit(readings[sep])[0]:
        sep = "\t" if kind == "tsv" or _has_decimal_commas(readings["\t"]) else ","
    rows = readings[sep]
    if declared:
        rows[0] = []
    if (top := _header_row(rows)) is None:
        return None
    options: Json = {} if sep == "," else {"sep": sep}
    if len(rows[top]) > 1 and all(cell.startswith(" ") for cell in rows[top][1:]):
        options["skipinitialspace"] = True
    try:
        return _delimited(file, options, rows[:top], [])
    except csv.Error:
        # pandas would run on to the next quotation mark, and take the rows between for one cell.
        note = "A quotation mark is out of place, so all are kept as text."
        return _delimited(file, options | {"quoting": csv.QUOTE_NONE}, rows[:top], [note])


def _delimited(file: TextIO, options: Json, above: Sequence[Row], notes: list[str]) -> Table:
    file.seek(0)
    sep = options.get("sep", ",")
    dialect = {name: value for name, value in options.items() if name != "sep"}
    rows = islice(
        _until_huge(csv.reader(file, delimiter=sep, strict=True, **dialect)), len(above), None
    )
    header, start = next(rows), list(islice(rows, SAMPLE_ROWS))
    columns, skipped = _column_names(header), len(above)
    body = [row for row in start if row and _filled(row)]
    if is_headless := _is_data(header, body):
        options, columns = options | {"header": None}, tuple(range(len(header)))
        start.insert(0, header)
        notes.append("The first row looks like data, so the columns are numbered.")
    cells = Cells(chain(start, rows), len(columns), _MOST_CELLS)
    if cells.widest > len(columns):
        extra = [f"extra_{n + 1}" for n in range(cells.widest - len(columns))]
        if len(extra) == 1 and cells.too_long == cells.count > 1:  # row names, as R writes them
            columns = ("Unnamed: 0", *columns)
        elif not cells.too_long and body and len(body[0]) == cells.widest:
            options = options | {"index_col": False}  # rows that end in a separator
        else:
            columns = (*columns, *extra)
            notes += cells.overflow(sep, extra[0])
        if "index_col" not in options:
            options, skipped = options | {"names": list(columns)}, skipped + (not is_headless)
    options = options | ({"skiprows": skipped} if skipped else {}) | cells.options(columns, sep)
    if not options.get("thousands", "").isascii():
        options["engine"] = "python"
    return Table(options, columns, (*_skipped(above), *notes, *cells.notes(columns, options)))


def sheet(rows: Iterator[Row], most_cells: int) -> Table | None:
    """The table on a workbook's sheet, or None if the sheet is empty."""
    start = list(islice(rows, SAMPLE_ROWS))
    ends = (n for row in start for n, cell in enumerate(row, 1) if cell is not None)
    width = max(ends, default=0)
    start = [(*row, *[None] * width)[:width] for row in start]
    if (top := _header_row(start)) is None:
        return None
    columns = _column_names(start[top])
    cells = Cells((row[:width] for row in chain(start[top + 1 :], rows)), width, most_cells)
    options = ({"skiprows": top} if top else {}) | cells.options(columns)
    return Table(options, columns, (*_skipped(start[:top]), *cells.notes(columns, options)))


def records(values: Sequence[Json], is_whole: bool) -> Table:
    """The table of JSON's records. Those have types of their own, which are kept."""
    columns = tuple({key: None for record in values for key in record})
    rows = ([record.get(column) for column in columns] for record in values)
    cells = Cells(rows, len(columns), _MOST_CELLS)
    cells.is_whole &= is_whole
    return Table(
        {"exact": True} if cells.would_round else {}, columns, tuple(cells.notes(columns, None))
    )


def _skipped(above: Sequence[Row]) -> list[str]:
    if not (texts := [str(cell) for row in above for cell in row if _filled([cell])]):
        return []
    return [f"Skipped above the header: {counted(len(above), 'row')}, from {quoted(texts[0])}."]


def _until_huge(rows: Iterator[list[str]]) -> Iterator[list[str] | Any]:
    """The rows up to a field that is too large for the csv module, and then None."""
    try:
        yield from rows
    except csv.Error as error:
        if "field limit" not in str(error):
            raise
        yield None


def _header_row(rows: Sequence[Row]) -> int | None:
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


def _column_names(header: Row) -> tuple[str | int, ...]:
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


def _rows(text: str, sep: str) -> list[list[str]]:
    rows: list[list[str]] = []
    reader = csv.reader(io.StringIO(text, ""), delimiter=sep)
    with suppress(csv.Error):  # a field beyond the module's limit: the rows before it will do
        rows.extend(islice(reader, SAMPLE_ROWS))
    return rows


def _fit(rows: list[list[str]]) -> tuple[int, bool, int]:
    """How many rows agree with a header of several columns, then how cleanly they split."""
    top = _header_row(rows)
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
    return any(COMMA_DECIMAL.fullmatch(cell) for row in rows for cell in row) and not any(
        '"' in cell for row in rows for cell in row
    )


def _filled(row: Row) -> int:
    return sum(cell is not None and str(cell).strip() != "" for cell in row)


def _commonest(counts: Iterable[int]) -> int:
    tally = Counter(filter(None, counts))
    return max(tally, key=lambda count: (tally[count] * min(count, 3), count))


def _is_value(cell: object) -> bool:
    text = str(cell).strip()
    return bool(NUMBER.fullmatch(text) or DATE.fullmatch(text))


def _is_heading(filled: Sequence[tuple[int, Row]], order: int) -> bool:
    """Whether this row is all words, above one that is not."""
    rows = [row for _, row in filled[order : order + 2]]
    return [any(map(_is_value, row)) for row in rows] == [False, True]


def _is_data(first: Row, body: Sequence[Row]) -> bool:
    """Whether the first row is like the others. Years, dates and 0, 1, 2 can head columns."""
    numbers = [cell.strip() for cell in first if NUMBER.fullmatch(cell.strip())]
    counting = len(numbers) > 1 and numbers == [str(n) for n in range(len(numbers))]
    if not body or counting or all(_YEAR.fullmatch(n) or DATE.fullmatch(n) for n in numbers):
        return False
    # So can sizes or thresholds, which rise from left to right.
    wholes = [int(number) for number in numbers if number.isdigit() and len(number) < 20]
    rising = len(wholes) == len(numbers) > 1 and wholes == sorted(set(wholes))
    alike = list(map(_is_value, first)) == list(map(_is_value, body[0]))
    return alike and (_is_value(first[0]) or not rising)
