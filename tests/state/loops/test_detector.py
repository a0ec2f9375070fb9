"""The patterns, each through a lone detector and through a conversation. Replies are scripted."""

import itertools
import json
import random
import uuid
from pathlib import Path

import msgspec
import pytest

import turnfold
from turnfold import InvalidInput, LoopDetector


class Agent:
    def __init__(self, loops, append):
        self.loops, self.append, self._ids = loops, append, itertools.count()

    def batch(self, *steps, text="", error=False):
        ids = [f"c{next(self._ids)}" for _ in steps]
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": as_json(args)}}
            for id, (name, args, _) in zip(ids, steps, strict=True)
        ]
        self.append({"role": "assistant", "content": text, "tool_calls": calls})
        levels = []
        for id, (*_, result) in zip(ids, steps, strict=True):
            self.append({"role": "tool", "tool_call_id": id, "content": result, "is_error": error})
            levels.append(self.loops.verdict.level)
        return levels

    def run(self, steps, **options):
        return [self.batch(step, **options)[0] for step in steps]

    def first_block(self, steps):
        levels = self.run(steps)
        return levels.index("block") + 1 if "block" in levels else None


def as_json(args):
    return args if isinstance(args, str) else json.dumps(args)


@pytest.fixture(params=["alone", "conversation"])
def agent(request):
    if request.param == "alone":
        detector = LoopDetector()
        return Agent(detector, detector.append)
    conversation = turnfold.open(store=":memory:")
    return Agent(conversation.loops, conversation.append)


READ = ("read_file", {"path": "a.py"}, "print(1)")
EDIT = ("edit", {"path": "a.py", "new": "2"}, "edited")
TEST = ("run_tests", {}, "1 failed")
WAIT = ("job", {"id": 7}, "Job 7 is still running")


def edit(number, result="edited"):
    return ("edit", {"path": "a.py", "new": number}, result)


def test_the_third_identical_call_is_blocked(agent):
    assert agent.run([READ] * 2) == ["ok", "ok"]
    assert agent.loops.check("read_file", {"path": "a.py"})
    assert agent.run([READ]) == ["block"]
    refused = agent.loops.check("read_file", {"path": "a.py"})
    assert not refused
    assert (refused.level, refused.kind) == ("block", "repetition")
    assert '3 times in a row with the same result: read_file({"path": "a.py"})' in refused.reason
    assert agent.loops.check("read_file", {"path": "b.py"})


@pytest.mark.parametrize("period", [2, 3, 4, 5])
def test_a_cycle_is_blocked_when_its_second_round_ends(agent, period):
    cycle = [edit(n) for n in range(period)]
    assert agent.first_block(cycle * 2) == 2 * period
    assert agent.loops.verdict.kind == ("alternation" if period == 2 else "cycle")
    assert not any(agent.loops.check(name, args) for name, args, _ in cycle)


def test_read_edit_test_with_the_same_results_is_a_loop(agent):
    assert agent.first_block([READ, EDIT, TEST] * 3) == 6


def test_a_longer_cycle_gets_a_warning(agent):
    levels = agent.run([edit(n) for n in range(7)] * 2)
    assert levels == ["ok"] * 10 + ["warn"] * 4
    assert agent.loops.verdict.kind == "revisit"


def test_testing_after_each_new_edit_is_no_alarm(agent):
    assert set(agent.run([edit(1), TEST, edit(2), TEST, edit(3), TEST])) == {"ok"}


def test_tests_that_keep_passing_between_edits_are_no_alarm(agent):
    passed = ("run_tests", {}, "12 passed, 0 failed, 0 errors")
    assert set(agent.run(s for n in range(20) for s in (edit(n), passed))) == {"ok"}


def test_a_poll_with_new_output_is_no_alarm(agent):
    assert set(agent.run(("job", {}, f"{n}% done") for n in range(40))) == {"ok"}


