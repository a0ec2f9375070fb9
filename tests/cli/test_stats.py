from datetime import date, timedelta

import pytest

import turnfold
from tests.support.billing import MODEL, response
from tests.support.commands import command

USAGE = {"input_tokens": 50_000, "cache_read_input_tokens": 50_000, "output_tokens": 1_000}
COST = 0.18


@pytest.fixture
def store(tmp_path):
    path = tmp_path / "store.db"
    for name, project, model in (
        ("a", "shop", MODEL),
        ("b", "shop", MODEL),
        ("c", None, "\x1bmine"),
    ):
        conversation = turnfold.open(name, store=path, project=project, user=name)
        conversation.user("Hi")
        conversation.append(response([{"type": "text", "text": "Hello"}], USAGE, model))
    return path


def test_json_gives_the_total_and_every_grouping(store):
    stats = command("stats", "--store", store, "--json").json
    assert (stats["calls"], stats["cached_share"], stats["cost"]) == (3, 0.5, None)
    assert stats["known_cost"] == pytest.approx(2 * COST)
    assert list(stats["by_day"]) == [date.today().isoformat()]
    assert stats["by_conversation"]["a"]["cost"] == pytest.approx(COST)
    assert list(stats["by_user"]) == ["a", "b", "c"]
    assert stats["by_project"]["shop"]["calls"] == 2
    assert stats["by_model"]["\x1bmine"]["known_cost"] is None


def test_the_table_shows_an_unknown_price_as_unknown(store):
    lines = command("stats", "--store", store, "--by", "model").out.splitlines()
    assert lines[1].split() == ["\\x1bmine", "1", "100,000", "50%", "1,000", "unknown", "unknown"]
    assert lines[2].split()[-2:] == ["$0.36", "$0.36"]
    assert "estimated" in lines[-2]
    assert "$0.36 + unknown" in command("stats", "--store", store).out


def test_calls_can_be_chosen_by_time_and_name(store):
    assert command("stats", "--store", store, "--prefix", "a", "--json").json["calls"] == 1
    tomorrow = date.today() + timedelta(days=1)
    assert "No model calls" in command("stats", "--store", store, "--since", tomorrow).err


def test_a_copy_is_not_paid_for_twice(store):
    exported = command("export", "a", "--store", store).out
    assert command("import", "-", "--name", "copy", "--store", store, stdin=exported).status == 0
    assert command("stats", "--store", store, "--json").json["calls"] == 3


def test_a_store_that_is_missing_is_named_and_not_made(tmp_path):
    assert "gone.db" in command("stats", "--store", tmp_path / "gone.db").problem
    assert not list(tmp_path.iterdir())
