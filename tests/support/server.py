"""Real servers on loopback for tests: in a thread of this process, or as a process of their own."""

import os
import re
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager

import httpx2
import pytest

from turnfold.server.app import create_app
from turnfold.server.listener import listen, server_for, url_of


@contextmanager
def serving(app):
    """Runs any ASGI application on a free port, and gives its URL."""
    server = server_for(app)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        url = url_of(listener)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(30)


@contextmanager
def server_process(*options, env=None, stderr=subprocess.DEVNULL):
    """Runs `turnfold serve` with these options on a free port. The process has its `url`."""
    command = [sys.executable, "-m", "turnfold", "serve", *options]
    environment = os.environ | {"TURNFOLD_PORT": "0"} | (env or {})
    streams = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True}
    with subprocess.Popen(command, env=environment, **streams) as process:
        try:
            greeting = re.search(r"http://\S+", process.stdout.readline())
            assert greeting, "the server did not start"
            process.url = greeting[0]
            yield process
        finally:
            process.terminate()


@contextmanager
def serving_process(*options, env=None):
    with server_process(*options, env=env) as process:
        yield process.url


def client_for(url, **options):
    # Plain HTTP needs no certificates, and loading them takes longer than most tests.
    return httpx2.Client(base_url=url, timeout=60, trust_env=False, verify=False, **options)


@pytest.fixture
def serve():
    """`serve(store, **options)` starts `create_app` with those, and gives its URL."""
    with ExitStack() as stack:
        yield lambda *store, **options: stack.enter_context(serving(create_app(*store, **options)))


@pytest.fixture
def http(serve, store):
    """A client of a server on the `store` fixture."""
    with client_for(serve(store)) as client:
        yield client
