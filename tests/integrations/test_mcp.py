import asyncio

import pytest
from mcp import Client, MCPError, types

import turnfold
from tests.support.frameworks import run_example
from turnfold.integrations.mcp import create_server


def drive(conversation, *calls):
    """The tools on offer, and for each call its text and whether it failed."""

    async def session():
        async with Client(create_server(conversation)) as client:
            names = [tool.name for tool in (await client.list_tools()).tools]
            results = [await client.call_tool(f"turnfold_{name}", given) for name, given in calls]
        return names, [(result.content[0].text, result.is_error) for result in results]

    return asyncio.run(session())


def test_the_official_client_drives_the_command_over_stdio(tmp_path):
    printed = run_example("mcp", tmp_path, {})
    assert "\nThe release ships from the branch stable-4.\n" in printed
    assert printed.strip().endswith("branch: stable-4")


def test_notes_and_the_plan_are_the_conversations_own(store):
    conversation = turnfold.open("c", store=store)
    conversation.user("Ship it.")
    names, results = drive(
        conversation,
        ("notes", {}),
        ("notes", {"key": "branch", "text": "stable-4"}),
        ("plan", {"action": "add", "task": "Release", "subtasks": ["Tag", "Upload"]}),
        ("plan", {"action": "done", "note": "Tagged."}),
    )
    assert names == ["turnfold_recall", "turnfold_search", "turnfold_plan", "turnfold_notes"]
    assert results[:2] == [("There are no notes.", False), ("Saved.", False)]
    assert conversation.plan.active.description == "Upload"
    assert "branch: stable-4" in str(conversation.prompt().to_openai())
    assert len(conversation.messages) == 1


def test_project_items_are_added_listed_searched_and_recalled():
    conversation = turnfold.open("c", project="shop")
    _, (added, listed, found) = drive(
        conversation,
        ("project", {"action": "add", "name": "Returns", "content": "Refund within 30 days."}),
        ("project", {}),
        ("search", {"query": "refund"}),
    )
    ref = found[0].split()[0]
    assert added == ("Added.", False) and f"{ref} Returns" in listed[0]
    assert drive(conversation, ("recall", {"ref": ref}))[1] == [("Refund within 30 days.", False)]


def test_search_finds_a_saved_note():
    _, (*_, found, missed) = drive(
        turnfold.open("c"),
        ("notes", {"key": "owner", "text": "Kim"}),
        ("notes", {"key": "branch", "text": "Releases ship from stable-4."}),
        ("search", {"query": "shipping release"}),
        ("search", {"query": "kettle"}),
    )
    assert found[0].endswith("(note, line 2): branch: Releases ship from stable-4.")
    assert missed[0].startswith("Nothing matches")


def test_an_unknown_tool_is_an_error_of_the_protocol():
    async def call():
        async with Client(create_server(turnfold.open("c"))) as client:
            with pytest.raises(MCPError, match="Unknown tool: nothing") as raised:
                await client.call_tool("nothing", {})
        return raised.value.code

    assert asyncio.run(call()) == types.INVALID_PARAMS


def test_a_bad_call_is_an_error_result_and_no_ref_reaches_another_conversation():
    theirs = turnfold.open("other").user("A secret.").ref
    conversation = turnfold.open("c", project="shop")
    odd = conversation.user("a\0b\ud800").ref
    _, (recalled, *refused) = drive(
        conversation,
        ("recall", {"ref": odd}),
        ("recall", {"ref": theirs}),
        ("recall", {}),
        ("plan", {"action": 5}),
        ("project", {"action": "add"}),
        ("project", {"action": "burn"}),
    )
    assert recalled == ("a\ufffdb\ufffd", False)
    assert all(failed and "secret" not in text for text, failed in refused)
