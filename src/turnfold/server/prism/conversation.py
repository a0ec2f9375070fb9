"""The pages of one conversation: its calls, its state, its timeline, and any one message."""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field
from starlette.responses import Response

from turnfold.conversation.context import Context
from turnfold.conversation.conversation import Conversation
from turnfold.conversation.inspection import Call, Inspection
from turnfold.errors import NotFound
from turnfold.formats.registry import PROVIDERS, provider
from turnfold.messages import Format, Json
from turnfold.server.api.parameters import name_in
from turnfold.server.opened import Store
from turnfold.server.prism.call import CallLayout, Filter, left_out_of, sent_of
from turnfold.server.prism.chart import charts
from turnfold.server.prism.highlights import LONGEST_PHRASE, Phrase
from turnfold.server.prism.renderer import PAGE, page_of, render, segment, sliced, version_or_304
from turnfold.server.replies import JsonReply

routes = APIRouter()

_Seq = Annotated[int | None, Field(ge=0, lt=2**63)]
_TIMELINE_STRETCH = 100
_SHORT_HISTORY = 8
_BILLED_UNASKED = 1_000
"""Adding up the usage reads the whole log, so beyond this many calls it is done on request."""
_WORKSPACE_KINDS = {
    "files": "file",
    "artifacts": "artifact",
    "analyses": "analysis",
    "databases": "database",
    "apis": "API",
    "models": "model",
}
_TITLES = ("name", "service", "model_type", "summary", "type", "endpoint", "connection")


class Wanted(BaseModel):
    """The query. Names may hold slashes, so nothing but the name is in the path."""

    view: Literal["calls", "state", "timeline", "message", "request"] = "calls"
    context: str = "main"
    call: int | None = None
    near: int | None = None
    """As `call`, for one that may not have been made yet."""
    q: str = Field("", max_length=LONGEST_PHRASE)
    fate: Filter | None = None
    format: Format | None = None
    subtask: str | None = None
    key: str | None = None
    only: str | None = None
    before: _Seq = None
    after: _Seq = None
    ref: str = ""
    usage: bool = False
    # A page number for each list that can be long.
    page: int = 1
    stays: int = 1
    tasks: int | None = None
    actions: int = 1
    past: int = 1
    entries: int = 1


@routes.get("/conversations/{path:path}")
def conversation_page(
    request: Request, store: Store, path: str, wanted: Annotated[Wanted, Query()]
) -> Response:
    conversation = store.existing(name_in(path))
    inspection = Inspection(conversation)
    version = version_or_304(request, inspection.version)
    contexts = inspection.totals()
    for name in (wanted.context, wanted.only):
        if name is not None and name not in contexts:
            raise NotFound(f"There is no context named {name!r} in '{conversation.name}'.")
    context = conversation.contexts.get_context(wanted.context)
    if wanted.view == "request":
        return JsonReply(_request(context, wanted))
    return render(
        request,
        wanted.view,
        version=version,
        name=conversation.name,
        api=f"/api/conversations/{segment(conversation.name)}",
        project=conversation.project,
        user=conversation.user_id,
        origin=conversation.origin,
        view=wanted.view,
        context=wanted.context,
        contexts=contexts,
        totals=contexts[wanted.context],
        phrase=Phrase.of(wanted.q),
        held=request.headers.get("x-held", "").split(),
        **_VIEWS[wanted.view](inspection, context, wanted),
    )


def _calls(inspection: Inspection, context: Context, wanted: Wanted) -> dict[str, Any]:
    calls, phrase = inspection.calls(wanted.context), Phrase.of(wanted.q)
    if not calls and wanted.call is None:
        return {"call": None}
    number = min(wanted.near or len(calls), len(calls)) if wanted.call is None else wanted.call
    layout = CallLayout(inspection, wanted.context, number, phrase)
    calls = calls if number <= len(calls) else inspection.calls(wanted.context)
    seen = inspection.sighting(wanted.context, phrase) if phrase else None
    detail, overview = charts(calls, number)
    return {
        "call": calls[number - 1],
        "before": calls[number - 2] if number > 1 else None,
        "count": len(calls),
        "detail": detail,
        "overview": overview,
        "loop_state": loop_state(inspection.conversation, wanted.context),
        "loops": _loops(context, calls),
        "bill": inspection.bill() if wanted.usage or len(calls) <= _BILLED_UNASKED else None,
        "layout": layout,
        "history": layout.history(wanted.fate, wanted.page),
        "seen": seen,
        "stays": sliced(seen.stays if seen else [], wanted.stays),
        "providers": sorted(PROVIDERS.values(), key=lambda each: each.title),
    }


def _request(context: Context, wanted: Wanted) -> Json:
    """What the copy button copies. It is text, since a browser would rewrite numbers and keys."""
    prompt = context.prompt_at(context.prompt_count if wanted.call is None else wanted.call)
    request = prompt.request(provider(wanted.format).name)
    text = json.dumps(request, indent=2, ensure_ascii=False)
    return {"text": text, "leftOut": left_out_of(request, prompt), "anew": prompt.written_anew}


