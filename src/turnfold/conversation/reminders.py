"""Joining a reminder of what was folded to a user's question about it."""

from collections.abc import Callable, Sequence

from turnfold.conversation.core import Core
from turnfold.events.core import Entry
from turnfold.fold.items import Item
from turnfold.fold.reminding import Cue, remind
from turnfold.fold.showing import show
from turnfold.fold.steps import Step
from turnfold.state.history import message_of


def reminder(
    core: Core,
    context: str,
    ask: Item,
    before: Sequence[Entry],
    room: int,
    earlier: Callable[[], Sequence[Step]],
) -> Entry | None:
    """`before` is the rest of the prompt. It runs inside a block of the log, and only reads."""
    if not (cue := Cue(ask)):
        return None
    shown = (show(entry, lambda seq: message_of(core.log.get(seq))) for entry in before)
    return remind(cue, earlier(), "\n".join(message.text for message in shown), room, core.count)
