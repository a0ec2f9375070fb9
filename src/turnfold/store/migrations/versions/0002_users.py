"""Conversations are found by user and project, and can hold quotes of each other."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, ForeignKey, Integer, LargeBinary, Text, text

from turnfold.store import codec

revision = "0002"
down_revision = "0001"

_TABLE = "turnfold_conversations"
_KEY: dict[str, Any] = {"primary_key": True, "autoincrement": False}
_NEWEST = "SELECT {} FROM turnfold_events WHERE conversation = id ORDER BY seq DESC LIMIT 1"
# Only a setting's event names a project. None of those is long enough to have blobs, as a pin may.
_SETTINGS = "SELECT conversation, body FROM turnfold_events WHERE topic = 'settings' ORDER BY seq"


def _conversation(name: str, **options: Any) -> Column[int]:
    return Column(name, Integer, ForeignKey(f"{_TABLE}.id", ondelete="CASCADE"), **options)


def upgrade() -> None:
    if op.get_bind().dialect.name == "postgresql":
        op.alter_column(_TABLE, "name", type_=Text(collation="C"))
    for name in ("owner", "project"):
        op.add_column(_TABLE, Column(name, Text, nullable=False, server_default=""))
    for name, source in (("head", "seq"), ("updated", "time")):
        op.add_column(_TABLE, Column(name, BigInteger, nullable=False, server_default="0"))
        op.execute(f"UPDATE {_TABLE} SET {name} = coalesce(({_NEWEST.format(source)}), 0)")
    _copy_projects()
    op.create_index(f"{_TABLE}_by_owner", _TABLE, ["owner", "project"])
    op.create_index(f"{_TABLE}_by_project", _TABLE, ["project"])

    op.create_table(
        "turnfold_quotes",
        _conversation("conversation", **_KEY),
        Column("digest", LargeBinary, primary_key=True),
        _conversation("source", nullable=False),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_index("turnfold_quotes_by_source", "turnfold_quotes", ["source"])

    # Both are caches. Snapshots go by other names now, and an index may cover a user.
    op.execute("DELETE FROM turnfold_snapshots")
    op.drop_table("turnfold_segments")
    op.create_table(
        "turnfold_segments",
        _conversation("conversation", **_KEY),
        Column("scope", Text, **_KEY),
        Column("version", Integer, **_KEY),
        Column("shard", Integer, **_KEY),
        Column("number", BigInteger, **_KEY),
        Column("body", LargeBinary, nullable=False),
    )


def _copy_projects() -> None:
    connection, projects = op.get_bind(), {}
    for conversation, body in connection.execute(text(_SETTINGS)):
        try:
            event = codec.decode(body, dict)
        except codec.DAMAGE:  # a long pin, or damage that `turnfold check` will report
            continue
        if event.get("type") == "settings.changed" and "project" in event:
            projects[conversation] = event["project"]
    update = text(f"UPDATE {_TABLE} SET project = :project WHERE id = :id")
    for conversation, project in projects.items():
        connection.execute(update, {"project": project, "id": conversation})
