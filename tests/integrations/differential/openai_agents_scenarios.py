"""What the OpenAI Agents SDK's docs teach. Those that ask `QUESTION` have removed the code."""

import json
from contextlib import suppress

import agents
from agents import RunConfig, Runner
from agents.extensions.handoff_filters import remove_all_tools
from agents.run import ModelInputData
from pydantic import BaseModel

from tests.support.differential import CODE, QUESTION, SECRET, look, looks, redact
from tests.support.frameworks import agents_agent
from tests.support.standin import Call, Failure, Reply
from turnfold.integrations.openai_agents import TurnfoldSession


class Desk:
    """A session: turnfold's, or else the SDK's own."""

    def __init__(self, stage, *tools, **options):
        self.agent = agents_agent(stage.provider, look, *tools, **options)
        is_plain = stage.settings is None
        self.session = agents.SQLiteSession("t") if is_plain else TurnfoldSession(**stage.settings)
        self.results = []

    def arguments(self, **config):
        if isinstance(self.session, TurnfoldSession):
            return self.session.attach(self.agent, RunConfig(**config))
        config = RunConfig(**config)
        return {"starting_agent": self.agent, "session": self.session, "run_config": config}

    async def chat(self, *inputs, **config):
        for given in inputs:
            self.results.append(await Runner.run(**self.arguments(**config), input=given))
        return await self.outcome()

    async def outcome(self):
        told = [
            (r.final_output, r.to_input_list(), r.last_agent is self.agent) for r in self.results
        ]
        return told, await self.session.get_items()


async def turns_with_reasoning_and_parallel_calls(stage):
    stage.script = [Reply("Looking.", looks("a", "b"), thinking="Hm.")]
    return await Desk(stage).chat("Go.", "More.")


async def a_chat_model(stage):
    stage.script = [Reply("Looking.", looks("a", "b"), thinking="Hm.")]
    return await Desk(stage, chat=True).chat("Go.", "More.")


async def leaving_out_the_ids_of_reasoning(stage):
    stage.script = [Reply("Done.", thinking="Hm.")]
    return await Desk(stage, chat=True).chat("Go.", "More.", reasoning_item_id_policy="omit")


async def streaming(stage):
    stage.script, desk = [Reply(calls=looks("a"), thinking="Hm.")], Desk(stage)
    desk.results.append(Runner.run_streamed(**desk.arguments(), input="Go."))
    events = [event.type async for event in desk.results[0].stream_events()]
    return events, await desk.chat("More.")


async def structured_output(stage):
    class Stock(BaseModel):
        items: int

    stage.script = ['{"items": 3}']
    told, saved = await Desk(stage, output_type=Stock).chat("Count.")
    return told[0][0].items, saved


async def stopping_at_a_tool(stage):
    stage.script = [looks("a")]
    return await Desk(stage, tool_use_behavior="stop_on_first_tool").chat("Go.", "More.")


async def system_items_in_the_input(stage):
    def with_rule(rule):
        return [{"role": "developer", "content": rule}, {"role": "user", "content": "Go."}]

    return await Desk(stage).chat(with_rule("Be kind."), with_rule("Now be brief."))


async def hooks_of_the_run_and_of_the_agent(stage):
    heard = []

    class OfRun(agents.RunHooks):
        async def on_llm_end(self, context, agent, response):
            heard.append(("run", agent is desk.agent))

    class OfAgent(agents.AgentHooks):
        async def on_llm_end(self, context, agent, response):
            heard.append(("agent", agent is desk.agent))

    stage.script, desk = [looks("a")], Desk(stage, hooks=OfAgent())
    await Runner.run(**desk.arguments(), input="Go.", hooks=OfRun())
    return sorted(heard)


async def the_same_agent_in_a_run_without_turnfold(stage):
    stage.script, desk = ["Hello.", Failure(400), looks("a")], Desk(stage)
    with suppress(Exception):
        await desk.chat("Hello.", "Go.")
    await Runner.run(desk.agent, "Apart.")
    assert stage.provider.requests[-1].tools == ["look"]
    return await desk.chat("More.")


async def clearing_the_session(stage):
    await (desk := Desk(stage)).chat(SECRET, "Thanks.")
    await desk.session.clear_session()
    return await desk.chat(QUESTION)


async def popping_items(stage):
    await (desk := Desk(stage)).chat("Hello.", "More.", SECRET)
    while SECRET not in str(await desk.session.pop_item()):
        pass
    return await desk.chat(QUESTION)


async def a_limit_on_the_session(stage):
    limit = agents.SessionSettings(limit=2)
    return await Desk(stage).chat(SECRET, "Thanks.", QUESTION, session_settings=limit)


async def a_callback_that_drops_the_history(stage):
    return await Desk(stage).chat(SECRET, QUESTION, session_input_callback=lambda old, new: new)


