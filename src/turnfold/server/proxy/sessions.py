"""Which conversation a request belongs to, and which context in it.

A name, or a client's own session id, says which conversation. A session is one person's, so the
only question is then whether the request is its main agent's, a subagent's or a side request.

With neither, the history is all that there is, and two people can have the same one. It joins a
conversation only if that holds nothing which the request lacks, or if the request proves that it
comes from the same client. Otherwise it starts a new one, which is always safe.
"""

import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, pairwise, takewhile
from typing import Any, cast

from turnfold.conversation import conversation as library
from turnfold.conversation.context import Context
from turnfold.conversation.contexts import private_context
from turnfold.conversation.conversation import Conversation
from turnfold.conversation.matcher import Difference, essence
from turnfold.conversation.port import Port
from turnfold.errors import InvalidInput, NotFound, WrongUser, check_name
from turnfold.formats.reader import read, read_all
from turnfold.messages import OWN_TOOLS, Message, has_compaction, leaves
from turnfold.recent import Recent
from turnfold.server.proxy.callers import Caller, digest, session_name
from turnfold.server.proxy.route import Route
from turnfold.store import catalog
from turnfold.store.database import MEMORY, Database, Location
from turnfold.tokens import parse_amount

MOST_OPEN, MOST_OPEN_BYTES = 2_048, 256 * 2**20
"""How many histories stay loaded, and the most that their requests may add up to."""
MOST_HINTS = 16_384
MOST_SEARCHED = 8
"""How many conversations that start alike are tried, newest first, when no hint leads to one."""
_RECENT = 40
"""How many of a history's last messages are searched for proof."""

_UNSAVED = "unsaved"
_CLOCK = re.compile(r"\d{4}-\d\d-\d\d|\d\d?:\d\d(:\d\d(\.\d+)?)?")
_ID_FIELD = re.compile(r"^(call_)?id$|ignature$|^encrypted_content$")
_ID_RUN = re.compile(r"[A-Za-z0-9+/-]{16,}")


@dataclass
class Asked:
    """A request's history. Only its two ends are read here, since it may be long."""

    caller: Caller
    route: Route

    @cached_property
    def history(self) -> list[Any]:
        return self.route.history()

    @cached_property
    def opening(self) -> list[Message]:
        """What comes before the first reply, with the system prompt."""
        messages = self._read(range(len(self.history)))
        return list(takewhile(lambda message: message.role != "assistant", messages))

    def recent(self) -> Iterator[Message]:
        """The newest first."""
        return self._read(range(len(self.history))[: -_RECENT - 1 : -1])

    @cached_property
    def rules(self) -> str:
        return _rules(list(takewhile(lambda message: message.role == "system", self.opening)))

    @cached_property
    def start(self) -> str:
        """A digest of the caller and the first message."""
        first = next((essence(m) for m in self.opening if m.role != "system"), None)
        return digest([self.caller.key, self.route.person, first])

    @property
    def has_reply(self) -> bool:
        return len(self.opening) < len(self.history)

    def ends(self) -> Iterator[str]:
        """Digests of where this request ends, and where the one before it did."""
        replied = False
        for back, message in enumerate(self.recent()):
            if not back or (replied and message.role != "assistant"):
                yield digest([self.start, self.rules, len(self.history) - back, essence(message)])
                if replied:
                    return
            replied = message.role == "assistant"

    def _read(self, places: range) -> Iterator[Message]:
        for at in places:
            yield from read(self.history[at], f"messages[{at}]", self.route.format)


@dataclass
class Place:
    """Where a request goes, and how its history differs from the one that is there."""

    conversation: Conversation
    context: str
    """Empty for the main one."""
    port: Port
    found: Difference


