"""A file's type, how its content shows that it must be read, and the line of Python that does.

A table's separator and header are judged from its first rows. `cells` goes through all the rest.
"""

import bz2
import codecs
import csv
import gzip
import io
import json
import logging
import lzma
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from importlib import import_module
from itertools import chain, islice
from typing import IO, Any, TextIO

from msgspec.structs import replace

from turnfold.messages import Json
from turnfold.state.workspace.cells import COMMA_DECIMAL, DATE, NUMBER, Cells, quoted
from turnfold.state.workspace.facts import Layout, Table, split_name
from turnfold.text import counted

TABLES = ("csv", "tsv", "excel", "parquet", "jsonl")
_KINDS = {
    "csv": ("CSV", "csv comma-separated-values psv"),
    "tsv": ("TSV", "tsv tab tab-separated-values"),
    "excel": (
        "Excel",
        "excel xlsx xlsm xls xlsb ods spreadsheet vnd.ms-excel "
        "vnd.openxmlformats-officedocument.spreadsheetml.sheet vnd.oasis.opendocument.spreadsheet",
    ),
    "parquet": ("Parquet", "parquet pq vnd.apache.parquet"),
    "json": ("JSON", "json geojson ipynb"),
    "jsonl": ("JSON Lines", "jsonl ndjson jsonlines"),
    "image": ("image", "image png jpg jpeg gif bmp webp tif tiff ico"),
    "pdf": ("PDF", "pdf"),
    "text": (
        "text",
        "text txt plain md markdown rst log html htm xml svg svg+xml yaml yml toml ini cfg "
        "py js ts sql sh r tex",
    ),
    "other": ("file", ""),
}
"""Each type's label, and the extensions and words of MIME types that stand for it."""
LABELS = {kind: label for kind, (label, _) in _KINDS.items()}
_TYPES = {word: kind for kind, (_, words) in _KINDS.items() for word in words.split()}
_READERS = {"csv": "csv", "tsv": "csv", "excel": "excel", "parquet": "parquet"}
_UNPACKERS = {"gz": "gzip", "bz2": "bz2", "xz": "lzma"}
_PACKINGS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_CHUNK = 1 << 16
_MOST_JSON = 1 << 23
_MOST_WORKBOOK_CELLS = 200_000
"""Reading a workbook is slow: this many cells take a second or two."""
_CLEAR_LEAD = 0.1
"""How much surer chardet must be of another encoding than of Windows-1252 to be believed."""
SAMPLE_ROWS = 300
_SAMPLE = 1 << 18
_MOST_CELLS = 5_000_000
"""A few seconds' reading. The model is told if a table has more."""

_SEPARATORS = ("\t", ";", "|", ",")
_DECLARED = re.compile(r'"?sep=(.)"?[;,\t]*(?:\r\n?|\n)', re.IGNORECASE)
_YEAR = re.compile(r"(?:19|20)\d\d")

Row = Sequence[Any]

logger = logging.getLogger("turnfold.workspace")


def type_of(name: str, declared: str = "") -> str:
    """By a telling extension first, since browsers declare CSV files as Excel."""
    _, extension, *packing = (split_name(name)[1].lower() or ".").split(".")
    family, _, word = declared.lower().partition(";")[0].strip().rpartition("/")
    by_name = _TYPES.get(extension)
    by_word = _TYPES.get(word.lstrip(".").removeprefix("x-").replace(" ", "")) or _TYPES.get(family)
    kind = (by_word if by_name == "text" and by_word in TABLES else by_name) or by_word or "other"
    # Only the load lines of these unpack a file.
    return "other" if packing and kind not in ("csv", "tsv", "jsonl") else kind


