"""The official MCP client, using `turnfold mcp` as a memory. It needs no model.

pip install '.[mcp]'
python examples/with_mcp.py
"""

import asyncio
import os
import sys

from mcp import Client, StdioServerParameters

import turnfold

conversation = turnfold.open("release")
if conversation.is_new:
    conversation.user("The release ships from the branch stable-4.")


async def main() -> None:
    command = ["-m", "turnfold", "mcp", "release"]
    server = StdioServerParameters(command=sys.executable, args=command, env=dict(os.environ))
    async with Client(server) as client:

        async def call(tool: str, **arguments: object) -> str:
            text = (await client.call_tool(tool, arguments)).content[0].text
            print(f"> {tool} {arguments}\n{text}\n")
            return text

        hits = await call("turnfold_search", query="release branch")
        await call("turnfold_recall", ref=hits.split()[0])
        await call("turnfold_notes", key="branch", text="stable-4")
        await call("turnfold_notes")


asyncio.run(main())
