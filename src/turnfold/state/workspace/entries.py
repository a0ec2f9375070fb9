"""Checking what a caller says of artifacts, analyses, services, models and the sandbox.

Passwords and keys are masked here, before anything is recorded.
"""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from turnfold.errors import InvalidInput
from turnfold.formats.plain import safe
from turnfold.messages import Json
from turnfold.state.conversion import jsonable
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


# Credentials

HIDDEN = "***"

_START = r"(?:[\w.-]{0,40}(?:[_.-]|(?-i:(?<=[a-z\d])(?=[A-Z]))))?"
"""Words before the one that matters, as in `db_pass` and `dbPass`."""
_SURE_NAME = (
    r"[\w.-]{0,40}?(?:pass(?:word|wd|phrase|code)|secret|(?:api|access|account|private)[_-]?key"
    r"|(?:access|auth|api|bearer|refresh|session)[_-]?token)s?(?:[_-]?(?:\d+|key|value|hash))?"
    r"|(?-i:[A-Z\d_]{0,40}_(?:TOKEN|KEY|PASS|PWD))"
)
_LIKELY_NAME = (
    rf"{_SURE_NAME}|{_START}(?:pass|pwd?|token|key|cred(?:ential)?s?|auth(?:orization)?"
    r"|sig(?:nature)?|appid|cookie|jwt|pat)"
)
# The name of an environment variable is what the model needs, so that is left as it is.
_REFERENCE = re.compile(
    r"""["']?(?:\$\{?[A-Z_][A-Z0-9_]*\}?|\{[A-Z_][A-Z0-9_]*\}|<[\w -]+>|%[A-Z_]+%"""
    r"""|\{?(?:os\.)?(?:environ|getenv)\b.*|[A-Z]+(?:_[A-Z]+)+|Bearer|Basic)["'`.,)}]*"""
)
_PORT = re.compile(r"\d{1,5}[/?#\s,]")
_USER = r"((?<![\w+.-])[\w+.-]{1,40}://[^:/\s]{0,200}:)"
_QUOTED = r"""\{(?:[^}]|\}\})*\}|'(?:[^'\\]|\\.)*'|"[^"]*\""""


def _settings(name: str) -> list[str]:
    """The ways to give a setting its value. In each, the second group is the value."""
    return [
        rf"([?&](?:{name})=)([^&\s]+)",
        rf"((?:=|%3B)(?:{name})%3D)(%7B.*?%7D|(?:(?!%3B)[^&\s])+)",  # a query within a query
        # Between semicolons, a value may have spaces.
        rf"((?:^(?=.*;)|; ?)(?:{name}) ?= ?)({_QUOTED}|[^;\n]+)",
        rf"""((?<![\w?&.-])(?:{name})(?: ?= ?|["']: ?|: (?=\S*[\d_])))({_QUOTED}|[^\s;]+)""",
        rf"((?<!\S)--(?:{name}) )({_QUOTED}|[^\s-]\S*)",
    ]


_ANYWHERE = [
    r"()(-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:-----END [A-Z ]*PRIVATE KEY-----)?)",
    # Keys that say by their first letters who issued them, and JSON web tokens.
    r"(?-i:(?<![\w-])()((?:[sr]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|AIza|AKIA|ASIA)"
    r"(?=[\w-]{0,80}[A-Z\d])[\w-]{16,}|eyJ[\w-]{8,}\.eyJ[\w.-]+))",
    r"(hooks\.slack\.com/services/|discord\.com/api/webhooks/)([\w/-]+)",
    r"(?-i:(\b(?:Bearer|Basic) )((?=\S*[\d=_-])[^\s'\"]{8,}))",
    rf"(\b(?:password|passphrase|api[_-]?key): )({_QUOTED}|[^\s;,]+)",
    *_settings(_SURE_NAME),
]
_IN_CONNECTIONS = [
    r"^([\w.-]+:)(?!//|oracle:)(\S.*)(?=@)",  # user:password@host
    r"^((?:jdbc:oracle:\w+:)?\w+/)([^@\s]+)(?=@)",
    r"(\bhttps?://)([\w-]{16,})(?=[@:](?:x-oauth-basic|\*\*\*)?@?[\w.-]+\.\w)",
    rf"(?-i:(\b(?:mysql|mariadb)\w* (?:\S+ ){{0,12}}?-p))({_QUOTED}|\S+)",
    rf"(\bredis-cli (?:\S+ ){{0,12}}?-a )({_QUOTED}|\S+)",
    r"""((?<!\S)(?:-u|--user) ["']?[^\s:]+:)([^\s"']+)""",
    r"(\b(?:Authorization: \w+|Token) )((?=\S*\d)[^\s'\"]{8,})",
    *_settings(_LIKELY_NAME),
]


def is_secret(name: str, *, connects: bool = False) -> bool:
    """Whether a field of this name holds a credential."""
    return bool(
        re.fullmatch(_LIKELY_NAME if connects else _SURE_NAME, name.replace(" ", "_"), re.I)
    )


def masked(text: str, *, connects: bool = False) -> str:
    """Where the text `connects` to something, a mere `key=` or `user:word@` is a credential too."""
    rest = "." if connects else r"\S"
    text = re.sub(rf"{_USER}((?:(?!://){rest})+)(?=@)", _hide_in_url, text)
    for form in [*_IN_CONNECTIONS, *_ANYWHERE] if connects else _ANYWHERE:
        text = re.sub(form, _hide, text, flags=re.IGNORECASE)
    return text


def _hide_in_url(found: re.Match[str]) -> str:
    after_port = _PORT.match(found[2]) and (found[1].startswith("http") or "=" in found[2])
    return found[0] if after_port or "[" in found[1] else _hide(found)


def _hide(found: re.Match[str]) -> str:
    is_harmless = found[2].rstrip(",}") == HIDDEN or _REFERENCE.fullmatch(found[2])
    return found[0] if is_harmless else found[1] + HIDDEN
