"""Real stores for tests: SQLite files, and a PostgreSQL server of their own on loopback."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from turnfold.store import codec, schema

PASSWORD = "open-sesame"
NO_POSTGRES = "PostgreSQL's programs are not installed (on Debian: apt-get install postgresql)"
_SETTINGS = ("fsync=off", "full_page_writes=off", "autovacuum=off", "shared_buffers=32MB")


def postgres_programs():
    """The folder that holds `initdb` and `postgres`, or None."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    found = shutil.which("initdb") or (debian and debian[-1])
    return Path(found).resolve().parent if found else None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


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
        self.port = free_port()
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


def everything_in(store):
    """Every value in every row, inflated where it is deflated. For SQLite, its files as well."""
    values = []
    for table in schema.metadata.tables:
        for value in itertools.chain(*query(store, f"SELECT * FROM {table}")):
            values.append(value if isinstance(value, bytes) else str(value).encode())
            with suppress(ValueError, IndexError, zlib.error):
                values.append(codec._unpack(values[-1]))
    if not store.startswith("postgresql:"):
        # By another program: closing the file here would drop SQLite's locks.
        files = [path for path in Path(store).parent.glob(f"{Path(store).name}*") if path.is_file()]
        values.append(subprocess.check_output(["cat", *files]))
    return b"\n".join(values)


@contextmanager
def pgbouncer(postgres):
    """The URL of a new store, behind a PgBouncer that shares one connection by transaction."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        pytest.skip("PgBouncer is not installed (on Debian: apt-get install pgbouncer)")
    port, settings = free_port(), postgres._folder / "pgbouncer.ini"
    postgres.execute(f"CREATE DATABASE pooled_{port}")
    settings.write_text(
        f"[databases]\npooled = host=127.0.0.1 port={postgres.port} dbname=pooled_{port} "
        f"user=tester password={PASSWORD}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
        f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        "pool_mode = transaction\ndefault_pool_size = 1\n"
    )
    with subprocess.Popen([program, settings], stderr=subprocess.PIPE, **postgres._user) as pooler:
        try:
            assert any(b"process up" in line for line in pooler.stderr)
            yield f"postgresql://tester@127.0.0.1:{port}/pooled"
        finally:
            pooler.kill()


@contextmanager
def relay(port, flowing):
    """A port that leads to another, and passes bytes on only while `flowing` is set."""

    def pump(source, target):
        with suppress(OSError), source:
            while data := source.recv(65_536):
                flowing.wait()
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def accept(listener):
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=[listener], daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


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