def load_line(path: str, layout: Layout, table: Table | None = None) -> str:
    """One line that runs as it stands, imports included. By default, for the main table."""
    kind, table = layout.type, table or layout.tables[0]
    options: Json = ({"sep": "\t"} if kind == "tsv" else {}) | table.options
    # Options are stored as JSON, whose keys are text, but a column may be named by a number.
    columns = {str(column): column for column in table.columns}
    arguments = [repr(path)]
    for name, value in options.items():
        keyed = {columns.get(k, k): v for k, v in value.items()} if type(value) is dict else value
        arguments.append(f"{name}={keyed!r}")
    if kind in _READERS:
        return f"import pandas as pd; df = pd.read_{_READERS[kind]}({', '.join(arguments)})"
    imports, opened = "json", f"open({path!r}, encoding={options.get('encoding', 'utf-8')!r})"
    if unpacker := _UNPACKERS.get(path.rpartition(".")[2].lower()) if kind == "jsonl" else "":
        imports, opened = f"{unpacker}, json", f"{unpacker}.{opened[:-1]}, mode='rt')"
    if kind == "jsonl" or (kind == "json" and layout.columns):
        # pandas' own reader turns "3.10" into 3.1, and numbers into dates by their column's name.
        lines = f"[json.loads(line) for line in {opened} if line.strip()]"
        records = lines if kind == "jsonl" else f"json.load({opened})"
        end = ", dtype=object)" if options.get("exact") else ")"
        return f"import {imports}, pandas as pd; df = pd.DataFrame({records}{end}"
    match kind:
        case "json":
            return f"import json; data = json.load({opened})"
        case "image":
            return f"from PIL import Image; image = Image.open({path!r})"
        case "pdf":
            pages = f"page.extract_text() for page in PdfReader({path!r}).pages"
            return f"from pypdf import PdfReader; text = '\\n'.join({pages})"
        case "text":
            return f"text = {opened}.read()"
    return f"data = open({path!r}, 'rb').read()"


# Reading a file


def read_layout(file: IO[bytes], kind: str) -> Layout:
    """What the content shows. A damaged file, or one whose reader is missing, keeps its type."""
    file.seek(0)
    start = file.read(8)
    file.seek(0)
    if kind in ("csv", "tsv") and start.startswith(_WORKBOOKS):
        kind = "excel"
    elif kind == "excel" and not start.startswith(_WORKBOOKS):
        kind = "text" if b"<" in start else "csv"  # web exports that are only named .xls
    try:
        if kind in ("excel", "parquet"):
            return _workbook(file) if kind == "excel" else _parquet(file)
        if kind in ("csv", "tsv", "json", "jsonl", "text"):
            unpack = next((o for magic, o in _PACKINGS.items() if start.startswith(magic)), None)
            return _text(unpack(file) if unpack else file, kind)
    except Exception as error:  # each reader has its own exceptions for a damaged file
        logger.info("A file's columns could not be read: %r", error)
    return Layout(kind)


def _text(file: IO[bytes], kind: str) -> Layout:
    encoding, notes = _encoding(file)
    file.seek(0)
    text, table = io.TextIOWrapper(file, encoding, "replace", newline=""), None
    if kind in ("json", "jsonl"):
        kind, table = _json(text.read(_MOST_JSON), kind)
    elif kind != "text":
        table = _delimited(text, kind)
        kind = "text" if table is None else "tsv" if table.options.get("sep") == "\t" else "csv"
    text.detach()
    table = table or Table()
    options = table.options | ({} if encoding == "utf-8" else {"encoding": encoding})
    return Layout(kind, options, table.columns, seen=True, notes=(*notes, *table.notes))


def _encoding(file: IO[bytes]) -> tuple[str, list[str]]:
    """The encoding, and a note if it is a guess. The first accent may be on the last line."""
    import chardet

    sample = file.read(_CHUNK)
    if sample.isascii():
        chunks = iter(lambda: file.read(_CHUNK), b"")
        sample = next((chunk for chunk in chunks if not chunk.isascii()), sample)
    guesses = chardet.detect_all(sample, ignore_threshold=True, exclude_encodings=["utf-7", "hz"])
    sureness = {
        codecs.lookup(g["encoding"] or "ascii").name: g["confidence"] for g in guesses[::-1]
    }
    best = codecs.lookup(guesses[0]["encoding"] or "ascii").name
    if best == "ascii" or best.startswith("utf") or best == "cp1252":
        return "utf-8" if best == "ascii" else best, []
    # A few accents say little, and most files that have them come from a Western Windows.
    if "cp1252" in sureness and sureness[best] < sureness["cp1252"] + _CLEAR_LEAD:
        return "cp1252", [f"The encoding is a guess. If letters look wrong, try {best!r}."]
    return best, [f"The encoding {best!r} is a guess. Check that the text looks right."]


