"""When a prompt that fits is changed all the same: rules for results, `auto`, and rewinds."""

import json

import pytest

import turnfold
from tests.support.histories import (
    assistant,
    call,
    calling,
    filler,
    opened,
    result,
    step,
    text_of,
    user,
    work,
)
from tests.support.validators import check_anthropic, extends

RULES = {"law": "keep", "view_*": "latest"}
CACHE = {"read": 0.1, "write": 1.25, "ttl": 300}


def browsing(pages, laws=(1,)):
    history = [user("Work through the queue.")]
    for n in range(pages):
        if n in laws:
            history += [calling(call(f"l{n}", "law", n=n)), result(f"l{n}", filler(f"law{n}", 25))]
        history += [calling(call(f"v{n}", f"view_{n % 2}", n=n)), result(f"v{n}", filler(n, 60))]
    return history


def test_an_outdated_result_leaves_at_once_with_a_ref_and_the_prefix_stays_cached():
    conversation, history = opened(results=RULES), browsing(8)
    for end in range(1, len(history) + 1, 2):
        conversation.sync(history[:end])
        prompt = conversation.prompt()
    text, why = text_of(prompt), prompt.explain()
    assert filler(7, 60) in text and not any(f"row 5 of {n}:" in text for n in range(7))
    outdated = [outcome for outcome in why.messages if "latest" in outcome.reason]
    assert len(outdated) == 7 and conversation.recall(outdated[0].ref) == filler(0, 60)
    assert outdated[0].ref in text and all(block.cached for block in why.blocks[:-3])


def test_an_outdated_result_stays_while_taking_it_out_would_cost_more():
    conversation = opened(results=RULES)
    conversation.extend([user("Go."), calling(call("a", "view_a")), result("a", filler("old", 5))])
    before = work(conversation, 20)[-1]
    conversation.extend([calling(call("b", "view_a")), result("b", "new")])
    assert extends(conversation.prompt().to_openai(), before.to_openai())
    assert "of old" not in text_of(conversation.prompt(fold=True))


@pytest.mark.parametrize("way", ["conversation", "fit"])
def test_kept_results_stay_quoted_and_the_oldest_go_first(way):
    history = [*browsing(12, laws=range(12)), *(m for n in range(40) for m in step(f"s{n}"))]
    if way == "fit":
        messages = turnfold.fit(history, 4_000, results=RULES)
    else:
        conversation = opened(budget=4_000, results=RULES)
        conversation.extend(history)
        messages = conversation.prompt().to_openai()["messages"]
    text = "\n".join(message["content"] or "" for message in messages)
    whole = [n for n in range(12) if filler(f"law{n}", 25) in text]
    assert 2 <= len(whole) < 12 and whole == list(range(12 - len(whole), 12))
    assert text.rindex("```quoted", 0, text.index("of law11")) > text.find("Work through")
    assert "row 5 of 3:" not in text


@pytest.mark.parametrize(
    "setting", [{"results": {"a": "forever"}}, {"results": ["a"]}, {"cache": {"ttl": "5m"}}]
)
def test_a_bad_rule_or_price_is_refused(setting):
    with pytest.raises(turnfold.InvalidInput):
        opened(**setting)


def auto(now, **settings):
    conversation = opened(budget="auto", window="200k", clock=lambda: now[0], **settings)
    conversation.user("Go.")
    return conversation


def first_fold(read):
    conversation = auto([1.0], cache=CACHE | {"read": read})
    return next(p for n in range(200) if (p := work(conversation, 1, 200, n)[0]).fold_reason)


def test_auto_folds_below_the_window_and_later_where_cached_tokens_are_cheaper():
    dear, cheap = first_fold(0.1), first_fold(0.025)
    assert dear.full_tokens < cheap.full_tokens < cheap.budget
    figures = dear.explain().figures
    assert figures["expected saving"] >= figures["expected cost"] > 0


def test_auto_folds_when_the_cache_has_expired_unless_replies_show_that_it_lasts():
    def after_a_pause(conversation):
        now[0] += 400
        return work(conversation, 1, start=conversation.prompt_count)[0]

    now = [1.0]
    believing, taught = auto(now, cache=CACHE), auto(now, cache=CACHE)
    work(taught, 4, 200)
    tokens = after_a_pause(taught).tokens
    usage = {"prompt_tokens": tokens, "prompt_tokens_details": {"cached_tokens": tokens - 300}}
    taught.append({"choices": [{"message": assistant("Hm.")}], "usage": usage})
    assert not any(p.fold_reason for p in (*work(believing, 16, 200), *work(taught, 12, 200, 9)))
    assert after_a_pause(taught).fold_reason is None
    assert "expired" in after_a_pause(believing).fold_reason


def test_auto_takes_the_models_window_or_says_once_that_it_is_unknown(caplog):
    assert opened(budget="auto", model="gpt-4o").budget == 112_000
    assert opened(model="gpt-4").budget < 8_192 < opened(model="gpt-4o").budget == 32_000
    conversation = opened(budget="auto", model="our-own-model")
    work(conversation, 3)
    assert conversation.budget == 32_000 and len(caplog.messages) == 1


def test_a_number_means_a_ceiling_again_after_auto(tmp_path):
    turnfold.open(store=tmp_path / "s.db", budget="auto", window="200k")
    assert turnfold.open(store=tmp_path / "s.db").budget == 175_000
    conversation = turnfold.open(store=tmp_path / "s.db", budget="150k")
    assert not any(prompt.fold_reason for prompt in work(conversation, 50, 200))


def test_after_a_side_question_the_prompt_goes_on_from_where_it_stood():
    conversation = opened(budget=3_000)
    conversation.user("Go.")
    before = work(conversation, 30)[-1]
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "signed"}
    conversation.append(assistant([thought, {"type": "text", "text": "Done."}]))
    length = len(conversation.messages)
    conversation.user("Guess what I will type. " + filler("aside", 150))
    assert conversation.prompt().fold_reason
    conversation.rewind(length)
    conversation.user("Next.")
    after = conversation.prompt()
    assert extends(after.to_openai(), before.to_openai()) and "Guess" not in text_of(after)
    check_anthropic(request := after.to_anthropic())
    assert "signed" in json.dumps(request)


def test_a_message_that_came_during_a_reply_is_still_to_be_answered(tmp_path):
    one, other = (turnfold.open(store=tmp_path / "s.db") for _ in range(2))
    one.user("Cancel my order.")
    one.prompt()
    other.user("No wait, keep it.")
    one.assistant("I will cancel it.")
    assert not other.finished
    assert other.prompt().to_openai()["messages"][-1]["content"].endswith("No wait, keep it.")
    other.assistant("It stays.")
    assert one.finished


def test_every_result_under_keep_stays_though_the_calls_are_alike_and_one_sounds_like_an_error():
    conversation, pages = (
        opened(budget=4_000, results={"next": "keep"}),
        ["Failed payments: no.", "B", "C"],
    )
    conversation.user("Go.")
    for n, page in enumerate(pages):
        conversation.extend([calling(call(f"p{n}", "next")), result(f"p{n}", filler(page, 5))])
    assert all(filler(page, 5) in text_of(work(conversation, 40)[-1]) for page in pages)
