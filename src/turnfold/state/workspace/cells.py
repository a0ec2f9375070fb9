"""What a table's cells hold, and so how pandas must be told to read them.

Whatever pandas would change, such as the code 01234 or the region NA, gets an option that keeps
it. Whatever would spoil a sum and has no such option gets a note for the model.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice, zip_longest
from typing import Any

from turnfold.messages import Json
from turnfold.text import counted, shorten

NUMBER = re.compile(r"[-+]?(?:\d[\d.,]*|\.\d+)(?:[eE][-+]?\d+)?")
DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}(?:[ T][\d:.+Z]+)?")
# Neither of these two matches 1,234 or 1.234, which could be either.
COMMA_DECIMAL = re.compile(r"[-+]?(?:[\d.' \xa0\u202f]*\d,(?:\d\d?|\d{4,})|(?:0|[\d.]{4,}),\d+)")
_POINT_DECIMAL = re.compile(r"[-+]?(?:[\d,' ]*\d\.(?:\d\d?|\d{4,})|(?:0|[\d,]{4,})\.\d+)")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,.' \xa0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_PLAIN = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[iI]nf)")
# A postcode, an id too long for a float, a phone number, and a part number such as 12E3.
_CODE = re.compile(r"0\d{2,}|-?\d{16,}|\+\d{9,}|\d{2,}[eE]\d+")
# Addresses and versions. A whole column of them is not one of billions.
_DOTTED = re.compile(r"\d{1,3}(?:\.\d{1,3}){3}|\d+\.\d\d?(?:\.\d+)+")
_SIGN = r"(?:[A-Z]{0,2}[$€£¥₹₩₽%]|USD|EUR|GBP|CHF|JPY|kr\.?|zł)"
_AMOUNT = re.compile(rf"[-+−(]? ?(?:{_SIGN}\s?)?[-−(]?\d[\d.,'\s]*(?:{_SIGN})?[-)]?")
_TOTAL = re.compile(
    r"\W*(?:(?:grand |sub-?)?tota(?:l[es]?|al|lt)|(?:gesamt|zwischen)?summe|sum|suma|somme|gesamt"
    r"|insgesamt|average|итого|всего|合計|合计|总计|小計|합계)\b|.{1,40} (?:sub)?total$",
    re.IGNORECASE,
)
_MISSING = {"NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NULL", "null", "None"}
_MISSING |= {"NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
"""What pandas takes for a missing value, in any column."""

_AS_ONES = str.maketrans("0123456789", "1" * 10)
_BATCH = 2_000
_MOST_FORMS = 300
_MOST_NAMED = 4
_LONGEST_CELL = 60


def quoted(cell: object) -> str:
    return repr(shorten(str(cell), 40))


class Column:
    """A column's texts: one example of each form. 73.50 and 12.99 have one, and 07.50 another."""

    def __init__(self) -> None:
        self.forms: dict[str, str] = {}
        self.has_numbers = False
        """Whether it has any that the file itself stores as numbers, and not as text."""
        self.has_long_numbers = self.has_blanks = False

    def take(self, cells: Sequence[Any]) -> None:
        texts = [cell for cell in cells if type(cell) is str]
        if len(texts) < len(cells):
            numbers = [cell for cell in cells if type(cell) in (int, float)]
            self.has_numbers |= bool(numbers)
            self.has_long_numbers |= any(type(n) is int and abs(n) > 2**53 for n in numbers)
            self.has_blanks |= None in cells
        if len(self.forms) > _MOST_FORMS:  # free text, in which only these words still matter
            texts = list(_MISSING.intersection(texts))
        # The whole batch is translated at once, which is what makes a large file quick to read.
        forms = "\0".join(["", *texts]).replace("\0" + "0", "\0o").translate(_AS_ONES).split("\0")
        for form, text in dict(zip(forms[1:], texts, strict=False)).items():
            self.forms.setdefault(form[:_LONGEST_CELL], text[:_LONGEST_CELL])

    @property
    def texts(self) -> list[str]:
        """The examples, without those of missing values."""
        return [t for text in self.forms.values() if (t := text.strip()) and text not in _MISSING]

    @property
    def missing(self) -> list[str]:
        return sorted(_MISSING.intersection(self.forms.values()))

    @property
    def candidates(self) -> list[str]:
        """The examples that could be numbers, as dates and addresses could not."""
        texts = [text for text in self.texts if not DATE.fullmatch(text)]
        return [] if all(map(_DOTTED.fullmatch, texts)) else texts

    def is_numeric(self, options: Json) -> bool:
        texts = self.texts
        return (bool(texts) or self.has_numbers) and all(_is_number(t, options) for t in texts)

    def is_code(self, name: object, options: Json) -> bool:
        """Whether pandas would make numbers of texts that are none, and so change them."""
        texts, thousands = self.texts, options.get("thousands", "")
        if any(_CODE.fullmatch(text) for text in texts):
            return True
        # With a point for thousands, the date 01.02.2024 would be 1022024.
        grouped = set(filter(_GROUPED.fullmatch, self.candidates))
        marked = (t for t in texts if thousands and thousands in t and t not in grouped)
        if any(NUMBER.fullmatch(text.replace(thousands, "")) for text in marked):
            return True
        is_padded = {len(text) for text in texts} == {2} and min(texts).startswith("0")
        is_version = "version" in str(name).lower() and any("." in text for text in texts)
        return (is_padded or is_version) and self.is_numeric(options)


