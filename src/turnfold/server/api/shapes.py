"""Messages and calls as the API gives them."""

from datetime import datetime
from typing import Self

from turnfold import messages
from turnfold.messages import Format, Json, Role, ToolCall
from turnfold.server.api.routing import Reply


class Call(Reply):
    """`arguments` is text as the model wrote it, usually JSON."""

    id: str
    name: str
    arguments: str

    @classmethod
    def of(cls, call: ToolCall) -> Self:
        return cls(call.id, call.name, call.arguments)


class Erased(Reply):
    """How many conversations went."""

    conversations: int


class Message(Reply):
    """`original` is exactly what was appended, in `format`. `content` is its text."""

    ref: str
    role: Role
    context: str
    timestamp: datetime | None
    content: str
    tool_calls: list[Call]
    is_error: bool
    format: Format | None
    original: Json

    @classmethod
    def of(cls, said: messages.Message) -> Self:
        return cls(
            said.ref,
            said.role,
            said.context,
            said.timestamp,
            said.content,
            list(map(Call.of, said.tool_calls)),
            said.is_error,
            said.format,
            said.original,
        )
