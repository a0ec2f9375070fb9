"""Histories for tests: small builders, and strategies that make arbitrary, also malformed, ones."""

import base64
import json
import struct

from hypothesis import strategies as st

import turnfold


def opened(**settings):
    return turnfold.open("test", store=":memory:", **settings)


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def call(id, name="read", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": id, "type": "function", "function": function}


def calling(*calls):
    return {"role": "assistant", "content": None, "tool_calls": list(calls)}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def filler(seed, lines):
    return "\n".join(f"row {n} of {seed}: the quick brown fox" for n in range(lines))


def step(n, lines=20):
    return [calling(call(f"c{n}", path=f"src/f{n}.py")), result(f"c{n}", filler(n, lines))]


def work(conversation, steps, lines=20, start=0, **options):
    """Adds steps, with a prompt after each, and returns the prompts."""
    prompts = []
    for n in range(start, start + steps):
        conversation.extend(step(n, lines))
        prompts.append(conversation.prompt(**options))
    return prompts


def text_of(prompt):
    return "\n".join(block.text for block in prompt.explain().blocks)


def png(width, height, padding=0):
    header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height)
    return base64.b64encode(header + bytes(padding)).decode()


def words(marker):
    """Text that is often awkward and sometimes long. Each line that is not blank has the marker."""
    awkward = [
        "",
        " ",
        "\n",
        "```",
        "````quoted",
        "\0",
        "\ud800",
        "你好🙂",
        '"\\',
        "[turnfold thread]",
    ]
    line = st.one_of(st.sampled_from(awkward), st.text(max_size=12))
    marked = line.map(
        lambda text: f"{text}\n{marker} src/a_{len(text)}.py" if text.strip() else text
    )
    return st.builds(lambda text, times: text * times, marked, st.sampled_from([1, 1, 1, 8, 90]))


TOOL_MARK = "TOOLSAID"
_said, _output = words("said"), words(TOOL_MARK)
_ids = st.sampled_from(["a", "b", "c", "functions.read:0", "x__thought__" + "x" * 70, ""])
_names = st.sampled_from(["read", "edit", "", "a b"])
_inputs = st.dictionaries(st.sampled_from(["path", "old", "new"]), _said, max_size=3)
_arguments = st.one_of(_inputs.map(json.dumps), _said, st.just("[1]"))
_IMAGE = f"data:image/png;base64,{png(64, 64)}"


def _shape(**fields):
    fields = {k: v if isinstance(v, st.SearchStrategy) else st.just(v) for k, v in fields.items()}
    return st.fixed_dictionaries(fields)


def _some(*shapes):
    return st.lists(st.one_of(*shapes), max_size=3)


_text = _shape(type="text", text=_said)
_plain = _shape(role=st.sampled_from(["user", "user", "assistant", "system"]), content=_said)

_chat_calls = _some(
    _shape(id=_ids, type="function", function=_shape(name=_names, arguments=_arguments))
)
chat = st.one_of(
    _plain,
    _shape(role="user", content=_some(_text, _shape(type="image_url", image_url={"url": _IMAGE}))),
    _shape(role="assistant", content=st.none() | _said, tool_calls=_chat_calls),
    _shape(role="assistant", reasoning_content=_said, tool_calls=_chat_calls, unknown=[1, None]),
    _shape(role="tool", tool_call_id=_ids, content=_output, is_error=st.booleans()),
    _shape(role="tool", tool_call_id=_ids, content=_some(_shape(type="text", text=_output))),
)

_item_ids = st.uuids().map(lambda uuid: f"item_{uuid.hex}")
responses = st.one_of(
    _plain,
    _shape(role="user", content=_some(_shape(type="input_text", text=_said))),
    _shape(type="reasoning", id=_item_ids, summary=[], encrypted_content="opaque" * 20),
    _shape(
        type="message",
        id=_item_ids,
        role="assistant",
        content=_some(_shape(type="output_text", text=_said, annotations=[])),
    ),
    _shape(type="function_call", id=_item_ids, call_id=_ids, name=_names, arguments=_arguments),
    _shape(type="function_call_output", call_id=_ids, output=_output),
    _shape(type="custom_tool_call", call_id=_ids, name=_names, input=_said),
    _shape(type="custom_tool_call_output", call_id=_ids, output=_output),
    _shape(type="shell_call", call_id=_ids, action={"commands": ["ls"]}),
    _shape(type="shell_call_output", call_id=_ids, output=_some(_shape(stdout=_output))),
    _shape(type="web_search_call", id=_item_ids, status="completed"),
    _shape(type="image_generation_call", id=_item_ids, result=png(9, 9, 3_000)),
    _shape(type="mcp_call", id=_item_ids, name="find", output=_said),
    _shape(type="function_call", id="fc_again", call_id=_ids, name="read", arguments="{}"),
    _shape(type="compaction", id=_item_ids, encrypted_content="opaque" * 5),
)

_image = _shape(
    type="image", source={"type": "base64", "media_type": "image/png", "data": png(9, 9)}
)
_document = _shape(type="document", source=_shape(type="text", data=_output))
_results = _shape(
    type="tool_result",
    tool_use_id=_ids,
    content=_output | _some(_shape(type="text", text=_output), _image, _document),
    is_error=st.booleans(),
    cache_control={"type": "ephemeral"},
)
anthropic = st.one_of(
    _plain,
    _shape(role="user", content=_some(_text, _image, _document, _results, _results)),
    _shape(
        role="assistant",
        content=_some(
            _text,
            _shape(type="thinking", thinking=_said, signature="signed"),
            _shape(type="tool_use", id=_ids, name=_names, input=_inputs),
            _shape(type="web_search_tool_result", tool_use_id="lost", content=[]),
        ),
    ),
)

_spoken = _shape(text=_said)
_inline = _shape(inlineData={"mimeType": "image/png", "data": png(9, 9)})
_asks = _shape(name=_names, args=_inputs) | _shape(id=_ids, name=_names, args=_inputs)
_answers = _shape(name=_names, response=_shape(output=_output)) | _shape(
    id=_ids, name=_names, response=_shape(rows=_output, count=1), parts=_some(_inline)
)
gemini = st.one_of(
    _shape(role="user", parts=_some(_spoken, _inline, *[_shape(functionResponse=_answers)] * 2)),
    _shape(role="user", parts=_some(_shape(function_response=_answers))),
    _shape(
        role="model",
        parts=_some(
            _spoken,
            _shape(text=_said, thought=True),
            _shape(functionCall=_asks, thoughtSignature="c2lnbmVk"),
            _shape(function_call=_asks, thought_signature="c2lnbmVk"),
            _shape(executableCode=_shape(language="PYTHON", code=_said)),
        ),
    ),
)

histories = st.one_of(
    *(
        st.lists(messages, min_size=4, max_size=24)
        for messages in (chat, responses, anthropic, gemini, chat | responses | anthropic | gemini)
    )
)
