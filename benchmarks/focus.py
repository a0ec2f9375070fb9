"""How large are the agent's compact prompts? The model is scripted; the sandbox is real.

    python -m benchmarks.focus

One upload, and a plan of four tasks with three subtasks each. Each subtask runs code twice, and the
last of each task saves a table. The state is the thread and the ledger.
"""

import itertools
import json
import statistics
import tempfile
from pathlib import Path

import turnfold
from benchmarks.tasks import SALES
from turnfold.runtime import LocalSandbox, Runtime

TOPICS = ("region", "product", "price", "units")
STEPS = ("Look for gaps in {}", "Count the rows by {}", "Save a table of the rows by {}")


def calling(name, *listed):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for arguments in listed]
    calls = [
        {"id": f"call_{n}", "type": "function", "function": f} for n, f in enumerate(functions)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def script():
    tasks = [
        {"action": "add", "task": f"Study {topic}", "subtasks": [s.format(topic) for s in STEPS]}
        for topic in TOPICS
    ]
    yield calling("turnfold_plan", *tasks)
    for topic, step in itertools.product(TOPICS, STEPS):
        load = "import pandas as pd; df = pd.read_csv('sales.csv'); print(df.describe())"
        save = f"; counts.to_csv('{topic}.csv')" if step == STEPS[-1] else ""
        yield calling("run_python", {"code": load})
        yield calling(
            "run_python", {"code": f"print(counts := df[{topic!r}].value_counts()){save}"}
        )
        yield f"That is done for {topic}: nine rows, no gaps, and no value stands out."
    yield "The four tables are saved."


def measure(focus):
    replies, prompts = script(), []

    def model(prompt, schema):
        prompts.append(prompt)
        return next(replies)

    with tempfile.TemporaryDirectory() as folder:
        (upload := Path(folder, "sales.csv")).write_text(SALES)
        conversation = turnfold.open(store=Path(folder, "store.db"))
        sandbox = LocalSandbox(conversation.folder)
        with Runtime(model, conversation, sandbox=sandbox, focus=focus) as runtime:
            runtime.upload(upload)
            assert runtime.run("Plan and make a report on each column of sales.csv.")
        blocks = [prompt.explain().blocks for prompt in prompts]
        state = [sum(b.tokens for b in each if b.kind in ("thread", "ledger")) for each in blocks]
        return state, [prompt.tokens for prompt in prompts]


def main():
    state, focused = measure(focus=True)
    rows = {"State, with focus": state, "Whole prompt, with focus": focused}
    rows["Whole prompt, without"] = measure(focus=False)[1]
    print(f"| Tokens in {len(state)} calls | Median | Most |\n|---|---|---|")
    for title, sizes in rows.items():
        print(f"| {title} | {statistics.median(sizes):,.0f} | {max(sizes):,} |")


if __name__ == "__main__":
    main()
