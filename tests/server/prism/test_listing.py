import re

from playwright.sync_api import expect

import turnfold
from turnfold.server.prism.renderer import rounded


def test_an_empty_store_says_how_to_begin_and_then_fills_in(page, serve, tmp_path):
    store = tmp_path / "empty.db"
    page.goto(serve(store))
    expect(page.locator("main")).to_contain_text("turnfold demo")
    turnfold.open("first", store=store).user("Hello")
    expect(page.get_by_role("link", name="first")).to_be_visible()


def test_a_row_has_the_calls_tokens_cost_loops_and_activity(page, run):
    sent = sum(prompt.tokens for prompt in run.prompts)
    cached = sum(prompt.explain().cached_tokens for prompt in run.prompts)
    last = run.prompts[-1].full_tokens
    repeated = sum(prompt.full_tokens for prompt in run.prompts) - last
    cost = (0.1 * cached + 1.25 * (sent - cached)) / (0.1 * repeated + 1.25 * last)
    page.goto("/?q=team/reader")
    cells = page.locator("tbody td")
    expect(cells).to_contain_text(["lighthouses", "40", rounded(sent), f"{cost:.0%}", "None"])
    expect(cells.last).to_have_text(re.compile("just now|min ago"))
    page.get_by_role("link", name=run.conversation.name).click()
    expect(page.locator("h1")).to_have_text(run.conversation.name)


def test_typing_narrows_the_list_and_keeps_the_focus(page, site):
    wanted = site.new("Needle")
    site.new("straw")
    page.goto("/")
    page.keyboard.press("/")
    page.keyboard.type("needle")
    expect(page.locator("tbody a")).to_have_text([wanted.name])
    page.keyboard.type("s")
    expect(page.locator("main")).to_contain_text("No conversation has “needles”")


def test_a_long_list_is_paged_with_the_latest_first(page, serve, tmp_path):
    store = tmp_path / "many.db"
    for n in range(52):
        turnfold.open(f"n{n}", store=store)
    page.goto(serve(store))
    expect(page.locator("tbody tr")).to_have_count(50)
    page.get_by_role("link", name="Next").click()
    expect(page.locator("tbody a")).to_have_text(["n1", "n0"])


def test_any_name_leads_to_its_own_conversation(page, follow, serve, tmp_path):
    names, store = ["..", "a/../b", "50% #1?x=y", "%2F", "é 日本/"], tmp_path / "names.db"
    for name in names:
        turnfold.open(name, store=store).user("Hello")
    url = serve(store)
    for name in names:
        page.goto(url)
        follow(page.get_by_role("link", name=name, exact=True))
        follow(page.get_by_role("link", name="Timeline", exact=True))
        expect(page.locator("h1")).to_have_text(name)


def test_a_name_is_found_in_any_unicode_form(page, site):
    wanted = site.new("Cafe\u0301")
    page.goto("/?q=CAFÉ")
    expect(page.locator("tbody a")).to_have_text([wanted.name])


def test_conversations_are_listed_by_user(page, follow, site):
    hers = [site.new("support", user="ann & co") for _ in range(2)]
    site.new("support", user="bob")
    page.goto("/?q=support")
    follow(page.get_by_role("link", name="ann & co").first)
    expect(page.locator("h1")).to_have_text("Conversations of ann & co 2")
    expect(page.locator("tbody a:first-child")).to_have_text([c.name for c in hers[::-1]])
