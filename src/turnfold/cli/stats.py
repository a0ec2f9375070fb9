"""`turnfold stats`: what a store's model calls used and cost."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Annotated, Literal, get_args

import typer

from turnfold.cli.app import AsJson, Prefix, Since, Store, app, time_of
from turnfold.cli.terminal import complain, print_json, print_table
from turnfold.conversation.conversation import existing
from turnfold.conversation.usage import Bill, Charge, dollars
from turnfold.errors import NotFound
from turnfold.messages import Json
from turnfold.store import catalog
from turnfold.store.database import connect

By = Literal["day", "conversation", "project", "user", "model"]


@app.command()
def stats(
    by: Annotated[By, typer.Option(help="What each row is. --json gives all.")] = "day",
    since: Since = None,
    prefix: Prefix = "",
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show what model calls used and cost, and an estimate of the cost without turnfold."""
    groups = {kind: defaultdict[str, list[Charge]](list) for kind in get_args(By)}
    for row, charge in _charges(store, time_of(since), prefix):
        day = date.fromtimestamp(charge.time).isoformat()
        labels = day, row.name, row.project, row.user, charge.model
        for group, label in zip(groups.values(), labels, strict=True):
            group[label].append(charge)
    bills = {kind: {n: Bill.of(group[n]) for n in sorted(group)} for kind, group in groups.items()}
    total = Bill.of(charge for charges in groups[by].values() for charge in charges)
    if as_json:
        parts = {f"by_{kind}": {n: _as_json(b) for n, b in bills[kind].items()} for kind in bills}
        print_json(_as_json(total) | parts)
    elif total.calls:
        header = (by, "calls", "input", "cached", "output", "spent", "without (estimate)")
        print_table(header, [(name or "(none)", *_cells(b)) for name, b in bills[by].items()])
        print("", *total.summary(), sep="\n")
    else:
        complain("No model calls are recorded here.")


def _charges(store: str | None, since: int, prefix: str) -> Iterator[tuple[catalog.Listed, Charge]]:
    try:
        database = connect(store, create=False)
    except NotFound:
        if store:
            raise
        return
    seen = set[tuple[int, float]]()
    for row in (row for row in catalog.find(database, prefix) if row.updated >= since):
        with suppress(NotFound):  # deleted since it was listed
            for charge in existing(row.name, database).usage.charges:
                # An imported copy of a conversation holds the same calls, which were paid for once.
                if charge.time * 1e6 >= since and (charge.seq, charge.time) not in seen:
                    seen.add((charge.seq, charge.time))
                    yield row, charge


def _as_json(bill: Bill) -> Json:
    is_priced = bill.unpriced_calls < bill.calls
    figures = {name: value for name, value in vars(bill).items() if name != "charges"}
    unknown = {} if is_priced else {"known_cost": None, "estimate_without": None}
    return figures | {"cached_share": bill.cached_share, "cost": bill.cost} | unknown


def _cells(bill: Bill) -> tuple[int | str, ...]:
    cached = "-" if bill.cached_share is None else f"{bill.cached_share:.0%}"
    money = ["unknown", "unknown"]
    if bill.unpriced_calls < bill.calls:
        more = " + unknown" if bill.unpriced_calls else ""
        money = [dollars(bill.known_cost) + more, dollars(bill.estimate_without) + more]
    return bill.calls, bill.input_tokens, cached, bill.output_tokens, *money
