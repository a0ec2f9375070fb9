"""Typed functions as tools, sync or async."""

import asyncio
import contextvars
import functools
import inspect
import re
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Self

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from turnfold import InvalidInput

Function = Callable[..., Any]


class Illustrated(str):
    """A tool's text, with images for the model to see, as data URLs."""

    images: list[str]

    def __new__(cls, text: str, images: Iterable[str] = ()) -> Self:
        made = super().__new__(cls, text)
        made.images = list(images)
        return made


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    """A `reminder` ends each result that a model gets."""

    def __init__(self, function: Function, name: str | None = None, reminder: str = "") -> None:
        plain = function.func if isinstance(function, functools.partial) else function
        self.function, self._reminder = function, reminder
        self.name: str = name or str(getattr(plain, "__name__", type(plain).__name__))
        self._description = inspect.getdoc(plain) or ""
        if not callable(function):
            raise InvalidInput(f"A tool must be a function, not {function!r}.")

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name) or self.name.startswith("turnfold_"):
            raise InvalidInput(
                f"{self.name!r} cannot name a tool. Use up to 64 letters, digits, _ and -, not "
                "starting with turnfold_. Give tools={name: function} to choose a name."
            )
        try:
            parameters = self._arguments.model_json_schema(schema_generator=_Untitled)
        except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise InvalidInput(
                f"The tool '{self.name}' needs parameters that JSON can hold: {reason}"
            ) from error
        del parameters["title"]
        if parameters.get("additionalProperties") is False:
            del parameters["additionalProperties"]
        function = {"name": self.name, "description": self._description, "parameters": parameters}
        return {"type": "function", "function": function}

    def answer(self, arguments: dict[str, Any]) -> Any:
        """Run a model's call, with its arguments turned into the types that are declared."""
        try:
            parsed = self._arguments.model_validate(arguments)
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
            raise TypeError(f"{self.name} was not run. {'; '.join(faults)}.") from None
        fields = self._arguments.model_fields.items()
        given = {str(f.alias): getattr(parsed, key) for key, f in fields if f.alias in arguments}
        result = self(given | (parsed.model_extra or {}))
        if not isinstance(result, Illustrated):
            return result
        text = f"{result}{self._reminder}"
        images = [{"type": "image_url", "image_url": {"url": url}} for url in result.images]
        return [{"type": "text", "text": text}, *images] if images else text

    def __call__(self, arguments: dict[str, Any]) -> Any:
        result = self.function(**arguments)
        return _wait_for(result) if inspect.isawaitable(result) else result

    @functools.cached_property
    def _arguments(self) -> type[pydantic.BaseModel]:
        fields: dict[str, Any] = {}
        config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        for p in inspect.signature(self.function, eval_str=True).parameters.values():
            if p.kind is p.POSITIONAL_ONLY:
                raise TypeError(f"'{p.name}' cannot be given by name")
            if p.kind is p.VAR_KEYWORD:
                config["extra"] = "allow"
            elif p.kind is not p.VAR_POSITIONAL:
                # Under an alias, a parameter may have a name that pydantic keeps for itself.
                field = pydantic.Field(... if p.default is p.empty else p.default, alias=p.name)
                kind = Any if p.annotation is p.empty else p.annotation
                fields[f"p{len(fields)}"] = (kind, field)
        return pydantic.create_model("arguments", __config__=config, **fields)


def as_tools(given: Iterable[Function] | Mapping[str, Function] | None) -> dict[str, Tool]:
    if isinstance(given, Mapping):
        listed = [Tool(function, name) for name, function in given.items()]
    else:
        listed = [Tool(function) for function in ([given] if callable(given) else given or ())]
    tools = {tool.name: tool for tool in listed}
    if len(tools) < len(listed):
        raise InvalidInput("Two tools have one name. Give tools={name: function} to name them.")
    return tools


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop for all async tools, since a client that one keeps is bound to its loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="turnfold-tools", daemon=True).start()
    return loop


_starting = threading.Lock()
_in_async_tool = contextvars.ContextVar("in_async_tool", default=False)


def _wait_for(result: Awaitable[Any]) -> Any:
    async def awaited() -> Any:
        _in_async_tool.set(True)
        return await result

    if _in_async_tool.get():
        # One async tool is waiting for another, and may be holding up the shared loop.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(contextvars.copy_context().run, asyncio.run, awaited()).result()
    with _starting:
        future = asyncio.run_coroutine_threadsafe(awaited(), _loop())
    try:
        while not future.done():  # on Windows, Ctrl-C cannot end a wait that has no time limit
            wait([future], timeout=0.2)
        return future.result()
    finally:
        future.cancel()
