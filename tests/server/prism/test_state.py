from contextlib import suppress

from playwright.sync_api import expect

import turnfold


def test_the_plan_shows_statuses_probes_and_actions(page, visit, site, step):
    conversation = site.new()
    plan = conversation.plan
    plan.load_or_init("Ship the parser")
    plan.add_task("Write it", ["Lexer", "Grammar", "Docs"])
    step(conversation, "lexer.py", "the lexer's text")
    plan.mark_subtask_complete(True)
    plan.advance_to_next_subtask()
    plan.update_probe_state({"tests pass": False})
    visit(conversation, "view=state")
    expect(page.locator(".goal")).to_have_text("Ship the parser")
    expect(page.locator(".subtask .status")).to_have_text(["completed", "in progress", "pending"])
    expect(page.locator(".probes").get_by_label("fails")).to_be_visible()
    page.get_by_role("link", name="Actions").first.click()
    page.locator(".actions summary").click()
    expect(page.locator(".actions .text").last).to_have_text("the lexer's text")


def test_a_blocked_subtask_can_be_lifted(page, visit, site):
    conversation = site.new()
    plan = conversation.plan
    plan.load_or_init("Ship the parser")
    plan.add_task("Write it", ["Lexer"])
    for _ in range(2):
        plan.mark_subtask_complete(False, "no grammar")
    visit(conversation, "view=state")
    expect(page.locator(".subtask")).to_contain_text("failed: no grammar")
    page.get_by_role("button", name="Lift block").click()
    expect(page.locator(".subtask .status")).not_to_have_text("blocked")
    assert plan.goal.tasks[0].subtasks[0].status != "blocked"


def test_a_loop_is_marked_everywhere_and_its_block_can_be_lifted(page, visit, follow, site, step):
    conversation = site.new("stuck")
    conversation.user("Go")
    for _ in range(3):
        step(conversation, "same.py", "same text")
    conversation.prompt()
    page.goto("/?q=stuck")
    expect(page.locator("tbody .status")).to_have_text("Blocked")
    visit(conversation)
    expect(page.locator(".mark.block")).to_have_count(1)
    expect(page.locator("#change")).to_contain_text("Loop blocked")
    follow(page.get_by_role("link", name="Blocked"))
    assert not conversation.loops.check("read", {"path": "same.py"})
    page.get_by_role("button", name="Lift block").click()
    expect(page.locator("#blocks")).to_have_count(0)
    assert conversation.loops.check("read", {"path": "same.py"})


def test_values_show_their_histories_and_a_long_one_on_request(page, visit, site):
    conversation = site.new()
    for value in (0.5, None, {"a": b"\xff"}):
        conversation.values.add("short", value)
    for n in range(60):
        conversation.values.add("long", n)
    visit(conversation, "view=state")
    expect(page.locator("[data-key=short] .text")).to_contain_text(["{'a': b'", "null", "0.5"])
    page.locator("[data-key=long] summary").click()
    page.get_by_role("link", name="Show its history").click()
    page.get_by_role("link", name="Last").click()
    expect(page.locator("[data-key=long] .text")).to_have_text([str(n) for n in range(9, -1, -1)])


def test_the_workspace_lists_files_and_what_was_made(page, visit, site):
    conversation = site.new()
    conversation.workspace.update_uploaded_files([{"filename": "sales.csv"}])
    conversation.workspace.add_generated_artifact(path="/tmp/plot.png", description="A chart")
    visit(conversation, "view=state")
    expect(page.locator("#workspace dl")).to_contain_text(["read_csv", "A chart"])


def test_the_timeline_crosses_contexts_and_marks_a_failed_attempt(page, visit, site):
    conversation = site.new()
    conversation.user("Before")
    with suppress(ValueError), conversation.contexts.attempt("Try this"):
        raise ValueError("it broke")
    conversation.user("After")
    visit(conversation, "view=timeline")
    rows = page.locator("#timeline .row")
    expect(rows).to_contain_text(["Before", "Try this", "attempt failed", "After"])
    expect(page.locator(".lane a")).to_have_text(["main", "_tmp_0", "main"])
    page.locator(".filters").get_by_role("link", name="_tmp_0").click()
    expect(rows).to_have_count(2)
    rows.last.click()
    expect(rows.locator(".text")).to_have_text("ValueError: it broke")


