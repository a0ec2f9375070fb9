"""A conversation: its main context, and everything that its contexts share."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast

from turnfold.conversation import forks
from turnfold.conversation.context import Context, engine_of, log_of
from turnfold.conversation.contexts import MAIN, Contexts, require
from turnfold.conversation.core import Core
from turnfold.conversation.usage import Bill, charges_in
from turnfold.errors import InvalidInput, NotFound, WrongUser, check_name
from turnfold.events.core import Configured, Created, Pinned, Unpinned
from turnfold.events.users import Forked, Owner, UserSet
from turnfold.fold.steps import result_rules
from turnfold.formats.reader import read
from turnfold.state.workspace import Workspace
from turnfold.store import catalog, erasure, work_folders
from turnfold.store.database import MEMORY, Database, Location, connect
from turnfold.store.journal import Journal
from turnfold.tokens import as_count, parse_amount, parse_size

_WHOSE_MEMORY = "Memory is a user's: give user= with memory=True."


class Conversation(Context):
    """Get one from `turnfold.open`."""

    def __init__(self, core: Core) -> None:
        super().__init__(core, MAIN)

    @property
    def name(self) -> str:
        return self._log.name

    @property
    def user_id(self) -> str:
        """Whose conversation this is, as `open` was told; else empty."""
        with self._log.reading():
            return self._log.view(Owner).user

    def give_to(self, user: str) -> None:
        """Make a conversation that has no user this one's, with all that it holds."""
        check_name(user, "A user's id")
        with self._log.writing():
            if self.user_id:
                require_user(self, user)
            _set_user(self._log, user, None)

    @property
    def memory(self) -> bool:
        with self._log.reading():
            return self._log.view(Owner).memory

    @property
    def project(self) -> str:
        with self._log.reading():
            return self._core.settings.project

    @property
    def budget(self) -> int:
        """The most input tokens that a prompt may have, as things now stand."""
        with self._log.reading():
            return self._core.settings.budget

    @cached_property
    def contexts(self) -> Contexts:
        return Contexts(self._core, self)

    @cached_property
    def workspace(self) -> Workspace:
        return Workspace(self._log)

    @property
    def folder(self) -> Path:
        """A private folder for this conversation's files, made on first use and deleted with it."""
        return work_folders.make(self._log.database, self.name)

    @property
    def pins(self) -> dict[str, str]:
        """The pinned texts by ref."""
        with self._log.reading():
            texts = self._core.pins.texts()
            return {self._log.ref(seq): text for seq, text in texts.items()}

    @property
    def usage(self) -> Bill:
        """Tokens and money, as providers reported them."""
        return Bill.of(charges_in(self._log))

    def pin(self, text: str) -> str:
        """Put text in every prompt, verbatim. Pinning the same text again gives the same ref."""
        if not isinstance(text, str) or not text.strip():
            raise InvalidInput("A pin must be text, and not blank.")
        with self._log.writing():
            known = (ref for ref, pinned in self.pins.items() if pinned == text)
            return next(known, "") or self._log.ref(self._log.emit(Pinned(text)).seq)

    def unpin(self, ref: str) -> None:
        with self._log.writing():
            if not isinstance(ref, str) or ref not in self.pins:
                raise NotFound(f"No pin has the ref {ref!r}.")
            self._log.emit(Unpinned(self._log.seq_of(ref)))

    @property
    def origin(self) -> tuple[str, str, int] | None:
        """For a fork: the conversation, context and call that it was made from."""
        with self._log.reading():
            origin = self._log.view(Owner).origin
            return (origin.name, origin.context, origin.call) if origin else None

    def fork(
        self,
        name: str,
        call: int | None = None,
        *,
        context: str = MAIN,
        pins: Iterable[str] = (),
        store: Location = None,
        **settings: Any,
    ) -> "Conversation":
        """A new conversation, as this one stood before that model call, or else as it is now.

        With `pins` or settings of `open`, it is folded again as if they had held from the start.
        """
        check_name(name, "A conversation's name")
        old, core, source = self._log, self._core, existing_context(self, context)
        require_user(self, settings.pop("user", None), settings.get("project"))
        settings = {key: value for key, value in settings.items() if value is not None}
        pins = [pins] if isinstance(pins, str) else list(pins)
        # This checks the settings, and gives the events that the fork is to start with.
        model = open(store=MEMORY, user=self.user_id, **settings)
        for text in pins:
            model.pin(text)
        database = old.database if store is None else connect(store)
        count = as_count(settings["counter"]) if "counter" in settings else core.count
        with old.reading(), log_of(model).reading():
            upto, origin = old.head, Forked(self.name, context, source.prompt_count + 1)
            if call is not None:
                built = next(old.read("prompt", context, skip=source.prompt_at(call).number - 1))
                upto, origin = built.seq, Forked(self.name, context, call, built.time)
            if pins or settings:
                log = Journal(database, name, first=forks.first_event(old))
                anew = Core(log, count, settings.get("summarize"))
                start = (record.event for record in log_of(model).read(None, after=1))
                try:
                    forks.fold_anew(old, upto, origin, anew, start, set(settings))
                except BaseException:
                    erasure.erase(log)
                    raise
            else:
                forks.copy(old, upto, origin, database, name)
        functions = settings.get("summarize", core.summarize), settings.get("clock", core.clock)
        return Conversation(Core(Journal(database, name, create=False), count, *functions))

    def delete(self) -> None:
        """Erase the conversation from the store, with all its contexts and state."""
        erasure.erase(self._log)


