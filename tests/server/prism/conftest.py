import itertools
import os
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

import turnfold
from tests.support.browser import CHROMIUM, chromium
from tests.support.server import serving
from turnfold.server.app import create_app

TOOLS = [{"name": "read", "description": "Reads a file aloud.", "parameters": {"type": "object"}}]
_numbers = itertools.count()


@pytest.fixture(scope="package")
def browser():
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with chromium() as running:
        yield running


@pytest.fixture(scope="package")
def site(tmp_path_factory, request):
    """One server for all the pages. With TURNFOLD_PAGES=postgres, its store is on PostgreSQL."""
    store = str(tmp_path_factory.mktemp("prism") / "store.db")
    if os.environ.get("TURNFOLD_PAGES") == "postgres":
        store = request.getfixturevalue("postgres").new_store()

    def new(prefix="talk", **settings):
        return turnfold.open(f"{prefix}-{next(_numbers)}", store=store, **settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TURNFOLD_TOKEN", raising=False)
        app = create_app(store)
    with serving(app) as url:
        yield SimpleNamespace(url=url, store=store, new=new)


@pytest.fixture(scope="package")
def _window(browser, site):
    return browser.new_context(base_url=site.url, permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def page(_window):
    """A tab that fails the test on a script's error, or on a breach of the security policy."""
    tab, faults = _window.new_page(), []
    tab.on("pageerror", lambda error: faults.append(str(error)))
    tab.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    yield tab
    tab.close()
    _window.clear_cookies()
    assert not faults


@pytest.fixture
def visit(page):
    return lambda conversation, query="": page.goto(
        f"/conversations/{quote(conversation.name, safe='')}?{query}"
    )


@pytest.fixture
def follow(page):
    """Clicks a link to another page, and waits for its scripts, which a click alone does not."""

    def click(link):
        with page.expect_event("load"):
            link.click()

    return click


@pytest.fixture(scope="package")
def step():
    """One turn of a scripted model: a call, its reply that asks for a file, and the file."""

    def take(context, path, text):
        context.prompt(TOOLS)
        context.assistant(tool_calls=[{"name": "read", "arguments": {"path": path}}])
        context.tool(text)

    return take


@pytest.fixture(scope="package")
def run(site, step):
    """A run of 40 calls with several folds, and one result too large for any prompt."""
    conversation = site.new("team/reader", system="Answer in French.", budget=2_000)
    conversation.user("Count the lighthouses.")
    for n in range(39):
        lines = range(900 if n == 30 else 14)
        step(conversation, f"{n}.txt", "\n".join(f"file {n} row {row} end" for row in lines))
    conversation.prompt(TOOLS)
    prompts = [conversation.prompt_at(n) for n in range(1, 41)]
    folds = [prompt.number for prompt in prompts if prompt.fold_reason]
    assert len(folds) > 2
    return SimpleNamespace(conversation=conversation, prompts=prompts, folds=folds)
