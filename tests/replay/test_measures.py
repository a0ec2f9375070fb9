import json

import pytest

import turnfold
from tests.support.runs import chat_run, listing, step
from tests.support.validators import count_text
from turnfold.messages import ToolCall
from turnfold.replay.files import decode
from turnfold.replay.measures import Call, Score, figures, replay
from turnfold.replay.needs import Needs
from turnfold.replay.transcripts import transcripts_in

LINE = "total = add_prices(basket, tax_rate)"


def replayed(run, budget):
    (transcript,) = transcripts_in(decode(json.dumps(run).encode(), "run.json"))
    conversation = turnfold.open(store=":memory:", budget=budget)
    return replay(transcript, conversation, lambda done: None), conversation


def needs(earlier, **arguments):
    return Needs.of([ToolCall("c", "edit", json.dumps(arguments))], earlier)


def test_needs_are_the_names_and_long_lines_that_an_action_copied():
    found = needs(
        f"see src/till.py, basket\n{LINE}", path="src/till.py.", old=f"  {LINE}\nnew_name"
    )
    assert found.names == ["src/till.py", "add_prices", "tax_rate"]
    assert found.lines == [LINE]


def test_a_name_counts_as_present_only_amid_the_words_that_stood_around_it():
    found = needs("first in src/till.py here\nthen src/till.py again", path="src/till.py")
    assert found.missing_from("names: src/till.py") == (1, 0)
    assert found.missing_from("first in src/till.py here") == (0, 0)


def test_shares_are_worked_out_from_the_scores_and_the_prices():
    def call(everything, turnfold, is_over, needs=0, lines=0):
        scores = {"everything": everything, "trimming": everything, "turnfold": turnfold}
        return Call(scores, is_over, needs, lines)

    calls = [
        call(Score(100, 0), Score(100, 0), False),
        call(Score(300, 100), Score(100, 0, True, True, 1), True, 5, 4),
        call(Score(400, 300), Score(200, 100), True, 1),
    ]
    assert figures(calls, read=0.5, write=1)["policies"]["turnfold"] == {
        "peak_tokens": 200,
        "folds": 1,
        "input_tokens": 400,
        "cache_share": 25.0,
        "input_cost": round(100 * 350 / 600, 1),
        "over_budget": {
            "input_tokens": 300,
            "cache_share": 33.3,
            "input_cost": 50.0,
            "starved_calls": 1,
            "starved": 50.0,
            "lines_missing": 25.0,
        },
    }


def test_a_run_that_fits_is_sent_whole_by_every_policy():
    result, _ = replayed(chat_run(3), 32_000)
    assert len(result.calls) == 4
    assert all(len(set(call.scores.values())) == 1 for call in result.calls)
    opening = count_text("Be careful.") + count_text("Mend the café's till.") + 2 * 3
    assert result.calls[0].scores["turnfold"] == Score(opening, 0)
    assert result.calls[1].scores["turnfold"].cached == opening


def test_trimming_breaks_the_cache_at_every_call_and_turnfold_only_at_a_fold():
    result, conversation = replayed(chat_run(40), 3_000)
    over = [call.scores for call in result.calls if call.is_over]
    assert len(over) > 20
    assert all(max(s["trimming"].tokens, s["turnfold"].tokens) <= 3_000 for s in over)
    assert all(s["trimming"].cached == result.calls[0].scores["trimming"].tokens for s in over)
    for number, (before, call) in enumerate(zip(result.calls, result.calls[1:], strict=False), 2):
        ours = call.scores["turnfold"]
        assert ours.folded == bool(conversation.prompt_at(number).fold_reason)
        assert ours.folded == (ours.cached < before.scores["turnfold"].tokens)


@pytest.mark.parametrize(("source", "starved"), [(0, True), (39, False)])
def test_a_call_is_starved_when_its_prompt_lacks_what_it_copied(source, starved):
    edit = step(99, {"old": listing(source).splitlines()[5]}, "ok", "edit")
    last = replayed([*chat_run(40)[:-1], *edit], 3_000)[0].calls[-1]
    assert (last.needs, last.lines) == (2, 1)
    assert (last.scores["trimming"].starved, last.scores["everything"].starved) == (starved, False)
    assert last.scores["trimming"].lines_missing == starved


def test_recorded_usage_and_models_do_not_correct_the_count():
    def as_response(message):
        usage = {"prompt_tokens": 50_000}
        return {"model": "claude-opus-4", "choices": [{"message": message}], "usage": usage}

    run = chat_run(5)
    with_usage = [as_response(m) if m["role"] == "assistant" else m for m in run]
    (plain, _), (used, conversation) = replayed(run, 3_000), replayed(with_usage, 3_000)
    assert used == plain
    assert conversation.prompt_at(6).tokens == used.calls[5].scores["everything"].tokens


def test_tools_take_room_in_every_policy():
    tools = [{"name": "read", "description": "Reads a file. " * 50}]
    bare, _ = replayed(chat_run(1), 3_000)
    armed, _ = replayed({"messages": chat_run(1), "tools": tools}, 3_000)
    pairs = zip(armed.calls[0].scores.values(), bare.calls[0].scores.values(), strict=True)
    (extra,) = {with_tools.tokens - without.tokens for with_tools, without in pairs}
    assert extra > 200


def test_a_loop_is_reported_with_its_call_and_the_calls_that_it_wasted():
    stuck = [m for n in range(10, 15) for m in step(n, {"command": "make"}, "No rule.")]
    result, _ = replayed([*chat_run(2)[:-1], *stuck], 32_000)
    (loop,) = result.loops
    assert (loop.call, loop.kind, loop.level) == (5, "repetition", "block")
    assert (loop.wasted_calls, result.wasted_calls, result.loops_seen) == (4, 4, 1)
