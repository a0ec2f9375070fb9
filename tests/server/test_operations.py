"""What a team that runs the server relies on: its log, its metrics, its options and its ending."""

import functools
import json
import logging
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest
import typer
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

import turnfold
from tests.support.server import client_for, server_process, serving
from tests.support.stores import query
from turnfold import cli
from turnfold.projects import budgets
from turnfold.server import opened
from turnfold.server.app import create_app
from turnfold.server.opened import Opened

HELLO = {"messages": [{"role": "user", "content": "Private words"}]}
CHAT = {"model": "gpt-5", **HELLO}


@contextmanager
def held_upstream():
    """A scripted model that tells when it has been asked, and answers when it is let go."""
    app, asked, go = FastAPI(), threading.Event(), threading.Event()

    @app.post("/v1/chat/completions")
    def answer():
        asked.set()
        go.wait(60)
        return {"choices": [{"message": {"role": "assistant", "content": "Late"}}]}

    with serving(app) as url:
        try:
            yield f"{url}/v1", asked, go
        finally:
            go.set()


def test_each_request_gets_one_line_of_json_with_no_text_name_or_key():
    with held_upstream() as (upstream, _, _):
        env = {"TURNFOLD_TOKEN": "sesame", "TURNFOLD_UPSTREAM": upstream, "TURNFOLD_TIMEOUT": "0.1"}
        headers = {"X-Turnfold-Token": "sesame", "Authorization": "Bearer sk-provider"}
        with server_process(env=env, stderr=subprocess.PIPE) as server:
            with client_for(server.url, headers=headers) as client:
                client.post("/api/conversations/ann%2Fsmith/messages", json=HELLO)
                client.get("/api/conversations/ann%2Fsmith/recall/Private")
                client.post("/v1/chat/completions", json=CHAT)
                client.post("/sign-in", data={"token": "sesame?"})
                client.get("/api/conversations/ann", headers={"X-Turnfold-Token": "sesame?"})
            server.terminate()
            log = server.stderr.read()
    # A line is written after its reply has gone, so the next request's may overtake it.
    lines = sorted(map(json.loads, log.splitlines()), key=lambda line: line["status"])
    assert [(line["route"], line["status"], line["level"]) for line in lines] == [
        ("/api/conversations/{name}/messages", 200, "info"),
        ("/api/*", 401, "info"),
        ("/sign-in", 403, "info"),
        ("/api/conversations/{name}/recall/{ref}", 404, "info"),
        ("/v1/chat/completions", 504, "error"),
    ]
    assert "silent" in lines[-1]["error"] and lines[-1]["tokens"] > 0
    assert not [word for word in ("Private", "ann", "sesame", "sk-") if word in log]


def test_a_log_that_nobody_reads_stops_no_request():
    with server_process(stderr=subprocess.PIPE) as server, client_for(server.url) as client:
        for _ in range(700):  # a pipe holds about 450 lines
            assert client.get("/api/none").status_code == 404


def test_a_bug_gives_a_500_and_is_logged_without_its_message(caplog):
    app = create_app()
    app.get("/bug")(lambda: int("Private words"))
    with serving(app) as url, client_for(url) as client:
        reply = client.get("/bug")
    assert reply.status_code == 500 and "Private" not in reply.text + caplog.text
    assert "ValueError" in caplog.text and __file__ in caplog.text


def test_metrics_count_requests_by_route_and_prompts(serve):
    with client_for(serve()) as client:
        for name in "ab":
            client.post(f"/api/conversations/{name}/messages", json=HELLO)
        tokens = client.post("/api/conversations/a/prompts").json()["tokens"]
        families = text_string_to_metric_families(client.get("/metrics").text)
    found = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    route = "/api/conversations/{name}/messages"
    assert found["turnfold_requests_total", "POST", route, "200"] == 2
    assert found["turnfold_request_seconds_count", "POST", route] == 2
    assert found[("turnfold_prompt_tokens_total",)] == tokens


