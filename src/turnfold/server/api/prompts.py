"""Building prompts, looking back at them, and answering the calls that come of them."""

from datetime import datetime
from types import SimpleNamespace
from typing import Annotated, Any, Literal

from fastapi import Path

from turnfold import messages
from turnfold.conversation import prompt as library
from turnfold.conversation.conversation import existing_context
from turnfold.conversation.explanation import Block, Fate
from turnfold.conversation.inspection import Inspection
from turnfold.conversation.port import Port
from turnfold.events.log import as_datetime
from turnfold.messages import Format, Json
from turnfold.server.api.conversations import Message
from turnfold.server.api.endpoints import Reply, Routes
from turnfold.server.api.parameters import (
    ContextName,
    Page,
    Paging,
    Segment,
    TheContext,
    TheConversation,
)
from turnfold.server.monitor import note

route = Routes("/api/conversations/{name}", "prompts")

Cache = Literal["5m", "1h", "none"]
Number = Annotated[int, Path(description="From 1.")]


class Sizes(Reply):
    number: int
    tokens: int
    budget: int
    full_tokens: int
    fold_reason: str | None


class Prompt(Sizes):
    """`request` is the body for the provider, but for the model and other options."""

    request: Json


class ListedPrompt(Sizes):
    timestamp: datetime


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


@route("POST", "/prompts")
def build_prompt(
    context: TheContext,
    *,
    format: Format = "openai",
    tools: list[Json] | None = None,
    focus: bool = False,
    fold: bool = False,
    cache: Cache = "5m",
) -> Prompt:
    """Build the next prompt

    With nothing new, the same prompt comes back, so this is safe to retry. `tools` may be in any
    provider's shape. `cache` is for Anthropic's cache markers.
    """
    prompt = context.prompt(tools, focus=focus, fold=fold)
    note(tokens=prompt.tokens, folded=bool(prompt.fold_reason))
    return _written(prompt, format, cache)


@route("GET", "/prompts")
def list_prompts(
    conversation: TheConversation, paging: Paging, context: ContextName = "main"
) -> Page[ListedPrompt]:
    """List the prompts built so far, oldest first"""
    existing_context(conversation, context)
    return paging.page(
        ListedPrompt(c.number, c.tokens, c.budget, c.full, c.reason or None, as_datetime(c.time))
        for c in Inspection(conversation).some_calls(context, paging.offset, paging.size)
    )


@route("GET", "/prompts/{number}")
def get_prompt(
    context: TheContext, number: Number, format: Format = "openai", cache: Cache = "5m"
) -> Prompt:
    """Get a past prompt, exactly as it was built"""
    return _written(context.prompt_at(number), format, cache)


@route("GET", "/prompts/{number}/explanation")
def explain_prompt(context: TheContext, number: Number, paging: Paging) -> Explanation:
    """Explain what a prompt held, and what became of each message"""
    why = context.prompt_at(number).explain()
    outcomes = paging.page(why.messages[paging.slice])
    return Explanation.of(why, messages=outcomes.items, next_offset=outcomes.next_offset)


@route("POST", "/overflow")
def report_overflow(
    conversation: TheConversation, context: TheContext, *, error: Any, status: int | None = None
) -> Overflow:
    """Report a provider's error body or message, and its HTTP status

    If it says that the prompt was too long, the next one is made to fit.
    """
    overflowed = context.overflowed(SimpleNamespace(body=error, status_code=status))
    return Overflow(overflowed, conversation.budget)


@route("GET", "/tools")
def get_tools(conversation: TheConversation, plan: bool = False, notes: bool = False) -> Tools:
    """Get the schemas of the tools that turnfold answers itself"""
    return Tools(conversation.tools(plan, notes))


@route("POST", "/calls/{callId}/dispatch")
def dispatch_call(
    context: TheContext, call: Annotated[Segment, Path(alias="callId")]
) -> Dispatched:
    """Guard a tool call, and answer it if it is one of turnfold's own

    A call is handed out to run only once. Asked again before its result has been appended, this
    records "outcome unknown".
    """
    begun = Port(context).start(call)
    if isinstance(begun, messages.Message):
        return Dispatched(Message.of(begun), None)
    return Dispatched(None, Run.of(begun))


def _written(prompt: library.Prompt, format: Format, cache: Cache) -> Prompt:
    return Prompt.of(
        prompt, request=prompt.request(format, cache=None if cache == "none" else cache)
    )
