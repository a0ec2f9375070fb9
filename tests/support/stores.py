"""Real stores for tests."""

import pytest


@pytest.fixture
def store(tmp_path):
    """The location of an empty store, once for each engine."""
    return str(tmp_path / "store.db")
