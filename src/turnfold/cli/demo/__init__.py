"""`turnfold demo`. `agent` does the work in a process of its own, and `story` tells of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from turnfold.cli.app import Open, Port, Store, app


@app.command()
def demo(
    save: Annotated[bool, typer.Option("--save", help="Keep the run as a conversation.")] = False,
    open_: Open = False,
    port: Port = None,
    store: Store = None,
) -> None:
    """Watch a scripted agent fold, get killed, resume and recall.

    It needs no key, model or network, and leaves nothing behind without --save.
    """
    from turnfold.cli.demo.story import tell
    from turnfold.cli.serve import open_inspector, require_inspector
    from turnfold.cli.terminal import console
    from turnfold.cli.views import print_inspector_needs, print_ways_to_look
    from turnfold.conversation.transfer import keep
    from turnfold.installation import program

    if open_:
        require_inspector()
    out = console()
    with _temporary_store() as scratch:
        place: str | None = scratch
        conversation = tell(out, scratch)
        name = conversation.name
        if save:
            place, name = store, keep(conversation, store, name)
            out.print(f"\nSaved as '{name}'.")
        if open_:
            open_inspector(place, name, port)
        elif save:
            print_ways_to_look(name, store)
        else:
            out.print("\nNext", style="bold")
            print(f"  See each prompt in the web inspector: {program()} demo --open")
            print(f"  Price your own agent's sessions:      {program()} replay PATH")
            print_inspector_needs()


@contextmanager
def _temporary_store() -> Iterator[str]:
    from turnfold.store.database import connect

    with TemporaryDirectory(prefix="turnfold-demo-", ignore_cleanup_errors=True) as folder:
        database = connect(Path(folder, "demo.db"))
        try:
            yield database.place
        finally:
            database.let_go()
