"""Does a real model do better with turnfold's prompts than without?

    python -m benchmarks.small_model --base-url http://127.0.0.1:8080/v1 --model NAME

Three trials, each on generated cases, at temperature 0. Both arms get the same system prompt, tool
and messages. Every answer is added to `--results` as it comes, and a second run carries on.

- path: a file was uploaded under a stored name, `<uuid>__sales.csv`. Does the model's code open the
  right path? Without turnfold, the file is in the current folder under the name that it was told.
- retry: a scripted first call used a wrong path and failed. Does the next code open the right one?
- fold: after a history of several budgets, the model is asked for a fact from its first half. The
  other arm keeps the newest messages that fit. Neither has a tool to look anything up.
"""

import argparse
import json
import posixpath
import random
import re
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

import turnfold
from turnfold.runtime import prompts
from turnfold.runtime.tools import Tool
from turnfold.tokens import as_count

HOME = "/home/user"
SYSTEM = "You are an agent. Do the work by calling tools."
ARMS = ("with", "without")
TOPICS = ["sales", "orders", "patients", "weather", "flights", "grades", "stock", "survey", "trips"]
TAILS = ["", "_2024", "_q3", "-final", " report", "_EU", "_v2", " (1)"]
THINGS = ["billing", "search", "mailer", "gateway", "reports", "ledger", "uploads", "alerts"]
PLACES = ["Lisbon", "Nairobi", "Osaka", "Quito", "Tallinn", "Hobart", "Calgary", "Dakar"]
FACTS_A_HISTORY = 4


def run_python(code: str):
    """Run Python code and get what it prints."""


TOOLS = [Tool(run_python).schema]


def upload(rng):
    name = f"{rng.choice(TOPICS)}{rng.choice(TAILS)}.csv"
    file_id = str(uuid.UUID(int=rng.getrandbits(128), version=4))
    return name, {"filename": f"{file_id}__{name}", "file_id": file_id, "size": 2_048}


def request_for(arm, messages, record):
    if arm == "without":
        return {"messages": [{"role": "system", "content": SYSTEM}, *messages], "tools": TOOLS}
    conversation = turnfold.open(store=":memory:", system=SYSTEM, budget=3_000)
    conversation.workspace.update_uploaded_files([record])
    for message in messages:
        if message["role"] == "assistant":
            conversation.prompt(TOOLS)
        conversation.append(message)
    return conversation.prompt(TOOLS).to_openai()


def step(number, name, arguments, result):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    ]


def code_of(reply):
    try:
        return json.loads(reply.tool_calls[0].function.arguments)["code"]
    except (TypeError, LookupError, ValueError):
        return reply.content or ""


def opens(reply, name):
    """Whether the first file that the reply's code reads is the right one."""
    code = code_of(reply)
    read = re.search(r"""read_\w+\(\s*(?:r?["']([^"'\n]+)["']|(\w+))""", code)
    if read and read[2]:
        read = re.search(rf"""\b{read[2]}\s*=\s*r?["']([^"'\n]+)["']""", code)
    path = read and posixpath.normpath(posixpath.join(HOME, read[1]))
    return {"passed": path == f"{HOME}/{name}", "reply": code}


def path_trial(ask, rng, arm):
    name, record = upload(rng)
    said = {"role": "user", "content": f"I uploaded {record['filename']}. Load it with pandas."}
    reply = ask(request_for(arm, [said], record), 120)
    yield opens(reply, name if arm == "with" else record["filename"])


def retry_trial(ask, rng, arm):
    name, _ = upload(rng)
    stem = name.removesuffix(".csv")
    wrong = rng.choice(
        [f"/mnt/data/{name}", f"data/{name}", name.capitalize(), f"{stem[:2]}{stem[3:]}.csv"]
    )
    line = f"df = pd.read_csv({wrong!r})"
    error = f"FileNotFoundError: [Errno 2] No such file or directory: {wrong!r}"
    messages = [
        {"role": "user", "content": f"I uploaded {name}. Load it with pandas."},
        *step(0, "run_python", {"code": f"import pandas as pd\n{line}"}, error),
        {"role": "user", "content": prompts.FIX_THE_CODE},
    ]
    if arm == "with":
        messages[2]["is_error"] = True
    yield opens(ask(request_for(arm, messages, {"filename": name, "size": 2_048}), 120), name)


