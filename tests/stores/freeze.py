"""Writes the current format's frozen store, once, and what it must be found to hold.

python -m tests.stores.freeze
"""

import datetime
import hashlib
import json
import tempfile
from pathlib import Path

import turnfold
from tests.support.histories import assistant, call, calling, png, result, user, work
from turnfold import projects
from turnfold.store import schema, upkeep
from turnfold.store.database import connect

FOLDER = Path(__file__).parent


def fill(store):
    projects.add_items(
        "shop", [{"name": "Style", "content": "Cents.", "pinned": True}], store=store
    )
    c = turnfold.open("job", store=store, system="Rules.", budget=4_000, project="shop")
    c.user("Fix the \0 login \ud800 bug, 你好.")
    c.unpin(c.pin("Gone again."))
    c.pin("The port is 8443.")
    c.plan.load_or_init("Fix the login")
    c.plan.add_task("Find it", ["Read", "Try"])
    c.plan.update_probe_state({"tests pass": False})
    c.values.add("loss", 0.9)
    c.values.add("loss", {"at": datetime.date(2026, 1, 2), "raw": b"\xff", "pair": (1, 2**80)})
    c.values.show_in_brief("loss")
    c.values.limit_history(5)
    c.workspace.update_uploaded_files([{"filename": "sales.csv", "file_id": "file-Ab12Cd34Ef56"}])
    c.workspace.update_sandbox(packages=["pandas"])
    c.workspace.record_analysis(type="trend", summary="Sales rose.")
    c.extend(
        [calling(call("old")), result("old", "-\n" * 50 + "the lease was signed by the owner")]
    )
    work(c, 40, tools=c.tools())
    c.user("Who signed the lease?")
    assert c.prompt(c.tools()).explain().blocks[-1].kind == "notice"  # a reminder
    c.plan.mark_subtask_complete(True, "read it all")
    c.plan.advance_to_next_subtask()
    c.plan.replan(["Try harder"])
    image = {"type": "base64", "media_type": "image/png", "data": png(64, 64, padding=9_000)}
    c.append(user([{"type": "image", "source": image}]))
    c.prompt(c.tools())
    c.append(
        {
            "model": "m",
            "choices": [{"message": assistant("Hm.")}],
            "usage": {"prompt_tokens": 3_900},
        }
    )
    c.extend(
        [
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"},
            {"type": "function_call", "id": "fc_1", "call_id": "big", "name": "cat", "unknown": 1},
            result("big", "a long line\n" * 3_000),
            assistant("Taken back."),
        ]
    )
    c.prompt(c.tools())
    c.rewind(len(c.messages) - 1)
    c.overflowed("prompt is too long: 4100 tokens > 4000 maximum")
    with c.contexts.attempt("Is it cached?") as branch:
        branch.prompt()
        branch.assistant("No.")
    for n in range(3):
        c.append(calling(call(f"same{n}", "build")))
        c.dispatch(f"same{n}", lambda name, arguments: "1 failed")
    c.loops.configure("poll", poll=True)
    c.append(calling(call("open", "edit")))
    c.prompt(c.tools())
    c.search("login")

    ann = {"store": store, "user": "ann", "project": "shop", "memory": True}
    for name, said in (("kept", "Ship to Elm Street."), ("gone", "Ship to Oak Avenue.")):
        turnfold.open(name, **ann).user(said)
    today = turnfold.open("today", **ann, budget="auto", results={"page": "latest"})
    today.user("Where do you ship?")
    today.prompt()
    turnfold.open("gone", **ann).delete()
    today.fork("fork", call=1)


def contents(store):
    """What a user can get out of it, as plain data. Bulky things are given by their digests."""

    def digest(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]

    c = turnfold.open("job", store=store)
    prompts = map(c.prompt_at, range(1, c.prompt_count + 1))
    recorded = c.contexts.get_full_context()
    (item,) = projects.calculate_budget("shop", store=store).items
    users = {}
    for name in turnfold.conversations(store, user="ann"):
        hers = turnfold.open(name, store=store)
        texts = [b.text for b in hers.prompt_at(1).explain().blocks] if hers.prompt_count else []
        users[name] = [hers.project, hers.memory, list(hers.origin or ()), texts]
    return ({"users": users} if users else {}) | {
        "recorded": {m.ref: digest([m.context, m.original, str(m.timestamp)]) for m in recorded},
        "visible": digest([message.ref for message in c.messages]),
        "prompts": [
            digest([(b.kind, b.ref, b.tokens) for b in p.explain().blocks]) for p in prompts
        ],
        "digest": digest([b.text for b in c.prompt_at(30).explain().blocks if b.kind == "digest"]),
        "pending": [pending.id for pending in c.pending_calls],
        "budget": c.budget,
        "pins": c.pins,
        "contexts": c.contexts.get_context_names(),
        "plan": [[s.description, str(s.status)] for t in c.plan.goal.tasks for s in t.subtasks],
        "blocked": not c.loops.check("build", {}),
        "values": repr(c.values.get_history("loss")),
        "file": "/home/user/sales.csv" in c.workspace.generate_system_context(),
        "found": recorded[1].ref in [hit.ref for hit in c.search("login bug")],
        "item": projects.get_item("shop", item.id, store=store).content,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fill(live := Path(folder, "store.db"))
        upkeep.back_up(connect(live), copy := Path(folder, "copy.db"))
        with (FOLDER / f"{schema.FORMAT}.db").open("xb") as frozen:
            frozen.write(copy.read_bytes())
        expected = json.dumps(contents(live), indent=1)
        (FOLDER / f"{schema.FORMAT}.json").write_text(expected + "\n")