class Cells:
    """A table's rows, gone through once. A row of None says that the rest could not be read."""

    def __init__(self, rows: Iterable[Sequence[Any] | None], width: int, most: int) -> None:
        self.count = self.widest = self.too_long = self._empty = 0
        self._width, self._first_too_long = width, ""
        self._columns: list[Column] = []
        self._totals: list[tuple[int, str]] = []
        self._unlabelled = 0
        self._last: Sequence[Any] = ()
        rows, self.is_whole = iter(rows), True
        size = max(1, min(_BATCH, most // max(width, 1)))
        while self.is_whole and (batch := list(islice(rows, size))):
            self.is_whole = None not in batch and self.count * width < most
            filled = [row for row in batch if row and (any(row) or 0 in row)]
            self._empty += sum(len(row) > 1 and not any(row) and "" in row for row in batch if row)
            self._take(filled)

    def _take(self, rows: list[Sequence[Any]]) -> None:
        columns = list(zip_longest(*rows))
        self.widest = max(self.widest, len(columns))
        if len(columns) > self._width and (long := [r for r in rows if any(r[self._width :])]):
            self.too_long += len(long)
            self._first_too_long = self._first_too_long or ", ".join(map(str.strip, long[0]))
        self._columns += (Column() for _ in columns[len(self._columns) :])
        for column, cells in zip(self._columns, columns, strict=False):
            column.take(cells)
        for place, row in enumerate(rows, self.count):
            label = row[0] or next(filter(None, row), "")
            self._unlabelled += row[0] in ("", None)
            if type(label) is str and _TOTAL.match(label):
                self._totals.append((place, label))
        self.count += len(rows)
        self._last = rows[-1] if rows else self._last

    def options(self, names: Sequence[str | int], sep: str = "") -> Json:
        """How numbers are written, and what only looks like a number or like a missing value."""
        options = self._number_marks(sep)
        columns = dict(zip(map(str, names), self._columns, strict=False))
        if codes := [name for name, column in columns.items() if column.is_code(name, options)]:
            options["dtype"] = dict.fromkeys(codes, "str")
        # Among numbers, NA is a missing value. Among words, it may be North America.
        gaps = {name: c.missing if c.is_numeric(options) else [] for name, c in columns.items()}
        if any(column.missing != gaps[name] for name, column in columns.items()):
            each = {name: ["", *words] for name, words in gaps.items()}
            options |= {"keep_default_na": False, "na_values": each if any(gaps.values()) else [""]}
        return options

    @property
    def would_round(self) -> bool:
        """A gap turns a column of whole numbers into floats, which cannot hold the longest."""
        return any(column.has_long_numbers and column.has_blanks for column in self._columns)

    def overflow(self, sep: str, extra: str) -> list[str]:
        """The note for rows that have more fields than the header."""
        note = (
            f"{counted(self.too_long, 'row')} with too many fields, probably from a stray {sep!r}, "
            f"such as {quoted(self._first_too_long)}. There the values are shifted right, into "
            f"{extra!r}. Put them right before you compute."
        )
        return [note] if self.too_long else []

    def notes(self, names: Sequence[str | int], options: Json | None) -> list[str]:
        """`options` is None for a reader that leaves all text as text."""
        columns = dict(zip(map(quoted, names), self._columns, strict=False))
        codes = set(map(quoted, (options or {}).get("dtype", ())))
        others = {name: column for name, column in columns.items() if name not in codes}
        found = ((name, _spoiler(column, options)) for name, column in others.items())
        notes = []
        if texts := [f"{name} has {quoted(text)}" for name, text in found if text]:
            notes.append(f"Loaded as text, so convert before you sum or sort: {_some(texts)}.")
        if options is not None and (doubt := self._doubtful_number(options)):
            meaning = "thousands" if options.get("thousands", "?") in doubt else "decimals"
            notes.append(f"In {quoted(doubt)} the mark is read as that of {meaning}. Check that.")
        if any(c.has_numbers or any(map(_AMOUNT.fullmatch, c.texts)) for c in columns.values()):
            notes += self._summary_rows()
        if self._empty and options is not None:
            notes.append(f"{counted(self._empty, 'empty row')}: drop with dropna(how='all').")
        if not self.is_whole:
            notes.append(f"Only the first {self.count:,} rows were checked. Look at the last ones.")
        return notes

    def _summary_rows(self) -> list[str]:
        labels = list(dict.fromkeys(quoted(label) for _, label in self._totals))
        if [place for place, _ in self._totals] == [self.count - 1]:
            return [f"The last row, {labels[0]}, looks like a total. Leave it out of sums."]
        if labels:
            return [f"Rows labelled {_some(labels)} look like totals. Leave them out of sums."]
        filled = [cell for cell in self._last if cell not in ("", None)]
        if self.count < 3 or not self.is_whole:
            return []
        if self._unlabelled == 1 and self._last[0] in ("", None):
            return ["The last row has no label, and may be a total. Check before you sum."]
        if len(filled) == 1 < self._width and (self._width > 2 or " " in str(filled[0])):
            return [f"The last row holds only {quoted(filled[0])}, and may be a remark."]
        return []

    def _numbers(self) -> list[str]:
        return [text for column in self._columns for text in column.candidates]

    def _doubtful_number(self, options: Json) -> str:
        """A number such as 1.200, where no other shows what its mark means."""
        texts = self._numbers()
        if any(COMMA_DECIMAL.fullmatch(t) or _POINT_DECIMAL.fullmatch(t) for t in texts):
            return ""
        is_guessed = options.get("sep", ",") != ","
        doubtful = (
            t for t in texts if _GROUPED.fullmatch(t) and t.replace(",", ".").count(".") == 1
        )
        return next((t for t in doubtful if is_guessed and _is_number(t, options)), "")

    def _number_marks(self, sep: str) -> Json:
        texts = self._numbers()
        commas = sum(bool(COMMA_DECIMAL.fullmatch(text)) for text in texts)
        points = sum(bool(_POINT_DECIMAL.fullmatch(text)) for text in texts)
        grouped = [found for found in map(_GROUPED.fullmatch, texts) if found]
        # Semicolons are what spreadsheets write where the comma is taken for decimals.
        decimal = "," if commas > points or (sep == ";" and grouped and not points) else "."
        marks = Counter(
            mark
            for text, mark in ((found[0], found[1]) for found in grouped)
            if mark != decimal
            and (commas or points or sep in (",", ";") or text.count(mark) > 1)
            # Digits in spaced groups with no decimals might be phone numbers.
            and (mark in ",." or not text.replace(mark, "").isdigit())
        )
        options: Json = {"decimal": ","} if decimal == "," else {}
        return options | ({"thousands": marks.most_common(1)[0][0]} if marks else {})


def _is_number(text: str, options: Json) -> bool:
    """Whether pandas reads it as one."""
    text = text.replace(options.get("thousands", ""), "")
    if options.get("decimal") == ",":
        text = "" if "." in text else text.replace(",", ".")
    return bool(_PLAIN.fullmatch(text))


def _spoiler(column: Column, options: Json | None) -> str:
    """A text that keeps a column of amounts from being read as numbers, if there is one."""
    texts = column.candidates
    amounts = [text for text in texts if _AMOUNT.fullmatch(text)]
    # Forms are counted and not cells, so a few kinds of word may well outnumber the amounts.
    if not (amounts or column.has_numbers) or len(texts) - len(amounts) > max(3, len(amounts)):
        return ""
    return next((text for text in texts if options is None or not _is_number(text, options)), "")


def _some(items: Sequence[str]) -> str:
    more = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
