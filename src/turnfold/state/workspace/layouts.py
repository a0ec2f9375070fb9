"""A file's type, how its content shows that it must be read, and the line of Python that does."""

import bz2
import codecs
import gzip
import io
import json
import logging
import lzma
import re
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from importlib import import_module
from typing import IO, Any

from msgspec.structs import replace

from turnfold.messages import Json
from turnfold.state.workspace import tables
from turnfold.state.workspace.facts import Layout, Table, split_name

TABLES = ("csv", "tsv", "excel", "parquet", "jsonl")
LABELS = {
    "csv": "CSV",
    "tsv": "TSV",
    "excel": "Excel",
    "parquet": "Parquet",
    "json": "JSON",
    "jsonl": "JSON Lines",
    "image": "image",
    "pdf": "PDF",
    "text": "text",
    "other": "file",
}

_WORDS = {
    "csv": "csv comma-separated-values psv",
    "tsv": "tsv tab tab-separated-values",
    "excel": "excel xlsx xlsm xls xlsb ods spreadsheet vnd.ms-excel "
    "vnd.openxmlformats-officedocument.spreadsheetml.sheet vnd.oasis.opendocument.spreadsheet",
    "parquet": "parquet pq vnd.apache.parquet",
    "json": "json geojson ipynb",
    "jsonl": "jsonl ndjson jsonlines",
    "image": "image png jpg jpeg gif bmp webp tif tiff ico",
    "pdf": "pdf",
    "text": "text txt plain md markdown rst log html htm xml svg svg+xml yaml yml toml ini cfg "
    "py js ts sql sh r tex",
}
_TYPES = {word: kind for kind, words in _WORDS.items() for word in words.split()}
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
        table = tables.delimited(text, kind)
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
    return kind, tables.records(values, is_whole) if is_table else None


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
            if table := tables.sheet(rows, _MOST_WORKBOOK_CELLS // len(names)):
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
