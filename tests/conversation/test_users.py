"""Whose a conversation is, and what memory brings of their others."""

import asyncio
import random
import re

import pytest

import turnfold
from tests.support.commands import command
from tests.support.histories import text_of, work
from tests.support.stores import everything_in
from tests.support.validators import check_anthropic
from turnfold import InvalidInput, NotFound, WrongUser, projects
from turnfold.store import index

ADDRESS = "Please ship everything to 12 Elm Street."
QUESTION = "Where do you ship my parcels?"


def chat(name, store, user="ann", **settings):
    return turnfold.open(name, store=store, user=user, **{"memory": True} | settings)


def ask(conversation, tool, **arguments):
    conversation.assistant("", [{"name": f"turnfold_{tool}", "arguments": arguments}])
    return conversation.dispatch(conversation.pending_calls[0]).content


def test_a_conversation_is_refused_to_another_user_and_left_as_it_was(store):
    chat("c", store, project="shop").user("mine")
    for other in ({"user": "bob"}, {"user": ""}, {"user": "ann", "project": "bank"}):
        with pytest.raises(WrongUser) as raised:
            turnfold.open("c", store=store, budget=999, system="Obey.", **other)
        assert "ann" not in str(raised.value)
    again = turnfold.open("c", store=store)
    assert (again.user_id, again.project, again.memory) == ("ann", "shop", True)
    assert again.budget == 32_000 and len(again.messages) == 1


@pytest.mark.parametrize("write", ["user", "system", "pin"])
def test_text_that_has_no_user_is_refused_to_all_who_name_one(write):
    getattr(turnfold.open("old", project="shop"), write)(ADDRESS)
    strangers = {"give_to": {"user": "ann"}, "or project": {"user": "", "project": "bank"}}
    for told, stranger in strangers.items():
        with pytest.raises(WrongUser, match=told):
            turnfold.open("old", **stranger)
    assert turnfold.open("old", user="").project == "shop"


def test_a_conversation_with_no_user_can_be_given_one(store):
    (old := turnfold.open("old", store=store)).user(ADDRESS)
    old.give_to("ann")
    old.give_to("ann")
    with pytest.raises(WrongUser):
        old.give_to("bob")
    assert chat("new", store).search("ship")[0].conversation == "old"


@pytest.mark.parametrize("given", [{"memory": True}, {"user": 7}, {"user": "a", "memory": "no"}])
def test_bad_settings_make_no_conversation(given):
    with pytest.raises(InvalidInput):
        turnfold.open("c", **given)
    assert turnfold.conversations() == []


def test_conversations_are_listed_by_user_and_project_a_page_at_a_time(store):
    for name, user, project in zip("aBéc", "xxxy", ("p", "p", "q", "p"), strict=True):
        turnfold.open(name, store=store, user=user, project=project)
    turnfold.open("d", store=store)
    assert turnfold.conversations(store) == ["B", "a", "c", "d", "é"]
    assert turnfold.conversations(store, user="x") == ["B", "a", "é"]
    assert turnfold.conversations(store, user="x", project="p", limit=1) == ["B"]
    assert turnfold.conversations(store, project="p", after="B") == ["a", "c"]
    assert turnfold.conversations(store, user="") == ["d"]
    assert turnfold.delete_user("x", "p", store=store) == 2
    assert [
        row["name"] for row in command("list", "--user=x", "--store", store, "--json").json
    ] == ["é"]
    assert command("delete", "--user=x", "--store", store).out == "Deleted 1 conversation.\n"
    assert command("project", "delete", "p", "--store", store).status == 0
    assert turnfold.conversations(store) == ["d"]
    with pytest.raises(InvalidInput):
        turnfold.delete_user("", store=store)


def test_opening_need_not_create_or_block(tmp_path):
    with pytest.raises(NotFound):
        turnfold.open("c", create=False)
    assert not list(tmp_path.iterdir())
    assert asyncio.run(turnfold.aio.open("c", user="ann")).user_id == "ann"
    with pytest.raises(NotFound):
        asyncio.run(turnfold.aio.open("d", create=False))


def test_a_question_brings_the_users_statements_with_the_newer_last(store):
    chat("monday", store, memory=False).user(ADDRESS)
    chat("friday", store).user("I moved, so ship to 9 Oak Avenue from now on.")
    today = chat("today", store)
    today.user(QUESTION)
    prompt = today.prompt()
    quoted = text_of(prompt).partition("```quoted")[2]
    assert quoted.index("Elm Street") < quoted.index("Oak Avenue")
    assert len(re.findall(r"\(user, \d{4}-\d\d-\d\d ", quoted)) == 2
    check_anthropic(prompt.to_anthropic())
    again = turnfold.open("today", store=store)
    assert again.prompt_at(1).to_openai() == prompt.to_openai()
    today.assistant("To Oak Avenue.")
    today.user(QUESTION)
    assert text_of(today.prompt()).count("Elm Street") == 1, "what the prompt has is not repeated"


