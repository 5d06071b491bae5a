"""Alembic runs this script, inside the transaction that `database.migrate` was given."""

from alembic import context

connection = context.config.attributes["connection"]
context.configure(connection=connection, render_as_batch=True, version_table="ledger_version")
context.run_migrations()
