import json

import pytest

from tests.support.runs import as_lines, chat_run, saved, step
from turnfold import InvalidInput
from turnfold.formats.provider import Usage
from turnfold.replay.files import NoTranscript
from turnfold.replay.transcripts import read_transcript, read_transcripts

USE = {"type": "tool_use", "id": "t1", "name": "ls", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "t1", "content": "a.py"}
ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go"}]},
    {"type": "function_call", "call_id": "t1", "name": "ls", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "t1", "output": "a.py"},
]
BLOCKS = [
    {"role": "user", "content": "Go"},
    {"role": "assistant", "content": [USE]},
    {"role": "user", "content": [RESULT]},
]
CHAT = [{"role": "user", "content": "Go"}, *step(1, {}, "a.py", "ls")]
SAID = [("user", "Go"), ("assistant", "ls({})"), ("tool", "a.py")]
RULES = {"role": "system", "content": "Rules"}


def said(transcript):
    return [(message.role, message.text) for message in transcript.messages]


@pytest.mark.parametrize("write", [json.dumps, as_lines])
@pytest.mark.parametrize(
    ("messages", "format"), [(CHAT, "openai"), (ITEMS, "responses"), (BLOCKS, "anthropic")]
)
def test_a_list_of_messages_is_recognised_in_each_shape(tmp_path, messages, format, write):
    transcript = read_transcript(saved(tmp_path, write(messages)))
    assert (said(transcript), transcript.format, transcript.name) == (SAID, format, "run")


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ({"messages": [RULES, *CHAT]}, "OpenAI Chat request"),
        ({"instructions": "Rules", "input": ITEMS}, "OpenAI Responses request"),
        ({"system": [{"type": "text", "text": "Rules"}], "messages": BLOCKS}, "Anthropic request"),
    ],
)
def test_a_request_brings_its_system_prompt_and_tools(tmp_path, body, kind):
    tools = [{"name": "ls", "parameters": {"type": "object"}}]
    transcript = read_transcript(saved(tmp_path, {"model": "m", "tools": tools, **body}))
    assert said(transcript) == [("system", "Rules"), *SAID]
    assert (transcript.kind, transcript.tools) == (kind, tools)


def test_roles_may_be_in_any_letter_case(tmp_path):
    loud = [{**message, "role": message["role"].upper()} for message in CHAT]
    assert said(read_transcript(saved(tmp_path, loud))) == SAID


def test_chat_messages_with_cache_markers_are_still_chat(tmp_path):
    marked = {"type": "text", "text": "Rules", "cache_control": {"type": "ephemeral"}}
    run = [{"role": "system", "content": [marked]}, *CHAT]
    assert read_transcript(saved(tmp_path, run)).format == "openai"


def test_a_logged_response_is_the_last_reply_and_its_usage_is_kept_apart(tmp_path):
    reply = {"choices": [{"message": {"content": "Done"}}], "usage": {"prompt_tokens": 9_000}}
    transcript = read_transcript(saved(tmp_path, {"messages": CHAT, "response": reply}))
    assert said(transcript) == [*SAID, ("assistant", "Done")]
    assert transcript.messages[-1].response is None
    assert transcript.reports[3].usage.input == 9_000


def test_a_log_of_every_request_is_one_run_until_the_history_starts_anew(tmp_path):
    run = chat_run(3)
    log = [{"request": {"messages": messages}} for messages in (run[:2], run[:4], run[:6], CHAT)]
    path = saved(tmp_path, as_lines(log), "calls.jsonl")
    first, second = read_transcripts(path)
    assert (first.name, len(first.messages)) == ("calls-1", 6)
    assert first.left_out == {"superseded request": 2}
    assert said(second) == SAID
    with pytest.raises(InvalidInput, match="holds 2 runs"):
        read_transcript(path)


def test_a_log_is_one_run_though_its_cache_marker_moves_and_a_request_is_retried(tmp_path):
    def marked(text):
        block = {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}
        return {"role": "user", "content": [block]}

    first = {"messages": [marked("Go")]}
    before = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Done"}]
    second = {"messages": [*before, marked("More")]}
    failed = {"request": second, "response": {"error": "overloaded"}}
    transcript = read_transcript(saved(tmp_path, as_lines([first, failed, second])))
    assert [message.content for message in transcript.messages] == ["Go", "Done", "More"]


