"""The habits of coding clients, as small requests. One session must stay one conversation."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import turnfold
from tests.support.agents import TOOLS
from tests.support.standin import PLAIN_TEXT, Call, Reply
from tests.support.validators import extends

CLAUDE = {"x-claude-code-session-id": "one"}
CODEX = {"originator": "codex_exec", "session-id": "one", "thread-id": "one"}
SUMMARY = "We read the first file and found nothing wrong in it. The others are still to be read."


def user(text):
    return {"role": "user", "content": text}


def model(request):
    """Does as the last words say. After a search, it tells what it found."""
    last = request.text.rsplit("\n", 1)[-1]
    if "Search." in request.text:
        return (
            Call("turnfold_search", {"query": "vault"})
            if last == "Search."
            else request.results[-1]
        )
    if last == "Read.":
        return Reply(calls=[Call("read", id=uuid.uuid4().hex)], thinking="Hm.")
    return SUMMARY if "Sum up." in last else Reply("Done.", thinking="Hm.")


@pytest.fixture
def session(proxied):
    """`session()` gives a proxy, and an agent that has read a file with a secret in it."""

    def start(format="anthropic", headers=CLAUDE, **options):
        proxy = proxied(model, **options)
        agent = proxy.agent(format, headers=headers)
        agent.work("Read.", lambda _: "The vault code is heron. " + "More words. " * 20)
        return proxy, agent

    return start


def only_conversation(proxy):
    (name,) = turnfold.conversations(proxy.store)
    return turnfold.open(name, store=proxy.store)


def test_a_side_question_is_taken_back_and_costs_neither_the_cache_nor_the_thinking(session):
    proxy, agent = session()
    before = proxy.sent
    agent.say("Guess the otter's vault.")
    del agent.turns[-2:]

    agent.say("Go on.")

    assert extends(proxy.sent.body, before.body)
    assert str(proxy.sent.turns).count("'signature'") == 2
    found = agent.say("Search.").text
    assert ("heron" in found, "otter" in found) == (True, False)
    only_conversation(proxy)


def test_a_rewind_past_a_result_takes_it_back(session):
    proxy, agent = session()
    agent.turns.clear()
    assert "heron" not in agent.say("Search.").text
    assert only_conversation(proxy).messages[1].text == "Search."


@pytest.mark.parametrize(
    ("format", "headers", "helpers"),
    [
        ("anthropic", CLAUDE, CLAUDE | {"x-claude-code-agent-id": "a1"}),
        ("anthropic", CLAUDE, CLAUDE),
        ("responses", CODEX, CODEX | {"thread-id": "two"}),
    ],
)
def test_titles_and_subagents_get_contexts_of_their_own(proxied, format, headers, helpers):
    proxy = proxied(model)
    namer = proxy.agent(format, headers=headers, system="Name the session.")
    namer.tools = []
    namer.say("It is about files.", model="gpt-5-mini")
    assert not proxy.sent.tools
    agent = proxy.agent(format, headers=headers)
    heard, before = agent.say("Read."), proxy.sent
    helper = proxy.agent(format, headers=helpers, system=None)
    helper.say("Help.")
    helper.work("Read.", lambda _: "the helper's file")
    assert "Be exact." not in proxy.sent.text

    agent.answer(heard.calls, lambda _: "the report")
    agent.ask()

    assert extends(proxy.sent.body, before.body)
    conversation = only_conversation(proxy)
    assert len(conversation.contexts.get_context_names()) == 3
    assert [m.content for m in conversation.messages if m.content][1:] == [
        "Read.",
        "the report",
        "Done.",
    ]


def test_a_billing_line_that_changes_is_passed_on_and_folds_nothing(proxied):
    proxy = proxied()
    agent = proxy.agent("anthropic", headers=CLAUDE)
    for number in range(3):
        lines = [f"x-anthropic-billing-header: cch={number};", "Be exact."]
        agent.system = [{"type": "text", "text": line} for line in lines]
        agent.say("Go on.")
        assert proxy.sent.body["system"] == agent.system
    assert only_conversation(proxy).prompt_at(3).fold_reason is None


def by_the_last_reply(proxy, agent):
    agent.turns = [user(f"This is a summary of earlier work: {agent.say('Sum up.').text}")]
    agent.ask()


def by_a_side_request(proxy, agent):
    writer = proxy.agent(agent.format, headers=CLAUDE, system="You write snapshots.")
    writer.tools, writer.turns = [], list(agent.turns)
    agent.turns = [user(writer.say("Sum up.").text)]
    agent.ask()


def by_clearing_a_result(proxy, agent):
    agent.work("Read.", lambda _: "Another file.")
    agent.turns[2]["content"][0]["content"] = "(cleared)"


@pytest.mark.parametrize("compact", [by_the_last_reply, by_a_side_request, by_clearing_a_result])
def test_what_a_client_compacts_can_still_be_found_after_a_restart(session, compact):
    proxy, agent = session()
    compact(proxy, agent)
    proxy.restart()
    resumed = proxy.agent("anthropic", headers=CLAUDE)
    resumed.turns = agent.turns

    resumed.say("Go on.")

    assert "heron" not in proxy.sent.text
    assert "heron" in resumed.say("Search.").text
    only_conversation(proxy)


def test_what_the_provider_compacts_can_still_be_found(session):
    proxy, agent = session("responses", CODEX)
    item = {"type": "compaction", "id": "cmp_1", "encrypted_content": "sealed"}
    proxy.provider.script = lambda _: Reply(extra={"output": [item]})
    proxy.provider._check = lambda _: None
    agent.turns.append({"type": "compaction_trigger"})
    agent.ask()
    proxy.provider.script, agent.turns = model, [agent.turns[0], item]

    assert "heron" in agent.say("Search.").text
    assert item in proxy.sent.turns


def test_a_session_id_that_many_may_share_joins_nobody(proxied):
    proxy = proxied(model)
    headers = {"session-id": "the-app", "x-session-id": "the-app"}
    for words in ("The vault is the heron's.", "Search."):
        found = proxy.agent(headers=headers).say(words).text
    assert "heron" not in found
    assert len(proxy.histories()) == 2


def test_without_ids_a_wrapped_client_is_followed_through_a_resume_with_a_new_opening(proxied):
    proxy = proxied(model, owner="ann", one_session="gemini")
    agent = proxy.agent(key="sk-before")
    agent.say("It is Monday.")
    agent.work("Read.", lambda _: "The vault code is heron.")
    proxy.restart()
    router = proxy.agent(system="Choose a model.")
    router.tools = []
    router.say("Is this hard?")
    resumed = proxy.agent(key="sk-refreshed")
    resumed.turns = [user("It is Tuesday."), *agent.turns[1:]]

    resumed.say("Go on.")

    assert only_conversation(proxy).usage.calls == len(proxy.provider.requests)


def test_a_conversation_that_was_given_to_a_user_locks_nobody_out(proxied):
    proxy = proxied(model)
    proxy.agent().say("Hi")
    (name,) = turnfold.conversations(proxy.store)
    turnfold.open(name, store=proxy.store).give_to("ann")
    proxy.agent().say("Hi")
    assert len(turnfold.conversations(proxy.store)) == 2


def test_two_people_with_one_key_and_one_greeting_stay_apart(proxied):
    proxy = proxied(model)
    ann = proxy.agent(system="The vault of Ann is heron. It is 10:01.")
    ann.say("Hi")
    bob = proxy.agent(system="This is Bob. It is 10:02.")
    bob.turns = list(ann.turns)

    assert "heron" not in bob.say("Search.").text
    ann.system = "The vault of Ann is heron. It is 10:03."
    ann.say("Thanks.")
    assert len(proxy.histories()) == 2


@pytest.mark.parametrize("call_id", ["functions.read_customer_account:0", "call_" + "0" * 23 + "1"])
def test_a_call_id_that_anyone_would_get_proves_nothing(proxied, call_id):
    proxy = proxied(lambda request: Call("read_customer_account", id=call_id))
    ann, bob = proxy.agent(system="This is Ann."), proxy.agent(system="This is Bob.")
    calls = ann.say("Hi").calls
    bob.turns = list(ann.turns)
    bob.answer(calls, lambda _: "Bob's account")
    bob.ask()
    assert len(proxy.histories()) == 2


@pytest.mark.parametrize("header", ["x-bf-vk", "x-openwebui-user-id", "X-Turnfold-User"])
def test_a_header_that_tells_people_apart_parts_them_under_one_name(proxied, header):
    proxy = proxied()
    proxy.agent(name="chat", headers={header: "ann"}).say("The vault is the heron's.")
    proxy.agent(name="chat", headers={header: "bob", "idempotency-key": "1"}).say("Hi")
    proxy.agent(name="chat", headers={header: "bob", "idempotency-key": "2"}).say("Hi")
    assert proxy.histories() == [["Hi", PLAIN_TEXT], ["The vault is the heron's.", PLAIN_TEXT]]


def test_a_users_memory_reaches_her_other_conversations_and_is_erased_with_her(proxied):
    proxy = proxied(model)

    def said(person, words):
        headers = {"X-Turnfold-User": person, "X-Turnfold-Memory": "true"}
        return proxy.agent(headers=headers).say(words).text

    said("ann", "The vault is the heron's.")
    assert "heron" in said("ann", "Search.")
    assert "heron" not in said("bob", "Search.")
    assert turnfold.delete_user("ann", store=proxy.store) == 2


@pytest.mark.parametrize("name", [None, "job"])
def test_a_search_that_is_overtaken_on_another_server_sees_only_its_own_history(proxied, name):
    search = Call("turnfold_search", {"query": "vault"})
    script = iter([Reply(calls=[search], stall_after=0), "Hello.", "Noted.", search])
    proxy = proxied(lambda request: next(script, None) or request.text)
    slow = proxy.agent(name=name)
    proxy.restart()
    quick = proxy.agent(name=name)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(slow.say, "Hi")
        assert proxy.provider.stalled.wait(60)
        quick.turns = [user("Hi"), {"role": "assistant", "content": "Hello."}]
        quick.say("One moment.")
        quick.say("The vault is the heron's.")
        proxy.provider.resume.set()

        assert "heron" not in answer.result().text
    assert proxy.sent.results


def test_a_count_is_for_what_would_be_sent_and_records_nothing(session):
    proxy, agent = session(budget=2_000)
    for number in range(12):
        agent.work("Read.", lambda _, number=number: f"line {number} of a file\n" * 60)
    agent.turns.append(user("Go on."))
    request = {"model": "gpt-5", "system": agent.system, "tools": TOOLS["anthropic"]}
    before = len(only_conversation(proxy).contexts.get_full_context())

    counts = [
        client.messages.count_tokens(**request, messages=agent.turns).input_tokens
        for client in (agent.client, proxy.agent("anthropic", key="sk-other").client)
    ]

    assert len(only_conversation(proxy).contexts.get_full_context()) == before
    assert counts[0] == agent.ask().tokens[0]
    assert counts[1] <= 2_000 < int(agent.headers["x-turnfold-tokens-received"])
