"""The full-text index.

It is a cache of the log, brought up to date when a search is made, so appending pays nothing.
"""

import re

from sqlalchemy import bindparam, select, text, update

from turnfold.events.log import Log
from turnfold.events.sources import Hit
from turnfold.messages import safe_text, shorten
from turnfold.store.database import Database
from turnfold.store.schema import conversations

_BATCH = 500
_THIS = conversations.c.id == bindparam("conversation")
_INDEXED = select(conversations.c.indexed).where(_THIS)
_MARK = update(conversations).where(_THIS).values(indexed=bindparam("seq"))
_UNMARK = update(conversations).values(indexed=0)
_ADD = text("INSERT INTO turnfold_search (rowid, terms) VALUES (:row, :terms)")
_CLEAR = text("INSERT INTO turnfold_search (turnfold_search) VALUES ('delete-all')")
_MATCH = text(
    "SELECT rowid - :first FROM turnfold_search WHERE turnfold_search MATCH :query "
    "AND rowid BETWEEN :first AND :last ORDER BY rank LIMIT :size"
)


def find(database: Database, conversation: int, log: Log, query: str, limit: int) -> list[Hit]:
    """The conversation's best matches. Call it outside any block of the log."""
    words = list(dict.fromkeys(re.findall(r"[^\W_]+", query.lower())))[:64]
    if not words:
        return []
    while _index_some(database, conversation, log):
        pass
    first, match = conversation << 32, " OR ".join(f'"{word}"' for word in words)
    with log.reading():
        rows = database.run(_MATCH, query=match, first=first, last=first + log.head, size=limit)
        found = [message for (seq,) in rows if (message := log.get(seq).message)]
    return [Hit(m.ref, shorten(m.text, 200), m.role, m.context) for m in found]


def forget(database: Database, conversation: int) -> None:
    """Erase a conversation's terms for certain, by emptying the index. It fills again on use."""
    if database.run(_INDEXED, conversation=conversation)[0][0]:
        database.run(_CLEAR)
        database.run(_UNMARK)


def _index_some(database: Database, conversation: int, log: Log) -> bool:
    with log.writing():
        done = database.run(_INDEXED, conversation=conversation)[0][0]
        upto = min(log.head, done + _BATCH)
        for record in log.read("message", after=done, upto=upto):
            if record.message:
                terms = safe_text(record.message.text)
                database.run(_ADD, row=(conversation << 32) + record.seq, terms=terms)
        database.run(_MARK, conversation=conversation, seq=upto)
        return upto < log.head
