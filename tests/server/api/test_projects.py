from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from urllib.parse import quote

import pytest

from tests.support.server import client_for, serving_process
from turnfold.projects import calculate_budget

P = "/api/projects/p/context"


def item(id, tokens, **fields):
    return {"id": id, "name": id, "type": "PDF", "tokens": tokens, **fields}


def post(http, *items, **options):
    return http.post(f"{P}/items", json={"items": items, **options})


def test_each_route_gives_the_documented_reply(http):
    empty = {"projectId": "p", "totalTokens": 100_000, "usedTokens": 0, "availableTokens": 100_000}
    assert http.get(P).json() == empty | {"items": []}
    assert http.patch(P, json={"totalTokens": 50}).json()["availableTokens"] == 50

    counted = {"name": "b", "type": "CHAT", "content": "one two three", "canonicalDocumentId": "d"}
    added = post(http, item("a", 10), counted).json()
    assert added.keys() == {"items", "budget"} and added["budget"] == http.get(P).json()
    first, second = added["budget"]["items"]
    assert datetime.fromisoformat(first.pop("createdAt")).tzinfo
    assert first == item("a", 10, pinned=False)
    assert (second["tokens"], second["canonicalDocumentId"], "content" in second) == (3, "d", False)
    assert http.get(f"{P}/items/{second['id']}").json() == second | {"content": "one two three"}

    changed = http.patch(f"{P}/items/a", json={"pinned": True, "tokens": 47, "name": "A"}).json()
    assert changed["budget"]["availableTokens"] == 0 and changed["budget"] == http.get(P).json()
    assert changed["item"] == changed["budget"]["items"][0]
    assert (changed["item"]["pinned"], changed["item"]["name"]) == (True, "A")

    evicting = post(http, item("c", 3), evict=True).json()
    assert evicting["evicted"] == [second]
    assert http.delete(f"{P}/items/a").json() == {"budget": http.get(P).json()}
    listed = {"projectId": "p", "totalTokens": 50, "usedTokens": 3, "itemCount": 1}
    assert http.get("/api/projects").json() == {"items": [listed], "nextOffset": None}


def test_each_fault_has_its_status_and_changes_nothing(http):
    before = post(http, item("a", 99_999)).json()["budget"]
    over = [
        post(http, item("b", 1), item("c", 1)),
        http.patch(f"{P}/items/a", json={"tokens": 100_001}),
        http.patch(P, json={"totalTokens": 99_998}),
    ]
    assert all(reply.json()["detail"].startswith("Budget exceeded: ") for reply in over)
    expected = {
        400: [
            *over,
            post(http, item("b", 10**40)),
            post(http, item("b", -1)),
            post(http, item("b", 0, type="VIDEO")),
            http.patch(f"{P}/items/a", json={"tokens": -1}),
            http.patch(P, json={"totalTokens": -1}),
            http.patch(P, json={"totalTokens": 10**40}),
        ],
        404: [
            http.get(f"{P}/items/b"),
            http.get(f"{P}/items/%00"),
            http.patch("/api/projects/q/context/items/a", json={"pinned": True}),
            http.delete("/api/projects/q/context/items/a"),
        ],
        409: [post(http, item("a", 0)), post(http, item("b", 0), item("b", 0))],
        422: [
            post(http, item("b", "1")),
            post(http, item("b", True)),
            post(http, {"tokens": 1}),
            post(http, item("b", 0, pined=True)),
            http.patch(P, json={}),
            http.get("/api/projects/%00/context"),
            *(
                http.post(f"{P}/items", content=body)
                for body in (b"{", b"\xff", b"[]", b"[" * 100_000, b'{"items": NaN}', b"9" * 5_000)
            ),
            http.post(f"{P}/items", content=rb'{"items": [], "\ud800": 1}'),
            http.post(f"{P}/items", content=rb'{"items": [{"name": "\ud800", "tokens": 1}]}'),
        ],
    }
    for status, replies in expected.items():
        for reply in replies:
            assert (reply.status_code, type(reply.json()["detail"])) == (status, str), reply.text
    assert http.get(P).json() == before


@pytest.mark.parametrize("name", ["org/repo", "50%2F%", "é 你?#"])
def test_any_printable_id_can_be_named_in_a_path(serve, name):
    path = f"/api/projects/{quote(name, safe='')}/context/items"
    with client_for(serve()) as http:
        assert http.post(path, json={"items": [item(name, 1)]}).status_code == 200
        assert http.get(f"{path}/{quote(name, safe='')}").json()["id"] == name
    assert calculate_budget(name).used_tokens == 1


def test_200_racing_posts_through_two_server_processes_leave_the_budget_exact(store):
    def add(number):
        return post(clients[number % 2], item(f"i{number}", 1_000)).status_code

    with (
        serving_process("--store", store) as one,
        serving_process("--store", store) as other,
        client_for(one) as first,
        client_for(other) as second,
        ThreadPoolExecutor(20) as pool,
    ):
        clients = first, second
        statuses = list(pool.map(add, range(200)))
        budgets = [client.get(P).json() for client in clients]
    assert Counter(statuses) == {200: 100, 400: 100}
    assert budgets[0] == budgets[1] and budgets[0]["usedTokens"] == 100_000
    accepted = {f"i{number}" for number, status in enumerate(statuses) if status == 200}
    assert {each["id"] for each in budgets[0]["items"]} == accepted


def test_a_server_recovers_when_postgresql_comes_back(serve, postgres, monkeypatch):
    monkeypatch.setattr("turnfold.store.postgres.RECONNECT_SECONDS", 0.1)
    with client_for(serve(postgres.new_store())) as http:
        budget = post(http, item("a", 1)).json()["budget"]
        postgres.stop()
        try:
            assert http.get("/healthz").status_code == 503
        finally:
            postgres.start()
        assert http.get("/healthz").status_code == 200
        assert http.get(P).json() == budget


def test_a_change_with_a_stale_etag_is_refused(http):
    base = "/api/projects/p/context"
    item = f"{base}/items/i"
    http.post(f"{base}/items", json={"items": [{"id": "i", "name": "Guide", "content": "One"}]})
    stale = {"If-Match": http.get(item).headers["etag"]}
    first = http.patch(item, json={"content": "Two"}, headers=stale)
    assert first.headers["etag"] == http.get(item).headers["etag"] != stale["If-Match"]
    assert http.patch(item, json={"content": "Three"}, headers=stale).status_code == 412
    assert http.delete(item, headers=stale).status_code == 412
    assert http.get(item).json()["content"] == "Two"
    assert http.delete(item, headers={"If-Match": f"W/{first.headers['etag']}"}).is_success


def test_a_dry_run_names_what_would_be_evicted_and_changes_nothing(http):
    base = "/api/projects/p/context"
    http.post(f"{base}/items", json={"items": [{"name": "Old", "tokens": 90_000}]})
    before, body = http.get(base), {"items": [{"name": "New", "tokens": 50_000}], "evict": True}
    trial = http.post(f"{base}/items", json=body | {"dryRun": True})
    assert [item["name"] for item in trial.json()["evicted"]] == ["Old"]
    assert http.get(base).json() == before.json()
    agreed = {"If-Match": trial.headers["etag"]}
    assert agreed["If-Match"] == before.headers["etag"]
    assert http.post(f"{base}/items", json=body, headers=agreed).status_code == 200
    assert http.post(f"{base}/items", json=body, headers=agreed).status_code == 412
