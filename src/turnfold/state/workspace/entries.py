"""Checking what a caller says of artifacts, analyses, services, models and the sandbox."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from turnfold.errors import InvalidInput
from turnfold.formats.plain import safe
from turnfold.messages import Json
from turnfold.state.conversion import jsonable
from turnfold.state.workspace.credentials import HIDDEN, is_secret, masked
from turnfold.state.workspace.facts import Kind, Noted, basename

_NEEDED: dict[Kind, tuple[str, ...]] = {
    "artifact": ("path", "name"),
    "analysis": ("summary", "type"),
    "database": ("name", "connection"),
    "api": ("service", "endpoint"),
    "model": ("model_type", "saved_path"),
}
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]{0,99}|[a-z_]{1,40}")

logger = logging.getLogger("turnfold.workspace")


def read_entry(kind: Kind, given: Any, keywords: Json) -> Noted:
    fields = _fields(given, keywords, connects=kind in ("database", "api"))
    first, second = _NEEDED[kind]
    for name in (first, second):
        if isinstance(fields.get(name), list | dict) and kind not in ("analysis", "database"):
            raise InvalidInput(f"The {kind}'s '{name}' must be text.")
        if name in fields and kind in ("artifact", "model"):
            fields[name] = str(fields[name])
    identity = str(fields.get(first) or fields.get(second) or "")
    if not identity:
        raise InvalidInput(f"The {kind} needs a '{first}' or a '{second}'.")
    if kind == "artifact":
        fields = {"name": basename(identity), **fields}
    identities = {"analysis": "", "model": fields.get("saved_path", "")}
    return Noted(kind, identities.get(kind, identity), fields)


def read_sandbox(known: Json, given: Any, keywords: Json) -> Json:
    """What is known of the sandbox after this update. Limits are merged one by one."""
    fields = _fields(given, keywords, connects=False)
    folder = fields.get("folder", "/")
    if not isinstance(folder, str) or not folder.isprintable():
        raise InvalidInput(f"The sandbox's folder must be a path, not {folder!a:.80}.")
    packages = fields.get("packages")
    if isinstance(packages, str):
        fields["packages"] = packages.replace(",", " ").split()
    elif not isinstance(packages, list | dict | None):
        raise InvalidInput("Give packages as a list of names, or a mapping to their versions.")
    if isinstance(fields.get("limits"), dict) and isinstance(known.get("limits"), dict):
        fields["limits"] = known["limits"] | fields["limits"]
    return known | fields


def _fields(given: Any, keywords: Json, *, connects: bool) -> Json:
    if given is not None and not isinstance(given, Mapping):
        raise InvalidInput(f"Give one mapping or keywords, not {type(given).__name__}.")
    pairs = {**(given or {}), **keywords}.items()
    fields = {name: value for name, value in pairs if value is not None}
    variable = fields.pop("env_var", "")
    if variable and not _VARIABLE.fullmatch(variable := str(variable).removeprefix("$")):
        raise InvalidInput("env_var takes the name of an environment variable, not its value.")
    secrets = {os.environ.get(variable, ""): f"${variable}"}
    for name in [name for name in fields if is_secret(str(name), connects=connects)]:
        value = str(fields.pop(name))
        if not variable and re.fullmatch(r"\$?[A-Z]+(?:_[A-Z]+)+", value):
            variable = value.removeprefix("$")
        else:
            secrets.setdefault(value, HIDDEN)
            logger.warning("The field %r was not recorded. Name its variable in env_var.", name)

    def scrub(value: Any) -> Any:
        match value:
            case dict():
                hidden = {k: HIDDEN for k in value if is_secret(k, connects=connects)}
                return {name: scrub(item) for name, item in value.items()} | hidden
            case list():
                return list(map(scrub, value))
            case str():
                for secret, instead in secrets.items():
                    # A short one may well be the user's or the database's name too.
                    value = value.replace(secret, instead) if len(secret) >= 10 else value
                return masked(value, connects=connects)
        return value

    listed = {k: list(v) if isinstance(v, Iterator | range) else v for k, v in fields.items()}
    scrubbed = scrub(safe(jsonable(listed, "A field")))
    fields = {name: value for name, value in scrubbed.items() if value != ""}
    return fields | ({"env_var": variable} if variable else {})
