import json

import pytest

import turnfold
from turnfold.server.prism.filters import excerpts, percent, rounded
from turnfold.server.prism.phrases import sighting
from turnfold.server.prism.prompts import Inspection


def test_the_pages_of_folded_messages_hold_each_once(step):
    conversation = turnfold.open(store=":memory:", budget=1_500)
    for n in range(120):
        if n % 9 == 0:
            conversation.user(f"Ask {n}")
        step(conversation, f"{n}.txt", f"text {n} " * 20)
    inspection = Inspection(conversation, 120, None)
    folded = [outcome for outcome in inspection.explanation.messages if outcome.fate == "folded"]
    pages = [inspection.history("folded", n + 1) for n in range(-(-len(folded) // 50))]
    assert len(pages) > 3
    assert [outcome for page in pages for outcome in page.items] == folded


def test_a_rewound_message_leaves_the_prompt_and_has_no_fate(step):
    conversation = turnfold.open(store=":memory:")
    conversation.user("Go")
    step(conversation, "a.txt", "a wrong turn")
    conversation.prompt()
    conversation.rewind(1)
    conversation.prompt()
    inspection = Inspection(conversation, 3, None)
    assert (len(inspection.left), inspection.just_folded) == (2, [])


@pytest.mark.parametrize(
    "phrase",
    ["French", "lighthouses", "aloud", "7.txt", "file 12 row 3 ", "file 30 row 899", "left out"],
)
def test_a_phrase_is_seen_in_just_the_calls_whose_requests_hold_it(run, phrase):
    held = [p.number for p in run.prompts if phrase in json.dumps(p.to_openai())]
    log = run.conversation._log
    with log.reading():
        seen = sighting(log, "main", phrase)
    assert [n for n in range(1, 41) if seen.holds(n)] == held != []


def test_excerpts_mark_their_lines_and_lose_no_text():
    pieces = list(excerpts("a\nb\nc\nd\ne", [(4, 9), (2, 2), (4, 4)]))
    assert "".join(text for text, _ in pieces) == "a\nb\nc\nd\ne"
    assert "".join(text for text, marked in pieces if marked) == "b\nd\ne"


def test_a_share_is_not_rounded_to_all_or_nothing():
    shares = [0, 0.001, 0.5, 0.998, 1, 1.2]
    assert list(map(percent, shares)) == ["0%", "<1%", "50%", ">99%", "100%", "120%"]


def test_numbers_round_into_the_next_unit():
    numbers = [0, 950, 1_000, 32_768, 999_900, 1_250_000]
    assert list(map(rounded, numbers)) == ["0", "950", "1k", "32.8k", "1M", "1.25M"]
