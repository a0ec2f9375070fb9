import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

import pytest

import turnfold
from turnfold.projects import (
    BudgetExceededError,
    ContextItem,
    DuplicateItemError,
    ProjectSummary,
    add_items,
    calculate_budget,
    get_item,
    list_projects,
    remove_item,
    set_budget,
    update_item,
)
from turnfold.tokens import o200k


@pytest.fixture
def default_store(store, monkeypatch):
    monkeypatch.setenv("TURNFOLD_STORE", store)


on_each_engine = pytest.mark.usefixtures("default_store")


def item(id, tokens, **fields):
    return ContextItem(id=id, name=f"name of {id}", tokens=tokens, **fields)


def ids(items):
    return [each.id for each in items]


@on_each_engine
def test_a_project_exists_from_first_use_and_looking_stores_nothing():
    budget = calculate_budget("p")
    assert (budget.total_tokens, budget.used_tokens, budget.items) == (100_000, 0, [])
    assert budget.available_tokens == 100_000
    assert list_projects() == []


@on_each_engine
def test_added_items_get_ids_times_and_counts():
    before = datetime.now(UTC)
    text = "Some words to count."
    added = add_items(
        "p", [{"name": "a", "content": text, "canonicalDocumentId": "d"}, item("b", 7)]
    )
    first, second = added
    assert first.id and first.tokens == o200k(text) and first.canonical_document_id == "d"
    assert before <= first.created_at <= second.created_at <= datetime.now(UTC)
    assert added.budget == calculate_budget("p")
    assert added.budget.used_tokens == o200k(text) + 7
    assert [each.content for each in added.budget.items] == [None, None]
    assert get_item("p", first.id) == first
    assert list_projects() == [ProjectSummary("p", 100_000, o200k(text) + 7, 2)]


@on_each_engine
def test_content_comes_back_exactly():
    text = "nul \0, surrogate \ud800, 你好\r\n"
    add_items("p", ContextItem(id="a", name="a", content=text))
    assert get_item("p", "a").content == text


@on_each_engine
def test_an_exact_fit_is_allowed_and_a_batch_that_overflows_adds_nothing():
    add_items("p", [item("a", 99_000)])
    with pytest.raises(BudgetExceededError, match=r"^Budget exceeded: 100001 .* 100000") as caught:
        add_items("p", [item("b", 1_000), item("c", 1)])
    assert pickle.loads(pickle.dumps(caught.value)).needed_tokens == 100_001
    assert ids(calculate_budget("p").items) == ["a"]
    assert add_items("p", [item("b", 1_000)]).budget.available_tokens == 0


@on_each_engine
def test_neither_raising_an_item_nor_lowering_the_total_can_exceed_the_budget():
    add_items("p", [item("a", 60), item("b", 30)])
    assert set_budget("p", 90).available_tokens == 0
    for change in ({"tokens": 61, "name": "new"}, {"tokens": 10**30}, {"content": "word " * 99}):
        with pytest.raises(BudgetExceededError):
            update_item("p", "a", **change)
    with pytest.raises(BudgetExceededError):
        set_budget("p", 89)
    kept = get_item("p", "a")
    assert (kept.name, kept.tokens, kept.content) == ("name of a", 60, None)
    assert calculate_budget("p").total_tokens == 90


@on_each_engine
def test_an_update_changes_only_what_is_given():
    add_items("p", [item("a", 50, content="old")])
    assert update_item("p", "a", pinned=True).tokens == 50
    assert update_item("p", "a", content="one two three").tokens == 3
    changed = update_item("p", "a", content="other", tokens=9, name="renamed")
    assert (changed.pinned, changed.tokens, changed.name) == (True, 9, "renamed")
    assert get_item("p", "a") == changed


@on_each_engine
def test_eviction_takes_the_oldest_unpinned_items_and_no_more_than_it_must():
    set_budget("p", 100)
    add_items("p", [item("pinned", 25, pinned=True), item("free", 0), item("z", 25)])
    add_items("p", [item("y", 25), item("x", 25)])
    added = add_items("p", [item("new", 30)], evict=True)
    assert ids(added.evicted) == ["z", "y"]
    assert ids(calculate_budget("p").items) == ["pinned", "free", "x", "new"]
    with pytest.raises(BudgetExceededError, match="still leave it 1 over"):
        add_items("p", [item("large", 76)], evict=True)
    assert calculate_budget("p") == added.budget


@on_each_engine
def test_an_id_is_unique_in_its_project_and_unknown_in_another():
    add_items("p", [item("a", 1)])
    for batch in ([item("b", 1), item("a", 1)], [item("b", 1), item("b", 1)]):
        with pytest.raises(DuplicateItemError):
            add_items("p", batch)
    for operation in (get_item, update_item, remove_item):
        for project, id in (("q", "a"), ("p", "b"), ("p", "\0"), ("p", None)):
            with pytest.raises(turnfold.NotFound):
                operation(project, id)
    add_items("q", [item("a", 2)])
    assert remove_item("p", "a").used_tokens == 0
    assert get_item("q", "a").tokens == 2


@on_each_engine
def test_threads_racing_on_a_new_project_fill_it_exactly():
    def add(number):
        with suppress(BudgetExceededError):
            return add_items("p", [item(str(number), 10_000)])[0].id

    with ThreadPoolExecutor(8) as pool:
        winners = set(pool.map(add, range(24))) - {None}
    assert len(winners) == 10 and set(ids(calculate_budget("p").items)) == winners


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"name": "a", "tokens": -1}, "negative"),
        ({"name": "a", "tokens": True}, "whole number"),
        ({"name": "a", "tokens": 1.5}, "whole number"),
        ({"name": "a", "tokens": 1, "type": "VIDEO"}, "PDF, REPO, CHAT, CUSTOM"),
        ({"name": "a", "tokens": 1, "pined": True}, "'pined' is unknown"),
        ({"name": "a", "tokens": 1, "pinned": "yes"}, "true or false"),
        ({"name": "a", "tokens": 1, "id": ""}, "printable"),
        ({"name": "a", "tokens": 1, "id": ".."}, "no URL"),
        ({"name": "a\0", "tokens": 1}, "NUL"),
        ({"name": "a", "content": b"bytes"}, "must be text"),
        ({"name": "a"}, "needs tokens"),
        ({"tokens": 1}, "needs a name"),
        ("text", "ContextItem or a dict"),
    ],
)
def test_a_bad_item_is_named_and_nothing_is_added(bad, cause):
    with pytest.raises(turnfold.InvalidInput, match=rf"items\[1\].*{cause}"):
        add_items("p", [item("good", 1), bad])
    assert calculate_budget("p").items == []


def test_a_project_that_would_vanish_at_once_is_refused():
    with pytest.raises(turnfold.InvalidInput, match="private to one conversation"):
        add_items("p", [item("a", 1)], store=":memory:")