def open(
    name: str = "default",
    *,
    store: Location = None,
    system: str | list[Any] | None = None,
    budget: int | str | None = None,
    window: int | str | None = None,
    reserve: int | str | None = None,
    model: str | None = None,
    counter: Any = None,
    project: str | None = None,
    summarize: Callable[[str], str] | None = None,
    user: str | None = None,
    memory: bool | None = None,
    create: bool = True,
    results: Mapping[str, Literal["keep", "latest"]] | None = None,
    cache: Mapping[str, float] | None = None,
    clock: Callable[[], float] = time.time,
) -> Conversation:
    """Create or resume a conversation. Settings that are left out keep their stored values.

    `counter`, `summarize` and `clock` are functions, which cannot be stored: give them each time.
    Another `user`'s conversation is refused, and with `user=""` so is anybody's.
    """
    check_name(name, "A conversation's name")
    tokens, window_tokens, auto = parse_size(budget, window)
    if user not in (None, ""):
        check_name(user, "A user's id")
    if not isinstance(memory, bool | None):
        raise InvalidInput("memory must be True or False.")
    if summarize is not None and not callable(summarize):
        raise InvalidInput("summarize must be a function from text to text.")
    if not callable(clock):
        raise InvalidInput("clock must be a function that gives the time in seconds.")
    wanted = Configured(
        budget=tokens or None,
        window=window_tokens or None,
        reserve=None if reserve is None else parse_amount(reserve, "reserve", least=0),
        model=model if model in (None, "") else check_name(model, "A model's name"),
        project=project if project in (None, "") else check_name(project, "A project's id"),
        auto=auto or None,
        cache=None if cache is None else _cache_terms(cache),
        results=None if results is None else result_rules(results),
    )
    _check_reserve(wanted.window, wanted.reserve)
    rules = [] if system is None else read({"role": "system", "content": system}, "system")
    count = as_count(counter)
    database = connect(store, create=create)
    erasure.resume(database)
    try:
        log = Journal(database, name, create=create and bool(user or not memory))
    except NotFound:
        if create:
            raise InvalidInput(_WHOSE_MEMORY) from None
        raise
    core = Core(log, count, summarize, clock)
    conversation = Conversation(core)
    if rules or wanted != Configured() or user is not None or memory is not None:
        with core.log.writing():
            require_user(conversation, user, project)
            _set_user(log, user, memory)
            _configure(core, wanted)
            if rules:
                engine_of(conversation).recorder.set_system(rules, additions_stay=True)
    return conversation