@pytest.mark.parametrize(
    "result", ["still running", '{"status": "pending"}', "In progress", "Status: running", "queued"]
)
def test_a_pending_result_is_blocked_at_the_tenth(agent, result):
    assert agent.run([("job", {}, result)] * 10) == ["ok"] * 9 + ["block"]


@pytest.mark.parametrize("result", ["ETA {} minutes", "About {} seconds left"])
def test_a_countdown_has_the_polls_limit(agent, result):
    assert agent.first_block(("job", {}, result.format(20 - n)) for n in range(12)) == 10


def test_sleeping_between_polls_has_the_polls_limit(agent):
    assert agent.run([("sleep", {"seconds": 5}, ""), WAIT] * 10) == ["ok"] * 19 + ["block"]


@pytest.mark.parametrize(
    "template",
    [
        "1 failed in 0.{n}2s",
        "took {n}{n} ms",
        "2026-03-0{n}T10:1{n}:05.12{n}Z connection refused",
        "[10:1{n}:0{n}] nothing to do",
        "real 0m{n}.512s",
        '{{"rows": 0, "elapsed": 0.{n}3, "timestamp": 17000000{n}}}',
        "Finished in {n} seconds",
        "{n}µs, or {n} minutes",
        '{{"ts": {n}, "durationMs": {n}}}',
    ],
)
def test_results_that_differ_only_in_time_are_the_same(agent, template):
    assert agent.first_block(("go", {}, template.format(n=n)) for n in range(1, 4)) == 3


@pytest.mark.parametrize("template", ["{n} failed in 1s", "{n} steps", "v1.{n}", '{{"rows": {n}}}'])
def test_other_numbers_make_results_differ(agent, template):
    assert agent.first_block(("go", {}, template.format(n=n)) for n in range(1, 5)) is None


def noise(template, count):
    rng = random.Random(1)
    for n in range(count):
        bits = uuid.UUID(int=rng.getrandbits(128))
        word = "".join(f"{rng.choice('GHkmpqXZ')}{rng.randrange(10)}" for _ in range(6))
        yield template.format(n=1_040 + n, id=bits, hex=bits.hex[:12], word=word)


@pytest.mark.parametrize(
    "template",
    [
        "Error: upstream failed (request {id})",
        "Error 503, trace={hex}",
        "Error: cannot write /tmp/tmp{word}/out",
        "Error: process exited, pid {n}",
        "Error: refused on attempt {n}",
        "<Result object at 0x{hex}>",
        "Sent as msg_{word}",
        "Created ticket #{n}",
        "Charged $5. Receipt {word}",
        '{{"ok": true, "messageId": {n}}}',
        '{{"id": "{id}"}}',
    ],
)
def test_results_that_differ_only_in_ids_are_the_same(agent, template):
    assert agent.first_block(("send", {}, text) for text in noise(template, 3)) == 3


@pytest.mark.parametrize("template", ["The cart has {n} items", "Error: {n} is taken"])
def test_a_call_whose_results_differ_in_other_numbers_gets_a_warning(agent, template):
    levels = agent.run(("add", {}, text) for text in noise(template, 12))
    assert levels == ["ok"] * 4 + ["warn"] * 8
    assert (agent.loops.verdict.kind, agent.loops.get_loop_summary()["total_loops"]) == (
        "same_call",
        1,
    )


@pytest.mark.parametrize(
    ("name", "args", "template"),
    [
        ("probe", {}, "{n} ms"),
        ("probe", {}, '{{"latency_ms": {n}}}'),
        ("timeRequest", {}, "200 OK, took {n} ms"),
        ("sh", {"command": "time ./sort"}, "real 0m1.{n}s"),
        ("fresh_key", {}, "{id}"),
        ("get_queue", {}, "The newest job is #{n}"),
        ("job", {}, "Copied {n} of 9000 (request {id})"),
    ],
)
def test_results_whose_values_are_the_point_are_no_alarm(agent, name, args, template):
    assert set(agent.run((name, args, text) for text in noise(template, 12))) == {"ok"}


