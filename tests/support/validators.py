"""The providers' rules for a request, and its size, written without any of turnfold's code.

Each check takes the keyword arguments of an SDK call and raises AssertionError naming the rule.
"""

import functools
import json
import re

import toktok

SAFE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
MEANINGFUL_ID = re.compile(r"functions\.|\w+__thought__")  # Kimi's and LiteLLM's
TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
THINKING = ("thinking", "redacted_thinking")
CACHE_MARKERS = ("cache_control", "prompt_cache_breakpoint")
IMAGE_TOKENS = 85  # the least that any provider charges

_GEMINI_DATA = ("args", "response", "parameters", "parametersJsonSchema", "parameters_json_schema")
_OPENAI_ONLY = {"image_url", "input_text", "output_text", "input_image", "input_file", "file"}
_CHAT_PARTS = {
    "user": {"text", "image_url", "input_audio", "file"},
    "assistant": {"text", "refusal"},
    **{role: {"text"} for role in ("system", "developer", "tool")},
}
_INPUT_PARTS = {"input_text", "input_image", "input_file", "input_audio"}


def require(holds, rule, where=""):
    if not holds:
        raise AssertionError(f"{rule}: {str(where)[:300]}" if where != "" else rule)


def check_openai(request):
    messages = _listed(request, "messages")
    _check_tools(request, _chat_tool)
    waiting = set()
    for at, message in enumerate(messages):
        role, content = message.get("role"), message.get("content")
        require(role in _CHAT_PARTS, "Unknown role", message)
        may_instruct = at == 0 or "qwen" not in request.get("model", "")
        require(
            may_instruct or role not in ("system", "developer"), "One system message, first", at
        )
        require(message.get("type") is None, "A chat message has no type", message)
        if role == "tool":
            id = message.get("tool_call_id")
            require(id in waiting, "A result must directly follow its call, once", id)
            waiting.remove(id)
        else:
            require(not waiting, "Every call needs a result directly after it", waiting)
        calls = message.get("tool_calls")
        if calls is not None:
            require(role == "assistant", "Only the assistant makes calls", message)
            require(calls, "No empty tool_calls list", at)
            for call in calls:
                _check_id(call.get("id"), waiting)
                require(call.get("type") in ("function", "custom"), "A call needs a type", call)
                body = call.get(call["type"]) or {}
                text = body.get("arguments" if call["type"] == "function" else "input")
                require(body.get("name"), "A call needs a name", call)
                require(isinstance(text, str), "A call's arguments are a string", call)
        if content is None:
            stands_in = calls or any(map(message.get, ("refusal", "audio", "function_call")))
            require(role == "assistant" and stands_in, "A message needs content", message)
        else:
            _check_parts(content, _CHAT_PARTS[role], role)
    require(not waiting, "Every call needs a result directly after it", waiting)


def check_responses(request):
    require(isinstance(request.get("instructions") or "", str), "instructions is a string")
    _check_tools(request, _responses_tool)
    items = response_items(request)
    _listed({**request, "input": items}, "input")
    waiting, answering, ids = set(), False, set()
    for item, after in zip(items, [*items[1:], {}], strict=True):
        kind = item.get("type") or "message"
        source = (item.get("caller") or {}).get("caller_id")
        programs = (each.get("call_id") for each in items if each.get("type") == "program")
        require(not source or source in programs, "A call needs its program", item)
        if item.get("id"):
            require(item["id"] not in ids, "An item's id is sent once", item["id"])
            ids.add(item["id"])
        if kind.endswith("_call_output") and item.get("call_id"):
            require(item["call_id"] in waiting, "An output must follow its call, once", item)
            waiting.remove(item["call_id"])
            answering = bool(waiting)
            if kind == "function_call_output":
                _check_parts(item.get("output"), _INPUT_PARTS, "output")
            continue
        if answering or not _from_model(item):
            require(not waiting, "Every call needs an output directly after it", waiting)
        if kind == "function_call" or (kind.endswith("_call") and item.get("call_id")):
            _check_id(item.get("call_id"), waiting)
        if kind == "function_call":
            require(item.get("name"), "A call needs a name", item)
            require(isinstance(item.get("arguments"), str), "A call's arguments are a string", item)
        elif kind == "function_call_output":
            require(False, "An output needs a call_id", item)
        elif kind == "reasoning":
            require(isinstance(item.get("summary"), list), "Reasoning needs a summary list", item)
            require(_from_model(after), "Reasoning needs the item that followed it", item)
        elif kind == "message":
            role = item.get("role")
            require(role in ("user", "assistant", "system", "developer"), "Unknown role", item)
            require(not {"tool_calls", "tool_call_id"} & set(item), "A Chat field", item)
            kinds = {"output_text", "refusal"} if role == "assistant" else _INPUT_PARTS
            _check_parts(item.get("content"), kinds, role)
    require(not waiting, "Every call needs an output directly after it", waiting)


