"""What Pydantic AI's docs teach. Those that ask `QUESTION` have removed the code."""

from contextlib import suppress
from dataclasses import replace

import pydantic_ai as ai
from pydantic import BaseModel
from pydantic_ai.capabilities import Hooks, ProcessHistory
from pydantic_ai.models.fallback import FallbackModel

from tests.support.differential import QUESTION, SECRET, look, looks, redact
from tests.support.frameworks import pydantic_agent
from tests.support.standin import Call, Failure, Reply
from turnfold.integrations.pydantic_ai import TurnfoldCapability


def make(stage, *before, after=(), tools=(), **options):
    ours = [] if stage.settings is None else [TurnfoldCapability(**stage.settings)]
    return pydantic_agent(stage.provider, [*before, *ours, *after], look, *tools, **options)


def told(messages):
    return [
        [(p.part_kind, getattr(p, "content", None), getattr(p, "args", None)) for p in m.parts]
        for m in messages
    ]


async def chat(agent, *texts, history=(), **options):
    for text in texts:
        history = (await agent.run(text, message_history=history, **options)).all_messages()
    return history


def hidden(messages):
    def part(p):
        has_text = isinstance(getattr(p, "content", None), str)
        return replace(p, content=redact(p.content)) if has_text else p

    return [replace(m, parts=list(map(part, m.parts))) for m in messages]


async def turns_with_parallel_calls(stage):
    stage.script = [Reply("Looking.", looks("a", "b"))]
    return told(
        await chat(make(stage, system_prompt="Be kind.", instructions=None), "Go.", "More.")
    )


async def signed_thinking(stage):
    stage.script = [Reply(calls=looks("a"), thinking="Hm.")]
    return told(await chat(make(stage, api="anthropic"), "Go.", "More."))


async def reasoning_over_responses(stage):
    stage.script = [Reply(calls=looks("a"), thinking="Hm.")]
    return told(await chat(make(stage, api="responses"), "Go.", "More."))


async def streaming(stage):
    stage.script = [looks("a")]
    async with (agent := make(stage)).run_stream("Go.") as result:
        await result.get_output()
    return told(await chat(agent, "More.", history=result.all_messages()))


async def iterating_over_nodes(stage):
    stage.script = [looks("a")]
    async with make(stage).iter("Go.") as run:
        return [type(node).__name__ async for node in run]


async def structured_output_with_a_retry(stage):
    class Stock(BaseModel):
        items: int

    stage.script = [Call("final_result", {"items": n}) for n in ("many", 3, 4)]
    return told(await chat(make(stage, output_type=Stock), "Count.", "Again."))


async def a_validator_that_asks_again(stage):
    stage.script = ["Bad."]

    @(agent := make(stage)).output_validator
    def check(output):
        if output == "Bad.":
            raise ai.ModelRetry("Try again.")
        return output

    return told(await chat(agent, "Go.", "More."))


async def a_screenshot(stage):
    def shoot():
        return ai.ToolReturn("Taken.", content=[ai.ImageUrl("https://example.com/a.png")])

    stage.script = [Call("shoot")]
    return told(await chat(make(stage, tools=[shoot]), "Go.", "More."))


async def a_message_put_in_the_queue(stage):
    def remind(ctx: ai.RunContext):
        ctx.enqueue("Mind the time.")
        ctx.enqueue(ai.SystemPromptPart("Be brief now."))
        return "Set."

    stage.script = [Call("remind")]
    return told(await chat(make(stage, tools=[remind], api="responses"), "Go.", "More."))


async def instructions_that_change(stage):
    agent = make(stage, api="responses", instructions=lambda ctx: f"Seen: {len(ctx.messages)}")
    stage.script = [looks("a")]
    return told(await chat(agent, "Go.", "More."))


async def a_history_that_the_caller_trims(stage):
    history = await chat(agent := make(stage), SECRET, "Thanks.", "More.")
    return told(await chat(agent, QUESTION, history=history[-4:]))


