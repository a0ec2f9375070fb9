import json
from itertools import pairwise
from unittest import mock

import pytest

from tests.support.runs import chat_run, listing, step
from tests.support.validators import count_text
from turnfold.events.core import Reason
from turnfold.messages import ToolCall
from turnfold.replay.files import File, values_in
from turnfold.replay.measures import POLICIES, TRIED, Call, Replay, figures
from turnfold.replay.needs import Needs
from turnfold.replay.tariffs import Options, Score
from turnfold.replay.transcripts import transcripts_in

LINE = "total = add_prices(basket, tax_rate)"


def replay_of(run, budget, tried=()):
    """Each other budget that is `tried` replays the run once more."""
    (transcript,) = transcripts_in(values_in(File("run.json", json.dumps(run))))
    with mock.patch("turnfold.replay.measures.TRIED", tried):
        replay = Replay(transcript, Options(budget), set())
    for turn in replay.turns:
        replay.take(turn)
    return replay


def calls_of(run, budget=32_000, tried=TRIED):
    return replay_of(run, budget, tried).calls


def billed(run, *, unrecorded=20_000, pause=10, cached=lambda n, size: size, model="gpt-5"):
    """The run as whole responses, whose usage has a system prompt that the run lacks."""
    sizes = [call.scores["client"].tokens + unrecorded for call in calls_of(run, 10**6, ())]
    replies = [place for place, message in enumerate(run) if message["role"] == "assistant"]
    run = list(run)
    for n, (place, size, before) in enumerate(zip(replies, sizes, [0, *sizes], strict=False)):
        details = {"cached_tokens": cached(n, before)}
        usage = {"prompt_tokens": size, "completion_tokens": 40, "prompt_tokens_details": details}
        head = {"model": model, "created": 1_770_000_000 + n * pause, "usage": usage}
        run[place] = {**head, "choices": [{"message": run[place]}]}
    return run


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


def test_the_best_budget_is_the_cheapest_that_starves_few_calls():
    def call(**costs):
        scores = dict.fromkeys(POLICIES, Score(1, 0, 100))
        scores |= {int(name[1:]): Score(1, 0, c, starved=c < 50) for name, c in costs.items()}
        return Call(scores, 1, 0, None, None)

    totals = figures([call(_8=40, _16=70, _32=90)])
    assert [(each["budget"], each["bill"]) for each in totals["budgets"]] == [
        (8, 40),
        (16, 70),
        (32, 90),
    ]
    assert (totals["best"], totals["policies"]["turnfold"]["cost"]) == (16, None)
    assert figures([call(_8=40, _16=103)])["best"] is None


def test_a_run_that_fits_is_sent_whole_by_every_policy():
    calls = calls_of(chat_run(3))
    assert len(calls) == 4
    assert all(len(set(call.scores.values())) == 1 for call in calls)
    opening = count_text("Be careful.") + count_text("Mend the café's till.") + 2 * 3
    first, second = (call.scores["turnfold"] for call in calls[:2])
    assert (first.tokens, first.cached, second.cached) == (opening, 0, opening)


def test_the_client_costs_what_was_billed_with_the_prompt_that_the_file_lacks():
    run = billed(chat_run(30), cached=lambda n, size: 0 if n == 9 else size)
    totals = figures(calls_of(run))
    assert totals["policies"]["client"]["cost"] == pytest.approx(totals["reported_cost"])
    assert totals["policies"]["turnfold"]["bill"] == 100
    assert replay_of(run, 32_000).terms.unrecorded == 20_000


def test_the_unrecorded_prompt_and_the_replies_make_a_saving_smaller():
    bare, whole = (calls_of(billed(chat_run(150), unrecorded=n), 4_000, ()) for n in (0, 40_000))
    assert (
        figures(bare)["policies"]["turnfold"]["bill"] + 15
        < figures(whole)["policies"]["turnfold"]["bill"]
    )


def test_a_miss_that_the_client_had_is_a_miss_for_every_policy():
    calls = calls_of(billed(chat_run(30), cached=lambda n, size: 500 if n == 20 else size), 3_000)
    assert {score.cached for score in calls[20].scores.values()} == {500}


