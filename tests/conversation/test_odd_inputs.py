"""What providers, tools and callers really do, beside the common path."""

import json

import pytest

import turnfold
from tests.support.histories import call, calling, filler, opened, png, result, step, text_of, user
from tests.support.validators import CHECKS, count_tokens

IMAGE = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": png(9, 9)},
}
MARKER = {"cache_control": {"type": "ephemeral"}}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"}
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def found(words):
    return {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"title": words}]}


def kinds(message):
    return [block["type"] for block in message["content"]]


def reply(model="m", **usage):
    return {"model": model, "choices": [{"message": {"content": "Ok."}}], "usage": usage}


def test_a_clipped_result_keeps_its_screenshot():
    conversation = opened(budget=2_000)
    conversation.extend(
        [user("Go."), calling(call("a")), result("a", [text(filler(0, 900)), IMAGE])]
    )
    prompt = conversation.prompt()
    (answer,) = prompt.to_anthropic()["messages"][-1]["content"]
    assert kinds(answer) == ["text", "image"] and "left out" in answer["content"][0]["text"]
    assert count_tokens(prompt.to_anthropic()) <= prompt.tokens <= 2_000


def test_a_result_keeps_its_images_when_ids_in_it_are_replaced(store):
    conversation = turnfold.open("c", store=store)
    conversation.workspace.update_uploaded_files({"file_id": "file-9f3a77c1", "filename": "a.csv"})
    blocks = [IMAGE, text("Drawn from file-9f3a77c1.")]
    conversation.extend([user("Go."), calling(call("a")), result("a", blocks)])
    request = conversation.prompt().to_anthropic()
    image, said, *_ = request["messages"][-1]["content"][0]["content"]
    assert image == IMAGE and "file-9f3a77c1" not in said["text"]
    assert turnfold.open("c", store=store).prompt_at(1).to_anthropic() == request


def test_a_long_text_document_is_clipped_as_a_quotation_and_can_be_recalled():
    conversation, words = opened(budget=1_000), filler("doc", 500)
    document = {"type": "document", "source": {"type": "text", "data": words}}
    ref = conversation.user([text("Read this."), document]).ref
    assert "```quoted\n[document]\nrow 0 of doc" in text_of(conversation.prompt())
    assert words in conversation.recall(ref)


def test_sound_is_not_counted_by_its_base64():
    conversation = opened()
    sound = {"type": "input_audio", "input_audio": {"format": "wav", "data": png(1, 1, 300_000)}}
    conversation.user([sound])
    assert conversation.prompt().to_openai()["messages"] == [user([sound])]


def test_a_clipped_responses_item_leaves_none_of_its_fields_behind():
    conversation = opened(budget=500)
    conversation.extend([user("Go."), {"type": "mcp_call", "id": "m", "output": filler(0, 500)}])
    assert set(conversation.prompt().to_responses()["input"][-1]) == {"type", "role", "content"}


@pytest.mark.parametrize(
    "after",
    [
        [{"type": "compaction", "id": "c", "encrypted_content": "x"}],
        [{"type": "message", "id": "m", "role": "assistant", "content": []}],
        [REASONING, {"type": "web_search_call", "id": "w"}],
    ],
    ids=["a compaction", "an empty message", "itself again"],
)
def test_reasoning_is_dropped_when_what_follows_cannot_carry_it(after):
    conversation = opened()
    conversation.extend([user("Go."), REASONING, *after])
    CHECKS["responses"](request := conversation.prompt().to_responses())
    assert REASONING not in request["input"]


def test_a_server_tools_result_may_come_a_turn_after_its_use():
    conversation = opened()
    use = {"type": "tool_use", "id": "a", "name": "read", "input": {}}
    conversation.extend([user("Go."), {"role": "assistant", "content": [SEARCH, use]}])
    conversation.extend([result("a", "ok"), {"role": "assistant", "content": [found("A page")]}])
    assert conversation.prompt().to_anthropic()["messages"][3]["content"] == [found("A page")]


def test_a_server_tools_use_and_citations_go_when_its_result_is_clipped():
    conversation = opened(budget=600)
    content = [SEARCH, found(filler(0, 500)), text("So.", citations=[{"encrypted_index": "x"}])]
    conversation.extend([user("Go."), {"role": "assistant", "content": content}])
    turn = conversation.prompt().to_anthropic()["messages"][1]
    assert set(kinds(turn)) == {"text"} and turn["content"][-1] == text("So.")


@pytest.mark.parametrize("kind", ["file", "dir", "image", "text"])
def test_data_with_a_field_called_type_is_not_taken_for_blocks(kind):
    conversation, listing = opened(), [{"type": kind, "name": "a.py"}]
    conversation.append(calling(call("a"), call("b")))
    for answer in (conversation.dispatch("a", lambda *_: listing), conversation.tool(listing)):
        assert json.loads(answer.content) == listing


def test_an_mcp_tools_image_is_an_image():
    conversation = opened()
    conversation.append(calling(call("a")))
    conversation.tool([{"type": "image", "data": png(9, 9), "mimeType": "image/png"}])
    assert conversation.prompt().to_anthropic()["messages"][-1]["content"][0]["content"] == [IMAGE]