@dataclass
class _Open:
    context: Context
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that the last request gave it."""


class Sessions:
    """With `one_session`, a client's name, all requests are one session of a client without ids."""

    def __init__(self, database: Database, one_session: str = "", **settings: Any) -> None:
        given = settings.get("budget") or "auto"
        self._given: dict[str, Any] = settings | {"budget": given}
        library.open(store=MEMORY, **self._given)  # a bad setting is refused now, not at a request
        self.budget = 0 if str(given).strip().lower() == "auto" else parse_amount(given)
        """The number that the user gave, if any."""
        self._database = database
        self._open = Recent[_Open](MOST_OPEN, MOST_OPEN_BYTES)
        self._hints = Recent[str](MOST_HINTS)
        """Conversations by where their last request ended, and by the ids in their replies."""
        self._busy: dict[str, Asked] = {}
        self._client, self._session = one_session, ""
        self._early: list[Message] = []
        """Replies to the side requests that came before it was known which session this is."""

    def place(self, asked: Asked) -> Place:
        """The place for a request, made if need be. Call `leave` when it has been answered."""
        if name := self._name(asked):
            return self._within(name, asked)
        if self._client:
            return self._in_memory(asked)
        self.leave(asked)
        place = self._recognised(asked)
        if not place or self._busy.setdefault(place.conversation.name, asked) is not asked:
            name = f"proxy-{asked.start}-{secrets.token_hex(4)}"
            self._busy[name] = asked
            place = self._compared(self._created(name, asked), asked)
        self._configure(place.conversation.name, asked)
        self._hints.put(place.conversation.name, next(asked.ends()))
        return place

    def trial(self, asked: Asked) -> Place:
        """A place for a request that is only counted: its own if it has one, else one in memory."""
        with suppress(NotFound):
            name = asked.caller.name or self._session
            place = self._compared(self._existing(name, asked), asked) if name else None
            if (place := place or self._recognised(asked)) and _holds_reply(place, asked):
                return place
        return self._in_memory(asked)

    def replied(self, place: Place, asked: Asked, reply: list[Message]) -> None:
        if self._client and not self._session:
            self._early += reply
        elif not asked.caller.name:
            for token in islice(_random_ids(reversed(reply)), 3):
                self._hints.put(place.conversation.name, asked.caller.key, token)

    def leave(self, asked: Asked) -> None:
        for name, holder in list(self._busy.items()):
            if holder is asked:
                del self._busy[name]

    def set_budget(self, place: Place, budget: int) -> None:
        if place.context:
            place.conversation.contexts.get_context(place.context, budget=budget)
        else:
            store = cast(Location, self._database)
            library.open(place.conversation.name, store=store, budget=budget)

    # Within a session

    def _name(self, asked: Asked) -> str:
        caller, session = asked.caller, asked.route.session
        if caller.name or not self._client:
            return caller.name or (session and session_name("gemini", session, caller.key))
        if not self._session and asked.route.has_tools:  # the agent's first request may be a resume
            prefix = f"{self._client}-{caller.key}-"
            stored = self._stored(prefix, asked)
            place = next((p for p in stored if _holds_reply(p, asked) or _repeats_newest(p)), None)
            conversation = place and place.conversation
            conversation = conversation or self._created(prefix + secrets.token_hex(4), asked)
            self._session = conversation.name
            for reply in self._early:
                Port(conversation).set_aside(reply, reply.response)
        return self._session

    def _within(self, name: str, asked: Asked) -> Place:
        try:
            conversation = self._existing(name, asked)
        except NotFound:
            conversation = self._created(name, asked)
        agent = asked.caller.agent
        place = self._compared(conversation, asked, agent and f"agent-{agent}")
        is_only_named = asked.caller.name and not asked.caller.is_session
        if not is_only_named and asked.route.has_tools and _is_compacted(place):
            place.port.compact(place.found.kept)
        elif not is_only_named and (other := _other_context(place, asked)):
            return self._compared(conversation, asked, other)
        if not agent:
            self._configure(name, asked)
        return place

    # By the history alone

    def _recognised(self, asked: Asked) -> Place | None:
        tokens = _random_ids(m for m in asked.recent() if m.role == "assistant")
        hints = [self._hints.get(asked.caller.key, token) for token in islice(tokens, 3)]
        hints += map(self._hints.get, asked.ends())
        hinted = self._places(list(dict.fromkeys(filter(None, hints))), asked)
        for places in (hinted, self._stored(f"proxy-{asked.start}-", asked)):
            for place in places:
                if _lacks_nothing(place, asked) or _has_proof(place, asked):
                    return place
        return None

    def _stored(self, prefix: str, asked: Asked) -> Iterator[Place]:
        if asked.has_reply:  # or else it can only be a retry, which comes at once
            rows = catalog.find(self._database, prefix, latest_first=True, limit=MOST_SEARCHED)
            yield from self._places([row.name for row in rows], asked)

    def _places(self, names: list[str], asked: Asked) -> Iterator[Place]:
        for name in names:
            if name not in self._busy:
                with suppress(NotFound, WrongUser):
                    yield self._compared(self._existing(name, asked), asked)

    # Keeping conversations open

    def _existing(self, name: str, asked: Asked) -> Conversation:
        known = self._open.get(name, "")
        if not (known and Port(known.context).exists):
            known = _Open(library.existing(name, self._database))
        conversation = cast(Conversation, self._open.put(known, name, "").context)
        library.require_user(conversation, asked.caller.user, asked.caller.project)
        return conversation

    def _created(self, name: str, asked: Asked) -> Conversation:
        read_all(asked.history, asked.route.format)  # a malformed request must leave nothing behind
        settings, store = self._settings(asked), cast(Location, self._database)
        conversation = library.open(name, store=store, **settings)
        self._open.put(_Open(conversation, settings), name, "")
        return conversation

    def _in_memory(self, asked: Asked) -> Place:
        conversation = library.open(_UNSAVED, store=MEMORY, **self._settings(asked))
        return self._compared(conversation, asked, "" if asked.route.has_tools else "side-")

    def _compared(self, conversation: Conversation, asked: Asked, name: str = "") -> Place:
        """`name` is that of a context other than the main one, which is made if need be."""
        known = self._open.get(conversation.name, name)
        context = conversation.contexts.get_context()
        if name:
            model = {"model": self._settings(asked)["model"]}
            if not (known and known.settings == model and Port(known.context).exists):
                is_side = name.startswith("side-")
                known = _Open(private_context(conversation, name, isolated=is_side, **model), model)
            context = known.context
        # A handle remembers the last list that it was given, and so reads only what is new.
        if known and conversation.name != _UNSAVED:
            self._open.put(known, conversation.name, name, size=len(asked.route.raw))
        port = Port(context, guarded=True)
        return Place(conversation, name, port, port.compare(asked.history, asked.route.format))

    def _configure(self, name: str, asked: Asked) -> None:
        known, settings = self._open.get(name, ""), self._settings(asked)
        if known and known.settings != settings:
            library.open(name, store=cast(Location, self._database), **settings)
            known.settings = settings

    def _settings(self, asked: Asked) -> dict[str, Any]:
        caller, model = asked.caller, None
        with suppress(InvalidInput):
            model = check_name(asked.route.model, "model")
        whose = {"user": caller.user or None, "project": caller.project, "memory": caller.memory}
        return self._given | whose | {"model": model}


