"""Loop detection."""

from typing import Annotated, Any, Literal

from fastapi import Path
from msgspec import convert
from msgspec.structs import asdict

from turnfold.errors import NotFound
from turnfold.server.api.routing import Body, Done, Reply, Routes, Segment
from turnfold.server.api.scope import CONVERSATION, ContextName, Name, context_of
from turnfold.server.opened import Opened

route = Routes(CONVERSATION + "/loops", "loops")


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


class Intent(Body):
    name: str
    arguments: Any = None


class Action(Intent):
    result: Any = ""
    error: str = ""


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
def get_loops(opened: Opened, name: Name, context: ContextName = "main") -> Loops:
    """Get the verdict, the loops seen and the blocks in force"""
    loops = context_of(opened, name, context).loops
    verdict, summary = loops.verdict, loops.get_loop_summary()
    return Loops.picked(
        summary,
        verdict=_verdict(verdict),
        loops=list(map(Loop.picked, summary["loops"])),
        blocked_actions=list(map(BlockedAction.picked, summary["blocked_actions"])),
    )


@route("PATCH")
def configure_loops(opened: Opened, name: Name, body: Thresholds) -> Done:
    """Set thresholds"""
    given = {field: value for field, value in asdict(body).items() if value is not None}
    opened.existing(name).loops.configure(**given)
    return Done()


@route("POST", "/check")
def check_call(opened: Opened, name: Name, body: Intent, context: ContextName = "main") -> Verdict:
    """Ask whether a call may run, recording nothing"""
    return _verdict(context_of(opened, name, context).loops.check(body.name, body.arguments))


@route("POST", "/actions")
def record_action(
    opened: Opened, name: Name, body: Action, context: ContextName = "main"
) -> Verdict:
    """Record a call and its result, for callers who keep no messages"""
    loops = context_of(opened, name, context).loops
    loops.record_action(body.name, body.arguments, body.result, body.error)
    return _verdict(loops.verdict)


@route("DELETE", "/blocks")
def lift_blocks(opened: Opened, name: Name, context: ContextName = "main") -> Lifted:
    """Lift every block"""
    return Lifted(context_of(opened, name, context).loops.unblock())


@route("DELETE", "/blocks/{block}")
def lift_block(
    opened: Opened,
    name: Name,
    block: Annotated[Segment, Path(description="A block's id, or a tool's name.")],
    context: ContextName = "main",
) -> Lifted:
    """Lift one block, or those of one tool"""
    lifted = context_of(opened, name, context).loops.unblock(block)
    if not lifted:
        raise NotFound(f"Nothing is blocked under {block!r:.80}. It may have lifted already.")
    return Lifted(lifted)


def _verdict(verdict: object) -> Verdict:
    return convert(verdict, Verdict, from_attributes=True)
