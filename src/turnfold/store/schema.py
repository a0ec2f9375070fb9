"""The tables of the current format. A new store starts here; an older one is migrated to it."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    String,
    Table,
    Text,
    bindparam,
    insert,
    literal_column,
)

FORMAT = "0002"
VERSION_TABLE = "turnfold_format"
ERASED = "\x01"
"""Starts the name of a deleted conversation until its rows are gone. No real name sorts so low."""

metadata = MetaData()


def _conversation() -> Column[int]:
    owner = ForeignKey("turnfold_conversations.id", ondelete="CASCADE")
    return Column("conversation", Integer, owner, primary_key=True, autoincrement=False)


version = Table(  # as Alembic makes it
    VERSION_TABLE,
    metadata,
    Column("version_num", String(32)),
    PrimaryKeyConstraint("version_num", name=f"{VERSION_TABLE}_pkc"),
)

conversations = Table(
    "turnfold_conversations",
    metadata,
    Column("id", Integer, primary_key=True),
    # Names sort by code point on both engines, so that a prefix is a range of the index.
    Column(
        "name", Text().with_variant(Text(collation="C"), "postgresql"), nullable=False, unique=True
    ),
    # The rest repeats what the log says, so that conversations can be found without reading it.
    Column("owner", Text, nullable=False, server_default=""),
    Column("project", Text, nullable=False, server_default=""),
    Column("head", BigInteger, nullable=False, server_default="0"),
    Column("updated", BigInteger, nullable=False, server_default="0"),
    Index("turnfold_conversations_by_owner", "owner", "project"),
    Index("turnfold_conversations_by_project", "project"),
    sqlite_autoincrement=True,  # an id is never used again, so a stale handle finds nothing
)

IS_LIVE = conversations.c.name >= literal_column("' '")

events = Table(
    "turnfold_events",
    metadata,
    _conversation(),
    Column("seq", BigInteger, primary_key=True, autoincrement=False),
    Column("time", BigInteger, nullable=False),
    Column("topic", Text, nullable=False),
    Column("key", LargeBinary, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("turnfold_events_by_topic", "conversation", "topic", "key", "seq"),
)

blobs = Table(
    "turnfold_blobs",
    metadata,
    _conversation(),
    Column("digest", LargeBinary, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

quotes = Table(
    "turnfold_quotes",
    metadata,
    _conversation(),
    Column("digest", LargeBinary, primary_key=True),
    Column("source", Integer, ForeignKey(conversations.c.id, ondelete="CASCADE"), nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("turnfold_quotes_by_source", "source"),
)

snapshots = Table(
    "turnfold_snapshots",
    metadata,
    _conversation(),
    Column("view", Text, primary_key=True),
    Column("key", LargeBinary, primary_key=True),
    Column("seq", BigInteger, primary_key=True, autoincrement=False),
    Column("version", Integer, nullable=False),
    Column("body", LargeBinary, nullable=False),
)

segments = Table(
    "turnfold_segments",
    metadata,
    _conversation(),
    Column("scope", Text, primary_key=True),
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("shard", Integer, primary_key=True, autoincrement=False),
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("body", LargeBinary, nullable=False),
)

projects = Table(
    "turnfold_projects",
    metadata,
    Column("id", Text, primary_key=True),
    Column("total_tokens", BigInteger, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("withdrawn", BigInteger, nullable=False),  # the last revision that took something back
)

items = Table(
    "turnfold_items",
    metadata,
    Column("project", Text, ForeignKey("turnfold_projects.id"), primary_key=True),
    Column("id", Text, primary_key=True),
    Column("position", BigInteger, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("name", Text, nullable=False),
    Column("type", Text, nullable=False),
    Column("tokens", BigInteger, nullable=False),
    Column("pinned", Boolean, nullable=False),
    Column("created", BigInteger, nullable=False),
    Column("document", Text),
    Column("content", LargeBinary),
)


def inserting(table: Table) -> Any:
    """The statement that adds a row, with a parameter for each column."""
    return insert(table).values({column.name: bindparam(column.name) for column in table.c})


def matching(table: Table, *names: str) -> list[Any]:
    """The conditions that these columns equal the parameters of the same names."""
    return [table.c[name] == bindparam(name) for name in names]
