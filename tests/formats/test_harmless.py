"""While nothing is folded, a valid request in its own format goes out as it came in.

Requests are put together from the installed SDKs' own types, by the classes below. So a member that
an SDK adds fails the first test until someone has decided what it is, and is then tried as well.
"""

import copy
import os
import random

import pytest
from anthropic.types import ContentBlockParam, beta
from google.genai.types import FunctionCallDict, FunctionResponseDict, PartDict
from openai.types import chat
from openai.types.beta import BetaResponseInputItemParam
from openai.types.responses import ResponseInputItemParam

import turnfold
from tests.support.histories import opened
from tests.support.sdk_types import Draw, fields, members, tagged
from tests.support.validators import KEYS

EXAMPLES = int(os.environ.get("TURNFOLD_EXAMPLES", 60))

ROLES = tagged(chat.ChatCompletionMessageParam, "role")
ITEMS = tagged(ResponseInputItemParam | BetaResponseInputItemParam)
BLOCKS = tagged(beta.BetaContentBlockParam | ContentBlockParam)
IN_RESULTS = tagged(fields(beta.BetaToolResultBlockParam)["content"])

RESPONSES = {
    "read": "message reasoning compaction",
    "call": "function_call custom_tool_call computer_call local_shell_call shell_call "
    "apply_patch_call clock_call video_metadata_call video_read_call multi_agent_call",
    "stands": "additional_tools configuration_update tool_search_output mcp_list_tools "
    "agent_message",
    "goes with another": "program program_output mcp_approval_request mcp_approval_response "
    "mcp_call tool_search_call",
    "whole": "file_search_call web_search_call image_generation_call code_interpreter_call "
    "reasoning_deadline current_time_reminder compaction_trigger item_reference",
}
RESPONSES["result"] = RESPONSES["call"].replace("_call", "_call_output")
ANTHROPIC = {
    "the user's": "text image document search_result container_upload",
    "the model's": "text thinking redacted_thinking compaction fallback mcp_tool_listing",
    "exchange": "tool_use tool_result",
    "server's use": "server_tool_use mcp_tool_use",
    "server's result": "web_search_tool_result web_fetch_tool_result advisor_tool_result "
    "code_execution_tool_result bash_code_execution_tool_result mcp_tool_result "
    "text_editor_code_execution_tool_result tool_search_tool_result",
    "the system's": "tool_addition tool_removal",
    "in a result": "tool_reference browser_state",
}
GEMINI = {
    "read": "text thought thought_signature inline_data file_data function_call function_response",
    "whole": "executable_code code_execution_result tool_call tool_response audio_transcription",
    "beside another": "media_resolution media_processing part_metadata video_metadata "
    "speech_metadata document_metadata spreadsheet_metadata audio_metadata image_metadata",
}
CHAT_PARTS = tagged(chat.ChatCompletionContentPartParam)


@pytest.mark.parametrize(
    ("found", "classes"),
    [
        (ROLES, {"read": "system developer user assistant tool function"}),
        (CHAT_PARTS, {"read": "text image_url file", "whole": "input_audio"}),
        (ITEMS, RESPONSES),
        (BLOCKS | IN_RESULTS, ANTHROPIC),
        (fields(PartDict), GEMINI),
    ],
    ids=["Chat's roles", "Chat's parts", "Responses", "Anthropic", "Gemini"],
)
def test_every_member_of_an_sdks_union_has_been_classified(found, classes):
    """For a new one, decide whether it must outlast a fold, or goes with something earlier."""
    assert set(found) - set(" ".join(classes.values()).split()) == set()


@pytest.mark.parametrize("kind", sorted(set(ITEMS) - {"message"}))
def test_an_item_is_read_as_its_class_says(kind):
    item = Draw(random.Random(1)).one(ITEMS[kind], type=kind)
    message = opened().append(item, format="responses")
    assert message.stands == (kind in RESPONSES["stands"].split())
    assert bool(message.tool_calls) == (kind in RESPONSES["call"].split())
    assert bool(message.tool_results) == (kind in RESPONSES["result"].split())


def of_class(draw, union, names, **given):
    kind = draw.random.choice(names.split())
    return draw.one(union[kind], type=kind, **given)