def test_a_long_timeline_is_paged_without_gaps(page, visit, site):
    conversation = site.new()
    conversation.extend({"role": "user", "content": f"m{n}"} for n in range(130))
    visit(conversation, "view=timeline")
    openings = page.locator("#timeline .opening")
    expect(openings).to_have_text([f"m{n}" for n in range(30, 130)])
    page.get_by_role("link", name="Earlier").first.click()
    expect(openings).to_have_text([f"m{n}" for n in range(30)])
    page.get_by_role("link", name="Later").first.click()
    expect(openings.first).to_have_text("m30")


def test_every_contexts_blocks_are_shown_and_a_double_click_lifts_one(page, visit, site, step):
    conversation = site.new()
    conversation.plan.load_or_init("Ship")
    conversation.plan.add_task("Write", ["Lexer", "Parser"])
    worker = conversation.contexts.get_context("worker")
    worker.plan.claim(subtask="Parser")
    worker.user("Go")
    for _ in range(3):
        step(worker, "same.py", "same text")
    for _ in range(2):
        worker.plan.mark_subtask_complete(False, "stuck")
    conversation.prompt()
    visit(conversation)
    expect(page.locator(".figures")).to_contain_text("Blocked")
    visit(conversation, "view=state")
    rows = page.locator("#blocks li")
    expect(rows).to_contain_text(["Parser worker", "same.py"])
    rows.first.get_by_role("button").click()
    expect(rows).to_have_count(1)
    rows.get_by_role("button").hover()
    page.mouse.down(click_count=2)  # the rest of a slow double click, now over the other block
    page.mouse.up(click_count=2)
    page.reload()
    assert not worker.loops.check("read", {"path": "same.py"})
    rows.get_by_role("button").click()
    expect(rows).to_have_count(0)
    assert worker.loops.check("read", {"path": "same.py"}) and worker.loops.verdict


def test_the_plan_tells_a_replan_an_old_failure_and_an_error_beside_its_output(page, visit, site):
    conversation = site.new()
    plan = conversation.plan
    plan.load_or_init("Ship")
    plan.add_task("Write", ["Lexer", "By hand"])
    conversation.loops.record_action("build", {}, "3 files built", "disk full")
    plan.mark_subtask_complete(False, "no grammar")
    plan.mark_subtask_complete(True)
    plan.replan(["With a generator"], reason="too slow")
    visit(conversation, "view=state&subtask=1.1")
    expect(page.locator(".replan")).to_contain_text("too slowIt replaced: By hand")
    expect(page.locator("[data-key='1.1']")).to_contain_text("an earlier try failed: no grammar")
    expect(page.locator(".actions .text")).to_contain_text(["3 files built", "disk full"])


def test_a_long_plan_opens_at_the_active_task(page, visit, site):
    conversation = site.new()
    conversation.plan.load_or_init("Ship")
    for n in range(95):
        conversation.plan.add_task(f"Task {n}", [f"Step {n}"])
    conversation.plan.claim(subtask="Step 90")
    visit(conversation, "view=state")
    expect(page.locator("[aria-current=step]")).to_contain_text("Step 90")
    expect(page.locator("[aria-current=step]")).to_be_in_viewport()


def test_values_of_different_types_look_different_and_an_analysis_is_whole(page, visit, site):
    conversation, summary = site.new(), "Sales rose. " * 60 + "The end."
    for value in ("1", 1, 1.0, (1,), [1]):
        conversation.values.add("n", value)
    conversation.workspace.record_analysis(type="trend", summary=summary)
    visit(conversation, "view=state")
    expect(page.locator("[data-key=n] .text")).to_have_text(["[1]", "(1,)", "1.0", "1", '"1"'])
    expect(page.locator("#workspace dd", has_text=summary)).to_be_visible()


def test_the_timeline_marks_what_is_no_longer_live(page, visit, site):
    conversation = site.new(system="Old rule")
    turnfold.open(conversation.name, store=site.store, system="New rule")
    conversation.user("Kept")
    conversation.user("Regretted")
    conversation.rewind(2)
    with conversation.contexts.attempt("Unanswered"):
        pass
    visit(conversation, "view=timeline")
    marks = {"Old rule": "replaced", "Regretted": "taken back", "Unanswered": "no reply"}
    for text, mark in marks.items():
        expect(page.locator(".row", has_text=text).locator(".tag")).to_have_text(mark)
    expect(page.locator(".row .tag")).to_have_count(3)
