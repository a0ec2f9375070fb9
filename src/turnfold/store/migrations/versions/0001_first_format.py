"""The first format. A migration spells its tables out, so that it never changes with `schema`."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Integer, LargeBinary, Text

revision = "0001"
down_revision = None


def _key(name: str, kind: Any, *references: ForeignKey) -> Column[Any]:
    return Column(name, kind, *references, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _of_conversation(table: str, *columns: Column[Any]) -> None:
    owner = _key(
        "conversation", Integer, ForeignKey("turnfold_conversations.id", ondelete="CASCADE")
    )
    op.create_table(table, owner, *columns, _required("body", LargeBinary))


def upgrade() -> None:
    op.create_table(
        "turnfold_conversations",
        Column("id", Integer, primary_key=True),
        Column("name", Text, nullable=False, unique=True),
        sqlite_autoincrement=True,
    )
    _of_conversation(
        "turnfold_events",
        _key("seq", BigInteger),
        _required("time", BigInteger),
        _required("topic", Text),
        _required("key", LargeBinary),
    )
    op.create_index(
        "turnfold_events_by_topic", "turnfold_events", ["conversation", "topic", "key", "seq"]
    )
    _of_conversation("turnfold_blobs", _key("digest", LargeBinary))
    _of_conversation(
        "turnfold_snapshots",
        _key("view", Text),
        _key("key", LargeBinary),
        _key("seq", BigInteger),
        _required("version", Integer),
    )
    _of_conversation(
        "turnfold_segments",
        _key("version", Integer),
        _key("shard", Integer),
        _key("upto", BigInteger),
    )
    op.create_table(
        "turnfold_projects",
        _key("id", Text),
        _required("total_tokens", BigInteger),
        _required("revision", BigInteger),
        _required("withdrawn", BigInteger),
    )
    op.create_table(
        "turnfold_items",
        _key("project", Text, ForeignKey("turnfold_projects.id")),
        _key("id", Text),
        _required("position", BigInteger),
        _required("revision", BigInteger),
        _required("name", Text),
        _required("type", Text),
        _required("tokens", BigInteger),
        _required("pinned", Boolean),
        _required("created", BigInteger),
        Column("document", Text),
        Column("content", LargeBinary),
    )
