"""The promise Private, through every way in at once.

People share one store, talk of the same things, and try each other's names and refs. The model is
as nosy as they are. Whatever a person or their model is shown may hold only their own secrets.
"""

import asyncio
import random
import re

import pytest
from mcp import Client

import turnfold
from tests.support import frameworks
from tests.support.agents import Agent
from tests.support.commands import command
from tests.support.server import client_for
from tests.support.standin import Call, StandIn
from turnfold import WrongUser
from turnfold.integrations.mcp import create_server

PEOPLE = [("ann", "shop"), ("bob", "shop"), ("ann", "bank"), ("", "shop"), ("", "bank")]
"""An empty user is a visitor who has not signed in."""
QUERY = "password"


class Visit:
    """One person says one thing. Each way in gives all that it showed to them."""

    def __init__(self, http, provider, store, person, name, text, refs):
        self.http, self.provider, self.store = http, provider, store
        self.name, self.text, self.refs = name, text, refs
        user, project = person
        self.settings = {"store": store, "user": user, "project": project, "memory": bool(user)}
        self.headers = {"X-Turnfold-User": user, "X-Turnfold-Project": project}
        self.guesses = [("search", {"query": QUERY}), *(("recall", {"ref": r}) for r in refs)]
        provider.script = self.nosy_model

    def nosy_model(self, request):
        if len(self.provider.requests) > 1:
            return "Noted."
        return [Call(f"turnfold_{tool}", arguments) for tool, arguments in self.guesses]

    def said(self):
        conversation = turnfold.open(self.name, **self.settings)
        conversation.user(self.text)
        return conversation

    def library(self):
        conversation = self.said()
        calls = [{"name": f"turnfold_{tool}", "arguments": given} for tool, given in self.guesses]
        conversation.assistant("", calls)
        results = [conversation.dispatch(call).content for call in conversation.pending_calls]
        return results, conversation.search(QUERY), conversation.prompt().to_openai()

    def api(self):
        def call(method, path, **body):
            url = f"/api/conversations/{self.name}{path}"
            return self.http.request(method, url, json=body or None, headers=self.headers)

        replies = [
            call("PUT", "", memory=self.settings["memory"]),
            call("POST", "/messages", messages=[{"role": "user", "content": self.text}]),
            call("POST", "/prompts"),
            call("GET", f"/search?query={QUERY}"),
            *(call("GET", f"/recall/{ref}") for ref in self.refs),
        ]
        if all(reply.status_code == 403 for reply in replies):
            raise WrongUser
        return [reply.text for reply in replies]

    def proxy(self, named=True):
        headers = self.headers | {"X-Turnfold-Memory": str(self.settings["memory"])}
        agent = Agent(self.http, "openai", name=self.name if named else None, headers=headers)
        return agent.say(self.text).text

    def proxy_by_history(self):
        return self.proxy(named=False)

    def openai_agents(self):
        return self._run(frameworks.openai_agents)

    def langchain(self):
        return self._run(frameworks.langchain)

    def pydantic_ai(self):
        return self._run(frameworks.pydantic_ai)

    def mcp(self):
        async def session(conversation):
            async with Client(create_server(conversation)) as client:
                return [await client.call_tool(f"turnfold_{t}", given) for t, given in self.guesses]

        return asyncio.run(session(self.said()))

    def command_line(self):
        self.said().prompt()
        whose = [f"--{key}={self.settings[key]}" for key in ("user", "project")]
        commands = [
            ("show", self.name, "--call=1"),
            ("search", self.name, QUERY),
            ("search", "--all", QUERY, *whose),
            *(("recall", self.name, ref) for ref in self.refs),
        ]
        return [command(*each, "--store", self.store) for each in commands]

    def _run(self, framework):
        tool = frameworks.Book().tool
        return frameworks.run(framework, self.provider, tool, self.text, self.name, **self.settings)


NAMED = [Visit.library, Visit.api, Visit.mcp, Visit.command_line]
NAMED += [Visit.openai_agents, Visit.langchain, Visit.pydantic_ai]
"""These take a name as it is. The proxy keeps each caller's names apart, so it refuses nobody."""


def test_no_way_in_shows_one_persons_text_to_another(serve, tmp_path, monkeypatch):
    for name, value in frameworks.QUIET.items():
        monkeypatch.setenv(name, value)
    store, chance = str(tmp_path / "shared.db"), random.Random(2)
    owners, refs, remembered = {}, [], set()
    with StandIn() as provider, client_for(serve(store, upstream=provider.openai_url)) as http:

        def visit(way, me, name):
            text = f"What about my password? It is secret{me}x{len(refs)}."
            guessed = chance.sample(refs, min(3, len(refs)))
            provider.requests.clear()
            shown = way(Visit(http, provider, store, PEOPLE[me], name, text, guessed))
            shown = repr(shown) + "".join(request.text for request in provider.requests)
            secrets = set(re.findall(r"secret(\d)x(\d+)", shown))
            assert {whose for whose, _ in secrets} == {str(me)}, way
            if len(secrets) > 1:
                remembered.add(way)
            for new in sorted({*turnfold.conversations(store)} - {*owners}):
                owners[new], made = me, turnfold.open(new, store=store)
                ref = next(message.ref for message in made.messages if message.role == "user")
                refs.extend([ref, f"chat{made._log.id}-{ref[2:]}"])

        ways = [*NAMED, Visit.proxy, Visit.proxy_by_history]
        visits = [(way, me) for way in ways for me in (0, *chance.sample(range(1, 5), 2))]
        for me in range(len(PEOPLE)):
            visit(Visit.library, me, f"first-{me}")
        for number, (way, me) in enumerate(chance.sample(visits, len(visits))):
            visit(way, me, f"chat-{number}")
            strangers = chance.choice([name for name in owners if owners[name] != me])
            if way in NAMED:
                with pytest.raises(WrongUser):
                    visit(way, me, strangers)
                assert not provider.requests
            else:
                visit(way, me, strangers)
    assert remembered == set(ways), "each way did reach other conversations of the same person"
