"""Adding what a file holds to a store."""

from collections import Counter
from itertools import count

from turnfold.conversation.conversation import Conversation, existing, open
from turnfold.errors import LONGEST_NAME, InvalidInput, check_name
from turnfold.replay import exports
from turnfold.replay.files import load
from turnfold.replay.transcripts import transcripts_in
from turnfold.store.catalog import listing
from turnfold.store.database import MEMORY, Location, connect


def import_file(
    path: str, store: Location, name: str | None
) -> tuple[list[Conversation], Counter[str]]:
    """The new conversations, and what was left out. The store is opened once all is read."""
    values, left_out = load(path), Counter[str]()
    if exports.is_export(values):
        found = [exports.read_export(values)]
    elif path == "-" and name is None:
        raise InvalidInput("A transcript on standard input has no name. Give one with --name.")
    else:
        found = []
        for transcript in transcripts_in(values):
            found.append(open(as_name(transcript.name), store=MEMORY))
            found[-1].extend(transcript.messages)
            left_out += Counter({**transcript.left_out, "tool schema": len(transcript.tools)})
    names = [conversation.name for conversation in found]
    if name is not None:
        check_name(name, "A conversation's name")
        names = [f"{name}-{n}" for n in range(1, len(found) + 1)] if found[1:] else [name]
    database = connect(store)
    with database.session(write=True):
        for conversation, its_name in zip(found, names, strict=True):
            exports.copy(conversation, database, its_name)
    return [existing(its_name, database) for its_name in names], left_out


def keep(conversation: Conversation, store: Location, name: str | None = None) -> str:
    """Copy a conversation to a store. A name that is taken gets a number."""
    database, base = connect(store), name or conversation.name
    with database.session(write=True):
        taken = {name for name, _ in listing(database, base)}
        names = (f"{base}-{number}" if number > 1 else base for number in count(1))
        free = next(name for name in names if name not in taken)
        exports.copy(conversation, database, free)
    return free


def as_name(text: str) -> str:
    """A conversation's name from a file's, with room left for a number."""
    return "".join(char if char.isprintable() else "_" for char in text)[: LONGEST_NAME - 10]