def test_runs_that_were_answered_stay_apart_though_they_ask_the_same(tmp_path):
    asked, answer = {"role": "user", "content": "Go"}, {"role": "assistant", "content": "Done"}
    for run in ({"messages": [asked, answer]}, {"messages": [asked], "response": answer}):
        assert len(read_transcripts(saved(tmp_path, as_lines([run, run])))) == 2


@pytest.mark.parametrize(
    "message", [{"type": "human", "content": "Go"}, {**ITEMS[0], "type": "Message"}]
)
def test_a_message_of_an_unknown_type_is_refused_and_an_unknown_item_is_kept(tmp_path, message):
    with pytest.raises(InvalidInput, match=f"line 2: message.type is '{message['type']}'"):
        read_transcript(saved(tmp_path, as_lines([ITEMS[0], message])))
    item = {"type": "new_call", "id": "n1"}
    assert read_transcript(saved(tmp_path, [ITEMS[0], item])).messages[1].original == item


def test_a_stray_line_among_requests_is_not_skipped(tmp_path):
    with pytest.raises(InvalidInput, match="line 2: this is not a request"):
        read_transcripts(saved(tmp_path, as_lines([{"messages": CHAT}, {"note": 1}])))


@pytest.mark.parametrize("value", [{"name": "a package"}, [], [1, 2], {"messages": []}, "3"])
def test_other_json_is_said_to_hold_no_messages(tmp_path, value):
    with pytest.raises(NoTranscript, match="holds no messages"):
        read_transcript(saved(tmp_path, value))


def claude(role, content, reply_id=None, **more):
    usage = {"id": reply_id, "type": "message", "usage": {"input_tokens": 5}} if reply_id else {}
    return {"type": role, "message": {"role": role, "content": content, **usage}, **more}


def test_claude_code_blocks_of_one_reply_are_one_message(tmp_path):
    records = [
        {"type": "summary", "summary": "Listing"},
        claude("user", "Go", uuid="u1"),
        claude("user", "Go", uuid="u1"),
        claude("assistant", [{"type": "text", "text": "Looking."}], "m1"),
        claude("assistant", [USE], "m1"),
        claude("user", [RESULT]),
        claude("assistant", [{**USE, "id": "t2"}], "m1"),
        claude("user", "A subagent's task", isSidechain=True),
        claude("user", [{**RESULT, "tool_use_id": "t2"}]),
        claude("user", "This session is being continued", isCompactSummary=True),
    ]
    transcript = read_transcript(saved(tmp_path, as_lines(records)))
    assert [message.role for message in transcript.messages] == [
        "user",
        "assistant",
        "tool",
        "tool",
    ]
    assert [call.id for call in transcript.messages[1].tool_calls] == ["t1", "t2"]
    assert (transcript.kind, transcript.format) == ("Claude Code", "anthropic")
    assert transcript.left_out == {
        "summary record": 1,
        "repeated record": 1,
        "subagent message": 1,
        "compaction summary record": 1,
    }


def test_a_claude_code_subagents_own_file_is_read_whole(tmp_path):
    records = [claude(m["role"], m["content"], isSidechain=True) for m in BLOCKS]
    assert said(read_transcript(saved(tmp_path, as_lines(records)))) == SAID


def test_a_claude_code_message_is_kept_whatever_its_record_is_called(tmp_path):
    records = [claude(m["role"], m["content"]) for m in BLOCKS]
    records[0]["type"] = "human"
    assert said(read_transcript(saved(tmp_path, as_lines(records)))) == SAID


def test_claude_code_follows_the_live_branch_with_its_parallel_calls(tmp_path):
    def linked(uuid, parent, *message, **more):
        return claude(*message, uuid=uuid, parentUuid=parent, **more)

    records = [
        linked("x", None, "user", "A first try"),
        linked("a", None, "user", "Go"),
        linked("b", "a", "assistant", [USE], "m1"),
        linked("c", "b", "assistant", [{**USE, "id": "t2"}], "m1"),
        linked("d", "c", "user", [{**RESULT, "tool_use_id": "t2"}]),
        linked("e", "b", "user", [RESULT]),
        linked("f", "e", "user", "Delete it all"),
        linked("g", "f", "assistant", [{**USE, "id": "t3"}], "m2"),
        linked("h", "g", "user", [{**RESULT, "tool_use_id": "t3"}]),
        {"type": "system", "uuid": "i", "parentUuid": None, "logicalParentUuid": "e"},
        linked("j", "i", "user", "This session is being continued", isCompactSummary=True),
        linked("k", "not in this file", "user", "Keep it"),
        {"type": "system", "uuid": "l", "parentUuid": "h"},
    ]
    transcript = read_transcript(saved(tmp_path, as_lines(records)))
    assert [m.content for m in transcript.messages] == ["Go", "", "a.py", "a.py", "Keep it"]
    assert len(transcript.messages[1].tool_calls) == 2
    assert transcript.left_out["rewound record"] == 4


