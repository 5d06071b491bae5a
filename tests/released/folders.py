"""These helpers copy what a release stored, with nothing that tells of the machine that made it."""

import contextlib
import os
import sqlite3
import sys
from pathlib import Path

from giveway._protocol.run_files import boot_id

PLACE, PYTHON, HOST = "/srv/giveway", "/opt/giveway/bin/python", "gpu-server"
RENAME_THE_HOST = f"""
import os
named = os.uname_result(["Linux", "{HOST}", "", "", ""])
os.uname = lambda: named
"""


def anonymous(text, folder):
    """Return a text as if `folder` had been at PLACE."""
    text = text.replace(str(folder), PLACE).replace(sys.executable, PYTHON)
    return text.replace(boot_id(), "an earlier boot")


def located(text, folder):
    return text.replace(PLACE, str(folder)).replace(PYTHON, sys.executable)


def packed(folder):
    """Return a folder's files and links as JSON, since a package cannot hold links to nowhere."""
    files = {}
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        if path.is_symlink():
            files[name] = {"link": anonymous(os.readlink(path), folder)}
        elif path.is_file():
            files[name] = {"text": anonymous(path.read_bytes().decode("latin-1"), folder)}
    return files


def unpack(files, folder):
    """Write those files out, as if they had been made in this folder by this Python."""
    for name, file in files.items():
        [content] = file.values()
        content = located(content, folder)
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.parent.chmod(0o700)
        if "link" in file:
            path.symlink_to(content)
        else:
            path.write_bytes(content.encode("latin-1"))
            path.chmod(0o600)
    return folder


def copy_state(source, target):
    """Copy the plain files of a state folder. The databases get small pages, to stay small."""
    for path in (path for path in source.rglob("*") if path.is_file() and path.stat().st_size):
        (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".db":
            with opened(path) as old, opened(copy) as new:
                rows = anonymous("\n".join(old.iterdump()), source.parent)
                new.executescript(f"PRAGMA page_size=512; PRAGMA journal_mode=WAL; {rows}")
        elif path.suffix == ".json" or path.name in ("started", "ended"):
            copy.write_text(anonymous(path.read_text(), source.parent))
        elif path.suffix not in (".db-wal", ".db-shm", ".lock"):
            copy.write_bytes(path.read_bytes())


def opened(database):
    return contextlib.closing(sqlite3.connect(database))


def rows_in(database: Path):
    """Return each table's rows, as dicts."""
    with opened(database) as connection:
        connection.row_factory = sqlite3.Row
        names = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {
            name: list(map(dict, connection.execute(f"SELECT * FROM {name}")))
            for [name] in names
            if name != "alembic_version"
        }
