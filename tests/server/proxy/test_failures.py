"""An upstream that refuses, is down, is slow or is cut off; a store that fails; a hang-up."""

import socket
import sqlite3
import time
from contextlib import closing

import pytest

import turnfold
from tests.support.agents import API_ERRORS, FORMATS, PATHS, every_format, streamed_and_not
from tests.support.standin import Call, Failure, Reply, error_body, too_long
from tests.support.validators import extends
from turnfold.conversation.port import Port

NOTICE = "x-turnfold-notice"
HI = [{"role": "user", "content": "Hi"}]
WORDS = "A reply that comes in several pieces."


def long_history(mark="", notes=41):
    texts = (f"{mark} note {n}: " + "lorem ipsum dolor " * 30 for n in range(notes))
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def wait_until(holds):
    """A request's log line is written after its reply."""
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_shaped(response, format, status, words):
    assert response.status_code == status
    assert words in response.json()["error"]["message"]
    assert response.json().get("type") == ("error" if format == "anthropic" else None)


def test_an_error_passes_with_its_status_body_and_headers(proxied):
    body, headers = b'{"error": {"message":  "Slow down"}, "x": 1}', {"retry-after": "7"}
    proxy = proxied(lambda _: Failure(429, body=body, headers=headers))
    for format in FORMATS:
        for stream in (False, True):
            response = proxy.post(format, HI, stream=stream)
            assert (response.status_code, response.content) == (429, body)
            assert response.headers["retry-after"] == "7"
    assert proxy.histories() == [["Hi"]]


def test_an_upstream_that_is_down_is_a_502_that_keeps_its_url_secret(proxied):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        proxy = proxied(upstream=f"http://127.0.0.1:{unheard.getsockname()[1]}/v1?key=hush")
        for format in FORMATS:
            response = proxy.post(format, HI)
            assert_shaped(response, format, 502, "gave no answer")
            assert "hush" not in response.text


def test_a_silent_upstream_is_a_504_or_an_error_in_the_stream(proxied):
    proxy = proxied(lambda _: Reply(WORDS, stall_after=2), timeout=0.2)
    assert_shaped(proxy.post("anthropic", HI), "anthropic", 504, "silent for 0.2 s")
    with pytest.raises(API_ERRORS, match="silent"):
        proxy.agent(stream=True).say("Hi")
    assert all(texts == ["Hi"] for texts in proxy.histories())


@every_format
def test_a_reply_that_is_cut_off_raises_in_the_client_and_is_not_recorded(proxied, format):
    error = error_body(format, "Overloaded", "overloaded_error") | {"type": "error"}
    cases = [
        (False, Reply(WORDS, cut_after=0), "broke off"),
        (True, Reply(WORDS, cut_after=0), "broke off"),
        (True, Reply(WORDS, cut_after=4), "broke off"),
        (True, Reply(WORDS, end_after=4), "ended before"),
        (True, Reply(WORDS, end_after=4, last_event=error), "Overloaded"),
    ]
    if format == "responses":  # some gateways end every stream as Chat's ends
        cases.append((True, Reply(WORDS, end_after=4, last_event="[DONE]"), "ended before"))
    proxy = proxied([reply for _, reply, _ in cases])
    for stream, _, words in cases:
        with pytest.raises(API_ERRORS, match=words):
            proxy.agent(format, stream=stream).say("Hi")
    assert proxy.histories() == [["Hi"]]


@every_format
def test_a_failure_in_a_later_round_ends_the_stream_with_that_error(proxied, format):
    proxy = proxied([Call("turnfold_search", {"query": "Hi"}), Failure(500, "Out of order")])
    with pytest.raises(API_ERRORS, match="Out of order"):
        proxy.agent(format, stream=True).say("Hi")


