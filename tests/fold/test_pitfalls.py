"""Faults that users of other context tools have met."""

import json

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
    step,
    text_of,
    user,
    work,
)
from tests.support.validators import check_anthropic, check_openai, check_responses, extends


def sent(conversation):
    request = conversation.prompt().to_openai()
    check_openai(request)
    return request["messages"]


def test_a_call_and_its_result_go_together():
    conversation = opened(budget=400)
    conversation.extend([user("Go."), calling(call("a", text=filler("x", 60))), result("a", "ok")])
    conversation.append(assistant("Done."))
    messages = sent(conversation)
    assert messages[-1] == assistant("Done.")
    assert not any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def test_parallel_results_share_the_room():
    conversation = opened(budget=3_000)
    ids = [f"c{n}" for n in range(10)]
    conversation.extend([user("Go."), calling(*map(call, ids))])
    conversation.extend([result(id, filler(id, 40)) for id in ids])
    results = [message for message in sent(conversation) if message["role"] == "tool"]
    assert [message["tool_call_id"] for message in results] == ids
    assert all(f"row 0 of {id}" in m["content"] for id, m in zip(ids, results, strict=True))


def test_a_batch_too_large_even_to_clip_is_quoted_instead():
    conversation = opened(budget=1_000)
    ids = [f"c{n}" for n in range(500)]
    conversation.extend(
        [user("Count them."), calling(*(call(id, path=f"src/{id}.py") for id in ids))]
    )
    conversation.extend([result(id, filler(id, 3)) for id in ids])
    text = json.dumps(sent(conversation))
    assert "Count them." in text and "read(src/c" in text


def test_a_call_cut_off_by_a_crash_has_an_unknown_outcome():
    conversation = opened()
    conversation.extend([user("Go."), calling(call("a")), user("Still there?")])
    _, _, answer, last = sent(conversation)
    assert "outcome unknown" in answer["content"]
    assert last == user("Still there?")


@pytest.mark.parametrize(
    "history",
    [
        [result("a", "stray")],
        [calling(call("a")), result("a", "first"), result("a", "stray")],
        [result("a", "stray"), calling(call("a"))],
    ],
)
def test_results_without_an_open_call_are_quoted_and_stay_in_the_log(history):
    conversation = opened()
    conversation.extend([user("Go."), *history])
    assert "```quoted\nstray\n```" in "".join(m["content"] or "" for m in sent(conversation))
    assert [message.original for message in conversation.messages[1:]] == history


def test_a_result_that_comes_after_its_prompt_is_a_notice():
    conversation = opened()
    conversation.extend([user("Go."), calling(call("a"))])
    before = conversation.prompt().to_openai()
    conversation.append(result("a", "late but fine"))
    after = conversation.prompt().to_openai()
    assert extends(after, before)
    assert "late but fine" in after["messages"][-1]["content"]


def test_one_long_turn_folds_and_keeps_its_task_and_does_not_grow():
    conversation, task = opened(budget=2_000), "Fix the login bug.\n" + filler("task", 15)
    conversation.user(task)
    prompts = work(conversation, 200)
    folds = [prompt for prompt in prompts if prompt.fold_reason]
    assert len(folds) >= 20
    assert all(task in text_of(prompt) for prompt in folds[::5])
    assert max(prompt.tokens for prompt in folds[10:]) <= 1.1 * max(p.tokens for p in folds[:10])


def test_a_rule_in_the_third_user_message_outlasts_five_folds():
    conversation, rule = opened(budget=3_000), "Never touch the migrations folder."
    for n, words in enumerate(["Fix it.", filler("log", 30), rule, filler("more", 40), "Go on."]):
        conversation.user(words)
        work(conversation, 1, start=n)
    prompts = work(conversation, 50, start=10)
    assert sum(bool(prompt.fold_reason) for prompt in prompts) >= 5
    assert rule in text_of(prompts[-1])


