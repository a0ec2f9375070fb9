"""The measurements of `benchmarks.speed`. Each is run in a process of its own."""

import json
import os
import time
from collections.abc import Callable
from importlib import import_module
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.speed_contenders import Agents, Contender, Floor, Step, Turnfold, count

QUERIES = ("socket timeout", "parse header", "lock release", "ValueError", "temporary directory")


class Took(NamedTuple):
    """Milliseconds. CPU time covers every thread."""

    cpu: float
    wall: float


def timed(work: Callable[[], object], *, times: int = 1) -> Took:
    cpu, wall = time.process_time(), time.perf_counter()
    for _ in range(times):
        work()
    spent = time.process_time() - cpu, time.perf_counter() - wall
    return Took(*(1_000 * seconds / times for seconds in spent))


def _megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


def fill(kind: type[Contender], path: str, steps: int) -> float:
    """Append in bulk, then build one prompt. Returns the memory in use."""
    contender = kind(path, 32_000)
    for start in range(0, steps, kind.batch):
        contender.append([Step.numbered(n) for n in range(start, min(steps, start + kind.batch))])
    if steps:
        contender.prompt()
    return _megabytes()


def take_steps(
    kind: type[Contender], path: str, budget: int, warm_up: range, measured: range
) -> tuple[Took, float]:
    """The mean step, and the memory in use. It leaves one more step for `reopen` to find."""
    contender = kind(path, budget)
    for number in warm_up:
        contender.step(Step.numbered(number))
    steps = iter([Step.numbered(number) for number in measured])
    took = timed(lambda: contender.step(next(steps)), times=len(measured))
    memory = _megabytes()
    if kind is not Floor:
        last = Step.numbered(measured.stop)
        _check(contender.step(last), last, budget)
    contender.append([Step.numbered(measured.stop + 1)])
    return took, memory


def _check(request: dict, newest: Step, budget: int) -> None:
    """A time means nothing unless the prompt holds the newest result, fits, and is not bare."""
    items = request.get("messages") or request["input"]
    texts = [item.get("content") or item.get("output") or "" for item in items]
    size = count(*texts)
    if newest.result not in texts or not budget / 10 < size <= budget:
        raise RuntimeError(f"A prompt of {size} tokens is wrong for a budget of {budget}.")


def reopen(kind: type[Contender], path: str, budget: int, number: int) -> tuple[Took, Took]:
    """Loading the tokenizer, then opening the store and building a prompt that is new."""
    exec(kind.imports, {})
    if kind is Turnfold:  # it puts off its imports until they are needed
        for module in ("conversation.conversation", "store.sqlite"):
            import_module(f"turnfold.{module}")
    tokenizer = timed(lambda: count("A first count."))
    opened = []

    def work() -> None:
        opened.append(kind(path, budget))
        opened[0].prompt()

    took = timed(work)
    opened[0].append([Step.numbered(number)])
    return tokenizer, took


def search(path: str, budget: int, number: int) -> tuple[Took, Took]:
    """The first search, which indexes everything, and the median of those a step apart."""
    contender = Turnfold(path, budget)
    contender.prompt()

    def find(query: str) -> Took:
        hits = []
        took = timed(lambda: hits.extend(contender.conversation.search(query)))
        if not hits:
            raise RuntimeError(f"The search for {query!r} found nothing.")
        return took

    first, later = find("import module"), []
    for offset, query in enumerate(QUERIES):
        contender.step(Step.numbered(number + offset))
        later.append(find(query))
    return first, middle(later)


def middle(times: list[Took]) -> Took:
    return Took(*map(median, zip(*times, strict=True)))


def keep_steps(kind: type[Contender], path: str, budget: int, steps: int) -> int:
    """Take every step for real. Returns the size of the messages as JSON."""
    contender, raw = kind(path, budget), 0
    for step in map(Step.numbered, range(steps)):
        contender.step(step)
        raw += _json_size(step.as_chat())
    if isinstance(contender, Turnfold):
        contender.conversation.search("index")
    return raw


def keep_runs(kind: type[Contender], path: str, budget: int, files: list[Path]) -> int:
    """As `keep_steps`, with each transcript as a conversation of the one store."""
    from turnfold.replay.transcripts import read_transcript

    keep, raw = {Turnfold: _keep_in_turnfold, Agents: _keep_in_session}[kind], 0
    for number, file in enumerate(files):
        transcript = read_transcript(file)
        keep(transcript, f"run-{number}", path, budget)
        raw += _json_size([message.original for message in transcript.messages])
    return raw


def _keep_in_turnfold(transcript, name: str, path: str, budget: int) -> None:
    import turnfold

    os.environ["TURNFOLD_SYNC"] = "normal"
    conversation = turnfold.open(name, store=path, budget=budget)
    turns = groupby(transcript.messages, lambda message: message.role == "assistant")
    for place, (is_reply, messages) in enumerate(turns):
        if is_reply and place:
            conversation.prompt(transcript.tools)
        conversation.extend(messages)
    conversation.search("index")


def _keep_in_session(transcript, name: str, path: str, budget: int) -> None:
    import asyncio

    from agents import SQLiteSession

    session = SQLiteSession(name, path)
    asyncio.run(session.add_items([message.original for message in transcript.messages]))
    session.close()


def _json_size(messages: list) -> int:
    text = json.dumps(messages, ensure_ascii=False, separators=(",", ":"))
    return len(text.encode(errors="surrogatepass"))
