import http.client
import json
import socket
import sqlite3
import time
import webbrowser
from contextlib import closing
from queue import Queue

import pytest
from starlette.requests import Request

import turnfold
from tests.support.server import client_for, serving
from turnfold.cli import serve as command
from turnfold.server import cookie, guard, listening
from turnfold.server.app import create_app

TOKEN = "a-long-secret"
API = "/api/projects/p/context"


@pytest.fixture
def guarded(monkeypatch):
    """A server with a token, set up as for a network, though it listens on loopback."""
    monkeypatch.setenv("TURNFOLD_TOKEN", TOKEN)
    app = create_app(host="0.0.0.0")

    @app.post("/v1/echo")
    async def echo(request: Request):
        return len(await request.body())

    with serving(app) as url, client_for(url) as client:
        yield client


def session(expiry, token=TOKEN):
    return {"Cookie": f"{cookie.NAME}={cookie.signed(str(int(time.time() + expiry)), token)}"}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_listening_beyond_loopback_needs_a_token(host, monkeypatch):
    monkeypatch.setenv("TURNFOLD_TOKEN", " ")
    with pytest.raises(turnfold.InvalidInput, match="Set TURNFOLD_TOKEN"):
        create_app(host=host)


@pytest.mark.parametrize("token", [None, TOKEN])
def test_on_loopback_a_foreign_host_or_origin_is_refused(serve, token):
    url = serve(token=token)
    port = url.rpartition(":")[2]
    with client_for(url, headers={"X-Turnfold-Token": TOKEN}) as client:

        def status(**headers):
            return client.patch(API, json={"totalTokens": 5}, headers=headers).status_code

        for host in ("evil.example", f"localhost.evil.example:{port}", "127.0.0.1.example", "[::1"):
            assert status(Host=host) == status(Host=host, Origin=f"http://{host}") == 403
        for origin in ("http://evil.example", "null", "http://localhost:1", f"{url}.example", ""):
            assert status(Origin=origin) == 403
        assert client.get(API).json()["totalTokens"] == 100_000
        for host in (f"localhost:{port}", f"[::1]:{port}", f"127.0.0.1:{port}"):
            assert status(Host=host) == status(Origin=f"http://{host}") == 200


def test_a_token_guards_everything_but_health_and_signing_in(guarded):
    for path in (API, "/", "/openapi.json", "/assets/any.css", "/v1/echo", "/nothing", "/healthz/"):
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"X-Turnfold-Token": b"\xff"}):
            assert guarded.get(path, headers=headers).status_code == 401
    assert guarded.get("/healthz").json() == {"status": "ok"}
    for headers in ({"Authorization": f"bearer {TOKEN}"}, {"X-Turnfold-Token": TOKEN}):
        assert guarded.get(API, headers=headers | {"Host": "team.example"}).status_code == 200
    assert guarded.get("/docs", headers={"X-Turnfold-Token": TOKEN}).status_code == 404


def test_on_the_proxys_routes_authorization_is_not_ours(guarded):
    theirs = {"Authorization": f"Bearer {TOKEN}"}
    assert guarded.post("/v1/echo", headers=theirs).status_code == 401
    assert guarded.post("/v1/echo", headers={"X-Turnfold-Token": TOKEN}).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status", "kind"),
    [
        ({"X-Turnfold-Token": "wrong"}, 401, "authentication_error"),
        ({"Origin": "http://a.example"}, 403, "permission_error"),
        ({"Content-Length": 10**12}, 413, "request_too_large"),
        ({}, 404, "not_found_error"),  # since it has no upstream
    ],
)
def test_a_refusal_under_v1_has_the_providers_shape(serve, headers, status, kind):
    place = serve(token=TOKEN).removeprefix("http://")
    for path, outer, inner in [
        ("/v1/messages", "error", kind),
        ("/v1/chat/completions", None, "invalid_request_error"),
    ]:
        with closing(http.client.HTTPConnection(place, timeout=60)) as connection:
            connection.request("POST", path, headers={"X-Turnfold-Token": TOKEN} | headers)
            reply = connection.getresponse()
            body = json.load(reply)
        assert (reply.status, body.get("type"), body["error"]["type"]) == (status, outer, inner)
        assert body["error"]["message"].startswith("turnfold: ")


