"""The providers that turnfold speaks, and the questions that are put to all of them."""

from turnfold.errors import InvalidInput
from turnfold.formats.anthropic import Anthropic
from turnfold.formats.chat import Chat
from turnfold.formats.gemini import Gemini
from turnfold.formats.ollama import Ollama
from turnfold.formats.provider import Provider, Usage
from turnfold.formats.responses import Responses
from turnfold.messages import Format, Json, Message

# Where several claim a message, the first has it. Ollama's are Chat's with a few fields more.
PROVIDERS: dict[Format, Provider] = {
    each.name: each for each in (Gemini(), Ollama(), Chat(), Anthropic(), Responses())
}
DEFAULT: Format = "openai"
"""The format of a message that is written the same in several."""


def provider(format: Format | None) -> Provider:
    if not isinstance(format, str | None) or (format or DEFAULT) not in PROVIDERS:
        raise InvalidInput(f"format must be one of {', '.join(sorted(PROVIDERS))}, not {format!r}.")
    return PROVIDERS[format or DEFAULT]


def usage_of(reply: Message) -> Usage:
    """What the response that came with a reply reports. Gateways mix formats in this, too."""
    readers = (provider(reply.format), *PROVIDERS.values())
    reports = (reader.usage(reply.response or {}) for reader in readers)
    return next((usage for usage in reports if usage.input), Usage())


def model_of(reply: Message) -> str:
    return provider(reply.format).model(reply.response or {})


def tool_format(schema: Json) -> Format | None:
    """None for a bare name with parameters, or an MCP tool, which no provider takes as it is."""
    claiming = (each for each in PROVIDERS.values() if each.claims_tool(schema))
    return next((each.name for each in claiming), None)


def parse(data: Json, format: Format, field: str = "message") -> Message:
    """One message of a known format, as parts."""
    return provider(format).parse(data, field)
