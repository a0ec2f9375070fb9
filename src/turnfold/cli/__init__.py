"""Commands and terminal output.

Each module in `_MODULES` adds its commands to `app` when it is imported. They import what does the
work inside the command, so that `--help` stays quick.
"""

import sys
from importlib import import_module
from importlib.util import find_spec

from turnfold.cli.app import app
from turnfold.cli.terminal import printable
from turnfold.errors import TurnfoldError

_MODULES = (
    "demo",
    "transcripts",
    "conversations",
    "plan",
    "serve",
    "project",
    "run",
    "mcp",
    "store",
)


def main() -> None:
    for name in _MODULES:
        if find_spec(f"{__name__}.{name}"):
            import_module(f"{__name__}.{name}")
    try:
        app(prog_name="turnfold")
    except TurnfoldError as error:
        sys.exit(f"turnfold: {printable(' '.join(str(error).splitlines()))}")
