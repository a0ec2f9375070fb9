"""How long the inspector takes to open a conversation of 10,000 calls, in Chromium.

    python -m benchmarks.inspector [--calls N]

The conversation is scripted, and recorded through the library at the default budget. The server
is a new process, so the first opening finds nothing cached. A time runs from asking the browser
for the page to the first frame painted after it has loaded.
"""

import argparse
import tempfile
import time
from pathlib import Path

import turnfold
from tests.support.browser import CHROMIUM, chromium
from tests.support.server import serving_process

TARGET_MS = 1_000
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def record(store: Path, calls: int) -> None:
    conversation = turnfold.open("long", store=store, system="You are a careful engineer.")
    conversation.user("Review every module, and fix what is broken.")
    for n in range(calls):
        conversation.prompt()
        arguments = {"path": f"src/module_{n}.py"}
        conversation.assistant(f"Next is module {n}.", [{"name": "read", "arguments": arguments}])
        lines = (f"def step_{n}_{i}(value): return value + {i}" for i in range(4 + n * 7 % 17))
        conversation.tool("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=10_000)
    calls = parser.parse_args().calls
    if not CHROMIUM:
        raise SystemExit("This needs chromium on PATH.")
    visits = [
        ("Open the conversation, first time", "", calls),
        ("Open it again", "", calls),
        ("Open a call in the middle", f"call={calls // 2}", calls // 2),
        ("Open its state", "view=state", None),
        ("Open its timeline", "view=timeline", None),
        ("Look for a phrase in every call", "q=step_7_1(", calls),
    ]
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store.db")
        record(store, calls)
        with serving_process("--store", str(store)) as url, chromium() as browser:
            page = browser.new_page()
            page.set_default_timeout(0)
            page.goto(f"{url}/healthz")
            print(f"| {calls:,} calls (target for opening: {TARGET_MS:,} ms) | ms |\n|---|---:|")
            for label, query, shown in visits:
                started = time.perf_counter()
                reply = page.goto(f"{url}/conversations/long?{query}")
                page.evaluate(PAINTED)
                took = (time.perf_counter() - started) * 1_000
                if not reply.ok or (shown and page.inner_text("#call h2 a") != f"Call {shown:,}"):
                    raise SystemExit(f"{label}: the page is not the one asked for.")
                print(f"| {label} | {took:,.0f} |")


if __name__ == "__main__":
    main()
