"""Taking passwords and keys out of text before it is recorded."""

import re

HIDDEN = "***"
SECRET_NAME = (
    r"(?:[\w-]{0,40}[_-])?(?:pass(?:word|wd|phrase)?|pwd|secret|token|credentials?|authorization"
    r"|(?:api|access|account|secret|private|subscription)?[_-]?key|sig(?:nature)?|appid|auth)"
    r"|sslpassword|(?:access|auth|api|client)(?:token|secret)"
)

_REFERENCE = re.compile(
    r"""["']?(?:\$\{?[A-Z_][A-Z0-9_]*\}?|\{[A-Z_][A-Z0-9_]*\}|<[\w -]+>|%[A-Z_]+%"""
    r"""|\{?(?:os\.)?(?:environ|getenv)\b.*|[A-Z]+(?:_[A-Z]+)+)["'`.,)}]*"""
)
_PORT = re.compile(r"\d{1,5}[/?#\s,]")
_USER = r"((?<![\w+.-])[\w+.-]{1,40}://[^:/\s]{0,200}:)"
_IN_URL = re.compile(rf"{_USER}((?:(?!://)\S)+)(?=@)")
_IN_ADDRESS = re.compile(rf"{_USER}((?:(?!://).)+)(?=@)")
_OTHER_FORMS = [
    re.compile(r"^([\w.-]+:)(?!//|oracle:)(\S.*)(?=@)"),  # user:password@host
    re.compile(r"^((?:jdbc:oracle:\w+:)?\w+/)([^@\s]+)(?=@)"),
    re.compile(r"(\bhttps?://)([\w-]{16,})(?=[@:](?:x-oauth-basic|\*\*\*)?@?[\w.-]+\.\w)"),
    re.compile(r"(\b(?:Bearer|Basic) )((?=\S*[\d=_-])[^\s'\"]{8,})"),
    re.compile(
        rf"""((?<![\w-])(?:{SECRET_NAME})(?: ?= ?|["']: ?|: (?=[\w-]*\d[\w-]{{7}})))"""
        r"""(\{(?:[^}]|\}\})*\}|'(?:[^'\\]|\\.)*'|"[^"]*"|[^\s&;]+)""",
        re.IGNORECASE,
    ),
]


def without_passwords(text: str) -> str:
    """For any text: only what is plainly the password of a URL."""
    return _IN_URL.sub(_hide_password, text) if "://" in text else text


def without_secrets(text: str) -> str:
    """For text that says how to connect: also connection strings, query keys and headers."""
    text = _IN_ADDRESS.sub(_hide_password, text)
    for form in _OTHER_FORMS:
        text = form.sub(_hide, text)
    return text


def _hide_password(found: re.Match[str]) -> str:
    after_port = _PORT.match(found[2]) and (found[1].startswith("http") or "=" in found[2])
    return found[0] if after_port or "[" in found[1] else _hide(found)


def _hide(found: re.Match[str]) -> str:
    """The name of an environment variable is what the model needs, so that stays."""
    return found[0] if _REFERENCE.fullmatch(found[2]) else found[1] + HIDDEN
