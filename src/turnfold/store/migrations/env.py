"""Alembic's entry point. `upgrade.migrate` passes it a connection that holds the write lock."""

from alembic import context

from turnfold.store.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
