import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell's background job inherits SIGINT as ignored, and would hand that on to what tests start.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.support.server", "tests.support.stores"]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"Would be skipped: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _private_default_store(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNFOLD_STORE", str(tmp_path / "default.db"))
    monkeypatch.setenv("TURNFOLD_SYNC", "normal")  # the tests of flushing take this off again
    monkeypatch.delenv("TURNFOLD_TOKEN", raising=False)


@pytest.fixture(autouse=True)
def _no_terminal_width(monkeypatch):
    """What commands print is cut to it, and a test's outcome must not depend on the shell's."""
    monkeypatch.delenv("COLUMNS", raising=False)
