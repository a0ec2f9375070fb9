import json
import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

import turnfold
from turnfold.formats.registry import PROVIDERS


def shows(page, number):
    expect(page.locator("#call h2 a")).to_have_text(f"Call {number}")


def click_column(page, plot, share):
    box = plot.bounding_box()
    left = page.locator("#chart .detail").bounding_box()
    page.mouse.click(left["x"] + left["width"] * share, box["y"] + box["height"] / 2)


def test_the_chart_has_a_column_for_each_call_and_a_mark_for_each_fold(page, visit, run):
    visit(run.conversation)
    shows(page, 40)
    assert page.locator(".plot .p3").get_attribute("d").count("z") == 40
    assert page.locator(".plot .p2").get_attribute("d").count("z") == 41 - run.folds[0]
    expect(page.locator(".mark.fold")).to_have_count(len(run.folds))
    budget, full = (page.locator(f".plot .{line}").bounding_box() for line in ("budget", "full"))
    assert full["y"] < budget["y"] <= page.locator(".plot .p3").bounding_box()["y"]


def test_a_click_picks_a_call_which_has_its_own_address(page, visit, run):
    visit(run.conversation)
    click_column(page, page.locator(".plot"), 6.5 / 40)
    shows(page, 7)
    expect(page.locator("#tip p").first).to_have_text(f"Call 7{run.prompts[6].tokens:,}")
    page.reload()
    shows(page, 7)
    page.go_back()
    shows(page, 40)


def test_keys_step_through_calls_and_folds(page, visit, run):
    visit(run.conversation, "call=1")
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    shows(page, 4)
    page.keyboard.press("ArrowLeft")
    shows(page, 3)
    page.keyboard.press("Shift+ArrowRight")
    shows(page, run.folds[0])
    page.get_by_role("slider").focus()
    page.keyboard.press("End")
    shows(page, 40)
    page.get_by_role("link", name="Previous call").press("Enter")
    shows(page, 39)
    expect(page.get_by_role("link", name="Previous call")).to_be_focused()


def test_the_prompt_is_shown_exactly_with_its_tokens(page, visit, run):
    visit(run.conversation, "call=36")
    page.get_by_role("button", name="Open or close all").click()
    blocks = run.prompts[35].explain().blocks
    rows = page.locator("#prompt .row:not(.gathered, [data-key=tools])")
    assert rows.locator(".text").all_inner_texts() == [block.text for block in blocks]
    assert rows.locator(".n").all_inner_texts() == [f"{block.tokens:,}" for block in blocks]
    expect(page.locator("[data-key=tools] .text")).to_contain_text("Reads a file aloud.")
    assert len({round(role.bounding_box()["height"]) for role in rows.locator(".role").all()}) == 1


def test_it_shows_where_the_cache_ends_and_what_was_added(page, visit, run):
    visit(run.conversation, "call=8")
    expect(page.locator("#cache-line")).to_contain_text(f"{run.prompts[6].tokens:,} tokens")
    expect(page.locator("#change")).to_contain_text("Extends call 7 by 2 messages")
    expect(page.locator("#cache-line ~ .row .text")).to_contain_text(["6.txt", "file 6 row 0"])
    expect(page.locator("#prompt .tag.new")).to_have_count(2)


def test_a_fold_says_why_it_came_and_what_left(page, visit, run):
    number = run.folds[0]
    before, after = (run.prompts[n - 1].explain().messages for n in (number - 1, number))
    left = [now.ref for was, now in zip(before, after, strict=False) if now.fate != was.fate]
    visit(run.conversation, f"call={number}")
    expect(page.locator("#change")).to_contain_text("Folded: the prompt would not fit")
    expect(page.locator("#change")).to_contain_text(f"{len(left)} messages left")
    page.get_by_role("link", name="Left here").click()
    expect(page.locator(".outcome .ref")).to_have_text(left)


