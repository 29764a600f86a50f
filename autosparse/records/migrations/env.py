"""Alembic's entry point. `records.connection` runs it inside a transaction that is already open."""

from alembic import context

from autosparse.records.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
