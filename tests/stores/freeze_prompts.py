"""Writes a store of many kinds of prompt, once, with the content of each as it was sent.

python -m tests.stores.freeze_prompts
"""

import hashlib
import json
import tempfile
from pathlib import Path

import turnfold
from tests.support.histories import assistant, call, calling, filler, png, result, user
from turnfold.conversation.prompt import messages_of
from turnfold.messages import Media, Opaque, Reasoning, ToolCall, ToolResult
from turnfold.store import schema, upkeep
from turnfold.store.database import connect

FOLDER = Path(__file__).with_name("prompts")
TOOLS = [{"name": "read", "description": "Read a file.", "input_schema": {"type": "object"}}]
PNG = png(200, 100)
URL = f"data:image/png;base64,{PNG}"


def anthropic_steps(n):
    def use(id, **input):
        return {"type": "tool_use", "id": id, "name": "read", "input": input}

    def answer(id, content, **fields):
        return {"type": "tool_result", "tool_use_id": id, "content": content, **fields}

    def text(words):
        return {"type": "text", "text": words}

    thought = {"type": "thinking", "thinking": f"Thought {n}.", "signature": f"signed{n}"}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Café."}}
    search = {"type": "server_tool_use", "id": f"srv{n}", "name": "web_search", "input": {"q": n}}
    page = {"type": "web_search_result", "url": "https://example.com", "title": filler(n, 3)}
    found = {"type": "web_search_tool_result", "tool_use_id": f"srv{n}", "content": [page]}
    yield [
        assistant([thought, text("Both."), use(f"a{n}", path="a.py"), use(f"b{n}", path="b.py")]),
        user([answer(f"b{n}", "No such file", is_error=True), answer(f"a{n}", filler(n, 20))]),
    ]
    yield [
        assistant([{"type": "redacted_thinking", "data": "hidden"}, use(f"c{n}", path="c.png")]),
        user([answer(f"c{n}", [text(filler(n, 400)), image]), text("Look closely."), notes]),
    ]
    yield [assistant([thought, search, found, text("Found it.")]), user([image, text("And this?")])]
    yield [
        assistant([use(f"d{n}", path="d.png")]),
        user([answer(f"d{n}", [image, text(filler(n, 400))])]),
    ]


def responses_steps(n):
    def thought(id):
        summary = [{"type": "summary_text", "text": f"Thought {id}."}]
        return {"type": "reasoning", "id": f"rs_{id}", "summary": summary, "encrypted_content": "x"}

    def asks(id, **arguments):
        fields = {"call_id": id, "name": "read", "arguments": json.dumps(arguments)}
        return {"type": "function_call", "id": f"fc_{id}", **fields}

    def answer(id, output, kind="function_call"):
        return {"type": f"{kind}_output", "call_id": id, "output": output}

    image = {"type": "input_image", "image_url": URL, "detail": "low"}
    said = [{"type": "output_text", "text": "Found it.", "annotations": []}]
    yield [
        *(thought(f"a{n}"), asks(f"a{n}", path="a.py"), asks(f"b{n}", path="b.py")),
        *(answer(f"a{n}", filler(n, 20)), answer(f"b{n}", [image])),
    ]
    yield [thought(f"c{n}"), asks(f"c{n}", text=filler(n, 300)), answer(f"c{n}", filler(n, 400))]
    yield [
        thought(f"d{n}"),
        {"type": "web_search_call", "id": f"ws_{n}", "status": "completed"},
        {"type": "message", "id": f"msg_{n}", "role": "assistant", "content": said},
        user([{"type": "input_text", "text": "And this?"}, image]),
    ]
    yield [
        {"type": "custom_tool_call", "call_id": f"e{n}", "name": "patch", "input": "+ a line"},
        {"type": "shell_call", "call_id": f"f{n}", "action": {"commands": ["ls"]}},
        answer(f"e{n}", "Done.", "custom_tool_call"),
        answer(f"f{n}", [{"stdout": "a.py"}], "shell_call"),
    ]
    yield [
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
        {"type": "tool_search_call", "id": f"ts_{n}", "arguments": {"q": "deploy"}},
        {"type": "tool_search_output", "id": f"tso_{n}", "tools": []},
        {"type": "compaction", "id": f"cmp_{n}", "encrypted_content": "opaque"},
        user("Go on."),
    ]


