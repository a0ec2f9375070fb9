"""The fold without a store: a list in, a list out."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from turnfold.errors import BudgetTooSmall
from turnfold.events.core import Entry, Reason
from turnfold.fold import tuning
from turnfold.fold.decision import NoRoom, Rebuilt, Snapshot, decide
from turnfold.fold.entries import PAUSE, lay, show_all, size, system_entries
from turnfold.fold.items import Item
from turnfold.fold.layout import Material, opening_of, rules_size
from turnfold.fold.policy import Policy
from turnfold.fold.steps import Step, apply_rules, repair, result_rules
from turnfold.formats.call_ids import name_parts, with_ids
from turnfold.formats.plain import MARKERS, safe
from turnfold.formats.reader import check_format, format_of, read, read_all, settled
from turnfold.formats.registry import provider
from turnfold.formats.tools import deferred_tools, read_tools, tools_text
from turnfold.messages import Format, Json, Message
from turnfold.tokens import as_count, parse_amount

_MOST_MARKERS = 4


def fit(
    messages: Iterable[Any],
    budget: int | str,
    *,
    tools: Iterable[Any] | None = None,
    system: str | list[Any] | None = None,
    counter: Any = None,
    format: Format | None = None,
    results: Mapping[str, Literal["keep", "latest"]] | None = None,
) -> list[Json]:
    """The messages within `budget`, in the format that they came in. Nothing is stored.

    `tools` and `system` are what you send beside the list: they take room, and are not returned.
    A list that grows between calls keeps its prefix from one fold to the next.
    """
    budget, count = parse_amount(budget), as_count(counter)
    given = read_all(messages, check_format(format))
    format, schemas = format or format_of(given), read_tools(tools)
    whole, deferred = list(_named(settled(given, format))), deferred_tools(schemas)
    items = [Item(seq, m, count, deferred=deferred) for seq, m in enumerate(whole, 1)]
    start = next((i for i, item in enumerate(items) if item.message.role != "system"), len(items))
    beside = read(provider(format).system_message(system), "system") if system else []
    entries = system_entries(items[:start])
    fixed = size(entries) + count(tools_text(schemas))
    fixed += sum(Item(0, message, count).size for message in beside)
    markers = sum(map(_markers, whole))
    writer = provider(format).writer(markers=markers <= _MOST_MARKERS)
    policy = Policy(budget - fixed, count, work=budget)  # so that a fold's size can be foreseen
    rules = result_rules({} if results is None else results)
    for batch in (entries, *_batches(repair(items[start:]), items, policy, rules)):
        writer.write(show_all(batch, lambda seq: whole[seq - 1]))
    if writer.system_apart:
        system_prompt = (whole[entry.seq - 1] for entry in entries)
        return [safe(m.original) for m in system_prompt if not m.stands] + writer.items()
    return writer.items()


def _markers(message: Message) -> int:
    inner = (part for result in message.tool_results for part in result.content)
    blocks = [message.original, *(part.raw or {} for part in (*message.parts, *inner))]
    return sum(any(block.get(key) for key in MARKERS) for block in blocks)


def _named(messages: Iterable[Message]) -> Iterable[Message]:
    waiting: dict[str, str] = {}
    role = ""
    for seq, message in enumerate(messages):
        if message.role == "assistant" and role != "assistant":
            waiting = {}
        message = with_ids(message, name_parts(message, str(seq), waiting.items()))
        waiting |= {call.id: call.name for call in message.tool_calls}
        for result in message.tool_results:
            waiting.pop(result.call_id, None)
        role = message.role
        yield message


def _batches(
    steps: list[Step], items: list[Item], policy: Policy, rules: dict[str, str]
) -> list[list[Entry]]:
    """The last fold and each step since. Earlier folds are foreseen from sizes, and not made."""
    apply_rules(steps, rules)
    laid = [step for each in steps if (step := lay(each, policy.count))]
    standing = rules_size(opening_of(steps), max(0, policy.room - tuning.LEAST_KEPT))
    used, folded = PAUSE.tokens if steps and steps[0].kind == "turn" else 0, 0
    for index, step in enumerate(laid):
        used += step.size
        if used > policy.room:
            used = standing + policy.allowance(steps[index], policy.room - standing)
            folded = index + 1
    if not folded and policy.room >= 0:
        return [step.entries for step in laid]
    decision = decide(_ListSnapshot(steps, folded, items, policy))
    if isinstance(decision, NoRoom):
        raise BudgetTooSmall(policy.work + decision.lacking, policy.work)
    assert isinstance(decision, Rebuilt)
    entries = [entry for entry in decision.layout.entries if entry.kind != "pause"]
    # Signed thinking after a fold is valid only if it was made under this very prefix, as it is
    # when each prompt came from here.
    return [entries, *(step.entries for step in laid[folded:])]


class _ListSnapshot(Snapshot):
    """A list as it stood when its first `length` steps no longer fitted."""

    forced = Reason.FULL

    def __init__(self, steps: list[Step], length: int, items: list[Item], policy: Policy) -> None:
        self._steps, self._length, self._items = steps, length, items
        self.count, self.room, self.work = policy.count, policy.room, policy.work

    def item(self, seq: int) -> Item:
        return self._items[seq - 1]

    def material(self, policy: Policy) -> Material:
        first = max(0, self._length - 1 - tuning.MOST_CANDIDATES // 2)
        newest, backlog = self._steps[first : self._length], self._steps[:first]
        return Material(newest, self._steps, self.item, backlog=backlog, remembered=False)
