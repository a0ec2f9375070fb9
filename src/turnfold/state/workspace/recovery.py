"""Advice for an error, from what the workspace knows. All its wording is here."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from turnfold.messages import leaves
from turnfold.state.workspace.describing import listed, size_text
from turnfold.state.workspace.facts import Facts, File, Layout, basename, split_name
from turnfold.state.workspace.failures import QUOTED, missing_path, statements, unquoted
from turnfold.state.workspace.loading import TABLES, load_line, type_of
from turnfold.state.workspace.nearest import MOST_CANDIDATES, nearest_name, nearest_path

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
_NO_MODULE = re.compile(
    r"(?:No module named|Missing optional dependency|`Import) ['\"]?([\w-]{1,100})"
)
_NO_COLUMN = re.compile(
    r"KeyError: (.+)|(?:DataFrame|DataFrameGroupBy)' object has no attribute (.+)"
    r"|(?:columns expected but not found|Missing column provided to '\w+'|no such column): (.+)"
    r"|UndefinedVariableError: name (.+) is not|Could not interpret (?:value|input) `?([^`\n]+)"
    r"|No match for FieldRef.Name\((.+?)\)"
)
_UNREADABLE = re.compile(
    "UnicodeDecodeError|UnicodeError|codec can't decode|ParserError|Error tokenizing|BadZipFile"
    "|JSONDecodeError|Trailing data|Excel file format cannot|Expected object or value"
)
_PANDAS = re.compile(r"pandas|DataFrame|in index|in axis|Columns? not found|\[columns\]|\bdf\b")
_DATA = (*TABLES, "json")
_WIDTH = 600


class Advice(NamedTuple):
    """`facts` may hold recorded text; `action` never does. Empty facts mean general advice."""

    facts: Sequence[str]
    action: str


class Adviser:
    """`error` is the whole text, and `code` is the call that failed, if that is known."""

    def __init__(
        self, facts: Facts, rewrite: Callable[[str], str], error: str, code: str = ""
    ) -> None:
        self._facts, self._rewrite, self._error = facts, rewrite, error
        self._all = rewrite(f"{error}\n{code}")

    def advice(self) -> Advice | None:
        rules = (self._file, self._module, self._column, self._format, self._name, self._limits)
        found = (rule(said) for said in statements(self._error) for rule in rules)
        return next(filter(None, found), None)

    def _file(self, said: str) -> Advice | None:
        wrong = missing_path(said)
        if wrong is None:
            return None
        facts = self._facts
        files = {facts.path_of(file): file for file in facts.files}
        paths = {path: basename(path) for path in facts.made_paths()}
        paths |= {path: file.name for path, file in files.items()}
        if wrong in paths:
            return Advice(
                [f"{wrong} is the right path, but the file is not there now."],
                "It was moved, deleted or never copied. List its folder, or tell the user.",
            )
        near, sure = nearest_path(self._rewrite(wrong), paths)
        if sure and _same_sort(self._rewrite(basename(wrong)), basename(near[0])):
            layout = files[near[0]].layout if near[0] in files else Layout(type_of(near[0]))
            return Advice(
                [f"The file is at {near[0]}", f"Load it with: {load_line(near[0], layout)}"],
                "The path was wrong. Run the code again with this exact path.",
            )
        kind = type_of(basename(wrong))
        family = _DATA if kind in _DATA else (kind,)
        alike = [p for p, file in files.items() if file.layout.type in family and kind != "other"]
        options = near or alike[::-1] or ([] if wrong else list(files)[::-1])
        if not options:
            known = f" The known files are: {listed(reversed(paths), _WIDTH)}" if paths else ""
            return Advice([], f"That file does not exist. List its folder; do not guess.{known}")
        lines = [f"- {p}" for p in options[:MOST_CANDIDATES]]
        if len(options) == 1 and options[0] in files:
            lines.append(f"Load it with: {load_line(options[0], files[options[0]].layout)}")
        lines += [f"and {len(options) - MOST_CANDIDATES} more"] * (len(options) > MOST_CANDIDATES)
        return Advice(
            ["The closest files are:" if near else "These files exist:", *lines],
            "That path does not exist. If one of these is the file you need, use its exact path.",
        )

    def _module(self, said: str) -> Advice | None:
        if not (found := _NO_MODULE.search(said)):
            return None
        wanted = found[1]
        packages = [
            re.split(r"[^\w.-]", str(p))[0] for p in self._facts.sandbox.get("packages", ())
        ]
        modules = [_MODULES.get(name.lower(), name.replace("-", "_")) for name in packages]
        package = next((name for name, module in _MODULES.items() if module == wanted), wanted)
        if not packages:
            return Advice([], f"The module {wanted} is missing. Run: pip install {package}")
        installed = f"Installed packages: {listed(packages, _WIDTH)}"
        if wanted in modules:
            return Advice([installed], "Check the module's full name. Its package is listed.")
        spellings = dict(zip(packages + modules, modules * 2, strict=True))
        near, sure = nearest_name(wanted, list(spellings))
        if sure and package == wanted:
            return Advice([f"Use: import {spellings[near[0]]}"], "The module's name was wrong.")
        return Advice(
            [f"{package} is not installed.", installed],
            "Use an installed package or the standard library, or install it with pip.",
        )

    def _column(self, said: str) -> Advice | None:
        if not (found := _NO_COLUMN.search(said)):
            return None
        tables = self._suspects([file for file in self._facts.files if file.layout.columns])
        homes: dict[str, list[File]] = {}
        for file in tables:
            for column in file.layout.columns:
                homes.setdefault(str(column), []).append(file)
        lines: list[str] = []
        certain, misread = True, False
        for wrong in _names_in(found[found.lastindex or 1])[:MOST_CANDIDATES]:
            near, sure = nearest_name(wrong, list(homes))
            certain = certain and sure
            if sure:
                file = max(homes[near[0]], key=lambda file: bool(file.layout.options))
                (column,) = (c for c in file.layout.columns if str(c) == near[0])
                where = listed((home.name for home in homes[near[0]]), 120)
                lines.append(f"The column is {column!r}, in {where}.")
                if near[0] == wrong and isinstance(column, str):
                    misread = True
                    lines.append(f"Load it with: {self._load(file)}")
            elif near:
                lines.append(f"The closest columns are: {', '.join(map(repr, near))}")
        in_pandas = _PANDAS.search(self._all)
        if misread and not in_pandas and not any(file.layout.options for file in tables):
            lines = []
        if lines and misread:
            cause = "The file has that column, so it was read with the wrong separator or header, "
            return Advice(lines, cause + "or the table was changed. Load it again with this line.")
        if lines and certain:
            return Advice(lines, "The column's name was wrong. Run the code again with this name.")
        if tables and (lines or in_pandas):
            lines += [
                f"Columns of {file.name}: {listed(map(repr, file.layout.columns), _WIDTH)}"
                for file in tables[-3:]
            ]
            return Advice(lines, "There is no such column. Use one that exists.")
        return Advice([], "That column or key does not exist. Print the real ones, and use one.")

    def _format(self, said: str) -> Advice | None:
        if not _UNREADABLE.search(said):
            return None
        decoding = "Unicode" in said or "codec" in said
        what = "encoding" if decoding else "separator, header or format"
        seen = [file for file in self._facts.files if file.layout.seen]
        files = [file for file in seen if file.name in self._all]
        if not files and not re.search(r"\.(?:[ct]sv|txt|jsonl?|xlsx?)['\"]", self._all):
            about_json = re.search("JSON|Trailing|Expected object", said)
            kinds = ("jsonl",) if about_json else ("csv", "tsv")
            files = [
                file
                for file in seen
                if ("encoding" in file.layout.options if decoding else file.layout.type in kinds)
                if file.layout.options or about_json
            ]
        if files:
            lines = [f"Load {file.name} with: {self._load(file)}" for file in files[-3:]]
            return Advice(lines, f"The file was read with the wrong {what}. Use its line exactly.")
        hint = "encoding='cp1252' or 'utf-16'" if decoding else "sep=';', skiprows= or lines=True"
        return Advice([], f"The {what} is wrong. Print the file's first bytes, then try {hint}.")

    def _name(self, said: str) -> Advice | None:
        if not (found := re.search(r"name '(\w{1,100})' is not defined", said)):
            return None
        name, files = found[1], self._suspects(self._facts.files)
        packages = str(self._facts.sandbox.get("packages", ""))
        line = _IMPORTS.get(name) or (f"import {name}" if name in sys.stdlib_module_names else "")
        if line:
            module = line.split()[1].partition(".")[0]
            used = any(line in self._load(file) for file in files[-MOST_CANDIDATES:])
            if used or module in packages:
                return Advice([f"Add: {line}"], "An import is missing. Run the code again with it.")
            return Advice([], f"An import is missing. Add: {line}")
        stems = {split_name(file.name)[0]: file for file in files}
        near, sure = nearest_name(re.sub(r"^df_|_(?:df|data)$", "", name), list(stems))
        loading = [stems[near[0]]] if sure else [f for f in files if f" {name} = " in self._load(f)]
        if not loading:
            return Advice([], f"{name} is not defined. Define it first, or correct its spelling.")
        lines = [f"Load {file.name} with: {self._load(file)}" for file in loading[-3:]]
        return Advice(lines, "That name is not defined. Load the data first, in the same code.")

    def _limits(self, said: str) -> Advice | None:
        facts = self._facts
        if re.search(r"MemoryError|(?i:out of memory|memory limit|(?:to|not) allocate)", said):
            sized = [file for file in self._suspects(facts.files) if file.size]
            lines = self._limit("mem|ram")
            for file in sorted(sized, key=lambda file: file.size or 0)[-1:]:
                if (file.size or 0) > 1 << 20:
                    lines.append(f"{file.name} has {size_text(file.size or 0)}.")
            return Advice(
                lines,
                "Memory ran out. Read less at once (usecols=, nrows= or chunksize=), "
                "and delete what you no longer need.",
            )
        if re.search(r"Timeout(?:Error|Expired)|(?i:timed out|time[ -]?limit|time-?out\b)", said):
            remote = re.search(r"(?i)http|connect|socket|urlopen", said)
            return Advice(
                [] if remote else self._limit("time|second"),
                "The time limit was reached. Try a small sample first, or work in shorter steps.",
            )
        if re.search("PermissionError|Permission denied|Read-only file system", said):
            known = "folder" in facts.sandbox or facts.uploads
            if known and facts.inside("") not in said and "publickey" not in said:
                return Advice(
                    [f"The working folder is {facts.folder}"],
                    "There is no permission for that path. Read and write in this folder.",
                )
            return Advice([], "There is no permission for that. Use a new file in your own folder.")
        return None

    def _limit(self, about: str) -> list[str]:
        limits = ((k, v) for k, v in leaves(self._facts.sandbox) if k not in ("packages", "folder"))
        packages = self._facts.sandbox.get("packages", ())
        return [
            f"The sandbox's limit: {name} {value}"
            for name, value in limits
            if re.search(about, f"{name} {value}", re.IGNORECASE) and name not in packages
        ][:3]

    def _suspects(self, files: list[File]) -> list[File]:
        """Those that the error or the code names, or else all."""
        return [file for file in files if file.name in self._all] or files

    def _load(self, file: File) -> str:
        return load_line(self._facts.path_of(file), file.layout)


def _same_sort(wrong: str, real: str) -> bool:
    """sales.xlsx and sales.cvs can stand for sales.csv. sales.png and sales.py are other files."""
    extension, real_extension = (split_name(name)[1].lower() for name in (wrong, real))
    kinds = {"csv" if extension == ".txt" else type_of(wrong), type_of(real)}
    return (
        not extension
        or len({*extension} ^ {*real_extension}) < 2
        or kinds <= {*_DATA}
        or kinds == {"image"}
    )


def _names_in(said: str) -> list[str]:
    """The missing columns in each of pandas' ways of naming them."""
    said = unquoted(said.partition(". Did you mean")[0].strip())
    if several := re.search(r"\[(['\"].*?['\"])\]|Columns not found: (.+)", said):
        names: Iterable[str] = re.findall(QUOTED, several[1] or several[2])
        return [unquoted(name) for name in names]
    return [said.removeprefix("Column not found: ")]
