import gc
import json
import math
import subprocess
import sys
import uuid
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from http import HTTPStatus
from pathlib import Path, PureWindowsPath
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import turnfold
from turnfold.state.values import as_json, storable
from turnfold.state.values.codec import pack, unpack


@pytest.fixture(params=["disk", "memory"])
def values(request, store):
    return turnfold.open(store=store if request.param == "disk" else ":memory:").values


class Thing:
    pass


def test_add_keeps_a_history_and_set_replaces_it(values):
    assert (values.get("k"), values.get("k", 5), values.get_history("k")) == (None, 5, [])
    for value in (1, 2, None):
        values.add("k", value)
    assert values.get("k", "default") is None
    values.get_history("k").clear()
    assert values.get_history("k") == [1, 2, None]
    values.set("k", 3)
    values.add("k", 4)
    assert values.get_history("k") == [3, 4]


def test_update_sets_each_pair(values):
    values.add("b", 0)
    values.update({"a": 1, "b": 2})
    assert {key: values.get_history(key) for key in values} == {"b": [2], "a": [1]}
    assert "a" in values
    assert "c" not in values


def test_a_failed_update_stores_nothing(store):
    values = turnfold.open(store=store).values
    with pytest.raises(turnfold.InvalidInput, match=r"'b'.*Thing"):
        values.update({"a": 1, "b": {"deep": [Thing()]}})
    with pytest.raises(turnfold.InvalidInput, match="key is text"):
        values.update({"a": 1, 2: 2})
    with pytest.raises(turnfold.InvalidInput, match="mapping"):
        values.update(3)
    assert values.keys() == []


def test_the_timed_history_has_aware_times_in_order(values):
    before = datetime.now(UTC) - timedelta(seconds=1)
    values.add("k", "a")
    values.add("k", "b")
    first, second = values.get_timed_history("k")
    assert (first.value, second.value) == ("a", "b")
    assert before <= first.timestamp <= second.timestamp


def test_a_keys_own_limit_wins_and_dropped_values_stay_dropped(values):
    values.limit_history(2)
    values.limit_history(3, "long")
    for n in range(5):
        values.add("short", n)
        values.add("long", n)
    values.limit_history(None)
    values.add("short", 5)
    assert values.get_history("short") == [3, 4, 5]
    assert values.get_history("long") == [2, 3, 4]


@pytest.mark.parametrize("limit", [0, -1, 1.5, "3", True, 10**30])
def test_a_bad_limit_is_refused(values, limit):
    with pytest.raises(turnfold.InvalidInput, match="limit"):
        values.limit_history(limit)


keys, limits = st.sampled_from("ab"), st.none() | st.integers(1, 4)
steps = st.tuples(st.sampled_from(["add"] * 3 + ["set", "own", "all", "remove"]), keys, limits)


@settings(max_examples=40)
@given(st.lists(steps, max_size=30))
def test_histories_behave_as_plain_lists_would(steps):
    values = turnfold.open(store=":memory:").values
    lists, own, for_all = {"a": [], "b": []}, {}, None
    for n, (action, key, limit) in enumerate(steps):
        if action in ("add", "set"):
            getattr(values, action)(key, n)
            lists[key] = [*lists[key], n] if action == "add" else [n]
        elif action == "remove":
            assert values.remove(key) is bool(lists[key])
            lists[key] = []
        elif action == "own":
            values.limit_history(limit, key)
            own[key] = limit
        else:
            values.limit_history(for_all := limit)
        lists = {k: kept[-(own.get(k) or for_all or 99) :] for k, kept in lists.items()}
        assert {k: values.get_history(k) for k in lists} == lists
        assert {k for k in lists if k in values} == set(values) == {k for k in lists if lists[k]}


def test_memory_gives_back_the_same_object_and_lets_go_of_dropped_ones():
    values = turnfold.open(store=":memory:").values
    values.limit_history(2)
    first, items = Thing(), [1]
    gone = weakref.ref(first)
    values.add("k", first)
    values.add("k", items)
    assert [id(value) for value in values.get_history("k")] == [id(first), id(items)]
    values.add("k", 3)
    del first
    gc.collect()
    assert gone() is None


def test_a_value_leaves_memory_as_it_now_stands_or_is_refused():
    conversation = turnfold.open(store=":memory:")
    conversation.values.update({"items": (items := []), "thing": Thing()})
    items.append(1)
    log = conversation._log
    with log.reading():
        listed, thing = log.read("value")
        assert unpack(storable(log, listed).value) == [1]
        with pytest.raises(turnfold.InvalidInput, match=r"'thing'.*Thing"):
            storable(log, thing)


@dataclass(frozen=True, slots=True)
class Price:
    amount: Decimal
    doubled: int = field(default=1)

    def __post_init__(self):
        object.__setattr__(self, "doubled", self.doubled * 2)


class Order(pydantic.BaseModel, extra="allow"):
    prices: list[Price]
    status: HTTPStatus = pydantic.Field(alias="code")
    anything: object = None


class Site(pydantic.BaseModel):
    url: pydantic.HttpUrl
    key: pydantic.SecretStr | None = None


