"""Typed functions as tools, sync or async, and the toolbox that runs a model's calls to them."""

import asyncio
import contextvars
import functools
import inspect
import re
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from turnfold import Context, InvalidInput, Message, ToolCall
from turnfold.runtime import prompts
from turnfold.runtime.caller import Caller
from turnfold.runtime.errors import SandboxError

Function = Callable[..., Any]

_FENCED = re.compile(r"^```(?:python3?|py)[ \t]*\n(.*?)^```", re.DOTALL | re.MULTILINE)


class Illustrated(str):
    """A tool's text, with images for the model to see, as data URLs."""

    images: Sequence[str] = ()


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    def __init__(self, function: Function, name: str | None = None) -> None:
        plain = function.func if isinstance(function, functools.partial) else function
        self.function = function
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

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A model's arguments, turned into the types that the function declares."""
        try:
            parsed = self._arguments.model_validate(arguments)
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
            raise TypeError(f"{self.name} was not run. {'; '.join(faults)}.") from None
        fields = self._arguments.model_fields.items()
        given = {str(f.alias): getattr(parsed, key) for key, f in fields if f.alias in arguments}
        return given | (parsed.model_extra or {})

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


class Toolbox:
    """With `nudge`, the result of work on files ends on a reminder that the model may answer."""

    def __init__(
        self, tools: Iterable[Tool], caller: Caller, *, images: bool = True, nudge: bool = False
    ) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._caller, self._images, self._nudge = caller, images, nudge
        self.schemas = [tool.schema for tool in self._tools.values()]

    def run_as_call(self, context: Context, code: str) -> None:
        """Small models often write code out instead of calling the tool. Make the call for them."""
        if code.strip() and not context.pending_calls and "run_python" in self._tools:
            context.assistant(tool_calls=[{"name": "run_python", "arguments": {"code": code}}])

    def dispatch(self, context: Context, call: ToolCall) -> Message:
        """The result or the error is recorded. A sandbox that cannot run also ends the run."""
        faults: list[SandboxError] = []

        def run(name: str, arguments: dict[str, Any]) -> Any:
            if not (tool := self._tools.get(name)):
                names = ", ".join(self._tools)
                raise LookupError(prompts.NO_SUCH_TOOL.format(name=name, names=names))
            try:
                result = tool(tool.checked(arguments))
            except SandboxError as fault:
                faults.append(fault)
                raise
            urls = result.images if isinstance(result, Illustrated) and self._images else ()
            result = str(result) if isinstance(result, Illustrated) else result
            if self._nudge and name in ("run_python", "write_file"):
                result = f"{result}{prompts.ENOUGH}"
            images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            return [{"type": "text", "text": result}, *images] if images else result

        self._caller.check()
        self._caller.tell("call", f"{call.name} {call.arguments}", context)
        result = context.dispatch(call, run)
        if faults:
            raise faults[0]
        self._caller.tell("error" if result.is_error else "result", result.content, context)
        return result


def code_in(reply: str) -> str:
    """The Python blocks of a reply."""
    return "\n".join(_FENCED.findall(reply))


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
