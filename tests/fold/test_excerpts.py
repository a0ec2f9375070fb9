"""What excerpts must and must not hold. Their wording and the exact picks are free to change."""

import json
import re

import pytest

from tests.support.histories import (
    assistant,
    call,
    calling,
    filler,
    opened,
    result,
    text_of,
    user,
    work,
)
from tests.support.validators import check_anthropic

SOURCE = "\n".join(
    f"def handler_{n}(request): return respond(request, code={n})" for n in range(30)
)
OLD = "def handler_7(request): return respond(request, code=7)"
NEW = "def handler_7(request): return redirect(request, to_login_page)"


def quoted(prompt):
    return "\n".join(block.text for block in prompt.explain().blocks if not block.ref)


def editing(**outcome):
    conversation = opened(budget=6_000)
    conversation.extend(
        [user("Fix it."), calling(call("r", path="app/views.py")), result("r", SOURCE)]
    )
    conversation.append(
        calling(call("e", "change", path="app/views.py", old_text=OLD, new_text=NEW))
    )
    conversation.append({**result("e", "Done."), **outcome})
    prompts = work(conversation, 30)
    return conversation, [prompt for prompt in prompts if prompt.fold_reason]


def test_the_file_being_edited_is_quoted_without_the_text_that_was_replaced():
    _, (fold, *_) = editing()
    text = quoted(fold)
    assert NEW in text and "handler_20" in text
    assert OLD not in text and "edited since" in text


def test_a_failed_edit_replaces_nothing():
    _, (fold, *_) = editing(is_error=True)
    text = quoted(fold)
    assert "error: Done." in text and "handler_20" in text and "edited since" not in text


def test_an_edit_that_fails_only_in_words_replaces_nothing_either():
    _, (fold, *_) = editing(content="Error: permission denied")
    assert "permission denied" in text_of(fold) and "edited since" not in text_of(fold)


def test_explained_excerpts_are_the_very_lines_that_recall_gives():
    conversation, (fold, *_) = editing()
    text = quoted(fold)
    excerpted = [outcome for outcome in fold.explain().messages if outcome.fate == "excerpted"]
    assert excerpted
    for outcome in excerpted:
        lines = conversation.recall(outcome.ref).split("\n")
        assert outcome.ref in text
        assert all("\n".join(lines[first - 1 : last]) in text for first, last in outcome.lines)


def test_a_file_read_again_and_again_is_quoted_once():
    conversation = opened(budget=6_000)
    conversation.user("Go.")
    for n in range(20):
        conversation.extend([calling(call(f"r{n}", path="a.py", n=n)), result(f"r{n}", SOURCE)])
        conversation.extend([calling(call(f"s{n}", n=n)), result(f"s{n}", filler(n, 50))])
    assert text_of(conversation.prompt()).count(OLD) == 1


def test_much_of_a_fold_stays_cached_through_the_next_and_anthropic_is_told_where():
    conversation, folds = opened(budget=8_000), []
    conversation.user("Read everything.")
    conversation.plan.load_or_init("Read everything")
    for round in range(5):
        conversation.user(f"Keep going, round {round}.")
        conversation.plan.add_task(f"Round {round}", ["Read"])
        folds += [p for p in work(conversation, 12, start=12 * round) if p.fold_reason]
    first, second = folds[:2]
    assert second.explain().cached_tokens > second.tokens / 3
    check_anthropic(request := first.to_anthropic())
    marked = [b["text"] for b in request["messages"][0]["content"] if "cache_control" in b]
    assert [block.text for block in second.explain().blocks if block.cached][-1] in marked


def test_only_the_newest_view_of_a_thing_is_quoted():
    conversation = opened(budget=4_000)
    conversation.user("Watch the queue.")
    for n in range(40):
        rows = "\n".join(f"job_{n}_{row} is waiting in queue_main" for row in range(12))
        conversation.extend([calling(call(f"q{n}", "queue_status")), result(f"q{n}", rows)])
        prompt = work(conversation, 1, start=n)[0]
        if prompt.fold_reason:
            assert len(set(re.findall(r"job_(\d+)_5", quoted(prompt)))) <= 1


def test_a_result_that_points_back_keeps_what_it_points_at():
    conversation = opened(budget=6_000)
    conversation.extend([user("Go."), calling(call("r", path="notes")), result("r", SOURCE)])
    work(conversation, 40)
    conversation.extend([calling(call("again", path="notes")), result("again", "File unchanged.")])
    assert SOURCE in text_of(conversation.prompt(fold=True))


