"""`turnfold project`: a project's budget and items."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from turnfold.cli.app import AsJson, Store, app
from turnfold.cli.store import Yes, confirm_erasure
from turnfold.cli.terminal import complain, one_line, print_json, print_table, printable
from turnfold.errors import InvalidInput, NotFound
from turnfold.text import counted, safe_text

if TYPE_CHECKING:
    from turnfold.projects import ContextBudget, ContextItem
    from turnfold.store.database import Database

LARGEST_FILE = 16 * 1024 * 1024

commands = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
app.add_typer(commands, name="project", help="Items under one budget, shared by conversations.")

Project = Annotated[str, typer.Argument(metavar="PROJECT", help="The project's id.")]
Item = Annotated[str, typer.Argument(metavar="ITEM", help="The item's id.")]
ItemName = Annotated[str | None, typer.Option(metavar="TEXT", help="The item's name.")]
Content = Annotated[str | None, typer.Option(metavar="TEXT", help="The item's content.")]
Tokens = Annotated[
    str | None, typer.Option("--tokens", metavar="TOKENS", help="Default: its content is counted.")
]


@commands.command("list")
def list_projects(store: Store = None, as_json: AsJson = False) -> None:
    """List the projects."""
    from turnfold import projects

    try:
        found = projects.list_projects(store=_existing(store))
    except NotFound:
        found = []
    if as_json:
        _print_json(found)
    elif found:
        rows = [(p.project_id, p.used_tokens, p.total_tokens, p.item_count) for p in found]
        print_table(("project", "used", "total", "items"), rows)
    else:
        complain("There are no projects yet. Start one with: turnfold project add PROJECT FILE")


@commands.command()
def show(
    project: Project,
    item: Annotated[str | None, typer.Argument(metavar="[ITEM]", help="An item's id.")] = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show a project's budget and items, or one item with its content."""
    from turnfold import projects
    from turnfold.projects import wire

    if item is None:
        budget = projects.calculate_budget(project, store=_existing_or_empty(store))
        _report(wire.budget(budget), as_json, budget.items, budget)
        return
    found = projects.get_item(project, item, store=_existing(store))
    _report(wire.item(found), as_json, [found], None)
    if found.content and not as_json:
        print("\n" + printable(found.content).removesuffix("\n"))


