"""What the sandbox does not allow: more memory, more time, or another folder."""

import re

from turnfold.messages import leaves
from turnfold.state.workspace.describing import size_text
from turnfold.state.workspace.recovery.case import Advice, Case

_NO_MEMORY = re.compile(r"MemoryError|(?i:out of memory|memory limit|(?:to|not) allocate)")
_NO_TIME = re.compile(r"Timeout(?:Error|Expired)|(?i:timed out|time[ -]?limit|time-?out\b)")
_REMOTE = re.compile("http|connect|socket|urlopen", re.IGNORECASE)
_NO_PERMISSION = re.compile("PermissionError|Permission denied|Read-only file system")
_LARGE_FILE = 1 << 20
_MOST_LIMITS = 3


def out_of_memory(case: Case, said: str) -> Advice | None:
    if not _NO_MEMORY.search(said):
        return None
    lines = _limits(case, about="mem|ram")
    sizes = [(file.size or 0, file.name) for file in case.suspects(case.facts.files)]
    size, name = max(sizes, default=(0, ""))
    if size > _LARGE_FILE:
        lines.append(f"{name} has {size_text(size)}.")
    return Advice(
        lines,
        "Memory ran out. Read less at once (usecols=, nrows= or chunksize=), "
        "and delete what you no longer need.",
    )


def out_of_time(case: Case, said: str) -> Advice | None:
    if not _NO_TIME.search(said):
        return None
    return Advice(
        [] if _REMOTE.search(said) else _limits(case, about="time|second"),
        "The time limit was reached. Try a small sample first, or work in shorter steps.",
    )


def no_permission(case: Case, said: str) -> Advice | None:
    if not _NO_PERMISSION.search(said):
        return None
    facts = case.facts
    knows_folder = "folder" in facts.sandbox or facts.uploads
    if knows_folder and facts.inside("") not in said and "publickey" not in said:
        return Advice(
            [f"The working folder is {facts.folder}"],
            "There is no permission for that path. Read and write in this folder.",
        )
    return Advice([], "There is no permission for that. Use a new file in your own folder.")


def _limits(case: Case, about: str) -> list[str]:
    """A limit may be in `limits`, or be a field of its own."""
    fields = {k: v for k, v in case.facts.sandbox.items() if k not in ("packages", "folder")}
    limits = (f"{name} {value}" for name, value in leaves(fields))
    bearing = [limit for limit in limits if re.search(about, limit, re.IGNORECASE)]
    return [f"The sandbox's limit: {limit}" for limit in bearing[:_MOST_LIMITS]]
