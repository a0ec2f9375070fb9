"""One request's work on its conversation. All of it blocks, so the relay runs it in threads.

Nothing here may stop an agent. Whatever goes wrong, the request is forwarded as it came.
"""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

from starlette.exceptions import HTTPException

from turnfold.conversation.port import Moved
from turnfold.conversation.prompt import Prompt, event_of
from turnfold.errors import BudgetTooSmall, InvalidMessage, NotFound, StoreError, WrongUser
from turnfold.events.core import Reason
from turnfold.formats.plain import plain
from turnfold.formats.reader import read
from turnfold.formats.tools import read_tools
from turnfold.messages import Json, Message
from turnfold.recent import Recent
from turnfold.server.monitor import note, note_fault
from turnfold.server.proxy import wire
from turnfold.server.proxy.callers import NAME_HEADER, Caller
from turnfold.server.proxy.route import Route
from turnfold.server.proxy.sessions import Asked, Place, Sessions

MOST_OWN_ROUNDS = 4
MOST_REFOLDS = 6
MOST_RACES = 4
IN_STREAM = 200
"""The status of an error that comes as an event, which may be a refusal or a passing failure."""
SMALL_HISTORY = 4_000, 16_000
"""The least and the most room that a history gets beside tools that fill the budget."""

_REPLY_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_ABOUT_TOOLS = re.compile(r"(?i)\btool|function.(call|declaration)|--jinja")
_ABOUT_USAGE = re.compile(r"stream_options|include_usage")
_REASONS: dict[type[Exception], str] = {
    StoreError: "the store failed",
    NotFound: "the conversation was deleted",
    InvalidMessage: "turnfold does not know its shape",
    BudgetTooSmall: "the tools and system prompt leave no room in the model's window",
    Moved: "other requests keep changing the conversation",
}


