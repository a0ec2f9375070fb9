"""Every load line is taken from the text that the model sees, and run on a real file."""

import ast
import gzip
import io
import re
import subprocess
import sys

import openpyxl
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")

TABLE = {"city": ["Zürich", "Lyon", "Oslo"], "units": [12, 7, 3], "price": [1234.5, 19.25, 0.5]}
CSV = "city,units,price\nZürich,12,1234.5\nLyon,7,19.25\nOslo,3,0.5\n"
GERMAN = CSV.replace(",", ";").replace(".", ",")


def load(workspace):
    text, made = workspace.generate_system_context(), {}
    exec(re.findall("^  load: (.*)", text, re.MULTILINE)[-1], made)
    if "df" in made and (shown := re.findall("^  columns: (.*)", text, re.MULTILINE)):
        assert ast.literal_eval(f"[{shown[-1]}]") == list(made["df"].columns)
    return next(made[name] for name in ("df", "data", "image", "text") if name in made)


def written(write, **options):
    write(buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return written(book.save)


FRAME = pd.DataFrame(TABLE)
ROWS = [list(TABLE), *zip(*TABLE.values(), strict=True)]
LINES = FRAME.to_json(orient="records", lines=True, force_ascii=False)
SAVED = {
    "plain.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "utf16.csv": CSV.replace(",", "\t").encode("utf-16"),
    "utf16 without mark.csv": CSV.encode("utf-16-be"),
    "utf32.csv": CSV.encode("utf-32"),
    "windows.csv": CSV.encode("cp1252"),
    "german.csv": GERMAN.encode("cp1252"),
    "grouped.csv": GERMAN.replace("1234", "1.234"),
    "quoted groups.csv": CSV.replace("1234.5", '"1,234.5"'),
    "pipes.csv": CSV.replace(",", "|"),
    "spaced.csv": CSV.replace(",", ", "),
    "declared.csv": "sep=;\r\n" + CSV.replace(",", ";"),
    "title.csv": "Sales report\nMade on Monday, by hand\n\n" + CSV,
    "padded title.csv": ("Sales report;;\n;;\n" + GERMAN).encode("utf-8-sig"),
    "comment.csv": "# exported, unchecked\n" + CSV,
    "trailing.csv": re.sub(r"(\d)\n", r"\1,\n", CSV),
    "packed.csv.gz": gzip.compress(GERMAN.encode()),
    "tabs.tsv": CSV.replace(",", "\t"),
    "really commas.tsv": CSV,
    "really text.xls": CSV.replace(",", "\t"),
    "really a workbook.csv": workbook(data=ROWS),
    "plain.xlsx": workbook(data=ROWS),
    "title.XLSX": workbook(cover=[], data=[["Sales"], [], *ROWS]),
    "notes first.xlsx": workbook(notes=[["Exported"], ["on Monday"]], data=ROWS),
    "typed as text.xlsx": workbook(data=[line.split(";") for line in GERMAN.splitlines()]),
    "french.csv": GERMAN.replace("1234", "1\u202f234"),
    "plain.parquet": written(FRAME.set_axis([5, 9, 2]).to_parquet),
    "records.json": FRAME.to_json(orient="records", indent=1).encode("utf-8-sig"),
    "lines.jsonl": LINES,
    "utf16.ndjson": LINES.encode("utf-16"),
    "really lines.json": LINES,
    'it\'s a "quote" & 売上 $x.csv': CSV,
    "narrow\u202fspace {0}.csv": CSV,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_loads_right_however_it_was_saved(workspace, upload, name):
    upload(name, SAVED[name])
    assert load(workspace).to_dict("list") == TABLE
    assert "columns: 'city', 'units', 'price'" in workspace.generate_system_context()


@pytest.mark.parametrize(
    ("content", "table"),
    [
        ("name\nAda Lovelace\nBo\n", {"name": ["Ada Lovelace", "Bo"]}),
        ("price\n1,5\n2,25\n3,5\n", {"price": [1.5, 2.25, 3.5]}),
        ("a,b\n", {"a": [], "b": []}),
        ("1.5,x\n2.5,y\n", {0: [1.5, 2.5], 1: ["x", "y"]}),
        ("land,2023,2024\nNO,1,2\n", {"land": ["NO"], "2023": [1], "2024": [2]}),
        (",a,a\n0,1,2\n", {"Unnamed: 0": [0], "a": [1], "a.1": [2]}),
        ('a,b\n"x;y;z\nw",1\n"p;q;r",2\n', {"a": ["x;y;z\nw", "p;q;r"], "b": [1, 2]}),
        ("id,tags\n1,a|b|c\n2,d|e|f\n", {"id": [1, 2], "tags": ["a|b|c", "d|e|f"]}),
        ("who;sum, net\nA, B;1,5\nC, D;2,5\n", {"who": ["A, B", "C, D"], "sum, net": [1.5, 2.5]}),
        ("day;sum\n01.02.2024;1.234,5\n", {"day": ["01.02.2024"], "sum": [1234.5]}),
        ("phone,sum\n912 345 678,1.5\n", {"phone": ["912 345 678"], "sum": [1.5]}),
        ("Report\n\na,b\nx,y\nz,w\n", {"a": ["x", "z"], "b": ["y", "w"]}),
        ("zip,n\n01234,07\n99000,0\n", {"zip": ["01234", "99000"], "n": [7, 0]}),
        ("#,name\n1,x\n", {"#": [1], "name": ["x"]}),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_an_unusual_table_is_not_misread(workspace, upload, content, table):
    upload("odd.csv", content)
    assert load(workspace).to_dict("list") == table


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", ["город", "Москва столица России", "Новосибирск", "Нижний Новгород"]),
        ("cp932", ["都市の名前", "東京は日本の首都です", "大阪のお店", "さっぽろ"]),
        ("cp1252", ["größe", "10 €", "“déjà vu”", "Ærø"]),
    ],
)
def test_legacy_encodings_are_told_apart(workspace, upload, encoding, words):
    upload("old.csv", "".join(f"{word},x\n" for word in words).encode(encoding))
    assert load(workspace)[words[0]].tolist() == words[1:]


CODES = {
    "codes.xlsx": workbook(data=[["zip", "n"], ["01234", 1]]),
    "codes.json": '[{"zip": "01234", "n": 1}]',
    "codes.jsonl": '{"zip": "01234", "n": 1}\n',
}


@pytest.mark.parametrize("name", CODES)
def test_a_code_keeps_its_leading_zero(workspace, upload, name):
    upload(name, CODES[name])
    assert load(workspace).to_dict("list") == {"zip": ["01234"], "n": [1]}


def test_a_row_with_too_many_fields_is_named_and_the_others_load(workspace, upload):
    upload("ragged.csv", "name,age\nAda,36\nKing, Bo,41\nCy,7\n")
    with pytest.warns(pd.errors.ParserWarning, match="line 3"):
        assert load(workspace).to_dict("list") == {"name": ["Ada", "Cy"], "age": [36, 7]}


def test_an_accent_on_the_last_line_of_a_large_file_is_noticed(workspace, upload):
    upload("large.csv", ("a,b\n" + "plain,1\n" * 200_000 + "café,2\n").encode("cp1252"))
    assert load(workspace)["a"].iloc[-1] == "café"


def test_other_types_load(workspace, upload):
    upload("settings.json", '{"café": [1]}'.encode("utf-16"))
    assert load(workspace) == {"café": [1]}
    upload("photo.png", written(Image.new("RGB", (3, 2)).save, format="png"))
    assert load(workspace).size == (3, 2)
    (figure := Figure()).text(0, 0.5, "Profit")
    upload("report.pdf", written(figure.savefig, format="pdf"))
    assert "Profit" in load(workspace)
    upload("notes.md", "déjà".encode("cp1252"))
    assert load(workspace) == "déjà"
    upload("model.bin", b"\0\xff")
    assert load(workspace) == b"\0\xff"
    upload("commented.json", "// hello\n[]")
    assert load(workspace) == "// hello\n[]"
    upload("empty.csv", "")
    assert load(workspace) == ""


@pytest.mark.parametrize(
    ("name", "declared", "content"),
    [
        ("plain.csv", "application/vnd.ms-excel", CSV),
        ("export", "text/csv; charset=utf-8", CSV),
        ("export.txt", "TSV", SAVED["tabs.tsv"]),
        ("export", "JSON Lines", LINES),
        ("export", ".xlsx", SAVED["plain.xlsx"]),
        ("plain.parquet", None, SAVED["plain.parquet"]),
    ],
    ids=range(6),
)
def test_a_file_that_is_not_at_hand_loads_by_its_type(workspace, name, declared, content):
    (path,) = workspace.update_uploaded_files([{"filename": name, "type": declared}])
    with open(path, "wb") as file:  # noqa: PTH123
        file.write(content if isinstance(content, bytes) else content.encode())
    assert load(workspace).to_dict("list") == TABLE


@pytest.mark.parametrize("name", ["broken.xlsx", "broken.parquet", "broken.json", "broken.csv.gz"])
def test_a_damaged_file_is_listed_without_columns(workspace, upload, name):
    path = upload(name, b"\x1f\x8b[{" if name.endswith("gz") else b"PK\x03\x04[{")
    assert path in workspace.generate_system_context()
    assert "columns" not in workspace.generate_system_context()


def test_pandas_is_never_imported(tmp_path):
    names = ["german.csv", "plain.xlsx", "plain.parquet"]
    for name in names:
        (tmp_path / name).write_bytes(SAVED[name])
    code = (
        "import pathlib, sys, turnfold; w = turnfold.open(store=':memory:').workspace;"
        "w.update_uploaded_files(map(pathlib.Path, sys.argv[1:]));"
        "print(w.generate_system_context().count('columns:'), 'pandas' in sys.modules)"
    )
    command = [sys.executable, "-c", code, *(tmp_path / name for name in names)]
    assert subprocess.check_output(command, text=True).split() == ["3", "False"]