def test_every_option_of_serve_can_come_from_the_environment():
    options = typer.main.get_command(cli.commands()).commands["serve"].params
    # The library itself reads TURNFOLD_STORE.
    assert all(o.envvar == f"TURNFOLD_{o.name.upper()}" for o in options if o.name != "store")


@pytest.mark.parametrize("drain", ["60", "0.2"])
def test_after_sigterm_a_reply_gets_the_stated_time_to_end(drain):
    with (
        held_upstream() as (upstream, asked, go),
        server_process("--upstream", upstream, "--drain", drain, stderr=subprocess.PIPE) as server,
        client_for(server.url) as client,
        ThreadPoolExecutor() as pool,
    ):
        reply = pool.submit(client.post, "/v1/chat/completions", json=CHAT)
        assert asked.wait(60)
        server.terminate()
        assert f"have {drain} seconds" in server.stderr.readline()
        if drain == "60":
            time.sleep(0.5)
            with pytest.raises(httpx2.ConnectError):
                httpx2.get(server.url, trust_env=False, verify=False)
            go.set()
            assert "Late" in reply.result().text
        server.wait(30)


def test_callers_are_not_told_where_the_store_is(http, store, caplog):
    place = Opened(store).database.place
    missing = http.get("/api/conversations/none")
    query(store, "ALTER TABLE turnfold_projects RENAME TO elsewhere")
    with caplog.at_level(logging.ERROR):
        failed = [http.get(path) for path in ("/api/projects/p/context", "/projects/p")]
        http.get("/healthz")  # by now the two have been logged
    assert missing.json() == {"detail": "There is no conversation named 'none'."}
    for reply in failed:
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        assert place not in reply.text and "turnfold_projects" not in reply.text
    assert "turnfold_projects" in caplog.text


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [("POST", "/messages", HELLO), ("PUT", "/messages", HELLO), ("PUT", "", {})],
)
def test_a_route_that_creates_survives_a_deletion_under_it(
    http, store, monkeypatch, method, path, body
):
    doomed, existing = [turnfold.open("c", store=store)], Opened.existing

    def deleted_once_found(self, *given):
        found = existing(self, *given)
        if doomed:
            doomed.pop().delete()
        return found

    monkeypatch.setattr(Opened, "existing", deleted_once_found)
    assert http.request(method, f"/api/conversations/c{path}", json=body).status_code == 200
    assert not doomed
    assert len(turnfold.open("c", store=store).messages) == len(body)


@pytest.mark.parametrize("depth", [150, 900, 3_000, 200_000])
def test_a_body_nested_too_deep_is_refused_for_that(serve, depth):
    nested = "[" * depth + "]" * depth
    body = f'{{"messages": [{{"role": "user", "content": "Hi", "extra": {nested}}}]}}'
    with held_upstream() as (upstream, _, _), client_for(serve(upstream=upstream)) as client:
        for path in ("/api/conversations/c/messages", "/v1/chat/completions"):
            reply = client.post(path, content=body)
            assert reply.status_code in (400, 422) and "limit of 100 levels" in reply.text


def test_health_fails_when_the_database_is_down_and_names_no_host(serve, postgres):
    with client_for(serve(postgres.new_store())) as client:
        assert client.get("/healthz").status_code == 200
        postgres.stop()
        try:
            reply = client.get("/healthz")
        finally:
            postgres.start()
    assert (reply.status_code, reply.json()) == (503, {"detail": "The store does not answer."})


def test_a_crowd_of_waiting_writers_is_refused_and_others_are_served(serve, store, monkeypatch):
    monkeypatch.setattr(opened, "WAIT_SECONDS", 1)
    with client_for(serve(store)) as client, ThreadPoolExecutor(50) as pool:
        with budgets.locked("busy", store):
            change = functools.partial(client.patch, json={"totalTokens": 5})
            replies = pool.map(change, ["/api/projects/busy/context"] * 50)
            assert client.get("/healthz").status_code == 200
            assert client.get("/api/conversations").status_code == 200
            assert {(r.status_code, r.headers["retry-after"]) for r in replies} == {(503, "1")}
        assert change("/api/projects/busy/context").status_code == 200
