"""A column that a table does not have."""

import re

from turnfold.state.workspace.describing import listed
from turnfold.state.workspace.facts import File
from turnfold.state.workspace.failures import QUOTED, unquoted
from turnfold.state.workspace.recovery.case import LIST_WIDTH, MOST_FILES, Advice, Case
from turnfold.state.workspace.recovery.nearest import MOST_CANDIDATES, nearest_name

_NO_COLUMN = re.compile(
    r"KeyError: (.+)|(?:DataFrame|DataFrameGroupBy)' object has no attribute (.+)"
    r"|(?:columns expected but not found|Missing column provided to '\w+'|no such column): (.+)"
    r"|UndefinedVariableError: name (.+) is not|Could not interpret (?:value|input) `?([^`\n]+)"
    r"|No match for FieldRef.Name\((.+?)\)"
)
_PANDAS = re.compile(r"pandas|DataFrame|in index|in axis|Columns? not found|\[columns\]|\bdf\b")
_MISREAD = (
    "The file has that column, so it was read with the wrong separator or header, or the table "
    "was changed. Load it again with this line."
)


def unknown_column(case: Case, said: str) -> Advice | None:
    if not (found := _NO_COLUMN.search(said)):
        return None
    tables = case.suspects([file for file in case.facts.files if file.layout.columns])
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
            files = homes[near[0]]
            file = max(files, key=lambda file: bool(file.layout.options))
            column = next(c for c in file.layout.columns if str(c) == near[0])
            lines.append(f"The column is {column!r}, in {listed((f.name for f in files), 120)}.")
            if column == wrong:
                misread = True
                lines.append(f"Load it with: {case.load_line(file)}")
        elif near:
            lines.append(f"The closest columns are: {', '.join(map(repr, near))}")
    in_pandas = bool(_PANDAS.search(case.evidence))
    if misread:
        if in_pandas or any(file.layout.options for file in tables):
            return Advice(lines, _MISREAD)
    elif lines and certain:
        return Advice(lines, "The column's name was wrong. Run the code again with this name.")
    elif tables and (lines or in_pandas):
        return Advice(lines + _columns_of(tables), "There is no such column. Use one that exists.")
    # It may be the key of any dict.
    general = "That column or key does not exist. Print the real ones, and use one."
    return Advice([], "\n".join([general, *_columns_of(tables)]))


def _columns_of(tables: list[File]) -> list[str]:
    return [
        f"Columns of {file.name}: {listed(map(repr, file.layout.columns), LIST_WIDTH)}"
        for file in tables[-MOST_FILES:]
    ]


def _names_in(said: str) -> list[str]:
    """The missing columns in each of pandas' ways of naming them."""
    said = unquoted(said.partition(". Did you mean")[0].strip())
    if several := re.search(r"\[(['\"].*?['\"])\]|Columns not found: (.+)", said):
        return [unquoted(name) for name in re.findall(QUOTED, several[1] or several[2])]
    return [said.removeprefix("Column not found: ")]
