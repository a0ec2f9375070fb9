"""Whether the server can do its work."""

import asyncio
from typing import Literal

from starlette.exceptions import HTTPException

from turnfold.errors import StoreError
from turnfold.server.api.routing import Reply, Routes
from turnfold.server.guard import HEALTH
from turnfold.server.monitor import note
from turnfold.server.opened import Opened

route = Routes(HEALTH, "server")


class Health(Reply):
    status: Literal["ok"]


@route("GET")
async def check_health(opened: Opened) -> Health:
    """Check that the store answers. It needs no token"""
    try:
        # Not on the threads of other requests, which may all be waiting for the store.
        await asyncio.to_thread(opened.database.ping)
    except StoreError as error:
        note(error=str(error))
        raise HTTPException(503, "The store does not answer.") from error
    return Health("ok")