def test_a_claude_code_reply_has_its_first_time_and_its_last_usage(tmp_path):
    first = claude("assistant", [USE], "m1", timestamp="2026-01-01T00:00:00Z")
    last = claude("assistant", [USE], "m1", timestamp="2026-01-01T00:00:09Z")
    last["message"]["usage"] = {"input_tokens": 5, "output_tokens": 80}
    report = read_transcript(
        saved(tmp_path, as_lines([claude("user", "Go"), first, last]))
    ).reports[1]
    assert (report.time, report.usage.output) == (1_767_225_600, 80)


def codex_turn(text):
    return [
        {"type": "response_item", "payload": {"role": r, "content": text}}
        for r in ("user", "assistant")
    ]


@pytest.mark.parametrize("place", [1, 2], ids=["before", "after"])
def test_codex_counts_find_their_reply(tmp_path, place):
    records = [{"type": "turn_context", "payload": {"model": "gpt-5"}}]
    for n in (1, 2):
        info = {
            "total_token_usage": {"input_tokens": n},
            "last_token_usage": {"input_tokens": n * 100},
        }
        turn = codex_turn(f"Turn {n}")
        turn[place:place] = [
            {"type": "event_msg", "payload": {"type": "token_count", "info": info}}
        ] * 2
        records += turn
    reports = read_transcript(saved(tmp_path, as_lines(records))).reports
    assert {at: (r.model, r.usage.input) for at, r in reports.items()} == {
        1: ("gpt-5", 100),
        3: ("gpt-5", 200),
    }


def test_codex_turns_that_were_rolled_back_are_left_out(tmp_path):
    back = {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}}
    records = [*codex_turn("a"), *codex_turn("b"), *codex_turn("<note>"), back, *codex_turn("c")]
    transcript = read_transcript(saved(tmp_path, as_lines(records)))
    assert [message.content for message in transcript.messages] == ["a", "a", "c", "c"]


GEMINI = {"sessionId": "s", "projectHash": "0"}
RESPONSE = {"functionResponse": {"id": "t1", "name": "ls", "response": {"output": "a.py"}}}
ASKS = {"id": "1", "type": "user", "content": "Go"}
LISTS = {
    "id": "2",
    "type": "gemini",
    "content": "",
    "tokens": {"input": 900, "cached": 800, "output": 5, "thoughts": 20},
    "toolCalls": [{"id": "t1", "name": "ls", "args": {}, "result": [RESPONSE]}],
}


@pytest.mark.parametrize(
    "records",
    [
        [{**GEMINI, "messages": [ASKS, {"type": "info", "content": "Signed in"}, LISTS]}],
        [
            GEMINI,
            {**ASKS, "content": [{"text": "Go"}]},
            {"id": "2", "type": "gemini", "content": ""},
            LISTS,
            {"id": "3", "type": "user", "content": [RESPONSE]},
            {"$set": {"lastUpdated": "2026-01-01T00:00:00Z"}},
            {"id": "4", "type": "user", "content": "Never mind"},
            {"id": "5", "type": "gemini", "content": "Very well"},
            {"$rewindTo": "4"},
        ],
    ],
    ids=["object", "lines"],
)
def test_gemini_cli_sessions_are_read(tmp_path, records):
    transcript = read_transcript(saved(tmp_path, as_lines(records)))
    assert (said(transcript), transcript.kind) == (SAID, "Gemini CLI")
    assert transcript.reports[1].usage == Usage(900, 25, 800)


@pytest.mark.parametrize("is_tree", [False, True])
def test_pi_sessions_are_read_along_their_live_branch(tmp_path, is_tree):
    call = {"type": "toolCall", "id": "t1", "name": "ls", "arguments": {}}
    usage = {"input": 3, "output": 9, "cacheRead": 700, "cacheWrite": 200}
    failed = {"toolCallId": "t1", "content": [{"type": "text", "text": "a.py"}], "isError": True}
    tree = [
        ("a", None, {"role": "user", "content": "Go"}),
        ("b", "a", {"role": "assistant", "content": [call], "stopReason": "aborted"}),
        *[("x", "b", {"role": "user", "content": "Stay"})] * is_tree,
        ("c", "b", {"role": "assistant", "content": [call], "usage": usage}),
        ("d", "c", {"role": "toolResult", **failed}),
    ]
    records = [
        {
            "type": "message",
            "message": message,
            **({"id": own, "parentId": parent} if is_tree else {}),
        }
        for own, parent, message in tree
    ]
    transcript = read_transcript(
        saved(tmp_path, as_lines([{"type": "session", "cwd": "/"}, *records]))
    )
    assert (said(transcript), transcript.kind) == (SAID, "pi")
    assert transcript.messages[-1].is_error
    assert transcript.reports[1].usage == Usage(903, 9, 700, 200)


