import pytest

import turnfold
from tests.support.billing import MODEL, Biller, response
from turnfold.conversation.context import log_of
from turnfold.store import journal

HELLO = [{"type": "text", "text": "Hello"}]
USAGE = {
    "input_tokens": 1_000,
    "cache_read_input_tokens": 20_000,
    "cache_creation_input_tokens": 4_000,
    "output_tokens": 500,
}
COST = (1_000 * 3 + 20_000 * 0.3 + 4_000 * 3.75 + 500 * 15) / 1e6


def started(budget=150_000):
    conversation = turnfold.open(store=":memory:", budget=budget, system="Be careful. " * 1_500)
    conversation.user("Read every file.")
    return conversation


def worked(calls, budget):
    conversation, biller = started(budget), Biller()
    for _ in range(calls):
        biller.call(conversation)
    return conversation


def test_tokens_and_money_are_as_reported_by_model_and_context():
    conversation = started()
    conversation.append(response(HELLO, USAGE))
    side = conversation.contexts.get_context("side")
    side.user("Hi")
    side.append(response(HELLO, USAGE, "claude-haiku-4-5"))
    bill = conversation.usage
    assert (bill.calls, bill.input_tokens, bill.output_tokens) == (2, 50_000, 1_000)
    assert (bill.cache_read_tokens, bill.cache_write_tokens) == (40_000, 8_000)
    assert bill.cached_share == 0.8
    assert bill.by_model[MODEL].cost == pytest.approx(COST)
    assert bill.by_context["side"].cost == pytest.approx(COST / 3)
    assert bill.cost == pytest.approx(COST * 4 / 3)


def test_a_write_for_an_hour_costs_more():
    conversation = started()
    hour = {"cache_creation": {"ephemeral_1h_input_tokens": 4_000}}
    conversation.append(response(HELLO, USAGE | hour))
    assert conversation.usage.cost == pytest.approx(COST + 4_000 * (6 - 3.75) / 1e6)


def test_an_unknown_price_is_never_zero():
    conversation = started()
    conversation.append(response(HELLO, USAGE, "my-own-model"))
    assert conversation.usage.cost is None
    assert "unknown" in conversation.usage.summary()[1]
    conversation.user("Again")
    conversation.append(response(HELLO, USAGE))
    bill = conversation.usage
    assert (bill.cost, bill.unpriced_calls, bill.known_cost) == (None, 1, pytest.approx(COST))
    assert "leaves out 1 call" in bill.summary()[-1]


def test_a_reply_without_usage_is_a_call_of_unknown_cost():
    conversation = started()
    conversation.prompt()
    conversation.assistant("Hello")
    conversation.assistant("And more of the same reply")
    bill = conversation.usage
    assert (bill.calls, bill.cost) == (1, None)
    assert bill.summary() == ["1 model call. No usage was reported."]


def test_a_reply_of_several_items_is_one_call():
    conversation = started()
    conversation.prompt()
    said = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "a"}],
    }
    output = [{"type": "reasoning", "id": "rs_1", "summary": []}, said]
    reported = {"input_tokens": 8_000, "output_tokens": 100}
    conversation.append(
        {"object": "response", "model": "gpt-5", "output": output, "usage": reported}
    )
    (charge,) = conversation.usage.charges
    assert (charge.number, charge.cost) == (1, pytest.approx(0.011))


def test_a_reply_that_was_taken_back_was_still_paid_for_but_one_rolled_back_is_not_counted():
    conversation = started()
    conversation.append(response(HELLO, USAGE))
    conversation.rewind(2)
    with pytest.raises(ZeroDivisionError), log_of(conversation).writing():
        conversation.append(response(HELLO, USAGE))
        assert conversation.usage.calls == 2
        raise ZeroDivisionError
    conversation.user("Other words")
    conversation.user("And more")
    assert conversation.usage.calls == 1


def test_with_no_fold_the_estimate_is_the_bill():
    bill = worked(10, 150_000).usage
    assert bill.estimate_without == pytest.approx(bill.cost)
    assert bill.summary()[1].endswith("about the same.")


@pytest.mark.parametrize("budget", [12_000, 30_000])
def test_the_estimate_is_near_what_the_same_calls_cost_unfolded(budget):
    folded, whole = worked(45, budget).usage, worked(45, 150_000).usage
    assert folded.cost != pytest.approx(whole.cost, rel=0.02)
    assert 0.9 < folded.estimate_without / whole.cost < 1.02


def test_it_says_so_when_a_fold_cost_more_than_it_saved():
    conversation, biller = started(), Biller()
    pin = conversation.pin("Be quick.")
    for _ in range(3):
        biller.call(conversation)
    conversation.unpin(pin)  # the next prompt is written anew, and is hardly shorter
    biller.call(conversation)
    assert "turnfold cost" in conversation.usage.summary()[1]


def test_the_imagined_client_summarises_near_its_window():
    conversation, biller = started(20_000), Biller()
    for _ in range(12):
        biller.call(conversation)
        conversation.user("word " * 30_000)
    everything = conversation.prompt().full_tokens
    assert everything > 350_000
    assert conversation.usage.charges[-1].cost_without < 0.3e-6 * 200_000 + 3.75e-6 * 60_000


def test_turnfolds_own_tools_and_rounds_count_against_it():
    conversation, biller = started(), Biller()
    for name in ("read", "turnfold_search", "read"):
        biller.call(conversation, conversation.tools(), name)
    first, hidden, last = conversation.usage.charges
    assert hidden.cost > hidden.cost_without == 0
    assert first.cost_without < first.cost
    plain = worked(2, 150_000).usage
    assert first.cost_without + last.cost_without == pytest.approx(plain.cost, rel=0.05)


def test_a_miss_is_judged_by_the_lifetime_that_the_program_gave(monkeypatch):
    conversation, biller = turnfold.open(store=":memory:", cache={"ttl": 60}), Biller()
    conversation.user("Read every file. " * 1_500)
    biller.call(conversation)
    later = journal._now() + 120_000_000
    monkeypatch.setattr(journal, "_now", lambda: later)
    biller.last = []
    biller.call(conversation)
    assert conversation.usage.charges[-1].miss == "the cache had expired, after 2 minutes"


def test_each_cache_miss_names_its_cause(monkeypatch):
    conversation, biller = started(), Biller()
    biller.call(conversation)
    biller.call(conversation)
    biller.last = []
    biller.call(conversation)
    later = journal._now() + 720_000_000
    monkeypatch.setattr(journal, "_now", lambda: later)
    biller.last = []
    biller.call(conversation)
    biller.call(conversation, [{"name": "grep", "parameters": {"type": "object"}}])
    biller.model, biller.last = "claude-haiku-4-5", []
    biller.call(conversation)
    assert [charge.miss for charge in conversation.usage.charges] == [
        "it is the first call",
        "",
        "the provider dropped it, or a setting of the request changed",
        "the cache had expired, after 12 minutes",
        "it was folded, because the tools changed",
        "the model changed",
    ]
