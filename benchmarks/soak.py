"""The fault tests at length. It stops at the first message lost or doubled, or prompt invalid."""

import functools
import itertools
import tempfile
import time

from tests.support import faults
from tests.support.stores import NO_POSTGRES, Postgres, postgres_programs


def report(engine, fault, trial):
    began = time.monotonic()
    counts = ", ".join(f"{name}: {number:,}" for name, number in trial().items())
    print(f"| {engine} | {fault} | {counts} | {time.monotonic() - began:.0f} |", flush=True)


def soak(engine, new_store, folder, kills, upsets=()):
    report(engine, "kill -9 in steps and folds", lambda: faults.kill_agents(new_store(), kills))
    report(
        engine,
        "kill -9 in a migration",
        lambda: faults.kill_migrations(new_store, folder, kills // 10),
    )
    for names, where in ((1, "one conversation"), (16, "a conversation each")):
        race = functools.partial(faults.race_writers, new_store(), 16, 100)
        restarts = f", {len(upsets)} restarts" if upsets else ""
        report(engine, where + restarts, functools.partial(race, names=names, upsets=upsets))


def main():
    print("| Engine | Fault | Nothing lost or doubled | Seconds |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        numbers = itertools.count()
        soak("SQLite", lambda: f"{folder}/{next(numbers)}.db", folder, 500)
        if not postgres_programs():
            raise SystemExit(NO_POSTGRES)
        with Postgres() as server:
            upsets = [functools.partial(server.restart, crash=crash) for crash in (False, True)]
            soak("PostgreSQL", server.new_store, folder, 100, upsets * 2)


if __name__ == "__main__":
    main()
