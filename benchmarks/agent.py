"""Does the whole agent solve more tasks than the same tools in a bare loop?

    python -m benchmarks.agent --base-url http://127.0.0.1:8080/v1 --model NAME

Both arms get the tasks in `tasks.py`, the same sandbox, temperature 0, and the same limits on calls
and output. The bare loop has the sandbox's four tools, and sends every message until a reply calls
none. The agent also gets the command that a task on code names, as its check. A task on data is
scored by the answer, and one on code by running it on other inputs. A second run carries on from
`--results`.
"""

import argparse
import json
import tempfile
from pathlib import Path

import openai

import turnfold
from benchmarks.tasks import CHECK, TASKS
from turnfold.runtime import LocalSandbox, Model, Runtime
from turnfold.runtime.workbench import Workbench

SYSTEM = "You are an agent. Do the work by calling tools, and report only what their results show."


def bare_loop(task, sandbox, folder, options):
    client = openai.OpenAI(base_url=options.base_url, api_key=options.api_key, timeout=None)
    settings = {"model": options.model, "temperature": 0, "max_tokens": options.reply_tokens}
    tools = Workbench(turnfold.open(store=folder / "store.db"), sandbox).tools()
    for name, text in task.files.items():
        (sandbox.folder / name).write_text(text)
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task.request}]
    for step in range(1, options.steps + 1):
        schemas = [tool.schema for tool in tools.values()]
        response = client.chat.completions.create(messages=messages, tools=schemas, **settings)
        reply = response.choices[0].message
        messages.append(reply.model_dump(exclude_none=True))
        if not reply.tool_calls:
            return {"answer": reply.content or "", "steps": step, "messages": messages}
        for call in reply.tool_calls:
            try:
                result = tools[call.function.name].answer(json.loads(call.function.arguments))
            except Exception as error:
                result = f"{type(error).__name__}: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return {"answer": "", "steps": options.steps, "messages": messages}


def whole_agent(task, sandbox, folder, options):
    client = openai.OpenAI(base_url=options.base_url, api_key=options.api_key, timeout=None)
    model = Model(options.model, client=client, temperature=0, max_tokens=options.reply_tokens)
    conversation = turnfold.open(store=folder / "store.db", window=options.window)
    checks = [CHECK] if task.proof else []
    runtime = Runtime(model, conversation, sandbox=sandbox, checks=checks, max_steps=options.steps)
    for name, text in task.files.items():
        ((sandbox.folder if task.proof else folder) / name).write_text(text)
    runtime.upload([] if task.proof else [folder / name for name in task.files])
    try:
        outcome = vars(runtime.run(task.request))
    finally:
        messages = conversation.prompt().to_openai()["messages"]
    return {**outcome, "messages": messages}


ARMS = {"agent": whole_agent, "bare": bare_loop}


def attempt(arm, task, options):
    with tempfile.TemporaryDirectory() as folder:
        sandbox = LocalSandbox(Path(folder, "work"), timeout=600)
        try:
            row = ARMS[arm](task, sandbox, Path(folder), options)
        except (openai.APIStatusError, turnfold.TurnfoldError) as error:
            row = {"answer": "", "error": str(error)}
        finally:
            sandbox.close()
        passed = (
            not sandbox.run(task.proof).error if task.proof else task.is_answered_by(row["answer"])
        )
        sandbox.close()
    return {"passed": passed, **row}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--base-url", required=True, help="an OpenAI-compatible server")
    parser.add_argument("--model", required=True)
    parser.add_argument("--api-key", default="none")
    parser.add_argument("--window", default="4k")
    parser.add_argument("--steps", type=int, default=5, help="model calls for a task")
    parser.add_argument("--reply-tokens", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--results", type=Path, default=Path(".turnfold/agent.jsonl"))
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    rows = map(json.loads, options.results.read_text().splitlines())
    passed = {(r["arm"], r["task"]): r["passed"] for r in rows if r["model"] == options.model}
    for arm, name in [(a, n) for a in options.only for n in TASKS if (a, n) not in passed]:
        row = {"model": options.model, "arm": arm, "task": name}
        row |= attempt(arm, TASKS[name], options)
        passed[arm, name] = row["passed"]
        with options.results.open("a") as results:
            results.write(json.dumps(row) + "\n")
    marks = {True: "✓", False: "✗", None: "not run"}
    print("| Task | Agent | Bare loop |\n|---|---|---|")
    for name in TASKS:
        print(f"| {name} | {' | '.join(marks[passed.get((arm, name))] for arm in ARMS)} |")
    scores = (sum(passed.get((arm, name), False) for name in TASKS) for arm in ARMS)
    print(f"| Solved, of {len(TASKS)} | {' | '.join(map(str, scores))} |")


if __name__ == "__main__":
    main()
