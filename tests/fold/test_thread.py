"""Faithful: a fold may leave things out, and may not mislead. No test here pins its wording."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import turnfold
from tests.support.histories import (
    assistant,
    call,
    calling,
    filler,
    opened,
    png,
    text_of,
    user,
    work,
)
from tests.support.histories import result as answer


def do(conversation, name, output, /, **arguments):
    conversation.assistant(tool_calls=[{"name": name, "arguments": arguments}])
    conversation.tool(output)
    return conversation.prompt()


def folded(conversation, steps=30):
    """The text of a prompt that all so far has been folded out of."""
    work(conversation, steps, start=1_000 + len(conversation.messages))
    return text_of(conversation.prompt(fold=True))


def play(conversation, n, kind):
    """One request, whose texts all carry its number. Yields each prompt on the way."""
    conversation.user(f"order#{n}: please look into case {n}. " + "Take care. " * (n % 4 * 20))
    yield conversation.prompt()
    if kind == "fixed":
        yield do(conversation, "sh", f"1 failed broken#{n}", command=f"pytest tests/t{n}.py")
    yield from work(conversation, 1 + n % 5, start=10 * n)
    if kind == "fixed":
        yield do(conversation, "sh", f"4 passed mended#{n}", command=f"pytest tests/t{n}.py")
    if kind == "withdrawn":
        conversation.assistant(f"That cannot be undone. Sure, question#{n}?")
        conversation.user(f"no, stop#{n}")
        yield conversation.prompt()
    conversation.assistant(f"outcome#{n}: that is settled. " + "Here are the details. " * 30)


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(["plain", "fixed", "withdrawn"]), min_size=4, max_size=25),
    st.sampled_from([1_500, 3_000, 6_000]),
)
def test_no_fold_misleads(kinds, budget):
    conversation = opened(budget=budget)
    conversation.extend([user("Hello."), assistant("How can I help?")])
    for now, kind in enumerate(kinds):
        for prompt in (prompt for prompt in play(conversation, now, kind) if prompt.fold_reason):
            blocks = [block for block in prompt.explain().blocks if block.kind != "notice"]
            text = "\n".join(block.text for block in blocks)
            told = "\n".join(block.text for block in blocks if block.kind != "excerpts")
            assert prompt.tokens <= budget and f"order#{now}:" in told
            orders = [int(n) for n in re.findall(r"order#(\d+)", told)]
            assert orders == sorted(orders), "what is shown is in order"
            if orders != list(range(now + 1)):
                assert "from the user" in told, "what is missing is marked"
            for n in range(now):
                last = "stop" if kinds[n] == "withdrawn" else "order"
                if heading := re.search(rf".*{last}#{n}\b", told):
                    assert f"outcome#{n}:" in told or "answered" in heading[0]
                if kinds[n] == "withdrawn":
                    assert f"order#{n}:" not in text or f"stop#{n}" in told
                    assert f"stop#{n}\n" not in told or f"question#{n}?" in told
                assert f"broken#{n}\n" not in text + "\n" or f"mended#{n}" in text


def test_a_short_request_keeps_the_whole_reply_that_it_answers():
    conversation = opened(budget=6_000)
    options = "\n".join(f"{n}. Move the cache into layer {n}, and measure it." for n in range(25))
    conversation.extend([user("What could we do?"), assistant(options), user("Yes, do 22.")])
    text = folded(conversation)
    assert text.index(options) < text.index("Yes, do 22.")


def test_rules_before_the_first_reply_stay_whole_and_a_skill_until_its_request_is_done():
    conversation, rules, skill = opened(budget=6_000), filler("rule", 200), filler("skill", 20)
    conversation.user([{"type": "text", "text": text} for text in (rules, "Release it.")])
    do(conversation, "load_skill", skill, name="release")
    conversation.extend([assistant("May I tag it?"), user("yes")])
    text = folded(conversation)
    assert rules in text and skill in text
    conversation.extend([assistant("Released."), user("Now look into the slow start-up, please.")])
    text = folded(conversation)
    assert rules in text and skill not in text


def test_an_answer_to_a_question_tool_stays_and_stays_quoted():
    conversation = opened(budget=4_000)
    conversation.user("Tidy the tables.")
    do(conversation, "ask_human", "Archive them, never delete.", question="Delete old rows?")
    text = folded(conversation, 80)
    assert "Archive them, never delete." in text and "Delete old rows?" in text
    assert "never delete" not in re.sub(r"(?ms)^(`{3,})quoted\n.*?^\1$", "", text)


def test_a_finding_keeps_its_source():
    conversation = opened(budget=4_000)
    conversation.user("Compare the ports.")
    do(conversation, "fetch", filler("page", 60), url="https://example.org/dues")
    conversation.assistant("Ships pay no dues in February.", [{"name": "ls", "arguments": {}}])
    conversation.tool("nothing")
    assert re.search(r"no dues in February.*https://example.org/dues", folded(conversation, 60))


def test_findings_outrank_the_pages_that_they_came_from():
    conversation = opened(budget=6_000)
    conversation.user("Compare the ports.")
    for n in range(15):
        do(conversation, "fetch", filler(n, 150), url=f"https://example.org/{n}")
        conversation.assistant(f"Port {n} charges by the length of the ship.", [{"name": "next"}])
        conversation.tool("ok")
    text = folded(conversation)
    assert all(f"Port {n} charges" in text for n in range(15))


def test_a_picture_stays_while_its_request_is_open():
    conversation = opened(budget=6_000)
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png(64, 64)}"}}
    conversation.extend([user("Hello."), assistant("Yes?")])
    conversation.user([{"type": "text", "text": "Make it look like this."}, picture])
    folded(conversation)
    assert json.dumps(conversation.prompt().to_openai()).count("data:image/png") == 1
    conversation.extend([assistant("Done."), user("Thanks. Next, the footer.")])
    folded(conversation)
    assert "data:image/png" not in json.dumps(conversation.prompt().to_openai())


def ledger(conversation):
    folded(conversation, 150)
    return next(b.text for b in conversation.prompt().explain().blocks if b.kind == "ledger")


def test_the_ledger_has_files_and_verdicts_however_old():
    conversation = opened(budget=4_000)
    conversation.user("Go.")
    do(conversation, "save", "Saved.", file="api/util.py", contents="a")
    do(conversation, "sh", "1 failed, 2 passed", command="npm run lint")
    do(conversation, "sh", "", command="echo b > web/util.py")
    do(conversation, "save", "Error: read-only", file="etc/hosts.txt", contents="c")
    do(conversation, "sh", "7 passed", command="npm test")
    lines = ledger(conversation).split("\n")
    assert {"- api/util.py", "- web/util.py"} <= set(lines) and "hosts" not in str(lines)
    (lint,), (tests,) = ([line for line in lines if name in line] for name in ("lint", "npm test"))
    assert "failed" in lint and "edits" in lint and "7 passed" in tests and "edits" not in tests


@pytest.mark.parametrize(
    "calls",
    [
        [("plan", {"steps": [{"step": "Draft", "done": True}, {"step": "Send", "done": False}]})],
        [("update_checklist", {"text": "- [x] Draft\n- [ ] Send"})],
        [
            ("add_task", {"title": "Draft"}),
            ("add_task", {"title": "Send"}),
            ("update_task", {"task_id": 1, "status": "done"}),
        ],
    ],
)
def test_the_ledger_has_the_list_of_any_to_do_tool(calls):
    conversation = opened(budget=4_000)
    conversation.user("Go.")
    for number, (name, arguments) in enumerate(calls, 1):
        do(conversation, name, f"Saved as #{number}", **arguments)
    assert "[done] Draft\n- [pending] Send" in ledger(conversation)


def test_a_to_do_tools_verb_tells_what_became_of_an_item():
    conversation = opened(budget=4_000)
    conversation.user("Go.")
    for number, text in enumerate(["Draft", "Send", "Drop"], 1):
        do(conversation, "add_todo", f"Added todo {number}", text=text)
    do(conversation, "complete_todo", "ok", id=1)
    do(conversation, "delete_todo", "ok", id=3)
    assert "[done] Draft\n- [pending] Send\n- [removed] Drop" in ledger(conversation)


@pytest.mark.parametrize("answer", ['{"success": false}', "No replacement was performed."])
def test_an_edit_that_did_not_take_changes_no_file(answer):
    conversation = opened(budget=4_000)
    conversation.user("Go.")
    do(conversation, "edit", "ok", path="changed.py", old="a", new="b")
    do(conversation, "edit", answer, path="intact.py", old="a", new="b")
    assert "changed.py" in ledger(conversation) and "intact.py" not in ledger(conversation)


def test_a_rewind_takes_its_steps_out_of_the_thread_and_the_ledger():
    conversation = opened(budget=3_000)
    conversation.user("Go.")
    do(conversation, "write", "ok", path="kept.py", content="a")
    folded(conversation)
    length = len(conversation.messages)
    conversation.extend([assistant("Done."), user("Also write the secret file.")])
    do(conversation, "write", "ok", path="secret.py", content="b")
    assert "secret.py" in folded(conversation)
    conversation.rewind(length)
    text = folded(conversation)
    assert "kept.py" in text and "secret" not in text


def test_a_history_that_arrives_at_once_or_through_fit_is_told_from_its_start():
    history = [user("Go."), calling(call("w", "write", path="first.py")), answer("w", "ok")]
    history += [m for n in range(700) for m in (calling(call(f"c{n}")), answer(f"c{n}", "x" * 99))]
    conversation = opened(budget=3_000)
    conversation.extend(history)
    assert "first.py" in text_of(conversation.prompt())
    assert "first.py" in json.dumps(turnfold.fit(history, 3_000))


@pytest.mark.parametrize(
    "said",
    ["patch verification failed: no such line", "The user denied this.", "Permission denied"],
)
def test_an_edit_that_was_not_made_is_not_in_the_ledger(said):
    conversation = opened(budget=4_000)
    conversation.user("Go.")
    do(conversation, "edit", "ok", path="made.py", new="a")
    do(conversation, "edit", said, path="other.py", new="a")
    do(conversation, "sh", "The user rejected this command.", command="rm prod.db")
    assert "made.py" in (text := ledger(conversation)) and not re.search(r"other\.py|prod", text)


def test_a_pass_in_one_folder_leaves_the_failure_in_another_and_a_subagent_leaves_the_list():
    conversation = opened(budget=4_000)
    conversation.user("Go.")
    do(conversation, "todo_write", "ok", todos=[{"content": "Ship it", "status": "pending"}])
    do(conversation, "sh", "3 failed", command="cd api && npm test")
    do(conversation, "sh", "9 passed", command="cd web && npm test")
    do(conversation, "Task", "Done.", prompt="Check:\n- [ ] typos")
    assert all(words in ledger(conversation) for words in ("3 failed", "9 passed", "Ship it"))


def test_a_remark_keeps_its_retraction_and_a_message_its_tagged_part():
    conversation = opened(budget=4_000)
    conversation.extend([user("Go."), assistant("Anything else?")])
    parts = ("See my feedback.", "<feedback>Never touch prod.</feedback>")
    conversation.user([{"type": "text", "text": text} for text in parts])
    remark = "The cache looked like the cause of the bug. Now I have ruled it out."
    conversation.assistant(remark, [{"name": "ls", "arguments": {}}])
    conversation.tool("nothing")
    folded(conversation, 12)
    told = [
        block.text for block in conversation.prompt().explain().blocks if block.kind == "thread"
    ]
    assert remark in str(told) and "Never touch prod." in str(told)


def test_a_counter_that_gives_short_words_no_tokens_still_ends_in_a_prompt():
    conversation = opened(budget=170, counter=lambda text: len(text) // 4)
    for _ in range(40):
        conversation.user("ok")
        assert conversation.prompt().tokens <= 170
        conversation.assistant("Very well, then.")


def test_one_huge_message_does_not_cost_the_thread_its_past():
    conversation = opened(budget=4_000)
    for n in range(9):
        conversation.extend([user(f"Rule {n}: " + "mind the gap " * 8), assistant("Noted.")])
    folded(conversation)
    conversation.user(filler("pasted", 400))
    assert conversation.prompt().fold_reason
    conversation.extend([assistant("Read."), user("Now carry on with the list of jobs.")])
    text = folded(conversation)
    assert all(f"Rule {n}:" in text for n in range(9))
