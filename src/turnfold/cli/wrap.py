"""`turnfold wrap`: run an agent with the proxy in front of its model."""

import gc
import getpass
import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from turnfold.cli.app import Store, app, argument, option, rules_in
from turnfold.cli.clients import Launch, point
from turnfold.cli.serve import (
    HOST,
    ProxyBudget,
    ProxyResults,
    Reserve,
    Timeout,
    Window,
    store_option,
)
from turnfold.cli.terminal import complain
from turnfold.conversation.conversation import existing
from turnfold.conversation.usage import Bill, Charge
from turnfold.errors import InvalidInput, TurnfoldError, needs_extra
from turnfold.installation import program
from turnfold.store.database import Database, connect
from turnfold.text import counted


@app.command(context_settings={"ignore_unknown_options": True})
def wrap(
    command: Annotated[
        list[str], argument("CLIENT [-- ARGUMENTS]", "claude, codex, gemini or any other.")
    ],
    store: Store = None,
    upstream: Annotated[
        str | None, option("URL", "The model's base URL. Default: what the client had.")
    ] = None,
    budget: ProxyBudget = None,
    window: Window = None,
    reserve: Reserve = None,
    timeout: Timeout = None,
    results: ProxyResults = None,
) -> int:
    """Run an agent with turnfold between it and its model."""
    with needs_extra("server"):
        from starlette.applications import Starlette

        from turnfold.server.access import Access
        from turnfold.server.guard import Guard
        from turnfold.server.listener import listen, server_for, url_of
        from turnfold.server.proxy.relay import Proxy

    if not (client := shutil.which(command[0])):
        raise InvalidInput(f"There is no program '{command[0]}'. Install it, or give its path.")
    # The token may end up in a URL, so it is never the user's own, and opens only this proxy.
    access = Access(secrets.token_urlsafe() if os.environ.get("TURNFOLD_TOKEN") else None, HOST)
    with listen(HOST, 0) as listener, tempfile.TemporaryDirectory(prefix="turnfold-") as scratch:
        url = url_of(listener) + ("" if access.knows_owner else f"/t/{access.token}")
        point(launch := Launch([client, *command[1:]], url, upstream, Path(scratch)))
        database = connect(store)
        proxy = Proxy(
            launch.upstreams,
            database,
            owner=_owner(database),
            one_session=launch.one_session,
            timeout=timeout,
            results=rules_in(results),
            budget=budget,
            window=window,
            reserve=reserve,
        )
        guarded = Guard(proxy.before(Starlette()), access=access)
        server, tally = server_for(guarded, drain=2), _Tally()
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        gc.freeze()
        thread.start()
        try:
            status = _run(launch.command, launch.environment)
        finally:
            server.should_exit = True
            thread.join(5)
    with suppress(OSError):  # the terminal may be gone, and the status is still the client's
        tally.report(database, list(proxy.served), store)
    return status


def _owner(database: Database) -> str:
    """Who is calling. It is the same in each run, so that a resumed session is found again."""
    user = str(os.getuid()) if hasattr(os, "getuid") else getpass.getuser()
    return f"{user}@{socket.gethostname() if database.driver.remote else ''}"


def _run(command: list[str], environment: dict[str, str]) -> int:
    """Run the client on this terminal, and give its status as a shell would."""
    child = subprocess.Popen(command, env=environment, close_fds=False)

    def forward(number: int, _: object) -> None:
        # What the keyboard sends has reached the client too, and twice would make it quit.
        is_typed = signal.Signals(number).name in ("SIGINT", "SIGQUIT", "SIGBREAK")
        if not (is_typed and _has_keyboard()):
            with suppress(ProcessLookupError):
                os.kill(child.pid, number)

    for name in ("SIGINT", "SIGQUIT", "SIGBREAK", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, forward)
    if sys.platform == "win32":
        return child.wait()
    signal.signal(signal.SIGTSTP, lambda *_: None)
    while os.WIFSTOPPED(state := os.waitpid(child.pid, os.WUNTRACED)[1]):
        if _has_keyboard():  # stop when the client does, or the shell would go on waiting for us
            os.kill(os.getpid(), signal.SIGSTOP)
    status = child.returncode = os.waitstatus_to_exitcode(state)
    return status if status >= 0 else 128 - status


def _has_keyboard() -> bool:
    if sys.platform == "win32":
        return True
    with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


class _Tally(logging.Handler):
    """Takes the server's log, since the terminal is the client's, and sums it up at the end."""

    def __init__(self) -> None:
        super().__init__()
        self._started = time.time()
        self._folds = 0
        self._notices = Counter[str]()
        logging.getLogger("turnfold.server").setLevel(logging.INFO)
        logging.getLogger().addHandler(self)
        logging.captureWarnings(True)

    def emit(self, record: logging.LogRecord) -> None:
        line = getattr(record, "request", {})
        self._folds += bool(line.get("folded"))
        told = (line.get("notice"), line.get("error"), *line.get("trace", ())[-1:])
        if notice := "; ".join(filter(None, told)):
            self._notices[notice] += 1

    def report(self, database: Database, names: list[str], store: str | None) -> None:
        for notice, times in self._notices.most_common(5):
            complain(f"{counted(times, 'request')}: {notice}")
        if not names:
            return complain("No model call was recorded.")
        charges: list[Charge] = []
        for name in names:
            with suppress(TurnfoldError):
                charges += existing(name, database).usage.charges
        calls, *money = Bill.of(c for c in charges if c.time >= self._started).summary()
        for line in (f"{calls} {counted(self._folds, 'fold')}.", *money):
            complain(line)
        serve = f"{program()} serve{store_option(store)}"
        return complain(f"To see each prompt, run this and open its link: {serve}")
