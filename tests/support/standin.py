"""A strict stand-in for the providers, on a loopback socket. Its model is a script.

    def script(request):
        return "Done." if request.results else Call("read", {"path": "a.py"})

    with StandIn(script, window=4_000) as provider:
        provider.openai().chat.completions.create(model="gpt-5", messages=[...])
        assert not provider.refusals

A script is a function of the `Request`, or a list to play in order. It gives text, a `Call`, a
list of calls, a `Reply` or a `Failure`. Formats are those of `validators.CHECKS`.
"""

import contextlib
import json
import math
import re
import select
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import standin_replies
from tests.support.validators import (
    CHECKS,
    blocks,
    count_text,
    count_tokens,
    gemini_functions,
    require,
    response_items,
)

PLAIN_TEXT = "This is the scripted stand-in's reply."
FORMATS = {
    "/v1/chat/completions": "openai",
    "/v1/responses": "responses",
    "/v1/messages": "anthropic",
}
GEMINI = re.compile(r"/v1\w*/models/([^/:]+):(generateContent|streamGenerateContent)")
_WRITERS = {
    "gemini": standin_replies.gemini,
    "openai": standin_replies.chat,
    "responses": standin_replies.responses,
    "anthropic": standin_replies.anthropic,
}


@dataclass
class Call:
    name: str
    arguments: dict | str = field(default_factory=dict)
    id: str | None = None


@dataclass
class Reply:
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    thinking: str = ""
    truncated: bool = False  # stopped by the output limit
    extra: dict = field(default_factory=dict)  # unknown fields of the body
    headers: dict = field(default_factory=dict)
    cut_after: int | None = None  # drops the connection after so many events, or in mid-body
    end_after: int | None = None  # ends the stream politely, but early
    stall_after: int | None = None  # waits there for `provider.resume`, or for a hang-up
    last_event: dict | None = None  # sent after `end_after`, as an error in a stream is


@dataclass
class Failure:
    status: int = 500
    message: str = "The scripted stand-in failed."
    body: dict | bytes | None = None  # by default, `message` in the provider's shape
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    method: str
    path: str
    headers: dict  # with names in lower case
    raw: bytes
    body: dict
    format: str | None
    tokens: int = 0
    refusal: str | None = None
    hung_up: threading.Event = field(default_factory=threading.Event)

    @property
    def model(self):
        in_path = GEMINI.match(self.path)
        return in_path[1] if in_path else self.body.get("model", "scripted")

    @property
    def streams(self):
        return bool(self.body.get("stream")) or ":streamGenerateContent" in self.path

    @property
    def turns(self):
        return self.body.get("messages") or self.body.get("contents") or response_items(self.body)

    @property
    def tools(self):
        """The names of the tools on offer."""
        if self.format == "gemini":
            return [each["name"] for each in gemini_functions(self.body)]
        return [tool.get("function", tool).get("name") for tool in self.body.get("tools") or []]

    @property
    def text(self):
        """All that the model can read, but for tool schemas."""
        system = self.body.get("system") or self.body.get("instructions")
        return "\n".join(_strings([system, self.body.get("systemInstruction"), self.turns]))

    @property
    def results(self):
        """The text of each tool result, oldest first."""
        parts = [p for turn in self.turns for p in (turn, *blocks(turn.get("content") or []))]
        kinds = ("tool", "tool_result", "function_call_output")
        answers = [part for part in parts if (part.get("role") or part.get("type")) in kinds]
        answers += [p for t in self.turns for p in t.get("parts", []) if "functionResponse" in p]
        return ["\n".join(_strings(part)) for part in answers]


