"""Advice for an error, from what the workspace knows.

A rule applies to an exception that matches its pattern, and gets the `Case` and that match.
It states a cure only where the evidence leaves one. Otherwise it lists what there is.
"""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from turnfold.messages import leaves
from turnfold.state.workspace.description import listed, size_text
from turnfold.state.workspace.facts import (
    Facts,
    File,
    Layout,
    Table,
    basename,
    is_named,
    split_name,
)
from turnfold.state.workspace.failures import MISSING, QUOTED, missing_path, statements, unquoted
from turnfold.state.workspace.ids import Rewriter
from turnfold.state.workspace.layouts import TABLES, load_line, type_of
from turnfold.state.workspace.nearest import MOST_CANDIDATES, nearest_name, nearest_path

_LIST_WIDTH = 600
_MOST_LISTED = 3
_DATA = {*TABLES, "json"}
_ABOUT_JSON = re.compile("JSON|Trailing|Expected object")
_FORMAT_HINT = "sep=';', skiprows= or lines=True"
_QUOTED_FILE = re.compile(r"(?<![\w-])[\w-]+\.(?:[ct]sv|txt|jsonl?|xlsx?|parquet)(?=\\?['\"])")
_PANDAS = re.compile(r"pandas|DataFrame|in index|in axis|Columns? not found|\[columns\]|\bdf\b")
_MODULES = {
    "scikit-learn": "sklearn",
    "scikit-image": "skimage",
    "pillow": "PIL",
    "opencv-python": "cv2",
    "pyyaml": "yaml",
    "beautifulsoup4": "bs4",
    "python-docx": "docx",
    "python-dateutil": "dateutil",
    "pymupdf": "fitz",
}
_IMPORTS = {
    "pd": "import pandas as pd",
    "np": "import numpy as np",
    "plt": "import matplotlib.pyplot as plt",
    "sns": "import seaborn as sns",
    "px": "import plotly.express as px",
    "Image": "from PIL import Image",
    "Path": "from pathlib import Path",
}
_REMOTE = re.compile("http|connect|socket|urlopen", re.IGNORECASE)
_LARGE_FILE = 1 << 20


class Advice(NamedTuple):
    """`facts` bear on this very error, and only with them does advice reach a prompt unasked.

    There they are quoted and `action` is not, so beside facts it never holds recorded text.
    """

    facts: Sequence[str]
    action: str


class Case:
    """`error` is the whole text. `calls` has the one that failed, and then those before it."""

    def __init__(self, facts: Facts, error: str, calls: Iterable[str] = ()) -> None:
        self.facts, self.error, self.rewrite = facts, error, Rewriter.of(facts)
        calls = iter(calls)
        self.evidence = self.rewrite(f"{error}\n{next(calls, '')}")
        # A table is often loaded in one call, and used in a later one.
        texts = chain([self.evidence], map(self.rewrite, calls))
        self.loading = next((t for t in texts if self._named_in(t) or _QUOTED_FILE.search(t)), "")
        self.in_use = self._named_in(self.loading)
        self.suspects = self.in_use if self.loading else facts.files
        """The known files that the error may be about."""

    def _named_in(self, text: str) -> list[File]:
        files = self.facts.by_path.items()
        return [file for path, file in files if is_named(basename(path), text)]

    def load_line(self, file: File, table: Table | None = None) -> str:
        return load_line(self.facts.path_of(file), file.layout, table)

    def how_to_load(self, files: list[File]) -> list[str]:
        return [f"Load {file.name} with: {self.load_line(file)}" for file in files[-_MOST_LISTED:]]


def advise(case: Case) -> Advice | None:
    for said in statements(case.error):
        for rule, pattern in _RULES.items():
            if (found := re.search(pattern, said)) and (advice := rule(case, found)):
                return advice
    return None


# Files


