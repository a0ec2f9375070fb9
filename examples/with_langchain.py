"""A LangChain agent that reads Python's manual, and remembers between runs.

    pip install '.[langchain]' langchain-openai
    python examples/with_langchain.py "How does the with statement work?"
    python examples/with_langchain.py "And its async form?"

It needs OPENAI_API_KEY. OPENAI_BASE_URL and MODEL choose another server and model.
"""

import os
import sys
from pydoc_data.topics import topics

from langchain.agents import create_agent

from turnfold.integrations.langchain import TurnfoldMiddleware

MODEL = os.environ.get("MODEL", "gpt-6.1-sol")
RULES = f"Answer from Python's manual. Its topics are: {', '.join(topics)}."


def read_topic(name: str) -> str:
    """Read one topic of Python's manual."""
    return topics.get(name, "There is no such topic.")


question = " ".join(sys.argv[1:]) or "How does the with statement work?"
middleware = [TurnfoldMiddleware("manual-langchain", budget=8_000)]
agent = create_agent(f"openai:{MODEL}", [read_topic], system_prompt=RULES, middleware=middleware)
result = agent.invoke({"messages": [{"role": "user", "content": question}]})
print(result["messages"][-1].text)
