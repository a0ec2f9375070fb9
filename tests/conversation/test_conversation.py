import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import turnfold
from tests.support.histories import (
    assistant,
    call,
    calling,
    opened,
    result,
    step,
    text_of,
    user,
    work,
)
from tests.support.validators import extends


def test_a_conversation_resumes_with_its_settings(store):
    with turnfold.open("job", store=store, system="Rules.", budget="8k") as first:
        assert first.is_new and not first.finished
        first.extend([user("Go."), calling(call("a"), call("b")), result("a", "ok")])
    again = turnfold.open("job", store=store, system="Rules.")
    assert (again.is_new, again.finished, again.budget) == (False, False, 8_000)
    assert [pending.id for pending in again.pending_calls] == ["b"]
    assert [message.role for message in again.messages] == ["system", "user", "assistant", "tool"]
    again.extend([result("b", "ok"), assistant("Done.")])
    assert first.finished and not first.pending_calls


def test_another_system_prompt_replaces_the_first_and_forces_a_fold(store):
    first = turnfold.open("job", store=store, system="Old.")
    first.user("Go.")
    first.prompt()
    prompt = turnfold.open("job", store=store, system="New.").prompt()
    assert prompt.fold_reason == "the system prompt changed"
    assert prompt.to_openai() == {"messages": [{"role": "system", "content": "New."}, user("Go.")]}
    assert first.prompt_at(1).to_openai()["messages"][0]["content"] == "Old."


def test_a_later_system_message_is_a_notice_in_its_place():
    conversation = opened(system="Rules.")
    conversation.extend(
        [user("Go."), assistant("Done."), {"role": "system", "content": "Be brief."}]
    )
    *_, last = conversation.prompt().to_openai()["messages"]
    assert last["role"] == "user" and "notice" in last["content"] and "Be brief." in last["content"]
    assert conversation.finished


def test_a_window_keeps_a_reserve_for_the_reply():
    assert opened(window=4_096).budget == 3_072
    assert opened(window="128k", reserve=8_000).budget == 120_000


@pytest.mark.parametrize(
    "settings",
    [
        {"budget": 0},
        {"budget": "lots"},
        {"budget": True},
        {"budget": 1, "window": 9},
        {"window": 100, "reserve": 100},
        {"counter": "gpt2"},
        {"summarize": "yes"},
        {"system": 5},
    ],
)
def test_bad_settings_are_refused_before_anything_is_made(store, settings):
    with pytest.raises(turnfold.InvalidInput):
        turnfold.open("job", store=store, **settings)
    assert turnfold.conversations(store) == []


def test_words_under_an_unknown_type_are_refused_and_not_taken_for_a_providers_item():
    with pytest.raises(turnfold.InvalidMessage, match="give a role") as raised:
        opened().append({"type": "human", "content": "Go."})
    assert raised.value.field == "message.type"


def test_a_failed_extend_stores_nothing_and_names_the_field(store):
    conversation = turnfold.open("job", store=store)
    with pytest.raises(turnfold.InvalidMessage) as raised:
        conversation.extend([user("Go."), calling({"id": "a", "function": {"arguments": "{}"}})])
    assert raised.value.field == "messages[1].tool_calls[0].function.name"
    assert conversation.is_new


def test_with_nothing_new_the_same_prompt_comes_back(store):
    conversation = turnfold.open("job", store=store)
    conversation.user("Go.")
    first = conversation.prompt(conversation.tools())
    again = turnfold.open("job", store=store).prompt(conversation.tools())
    assert first == again and again.number == 1
    with pytest.raises(turnfold.NotFound, match="1 to 1"):
        conversation.prompt_at(2)


def test_changing_what_was_handed_out_changes_nothing():
    conversation, message, tools = opened(), user([{"type": "text", "text": "Go."}]), []
    conversation.append(message)
    tools += conversation.tools()
    expected = conversation.prompt(tools).to_openai()
    message["content"].clear()
    conversation.messages[0].original["content"].clear()
    spoiled = conversation.prompt(tools).to_openai()
    spoiled["messages"][0]["content"].clear()
    spoiled["tools"][0].clear()
    assert conversation.prompt(tools).to_openai() == expected
    tools[0]["function"]["description"] = "Changed."
    assert conversation.prompt(tools).fold_reason == "the tools changed"


