"""The store as requests reach it: its conversations kept open, and held to one user's."""

import copy
from contextlib import suppress
from typing import Annotated, Any, cast

from fastapi import Depends, Request

from turnfold.conversation import conversation as library
from turnfold.conversation.conversation import Conversation
from turnfold.conversation.port import Port
from turnfold.errors import NotFound, WrongUser
from turnfold.projects import list_projects
from turnfold.projects.items import ProjectSummary
from turnfold.recent import Recent
from turnfold.store.database import Database, Location, connect

MOST_OPEN = 64
WAIT_SECONDS = 5
"""How long a request waits for other writers before it is refused."""


class Opened:
    """One for each server, at `app.state.opened`. It is only a cache: others may use the store."""

    def __init__(self, store: Location | Database = None) -> None:
        self.database = connect(store)
        self.database.limit_waiting(WAIT_SECONDS)
        self.user: str | None = None
        self.project: str | None = None
        self._recent = Recent[Conversation](MOST_OPEN)

    def require_project(self, project: str) -> str:
        if self.project not in (None, project):
            raise WrongUser("The request's header names another project.")
        return project

    def projects(self) -> list[ProjectSummary]:
        found = list_projects(store=self.database)
        return [each for each in found if self.project in (None, each.project_id)]

    def whose(self, user: str | None, project: str | None = None) -> dict[str, Any]:
        """Filters for a list of conversations, in which the headers have the last word."""
        return {
            "user": user if self.user is None else self.user,
            "project": project if self.project is None else self.project,
        }

    def existing(self, name: str) -> Conversation:
        """The conversation of that name, or `NotFound`."""
        found = self._recent.put(self._cached(name) or library.existing(name, self.database), name)
        if self.user is not None or self.project is not None:
            theirs = {"user": found.user_id, "project": found.project}
            if (ours := self.whose(**theirs)) != theirs:
                library.require_user(found, **ours)
                raise NotFound(f"This user has no conversation named '{name}'.")
        return found

    def open(self, name: str, **settings: Any) -> Conversation:
        """As `turnfold.open`, with the settings that can be stored."""
        if self.project is not None:  # with no user named, the library would move it to the project
            with suppress(NotFound):
                self.existing(name)
        whose = self.whose(settings.get("user"), settings.get("project"))
        for key, value in whose.items():
            if settings.get(key) not in (None, value):
                raise WrongUser(f"The request's header and its body do not name the same {key}.")
        fresh = library.open(name, store=cast(Location, self.database), **settings | whose)
        return self._recent.put(self._cached(name) or fresh, name)

    def _cached(self, name: str) -> Conversation | None:
        known = self._recent.get(name)
        return known if known and Port(known).exists else None


async def _held(request: Request) -> Opened:
    held: Opened = copy.copy(request.app.state.opened)
    given = map(request.headers.get, ("X-Turnfold-User", "X-Turnfold-Project"))
    held.user, held.project = (n and n.encode("latin-1").decode(errors="replace") for n in given)
    return held


Store = Annotated[Opened, Depends(_held)]
"""The server's `Opened`, held to the user and the project that the request's headers name."""
