import pytest

import turnfold


@pytest.fixture
def explained(store):
    conversation = turnfold.open("long", store=store, system="Be brief.", budget=1_500)
    conversation.user("Read every file.")
    for step in range(40):
        conversation.assistant(tool_calls=[{"name": "read", "arguments": {"path": f"{step}.py"}}])
        conversation.tool(f"def function_{step}(): pass\n" * 12)
        prompt = conversation.prompt()
        if step > 20 and not prompt.fold_reason:
            break
    refs = [message.ref for message in conversation.messages]
    conversation.user("This came after the prompt.")
    return prompt.explain().messages, refs


def test_any_slice_of_the_outcomes_matches_the_history_of_the_time(explained):
    outcomes, refs = explained
    assert len(outcomes) == len(refs)
    for start in range(len(refs)):
        for size in (1, 3, len(refs)):
            assert [o.ref for o in outcomes[start : start + size]] == refs[start : start + size]


def test_the_surviving_outcomes_are_all_that_are_not_folded(explained):
    outcomes, _ = explained
    assert outcomes.surviving() == [o for o in outcomes if o.fate != "folded"]
    assert 0 < len(outcomes.surviving()) < len(outcomes)
