import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import turnfold


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    # `set_tracer_provider` works once in a process, and cannot be undone.
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans


def test_a_prompt_emits_a_span_with_its_sizes_and_no_content(spans):
    conversation = turnfold.open("c", system="Secret rules.", budget=1_000)
    for n in range(9):
        conversation.user(f"secret {n} " * 100)
    prompt = conversation.prompt([{"name": "secret_tool"}])
    (span,) = spans()
    sizes = {key.removeprefix("turnfold.prompt."): value for key, value in span.attributes.items()}
    assert (span.name, sizes["tokens"], sizes["budget"]) == (
        "turnfold.prompt",
        prompt.tokens,
        1_000,
    )
    assert sizes["folded"] and sizes["full_tokens"] == prompt.full_tokens
    assert "secret" not in span.to_json().lower()


def test_a_failure_is_told_by_its_type_alone(spans):
    with pytest.raises(turnfold.BudgetTooSmall):
        turnfold.open("c", system="rule " * 500, budget=100).prompt()
    (span,) = spans()
    assert span.attributes["error.type"] == "BudgetTooSmall"
    assert not span.status.is_ok and not span.status.description and not span.events


def test_opentelemetry_is_not_imported_for_those_who_do_not_use_it(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("opentelemetry")]:
        monkeypatch.delitem(sys.modules, name)
    conversation = turnfold.open("c")
    conversation.user("Hi.")
    assert conversation.prompt().number == 1
    assert "opentelemetry" not in sys.modules
