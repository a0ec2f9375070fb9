"""A scripted provider that bills as Anthropic does: what repeats the last prompt is cached."""

from itertools import takewhile

from tests.support.runs import listing
from turnfold.tokens import o200k

MODEL = "claude-sonnet-4-6"


class Biller:
    def __init__(self, model=MODEL):
        self.model, self.last, self.number = model, [], 0

    def call(self, conversation, tools=None, name="read"):
        """One model call that reads a file, with its result. Returns the reported usage."""
        request = conversation.prompt(tools).to_anthropic(cache=None)
        sent = [str(request.get("tools")), str(request.get("system"))]
        sent += map(str, request["messages"])
        same = takewhile(lambda pair: pair[0] == pair[1], zip(sent, self.last, strict=False))
        read = sum(o200k(text) for text, _ in same)
        self.last, self.number = sent, self.number + 1
        usage = {
            "input_tokens": 0,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": sum(map(o200k, sent)) - read,
            "output_tokens": 50,
        }
        call = {"type": "tool_use", "id": f"t{self.number}", "name": name, "input": {}}
        conversation.append(response([call], usage, self.model))
        conversation.tool(listing(self.number, 80))
        return usage


def response(content, usage, model=MODEL):
    head = {"id": "msg", "type": "message", "role": "assistant", "model": model}
    return {**head, "content": content, "stop_reason": "end_turn", "usage": usage}