def _other_context(home: Place, asked: Asked) -> str:
    """The context for a request of a session that is not its agent's own next step."""
    context, found = home.port.context, home.found
    same_rules = _rules(home.port.system) == asked.rules
    if not asked.route.has_tools:  # such as a title, a summary or a verdict on a command
        is_agent = asked.has_reply if context.is_new else same_rules and found.kept
        return "" if is_agent or (same_rules and found.compacted) else f"side-{asked.rules}"
    if context.is_new or _holds_reply(home, asked) or found.compacted:
        return ""
    task = f"task-{digest([asked.start, asked.rules])}"
    if task not in home.conversation.contexts.get_context_names():
        # An agent that waits for a tool has started a subagent. One that does not was rewound.
        return "" if same_rules and (found.kept or not context.pending_calls) else task
    return task


def _holds_reply(place: Place, asked: Asked) -> bool:
    """Whether the request agrees with the recorded history beyond its opening."""
    return place.found.kept > len(asked.opening) - len(place.found.system)


def _repeats_newest(place: Place) -> bool:
    """Whether the request has the newest exchange, or the one before, behind a changed past."""
    hidden = place.port.after(max(place.found.kept, place.port.status.length - _RECENT))
    seen = [_gist(m) for m in hidden if m.role != "system" and not _is_hidden(m) and essence(m)]
    new = list(map(_gist, place.found.new[-_RECENT:])) if seen else []
    return any(one in new and other in new for one, other in pairwise(seen[-4:]))


