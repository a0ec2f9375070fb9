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
    form = page.locator("#edit")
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
    form, text = page.locator("#edit"), "word " * 200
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
    expect(page.locator("#add").get_by_role("alert")).to_contain_text("40 available")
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
    expect(page.locator("#add").get_by_role("alert")).to_contain_text("image is not text")
    assert len(project.items) == 1


def test_files_that_overflow_wait_until_there_is_room(page, project):
    file = {"name": "big.txt", "mimeType": "text/plain", "buffer": b"word " * 70}
    page.get_by_label("drop text files").set_input_files(file)
    expect(page.locator("#add").get_by_role("alert")).to_contain_text("Budget exceeded")
    page.get_by_label("Make room").check()
    page.get_by_role("button", name="Try the files again").click()
    expect(page.locator("#add").get_by_role("alert")).to_contain_text("make room: Guide")
    assert [item.name for item in project.items] == ["big.txt"]
