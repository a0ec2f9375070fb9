"""The list of conversations."""

import functools

from fastapi import APIRouter, Request
from starlette.responses import Response

from turnfold.conversation.conversation import Conversation
from turnfold.conversation.inspection import Inspection
from turnfold.errors import TurnfoldError
from turnfold.messages import Json
from turnfold.server.prism.highlights import Phrase
from turnfold.server.prism.rendering import (
    PageRoute,
    cost,
    page_of,
    render,
    sliced,
    unchanged,
    version_of,
)
from turnfold.server.replies import detail_of
from turnfold.store import catalog

routes = APIRouter(route_class=PageRoute)

_SKETCHED_CALLS = 70


@routes.get("/")
def conversations(request: Request, q: str = "", user: str = "", page: int = 1) -> Response:
    opened = request.app.state.opened.for_request(request)
    database, whose = opened.database, opened.whose(user or None)
    total, newest = catalog.summary(database, **whose)
    version = version_of(total, newest)
    if reply := unchanged(request, version):
        return reply
    find = functools.partial(catalog.find, database, **whose, latest_first=True)
    if words := list(filter(None, map(Phrase.of, q.split()))):  # SQL knows no Unicode forms
        shown = sliced([r for r in find() if all(w(f"{r.name} {r.user}") for w in words)], page)
    else:
        shown = page_of(total, page, lambda start, stop: find(offset=start, limit=stop - start))
    rows = [row._asdict() | _summary(request, row.name) for row in shown.items]
    return render(request, "conversations", version=version, stored=total, page=shown, rows=rows)


def loop_state(conversation: Conversation, *also: str) -> Json:
    """The worst of the lasting contexts as things stand, and how many loops they have ever had."""
    contexts, levels, total = conversation.contexts, set(), 0
    lasting = set(contexts.get_context_names()).difference(contexts.get_temp_contexts())
    for context in map(contexts.get_context, lasting.union(also)):
        summary = context.loops.get_loop_summary()
        levels.add("block" if summary["blocked_actions"] else context.loops.verdict.level)
        total += summary["total_loops"]
    return {"level": next((x for x in ("block", "warn") if x in levels), "ok"), "total": total}


def _summary(request: Request, name: str) -> Json:
    try:
        inspection = Inspection(request.app.state.opened.existing(name))
        totals = inspection.totals()
        # One context's cost stands for all: a branch's would count none of its parent's cache.
        busiest = max(totals, key=lambda context: totals[context].count)
        skipped = max(0, totals[busiest].count - _SKETCHED_CALLS)
        latest = inspection.some_calls(busiest, skipped, _SKETCHED_CALLS)
        return {
            "calls": sum(sent.count for sent in totals.values()),
            "tokens": sum(sent.tokens for sent in totals.values()),
            "cost": cost(totals[busiest]),
            "loops": loop_state(inspection.conversation),
            "opening": inspection.first_request(busiest),
            "shape": [max(2, 100 * call.tokens // call.budget) for call in latest],
        }
    except TurnfoldError as error:  # one damaged conversation must not hide the others
        return {"problem": detail_of(request, error)}
