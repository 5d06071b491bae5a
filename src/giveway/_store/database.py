"""This module opens a database, and migrates it to this version's schema."""

import contextlib
import logging
import os
import sqlite3
from enum import Enum, auto
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from alembic.util import CommandError

from giveway._protocol.errors import UserError

log = logging.getLogger(__name__)

MIGRATIONS = Path(__file__).with_name("migrations")
FROM_A_NEWER_VERSION = "was written by a newer Giveway"
_SUFFIXES = ("", "-wal", "-shm")


class FileState(Enum):
    """This is what has become of the files of an SQLite database since they were opened."""

    IN_PLACE = auto()
    REMOVED = auto()
    REPLACED = auto()


def sqlite_engine(path: Path) -> sa.Engine:
    """Return an engine whose commits are durable, on a file that only its owner can read."""
    # It may hold jobs' environments. SQLite gives its side files the same mode.
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600))
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)), hide_parameters=True)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, pool_entry: Any) -> None:
        # The driver's own transactions leave DDL out, which would let a migration half apply.
        connection.isolation_level = None
        for pragma in (
            "journal_mode=WAL",
            "synchronous=FULL",
            "foreign_keys=ON",
            "secure_delete=ON",
            "schema_version",  # This reads, which opens the side files.
        ):
            connection.execute(f"PRAGMA {pragma}").fetchall()
        pool_entry.info["inodes"] = _inodes(path.resolve())

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    return engine


def put_back(engine: sa.Engine, path: Path) -> FileState:
    """Write an open database to `path` again if a file of it was removed. Say how it was found.

    SQLite would go on writing to the removed file, and all of that would be lost on closing it.
    If the file was replaced, it is left as it is, and the engine must be disposed of.
    """
    path = path.resolve()  # SQLite keeps the side files beside the target of a link.
    copy = Path(f"{path}.partial")
    try:
        connection = engine.connect()
    except sa.exc.DBAPIError as error:
        raise OSError(f"{path}: {error.orig}") from None
    with connection:
        opened = connection.info["inodes"]
        found = _inodes(path)
        if found == opened:
            return FileState.IN_PLACE
        if found[""] not in (None, opened[""]):
            # Our side files would be taken for the new file's, and would corrupt it.
            for suffix in _SUFFIXES:
                if found[suffix] == opened[suffix]:
                    Path(f"{path}{suffix}").unlink(missing_ok=True)
            return FileState.REPLACED
        source: Any = connection.connection.driver_connection
        try:
            copy.unlink(missing_ok=True)
            copy.touch(0o600)
            with contextlib.closing(sqlite3.connect(copy)) as target:
                source.backup(target)
        except sqlite3.Error as error:
            copy.unlink()
            raise OSError(f"{path}: {error}") from None
    engine.dispose()
    for suffix in _SUFFIXES[1:]:
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    copy.replace(path)
    with contextlib.suppress(sa.exc.DBAPIError):
        engine.connect().close()  # The pool keeps it, and so could put the file back again.
    log.warning("%s was removed, and has been put back. To be rid of it, stop the server.", path)
    return FileState.REMOVED


def _inodes(path: Path) -> dict[str, int | None]:
    inodes: dict[str, int | None] = dict.fromkeys(_SUFFIXES)
    for suffix in _SUFFIXES:
        with contextlib.suppress(FileNotFoundError):
            inodes[suffix] = os.stat(f"{path}{suffix}").st_ino
    return inodes


def migrate(connection: sa.Connection, migrations: Path, name: object) -> None:
    """Apply the migrations that the database lacks. An error calls the database `name`."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(migrations).replace("%", "%%"))
    try:
        command.upgrade(config, "head")
    except CommandError:
        raise UserError(f"{name} {FROM_A_NEWER_VERSION}. Upgrade to open it.") from None


def find_fault(path: Path, migrations: Path, version_table: str) -> str | None:
    """Say what is wrong with an SQLite file, as in "is damaged". Its content is not changed."""
    try:
        with _open_to_read(path) as database:
            if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                return "is damaged"
            if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                return None  # A server fills an empty one.
            versions = {row[0] for row in database.execute(f"SELECT * FROM {version_table}")}
    except sqlite3.Error as error:
        return f"is damaged or unreadable: {error}"
    known = {script.revision for script in ScriptDirectory(str(migrations)).walk_revisions()}
    return None if versions <= known else FROM_A_NEWER_VERSION


def _open_to_read(path: Path) -> contextlib.closing[sqlite3.Connection]:
    # Merely reading would create side files, but those that exist hold the latest changes.
    mode = "mode=ro" if os.path.exists(f"{path.resolve()}-wal") else "immutable=1"
    return contextlib.closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True))


def _copy_in_memory(path: Path) -> sqlite3.Connection:
    copy = sqlite3.connect(":memory:")
    with _open_to_read(path) as database:
        database.backup(copy)
    return copy


def open_database(path: Path, *, as_copy: bool = False) -> sa.Engine:
    """Open the job store's database or a copy of it, creating or migrating that as needed."""
    if as_copy:
        engine = sa.create_engine(
            "sqlite://", creator=lambda: _copy_in_memory(path), poolclass=sa.StaticPool
        )
    else:
        engine = sqlite_engine(path)
    try:
        with engine.begin() as connection:
            migrate(connection, MIGRATIONS, path)
    except sa.exc.DBAPIError as error:
        raise unreadable(path, error) from None
    return engine


def unreadable(path: Path, error: sa.exc.DBAPIError) -> UserError:
    return UserError(
        f"{path} cannot be opened: {error.orig}. It has been left as it is. Check the disk, "
        f"restore the file, or move {path.name}* away, which forgets the jobs that are not running."
    )
