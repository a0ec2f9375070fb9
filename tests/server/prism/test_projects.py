import re

import pytest
from playwright.sync_api import expect

from turnfold import projects

DROP = """files => {
  const dataTransfer = new DataTransfer();
  for (const [name, data] of files) dataTransfer.items.add(new File([new Uint8Array(data)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


class Project:
    def __init__(self, name, store):
        self.name, self.store = name, store

    def add(self, **item):
        projects.add_items(self.name, [item], store=self.store)

    @property
    def items(self):
        listed = projects.calculate_budget(self.name, store=self.store).items
        return [projects.get_item(self.name, item.id, store=self.store) for item in listed]


@pytest.fixture
def project(page, follow, site, request):
    made = Project(f"team/{request.node.name}", site.store)
    projects.set_budget(made.name, 100, store=site.store)
    made.add(id="a/1", name="Guide", tokens=60, content="\nOne\r\nTwo")
    page.goto("/projects")
    follow(page.get_by_role("link", name=made.name))
    return made


def drop(page, **files):
    page.evaluate(DROP, [[name, list(data)] for name, data in files.items()])


def test_a_project_is_started_by_naming_it_and_typing_an_item(page, site):
    page.goto("/projects")
    page.get_by_label("Project id").fill("fresh one")
    page.keyboard.press("Enter")
    page.wait_for_url("**/fresh%20one")
    page.get_by_label("Name").fill("Note")
    page.get_by_label("Content").fill("Ship on Friday.")
    page.get_by_label("Pin it").check()
    page.get_by_role("button", name="Add item").click()
    expect(page.locator("#items li")).to_contain_text("Note pinned")
    expect(page.get_by_label("Content")).to_have_value("")
    (item,) = Project("fresh one", site.store).items
    assert (item.content, item.pinned) == ("Ship on Friday.", True)


def test_the_bar_is_split_by_item_and_follows_other_writers(page, project):
    page.get_by_label("Name").fill("Half typed")
    project.add(name="Chat", tokens=25)
    pieces = page.locator(".bar > svg")
    expect(pieces.locator("title")).to_have_text(["Guide: 60 tokens", "Chat: 25 tokens"])
    places = [(piece.get_attribute("x"), piece.get_attribute("width")) for piece in pieces.all()]
    assert places == [("0.0%", "60.0%"), ("60.0%", "25.0%")]
    expect(page.get_by_label("Name")).to_have_value("Half typed")


def test_an_item_is_pinned_unpinned_and_removed(page, project):
    page.get_by_role("button", name="Pin", exact=True).click()
    expect(page.locator("#items .tag")).to_have_text("pinned")
    assert project.items[0].pinned
    page.get_by_role("button", name="Unpin").click()
    expect(page.locator("#items .tag")).to_have_count(0)
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Remove").click()
    expect(page.locator("#items")).to_contain_text("No items yet")
    assert not project.items


def test_an_edit_changes_only_what_was_touched(page, project):
    form = page.locator(".editor")
    page.get_by_role("button", name="Edit").click()
    form.get_by_label("Name").fill("Manual")
    form.get_by_role("button", name="Save").click()
    expect(page.locator("#items b")).to_have_text("Manual")
    assert (project.items[0].tokens, project.items[0].content) == (60, "\nOne\r\nTwo")
    page.get_by_role("button", name="Edit").click()
    form.get_by_label("Content").fill("Three")
    form.get_by_role("button", name="Save").click()
    expect(page.locator("#items")).to_contain_text("1 token ")
    assert project.items[0].content == "Three"


def test_an_edit_survives_an_overflow_and_the_removal_of_its_item(page, project):
    form, text = page.locator(".editor"), "word " * 200
    page.get_by_role("button", name="Edit").click()
    form.get_by_label("Content").fill(text)
    form.get_by_role("button", name="Save").click()
    expect(form.get_by_role("alert")).to_contain_text("Budget exceeded")
    projects.remove_item(project.name, "a/1", store=project.store)
    expect(page.locator("#items")).to_contain_text("No items yet")
    expect(form.get_by_label("Content")).to_have_value(text)


def test_an_overflow_is_explained_in_place_and_nothing_typed_is_lost(page, project):
    text = "word " * 70
    page.get_by_label("Name").fill("Long")
    page.get_by_label("Content").fill(text)
    page.get_by_role("button", name="Add item").click()
    expect(page.locator("#add .note.bad")).to_contain_text("40 available")
    page.get_by_label("Total tokens").fill("10")
    page.get_by_role("button", name="Change total").click()
    expect(page.locator("#budget").get_by_role("alert")).to_contain_text("Budget exceeded")
    page.get_by_label("Total tokens").fill("500")
    page.get_by_role("button", name="Change total").click()
    expect(page.locator(".figures")).to_contain_text("Available440")
    page.get_by_role("button", name="Add item").click()
    expect(page.locator("#items b")).to_have_text(["Long", "Guide"])
    assert project.items[1].content == text


def test_dropped_text_files_become_items(page, project):
    drop(page, plain="café".encode(), wide="naïve".encode("utf-16"))
    expect(page.locator("#items b")).to_have_text(["wide", "plain", "Guide"])
    assert [item.content for item in project.items[1:]] == ["café", "naïve"]


def test_a_file_that_is_not_text_stops_the_whole_drop(page, project):
    drop(page, plain=b"fine", image=b"\x89PNG\0")
    expect(page.locator("#add .note.bad")).to_contain_text("“image” is not text")
    assert len(project.items) == 1


def test_making_room_names_what_will_go_and_asks_every_time(page, project):
    asked, answers = [], ["dismiss", "accept", "dismiss"]
    page.on("dialog", lambda box: asked.append(box.message) or getattr(box, answers.pop(0))())
    file = {"name": "big.txt", "mimeType": "text/plain", "buffer": b"word " * 70}
    page.get_by_label("drop text files").set_input_files(file)
    expect(page.locator("#files .note")).to_contain_text("Budget exceeded")
    page.get_by_role("button", name="Try the files again").click()
    expect(page.locator("#files .note")).to_contain_text("make room: “Guide”")
    drop(page, other=b"word " * 70)
    expect(page.locator("#files .note")).to_contain_text("Budget exceeded")
    assert [re.search("“(.*)”", question)[1] for question in asked] == ["Guide", "Guide", "big.txt"]
    assert [item.name for item in project.items] == ["big.txt"]


def test_what_is_removed_for_room_is_what_was_named(page, project):
    asked = []

    def agree(box):
        if not asked:
            projects.update_item(project.name, "a/1", pinned=True, store=project.store)
        asked.append(box.message)
        box.dismiss() if asked[1:] else box.accept()

    project.add(name="Newer", tokens=30)
    page.on("dialog", agree)
    drop(page, more=b"word " * 20)
    expect(page.locator("#files .note")).to_contain_text("Budget exceeded")
    assert "Guide" in asked[0] and "Newer" in asked[1] and len(project.items) == 2


def edit(page, name="Guide"):
    page.locator("#items li", has_text=name).get_by_role("button", name="Edit").click()
    expect(page.locator(".editor").first.get_by_label("Name")).to_be_focused()
    return page.locator(".editor").first


def test_a_stale_save_is_refused_and_keeps_the_draft(page, project):
    with page.context.new_page() as other:
        other.goto(page.url)
        mine, theirs = edit(page), edit(other)
        mine.get_by_label("Content").fill("Mine")
        theirs.get_by_label("Content").fill("Theirs")
        theirs.get_by_role("button", name="Save").click()
        expect(theirs).to_have_count(0)
    mine.get_by_role("button", name="Save").click()
    expect(mine.get_by_role("alert")).to_contain_text("changed elsewhere")
    expect(mine.locator(".theirs .text")).to_have_text("Theirs")
    expect(mine.get_by_label("Content")).to_have_value("Mine")
    assert project.items[0].content == "Theirs"
    mine.get_by_role("button", name="Save").click()
    expect(mine).to_have_count(0)
    assert project.items[0].content == "Mine"


def test_a_draft_outlasts_opening_another_item_and_pinning_its_own(page, project):
    project.add(name="Other", content="Text")
    edit(page).get_by_label("Content").fill("Draft")
    page.locator("#items li", has_text="Other").get_by_role("button", name="Edit").click()
    expect(page.locator(".editor")).to_have_count(2)
    page.locator("#items li", has_text="Guide").get_by_role("button", name="Pin").dblclick(
        delay=150
    )
    expect(page.locator("#items .tag")).to_have_text("pinned")
    page.locator(".editor").last.get_by_role("button", name="Save").click()
    expect(page.locator(".editor")).to_have_count(1)
    assert (project.items[0].content, project.items[0].pinned) == ("Draft", True)


def test_typing_keeps_the_line_ends_and_clearing_the_tokens_counts_again(page, project):
    project.add(id="w", name="Windows", tokens=30, content="One\r\nTwo\nThree\r\nFour")
    form = edit(page, "Windows")
    form.get_by_label("Content").fill("One\nTwo\nNew\nThree!\nFour")
    form.get_by_role("button", name="Save").click()
    expect(form).to_have_count(0)
    assert project.items[1].content == "One\r\nTwo\nNew\r\nThree!\r\nFour"
    form = edit(page)
    form.get_by_label("Tokens", exact=True).fill("")
    form.get_by_role("button", name="Save").click()
    expect(form).to_have_count(0)
    assert (project.items[0].tokens, project.items[0].content) == (4, "\nOne\r\nTwo")


def test_files_dropped_during_an_add_are_added_too(page, project):
    held = []
    page.route("**/items", lambda route: route.continue_() if held else held.append(route))
    with page.expect_request("**/items"):
        drop(page, first=b"one")
    drop(page, second=b"two")
    expect(page.locator("#waiting")).to_contain_text("“first”, “second”")
    held[0].continue_()
    expect(page.locator("#items b")).to_have_text(["second", "first", "Guide"])


def test_a_typed_add_leaves_waiting_files_waiting_and_figures_do_not_go_stale(page, project):
    drop(page, huge=b"word " * 200)
    expect(page.locator("#files .note")).to_contain_text("40 available")
    page.get_by_label("Name").fill("   ")
    page.get_by_role("button", name="Add item").click()
    expect(page.locator("#add > .note")).to_contain_text("not blank")
    page.get_by_label("Name").fill("  Note ")
    page.get_by_label("Content").fill("Short")
    page.get_by_role("button", name="Add item").click()
    expect(page.locator("#files .note")).to_contain_text("the budget has changed")
    projects.set_budget(project.name, 500, store=project.store)
    page.get_by_role("button", name="Try the files again").click()
    expect(page.locator("#waiting")).to_be_hidden()
    assert [item.name for item in project.items] == ["Guide", "Note", "huge"]


def test_trying_again_after_a_lost_reply_adds_once(page, project):
    page.route("**/items", lambda route: (route.fetch(), route.abort()), times=1)
    page.get_by_label("Name").fill("Once")
    for said in ("did not answer", "Added “Once”"):
        page.get_by_role("button", name="Add item").click()
        expect(page.locator("#add > .note")).to_contain_text(said)
    assert [item.name for item in project.items] == ["Guide", "Once"]


def test_errors_are_in_a_persons_words(page, project, tmp_path):
    (tmp_path / "log.txt").write_bytes(b"line\n" * 3 * 2**20)
    page.get_by_label("drop text files").set_input_files(tmp_path / "log.txt")
    expect(page.locator("#files .note")).to_contain_text("“log.txt” would take 18.1 MiB to send")
    form = edit(page)
    form.get_by_label("Name").fill("Late")
    projects.remove_item(project.name, "a/1", store=project.store)
    form.get_by_role("button", name="Save").click()
    expect(form.get_by_role("alert")).to_contain_text("Someone has removed this item")


def test_an_item_is_read_whole_without_editing_it(page, follow, project):
    follow(page.get_by_role("link", name="Guide"))
    expect(page.locator(".text")).to_have_text("One Two")