def chat_steps(n):
    signed = {"type": "reasoning.text", "format": "anthropic-claude-v1", "text": "Hm.", "index": 0}
    both = calling(call(f"a{n}", path="a.py"), call("functions.read:0", path="b.py"))
    yield [
        both | {"reasoning_content": f"Thought {n}."},
        result("functions.read:0", filler(n, 20)),
        result(f"a{n}", [{"type": "text", "text": "Empty."}]),
    ]
    yield [
        calling(call(f"c{n}", path="c.py")) | {"reasoning_details": [signed | {"signature": "s"}]},
        result(f"c{n}", filler(n, 400)),
    ]
    yield [calling(call(f"lost{n}")), result("stray", "Nobody asked."), user("Are you there?")]
    yield [assistant("Yes.") | {"reasoning": "Easy."}]
    yield [
        {"role": "system", "content": f"Be brief, {n}."},
        user([{"type": "text", "text": "And this?"}, {"type": "image_url", "image_url": URL}]),
    ]


def ollama_steps(n):
    calls = [{"function": {"name": "read", "arguments": {"path": path}}} for path in "ab"]
    yield [
        {"role": "assistant", "content": "", "thinking": f"Thought {n}.", "tool_calls": calls},
        {"role": "tool", "tool_name": "read", "content": filler(n, 20)},
        {"role": "tool", "tool_name": "read", "content": filler(n, 400)},
    ]
    yield [assistant("Read."), {"role": "user", "content": "And this?", "images": [PNG]}]


HISTORIES = {
    "anthropic": [anthropic_steps],
    "responses": [responses_steps],
    "chat": [chat_steps],
    "ollama": [ollama_steps],
    "mixed": [chat_steps, anthropic_steps, responses_steps],
}


def fill(store):
    """Returns the prompts as they were built, by conversation and context."""
    built = {}

    def play(place, context, kinds, n):
        for steps in kinds:
            for step in steps(n):
                context.extend(step)
                built.setdefault(place, []).append(context.prompt(TOOLS))

    for name, kinds in HISTORIES.items():
        c = turnfold.open(name, store=store, system="Rules.", budget=3_000)
        c.user("Find the fault in a.py.")
        play(f"{name}/main", c, kinds, 0)
        c.pin("Never push to main.")
        branch = c.contexts.get_context("branch", branch_from="main")
        play(f"{name}/branch", branch, kinds[:1], 1)
        play(f"{name}/main", c, kinds[:1], 2)
        c.rewind(len(c.messages) - 2)
        play(f"{name}/main", c, kinds[-1:], 3)
    return built


def content(prompt):
    """What a prompt is promised by: its messages, how each was cut, and turnfold's own text."""

    def described(part):
        if isinstance(part, ToolResult):
            return ["result", part.call_id, part.is_error, *map(described, part.content)]
        if isinstance(part, ToolCall):
            return ["call", part.id, part.name, part.arguments]
        if isinstance(part, Opaque):
            return ["opaque", part.raw]
        return ["media", part.url] if isinstance(part, Media) else [type(part).__name__, part.text]

    def told(message):
        parts = (p for p in message.parts if not isinstance(p, Reasoning) or p.text)
        return f"{message.ref or 'own'}:{digest(list(map(described, parts)))}"

    return " ".join(map(told, messages_of(prompt)))


def requests(prompt):
    return digest([prompt.to_openai(), prompt.to_responses(), prompt.to_anthropic()])


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        built = fill(live := Path(folder, "store.db"))
        upkeep.back_up(connect(live), copy := Path(folder, "copy.db"))
        with (FOLDER / f"{schema.FORMAT}.db").open("xb") as frozen:
            frozen.write(copy.read_bytes())
        for suffix, read in ((".json", content), (".requests.json", requests)):
            expected = {place: list(map(read, prompts)) for place, prompts in built.items()}
            (FOLDER / f"{schema.FORMAT}{suffix}").write_text(json.dumps(expected, indent=1) + "\n")