def _message(inspection: Inspection, context: Context, wanted: Wanted) -> dict[str, Any]:
    moment, sent = inspection.message(wanted.ref), None
    if wanted.call is not None:
        prompt = context.prompt_at(wanted.call)
        sent = sent_of(prompt, wanted.ref, moment.seq, moment.message.text)
    return {"moment": moment, "message": moment.message, "sent": sent}


def _timeline(inspection: Inspection, _: Context, wanted: Wanted) -> dict[str, Any]:
    only, before = wanted.only, wanted.before or None
    moments = inspection.timeline(_TIMELINE_STRETCH, only, after=wanted.after, before=before)
    return {
        "moments": moments,
        "has_earlier": moments and inspection.timeline(1, only, after=None, before=moments[0].seq),
        "has_later": moments and inspection.timeline(1, only, after=moments[-1].seq),
        "temporary": inspection.conversation.contexts.get_temp_contexts(),
    }


def _state(inspection: Inspection, context: Context, wanted: Wanted) -> dict[str, Any]:
    conversation, plan = inspection.conversation, context.plan.to_dict()
    tasks = plan["goal"]["tasks"] if plan["goal"] else []
    subtasks = [(n, subtask) for n, task in enumerate(tasks) for subtask in task["subtasks"]]
    active = next((n for n, subtask in subtasks if subtask["id"] == plan["active"]), 0)
    blocked = [subtask for _, subtask in subtasks if subtask["status"] == "blocked"]
    contexts, keys = conversation.contexts, inspection.value_keys()

    def values(start: int, stop: int) -> list[Json]:
        return [_value(inspection, key, wanted) for key in keys[start:stop]]

    return {
        "plan": plan,
        "tasks": sliced(tasks, wanted.tasks or active // PAGE + 1),
        "replans": inspection.replans() if any(task["replans"] for task in tasks) else {},
        "actions": sliced(_actions(context, wanted.subtask), wanted.actions),
        "blocked_subtasks": [(inspection.last_context_of(each["id"]), each) for each in blocked],
        "blocked_calls": [
            (name, block)
            for name in contexts.get_context_names()
            for block in contexts.get_context(name).loops.get_loop_summary()["blocked_actions"]
        ],
        "summary": context.loops.get_loop_summary(),
        "loops": _loops(context, inspection.calls(wanted.context)),
        "values": page_of(len(keys), wanted.page, values),
        "entries": sliced(list(_workspace(conversation.workspace.to_dict())), wanted.entries),
        "workspace_text": conversation.workspace.generate_system_context(),
        "pins": conversation.pins,
    }


def loop_state(conversation: Conversation, *also: str) -> Json:
    """The worst of the lasting contexts as things stand, and how many loops they have ever had."""
    contexts, levels, total = conversation.contexts, set(), 0
    lasting = set(contexts.get_context_names()).difference(contexts.get_temp_contexts())
    for context in map(contexts.get_context, lasting.union(also)):
        summary = context.loops.get_loop_summary()
        levels.add("block" if summary["blocked_actions"] else context.loops.verdict.level)
        total += summary["total_loops"]
    return {"level": next((x for x in ("block", "warn") if x in levels), "ok"), "total": total}


def _loops(context: Context, calls: list[Call]) -> list[Json]:
    """Each with the first call that was made after it, or the last call if none was."""

    def call_after(seq: int) -> int:
        return min(bisect_left(calls, seq, key=lambda call: call.seq) + 1, len(calls))

    loops = context.loops.get_loop_summary()["loops"]
    return [loop | {"call": call_after(loop["seq"])} for loop in loops]


def _actions(context: Context, subtask_id: str | None) -> list[Any]:
    """The actions of one subtask, newest first."""
    goal = context.plan.goal if subtask_id else None
    subtasks = (subtask for task in (goal.tasks if goal else ()) for subtask in task.subtasks)
    return next((list(each.actions)[::-1] for each in subtasks if each.id == subtask_id), [])


def _value(inspection: Inspection, key: str, wanted: Wanted) -> Json:
    """A long history is read only when it is asked for."""
    now, length = inspection.latest_value(key)
    history = None
    if key == wanted.key or length <= _SHORT_HISTORY:
        history = sliced(inspection.conversation.values.get_timed_history(key)[::-1], wanted.past)
    return {"key": key, "now": now, "history": history}


def _workspace(known: Json) -> Iterator[tuple[str, str, Json]]:
    """Each thing that is known, with its kind and its title."""
    if any(known[plural] for plural in _WORKSPACE_KINDS) or len(known["sandbox"]) > 1:
        yield "sandbox", known["sandbox"]["folder"], known["sandbox"]
    for plural, kind in _WORKSPACE_KINDS.items():
        for fields in known[plural]:
            yield kind, str(next((fields[key] for key in _TITLES if fields.get(key)), "")), fields


_VIEWS: dict[str, Callable[[Inspection, Context, Wanted], dict[str, Any]]] = {
    "calls": _calls,
    "state": _state,
    "timeline": _timeline,
    "message": _message,
}
