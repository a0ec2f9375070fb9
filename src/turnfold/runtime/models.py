"""A model behind an official SDK, in any format that turnfold writes."""

import os
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any, Literal, get_args

from turnfold import InvalidInput, Prompt
from turnfold.errors import missing_extra
from turnfold.runtime import prompts
from turnfold.runtime.errors import ModelError

Provider = Literal["openai", "responses", "anthropic", "gemini"]

_USERINFO = re.compile(r"(?<=//)[^/]*@")
_ABOUT_IMAGES = re.compile(r"image|\bvision|multi-?modal", re.IGNORECASE)
_GEMINI_URL = "https://generativelanguage.googleapis.com"


class Model:
    """OpenAI or any compatible server, Anthropic, or Gemini. `options` go into every request.

    "openai" is Chat Completions, and turns into "responses" for a model that asks for that.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        provider: Provider | None = None,
        client: Any = None,
        max_tokens: int = 4_096,
        retries: int = 4,
        **options: Any,
    ) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InvalidInput(f"A model's name must be printable text, not {name!r}.")
        if provider not in (None, *get_args(Provider)):
            known = ", ".join(get_args(Provider))
            raise InvalidInput(f"The provider must be one of {known}, not {provider!r}.")
        self.name = name
        self._provider = provider or _provider_for(name, base_url, client)
        self._vendor = "OPENAI" if self._provider == "responses" else self._provider.upper()
        prefix = "GOOGLE_GEMINI" if self._vendor == "GEMINI" else self._vendor
        base_url = base_url or os.environ.get(f"{prefix}_BASE_URL") or None
        self._client = client or _connect(self._vendor, base_url, api_key, retries)
        address = getattr(self._client, "base_url", base_url or _GEMINI_URL)
        self._address = _USERINFO.sub("", str(address)).rstrip("/")
        self._max_tokens, self._options = max_tokens, options
        self._sees_images = True

    def __call__(self, prompt: Prompt, schema: dict[str, Any] | None = None) -> Any:
        """The provider's response. With `schema`, the server is asked to hold the reply to it."""
        try:
            response = self._send(prompt, schema, stream=False)
        except Exception as error:
            if self._adapt(error):
                return self(prompt, schema)
            if schema and _status(error) in (400, 422, 501):
                return self(prompt)  # Not every server knows schemas.
            raise ModelError(self._explain(error)) from error
        has_reply = any(getattr(response, key, None) for key in ("choices", "output", "candidates"))
        if not has_reply and getattr(response, "type", "") != "message":
            raise ModelError(
                f"{self._address} did not answer as a model's server does. Check the base URL. "
                f"It said: {_line(getattr(response, 'error', None) or response)}"
            )
        return response

    def stream(self, prompt: Prompt) -> Iterator[Any]:
        """The provider's chunks. Leaving early hangs up, so that the server stops writing."""
        began = False
        try:
            with closing(self._send(prompt, None, stream=True)) as chunks:
                for chunk in chunks:
                    began = True
                    yield chunk
        except Exception as error:
            if began or not self._adapt(error):
                raise ModelError(self._explain(error)) from error
            yield from self.stream(prompt)

    def text_in(self, chunk: Any) -> str:
        """What a chunk adds to the text of the reply."""
        match self._provider:
            case "openai":
                return "".join(c.delta.content or "" for c in chunk.choices or () if c.delta)
            case "responses":
                return str(chunk.delta) if chunk.type == "response.output_text.delta" else ""
            case "anthropic":
                return str(getattr(getattr(chunk, "delta", None), "text", ""))
            case "gemini":
                return "".join(part.text or "" for part in chunk.parts or () if not part.thought)

    def _send(self, prompt: Prompt, schema: dict[str, Any] | None, *, stream: bool) -> Any:
        written = getattr(prompt, f"to_{self._provider}")()
        written = written if self._sees_images else _without_images(written)
        client, options, most = self._client, dict(self._options), self._max_tokens
        request = {"model": self.name, **written, **({"stream": True} if stream else {})}
        shape = {"name": "reply", "strict": True, "schema": schema}
        match self._provider:
            case "openai":
                # OpenAI's newer models refuse the older word, which is all that some others know.
                official = client.base_url.host.endswith((".openai.com", ".azure.com"))
                request["max_completion_tokens" if official else "max_tokens"] = most
                if schema:
                    options["response_format"] = {"type": "json_schema", "json_schema": shape}
                if stream:
                    request["stream_options"] = {"include_usage": True}
                return client.chat.completions.create(**request | options)
            case "responses":
                # The history stays ours, as with the other formats, so reasoning must come back.
                request |= {"store": False, "include": ["reasoning.encrypted_content"]}
                if effort := options.pop("reasoning_effort", None):
                    request["reasoning"] = {"effort": effort}
                if schema:
                    options["text"] = {"format": {"type": "json_schema", **shape}}
                return client.responses.create(**request | {"max_output_tokens": most} | options)
            case "anthropic":
                if schema:
                    from anthropic import transform_schema

                    held = {"format": {"type": "json_schema", "schema": transform_schema(schema)}}
                    options["output_config"] = options.get("output_config", {}) | held
                return client.messages.create(**request | {"max_tokens": most} | options)
            case "gemini":
                config = written.get("config", {}) | {"max_output_tokens": most} | options
                if schema:
                    config |= {
                        "response_mime_type": "application/json",
                        "response_json_schema": schema,
                    }
                send = (
                    client.models.generate_content_stream
                    if stream
                    else client.models.generate_content
                )
                return send(model=self.name, contents=written["contents"], config=config)

    def _adapt(self, error: Exception) -> bool:
        """Learn from a refusal what this model cannot take. True if it is worth asking again."""
        if _status(error) not in (400, 404, 422, 500):
            return False
        if self._provider == "openai" and "v1/responses" in str(error):
            self._provider = "responses"
        elif self._sees_images and _ABOUT_IMAGES.search(str(error)):
            self._sees_images = False
        else:
            return False
        return True

    def _explain(self, error: Exception) -> str:
        said = getattr(error, "body", None) or getattr(error, "details", None) or error
        while isinstance(said, dict) and (inner := said.get("error") or said.get("message")):
            said = inner
        kind, where = type(error).__name__, self._address
        match _status(error):
            case None if "Timeout" in kind:
                return f"{where} did not answer in time. Check the server, and try again."
            case None if kind in ("APIConnectionError", "ConnectError"):
                return f"Cannot reach {where}. Check the base URL, and that the server is running."
            case None:
                problem = f"The request to {where} failed."
            case 401 | 403:
                problem = f"{where} refused the API key. Set {self._vendor}_API_KEY."
            case 404:
                problem = f"{where} has no model '{self.name}'. Check the name and the base URL."
            case status:
                problem = f"{where} answered {status} for the model '{self.name}'."
        return f"{problem} It said: {_line(said)}"

    def __repr__(self) -> str:
        return f"<Model {self.name!r} at {self._address}>"


