"""The pages of one conversation: its calls, its state, its timeline, and any one message."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field
from starlette.responses import Response

from turnfold.conversation.context import Context, engine_of, log_of
from turnfold.conversation.conversation import Conversation
from turnfold.errors import NotFound
from turnfold.server.prism.addresses import segment
from turnfold.server.prism.calls import Call, calls_of, number_after
from turnfold.server.prism.chart import charts
from turnfold.server.prism.paging import sliced
from turnfold.server.prism.phrases import LONGEST_PHRASE, pattern_of, sighting
from turnfold.server.prism.prompts import Filter, Inspection
from turnfold.server.prism.rendering import PageRoute, render, unchanged, version_of
from turnfold.server.prism.state import actions_of, values_of, workspace_of
from turnfold.server.prism.timeline import Timeline
from turnfold.server.prism.totals import LoopState, totals_by_context
from turnfold.state.history import size_of

routes = APIRouter(route_class=PageRoute)

_Seq = Annotated[int | None, Field(ge=0, lt=2**63)]
_RANGE = re.compile(r"(\d{1,9})-(\d{1,9})")


class Wanted(BaseModel):
    """The query. Names may hold slashes, so nothing but the name is in the path."""

    name: str = ""
    view: Literal["calls", "state", "timeline", "message"] = "calls"
    context: str = "main"
    call: int | None = None
    q: str = Field("", max_length=LONGEST_PHRASE)
    fate: Filter | None = None
    subtask: str | None = None
    key: str | None = None
    only: str | None = None
    before: _Seq = None
    after: _Seq = None
    ref: str = ""
    lines: str = ""
    # A page number for each list that can be long.
    page: int = 1
    stays: int = 1
    tasks: int = 1
    actions: int = 1
    past: int = 1
    entries: int = 1


@routes.get("/conversations/{path:path}")
def conversation_page(request: Request, path: str, wanted: Annotated[Wanted, Query()]) -> Response:
    conversation: Conversation = request.app.state.opened.existing(path or wanted.name)
    log = log_of(conversation)
    if wanted.view == "calls" and wanted.q.strip():
        sighting(log, wanted.context, wanted.q)  # the long part, before the log is held still
    with log.reading():
        version = version_of(log.id, log.head)
        if reply := unchanged(request, version):
            return reply
        contexts = totals_by_context(conversation)
        for name in (wanted.context, wanted.only):
            if name is not None and name not in contexts:
                raise NotFound(f"There is no context named {name!r} in '{conversation.name}'.")
        return render(
            request,
            wanted.view,
            version=version,
            name=conversation.name,
            api=f"/api/conversations/{segment(conversation.name)}",
            project=engine_of(conversation).settings.project,
            view=wanted.view,
            context=wanted.context,
            contexts=contexts,
            totals=contexts[wanted.context],
            **_VIEWS[wanted.view](conversation, wanted),
        )


def _calls(conversation: Conversation, wanted: Wanted) -> dict[str, Any]:
    log, context = log_of(conversation), conversation.contexts.get_context(wanted.context)
    calls = calls_of(log, wanted.context)
    if not calls and wanted.call is None:
        return {}
    number = len(calls) if wanted.call is None else wanted.call
    seen = sighting(log, wanted.context, wanted.q) if wanted.q.strip() else None
    inspection = Inspection(context, number, seen.pattern if seen else None)
    detail, overview = charts(calls, number)
    return {
        "call": calls[number - 1],
        "detail": detail,
        "overview": overview,
        "loop_state": LoopState.of([context]),
        "loops": _loops(context, calls),
        "inspection": inspection,
        "history": inspection.history(wanted.fate, wanted.page),
        "seen": seen,
        "stays": sliced(seen.stays if seen else [], wanted.stays),
    }


def _state(conversation: Conversation, wanted: Wanted) -> dict[str, Any]:
    context = conversation.contexts.get_context(wanted.context)
    plan = context.plan.to_dict()
    return {
        "plan": plan,
        "tasks": sliced(plan["goal"]["tasks"] if plan["goal"] else [], wanted.tasks),
        "actions": actions_of(context, wanted.subtask, wanted.actions),
        "summary": context.loops.get_loop_summary(),
        "loops": _loops(context, calls_of(log_of(conversation), wanted.context)),
        "values": values_of(conversation, wanted.page, wanted.key, wanted.past),
        "entries": workspace_of(conversation, wanted.entries),
        "workspace_text": conversation.workspace.generate_system_context(),
        "pins": conversation.pins,
    }


def _loops(context: Context, calls: list[Call]) -> list[dict[str, Any]]:
    loops = context.loops.get_loop_summary()["loops"]
    return [loop | {"call": number_after(calls, loop["seq"])} for loop in loops]


def _timeline(conversation: Conversation, wanted: Wanted) -> dict[str, Any]:
    return {
        "timeline": Timeline(log_of(conversation), wanted.only, wanted.before, wanted.after),
        "temporary": conversation.contexts.get_temp_contexts(),
    }


def _message(conversation: Conversation, wanted: Wanted) -> dict[str, Any]:
    log = log_of(conversation)
    seq = log.seq_of(wanted.ref)
    if not seq or not (record := log.get(seq)).message:
        raise NotFound(f"No message of '{conversation.name}' has the ref {wanted.ref[:60]!r}.")
    return {
        "message": record.message,
        "tokens": size_of(record),
        "lines": [(int(first), int(last)) for first, last in _RANGE.findall(wanted.lines)],
        "pattern": pattern_of(wanted.q) if wanted.q.strip() else None,
    }


_VIEWS: dict[str, Callable[[Conversation, Wanted], dict[str, Any]]] = {
    "calls": _calls,
    "state": _state,
    "timeline": _timeline,
    "message": _message,
}
