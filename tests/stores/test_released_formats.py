"""A store of each released format opens whole. These files are never to be written again."""

import json
import shutil
import sqlite3

import pytest

import turnfold
from tests.stores.freeze import FOLDER, contents
from tests.support.validators import check_anthropic
from turnfold.store import schema


def test_the_current_format_has_its_frozen_store():
    assert (FOLDER / f"{schema.FORMAT}.db").exists()


@pytest.mark.parametrize("caches", ["kept", "dropped"])
@pytest.mark.parametrize("frozen", sorted(FOLDER.glob("*.db")), ids=lambda path: path.stem)
def test_a_released_store_opens_whole_and_carries_on(frozen, caches, tmp_path):
    store = shutil.copy(frozen, tmp_path)
    if caches == "dropped":
        database = sqlite3.connect(store)
        database.executescript("DELETE FROM turnfold_snapshots; DELETE FROM turnfold_segments")
        database.close()
    assert contents(store) == json.loads(frozen.with_suffix(".json").read_text())
    conversation = turnfold.open("job", store=store)
    conversation.user("Carry on.")
    check_anthropic(conversation.prompt().to_anthropic())