class StandIn:
    """`scale` makes its tokenizer count more than o200k. `window` limits the input."""

    def __init__(self, script=None, *, window=None, scale=1.0):
        self.script, self.window, self.scale = script, window, scale
        self.requests = []
        self.stalled, self.resume = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._played = self._replies = 0
        self._followers, self._reasoned = {}, {}
        self._clients, self._sockets = [], set()

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.request_queue_size, self._server.provider = 128, self
        self._server.server_bind()
        self._server.server_activate()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.openai_url, self.anthropic_url = f"{self.url}/v1", self.url
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.resume.set()
        for client in self._clients:
            client.close()
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._sockets):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @property
    def refusals(self):
        """Why each request was refused that broke a rule or the window."""
        return [request.refusal for request in self.requests if request.refusal]

    @property
    def environ(self):
        """The variables that point the SDKs here."""
        return {
            "OPENAI_BASE_URL": self.openai_url,
            "ANTHROPIC_BASE_URL": self.anthropic_url,
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "GEMINI_API_KEY": "scripted",
            "OPENAI_API_KEY": "scripted",
            "ANTHROPIC_API_KEY": "scripted",
        }

    def openai(self):
        from openai import OpenAI

        self._clients.append(OpenAI(base_url=self.openai_url, api_key="scripted", max_retries=0))
        return self._clients[-1]

    def anthropic(self):
        from anthropic import Anthropic

        self._clients.append(Anthropic(base_url=self.url, api_key="scripted", max_retries=0))
        return self._clients[-1]

    def gemini(self):
        from google import genai

        self._clients.append(genai.Client(api_key="scripted", http_options={"base_url": self.url}))
        return self._clients[-1]

    def _answer(self, request):
        try:
            self._check(request)
        except AssertionError as broken:
            request.refusal = str(broken)
            return Failure(400, request.refusal)
        request.tokens = math.ceil(count_tokens(request.body) * self.scale)
        if self.window and request.tokens > self.window:
            request.refusal = f"Too long: {request.tokens} > {self.window}"
            return Failure(400, body=too_long(request.format, request.tokens, self.window))
        if callable(self.script):
            answer = self.script(request)
        else:
            with self._lock:
                at, self._played = self._played, self._played + 1
            answer = self.script[at] if at < len(self.script or []) else PLAIN_TEXT
        if isinstance(answer, Call | list):
            return Reply(calls=answer if isinstance(answer, list) else [answer])
        return Reply(answer) if isinstance(answer, str) else answer

    def _check(self, request):
        body = request.body
        if body.get("previous_response_id") or body.get("conversation"):
            return  # the rest of the history is the provider's own
        CHECKS[request.format](body)
        if request.format == "anthropic":
            require(body.get("max_tokens"), "max_tokens is required")
            standin_replies.check_bound_thinking(body)
        elif request.format == "openai":
            require(body.get("stream") or not body.get("stream_options"), "Only for a stream")
            for turn in request.turns:
                thought = self._reasoned.get((turn.get("tool_calls") or [{}])[0].get("id"))
                kept = thought in (None, turn.get("reasoning_content"))
                require(kept, "reasoning_content goes back on a turn with calls", turn)
        elif request.format == "gemini":
            standin_replies.check_signatures(body)
        else:
            ids = [item.get("id") for item in request.turns]
            leaders = {after: before for before, after in self._followers.items()}
            for before, after in zip([None, *ids], [*ids, None], strict=True):
                paired = self._followers.get(before, after) == after
                require(paired, "Reasoning needs the item that followed it", before)
                require(leaders.get(after, before) == before, "An item needs its reasoning", after)

    def _write(self, reply, request):
        said = [reply.text, reply.thinking, *(f"{c.name}{c.arguments}" for c in reply.calls)]
        with self._lock:
            self._replies += 1
            spent = sum(map(count_text, said))
            body, events = _WRITERS[request.format](reply, request, self._replies, spent)
            if reply.thinking and request.format == "responses":
                self._followers = self._followers | {
                    body["output"][0]["id"]: body["output"][1]["id"]
                }
            elif reply.thinking and reply.calls and request.format == "openai":
                self._reasoned[body["choices"][0]["message"]["tool_calls"][0]["id"]] = (
                    reply.thinking
                )
        return body, events


