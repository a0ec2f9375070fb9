"""The events of every conversation: its settings, its messages and the prompts built from them."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

from turnfold.events.log import ContextEvent, Event
from turnfold.messages import Format, Json


class Created(Event, frozen=True, tag="settings.created"):
    """Always the first event. Every ref of the conversation starts with `mark`."""

    mark: str


class Configured(Event, frozen=True, tag="settings.changed"):
    """A field that is None keeps its value."""

    budget: int | None = None
    window: int | None = None
    reserve: int | None = None
    model: str | None = None
    project: str | None = None
    auto: bool | None = None
    cache: dict[str, float] | None = None
    results: dict[str, str] | None = None


class Measured(Event, frozen=True, tag="settings.measured"):
    """A provider reported `reported` input tokens for a prompt that we counted as `counted`."""

    model: str
    counted: int = 0
    reported: int = 0
    counter: int = 0
    context: str = "main"
    asked: str | None = None
    """The model that the context was set to. None stands for the conversation's."""
    least: int = 0
    """The room that the next prompt needs, at the least."""
    certain: int = 0
    """If the report looks short, and no cache explains that: what any server would have counted."""


class Overflowed(Event, frozen=True, tag="settings.overflowed"):
    """A provider refused a prompt as too long. Later ones stay within `ceiling`."""

    ceiling: int
    passing: bool = False
    """Whether it tells nothing of the model's window. The next reply then lifts it, with a 0."""
    context: str = "main"
    asked: str | None = None


class Pinned(Event, frozen=True, tag="settings.pinned"):
    text: str


class Unpinned(Event, frozen=True, tag="settings.unpinned"):
    pin: int


class ContextOpened(ContextEvent, frozen=True, tag="context.opened"):
    temporary: bool = False
    parent: str = ""
    isolated: bool = False
    private: bool = False


class ContextConfigured(ContextEvent, frozen=True, tag="context.configured"):
    """The context's own settings. For one that is empty, the conversation's holds."""

    budget: int = 0
    window: int = 0
    model: str = ""
    auto: bool = False


class ThreadJoined(ContextEvent, frozen=True, tag="context.joined"):
    """The context records this agent in this thread of a framework, and so no other."""

    thread: str
    agent: str = ""


class Said(ContextEvent, frozen=True):
    """A message as it was appended. `tokens` has each part's text, as counted by `counter`."""

    format: Format
    original: Json
    tokens: tuple[int, ...] = ()
    counter: int = 0
    ids: tuple[str, ...] = ()
    """The ids of its calls and results, in order, when some came without."""
    response: Json | None = None
    declared: bool = False


class Appended(Said, frozen=True, tag="message.appended"):
    """The next message of a context's history."""

    unseen: tuple[int, ...] = ()
    """For a reply: the user's messages that came after the prompt which it answers."""


class SystemSet(Said, frozen=True, tag="history.system"):
    """The system prompt, or with `replaces` false, a further message of it."""

    replaces: bool = False


class Span(Struct, frozen=True, array_like=True):
    """The `count` messages of a context from `first` to `last`, with none of them hidden."""

    context: str
    first: int
    last: int
    count: int


class Branched(ContextEvent, frozen=True, tag="history.branched"):
    """The context starts from another's history, which is not copied."""

    parent: str
    system: tuple[int, ...]
    spans: tuple[Span, ...]
    tokens: int


class Rewound(ContextEvent, frozen=True, tag="history.rewound"):
    """Hides every message after the one at `upto`."""

    upto: int
    compacted: bool = False
    """Whether a summary replaces them. They then count as folded, and not as taken back."""
    repeated: int = 0
    """From this `seq` on, compacted messages are recorded again. The old copies are taken back."""
    summary_stays: bool = False
    """Whether an earlier summary is recorded again, so that what it replaced is still folded."""


class Abandoned(ContextEvent, frozen=True, tag="history.abandoned"):
    """An attempt failed. Its messages stay its own, and are taken back from every other context."""


class CallStarted(ContextEvent, frozen=True, tag="history.call_started"):
    """A tool is about to run. `runner` tells a live process's call from a crashed one's."""

    call_id: str
    runner: str


class ToolsOffered(Event, frozen=True, tag="tools.offered"):
    schemas: list[Json]


