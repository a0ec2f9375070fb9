"""What providers demand beyond the common half of their APIs, and that it holds through folds."""

import gc
import json
import tracemalloc

import pytest

import turnfold
from tests.support.histories import (
    assistant,
    call,
    calling,
    filler,
    opened,
    png,
    result,
    user,
    work,
)
from tests.support.validators import CHECKS


def use(id, **fields):
    return {"type": "tool_use", "id": id, "name": "read", "input": {"id": id}, **fields}


def answer(id, content, **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **fields}


def started(**settings):
    conversation = opened(**{"budget": 3_000, **settings})
    conversation.user("The task.")
    conversation.prompt()
    return conversation


def valid(prompt, format):
    """The request for one provider, once it has been found valid for all."""
    for name, check in CHECKS.items():
        if name != format or '"async"' not in json.dumps(prompt.request(name)):
            check(prompt.request(name))
    return prompt.request(format, cache=None)


def until_folded(conversation, step, tools=None):
    for n in range(60):
        conversation.extend(step(n))
        if (prompt := conversation.prompt(tools)).fold_reason and n:
            return prompt
    raise AssertionError("It never folded.")


def test_a_system_turn_is_a_notice_unless_its_format_is_known_and_its_model_takes_it():
    history = [user("Go."), assistant("Ok."), user("More."), {"role": "system", "content": "Hush."}]

    def last_role(target, model=None, **given):
        conversation = opened(model=model)
        conversation.extend(history, **given)
        request = valid(conversation.prompt(), target)
        assert "Hush." in json.dumps(request)
        return request["messages"][-1]["role"]

    assert last_role("openai", format="openai") == "system"
    assert last_role("anthropic", format="anthropic") == "system"
    assert last_role("anthropic", format="openai") == "user"
    assert last_role("openai") == last_role("openai", "qwen3", format="openai") == "user"


def test_a_notice_goes_ahead_of_anthropics_system_turn():
    conversation = started()
    conversation.append({"role": "system", "content": "In French.", "clear_at": "never"})
    conversation.pin("Never push.")
    first, last = valid(conversation.prompt(), "anthropic")["messages"]
    assert "Never push." in json.dumps(first)
    assert last["clear_at"] == "never"


def test_a_change_to_the_tools_that_an_item_carries_is_a_change_of_system_prompt():
    conversation = opened()
    for name in ("read", "write"):
        tools = [{"type": "function", "name": name}]
        item = {"type": "additional_tools", "role": "developer", "tools": tools}
        conversation.sync([item, user("Go.")])
        assert valid(conversation.prompt(), "responses")["input"][0] == item


@pytest.mark.parametrize("id", ["functions.read:0", "a__thought__" + "A+/" * 30])
def test_an_id_with_meaning_is_mapped_only_for_another_provider(id):
    conversation = started()
    conversation.extend([calling(call(id)), result(id, "Read.")])
    prompt = conversation.prompt()
    assert [format for format in CHECKS if id in json.dumps(valid(prompt, format))] == ["openai"]


DEFERRED = [
    {"name": f"t{n}", "description": filler(n, 30), "defer_loading": True, "input_schema": {}}
    for n in range(50)
]
LOADING = [
    assistant([use("find")]),
    user([answer("find", [{"type": "tool_reference", "tool_name": "t7"}])]),
]


def test_a_deferred_tool_takes_room_and_crosses_formats_only_once_it_is_loaded():
    conversation = started()
    before = conversation.prompt(DEFERRED)
    conversation.extend(LOADING)
    conversation.pin("Never push.")
    after = conversation.prompt(DEFERRED)
    assert before.tokens < 50
    assert 350 < after.tokens < 600
    assert "tools" not in before.to_openai()
    assert [tool["function"]["name"] for tool in after.to_openai()["tools"]] == ["t7"]
    assert after.to_anthropic(cache=None)["tools"] == DEFERRED
    CHECKS["anthropic"]({"messages": after.to_anthropic()["messages"]})


def test_a_result_repeats_its_calls_toolset():
    conversation = started()
    conversation.append(assistant([use("a", toolset_name="computer")]))
    conversation.dispatch("a", lambda *_: "Done.")
    (block,) = valid(conversation.prompt(), "anthropic")["messages"][-1]["content"]
    assert block["toolset_name"] == "computer"