def test_a_cached_excerpt_is_dropped_once_an_edit_makes_it_false():
    conversation = opened(budget=8_000)
    conversation.extend(
        [user("Fix app/views.py."), calling(call("r", path="app/views.py")), result("r", SOURCE)]
    )
    while not work(conversation, 1, start=conversation.prompt_count)[0].fold_reason:
        pass
    assert OLD in quoted(conversation.prompt())
    conversation.append(
        calling(call("e", "change", path="app/views.py", old_text=OLD, new_text=NEW))
    )
    conversation.append(result("e", "Done."))
    fold = next(prompt for prompt in work(conversation, 30, start=100) if prompt.fold_reason)
    assert OLD not in quoted(fold)


def test_a_chat_keeps_its_last_turns_whole():
    conversation = opened(budget=8_000)
    chat = [m for n in range(40) for m in (assistant(filler(n, 50)), user(f"And then, {n}?"))]
    conversation.extend([user("Hello."), *chat])
    assert conversation.prompt().to_openai()["messages"][-6:] == chat[-6:]


def test_colour_codes_and_progress_bars_are_not_quoted():
    conversation = opened(budget=3_000)
    noise = "\x1b[32mdownloading packages now\x1b[0m\n 50% ━━━━━━━━━━ 1.2/2.4 MB\n" * 5
    conversation.extend(
        [user("Go."), calling(call("a", path="setup.py")), result("a", noise + SOURCE)]
    )
    sent = json.dumps(work(conversation, 12)[-1].to_openai(), ensure_ascii=False)
    assert "handler_" in sent and "\\u001b" not in sent and "━" not in sent


@pytest.mark.parametrize("change", ["written over", "read anew", "searched and replaced"])
def test_a_cached_excerpt_is_never_stale_without_saying_so(change):
    conversation, path = opened(budget=16_000), "app/views.py"
    conversation.extend([user("Go."), calling(call("r", path=path)), result("r", SOURCE)])
    work(conversation, 10)
    assert OLD in quoted(conversation.prompt(fold=True))
    changing = {
        "written over": call("c", "write", path=path, content=NEW),
        "read anew": call("c", path=path),
        "searched and replaced": call(
            "c", "replace", path=path, diff=f"------- SEARCH\n{OLD}\n=======\n{NEW}"
        ),
    }
    conversation.extend([calling(changing[change]), result("c", NEW)])
    work(conversation, 10, start=20)
    text = quoted(conversation.prompt(fold=True))
    assert OLD not in text or "edited since" in text


@pytest.mark.parametrize("folders", [["app"], ["old/app", "new/app"]])
def test_a_long_path_is_spelled_out_once_unless_two_files_share_its_name(folders):
    conversation = opened(budget=6_000)
    conversation.user("Write the views.")
    for n in range(6):
        path = f"/home/dev/projects/shop/{folders[n % len(folders)]}/views.py"
        text = f"def view_number_{n}(request):\n    return render_page(request, page_{n})"
        conversation.append(calling(call(f"w{n}", "write", path=path, content=text)))
        conversation.append(result(f"w{n}", "Done."))
    fold = next(prompt for prompt in work(conversation, 30) if prompt.fold_reason)
    first = next(block.text for block in fold.explain().blocks if block.kind == "excerpts")
    named = re.findall(r"write\((\S+views\.py)", first)
    assert len(named) > len(folders) and named[0].startswith("/home/dev/")
    assert all(name.startswith("…/") == (len(folders) == 1) for name in named[1:])


def test_an_edits_own_result_does_not_bring_back_what_it_took_out():
    _, (fold, *_) = editing(content=f"Edited. Before:\n{OLD}\nAfter:\n{NEW}\n{filler('x', 3)}")
    assert NEW in quoted(fold) and OLD not in quoted(fold)


def test_a_file_shown_again_by_another_tool_is_quoted_as_it_now_is():
    conversation = opened(budget=6_000)
    conversation.extend([user("Go."), calling(call("a", path="app/views.py"))])
    conversation.append(result("a", SOURCE))
    conversation.append(calling(call("b", "bash", command="cat ./app/views.py")))
    conversation.append(result("b", SOURCE.replace(OLD, NEW)))
    text = quoted(next(prompt for prompt in work(conversation, 30) if prompt.fold_reason))
    assert NEW in text and OLD not in text
