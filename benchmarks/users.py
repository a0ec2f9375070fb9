"""Search across one user's conversations, the first search of a long one, and erasure.

The text is Python's own manual and library. Times are CPU time, but for the writer's waits.
"""

import contextlib
import itertools
import os
import random
import sqlite3
import statistics
import tempfile
import threading
import time
from pathlib import Path
from pydoc_data.topics import topics

import turnfold
from benchmarks.speed_contenders import Step

CHATS, TURNS, STORE, STEPS = 1_000, 5, 100_000, 10_000
WORDS = " ".join(topics.values()).split()


def words(chance, count):
    start = chance.randrange(len(WORDS) - count)
    return " ".join(WORDS[start : start + count])


def cpu(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def median_search(store):
    """Each from a conversation that has just been opened, as in a server."""
    chance, times = random.Random(2), []
    for _ in range(101):
        today, query = turnfold.open("today", store=store), words(chance, 8)
        times.append(cpu(lambda today=today, query=query: today.search(query)))
    return f"{statistics.median(times) * 1_000:.1f} ms"


def add_other_users(store):
    """Copies of the first user's rows under other names, which is far quicker than making them."""
    with contextlib.closing(sqlite3.connect(store)) as database, database:
        for user in range(1, STORE // CHATS):
            shift = user * (CHATS + 1)
            database.execute(
                f"INSERT INTO turnfold_conversations SELECT id + {shift}, '{user}-' || name, "
                f"'user-{user}', project, head, updated FROM turnfold_conversations "
                f"WHERE id <= {CHATS + 1}"
            )
            database.execute(
                f"INSERT INTO turnfold_events SELECT conversation + {shift}, seq, time, topic, "
                f"key, body FROM turnfold_events WHERE conversation <= {CHATS + 1}"
            )


def erase_beside_a_writer(store):
    writer, done, waits = turnfold.open("writer", store=store), threading.Event(), []

    def keep_writing():
        while not done.wait(0.005):
            began = time.monotonic()
            writer.user("Still here.")
            waits.append(time.monotonic() - began)

    thread = threading.Thread(target=keep_writing)
    thread.start()
    began = time.thread_time()
    turnfold.open(turnfold.conversations(store, user="ann", limit=1)[0], store=store).delete()
    took = time.thread_time() - began
    done.set()
    thread.join()
    return f"{took:.2f} s; a writer waited {max(waits):.2f} s at most"


def main():
    os.environ["TURNFOLD_SYNC"] = "normal"
    with tempfile.TemporaryDirectory() as folder:
        store, chance = f"{folder}/users.db", random.Random(1)
        for number in range(CHATS):
            turns = itertools.product(range(TURNS), (("user", 25), ("assistant", 80)))
            said = [{"role": role, "content": words(chance, size)} for _, (role, size) in turns]
            turnfold.open(f"chat-{number}", store=store, user="ann").extend(said)
        today = turnfold.open("today", store=store, user="ann", memory=True)
        print(f"Indexing {CHATS:,} conversations at once: {cpu(lambda: today.search('a')):.1f} s")
        print(f"A search of them: {median_search(store)}")
        add_other_users(store)
        print(f"The same among {STORE:,}: {median_search(store)}")
        size = Path(store).stat().st_size // 2**20
        for which in ("The first", "The next"):
            print(f"{which} delete() in that store of {size} MB: {erase_beside_a_writer(store)}")

        store = f"{folder}/long.db"
        long = turnfold.open(store=store)
        for start in range(0, STEPS, 50):
            long.extend(m for n in range(start, start + 50) for m in Step.numbered(n).as_chat())
        took = cpu(lambda: turnfold.open(store=store).search("import module"))
        print(f"The first search after {STEPS:,} steps: {took:.2f} s")


if __name__ == "__main__":
    main()