def missing_file(case: Case, found: re.Match[str]) -> Advice | None:
    if (wrong := missing_path(found.string)) is None:
        return None
    files = case.facts.by_path
    paths = {path: basename(path) for path in case.facts.made_paths()}
    paths |= {path: file.name for path, file in files.items()}
    if wrong in paths:
        return Advice(
            [f"{wrong} is the right path, but the file is not there now."],
            "It was moved, deleted or never copied. List its folder, or tell the user.",
        )
    near, sure = nearest_path(case.rewrite.path(wrong), paths)
    if sure and _same_sort(case.rewrite.path(basename(wrong)), basename(near[0])):
        layout = files[near[0]].layout if near[0] in files else Layout(type_of(near[0]))
        return Advice(
            [f"The file is at {near[0]}", f"Load it with: {load_line(near[0], layout)}"],
            "The path was wrong. Run the code again with this exact path.",
        )
    if near:
        return _candidates(case, "The closest files are:", near, files)
    if alike := [path for path in reversed(files) if _may_be_meant(files[path], wrong)]:
        return _candidates(case, "These files exist:", alike, files)
    known = f" The known files are: {listed(reversed(paths), _LIST_WIDTH)}" if paths else ""
    return Advice([], f"That file does not exist. List its folder; do not guess.{known}")


def _candidates(case: Case, heading: str, paths: list[str], files: dict[str, File]) -> Advice:
    lines = [heading, *(f"- {path}" for path in paths[:MOST_CANDIDATES])]
    if len(paths) == 1 and paths[0] in files:
        lines.append(f"Load it with: {case.load_line(files[paths[0]])}")
    elif len(paths) > MOST_CANDIDATES:
        lines.append(f"and {len(paths) - MOST_CANDIDATES} more")
    action = "The path you used does not exist. If you need one of these, use its exact path."
    return Advice(lines, action)


def _may_be_meant(file: File, wrong: str) -> bool:
    """By its type alone. When the error gives no path, any file may be."""
    kind = type_of(basename(wrong))
    if kind in _DATA:
        return file.layout.type in _DATA
    return not wrong or file.layout.type == kind != "other"


def _same_sort(wrong: str, real: str) -> bool:
    """sales.xlsx and sales.cvs can stand for sales.csv. sales.png and sales.py are other files."""
    extension, real_extension = (split_name(name)[1].lower() for name in (wrong, real))
    is_slip = len(set(extension) ^ set(real_extension)) < 2
    kinds = {"csv" if extension == ".txt" else type_of(wrong), type_of(real)}
    return not extension or is_slip or kinds <= _DATA or kinds == {"image"}


def unreadable_file(case: Case, found: re.Match[str]) -> Advice:
    said = found.string
    decoding = "Unicode" in said or "codec" in said
    what = "encoding" if decoding else "separator, header or format"
    files = [file for file in case.suspects if file.layout.seen]
    if len(files) > 1 or not any(is_named(file.name, case.evidence) for file in files):
        files = [file for file in files if _would_fail_so(file.layout, said, decoding)]
    # A line that has just failed is no advice: the fault lies past what was looked at.
    files = [
        file for file in files if case.load_line(file).partition(" = ")[2] not in case.evidence
    ]
    if files:
        action = f"The file was read with the wrong {what}. Use its line exactly."
        return Advice(case.how_to_load(files), action)
    hint = "encoding='cp1252' or 'utf-16'" if decoding else _FORMAT_HINT
    return Advice([], f"The {what} is wrong. Print the file's first bytes, then try {hint}.")


def _would_fail_so(layout: Layout, said: str, decoding: bool) -> bool:
    """Whether reading it without its options could give this error."""
    if decoding:
        return "encoding" in layout.options
    if _ABOUT_JSON.search(said):
        return layout.type == "jsonl"
    return layout.type in ("csv", "tsv") and bool(layout.options)


# Columns


