"""How a kind of state takes part in prompts and in tool calls."""

from collections.abc import Callable, Sequence
from datetime import datetime

from msgspec import Struct

from turnfold.events.log import Event, Record
from turnfold.messages import Json, ToolCall


class Section(Struct, frozen=True):
    """A labelled piece of a brief, or a notice. The fold shortens it when room is short.

    `title` and `advice` are in turnfold's voice, so they never hold recorded text. `text` is fenced
    as a quotation, unless `quoted` is false because the user or the developer wrote it.
    """

    title: str
    text: str
    advice: str = ""
    quoted: bool = True
    required: bool = False
    """Whether it must be sent whole, as pins are."""
    note: str = ""
    """A remark for `explain()`, such as what the source left out. The model does not see it."""


class Hit(Struct, frozen=True):
    """A search result. `recall(ref)` gives its whole text."""

    ref: str
    snippet: str
    role: str = ""
    context: str = ""
    line: int = 1
    """Where the snippet starts in the recalled text."""
    source: str = ""
    """For a tool's result, the call that produced it."""
    taken_back: bool = False
    conversation: str = ""
    """For a hit from memory, the other conversation's name. Such a hit also has its `time`."""
    time: datetime | None = None


class Source:
    """Hooks that do nothing until they are overridden. They run inside a block of the log.

    Only `refresh` and `answer` write.
    What `sections` and `notices` want recorded, such as what the model has
    been told, they return as events beside their text. Those are appended with the prompt.
    """

    tool: Json | None = None
    """The schema, in OpenAI Chat shape, of a tool that `answer` serves."""

    def refresh(self) -> None:
        """Record what has changed in the world. It runs before a prompt is decided, in no block."""

    def sections(self, context: str, tokens: int) -> Sequence[Section | Event]:
        """This source's part of a new brief, aiming at no more than `tokens`."""
        return []

    def notices(
        self, context: str, since: int, unsent: Sequence[Record], tokens: int
    ) -> Sequence[Section | Event]:
        """What to tell the model of events after `since`, the context's last prompt or 0.

        `unsent` has the newest messages since then. A fold leaves out a notice that has the title
        of one of its sections.
        """
        return []

    def withdrawn(self, context: str, since: int) -> str:
        """Why something that was sent must be taken back, which forces a fold; else empty."""
        return ""

    def rewriter(self) -> Callable[[str], str] | None:
        """A change to make in the text that prompts show, but not in calls' arguments.

        Return the same function for as long as it makes the same change: results are cached.
        """
        return None

    def spent(self, context: str) -> Callable[[int], bool] | None:
        """Tells by `seq` which messages have served their purpose, and are folded first."""
        return None

    def refusal(self, context: str, call: ToolCall) -> str:
        """Why `dispatch` must not run this call, in words for the model; else empty."""
        return ""

    def answer(self, context: str, arguments: Json) -> str:
        """Run `tool`. A `TurnfoldError` becomes an error result."""
        raise NotImplementedError

    def recall(self, ref: str) -> str | None:
        """The text behind a ref that this source gave out."""
        return None
