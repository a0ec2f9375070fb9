"""A scripted reply in each provider's shape: a whole body, and the events that stream it."""

import hashlib
import json
import re

from tests.support.validators import THINKING, blocks, gemini_body, require, without_markers


def chat(reply, request, n, spent):
    message = {"role": "assistant", "content": reply.text or None, "refusal": None}
    if reply.thinking:
        message["reasoning_content"] = reply.thinking
    if reply.calls:
        message["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in _calls(reply, f"call_{n}")
        ]
    elif not reply.text:
        message["content"] = ""
    finish = "length" if reply.truncated else "tool_calls" if reply.calls else "stop"
    usage = {
        "prompt_tokens": request.tokens,
        "completion_tokens": spent,
        "total_tokens": request.tokens + spent,
    }
    head = {"id": f"chatcmpl-{n}", "created": 1, "model": request.model, **reply.extra}
    choice = {"index": 0, "message": message, "finish_reason": finish, "logprobs": None}
    body = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}

    deltas = [{"role": "assistant", "content": None if reply.calls else ""}]
    deltas += [{"reasoning_content": piece} for piece in _pieces(reply.thinking)]
    deltas += [{"content": piece} for piece in _pieces(reply.text)]
    for index, call in enumerate(message.get("tool_calls", [])):
        opening = {**call, "index": index, "function": {**call["function"], "arguments": ""}}
        deltas.append({"tool_calls": [opening]})
        for piece in _pieces(call["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": finish})
    head["object"] = "chat.completion.chunk"
    events = [{**head, "choices": [choice]} for choice in choices]
    if (request.body.get("stream_options") or {}).get("include_usage"):
        events.append({**head, "choices": [], "usage": usage})
    return body, [*events, "[DONE]"]


def responses(reply, request, n, spent):
    output = []
    if reply.thinking:
        summary = [{"type": "summary_text", "text": reply.thinking}]
        item = {"type": "reasoning", "id": f"rs_{n}", "summary": summary}
        output.append({**item, "encrypted_content": _digest(reply.thinking)})
    if reply.text or not reply.calls:
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        item = {"type": "message", "id": f"msg_{n}", "role": "assistant", "status": "completed"}
        output.append({**item, "content": [part]})
    for at, (id, name, arguments) in enumerate(_calls(reply, f"call_{n}")):
        item = {"type": "function_call", "id": f"fc_{n}_{at}", "status": "completed"}
        output.append({**item, "call_id": id, "name": name, "arguments": arguments})
    body = {
        "id": f"resp_{n}",
        "object": "response",
        "created_at": 1,
        "model": request.model,
        "status": "incomplete" if reply.truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.truncated else None,
        "error": None,
        "instructions": request.body.get("instructions"),
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": request.body.get("tool_choice", "auto"),
        "tools": request.body.get("tools", []),
        "usage": {
            "input_tokens": request.tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": spent,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": request.tokens + spent,
        },
        **reply.extra,
    }

    begun = {**body, "status": "in_progress", "output": [], "usage": None}
    events = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(output):
        where = {"output_index": index, "item_id": item["id"]}
        empty = {key: type(item[key])() for key in ("content", "arguments") if key in item}
        events.append(("output_item.added", {"output_index": index, "item": {**item, **empty}}))
        if item["type"] == "message":
            where, part = {**where, "content_index": 0, "logprobs": []}, item["content"][0]
            events.append(("content_part.added", {**where, "part": {**part, "text": ""}}))
            events += [("output_text.delta", {**where, "delta": p}) for p in _pieces(reply.text)]
            events.append(("output_text.done", {**where, "text": reply.text}))
            events.append(("content_part.done", {**where, "part": part}))
        elif item["type"] == "function_call":
            for piece in _pieces(item["arguments"]):
                events.append(("function_call_arguments.delta", {**where, "delta": piece}))
            whole = {"name": item["name"], "arguments": item["arguments"]}
            events.append(("function_call_arguments.done", {**where, **whole}))
        events.append(("output_item.done", {"output_index": index, "item": item}))
    events.append((body["status"], {"response": body}))
    return body, [
        {"type": f"response.{kind}", "sequence_number": at, **fields}
        for at, (kind, fields) in enumerate(events)
    ]


