from urllib.parse import quote

import pytest
from playwright.sync_api import expect

import turnfold
from turnfold import projects

MARKUP = "\"'></div></textarea></title><script>ran=1</script><img src=x onerror=ran=1>{{7*7}}"
NAME = quote(MARKUP, safe="")
TEXT = f"{MARKUP} \0 \ud800 {'x' * 400}"
PAGES = [
    "/?q=script",
    f"/conversations/{NAME}",
    f"/conversations/{NAME}?call=2&q={NAME}",
    f"/conversations/{NAME}?context={NAME}",
    f"/conversations/{NAME}?view=state&subtask=1.1",
    f"/conversations/{NAME}?view=timeline",
    f"/conversations/{NAME}x",
    "/projects",
    f"/projects/{NAME}",
    f"/projects/{NAME}?item={NAME}",
]


@pytest.fixture(scope="module")
def _markup_everywhere(site):
    item = {"id": MARKUP, "name": MARKUP, "content": TEXT, "tokens": 50_000}
    projects.add_items(MARKUP, [item], store=site.store)
    conversation = turnfold.open(MARKUP, store=site.store, system=TEXT, project=MARKUP)
    conversation.user(TEXT)
    conversation.pin(TEXT)
    conversation.plan.load_or_init(TEXT)
    conversation.plan.add_task(TEXT, [TEXT])
    conversation.plan.update_probe_state({MARKUP: TEXT})
    conversation.values.add(MARKUP, {TEXT: TEXT})
    conversation.workspace.record_analysis(type=MARKUP, summary=TEXT)
    for _ in range(3):
        conversation.prompt([{"name": "run", "description": MARKUP}])
        conversation.assistant(TEXT, [{"name": "run", "arguments": {MARKUP: TEXT}}])
        conversation.tool(TEXT)
    side = conversation.contexts.get_context(MARKUP)
    side.user(TEXT)
    side.prompt()


@pytest.mark.usefixtures("_markup_everywhere")
@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.replace(NAME, "NAME"))
def test_recorded_markup_stays_text_and_the_page_fits_a_phone(page, path):
    page.set_viewport_size({"width": 400, "height": 800})
    policy = page.goto(path).headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    page.evaluate("document.querySelectorAll('details').forEach(row => row.open = true)")
    expect(page.get_by_text("Open the original")).to_have_count(0)
    expect(page.locator("main")).to_contain_text(MARKUP)
    expect(page.locator("body img, body script")).to_have_count(0)
    assert page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [None, 400]


def test_light_and_dark_follow_the_system(page):
    page.goto("/")
    for scheme, colour in (("light", "rgb(246, 246, 244)"), ("dark", "rgb(17, 19, 23)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


def test_an_unchanged_page_is_not_sent_again(http, store):
    conversation = turnfold.open("talk", store=store)
    for path in ("/", "/conversations/talk", "/conversations/talk?view=state"):
        known = {"If-None-Match": http.get(path).headers["etag"]}
        assert http.get(path, headers=known).status_code == 304
        conversation.user("More")
        conversation.prompt()
        assert http.get(path, headers=known).status_code == 200


def test_a_bad_address_gets_a_page_that_says_what_is_wrong(http, store):
    conversation = turnfold.open("talk", store=store)
    conversation.prompt()
    for query, status, words in [
        ("call=2", 404, "numbered 1 to 1"),
        ("call=0", 404, "numbered 1 to 1"),
        ("call=two", 422, "call"),
        ("context=nope", 404, "no context named"),
        ("view=timeline&only=%00", 404, "no context named"),
        (f"view=timeline&after={2**70}", 422, "after"),
        ("view=message&ref=zz1", 404, "has the ref"),
        (f"page={10**30}&q=(%5B", 200, "No recorded message"),
    ]:
        reply = http.get(f"/conversations/talk?{query}")
        assert (reply.status_code, words in reply.text) == (status, True), query
        assert reply.headers["content-type"].startswith("text/html")
    assert conversation.contexts.get_context_names() == ["main"]