@commands.command("budget")
def set_budget(
    project: Project,
    total: Annotated[
        str | None, typer.Argument(metavar="[TOTAL]", help="A new total: 200000 or 200k.")
    ] = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show a project's budget, or change its total."""
    from turnfold import projects
    from turnfold.projects import wire
    from turnfold.tokens import parse_amount

    if total is None:
        budget = projects.calculate_budget(project, store=_existing_or_empty(store))
    else:
        budget = projects.set_budget(project, parse_amount(total, "TOTAL", least=0), store=store)
    _report(wire.budget(budget), as_json, [], budget)


@commands.command()
def add(
    project: Project,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Text files, an item each. - is standard input."),
    ] = None,
    name: ItemName = None,
    item_id: Annotated[str | None, typer.Option("--id", metavar="ID", help="Its id.")] = None,
    kind: Annotated[
        str, typer.Option("--type", metavar="TYPE", help="PDF, REPO, CHAT or CUSTOM.")
    ] = "CUSTOM",
    content: Content = None,
    tokens: Tokens = None,
    pin: Annotated[bool, typer.Option("--pin", help="Put its content in every prompt.")] = False,
    evict: Annotated[
        bool, typer.Option("--evict", help="Make room by removing the oldest unpinned items.")
    ] = False,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Add files, or one item by --name. All are added, or none."""
    from turnfold import projects
    from turnfold.projects import wire

    if files and content is not None:
        raise InvalidInput("Give files or --content, not both.")
    if files and len(files) > 1 and (name, item_id, tokens) != (None, None, None):
        raise InvalidInput("--name, --id and --tokens describe one item. Add one file at a time.")
    if not files and (name is None or (content, tokens) == (None, None)):
        raise InvalidInput("Give a file to add, or --name with --content or --tokens.")
    shared = {"id": item_id, "type": kind.upper(), "tokens": _tokens(tokens), "pinned": pin}
    if files:
        items = [{"name": name or _name_of(f), "content": _text_of(f), **shared} for f in files]
    else:
        items = [{"name": name, "content": content, **shared}]
    done = projects.add_items(project, items, evict=evict, store=store)
    if not as_json:
        for gone in done.evicted:
            print(one_line(f"Evicted {gone.name} ({gone.id}), {gone.tokens:,} tokens."))
    _report(wire.added(done, evict), as_json, done.items, done.budget)


@commands.command()
def update(
    project: Project,
    item: Item,
    name: ItemName = None,
    content: Content = None,
    file: Annotated[
        str | None, typer.Option("--file", metavar="FILE", help="Take the content from a file.")
    ] = None,
    tokens: Tokens = None,
    pin: Annotated[bool | None, typer.Option("--pin/--unpin", help="Pin or unpin it.")] = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Change an item."""
    from turnfold.projects import budgets, wire

    if file is not None and content is not None:
        raise InvalidInput("Give --file or --content, not both.")
    text = content if file is None else _text_of(file)
    changes = {"name": name, "content": text, "tokens": _tokens(tokens), "pinned": pin}
    if all(value is None for value in changes.values()):
        raise InvalidInput("Say what to change: --name, --content, --file, --tokens or --pin.")
    changed, budget = budgets.change_item(project, item, changes, _existing(store))
    _report(wire.ItemChanged(wire.item(changed), wire.budget(budget)), as_json, [changed], budget)


@commands.command()
def remove(project: Project, item: Item, store: Store = None, as_json: AsJson = False) -> None:
    """Remove an item."""
    from turnfold import projects
    from turnfold.projects import wire

    budget = projects.remove_item(project, item, store=_existing(store))
    _report(wire.ItemRemoved(wire.budget(budget)), as_json, [], budget)


@commands.command()
def delete(project: Project, yes: Yes = False, store: Store = None) -> None:
    """Erase a project, with its items and all its conversations."""
    from turnfold import projects

    database = _existing(store)
    confirm_erasure(f"the project '{project}' and its conversations", yes)
    erased = projects.delete_project(project, store=database)
    print(f"Deleted the project '{project}' and {counted(erased, 'conversation')}.")


def _existing(store: str | None) -> "Database":
    from turnfold.store.database import connect

    return connect(store, create=False)


def _existing_or_empty(store: str | None) -> "Database":
    """Looking makes no store. Where there is none, every project is as it starts."""
    from turnfold.store.database import MEMORY, connect

    try:
        return _existing(store)
    except NotFound as error:
        complain(str(error))
        return connect(MEMORY)


def _tokens(tokens: str | None) -> int | None:
    from turnfold.tokens import parse_amount

    return None if tokens is None else parse_amount(tokens, "--tokens", least=0)


def _name_of(file: str) -> str:
    return "standard input" if file == "-" else safe_text(Path(file).name)


def _text_of(path: str) -> str:
    from turnfold.replay.files import read_file

    file = read_file(path, LARGEST_FILE)
    if not file.text.strip():
        complain(f"{file.name} is empty, so its item has no text.")
    return file.text


def _report(
    reply: Any, as_json: bool, items: list["ContextItem"], budget: "ContextBudget | None"
) -> None:
    if as_json:
        _print_json(reply)
        return
    if items:
        rows = [(i.id, i.type, i.tokens, "yes" if i.pinned else "no", i.name) for i in items]
        print_table(("id", "type", "tokens", "pinned", "name"), rows)
    if budget:
        print(
            f"{budget.project_id}: {budget.used_tokens:,} of {budget.total_tokens:,} tokens used, "
            f"{budget.available_tokens:,} available."
        )


def _print_json(reply: Any) -> None:
    import msgspec

    print_json(msgspec.to_builtins(reply))