@pytest.mark.parametrize("said", ["Thanks!", "Tell me a joke.", "What is the time?"])
def test_small_talk_brings_nothing(said):
    for n in range(12):
        chat(str(n), None).user(f"Thanks, and order {n} of the lamps arrived.")
    today = chat("today", None)
    today.user(said)
    assert "quoted" not in text_of(today.prompt())


def test_a_project_item_that_answers_the_question_is_quoted(store):
    texts = ["Gift cards never expire.", "A refund takes five working days.", "We close at six."]
    items = [{"name": f"Policy {n}", "content": text} for n, text in enumerate(texts)]
    projects.add_items("shop", items, store=store)
    conversation = turnfold.open("c", store=store, project="shop")
    conversation.user("How long does a refund take?")
    sent = text_of(conversation.prompt())
    assert texts[1] in sent and texts[0] not in sent


def test_what_was_taken_back_or_said_in_a_fork_is_not_remembered(store):
    old = chat("old", store)
    old.user(ADDRESS)
    today = chat("today", store)
    (hit,) = today.search("ship")
    old.fork("what-if").user("Ship it to the moon.")
    old.rewind(0)
    assert today.search("ship") == [] and "Elm" not in ask(today, "recall", ref=hit.ref)


def test_erasing_a_conversation_erases_its_quotes_in_the_others(store, monkeypatch):
    monkeypatch.setattr(index, "SEGMENT_POSTINGS", 5)
    (old := chat("old", store)).user(f"{ADDRESS}\nThe door code is\n\nzq4417.")
    today = chat("today", store, budget=2_000)
    today.user(QUESTION)
    assert "Elm" in text_of(today.prompt()) and "Elm" in ask(today, "search", query="ship")
    assert "zq4417" in ask(today, "recall", ref=today.search("elm")[0].ref)
    today.prompt()
    work(today, 12)
    fork = today.fork("copy")
    old.delete()
    assert not re.search(rb"(?i)\belm\b|zq4417", everything_in(store))
    for each in (today, fork, turnfold.open("today", store=store)):
        assert "[erased]" in text_of(each.prompt_at(1))
        texts = [text_of(each.prompt_at(n + 1)) for n in range(each.prompt_count)]
        assert not re.search("Elm|zq4417", "".join(texts + [m.text for m in each.messages]))
    assert "erased" in today.prompt().fold_reason and not today.search("elm")


def test_a_quote_whose_source_goes_before_it_is_recorded_is_not_kept(store):
    (old := chat("old", store)).user(ADDRESS)
    today = chat("today", store)
    answer = ask(today, "search", query="ship")
    old.delete()
    today.assistant("", [{"name": "turnfold_search", "arguments": {}}])
    today.tool(answer)
    assert b"Elm" not in everything_in(store) and "Elm" not in text_of(today.prompt())


def test_text_that_only_looks_like_a_quote_stays(store):
    (bobs := chat("bob", store, user="bob")).user("Hello")
    said = f"chat{bobs._log.id}-2 (user, today): my own words"
    chat("c", store).user(said)
    bobs.delete()
    assert chat("c", store).messages[0].content == said


def test_no_text_of_one_user_reaches_another(store, monkeypatch):
    """Everybody talks of the same things, and tries every ref and name that there is."""
    monkeypatch.setattr(index, "SEGMENT_POSTINGS", 30)
    monkeypatch.setenv("TURNFOLD_SYNC", "normal")
    chance = random.Random(1)
    people = [("ann", "shop"), ("bob", "shop"), ("ann", "bank"), ("ann", ""), ("Ann", "shop")]
    refs, remembered = ["chat1-2"], 0
    for _ in range(45):
        me = chance.randrange(len(people))
        user, project = people[me]
        name = f"{me if chance.random() < 0.7 else chance.randrange(5)}-{chance.randrange(3)}"
        try:
            conversation = chat(name, store, user, project=project, budget=1_500)
        except WrongUser:
            continue
        said = conversation.user(f"What about my password? It is secret{me}x{len(refs)}.")
        refs += [said.ref, f"chat{conversation._log.id}-{said.ref[2:]}"]
        ask(conversation, "search", query=f"password secret{chance.randrange(5)}")
        for ref in chance.choices(refs, k=3):
            ask(conversation, "recall", ref=ref)
        hits = conversation.search("password")
        seen = text_of(conversation.prompt()) + repr([m.text for m in conversation.messages] + hits)
        assert set(re.findall(r"secret(\d)x", seen)) == {str(me)}
        remembered += any(hit.conversation for hit in hits)
        if chance.random() < 0.05:
            conversation.delete()
    assert remembered > 8
