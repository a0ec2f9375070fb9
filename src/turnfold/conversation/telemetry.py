"""An OpenTelemetry span for each prompt: its sizes, and none of its content."""

import sys
from collections.abc import Callable

from turnfold.conversation.prompt import Prompt, event_of

_SHARES = ("fixed", "brief", "digest", "steps")


def traced(build: Callable[[], Prompt], conversation: str, context: str) -> Prompt:
    # Whoever has configured an SDK has imported this, so turnfold never has to.
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not hasattr(trace, "get_tracer"):
        return build()
    with trace.get_tracer("turnfold").start_as_current_span(
        "turnfold.prompt",
        attributes={"gen_ai.conversation.id": conversation, "turnfold.context": context},
        # An error's message may quote content.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            prompt = build()
        except Exception as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR)
            raise
        if span.is_recording():
            span.set_attributes(_sizes(prompt))
        return prompt


def _sizes(prompt: Prompt) -> dict[str, int | bool]:
    built = event_of(prompt)
    sizes = {
        "number": built.number,
        "tokens": built.tokens,
        "budget": built.budget,
        "full_tokens": built.full,
        "cached_tokens": built.cached,
        "folded": bool(built.reason),
        **{f"{share}_tokens": size for share, size in zip(_SHARES, built.sizes, strict=True)},
    }
    return {f"turnfold.prompt.{name}": size for name, size in sizes.items()}