def _provider_for(name: str, base_url: str | None, client: Any) -> Provider:
    if client is not None:
        if hasattr(client, "chat"):
            return "openai"
        return "anthropic" if hasattr(client, "messages") else "gemini"
    # Gateways serve these models too, at addresses like OpenAI's.
    if name.startswith("claude") and not (base_url or "").rstrip("/").endswith("/v1"):
        return "anthropic"
    if name.startswith("gemini") and not (base_url or os.environ.get("OPENAI_BASE_URL")):
        return "gemini"
    return "openai"


def _connect(vendor: str, base_url: str | None, api_key: str | None, retries: int) -> Any:
    api_key = api_key or os.environ.get(f"{vendor}_API_KEY")
    if base_url and not re.match(r"https?://[^/\s]", base_url, re.IGNORECASE):
        raise InvalidInput("The base URL must begin with http:// or https://, and name a host.")
    if not api_key and not base_url:
        raise InvalidInput(f"Set {vendor}_API_KEY, or give the base URL of your own server.")
    api_key = api_key or "none"  # local servers need no key, but the SDKs insist on one
    try:
        if vendor == "GEMINI":
            import google.genai as genai

            options: Any = {"base_url": base_url, "retry_options": {"attempts": retries + 1}}
            return genai.Client(api_key=api_key, http_options=options)
        if vendor == "OPENAI":
            from openai import OpenAI as Client
        else:
            from anthropic import Anthropic as Client  # type: ignore[assignment]
        return Client(base_url=base_url, api_key=api_key, max_retries=retries)
    except ModuleNotFoundError as error:
        raise missing_extra(error, "runtime") from error
    except Exception as error:
        raise InvalidInput(f"The base URL cannot be used: {_line(error)}") from error


def _without_images(data: Any) -> Any:
    """A request in which each image is a line of text. Every Gemini model sees images."""
    if isinstance(data, list):
        return [_without_images(item) for item in data]
    if not isinstance(data, dict):
        return data
    if data.get("type") in ("image_url", "input_image", "image") and data.keys() & {
        "image_url",
        "source",
    }:
        kind = "input_text" if data["type"] == "input_image" else "text"
        return {"type": kind, "text": prompts.UNSEEN_IMAGE}
    return {key: _without_images(value) for key, value in data.items()}


def _status(error: Exception) -> int | None:
    """The HTTP status, which Google's SDK calls `code`."""
    status = getattr(error, "status_code", getattr(error, "code", None))
    return status if isinstance(status, int) else None


def _line(said: object) -> str:
    return " ".join(str(said)[:300].split())