class ModelCall:
    """After `begin`, and whenever a method returns True, `body` is the request to send.

    `learned` is what refusals have taught, for each caller's later requests. It is not stored.
    """

    _place: Place

    def __init__(
        self, route: Route, caller: Caller, sessions: Sessions, learned: Recent[Any]
    ) -> None:
        self.body: bytes | None = None
        """None for the client's own."""
        self.is_folded = False
        self.headers: dict[str, object] = {}
        self._route = route
        self._asked = Asked(caller, route)
        self._sessions = sessions
        self._learned = learned
        self._model = (caller.key, route.model[:400])
        self._limit = ("limit", *self._model, ascii([*map(route.body.get, _REPLY_LIMITS)])[:99])
        self._no_tools = ("tools", *self._model, len(route.tool_names()))
        self._if_it_works: dict[tuple[Any, ...], Any] = {}
        self._theirs: list[Json] = []
        self._own: list[Json] = []
        self._refolds = self._budget_before = 0

    def begin(self) -> None:
        route = self._route
        if route.obstacle:
            self.forward(route.obstacle)
            if resumed := route.resumed(
                functools.partial(self._learned.get, self._asked.caller.key)
            ):
                self.body = wire.encode(resumed)
            return
        with self._or_forward():
            self._theirs = read_tools(route.asked.get("tools"))
            route.may_ask_usage = not self._learned.get("usage", *self._model)
            if not route.only_counts:
                self._enter()
            elif self._asked.has_reply:  # or else a client is measuring some piece of text
                self._choose_tools(place := self._sessions.trial(self._asked))
                with place.port.trial(), suppress(BudgetTooSmall):
                    prompt = self._first_prompt(place)
                    self.body = wire.encode(route.request(prompt))

    def end(self) -> None:
        self._sessions.leave(self._asked)

    def forward(self, why: str) -> None:
        """Send the client's own request from now on."""
        self.body, self.is_folded, self._own = None, False, []
        self.headers.pop("X-Turnfold-Tokens-Sent", None)
        self._say(f"forwarded as it came: {why}")

    def replied(self, reply: Json, recorded: Json) -> bool:
        """Record a round and answer our own calls in it. Returns whether another is due."""
        route, port, is_due = self._route, self._place.port, False
        with self._or_forward(quietly=True):
            names = [call.name for message in read(recorded) for call in message.tool_calls]
            is_due = bool(names) and all(map(route.is_own, names))
        if is_due := is_due and self.is_folded and len(route.rounds) < MOST_OWN_ROUNDS:
            route.rounds.append(reply)
        with self._or_forward(quietly=not is_due):
            said = None
            with suppress(Moved):
                if self.is_folded:
                    said = port.reply([recorded])
                    self._go_on(reply, said, is_due)
                    return is_due
            # The recorded history is not, or is no longer, the one that this reply answers.
            if said is None:
                port.set_aside(recorded)
            if is_due:
                self._enter()
        return is_due

    def refused(self, status: int, body: bytes) -> bool:
        """Learn from an error. Returns whether another request is worth trying."""
        if not self.is_folded:
            return False
        text, route = body[:20_000].decode("utf-8", "replace"), self._route
        with self._or_forward():
            port = self._place.port
            if port.refused(
                SimpleNamespace(status_code=400 if status == IN_STREAM else status, body=text)
            ):
                self._refolds += 1
                if self._refolds <= MOST_REFOLDS and self._changes():
                    if status != 413:  # which is about bytes, and says nothing of tokens
                        self._if_it_works[self._limit] = port.status.budget
                    return True
                # A shorter prompt was not the cure, so later requests keep their room.
                port.limit(self._budget_before)
                return False
            if (orphan := route.orphan_in(text)) and orphan not in route.orphans:
                route.orphans |= {orphan}
                self._learned.put(route.orphans, "orphans", self._place.conversation.name)
            elif route.may_ask_usage and _ABOUT_USAGE.search(text):
                route.may_ask_usage, self._if_it_works["usage", *self._model] = False, True
            elif self._own and _ABOUT_TOOLS.search(text) and (status < 429 or not self._theirs):
                self._own, self._if_it_works[self._no_tools] = [], True
                self._say("recall and search are not offered: the upstream refused them")
            elif status not in (400, 422):
                return False
            if not self._changes():
                self.forward("the upstream refused the folded request")
        return True

    def _enter(self) -> None:
        """Find the conversation, and build the prompt for the client's history."""
        for _ in range(MOST_RACES):
            with suppress(Moved):
                place = self._place = self._sessions.place(self._asked)
                name = self.headers[NAME_HEADER] = place.conversation.name
                self._route.orphans = self._learned.get("orphans", name) or frozenset()
                if (limit := self._learned.get(*self._limit)) and limit < place.port.status.budget:
                    place.port.limit(limit)
                self._choose_tools(place)
                return self._send(self._first_prompt(place))
        raise Moved

    def _choose_tools(self, place: Place) -> None:
        route, taken = self._route, self._route.tool_names()
        own = {t["function"]["name"]: t for t in place.port.context.tools()}
        own = {name: tool for name, tool in own.items() if name not in taken}
        if len(taken) + len(own) > route.most_tools or self._learned.get(*self._no_tools):
            own = {}
            self._say("recall and search are not offered: the upstream takes no more tools")
        if not route.can_hide_calls or (
            place.context.startswith("side-") and not self._asked.has_reply
        ):
            own = {}
        self._own, route.own = list(own.values()), frozenset(own)

    def _first_prompt(self, place: Place) -> Prompt:
        port, given = place.port, self._sessions.budget
        port.sync(self._asked.history, self._route.format, found=place.found, keep_system=False)
        status, (least, most) = port.status, SMALL_HISTORY
        # A budget that is only the user's choice, or our guess at a window, can give way.
        is_ours = not (status.is_limited or self._route.only_counts)
        try:
            prompt = port.prompt(self._tools)
            fixed = port.expected(event_of(prompt).sizes[0])
            needed = fixed if is_ours and not given and prompt.budget < fixed + most // 2 else 0
        except BudgetTooSmall as error:
            if status.is_cut:  # such a server would answer, to half of the request
                raise HTTPException(400, str(error)) from None
            if not is_ours:
                raise
            needed = error.needed
        if needed:
            self._sessions.set_budget(place, needed + min(max(least, given // 2 or most), most))
            prompt = port.prompt(self._tools)
        if is_ours and not given:
            self._say(f"the model's window is not known, so the budget is {prompt.budget}")
        elif is_ours and prompt.budget > given:
            self._say(f"budget raised to {prompt.budget}: the tools and system prompt fill {given}")
        self._budget_before = prompt.budget
        return prompt

    def _go_on(self, reply: Json, said: list[Message], is_due: bool) -> None:
        port, route = self._place.port, self._route
        for about, value in self._if_it_works.items():
            self._learned.put(value, *about)
        self._sessions.replied(self._place, self._asked, said)
        if (status := port.status).is_cut:
            self._learned.put(status.budget, *self._limit)
            self._say(f"budget lowered to {status.budget}: the upstream cuts long prompts silently")
        answers = port.answer_all([c for m in said for c in m.tool_calls if route.is_own(c.name)])
        if is_due:
            self._refolds, self._budget_before = 0, status.budget
            self._send(port.prompt(self._tools))
        elif sequel := route.sequel(reply, answers):
            self._learned.put(sequel[1], self._asked.caller.key, sequel[0])

    @property
    def _tools(self) -> list[Json]:
        return self._theirs + (self._own if len(self._route.rounds) < MOST_OWN_ROUNDS else [])

    def _changes(self) -> bool:
        """Prepare the request again. Returns whether it differs from the one that was refused."""
        refused = self.body
        try:
            self._send(self._place.port.prompt(self._tools))
        except Moved:
            self._enter()
        except BudgetTooSmall:
            return False
        return self.body != refused

    def _send(self, prompt: Prompt) -> None:
        port = self._place.port
        self.headers["X-Turnfold-Tokens-Received"] = port.expected(prompt.full_tokens)
        self.headers["X-Turnfold-Tokens-Sent"] = prompt.tokens
        if (verdict := port.context.loops.verdict).level != "ok":
            self.headers["X-Turnfold-Loop"] = f"{verdict.level}; kind={verdict.kind}"
        self.body, self.is_folded = wire.encode(self._route.request(prompt)), True
        note(tokens=prompt.tokens, folded=prompt.fold_reason not in (None, Reason.REWOUND))

    def _say(self, notice: str) -> None:
        """Tell the client and the log. A notice never holds recorded text."""
        self.headers["X-Turnfold-Notice"] = notice
        note(notice=notice)

    @contextmanager
    def _or_forward(self, *, quietly: bool = False) -> Iterator[None]:
        """`quietly` is for a reply that is already paid for, and goes to the client in any case."""
        try:
            yield
        except (WrongUser, HTTPException):
            raise
        except Exception as error:
            why = next((why for kind, why in _REASONS.items() if isinstance(error, kind)), "")
            if isinstance(error, InvalidMessage) and not quietly:
                plain(self._route.body, "the body")  # refuses what is past a stated limit
            elif isinstance(error, StoreError):
                note(error=str(error))
            elif not why:
                note_fault(error)
            why = why or "turnfold met a fault of its own"
            if quietly:
                self._say(f"the reply is not recorded: {why}")
            else:
                self.forward(why)