def error_body(format, message, kind="invalid_request_error", code=None):
    if format == "gemini":
        return {"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}
    if format == "anthropic":
        return {"type": "error", "error": {"type": kind, "message": message}}
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def too_long(format, tokens, window):
    message = {
        "openai": f"This model's maximum context length is {window} tokens. However, your "
        f"messages resulted in {tokens} tokens. Please reduce the length of the messages.",
        "responses": "Your input exceeds the context window of this model. Please adjust your "
        "input and try again.",
        "anthropic": f"prompt is too long: {tokens} tokens > {window} maximum",
        "gemini": f"The input token count ({tokens}) exceeds the maximum number of tokens "
        f"allowed ({window}).",
    }[format]
    return error_body(format, message, code="context_length_exceeded")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.provider = self.server.provider
        self.provider._sockets.add(self.connection)
        with contextlib.suppress(ConnectionError):
            super().handle()
        self.provider._sockets.discard(self.connection)

    def log_message(self, *_):
        pass

    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("content-length") or 0))
        path = self.path.partition("?")[0]
        format = "gemini" if GEMINI.fullmatch(path) else FORMATS.get(path)
        format = format if self.command == "POST" else None
        try:
            body = json.loads(raw)
        except (ValueError, RecursionError):
            body = None
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = body if isinstance(body, dict) else {}
        request = Request(self.command, self.path, headers, raw, body, format)
        self.provider.requests.append(request)
        if path == "/v1/models":
            model = {"id": "scripted", "object": "model", "created": 1, "owned_by": "tests"}
            return self._send(200, {"object": "list", "data": [model]})
        if path == "/v1/messages/count_tokens":
            return self._send(200, {"input_tokens": count_tokens(body)})
        answer = self.provider._answer(request) if format else Failure(404, f"No route {path}")
        if isinstance(answer, Failure):
            kind = "invalid_request_error" if answer.status < 500 else "api_error"
            shaped = error_body(format, answer.message, kind)
            return self._send(answer.status, answer.body or shaped, answer.headers)
        whole, events = self.provider._write(answer, request)
        if request.streams:
            return self._stream(answer, events, request)
        if answer.stall_after is not None and not self._stall(request):
            return None
        return self._send(200, whole, answer.headers, cut=answer.cut_after is not None)

    do_GET = do_PUT = do_PATCH = do_DELETE = do_POST

    def _send(self, status, body, headers=None, cut=False):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        sized = {"content-type": "application/json", "content-length": len(data)}
        self._begin(status, {**sized, **(headers or {})})
        self.wfile.write(data[: len(data) // 2] if cut else data)
        self.close_connection |= cut

    def _stream(self, reply, events, request):
        chunked = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        self._begin(200, {**chunked, **reply.headers})
        events = [*events[: reply.end_after], *filter(None, [reply.last_event])]
        for at, event in enumerate(events):
            if at == reply.cut_after or (at == reply.stall_after and not self._stall(request)):
                self.close_connection = True
                return
            is_named = request.format not in ("openai", "gemini") and event != "[DONE]"
            name = f"event: {event['type']}\n" if is_named else ""
            data = f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _stall(self, request):
        """Waits to be resumed, and returns whether the client is still there."""
        self.provider.stalled.set()
        while not self.provider.resume.wait(0.02):
            if select.select([self.connection], [], [], 0)[0]:
                request.hung_up.set()
                self.close_connection = True
                return False
        return True


def _strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        if isinstance(value.get("input"), dict):
            yield json.dumps(value["input"], ensure_ascii=False)
        if "functionCall" in value:
            yield json.dumps(value["functionCall"].get("args"), ensure_ascii=False)
        if "functionResponse" in value:
            yield from _strings(list(value["functionResponse"]["response"].values()))
        for key in ("content", "parts", "text", "output", "tool_calls", "function", "arguments"):
            yield from _strings(value.get(key))
