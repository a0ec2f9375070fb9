"""What every framework gets. The model is scripted; the loops, clients and sockets are real."""

import asyncio
import importlib
import re
import sys
import threading
from itertools import count, pairwise

import pytest

import turnfold
from tests.support import frameworks, standin
from tests.support.frameworks import FACT, RULES, run, run_example
from tests.support.standin import PLAIN_TEXT, Call, Failure, Reply, StandIn
from tests.support.validators import extends
from turnfold.errors import WrongUser
from turnfold.formats.provider import Usage
from turnfold.formats.registry import usage_of
from turnfold.integrations.mirror import Run
from turnfold.state.history import recorded
from turnfold.store.journal import Journal

EACH = [frameworks.openai_agents, frameworks.langchain, frameworks.pydantic_ai]
each = pytest.mark.parametrize("framework", EACH)


def pages(*numbers):
    return [Call("read_page", {"number": number}) for number in numbers]


def ever_recorded(conversation):
    """Hidden messages too, so that one recorded twice cannot pass."""
    with conversation._log.reading():
        return [record.message for record in recorded(conversation._log)]


@each
def test_a_long_run_fits_recalls_stops_a_loop_and_carries_on_in_a_new_process(
    framework, book, tmp_path
):
    steps = count()

    def script(request):
        step = next(steps)
        if step == 100:
            assert FACT not in request.text
            return Call("turnfold_search", {"query": "vault code"})
        if step == 101:
            return Call("turnfold_recall", {"ref": request.results[-1].split()[0]})
        if step == 102:
            assert FACT in request.results[-1]
        if step > 102 and "Not run" in request.results[-1]:
            return "I was going in circles."
        return pages(min(step, 102))

    name = f"manual-{framework.__name__.replace('_', '-')}"
    with StandIn(script, window=4_000) as provider:
        said = run(framework, provider, book.tool, "Audit the stock.", name, budget=4_000)
    assert said == "I was going in circles."
    assert not provider.refusals
    assert book.read[:100] == list(range(100))
    assert 1 < book.read.count(102) < 6

    conversation, requests = turnfold.open(name), provider.requests
    assert len(ever_recorded(conversation)) == len(conversation.messages) == 1 + 2 * len(requests)
    folded = [bool(conversation.prompt_at(n).fold_reason) for n in range(2, len(requests) + 1)]
    assert [not extends(b.body, a.body) for a, b in pairwise(requests)] == folded
    assert 5 < sum(folded) < 35
    assert all(request.text.count(RULES) == 1 for request in requests)

    with StandIn([Call("read_topic", {"name": "with"})], window=8_000) as provider:
        assert run_example(framework.__name__, tmp_path, provider.environ).strip() == PLAIN_TEXT
    assert not provider.refusals
    assert "Audit the stock." in provider.requests[0].text
    assert "I was going in circles." in provider.requests[0].text
    assert "context manager" in provider.requests[1].results[-1]


@each
@pytest.mark.parametrize("stream", [False, True])
def test_each_message_is_recorded_once_and_off_the_event_loop(framework, stream, book, monkeypatch):
    on_the_loop = []

    def watched(method):
        def watch(self):
            on_the_loop.append(asyncio._get_running_loop() is not None)
            return method(self)

        return watch

    for name in ("reading", "writing"):
        monkeypatch.setattr(Journal, name, watched(getattr(Journal, name)))
    note = Call("turnfold_notes", {"key": "shelf", "text": "B4"})
    with StandIn([[*pages(1), note, *pages(3)], "Read.", "Again."]) as provider:
        for answer in ("Read.", "Again."):
            assert run(framework, provider, book.tool, "Go.", "c", stream, notes=True) == answer
    assert on_the_loop and not any(on_the_loop)
    assert not provider.refusals
    assert extends(provider.requests[2].body, provider.requests[1].body)
    messages = ever_recorded(turnfold.open("c"))
    said = [m.content for m in messages if m.role != "tool" and m.content]
    assert sorted(said) == sorted([RULES, "Go.", "Read.", "Go.", "Again."])
    assert [m.content[:6] for m in messages if m.role == "tool"] == ["Page 1", "Saved.", "Page 3"]
    assert sum(len(message.tool_calls) for message in messages) == 3


@each
def test_its_own_tools_take_effect_in_the_order_of_the_reply(framework, book, monkeypatch):
    steps, answer = ["pack", "label", "weigh", "send"], Run.answer
    marks = [Call("turnfold_plan", {"action": "done", "note": step}) for step in steps]
    last_is_answered = threading.Event()

    def last_first(run, call_id, name, arguments):
        if arguments.get("note") in steps[:-1]:
            assert last_is_answered.wait(30)
        try:
            return answer(run, call_id, name, arguments)
        finally:
            if arguments.get("note") == steps[-1]:
                last_is_answered.set()

    monkeypatch.setattr(Run, "answer", last_first)
    plan = Call("turnfold_plan", {"action": "add", "task": "Ship", "subtasks": steps})
    with StandIn([plan, marks]) as provider:
        run(framework, provider, book.tool, "Ship it.", "c", plan=True)
    assert [each.outcome for each in turnfold.open("c").plan.goal.tasks[0].subtasks] == steps


@each
def test_usage_is_recorded_by_its_kinds(framework, book, monkeypatch):
    def reporting(write):
        def written(*given):
            body, events = write(*given)
            for details in ("prompt_tokens_details", "input_tokens_details"):
                body["usage"][details] = {"cached_tokens": 100}
            return body, events

        return written

    for name in ("openai", "responses"):
        monkeypatch.setitem(standin._WRITERS, name, reporting(standin._WRITERS[name]))
    with StandIn(["Done."]) as provider:
        run(framework, provider, book.tool, "Go.", "c")
    used = usage_of(turnfold.open("c").messages[-1])
    assert used == Usage(provider.requests[0].tokens, 2, 100)


