import contextlib
import shutil

import pytest

import turnfold
from tests.support.standin import StandIn
from turnfold.runtime import LocalSandbox, Model, Runtime


@pytest.fixture(autouse=True)
def _work_folders_stay_out_of_the_project(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("current"))


@pytest.fixture(scope="session")
def _shared_sandbox(tmp_path_factory):
    sandbox = LocalSandbox(tmp_path_factory.mktemp("work"), approve=lambda code: True)
    yield sandbox
    sandbox.close()


@pytest.fixture
def sandbox(_shared_sandbox):
    """The real kernel, shared because it is slow to start, with an empty folder."""
    for path in _shared_sandbox.folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return _shared_sandbox


@pytest.fixture
def start():
    """Makes a runtime whose model is a script behind a real SDK. `.provider` is the stand-in."""
    with contextlib.ExitStack() as stack:

        def start(script, conversation=None, *, format="openai", window=None, **options):
            provider = stack.enter_context(StandIn(script, window=window))
            sdk = getattr(provider, "openai" if format == "responses" else format)
            model = Model("scripted", client=sdk(), provider=format)
            conversation = conversation or turnfold.open(store=":memory:")
            runtime = Runtime(model, conversation, **{"sandbox": False, **options})
            runtime.provider = provider
            return runtime

        yield start
