import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

import turnfold
from tests.support.histories import png
from tests.support.stores import query
from turnfold.store import index
from turnfold.terms import count_terms

LOG = "".join(f"step {number} compiled without trouble\n" for number in range(400))
OUTPUTS = {
    "src/auth/session_store.py": "modified: src/auth/session_store.py",
    "connection refused": "OSError: [Errno 111] Connection refused",
    "retry_budget": "if self.max_retry_budget_ms > 0:",
    "user profile": "const found = await fetchUserProfile(id);",
    "parse_http_header": "parseHTTPHeader(raw)",
    "数据库连接": "错误：无法建立数据库连接，请稍后重试",
    "9fceb02": "commit 9fceb02d0ae598e95dc970b74767f19372d61af8",
    "segfault": "\x1b[31mSegfault\x1b[0m",
    "cafe": "Le café est fermé",
}


def step(conversation, output):
    conversation.assistant("", [{"name": "shell", "arguments": {}}])
    return conversation.tool(output)


@pytest.mark.parametrize("segment", [300, index.SEGMENT_POSTINGS])
def test_a_line_in_long_tool_output_is_found_among_the_users_chatter(store, monkeypatch, segment):
    monkeypatch.setattr(index, "SEGMENT_POSTINGS", segment)
    conversation = turnfold.open("c", store=store)
    refs = {}
    for asked, line in OUTPUTS.items():
        conversation.user("The user session has a budget. Retry the connection to the store? 数据")
        refs[asked] = step(conversation, f"{LOG}{line}\n{LOG}").ref
    for searcher in (conversation, turnfold.open("c", store=store)):
        for asked, line in OUTPUTS.items():
            hit = searcher.search(asked)[0]
            assert (hit.ref, hit.line) == (refs[asked], 401) and line in hit.snippet
    assert bool(query(store, "SELECT 1 FROM turnfold_segments")) == (segment == 300)


def test_hits_do_not_depend_on_the_engine_the_segments_or_who_made_them(store, monkeypatch):
    said = [
        {"role": "user", "content": f"w{n % 7} and v{n % 11} " * (1 + n % 5)} for n in range(90)
    ]
    whole = turnfold.open("c", store=":memory:")
    whole.extend(said)
    expected = whole.search("w3 v4", 30)
    monkeypatch.setattr(index, "SEGMENT_POSTINGS", 50)
    handles = [turnfold.open("c", store=store) for _ in range(2)]
    for number in range(0, 90, 6):
        handles[0].extend(said[number : number + 6])
        handles[number // 6 % 2].search("w3")
    assert [handle.search("w3 v4", 30) for handle in handles] == [expected, expected]
    query(store, "UPDATE turnfold_segments SET body = substr(body, 1, 9)")
    assert turnfold.open("c", store=store).search("w3 v4", 30) == expected


def test_turnfolds_own_searches_and_other_conversations_are_not_found(store):
    turnfold.open("other", store=store).user("the walrus is elsewhere")
    conversation = turnfold.open("c", store=store)
    said = conversation.user("Feed the walruses at noon")
    for _ in range(3):
        conversation.assistant("", [{"name": "turnfold_search", "arguments": {"query": "walrus"}}])
        assert said.ref in conversation.dispatch(conversation.pending_calls[0]).content
    assert [hit.ref for hit in conversation.search("walrus")] == [said.ref]


def test_text_that_was_taken_back_is_not_found(store):
    conversation = turnfold.open("c", store=store)
    with pytest.raises(ValueError), conversation._log.writing():
        conversation.user("walrus")
        assert conversation.search("walrus")
        raise ValueError
    conversation.user("penguin")
    assert conversation.search("walrus") == [] and conversation.search("penguin")


@given(st.text(st.characters(), max_size=30) | st.sampled_from(['"a" OR (', "\0x\ud800", "the"]))
def test_any_text_is_a_query_and_finds_itself_if_it_has_a_word(text):
    conversation = turnfold.open(store=":memory:")
    said = conversation.user(f"- {text} -")
    expected = [said.ref] if count_terms(text) else []
    assert [hit.ref for hit in conversation.search(text)] == expected


def ask(conversation, tool, **arguments):
    conversation.assistant("", [{"name": f"turnfold_{tool}", "arguments": arguments}])
    return conversation.dispatch(conversation.pending_calls[0])


def test_what_was_rewound_is_marked_for_the_program_and_kept_from_the_model():
    conversation = turnfold.open(store=":memory:")
    said = conversation.user("Ship it to Elm Street")
    conversation.rewind(0)
    assert [hit.taken_back for hit in conversation.search("ship")] == [True]
    assert "Elm" in conversation.recall(said.ref)
    assert "Elm" not in ask(conversation, "search", query="ship").content
    assert ask(conversation, "recall", ref=said.ref).is_error


def test_a_hit_and_a_recall_name_the_call_that_gave_the_text():
    conversation = turnfold.open(store=":memory:")
    calls = [
        {"type": "tool_use", "id": page, "name": "fetch", "input": {"url": page}} for page in "ab"
    ]
    conversation.append({"role": "assistant", "content": calls})
    results = [
        {"type": "tool_result", "tool_use_id": page, "content": f"{LOG}{word}\n{LOG}"}
        for page, word in zip("ab", ("walrus", "penguin"), strict=True)
    ]
    ref = conversation.user(results).ref
    for word, page in (("walrus", "a"), ("penguin", "b")):
        assert json.loads(conversation.search(word)[0].source[6:-1]) == {"url": page}
        assert "fetch(" in ask(conversation, "search", query=word).content
    assert ask(conversation, "recall", ref=ref).content.count("fetch(") == 2


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_a_hit_in_one_long_line_of_json_is_its_whole_record(separators):
    rows = [{"id": n, "note": '{"x' + "pad " * 90, "state": {"is": "ok"}} for n in range(200)]
    rows[77]["state"]["is"] = "held"
    conversation = turnfold.open(store=":memory:")
    step(conversation, json.dumps({"rows": rows}, separators=separators))
    assert json.loads(conversation.search("held")[0].snippet.strip("…")) == rows[77]


def test_a_recall_brings_a_picture_back():
    conversation = turnfold.open(store=":memory:")
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png(8, 8)}"}}
    ref = conversation.user([{"type": "text", "text": "The sketch"}, image]).ref
    ask(conversation, "recall", ref=ref)
    (answer,) = conversation.prompt().to_anthropic()["messages"][-1]["content"]
    assert [block["type"] for block in answer["content"]] == ["text", "image"]


def test_a_long_conversation_is_indexed_as_it_grows(store, monkeypatch):
    monkeypatch.setattr(index, "SEGMENT_POSTINGS", 50)
    monkeypatch.setattr("turnfold.conversation.retrieval.UNINDEXED_EVENTS", 40)
    monkeypatch.setattr("turnfold.conversation.retrieval.INDEX_EVERY", 10)
    conversation = turnfold.open("c", store=store)
    for stored in (False, True):
        conversation.extend([{"role": "user", "content": f"word{n} again"} for n in range(30)])
        assert bool(query(store, "SELECT 1 FROM turnfold_segments")) == stored


def test_a_long_run_of_combining_marks_is_never_normalised_in_one_piece(monkeypatch):
    def spy(form, text):
        longest.append(len(text))
        return normalize(form, text)

    longest, normalize = [], unicodedata.normalize
    monkeypatch.setattr(unicodedata, "normalize", spy)
    assert list(count_terms("cafe" + "\u0301\u0316" * 5_000)) == list(count_terms("cafe"))
    assert 0 < max(longest) < 200