async def a_history_that_the_caller_edits_and_stores(stage):
    stage.script = [looks("vault")]
    history = hidden(await chat(agent := make(stage), "Go.", "Thanks.", "More."))
    stored = ai.ModelMessagesTypeAdapter.dump_json(history)
    history = ai.ModelMessagesTypeAdapter.validate_json(stored)
    return told(await chat(agent, QUESTION, history=history))


async def going_back_to_an_earlier_history(stage):
    early = await chat(agent := make(stage), "Hello.")
    await chat(agent, SECRET, "Thanks.", history=early)
    return told(await chat(agent, QUESTION, history=early))


async def a_processor_that_trims(stage):
    def last_question(messages):
        kinds = [[part.part_kind for part in message.parts] for message in messages]
        return messages[max(n for n, each in enumerate(kinds) if "user-prompt" in each) :]

    return told(await chat(make(stage, ProcessHistory(last_question)), SECRET, QUESTION))


async def a_processor_that_redacts_after_ours(stage):
    stage.script = [looks("vault"), SECRET]
    return told(await chat(make(stage, after=[ProcessHistory(hidden)]), "Go.", "More.", QUESTION))


async def redacting_each_attempt_after_ours(stage):
    hide = Hooks(prepare_model_request=lambda ctx, r: replace(r, messages=hidden(r.messages)))
    return told(await chat(make(stage, after=[hide]), SECRET, "Thanks.", QUESTION))


async def redacting_the_reply(stage):
    hide = Hooks(
        after_model_request=lambda ctx, *, request_context, response: hidden([response])[0]
    )
    stage.script = [SECRET]
    return told(await chat(make(stage, hide), "Go.", "Thanks.", QUESTION))


async def a_line_added_to_each_request(stage):
    def add(ctx, request):
        line = ai.ModelRequest([ai.UserPromptPart(f"Step {ctx.run_step}.")])
        return replace(request, messages=[*request.messages, line])

    stage.script = [looks("a"), looks("b")]
    return told(await chat(make(stage, Hooks(before_model_request=add)), "Go.", "More."))


async def a_fallback_model(stage):
    stage.script = [Failure(), looks("a")]
    agent = make(stage)
    return told(await chat(agent, "Go.", "More.", model=FallbackModel(agent.model, agent.model)))


async def retrying_a_run(stage):
    stage.script = [Failure(400)]
    with suppress(ai.ModelHTTPError):
        await chat(agent := make(stage), "Go.", conversation_id="t")
    return told(await chat(agent, "Go.", conversation_id="t"))


async def approving_and_denying(stage):
    stage.script = [[Call("open", {"shelf": shelf}, shelf) for shelf in "ab"] + looks("c")]
    tools = [ai.Tool(look, name="open", requires_approval=True)]
    agent = make(stage, tools=tools, output_type=[str, ai.DeferredToolRequests])
    results = ai.DeferredToolResults(approvals={"a": True, "b": ai.ToolDenied("No.")})
    paused = await chat(agent, "Go.")
    return told(await chat(agent, None, history=paused, deferred_tool_results=results))


async def delegating_from_a_tool(stage):
    async def ask(ctx: ai.RunContext, question: str) -> str:
        return (await inner.run(question, conversation_id=ctx.conversation_id)).output

    inner = make(stage)
    stage.script = [Call("ask", {"question": "Why?"}), looks("a"), "Because.", "Done."] * 2
    return told(await chat(make(stage, tools=[ask]), "Go.", "Again.", conversation_id="t"))


async def handing_the_history_to_another_agent(stage):
    history = await chat(make(stage), "Go.")
    return told(await chat(make(stage, instructions=None), "More.", history=history))


async def runs_with_no_id(stage):
    await chat(agent := make(stage), SECRET)
    return told(await chat(agent, QUESTION))


async def a_second_id_of_a_named_capability(stage):
    stage.settings = stage.settings and {**stage.settings, "conversation": "desk"}
    await chat(agent := make(stage), SECRET, conversation_id="first")
    await chat(agent, "Hello.")
    return told(await chat(agent, QUESTION, conversation_id="second"))


async def nothing_removed(stage):
    return told(await chat(make(stage), SECRET, "Thanks.", "More.", QUESTION))