def existing(name: str, store: Location | Database = None) -> Conversation:
    """As `open`, for those who only look: it makes nothing, and raises `NotFound`."""
    check_name(name, "A conversation's name")
    return Conversation(Core(Journal(connect(store, create=False), name, create=False)))


def existing_context(conversation: Conversation, name: str) -> Context:
    """As `get_context`, for those who only look."""
    with log_of(conversation).reading():
        return conversation.contexts.get_context(require(log_of(conversation), name))


def require_user(conversation: Conversation, user: str | None, project: str | None = None) -> None:
    """Refuse a conversation that is someone else's. In another project, an id is another person.

    One with no user may hold a stranger's text, so it is free for the taking only while blank.
    """
    owner, home = conversation.user_id, conversation.project
    is_elsewhere = project not in (None, home)
    is_other = user not in (None, owner) or is_elsewhere
    if (is_other and owner) or (is_elsewhere and home and user is not None):
        raise WrongUser(
            f"The conversation '{conversation.name}' belongs to another user or project. "
            "Choose another name."
        )
    if is_other and user is not None and not _is_blank(log_of(conversation)):
        raise WrongUser(
            f"The conversation '{conversation.name}' was begun with no user, and may be anyone's. "
            "Choose another name, or say whose it is with give_to()."
        )


def conversations(
    store: Location = None,
    prefix: str = "",
    *,
    user: str | None = None,
    project: str | None = None,
    after: str = "",
    limit: int | None = None,
) -> list[str]:
    """The names of a store's conversations, sorted. For the next page, give the last as `after`."""
    if limit is not None and (type(limit) is not int or limit < 0):
        raise InvalidInput("limit must be a whole number, from 0.")
    try:
        database = connect(store, create=False)
    except NotFound:
        return []
    found = catalog.find(database, prefix, user=user, project=project, after=after, limit=limit)
    return [row.name for row in found]


def delete_user(user: str, project: str | None = None, *, store: Location = None) -> int:
    """Erase a user's conversations, in one project or else in all. Gives how many went."""
    check_name(user, "A user's id")
    if project not in (None, ""):
        check_name(project, "A project's id")
    return len(list(erasure.erase_all(connect(store, create=False), user=user, project=project)))


def _is_blank(log: Journal) -> bool:
    with log.reading():
        return all(isinstance(record.event, Created | Configured) for record in log.read(None))


def _set_user(log: Journal, user: str | None, memory: bool | None) -> None:
    owner = log.view(Owner)
    wanted = UserSet(user or owner.user, owner.memory if memory is None else memory)
    if wanted.memory and not wanted.user:
        raise InvalidInput(_WHOSE_MEMORY)
    if wanted != UserSet(owner.user, owner.memory):
        log.emit(wanted)


def _cache_terms(cache: object) -> dict[str, float]:
    def is_term(name: object, value: object) -> bool:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return name in ("read", "write", "ttl") and is_number and 0 <= cast(float, value) < 1e9

    if not isinstance(cache, Mapping) or not all(is_term(*pair) for pair in cache.items()):
        example = '{"read": 0.1, "write": 1.25, "ttl": 300}'
        raise InvalidInput(f"cache takes prices and a lifetime in seconds, as in {example}.")
    return {name: float(value) for name, value in cache.items()}


def _check_reserve(window: int | None, reserve: int | None) -> None:
    if window and reserve and reserve >= window:
        raise InvalidInput(f"A reserve of {reserve} leaves nothing of a window of {window}.")


def _configure(core: Core, wanted: Configured) -> None:
    now = core.settings

    def changed(value: Any, current: Any) -> Any:
        return None if value == current else value

    change = Configured(
        budget=changed(wanted.budget, None if now.window or now.auto else now.given_budget),
        window=changed(wanted.window, now.window),
        reserve=changed(wanted.reserve, now.reserve),
        model=changed(wanted.model, now.given_model),
        project=changed(wanted.project, now.project),
        auto=changed(wanted.auto, now.auto),
        cache=changed(wanted.cache, now.cache),
        results=changed(wanted.results, now.results),
    )
    if change != Configured():
        core.log.emit(change)
        _check_reserve(now.window, now.reserve)