SAMPLES = [
    [Decimal("1.10"), uuid.UUID(int=7), Path("a/b"), PureWindowsPath("C:/a"), HTTPStatus.OK],
    [np.float32(0.1), np.float64("nan"), np.uint64(2**64 - 1), np.bool_(True), np.str_("é")],
    [np.datetime64("2024-01-02T03:04:05.000000006"), np.timedelta64(3, "D")],
    {Price(Decimal(2))},
    Order(prices=[Price(Decimal("0.30"))], code=200, anything=(1, b"2"), more=date(2024, 1, 2)),
    Site(url="https://example.org/a"),
    {"a": [1, 1.0, True, None], 2: (), (1, "x"): {b"\0\xff"}, None: frozenset([date(2024, 2, 29)])},
    ["bytes", "AA=="],
    "nul \0 and lone \ud800" * 2_000,
    [-(10**40), 2**63, -0.0, math.inf, math.nan],
    datetime(2024, 1, 2, 3, 4, 5, 6),
    datetime(2024, 1, 2, tzinfo=UTC),
    datetime(2024, 1, 2, tzinfo=timezone(timedelta(hours=5.5), "IST")),
    datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    (time(1, 2, tzinfo=UTC), timedelta(-1, 2, 3)),
]


def test_values_come_back_from_disk_as_they_went_in(store):
    writer = turnfold.open(store=store).values
    for sample in SAMPLES:
        writer.add("odd \0 \ud800 key", sample)
    assert repr(turnfold.open(store=store).values.get_history("odd \0 \ud800 key")) == repr(SAMPLES)


def test_a_timestamp_and_a_local_class_come_back_equal(store):
    @dataclass
    class Local:
        at: datetime

    values = turnfold.open(store=store).values
    values.set("k", local := Local(pd.Timestamp("2024-01-02 03:04", tz="Europe/Paris")))
    assert values.get("k") == local


def test_a_model_that_would_not_come_back_whole_is_refused(store):
    with pytest.raises(turnfold.InvalidInput, match="'k'"):
        turnfold.open(store=store).values.set("k", Site(url="https://example.org", key="secret"))


def test_a_program_that_lacks_the_class_gets_the_data_and_imports_nothing(store):
    turnfold.open(store=store).values.set("k", SAMPLES[3:6])
    code = (
        "import sys, turnfold;"
        "price, order, site = turnfold.open(store=sys.argv[1]).values.get('k');"
        "print(price.pop()['amount'], order['prices'][0]['amount'], site['url'],"
        f"{__name__!r} in sys.modules)"
    )
    said = subprocess.check_output([sys.executable, "-c", code, store], text=True)
    assert said.split() == ["2", "0.30", "https://example.org/a", "False"]


def test_a_stored_name_can_build_nothing_but_data():
    for form in ("enum", "dataclass", "model"):
        assert unpack([form, "subprocess:Popen", ["dict", "args", "true"]]) == {"args": "true"}


def test_a_dataclass_that_has_gained_a_field_gets_its_default():
    form, name, data = pack(Price(Decimal(2), 4))
    assert unpack([form, name, data[:3]]).doubled == 1
    assert unpack([form, name, ["dict", *data[3:]]]) == {"doubled": 8}


hashable = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.datetimes()
anything = st.recursive(
    hashable | st.floats(allow_nan=False) | st.sets(hashable),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(hashable, inner),
    max_leaves=10,
)


@settings(max_examples=60)
@given(anything)
def test_the_stored_form_is_strict_json(value):
    assert unpack(json.loads(json.dumps(pack(value), allow_nan=False))) == value
    assert json.loads(json.dumps(as_json(value), allow_nan=False)) == as_json(value)


def test_changing_a_stored_value_changes_nothing(store):
    values = turnfold.open(store=store).values
    values.set("k", given := {"items": [1]})
    given["items"].append(2)
    values.get("k")["items"].append(3)
    assert values.get("k") == {"items": [1]}


@pytest.mark.parametrize("value", [Thing(), np.zeros(2), 1j, OrderedDict(), len])
def test_other_types_are_refused_by_key_and_type(store, value):
    with pytest.raises(turnfold.InvalidInput, match=f"'price'.*{type(value).__name__}"):
        turnfold.open(store=store).values.add("price", value)


def test_a_value_that_holds_itself_is_refused_on_disk_and_shown_in_memory(store):
    loop = []
    loop += [loop, loop]
    with pytest.raises(turnfold.InvalidInput, match="holds itself"):
        turnfold.open(store=store).values.add("k", loop)
    assert as_json(loop).startswith("[[[")


def test_concurrent_writers_lose_nothing(store):
    def write(writer):
        values = turnfold.open(store=store).values
        for n in range(25):
            values.add("k", (writer, n))

    turnfold.open(store=store)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    history = turnfold.open(store=store).values.get_history("k")
    assert sorted(history) == [(writer, n) for writer in range(4) for n in range(25)]


def test_add_and_get_read_no_more_of_a_long_history_than_of_a_short_one(store, monkeypatch):
    def rows_read(key):
        conversation, rows = turnfold.open(store=store), []
        database = conversation._log.database
        run = database.run
        with monkeypatch.context() as patch:
            patch.setattr(database, "run", lambda *a, **k: rows.extend(r := run(*a, **k)) or r)
            conversation.values.add(key, 0)
            conversation.values.get(key)
        return len(rows)

    values = turnfold.open(store=store).values
    for key in ["short"] * 20 + ["long"] * 500:
        values.add(key, 0)
    assert 0 < rows_read("long") <= rows_read("short")
