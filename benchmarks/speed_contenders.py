"""What `benchmarks.speed` compares. Each is given the same steps, and counts with one tokenizer."""

import json
import os
import random
import sqlite3
import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple

SYSTEM = "You are a careful programmer. Read the code before you change it."
TASK = "Find every place where the standard library hides an exception, and list them."
RESULT_BYTES = 2_048
STDLIB = Path(sysconfig.get_path("stdlib"))


class Step(NamedTuple):
    id: str
    arguments: str
    result: str

    @classmethod
    def numbered(cls, number: int) -> "Step":
        """Read from the disk each time, so that the material adds nothing to memory."""
        chance = random.Random(number)
        name, size = chance.choice(_sources())
        offset = chance.randrange(size - RESULT_BYTES)
        with (STDLIB / name).open("rb") as file:
            file.seek(offset)
            text = file.read(RESULT_BYTES).decode(errors="ignore")
        return cls(f"call_{number}", json.dumps({"path": name, "offset": offset}), text)

    def as_chat(self) -> list[dict]:
        function = {"name": "read_file", "arguments": self.arguments}
        call = {"id": self.id, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": self.id, "content": self.result},
        ]

    def as_talk(self) -> list[dict]:
        question = f"And what does {json.loads(self.arguments)['path']} do after that?"
        return [
            {"role": "assistant", "content": self.result},
            {"role": "user", "content": question},
        ]


@cache
def _sources() -> list[tuple[str, int]]:
    packages = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest")
    paths = sorted(path for place in (".", *packages) for path in (STDLIB / place).glob("*.py"))
    sizes = ((path.relative_to(STDLIB).as_posix(), path.stat().st_size) for path in paths)
    return [(name, size) for name, size in sizes if size > 8 * RESULT_BYTES]


def count(*texts: str) -> int:
    """A message's size in o200k tokens, with an allowance for its framing."""
    import toktok

    return 4 + int(sum(toktok.batch_count(list(texts), "o200k_base", threads=1)))


class Contender:
    label: str
    imports: str
    """The code that loads it."""
    opens: str
    """The code that then makes a new store at `path`."""
    warm_up, timed = 100, 300
    batch, largest = 100, 10_000

    def append(self, steps: list[Step]) -> None:
        raise NotImplementedError

    def prompt(self) -> dict:
        raise NotImplementedError

    def step(self, step: Step) -> dict:
        self.append([step])
        return self.prompt()


class Turnfold(Contender):
    label = "turnfold"
    imports = "import turnfold"
    opens = "turnfold.open(store=path)"
    largest = 100_000
    sync = "full"

    def __init__(self, path: str, budget: int) -> None:
        import turnfold

        os.environ["TURNFOLD_SYNC"] = self.sync
        self.conversation = turnfold.open(store=path, system=SYSTEM, budget=budget)
        if self.conversation.is_new:
            self.conversation.user(TASK)

    def append(self, steps: list[Step]) -> None:
        self.conversation.extend(message for step in steps for message in step.as_chat())

    def prompt(self) -> dict:
        return self.conversation.prompt().to_openai()


class TurnfoldUnflushed(Turnfold):
    label = "turnfold, no flush"
    sync = "normal"


class TurnfoldChat(Turnfold):
    """Each step is a reply and the user's next question, so each looks for a reminder."""

    def append(self, steps: list[Step]) -> None:
        self.conversation.extend(message for step in steps for message in step.as_talk())