def test_a_run_that_cannot_be_called_does_not_use_up_the_call():
    async def run(name, arguments):
        return "never"

    conversation = opened()
    conversation.append(calling(call("a")))
    for wrong in (run, {"read": print}):
        with pytest.raises(turnfold.InvalidInput):
            conversation.dispatch("a", wrong)
    assert conversation.dispatch("a", lambda *_: "ran").content == "ran"


def test_reopening_with_the_same_system_prompt_keeps_what_was_added_to_it(store):
    turnfold.open("c", store=store, system="Rules.").system("More rules.")
    assert len(turnfold.open("c", store=store, system="Rules.").messages) == 2
    assert len(turnfold.open("c", store=store, system="Others.").messages) == 1


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: opened(model=0),
        lambda: opened(project=[]),
        lambda: opened(counter=lambda text: None),
        lambda: opened().unpin([]),
        lambda: opened().assistant(tool_calls=5),
    ],
)
def test_an_argument_of_the_wrong_type_gets_our_own_error(misuse):
    with pytest.raises(turnfold.TurnfoldError):
        misuse()


def test_a_request_that_was_too_heavy_lowers_the_budget_only_until_a_reply():
    conversation = opened()
    conversation.user(filler(0, 200))
    refused = conversation.prompt()
    assert conversation.overflowed({"error": {"type": "request_too_large"}})
    assert conversation.prompt().tokens < refused.tokens
    conversation.assistant("Ok.")
    assert conversation.budget == 32_000


def test_a_limit_that_was_learned_holds_for_one_model():
    conversation = opened()
    conversation.append(reply("large"))
    conversation.overflowed("prompt is too long: 9000 tokens > 8000 maximum")
    conversation.extend([reply("small"), reply("small")])
    assert conversation.budget < 8_000
    conversation.append(reply("large"))
    assert conversation.budget == 32_000


def test_a_guess_at_the_limit_leaves_room_beside_a_large_system_prompt():
    conversation = opened(system=filler("rule", 400))
    conversation.user(filler(0, 100))
    refused = conversation.prompt()
    conversation.overflowed("context_length_exceeded")
    assert conversation.prompt().tokens < refused.tokens


@pytest.mark.parametrize("reported", [20_000, 500_000])
def test_one_wild_usage_report_does_not_stop_the_conversation(reported):
    conversation = opened(system=filler("rule", 20))
    conversation.user("Go.")
    conversation.prompt()
    conversation.extend([reply(prompt_tokens=reported), user(filler(0, 100))])
    assert conversation.prompt().fold_reason is None


def test_fit_leaves_the_callers_cache_markers_where_they_are():
    marked = user([text("Go.", **MARKER)])
    for history in ([marked], [marked, *step(0)]):
        assert turnfold.fit(history, 1_000) == history


def test_fit_keeps_the_providers_compaction():
    compaction = {"type": "compaction", "id": "c", "encrypted_content": "x" * 2_000}
    history = [compaction, user("Go."), *(message for n in range(30) for message in step(n))]
    assert turnfold.fit(history, 2_000)[0] == compaction


@pytest.mark.parametrize("format", list(CHECKS))
def test_a_list_that_fit_gave_can_be_fitted_again_and_again(format):
    messages = [user("The task."), *step("first"), {"role": "system", "content": "A rule."}]
    for n in range(30):
        messages = turnfold.fit([*messages, *step(n)], 1_500, format=format)
    text = json.dumps(messages)
    assert text.count("The task.") == text.count("A rule.") == text.count("Earlier steps") == 1


def test_a_refusal_far_from_our_count_still_shrinks_the_prompt():
    conversation = opened()
    conversation.user(filler(0, 300))
    refused = conversation.prompt()
    conversation.overflowed("prompt is too long: 250000 tokens > 200000 maximum")
    assert conversation.prompt().tokens < refused.tokens * 0.8


def test_one_of_a_responses_choices_is_a_chat_message():
    conversation, message = opened(), {**calling(call("a")), "reasoning_content": "Hm."}
    conversation.append({"index": 0, "finish_reason": "tool_calls", "message": message})
    assert conversation.prompt().to_openai()["messages"][0] == message


def test_an_ollama_list_that_fits_comes_back_as_it_is():
    calls = [{"function": {"name": "ls", "arguments": {"a": 1}}}]
    history = [
        {"role": "user", "content": "Go.", "images": [png(9, 9)]},
        {"role": "assistant", "content": "", "thinking": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_name": "ls", "content": "ok"},
    ]
    assert turnfold.fit(history, 1_000) == history


def test_a_refusal_that_no_fold_could_mend_does_not_stop_the_conversation():
    conversation = opened()
    conversation.user("Hi.")
    asked = conversation.prompt()
    assert not conversation.overflowed("max_tokens exceed context limit: 9 + 4096 > 4096")
    assert conversation.budget == 32_000
    assert conversation.overflowed("prompt is too long: 250000 tokens > 200000 maximum")
    assert conversation.prompt() == asked


@pytest.mark.filterwarnings("error")
def test_tools_that_a_provider_counts_low_are_not_taken_for_truncation():
    conversation = opened()
    conversation.user("Hi.")
    counted = conversation.prompt(conversation.tools(plan=True, notes=True)).tokens
    conversation.append(reply(prompt_tokens=counted // 2))
