"""How this copy was installed, so that the commands that turnfold prints work where they are read.

turnfold is on no package index, so a bare `pip install turnfold` would fail, or fetch a stranger's.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname


def for_shell(*words: str) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def program() -> str:
    """What to type here to run this copy's `turnfold`."""
    own, found = (shutil.which("turnfold", path=p) for p in (sysconfig.get_path("scripts"), None))
    if own and found and Path(own).samefile(found):
        return "turnfold"
    return for_shell(_nearby(own)) if own else for_shell(sys.executable, "-m", "turnfold")


def install_command(extra: str) -> str:
    """The command that adds an extra to this copy, from the source that it came from."""
    receipt = Path(sys.prefix, "uv-receipt.toml")
    if receipt.is_file():
        # uv makes a tool's environment anew, so the extras that it has must be named again.
        tool, *others = tomllib.loads(receipt.read_text("utf-8"))["tool"]["requirements"]
        source = _source(",".join(sorted({*tool.get("extras", ()), extra})))
        if source and tool["name"] == "turnfold" and not others:
            return for_shell("uv", "tool", "install", *source)
    wanted, python = _source(extra) or _packages_of(extra), _nearby(sys.executable)
    if find_spec("pip"):
        return for_shell(python, "-m", "pip", "install", *wanted)
    return for_shell("uv", "pip", "install", "--python", python, *wanted)


def _source(extras: str) -> list[str]:
    """The installer's arguments for this copy with these extras; none if its source is gone."""
    try:
        origin = json.loads(metadata.distribution("turnfold").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:  # it runs from a checkout that was never installed
        return ["--editable", f"{Path(__file__).parents[2]}[{extras}]"]
    url = origin.get("url", "")
    path = Path(url2pathname(urlsplit(url).path))
    if not url or (url.startswith("file:") and not path.exists()):
        return []
    if origin.get("dir_info", {}).get("editable"):
        return ["--editable", f"{path}[{extras}]"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return [f"turnfold[{extras}] @ {url}"]


def _packages_of(extra: str) -> list[str]:
    # An installer ignores a requirement whose marker names an extra, so that part is taken out.
    marker = re.compile(rf"(; | and )extra == ['\"]{re.escape(extra)}['\"]")
    return [
        marker.sub("", each) for each in metadata.requires("turnfold") or () if marker.search(each)
    ]


def _nearby(path: str) -> str:
    """The path from the working folder, if it lies in a folder below that."""
    return os.path.relpath(path) if Path.cwd() in Path(path).parent.parents else path
