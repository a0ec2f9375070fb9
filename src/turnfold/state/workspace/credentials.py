"""Masking passwords and keys in text before it is recorded."""

import re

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