async def a_filter_that_redacts(stage):
    def hide(data):
        given = data.model_data
        return ModelInputData(json.loads(redact(json.dumps(given.input))), given.instructions)

    stage.script = [looks("vault")]
    return await Desk(stage).chat("Go.", "Thanks.", QUESTION, call_model_input_filter=hide)


async def a_filter_that_adds_a_line(stage):
    def add(data):
        given = data.model_data
        line = {"role": "user", "content": f"Items: {len(given.input)}"}
        return ModelInputData([*given.input, line], f"{given.instructions} {len(given.input)}")

    stage.script = [looks("a"), looks("b")]
    return await Desk(stage).chat("Go.", "More.", call_model_input_filter=add)


async def hand_off(stage, wrap, first, second, **config):
    stage.script = [looks(first), Call("transfer_to_clerk")]
    clerk = agents_agent(stage.provider, look, name="clerk", instructions=None)
    await (desk := Desk(stage, handoffs=[wrap(clerk)])).chat("Go.", **config)
    assert desk.results[0].last_agent is clerk
    desk.agent = clerk
    return await desk.chat(second, **config)


async def a_handoff(stage):
    return await hand_off(stage, lambda clerk: clerk, "a", "More.")


async def a_handoff_that_nests_the_history(stage):
    return await hand_off(stage, agents.handoff, "a", "More.", nest_handoff_history=True)


async def a_handoff_with_a_filter(stage):
    stage.script = [looks("vault"), Call("transfer_to_clerk")]
    clerk = agents_agent(stage.provider, look, name="clerk")

    def ask_instead(data):
        question = {"role": "user", "content": QUESTION}
        return remove_all_tools(data.clone(input_history=(question,)))

    return await Desk(stage, handoffs=[agents.handoff(clerk, input_filter=ask_instead)]).chat("Go.")


async def an_agent_as_a_tool(stage):
    clerk = agents_agent(stage.provider, look, name="clerk", instructions="Be a clerk.")
    stage.script = [Call("ask", {"input": "Go."}), looks("a"), "Because.", "Done."] * 2
    return await Desk(stage, clerk.as_tool("ask", "Ask a clerk.")).chat("Go.", "Again.")


async def a_subagent_that_was_not_told(stage):
    clerk = agents_agent(stage.provider, look, name="clerk")
    stage.script = [looks("vault"), Call("ask", {"input": QUESTION})]
    desk = Desk(stage, clerk.as_tool("ask", "Ask."))
    desk.agent.tool_use_behavior = {"stop_at_tool_names": ["ask"]}
    return await desk.chat("Go.")


async def an_output_guardrail(stage):
    @agents.output_guardrail
    def no_codes(context, agent, output):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=CODE in output)

    stage.script, desk = [SECRET], Desk(stage, output_guardrails=[no_codes])
    with suppress(agents.OutputGuardrailTripwireTriggered):
        await desk.chat("Go.")
    return await desk.chat(QUESTION)


async def an_input_guardrail(stage):
    @agents.input_guardrail(run_in_parallel=False)
    def no_shouting(context, agent, given):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered="!" in str(given[-1]))

    desk = Desk(stage, input_guardrails=[no_shouting])
    with suppress(agents.InputGuardrailTripwireTriggered):
        await desk.chat("Go!")
    return await desk.chat("Please.")


async def retrying_a_call(stage):
    backoff = {"initial_delay": 0, "jitter": False}
    retry = agents.ModelRetrySettings(1, backoff, agents.retry_policies.http_status([500]))
    stage.script = [Failure(), looks("a"), Failure(), Failure()]
    desk = Desk(stage, model_settings=agents.ModelSettings(retry=retry))
    with suppress(Exception):
        await desk.chat("Go.")
    return await desk.chat("Go.")


async def running_out_of_turns(stage):
    stage.script, desk = [looks("a"), looks("b")], Desk(stage)
    with suppress(agents.MaxTurnsExceeded):
        await Runner.run(**desk.arguments(), input="Go.", max_turns=2)
    return await desk.chat("More.")


async def _paused(stage):
    stage.script = [[Call("open", {"shelf": shelf}) for shelf in "ab"] + looks("c")]
    desk = Desk(stage, agents.function_tool(look, name_override="open", needs_approval=True))
    await desk.chat("Go.")
    return desk


async def approving_and_rejecting(stage):
    desk = await _paused(stage)
    state = await agents.RunState.from_json(desk.agent, desk.results[0].to_state().to_json())
    first, second = state.get_interruptions()
    state.approve(first)
    state.reject(second)
    return await desk.chat(state, "More.")


async def an_approval_that_never_comes(stage):
    return await (await _paused(stage)).chat("Never mind.", "More.")


async def sessions_with_no_name(stage):
    await Desk(stage).chat(SECRET)
    return await Desk(stage).chat(QUESTION)


async def nothing_removed(stage):
    return await Desk(stage).chat(SECRET, "Thanks.", "More.", QUESTION)
