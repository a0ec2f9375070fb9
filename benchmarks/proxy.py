"""What the proxy adds to a request of 500 KB, and to a small one among many live sessions.

    python -m benchmarks.proxy [--steps N] [--sessions N] [--budget TOKENS] [--route PATH]

A tool loop goes on from a history, a step a request, with folds as they come. Each request is
sent straight to an upstream that answers at once, and then through a `turnfold serve` process on
SQLite. The difference is the time added. The server's CPU time is given too, since a busy machine
changes it less. The upstream is scripted, and the text is generated.
"""

import argparse
import http.client
import json
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, islice
from urllib.parse import urlsplit

import psutil

from tests.support import standin_replies
from tests.support.server import server_process
from tests.support.standin import Call, Reply, Request

LARGE, SMALL = 500_000, 20_000
ROUTES = {
    "/v1/chat/completions": ("openai", standin_replies.chat),
    "/v1/responses": ("responses", standin_replies.responses),
    "/v1/messages": ("anthropic", standin_replies.anthropic),
}
WORDS = ["request", "index", "value", "parse", "config", "result", "buffer", "path", "token", "row"]


class Upstream(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    answer = ("", b"")

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        kind, body = self.answer
        head = f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {len(body)}\r\n\r\n"
        self.wfile.write(head.encode() + body)


def file_text(chance: random.Random) -> str:
    def name() -> str:
        return "_".join(chance.sample(WORDS, 2))

    lines = range(chance.randint(10, 70))
    return "\n".join(f"    {name()} = {name()}({name()}, {chance.randrange(999)})" for _ in lines)


def step(path: str, number: int, output: str, stream: bool) -> tuple[tuple[str, bytes], list]:
    """The upstream's answer at this step, and what the client then adds to its list."""
    format, write = ROUTES[path]
    reply = Reply("Reading the next file.", [Call("read", {"path": f"src/file_{number}.py"})])
    body, events = write(
        reply, Request("POST", path, {}, b"", {"model": "gpt-5"}, format), number, 20
    )
    if format == "openai":
        said = body["choices"][0]["message"]
        id = said["tool_calls"][0]["id"]
        turns = [said, {"role": "tool", "tool_call_id": id, "content": output}]
    elif format == "responses":
        id = body["output"][-1]["call_id"]
        turns = [*body["output"], {"type": "function_call_output", "call_id": id, "output": output}]
    else:
        result = {"type": "tool_result", "tool_use_id": body["content"][-1]["id"]}
        turns = [{"role": "assistant", "content": body["content"]}]
        turns.append({"role": "user", "content": [result | {"content": output}]})
    if not stream:
        return ("application/json", json.dumps(body).encode()), turns
    text = "".join(f"data: {e if e == '[DONE]' else json.dumps(e)}\n\n" for e in events)
    return ("text/event-stream", text.encode()), turns


def timed(connection: http.client.HTTPConnection, path: str, body: bytes) -> float:
    started = time.perf_counter()
    connection.request("POST", path, body, {"Authorization": "Bearer benchmark"})
    response = connection.getresponse()
    reply = response.read()
    elapsed = time.perf_counter() - started
    assert response.status == 200 and b"error" not in reply.replace(b'"error"', b""), reply
    return elapsed * 1_000


def session(links: list, path: str, stream: bool, size: int, seed: int) -> Iterator[float]:
    """The milliseconds added to each request. The first has to record `size` bytes of history."""
    chance, key = random.Random(seed), "input" if path == "/v1/responses" else "messages"
    turns = [{"role": "user", "content": f"Review the code. ({path}, {stream}, {seed})"}]
    while size > 0:
        turns += (more := step(path, len(turns), file_text(chance), False)[1])
        size -= len(json.dumps(more))
    while True:
        body = json.dumps({"model": "gpt-5", "stream": stream, key: turns}).encode()
        Upstream.answer, more = step(path, len(turns), file_text(chance), stream)
        through, straight = (timed(link, path, body) for link in links)
        yield through - straight
        turns += more


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--sessions", type=int, default=500)
    parser.add_argument("--budget", default="32k")
    parser.add_argument("--route", action="append", choices=ROUTES)
    options = parser.parse_args()
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Upstream) as upstream,
        tempfile.TemporaryDirectory() as folder,
    ):
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        direct = f"127.0.0.1:{upstream.server_port}"
        flags = ["--upstream", f"http://{direct}", "--budget", options.budget]
        with (
            server_process(*flags, "--store", f"{folder}/store.db") as server,
            closing(http.client.HTTPConnection(urlsplit(server.url).netloc)) as through,
            closing(http.client.HTTPConnection(direct)) as straight,
        ):
            links, process = [through, straight], psutil.Process(server.pid)

            def row(label: str, groups: list[list[Iterator[float]]], steps: int) -> None:
                first, added, cpu = [], [], 0.0
                for group in groups:
                    first += map(next, group)
                    cpu -= sum(process.cpu_times()[:2])
                    added += map(next, group * steps)
                    cpu += sum(process.cpu_times()[:2])
                times = (statistics.median(added), statistics.quantiles(added, n=20)[-1])
                times += (statistics.median(first), cpu * 1_000 / len(added))
                cells = [label, *(f"{ms:.1f} ms" for ms in times)]
                print(f"| {' | '.join(cells)} | {process.memory_info().rss >> 20} MB |", flush=True)

            print("| Requests | Added, median | 95th percentile | First | CPU, mean | Memory |")
            print("|---|---|---|---|---|---|")
            for path in options.route or ROUTES:
                for stream in (False, True):
                    one = session(links, path, stream, LARGE, 1)
                    label = f"500 KB, {path}{', streamed' * stream}"
                    row(label, [[one]], options.steps)
            small = (session(links, "/v1/messages", True, SMALL, seed) for seed in count(2))
            for live in (1, options.sessions):
                # Each session's second request is timed, after the first of all that are live.
                groups = [list(islice(small, live)) for _ in range(max(1, options.steps // live))]
                row(f"20 KB, {live} live", groups, 1)
        upstream.shutdown()


if __name__ == "__main__":
    main()
