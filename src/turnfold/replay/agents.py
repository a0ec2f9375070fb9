"""The files that coding agents write, as messages in a provider's shape.

Each reader returns None for a file that is not its own, and counts whatever it leaves out. It
follows the live branch: what the user rewound is left out. So are the agent's own summaries, since
with turnfold it would have written none.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from turnfold.formats.provider import Usage, tokens_at
from turnfold.formats.registry import provider
from turnfold.messages import Json
from turnfold.replay.drafts import Draft, Report, time_of
from turnfold.replay.files import Node

_CHAT_KEYS = ("role", "content", "tool_calls", "tool_call_id", "name", "reasoning_content")
_COMMAND_FENCE = re.compile(r"```(?:mswea_bash_command|bash)[ \t]*\r?\n")
_REWOUND = "rewound record"


def _type_of(record: Node, draft: Draft) -> str:
    if not (kind := record.word("type")):
        raise record.error(f"a {draft.kind} record must be an object with a type.")
    return kind


def _live(records: list[Node], id_key: str, parent_of: Callable[[Node], Any]) -> set[int]:
    """The places of the last record and its ancestors, in a file that holds a tree.

    A parent of None marks a root. If a parent is not in the file, the record before stands in.
    """
    places: dict[str, int] = {}
    parents = []
    for place, record in enumerate(records):
        parent = parent_of(record)
        parents.append(-1 if parent is None else places.get(str(parent), place - 1))
        if own := record.text(id_key):
            places.setdefault(own, place)
    live, place = set(), len(records) - 1
    while place >= 0:
        live.add(place)
        place = parents[place]
    return live


def claude_code(records: list[Node]) -> Draft | None:
    said = [r for r in records if r.word("type") in ("user", "assistant") and not r.get("role")]
    if not any(isinstance(record.get("message"), dict) for record in said):
        return None
    draft = Draft("Claude Code", format="anthropic", can_fork=True)
    is_main = not all(record.get("isSidechain") for record in said)
    tree: dict[str | int, Node] = {}
    for place, record in enumerate(records):
        kind = _type_of(record, draft)
        if not _is_claude_message(record):
            draft.left_out[f"{kind} record"] += 1
        elif is_main and record.get("isSidechain"):
            draft.left_out["subagent message"] += 1
            continue
        elif record.text("uuid") in tree:
            draft.left_out["repeated record"] += 1
        tree.setdefault(record.text("uuid") or place, record)
    replies: dict[str, int] = {}
    for record in _claude_branch(list(tree.values()), draft):
        if record.get("isCompactSummary") and draft.messages:
            draft.left_out["compaction summary record"] += 1
        elif record.at("message").get("model") == "<synthetic>":  # no model wrote it
            draft.left_out["notice record"] += 1
        else:
            _add_claude_message(draft, record, replies)
    return draft


def _is_claude_message(record: Node) -> bool:
    return record.word("type") in ("user", "assistant") or bool(record.at("message").get("role"))


def _claude_branch(records: list[Node], draft: Draft) -> list[Node]:
    """The messages on the live branch. Parallel calls and their results hang off its side."""
    while records and not _is_claude_message(records[-1]):
        records.pop()
    is_tree = any(record.get("parentUuid") for record in records)

    def parent_of(record: Node) -> Any:
        may_be_root = is_tree and record.word("type") == "user"
        is_root = may_be_root and record.value.get("parentUuid", "") is None
        missing = None if is_root and not record.get("isCompactSummary") else ""
        return record.get("parentUuid") or record.get("logicalParentUuid") or missing

    live = _live(records, "uuid", parent_of)
    reply_ids = {records[place].at("message").text("id") for place in live} - {""}
    kept, call_ids = [], set[str]()
    for place, record in enumerate(records):
        if not _is_claude_message(record):
            continue
        message = record.at("message")
        blocks = message.each("content") if isinstance(message.get("content"), list) else []
        answers = any(block.text("tool_use_id") in call_ids for block in blocks)
        if place in live or answers or message.text("id") in reply_ids:
            kept.append(record)
            call_ids.update(block.text("id") for block in blocks if block.text("id"))
        else:
            draft.left_out[_REWOUND] += 1
    return kept


def _add_claude_message(draft: Draft, record: Node, replies: dict[str, int]) -> None:
    """Each block of a reply has its own record, and results can come between them."""
    node, role, place = record.at("message"), record.word("type"), len(draft.messages)
    content, reply_id = node.get("content"), node.text("id")
    if role == "assistant" and reply_id and isinstance(content, list):
        place = replies.setdefault(reply_id, place)
    if place < len(draft.messages):
        draft.messages[place].value["content"] += content
    else:
        draft.add(node.holding({"role": node.get("role") or role, "content": content}))
    if role == "assistant":
        first = Report(time_of(record.get("timestamp")), node.text("model"), id=reply_id)
        report = draft.reports.get(place, first)
        usage = provider("anthropic").usage({"usage": node.get("usage")})
        draft.reports[place] = replace(report, usage=usage) if usage.input else report


def codex(records: list[Node]) -> Draft | None:
    draft = Draft("Codex", format="responses", can_fork=True)
    if any(record.get("record_type") for record in records):  # before items were wrapped
        draft.messages = [r for r in records if r.get("type") or r.get("role")]
        draft.left_out["state record"] = len(records) - len(draft.messages)
        return draft
    if not any(record.word("type") in ("response_item", "session_meta") for record in records):
        return None
    model, total, early = "", None, Usage()
    for record in records:
        kind, payload = _type_of(record, draft), record.at("payload")
        rules, counts = payload.at("base_instructions").at("text"), payload.at("info")
        if kind == "response_item" and payload.word("type") != "ghost_snapshot":
            report = None
            if _is_codex_reply(payload) and not any(map(_is_codex_reply, draft.messages[-1:])):
                report, early = Report(time_of(record.get("timestamp")), model, early), Usage()
            draft.add(payload, report)
            continue
        if kind == "session_meta" and rules.value and not draft.messages:
            draft.add(rules.holding({"role": "system", "content": rules.value}))
            continue
        draft.left_out[f"{kind} record"] += 1
        if kind == "turn_context":
            model = payload.text("model")
        elif kind == "compacted":
            early = Usage()
        elif payload.get("type") == "thread_rolled_back":
            _roll_back(draft, tokens_at(payload.value, "num_turns"))
        elif counts.get("total_token_usage") not in (None, total):
            # Counts are repeated. Some versions write them before their reply, and some after.
            total, last = counts.get("total_token_usage"), next(reversed(draft.reports), None)
            keys = ("input_tokens", "output_tokens", "cached_input_tokens")
            early = Usage(*(tokens_at(counts.value, "last_token_usage", key) for key in keys))
            if last is not None and not draft.reports[last].usage.input:
                draft.reports[last], early = replace(draft.reports[last], usage=early), Usage()
    return draft


def _is_codex_reply(item: Node) -> bool:
    kind = item.word("type")
    return item.word("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")


def _roll_back(draft: Draft, turns: int) -> None:
    while turns and draft.messages and draft.messages[-1].get("role") != "system":
        item = draft.messages.pop()
        draft.reports.pop(len(draft.messages), None)
        draft.left_out[_REWOUND] += 1
        # Codex's own notes to the model, such as <environment_context>, start no turn.
        turns -= item.get("role") == "user" and not _text_in(item).startswith("<")


def gemini_cli(records: list[Node]) -> Draft | None:
    if not (records[0].get("sessionId") and records[0].get("projectHash")):
        return None
    draft, answered = Draft("Gemini CLI", format="openai", can_fork=True), set[str]()
    for entry in _gemini_entries(records, draft):
        kind, calls = entry.word("type"), entry.each("toolCalls")
        if kind not in ("user", "gemini"):
            draft.left_out[f"{kind} record"] += 1
        elif kind == "gemini":
            count = {k: tokens_at(entry.value, "tokens", k) for k in ("input", "output", "cached")}
            thoughts = tokens_at(entry.value, "tokens", "thoughts")
            usage = Usage(count["input"], count["output"] + thoughts, count["cached"])
            when = time_of(entry.get("timestamp"))
            report = Report(when, entry.text("model"), usage, entry.text("id"))
            draft.add(entry.holding(_chat_reply(_text_in(entry), calls, "args")), report)
            answered.clear()
        # A result stands in its call, in the next entry of the user's, or in both.
        for part in [*(p for call in calls for p in _parts(call, "result")), *_parts(entry)]:
            result = part.at("functionResponse")
            if result.value and (not result.text("id") or result.text("id") not in answered):
                answered.add(result.text("id"))
                said = result.at("response")
                text = said.text("output") or said.text("error") or json.dumps(said.value)
                draft.add(part.holding(_chat_result(result.get("id"), text, said.get("error"))))
            elif part.value and not result.value and not part.text("text"):
                draft.left_out["other part"] += 1
        if kind == "user" and (text := _text_in(entry)):
            draft.add(entry.holding({"role": "user", "content": text}))
    return draft


def _gemini_entries(records: list[Node], draft: Draft) -> list[Node]:
    """Older files are one object. Newer ones are lines that add, replace and remove entries."""
    entries: dict[str, Node] = {}
    for record in records:
        patch = record.at("$patch")
        for holder in (record, record.at("$set")):
            if holder.get("messages") is not None:
                entries = {m.text("id") or m.field: m for m in holder.each("messages")}
        if record.get("type"):
            entries[record.text("id") or str(record.start)] = record
        while record.text("$rewindTo") in entries:
            entries.popitem()
            draft.left_out[_REWOUND] += 1
        for removed in patch.each("removeIds"):
            draft.left_out[_REWOUND] += entries.pop(str(removed.value), None) is not None
        for update in (patch, *patch.each("updates")):
            if old := entries.get(update.text("id")):
                changes = {k: v for k, v in update.value.items() if k != "toolCalls"}
                entries[update.text("id")] = old.holding(old.value | changes)
    return list(entries.values())


def pi(records: list[Node]) -> Draft | None:
    if records[0].word("type") != "session" or "cwd" not in records[0].value:
        return None
    draft = Draft("pi", format="openai", can_fork=True)
    live = _live(records, "id", lambda r: r.value.get("parentId", "") if r.get("id") else "")
    for place, record in enumerate(records[1:], 1):
        kind = record.word("type")
        message = record.at("message") if kind == "message" else record
        role = message.word("role") or kind
        if place not in live:
            draft.left_out[_REWOUND] += 1
        elif message.get("stopReason") in ("aborted", "error"):  # pi does not send these again
            draft.left_out["broken-off record"] += 1
        elif role == "assistant":
            _add_pi_reply(draft, record)
        elif role == "toolresult":
            result = message.get("toolCallId"), _pi_content(message), message.get("isError")
            draft.add(message.holding(_chat_result(*result)))
        elif role in ("user", "custom", "custom_message", "hookmessage", "branch_summary"):
            content = message.text("summary") or _pi_content(message)
            draft.add(message.holding({"role": "user", "content": content}))
        elif role == "bashexecution" and not message.get("excludeFromContext"):
            ran = f"$ {message.text('command')}\n{message.text('output')}"
            draft.add(message.holding({"role": "user", "content": ran}))
        else:
            draft.left_out[f"{role or 'unknown'} record"] += 1
    return draft


def _add_pi_reply(draft: Draft, record: Node) -> None:
    message = record.at("message")
    calls = [part for part in _parts(message) if part.get("type") == "toolCall"]
    reply = _chat_reply(_text_in(message), calls, "arguments")
    if thinking := "\n".join(filter(None, (part.text("thinking") for part in _parts(message)))):
        reply["reasoning_content"] = thinking
    keys = ("input", "output", "cacheRead", "cacheWrite")
    plain, output, read, written = (tokens_at(message.value, "usage", key) for key in keys)
    usage, when = Usage(plain + read + written, output, read, written), record.get("timestamp")
    report = Report(time_of(when), message.text("model"), usage, str(when))
    draft.add(message.holding(reply), report)


def _pi_content(message: Node) -> str | list[Json]:
    images = [part for part in _parts(message) if part.get("type") == "image"]
    urls = (f"data:{image.text('mimeType')};base64,{image.text('data')}" for image in images)
    shown = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"type": "text", "text": _text_in(message)}, *shown] if shown else _text_in(message)


def _parts(node: Node, key: str = "content") -> list[Node]:
    """A field that may be text, one part or a list of either, as a list of parts."""
    parts = node.each(key) if isinstance(node.get(key), list) else [node.at(key)]
    return [
        p.holding({"text": p.value}) if isinstance(p.value, str) and p.value else p for p in parts
    ]


def _text_in(node: Node) -> str:
    return "\n".join(part.text("text") for part in _parts(node) if part.text("text"))


def _chat_call(call_id: Any, name: Any, arguments: Any) -> Json:
    function = {"name": name, "arguments": json.dumps(arguments or {}, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}


def _chat_reply(text: str, calls: list[Node], arguments_key: str) -> Json:
    made = [_chat_call(call.get("id"), call.get("name"), call.get(arguments_key)) for call in calls]
    return {"role": "assistant", "content": text, **({"tool_calls": made} if made else {})}


def _chat_result(call_id: Any, content: Any, failed: Any) -> Json:
    error = {"is_error": True} if failed else {}
    return {"role": "tool", "tool_call_id": call_id, "content": content, **error}


def swe_agent(run: Node) -> Draft | None:
    if run.get("history") is None or run.get("trajectory") is None:
        return None
    draft = Draft("SWE-agent", format="openai")
    actions: dict[int, str] = {}
    for place, node in enumerate(_objects(run.at("history"))):
        message = {key: node.get(key) for key in _CHAT_KEYS if node.get(key) is not None}
        if isinstance(ids := node.get("tool_call_ids"), list) and ids:
            message["tool_call_id"] = ids[0]
        if isinstance(action := node.get("action"), str):
            actions[place] = action.strip()
        draft.messages.append(node.holding(message))
    _as_calls(draft.messages, actions)
    return draft


def mini_swe_agent(run: Node) -> Draft | None:
    if not run.word("trajectory_format").startswith("mini-swe-agent"):
        return None
    draft = Draft("mini-swe-agent")
    actions: dict[int, str] = {}
    for node in _objects(run.at("messages")):
        if node.word("role") == "exit":
            draft.left_out["exit record"] += 1
            continue
        pieces = _COMMAND_FENCE.split(text) if isinstance(text := node.get("content"), str) else []
        if len(pieces) == 2 and "\n```" in pieces[1]:  # the agent runs nothing if there are more
            actions[len(draft.messages)] = pieces[1].partition("\n```")[0].strip()
        response = node.at("extra").at("response")
        usage = provider("openai").usage(response.value) if response.get("usage") else Usage()
        report = Report(time_of(response.get("created")), response.text("model"), usage)
        draft.add(node.holding({k: v for k, v in node.value.items() if k != "extra"}), report)
    _as_calls(draft.messages, actions)
    return draft


def _objects(listed: Node) -> list[Node]:
    for node in (nodes := listed.items()):
        if not isinstance(node.value, dict):
            raise node.error(f"{node.field} must be an object.")
    return nodes


def _as_calls(messages: list[Node], actions: dict[int, str]) -> None:
    """Make each command that was written as text a tool call, and its output the call's result.

    Left as they are, outputs would count as the user's own words.
    """
    for place, action in actions.items():
        reply, output = messages[place], messages[place + 1 : place + 2]
        if reply.word("role") != "assistant" or reply.get("tool_calls") or not action:
            continue
        if output and output[0].word("role") != "user":
            continue
        call_id = f"call_{place}"
        reply.value["tool_calls"] = [_chat_call(call_id, "bash", {"command": action})]
        if isinstance(text := reply.get("content"), str) and action in text:
            before, _, after = text.rpartition(action)
            before, fence, language = before.rstrip().rpartition("```")
            if fence and "\n" not in language and after.lstrip().startswith("```"):
                reply.value["content"] = (before + after.lstrip()[3:]).strip()
        for node in output:
            node.value.update(role="tool", tool_call_id=call_id)
