"""Real stores for tests: SQLite files, and a PostgreSQL server of their own on loopback."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

PASSWORD = "open-sesame"
NO_POSTGRES = "PostgreSQL's programs are not installed (on Debian: apt-get install postgresql)"
_SETTINGS = ("fsync=off", "full_page_writes=off", "autovacuum=off", "shared_buffers=32MB")


def postgres_programs():
    """The folder that holds `initdb` and `postgres`, or None."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    found = shutil.which("initdb") or (debian and debian[-1])
    return Path(found).resolve().parent if found else None


class Postgres:
    """A throwaway server. It does not sync to disk, so it survives its own crash only."""

    def __init__(self):
        self._programs = postgres_programs()
        self._folder = Path(tempfile.mkdtemp(prefix="turnfold-postgres-"))
        self._numbers = itertools.count()
        self._user = {}
        self._server = None
        secret = self._folder / "password"
        secret.write_text(PASSWORD)
        if os.geteuid() == 0:  # the server refuses to run as root
            self._user = {"user": "postgres", "group": "postgres", "extra_groups": []}
            for path in (self._folder, secret):
                shutil.chown(path, "postgres")
        options = ["--username=tester", f"--pwfile={secret}", "--auth=password", "--no-sync"]
        subprocess.run(
            [self._programs / "initdb", "data", *options, "--encoding=UTF8", "--locale=C"],
            cwd=self._folder,
            check=True,
            capture_output=True,
            **self._user,
        )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop(crash=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def start(self):
        import psycopg

        settings = (*_SETTINGS, "listen_addresses=127.0.0.1", "unix_socket_directories=")
        options = [f"--{setting}" for setting in (*settings, "max_connections=300")]
        log = self._folder / "log"
        with log.open("ab") as output:
            self._server = subprocess.Popen(
                [self._programs / "postgres", "-D", "data", "-p", str(self.port), *options],
                cwd=self._folder,
                stdout=output,
                stderr=output,
                **self._user,
            )
        deadline = time.monotonic() + 120
        while True:
            try:
                return self.execute("SELECT 1")
            except psycopg.OperationalError:
                assert self._server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.03)

    def stop(self, *, crash=False):
        if self._server:
            self._server.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._server.wait(120)
            self._server = None

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def execute(self, sql):
        return query(self.url, sql)

    def new_store(self):
        """The URL of an empty schema, which is far cheaper to make than a database."""
        schema = f"store_{next(self._numbers)}"
        self.execute(f"CREATE SCHEMA {schema}")
        return f"{self.url}?options=-csearch_path%3D{schema}"


def query(store, sql):
    """Run SQL on a store behind turnfold's back, and give its rows."""
    if store.startswith("postgresql:"):
        import psycopg

        connection = psycopg.connect(store, autocommit=True)
    else:
        import sqlite3

        connection = sqlite3.connect(store, isolation_level=None)
    try:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else []
    finally:
        connection.close()


@pytest.fixture(scope="session")
def postgres():
    """This worker's server. A test that stops it must start it again."""
    pytest.importorskip("psycopg")
    if not postgres_programs():
        pytest.skip(NO_POSTGRES)
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """The location of an empty store, once for each engine."""
    if request.param == "sqlite":
        return str(tmp_path / "store.db")
    return request.getfixturevalue("postgres").new_store()
