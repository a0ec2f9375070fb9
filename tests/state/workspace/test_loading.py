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
        ("a,b\nr1,1,2\nr2,3,4\n", {"Unnamed: 0": ["r1", "r2"], "a": [1, 3], "b": [2, 4]}),
        ("size,10,20\nx,5,3\n", {"size": ["x"], "10": [5], "20": [3]}),
        ("01234,1.5\n99000,2.5\n", {0: ["01234", "99000"], 1: [1.5, 2.5]}),
        ("ip;n\n192.168.100.101;1.234,5\n", {"ip": ["192.168.100.101"], "n": [1234.5]}),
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
        ("cp1252", ["price", *(f"£{n}" for n in range(3_000))]),
        ("cp1252", ["año", *["Logroño", "José Muñoz", "¿Qué tal?", "Cádiz", "España"] * 200]),
        ("utf-8", ["word", *["plain"] * 20_000, "é"]),
    ],
)
def test_legacy_encodings_are_told_apart(workspace, upload, encoding, words):
    upload("old.csv", "".join(f"{word},x\n" for word in words).encode(encoding))
    assert load(workspace)[words[0]].tolist() == words[1:]
    assert "a guess" in notes(workspace) or encoding in ("cp1252", "utf-8")


CODES = {
    "codes.xlsx": workbook(data=[["zip", "n"], ["01234", 1]]),
    "codes.json": '[{"zip": "01234", "n": 1}]',
    "codes.jsonl": '{"zip": "01234", "n": 1}\n',
}


@pytest.mark.parametrize("name", CODES)
def test_a_code_keeps_its_leading_zero(workspace, upload, name):
    upload(name, CODES[name])
    assert load(workspace).to_dict("list") == {"zip": ["01234"], "n": [1]}


def notes(workspace):
    return " ".join(workspace.to_dict()["files"][-1]["notes"])


@pytest.mark.parametrize("before", [0, 1, 5_000])
def test_a_row_with_too_many_fields_is_loaded_and_named(workspace, upload, before):
    upload("ragged.csv", "name,age\n" + "Ada,36\n" * before + "King, Bo,41\nCy,7\n")
    frame = load(workspace)
    assert (len(frame), frame["name"].iloc[-2], frame["extra_1"].max()) == (before + 2, "King", 41)
    assert "1 row with too many fields" in notes(workspace)
    assert "King, Bo, 41" in workspace.generate_system_context()


def test_a_stray_quotation_mark_swallows_no_rows(workspace, upload):
    upload("sizes.csv", 'item,n\n"Big pipe,1\nnut,2\n5" bolt,3\n')
    assert load(workspace)["n"].tolist() == [1, 2, 3]


AS_WRITTEN = {
    "regions": ["EU", "NA", "None"],
    "long ids": ["1234567890123456789", "", "1234567890123456791"],
    "phones": ["+4930123456", "+14155550100"],
    "departments": ["01", "75"],
    "parts": ["12E3", "45E1"],
    "version": ["3.10", "3.1"],
    "late code": ["12345"] * 3_000 + ["01234"],
    "dates": ["04.03.2024", "25.11.2024"],
}


@pytest.mark.parametrize("column", AS_WRITTEN)
@pytest.mark.parametrize("extension", ["csv", "xlsx", "json", "jsonl.gz"])
def test_text_that_pandas_would_change_loads_as_written(workspace, upload, column, extension):
    cells = AS_WRITTEN[column]
    frame = pd.DataFrame({"n": 1, column: cells})
    content = {
        "csv": lambda: frame.to_csv(index=False),
        "xlsx": lambda: written(frame.to_excel, index=False),
        "json": lambda: frame.to_json(orient="records"),
        "jsonl.gz": lambda: gzip.compress(frame.to_json(orient="records", lines=True).encode()),
    }
    upload(f"a.{extension}", content[extension]())
    assert load(workspace).fillna("").to_dict("list") == {"n": [1] * len(cells), column: cells}


def test_json_keeps_long_numbers_and_durations(workspace, upload):
    upload(
        "a.json", '[{"id": 1234567890123456789, "cpu_time": 45000000}, {"cpu_time": 1, "id": null}]'
    )
    assert load(workspace).to_dict("list") == {
        "id": [1234567890123456789, None],
        "cpu_time": [45000000, 1],
    }


