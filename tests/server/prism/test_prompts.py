import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import turnfold
from turnfold.conversation.inspection import Inspection
from turnfold.server.prism.call import CallLayout, sent_of
from turnfold.server.prism.highlights import Phrase, pieces, sent_spans, visible
from turnfold.server.prism.renderer import percent, rounded


def test_the_pages_of_folded_messages_hold_each_once(step):
    conversation = turnfold.open(store=":memory:", budget=1_500)
    for n in range(120):
        if n % 9 == 0:
            conversation.user(f"Ask {n}")
        step(conversation, f"{n}.txt", f"text {n} " * 20)
    inspection = CallLayout(Inspection(conversation), "main", 120, None)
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
    inspection = CallLayout(Inspection(conversation), "main", 3, None)
    assert (len(inspection.left), inspection.just_folded) == (2, [])


@pytest.mark.parametrize(
    "phrase",
    ["French", "lighthouses", "aloud", "7.txt", "file 12 row 3 ", "file 30 row 899", "left out"],
)
def test_a_phrase_is_seen_in_just_the_calls_whose_requests_hold_it(run, phrase):
    held = [p.number for p in run.prompts if phrase in json.dumps(p.to_openai())]
    seen = Inspection(run.conversation).sighting("main", Phrase.of(phrase))
    assert [n for n in range(1, 41) if seen.holds(n)] == held != []


def marks(text, spans):
    return [piece for piece, marked in pieces(text, spans) if marked]


@pytest.mark.parametrize(
    ("recorded", "typed", "marked"),
    [
        (
            "\x1b[31mFAILED\x1b[0m a.py::\x1b[1mlogin\x1b[0m!",
            "failed a.py::login",
            "FAILED a.py::login",
        ),
        (r'{"e": "Cannot open \"c.yml\""}', 'open "c.yml"', r"open \"c.yml\""),
        (json.dumps(json.dumps('at "C:\\new"\n x')), '"C:\\new" x', r"\\\"C:\\\\new\\\"\\n x"),
        (json.dumps("\x1b[31mé 😀\x1b[0m end."), "É 😀 end", r"\u00e9 \ud83d\ude00\u001b[0m end"),
        (r"in C:\new\table", r"c:\new\table", r"C:\new\table"),
        ("un cafe\u0301 noir", "CAFÉ", "cafe\u0301"),
        ("Vie\u0302\u0323t, Straße", "việt, strasse", "Vie\u0302\u0323t, Straße"),
        ("the ﬁle\u00a0Ａ1 co\u00addes.", "file a1 codes", "ﬁle\u00a0Ａ1 co\u00addes"),
        ("un café", "cafe", None),
        ("now here", "nowhere", None),
        (r"bad \uZZZZ \ud800 escapes", "escapes", "escapes"),
    ],
)
def test_a_phrase_is_found_and_highlighted_as_a_person_reads_it(recorded, typed, marked):
    phrase = Phrase.of(typed)
    assert phrase(recorded) == bool(marked)
    assert marks(recorded, phrase.spans(recorded)) == ([marked] if marked else [])


PIECES = st.sampled_from([*'\\"n é\u0301\u00adﬁ', "\x1b[1m", r"\u001b[0m", r"\u00e9"])


@given(st.lists(PIECES).map("".join), st.text('n"éf', min_size=1, max_size=2))
def test_highlights_lose_no_text_and_agree_with_the_answer(recorded, typed):
    phrase = Phrase.of(typed)
    found = list(pieces(recorded, phrase.spans(recorded)))
    assert "".join(piece for piece, _ in found) == visible(recorded)
    assert any(marked for _, marked in found) == phrase(recorded)


def test_only_what_was_sent_is_highlighted():
    line = " ".join(f"word{n}" for n in range(700))
    one, other = "word10 word11 word12", "word500 word501 word502"
    text, sent = f"a\nb\nc\n{line}\ne", f"Quoted:\n-- lines 2-4\nb\nc\n…\n{one}\n…\n{other}\n```"
    assert marks(text, sent_spans(text, [(2, 2), (4, 4)], [sent])) == ["b", one, other]
    same = "same line\n" * 50 + "same line"
    clipped = "same line\nsame line\n[… lines 3-49 left out, ref a1 …]\nsame line\nsame line"
    assert sorted(sent_spans(same, [], [clipped])) == [(0, 19), (len(same) - 19, len(same))]


def test_a_share_is_not_rounded_to_all_or_nothing():
    shares = [0, 0.001, 0.5, 0.998, 1, 1.2]
    assert list(map(percent, shares)) == ["0%", "<1%", "50%", ">99%", "100%", "120%"]


def test_numbers_round_into_the_next_unit():
    numbers = [0, 950, 1_000, 32_768, 999_900, 1_250_000]
    assert list(map(rounded, numbers)) == ["0", "950", "1k", "32.8k", "1M", "1.25M"]


def test_whatever_a_fold_sends_in_part_has_just_that_part_highlighted():
    conversation = turnfold.open(store=":memory:", budget=3_000)
    inspection, fates = Inspection(conversation), set()
    for n in range(14):
        conversation.user(" ".join(f"Handle item_{n}_{i}." for i in range(3 if n % 3 else 90)))
        conversation.assistant(tool_calls=[{"name": "read", "arguments": {"path": f"{n % 5}.py"}}])
        conversation.tool("\n".join(f"def func_{n}_{i}(x): return x" for i in range(30)))
        prompt = conversation.prompt()
        conversation.assistant(" ".join(f"Did job_{n}_{i}." for i in range(50)))
        request = "\n".join(block.text for block in prompt.explain().blocks)
        for outcome in prompt.explain().messages:
            if outcome.fate in ("clipped", "excerpted"):
                text = conversation.recall(outcome.ref)
                spans = sent_of(prompt, outcome.ref, inspection.seq_of(outcome.ref), text)
                marked, name = marks(text, spans), r"\w+_\d+_\d+[.(]"
                # Pieces that were sent apart, in the thread and as an excerpt, may touch.
                assert marked and all(word in request for word in " ".join(marked).split())
                sent = {each for each in re.findall(name, text) if each in request}
                assert set(re.findall(name, " ".join(marked))) == sent
                fates.add(outcome.fate)
    assert "clipped" in fates