def test_a_browser_is_sent_to_sign_in_and_gets_a_cookie_that_is_not_the_token(guarded):
    sent = guarded.get("/conversations/a%2Fb?x=1", headers={"Accept": "text/html"})
    assert sent.headers["location"] == "/sign-in?next=%2Fconversations%2Fa%252Fb%3Fx%3D1"
    origin = {"Origin": str(guarded.base_url).rstrip("/")}
    wrong = guarded.post("/sign-in", data={"token": "wrong"}, headers=origin)
    assert "set-cookie" not in wrong.headers
    given = guarded.post("/sign-in", data={"token": TOKEN}, headers=origin).headers["set-cookie"]
    assert "HttpOnly" in given and "SameSite=strict" in given and TOKEN not in given
    assert guarded.get(API).status_code == 200


def test_a_cookie_must_be_fresh_and_ours_and_changes_need_our_origin(guarded):
    for headers in (session(-1), session(60, "another"), {"Cookie": f"{cookie.NAME}={TOKEN}"}):
        assert guarded.get(API, headers=headers).status_code == 401
    own = str(guarded.base_url).rstrip("/")
    for origin, status in (
        ({}, 403),
        ({"Origin": "http://a.example"}, 403),
        ({"Origin": own}, 200),
    ):
        reply = guarded.patch(API, json={"totalTokens": 5}, headers=session(60) | origin)
        assert reply.status_code == status


def test_a_body_over_the_limit_is_refused_whether_or_not_it_states_its_length(serve):
    limit, url = 16 * guard.MIB, serve()
    body = b'{"items": []}'.ljust(limit)
    with client_for(url) as client:
        assert client.post(f"{API}/items", content=body).status_code == 200
        for content in (body + b" ", iter([body, b" "])):
            reply = client.post(f"{API}/items", content=content)
            assert reply.status_code == 413 and "16 MiB" in reply.json()["detail"]
        history = b'{"messages": []}'.ljust(limit + 1)
        assert client.post("/api/conversations/c/messages", content=history).status_code == 200
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("PUT", "/api/conversations/c", headers={"Content-Length": 10**12})
        assert connection.getresponse().status == 413


def test_health_fails_when_the_store_does_without_saying_where_it_is(serve, tmp_path):
    with client_for(serve(tmp_path / "s.db")) as client:
        assert client.get("/healthz").status_code == 200
        with closing(sqlite3.connect(tmp_path / "s.db")) as behind:
            behind.execute("ALTER TABLE turnfold_projects RENAME TO elsewhere")
        reply = client.get("/healthz")
        assert (reply.status_code, reply.json()) == (503, {"detail": "The store does not answer."})
        assert client.get(API).status_code == 503


def test_a_port_that_is_taken_gives_a_clear_error():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(turnfold.InvalidInput, match="Choose another --host or --port"),
    ):
        listening.listen(*taken.getsockname())


def test_the_inspector_opens_on_a_free_port_when_its_own_is_taken(monkeypatch):
    servers, pages, server_for = Queue(), [], listening.server_for

    def kept(app):
        servers.put(server := server_for(app))
        return server

    def browse(url):
        try:
            with client_for(url) as client:
                pages.append(client.get(url))
        finally:
            servers.get(timeout=60).should_exit = True

    turnfold.open("a/b").user("Hello")
    monkeypatch.setattr(listening, "server_for", kept)
    monkeypatch.setattr(webbrowser, "open", browse)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(command, "PORT", taken.getsockname()[1])
        command.open_inspector(None, "a/b")
    assert pages[0].status_code == 200 and "a/b" in pages[0].text
    assert pages[0].url.port != command.PORT
