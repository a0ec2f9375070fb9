"""What the proxy adds to a request with 100,000 tokens of history.

    python -m benchmarks.proxy [--steps N] [--budget TOKENS]

A tool loop goes on from that history, a step a request, with folds as they come. Each request is
sent straight to an upstream that answers at once, and then through a `turnfold serve` process on
SQLite. The difference is the time added. The upstream is scripted, and the text is generated.
"""

import argparse
import http.client
import json
import random
import statistics
import tempfile
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.support import standin_replies
from tests.support.server import serving_process
from tests.support.standin import Call, Reply, Request
from tests.support.validators import count_text

HISTORY_TOKENS = 100_000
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


def measure(direct: str, proxied: str, path: str, stream: bool, steps: int) -> list[float]:
    """The milliseconds added to each request. The first has to record the whole history."""
    chance, key = random.Random(1), "input" if path == "/v1/responses" else "messages"
    turns, tokens = [{"role": "user", "content": f"Review the code. ({path}, {stream})"}], 0
    while tokens < HISTORY_TOKENS:
        output = file_text(chance)
        turns += step(path, len(turns), output, False)[1]
        tokens += count_text(output)
    added = []
    with (
        closing(http.client.HTTPConnection(direct)) as straight,
        closing(http.client.HTTPConnection(proxied)) as through,
    ):
        for _ in range(steps + 1):
            body = json.dumps({"model": "gpt-5", "stream": stream, key: turns}).encode()
            Upstream.answer, more = step(path, len(turns), file_text(chance), stream)
            added.append(timed(through, path, body) - timed(straight, path, body))
            turns += more
    return added


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--budget", default="32k")
    options = parser.parse_args()
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Upstream) as upstream,
        tempfile.TemporaryDirectory() as folder,
    ):
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        direct = f"127.0.0.1:{upstream.server_port}"
        flags = ["--upstream", f"http://{direct}", "--budget", options.budget]
        with serving_process(*flags, "--store", f"{folder}/store.db") as url:
            print("| Route | Streamed | Added, median | 95th percentile | Worst | First request |")
            print("|---|---|---|---|---|---|")
            for path in ROUTES:
                for stream in (False, True):
                    first, *rest = measure(
                        direct, urlsplit(url).netloc, path, stream, options.steps
                    )
                    high = statistics.quantiles(rest, n=20)[-1]
                    figures = (statistics.median(rest), high, max(rest), first)
                    cells = [path, "yes" if stream else "no", *(f"{ms:.1f} ms" for ms in figures)]
                    print(f"| {' | '.join(cells)} |")
        upstream.shutdown()


if __name__ == "__main__":
    main()