def unknown_column(case: Case, found: re.Match[str]) -> Advice:
    tables = _tables_in_use(case)
    homes: dict[str, list[str]] = {}
    for title, (_, table) in tables.items():
        for column in table.columns:
            homes.setdefault(str(column), []).append(title)
    # A near name proves nothing if the code may have been working on another table.
    sources = max(len(case.suspects), len(set(_QUOTED_FILE.findall(case.loading))))
    certain, misread = len(tables) == sources == 1, False
    lines: list[str] = []
    for wrong in _names_in(found[found.lastindex or 1])[:MOST_CANDIDATES]:
        near, sure = nearest_name(wrong, list(homes))
        certain = certain and sure
        if wrong in homes:
            title = max(homes[wrong], key=lambda title: bool(tables[title][1].options))
            file, table = tables[title]
            column = next(column for column in table.columns if str(column) == wrong)
            lines.append(f"The column is {column!r}, in {listed(homes[wrong], 120)}.")
            if column == wrong:
                misread = True
                lines.append(f"Load it with: {case.load_line(file, table)}")
        elif certain:
            lines.append(f"The column is {near[0]!r}, in {homes[near[0]][0]}.")
        elif near:
            places = (f"{name!r} in {listed(homes[name], 120)}" for name in near)
            lines.append(f"The closest columns are: {'; '.join(places)}")
    columns = [
        f"Columns of {title}: {listed(map(repr, table.columns), _LIST_WIDTH)}"
        for title, (_, table) in list(tables.items())[-_MOST_LISTED:]
    ]
    in_pandas = bool(_PANDAS.search(case.evidence))
    if misread:
        if in_pandas or any(table.options for _, table in tables.values()):
            causes = "is another, was changed, or was read with the wrong separator or header"
            return Advice(lines, f"Your table {causes}. If you meant this one, use its line.")
    elif lines and certain:
        return Advice(lines, "The column's name was wrong. Run the code again with this name.")
    elif tables and (lines or in_pandas):
        return Advice(
            lines + columns, "Your table has no such column. Print its columns to be sure."
        )
    # It may be the key of any dict.
    general = "That column or key does not exist. Print the real ones, and use one."
    return Advice([], "\n".join([general, *columns]))


def _tables_in_use(case: Case) -> dict[str, tuple[File, Table]]:
    """By their titles. Of a workbook, the sheets that the code names, or else all."""
    found = {}
    for file in case.suspects:
        sheets = {t.options.get("sheet_name", ""): t for t in file.layout.tables if t.columns}
        named = [
            name for name in sheets if re.search(rf"['\"]{re.escape(name)}\\?['\"]", case.loading)
        ]
        for name in named or sheets:
            found[f"{file.name}, sheet {name!r}" if name else file.name] = (file, sheets[name])
    return found


def _names_in(said: str) -> list[str]:
    """The missing columns in each of pandas' ways of naming them."""
    said = unquoted(said.partition(". Did you mean")[0].strip())
    if several := re.search(r"\[(['\"].*?['\"])\]|Columns not found: (.+)", said):
        return [unquoted(name) for name in re.findall(QUOTED, several[1] or several[2])]
    return [said.removeprefix("Column not found: ")]


# Modules and names


def missing_module(case: Case, found: re.Match[str]) -> Advice:
    wanted, installed = found[1], _installed(case)
    package = next((name for name, module in _MODULES.items() if module == wanted), wanted)
    if not installed:
        return Advice([], f"The module {wanted} is missing. Run: pip install {package}")
    listing = f"Installed packages: {listed(installed, _LIST_WIDTH)}"
    if wanted in installed.values():
        return Advice([listing], "Check the module's full name. Its package is listed.")
    spellings = installed | {module: module for module in installed.values()}
    near, sure = nearest_name(wanted, list(spellings))
    if sure and package == wanted:
        return Advice([f"Use: import {spellings[near[0]]}"], "The module's name was wrong.")
    return Advice(
        [f"{package} is not installed.", listing],
        "Use an installed package or the standard library, or install it with pip.",
    )


def _installed(case: Case) -> dict[str, str]:
    """The sandbox's packages without their versions, and the module that each is imported as."""
    given = case.facts.sandbox.get("packages", ())
    packages = (re.split(r"[^\w.-]", str(package))[0] for package in given)
    return {name: _MODULES.get(name.lower(), name.replace("-", "_")) for name in packages}


