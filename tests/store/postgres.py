"""A real PostgreSQL on loopback."""

import contextlib
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support import free_port, lacking


class Postgres(contextlib.AbstractContextManager):
    """This server lives in a scratch folder, which is removed on exit."""

    def __init__(self):
        debians = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        found = shutil.which("initdb") or (debians and debians[-1]) or lacking("PostgreSQL")
        self._programs = Path(found).resolve().parent
        self._port = free_port()
        self._folder = Path(tempfile.mkdtemp(prefix="giveway-postgres-"))
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(self._folder, self._user)
        self._names = itertools.count()
        self._run("initdb", "--auth=trust", "--username=giveway", "--no-sync", "--encoding=UTF8")
        self.start()

    def __exit__(self, *_):
        with contextlib.suppress(subprocess.CalledProcessError):
            self.crash()
        shutil.rmtree(self._folder)

    def _run(self, program, *words):
        command = [self._programs / program, "-D", self._folder / "data", *words]
        subprocess.run(command, user=self._user, cwd="/", check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-p {self._port} -h 127.0.0.1 -k {self._folder} -c fsync=off"
        self._run("pg_ctl", "-o", options, "-l", self._folder / "log", "start")

    def crash(self):
        self._run("pg_ctl", "-m", "immediate", "stop")

    def new_database(self):
        server = f"postgresql://giveway:hush@127.0.0.1:{self._port}"
        name = f"d{next(self._names)}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def dump(self, address):
        command = [self._programs / "pg_dump", "--no-owner", "--no-privileges", address]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def restore(self, dump):
        """Return the address of a new database that has what is in this file."""
        address = self.new_database()
        options = ["--no-psqlrc", "--set=ON_ERROR_STOP=1", f"--file={dump}"]
        command = [self._programs / "psql", *options, address]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return address
