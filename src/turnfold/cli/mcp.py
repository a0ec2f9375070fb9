"""`turnfold mcp`."""

from typing import Annotated

import typer

import turnfold
from turnfold.cli.app import Name, Store, app


@app.command()
def mcp(
    name: Name = "default",
    store: Store = None,
    project: Annotated[
        str | None, typer.Option(metavar="ID", help="Join this project, and serve its items.")
    ] = None,
) -> None:
    """Serve a conversation to an MCP client, over stdio.

    The client gets its recall, search, notes and plan.
    """
    import asyncio

    from turnfold.integrations.mcp import create_server, serve_stdio

    asyncio.run(serve_stdio(create_server(turnfold.open(name, store=store, project=project))))
