"""The example of a support chat, on a real socket. Its model is a script."""

import os
import runpy
from pathlib import Path

from tests.support.server import client_for, serving
from tests.support.standin import Call, StandIn

EXAMPLE = Path(__file__).parents[1] / "examples" / "support_chat.py"


def script(request):
    """Asked where, it searches, and says whether it found the town."""
    if request.results:
        return "To Leeds." if "Leeds" in request.results[-1] else "I do not know."
    return Call("turnfold_search", {"query": "moved"}) if "Where" in request.text else "Noted."


def test_a_customer_is_remembered_by_her_own_shop_alone_until_she_is_erased(monkeypatch):
    with StandIn(script) as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.openai_url)
        monkeypatch.setenv("OPENAI_API_KEY", "scripted")
        with serving(runpy.run_path(EXAMPLE)["app"]) as url, client_for(url) as client:

            def call(who, method, path, text=None):
                body = text and {"text": text}
                headers = {"Authorization": f"Bearer {who}"}
                return client.request(method, path, json=body, headers=headers)

            def ask(who):
                return call(who, "POST", "/chats/friday", "Where have I moved to?")

            assert ask("nobody").status_code == 401
            told = call("ann-at-books", "POST", "/chats/monday", "I have moved to Leeds.")
            assert (told.text, told.headers["transfer-encoding"]) == ("Noted.", "chunked")
            assert ask("ann-at-books").text == "To Leeds."
            provider.requests.clear()
            assert ask("bob-at-books").text == ask("ann-at-bikes").text == "I do not know."
            assert not any("Leeds" in request.text for request in provider.requests)

            assert call("ann-at-books", "GET", "/chats").json() == ["friday", "monday"]
            assert call("ann-at-books", "DELETE", "/me").json() == {"erased": 2}
            assert call("ann-at-bikes", "GET", "/chats").json() == ["friday"]
            assert ask("ann-at-books").text == "I do not know."
            files = Path(os.environ["TURNFOLD_STORE"]).parent.rglob("*.db*")
            assert not any(b"Leeds" in file.read_bytes() for file in files if file.is_file())
        assert not provider.refusals