def test_a_command_that_only_mentions_time_is_no_measurement(agent):
    test = {"command": "pytest tests/test_time.py"}
    assert agent.first_block(("sh", test, f"2 passed in 0.{n}s") for n in range(3)) == 3


def test_repeats_that_one_reply_asks_for_are_one_step(agent):
    down, enter = (("press", {"key": key}, "ok") for key in ("Down", "Enter"))
    assert set(agent.batch(*[down, enter] * 3, *[down] * 5)) == {"ok"}
    assert [agent.batch(*[READ] * 4)[0] for _ in range(3)] == ["ok", "ok", "block"]


def test_a_reply_that_never_stops_repeating_a_call_is_a_loop(agent):
    assert agent.batch(*[EDIT] * 30).index("block") == 21


def image(name):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,AAA{name}"}}


@pytest.mark.parametrize(
    ("added", "blocked"),
    [
        (lambda n: f"Step {n}. Open files: a.py", True),
        (lambda n: f"<state>{'x' * n}</state>", True),
        (lambda n: [{"type": "text", "text": "The screen:"}, image(1)], True),
        (lambda n: [{"type": "text", "text": "The screen:"}, image(n)], False),
        (lambda n: ["Again.", "Once more.", "Wait, retry.", "And again.", "Last time."][n], False),
    ],
    ids=range(5),
)
def test_what_a_framework_adds_at_each_step_is_not_the_user(agent, added, blocked):
    for n in range(5):
        agent.run([("scroll", {}, "Done.")])
        agent.append({"role": "user", "content": added(n)})
    assert bool(agent.loops.check("scroll")) is not blocked
    agent.append({"role": "user", "content": "Please try it again."})
    assert agent.loops.check("scroll")


def test_a_huge_result_is_compared_whole_but_for_its_times():
    body = "a line of the build log\n" * 20_000
    same, other = LoopDetector(), LoopDetector()
    assert not [same.record_action("b", {}, f"{body}done in {9**n}s") for n in range(3)][-1]
    assert all(other.record_action("b", {}, f"{body}{n}\n{body}") for n in range(3))


def test_different_screenshots_are_different_results(agent):
    def shot(n):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,AAA{n}"}}
        return ("screenshot", {}, [image])

    assert agent.first_block(map(shot, [1, 2, 3, 4, 4, 4])) == 6


def test_reworded_reasoning_and_reordered_keys_are_the_same_call(agent):
    agent.batch(("grep", '{"a": 1, "b": 2}', "none"), text="Let me look.")
    agent.batch(("grep", '{"b":2,"a":1,"thought":"once more"}', "none"), text="Again.")
    assert agent.batch(("grep", '{ "b": 2, "a": 1 }', "none"), text="Hm.") == ["block"]
    assert not agent.loops.check("grep", '{"a":1,"b":2}')


def test_different_edits_with_one_error_get_a_warning_that_names_it(agent):
    trace = "Traceback (most recent call last):\n  File \"a.py\", line {}\nKeyError: 'age'"
    levels = agent.run(s for n in range(12) for s in (edit(n), ("py", {}, trace.format(n))))
    assert levels.index("warn") == 9
    assert "block" not in levels
    assert agent.loops.verdict.kind == "same_error"
    assert "KeyError: 'age'" in agent.loops.verdict.reason
    assert agent.loops.get_loop_summary()["total_loops"] == 1


def test_a_flagged_error_needs_no_telling_words(agent):
    assert agent.run((edit(n, "Nope") for n in range(5)), error=True)[-2:] == ["ok", "warn"]


def test_different_errors_are_no_alarm(agent):
    assert set(agent.run(edit(n, f"ERROR:\nno match for text {n}") for n in range(12))) == {"ok"}


def test_one_error_from_a_whole_batch_is_one_attempt(agent):
    assert set(agent.batch(*(edit(n, "Error: cancelled") for n in range(8)))) == {"ok"}


