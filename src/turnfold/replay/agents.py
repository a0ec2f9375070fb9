"""The files that coding agents write, as messages in a provider's shape.

Each reader returns None for a file that is not its own, and counts whatever it leaves out.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass, field

from turnfold.messages import Format, Json
from turnfold.replay.files import Node
from turnfold.text import shorten

_CHAT_KEYS = ("role", "content", "tool_calls", "tool_call_id", "name", "reasoning_content")
_COMMAND_FENCE = re.compile(r"```(?:mswea_bash_command|bash)[ \t]*\r?\n")


@dataclass(slots=True)
class Found:
    """A run before its messages are checked."""

    kind: str
    messages: list[Node] = field(default_factory=list)
    format: Format | None = None
    tools: Node | None = None
    request: Json | None = None
    left_out: Counter[str] = field(default_factory=Counter)


def _word(node: Node, key: str) -> str:
    value = node.get(key)
    return shorten(value, 40).lower() if isinstance(value, str) else ""


def claude_code(records: list[Node]) -> Found | None:
    said = [r for r in records if _word(r, "type") in ("user", "assistant") and not r.get("role")]
    if not any(isinstance(record.get("message"), dict) for record in said):
        return None
    found = Found("Claude Code", format="anthropic")
    is_main = not all(record.get("isSidechain") for record in said)
    replies: dict[str, Json] = {}
    seen: set[str] = set()
    for record in records:
        kind, uuid = _word(record, "type"), record.get("uuid")
        if not kind:
            raise record.error("a Claude Code record must be an object with a type.")
        if kind not in ("user", "assistant") and not record.at("message").get("role"):
            found.left_out[f"{kind} record"] += 1
        elif is_main and record.get("isSidechain"):
            found.left_out["subagent message"] += 1
        elif record.get("isCompactSummary") and found.messages:
            found.left_out["compaction summary record"] += 1
        elif isinstance(uuid, str) and uuid in seen:
            found.left_out["repeated record"] += 1
        else:
            seen.add(str(uuid))
            _add_claude_message(found, record.at("message"), kind, replies)
    return found


def _add_claude_message(found: Found, node: Node, role: str, replies: dict[str, Json]) -> None:
    """Each block of a reply has its own record, and results can come between them."""
    content, reply_id = node.get("content"), node.get("id")
    message = {"role": node.get("role") or role, "content": content}
    if role == "assistant" and isinstance(reply_id, str) and isinstance(content, list):
        if reply_id in replies:
            replies[reply_id]["content"] += content
            return
        replies[reply_id] = message
    found.messages.append(node.holding(message))


def codex(records: list[Node]) -> Found | None:
    found = Found("Codex", format="responses")
    if any(record.get("record_type") for record in records):  # before items were wrapped
        found.messages = [r for r in records if r.get("type") or r.get("role")]
        found.left_out["state record"] = len(records) - len(found.messages)
        return found
    if not any(_word(record, "type") in ("response_item", "session_meta") for record in records):
        return None
    for record in records:
        kind, payload = _word(record, "type"), record.at("payload")
        if not kind:
            raise record.error("a Codex record must be an object with a type.")
        rules = payload.at("base_instructions").at("text")
        if kind == "response_item" and _word(payload, "type") != "ghost_snapshot":
            found.messages.append(payload)
        elif kind == "session_meta" and rules.value and not found.messages:
            found.messages.append(rules.holding({"role": "system", "content": rules.value}))
        else:
            found.left_out[f"{kind} record"] += 1
    return found


def swe_agent(run: Node) -> Found | None:
    if run.get("history") is None or run.get("trajectory") is None:
        return None
    found = Found("SWE-agent", format="openai")
    actions: dict[int, str] = {}
    for place, node in enumerate(run.at("history").items()):
        if not isinstance(node.value, dict):
            raise node.error(f"{node.field} must be an object.")
        message = {key: node.get(key) for key in _CHAT_KEYS if node.get(key) is not None}
        if isinstance(ids := node.get("tool_call_ids"), list) and ids:
            message["tool_call_id"] = ids[0]
        if isinstance(action := node.get("action"), str):
            actions[place] = action.strip()
        found.messages.append(node.holding(message))
    _as_calls(found.messages, actions)
    return found


def mini_swe_agent(run: Node) -> Found | None:
    if not _word(run, "trajectory_format").startswith("mini-swe-agent"):
        return None
    found = Found("mini-swe-agent")
    actions: dict[int, str] = {}
    for node in run.at("messages").items():
        if not isinstance(node.value, dict):
            raise node.error(f"{node.field} must be an object.")
        if _word(node, "role") == "exit":
            found.left_out["exit record"] += 1
            continue
        pieces = _COMMAND_FENCE.split(text) if isinstance(text := node.get("content"), str) else []
        if len(pieces) == 2 and "\n```" in pieces[1]:  # the agent runs nothing if there are more
            actions[len(found.messages)] = pieces[1].partition("\n```")[0].strip()
        found.messages.append(node.holding({k: v for k, v in node.value.items() if k != "extra"}))
    _as_calls(found.messages, actions)
    return found


def _as_calls(messages: list[Node], actions: dict[int, str]) -> None:
    """Make each command that was written as text a tool call, and its output the call's result.

    Left as they are, outputs would count as the user's own words.
    """
    for place, action in actions.items():
        reply, output = messages[place], messages[place + 1 : place + 2]
        if _word(reply, "role") != "assistant" or reply.get("tool_calls") or not action:
            continue
        if output and _word(output[0], "role") != "user":
            continue
        call_id = f"call_{place}"
        function = {
            "name": "bash",
            "arguments": json.dumps({"command": action}, ensure_ascii=False),
        }
        reply.value["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
        if isinstance(text := reply.get("content"), str) and action in text:
            before, _, after = text.rpartition(action)
            before, fence, language = before.rstrip().rpartition("```")
            if fence and "\n" not in language and after.lstrip().startswith("```"):
                reply.value["content"] = (before + after.lstrip()[3:]).strip()
        for node in output:
            node.value.update(role="tool", tool_call_id=call_id)