def check_anthropic(request):
    messages = _listed(request, "messages")
    _check_tools(request, _anthropic_tool)
    for block in blocks(request.get("system") or []):
        require(block.get("type") == "text", "system holds only text", block)
        _check_block(block)
    for message, after in zip(messages, [*messages[1:], {}], strict=True):
        if message.get("role") == "system":
            require(message.get("content") or message.get("output_config"), "An empty system turn")
            is_last = not message.get("content") or after.get("role") != "user"
            require(is_last, "The user's turn must not follow a system turn", message)
    messages = [message for message in messages if message.get("role") != "system"]
    require(messages[0].get("role") == "user", "The first turn is the user's")
    is_paused = any(
        b.get("type") == "server_tool_use" for b in blocks(messages[-1]["content"])[-1:]
    )
    ends_well = messages[-1].get("role") == "user" or is_paused
    require(ends_well, "A prompt must not end with an assistant turn")
    ids, waiting, served, before = set(), set(), set(), None
    for message in messages:
        role = message.get("role")
        require(role in ("user", "assistant"), "A turn is the user's or the assistant's", role)
        require(role != before, "Neighbouring turns of one role are merged", message)
        require(set(message) <= {"role", "content"}, "A turn has only role and content", message)
        require(message.get("content"), "A turn needs content", message)
        before = role
        for block in blocks(message["content"]):
            _check_block(block)
            kind = block["type"]
            if kind == "tool_result":
                id = block.get("tool_use_id")
                require(role == "user", "Results are in a user turn", block)
                require(id in waiting, "A result must directly follow its call, once", id)
                waiting.remove(id)
                kinds = {inner.get("type") for inner in blocks(block.get("content") or [])}
                is_mixed = "text" in kinds and kinds & {"tool_reference", "search_result"}
                require(not is_mixed, "No text joins references or search results", block)
                for inner in blocks(block.get("content") or []):
                    _check_block(inner)
            elif role == "user":
                require(not waiting, "Results come first in their user turn", waiting)
                require(kind not in (*THINKING, "tool_use"), "Not in a user turn", block)
            elif kind.endswith("tool_use"):
                require(block.get("name"), "A call needs a name", block)
                require(isinstance(block.get("input"), dict), "A call's input is an object", block)
                _check_id(block.get("id"), ids)
                source = block.get("caller") if isinstance(block.get("caller"), dict) else {}
                require(source.get("tool_id") in (None, *served), "A call needs its source", block)
                (waiting if kind == "tool_use" else served).add(block["id"])
            elif kind.endswith("_tool_result"):
                require(block.get("tool_use_id") in served, "A server result needs its use", block)
            else:
                require(kind not in ("image", "document"), "Not in an assistant turn", kind)
        require(role == "assistant" or not waiting, "Every call needs a result after it", waiting)
    marks = json.dumps(request).count('"cache_control": {')
    require(marks <= 4, "At most four cache breakpoints", marks)


