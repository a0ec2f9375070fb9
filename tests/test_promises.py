"""The promises, over arbitrary histories, judged by validators that share no code with turnfold."""

import copy
import json
import os
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import turnfold
from tests.support.histories import TOOL_MARK, filler, histories, opened, step, user, words
from tests.support.validators import CHECKS, KEYS, blocks, count_tokens, extends

EXAMPLES = int(os.environ.get("TURNFOLD_EXAMPLES", 60))
budgets = st.sampled_from([200, 350, 700, 1_500, 6_000])
gaps = st.lists(st.integers(1, 5), min_size=24, max_size=24)


def requests(prompt):
    return {
        "openai": prompt.to_openai(),
        "responses": prompt.to_responses(),
        "anthropic": prompt.to_anthropic(),
        "gemini": prompt.to_gemini(),
    }


def play(conversation, history, gaps):
    """Appends the history in batches, and yields a prompt after each."""
    at = 0
    for gap in gaps:
        if at < len(history):
            conversation.extend(history[at : at + gap])
            at += gap
            yield conversation.prompt()


def started(budget, **options):
    conversation = turnfold.open(
        "p", **{"store": ":memory:", **options}, system="Go.", budget=budget
    )
    conversation.user("The task.")
    return conversation


@settings(max_examples=EXAMPLES * 2)
@given(histories, budgets, gaps, st.booleans())
def test_every_prompt_fits_is_valid_and_extends_the_last_until_a_fold(history, budget, gaps, task):
    before, conversation = None, started(budget)
    if not task and history[0].get("role") != "system":  # which would join the system prompt
        conversation.rewind(0)
    for prompt in play(conversation, history, gaps):
        now = requests(prompt)
        assert prompt.tokens <= budget
        for format, request in now.items():
            CHECKS[format](request)
            assert count_tokens(request) <= prompt.tokens, json.dumps(request)
            if before and prompt.fold_reason is None:
                assert extends(request, before[format])
        before = now


@settings(max_examples=EXAMPLES)
@given(histories, st.integers(1, 400))
def test_a_small_budget_either_works_or_names_one_that_does(history, budget):
    conversation = opened(budget=budget)
    conversation.extend(history)
    try:
        prompt = conversation.prompt()
    except turnfold.BudgetTooSmall as error:
        assert error.needed > budget
        conversation = opened(budget=(budget := error.needed))
        conversation.extend(history)
        prompt = conversation.prompt()
    assert prompt.tokens <= budget
    for format, request in requests(prompt).items():
        CHECKS[format](request)