@every_format
def test_a_stream_flows_as_it_arrives_and_a_hang_up_cancels_the_upstream_call(proxied, format):
    proxy = proxied([Reply(WORDS, stall_after=5 if format != "openai" else 2), "Again."])
    named = {"X-Turnfold-Conversation": "job"}
    response = proxy.http.send(proxy.request(format, HI, stream=True, headers=named), stream=True)
    assert any("A reply" in line for line in response.iter_lines())
    response.close()

    assert proxy.sent.hung_up.wait(60)
    assert proxy.histories() == [["Hi"]]
    assert "Again." in proxy.post(format, HI, headers=named).text


def test_a_hang_up_while_waiting_for_a_whole_reply_cancels_the_upstream_call(proxied):
    proxy = proxied([Reply(WORDS, stall_after=0)])
    body = proxy.request("openai", HI).content
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    with socket.create_connection(("127.0.0.1", proxy.http.base_url.port)) as client:
        client.sendall(head % len(body) + body)
        assert proxy.provider.stalled.wait(60)
    assert proxy.sent.hung_up.wait(60)


@every_format
@streamed_and_not
def test_too_long_folds_deeper_and_the_limit_is_remembered(proxied, format, stream):
    proxy = proxied(upstream_window=1_500)

    response = proxy.post(format, long_history(), stream=stream)
    refused = len(proxy.provider.refusals)
    other = proxy.post(format, long_history("other"), stream=stream)

    assert (response.status_code, other.status_code) == (200, 200)
    assert len(proxy.provider.refusals) == refused > 0
    assert refused == 1 or format == "responses"  # whose refusal gives no numbers
    sizes = [int(response.headers[f"x-turnfold-tokens-{end}"]) for end in ("sent", "received")]
    assert sizes[0] < 1_700 < 3_500 < sizes[1]


def test_too_long_said_inside_a_stream_is_folded_too(proxied):
    failed = {"type": "error", "sequence_number": 2, **too_long("responses", 0, 0)}
    refusal = Reply(end_after=2, last_event=failed)
    proxy = proxied(lambda request: refusal if request.tokens > 3_000 else "It fits.")
    agent = proxy.agent("responses", stream=True)
    agent.turns = long_history()
    assert agent.ask().text == "It fits."


def test_a_refusal_that_no_fold_cures_reaches_the_client_and_lowers_nothing(proxied):
    body = too_long("responses", 0, 0)
    proxy = proxied(lambda _: Failure(400, body=body), budget=32_000)

    response = proxy.post("responses", long_history())

    assert (response.status_code, response.json()) == (400, body)
    assert 2 <= len(proxy.provider.requests) <= 7
    name = response.headers["x-turnfold-conversation"]
    assert turnfold.open(name, store=proxy.store).budget == 32_000


def test_a_request_that_cannot_be_read_is_forwarded_as_it_came_and_stores_nothing(proxied):
    proxy = proxied()
    for format in FORMATS:
        path = f"/v1/{PATHS[format]}"
        requests = [
            proxy.http.build_request("POST", path, content=b) for b in (b"{", b"[]", b"\xff")
        ]
        for headers in ({}, {"X-Turnfold-Conversation": "job"}):
            for turns in ([], 7, [*HI, {"role": "robot", "content": "x"}, *HI], [*HI, None]):
                requests.append(proxy.request(format, turns, headers=headers))
            nameless = [{"type": "function", "function": {}}]
            requests.append(proxy.request(format, HI, headers=headers, tools=nameless))
        for request in requests:
            assert "does not know its shape" in proxy.http.send(request).headers[NOTICE]
            assert proxy.sent.raw == request.content
    assert not proxy.histories()


def test_a_bad_header_of_ours_is_refused(proxied):
    proxy = proxied()
    for headers, words in [
        ({"X-Turnfold-Conversation": "n" * 399}, "at most 383"),
        ({"X-Turnfold-Memory": "true"}, "needs X-Turnfold-User"),
    ]:
        assert_shaped(proxy.post("anthropic", HI, headers=headers), "anthropic", 400, words)
    assert not proxy.provider.requests