@pytest.mark.parametrize("fate", ["kept", "clipped", "folded"])
def test_each_message_has_its_fate_and_opens_to_its_original(page, visit, run, fate):
    outcomes = [o for o in run.prompts[31].explain().messages if o.fate == fate][:50]
    visit(run.conversation, "call=32")
    page.locator(f".filters .{fate}").click()
    expect(page.locator(".outcome .ref")).to_have_text([outcome.ref for outcome in outcomes])
    expect(page.locator(".outcome .why")).to_contain_text([o.reason for o in outcomes])
    page.locator(".outcome summary").last.press("Enter")
    original = page.locator(".outcome .text")
    assert original.text_content() == run.conversation.recall(outcomes[-1].ref)


def copy(page, label):
    page.get_by_role("button", name=label, exact=True).click()
    expect(page.locator("#copied")).to_contain_text(f"Copied the request for {label}.")
    return page.evaluate("navigator.clipboard.readText()")


def test_the_request_is_copied_in_each_format(page, visit, run):
    visit(run.conversation, "call=20")
    for format, provider in PROVIDERS.items():
        assert json.loads(copy(page, provider.title)) == run.prompts[19].request(format)
        expect(page.locator("#copied")).not_to_contain_text("leaves out")


def test_a_copy_is_not_rewritten_and_says_what_its_format_leaves_out(page, follow, site):
    conversation = turnfold.open("..", store=site.store)
    conversation.user("Go")
    thinking = {"type": "thinking", "thinking": "Let me look.", "signature": "signed"}
    call = {"type": "tool_use", "id": "c", "name": "get", "input": {"b": 1.0, "2": 0, "1": 0}}
    conversation.append({"role": "assistant", "content": [thinking, call]})
    conversation.tool("Found")
    request = conversation.prompt().to_anthropic()
    page.goto("/?q=..")
    follow(page.get_by_role("link", name="..", exact=True))
    assert copy(page, "Anthropic") == json.dumps(request, indent=2)
    expect(page.locator("#copied")).not_to_contain_text("leaves out")
    copy(page, "OpenAI Chat")
    expect(page.locator("#copied")).to_contain_text("leaves out 1 reasoning block")


def test_a_phrase_shows_its_calls_and_the_fold_at_which_it_left(page, visit, run):
    held = [p.number for p in run.prompts if "file 1 row 13 end" in json.dumps(p.to_openai())]
    gone = next(n for n in range(held[0], 41) if n not in held)
    visit(run.conversation, "call=3")
    page.get_by_label("Did the model see this?").fill("FILE 1  row 13 end")
    expect(page.locator("#seen")).to_contain_text(f"in {len(held)} of 40 calls")
    expect(page.locator("#prompt mark")).to_have_text("file 1 row 13 end")
    expect(page.locator(".plot .seen").first).to_be_visible()
    page.locator("#seen strong", has_text="left at the fold").first.get_by_role("link").click()
    shows(page, gone)
    expect(page.locator("#seen")).to_contain_text("does not hold it")


def test_a_phrase_that_was_clipped_away_is_found_in_the_record(page, visit, run):
    visit(run.conversation, "q=file 30 row 450 end")
    expect(page.locator("#seen")).to_contain_text("No, in none of 40 calls")
    page.locator("#seen a").click()
    expect(page.locator("mark")).to_have_text("file 30 row 450 end")


def test_a_running_agent_is_followed_and_what_the_reader_opened_stays(page, visit, site, step):
    conversation = site.new(system="Be brief.")
    conversation.user("Go")
    visit(conversation)
    expect(page.locator("main")).to_contain_text("No calls")
    step(conversation, "a", "first")
    shows(page, 1)
    page.locator(".outcome summary").first.click()
    expect(page.locator(".outcome .text")).to_have_text("Be brief.")
    step(conversation, "b", "second")
    shows(page, 2)
    expect(page.locator(".outcome .text")).to_be_visible()
    page.keyboard.press("ArrowLeft")
    shows(page, 1)
    step(conversation, "c", "third")
    expect(page.get_by_role("slider")).to_have_attribute("aria-valuemax", "3")
    shows(page, 1)
    conversation.delete()
    expect(page.locator("#problem")).to_contain_text("no conversation named")


