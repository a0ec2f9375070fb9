"""What is learned from reported usage, against scripted servers that count in their own ways."""

import random
import warnings

import pytest

import turnfold
from tests.support.histories import assistant, filler, opened
from tests.support.validators import count_tokens

pytestmark = pytest.mark.filterwarnings("ignore::turnfold.TruncationWarning")
PIN = "Never touch production."


def reply(tokens, model="qwen3:8b", **fields):
    choice = {"message": assistant("Noted.") | fields}
    return {"model": model, "choices": [choice], "usage": {"prompt_tokens": int(tokens)}}


def size(messages):
    return count_tokens({"messages": messages})


def talk(conversation, server, calls=20, lines=(40, 40), **fields):
    """Returns the true size of each prompt. `server` gives the usage to report for one."""
    sizes, seeded = [], random.Random(1)
    for n in range(calls):
        conversation.user(filler(n, seeded.randint(*lines)))
        messages = conversation.prompt().to_openai()["messages"]
        sizes.append(size(messages))
        conversation.append(reply(server(messages), **fields))
    return sizes


def drops_messages(window, scale):
    def server(messages):
        while size(messages) * scale > window and len(messages) > 2:
            del messages[1]
        return size(messages) * scale

    return server


def keeps_half(window, scale):
    return lambda messages: n if (n := size(messages) * scale) <= window else window // 2 + 2


def keeps_the_end(window, scale):
    return lambda messages: min(size(messages) * scale, window)


@pytest.mark.parametrize("server", [drops_messages, keeps_half, keeps_the_end])
@pytest.mark.parametrize(("window", "scale"), [(4_096, 1.0), (5_000, 1.15), (4_096, 0.85)])
@pytest.mark.parametrize("lines", [(40, 40), (5, 90)])
def test_a_window_that_is_enforced_in_silence_is_learned_and_fitted(server, window, scale, lines):
    conversation = opened(system="Rules.")
    conversation.pin(PIN)
    with pytest.warns(turnfold.TruncationWarning):
        sizes = talk(conversation, server(window, scale), lines=lines)
    assert 1 <= sum(n * scale > window for n in sizes) <= 3
    assert window / 2 < conversation.budget < window


@pytest.mark.parametrize("server", [drops_messages, keeps_half])
def test_it_is_learned_when_the_very_first_prompt_is_cut_and_outlasts_a_rewind(server, store):
    conversation = turnfold.open("job", store=store, system="Rules.")
    conversation.extend(m for n in range(20) for m in (assistant(filler(n, 40)),) * 2)
    sizes = talk(conversation, server(4_096, 1), calls=6)
    assert max(sizes[2:]) < 4_096
    conversation.rewind(3)
    assert turnfold.open("job", store=store).budget < 4_096
    assert turnfold.open("job", store=store, window=16_000).budget > 10_000


def test_where_nothing_can_fit_it_stops_and_says_why():
    conversation = opened(system=filler("rules", 500))
    with pytest.raises(turnfold.BudgetTooSmall, match="has turned out to take"):
        talk(conversation, keeps_the_end(4_096, 1), calls=3)


def only_new(messages):
    return size(messages[-1:] if len(messages) > 2 else messages)


def without_system(messages):
    return size(messages[len(messages) > 2 :])


def cold_at_times(messages):
    return size(messages) if len(messages) % 10 < 6 else only_new(messages)


def without_thinking(messages):
    return size([{"role": m["role"], "content": m["content"]} for m in messages])


def frugal(messages):
    return size(messages) * 0.6


@pytest.mark.parametrize(
    "server", [only_new, without_system, cold_at_times, without_thinking, frugal]
)
@pytest.mark.parametrize("lines", [(100, 100), (5, 150)])
def test_a_cache_or_another_way_of_counting_is_not_taken_for_a_cut(server, lines):
    conversation = opened(system=filler("rules", 200), budget=12_000)
    with warnings.catch_warnings(action="error" if server is only_new else "ignore"):
        talk(conversation, server, 14, lines, reasoning_content=filler("thought", 60))
    assert conversation.budget == 12_000


@pytest.mark.parametrize("added", [[31_000], [31_000] * 9, [5_000], [9_000, 20_000, 4_000]])
def test_usage_with_the_servers_own_additions_neither_stops_the_run_nor_lasts(added):
    conversation, extras = opened(system=filler("rules", 1_200)), iter(added)
    sizes = talk(conversation, lambda m: size(m) + next(extras, 0), len(added) + 2, (5, 5))
    assert conversation.prompt().tokens == pytest.approx(sizes[-1], rel=0.05)
    assert conversation.budget == 32_000


def test_a_surprise_is_believed_once_it_is_repeated():
    conversation = opened()
    talk(conversation, lambda messages: size(messages) + 5_000, 1)
    assert conversation.prompt().tokens < 1_000
    talk(conversation, lambda messages: size(messages) + 5_000, 1)
    assert conversation.prompt().tokens > 5_000


def test_what_is_learned_stays_with_its_model(store):
    def switched(model):
        return turnfold.open("job", store=store, model=model)

    talk(switched("small"), keeps_the_end(4_096, 1.3), 10, model="small-1")
    small = switched("small").budget
    assert switched("large").budget == 32_000 > 4_096 > small
    assert switched("large").overflowed("context_length_exceeded")
    talk(switched("large"), size, 1, model="large-1")
    assert switched("small").budget == small != switched("large").budget < 32_000
