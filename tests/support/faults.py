"""Real processes that write to a store while things go wrong. The model's turns are scripted."""

import functools
import multiprocessing
import random
import shutil
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import turnfold
from tests.support import validators
from tests.support.stores import query
from turnfold.store import schema, upgrade, upkeep
from turnfold.store.connections import Interrupted
from turnfold.store.database import connect

PATIENCE = 150
_processes = multiprocessing.get_context("fork")

NEXT_FORMAT = """
import sqlalchemy
from alembic import op

revision, down_revision = "9999", {current!r}

def upgrade():
    op.add_column("turnfold_events", sqlalchemy.Column("note", sqlalchemy.Text))
    op.execute("UPDATE turnfold_events SET note = topic")
    with op.batch_alter_table("turnfold_conversations") as table:
        table.alter_column("name", type_=sqlalchemy.String(400))
    {then}
"""


@contextmanager
def next_format(folder, then="pass"):
    """As if this were a later turnfold, with one more migration."""
    now = upgrade.MIGRATIONS, schema.FORMAT
    later = shutil.copytree(now[0], Path(folder, "migrations"), dirs_exist_ok=True)
    script = NEXT_FORMAT.format(current=now[1], then=then)
    (later / "versions" / "9999_next.py").write_text(script)
    upgrade.MIGRATIONS, schema.FORMAT = later, "9999"
    try:
        yield
    finally:
        upgrade.MIGRATIONS, schema.FORMAT = now


def start(work, *arguments):
    """Fork `work(tell, *arguments)`. Gives the process, and the pipe that `tell` writes to."""
    told, telling = _processes.Pipe(duplex=False)
    process = _processes.Process(target=work, args=(telling.send, *arguments), daemon=True)
    process.start()
    telling.close()
    return process, told


def hear(pipe):
    assert pipe.poll(PATIENCE), "the process fell silent"
    return pipe.recv()


def hear_rest(process, pipe):
    heard = []
    try:
        while True:
            heard.append(hear(pipe))
    except EOFError:
        process.join()
        return heard


def _agent(tell, store, name, life):
    conversation = turnfold.open(name, store=store, budget=1_500)
    conversation.user(f"Carry on, life {life}.")
    for step in range(1_000_000):
        mark = f"{life}-{step}"
        conversation.assistant("", [{"name": "read", "arguments": {"page": mark}}])
        result = f"{mark}\n" + f"line {step} of the page\n" * 30
        conversation.dispatch(conversation.pending_calls[0], lambda *_, result=result: result)
        tell(mark)
        conversation.prompt()


def kill_agents(store, kills, seed=1):
    """Kill an agent at random moments. Gives counts, and fails if anything was lost."""
    chance, counts, acknowledged = random.Random(seed), Counter(), {}
    for life in range(kills):
        name = f"agent-{life // 20}"
        process, pipe = start(_agent, store, name, life)
        marks = acknowledged.setdefault(name, [])
        marks += [hear(pipe) for _ in range(chance.randint(1, 8))]
        time.sleep(chance.random() * 0.02)
        process.kill()
        marks += hear_rest(process, pipe)
        conversation = turnfold.open(name, store=store)
        stored = Counter(m.content.partition("\n")[0] for m in conversation.messages)
        assert all(stored[mark] == 1 for mark in marks), f"life {life} lost or doubled a result"
        counts["calls cut off"] += len(conversation.pending_calls)
        prompt = conversation.prompt()
        validators.check_openai({"model": "scripted", **prompt.to_openai()})
        assert prompt.tokens <= 1_500
    assert upkeep.check(connect(store)).problems == []
    return {"kills": kills, "acknowledged": sum(map(len, acknowledged.values())), **counts}


def _migrator(tell, store):
    real = upgrade.migrate

    @functools.wraps(real)
    def announced(*arguments):
        tell("migrating")
        real(*arguments)

    upgrade.migrate = announced
    connect(store)
    time.sleep(PATIENCE)


def kill_migrations(new_store, folder, kills, seed=1):
    """Kill a migration at random moments. The store must be in one format or the other."""
    chance, counts, lasts = random.Random(seed), Counter(), 0.05
    said = [{"role": "user", "content": str(number)} for number in range(50)]
    for _ in range(kills):
        store = new_store()
        turnfold.open("c", store=store).extend(said)
        with next_format(folder):
            process, pipe = start(_migrator, store)
            hear(pipe)
            time.sleep(chance.random() * lasts * 1.5)
            process.kill()
            hear_rest(process, pipe)
            sql = "SELECT * FROM turnfold_format, turnfold_events LIMIT 1"
            version, *columns = query(store, sql)[0]
            assert len(columns) == len(schema.events.c) + (version == "9999")
            counts["migrated" if version == "9999" else "as it was"] += 1
            began = time.monotonic()
            conversation = turnfold.open("c", store=store)
            lasts = lasts if version == "9999" else time.monotonic() - began
            assert [message.original for message in conversation.messages] == said
    return {"kills": kills, **counts}


def released_store(store, frozen):
    """Fill an empty store, of either engine, with the tables and rows of a frozen one."""
    import sqlalchemy
    from alembic import command
    from alembic.config import Config

    url = store.replace(":", "+psycopg:", 1) if "://" in store else f"sqlite:///{store}"
    source, tables = sqlalchemy.create_engine(f"sqlite:///{frozen}"), sqlalchemy.MetaData()
    tables.reflect(source)
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).begin() as target:
        config = Config(attributes={"connection": target})
        config.set_main_option("script_location", str(upgrade.MIGRATIONS))
        command.upgrade(config, frozen.stem)
        with source.connect() as rows:
            for table in tables.sorted_tables:
                found = rows.execute(table.select()).mappings().all()
                if found and table.name != schema.VERSION_TABLE:
                    target.execute(table.insert(), found)
    source.dispose()


def _writer(tell, store, name, writer, steps):
    conversation = turnfold.open(name, store=store, budget=2_000)
    for step in range(steps):
        for call in (functools.partial(conversation.user, f"{writer}-{step}"), conversation.prompt):
            try:
                call()
            except Interrupted:  # the one error allowed, which promises that nothing was stored
                tell("repeated")
                call()
        tell("stored")


def race_writers(store, writers, steps, *, names=1, upsets=()):
    """Processes write at once, and `upsets` are called meanwhile. All must be stored, once."""
    running = [start(_writer, store, f"c{n % names}", n, steps) for n in range(writers)]
    heard = [hear(pipe) for _, pipe in running]
    for upset in upsets:
        upset()
        heard += [hear(running[0][1]) for _ in range(steps // (2 * len(upsets)))]
    heard += [word for process, pipe in running for word in hear_rest(process, pipe)]
    assert [process.exitcode for process, _ in running] == [0] * writers
    stored = [m.content for n in range(names) for m in turnfold.open(f"c{n}", store=store).messages]
    assert len(stored) == writers * steps
    for writer in range(writers):
        own = [text for text in stored if text.startswith(f"{writer}-")]
        assert own == [f"{writer}-{step}" for step in range(steps)]
    assert upkeep.check(connect(store)).problems == []
    return {"writers": writers, "stored": len(stored), "calls repeated": heard.count("repeated")}
