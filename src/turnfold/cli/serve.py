"""`turnfold serve` and `turnfold mcp`, and the way to the inspector from other commands."""

import asyncio
import gc
import sys
import threading
import webbrowser
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from socket import socket
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote, urlencode

import typer

import turnfold
from turnfold.cli.app import Name, Store, app, option, rules_in
from turnfold.cli.terminal import one_line
from turnfold.errors import InvalidInput, needs_extra
from turnfold.installation import for_shell, install_command, program

if TYPE_CHECKING:
    from fastapi import FastAPI

HOST, PORT = "127.0.0.1", 8787


def _option(name: str, metavar: str, help: str, **checks: Any) -> Any:
    """An option of `serve`, which can also come from the environment."""
    return option(metavar, help, envvar=f"TURNFOLD_{name.upper()}", **checks)


ProxyBudget = Annotated[
    str | None, _option("budget", "TOKENS", "The proxy's input tokens. Default: auto.")
]
Window = Annotated[
    str | None, _option("window", "TOKENS", "The model's window, in place of --budget.")
]
Reserve = Annotated[
    str | None, _option("reserve", "TOKENS", "The part of --window kept for the reply.")
]
ProxyResults = Annotated[
    list[str] | None, _option("results", "TOOL=RULE", "As in get_policy=keep,browser_*=latest.")
]
Timeout = Annotated[
    float | None,
    _option("timeout", "SECONDS", "How long the provider may stay silent. Default: 600."),
]


def _port(given: str) -> int:
    # Kubernetes sets TURNFOLD_PORT=tcp://10.0.0.7:80 for a service that is named turnfold.
    number = str(PORT if str(given).startswith("tcp://") else given)
    if not (number.isdecimal() and int(number) <= 65_535):
        raise typer.BadParameter(f"{number!r} is not a number from 0 to 65535.")
    return int(number)


@app.command()
def serve(
    host: Annotated[
        str, _option("host", "ADDRESS", "Beyond loopback, $TURNFOLD_TOKEN must be set.")
    ] = HOST,
    port: Annotated[int, _option("port", "NUMBER", "0 takes a free one.", parser=_port)] = PORT,
    store: Store = None,
    drain: Annotated[
        float, _option("drain", "SECONDS", "How long open requests get after SIGTERM.", min=0)
    ] = 120,
    upstream: Annotated[
        str | None, _option("upstream", "URL", "Also be a proxy for this model provider.")
    ] = None,
    budget: ProxyBudget = None,
    window: Window = None,
    reserve: Reserve = None,
    timeout: Timeout = None,
    results: ProxyResults = None,
) -> None:
    """Serve the HTTP API, the web inspector and the proxy.

    The proxy needs --upstream.
    """
    with needs_extra("server"):
        from turnfold.server.app import create_app
        from turnfold.server.listener import listen, url_of
        from turnfold.server.monitor import StderrLog

    application = create_app(
        store,
        host=host,
        upstream=upstream,
        budget=budget,
        window=window,
        reserve=reserve,
        timeout=timeout,
        results=rules_in(results),
    )
    listener = listen(host, port)
    StderrLog().install()
    _run(application, listener, f"turnfold is serving on {url_of(listener)}", drain=drain)


@app.command()
def mcp(
    name: Name = "default",
    store: Store = None,
    project: Annotated[str | None, option("ID", "Join this project, and serve its items.")] = None,
) -> None:
    """Serve a conversation to an MCP client, over stdio.

    The client gets its recall, search, notes and plan.
    """
    from turnfold.integrations.mcp import create_server, serve_stdio

    asyncio.run(serve_stdio(create_server(turnfold.open(name, store=store, project=project))))


def store_option(store: str | None) -> str:
    """`--store` for a command that is printed. A URL can hold a password, so it is not repeated."""
    if not store:
        return ""
    return f" --store {'URL' if '=' in store or '://' in store else for_shell(store)}"


def print_ways_to_look(name: str, store: str | None) -> None:
    """The commands that show a conversation which has just been saved."""
    where = store_option(store)
    print(one_line(f"  In the terminal:      {program()} show {for_shell(name)} --explain{where}"))
    print(one_line(f"  In the web inspector: {program()} serve{where}"))
    print_inspector_needs()


def print_inspector_needs() -> None:
    if not find_spec("fastapi"):
        print(f"The web inspector first needs: {install_command('server')}")


def require_inspector() -> None:
    """Say that the server's packages are missing before the work, and not after it."""
    with needs_extra("server"):
        import_module("turnfold.server.app")


def open_inspector(store: str | None, name: str, port: int | None = None) -> None:
    """Serve on loopback until interrupted, and show that conversation in the browser."""
    with needs_extra("server"):
        from turnfold.server.app import create_app
        from turnfold.server.listener import listen, url_of

    application = create_app(store)
    try:
        listener = listen(HOST, PORT if port is None else port)
    except InvalidInput:
        if port is not None:
            raise
        listener = listen(HOST, 0)
    page = f"/conversations/{quote(name, safe='')}"
    url = url_of(listener) + page
    opened = url if application.state.access.knows_owner else _link(application, listener, page)
    # A text browser does not return until it is closed, and it needs the server meanwhile.
    threading.Thread(target=webbrowser.open, args=[opened], daemon=True).start()
    _run(application, listener, f"The inspector is at {url}", page=page)


def _link(application: "FastAPI", listener: socket, page: str) -> str:
    """The address of a page. A token that the server made is in it, and one of the user's never."""
    from turnfold.server.guard import SIGN_IN
    from turnfold.server.listener import url_of

    access = application.state.access
    query = {"token": access.token} | ({"next": page} if page else {})
    return url_of(listener) + (f"{SIGN_IN}?{urlencode(query)}" if access.made_token else page)


def _run(
    application: "FastAPI", listener: socket, greeting: str, *, page: str = "", drain: float = 5
) -> None:
    from turnfold.server.listener import server_for

    access, lines = application.state.access, [f"{greeting} (Ctrl+C stops it)"]
    if access.made_token and not access.knows_owner:
        lines.append(f"Sign in with {_link(application, listener, page)}")
        lines.append("Programs must send that token too. Set TURNFOLD_TOKEN to keep one for good.")
    elif access.made_token and sys.stdout.isatty():  # where it is not needed, no log gets it
        lines.append(f"From another account, sign in with {_link(application, listener, page)}")
    # Otherwise a full collection walks every loaded module, and stalls some request for 50 ms.
    gc.freeze()
    with listener, suppress(KeyboardInterrupt):
        print(*lines, sep="\n", flush=True)
        server_for(application, drain).run([listener])