@settings(max_examples=EXAMPLES // 2)
@given(histories, budgets, gaps)
def test_a_reopened_log_gives_back_every_message_and_prompt(
    tmp_path_factory, history, budget, gaps
):
    store = tmp_path_factory.getbasetemp() / "promises.db"
    conversation, appended = started(budget, store=store), copy.deepcopy(history)
    try:
        sent = {prompt.number: requests(prompt) for prompt in play(conversation, history, gaps)}
        reopened = turnfold.open("p", store=store, budget=50_000)
        assert history == appended
        assert [message.original for message in reopened.messages[2:]] == appended
        for number, request in sent.items():
            assert requests(reopened.prompt_at(number)) == request
        explained = reopened.prompt_at(max(sent)).explain().messages
        assert [outcome.ref for outcome in explained] == [m.ref for m in reopened.messages]
        assert all(outcome.reason for outcome in explained)
    finally:
        conversation.delete()


def outside_quotes(text):
    """The lines that a Markdown reader would find outside fenced blocks that we labelled."""
    mark = None
    for line in text.split("\n"):
        if mark is None and (opening := re.fullmatch(r"(`{3,})quoted", line)):
            mark = opening[1]
        elif mark is None:
            yield line
        elif line.strip().startswith(mark):
            mark = None


@settings(max_examples=EXAMPLES)
@given(histories, budgets, gaps)
def test_tool_output_is_only_ever_a_tool_message_or_a_quotation(history, budget, gaps):
    for prompt in play(started(budget), history, gaps):
        for message in prompt.to_openai()["messages"]:
            if message["role"] != "tool":
                for block in blocks(message.get("content") or []):
                    assert TOOL_MARK not in "".join(outside_quotes(block.get("text", "")))


@settings(max_examples=EXAMPLES)
@given(histories, budgets, st.sampled_from(list(CHECKS)))
def test_fit_gives_a_valid_list_within_budget(history, budget, format):
    fitted = turnfold.fit(
        [{"role": "user", "content": "The task."}, *history], budget, format=format
    )
    if format == "anthropic" and fitted[-1]["role"] == "assistant":
        fitted.append({"role": "user", "content": "."})
        budget += 4
    elif format == "gemini" and fitted[-1]["role"] == "model":
        fitted.append({"role": "user", "parts": [{"text": "."}]})
        budget += 4
    request = {KEYS[format]: fitted}
    CHECKS[format](request)
    assert count_tokens(request) <= budget


@settings(max_examples=EXAMPLES // 2)
@given(histories, budgets, st.sampled_from(list(CHECKS)), st.booleans())
def test_fit_keeps_the_task_as_a_list_grows_or_is_fed_back(history, budget, format, fed_back):
    messages = [user("The task.")]
    for n, message in enumerate(history[:12]):
        messages += [message, *step(f"s{n}", 12)]
        fitted = turnfold.fit(messages, budget, format=format)
        request = {KEYS[format]: fitted}
        CHECKS[format](request)
        assert count_tokens(request) <= budget
        assert "The task." in json.dumps(fitted)
        messages = fitted if fed_back else messages


def thinking_is_bound(request, made_under):
    """Each signed block follows exactly the request that its model was given."""
    for at, message in enumerate(request["messages"]):
        for block in message["content"] if isinstance(message["content"], list) else ():
            if asked := made_under.get(block.get("signature")):
                before = {**request, "messages": request["messages"][:at]}
                assert extends(before, asked) and extends(asked, before)


TOOLS = [None, [{"name": "read", "description": filler("doc", 4)}]]
changes = st.one_of(
    st.tuples(st.just("append"), st.integers(1, 4)),
    st.tuples(st.just("reply"), st.sampled_from([0.8, 1.0, 1.4, 30])),
    st.tuples(st.just("reply"), st.just(1.0)),
    st.tuples(st.just("say"), words("asked")),
    st.tuples(st.just("pin"), st.sampled_from([1, 2, 12])),
    st.tuples(st.sampled_from(["unpin", "rewind", "tools", "overflow"]), st.integers(1, 6)),
)


@pytest.mark.filterwarnings("ignore::turnfold.TruncationWarning")
@settings(max_examples=EXAMPLES)
@given(histories, budgets, st.lists(changes, min_size=6, max_size=20))
@example(  # the refusal lowers the budget and drops the correction that had sized the prompt
    [{"role": "user", "content": ""}] * 4,
    700,
    [("append", 1), ("reply", 0.8), *[("append", 1)] * 3, ("overflow", 1)],
)
def test_the_promises_hold_while_everything_else_changes(history, budget, changes):
    conversation, tools = started(budget, model="gpt-5"), None
    prompt, sent, made_under, latest = conversation.prompt(), {}, {}, ""
    sent[1] = requests(prompt)
    for n, (change, amount) in enumerate(changes):
        match change:
            case "append":
                conversation.extend(history[:amount])
                history, latest = history[amount:], ""
            case "reply":
                made_under[f"sign{n}"] = prompt.to_anthropic()
                thinking = {"type": "thinking", "thinking": "Hm.", "signature": f"sign{n}"}
                use = {"type": "tool_use", "id": f"t{n}", "name": "read", "input": {}}
                used = int(count_tokens(prompt.to_openai()) * amount) + 20
                reply = {"role": "assistant", "type": "message", "content": [thinking, use]}
                conversation.append(reply | {"usage": {"input_tokens": used}})
                conversation.tool(filler(n, 10))
            case "say":
                conversation.user(f"Ask {n}: {amount}")
                latest = f"Ask {n}:"
            case "pin":
                conversation.pin(filler(f"pin {n}", amount))
            case "unpin":
                for ref in list(conversation.pins)[:amount]:
                    conversation.unpin(ref)
            case "rewind":
                conversation.rewind(max(2, len(conversation.messages) - amount))
                latest = ""
            case "tools":
                tools = TOOLS[amount % 2]
            case "overflow":
                assert conversation.overflowed("context_length_exceeded")
        before = sent[prompt.number]
        try:
            prompt = conversation.prompt(tools)
        except turnfold.BudgetTooSmall as error:
            assert error.needed > error.budget == conversation.budget
            return
        now = requests(prompt)
        assert prompt.tokens <= conversation.budget
        for format, request in now.items():
            CHECKS[format](request)
            assert count_tokens(request) * 0.75 <= conversation.budget
            assert prompt.fold_reason or extends(request, before[format])
        text = json.dumps(now["openai"])
        for kept in ("The task.", latest, *conversation.pins.values()):
            assert json.dumps(kept)[1:-1] in text, text
        thinking_is_bound(now["anthropic"], made_under)
        sent[prompt.number] = now
    assert {number: requests(conversation.prompt_at(number)) for number in sent} == sent