def test_an_asynchronous_calls_output_is_sent_where_it_came_and_is_valid_elsewhere():
    conversation = started()
    asks = {"type": "function_call", "call_id": "a", "name": "build", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "a", "output": "Built."}
    conversation.extend([asks | {"async": True}, user("Meanwhile, hello.")])
    conversation.prompt()
    conversation.extend([assistant("Hello."), output])
    items = valid(conversation.prompt(), "responses")["input"]
    assert [item for item in items if "output" in item] == [output] == items[-1:]
    assert "Built." in conversation.prompt().to_openai()["messages"][-1]["content"]


def test_a_paused_turn_ends_the_prompt_unless_the_user_has_spoken_since():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    conversation = started()
    conversation.append(assistant([search]) | {"type": "message", "stop_reason": "pause_turn"})
    assert valid(conversation.prompt(), "anthropic")["messages"][-1] == assistant([search])
    conversation.user("Never mind.")
    assert "server_tool_use" not in json.dumps(valid(conversation.prompt(), "anthropic"))


TOOL = {"type": "function", "name": "deploy", "defer_loading": True}
SETTING_UP = {
    "responses": [
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
        {"type": "additional_tools", "role": "developer", "tools": [TOOL]},
        {"type": "agent_message", "author": "a", "recipient": "b", "content": []},
        {"type": "tool_search_call", "id": "ts", "arguments": {}},
        {"type": "tool_search_output", "id": "tso", "tools": [TOOL]},
        {"type": "function_call", "call_id": "big", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "big", "output": filler("big", 150)},
    ],
    "anthropic": [
        assistant([use("find"), use("big")]),
        user([*LOADING[1]["content"], answer("big", filler("big", 150))]),
        {"role": "system", "output_config": {"effort": "low"}},
        {"role": "system", "content": [{"type": "tool_removal", "tool": {"name": "rm"}}]},
    ],
}


@pytest.mark.parametrize("format", SETTING_UP)
def test_what_sets_up_the_work_outlasts_every_fold_without_the_work_beside_it(format):
    conversation = started()
    conversation.extend([assistant("Ready."), user("Go."), *SETTING_UP[format]], format=format)
    prompts = work(conversation, 25)
    assert sum(bool(prompt.fold_reason) for prompt in prompts) > 2
    for prompt in prompts:
        sent = json.dumps(valid(prompt, format))
        if format == "responses":
            assert all(json.dumps(item) in sent for item in SETTING_UP[format][:5])
        else:
            assert all(kind in sent for kind in ('"tool_reference"', '"effort"', '"tool_removal"'))
    assert "row 99 of big" not in sent


def called_by_code(format, n):
    if format == "anthropic":
        code = {"type": "server_tool_use", "id": "code", "name": "code_execution", "input": {}}
        asks = use(f"c{n}", caller={"type": "code_execution_20260120", "tool_id": "code"})
        return [assistant([asks] if n else [code, asks]), user([answer(f"c{n}", filler(n, 30))])]
    code = {"type": "program", "id": "p", "call_id": "code", "code": "read()", "fingerprint": "f"}
    both = {"call_id": f"c{n}", "caller": {"type": "program", "caller_id": "code"}}
    asks = {"type": "function_call", "name": "read", "arguments": "{}", **both}
    output = {"type": "function_call_output", "output": filler(n, 30), **both}
    return [asks, output] if n else [code, asks, output]


@pytest.mark.parametrize("format", SETTING_UP)
def test_code_that_makes_calls_stays_for_as_long_as_it_runs(format):
    conversation = started()
    for n in range(20):
        conversation.extend(called_by_code(format, n))
        sent = json.dumps(valid(conversation.prompt(), format))
        assert '"caller"' in sent
        assert sent.count('"id": "code"') + sent.count('"fingerprint"') == 1
    conversation.extend([assistant("Done."), user("Thanks.")])
    sent = json.dumps(valid(conversation.prompt(fold=True), format))
    assert not any(word in sent for word in ('"caller"', '"fingerprint"', '"server_tool_use"'))


SIGNED = {
    "reasoning_details": {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0},
    "thinking_blocks": {"type": "thinking"},
}


@pytest.mark.parametrize("field", SIGNED)
def test_signed_thinking_through_a_gateway_is_counted_and_dropped_at_a_fold(field):
    def step(n):
        block = SIGNED[field] | {"text": filler(n, 30), "signature": "SIGNED"}
        return [calling(call(f"c{n}")) | {field: [block]}, result(f"c{n}", "Read.")]

    conversation = started(model="anthropic/claude-opus-5.5")
    conversation.extend(step(99))
    assert conversation.prompt().tokens > 400
    assert "SIGNED" in json.dumps(conversation.prompt().to_openai())
    assert field not in json.dumps(valid(until_folded(conversation, step), "openai"))


