"""A file that is not found, or that is read in the wrong way."""

import re

from turnfold.state.workspace.describing import listed
from turnfold.state.workspace.facts import File, Layout, basename, split_name
from turnfold.state.workspace.failures import missing_path
from turnfold.state.workspace.loading import TABLES, load_line, type_of
from turnfold.state.workspace.recovery.case import LIST_WIDTH, Advice, Case
from turnfold.state.workspace.recovery.nearest import MOST_CANDIDATES, nearest_path

_DATA = {*TABLES, "json"}
_UNREADABLE = re.compile(
    "UnicodeDecodeError|UnicodeError|codec can't decode|ParserError|Error tokenizing|BadZipFile"
    "|JSONDecodeError|Trailing data|Excel file format cannot|Expected object or value"
)
_ABOUT_JSON = re.compile("JSON|Trailing|Expected object")
_FORMAT_HINT = "sep=';', skiprows=, on_bad_lines='warn' or lines=True"
_QUOTED_FILE = re.compile(r"\.(?:[ct]sv|txt|jsonl?|xlsx?)['\"]")


def missing_file(case: Case, said: str) -> Advice | None:
    wrong = missing_path(said)
    if wrong is None:
        return None
    files = {case.facts.path_of(file): file for file in case.facts.files}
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
    known = f" The known files are: {listed(reversed(paths), LIST_WIDTH)}" if paths else ""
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


def unreadable_file(case: Case, said: str) -> Advice | None:
    if not _UNREADABLE.search(said):
        return None
    decoding = "Unicode" in said or "codec" in said
    what = "encoding" if decoding else "separator, header or format"
    seen = [file for file in case.facts.files if file.layout.seen]
    files = case.named(seen)
    if not files and not _QUOTED_FILE.search(case.evidence):  # else it is about an unknown file
        files = [file for file in seen if _would_fail_so(file.layout, said, decoding)]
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
