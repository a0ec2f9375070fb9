"""`sync` makes the history match a caller's own list, and records only what is new."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

import turnfold
from tests.support.standin import Call, Reply, StandIn
from tests.support.validators import check_openai, extends

RULES = {"role": "system", "content": "Be exact."}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *calls):
    return {"role": "assistant", "content": content} | (
        {"tool_calls": list(calls)} if calls else {}
    )


def call(id, name="read", arguments='{"a": 1, "b": 2}'):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(id, content="ok"):
    return {"role": "tool", "tool_call_id": id, "content": content}


def texts(messages):
    return [message.text for message in messages]


SEARCH = call("own", "turnfold_search", '{"query": "task"}')
HISTORY = [RULES, user("task"), assistant("Reading.", call("a")), result("a"), assistant("Done.")]


@pytest.fixture
def conversation():
    return turnfold.open("c", store=":memory:")


def test_only_what_is_new_is_recorded_also_after_reopening(store):
    conversation = turnfold.open("c", store=store)
    assert len(conversation.sync(HISTORY[:3])) == 2
    assert texts(conversation.sync(HISTORY)) == ["ok", "Done."]
    assert conversation.sync(iter(HISTORY)) == []
    assert texts(turnfold.open("c", store=store).sync([*HISTORY, user("more")])) == ["more"]
    assert [message.original for message in conversation.messages] == [*HISTORY, user("more")]


def test_cache_markers_nulls_and_json_spacing_are_ignored(conversation):
    audio = {"type": "input_audio", "input_audio": {"data": "AA", "format": "wav"}}
    conversation.sync([*HISTORY, user([audio])])
    first = conversation.prompt()
    marker = {
        "cache_control": {"type": "ephemeral"},
        "prompt_cache_breakpoint": {"mode": "explicit"},
    }
    respelled = [
        {"role": "system", "content": [{"type": "text", "text": "Be exact.", **marker}]},
        user([{"type": "text", "text": "task", **marker}]),
        assistant("Reading.", call("a", arguments='{"b":2,"a":1}')) | {"refusal": None},
        result("a", [{"type": "text", "text": "ok"}]),
        assistant("Done.") | {"tool_calls": None, "audio": None},
        user([audio | marker | {"name": None}]),
    ]
    assert conversation.sync(respelled) == []
    assert conversation.prompt() == first


def test_a_turn_matches_in_any_format_whether_it_is_one_message_or_several(conversation):
    conversation.sync(
        [user("task"), assistant("One. Two.", call("a"), call("b")), *map(result, "ab")]
    )
    uses = [{"type": "tool_use", "id": i, "name": "read", "input": {"a": 1, "b": 2}} for i in "ab"]
    answers = [{"type": "tool_result", "tool_use_id": id, "content": "ok"} for id in "ab"]
    words = [{"type": "text", "text": text} for text in ("One.", "Two.")]
    assert conversation.sync([user("task"), assistant(words + uses), user(answers)]) == []
    items = [{"type": "function_call", "call_id": id, **call(id)["function"]} for id in "ab"]
    items += [{"type": "function_call_output", "call_id": id, "output": "ok"} for id in "ab"]
    assert conversation.sync([user("task"), assistant("One."), assistant("Two."), *items]) == []
    assert len(conversation.messages) == 4


def test_sdk_objects_match_the_reply_that_was_appended_with_its_usage(conversation):
    with StandIn(lambda _: Reply("Yes.", [Call("read")], thinking="Hm.")) as provider:
        response = provider.openai().responses.create(model="m", input="task")
    conversation.sync([user("task")])
    conversation.append(response)
    assert conversation.sync([user("task"), *response.output]) == []
    assert conversation.messages[-1].response["usage"]


def test_calls_and_results_without_ids_match(conversation):
    unnamed = {"function": {"name": "read", "arguments": {"a": 1}}}
    answer = {"role": "tool", "name": "read", "content": "ok"}
    history = [user("task"), assistant("", unnamed), answer, assistant("", call("a")), answer]
    conversation.sync(history)
    assert conversation.sync(history) == []


@pytest.mark.parametrize(
    ("place", "edit"),
    [
        (1, user("task ")),
        (1, assistant("task")),
        (2, assistant("Read ing.", call("a"))),
        (2, assistant("Reading", call("a"))),
        (2, assistant("Reading.", call("b"))),
        (2, assistant("Reading.", call("a", arguments='{"a": 1}'))),
        (3, result("a", "OK")),
        (4, assistant("Done. And more.")),
    ],
)
def test_an_edit_branches_and_loses_nothing(conversation, place, edit):
    conversation.sync(HISTORY)
    before = list(conversation.messages)
    edited = [*HISTORY[:place], edit, *HISTORY[place + 1 :]]

    assert len(conversation.sync(edited)) == len(HISTORY) - place
    assert [message.original for message in conversation.messages] == edited
    assert conversation.messages[:place] == before[:place]
    assert [conversation.recall(message.ref) for message in before] == texts(before)


def test_a_rewind_hides_and_folds(conversation):
    conversation.sync([*HISTORY, user("the heron")])
    conversation.prompt()
    ref = conversation.messages[-1].ref

    assert conversation.sync(HISTORY[:2]) == []
    assert conversation.prompt().to_openai()["messages"] == HISTORY[:2]
    assert conversation.prompt().fold_reason == "the history was rewound"
    assert conversation.recall(ref) == "the heron"


def test_a_message_that_is_changed_in_place_is_seen(conversation):
    history = copy.deepcopy(HISTORY)
    conversation.sync(history)
    conversation.sync(history)
    history[2]["tool_calls"][0]["function"]["name"] = "write"
    assert len(conversation.sync(history)) == 3


def test_a_new_system_prompt_replaces_the_old_and_none_keeps_it(conversation):
    conversation.sync(HISTORY)
    assert conversation.sync([RULES | {"content": "New."}, *HISTORY[1:]]) == []
    assert conversation.sync(HISTORY[1:]) == []
    assert texts(conversation.messages)[:2] == ["New.", "task"]


@pytest.mark.parametrize("said", ["", "Searching."])
def test_our_own_exchanges_and_notices_stay_where_they_stood(conversation, said):
    conversation.sync([user("task")])
    conversation.append(assistant(said, SEARCH))
    conversation.dispatch("own")
    conversation.pin("A pin.")
    before = conversation.prompt().to_openai()
    conversation.append(assistant("Reading.", SEARCH | {"id": "own2"}, call("a")))
    conversation.dispatch("own2")

    theirs = [user("task"), assistant(f"{said}\n\nReading.", call("a")), result("a")]
    assert texts(conversation.sync(theirs)) == ["ok"]
    after = conversation.prompt().to_openai()
    check_openai(after)
    assert extends(after, before)


def test_a_caller_may_hold_our_own_exchanges_too(conversation):
    conversation.sync([user("task"), assistant("", SEARCH)])
    answer = conversation.dispatch("own")
    assert conversation.sync([user("task"), assistant("", SEARCH), answer.original]) == []
    assert len(conversation.messages) == 3


def test_a_retry_leaves_no_part_of_the_reply_behind(conversation):
    thought = {"type": "reasoning", "id": "rs_1", "summary": []}
    calls = [
        {"type": "function_call", "call_id": c["id"], **c["function"]} for c in (SEARCH, call("a"))
    ]
    conversation.extend([user("task"), thought, *calls])
    conversation.dispatch("own")
    conversation.sync([user("task")])
    assert texts(conversation.messages) == ["task"]


def test_a_malformed_list_changes_nothing(conversation):
    conversation.sync(HISTORY)
    with pytest.raises(turnfold.InvalidMessage, match=r"messages\[2\]\.role"):
        conversation.sync([RULES, user("other"), {"role": "robot", "content": "x"}])
    with pytest.raises(turnfold.InvalidMessage, match="must be a list"):
        conversation.sync(user("task"))
    assert conversation.sync(HISTORY) == []


POOL = [user("a"), user("b"), user(""), assistant("x"), assistant("y", call("c")), result("c")]
POOL += [assistant(""), assistant(None, call("d")), result("d", "")]


@given(
    st.lists(
        st.tuples(st.integers(0, 8), st.lists(st.sampled_from(POOL), max_size=4), st.booleans())
    )
)
def test_after_any_edits_and_other_writers_the_history_says_what_the_list_says(changes):
    conversation, history = turnfold.open("c", store=":memory:"), []
    for keep, added, meddled in changes:
        if meddled:
            conversation.rewind(keep // 2)
            conversation.user("another writer")
        history = history[:keep] + added
        conversation.sync(history)
        stored = [message.original for message in conversation.messages]
        assert [m for m in stored if m != assistant("")] == [
            m for m in history if m != assistant("")
        ]
        assert conversation.sync(history) == []


def test_a_call_to_our_own_tool_that_has_no_id_is_known_by_what_it_says(tmp_path):
    store = tmp_path / "store.db"
    function = {"name": "turnfold_search", "arguments": {"query": "kettle"}}
    history = [user("Find it."), {"role": "assistant", "tool_calls": [{"function": function}]}]
    history += [{"role": "tool", "tool_name": "turnfold_search", "content": "Nothing."}]
    turnfold.open(store=store).sync(history)
    assert turnfold.open(store=store).sync(history) == []


def test_a_client_may_make_up_an_id_for_a_call_that_came_without():
    def turn(role, kind, **fields):
        return {"role": role, "parts": [{kind: {"name": "read", **fields}}]}

    conversation, asked = (
        turnfold.open(store=":memory:"),
        {"role": "user", "parts": [{"text": "Go."}]},
    )
    conversation.extend([asked, turn("model", "functionCall", args={})])
    answer = turn("user", "functionResponse", id="read_17", response={"output": "the text"})
    conversation.sync([asked, turn("model", "functionCall", id="read_17", args={}), answer])
    sent = str(conversation.prompt().to_gemini())
    assert "the text" in sent and "turnfold" not in sent and not conversation.pending_calls
