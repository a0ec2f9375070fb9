"""A web page is clipped and quoted by its text, and its source stays a recall away."""

import base64
import json

import pytest

import turnfold
from tests.support.histories import call, calling, opened, result, text_of, user, work

FACT = "The ferry to Hiddensee leaves from pier_seven at 09:40, says"


def page(paragraphs=20, lead="", fact=FACT):
    styles = "".join(f".rule-{n} {{ margin: {n}px; }}\n" for n in range(1_500))
    menu = "".join(f'<li><a href="/menu/{n}">Menu entry {n}</a></li>' for n in range(200))
    body = [f'<p class="a b c">Paragraph {n} of the timetable.</p>' for n in range(paragraphs)]
    link = '<a href="https://example.org/office" title="A tooltip">the office</a>'
    body.insert(paragraphs // 2, f"<form><p>{fact} {link}.</p></form>")
    return (
        f"{lead}<!DOCTYPE html>\n<html><head><title>Ferries</title><style>{styles}</style></head>"
        f"<body><nav><ul>{menu}</ul></nav><main>{''.join(body)}</main>"
        f"<script>{'track(visitor);' * 2_000}</script></body></html>"
    )


def fetched(content, budget=4_000, **arguments):
    conversation = opened(budget=budget)
    asking = call("p", "fetch", **(arguments or {"url": "https://example.org/ferries.html"}))
    conversation.extend([user("When is the ferry?"), calling(asking), result("p", content)])
    return conversation


@pytest.mark.parametrize(
    "content",
    [
        page(),
        page(lead="HTTP/1.1 200 OK\nContent-Type: text/html\n\n"),
        page(lead="\ufeff"),
        page(lead="Contents of the page: "),
        page().removeprefix("<!DOCTYPE html>\n<html>"),
        json.dumps({"status": 200, "body": page()}),
        page(fact=f"\0\ud800 {FACT}"),
    ],
    ids=["bare", "headers", "mark", "words", "fragment", "JSON", "odd characters"],
)
def test_a_page_too_large_is_shown_by_its_text_with_its_links(content):
    conversation = fetched(content)
    prompt, ref = conversation.prompt(), conversation.messages[-1].ref
    text = text_of(prompt)
    assert f"{FACT} [the office](https://example.org/office)." in text and "Ferries" in text
    assert not any(noise in text for noise in ("margin", "Menu entry", "track(", "<p", "tooltip"))
    assert ref in text and conversation.recall(ref) == content and prompt.tokens <= 4_000


def test_a_page_that_fits_is_sent_as_it_came():
    assert fetched(page(), budget=60_000).prompt().to_openai()["messages"][-1]["content"] == page()


def test_a_gap_in_a_long_pages_text_names_no_lines_since_recall_counts_the_sources():
    text = text_of(fetched(page(3_000)).prompt())
    assert "Paragraph 0 " in text and "Paragraph 2999 " in text
    assert "text left out" in text and "lines" not in text


def test_parallel_pages_share_the_room_by_their_text():
    conversation = opened(budget=4_000)
    conversation.extend([user("Go."), calling(call("a", "fetch"), call("b", "fetch"))])
    conversation.extend([result("a", page(2)), result("b", page(200))])
    text = text_of(conversation.prompt())
    assert text.count(FACT) == 2 and "left out" not in text


def test_an_attached_page_and_fit_go_by_the_text_too():
    data = f"data:text/html;base64,{base64.b64encode(page().encode()).decode()}"
    attached = user([{"type": "file", "file": {"filename": "f.html", "file_data": data}}])
    for history in ([attached], [user("Go."), calling(call("p")), result("p", page())]):
        assert FACT in json.dumps(turnfold.fit(history, 4_000))


def excerpts_of(conversation):
    fold = next(prompt for prompt in work(conversation, 30, start=1) if prompt.fold_reason)
    return fold, "\n".join(b.text for b in fold.explain().blocks if b.kind == "excerpts")


def test_a_folded_page_is_quoted_by_its_text():
    conversation = fetched(page())
    conversation.prompt()
    fold, quoted = excerpts_of(conversation)
    assert FACT in quoted and "margin" not in quoted and "<p" not in quoted
    outcome = fold.explain().messages[2]
    assert (outcome.fate, outcome.lines) == ("excerpted", ())


LOCAL = [{"path": "site/a.html"}, {"command": "cat site/a.html"}, {"command": "type a.html"}]


@pytest.mark.parametrize("arguments", LOCAL)
def test_a_local_file_is_clipped_by_its_source(arguments):
    assert "track(visitor);</script>" in text_of(fetched(page(), **arguments).prompt())


def test_what_follows_a_page_that_was_cut_short_stays():
    cut = page().partition("</main>")[0] + "<nav><a href='/x... [truncated]\nOnly 1 of 3 parts."
    text = text_of(fetched(cut).prompt())
    assert FACT in text and "Only 1 of 3 parts." in text


def test_json_around_a_page_keeps_its_shape():
    around = {"order": {"id": 1, "buyer": {"id": 7}}, "refunds": []}
    text = text_of(fetched(json.dumps(around | {"body": page()})).prompt())
    assert FACT in text and json.dumps(around)[:-1] in text


def test_a_page_too_deep_to_read_whole_is_clipped_with_a_mark():
    deep = "".join(f"<div class='reply nested'>Reply {n} " for n in range(900))
    text = text_of(fetched(f"<html><body>{deep}<p>The end.</p></body></html>").prompt())
    assert "The end." in text and "left out" in text


@pytest.mark.parametrize("arguments", LOCAL)
def test_a_file_that_may_be_edited_is_quoted_by_its_source(arguments):
    row = '<div class="row wide"><span class="price_tag">Ten pounds</span></div>'
    source = f"<!doctype html>\n<html>\n<body>\n{row}\n</body>\n</html>"
    assert row in excerpts_of(fetched(source, **arguments))[1]


@pytest.mark.parametrize(
    "source",
    [
        "<html>" + "<div>x" * 50_000,
        "<html><p>" + "Text. " * 50 + '<a href="' * 50_000,
        "<html><table>" + "<tr><td colspan=99999>a<td>b" * 5_000,
        "<html>" + "\x01\x02" * 50_000,
        "<html><body><script>" + "render();" * 20_000 + "</script>",
    ],
    ids=["deep", "unclosed", "wide", "binary", "no text"],
)
def test_a_broken_page_still_gives_a_prompt_that_fits_and_shows_something(source):
    prompt = fetched(f"{source}</html>").prompt()
    assert prompt.tokens <= 4_000 and len(prompt.to_openai()["messages"][-1]["content"]) > 100