def test_a_lost_connection_is_shown_and_recovered_from(page, visit, run):
    visit(run.conversation)
    page.route("**/conversations/**", lambda route: route.abort())
    expect(page.locator("#live")).to_contain_text("Offline")
    page.unroute("**/conversations/**")
    expect(page.locator("#live")).to_have_text("Live")


def test_each_context_has_its_own_calls(page, visit, follow, site, step):
    conversation = site.new()
    side = conversation.contexts.get_context("side/1")
    side.user("On the side")
    step(side, "a", "text")
    visit(conversation)
    page.locator("#contexts summary").click()
    follow(page.get_by_role("link", name="side/1 1 call"))
    expect(page.locator("#prompt")).to_contain_text("On the side")
    page.get_by_role("button", name="Anthropic").click()
    expect(page.locator("#copied")).to_contain_text("Copied")
    assert "On the side" in page.evaluate("navigator.clipboard.readText()")


def test_a_long_run_gets_an_overview_that_moves_the_detail(page, visit, site):
    conversation = site.new(budget=1_000)
    with conversation._log.writing():
        for n in range(700):
            conversation.user(f"Message {n}")
            conversation.prompt()
    visit(conversation)
    expect(page.locator(".caption")).to_contain_text("calls 501–700")
    click_column(page, page.locator(".overview .plot"), 0.4)
    expect(page.locator(".caption")).to_contain_text("calls 201–400")
    expect(page.locator("#call h2 a")).to_have_text(re.compile(r"Call 2[78]\d"))


def test_copying_keeps_long_numbers_and_needs_no_clipboard_api(page, visit, site):
    conversation = site.new()
    conversation.user("Go")
    conversation.assistant(tool_calls=[{"name": "get", "arguments": {"id": 2**60 + 1}}])
    conversation.tool("Found")
    request = conversation.prompt().to_anthropic()
    visit(conversation)
    page.evaluate("navigator.clipboard.writeText = null")  # as on plain HTTP
    page.get_by_role("button", name="Anthropic").click()
    expect(page.locator("#copied")).to_contain_text("Copied")
    assert json.loads(page.evaluate("navigator.clipboard.readText()")) == request


def test_a_row_that_is_opened_before_the_scripts_come_gets_its_original(page, visit, run):
    page.route("**/prism.js", lambda route: route.abort())
    visit(run.conversation)
    page.locator(".outcome summary").first.click()
    page.evaluate("import('/assets/call.js').then(() => null)")
    expect(page.locator(".outcome .text")).to_have_text("Answer in French.")


def test_an_excerpt_is_highlighted_in_its_original(page, visit, run):
    explanation = run.prompts[-1].explain()
    outcome = next(o for o in explanation.messages if o.fate == "excerpted")
    first, last = outcome.lines[0]
    quoted = "\n".join(run.conversation.recall(outcome.ref).split("\n")[first - 1 : last])
    visit(run.conversation, "fate=excerpted")
    page.locator(".outcome summary").first.click()
    expect(page.locator(".outcome mark").first).to_have_text(quoted)


def test_of_a_long_line_only_what_was_sent_is_highlighted(page, visit, site, step):
    conversation = site.new(budget=1_000)
    conversation.user("Go")
    step(conversation, "wide.json", " ".join(f"name_{n}" for n in range(3_000)))
    sent = conversation.prompt().explain().blocks[-1].text
    visit(conversation, "fate=clipped")
    page.locator(".outcome summary").click()
    expect(page.locator(".outcome mark")).to_have_text(re.split(r"\n\[….*…\]\n", sent))


def test_coloured_and_escaped_text_is_seen_and_no_code_is_drawn(page, visit, site, step):
    conversation = site.new()
    conversation.user("Go")
    step(conversation, "a", "\x1b[31mFAILED\x1b[0m tests/a.py::\x1b[1mtest_login\x1b[0m\x07")
    step(conversation, "b", json.dumps({"error": 'Cannot open "config.yml"'}))
    conversation.prompt()
    for phrase, calls in (("FAILED tests/a.py::test_login", 2), ('open "config.yml"', 1)):
        visit(conversation, urlencode({"q": phrase}))
        expect(page.locator("#seen")).to_contain_text(f"Yes, in {calls} of 3 calls")
        expect(page.locator("#prompt mark")).to_have_count(1)
    for query in ("", "view=timeline"):
        visit(conversation, query)
        assert not re.search(r"[\x07\x1b]|\[31m", page.content())