def check_gemini(request):
    request = gemini_body(request)
    contents = _listed(request, "contents")
    names = [each.get("name", "") for each in gemini_functions(request)]
    _check_tools({"tools": names}, str)
    for tool in request.get("tools") or []:
        require(not {"type", "name", "function"} & set(tool), "Another provider's tool", tool)
    for part in (request.get("systemInstruction") or {}).get("parts", []):
        require(part.get("text"), "The system instruction holds only text", part)
    waiting, before = [], None
    for content in contents:
        role, parts = content.get("role", "user"), content.get("parts")
        require(role in ("user", "model"), "A turn is the user's or the model's", role)
        require("content" not in content and parts, "A turn needs parts", content)
        for part in parts:
            require(isinstance(part, dict) and part and "type" not in part, "Not a part", part)
            require(part != {"text": ""}, "No empty text", content)
        calls = [part["functionCall"] for part in parts if "functionCall" in part]
        answers = [part["functionResponse"] for part in parts if "functionResponse" in part]
        require(not (calls if role == "user" else answers), "Not in this role's turn", content)
        asked, given = ([(x.get("id", ""), x.get("name")) for x in xs] for xs in (waiting, answers))
        if all(id for id, _ in asked):
            asked, given = sorted(asked), sorted(given)
        require(asked == given, "The next turn answers each call, by name and id", content)
        for answer in answers:
            require(isinstance(answer.get("response"), dict), "A response is an object", answer)
        for call in calls:
            require(call.get("name"), "A call needs a name", call)
            require(isinstance(call.get("args", {}), dict), "A call's args are an object", call)
            require(before == "user", "A call turn follows a user or response turn", call)
        first = next((part for part in parts if "functionCall" in part), None)
        require(not first or first.get("thoughtSignature"), "A first call needs a signature", first)
        waiting, before = calls, role
    require(before == "user", "A prompt must not end with the model's turn")


CHECKS = {
    "openai": check_openai,
    "responses": check_responses,
    "anthropic": check_anthropic,
    "gemini": check_gemini,
}
KEYS = {"openai": "messages", "responses": "input", "anthropic": "messages", "gemini": "contents"}


def gemini_body(request):
    """The SDK's arguments, or a body in either spelling, as the body in camelCase."""

    def camel(value):
        if isinstance(value, dict):
            return {
                re.sub("_(.)", lambda m: m[1].upper(), k): v if k in _GEMINI_DATA else camel(v)
                for k, v in value.items()
            }
        return list(map(camel, value)) if isinstance(value, list) else value

    return camel({k: v for k, v in request.items() if k != "config"} | request.get("config", {}))


def gemini_functions(request):
    tools = gemini_body({"tools": request.get("tools") or []})["tools"]
    return [each for tool in tools for each in tool.get("functionDeclarations", [])]


def count_tokens(request):
    """A request's size in o200k, in any format: its words, 3 for each message, and its tools."""
    request = gemini_body(request) if "contents" in request else request
    turns = request.get("messages") or request.get("contents") or response_items(request)
    system = (
        request.get("system") or request.get("instructions") or request.get("systemInstruction")
    )
    said = sum(3 * _is_turn(turn) + _words(turn) for turn in turns)
    tools = sum(
        count_text(json.dumps(tool.get("function", tool), separators=(",", ":")))
        for tool in without_markers(request.get("tools") or [])
    )
    return said + tools + (3 + _words(system) if system else 0)


@functools.lru_cache(maxsize=8_192)
def count_text(text):
    text = text.encode("utf-8", "replace").decode()
    return int(toktok.batch_count([text], "o200k_base", threads=1)[0]) if text else 0


def extends(later, earlier):
    """Whether a request starts with all of an earlier one, cache markers aside."""
    old, new = _pieces(earlier), _pieces(later)
    return new[: len(old)] == old


def without_markers(value):
    if isinstance(value, dict):
        return {k: without_markers(v) for k, v in value.items() if k not in CACHE_MARKERS}
    return [without_markers(item) for item in value] if isinstance(value, list) else value


def blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def response_items(request):
    items = request.get("input") or []
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


