"""Each framework's real agent loop and real client, in front of the scripted stand-in."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
RULES = "Read the pages that you are asked to."
FACT = "The vault code is 7391-KESTREL."


class Book:
    """A tool, and the pages that it was asked for."""

    def __init__(self):
        self.read = []

        def read_page(number: int) -> str:
            """Read a page."""
            self.read.append(number)
            lines = [
                f"Page {number}, line {n}: item {number * 31 + n} is stocked." for n in range(24)
            ]
            return "\n".join([*lines[:12], *[FACT] * (number == 2), *lines[12:]])

        self.tool = read_page


def client(provider):
    """The stand-in speaks plain HTTP, and loading certificates would take most of a test's time."""
    from openai import AsyncOpenAI, DefaultAsyncHttpxClient

    http = DefaultAsyncHttpxClient(verify=False)
    return AsyncOpenAI(
        base_url=provider.openai_url, api_key="scripted", max_retries=0, http_client=http
    )


def agents_agent(provider, *tools, chat=False, **options):
    from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, function_tool

    if chat:  # the SDK sends reasoning back only to a model of this name
        model = OpenAIChatCompletionsModel("deepseek-chat", client(provider))
    else:
        model = OpenAIResponsesModel("gpt-5", client(provider))
    tools = [function_tool(tool) if type(tool).__name__ == "function" else tool for tool in tools]
    return Agent(**{"name": "Reader", "instructions": RULES, **options}, model=model, tools=tools)


def chat_model(provider, name="gpt-5", responses=False):
    from langchain_openai import ChatOpenAI
    from openai import DefaultAsyncHttpxClient, DefaultHttpxClient

    return ChatOpenAI(
        model=name,
        base_url=provider.openai_url,
        api_key="scripted",
        max_retries=0,
        use_responses_api=responses,
        stream_usage=True,
        http_client=DefaultHttpxClient(verify=False),
        http_async_client=DefaultAsyncHttpxClient(verify=False),
    )


def langchain_agent(provider, middleware, *tools, responses=False, **options):
    from langchain.agents import create_agent

    model = chat_model(provider, responses=responses)
    return create_agent(model, tools, system_prompt=RULES, middleware=middleware, **options)


def pydantic_agent(provider, capabilities, *tools, api="openai", **options):
    from pydantic_ai import Agent

    if api == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        server = AnthropicProvider(api_key="scripted", base_url=provider.anthropic_url)
        model = AnthropicModel("claude-sonnet-5-5", provider=server)
    else:
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        kind = OpenAIResponsesModel if api == "responses" else OpenAIChatModel
        model = kind("scripted", provider=OpenAIProvider(openai_client=client(provider)))
    options = {"instructions": RULES, **options}
    return Agent(model, tools=tools, capabilities=capabilities, **options)


async def openai_agents(provider, tool, text, name, stream=False, **settings):
    from agents import Runner

    from turnfold.integrations.openai_agents import TurnfoldSession

    attached = TurnfoldSession(name, **settings).attach(agents_agent(provider, tool))
    if not stream:
        return (await Runner.run(**attached, input=text, max_turns=200)).final_output
    result = Runner.run_streamed(**attached, input=text, max_turns=200)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def langchain(provider, tool, text, name, stream=False, **settings):
    from turnfold.integrations.langchain import TurnfoldMiddleware

    agent = langchain_agent(provider, [TurnfoldMiddleware(name, **settings)], tool)
    given = {"messages": [("user", text)]}
    if not stream:
        return (await agent.ainvoke(given))["messages"][-1].text
    events = [event async for event in agent.astream(given, stream_mode=["messages", "values"])]
    return [data for mode, data in events if mode == "values"][-1]["messages"][-1].text


async def pydantic_ai(provider, tool, text, name, stream=False, **settings):
    from pydantic_ai import UsageLimits

    from turnfold.integrations.pydantic_ai import TurnfoldCapability

    agent = pydantic_agent(provider, [TurnfoldCapability(name, **settings)], tool)
    limits = UsageLimits(request_limit=200)
    if not stream:
        return (await agent.run(text, usage_limits=limits)).output
    async with agent.run_stream(text, usage_limits=limits) as result:
        return await result.get_output()


def run(framework, *arguments, **options):
    return asyncio.run(framework(*arguments, **options))


def run_example(name, folder, environ):
    example = Path(__file__).parents[2] / "examples" / f"with_{name}.py"
    ran = subprocess.run(
        [sys.executable, example],
        cwd=folder,
        env={**os.environ, **QUIET, **environ},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout
