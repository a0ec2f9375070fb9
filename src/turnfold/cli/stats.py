"""`turnfold stats`: what a store's model calls used and cost."""

from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from turnfold.cli.app import AsJson, Store, app
from turnfold.cli.store import time_of
from turnfold.cli.terminal import complain, print_json, print_table
from turnfold.errors import NotFound

if TYPE_CHECKING:
    from collections.abc import Iterator

    from turnfold.conversation.usage import Bill, Charge
    from turnfold.messages import Json


class By(StrEnum):
    day = "day"
    conversation = "conversation"
    project = "project"
    user = "user"
    model = "model"


@app.command()
def stats(
    by: Annotated[By, typer.Option(help="What each row is. --json gives all.")] = By.day,
    since: Annotated[
        str | None, typer.Option(metavar="AGE|DATE", help="Only since 2d, 12h or 2026-03-01.")
    ] = None,
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="Only names that start so.")] = "",
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show what model calls used and cost, and an estimate of the cost without turnfold."""
    from turnfold.conversation.usage import Bill

    labelled = list(_labelled_charges(store, time_of(since) / 1e6 if since else 0, prefix))
    total = Bill.of(charge for charge, _ in labelled)

    def bills(kind: By) -> dict[str, Bill]:
        names = {id(charge): labels[kind] for charge, labels in labelled}
        return dict(sorted(total.by(lambda charge: names[id(charge)]).items()))

    if as_json:
        groups = {f"by_{kind}": {n: _as_json(b) for n, b in bills(kind).items()} for kind in By}
        print_json(_as_json(total) | groups)
    elif total.calls:
        header = (by, "calls", "input", "cached", "output", "spent", "without (estimate)")
        print_table(header, [(name or "(none)", *_cells(b)) for name, b in bills(by).items()])
        print("", *total.summary(), sep="\n")
    else:
        complain("No model calls are recorded here.")


def _labelled_charges(
    store: str | None, since: float, prefix: str
) -> "Iterator[tuple[Charge, dict[By, str]]]":
    from turnfold.conversation.conversation import existing
    from turnfold.store import catalog
    from turnfold.store.database import connect

    try:
        database = connect(store, create=False)
    except NotFound:
        if store:
            raise
        return
    seen = set[tuple[int, float]]()
    for row in catalog.find(database, prefix):
        if row.updated < since * 1e6:
            continue
        try:
            charges = existing(row.name, database).usage.charges
        except NotFound:
            continue  # deleted since it was listed
        for charge in charges:
            # An imported copy of a conversation holds the same calls, which were paid for once.
            if charge.time >= since and (charge.seq, charge.time) not in seen:
                seen.add((charge.seq, charge.time))
                day = datetime.fromtimestamp(charge.time).date().isoformat()
                labels = day, row.name, row.project, row.user, charge.model
                yield charge, dict(zip(By, labels, strict=True))


def _as_json(bill: "Bill") -> "Json":
    is_priced = bill.unpriced_calls < bill.calls
    figures = {name: value for name, value in vars(bill).items() if name != "charges"}
    unknown = {} if is_priced else {"known_cost": None, "estimate_without": None}
    return figures | {"cached_share": bill.cached_share, "cost": bill.cost} | unknown


def _cells(bill: "Bill") -> tuple[int | str, ...]:
    from turnfold.conversation.usage import dollars

    cached = "-" if bill.cached_share is None else f"{bill.cached_share:.0%}"
    money = ["unknown", "unknown"]
    if bill.unpriced_calls < bill.calls:
        more = " + unknown" if bill.unpriced_calls else ""
        money = [dollars(bill.known_cost) + more, dollars(bill.estimate_without) + more]
    return bill.calls, bill.input_tokens, cached, bill.output_tokens, *money
