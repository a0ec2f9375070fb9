"""A support chat for two shops, with streaming, memory and erasure.

    pip install '.[server]' openai
    uvicorn support_chat:app --app-dir examples

    ann() { curl -H 'Authorization: Bearer ann-at-books' "$@"; }
    ann localhost:8000/chats/monday --json '{"text": "I have moved to Leeds."}'
    ann localhost:8000/chats/friday --json '{"text": "Where have I moved to?"}'
    ann -X DELETE localhost:8000/me

It needs OPENAI_API_KEY. OPENAI_BASE_URL and MODEL choose another server and model.
"""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, NamedTuple

from fastapi import Body, Depends, FastAPI, HTTPException, Path
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from openai import AsyncOpenAI

import turnfold
import turnfold.aio

MODEL = os.environ.get("MODEL", "gpt-6.1-sol")
MOST_ROUNDS = 8
RULES = {
    "books": "You help the customers of a bookshop. Be brief.",
    "bikes": "You help the customers of a bicycle shop. Be brief.",
}


class Customer(NamedTuple):
    """A shop is a project. The same user in another shop is another person."""

    shop: str
    user: str


# This stands in for your own sign-in. Who is asking must never come from the request's body.
SESSIONS = {
    "ann-at-books": Customer("books", "ann"),
    "bob-at-books": Customer("books", "bob"),
    "ann-at-bikes": Customer("bikes", "ann"),
}

app = FastAPI()
client = AsyncOpenAI()


def signed_in(given: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> Customer:
    if given.credentials not in SESSIONS:
        raise HTTPException(401, "Sign in first.")
    return SESSIONS[given.credentials]


Caller = Annotated[Customer, Depends(signed_in)]


@app.post("/chats/{chat}")
async def say(
    caller: Caller,
    chat: Annotated[str, Path(pattern=r"^[\w-]{1,64}$")],
    text: Annotated[str, Body(embed=True)],
) -> StreamingResponse:
    conversation = await turnfold.aio.open(
        f"{caller.shop}/{caller.user}/{chat}",
        project=caller.shop,
        user=caller.user,
        memory=True,
        system=RULES[caller.shop],
        model=MODEL,
    )
    await conversation.aio.user(text)
    return StreamingResponse(answer(conversation), media_type="text/plain")


async def answer(conversation: turnfold.Conversation) -> AsyncIterator[str]:
    """Stream the reply. On the way, the model may search the customer's earlier chats."""
    aio = conversation.aio
    for _ in range(MOST_ROUNDS):
        prompt = await aio.prompt(await aio.tools())
        stream = await client.chat.completions.create(
            model=MODEL, stream=True, stream_options={"include_usage": True}, **prompt.to_openai()
        )
        async with stream, aclosing(aio.record(stream)) as chunks:
            async for chunk in chunks:
                if chunk.choices and chunk.choices[0].delta.content:
                    yield chunk.choices[0].delta.content
        if not (calls := await aio.pending_calls):
            return
        for call in calls:
            await aio.dispatch(call)


@app.get("/chats")
def list_chats(caller: Caller) -> list[str]:
    names = turnfold.conversations(user=caller.user, project=caller.shop)
    return [name.rpartition("/")[2] for name in names]


@app.delete("/me")
def forget_me(caller: Caller) -> dict[str, int]:
    return {"erased": turnfold.delete_user(caller.user, caller.shop)}
