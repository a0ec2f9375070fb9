"""`turnfold project`: a project's budget and items."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from turnfold.cli.app import AsJson, Store, Yes, app, argument, confirm_erasure, option
from turnfold.cli.terminal import complain, one_line, print_json, print_table, printable
from turnfold.errors import InvalidInput, NotFound
from turnfold.projects import ContextBudget, ContextItem, budgets, wire
from turnfold.replay.files import read_file
from turnfold.store.database import MEMORY, Database, connect
from turnfold.text import counted, safe_text
from turnfold.tokens import parse_amount

LARGEST_FILE = 16 * 1024 * 1024

commands = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
app.add_typer(commands, name="project", help="Items under one budget, shared by conversations.")

Project = Annotated[str, argument("PROJECT", "The project's id.")]
Item = Annotated[str, argument("ITEM", "The item's id.")]
ItemName = Annotated[str | None, option("TEXT", "The item's name.")]
Content = Annotated[str | None, option("TEXT", "The item's content.")]
Tokens = Annotated[str | None, option("TOKENS", "Default: its content is counted.", "--tokens")]


@commands.command("list")
def list_projects(store: Store = None, as_json: AsJson = False) -> None:
    """List the projects."""
    try:
        found = budgets.list_projects(store=connect(store, create=False))
    except NotFound:
        found = []
    if as_json:
        print_json(msgspec.to_builtins(found))
    elif found:
        rows = [(p.project_id, p.used_tokens, p.total_tokens, p.item_count) for p in found]
        print_table(("project", "used", "total", "items"), rows)
    else:
        complain("There are no projects yet. Start one with: turnfold project add PROJECT FILE")


@commands.command()
def show(
    project: Project,
    item: Annotated[str | None, argument("[ITEM]", "An item's id.")] = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show a project's budget and items, or one item with its content."""
    if item is None:
        budget = budgets.calculate_budget(project, store=_existing_or_empty(store))
        _report(wire.budget(budget), as_json, budget.items, budget)
        return
    found = budgets.get_item(project, item, store=connect(store, create=False))
    _report(wire.item(found), as_json, [found], None)
    if found.content and not as_json:
        print("\n" + printable(found.content).removesuffix("\n"))


@commands.command("budget")
def set_budget(
    project: Project,
    total: Annotated[str | None, argument("[TOTAL]", "A new total: 200000 or 200k.")] = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show a project's budget, or change its total."""
    if total is None:
        budget = budgets.calculate_budget(project, store=_existing_or_empty(store))
    else:
        budget = budgets.set_budget(project, parse_amount(total, "TOTAL", least=0), store=store)
    _report(wire.budget(budget), as_json, [], budget)


@commands.command()
def add(
    project: Project,
    files: Annotated[
        list[str] | None, argument("[FILE]...", "Text files, an item each. - is standard input.")
    ] = None,
    name: ItemName = None,
    item_id: Annotated[str | None, option("ID", "Its id.", "--id")] = None,
    kind: Annotated[str, option("TYPE", "PDF, REPO, CHAT or CUSTOM.", "--type")] = "CUSTOM",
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
    if files and content is not None:
        raise InvalidInput("Give files or --content, not both.")
    if files and len(files) > 1 and (name, item_id, tokens) != (None, None, None):
        raise InvalidInput("--name, --id and --tokens describe one item. Add one file at a time.")
    if not files and (name is None or (content, tokens) == (None, None)):
        raise InvalidInput("Give a file to add, or --name with --content or --tokens.")
    shared = {"id": item_id, "type": kind.upper(), "tokens": _tokens(tokens), "pinned": pin}
    if name or not files:
        shared["name"] = name
    given = [_from_file(path) for path in files] if files else [{"content": content}]
    done = budgets.add_items(project, [each | shared for each in given], evict=evict, store=store)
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
    file: Annotated[str | None, option("FILE", "Take the content from a file.", "--file")] = None,
    tokens: Tokens = None,
    pin: Annotated[bool | None, typer.Option("--pin/--unpin", help="Pin or unpin it.")] = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Change an item."""
    if file is not None and content is not None:
        raise InvalidInput("Give --file or --content, not both.")
    text = content if file is None else _from_file(file)["content"]
    changes = {"name": name, "content": text, "tokens": _tokens(tokens), "pinned": pin}
    if all(value is None for value in changes.values()):
        raise InvalidInput("Say what to change: --name, --content, --file, --tokens or --pin.")
    changed, budget = budgets.change_item(project, item, changes, connect(store, create=False))
    _report(wire.ItemChanged(wire.item(changed), wire.budget(budget)), as_json, [changed], budget)


@commands.command()
def remove(project: Project, item: Item, store: Store = None, as_json: AsJson = False) -> None:
    """Remove an item."""
    budget = budgets.remove_item(project, item, store=connect(store, create=False))
    _report(wire.ItemRemoved(wire.budget(budget)), as_json, [], budget)


@commands.command()
def delete(project: Project, yes: Yes = False, store: Store = None) -> None:
    """Erase a project, with its items and all its conversations."""
    database = connect(store, create=False)
    confirm_erasure(f"the project '{project}' and its conversations", yes)
    erased = budgets.delete_project(project, store=database)
    print(f"Deleted the project '{project}' and {counted(erased, 'conversation')}.")


def _existing_or_empty(store: str | None) -> Database:
    """Looking makes no store. Where there is none, every project is as it starts."""
    try:
        return connect(store, create=False)
    except NotFound as error:
        complain(str(error))
        return connect(MEMORY)


def _tokens(tokens: str | None) -> int | None:
    return None if tokens is None else parse_amount(tokens, "--tokens", least=0)


def _from_file(path: str) -> dict[str, Any]:
    """The name and content of the item that a file makes."""
    file = read_file(path, LARGEST_FILE)
    if not file.text.strip():
        complain(f"{file.name} is empty, so its item has no text.")
    return {"name": safe_text(Path(file.name).name), "content": file.text}


def _report(
    reply: Any, as_json: bool, items: list[ContextItem], budget: ContextBudget | None
) -> None:
    if as_json:
        print_json(msgspec.to_builtins(reply))
        return
    if items:
        rows = [(i.id, i.type, i.tokens, "yes" if i.pinned else "no", i.name) for i in items]
        print_table(("id", "type", "tokens", "pinned", "name"), rows)
    if budget:
        print(
            f"{budget.project_id}: {budget.used_tokens:,} of {budget.total_tokens:,} tokens used, "
            f"{budget.available_tokens:,} available."
        )
