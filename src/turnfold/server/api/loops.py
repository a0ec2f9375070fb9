"""A context's loops, and the calls that they block."""

from typing import Any, Literal

from msgspec.structs import asdict

from turnfold.errors import NotFound
from turnfold.server.api.endpoints import Body, Reply, Routes
from turnfold.server.api.parameters import (
    Segment,
    TheContext,
    TheConversation,
)

route = Routes("/api/conversations/{name}/loops", "loops")


class Verdict(Reply):
    level: Literal["ok", "warn", "block"]
    kind: str
    reason: str


class Loop(Reply):
    kind: str
    level: str
    description: str
    actions: list[str]
    count: int
    wasted: int
    refused: int
    ref: str


class BlockedAction(Reply):
    id: str
    name: str
    action: str
    kind: str
    description: str
    ref: str


class Loops(Reply):
    """`verdict` is the judgement after the latest message. `loops` has only the newest."""

    verdict: Verdict
    loops: list[Loop]
    blocked_actions: list[BlockedAction]
    loop_counts: dict[str, int]
    total_loops: int
    wasted_calls: int


class Thresholds(Body):
    """For every tool, or only for `tool`. What is left out or null keeps its value."""

    tool: str | None = None
    repeats: int | None = None
    rounds: int | None = None
    poll: bool | None = None
    poll_repeats: int | None = None
    ceiling: int | None = None
    strict: bool | None = None
    read_only: bool | None = None
    errors: int | None = None
    revisits: int | None = None
    failures: int | None = None


class Lifted(Reply):
    lifted: int


@route("GET")
def get_loops(context: TheContext) -> Loops:
    """Get the verdict, the loops seen and the blocks in force"""
    return Loops.of(context.loops.get_loop_summary(), verdict=context.loops.verdict)


@route("PATCH")
def configure_loops(conversation: TheConversation, *, body: Thresholds) -> None:
    """Set thresholds"""
    given = {field: value for field, value in asdict(body).items() if value is not None}
    conversation.loops.configure(**given)


@route("POST", "/check")
def check_call(context: TheContext, *, name: str, arguments: Any = None) -> Verdict:
    """Ask whether a call may run, recording nothing"""
    return Verdict.of(context.loops.check(name, arguments))


@route("POST", "/actions")
def record_action(
    context: TheContext, *, name: str, arguments: Any = None, result: Any = "", error: str = ""
) -> Verdict:
    """Record a call and its result, for callers who keep no messages"""
    context.loops.record_action(name, arguments, result, error)
    return Verdict.of(context.loops.verdict)


@route("DELETE", "/blocks")
def lift_blocks(context: TheContext) -> Lifted:
    """Lift every block"""
    return Lifted(context.loops.unblock())


@route("DELETE", "/blocks/{block}")
def lift_block(context: TheContext, block: Segment) -> Lifted:
    """Lift one block by its id, or those of one tool by its name"""
    if not (lifted := context.loops.unblock(block)):
        raise NotFound(f"Nothing is blocked under {block!r:.80}. It may have lifted already.")
    return Lifted(lifted)
