"""Whether the server can do its work."""

from typing import Literal

from starlette.exceptions import HTTPException

from turnfold.errors import StoreError
from turnfold.server.api.routing import Reply, Routes
from turnfold.server.guard import HEALTH
from turnfold.server.monitoring import note
from turnfold.server.opened import Opened
from turnfold.store.projects import ProjectRows

route = Routes(HEALTH, "server")


class Health(Reply):
    status: Literal["ok"]


@route("GET")
def check_health(opened: Opened) -> Health:
    """Check that the store answers. It needs no token"""
    try:
        with opened.database.session():
            ProjectRows(opened.database, "").head()
    except StoreError as error:
        note(error=str(error))
        raise HTTPException(503, "The store does not answer.") from error
    return Health("ok")
