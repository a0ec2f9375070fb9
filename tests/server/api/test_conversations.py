import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import turnfold
from tests.support import validators
from tests.support.server import client_for
from turnfold.server import opened

C = "/api/conversations/team%2Ftalk"


@pytest.fixture
def api(http):
    """`api("GET /pins")` calls a route of the conversation, and gives its JSON."""

    def call(route, body=None, *, status=200, headers=None, **query):
        method, _, path = route.partition(" ")
        data = None if body is None else json.dumps(body)
        reply = http.request(method, C + path, content=data, params=query, headers=headers)
        assert reply.status_code == status, reply.text
        return reply.json()

    return call


def user(text):
    return {"messages": [{"role": "user", "content": text}]}


def calling(id, name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": id, "type": "function", "function": function}
    return {"messages": [{"role": "assistant", "content": None, "tool_calls": [call]}]}


def result(id, text):
    return {"messages": [{"role": "tool", "tool_call_id": id, "content": text}]}


def test_an_agent_loop_over_http_gets_the_librarys_prompts(api, store):
    assert api("PUT", {"system": "Be brief.", "budget": "2k"})["isNew"]
    tools = api("GET /tools")["tools"]
    api("POST /messages", user("Find the bug"))
    for number in range(8):
        built = api("POST /prompts", {"tools": tools})
        (call,) = api("POST /messages", calling(f"c{number}", "read", n=number))["pendingCalls"]
        run = api(f"POST /calls/{call['id']}/dispatch")["run"]
        assert run == {"name": "read", "arguments": {"n": number}}
        api("POST /messages", result(call["id"], f"needle{number} " + "hay " * 400))
    library = turnfold.open("team/talk", store=store)
    for format in ("openai", "responses", "anthropic"):
        request = api("GET /prompts/8", format=format)["request"]
        getattr(validators, f"check_{format}")(request)
        assert request == getattr(library.prompt_at(8), f"to_{format}")()
    assert api("GET /prompts/8") == built and built["tokens"] <= 2_000
    assert any(prompt["foldReason"] for prompt in api("GET /prompts")["items"])
    why = api("GET /prompts/8/explanation", offset=3, limit=2)
    outcomes = library.prompt_at(8).explain().messages[3:5]
    assert [m["reason"] for m in why["messages"]] == [outcome.reason for outcome in outcomes]
    assert why["nextOffset"] == 5 and why["blocks"][0]["text"] == "Be brief."

    ref = api("GET /search", query="needle0")["items"][0]["ref"]
    assert api(f"GET /recall/{ref}")["text"].startswith("needle0 hay")
    api("POST /messages", calling("own", "turnfold_recall", ref=ref))
    assert api("POST /calls/own/dispatch")["result"]["content"].startswith("needle0 hay")
    reply = {"choices": [{"message": {"role": "assistant", "content": "Found it."}}]}
    assert api("POST /messages", {"messages": [reply]})["finished"]
    assert api("GET")["messageCount"] == len(library.messages) == 21


def test_a_call_is_handed_out_only_once(api):
    api("POST /messages", calling("c", "pay"))
    assert api("POST /calls/c/dispatch")["run"]
    again = api("POST /calls/c/dispatch")
    assert again["run"] is None and "outcome unknown" in again["result"]["content"]
    api("POST /calls/other/dispatch", status=404)


def test_a_reported_overflow_makes_the_next_prompt_fit(api):
    api("POST /messages", user("word " * 5_000))
    assert api("POST /prompts")["tokens"] > 5_000
    assert not api("POST /overflow", {"error": "Slow down", "status": 429})["overflowed"]
    error = {"error": {"message": "This model's maximum context length is 4096 tokens."}}
    assert api("POST /overflow", {"error": error, "status": 400})["overflowed"]
    assert api("POST /prompts")["tokens"] < 4_096


def test_a_retried_append_is_recorded_once_whichever_server_gets_it(api, serve, store):
    key = {"Idempotency-Key": "k1"}
    with client_for(serve(store)) as one, client_for(serve(store)) as other:

        def send(client):
            return client.post(f"{C}/messages", json=user("Once"), headers=key).json()

        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(send, [one, other] * 4))
    assert replies == [api("POST /messages", user("Once"), headers=key)] * 8
    api("POST /messages", user("Twice"), headers=key, status=409)
    api("POST /messages", {"messages": [{}]}, headers={"Idempotency-Key": "k2"}, status=422)
    api("POST /messages", user("Once"), headers={"Idempotency-Key": "k2"})
    assert [m.content for m in turnfold.open("team/talk", store=store).messages] == ["Once"] * 2


