"""The framework decides what the history is, and turnfold only what fits.

The model is scripted. The frameworks, their clients and the sockets are real.
"""

import inspect

import pytest

from tests.integrations.differential import (
    langchain_scenarios,
    openai_agents_scenarios,
    pydantic_ai_scenarios,
)
from tests.support.differential import assert_changes_nothing, code_returns

FRAMEWORKS = [langchain_scenarios, openai_agents_scenarios, pydantic_ai_scenarios]
SCENARIOS = [
    scenario
    for module in FRAMEWORKS
    for name, scenario in inspect.getmembers(module, inspect.iscoroutinefunction)
    if list(inspect.signature(scenario).parameters) == ["stage"] and not name.startswith("_")
]
CONTROLS = [module.nothing_removed for module in FRAMEWORKS]
REMOVALS = [s for s in SCENARIOS if "QUESTION" in inspect.getsource(s) and s not in CONTROLS]
FOLDING, AMPLE = 2_000, 50_000


def label(value):
    if callable(value):
        return f"{value.__module__.split('.')[-1].removesuffix('_scenarios')}-{value.__name__}"
    return None


@pytest.mark.parametrize("scenario", SCENARIOS, ids=label)
def test_under_the_budget_nothing_changes(scenario):
    assert_changes_nothing(scenario)


@pytest.mark.parametrize("budget", [FOLDING, AMPLE])
@pytest.mark.parametrize("scenario", REMOVALS, ids=label)
def test_what_the_framework_removed_never_returns(scenario, budget):
    assert not code_returns(scenario, budget)


@pytest.mark.parametrize("scenario", CONTROLS, ids=label)
def test_what_was_only_folded_does_return(scenario):
    assert code_returns(scenario, FOLDING)