def test_an_error_that_successful_commands_also_print_is_noise(agent):
    def run(n, code):
        return ("sh", {"command": f"make {n}"}, f"Error loading plugin\n{n}\nexit code: {code}")

    assert set(agent.run([run(0, 1), run(1, 0), *(run(n, 1) for n in range(2, 9))])) == {"ok"}


def test_reading_files_that_mention_an_error_is_no_alarm(agent):
    reads = (("read_file", {"path": n}, f"# {n}\nlog('error: could not')") for n in range(9))
    assert set(agent.run(reads)) == {"ok"}


def test_parallel_reads_of_different_files_are_no_alarm(agent):
    assert set(agent.batch(*(("read_file", {"path": n}, "same") for n in range(500)))) == {"ok"}


def test_the_user_speaking_lifts_a_block(agent):
    agent.run([READ] * 3)
    agent.append({"role": "user", "content": "Try again."})
    assert agent.loops.verdict.level == "ok"
    assert agent.first_block([READ] * 3) == 3


@pytest.mark.parametrize(
    ("step", "lifts"),
    [
        (EDIT, True),
        (("sh", {"command": "echo 1 > a.py"}, ""), True),
        (("sh", {"command": "touch a.py && false"}, "exit code 1"), True),
        (("listFiles", {}, "a.py"), False),
        (("sh", {"command": "cd src && grep x a.py | head"}, "x"), False),
        (edit(1, "Error: no such text"), False),
    ],
)
def test_only_what_could_change_the_result_lifts_a_block(agent, step, lifts):
    agent.run([TEST] * 3 + [step])
    assert bool(agent.loops.check("run_tests")) is lifts


def test_a_change_that_was_already_tried_lifts_nothing(agent):
    agent.run([EDIT, TEST, TEST, TEST, EDIT])
    assert not agent.loops.check("run_tests")


def test_a_tool_can_be_declared_read_only(agent):
    agent.loops.configure("edit", read_only=True)
    agent.run([TEST] * 3 + [EDIT])
    assert not agent.loops.check("run_tests")


@pytest.mark.parametrize("strict", [False, True])
def test_a_refusal_is_not_evidence(agent, strict):
    agent.loops.configure(strict=strict)
    agent.run([TEST] * 3)
    refusals = [agent.loops.check("run_tests").reason, "Refused."]
    assert agent.run(("run_tests", {}, text) for text in refusals) == ["block"] * 2
    (loop,) = agent.loops.get_loop_summary()["loops"]
    assert (loop["count"], loop["wasted"], loop["refused"]) == (3, 2, 2)


def test_a_blocked_call_that_is_run_anyway_is_wasted_until_its_result_changes(agent):
    assert agent.run([TEST] * 5)[2:] == ["block"] * 3
    assert agent.loops.get_loop_summary()["wasted_calls"] == 4
    assert agent.run([("run_tests", {}, "passed")]) == ["ok"]
    assert agent.loops.check("run_tests")


def test_unblock_takes_a_call_a_tool_an_id_or_nothing(agent):
    loops, reads = agent.loops, [("read_file", {"path": n}, "x") for n in range(3)]
    agent.run([*reads, ("ls", {}, "x"), ("grep", {}, "")] * 2)
    assert loops.unblock("other") == 0
    assert loops.unblock("read_file", {"path": 0}) == 1
    assert loops.unblock("read_file") == 2
    assert loops.unblock(loops.get_loop_summary()["blocked_actions"][0]["id"]) == 1
    assert not loops.check("grep")
    assert loops.unblock() == 1
    assert loops.get_loop_summary()["blocked_actions"] == []


def test_thresholds_can_be_set_for_all_and_for_one_tool(agent):
    agent.loops.configure(repeats=4)
    agent.loops.configure("job", repeats=2)
    agent.loops.configure("read_file", poll=True)
    assert [agent.first_block([step] * 12) for step in (TEST, WAIT, READ)] == [4, 2, 10]