def test_any_text_comes_back_as_it_went_in(api):
    odd = "nul \0 and surrogate \ud800"
    message = {"role": "user", "content": odd, "x\udfff": [10**30]}
    (said,) = api("POST /messages", {"messages": [message]})["messages"]
    assert said["original"] == api("GET /messages")["items"][0]["original"] == message
    assert api(f"GET /recall/{said['ref']}")["text"] == odd
    assert "surrogate" in api("GET /search", query="surrogate\0")["items"][0]["snippet"]
    assert api("POST /pins", {"text": odd}) == api("GET /pins")["items"][0]
    api("POST /prompts"), api("GET /prompts/1/explanation"), api("GET /timeline")


def test_looking_and_refused_requests_make_nothing(api, http):
    api("POST /messages", {"messages": [{"role": "nobody"}]}, status=422)
    api("PUT", {"budget": 5, "window": 9}, status=422)
    for route in ("GET", "GET /messages", "POST /prompts", "GET /plan", "DELETE"):
        assert api(route, status=404) == {"detail": "There is no conversation named 'team/talk'."}
    assert http.get("/api/conversations").json()["items"] == []
    api("PUT", {"system": "rule " * 500, "budget": 100})
    assert "Raise it to" in api("POST /prompts", status=400)["detail"]
    api("GET /messages", context="side", status=404)
    api("POST /messages", {"messages": [{}]}, context="side", status=422)
    assert api("GET /contexts")["items"] == [{"name": "main", "temporary": False}]


def test_long_lists_are_paged(api, http, store):
    api("POST /messages", {"messages": [user(str(n))["messages"][0] for n in range(150)]})
    api("PUT /contexts/a%2Fb", {"branchFrom": "main"})
    api("POST /messages", user("aside"), context="a/b")
    first = api("GET /messages")
    last = api("GET /messages", offset=first["nextOffset"])
    assert [m["content"] for m in first["items"] + last["items"]] == list(map(str, range(150)))
    assert last["nextOffset"] is None
    later = api("GET /timeline", after=api("GET /timeline")["nextAfter"])
    assert later["items"][:-1] == last["items"] and later["items"][-1]["context"] == "a/b"
    api("GET /messages", limit=1_001, status=422)
    for name in ("team/a", "team/z", "other"):
        turnfold.open(name, store=store)
    names = http.get("/api/conversations", params={"prefix": "team/", "limit": 2}).json()
    assert [c["name"] for c in names["items"]] == ["team/a", "team/talk"]
    assert names["nextOffset"] == 2


def test_sync_rewind_and_pins_change_the_next_prompt(api):
    history = [user("a")["messages"][0], {"role": "assistant", "content": "b"}]
    api("PUT /messages", {"messages": history[:1]})
    assert [m["content"] for m in api("PUT /messages", {"messages": history})["messages"]] == ["b"]
    assert not api("POST /rewind", {"length": 1})["finished"]
    ref = api("POST /pins", {"text": "No tabs."})["ref"]
    assert "No tabs." in str(api("POST /prompts"))
    api(f"DELETE /pins/{ref}")
    assert api("POST /prompts")["request"] == {"messages": history[:1]}


def test_a_conversation_deleted_elsewhere_is_gone_and_can_start_anew(api, store):
    api("POST /messages", user("old"))
    turnfold.open("team/talk", store=store).delete()
    api("POST /messages", user("new"))
    assert [m["content"] for m in api("GET /messages")["items"]] == ["new"]
    api("DELETE")
    assert turnfold.conversations(store) == []


def test_only_the_most_recently_used_conversations_stay_open(monkeypatch):
    monkeypatch.setattr(opened, "MOST_OPEN", 2)
    cache = opened.Opened(":memory:")
    first, second = cache.open("a"), cache.open("b")
    assert cache.open("a", budget=500) is first and first.budget == 500
    cache.open("c")
    assert cache.existing("a") is first and cache.existing("b") is not second


def test_values_keep_their_history_and_can_be_shown(api, store):
    api("POST /messages", user("Go"))
    for value in (1, None, {"a": [2.5]}):
        api("POST /values/x%2Fy", {"value": value})
    assert [v["value"] for v in api("GET /values/x%2Fy/history")["items"]] == [
        1,
        None,
        {"a": [2.5]},
    ]
    api("PATCH /values/x%2Fy", {"limit": 2, "showInBrief": True})
    assert len(api("GET /values/x%2Fy/history")["items"]) == 2
    assert "2.5" in str(api("POST /prompts"))
    api("PUT /values/x%2Fy", {"value": 7})
    api("PATCH /values", {"values": {"n": None}})
    turnfold.open("team/talk", store=store).values.set("pair", (1, 2))
    listed = {v["key"]: v["value"] for v in api("GET /values")["items"]}
    assert listed == {"x/y": 7, "n": None, "pair": [1, 2]}
    assert api("GET /values/n") == {"key": "n", "value": None}
    api("GET /values/unknown", status=404)