class Agents(Contender):
    """The trimmer reads little more than it will keep, and counts each step once."""

    label = "OpenAI Agents"
    imports = "from agents import SQLiteSession"
    opens = "SQLiteSession('run', path)"

    def __init__(self, path: str, budget: int) -> None:
        import asyncio

        from agents import SQLiteSession

        self.session = SQLiteSession("run", path)
        self.run = asyncio.new_event_loop().run_until_complete
        self.room = budget - count(SYSTEM) - count(TASK)
        self.sizes: dict[str, int] = {}

    def append(self, steps: list[Step]) -> None:
        self.run(self._append(steps))

    def prompt(self) -> dict:
        return self.run(self._prompt())

    def step(self, step: Step) -> dict:
        async def both() -> dict:
            await self._append([step])
            return await self._prompt()

        return self.run(both())

    async def _append(self, steps: list[Step]) -> None:
        items = []
        for id, arguments, result in steps:
            call = {"call_id": id, "name": "read_file", "arguments": arguments}
            items.append({"type": "function_call", **call})
            items.append({"type": "function_call_output", "call_id": id, "output": result})
        await self.session.add_items(items)

    async def _prompt(self) -> dict:
        limit = 2 * len(self.sizes) + 8 if self.sizes else 128
        while True:
            items = await self.session.get_items(limit)
            kept = self._newest_that_fit(items)
            if len(kept) < len(items) or len(items) < limit:
                return {"instructions": SYSTEM, "input": [{"role": "user", "content": TASK}, *kept]}
            limit *= 2

    def _newest_that_fit(self, items: list[dict]) -> list[dict]:
        known, self.sizes = self.sizes, {}
        start, room = len(items), self.room
        while start:
            call, result = items[start - 2 : start]
            id = call["call_id"]
            size = known.get(id) or count(call["name"], call["arguments"]) + count(result["output"])
            self.sizes[id] = size
            if size > room:
                break
            start, room = start - 2, room - size
        return items[start:]


class LangGraph(Contender):
    """One checkpoint a step, the fewest that is durable. Each message is counted once."""

    label = "LangGraph"
    imports = (
        "import sqlite3\n"
        "from langchain_core.messages import trim_messages\n"
        "from langgraph.checkpoint.sqlite import SqliteSaver\n"
        "from langgraph.graph import StateGraph"
    )
    opens = "SqliteSaver(sqlite3.connect(path)).setup()"
    # It has no folds to average over, and each checkpoint holds the whole history.
    warm_up, timed, batch = 2, 5, 10_000

    def __init__(self, path: str, budget: int) -> None:
        from langgraph.checkpoint.sqlite import SqliteSaver
        from langgraph.graph import START, MessagesState, StateGraph

        self.room = budget - count(SYSTEM) - count(TASK)
        self.sizes: dict[str, int] = {}
        self.thread = {"configurable": {"thread_id": "run"}}
        builder = StateGraph(MessagesState).add_node("model", self._model).add_edge(START, "model")
        self.graph = builder.compile(SqliteSaver(sqlite3.connect(path, check_same_thread=False)))

    def append(self, steps: list[Step]) -> None:
        messages = [m | {"content": m["content"] or ""} for step in steps for m in step.as_chat()]
        self.graph.invoke({"messages": messages}, self.thread, durability="exit")

    def prompt(self) -> dict:
        self._model(self.graph.get_state(self.thread).values)
        return self.request

    def step(self, step: Step) -> dict:
        self.append([step])
        return self.request

    def _model(self, state) -> None:
        from langchain_core.messages import convert_to_openai_messages, trim_messages

        kept = trim_messages(
            state["messages"], max_tokens=self.room, token_counter=self._size, start_on="ai"
        )
        opening = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": TASK}]
        self.request = {"messages": opening + convert_to_openai_messages(kept)}

    def _size(self, messages: list) -> int:
        """Stops once it is over, since `trim_messages` only asks whether they fit."""
        total = 0
        for message in messages:
            if message.id not in self.sizes:
                calls = getattr(message, "tool_calls", ())
                texts = (
                    text for call in calls for text in (call["name"], json.dumps(call["args"]))
                )
                self.sizes[message.id] = count(message.content, *texts)
            total += self.sizes[message.id]
            if total > self.room:
                break
        return total


class Floor(Contender):
    """One commit and two counts. It builds no prompt."""

    label = "Floor"
    imports = "import sqlite3"
    opens = "sqlite3.connect(path).executescript('PRAGMA journal_mode=WAL; CREATE TABLE t (x)')"

    def __init__(self, path: str, budget: int) -> None:
        self.connection = sqlite3.connect(path)
        self.connection.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL;"
            "CREATE TABLE IF NOT EXISTS messages (body TEXT, tokens INTEGER)"
        )

    def append(self, steps: list[Step]) -> None:
        rows = []
        for step in steps:
            sizes = count("read_file", step.arguments), count(step.result)
            rows += zip(map(json.dumps, step.as_chat()), sizes, strict=True)
        with self.connection:
            self.connection.executemany("INSERT INTO messages VALUES (?, ?)", rows)

    def prompt(self) -> dict:
        return {}
