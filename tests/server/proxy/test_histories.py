"""Which conversation a request joins by its history or name. Nothing may be mixed or lost."""

import copy
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import turnfold
from tests.support.agents import API_ERRORS, every_format
from tests.support.standin import Call, Failure, Reply
from tests.support.validators import extends


def user(text):
    return {"role": "user", "content": text}


def searching(request):
    """Reads once, with the same id for everyone. Asked to, it searches and tells what it finds."""
    if "Search." not in request.text:
        return "Read." if request.results else Call("read", id="call_the_same_for_everyone")
    if len(request.results) < 2:
        return Call("turnfold_search", {"query": "secret"})
    return request.results[-1]


@every_format
def test_two_agents_that_start_alike_never_find_each_others_secrets(proxied, format):
    proxy = proxied(searching)
    agents = {name: proxy.agent(format) for name in ("heron", "otter")}
    asked = {name: agent.say("Start.") for name, agent in agents.items()}
    for name, agent in agents.items():
        agent.answer(asked[name].calls, lambda _, name=name: f"the secret is {name}")
        agent.ask()

    found = [agent.say("Search.").text for agent in agents.values()]

    assert [("heron" in text, "otter" in text) for text in found] == [(True, False), (False, True)]
    assert len(proxy.histories()) == 2


def test_agents_that_differ_only_in_their_system_prompt_stay_apart(proxied):
    proxy = proxied()
    agents = [proxy.agent(system=system) for system in ("Be a heron.", "Be an otter.")]
    names = []
    for text in ("Start.", "Go on."):
        for agent in agents:
            agent.say(text)
            names.append(agent.headers["x-turnfold-conversation"])
    assert names[0] == names[2] != names[1] == names[3]


def test_many_alike_agents_at_once_each_end_with_their_own_history(proxied, store):
    proxy = proxied(lambda r: "Done." if len(r.results) == 3 else Call("read"), store=store)
    agents = [proxy.agent() for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: agents[n].work("Start.", lambda _: f"mark {n}"), range(6)))

    marks = sorted([text[:6] for text in texts if "mark" in text] for texts in proxy.histories())
    assert list(filter(None, marks)) == [[f"mark {n}"] * 3 for n in range(6)]


@pytest.mark.parametrize("name", [None, "job"])
def test_retries_after_a_failure_and_after_a_lost_reply_record_each_message_once(proxied, name):
    proxy = proxied(["One.", Failure(), "Lost.", "Two."])
    agent = proxy.agent(name=name)
    agent.say("First")
    with pytest.raises(API_ERRORS):
        agent.say("Second")
    agent.ask()
    agent.turns.pop()
    agent.ask()

    assert proxy.histories() == [["First", "One.", "Second", "Two."]]
    assert len({request.raw for request in proxy.provider.requests[1:]}) == 1


def test_an_edit_or_a_rewind_starts_a_conversation_and_leaves_the_first_whole(proxied):
    proxy = proxied(["1", "2", "3", "edited", "rewound", "4"])
    agent = proxy.agent()
    for text in "abc":
        agent.say(text)
    original = copy.deepcopy(agent.turns)
    for turns in ([*original[:2], user("B")], original[:3], [*original, user("d")]):
        agent.turns = turns
        agent.ask()

    assert ["".join(texts) for texts in proxy.histories()] == [
        "a1Bedited",
        "a1b2c3d4",
        "a1brewound",
    ]


def test_under_a_name_an_edit_branches_and_what_it_hid_can_be_recalled(proxied):
    proxy = proxied()
    agent = proxy.agent(name="job")
    agent.say("a")
    agent.say("the heron")
    conversation = turnfold.open(agent.headers["x-turnfold-conversation"], store=proxy.store)
    ref = conversation.messages[-2].ref
    del agent.turns[2:]
    agent.say("the otter")

    assert "heron" not in proxy.sent.text
    assert conversation.recall(ref) == "the heron"
    assert turnfold.conversations(proxy.store, prefix="job@") == [conversation.name]


def test_an_agent_that_rewrites_its_past_at_every_step_keeps_one_conversation(proxied):
    proxy = proxied(lambda _: Call("read", id=uuid.uuid4().hex))
    agent = proxy.agent()
    heard = agent.say("Start.")
    for step in range(4):
        for turn in agent.turns[2::2]:
            turn["content"] = "(cleared)"
        agent.system = f"It is step {step}."
        agent.answer(heard.calls, lambda _, step=step: f"result {step}")
        heard = agent.ask()

    assert len(proxy.histories()) == 1
    assert proxy.sent.results[-1] == "result 3"


