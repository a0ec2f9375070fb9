"""File types, and the line of Python that loads each."""

from turnfold.state.workspace.facts import Layout, split_name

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


def type_of(name: str, declared: str = "") -> str:
    """By a telling extension first, since browsers declare CSV files as Excel."""
    _, extension, *packing = (split_name(name)[1].lower() or ".").split(".")
    family, _, word = declared.lower().partition(";")[0].strip().rpartition("/")
    by_name = _TYPES.get(extension)
    by_word = _TYPES.get(word.lstrip(".").removeprefix("x-").replace(" ", "")) or _TYPES.get(family)
    kind = (by_word if by_name == "text" and by_word in TABLES else by_name) or by_word or "other"
    # Only pandas' text readers unpack a file by themselves.
    return "other" if packing and kind not in ("csv", "tsv", "jsonl") else kind


def load_line(path: str, layout: Layout) -> str:
    """One line that runs as it stands, imports included."""
    kind = layout.type
    usual = {"tsv": {"sep": "\t"}, "jsonl": {"lines": True}}.get(kind, {})
    options = usual | layout.options  # type: ignore[operator]
    arguments = ", ".join([repr(path), *(f"{name}={value!r}" for name, value in options.items())])
    opened = f"open({path!r}, encoding={options.get('encoding', 'utf-8')!r})"
    if kind in TABLES or (kind == "json" and layout.columns):
        return f"import pandas as pd; df = pd.read_{_READERS.get(kind, 'json')}({arguments})"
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
