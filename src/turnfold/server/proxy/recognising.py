"""Which conversation a request belongs to, and taking turns at it.

A history without a name joins a conversation only if that hides nothing that another client may
have said. Otherwise it starts a new one, which is always safe: the request holds all of it.
"""

import asyncio
import hashlib
import re
import secrets
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from starlette.requests import Request

from turnfold.conversation import conversation as library
from turnfold.conversation.context import engine_of, log_of
from turnfold.conversation.conversation import Conversation
from turnfold.conversation.matching import Difference, essence
from turnfold.errors import LONGEST_NAME, InvalidInput, NotFound, check_name
from turnfold.formats.reading import read, read_all
from turnfold.messages import OWN_TOOLS, Format, Message
from turnfold.server.opened import Opened
from turnfold.state.history import forwards, message_of
from turnfold.store import catalog
from turnfold.store.database import MEMORY

NAME_HEADER = "X-Turnfold-Conversation"
MOST_HINTS = 2_048
MOST_SEARCHED = 16
"""How many conversations that start alike are tried, newest first, when no hint leads to one."""
UNIQUE_ID = 20
"""A call id of this length is a provider's random one, and not a counter that others share."""

_CREDENTIAL = re.compile(r"authorization|(api|subscription)[-_]?key|(auth|access)[-_]token|^key$")
_NO, _EDITED, _CONTINUED = range(3)
_Found = tuple[str, Difference | None]
"""A conversation's name, and how a history differs from it if that is known."""


def caller_of(request: Request) -> str:
    """A digest of the request's keys, wherever they travel."""
    pairs = (*request.headers.items(), *request.query_params.multi_items())
    keys = (value for name, value in pairs if _CREDENTIAL.search(name.lower()))
    return _digest(sorted({re.sub(r"(?i)^bearer +", "", key) for key in keys}))


def given_name(request: Request, caller: str) -> str | None:
    """The stored name of the conversation that the header asks for."""
    if not (given := request.headers.get(NAME_HEADER, "").strip()):
        return None
    with suppress(UnicodeError):
        given = given.encode("latin-1").decode()
    name = f"{given.removesuffix(f'@{caller}')}@{caller}"
    if len(name) > LONGEST_NAME or not name.isprintable():
        most = LONGEST_NAME - len(caller) - 1
        raise InvalidInput(f"{NAME_HEADER} must be at most {most} printable characters.")
    return name


class Turn:
    """A request's hold on a conversation. Others wait for it, or go elsewhere."""

    def __init__(self, taken: dict[str, "Turn"]) -> None:
        self._taken = taken
        self._name = ""
        self.over = asyncio.Event()

    def take(self, name: str) -> bool:
        if self._taken.setdefault(name, self) is not self:
            return False
        self._name = name
        return True

    async def wait_for(self, name: str) -> None:
        while not self.take(name):
            await self._taken[name].over.wait()

    def end(self) -> None:
        if self._taken.get(self._name) is self:
            del self._taken[self._name]
        self.over.set()


class Recogniser:
    def __init__(self, opened: Opened, **settings: Any) -> None:
        library.open(store=MEMORY, **settings)  # a bad setting is refused now, not at a request
        self._opened = opened
        self._settings = settings
        self._taken: dict[str, Turn] = {}
        self._hints: OrderedDict[str, str] = OrderedDict()
        """For recent conversations, a digest of where the last request ended."""
        self._models: WeakKeyDictionary[Conversation, str | None] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def turn(self) -> Turn:
        return Turn(self._taken)

    def open(self, name: str, model: object, history: list[Any], format: Format) -> Conversation:
        """The conversation, with the proxy's settings and the request's model."""
        try:
            named = check_name(model, "model")
        except InvalidInput:
            named = None
        try:
            conversation = self._opened.existing(name)
            if self._models.get(conversation, "") == named:
                return conversation
        except NotFound:
            read_all(history, format)  # a malformed request must not leave an empty one behind
        conversation = self._opened.open(name, model=named, **self._settings)
        self._models[conversation] = named
        return conversation

    def recognise(self, history: list[Any], format: Format, caller: str, turn: Turn) -> _Found:
        """The conversation that this history belongs to, which `turn` now holds."""
        messages = _reading(history, format, range(len(history)))
        first = next((message for _, message in messages if message.role != "system"), None)
        family = f"proxy-{_digest([caller, first and essence(first)])}-"
        ends = [_digest([family, at, essence(last)]) for at, last in _ends(history, format)]
        with self._lock:
            name, difference = self._best(self._candidates(family, ends), history, format)
            while not (name and turn.take(name)):
                name = family + secrets.token_hex(4)
            self._hints[name] = next(iter(ends), "")
            self._hints.move_to_end(name)
            if len(self._hints) > MOST_HINTS:
                self._hints.popitem(last=False)
        return name, difference

    def _candidates(self, family: str, ends: list[str]) -> Iterator[str]:
        hinted = [name for name, end in reversed(self._hints.items()) if end in ends]
        yield from hinted
        stored = sorted(catalog.listing(self._opened.database, family), key=lambda row: -row[1])
        # A history with no reply in it can only be a retry, which comes at once.
        newest = stored[: MOST_SEARCHED if len(ends) > 1 else 1]
        yield from (name for name, _ in newest if name not in hinted)

    def _best(self, names: Iterator[str], history: list[Any], format: Format) -> _Found:
        edited: _Found = ("", None)
        for name in names:
            if name not in self._taken:
                with suppress(NotFound):
                    conversation = self._opened.existing(name)
                    with log_of(conversation).reading():
                        difference = engine_of(conversation).syncer.compare(history, format)
                        kinship = _kinship(conversation, difference)
                    if kinship == _CONTINUED:
                        return name, difference
                    if kinship == _EDITED and not edited[0]:
                        edited = name, difference
        return edited


def _kinship(conversation: Conversation, found: Difference) -> int:
    log, ours = log_of(conversation), engine_of(conversation).history
    rules = [text for seq in ours.system if (text := message_of(log.get(seq)).text)]
    hidden = map(message_of, forwards(log, ours.spans, found.kept))
    # A reply is only a sample from the same history, so hiding one gives nothing away.
    if all(map(_is_models, hidden)):
        if rules == [message.text for message in found.system if message.text]:
            return _CONTINUED
        replied = ours.finished or conversation.pending_calls
        return _EDITED if replied and found.kept == ours.length else _NO
    # Only the client that asked for the newest reply can know the ids in it.
    newest = {call.id for call in conversation.pending_calls if len(call.id) >= UNIQUE_ID}
    quoted = {call.id for message in found.new for call in message.tool_calls}
    return _EDITED if newest & quoted else _NO


def _is_models(message: Message) -> bool:
    if message.role == "tool":
        return all(result.name in OWN_TOOLS for result in message.tool_results)
    return message.role == "assistant"


def _ends(history: list[Any], format: Format) -> Iterator[tuple[int, Message]]:
    """Where this request ends, and where the one before it did: just ahead of the last reply."""
    replied = False
    for at, message in _reading(history, format, range(len(history))[::-1]):
        if at == len(history) - 1 or (replied and message.role != "assistant"):
            yield at, message
            if replied:
                return
        replied = message.role == "assistant"


def _reading(history: list[Any], format: Format, places: range) -> Iterator[tuple[int, Message]]:
    return ((at, m) for at in places for m in read(history[at], f"messages[{at}]", format))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
