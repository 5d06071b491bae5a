"""This module makes a ledger in PostgreSQL, which a machine and a cluster share, and reads one."""

import psycopg
from psycopg import sql

from tests.released import folders, state


def keep(machine, policy, postgres):
    """Return a new ledger's address, and what the reports say of it."""
    machine.environment["GIVEWAY_DATABASE"] = address = postgres.new_database()
    state.run_jobs(machine, policy)
    state.stop(machine)
    state.write_as_a_cluster(address)
    return address, answers(machine, address)


def answers(machine, address):
    return {"report": state.statement(machine)} | state.ledgers(machine, address)


def dump(machine, postgres, address):
    """Return plain SQL, without pg_dump's comments and the lines that only its own psql knows."""
    lines = postgres.dump(address).splitlines(keepends=True)
    needless = ("--", "\n", "\\restrict ", "\\unrestrict ")
    text = "".join(line for line in lines if not line.startswith(needless))
    return folders.anonymous(text, machine.folder)


def rows_in(address):
    """Return each table's rows, as dicts."""
    with psycopg.connect(address, row_factory=psycopg.rows.dict_row) as connection:
        tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        everything = sql.SQL("SELECT * FROM {}")
        return {
            name: connection.execute(everything.format(sql.Identifier(name))).fetchall()
            for name in {table["tablename"] for table in tables} - {"ledger_version"}
        }
