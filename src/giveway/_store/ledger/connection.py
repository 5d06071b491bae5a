"""This module connects to the ledger's database."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from giveway._protocol.errors import UserError
from giveway._store.database import FileState, migrate, put_back, sqlite_engine

MIGRATIONS = Path(__file__).with_name("migrations")
_TAKE_WRITER_LOCK = sa.text("SELECT pg_advisory_xact_lock(29107348425171321)")
_CONNECTION_TIMEOUTS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "30000",
    "keepalives_idle": "10",
}
_NOT_A_PATH = re.compile(r"(^|\s)(host|dbname|user|password)\s*=|:.*@")
_TRANSACTION_TIMEOUTS = {
    "statement_timeout": "120s",
    "lock_timeout": "120s",
    "idle_in_transaction_session_timeout": "30s",
}


class LedgerError(UserError):
    """The ledger is missing, or cannot be reached."""

    def __init__(self, message: str) -> None:
        super().__init__(message, exit_code=69)


class Ledger:
    """A Ledger is a handle on the database. It connects on first use, and after any failure."""

    def __init__(self, address: str) -> None:
        """`address` is a PostgreSQL URL, or the path of an SQLite file."""
        self._url = _parse_address(address)
        self._engine: sa.Engine | None = None
        self.is_shared = self._url.get_backend_name() == "postgresql"
        """Whether it is in PostgreSQL, where several schedulers may write to it."""
        public_url = self._url.set(drivername="postgresql", query={}).render_as_string()
        self.name = public_url if self.is_shared else str(self._url.database)
        """What messages call it. This has no password in it."""
        self._is_migrated = False

    def close(self) -> None:
        if self._engine:
            self._engine.dispose()

    def put_back(self) -> None:
        """Write the ledger's file again if it was removed. If it was replaced, use the new one."""
        if self.is_shared or not (self._engine and self._is_migrated):
            return
        if put_back(self._engine, Path(self.name)) is FileState.REPLACED:
            self._is_migrated = False
            self.close()

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """Open a transaction that excludes other writers. The ledger is created if need be."""
        with self._connected(create=True) as engine, engine.begin() as connection:
            if self.is_shared:
                # A leader that freezes in the middle must not keep the next one out.
                self._set_timeouts(connection, _TRANSACTION_TIMEOUTS)
                connection.execute(_TAKE_WRITER_LOCK)
            if not self._is_migrated:
                # An index on a large table would be timed out at every try, and never be made.
                self._set_timeouts(connection, {"statement_timeout": "0"})
                migrate(connection, MIGRATIONS, self.name)
                self._set_timeouts(connection, _TRANSACTION_TIMEOUTS)
            yield connection
        self._is_migrated = True

    def _set_timeouts(self, connection: sa.Connection, timeouts: dict[str, str]) -> None:
        """Set PostgreSQL's timeouts for the rest of the transaction. SQLite has none."""
        if self.is_shared:
            for name, value in timeouts.items():
                connection.execute(sa.select(sa.func.set_config(name, value, True)))

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """Open a transaction that needs no right to write, unless the ledger must be migrated."""
        with self._connected(create=False) as engine, engine.begin() as connection:
            if not self._is_migrated:
                if not sa.inspect(connection).has_table("ledger_version"):
                    raise LedgerError(
                        f"{self.name} holds no ledger. Name the database that 'serve' uses."
                    )
                migrate(connection, MIGRATIONS, self.name)
            yield connection
        self._is_migrated = True

    @contextlib.contextmanager
    def _connected(self, *, create: bool) -> Iterator[sa.Engine]:
        try:
            if self._engine is None:
                self._engine = self._open(create=create)
            yield self._engine
        except (sa.exc.DBAPIError, OSError) as error:
            self._is_migrated = False
            self.close()
            lines = str(getattr(error, "orig", None) or error).splitlines()
            cause = lines[0] if lines else ""
            raise LedgerError(f"the ledger in {self.name} cannot be used: {cause}") from None

    def _open(self, *, create: bool) -> sa.Engine:
        if self.is_shared:
            url = self._url.set(query=_CONNECTION_TIMEOUTS | dict(self._url.query))
            return sa.create_engine(url, hide_parameters=True, pool_pre_ping=True)
        path = Path(self.name)
        if create:
            path.parent.mkdir(parents=True, exist_ok=True)
        elif not path.exists():
            raise LedgerError(f"there is no ledger at {path}. Run a server, or give --database.")
        return sqlite_engine(path)


def _parse_address(address: str) -> sa.URL:
    scheme, is_url, rest = address.partition("://")
    advice = "Write postgresql://USER:PASSWORD@HOST/DATABASE, or the path of an SQLite file."
    # These would be read as a path or a host, which messages show, password and all.
    if _NOT_A_PATH.search(scheme):
        raise UserError(f"the database is named by neither a URL nor a path. {advice}")
    if not is_url or scheme == "sqlite":
        path = Path(rest.removeprefix("/") if is_url else address).expanduser().absolute()
        return sa.URL.create("sqlite", database=str(path))
    if rest.count("@") > 1:
        raise UserError("the database's URL has more than one @. Write one in a password as %40.")
    if scheme.partition("+")[0] not in ("postgres", "postgresql"):
        raise UserError(f"the ledger cannot be kept in '{scheme[:30]}'. {advice}")
    if not importlib.util.find_spec("psycopg"):
        raise UserError("PostgreSQL needs psycopg. Install Giveway with its extra 'postgres'.")
    try:
        return sa.make_url(address).set(drivername="postgresql+psycopg")
    except (sa.exc.ArgumentError, ValueError):
        raise UserError(f"the database's URL cannot be read. {advice}") from None