def undefined_name(case: Case, found: re.Match[str]) -> Advice:
    name, files = found[1], case.in_use or case.facts.files
    if name in _IMPORTS or name in sys.stdlib_module_names:
        return _missing_import(case, _IMPORTS.get(name, f"import {name}"), files)
    stems = {split_name(file.name)[0]: file for file in files}
    near, sure = nearest_name(re.sub(r"^df_|_(?:df|data)$", "", name), list(stems))
    meant = [stems[near[0]]] if sure else [f for f in files if f" {name} = " in case.load_line(f)]
    if not meant:
        return Advice([], f"{name} is not defined. Define it first, or correct its spelling.")
    action = "That name is not defined. Load the data first, in the same code."
    return Advice(case.how_to_load(meant), action)


def _missing_import(case: Case, line: str, files: list[File]) -> Advice:
    module = line.split()[1].partition(".")[0]
    loads_a_file = any(line in case.load_line(file) for file in files[-MOST_CANDIDATES:])
    if loads_a_file or module in _installed(case).values():
        return Advice([f"Add: {line}"], "An import is missing. Run the code again with it.")
    return Advice([], f"An import is missing. Add: {line}")


# The sandbox's limits


def out_of_memory(case: Case, found: re.Match[str]) -> Advice:
    lines = _limits(case, about="mem|ram")
    sizes = [(file.size or 0, file.name) for file in case.suspects]
    size, name = max(sizes, default=(0, ""))
    if size > _LARGE_FILE:
        lines.append(f"{name} has {size_text(size)}.")
    return Advice(
        lines,
        "Memory ran out. Read less at once (usecols=, nrows= or chunksize=), "
        "and delete what you no longer need.",
    )


def out_of_time(case: Case, found: re.Match[str]) -> Advice:
    return Advice(
        [] if _REMOTE.search(found.string) else _limits(case, about="time|second"),
        "The time limit was reached. Try a small sample first, or work in shorter steps.",
    )


def no_permission(case: Case, found: re.Match[str]) -> Advice:
    facts, said = case.facts, found.string
    knows_folder = "folder" in facts.sandbox or facts.uploads
    if knows_folder and facts.inside("") not in said and "publickey" not in said:
        return Advice(
            [f"The working folder is {facts.folder}"],
            "There is no permission for that path. Read and write in this folder.",
        )
    return Advice([], "There is no permission for that. Use a new file in your own folder.")


def _limits(case: Case, about: str) -> list[str]:
    """A limit may be in `limits`, or be a field of its own."""
    fields = {k: v for k, v in case.facts.sandbox.items() if k not in ("packages", "folder")}
    limits = (f"{name} {value}" for name, value in leaves(fields))
    bearing = [limit for limit in limits if re.search(about, limit, re.IGNORECASE)]
    return [f"The sandbox's limit: {limit}" for limit in bearing[:_MOST_LISTED]]


_RULES: dict[Callable[[Case, re.Match[str]], Advice | None], str] = {
    missing_file: MISSING,
    missing_module: r"(?:No module named|Missing optional dependency|`Import) ['\"]?([\w-]{1,100})",
    unknown_column: r"KeyError: (.+)|(?:DataFrame|DataFrameGroupBy)' object has no attribute (.+)"
    r"|(?:columns expected but not found|Missing column provided to '\w+'|no such column): (.+)"
    r"|UndefinedVariableError: name (.+) is not|Could not interpret (?:value|input) `?([^`\n]+)"
    r"|No match for FieldRef.Name\((.+?)\)",
    unreadable_file: "Unicode(?:Decode)?Error|codec can't decode|ParserError|Error tokenizing"
    "|BadZipFile|JSONDecodeError|Trailing data|Excel file format cannot|Expected object or value",
    undefined_name: r"name '(\w{1,100})' is not defined",
    out_of_memory: r"MemoryError|(?i:out of memory|memory limit|(?:to|not) allocate)",
    out_of_time: r"Timeout(?:Error|Expired)|(?i:timed out|time[ -]?limit|time-?out\b)",
    no_permission: "PermissionError|Permission denied|Read-only file system",
}