def test_strict_ignores_results(agent):
    agent.loops.configure(strict=True)
    assert agent.first_block(("job", {}, f"pending {n}") for n in range(5)) == 3


def test_a_tool_earns_a_higher_limit_up_to_the_ceiling():
    def limit_after(*streaks):
        loops = LoopDetector(ceiling=7)
        for number, length in enumerate(streaks):
            for result in ["same"] * length + ["new"]:
                loops.record_action("sync", {"n": number}, result)
        others = [loops.record_action("other", {}, "same") for _ in range(3)]
        assert others == [True, True, False]
        return next(n for n in range(1, 30) if not loops.record_action("sync", {}, "same"))

    assert [limit_after(*s) for s in ([1], [2], [2, 3], [2, 3, 5, 6])] == [3, 4, 6, 7]


def test_the_summary_is_plain_data(agent):
    agent.run([READ, TEST] * 2)
    summary = json.loads(json.dumps(agent.loops.get_loop_summary()))
    assert summary["loop_counts"] == {'read_file({"path": "a.py"})': 2, "run_tests()": 2}
    assert [block["name"] for block in summary["blocked_actions"]] == ["read_file", "run_tests"]
    assert [(loop["kind"], loop["wasted"]) for loop in summary["loops"]] == [("alternation", 2)]


@pytest.mark.parametrize("arguments", ["{not json", "", "[1]", "\0\ud800"])
def test_arguments_that_are_not_a_json_object_are_compared_as_text(agent, arguments):
    assert agent.first_block([("go", arguments, "\ud800")] * 3) == 3
    assert not agent.loops.check("go", arguments)
    assert agent.loops.verdict.reason.encode()


def test_record_action_takes_any_values(agent):
    args = {"path": Path("a"), "tags": {2, 1}, 3: b"\xff", "n": float("nan")}
    allowed = [agent.loops.record_action("go", args, {"ok": 1}, KeyError("k")) for _ in range(4)]
    assert allowed == [True, True, False, False]
    assert not agent.loops.check("go", args)


def test_bad_input_is_refused_clearly(agent):
    circular = {}
    circular["self"] = circular
    for wrong, says in [
        (lambda: agent.loops.record_action("go", circular), "circular"),
        (lambda: agent.loops.record_action(""), "name"),
        (lambda: agent.loops.configure(repeats=1), "from 2"),
        (lambda: agent.loops.configure(strict="yes"), "True or False"),
        (lambda: agent.loops.configure(repeat=4), "repeats"),
    ]:
        with pytest.raises(InvalidInput, match=says):
            wrong()


def test_anthropic_turns_are_followed_and_a_reminder_is_not_the_user(agent):
    for n in range(3):
        use = {"type": "tool_use", "id": f"t{n}", "name": "ls", "input": {}}
        result = {"type": "tool_result", "tool_use_id": f"t{n}", "content": "a.py"}
        agent.append({"role": "assistant", "content": [use]})
        reminder = {"type": "text", "text": "<reminder>Be brief.</reminder>"}
        agent.append({"role": "user", "content": [result, reminder]})
    assert agent.loops.verdict.level == "block"


def test_calls_without_ids_are_paired_in_order(agent):
    for _ in range(3):
        call = {"function": {"name": "ls", "arguments": {}}}
        agent.append({"role": "assistant", "content": "", "tool_calls": [call]})
        agent.append({"role": "tool", "tool_name": "ls", "content": "a.py"})
    assert agent.loops.verdict.level == "block"


def test_memory_does_not_grow_with_the_run():
    loops, sizes = LoopDetector(), []
    for n in range(2_000):
        for _ in range(3):
            loops.record_action(f"read_{n}", {"n": n}, "same")
        if n in (499, 1_999):
            sizes.append(len(msgspec.msgpack.encode(loops._watch)))
    assert loops.get_loop_summary()["total_loops"] == 2_000
    assert sizes[1] < sizes[0] * 1.25