def history(rng):
    """Checks of some services, and the facts in them: two that the user said, two from tools."""
    a, b, c, d = rng.sample(THINGS, FACTS_A_HISTORY)
    city, ticket = rng.choice(PLACES), str(rng.randrange(10_000, 99_999))
    port, version = (
        str(rng.randrange(2_000, 9_999)),
        f"{rng.randrange(2, 9)}.{rng.randrange(11, 60)}",
    )
    facts = [
        ("user", f"In which city is the {a} service hosted?", city),
        ("user", f"What is the ticket number for {b}?", ticket),
        ("tool", f"On which port does {c} listen?", port),
        ("tool", f"Which version of {d} is installed?", version),
    ]
    turns = [
        [{"role": "user", "content": f"Note that the {a} service is hosted in {city}."}],
        [{"role": "user", "content": f"The ticket number for {b} is {ticket}."}],
        step("c", "shell", {"command": f"status {c}"}, f"{c} is up, listening on port {port}"),
        step("d", "shell", {"command": f"version {d}"}, f"{d} version {version} is installed"),
    ]
    logs = []
    for number in range(20):
        lines = [f"GET /{rng.choice(TOPICS)} 200 in {rng.randrange(5, 900)} ms" for _ in range(8)]
        command = f"tail {rng.choice(THINGS)}-{number}.log"
        logs.append(step(number, "shell", {"command": command}, "\n".join(lines)))
    early = turns + logs[:8]
    rng.shuffle(early)
    opening = [{"role": "user", "content": "Check the health of our services."}]
    closing = [{"role": "assistant", "content": "The checks are done."}]
    return [opening, *early, *logs[8:], closing], facts


def newest_that_fit(turns, budget):
    count, kept = as_count(None), []
    for turn in reversed(turns):
        calls = [call["function"] for message in turn for call in message.get("tool_calls", [])]
        budget -= sum(count(message["content"]) + 4 for message in turn)
        budget -= sum(count(call["name"] + call["arguments"]) for call in calls)
        if budget < 0:
            break
        kept = turn + kept
    return kept


def fold_trial(ask, rng, arm, budget=800):
    """Several questions share a history, so that the server reads it once."""
    turns, facts = history(rng)
    system = "Answer questions in a few words."
    conversation = turnfold.open(store=":memory:", system=system, budget=budget)
    for turn in turns:
        if turn[0]["role"] == "assistant":
            conversation.prompt()
        conversation.extend(turn)
    trimmed = [{"role": "system", "content": system}, *newest_that_fit(turns, budget - 30)]
    for source, question, fact in facts:
        said = conversation.user(question).original
        request = (
            conversation.prompt().to_openai() if arm == "with" else {"messages": [*trimmed, said]}
        )
        answer = ask(request, 24).content or ""
        conversation.assistant(answer or "I do not know.")
        yield {
            "passed": fact.lower() in answer.lower(),
            "reply": answer,
            "source": source,
            "in_prompt": fact in json.dumps(request),
        }


TRIALS = {"path": path_trial, "retry": retry_trial, "fold": fold_trial}


def table(rows):
    def score(trial, arm, field="passed", source=None):
        mine = [r for r in rows if (r["trial"], r["arm"]) == (trial, arm)]
        marks = [a[field] for r in mine for a in r["answers"] if source in (None, a.get("source"))]
        return f"{sum(marks)} of {len(marks)}" if marks else "not run"

    lines = {
        "Right path for an id-prefixed upload": ("path",),
        "Right path on the retry after a missing file": ("retry",),
        "Fact from before a fold": ("fold",),
        "… that the user said": ("fold", "passed", "user"),
        "… that a tool returned": ("fold", "passed", "tool"),
        "… that was in the prompt at all": ("fold", "in_prompt"),
    }
    print("| Trial | With turnfold | Without |\n|---|---|---|")
    for title, (trial, *how) in lines.items():
        print(f"| {title} | {' | '.join(score(trial, arm, *how) for arm in ARMS)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--base-url", required=True, help="an OpenAI-compatible server")
    parser.add_argument("--model", required=True)
    parser.add_argument("--api-key", default="none")
    parser.add_argument("--trials", type=int, default=20, help="for each trial and arm")
    parser.add_argument("--only", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--seed", type=int, default=1, help="another seed gives new cases")
    parser.add_argument("--jobs", type=int, default=1, help="requests at once")
    parser.add_argument("--results", type=Path, default=Path(".turnfold/small_model.jsonl"))
    options = parser.parse_args()
    client = openai.OpenAI(base_url=options.base_url, api_key=options.api_key, timeout=3_600)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()

    def ask(request, tokens):
        settings = {"model": options.model, "temperature": 0, "max_tokens": tokens}
        return client.chat.completions.create(**settings, **request).choices[0].message

    def recorded():
        rows = map(json.loads, options.results.read_text().splitlines())
        return [row for row in rows if (row["model"], row["seed"]) == (options.model, options.seed)]

    def run(trial, arm, case):
        answers = list(TRIALS[trial](ask, random.Random(f"{options.seed} {trial} {case}"), arm))
        row = {"model": options.model, "seed": options.seed, "trial": trial, "arm": arm}
        with options.results.open("a") as results:
            results.write(json.dumps({**row, "case": case, "answers": answers}) + "\n")

    done = {(row["trial"], row["arm"], row["case"]) for row in recorded()}
    cases = dict.fromkeys(TRIALS, options.trials) | {"fold": -(-options.trials // FACTS_A_HISTORY)}
    wanted = [(t, arm, case) for t in options.only for arm in ARMS for case in range(cases[t])]
    try:
        with ThreadPoolExecutor(options.jobs) as pool:
            list(pool.map(lambda job: run(*job), [job for job in wanted if job not in done]))
    except openai.APIError as error:
        sys.exit(f"The server failed: {error} Run the same command again to carry on.")
    table(recorded())


if __name__ == "__main__":
    main()