def test_moving_cache_markers_change_nothing(proxied):
    proxy = proxied(lambda _: Reply("Yes.", thinking="Hm."))
    agent = proxy.agent("anthropic")
    for text in "abc":
        block = {"type": "text", "text": text, "cache_control": {"type": "ephemeral", "ttl": "1h"}}
        agent.say([block])
        agent.turns[-2]["content"] = text

    assert len(proxy.histories()) == 1
    assert extends(proxy.sent.body, proxy.provider.requests[-2].body)
    assert proxy.sent.body["cache_control"]["ttl"] == "1h"


@every_format
def test_a_new_server_carries_on_with_the_same_conversation_and_prefix(proxied, format, store):
    script = [Call("turnfold_search", {"query": "a"}), Reply("One.", thinking="Hm."), "Two."]
    proxy = proxied(script, store=store)
    before = proxy.agent(format)
    before.say("a")
    proxy.restart()
    after = proxy.agent(format)
    after.turns = before.turns
    after.say("b")

    assert len(proxy.histories()) == 1
    assert extends(proxy.sent.body, proxy.provider.requests[-2].body)


def test_thinking_that_was_signed_before_the_proxy_came_is_not_sent(proxied):
    proxy = proxied(lambda _: Reply("Yes.", thinking="Hm."))
    agent = proxy.agent("anthropic")
    agent.client, through_the_proxy = proxy.provider.anthropic(), agent.client
    agent.say("a")
    agent.client = through_the_proxy

    assert agent.say("b").text == "Yes."


@pytest.mark.parametrize("name", [None, "job"])
def test_keys_part_callers_and_are_forwarded_but_never_stored_or_logged(
    proxied, name, caplog, capfd
):
    caplog.set_level("DEBUG", "turnfold")
    proxy = proxied()
    first = proxy.agent(key="sk-heron-key", name=name)
    first.say("a")
    other = proxy.agent("anthropic", key="sk-otter-key", name=name)
    other.turns = [user("a"), {"role": "assistant", "content": first.turns[1]["content"]}]
    other.say("b")

    assert [len(texts) for texts in proxy.histories()] == [2, 4]
    assert proxy.provider.requests[0].headers["authorization"] == "Bearer sk-heron-key"
    assert "sk-otter-key" in str(proxy.sent.headers)
    stored = b"".join(file.read_bytes() for file in Path(proxy.store).parent.glob("proxy.db*"))
    for each in turnfold.conversations(proxy.store):  # events are deflated in the file
        log = turnfold.open(each, store=proxy.store)._log
        with log.reading():
            stored += repr([record.event for record in log.read(None)]).encode()
    assert b"Be exact." in stored
    assert b"-key" not in stored + (caplog.text + "".join(capfd.readouterr())).encode()


def test_a_key_counts_wherever_it_travels(proxied):
    proxy = proxied()
    ways = [{"Authorization": "Bearer a"}, {"x-api-key": "a"}, {"api-key": "b"}, {}]
    ways += [{"x-goog-api-key": "c"}, {"Authorization": "Bearer a", "x-portkey-api-key": "d"}]
    responses = (proxy.post("openai", [user("a")], headers=headers) for headers in ways)
    names = [response.headers["x-turnfold-conversation"] for response in responses]
    assert names[0] == names[1]
    assert len(set(names)) == 5


def test_a_stored_name_leads_its_owner_back_and_nobody_else(proxied):
    proxy = proxied()
    names = ["job"]
    for key in ("sk-one", "sk-one", "sk-two"):
        agent = proxy.agent(key=key, name=names[-1])
        agent.say("a")
        names.append(agent.headers["x-turnfold-conversation"])
    assert names[1] == names[2] != names[3]


def test_a_late_reply_under_one_name_reaches_its_client_and_not_the_history(proxied):
    proxy = proxied([Reply("Slow.", stall_after=0), "Quick."])
    with ThreadPoolExecutor(2) as pool:
        slow = pool.submit(proxy.agent(name="job").say, "a")
        assert proxy.provider.stalled.wait(60)
        quick = pool.submit(proxy.agent(name="job").say, "b")
        assert quick.result().text == "Quick."
        proxy.provider.resume.set()
        assert slow.result().text == "Slow."
    assert proxy.histories() == [["b", "Quick."]]


@every_format
def test_a_system_prompt_that_the_client_drops_is_not_sent(proxied, format):
    proxy = proxied()
    agent = proxy.agent(format, name="job")
    agent.say("a")
    agent.system = None
    agent.say("b")

    assert "Be exact." not in proxy.sent.text
    assert proxy.sent.turns[0]["role"] == "user"


def test_a_deleted_conversation_starts_anew_from_the_clients_history(proxied):
    proxy = proxied(["1", "2"])
    agent = proxy.agent()
    agent.say("a")
    turnfold.open(agent.headers["x-turnfold-conversation"], store=proxy.store).delete()
    agent.say("b")
    assert proxy.histories() == [["a", "1", "b", "2"]]
