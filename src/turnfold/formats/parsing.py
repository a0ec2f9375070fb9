"""One message of a known format, as parts."""

from turnfold.formats.registry import provider
from turnfold.messages import Format, Json, Message


def parse(data: Json, format: Format, field: str = "message") -> Message:
    return provider(format).parse(data, field)
