"""The demo's agent, which runs in a process of its own so that it can be killed.

The model is a script: a generator that yields calls and is sent their results. The tools, the
files that they read and everything that turnfold does are real.
"""

import platform
import re
import sys
import sysconfig
from collections.abc import Callable, Generator
from pathlib import Path

import turnfold
from turnfold import Context, Conversation, Message
from turnfold.messages import Json

Script = Generator[Json, Message, str]

LIBRARY = Path(sysconfig.get_path("stdlib"))
MODULES = ("http/client.py", "smtplib.py", "ftplib.py", "poplib.py", "imaplib.py")
NAME, BUDGET = "demo", 8_000
RULES = "You audit Python source. Read before you answer, and quote exactly."
TASK = "How long a line will each of Python's network clients accept from a server?"
STALLED = "stalled"

_PAGE, _PAGES = 60, 8
_STALLS_ON = {"path": "ftplib.py", "line": 1 + 3 * _PAGE}
_CHECK = r"len\(line\) > \S*(?i:maxline)"


def _schema(name: str, description: str, **properties: str) -> Json:
    fields = {key: {"type": kind} for key, kind in properties.items()}
    parameters = {"type": "object", "properties": fields, "required": list(fields)}
    return {"name": name, "description": description, "parameters": parameters}


_TOOLS = [
    _schema("read", f"Read {_PAGE} lines of a file.", path="string", line="integer"),
    _schema("grep", "Find the lines that match a pattern.", path="string", pattern="string"),
    _schema("report", "Record a module's limit, and move on.", path="string", limit="integer"),
]


class _Tools:
    def __init__(self, conversation: Conversation, stalls: bool) -> None:
        self._conversation, self._stalls = conversation, stalls

    def __call__(self, name: str, arguments: Json) -> str:
        if self._stalls and arguments == _STALLS_ON:
            print(STALLED, flush=True)
            sys.stdin.read()  # until the kill, or until the parent is gone
            sys.exit(1)
        return str(getattr(self, name)(**arguments))

    def read(self, path: str, line: int) -> str:
        page = _lines(path)[line - 1 : line - 1 + _PAGE]
        return "\n".join([f"{path}, from line {line}:", *page])

    def grep(self, path: str, pattern: str) -> str:
        numbered = enumerate(_lines(path), 1)
        found = (f"{n}: {text}" for n, text in numbered if re.search(pattern, text))
        return "\n".join(found) or "No line matches."

    def report(self, path: str, limit: int) -> str:
        conversation, finding = self._conversation, f"{path} accepts {limit:,} bytes"
        conversation.values.add("limits", {"module": path, "bytes": limit})
        conversation.workspace.record_analysis(type="line limit", summary=finding)
        conversation.plan.mark_subtask_complete(True, finding)
        conversation.plan.advance_to_next_subtask()
        return "Recorded."


def _lines(path: str) -> list[str]:
    if not (LIBRARY / path).is_file():
        raise FileNotFoundError(f"No such file: {path}")
    return (LIBRARY / path).read_text("utf-8").splitlines()


def _call(name: str, **arguments: str | int) -> Json:
    return {"name": name, "arguments": arguments}


def _audit() -> Script:
    findings = []
    for path in MODULES:
        for line in range(1, min(len(_lines(path)), _PAGE * _PAGES), _PAGE):
            if (yield _call("read", path=path, line=line)).is_error:  # cut off by the kill
                yield _call("read", path=path, line=line)
        if path == "poplib.py":  # stuck, as small models get, until the call is refused
            for _ in range(10):
                if (yield _call("grep", path=path, pattern="MAX_LINE_LENGTH")).is_error:
                    break
        defined = yield _call("grep", path=path, pattern=r"^_?MAXLINE = \d+")
        checked = yield _call("grep", path=path, pattern=_CHECK)
        yield _call("read", path=path, line=int(checked.content.partition(":")[0]) - 5)
        limit = int(defined.content.rpartition("= ")[2].split()[0])
        yield _call("report", path=path, limit=limit)
        findings.append(f"{path} {limit:,}")
    return f"The limits, in bytes: {'; '.join(findings)}."


def _aside() -> Script:
    yield _call("read", path="httplib.py", line=1)
    found = yield _call("grep", path=MODULES[0], pattern="^_MAXHEADERS")
    return f"httplib is now {MODULES[0]}. It does, in line {found.content}."


def _recollect(path: str) -> Script:
    hits = yield _call("turnfold_search", query=f"{path} len(line) maxline raise")
    for ref in re.findall(r"^(\w+) \(tool", hits.content, re.MULTILINE):
        text = (yield _call("turnfold_recall", ref=ref)).content
        if text.startswith(path) and (line := refusal_in(text)):
            return line
    return "I could not find it."


def refusal_in(text: str) -> str:
    """The first `raise` after the first check of a line's length."""
    found = re.search(rf"{_CHECK}.*\n(?:.*\n){{0,3}}?\s*(raise .*)", text)
    return found[1] if found else ""


def shows(prompt: turnfold.Prompt, text: str) -> bool:
    return any(text in block.text for block in prompt.explain().blocks)


def _converse(
    context: Context, script: Script, run: Callable[[str, Json], str], done: list[Message]
) -> None:
    """An ordinary agent loop. `done` has the results that the script was sent before a kill."""
    step: Json | str = next(script)

    def send(result: Message) -> Json | str:
        try:
            return script.send(result)
        except StopIteration as end:
            return str(end.value)

    for result in done:
        step = send(result)
    while not context.finished:
        for call in context.pending_calls:
            step = send(context.dispatch(call, run))
        context.prompt(tools=_TOOLS + context.tools())
        if isinstance(step, str):
            context.assistant(step)
        else:
            context.assistant(tool_calls=[step])


def work(store: str, stalls: bool) -> None:
    conversation = turnfold.open(NAME, store=store, system=RULES, budget=BUDGET)
    run = _Tools(conversation, stalls)
    if conversation.is_new:
        conversation.user(TASK)
        conversation.plan.load_or_init("Audit the line limits of the network clients")
        conversation.plan.add_task("Find each limit", [f"Read {path}" for path in MODULES])
        conversation.workspace.update_sandbox(
            folder=LIBRARY.as_posix(), python_version=platform.python_version()
        )
    done = [message for message in conversation.messages if message.role == "tool"]
    _converse(conversation, _audit(), run, done)

    with conversation.contexts.attempt("Does httplib limit its headers too?", name="aside") as side:
        _converse(side, _aside(), run, [])

    # The fold decides what it keeps, so ask about something that it did not.
    last = conversation.prompt_at(conversation.prompt_count)
    gone = (path for path in MODULES if not shows(last, refusal_in("\n".join(_lines(path)))))
    path = next(gone, MODULES[0])
    conversation.user(f"Quote the line with which {path} refuses a longer one.")
    _converse(conversation, _recollect(path), run, [])


if __name__ == "__main__":
    work(sys.argv[1], STALLED in sys.argv[2:])