def test_concurrent_callers_record_one_fold(store):
    conversation = turnfold.open("job", store=store, budget=1_000)
    conversation.extend([user("Go."), *(m for n in range(20) for m in step(n))])
    handles = [conversation] * 4 + [turnfold.open("job", store=store) for _ in range(4)]
    with ThreadPoolExecutor(8) as pool:
        prompts = list(pool.map(lambda handle: handle.prompt(), handles))
    assert {prompt.number for prompt in prompts} == {1} and conversation.prompt_count == 1


def test_a_pin_arrives_as_a_notice_outlasts_folds_and_leaves_with_one():
    conversation = opened(budget=1_500)
    conversation.user("Go.")
    before = conversation.prompt()
    ref = conversation.pin("The port is 8443.")
    assert conversation.pin("The port is 8443.") == ref
    assert extends(conversation.prompt().to_openai(), before.to_openai())
    assert all(text_of(p).count("The port is 8443.") == 1 for p in work(conversation, 15))
    conversation.unpin(ref)
    assert conversation.prompt().fold_reason == "a pin was removed"
    assert "8443" not in text_of(conversation.prompt())
    with pytest.raises(turnfold.NotFound):
        conversation.unpin(ref)


def test_a_rewind_hides_and_loses_nothing():
    conversation = opened(system="Rules.")
    *_, wrong = conversation.extend([user("Go."), *step(1), assistant("Wrong.")])
    conversation.prompt()
    conversation.rewind(3)
    assert [pending.id for pending in conversation.pending_calls] == ["c1"]
    conversation.tool("Again.")
    assert [message.content for message in conversation.messages] == ["Rules.", "Go.", "", "Again."]
    assert conversation.prompt().fold_reason == "the history was rewound"
    assert conversation.recall(wrong.ref) == "Wrong."


def test_messages_are_a_sequence():
    conversation, texts = opened(system="0"), [str(n) for n in range(600)]
    conversation.extend(map(user, texts[1:]))
    messages = conversation.messages
    assert [message.content for message in messages] == texts
    for part in (slice(-3, None), slice(0, 3), slice(500, 20, -7), slice(5, 5)):
        assert [message.content for message in messages[part]] == texts[part]
    assert messages[-1].timestamp.tzinfo is not None
    with pytest.raises(IndexError):
        messages[600]


def test_refs_stay_within_their_conversation_and_are_not_used_again(store):
    one, other = (turnfold.open(name, store=store) for name in ("one", "other"))
    ref = one.user("A secret.").ref
    other.user("Something else.")
    assert other.search("secret") == []
    one.delete()
    reborn = turnfold.open("one", store=store)
    reborn.user("New.")
    for conversation in (one, other, reborn):
        with pytest.raises(turnfold.NotFound):
            conversation.recall(ref)
    assert turnfold.conversations(store, prefix="on") == ["one"]


def test_focus_sends_only_the_brief_and_the_newest_step():
    conversation = opened(system="Rules.")
    conversation.extend([user("Go."), *step(1), *step(2)])
    system, request, *newest = conversation.prompt(focus=True).to_openai()["messages"]
    assert (system["content"], newest) == ("Rules.", step(2)) and request == user("Go.")
    assert len(conversation.prompt().to_openai()["messages"]) == 6


def test_explain_gives_each_messages_fate():
    conversation = opened(budget=1_500)
    conversation.user("Go.")
    work(conversation, 30)
    conversation.extend(step(99, 900))
    explanation = conversation.prompt().explain()
    fates = [outcome.fate for outcome in explanation.messages]
    assert (fates[0], fates[-1]) == ("kept", "clipped") and "folded" in fates
    assert sum(block.tokens for block in explanation.blocks) == explanation.tokens
    assert "too large" in str(explanation)


def test_the_methods_can_be_awaited():
    async def main():
        aio = opened().aio
        await aio.extend([user("Go."), calling(call("a"), call("b"))])

        async def run(name, arguments):
            return "from the loop"

        first, second = await aio.pending_calls
        assert (await aio.dispatch(first, run)).content == "from the loop"
        assert (await aio.dispatch(second, lambda *_: 1 / 0)).is_error
        await aio.values.set("key", 1)
        assert await aio.values.get("key") == 1
        return await aio.prompt()

    assert asyncio.run(main()).number == 1


def test_importing_loads_no_dependency_and_touches_no_file(tmp_path):
    code = "import sys, turnfold; print({'sqlalchemy', 'msgspec', 'toktok'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output.strip() == "set()" and not list(tmp_path.iterdir())