def unknown(draw, **more):
    return {"type": "new_kind", "payload": {"deep": [draw.word(), None]}, **more}


def mixed(draw, *groups):
    values = [value for group in groups for value in group]
    return draw.random.sample(values, len(values))


def call_id(draw):
    word = draw.word()
    return draw.random.choice([word, f"functions.read:{word}", f"{word}__thought__{'A+/' * 30}"])


def chat_request(draw):
    def said(role, **given):
        message = draw.one(ROLES[role], **given)
        if isinstance(message.get("content"), list):
            message["content"] += draw.some(lambda: unknown(draw), 0, 1)
        return message

    def step():
        reply = said("assistant")
        reply = {k: v for k, v in reply.items() if k not in ("function_call", "tool_calls")}
        reply = reply if reply.keys() & {"content", "refusal"} else reply | {"content": "Hm."}
        kind = draw.random.choice(["calls", "calls", "legacy", "talk"])
        if kind == "legacy":
            asks = {"function_call": {"name": "read", "arguments": "{}"}}
            return [reply | asks, said("function", name="read")]
        if kind == "talk":
            return [reply, said("user"), *draw.some(lambda: said("developer"), 0, 1)]
        kinds = members(fields(chat.ChatCompletionAssistantMessageParam)["tool_calls"])
        calls = draw.some(lambda: draw.one(kinds, id=call_id(draw)), 1)
        results = mixed(draw, [said("tool", tool_call_id=call["id"]) for call in calls])
        return [reply | {"tool_calls": calls}, *results, *draw.some(lambda: said("system"), 0, 1)]

    rules = draw.some(lambda: said(draw.random.choice(["system", "developer"])))
    return [*rules, said("user"), *(m for each in draw.some(step) for m in each)]


def responses_request(draw):
    def said(*roles):
        while (message := draw.one(ITEMS["message"]))["role"] not in roles:
            pass
        return message

    def aside():
        others = (said("user", "developer", "system"), unknown(draw, role="developer"))
        return draw.random.choice([of_class(draw, ITEMS, RESPONSES["stands"]), *others])

    def made():
        names = f"{RESPONSES['whole']} {RESPONSES['goes with another']}"
        others = (said("assistant"), unknown(draw, content=draw.word()))
        item = draw.random.choice([of_class(draw, ITEMS, names), *others])
        is_models = item.get("type") != "mcp_approval_response"
        thinks = draw.some(lambda: draw.one(ITEMS["reasoning"]), 0, is_models)
        return draw.random.choice(
            [[*thinks, item], [*thinks, item], [draw.one(ITEMS["compaction"])]]
        )

    def step():
        calls = draw.some(lambda: of_class(draw, ITEMS, RESPONSES["call"], call_id=call_id(draw)))
        outputs = {False: [], True: []}
        for call in calls:
            key = "id" if call["type"] == "local_shell_call" else "call_id"
            output = draw.one(ITEMS[f"{call['type']}_output"], **{key: call["call_id"]})
            outputs[call.get("async", False)].append(output)
        turn = [item for items in draw.some(made) for item in items]
        late = [said("user"), *outputs[True]] if outputs[True] else []
        return [*turn, *calls, *mixed(draw, outputs[False]), *draw.some(aside, 0, 2), *late]

    return [*draw.some(aside), said("user"), *(m for each in draw.some(step) for m in each)]