def _gist(message: Message) -> list[object]:
    return [(point.kind, point.says) for point in essence(message)]  # ids can change at a resume


def _is_compacted(place: Place) -> bool:
    """Whether a client has shortened its past in a way that only a session can show.

    An undo drops the newest messages. So a client that keeps those has cleared or summed up the
    old ones. So has one that now holds a provider's compaction, or a side request's reply.
    """
    found, contexts = place.found, place.conversation.contexts
    if found.compacted or not found.rewind:
        return False
    if place.port.status.length - found.kept > len(found.new):
        sides = (name for name in contexts.get_context_names() if name.startswith("side-"))
        replies = (m.content.strip() for n in sides for m in contexts.get_context(n).messages[-1:])
        said = "\n".join(message.content for message in found.new if message.role != "tool")
        if any(map(has_compaction, found.new)) or any(
            len(reply) > 60 and reply[:200] in said for reply in replies
        ):
            return True
    return _repeats_newest(place)


def _lacks_nothing(place: Place, asked: Asked) -> bool:
    """A reply is only a sample from the same history, so hiding one gives nothing away."""
    if _rules(place.port.system) != asked.rules:
        return False
    beyond = place.port.after(place.found.kept, _RECENT)
    return len(beyond) < _RECENT and all(m.role == "assistant" or _is_hidden(m) for m in beyond)


def _has_proof(place: Place, asked: Asked) -> bool:
    """Whether the request has a random id from a reply that we passed on, and all said since.

    Only the client that got the reply can know the id.
    """
    found, status = place.found, place.port.status
    new = [essence(message) for message in found.new[-2 * _RECENT :]]
    is_relayed = False
    for back, message in enumerate(reversed(place.port.context.messages[-_RECENT:])):
        if message.role == "assistant":  # of a reply's messages, the last has the response
            is_relayed |= message.response is not None
            if is_relayed and any(t.encode() in asked.route.raw for t in _random_ids([message])):
                return True
        elif not _is_hidden(message):
            is_relayed, is_kept = False, status.length - back <= found.kept
            if not is_kept and essence(message) not in new:
                return False
    return False


def _random_ids(replies: Iterable[Message]) -> Iterator[str]:
    """Pieces of ids and signatures that a provider drew at random, unlike a counter or a name."""
    for reply in replies:
        names = [call.name for call in reply.tool_calls]
        for key, value in leaves(_without_arguments(reply.original)):
            if isinstance(value, str) and _ID_FIELD.search(key):
                runs = (run for run in _ID_RUN.findall(value[:200]) if len(set(run)) >= 8)
                yield from (run for run in runs if not any(run in name for name in names))


def _without_arguments(value: Any) -> Any:
    """An id in a call's arguments is the model's choice, and may be the same for everyone."""
    if isinstance(value, dict):
        return {k: _without_arguments(v) for k, v in value.items() if k not in ("input", "args")}
    return list(map(_without_arguments, value)) if isinstance(value, list) else value


def _is_hidden(message: Message) -> bool:
    """Whether it calls or answers turnfold's own tools, which no client sees."""
    names = [call.name for call in message.tool_calls] + [r.name for r in message.tool_results]
    return bool(names) and all(name in OWN_TOOLS for name in names)


def _rules(system: list[Message]) -> str:
    """A digest of a system prompt, without the date and time that many clients put in it."""
    return digest([_CLOCK.sub("", text) for message in system if (text := message.text)])