@each
def test_a_conversation_is_one_users_and_starts_afresh_once_erased(framework, book):
    with StandIn() as provider:
        run(framework, provider, book.tool, "Mine.", "c", user="ann", project="shop")
        with pytest.raises(WrongUser):
            run(framework, provider, book.tool, "Yours?", "c", user="bob", project="shop")
        assert turnfold.delete_user("ann") == 1
        run(framework, provider, book.tool, "Hello.", "c", user="bob", project="shop")
    assert len(provider.requests) == 2 and "Mine." not in provider.requests[1].text


@each
def test_rules_for_results_and_an_automatic_budget_reach_the_fold(framework, book):
    settings = {"budget": "auto", "window": 6_000, "results": {"read_*": "latest"}}
    with StandIn(pages(*range(20)), window=4_500) as provider:
        run(framework, provider, book.tool, "Go.", "c", **settings)
    assert not provider.refusals
    assert set(re.findall(r"Page (\d+), line", provider.requests[-1].text)) <= {"18", "19"}


@each
def test_reported_usage_corrects_the_count(framework, book):
    with StandIn(pages(*range(12)), scale=1.8) as provider:
        run(framework, provider, book.tool, "Go.", "c", budget=4_000)
    # Uncorrected, they would reach 7,000.
    assert 2_500 < max(request.tokens for request in provider.requests) <= 4_000


@each
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_refused_as_too_long_is_folded_and_sent_again(framework, stream, book):
    with StandIn(pages(*range(9)), window=2_500) as provider:
        assert run(framework, provider, book.tool, "Go.", "c", stream) == PLAIN_TEXT
    assert len(provider.refusals) == 1
    assert book.read == list(range(9))


@each
def test_another_failure_reaches_the_caller_and_loses_no_step(framework, book, store):
    with StandIn([*pages(1), Failure(400, "No such model.")]) as provider:
        with pytest.raises(Exception, match="No such model"):
            run(framework, provider, book.tool, "Go.", "c", store=store)
        assert len(provider.requests) == 2
        run(framework, provider, book.tool, "Carry on.", "c", store=store)
    assert not provider.refusals
    assert provider.requests[-1].results[0].startswith("Page 1")


@each
def test_a_call_that_was_cut_off_has_an_unknown_outcome(framework, book):
    async def cut_off():
        async def read_page(number: int) -> str:
            """Read a page."""
            task.cancel()
            await asyncio.Event().wait()

        task = asyncio.ensure_future(framework(provider, read_page, "Go.", "c"))
        await asyncio.wait([task])

    with StandIn(pages(1)) as provider:
        asyncio.run(cut_off())
        run(framework, provider, book.tool, "Carry on.", "c")
    assert not provider.refusals
    assert "outcome unknown" in provider.requests[-1].results[0]


@each
def test_a_huge_result_is_clipped_and_a_pin_arrives_as_a_notice(framework):
    conversation = turnfold.open("c", budget=3_000)

    def read_page(number: int) -> str:
        """Read a page."""
        if number == 1:
            conversation.pin("Never restock item 9.")
        return "Short." if number == 1 else "".join(f"line {n}\n" for n in range(5_000))

    with StandIn(pages(1, 2), window=3_000) as provider:
        run(framework, provider, read_page, "Go.", conversation)
    assert not provider.refusals
    assert provider.requests[1].results[0].startswith("Short.")
    assert "Never restock item 9." in provider.requests[1].results[0]
    assert "left out, ref" in provider.requests[2].results[-1]
    assert conversation.messages[-2].content.count("\n") == 5_000


@each
def test_a_conversation_can_come_from_plain_code_and_go_back_to_it(framework, book):
    conversation = turnfold.open("c")
    conversation.user("Look.")
    conversation.assistant(tool_calls=[{"name": "read_page", "arguments": {"number": 5}}])
    conversation.tool("Page 5 is torn.")
    with StandIn([Reply("Looking.", pages(1))]) as provider:
        run(framework, provider, book.tool, "Go on.", conversation)
        assert provider.requests[0].results == ["Page 5 is torn."]
        conversation.user("Thanks.")
        provider.openai().chat.completions.create(
            model="gpt-5", **conversation.prompt().to_openai()
        )
    assert not provider.refusals
    assert b"turnfold_native" not in provider.requests[-1].raw


@pytest.mark.parametrize(
    ("module", "package"),
    [("openai_agents", "agents"), ("langchain",) * 2, ("pydantic_ai",) * 2, ("mcp",) * 2],
)
def test_a_missing_extra_names_the_cure(module, package, monkeypatch):
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"turnfold.integrations.{module}", raising=False)
    with pytest.raises(turnfold.MissingExtra, match=rf"\[{module.replace('_', '-')}\]"):
        importlib.import_module(f"turnfold.integrations.{module}")


@each
def test_a_wrong_setting_is_refused_at_once(framework, book):
    with StandIn() as provider:
        with pytest.raises(turnfold.InvalidInput, match="'budgit' is not a setting"):
            run(framework, provider, book.tool, "Go.", "c", budgit=5)
        with pytest.raises(turnfold.InvalidInput, match="give budget to open"):
            run(framework, provider, book.tool, "Go.", turnfold.open("c"), budget=5_000)