@pytest.mark.parametrize("field", SIGNED)
def test_its_fragments_in_a_stream_are_joined_block_by_block(field):
    pieces = [{"text": "A", "signature": ""}, {"text": "b"}, {"signature": "1"}, {"text": "C"}]
    deltas = [{field: [SIGNED[field] | piece]} for piece in pieces]
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    conversation = started()
    list(conversation.record([*chunks, {"choices": [{"finish_reason": "stop"}]}]))
    assert conversation.messages[-1].original[field] == [
        SIGNED[field] | {"text": "Ab", "signature": "1"},
        SIGNED[field] | {"text": "C"},
    ]


@pytest.mark.parametrize(
    ("model", "kept"), [("claude-haiku-4-5", True), ("claude-opus-5-5", False)]
)
def test_the_open_turns_thinking_outlasts_a_fold_where_it_is_not_bound(model, kept):
    def step(n):
        thought = {"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"}
        return [assistant([thought, use(f"c{n}")]), user([answer(f"c{n}", filler(n, 30))])]

    request = valid(until_folded(started(model=model), step), "anthropic")
    assert ("SIGNED" in json.dumps(request["messages"][-2])) == kept


def test_deepseek_gets_its_reasoning_back_on_turns_without_calls():
    def step(n):
        return [assistant("Yes.") | {"reasoning_content": "Hm."}, user(filler(n, 6))]

    messages = until_folded(started(model="deepseek-v4"), step).to_openai()["messages"]
    assert {m.get("reasoning_content") for m in messages if m["role"] == "assistant"} == {"Hm."}


def image(width, height, padding=0):
    url = f"data:image/png;base64,{png(width, height, padding)}"
    return {"type": "image_url", "image_url": {"url": url}}


def test_a_tools_images_follow_its_turns_results_in_chat():
    conversation = started()
    conversation.append(calling(call("a"), call("b")))
    conversation.tool([{"type": "text", "text": "A plot."}, image(9, 9)])
    conversation.tool("Read.")
    *_, first, second, last = valid(conversation.prompt(), "openai")["messages"]
    assert [block["text"] for block in first["content"]] == ["A plot.", "[image]"]
    assert second["content"] == "Read."
    assert last["content"][1:] == [image(9, 9)]


@pytest.mark.parametrize(
    ("model", "detail", "least", "most"),
    [
        ("gpt-5", "auto", 1_000, 3_100),
        ("gpt-5.5", "auto", 10_000, 12_100),
        ("gpt-6.1", "auto", 125 * 94, 15_000),
        ("gpt-6.1", "high", 2_500, 3_100),
        ("gpt-4o-mini", "auto", 2_833 + 4 * 5_667, 26_000),
        ("gemini-3-pro", "auto", 1_120, 7_000),
    ],
)
def test_an_image_costs_what_its_model_charges(model, detail, least, most):
    conversation, block = opened(model=model, budget=100_000), image(4_000, 3_000)
    block["image_url"]["detail"] = detail
    conversation.user([block])
    assert least <= conversation.prompt().explain().blocks[0].tokens <= most


@pytest.mark.parametrize(("side", "most"), [(100, 100), (2_400, 20)])
def test_claude_is_sent_no_more_images_than_it_takes(side, most):
    conversation, counts = started(model="claude-opus-5-5", budget=900_000), []
    for n in range(most // 2 + 5):
        conversation.append(calling(call(f"c{n}")))
        conversation.tool([image(side, 50 + n), image(50 + n, side)])
        counts.append(json.dumps(conversation.prompt().to_anthropic()).count('"type": "image"'))
    assert max(counts) == most
    assert conversation.prompt_at(most // 2 + 2).fold_reason == "the model takes no more images"


def test_images_that_left_the_prompt_leave_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("turnfold.store.records.CACHED_RECORDS", 8)
    conversation = turnfold.open("c", store=tmp_path / "s.db", budget=8_000)
    tracemalloc.start()
    for n in range(60):
        conversation.append(calling(call(f"c{n}")))
        conversation.tool([image(1_280, 800 + n, 300_000)])
        conversation.prompt()
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 60 * 400_000 / 2


@pytest.mark.parametrize(
    "url",
    [
        "data:text/plain;charset=ISO-8859-1;base64,Y2Fm6Q==",
        "data:text/plain;charset=utf-8,caf%C3%A9",
    ],
)
def test_a_documents_declared_charset_is_obeyed(url):
    conversation = opened()
    conversation.user([{"type": "file", "file": {"file_data": url}}])
    (block,) = conversation.prompt().to_anthropic()["messages"][0]["content"]
    assert block["source"]["data"] == "café"
