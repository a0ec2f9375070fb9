"""Prompts that a release stored still hold what they held, when today's code rebuilds them."""

import json
import shutil

import pytest

import turnfold
from tests.stores.freeze_prompts import FOLDER, TOOLS, content, requests
from tests.support.validators import check_anthropic, check_openai, check_responses

stores = pytest.mark.parametrize("frozen", sorted(FOLDER.glob("*.db")), ids=lambda path: path.stem)


def past(frozen, folder):
    """Each context of the store with its prompts, by the name that the expectations use."""
    store = shutil.copy(frozen, folder)
    for place in json.loads(frozen.with_suffix(".json").read_text()):
        name, context = place.split("/")
        context = turnfold.open(name, store=store).contexts.get_context(context)
        yield place, context, [context.prompt_at(n + 1) for n in range(context.prompt_count)]


@stores
def test_a_past_prompt_keeps_its_content(frozen, tmp_path):
    """Entries name parts by position, so a change to parsing fails here until it migrates them."""
    found = {place: list(map(content, prompts)) for place, _, prompts in past(frozen, tmp_path)}
    assert found == json.loads(frozen.with_suffix(".json").read_text())


@stores
def test_a_past_request_is_as_it_was_sent_or_else_is_labelled_and_not_extended(frozen, tmp_path):
    """If this fails because a writer has changed, raise `WRITER_VERSION`."""
    expected = json.loads(frozen.with_suffix(".requests.json").read_text())
    for place, context, prompts in past(frozen, tmp_path):
        context.user("Hm?")
        upgraded = context.prompt(TOOLS).fold_reason == "turnfold was upgraded"
        assert {prompt.written_anew for prompt in prompts} == {upgraded}
        assert upgraded or list(map(requests, prompts)) == expected[place]
        assert not context.prompt(TOOLS).written_anew


@stores
def test_past_prompts_and_the_next_are_valid_everywhere(frozen, tmp_path):
    for _, context, prompts in past(frozen, tmp_path):
        context.user("Carry on.")
        for prompt in (*prompts, context.prompt()):
            check_openai(prompt.to_openai())
            check_responses(prompt.to_responses())
            check_anthropic(prompt.to_anthropic())
