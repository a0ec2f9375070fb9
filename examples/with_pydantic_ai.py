"""A Pydantic AI agent that reads Python's manual, and remembers between runs.

    pip install '.[pydantic-ai]' openai
    python examples/with_pydantic_ai.py "How does the with statement work?"
    python examples/with_pydantic_ai.py "And its async form?"

It needs OPENAI_API_KEY. OPENAI_BASE_URL and MODEL choose another server and model.
"""

import os
import sys
from pydoc_data.topics import topics

from pydantic_ai import Agent

from turnfold.integrations.pydantic_ai import TurnfoldCapability

MODEL = os.environ.get("MODEL", "gpt-6.1-sol")
RULES = f"Answer from Python's manual. Its topics are: {', '.join(topics)}."


def read_topic(name: str) -> str:
    """Read one topic of Python's manual."""
    return topics.get(name, "There is no such topic.")


question = " ".join(sys.argv[1:]) or "How does the with statement work?"
capabilities = [TurnfoldCapability("manual-pydantic-ai", budget=8_000)]
agent = Agent(f"openai:{MODEL}", instructions=RULES, tools=[read_topic], capabilities=capabilities)
print(agent.run_sync(question).output)
