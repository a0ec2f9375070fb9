import pytest

from tests.support.frameworks import QUIET, Book

pytest.register_assert_rewrite("tests.support.differential")


@pytest.fixture(autouse=True)
def _no_tracing(monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def book():
    return Book()