def anthropic_request(draw):
    def blocks(names, least=0):
        known = draw.some(lambda: of_class(draw, BLOCKS, names), least)
        return mixed(draw, known, draw.some(lambda: unknown(draw), 0, 1))

    def turn(role, content):
        return draw.with_unknown({"role": role, "content": content})

    def answer(call, **given):
        result = draw.one(BLOCKS["tool_result"], tool_use_id=call["id"])
        result = {k: v for k, v in result.items() if k not in ("toolset_name", "status")}
        echoed = {"toolset_name": call["toolset_name"]} if "toolset_name" in call else {}
        return {"content": draw.word()} | result | echoed | given

    def step():
        said = blocks(ANTHROPIC["the model's"], 1)
        for use in draw.some(lambda: of_class(draw, BLOCKS, ANTHROPIC["server's use"]), 0, 2):
            said += use, of_class(draw, BLOCKS, ANTHROPIC["server's result"], tool_use_id=use["id"])
        calls = draw.some(lambda: draw.one(BLOCKS["tool_use"]))
        is_running = calls and draw.random.random() < 0.3
        answers = [answer(call, **({"status": "running"} if is_running else {})) for call in calls]
        content = [*mixed(draw, answers), *blocks(ANTHROPIC["the user's"], not calls)]
        turns = [turn("assistant", said + calls), turn("user", content)]
        if is_running:
            turns += turn("assistant", draw.word()), turn("user", list(map(answer, calls)))
        system = {"content": draw.word()} | draw.value(beta.BetaSystemMessageParam)
        settings = {"role": "system", "output_config": {"effort": "low"}}
        return turns + draw.some(lambda: draw.random.choice([system, settings]), 0, 1)

    first = turn("user", draw.random.choice([draw.word(), blocks(ANTHROPIC["the user's"], 1)]))
    return [first, *(message for each in draw.some(step) for message in each)]


def gemini_request(draw):
    def part(names, **given):
        chosen = [draw.random.choice(names.split()), *GEMINI["beside another"].split()]
        chosen = [chosen[0], *(name for name in chosen[1:] if draw.random.random() < 0.1)]
        return draw.with_unknown({n: draw.value(fields(PartDict)[n]) for n in chosen} | given)

    def parts(names, least=0):
        new = draw.some(lambda: {"new_part": {"deep": [draw.word()]}}, 0, 1)
        return mixed(draw, draw.some(lambda: part(names), least), new)

    def turn(role, parts):
        return draw.with_unknown({"role": role, "parts": parts})

    def step():
        said = draw.some(lambda: part("text", thought=True), 0, 1) + parts(
            f"text {GEMINI['whole']}", 1
        )
        answers, has_ids = [], draw.random.random() < 0.5
        for name in draw.some(draw.word):
            call, answer = draw.value(FunctionCallDict), draw.value(FunctionResponseDict)
            names = {"name": name} | ({"id": call_id(draw)} if has_ids else {})
            call = {
                k: v for k, v in call.items() if k not in ("id", "partial_args", "will_continue")
            }
            answer = {"response": {}} | {k: v for k, v in answer.items() if k != "id"}
            said.append(part("thought_signature", function_call=call | names))
            answers.append({"function_response": answer | names})
        answers = mixed(draw, answers) if has_ids else answers
        asked = parts("text inline_data file_data", not answers)
        return [turn("model", said), turn("user", answers + asked)]

    first = draw.random.choice([turn("user", parts("text", 1)), {"parts": parts("text", 1)}])
    return [first, *(content for each in draw.some(step) for content in each)]


REQUESTS = {
    "openai": chat_request,
    "responses": responses_request,
    "anthropic": anthropic_request,
    "gemini": gemini_request,
}


def in_one_go(history, format):
    conversation = opened(budget="1m")
    conversation.extend(history, format=format)
    return conversation.prompt().request(format, cache=None)[KEYS[format]]


def call_by_call(history, format):
    """With a prompt before each of the model's turns, as a proxy builds them."""
    conversation, roles = (
        opened(budget="1m"),
        [m.role for m in opened().extend(history, format=format)],
    )
    for end in range(1, len(history)):
        if roles[end] == "assistant" != roles[end - 1]:
            conversation.sync(history[:end], format=format)
            conversation.prompt().request(format)
    conversation.sync(history, format=format)
    return conversation.prompt().request(format, cache=None)[KEYS[format]]


def fitted(history, format):
    return turnfold.fit(history, "1m", format=format)


@pytest.mark.parametrize("send", [in_one_go, call_by_call, fitted])
@pytest.mark.parametrize("format", REQUESTS)
def test_a_valid_request_goes_out_as_it_came_in(format, send):
    for seed in range(EXAMPLES):
        history = REQUESTS[format](Draw(random.Random(seed)))
        assert send(copy.deepcopy(history), format) == history, f"seed {seed}"
