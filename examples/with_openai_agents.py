"""An OpenAI Agents SDK agent that reads Python's manual, and remembers between runs.

    pip install '.[openai-agents]'
    python examples/with_openai_agents.py "How does the with statement work?"
    python examples/with_openai_agents.py "And its async form?"

It needs OPENAI_API_KEY. OPENAI_BASE_URL and MODEL choose another server and model.
"""

import os
import sys
from pydoc_data.topics import topics

from agents import Agent, RunConfig, Runner, function_tool

from turnfold.integrations.openai_agents import TurnfoldSession

MODEL = os.environ.get("MODEL", "gpt-6.1-sol")
RULES = f"Answer from Python's manual. Its topics are: {', '.join(topics)}."


@function_tool
def read_topic(name: str) -> str:
    """Read one topic of Python's manual."""
    return topics.get(name, "There is no such topic.")


question = " ".join(sys.argv[1:]) or "How does the with statement work?"
agent = Agent(name="Reader", model=MODEL, instructions=RULES, tools=[read_topic])
session = TurnfoldSession("manual-openai-agents", budget=8_000)
config = RunConfig(tracing_disabled=True)
result = Runner.run_sync(**session.attach(agent, config), input=question, max_turns=50)
print(result.final_output)
