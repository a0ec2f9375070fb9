"""The list of conversations."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import cast

from fastapi import APIRouter, Request
from starlette.responses import Response

from turnfold.conversation.context import log_of
from turnfold.errors import TurnfoldError
from turnfold.events.core import Prompted
from turnfold.server.opened import Opened
from turnfold.server.prism.paging import page_of
from turnfold.server.prism.rendering import PageRoute, render, unchanged, version_of
from turnfold.server.prism.totals import LoopState, cost, totals_by_context
from turnfold.state.history import History, message_of
from turnfold.store import catalog
from turnfold.text import shorten

routes = APIRouter(route_class=PageRoute)

_SKETCHED_CALLS = 70


@dataclass(frozen=True, slots=True)
class Summary:
    name: str
    time: int
    calls: int = 0
    tokens: int = 0
    cost: float = 1.0
    """Of the busiest context. A branch's figure flatters, as it counts no cache of its parent."""
    loops: LoopState = field(default_factory=LoopState)
    opening: str = ""
    shape: Sequence[int] = ()
    """The latest prompts' sizes, in percent of their budget."""
    problem: str = ""


@routes.get("/")
def conversations(request: Request, q: str = "", page: int = 1) -> Response:
    opened: Opened = request.app.state.opened
    stored = catalog.listing(opened.database)
    version = version_of(stored)
    if reply := unchanged(request, version):
        return reply
    words = q.casefold().split()
    found = [row for row in stored if all(word in row[0].casefold() for word in words)]
    found.sort(key=lambda row: -row[1])
    shown = page_of(len(found), page, lambda a, b: [_summary(opened, *row) for row in found[a:b]])
    return render(request, "conversations", version=version, stored=len(stored), page=shown)


def _summary(opened: Opened, name: str, time: int) -> Summary:
    try:
        conversation = opened.existing(name)
        log = log_of(conversation)
        with log.reading():
            contexts = totals_by_context(conversation)
            lasting = contexts.keys() - conversation.contexts.get_temp_contexts()
            busiest = max(contexts, key=lambda context: contexts[context].count)
            asks = log.view(History, busiest).asks
            latest = islice(log.read("prompt", busiest, reverse=True), _SKETCHED_CALLS)
            prompts = [cast(Prompted, record.event) for record in latest]
            return Summary(
                name,
                time,
                sum(sent.count for sent in contexts.values()),
                sum(sent.tokens for sent in contexts.values()),
                cost(contexts[busiest]),
                LoopState.of(map(conversation.contexts.get_context, lasting)),
                shorten(message_of(log.get(asks[0][0])).content, 160) if asks else "",
                [max(2, 100 * p.tokens // p.budget) for p in reversed(prompts)],
            )
    except TurnfoldError as error:  # one damaged conversation must not hide the others
        return Summary(name, time, problem=str(error))
