"""Who sent a request, and what its headers say of the session that it belongs to."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass

from starlette.requests import Request

from turnfold.errors import LONGEST_NAME, InvalidInput, check_name

NAME_HEADER = "X-Turnfold-Conversation"

# Every gateway has a header of its own for a key or a person, so they are known by their words.
_IDENTIFYING = re.compile(
    r"(^|[-_])(authorization|auth|(api)?key|vk|token|secret|credentials?|password|jwt"
    r"|user|username|tenant|customer|account)($|[-_])"
)
_INCIDENTAL = re.compile(r"^x-turnfold-|user-agent|idempotency|csrf|xsrf|page|cache|security-token")

_SESSIONS = (
    # The client, how its User-Agent or Originator starts, and its headers for session and agent.
    ("claude", "", "x-claude-code-session-id", "x-claude-code-agent-id"),
    ("codex", "codex", "session-id", "thread-id"),
    ("codex", "codex", "session_id", "thread_id"),
    ("opencode", "", "x-opencode-session", ""),
    ("opencode", "opencode", "x-session-affinity", ""),
)
"""Only ids that are known to stand for one person's session: others may be shared by many."""


@dataclass(frozen=True, slots=True)
class Caller:
    key: str
    """A digest of the caller's keys, user and project. No conversation has two."""
    name: str
    """The stored name of the conversation that the headers lead to, if they do."""
    is_session: bool
    """Whether a client's subagents and side requests come under the same name."""
    agent: str
    """A subagent's id."""
    user: str
    project: str | None
    memory: bool | None


def caller_of(request: Request, owner: str = "") -> Caller:
    """With `owner`, every request is that one caller's, whatever its keys."""
    user, project = _text(request, "X-Turnfold-User"), _text(request, "X-Turnfold-Project")
    pairs = (*request.headers.items(), *request.query_params.multi_items())
    given = (value for name, value in pairs if _is_identifying(name.lower()))
    keys = [owner] if owner else sorted({re.sub(r"(?i)^bearer +", "", key) for key in given})
    key = digest([keys, user, project] if user or project else keys)
    client, session, agent = _session_in(request)
    name = session and session_name(client, session, key)
    if asked := _text(request, NAME_HEADER):
        name = f"{asked.removesuffix(f'@{key}')}@{key}"
        if len(name) > LONGEST_NAME:
            most = LONGEST_NAME - len(key) - 1
            raise InvalidInput(f"{NAME_HEADER} must be at most {most} printable characters.")
    memory = _text(request, "X-Turnfold-Memory").lower()
    if memory not in ("", "false") and (memory != "true" or not user):
        raise InvalidInput("X-Turnfold-Memory is true or false, and true needs X-Turnfold-User.")
    remembers = memory == "true" if memory else None
    return Caller(
        key, name, bool(session), agent and label(agent), user, project or None, remembers
    )


def session_name(client: str, session: str, key: str) -> str:
    return f"{client}-{label(session)}@{key}"


def label(given: str) -> str:
    """A client's id as part of a name."""
    return given if re.fullmatch(r"[\w-]{1,64}", given, re.ASCII) else digest(given)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _is_identifying(name: str) -> bool:
    return bool(_IDENTIFYING.search(name)) and not _INCIDENTAL.search(name)


def _session_in(request: Request) -> tuple[str, str, str]:
    headers = request.headers
    program = headers.get("originator") or headers.get("user-agent", "")
    for client, sign, of_session, of_agent in _SESSIONS:
        if (session := headers.get(of_session)) and program.lower().startswith(sign):
            agent = headers.get(of_agent, "")
            return client, session, "" if agent == session else agent
    return "", "", ""


def _text(request: Request, header: str) -> str:
    given = request.headers.get(header, "").strip()
    with suppress(UnicodeError):
        given = given.encode("latin-1").decode()
    return given and check_name(given, header)