def test_a_plan_is_made_claimed_and_worked_through(api):
    api("PUT")
    assert api("GET /plan")["goal"] is None
    assert [api("PUT /plan", {"goal": "Ship"})["resumed"] for _ in "12"] == [False, True]
    subtasks = ["Lexer", "Docs", {"description": "Grammar", "id": "g", "dependsOn": ["Lexer"]}]
    assert (
        api("POST /plan/tasks", {"description": "Write", "subtasks": subtasks})["active"] == "1.1"
    )
    claims = [api("POST /plan/claim", {"worker": worker})["claimed"] for worker in "abc"]
    assert claims == ["1.1", "1.2", None]
    assert api("POST /plan/mark", {"subtask": "1.1"})["ready"] == ["g"]
    assert api("POST /plan/release", {"subtask": "1.2"})["ready"] == ["1.2", "g"]
    assert api("POST /plan/advance")["advanced"]
    (task,) = api("POST /plan/replan", {"subtasks": ["Parser"]})["goal"]["tasks"]
    assert [s["description"] for s in task["subtasks"]] == ["Lexer", "Parser"]
    assert api("PATCH /plan/probes", {"probes": {"a_b": True}})["probeState"] == {"a_b": True}
    assert "Parser" in api("GET /plan/compact", maxChars=500)["text"]


def test_a_loop_blocks_a_call_until_it_is_lifted(api):
    api("PUT")
    api("PATCH /loops", {"tool": "ls", "repeats": 2})
    intent = {"name": "ls", "arguments": {"path": "."}}
    levels = [api("POST /loops/actions", intent | {"result": "same"})["level"] for _ in "12"]
    assert levels[1] == api("POST /loops/check", intent)["level"] == "block" != levels[0]
    api("POST /messages", calling("c", "ls", path="."))
    assert api("POST /calls/c/dispatch")["result"]["isError"]
    (block,) = api("GET /loops")["blockedActions"]
    assert api(f"DELETE /loops/blocks/{block['id']}") == {"lifted": 1}
    assert api("POST /loops/check", intent)["level"] != "block"
    assert api("DELETE /loops/blocks") == {"lifted": 0}


def test_the_workspace_is_changed_without_reading_the_servers_files(api, tmp_path):
    api("PUT")
    local = tmp_path / "sales.csv"
    local.write_text("private_column,b\n1,2\n")
    for field in ("source", "path"):
        api("POST /workspace/files", {"files": [{"filename": "a", field: str(local)}]}, status=422)
    api("PATCH /workspace/sandbox", {"folder": "/box", "pythonVersion": "3.13"})
    placed = api("POST /workspace/files", {"files": [{"filename": str(local)}]})
    assert placed == {"paths": ["/box/sales.csv"]}
    api("POST /workspace/entries/models", {"modelType": "forest", "f1_score": 0.9})
    workspace = api("GET /workspace")
    assert workspace["models"] == [{"modelType": "forest", "f1_score": 0.9}]
    assert "/box/sales.csv" in workspace["text"] and "private_column" not in str(workspace)
    error = "FileNotFoundError: [Errno 2] No such file or directory: 'Sales.csv'"
    assert "/box/sales.csv" in api("POST /workspace/recovery", {"error": error})["advice"]
    api("DELETE /workspace")
    assert api("GET /workspace")["files"] == []


def test_auto_rules_for_results_and_a_fold_on_request(http, store):
    base = "/api/conversations/c"
    settings = {"budget": "auto", "window": 100_000, "results": {"policy": "keep"}}
    assert http.put(base, json=settings | {"cache": {"ttl": 60}}).json()["budget"] > 32_000
    assert http.put(base, json={"results": {"policy": "forever"}}).status_code == 422
    conversation, rule = turnfold.open("c", store=store), "Refunds take nine days. " * 20
    conversation.user("Go")
    for n in range(30):
        call = {"name": "read" if n else "policy", "arguments": {"n": n}}
        conversation.assistant(tool_calls=[call])
        conversation.tool(f"text {n} " * 300 if n else rule)
    prompt = http.post(f"{base}/prompts", json={"fold": True}).json()
    assert "asked" in prompt["foldReason"] and prompt["tokens"] < prompt["fullTokens"]
    assert rule.strip() in str(prompt["request"])
    assert http.get(f"{base}/prompts/1/explanation").json()["figures"]["room"] > 32_000
    assert http.get(f"{base}/usage").json()["inputTokens"] == 0
