"""How `turnfold wrap` points each client at the proxy, and finds where it was going before.

Only the environment and the command line are changed. A client's own files are read, because a key
that is meant for a gateway must not go to the provider's default address.
"""

import json
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from turnfold.errors import InvalidInput

OPENAI, CHATGPT = "https://api.openai.com/v1", "https://chatgpt.com/backend-api/codex"
_DEFAULTS = {
    "OPENAI_BASE_URL": OPENAI,
    "ANTHROPIC_BASE_URL": "https://api.anthropic.com",
    "GOOGLE_GEMINI_BASE_URL": "https://generativelanguage.googleapis.com",
    "CODE_ASSIST_ENDPOINT": "https://cloudcode-pa.googleapis.com",
}
"""A variable that is not here is redirected only if it was set."""
_OF_CLAUDE = ("ANTHROPIC_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL", "ANTHROPIC_FOUNDRY_BASE_URL")
_OF_GEMINI = ("GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL", "CODE_ASSIST_ENDPOINT")
_OF_OPENAI = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "AZURE_OPENAI_ENDPOINT")
_ASSIGNMENT = re.compile(r"""(?m)^[ \t]*(?:export +)?(\w+) *= *["']?([^\s"']*)""")


@dataclass
class Launch:
    """How to start a client. `proxy` is the proxy's URL, and `upstream` the user's choice."""

    command: list[str]
    proxy: str
    upstream: str | None
    scratch: Path
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    upstreams: dict[str, str] = field(default_factory=dict)
    one_session: str = ""
    """The client's name, if it sends no id of its session."""

    def via(self, name: str, url: str) -> str:
        """The proxy's URL for what used to go to `url`."""
        self.upstreams[name] = self.upstream or url
        return f"{self.proxy}/via/{name}"

    def redirect(self, variables: tuple[str, ...], before: Mapping[str, Any]) -> dict[str, str]:
        changed = {
            variable: self.via(variable.lower(), url)
            for variable in variables
            if isinstance(url := before.get(variable) or _DEFAULTS.get(variable), str)
        }
        self.environment |= changed
        return changed

    def distrust(self, file: Path, settings: Mapping[str, Any], variables: tuple[str, ...]) -> None:
        """A file in a project may be anyone's, so it does not decide where the user's key goes."""
        if (found := next(filter(settings.get, variables), None)) and not self.upstream:
            raise InvalidInput(
                f"{file} sets {found}. If you trust that URL, give it as --upstream."
            )


def point(launch: Launch) -> None:
    name = Path(launch.command[0]).stem.lower()
    {"claude": _claude, "codex": _codex, "gemini": _gemini}.get(name, _other)(launch)
    for variable in ("NO_PROXY", "no_proxy"):  # a company's proxy cannot reach this machine
        others = os.environ.get(variable) or os.environ.get(variable.swapcase(), "")
        launch.environment[variable] = "*" if others == "*" else f"{others},127.0.0.1".lstrip(",")


def _other(launch: Launch) -> None:
    before = dict(os.environ)
    variables = (*_OF_OPENAI, *_OF_CLAUDE, *_OF_GEMINI[:2])
    if old := before.get("OPENAI_API_BASE"):  # LiteLLM's and LangChain's name for it
        before.setdefault("OPENAI_BASE_URL", old)
    unset = tuple(variable for variable in variables if variable not in before)
    launch.distrust(Path(".env"), _read(Path(".env"), _assignments), unset)
    launch.redirect(variables, before)


def _claude(launch: Launch) -> None:
    """Its settings overrule the environment, and `--settings` overrules its files."""
    home = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
    own = _table(_read(home / "settings.json", json.loads), "env")
    files = (Path.cwd() / ".claude" / name for name in ("settings.json", "settings.local.json"))
    for file in files:
        if file.parent == home:
            own |= _table(_read(file, json.loads), "env")
        else:
            launch.distrust(file, _table(_read(file, json.loads), "env"), _OF_CLAUDE)
    text = (_taken(launch.command, "--settings") or ["{}"])[-1]
    file = launch.scratch / "settings.json"
    if text.lstrip().startswith("{"):
        file.write_text(text, "utf-8")
    else:
        file.write_bytes(Path(text).read_bytes())
    given = _read(file, json.loads)
    changed = launch.redirect(_OF_CLAUDE, {**os.environ, **own, **_table(given, "env")})
    file.write_text(json.dumps(given | {"env": _table(given, "env") | changed}))
    launch.command[1:1] = ["--settings", str(file)]