class Reason(StrEnum):
    """Why a prompt was folded. A source that withdraws something gives its own words instead."""

    FULL = "the prompt would not fit"
    IMAGES = "the model takes no more images"
    REWOUND = "the history was rewound"
    SYSTEM = "the system prompt changed"
    TOOLS = "the tools changed"
    COUNTER = "the counter changed"
    UPGRADED = "turnfold was upgraded"
    THINKING = "signed thinking was made under another prompt"
    PAYS = "a shorter prompt costs less from here on"
    COLD = "the cache had expired, so a fold was free"
    ASKED = "the program asked for it"
    OUTDATED = "a newer result outdated an earlier one"
    RULES = "the rules for results changed"
    FOCUS = "focus"
    FOCUS_ENDED = "focus ended"


Edit = str | tuple[str | None, ...]
"""Text that stands in for a part; empty text drops reasoning. Or the same for each block of a
result, where None keeps the block and empty text drops it."""

EntryKind = Literal[
    "system", "standing", "thread", "ledger", "excerpts", "message", "notice", "unknown", "pause",
    "brief", "digest",
]  # fmt: skip
"""The last two are no longer written. Stored prompts hold them."""

SHARES = {
    "system": 0,
    "standing": 1,
    "ledger": 1,
    "brief": 1,
    "thread": 2,
    "excerpts": 2,
    "digest": 2,
}
"""Which of a prompt's `sizes` an entry counts towards. Any other kind counts towards the last."""


class Mention(Struct, frozen=True, array_like=True, omit_defaults=True):
    """What turnfold's own text holds of an earlier message."""

    seq: int
    how: Literal[
        "thread", "thread-clipped", "kept", "excerpt", "line", "reminder", "brief", "brief-clipped"
    ]
    lines: tuple[int, ...] = ()
    """For excerpts: the first and last line of each, counted from 1. A web page's have none."""


class Entry(Struct, frozen=True, array_like=True, omit_defaults=True):
    """One item of a prompt: a recorded message (`seq`), or `text` that turnfold wrote.

    "unknown" stands in for a missing result. "pause" follows an assistant turn that ended a
    prompt, and shows only in a format that cannot end on one.
    """

    kind: EntryKind
    tokens: int
    seq: int = 0
    parts: tuple[int, ...] | None = None
    """Which of the message's parts are shown here; None for all.

    A system message, or a notice that quotes a message, names them if it may go as it came.
    """
    edits: dict[int, Edit] | None = None
    why: str = ""
    """Why it was edited or moved."""
    text: str = ""
    call_id: str = ""
    joins: bool = False
    """Whether this notice is sent as the end of the entry before it."""
    mentions: tuple[Mention, ...] = ()
    """What this notice quotes."""
    lasts: bool = False
    """Whether the next fold is likely to start with all up to here, so that it is worth caching."""


class Folded(ContextEvent, frozen=True, tag="fold.made"):
    """A prompt built afresh, which later ones extend. A context's first may have no `reason`."""

    reason: str
    entries: tuple[Entry, ...]
    spans: tuple[Span, ...]
    system: tuple[int, ...] = ()
    tools: int = 0
    tools_tokens: int = 0
    counter: int = 0
    mentions: tuple[Mention, ...] = ()
    summary: str = ""
    focus: bool = False
    writer: int = 0
    """The `WRITER_VERSION` of the code that made it."""
    story: bytes = b""
    """What the next fold starts from. It is a cache, in a form that is the fold's own."""
    figures: tuple[tuple[str, int], ...] = ()
    """The numbers behind the decision, each with its label."""
    continues: int = 0
    """For a branch's first prompt: the parent's prompt, whose entries come before `entries`."""


class Prompted(ContextEvent, frozen=True, tag="prompt.built"):
    """The fold at `base`, then what each prompt since has `added`."""

    number: int
    base: int
    upto: int
    """The newest message of the history at the time."""
    tokens: int
    """The size as the provider is expected to count it. The other sizes are uncorrected."""
    budget: int
    sizes: tuple[int, int, int, int]
    """Tools and system prompt; standing context and ledger; thread and excerpts; messages."""
    cached: int
    """The prefix shared with the prompt before."""
    full: int
    """The size of sending everything."""
    added: tuple[Entry, ...] = ()
    reason: str = ""
    """Why this prompt was folded, if it was."""
    at: float = 0.0
    """Under `auto`: when it was built, in seconds by the conversation's clock."""
    rent: int = 0
    """The tokens sent since the last fold, beyond what a fold would have kept."""


class Served(Event, frozen=True, tag="request.served"):
    """A request with this idempotency key has recorded `messages`, and must not again."""

    idempotency_key: str
    digest: str
    messages: tuple[int, ...] = ()

    @property
    def key(self) -> str:
        return self.idempotency_key
