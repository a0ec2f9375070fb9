"""A request's work on its conversation. All of it blocks, so the exchange runs it in threads."""

import re
import threading
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

from turnfold.conversation.context import engine_of, log_of
from turnfold.conversation.conversation import Conversation
from turnfold.conversation.matching import Difference
from turnfold.errors import BudgetTooSmall
from turnfold.formats.reading import read_all
from turnfold.messages import Json
from turnfold.server.monitoring import note
from turnfold.server.proxy import wire
from turnfold.server.proxy.recognising import NAME_HEADER, Recogniser, Turn
from turnfold.server.proxy.route import Route, fields
from turnfold.server.proxy.upstream import Headers

MOST_OWN_ROUNDS = 4
MOST_REFOLDS = 6
MOST_LESSONS = 1_024

_REPLY_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_ABOUT_TOOLS = re.compile(r"(?i)\btool|function.call|--jinja")


class Lessons:
    """What each caller's later requests should know, whatever their conversation. Not stored."""

    def __init__(self) -> None:
        self._known: OrderedDict[tuple[str, ...], Any] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, *about: str) -> Any:
        return self._known.get(about)

    def learn(self, value: Any, *about: str) -> None:
        with self._lock:
            self._known[about] = value
            if len(self._known) > MOST_LESSONS:
                self._known.popitem(last=False)


class Work:
    """After `begin`, and whenever a method returns True, `body` is the request to send."""

    body: bytes
    headers: Headers
    _conversation: Conversation

    def __init__(self, route: Route, caller: str, lessons: Lessons) -> None:
        self._route = route
        self._lessons = lessons
        self._caller = caller
        self._model = (caller, ascii(route.body.get("model"))[:400])
        self._limit = ("limit", *self._model, ascii([*map(route.body.get, _REPLY_LIMITS)])[:99])
        self._theirs = route.tools()
        self._own: list[Json] = []
        self._refolds = 0
        self._budget_before = 0
        self._was_too_long = self._took_no_tools = False

    def begin(self, recogniser: Recogniser, name: str | None, turn: Turn) -> None:
        route, history = self._route, self._route.history()
        difference = None
        if not name:
            name, difference = recogniser.recognise(history, route.format, self._caller, turn)
        conversation = recogniser.open(name, route.body.get("model"), history, route.format)
        self._conversation = conversation
        if route.has_one_reply and (self._theirs or not self._lessons.get("tools", *self._model)):
            taken = [_name_of(tool) for tool in self._theirs]
            self._own = [tool for tool in conversation.tools() if _name_of(tool) not in taken]
        route.own = frozenset(map(_name_of, self._own))
        route.orphans = self._lessons.get("orphans", name) or frozenset()
        with log_of(conversation).writing():
            self._sync(history, difference)
            if (limit := self._lessons.get(*self._limit)) and limit < conversation.budget:
                engine_of(conversation).recorder.limit(limit)
            self._budget_before = conversation.budget
            try:
                return self._prepare()
            except BudgetTooSmall as error:
                too_small = error  # the history stays recorded, so that a retry finds it
        raise too_small

    def replied(self, reply: Json, recorded: Json) -> bool:
        """Record a round and answer our own calls in it. Returns whether another is due."""
        conversation, route = self._conversation, self._route
        if self._was_too_long:
            self._lessons.learn(conversation.budget, *self._limit)
        if self._took_no_tools:
            self._lessons.learn(True, "tools", *self._model)
        self._refolds = 0
        calls = [call for message in conversation.extend([recorded]) for call in message.tool_calls]
        own = [call for call in calls if route.is_own(call.name)]
        answers = [conversation.dispatch(call) for call in own]
        if not own or len(own) < len(calls) or len(route.rounds) == MOST_OWN_ROUNDS:
            if sequel := route.sequel(reply, answers):
                self._lessons.learn(sequel[1], "sequel", self._caller, sequel[0])
            return False
        route.rounds.append(reply)
        if len(route.rounds) == MOST_OWN_ROUNDS:
            self._own = []
        with log_of(conversation).writing():
            self._budget_before = conversation.budget
            self._prepare()
        return True

    def refused(self, status: int, body: bytes) -> bool:
        """Learn from an error. Returns whether another prompt is worth trying."""
        conversation, route = self._conversation, self._route
        text = body[:20_000].decode("utf-8", "replace")
        with log_of(conversation).writing():
            if conversation.overflowed(SimpleNamespace(status_code=status, body=text)):
                # A 413 is about bytes, and says nothing of the next conversation's tokens.
                self._refolds, self._was_too_long = self._refolds + 1, status != 413
                if self._refolds <= MOST_REFOLDS and self._changes():
                    return True
                # A shorter prompt was not the cure, so later requests keep their room.
                engine_of(conversation).recorder.limit(self._budget_before)
                return False
            if orphan := route.orphan_in(text):
                route.orphans |= {orphan}
                self._lessons.learn(route.orphans, "orphans", conversation.name)
            elif self._own and not self._theirs and _ABOUT_TOOLS.search(text):
                self._own, self._took_no_tools = [], True
            else:
                return False
            return self._changes()

    def _changes(self) -> bool:
        """Prepare the request again. Returns whether it differs from the one that was refused."""
        refused = self.body
        try:
            self._prepare()
        except BudgetTooSmall:
            return False
        return self.body != refused

    def _sync(self, history: list[Any], difference: Difference | None) -> None:
        engine, format = engine_of(self._conversation), self._route.format
        engine.syncer.sync(history, format, difference)
        # `sync` keeps a system prompt that a list leaves out, and a client means it to go.
        if engine.history.system and read_all(history[:1], format)[0].role != "system":
            engine.recorder.clear_system(format)

    def _prepare(self) -> None:
        conversation, core = self._conversation, engine_of(self._conversation).core
        prompt = conversation.prompt(self._theirs + self._own)
        told = {
            NAME_HEADER: conversation.name,
            "X-Turnfold-Tokens-Received": core.correction.apply(prompt.full_tokens),
            "X-Turnfold-Tokens-Sent": prompt.tokens,
        }
        if (verdict := conversation.loops.verdict).level != "ok":
            told["X-Turnfold-Loop"] = f"{verdict.level}; kind={verdict.kind}"
        self.headers = [(key.lower().encode(), str(value).encode()) for key, value in told.items()]
        self.body = wire.encode(self._route.request(prompt))
        note(tokens=prompt.tokens, folded=bool(prompt.fold_reason))


def _name_of(tool: Json) -> str:
    return str(fields(tool.get("function") or tool.get("custom") or tool).get("name"))
