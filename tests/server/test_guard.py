import http.client
import json
import os
import socket
import time
import webbrowser
from contextlib import closing
from queue import Queue
from unittest import mock

import pytest
from itsdangerous import TimestampSigner
from starlette.requests import Request

import turnfold
from tests.support.server import client_for, serving
from turnfold.cli import serve as command
from turnfold.server import access, guard
from turnfold.server.app import create_app
from turnfold.server.listener import listen, server_for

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


def session(url, *, age=0, token=TOKEN):
    """The header of a browser that signed in `age` seconds ago, at a server with that token."""
    with mock.patch.object(TimestampSigner, "get_timestamp", return_value=int(time.time() - age)):
        value = access.Access(token, "::1")._signer.sign("browser").decode()
    return {"Cookie": f"turnfold_session_{url.port}={value}"}


@pytest.fixture
def stranger(monkeypatch):
    """Makes a socket that is another user's. Only root can; for others, the server changes user."""
    real = os.geteuid()

    def make():
        if real:
            monkeypatch.setattr(os, "geteuid", lambda: real + 1)
            return socket.socket()
        os.seteuid(65_534)
        try:
            return socket.socket()
        finally:
            os.seteuid(0)

    return make


def status_over(sock, url, method, path, headers=None):
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        sock.connect((connection.host, connection.port))
        connection.sock = sock
        connection.request(method, path, headers=headers or {})
        return connection.getresponse().status


def test_without_a_token_the_owner_gets_in_and_other_users_do_not(stranger):
    turnfold.open("private").user("My locker code is 7291.")
    app, path = create_app(), "/api/conversations/private"
    with serving(app) as url, socket.create_connection(("127.0.0.1", int(url[17:]))) as owners:
        assert status_over(socket.socket(), url, "GET", path) == 200
        posing = {"X-Forwarded-For": "{}:{}".format(*owners.getsockname())}
        for method, where in [("GET", path), ("DELETE", path), ("GET", "/"), ("GET", "/metrics")]:
            assert status_over(stranger(), url, method, where) == 401
            assert status_over(stranger(), url, method, where, posing) == 401
        token = {"X-Turnfold-Token": app.state.access.token}
        assert status_over(stranger(), url, "GET", path, token) == 200


@pytest.mark.parametrize("called", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_a_socket_is_the_owners_only_while_a_program_holds_it(called):
    with listen("127.0.0.1", 0) as listener:
        client = socket.create_connection((called, listener.getsockname()[1]))
        served, address = listener.accept()
        with served:
            assert access._is_our_user(address, served.getsockname())
            client.close()
            assert not access._is_our_user(address, served.getsockname())
        assert not access._is_our_user(listener.getsockname(), ("127.0.0.1", 9))


def test_where_callers_cannot_be_told_apart_a_link_with_a_token_is_printed(monkeypatch, capsys):
    monkeypatch.setattr(access, "_is_our_user", lambda *_: False)
    links = []
    refused, page = open_inspector(monkeypatch, lambda url: links.append(url) or ["/api/x", url])
    assert refused.status_code == 401
    assert page.status_code == 200 and page.url.raw_path == b"/conversations/a%2Fb"
    assert f"Sign in with {links[0]}" in capsys.readouterr().out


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
    for path in (
        API,
        "/",
        "/metrics",
        "/openapi.json",
        "/assets/any.css",
        "/v1/echo",
        "/nothing",
        "/healthz/",
    ):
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
    assert "HttpOnly" in given and "SameSite=lax" in given and TOKEN not in given
    assert guarded.get(API).status_code == 200


def test_a_cookie_must_be_fresh_and_ours_and_changes_need_our_origin(guarded):
    url = guarded.base_url
    stale = session(url, age=access.SIGNED_IN_SECONDS + 5)
    bare = {"Cookie": f"turnfold_session_{url.port}={TOKEN}"}
    for headers in (stale, session(url, token="another"), bare):
        assert guarded.get(API, headers=headers).status_code == 401
    own = str(guarded.base_url).rstrip("/")
    for origin, status in (
        ({}, 403),
        ({"Origin": "http://a.example"}, 403),
        ({"Origin": own}, 200),
    ):
        reply = guarded.patch(API, json={"totalTokens": 5}, headers=session(url) | origin)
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


def test_the_proxy_takes_the_token_in_its_base_url(guarded):
    assert guarded.post(f"/t/{TOKEN}/v1/echo", content=b"four").json() == 4
    assert guarded.post("/t/wrong/v1/echo").status_code == 401
    assert guarded.get(f"/t/{TOKEN}{API}").status_code == 401


def test_a_port_that_is_taken_gives_a_clear_error():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(turnfold.InvalidInput, match="Choose another --host or --port"),
    ):
        listen(*taken.getsockname())


def open_inspector(monkeypatch, visits):
    """Runs `--open` with a browser that is given a link, and gives the pages of `visits(link)`."""
    servers, pages = Queue(), []

    def kept(*given):
        servers.put(server := server_for(*given))
        return server

    def browse(url):
        try:
            with client_for("/".join(url.split("/")[:3]), follow_redirects=True) as client:
                pages.extend(map(client.get, visits(url)))
        finally:
            servers.get(timeout=60).should_exit = True

    turnfold.open("a/b").user("Hello")
    monkeypatch.setattr("turnfold.server.listener.server_for", kept)
    monkeypatch.setattr(webbrowser, "open", browse)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(command, "PORT", taken.getsockname()[1])
        command.open_inspector(None, "a/b")
    return pages


def test_the_inspector_opens_on_a_free_port_when_its_own_is_taken(monkeypatch):
    (page,) = open_inspector(monkeypatch, lambda url: [url])
    assert page.status_code == 200 and "a/b" in page.text
    assert page.url.port != command.PORT