def _json(text: str, kind: str) -> tuple[str, Table | None]:
    """What kind the file really is, and its table if it holds records."""
    is_whole, text = len(text) < _MOST_JSON, text.strip()
    if is_whole and not _is_json(text):
        return "text", None
    values = _values(text)
    if text.startswith("[") and len(values) < 2:
        kind, values = "json", values[0] if values else _values(text[1:])
    elif len(values) > 1:
        kind = "jsonl"
    elif kind == "json" or "\n" in text:
        return "json", None
    is_table = all(isinstance(value, dict) for value in values)
    return kind, _records(values, is_whole) if is_table else None


def _is_json(text: str) -> bool:
    """As one document or as lines. With comments, say, only a plain read would run."""
    for documents in ([text], text.split("\n")):
        with suppress(ValueError):
            return bool([json.loads(document) for document in documents if document.strip()])
    return False


def _values(text: str) -> list[Any]:
    """The JSON values that follow one another at the start of the text."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    values: list[Any] = []
    at = 0
    while space := gap.match(text, at):
        try:
            value, at = decoder.raw_decode(text, space.end())
        except ValueError:
            break
        values.append(value)
    return values


def _workbook(file: IO[bytes]) -> Layout:
    load = import_module("openpyxl").load_workbook
    found = []
    with (
        warnings.catch_warnings(action="ignore"),
        closing(load(file, read_only=True, data_only=True)) as book,
    ):
        names = tuple(sheet.title for sheet in book.worksheets)
        for sheet in book.worksheets:
            sheet.reset_dimensions()
            rows = sheet.iter_rows(values_only=True)
            if table := _sheet(rows, _MOST_WORKBOOK_CELLS // len(names)):
                named = {"sheet_name": sheet.title} if len(names) > 1 else {}
                found.append(replace(table, options=named | table.options))
    # One column may be only a cover or some notes.
    main = next(
        (table for table in found if len(table.columns) > 1), found[0] if found else Table()
    )
    others = tuple(table for table in found if table is not main)
    return Layout("excel", main.options, main.columns, names, True, main.notes, others)


def _parquet(file: IO[bytes]) -> Layout:
    schema = import_module("pyarrow.parquet").read_schema(file)
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    return Layout("parquet", columns=tuple(n for n in schema.names if n not in index), seen=True)


# Where a table is in its file


def _delimited(file: TextIO, kind: str) -> Table | None:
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
        return _delimited_with(file, options, rows[:top], [])
    except csv.Error:
        # pandas would run on to the next quotation mark, and take the rows between for one cell.
        note = "A quotation mark is out of place, so all are kept as text."
        return _delimited_with(file, options | {"quoting": csv.QUOTE_NONE}, rows[:top], [note])


def _delimited_with(file: TextIO, options: Json, above: Sequence[Row], notes: list[str]) -> Table:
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
    notes += _unnamed(columns)
    return Table(options, columns, (*_skipped(above), *notes, *cells.notes(columns, options)))


def _sheet(rows: Iterator[Row], most_cells: int) -> Table | None:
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
    notes = (*_skipped(start[:top]), *_unnamed(columns), *cells.notes(columns, options))
    return Table(options, columns, notes)


def _records(values: Sequence[Json], is_whole: bool) -> Table:
    """The table of JSON's records. Those have types of their own, which are kept."""
    columns = tuple({key: None for record in values for key in record})
    rows = ([record.get(column) for column in columns] for record in values)
    cells = Cells(rows, len(columns), _MOST_CELLS)
    cells.is_whole &= is_whole
    return Table(
        {"exact": True} if cells.would_round else {}, columns, tuple(cells.notes(columns, None))
    )


def _unnamed(columns: Sequence[str | int]) -> list[str]:
    """A gap between headings is what a merged cell leaves."""
    gaps = [name for name in columns[1:-1] if str(name).startswith("Unnamed: ")]
    told = "has no heading. If the header spans two rows, the first row of data is its second."
    return [f"{name!r} {told}" for name in gaps[:1]]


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