def test_a_fold_shows_its_figures_and_what_changed(page, visit, run):
    number = run.folds[1]
    before, after = run.prompts[number - 2], run.prompts[number - 1]
    visit(run.conversation, f"call={number}")
    figures = [
        int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", page.inner_text("#figures"))
    ]
    assert figures[0] > after.budget and figures[1:3] == [after.budget, after.tokens]
    expect(page.locator("#changes")).to_contain_text(f"from call {number - 1}")
    old, new = (
        {line for b in prompt.explain().blocks if not b.ref for line in b.text.split("\n")}
        for prompt in (before, after)
    )
    assert set(page.locator("#changes ins").all_text_contents()) == new - old - {""} != set()


def test_what_is_open_focused_and_selected_stays_so_through_a_live_run(page, visit, site, step):
    conversation = site.new(budget=2_500)
    conversation.user("Go")
    for n in range(5):
        step(conversation, f"{n}.txt", f"text {n}")
    visit(conversation)
    row = page.locator(f"#prompt [data-key={conversation.messages[-6].ref}-1]")
    row.locator("summary").click()
    row.locator(".text").select_text()
    row.locator("summary").focus()
    selected = page.evaluate("getSelection().toString()")

    def is_as_left():
        expect(row.locator(".text")).to_be_visible()
        expect(row.locator("summary")).to_be_focused()
        assert page.evaluate("getSelection().toString()") == selected != ""

    for n in range(5, 12):
        step(conversation, f"{n}.txt", f"text {n}")
    shows(page, 12)
    is_as_left()
    for n in range(12, 30):  # a fold takes the row away, so the page stays with the call it has
        step(conversation, f"{n}.txt", f"text {n} " * 100)
    expect(page.get_by_role("slider")).to_have_attribute("aria-valuemax", "30")
    is_as_left()
    page.get_by_role("link", name="Follow the latest").click()
    shows(page, 30)


def test_reported_usage_is_shown_with_the_cause_of_a_cache_miss(page, visit, site):
    conversation = site.new(model="claude-sonnet-4-5", system="Rule. " * 5_000)
    for tools in ([], [{"name": "read"}]):
        conversation.user("Go")
        size = conversation.prompt(tools).tokens
        usage = {"input_tokens": 5, "cache_creation_input_tokens": size, "output_tokens": 7}
        reply = {"type": "message", "role": "assistant", "model": "claude-sonnet-4-5"}
        conversation.append(reply | {"content": [{"type": "text", "text": "Done"}], "usage": usage})
    visit(conversation)
    expect(page.locator(".figures")).to_contain_text("Spent$0.0")
    expect(page.locator("#usage")).to_contain_text("14 out")
    expect(page.locator("#charge")).to_contain_text(re.compile(r"7 out.*Cache miss: .*tools"))


def test_a_fold_that_auto_chose_shows_its_saving_and_its_cost(page, visit, site):
    conversation = site.new(budget="auto", window=400_000)
    conversation.user("Go")
    while not (prompt := conversation.prompt()).fold_reason:
        assert prompt.number < 100
        conversation.assistant(tool_calls=[{"name": "read", "arguments": {"n": prompt.number}}])
        conversation.tool(f"text {prompt.number} " * 2_000)
    figures = prompt.explain().figures
    visit(conversation)
    for label in ("expected saving", "expected cost"):
        expect(page.locator("#figures")).to_contain_text(f"{label.capitalize()}{figures[label]:,}")


def test_a_fork_links_to_the_call_that_it_came_from(page, visit, follow, run):
    for call, shown in ((7, 7), (None, 40)):
        visit(run.conversation.fork(f"fork-{shown}", call))
        follow(page.get_by_role("link", name="Forked from"))
        expect(page.locator("h1")).to_have_text(run.conversation.name)
        shows(page, shown)
