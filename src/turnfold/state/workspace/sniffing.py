"""Looking into a file that is at hand, to learn how it is really read."""

import bz2
import codecs
import gzip
import json
import logging
import lzma
import re
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import IO, Any

from turnfold.messages import Json
from turnfold.state.workspace import tables
from turnfold.state.workspace.facts import Layout

SAMPLE = 1 << 18
_CHUNK = 1 << 20
_PACKINGS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_SCRIPTS = ["cp1251", "koi8_r", "cp1253", "cp1255", "cp1256", "cp874"]
_OTHER_SCRIPTS += ["cp932", "euc_jp", "gb18030", "big5", "cp949"]
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

logger = logging.getLogger("turnfold.workspace")


def sniff(path: Path, kind: str) -> Layout:
    """What the content shows. A damaged file, or one whose reader is missing, keeps its type."""
    with path.open("rb") as file:
        start = file.read(8)
    if kind in ("csv", "tsv") and start.startswith(_WORKBOOKS):
        kind = "excel"
    elif kind == "excel" and not start.startswith(_WORKBOOKS):
        kind = "text" if b"<" in start else "csv"  # web exports that are only named .xls
    try:
        if kind in ("excel", "parquet"):
            return _workbook(path) if kind == "excel" else _parquet(path)
        if kind in ("csv", "tsv", "json", "jsonl", "text"):
            opener = next((o for magic, o in _PACKINGS.items() if start.startswith(magic)), open)
            with opener(path, "rb") as file:
                return _text(file, kind)
    except Exception as error:  # each reader has its own exceptions for a damaged file
        logger.info("The columns of %r could not be read: %r", path.name, error)
    return Layout(kind)


def _text(file: IO[bytes], kind: str) -> Layout:
    sample = file.read(SAMPLE)
    encoding = _encoding(sample, file)
    options: Json = {} if encoding == "utf-8" else {"encoding": encoding}
    text = sample.decode(encoding, "ignore")
    is_whole = len(sample) < SAMPLE
    if kind == "text" or (kind in ("json", "jsonl") and is_whole and not _is_json(text)):
        return Layout("text", options, seen=True)
    if kind in ("json", "jsonl"):
        return _json(text, kind, options)
    if not is_whole:
        text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1] or text
    return tables.delimited(text, kind, options)


def _encoding(sample: bytes, rest: IO[bytes]) -> str:
    for mark, name in _MARKS.items():
        if sample.startswith(mark):
            return name
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) // 16 and min(even, odd) * 4 < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    # The whole file is read, since the first accent may come on its last line.
    decoder, chunk, foreign = codecs.getincrementaldecoder("utf-8")(), sample, b""
    western = True
    while True:
        try:
            if not foreign:
                decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            foreign = error.object[max(0, error.start - 200) :][:SAMPLE]
        western = western and not any(byte in chunk for byte in b"\x81\x8d\x8f\x90\x9d")
        if not chunk:
            break
        chunk = rest.read(_CHUNK)
    if not foreign:
        return "utf-8-sig" if sample.startswith(codecs.BOM_UTF8) else "utf-8"
    return _other_script(foreign) or ("cp1252" if western else "latin-1")


def _other_script(data: bytes) -> str:
    """Accents stand alone among ASCII letters. Whole words of high bytes are another script."""
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", data)]
    if sum(run for run in runs if run > 2) * 3 < sum(runs):
        return ""
    from charset_normalizer import from_bytes

    lines = data[data.find(b"\n", 0, 200) + 1 : data.rfind(b"\n") + 1 or None]
    best = from_bytes(lines or data, cp_isolation=_OTHER_SCRIPTS).best()
    return best.encoding if best else ""


def _is_json(text: str) -> bool:
    """As one document or as lines. With comments, say, only a plain read would run."""
    for documents in ([text], text.split("\n")):
        with suppress(ValueError):
            return bool([json.loads(document) for document in documents if document.strip()])
    return False


def _json(text: str, kind: str, options: Json) -> Layout:
    text = text.strip()
    values = _values(text)
    if text.startswith("[") and len(values) < 2:
        kind, values = "json", _values(text[1:])
    elif len(values) > 1:
        kind = "jsonl"
    elif kind == "json" or "\n" in text:
        return Layout("json", options, seen=True)
    records = values if all(isinstance(value, dict) for value in values) else []
    columns = tuple({key: None for record in records for key in record})
    codes = {
        column: "object"  # as it stands, with any nulls
        for record in records
        for column, cell in record.items()
        if isinstance(cell, str) and tables.is_misread_as_number(cell)
    }
    if codes:
        options = options | {"dtype": codes}
    return Layout(kind, options, columns, seen=True)


def _values(text: str) -> list[Any]:
    """The JSON values that follow one another at the start of the text."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    values: list[Any] = []
    at = 0
    while len(values) < tables.SAMPLE_ROWS and (space := gap.match(text, at)):
        try:
            value, at = decoder.raw_decode(text, space.end())
        except ValueError:
            break
        values.append(value)
    return values


def _workbook(path: Path) -> Layout:
    load = import_module("openpyxl").load_workbook
    with (
        warnings.catch_warnings(action="ignore"),
        path.open("rb") as file,
        closing(load(file, read_only=True, data_only=True)) as book,
    ):
        names = tuple(sheet.title for sheet in book.worksheets)
        found = None
        for layout in filter(None, (_sheet(sheet, names) for sheet in book.worksheets)):
            if len(layout.columns) > 1:
                return layout
            found = found or layout  # one column may be only a cover or some notes
    return found or Layout("excel", sheets=names, seen=True)


def _sheet(sheet: Any, names: tuple[str, ...]) -> Layout | None:
    sheet.reset_dimensions()
    rows = list(islice(sheet.iter_rows(values_only=True), tables.SAMPLE_ROWS))
    ends = (n for row in rows for n, cell in enumerate(row, 1) if cell is not None)
    width = max(ends, default=0)
    rows = [(*row, *[None] * width)[:width] for row in rows]
    if (top := tables.header_row(rows)) is None:
        return None
    columns = tables.column_names(rows[top])
    texts = [[cell if isinstance(cell, str) else "" for cell in row] for row in rows[top + 1 :]]
    options: Json = {"sheet_name": sheet.title} if len(names) > 1 else {}
    options |= ({"skiprows": top} if top else {}) | tables.number_options(texts, columns)
    return Layout("excel", options, columns, names, seen=True)


def _parquet(path: Path) -> Layout:
    with path.open("rb") as file:
        schema = import_module("pyarrow.parquet").read_schema(file)
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    return Layout("parquet", columns=tuple(n for n in schema.names if n not in index), seen=True)