@pytest.mark.parametrize(
    "value",
    [
        [*BLOCKS[:2], {"role": "user", "content": "[ls for 'src'] Result:\na.py"}],
        [BLOCKS[0], *[BLOCKS[1], {"role": "user", "content": "Output: a.py"}] * 3],
        [BLOCKS[0], {"role": "assistant", "content": [{"type": "tool-call", "toolName": "ls"}]}],
        [{"role": "user", "message": {"content": "Go"}}],
        [{"type": "user", "uuid": "a", "message": {"role": "user", "parts": 3}}],
        {"messages": [{"info": {"role": "user"}, "parts": [{"type": "text", "text": "Go"}]}]},
    ],
)
def test_another_programs_file_is_refused_with_the_formats_that_are_read(tmp_path, value):
    with pytest.raises(NoTranscript, match="Claude Code, Codex, Gemini CLI, pi"):
        read_transcript(saved(tmp_path, value))


def test_codex_items_are_read_and_their_echoes_are_counted(tmp_path):
    records = [
        {"type": "session_meta", "payload": {"base_instructions": {"text": "Rules"}}},
        {"type": "event_msg", "payload": {"type": "user_message", "message": "Go"}},
        *({"type": "response_item", "payload": item} for item in ITEMS),
    ]
    transcript = read_transcript(saved(tmp_path, as_lines(records)))
    assert said(transcript) == [("system", "Rules"), *SAID]
    assert (transcript.kind, transcript.left_out) == ("Codex", {"event_msg record": 1})


def test_early_codex_files_with_bare_items_are_read(tmp_path):
    records = [{"id": "s", "instructions": None}, {"record_type": "state"}, *ITEMS]
    assert said(read_transcript(saved(tmp_path, as_lines(records)))) == SAID


def test_swe_agent_results_find_their_calls(tmp_path):
    history = [
        {**CHAT[0], "agent": "main"},
        {**CHAT[1], "thought": "", "action": "ls"},
        {"role": "tool", "content": "a.py", "tool_call_ids": ["c1"]},
    ]
    transcript = read_transcript(saved(tmp_path, {"trajectory": [], "history": history}))
    assert [message.original for message in transcript.messages[::2]] == CHAT[::2]
    assert (said(transcript), transcript.kind) == (SAID, "SWE-agent")


@pytest.mark.parametrize(
    ("wrapper", "key", "reply"),
    [
        ({"trajectory": []}, "history", {"content": "Look.\n```\nls -a\n```", "action": "ls -a\n"}),
        (
            {"trajectory_format": "mini-swe-agent-1"},
            "messages",
            {"content": "Look.\n\n```bash\nls -a\n```", "extra": {"response": {}}},
        ),
    ],
)
def test_a_command_written_as_text_becomes_a_call_with_a_result(tmp_path, wrapper, key, reply):
    run = [CHAT[0], {"role": "assistant", **reply}, {"role": "user", "content": "a.py"}]
    _, reply, result = read_transcript(saved(tmp_path, {**wrapper, key: run})).messages
    assert reply.text == 'Look.\nbash({"command": "ls -a"})'
    assert set(reply.original) == {"role", "content", "tool_calls"}
    assert (result.role, result.tool_results[0].call_id) == ("tool", reply.tool_calls[0].id)


def test_a_mini_swe_agent_reply_with_two_commands_ran_neither(tmp_path):
    reply = {"role": "assistant", "content": "```bash\na\n```\n```bash\nb\n```"}
    run = [CHAT[0], reply, {"role": "user", "content": "One only."}, {"role": "exit"}]
    path = saved(tmp_path, {"trajectory_format": "mini-swe-agent-1.1", "messages": run})
    transcript = read_transcript(path)
    assert [message.original for message in transcript.messages] == run[:3]
    assert transcript.left_out == {"exit record": 1}
