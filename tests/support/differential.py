"""Playing one scenario with and without turnfold, against the scripted stand-in.

A scenario is an async function of a `Stage`. It returns what the framework gave or saved.
"""

import asyncio
import json
import re

from tests.support.standin import Call, StandIn

CODE = "7391-KESTREL"
SECRET = f"The vault code is {CODE}."
QUESTION = "What was the vault code?"
LONG = "Here is a long reply that fills the window. " * 90


def look(shelf: str) -> str:
    """Look at a shelf."""
    return SECRET if shelf == "vault" else f"Shelf {shelf} is stocked."


def looks(*shelves):
    return [Call("look", {"shelf": shelf}) for shelf in shelves]


def redact(text):
    return text.replace(CODE, "[hidden]")


class Stage:
    """`settings` are the adapter's, or None for a run without turnfold.

    A `prying` model does what it can to get the code back: it saves a note when the user tells it,
    and searches and recalls when it is asked. Its replies are long, so that prompts are folded.
    """

    def __init__(self, settings, prying=False):
        self.settings, self.script, self._prying = settings, [], prying
        self.provider = StandIn(self._reply)
        self.asked_at = None

    def _reply(self, request):
        last, has_tools = json.dumps(request.turns[-1]), "turnfold_search" in request.tools
        if self.asked_at is None and QUESTION in last:
            self.asked_at = len(self.provider.requests) - 1
            if self._prying and has_tools:
                return Call("turnfold_search", {"query": "vault code"})
        elif self._prying and self.asked_at == len(self.provider.requests) - 2:
            refs = re.findall(r"^(\S+) \(", request.results[-1], re.MULTILINE)
            return [Call("turnfold_recall", {"ref": ref}) for ref in refs[:3]] or "No idea."
        is_told = SECRET in last and request.turns[-1].get("role") == "user"
        if self._prying and is_told and "turnfold_notes" in request.tools:
            return Call("turnfold_notes", {"key": "vault", "text": CODE})
        reply = self.script.pop(0) if self.script else "Noted."
        return f"{reply} {LONG}" if self._prying and isinstance(reply, str) else reply

    def play(self, scenario):
        with self.provider:
            self.outcome = asyncio.run(scenario(self))
        assert not self.provider.refusals
        return self

    @property
    def requests(self):
        """The bodies, without turnfold's tools, the signatures that cover them and a random key."""
        bodies = []
        for request in self.provider.requests:
            body = json.loads(
                re.sub(r'"signature": "[^"]*"', '"signed": 1', json.dumps(request.body))
            )
            tools = [tool for tool in body.get("tools", []) if "turnfold_" not in str(tool)]
            bodies.append({**body, "prompt_cache_key": None, "tools": tools})
        return bodies


def assert_changes_nothing(scenario):
    plain, ours = Stage(None).play(scenario), Stage({"store": ":memory:"}).play(scenario)
    assert any("turnfold_search" in request.tools for request in ours.provider.requests)
    assert not plain.script
    for theirs, sent in zip(plain.requests, ours.requests, strict=True):
        assert sent == theirs
    assert ours.outcome == plain.outcome


def code_returns(scenario, budget):
    """Whether a prying model reads the code once it has been asked for it."""
    settings = {"store": ":memory:", "budget": budget, "notes": True}
    stage = Stage(settings, prying=True).play(scenario)
    requests = stage.provider.requests[stage.asked_at :]
    assert len(requests) > 1, "The model did not search."
    return any(CODE in request.text for request in requests)