def test_a_budget_that_the_system_prompt_fills_gets_a_small_history_and_a_notice(proxied):
    proxy = proxied(budget=400)
    turns = [{"role": "system", "content": "rule " * 500}, *long_history(notes=201)]

    sent = []
    for _ in range(2):
        response = proxy.post("openai", turns)
        assert "budget raised" in response.headers[NOTICE]
        turns += [response.json()["choices"][0]["message"], *HI]
        sent.append(proxy.sent)

    assert extends(sent[1].body, sent[0].body)
    assert sent[1].turns[0] == turns[0]
    assert 500 < sent[1].tokens < 5_000 < int(response.headers["x-turnfold-tokens-received"])


def test_with_no_budget_the_ceiling_is_the_window_or_a_guess_that_gives_way(proxied):
    proxy = proxied(results={"read": "keep"})
    turns = [{"role": "system", "content": "rule " * 28_000}, *HI]
    for model, least, most in (("gpt-5", 200_000, 272_000), ("unheard-of", 40_000, 60_000)):
        headers = proxy.post("openai", turns, model=model).headers
        name = headers["x-turnfold-conversation"]
        assert least < turnfold.open(name, store=proxy.store).budget < most
        assert ("window is not known" in headers.get(NOTICE, "")) == (model != "gpt-5")


def test_a_window_that_the_system_prompt_fills_is_left_to_the_upstream(proxied):
    proxy = proxied(window=400)
    request = proxy.request("openai", [{"role": "system", "content": "rule " * 500}, *HI])
    assert "leave no room" in proxy.http.send(request).headers[NOTICE]
    assert proxy.sent.raw == request.content


@streamed_and_not
def test_a_folded_request_that_is_refused_is_sent_again_as_it_came(proxied, stream):
    proxy = proxied([Failure(400, "messages.3: unexpected block"), "Fine."], budget=2_000)
    request = proxy.request("anthropic", long_history(), stream=stream)

    response = proxy.http.send(request)

    assert response.status_code == 200
    assert "refused the folded request" in response.headers[NOTICE]
    assert proxy.sent.raw == request.content
    (name,) = turnfold.conversations(proxy.store)
    assert turnfold.open(name, store=proxy.store).usage.input_tokens == proxy.sent.tokens


def test_a_fault_of_our_own_is_logged_and_the_request_forwarded(proxied, monkeypatch, caplog):
    monkeypatch.setattr(Port, "prompt", lambda *_: {}["the heron"])
    proxy = proxied()
    request = proxy.request("openai", HI)

    response = proxy.http.send(request)

    assert "a fault of its own" in response.headers[NOTICE]
    assert (response.status_code, proxy.sent.raw) == (200, request.content)
    wait_until(lambda: "KeyError" in caplog.text)
    assert "heron" not in caplog.text
    caplog.clear()


@every_format
@streamed_and_not
def test_a_store_that_fails_under_a_request_costs_the_client_nothing(proxied, format, stream):
    def breaking(answer):
        def script(_):
            with closing(sqlite3.connect(proxy.store)) as store:
                store.execute("ALTER TABLE turnfold_events RENAME TO away")
            return answer

        return script

    def mend():
        with closing(sqlite3.connect(proxy.store)) as store:
            store.execute("ALTER TABLE away RENAME TO turnfold_events")

    search = Call("turnfold_search", {"query": "a"})
    script = iter([breaking("Paid."), lambda _: "Away.", breaking(search), lambda _: "Unaided."])
    proxy = proxied(lambda request: next(script, lambda _: "Back.")(request))
    agent = proxy.agent(format, stream=stream, name="job")

    assert agent.say("a").text == "Paid."
    assert agent.say("b").text == "Away."
    assert agent.headers[NOTICE] == "forwarded as it came: the store failed"
    mend()
    heard = agent.say("c")
    assert (heard.text, heard.calls, proxy.sent.tools) == ("Unaided.", [], ["read"])
    mend()
    agent.say("d")
    assert proxy.histories() == [["a", "Paid.", "b", "Away.", "c", "Unaided.", "d", "Back."]]
