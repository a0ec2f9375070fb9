from collections import deque
from datetime import date
from decimal import Decimal
from http import HTTPStatus
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
import pydantic
import pytest

from turnfold import InvalidInput
from turnfold.state.conversion import as_text, fingerprint, jsonable


class Point(pydantic.BaseModel):
    x: int


class Faulty:
    def __str__(self):
        raise RuntimeError


CONVERTED = [
    ({1: (2, {4, 3})}, {"1": [2, [3, 4]]}),
    ({"b": 1, "a": 2}.keys(), ["b", "a"]),
    (deque([date(2024, 2, 29), float("nan")]), ["2024-02-29", "nan"]),
    (
        [HTTPStatus.OK, Decimal("1.50"), PurePosixPath("/a"), b"\xff"],
        [200, "1.50", "/a", r"b'\xff'"],
    ),
    ("nul \0 and lone \ud800", "nul \0 and lone \ud800"),
    (Point(x=1), {"x": 1}),
    ([np.float64(0.5), np.arange(2)], [0.5, [0, 1]]),
    (pd.Series({"mean": 1.5}), {"mean": 1.5}),
    (pd.DataFrame({"a": [7]}), "   a\n0  7"),
    (Faulty(), "<Faulty>"),
]


@pytest.mark.parametrize("case", range(len(CONVERTED)))
def test_any_value_becomes_plain_json_that_keeps_its_content(case):
    value, expected = CONVERTED[case]
    assert repr(jsonable(value, "It")) == repr(expected)


def test_an_object_that_comes_to_text_is_not_quoted():
    assert as_text(ValueError("bad"), "It") == "ValueError: bad"
    assert as_text([PurePosixPath("/a")], "It") == '["/a"]'


def test_a_value_that_holds_itself_is_refused_at_once():
    loop = []
    loop += [loop, loop]
    with pytest.raises(InvalidInput, match=r"The result.*circular"):
        jsonable(loop, "The result")


def test_a_fingerprint_never_changes():
    assert fingerprint("ls", '{"p": 1}') == "c12e4c27b625f54f"
