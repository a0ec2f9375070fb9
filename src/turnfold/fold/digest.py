"""The digest: a line for each earlier step that matters, and excerpts chosen for likely use."""

from collections.abc import Callable, Sequence

from turnfold.events.core import Entry, Mention
from turnfold.fold import wording
from turnfold.fold.steps import Step
from turnfold.messages import fence, shorten
from turnfold.tokens import MESSAGE_OVERHEAD, Count


def write_digest(
    steps: Sequence[Step],
    first: int,
    in_brief: set[int],
    summary: str,
    spent: Callable[[int], bool],
    room: int,
    count: Count,
) -> tuple[list[Entry], list[Mention]]:
    """A digest of the steps before `first`, within `room`."""
    items = [p.item for step in steps[:first] for p in step.pieces if p.item.seq not in in_brief]
    items = items[-(room // 30 + 1) :]
    while items:
        lines = [f"{item.message.ref} {shorten(item.message.text, 100)}" for item in items]
        text = wording.DIGEST + "\n" + fence("\n".join([summary, *lines]))
        if (tokens := MESSAGE_OVERHEAD + count(text)) <= room:
            return [Entry("digest", tokens, text=text)], [Mention(i.seq, "line") for i in items]
        items = items[len(items) // 8 + 1 :]
    return [], []