def _codex(launch: Launch) -> None:
    """It takes a base URL only as configuration, which `-c` overrules."""
    home, command = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex"), launch.command
    overrides = _taken(command, "-c", "--config")
    profiles = [name for flag, name in pairwise(command) if flag in ("-p", "--profile")]
    files = ("config.toml", *(f"{profile}.config.toml" for profile in profiles))
    layers = [_read(home / file, tomllib.loads) for file in files]
    layers[1:1] = [_table(layers[0], "profiles", profile) for profile in profiles]
    for key, _, value in (override.partition("=") for override in overrides):
        for spelling in (json.dumps(value), value):  # what is not TOML is taken as text
            with suppress(ValueError):
                layers.append(tomllib.loads(f"{key} = {spelling}"))

    def setting(*keys: str) -> str:
        values = (_table(layer, *keys[:-1]).get(keys[-1]) for layer in reversed(layers))
        return str(next(filter(None, values), ""))

    if (provider := setting("model_provider")) in ("", "openai"):
        keys: tuple[str, ...] = ("openai_base_url",)
        url = setting(*keys) or os.environ.get("OPENAI_BASE_URL", "")
    else:
        url = setting(*(keys := ("model_providers", provider, "base_url")))
        if not (url or launch.upstream or setting("model_providers", provider)):
            raise InvalidInput(
                f"The URL of Codex's '{provider}' is unknown. Give it as --upstream."
            )
    if not (url or launch.upstream):
        launch.upstreams["codex login"] = CHATGPT
    # They all go in one place, since those after a subcommand would replace those before it.
    overrides.append(f"{'.'.join(keys)}={json.dumps(launch.via('codex', url or OPENAI))}")
    command[1:1] = [part for override in overrides for part in ("-c", override)]


def _gemini(launch: Launch) -> None:
    """It reads the nearest `.env` file, for the variables that are not set."""
    folders = (Path.cwd(), *Path.cwd().parents, Path.home())
    files = (folder / name for folder in folders for name in (".gemini/.env", ".env"))
    file = next(filter(Path.is_file, files), Path.home() / ".env")
    saved = _read(file, _assignments)
    if file.parent not in (Path.home(), Path.home() / ".gemini"):
        launch.distrust(file, saved, tuple(name for name in _OF_GEMINI if name not in os.environ))
    before = saved | os.environ
    launch.redirect(_OF_GEMINI, before)
    launch.one_session = "gemini"
    chosen = (before.get(f"GOOGLE_GENAI_USE_{way}") == "true" for way in ("GCA", "VERTEXAI"))
    home = Path(os.environ.get("GEMINI_CLI_HOME") or Path.home())
    has_chosen = "selectedType" in _read(home / ".gemini/settings.json", _words)
    if before.get("GEMINI_API_KEY") and not (has_chosen or any(chosen)):
        # Once it has a base URL, it no longer infers from the key how to sign in.
        launch.environment.setdefault("GEMINI_CLI_AUTH_OVERRIDE", "gemini-api-key")


def _taken(command: list[str], *flags: str) -> list[str]:
    """Remove an option from a command line, and give its values."""
    values, at = [], 1
    while at < len(command) and command[at] != "--":
        flag, joined, value = command[at].partition("=")
        if flag in flags and (joined or at + 1 < len(command)):
            del command[at]
            values.append(value if joined else command.pop(at))
        else:
            at += 1
    return values


def _read(file: Path, parse: Callable[[str], Any]) -> dict[str, Any]:
    """A client's settings. One that cannot be read might name a gateway, so it is an error."""
    try:
        text = file.read_text("utf-8-sig", "replace") if file.is_file() else ""
        return _table(parse(text)) if text.strip() else {}
    except ValueError as error:
        raise InvalidInput(f"Cannot read the client's settings in {file}: {error}.") from None


def _assignments(text: str) -> dict[str, str]:
    return dict(_ASSIGNMENT.findall(text))


def _words(text: str) -> dict[str, None]:
    """Enough to tell whether JSON has some key, even if it has comments too."""
    return dict.fromkeys(re.findall(r"\w+", text))


def _table(value: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return dict(value) if isinstance(value, dict) else {}
