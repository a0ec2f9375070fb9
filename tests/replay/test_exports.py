import json
import math
import zlib
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import turnfold
from tests.support.commands import command
from tests.support.runs import as_lines, chat_run, step
from turnfold import InvalidInput
from turnfold.replay.exports import export_lines, read_export
from turnfold.replay.files import File, values_in

AWKWARD = {
    "role": "user",
    "content": "NUL \0, lone \udc80, halves \ud83d\ude00, whole \U0001f600",
    "extra": [{"$bytes": "not bytes"}, {"\ud83d\ude00": 10**5_000}, math.inf, -0.0, 1.0],
}
VALUE = {"raw": b"\xff\0", "day": date(2024, 2, 29), "pair": (1, {2})}


def exported(conversation):
    return "".join(f"{line}\n" for line in export_lines(conversation))


def imported(text):
    return read_export(values_in(File("out.jsonl", text)))


def events(conversation):
    with conversation._log.reading():
        return [(record.seq, record.time, record.event) for record in conversation._log.read(None)]


def test_everything_survives_a_move_to_another_store_and_name(store):
    source = turnfold.open("work", store=":memory:", budget=2_000)
    source.plan.load_or_init("Mend it")
    source.plan.add_task("Till", ["Read", "Edit"])
    source.workspace.record_analysis(type="count", summary="Three tills")
    source.values.add("found", VALUE)
    for message in [*chat_run(10), AWKWARD, *step(50, {}, "long\n" * 20_000)]:
        if message["role"] == "assistant":
            source.prompt([{"name": "read"}])
        source.append(message)
    source.pin("Never round prices.")
    source.contexts.no_context(branch_from="main").user("Aside")
    for _ in range(3):
        source.loops.record_action("make", {}, "No rule.")
    source.prompt()

    ran = command("import", "-", "--name", "moved", "--store", store, stdin=exported(source))
    assert ran.status == 0
    moved = turnfold.open("moved", store=store)
    assert events(moved) == events(source)
    assert [(m.ref, m.timestamp) for m in moved.messages] == [
        (m.ref, m.timestamp) for m in source.messages
    ]
    assert moved.messages[-3].original == AWKWARD
    for number in range(1, source.prompt_count + 1):
        assert moved.prompt_at(number).to_anthropic() == source.prompt_at(number).to_anthropic()
    assert (moved.values.get("found"), moved.pins) == (VALUE, source.pins)
    assert moved.plan.to_dict() == source.plan.to_dict()
    assert not moved.loops.check("make", {})
    assert moved.search("Aside")[0].context == "_tmp_0"
    assert moved.prompt().number == source.prompt_count


TEXT = st.text("a$\0\ud83d\ude00é", max_size=4) | st.sampled_from(["$bytes", "$pairs", "$text"])
DATA = st.recursive(
    TEXT | st.integers() | st.floats() | st.none() | st.booleans(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=8,
)


@settings(max_examples=25)
@given(st.lists(DATA, min_size=8, max_size=8))
def test_any_field_comes_back_exactly_through_strict_json(extra):
    conversation = turnfold.open(store=":memory:")
    conversation.append({"role": "user", "content": "Hello", "extra": extra})
    text = exported(conversation)
    for line in text.splitlines():
        json.loads(line, parse_constant=pytest.fail)
    assert repr(imported(text).messages[0].original["extra"]) == repr(extra)


def changed(place, **fields):
    def change(lines):
        target = lines[place].get("event", lines[place])
        target.update(fields)

    return change


def from_the_future(lines):
    last = lines[-1]
    last["event"] = {"type": "future.thing"}
    last["crc"] = zlib.crc32(json.dumps([last["seq"], last["time"], last["event"]]).encode())


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (
            lambda lines: lines.pop(),
            "line 5: the export ends after 4 events, but its header says 5",
        ),
        (lambda lines: lines.pop(2), "line 3: event 2 should be here"),
        (changed(0, version=2), "line 1: this export has version 2. Upgrade"),
        (changed(0, name=""), "line 1: A conversation's name must be"),
        (changed(2, original={"role": "robot"}), "line 3: this event was changed or damaged"),
        (changed(2, original={"$bytes": "!"}), "line 3: this event was changed or damaged"),
        (changed(4, number=7), "line 5: this event was changed or damaged"),
        (changed(4, base=2), "line 5: this event was changed or damaged"),
        (changed(5, value=["bytes"]), "line 6: this event was changed or damaged"),
        (from_the_future, "line 6: this event is from a newer turnfold"),
    ],
)
def test_an_export_that_was_damaged_is_refused(change, expected):
    conversation = turnfold.open(store=":memory:")
    conversation.user("Hello")
    conversation.prompt()
    conversation.values.add("key", b"x")
    lines = [json.loads(line) for line in export_lines(conversation)]
    change(lines)
    with pytest.raises(InvalidInput, match=rf"^out\.jsonl[,:] {expected}"):
        imported(as_lines(lines))


def test_an_export_may_be_reformatted():
    conversation = turnfold.open(store=":memory:")
    conversation.extend(chat_run(1))
    values = [json.loads(line) for line in export_lines(conversation)]
    text = "\r\n".join(json.dumps(v, indent=2, sort_keys=True, ensure_ascii=False) for v in values)
    assert events(imported(text)) == events(imported(json.dumps(values))) == events(conversation)


def test_an_export_is_whole_while_another_writer_appends(store):
    reader, writer = (turnfold.open("live", store=store) for _ in range(2))
    writer.extend(chat_run(10))
    lines = export_lines(reader)
    header = next(lines)
    writer.user("Late")
    assert len(imported("\n".join([header, *lines])).messages) == len(chat_run(10))