def anthropic(reply, request, n, spent):
    content = []
    if reply.thinking:
        signature = _signature(request.body, len(request.body["messages"]), reply.thinking)
        content.append({"type": "thinking", "thinking": reply.thinking, "signature": signature})
    if reply.text:
        content.append({"type": "text", "text": reply.text})
    for id, name, arguments in _calls(reply, f"toolu_{n}"):
        content.append({"type": "tool_use", "id": id, "name": name, "input": json.loads(arguments)})
    stop = "max_tokens" if reply.truncated else "tool_use" if reply.calls else "end_turn"
    # Half is reported as read from the cache, so that a reader of input_tokens alone is wrong.
    cached = request.tokens // 2
    usage = {
        "input_tokens": request.tokens - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": spent,
    }
    ending = {"stop_reason": stop, "stop_sequence": None}
    head = {"id": f"msg_{n}", "type": "message", "role": "assistant", "model": request.model}
    body = {**head, "content": content, **ending, "usage": usage, **reply.extra}

    begun = {**body, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
    events = [{"type": "message_start", "message": begun}, {"type": "ping"}]
    for index, block in enumerate(content):
        field = {"tool_use": "input"}.get(block["type"], block["type"])
        if field == "input":
            pieces = _pieces(json.dumps(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": p} for p in ["", *pieces]]
        else:
            deltas = [{"type": f"{field}_delta", field: p} for p in _pieces(block[field])]
        empty = {**block, field: type(block[field])()}
        if field == "thinking":
            deltas.append({"type": "signature_delta", "signature": empty["signature"]})
            empty["signature"] = ""
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": ending, "usage": {"output_tokens": spent}})
    return body, [*events, {"type": "message_stop"}]


def gemini(reply, request, n, spent):
    thoughts = [{"text": reply.thinking, "thought": True}] if reply.thinking else []
    calls = [
        {
            "functionCall": {"name": name, "args": json.loads(arguments)}
            | ({"id": id} if call.id else {})
        }
        for call, (id, name, arguments) in zip(reply.calls, _calls(reply, ""), strict=True)
    ]
    for part in calls[:1]:
        part["thoughtSignature"] = _digest(part["functionCall"]["name"])
    usage = {
        "promptTokenCount": request.tokens,
        "candidatesTokenCount": spent,
        "totalTokenCount": request.tokens + spent,
    }

    def response(parts, **ending):
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **ending}
        head = {"modelVersion": request.model, "responseId": f"reply{n}", **reply.extra}
        return {"candidates": [candidate], "usageMetadata": usage, **head}

    finish = "MAX_TOKENS" if reply.truncated else "STOP"
    said = [{"text": reply.text}] if reply.text else []
    pieces = [part | {"text": p} for part in (*thoughts, *said) for p in _pieces(part["text"])]
    events = [response([part]) for part in (*pieces, *calls)]
    ending = response([{"text": ""}], finishReason=finish)
    return response([*thoughts, *said, *calls], finishReason=finish), [*events, ending]


def check_signatures(request):
    """A signature is one that was given out here, or the one that skips the check."""
    for content in gemini_body(request)["contents"]:
        for part in content["parts"]:
            if "functionCall" in part and "thoughtSignature" in part:
                valid = (_digest(part["functionCall"]["name"]), "skip_thought_signature_validator")
                require(part["thoughtSignature"] in valid, "Corrupted thought signature", part)


def check_bound_thinking(request):
    """Thinking is valid only after the tools, system prompt and messages that it was made after."""
    if re.match(r"claude-[a-z]+-4", request.get("model", "")):
        return  # only later models bind it
    for at, signed in enumerate(_chain(request)):
        turn = request["messages"][at : at + 1]
        for block in blocks(turn[0].get("content", [])) if turn else []:
            if block["type"] == "thinking":
                prefix, earlier = signed
                own, _, follows = block["signature"].partition(".")
                require(
                    own == _digest([prefix, block["thinking"]]) and earlier in ("", follows),
                    f"messages.{at}: this thinking block is bound to a different conversation",
                )


def _signature(request, at, thinking):
    prefix, earlier = list(_chain(request))[at]
    return f"{_digest([prefix, thinking])}.{earlier}"


def _chain(request):
    """Before each turn: a digest of all but the thinking so far, and the last thinking's mark."""
    request = without_markers(request)
    prefix, earlier = _digest([request.get("tools") or [], blocks(request.get("system") or [])]), ""
    yield prefix, earlier
    for turn in request["messages"]:
        for block in blocks(turn.get("content", [])):
            if block["type"] in THINKING:
                earlier = block.get("signature", earlier).partition(".")[0]
            else:
                prefix = _digest([prefix, {k: v for k, v in block.items() if v is not None}])
        yield prefix, earlier


def _digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def _calls(reply, prefix):
    for at, call in enumerate(reply.calls):
        text = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)
        yield call.id or f"{prefix}_{at}", call.name, text


def _pieces(text):
    size = max(4, len(text) // 3 + 1)
    return [text[at : at + size] for at in range(0, len(text), size)]
