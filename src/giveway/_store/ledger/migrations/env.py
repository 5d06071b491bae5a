"""Run by Alembic, on the connection and inside the transaction that `database` opened."""

from alembic import context

connection = context.config.attributes["connection"]
context.configure(connection=connection, render_as_batch=True, version_table="ledger_version")
context.run_migrations()