def _pieces(request):
    """A request in cache order, block by block, as Anthropic's last turn may grow."""
    if "contents" in request:
        request = gemini_body(request)
        return [request.get("tools"), request.get("systemInstruction"), *request["contents"]]
    request = without_markers(request)
    pieces = [request.get("tools"), blocks(request.get("system")), request.get("instructions")]
    for turn in request.get("messages") or response_items(request):
        rest = {key: value for key, value in turn.items() if key != "content"}
        pieces += [(rest, block) for block in blocks(turn.get("content") or [None])]
    return pieces


def _is_turn(item):
    return "role" in item or str(item.get("type")).endswith("_output")


def _words(value):
    if isinstance(value, str):
        return count_text(value)
    if isinstance(value, list):
        return sum(map(_words, value))
    if not isinstance(value, dict):
        return 0
    if value.get("type") in ("image", "image_url", "input_image") or "inlineData" in value:
        return IMAGE_TOKENS
    if call := value.get("functionCall"):
        return _words({"name": call["name"], "input": call.get("args", {})})
    if answer := value.get("functionResponse"):
        return _words([*answer["response"].values(), answer.get("parts")])
    if isinstance(value.get("input"), dict):
        arguments = json.dumps(value["input"], ensure_ascii=False, separators=(",", ":"))
        return _words(value.get("name")) + count_text(arguments)
    spoken = ("content", "text", "thinking", "reasoning_content", "summary", "refusal", "output")
    called = ("tool_calls", "function", "custom", "name", "arguments", "input", "parts")
    return sum(_words(value.get(key)) for key in spoken + called)


def _listed(request, key):
    try:
        json.dumps(request, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise AssertionError(f"A request is JSON in UTF-8: {error}") from None
    items = request.get(key)
    require(isinstance(items, list) and items, f"{key} is a list that is not empty", items)
    require(all(isinstance(item, dict) for item in items), f"{key} holds objects", items)
    return items


def _from_model(item):
    kind = item.get("type") or ""
    return item.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")


def _check_id(id, taken):
    is_safe = isinstance(id, str) and SAFE_ID.fullmatch(id)
    require(is_safe or MEANINGFUL_ID.match(str(id)), "An id is 1 to 40 safe characters", id)
    require(id not in taken, "Ids are unique", id)
    taken.add(id)


def _check_parts(content, kinds, role):
    if isinstance(content, str):
        return
    require(isinstance(content, list) and content, "Content is a string or parts", content)
    for part in content:
        require(isinstance(part, dict) and part.get("type") in kinds, f"Not a {role} part", part)
        if part["type"].endswith("text"):
            require(isinstance(part.get("text"), str), "A text part needs text", part)


def _check_block(block):
    require(isinstance(block, dict) and block.get("type"), "A block needs a type", block)
    require(block["type"] not in _OPENAI_ONLY, "An OpenAI part", block)
    if block["type"] == "text":
        require(str(block.get("text") or "").strip(), "No empty or blank text blocks", block)
    elif block["type"] in ("image", "document"):
        require(isinstance(block.get("source"), dict), "Media needs a source", block)
    elif block["type"] in THINKING:
        require(block.get("signature") or block.get("data"), "Thinking needs its signature", block)
        require("cache_control" not in block, "Thinking goes back exactly", block)


def _check_tools(request, name_of):
    names = [name for tool in request.get("tools") or [] if (name := name_of(tool)) is not None]
    require(all(TOOL_NAME.fullmatch(name) for name in names), "A tool needs a plain name", names)
    require(len(set(names)) == len(names), "Tool names are unique", names)


def _chat_tool(tool):
    require(tool.get("type") in ("function", "custom"), "A Chat tool needs a type", tool)
    return (tool.get(tool["type"]) or {}).get("name", "")


def _responses_tool(tool):
    require(tool.get("type") and "function" not in tool, "A Responses tool is flat", tool)
    return tool.get("name", "") if tool["type"] in ("function", "custom") else None


def _anthropic_tool(tool):
    require(tool.get("type") != "function", "An OpenAI tool", tool)
    if tool.get("type") in (None, "custom"):
        schema = tool.get("input_schema") or {}
        require(schema.get("type") == "object", "A tool's input_schema is an object", tool)
        return tool.get("name", "")
    return tool.get("name")
