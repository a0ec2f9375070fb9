"""A model behind the official OpenAI or Anthropic SDK."""

import os
import re
from typing import Any, Literal

from turnfold import InvalidInput, Prompt
from turnfold.runtime.errors import ModelError, missing

_USERINFO = re.compile(r"(?<=//)[^/]*@")


class Model:
    """Any OpenAI-compatible server, or Anthropic. `options` go into every request.

    Without `provider`, a name that starts with "claude" means Anthropic, unless `base_url` ends
    in "/v1", as those of OpenAI-compatible servers do.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        provider: Literal["openai", "anthropic"] | None = None,
        client: Any = None,
        max_tokens: int = 4_096,
        retries: int = 4,
        **options: Any,
    ) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InvalidInput(f"A model's name must be printable text, not {name!r}.")
        if provider not in (None, "openai", "anthropic"):
            raise InvalidInput(f"The provider must be 'openai' or 'anthropic', not {provider!r}.")
        if client is not None:
            provider = "openai" if hasattr(client, "chat") else "anthropic"
        elif provider is None:
            compatible = (base_url or "").rstrip("/").endswith("/v1")
            provider = "anthropic" if name.startswith("claude") and not compatible else "openai"
        self.name = name
        self._provider = provider
        self._client = client or _connect(provider, base_url, api_key, retries)
        self._address = _USERINFO.sub("", str(self._client.base_url)).rstrip("/")
        # OpenAI's newer models refuse the older word, which is all that some other servers know.
        official = self._client.base_url.host.endswith((".openai.com", ".azure.com"))
        limit = "max_completion_tokens" if official and provider == "openai" else "max_tokens"
        self._options = {"model": name, limit: max_tokens, **options}

    def __call__(self, prompt: Prompt, schema: dict[str, Any] | None = None) -> Any:
        """The provider's response. With `schema`, the server is asked to hold the reply to it."""
        request = prompt.to_openai() if self._provider == "openai" else prompt.to_anthropic()
        try:
            response = self._send({**self._options, **request}, schema)
        except Exception as error:
            if schema and getattr(error, "status_code", 0) in (400, 422, 501):
                return self(prompt)  # Not every server knows schemas.
            raise ModelError(self._explain(error)) from error
        if not getattr(response, "choices", None) and getattr(response, "type", "") != "message":
            raise ModelError(
                f"{self._address} did not answer as a model's server does. Check the base URL. "
                f"It said: {_line(getattr(response, 'error', None) or response)}"
            )
        return response

    def _send(self, request: dict[str, Any], schema: dict[str, Any] | None) -> Any:
        if self._provider == "openai":
            if schema:
                shape = {"name": "reply", "strict": True, "schema": schema}
                request["response_format"] = {"type": "json_schema", "json_schema": shape}
            return self._client.chat.completions.create(**request)
        if schema:
            from anthropic import transform_schema

            shape = {"type": "json_schema", "schema": transform_schema(schema)}
            request["output_config"] = {**request.get("output_config", {}), "format": shape}
        return self._client.messages.create(**request)

    def _explain(self, error: Exception) -> str:
        said = getattr(error, "body", None) or error
        while isinstance(said, dict) and (inner := said.get("error") or said.get("message")):
            said = inner
        kind, where = type(error).__name__, self._address
        match getattr(error, "status_code", None):
            case None if kind == "APITimeoutError":
                return f"{where} did not answer in time. Check the server, and try again."
            case None if kind == "APIConnectionError":
                return f"Cannot reach {where}. Check the base URL, and that the server is running."
            case None:
                problem = f"The request to {where} failed."
            case 401 | 403:
                problem = f"{where} refused the API key. Set {self._provider.upper()}_API_KEY."
            case 404:
                problem = f"{where} has no model '{self.name}'. Check the name and the base URL."
            case status:
                problem = f"{where} answered {status} for the model '{self.name}'."
        return f"{problem} It said: {_line(said)}"

    def __repr__(self) -> str:
        return f"<Model {self.name!r} at {self._address}>"


def _connect(provider: str, base_url: str | None, api_key: str | None, retries: int) -> Any:
    prefix = provider.upper()
    base_url = base_url or os.environ.get(f"{prefix}_BASE_URL") or None
    api_key = api_key or os.environ.get(f"{prefix}_API_KEY")
    if base_url and not re.match(r"https?://[^/\s]", base_url, re.IGNORECASE):
        raise InvalidInput("The base URL must begin with http:// or https://, and name a host.")
    if not api_key and not base_url:
        raise InvalidInput(f"Set {prefix}_API_KEY, or give the base URL of your own server.")
    try:
        if provider == "openai":
            from openai import OpenAI as Client
        else:
            from anthropic import Anthropic as Client  # type: ignore[assignment]
    except ModuleNotFoundError as error:
        raise missing(error) from error
    try:
        # Local servers need no key, but the SDKs insist on one.
        return Client(base_url=base_url, api_key=api_key or "none", max_retries=retries)
    except Exception as error:
        raise InvalidInput(f"The base URL cannot be used: {_line(error)}") from error


def _line(said: object) -> str:
    return " ".join(str(said)[:300].split())
