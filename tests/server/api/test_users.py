import re
from urllib.parse import quote

import turnfold

C = "/api/conversations"
ANN, BOB = {"X-Turnfold-User": "ann"}, {"X-Turnfold-User": "bob"}


def say(http, name, text, headers):
    body = {"messages": [{"role": "user", "content": text}]}
    return http.post(f"{C}/{name}/messages", json=body, headers=headers)


def names(reply):
    return [row["name"] for row in reply.json()["items"]]


def test_a_conversation_has_a_user_and_is_listed_by_user_and_project(http):
    made = http.put(f"{C}/a", json={"user": "ann", "memory": True, "project": "shop"}).json()
    assert (made["user"], made["memory"]) == ("ann", True)
    say(http, "b", "Hello", ANN)
    say(http, "c", "Hello", {"X-Turnfold-User": "zoë".encode()})
    assert names(http.get(C, params={"user": "ann"})) == ["a", "b"]
    assert names(http.get(C, params={"user": "zoë"})) == ["c"]
    assert names(http.get(C, params={"project": "shop"})) == ["a"]
    assert names(http.get(C, params={"user": "ann"}, headers=BOB)) == []
    assert http.put(f"{C}/a", json={"user": "bob"}).status_code == 403
    assert http.put(f"{C}/new", json={"user": "ann"}, headers=BOB).status_code == 403


def test_no_route_gives_a_conversation_to_another_user_or_project(http):
    say(http, "hers", "My locker code is 7291.", ANN | {"X-Turnfold-Project": "shop"})
    known = {"name": "hers", "number": 1}
    paths = http.get("/openapi.json").json()["paths"]
    routes = [(m, path) for path, each in paths.items() if "{name}" in path for m in each]
    assert len(routes) > 50
    for stranger in (BOB, {"X-Turnfold-User": ""}, ANN | {"X-Turnfold-Project": "bank"}):
        for method, path in routes:
            url = re.sub(r"{(\w+)}", lambda found: str(known.get(found[1], "x")), path)
            reply = http.request(method, url, params={"query": "code"}, headers=stranger)
            assert reply.status_code in (403, 422) and "7291" not in reply.text, (method, path)
        assert say(http, "hers", "Mine now", stranger).status_code == 403
    assert len(http.get(f"{C}/hers/messages", headers=ANN).json()["items"]) == 1


def test_no_route_or_page_reaches_beyond_the_project_of_the_headers(http, store):
    item = {"id": "i", "name": "Code 7291", "content": "7291"}
    turnfold.projects.add_items("shop", item, store=store)
    say(http, "visitor", "My locker code is 7291.", {"X-Turnfold-Project": "shop"})
    paths = http.get("/openapi.json").json()["paths"]
    routes = [(m, path) for path, each in paths.items() if "{projectId}" in path for m in each]
    routes += [("get", "/projects/shop"), ("get", "/projects/shop?item=i")]
    routes += [(m, f"{C}/visitor") for m in ("get", "put")] + [("get", "/conversations/visitor")]
    for stranger in ({"X-Turnfold-Project": "bank"}, ANN | {"X-Turnfold-Project": ""}):
        for method, path in routes:
            url = path.format(projectId="shop", contextItemId="i")
            assert http.request(method, url, headers=stranger).status_code == 403, (method, path)
        for url in ("/api/projects", "/projects", C, "/"):
            assert not re.search("shop|visitor", http.get(url, headers=stranger).text), url
    own = ANN | {"X-Turnfold-Project": "shop"}
    assert "7291" in http.get("/api/projects/shop/context/items/i", headers=own).text


def test_what_a_user_says_in_a_blank_conversation_makes_it_theirs(http, store):
    turnfold.open("open", store=store)
    assert http.get(f"{C}/open", headers=ANN).status_code == 404
    say(http, "open", "Hello", ANN)
    assert turnfold.conversations(store, user="ann") == ["open"]


def test_a_blank_conversation_stays_in_its_project(http):
    shop, bank = ({"X-Turnfold-Project": name} for name in ("shop", "bank"))
    http.put(f"{C}/a", json={"model": "private"}, headers=shop)
    assert http.put(f"{C}/a", json={}, headers=bank).status_code == 403
    assert http.get(f"{C}/a", headers=shop).json()["project"] == "shop"


def test_a_visitors_conversation_is_given_to_a_user_once(http):
    say(http, "visit", "Hello", {})
    assert http.put(f"{C}/visit/user", json={"user": "bob"}, headers=BOB).status_code == 403
    assert http.put(f"{C}/visit/user", json={"user": "ann"}).json()["user"] == "ann"
    assert http.put(f"{C}/visit/user", json={"user": "bob"}).status_code == 403


def test_a_user_and_a_project_are_erased(http):
    for name, user, project in ["a1x", "b1y", "c2x", "d2y"]:
        http.put(f"{C}/{name}", json={"user": user, "project": project})
    assert http.delete("/api/users/1", headers=BOB).status_code == 403
    assert http.delete("/api/projects/y", headers=BOB).status_code == 403
    elsewhere = {"X-Turnfold-Project": "y"}
    assert http.delete("/api/users/1?project=x", headers=elsewhere).status_code == 403
    assert http.delete("/api/users/1?project=x").json() == {"conversations": 1}
    assert http.delete("/api/projects/y").json() == {"conversations": 2}
    assert names(http.get(C)) == ["c"]
    assert http.get(f"{C}/a").status_code == 404


def test_memory_is_searched_and_recalled_for_its_user_alone(http):
    for name, headers in (("old", ANN), ("new", ANN), ("his", BOB)):
        http.put(f"{C}/{name}", json={"memory": True}, headers=headers)
    say(http, "old", "I have moved to Leeds.", ANN)
    (hit,) = http.get(f"{C}/new/search?query=moved").json()["items"]
    assert hit["conversation"] == "old" and hit["time"]
    recall = f"recall/{quote(hit['ref'], safe='')}"
    assert "Leeds" in http.get(f"{C}/new/{recall}").json()["text"]
    assert http.get(f"{C}/his/search?query=moved").json()["items"] == []
    assert http.get(f"{C}/his/{recall}").status_code == 404
