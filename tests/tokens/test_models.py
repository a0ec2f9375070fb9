import subprocess
import sys

import pytest

from turnfold.tokens.models import Cache, cache_of, prices_of, window_of


@pytest.mark.parametrize(
    "name",
    [
        "claude-sonnet-4-5",
        "claude-sonnet-4-5-20250929",
        "anthropic/claude-sonnet-4.5",
        "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
        "claude-sonnet-4-5@20250929",
    ],
)
def test_a_model_is_known_under_the_names_that_gateways_give_it(name):
    assert window_of(name) == 200_000
    assert prices_of(name).input == pytest.approx(3e-6)
    assert cache_of(name) == Cache(read=0.1, write=1.25, ttl=300)


@pytest.mark.parametrize("name", ["", "my-model", "deepseek-r1:7b", "Qwen/Qwen3-8B", "gpt-oss:20b"])
def test_an_unknown_or_local_model_has_no_figures(name):
    assert (window_of(name), prices_of(name), cache_of(name)) == (None, None, None)


def test_the_window_is_what_may_be_input():
    assert window_of("gpt-5") == 272_000
    assert window_of("gpt-4o") == 128_000
    assert window_of("models/gemini-2.5-pro") >= 1_000_000


def test_a_model_newer_than_the_table_has_its_familys_window_and_no_price():
    names = ("claude-ode-9", "gemini-9.5-pro", "gpt-9-vega", "gpt-9-chat")
    assert list(map(window_of, names)) == [200_000, 1_048_576, 272_000, None]
    assert not any(map(prices_of, names))
    assert cache_of("claude-ode-9", long=True) == Cache(0.1, 2, 3_600)


def test_a_long_prompt_pays_its_tier():
    assert prices_of("claude-sonnet-4-5", size=200_000).input == pytest.approx(3e-6)
    assert prices_of("claude-sonnet-4-5", size=200_001).input == pytest.approx(6e-6)


def test_the_terms_of_a_cache_follow_the_model_and_the_lifetime():
    assert cache_of("claude-opus-5-5", long=True) == Cache(0.05, 2, 3_600)
    assert cache_of("gpt-5") == Cache(0.1, 1, 600)
    assert cache_of("gpt-5.6-sol") == Cache(0.1, 1.25, 1_800)
    assert cache_of("gpt-5.6-sol", long=True) == Cache(0.1, 2.5, 43_200)
    assert cache_of("gpt-5-pro").read == 1


def test_the_table_is_not_loaded_until_a_model_is_named():
    code = "from turnfold.tokens.models import *; import sys; window_of(''); print(*sys.modules)"
    assert "genai_prices" not in subprocess.check_output([sys.executable, "-c", code], text=True)
