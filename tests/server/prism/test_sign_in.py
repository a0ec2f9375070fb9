import pytest
from playwright.sync_api import expect

from tests.support.server import client_for


def test_a_token_is_asked_for_and_the_reader_lands_where_they_were_going(page, serve, site, run):
    url = serve(site.store, token="open sesame")
    page.goto(f"{url}/conversations/{run.conversation.name}?call=5")
    expect(page.locator("h1")).to_have_text("Sign in")
    expect(page.locator("form")).to_have_css("display", "grid")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not this server's token")
    page.get_by_label("Token").fill("open sesame")
    page.keyboard.press("Enter")
    expect(page.locator("#call h2 a")).to_have_text("Call 5")
    page.goto(f"{url}/projects/guarded")
    page.get_by_label("Total tokens").fill("77")
    page.keyboard.press("Enter")
    expect(page.locator(".figures")).to_contain_text("Total77")
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")
    page.goto(url)
    expect(page.locator("h1")).to_have_text("Sign in")


def test_an_expired_sign_in_does_not_take_away_what_is_being_typed(page, serve, site):
    page.goto(serve(site.store, token="secret") + "/projects/typing")
    page.get_by_label("Token").fill("secret")
    page.keyboard.press("Enter")
    page.get_by_label("Content").fill("A long note")
    page.wait_for_load_state()  # the scripts need the cookie too
    page.context.clear_cookies()
    expect(page.locator("#live")).to_contain_text("Signed out")
    expect(page.get_by_label("Content")).to_have_value("A long note")


@pytest.mark.parametrize(
    "target", ["//other.invalid", "/\\other.invalid", "http://other.invalid", "/\t/x"]
)
def test_signing_in_never_leads_to_another_site(serve, tmp_path, target):
    with client_for(serve(tmp_path / "store.db", token="secret")) as client:
        reply = client.post("/sign-in", params={"next": target}, data={"token": "secret"})
    assert reply.headers["location"] == "/"


def sign_in(page, url, token="secret"):
    page.goto(f"{url}/sign-in?token={token}")
    expect(page.locator("h1")).to_contain_text("Conversations")


def test_signing_out_in_a_second_tab_ends_on_the_sign_in_page(page, serve, site):
    url = serve(site.store, token="secret")
    sign_in(page, url)
    with page.context.new_page() as other:
        other.goto(url)
        for tab in (page, other):
            tab.get_by_role("button", name="Sign out").click()
            expect(tab.locator("h1")).to_have_text("Sign in")


def test_a_link_from_another_site_works_when_signed_in(page, serve, site):
    url = serve(site.store, token="secret")
    sign_in(page, url)
    page.goto("data:text/html," + f'<a href="{url}/projects">The projects</a>')
    page.get_by_role("link").click()
    expect(page.locator("h1")).to_contain_text("Projects")


def test_two_servers_on_one_host_do_not_sign_each_other_out(page, serve, site):
    one, other = serve(site.store, token="one"), serve(site.store, token="other")
    sign_in(page, one, "one")
    sign_in(page, other, "other")
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")
    page.goto(one)
    expect(page.locator("h1")).to_contain_text("Conversations")
