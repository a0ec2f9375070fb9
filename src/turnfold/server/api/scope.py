"""The parameters that say which conversation, and which of its contexts, a request is about."""

from typing import Annotated

from fastapi import Path, Query

from turnfold.conversation.context import Context
from turnfold.conversation.conversation import existing_context
from turnfold.server.api.routing import Segment
from turnfold.server.opened import Opened

CONVERSATION = "/api/conversations/{name}"

Name = Annotated[Segment, Path(description="The conversation's name. Write a slash as %2F.")]
ContextName = Annotated[str, Query(description="One of the conversation's contexts.")]


def context_of(opened: Opened, name: str, context: str) -> Context:
    """It makes nothing: a name that is unknown gives `NotFound`."""
    return existing_context(opened.existing(name), context)
