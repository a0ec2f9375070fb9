"""The promises, over arbitrary histories, judged by validators that share no code with turnfold."""

import copy
import os
import re

from hypothesis import given, settings
from hypothesis import strategies as st

import turnfold
from tests.support.histories import TOOL_MARK, histories, opened
from tests.support.validators import CHECKS, count_tokens, extends

EXAMPLES = int(os.environ.get("TURNFOLD_EXAMPLES", 60))
budgets = st.sampled_from([200, 350, 700, 1_500, 6_000])
gaps = st.lists(st.integers(1, 5), min_size=24, max_size=24)


def requests(prompt):
    return {
        "openai": prompt.to_openai(),
        "responses": prompt.to_responses(),
        "anthropic": prompt.to_anthropic(),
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
@given(histories, budgets, gaps)
def test_every_prompt_fits_is_valid_and_extends_the_last_until_a_fold(history, budget, gaps):
    before = None
    for prompt in play(started(budget), history, gaps):
        now = requests(prompt)
        assert prompt.tokens <= budget
        for format, request in now.items():
            CHECKS[format](request)
            assert count_tokens(request) <= budget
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
    *_, prompt = play(started(budget), history, gaps)
    for block in prompt.explain().blocks:
        if block.role != "tool":
            assert TOOL_MARK not in "".join(outside_quotes(block.text))


@settings(max_examples=EXAMPLES)
@given(histories, budgets, st.sampled_from(list(CHECKS)))
def test_fit_gives_a_valid_list_within_budget(history, budget, format):
    fitted = turnfold.fit(
        [{"role": "user", "content": "The task."}, *history], budget, format=format
    )
    if format == "anthropic" and fitted[-1]["role"] == "assistant":
        fitted.append({"role": "user", "content": "."})
        budget += 4
    request = {"input" if format == "responses" else "messages": fitted}
    CHECKS[format](request)
    assert count_tokens(request) <= budget