def test_an_oversized_result_keeps_its_head_tail_errors_and_the_steps_before_it():
    conversation = opened(budget=2_000)
    conversation.extend([user("Go."), *step(1, 5)])
    output = f"{filler('head', 2_000)}\nValueError: bad port\n{filler('tail', 2_000)}"
    _, huge = conversation.extend([calling(call("big")), result("big", output)])
    messages = sent(conversation)
    assert messages[1:3] == step(1, 5)
    for piece in ("row 0 of head", "ValueError: bad port", "row 1999 of tail", huge.ref):
        assert piece in messages[-1]["content"]
    assert conversation.recall(huge.ref) == output


def test_a_clipping_mark_names_exactly_the_lines_that_are_missing():
    conversation = opened(budget=1_000)
    conversation.extend([user("Go."), calling(call("a")), result("a", filler("x", 500))])
    lines = sent(conversation)[-1]["content"].split("\n")
    (mark,) = [n for n, line in enumerate(lines) if "left out" in line]
    assert f"lines {mark + 1}-{500 - (len(lines) - mark - 1)} " in lines[mark]


def test_a_budget_below_the_fixed_part_is_refused_with_the_minimum(store):
    conversation = turnfold.open("c", store=store, system=filler("rule", 50), budget=300)
    conversation.extend([user("Go."), *step(1)])
    with pytest.raises(turnfold.BudgetTooSmall) as raised:
        conversation.prompt(conversation.tools())
    assert conversation.prompt_count == 0
    needed = raised.value.needed
    assert str(needed) in str(raised.value)
    prompt = turnfold.open("c", store=store, budget=needed).prompt(conversation.tools())
    assert prompt.tokens <= needed
    assert "Go." in text_of(prompt)


def thinking_step(n):
    thought = {"type": "thinking", "thinking": f"thought {n}", "signature": f"sig{n}"}
    use = {"type": "tool_use", "id": f"t{n}", "name": "read", "input": {}}
    answer = {"type": "tool_result", "tool_use_id": f"t{n}", "content": filler(n, 12)}
    return [assistant([thought, use]), user([answer])]


def test_signed_thinking_is_sent_exactly_until_a_fold_and_never_after():
    conversation, alive = opened(budget=1_500), []
    conversation.user("Go.")
    conversation.prompt()
    for n in range(30):
        conversation.extend(thinking_step(n))
        prompt = conversation.prompt()
        alive = [] if prompt.fold_reason else [*alive, thinking_step(n)[0]["content"][0]]
        check_anthropic(request := prompt.to_anthropic())
        lists = (m["content"] for m in request["messages"] if isinstance(m["content"], list))
        assert [b for blocks in lists for b in blocks if b["type"] == "thinking"] == alive


def test_new_tools_drop_signed_thinking_and_keep_every_step():
    conversation = opened()
    conversation.extend([user("Go."), *thinking_step(1)])
    assert "sig1" in json.dumps(conversation.prompt().to_anthropic())
    prompt = conversation.prompt(conversation.tools())
    assert prompt.fold_reason == "the tools changed"
    assert "sig1" not in json.dumps(prompt.to_anthropic())
    assert filler(1, 12) in text_of(prompt)


def test_a_reasoning_item_goes_with_its_call():
    conversation = opened(budget=1_000)
    conversation.user("Go.")
    for n in range(20):
        conversation.extend(
            [
                {"type": "reasoning", "id": f"rs_{n}", "summary": [], "encrypted_content": "x"},
                {"type": "function_call", "id": f"fc_{n}", "call_id": f"c{n}", "name": "read"},
                {"type": "function_call_output", "call_id": f"c{n}", "output": filler(n, 12)},
            ]
        )
        check_responses(request := conversation.prompt().to_responses())
        ids = [item["id"] for item in request["input"] if "id" in item]
        assert ids[-2:] == [f"rs_{n}", f"fc_{n}"]
        assert [id[3:] for id in ids[::2]] == [id[3:] for id in ids[1::2]]
    assert "rs_0" not in ids


def test_a_large_image_is_counted_by_its_pixels():
    conversation = opened(model="gpt-4o")
    url = f"data:image/png;base64,{png(1_024, 1_024, padding=1_500_000)}"
    conversation.user([{"type": "image_url", "image_url": {"url": url}}])
    assert conversation.prompt().tokens == 3 + 85 + 4 * 170
    assert sent(conversation)[0]["content"][0]["image_url"]["url"] == url