def test_na_is_a_gap_among_numbers_and_a_word_among_words(workspace, upload):
    upload("a.csv", "region,n\nNA,1\n,4\nEU,NA\n")
    frame = load(workspace)
    assert (frame["region"].count(), frame["n"].sum(), notes(workspace)) == (2, 5, "")


@pytest.mark.parametrize(
    ("content", "told"),
    [
        ("a,n\nx,1\ny,2\nTotal,3\n", "The last row, 'Total', looks like a total"),
        ("a,n\nx,1\nEast total,1\ny,2\nGrand Total,3\n", "'East total', 'Grand Total' look like"),
        ("Ort;n\n" + "x;1\n" * 5_000 + "Summe;5000\n", "The last row, 'Summe'"),
        ("a,n\nx,1\ny,2\n,3\n", "no label"),
        ("a,n\nx,1\ny,2\nSource: the office\n", "may be a remark"),
        ("a,n\nx,1\n,\ny,2\n", "1 empty row"),
        ("a,price\nx,$5\ny,$100\n", "'price' has '$5'"),
        ("a,price\nx,4.5\ny,(4.75)\n", "'price' has '(4.75)'"),
        ("a,share\nx,4 %\ny,12 %\n", "'share' has '4 %'"),
        ("a,weight\nx,4\ny,-\nz,12\n", "'weight' has '-'"),
        ("Ort;n\nAu;950\nBad;1.200\n", "In '1.200' the mark is read as that of thousands"),
        ("a\tn\nx\t1.200\ny\t3.456\n", "the mark is read as that of decimals"),
        ("Sales\n\na,n\nx,1\n", "Skipped above the header: 2 rows, from 'Sales'"),
        ("Ann,34,Boston\nBob,41,Denver\n", "The first row looks like data"),
        ("Region,Sales,,Costs,\n,2023,2024,2023,2024\nEast,1,2,3,4\n", "header spans two rows"),
    ],
    ids=range(15),
)
def test_what_would_spoil_a_sum_is_told(workspace, upload, content, told):
    upload("a.csv", content)
    load(workspace)
    assert told in notes(workspace)
    assert told in workspace.generate_system_context()


def test_a_clean_table_has_a_plain_line_and_no_notes(workspace, upload):
    path = upload("a.csv", "day,who,n,phone\n2024-01-02,Sumner,1.5,555-0100\n2024-01-03,Bo,-2,\n")
    (file,) = workspace.to_dict()["files"]
    assert (file["load"], file["notes"]) == (f"import pandas as pd; df = pd.read_csv({path!r})", [])


def test_a_table_too_large_to_check_says_so(workspace, upload, monkeypatch):
    monkeypatch.setattr("turnfold.state.workspace.layouts._MOST_CELLS", 100)
    upload("a.csv", "a,n\n" + "x,1\n" * 500)
    assert "Only the first 100 rows were checked" in notes(workspace)


def test_every_sheet_has_its_columns_and_its_line(workspace, upload):
    targets = [["Targets"], [], ["class", 2024], ["a", "0123"], ["Total", "0123"]]
    upload("book.xlsx", workbook(notes=[["Read me"]], data=ROWS, empty=[], targets=targets))
    text, frames = workspace.generate_system_context(), {}
    for sheet in workspace.to_dict()["files"][0]["sheets"]:
        exec(sheet["load"], made := {})
        frames[sheet["name"]] = made["df"].to_dict("list")
        assert sheet["load"] in text and sheet["columns"] == list(map(str, made["df"].columns))
    assert frames == {
        "data": TABLE,
        "notes": {"Read me": []},
        "targets": {"class": ["a", "Total"], 2024: ["0123", "0123"]},
    }
    assert "looks like a total" in text


def test_a_workbook_of_many_sheets_shows_those_that_fit(workspace, upload):
    upload("book.xlsx", workbook(**{f"day {n}": ROWS for n in range(60)}))
    assert 5 < workspace.generate_system_context().count("columns: ") < 60
    assert workspace.get_summary()["tokens"] <= 2_000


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
