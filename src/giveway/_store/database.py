"""This module opens a database, and migrates it to this version's schema."""

import contextlib
import os
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from giveway._protocol.errors import UserError

_MIGRATIONS = Path(__file__).with_name("migrations")


def sqlite_engine(path: Path) -> sa.Engine:
    """Return an engine whose commits are durable, on a file that only its owner can read."""
    # It may hold jobs' environments. SQLite gives its side files the same mode.
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600))
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)), hide_parameters=True)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        # The driver's own transactions leave DDL out, which would let a migration half apply.
        connection.isolation_level = None
        for pragma in (
            "journal_mode=WAL",
            "synchronous=FULL",
            "foreign_keys=ON",
            "secure_delete=ON",
        ):
            connection.execute(f"PRAGMA {pragma}")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    return engine


def migrate(connection: sa.Connection, migrations: Path, name: object) -> None:
    """Apply the migrations that the database lacks. An error calls the database `name`."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(migrations).replace("%", "%%"))
    try:
        command.upgrade(config, "head")
    except CommandError:
        raise UserError(f"{name} was written by a newer Giveway. Upgrade to open it.") from None


def open_database(path: Path) -> sa.Engine:
    """Open the job store's database, creating or migrating it as needed."""
    engine = sqlite_engine(path)
    try:
        with engine.begin() as connection:
            migrate(connection, _MIGRATIONS, path)
    except sa.exc.DBAPIError as error:
        raise UserError(
            f"{path} cannot be opened: {error.orig}. It has been left as it is. "
            "Check the disk, restore the file, or move it away to start afresh."
        ) from None
    return engine
