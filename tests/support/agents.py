"""An ordinary agent on each real SDK, which keeps its own list and knows nothing of turnfold."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import anthropic
import openai
import pytest

import turnfold
from tests.support.server import client_for, serving
from tests.support.standin import StandIn
from turnfold.server.app import create_app

FORMATS = ["openai", "responses", "anthropic"]
PATHS = {"openai": "chat/completions", "responses": "responses", "anthropic": "messages"}
API_ERRORS = (openai.APIError, anthropic.APIError)
every_format = pytest.mark.parametrize("format", FORMATS)
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = {
    "openai": [{"type": "function", "function": {"name": "read", "parameters": _SCHEMA}}],
    "responses": [{"type": "function", "name": "read", "parameters": _SCHEMA, "strict": False}],
    "anthropic": [{"name": "read", "input_schema": _SCHEMA}],
}


@dataclass
class Heard:
    text: str
    calls: list  # of (id, name, arguments)
    tokens: tuple  # in and out
    response: object


class Agent:
    def __init__(
        self,
        http,
        format,
        *,
        stream=False,
        key="sk-one",
        name=None,
        system="Be exact.",
        headers=None,
    ):
        self.format, self.stream, self.system = format, stream, system
        self.turns, self.tools, self.headers = [], TOOLS[format], {}
        url = str(http.base_url).rstrip("/")
        named = ({"X-Turnfold-Conversation": name} if name else {}) | (headers or {})
        options = {"api_key": key, "max_retries": 0, "http_client": http, "default_headers": named}
        if format == "anthropic":
            self.client = anthropic.Anthropic(base_url=url, **options)
        else:
            self.client = openai.OpenAI(base_url=f"{url}/v1", **options)
        self._http = http

    def say(self, text, **options):
        self.turns.append({"role": "user", "content": text})
        return self.ask(**options)

    def answer(self, calls, output):
        """Adds `output(arguments)` as the result of each call."""
        results = [(id, output(arguments)) for id, _, arguments in calls]
        if self.format == "openai":
            self.turns += [{"role": "tool", "tool_call_id": i, "content": r} for i, r in results]
        elif self.format == "responses":
            kind = "function_call_output"
            self.turns += [{"type": kind, "call_id": i, "output": r} for i, r in results]
        else:
            blocks = [{"type": "tool_result", "tool_use_id": i, "content": r} for i, r in results]
            self.turns.append({"role": "user", "content": blocks})

    def work(self, task, output):
        heard = self.say(task)
        while heard.calls:
            self.answer(heard.calls, output)
            heard = self.ask()
        return heard

    def ask(self, **options):
        """Sends the list, and adds the reply to it."""

        def note(response):
            self.headers = response.headers

        self._http.event_hooks = {"response": [note]}
        tools = {"tools": self.tools} if self.tools else {}
        return getattr(self, f"_{self.format}")({"model": "gpt-5", **tools, **options})

    def _openai(self, options):
        api = self.client.chat.completions
        rules = [{"role": "system", "content": self.system}] * bool(self.system)
        options["messages"] = rules + self.turns
        if self.stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            usage = {"include_usage": True}
            for chunk in api.create(**options, stream=True, stream_options=usage):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = api.create(**options)
        message = reply.choices[0].message
        self.turns.append(message.model_dump(exclude_none=True))
        calls = [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or []]
        tokens = reply.usage.prompt_tokens, reply.usage.completion_tokens
        return Heard(message.content or "", _parsed(calls), tokens, reply)

    def _responses(self, options):
        options |= {"input": self.turns} | ({"instructions": self.system} if self.system else {})
        if self.stream:
            with self.client.responses.stream(**options) as stream:
                events = list(stream)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            reply = events[-1].response
            done = [e for e in events if e.type == "response.output_item.done"]
            assert [(e.output_index, e.item.id) for e in done] == [
                (at, item.id) for at, item in enumerate(reply.output)
            ]
        else:
            reply = self.client.responses.create(**options)
        self.turns += [item.model_dump(exclude_none=True, warnings=False) for item in reply.output]
        calls = [
            (i.call_id, i.name, i.arguments) for i in reply.output if i.type == "function_call"
        ]
        tokens = reply.usage.input_tokens, reply.usage.output_tokens
        return Heard(reply.output_text, _parsed(calls), tokens, reply)

    def _anthropic(self, options):
        options = {"max_tokens": 500, "messages": self.turns} | options
        options |= {"system": self.system} if self.system else {}
        if self.stream:
            with self.client.messages.stream(**options) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.client.messages.create(**options)
        blocks = [block.model_dump(exclude_none=True) for block in reply.content]
        self.turns.append({"role": "assistant", "content": blocks})
        calls = [(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"]
        usage = reply.usage
        tokens = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
        return Heard("".join(block.get("text", "") for block in blocks), calls, tokens, reply)


def _parsed(calls):
    return [(id, name, json.loads(arguments)) for id, name, arguments in calls]


class Proxied:
    """A real proxy in front of a stand-in."""

    def __init__(self, stack, store, script, options):
        limits = {"window": options.pop("upstream_window", None)}
        self.provider = stack.enter_context(StandIn(script, **limits))
        if options.pop("upstream_bare", False):
            options["upstream"] = self.provider.url
        self.store, self._stack, self._options = store, stack, options
        self.restart()

    def restart(self):
        """Starts another server on the same store, which has none of the first one's memory."""
        options = {"upstream": self.provider.openai_url} | self._options
        self.url = self._stack.enter_context(serving(create_app(self.store, **options)))
        self.http = self.client()

    def client(self):
        return self._stack.enter_context(client_for(self.url))

    def agent(self, format="openai", **options):
        return Agent(self.client(), format, **options)

    def post(self, format, turns, *, headers=None, **fields):
        return self.http.send(self.request(format, turns, headers=headers, **fields))

    def request(self, format, turns, *, headers=None, **fields):
        body = {"model": "gpt-5", "input" if format == "responses" else "messages": turns}
        body |= {"max_tokens": 500} if format == "anthropic" else {}
        data = json.dumps(body | fields)
        return self.http.build_request(
            "POST", f"/v1/{PATHS[format]}", content=data, headers=headers
        )

    @property
    def sent(self):
        """The newest request that reached the provider."""
        return self.provider.requests[-1]

    def histories(self):
        """What was said in each stored conversation, after its system prompt."""
        names = turnfold.conversations(self.store)
        stored = (turnfold.open(name, store=self.store).messages for name in names)
        return sorted([m.text for m in messages if m.role != "system"] for messages in stored)


@pytest.fixture(scope="module")
def closing():
    """A server takes a fifth of a second to stop, which the next test need not wait for."""
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def proxied(tmp_path, closing, caplog):
    """`proxied(script, upstream_window=, upstream_bare=, **options of create_app)` starts one."""
    with ExitStack() as stack:

        def start(script=None, store=str(tmp_path / "proxy.db"), **options):
            return Proxied(stack, store, script, options)

        yield start
        closing.submit(stack.pop_all().close)
    # The proxy forwards a request when it meets a bug, so that only its log tells of one.
    assert not [line for line in caplog.get_records("call") if "trace=" in line.getMessage()]