@pytest.mark.parametrize(("pause", "is_warm"), [(290, True), (310, False)])
def test_without_usage_the_times_say_when_the_cache_expired(pause, is_warm):
    run = [
        {k: v for k, v in m.items() if k != "usage"}
        for m in billed(chat_run(2), pause=pause, model="")
    ]
    assert [bool(score.cached) for score in calls_of(run)[1].scores.values()] == [is_warm] * 7


def test_a_client_that_summarised_pays_for_it_and_goes_on_from_less():
    run = billed(chat_run(100), unrecorded=1_000)
    for reply in run[2 + 2 * 80 :: 2]:
        reply["usage"]["prompt_tokens"] -= 17_000
    client = [call.scores["client"] for call in calls_of(run, tried=())]
    assert [n for n, score in enumerate(client) if score.folded] == [80]
    assert client[-1].tokens == run[-1]["usage"]["prompt_tokens"]
    assert client[80].cost > 4 * client[79].cost


def test_without_usage_the_client_is_not_taken_to_outgrow_its_window():
    run = [m for n in range(12) for m in step(n, {}, f"word{n} " * 10_000)]
    client = figures(calls_of([*chat_run(0)[:2], *run]))["policies"]["client"]
    assert (client["folds"], client["peak_tokens"] <= 160_000) == (1, True)


def test_trimming_breaks_the_cache_at_every_call_and_turnfold_only_at_a_fold():
    replay = replay_of(chat_run(40), 3_000)
    calls, conversation = replay.calls, replay.conversation
    over = [call.scores for call in calls if call.scores["client"].tokens > 3_000]
    assert len(over) > 20
    assert all(max(s["trimming"].tokens, s["turnfold"].tokens) <= 3_000 for s in over)
    assert all(s["trimming"].cached == calls[0].scores["trimming"].tokens for s in over)
    for number, (before, call) in enumerate(pairwise(calls), 2):
        ours = call.scores["turnfold"]
        assert ours.folded == bool(conversation.prompt_at(number).fold_reason)
        assert ours.folded == (ours.cached < before.scores["turnfold"].tokens)


@pytest.mark.parametrize(("source", "starved"), [(0, True), (39, False)])
def test_a_call_is_starved_when_its_prompt_lacks_what_it_copied(source, starved):
    edit = step(99, {"old": listing(source).splitlines()[5]}, "ok", "edit")
    last = calls_of([*chat_run(40)[:-1], *edit], 3_000)[-1]
    assert (last.needs, last.lines) == (2, 1)
    assert last.scores["trimming"].starved == starved
    assert last.scores["trimming"].lines_missing == starved


def test_auto_folds_by_the_runs_own_clock():
    def cold_folds(pause):
        replay = replay_of(billed(chat_run(140), pause=pause), "auto")
        calls = replay.calls
        reasons = (replay.conversation.prompt_at(n + 1).fold_reason for n in range(len(calls)))
        return sum(reason == Reason.COLD for reason in reasons)

    assert cold_folds(10) == 0 < cold_folds(1_000)


def test_tools_take_room_in_every_policy():
    tools = [{"name": "read", "description": "Reads a file. " * 50}]
    bare = calls_of(chat_run(1), 3_000)
    armed = calls_of({"messages": chat_run(1), "tools": tools}, 3_000)
    pairs = zip(armed[0].scores.values(), bare[0].scores.values(), strict=True)
    (extra,) = {with_tools.tokens - without.tokens for with_tools, without in pairs}
    assert extra > 200


def test_a_loop_is_reported_with_its_call_and_the_calls_that_it_wasted():
    stuck = [m for n in range(10, 15) for m in step(n, {"command": "make"}, "No rule.")]
    replay = replay_of([*chat_run(2)[:-1], *stuck], 32_000)
    seen = replay.run().figures
    (loop,) = seen["loops"]
    assert (loop["call"], loop["kind"], loop["level"]) == (5, "repetition", "block")
    assert (loop["wasted_calls"], seen["wasted_calls"], seen["loops_seen"]) == (4, 4, 1)
