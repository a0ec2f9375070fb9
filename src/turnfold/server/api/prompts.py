"""Building prompts, looking back at them, and answering the calls that come of them."""

from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import Path
from msgspec import convert

from turnfold import messages
from turnfold.conversation import prompt as library
from turnfold.conversation.explanation import Fate
from turnfold.conversation.inspection import Inspection
from turnfold.conversation.port import Port
from turnfold.events.log import as_datetime
from turnfold.messages import Format, Json
from turnfold.server.api.routing import (
    PAGE,
    Body,
    Limit,
    Offset,
    Page,
    Reply,
    Routes,
    Segment,
    page,
)
from turnfold.server.api.scope import CONVERSATION, ContextName, Name, context_of
from turnfold.server.api.shapes import Message
from turnfold.server.monitor import note
from turnfold.server.opened import Opened

route = Routes(CONVERSATION, "prompts")

Cache = Literal["5m", "1h", "none"]
Number = Annotated[int, Path(description="From 1.")]


class NextPrompt(Body):
    """`tools` may be in any provider's shape. `cache` is for Anthropic's cache markers."""

    format: Format = "openai"
    tools: list[Json] | None = None
    focus: bool = False
    fold: bool = False
    cache: Cache = "5m"


class Prompt(Reply):
    """`request` is the body for the provider, but for the model and other options."""

    number: int
    tokens: int
    budget: int
    full_tokens: int
    fold_reason: str | None
    request: Json


class ListedPrompt(Reply):
    number: int
    timestamp: datetime
    tokens: int
    budget: int
    full_tokens: int
    fold_reason: str | None


class Block(Reply):
    """One item of the prompt as the model read it. `ref` is empty for turnfold's own text."""

    kind: str
    role: str
    text: str
    tokens: int
    ref: str
    cached: bool
    note: str


class Outcome(Reply):
    """What became of one message of the history."""

    ref: str
    role: str
    fate: Fate
    reason: str
    tokens: int
    opening: str


class Explanation(Reply):
    """`offset` and `limit` page through `messages`."""

    number: int
    tokens: int
    budget: int
    cached_tokens: int
    tools_tokens: int
    fold_reason: str | None
    figures: dict[str, int]
    blocks: list[Block]
    messages: list[Outcome]
    next_offset: int | None


class Refusal(Body):
    """The provider's error body or message, and its HTTP status."""

    error: Any
    status: int | None = None


class Overflow(Reply):
    overflowed: bool
    budget: int


class Tools(Reply):
    tools: list[Json]


class Run(Reply):
    name: str
    arguments: Json


class Dispatched(Reply):
    """Either the recorded `result`, or what the caller must `run`, and append the result of."""

    result: Message | None
    run: Run | None


class _ProviderError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.error)
        self.status_code = refusal.status


@route("POST", "/prompts")
def build_prompt(
    opened: Opened, name: Name, body: NextPrompt, context: ContextName = "main"
) -> Prompt:
    """Build the next prompt

    With nothing new, the same prompt comes back, so this is safe to retry.
    """
    prompt = context_of(opened, name, context).prompt(body.tools, focus=body.focus, fold=body.fold)
    note(tokens=prompt.tokens, folded=bool(prompt.fold_reason))
    return _written(prompt, body.format, body.cache)


@route("GET", "/prompts")
def list_prompts(
    opened: Opened,
    name: Name,
    context: ContextName = "main",
    offset: Offset = 0,
    limit: Limit = PAGE,
) -> Page[ListedPrompt]:
    """List the prompts built so far, oldest first"""
    context_of(opened, name, context)
    listed = [
        ListedPrompt(c.number, as_datetime(c.time), c.tokens, c.budget, c.full, c.reason or None)
        for c in Inspection(opened.existing(name)).some_calls(context, offset, limit + 1)
    ]
    return page(listed, offset, limit)


@route("GET", "/prompts/{number}")
def get_prompt(
    opened: Opened,
    name: Name,
    number: Number,
    context: ContextName = "main",
    format: Format = "openai",
    cache: Cache = "5m",
) -> Prompt:
    """Get a past prompt, exactly as it was built"""
    return _written(context_of(opened, name, context).prompt_at(number), format, cache)


@route("GET", "/prompts/{number}/explanation")
def explain_prompt(
    opened: Opened,
    name: Name,
    number: Number,
    context: ContextName = "main",
    offset: Offset = 0,
    limit: Limit = PAGE,
) -> Explanation:
    """Explain what a prompt held, and what became of each message"""
    why = context_of(opened, name, context).prompt_at(number).explain()
    outcomes = page(why.messages[offset : offset + limit + 1], offset, limit)
    return Explanation(
        why.number,
        why.tokens,
        why.budget,
        why.cached_tokens,
        why.tools_tokens,
        why.fold_reason,
        why.figures,
        convert(why.blocks, list[Block], from_attributes=True),
        convert(outcomes.items, list[Outcome], from_attributes=True),
        outcomes.next_offset,
    )


@route("POST", "/overflow")
def report_overflow(
    opened: Opened, name: Name, body: Refusal, context: ContextName = "main"
) -> Overflow:
    """Report a provider's error

    If it says that the prompt was too long, the next one is made to fit.
    """
    overflowed = context_of(opened, name, context).overflowed(_ProviderError(body))
    return Overflow(overflowed, opened.existing(name).budget)


@route("GET", "/tools")
def get_tools(opened: Opened, name: Name, plan: bool = False, notes: bool = False) -> Tools:
    """Get the schemas of the tools that turnfold answers itself"""
    return Tools(opened.existing(name).tools(plan, notes))


@route("POST", "/calls/{callId}/dispatch")
def dispatch_call(
    opened: Opened,
    name: Name,
    call: Annotated[Segment, Path(alias="callId")],
    context: ContextName = "main",
) -> Dispatched:
    """Guard a tool call, and answer it if it is one of turnfold's own

    A call is handed out to run only once. Asked again before its result has been appended, this
    records "outcome unknown".
    """
    begun = Port(context_of(opened, name, context)).start(call)
    if isinstance(begun, messages.Message):
        return Dispatched(Message.of(begun), None)
    return Dispatched(None, Run(begun.name, begun.arguments))


def _written(prompt: library.Prompt, format: Format, cache: Cache) -> Prompt:
    request = prompt.request(format, cache=None if cache == "none" else cache)
    sizes = prompt.tokens, prompt.budget, prompt.full_tokens
    return Prompt(prompt.number, *sizes, prompt.fold_reason, request)
