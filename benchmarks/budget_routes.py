"""Latency of the project budget routes, over a real socket to a `turnfold serve` process.

    python -m benchmarks.budget_routes [--store URL] [--requests N]

One client keeps its connection open. A time runs from sending a request to having read the whole
reply. Without `--store` it runs on SQLite, and on a throwaway PostgreSQL if that is installed.
"""

import argparse
import http.client
import json
import math
import tempfile
import time
import uuid
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.server import serving_process
from tests.support.stores import Postgres, postgres_programs

TARGETS_MS = {100: 10, 1_000: 50}
WARM_UP = 20
CONTENT = "Each item holds about a page of text. " * 50


def measure(url: str, size: int, rounds: int) -> dict[str, list[float]]:
    """Milliseconds for each request, by route. The project holds `size` items throughout."""
    base = f"/api/projects/benchmark-{uuid.uuid4().hex[:8]}/context"
    times: dict[str, list[float]] = defaultdict(list)

    def send(route: str, path: str, body: object = None) -> None:
        data = None if body is None else json.dumps(body).encode()
        started = time.perf_counter()
        connection.request(route.split()[0], base + path, data)
        response = connection.getresponse()
        reply = response.read()
        times[route].append((time.perf_counter() - started) * 1_000)
        if response.status != 200:
            raise SystemExit(f"{route} gave {response.status}: {reply[:200]!r}")

    def item(number: int) -> dict[str, object]:
        return {"id": f"item-{number}", "name": f"Document {number}.md", "content": CONTENT}

    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        send("PATCH", "", {"totalTokens": 10**7})
        send("POST", "/items", {"items": [item(number) for number in range(size)]})
        for number in range(WARM_UP + rounds):
            if number == WARM_UP:
                times.clear()
            send("GET budget", "")
            send("PATCH budget", "", {"totalTokens": 10**7 + number})
            send("POST items", "/items", {"items": [item(size + number)]})
            send("GET item", f"/items/item-{number}")
            send("PATCH item", f"/items/item-{number}", {"pinned": True, "tokens": number})
            send("DELETE item", f"/items/item-{number}")
    return times


def percentile(times: list[float], share: float) -> float:
    return sorted(times)[math.ceil(len(times) * share) - 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--store", help="measure this store alone; it keeps the projects made")
    parser.add_argument("--requests", type=int, default=300, help="for each route and size")
    options = parser.parse_args()
    print("| Store | Items | Route | p50 ms | p99 ms | Target ms |\n|---|---:|---|---:|---:|---|")
    with ExitStack() as stack:
        stores = {"given": options.store}
        if not options.store:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stores = {"SQLite": str(folder / "store.db")}
            if postgres_programs():
                stores["PostgreSQL, no fsync"] = stack.enter_context(Postgres()).url
        for label, store in stores.items():
            with serving_process("--store", store, env={"TURNFOLD_TOKEN": ""}) as url:
                for size, target in TARGETS_MS.items():
                    for route, times in measure(url, size, options.requests).items():
                        p50, p99 = percentile(times, 0.5), percentile(times, 0.99)
                        verdict = f"{target}: {'met' if p99 < target else 'missed'}"
                        print(f"| {label} | {size} | {route} | {p50:.1f} | {p99:.1f} | {verdict} |")


if __name__ == "__main__":
    main()
