"""`turnfold serve`, and opening the inspector for other commands."""

import gc
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Annotated

import typer

from turnfold.cli.app import Store, app
from turnfold.errors import InvalidInput, needs_extra

if TYPE_CHECKING:
    from socket import socket

    from starlette.types import ASGIApp

    from turnfold.store.database import Location

HOST, PORT = "127.0.0.1", 8787


@app.command()
def serve(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Beyond loopback, $TURNFOLD_TOKEN must be set.")
    ] = HOST,
    port: Annotated[
        int, typer.Option(metavar="NUMBER", min=0, max=65_535, help="0 takes a free one.")
    ] = PORT,
    store: Store = None,
    upstream: Annotated[
        str | None, typer.Option(metavar="URL", help="Also be a proxy for this model provider.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="TOKENS", help="The proxy's input tokens. Default: 32k.")
    ] = None,
    window: Annotated[
        str | None, typer.Option(metavar="TOKENS", help="The model's window, in place of --budget.")
    ] = None,
    reserve: Annotated[
        str | None, typer.Option(metavar="TOKENS", help="The part of --window kept for the reply.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="How long the provider may stay silent. Default: 600."
        ),
    ] = None,
) -> None:
    """Serve the HTTP API, the web inspector and the proxy.

    The proxy needs --upstream.
    """
    with needs_extra("server"):
        from turnfold.server.app import create_app
        from turnfold.server.listening import listen, url_of

    application = create_app(
        store,
        host=host,
        upstream=upstream,
        budget=budget,
        window=window,
        reserve=reserve,
        timeout=timeout,
    )
    listener = listen(host, port)
    _run(application, listener, f"turnfold is serving on {url_of(listener)}")


def require_inspector() -> None:
    """Say that the server's packages are missing before the work, and not after it."""
    with needs_extra("server"):
        import_module("turnfold.server.app")


def open_inspector(store: "Location", name: str) -> None:
    """Serve on loopback until interrupted, and show that conversation in the browser."""
    import threading
    import webbrowser
    from urllib.parse import quote

    with needs_extra("server"):
        from turnfold.server.app import create_app
        from turnfold.server.listening import listen, url_of

    application = create_app(store)
    try:
        listener = listen(HOST, PORT)
    except InvalidInput:
        listener = listen(HOST, 0)
    url = f"{url_of(listener)}/conversations/{quote(name, safe='')}"
    # A text browser does not return until it is closed, and it needs the server meanwhile.
    threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
    _run(application, listener, f"The inspector is at {url}")


def _run(application: "ASGIApp", listener: "socket", greeting: str) -> None:
    from turnfold.server.listening import server_for

    # Otherwise a full collection walks every loaded module, and stalls some request for 50 ms.
    gc.freeze()
    with listener, suppress(KeyboardInterrupt):
        print(f"{greeting} (Ctrl+C stops it)", flush=True)
        server_for(application).run([listener])
