"""Wrong-path advice, and what values, a plan and a workspace cost as they grow."""

import re
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import turnfold
from tests.support.wrong_paths import trials


def milliseconds(work: Callable[[int], object], times: int) -> str:
    start = time.process_time()
    for number in range(times):
        work(number)
    return f"{(time.process_time() - start) * 1_000 / times:.2f}"


def wrong_paths() -> None:
    by_slip = defaultdict(list)
    for seed in range(100, 105):
        for slip, advice, right in trials(turnfold.open(store=":memory:").workspace, seed, 40):
            sure = advice.startswith("The file is at")
            outcome = (right, sure, sure and not right, bool(re.search("[0-9a-f]{8}", advice)))
            by_slip[slip].append(outcome)
    by_slip["all"] = [outcome for outcomes in by_slip.values() for outcome in outcomes]
    print("| Slip | Paths | Right file first | Sure | Sure but wrong | Id leaked |")
    print("|---|---|---|---|---|---|")
    for slip, outcomes in by_slip.items():
        shares = (f"{sum(column) / len(outcomes):.1%}" for column in zip(*outcomes, strict=True))
        print(f"| {slip} | {len(outcomes)} | {' | '.join(shares)} |")


def value_costs(store: Path, length: int) -> list[str]:
    values = turnfold.open(f"values-{length}", store=store).values
    for number in range(length):
        values.add("key", number)
    return [
        milliseconds(lambda number: values.add("key", number), 300),
        milliseconds(lambda _: values.get("key"), 300),
    ]


def task_cost(store: Path, tasks: int) -> str:
    plan = turnfold.open(f"tasks-{tasks}", store=store).plan
    plan.load_or_init(turnfold.Goal("Grow", [turnfold.Task(f"t{n}", ["s"]) for n in range(tasks)]))
    return milliseconds(lambda number: plan.add_task(f"new {number}", ["s"]), 200)


def workspace_costs(store: Path, files: int) -> list[str]:
    conversation = turnfold.open(f"files-{files}", store=store)
    workspace = conversation.workspace
    workspace.update_uploaded_files(f"{uuid.uuid4()}__part_{n}.csv" for n in range(files))
    conversation.user("Study the files.")
    conversation.prompt()

    def step(number: int) -> None:
        conversation.assistant("", [{"name": "read", "arguments": {"page": number}}])
        conversation.tool(f"Line {number} of the table has nothing unusual in it.\n" * 40)
        conversation.prompt()

    error = FileNotFoundError(2, "No such file or directory", "/data/prat_7.csv")
    return [
        str(workspace.get_summary()["tokens"]),
        milliseconds(step, 200),
        milliseconds(lambda _: workspace.generate_error_recovery_context(error), 5),
        milliseconds(lambda number: workspace.update_uploaded_files([f"new_{number}.csv"]), 200),
    ]


def main() -> None:
    wrong_paths()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store.db")
        print("\n| Values in the history | add, CPU ms | get, CPU ms |\n|---|---|---|")
        for length in (100, 20_000):
            print(f"| {length:,} | {' | '.join(value_costs(store, length))} |")
        print("\n| Tasks | add_task, CPU ms |\n|---|---|")
        for tasks in (0, 4_800):
            print(f"| {tasks:,} | {task_cost(store, tasks)} |")
        print("\n| Files | Tokens | A step, CPU ms | Advice, CPU ms | An upload, CPU ms |")
        print("|---|---|---|---|---|")
        for files in (0, 10, 1_000):
            print(f"| {files:,} | {' | '.join(workspace_costs(store, files))} |")


if __name__ == "__main__":
    main()
