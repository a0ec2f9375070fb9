"""Running a tool call at most once, and recording whatever comes of it."""

import inspect
import os
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

from msgspec.structs import replace

from turnfold.conversation import own_tools
from turnfold.conversation.core import Core
from turnfold.conversation.recorder import Recorder
from turnfold.errors import InvalidInput, NotFound
from turnfold.events.core import CallStarted
from turnfold.fold import wording
from turnfold.formats.blocks import as_text, read_content
from turnfold.formats.call_ids import LATE, given_id
from turnfold.formats.plain import field_of, plain
from turnfold.formats.reader import read
from turnfold.messages import (
    OWN_TOOLS,
    READING_TOOLS,
    Json,
    Media,
    Message,
    Text,
    ToolCall,
    arguments_of,
)
from turnfold.state.history import Call, backwards, message_of

_running: dict[str, "Started"] = {}
"""The calls that this process is running now. Any other that has started was cut off."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)


def tool_message(content: Any, name: str | None, call_id: str | None, is_error: bool) -> Json:
    if isinstance(content, list | tuple) and not _is_blocks(data := plain(content, "content")):
        content = as_text(data)
    fields = {"name": name, "tool_call_id": call_id, "is_error": is_error}
    return {"role": "tool", "content": content, **{k: v for k, v in fields.items() if v}}


class Started:
    """A call that is recorded as begun. Others wait for it until it is released."""

    def __init__(self, record: Callable[[Any, bool], Message], name: str, arguments: Json) -> None:
        self.name, self.arguments = name, arguments
        self.runner = uuid.uuid4().hex[:12]
        self.done = Future[None]()
        self.done.set_running_or_notify_cancel()  # a waiter's cancelling must not reach it
        self.answer = ""
        """What an attempt made inside the call has come to. It is the result if none is given."""
        self._record = record

    def finish(self, output: Any) -> Message:
        return self._record(self.answer if output is None else _as_content(output), False)

    def fail(self, error: Exception) -> Message:
        return self._record(f"{type(error).__name__}: {error}", True)

    def release(self) -> None:
        if _running.pop(self.runner, None):
            self.done.set_result(None)


def running(call: Call) -> Started | None:
    """The call, if this process is running it now."""
    return _running.get(call.runner)


class Dispatcher:
    def __init__(self, core: Core, recorder: Recorder) -> None:
        self._core, self._log, self._context = core, core.log, core.context
        self._recorder = recorder

    def dispatch(self, call: Any, run: Callable[[str, Json], Any] | None) -> Message:
        if inspect.iscoroutinefunction(run):
            raise InvalidInput(_IS_ASYNC)
        started = self.start(call, can_run=callable(run))
        if isinstance(started, Message):
            return started
        try:
            try:
                output = cast(Callable[..., Any], run)(started.name, started.arguments)
            except Exception as error:
                return started.fail(error)
            if inspect.iscoroutine(output):
                output.close()
                raise InvalidInput(_IS_ASYNC)
            return started.finish(output)
        finally:
            started.release()

    def start(self, given: Any, *, can_run: bool) -> Message | Started:
        """As `begin`, waiting for a run of the same call that is under way."""
        while isinstance(begun := self.begin(given, can_run=can_run), Future):
            begun.result()
        return begun

    def begin(self, given: Any, *, can_run: bool) -> Message | Started | Future[None]:
        """The result, if the call needs no running; else the call, now marked as started.

        If this process is running it already: a future to wait for, before asking again.
        """
        with self._log.writing():
            call, state = self._find(given)
            if state.result:
                return message_of(self._log.get(state.result))
            if other := running(state):
                return other.done
            arguments = arguments_of(call)
            if refusal := self._objection(call, state, arguments):
                return self._answer(call, refusal, True)
            assert arguments is not None
            if call.name in OWN_TOOLS and call.name not in READING_TOOLS:
                return self._own(call, arguments)  # its change commits with its result
            if call.name not in OWN_TOOLS:
                if not can_run:
                    raise InvalidInput(f"dispatch needs a function to run '{call.name}' with.")
                started = Started(partial(self._finish, call, state.seq), call.name, arguments)
                self._log.emit(CallStarted(self._context, call.id, started.runner))
                _running[started.runner] = started
                return started
        return self._own(call, arguments)  # a long search must not shut writers out

    def _objection(self, call: ToolCall, state: Call, arguments: Json | None) -> str:
        if state.runner:
            return wording.UNKNOWN
        refusals = (source.refusal(self._context, call) for source in self._core.sources())
        return next(filter(None, refusals), "") or ("" if arguments is not None else _BAD_JSON)

    def _own(self, call: ToolCall, arguments: Json) -> Message:
        text, failed = own_tools.answer(self._core, call.name, arguments)
        content = (
            text if failed else own_tools.with_pictures(self._core, call.name, arguments, text)
        )
        with self._log.writing():
            if result := self._find(call)[1].result:
                return message_of(self._log.get(result))
            return self._answer(call, content, failed)

    def _finish(self, call: ToolCall, seq: int, content: Any, is_error: bool) -> Message:
        """Record what the call made at `seq` returned.

        While it ran, another process may have answered it, or a rewind have hidden it. The output
        then answers no call, and reaches the model as a notice.
        """
        with self._log.writing():
            try:
                state = self._find(call)[1]
                is_waiting = state.seq == seq and not state.result
            except NotFound:
                is_waiting = False
            answered = call if is_waiting else replace(call, id=LATE + call.id)
            return self._answer(answered, content, is_error)

    def _answer(self, call: ToolCall, content: Any, is_error: bool) -> Message:
        try:
            messages = read(tool_message(content, call.name, call.id, is_error))
        except InvalidInput as error:
            text = f"The tool ran, but its output cannot be recorded: {error}"
            messages = read(tool_message(text, call.name, call.id, True))
        return self._recorder.record(messages)[0]

    def _find(self, given: Any) -> tuple[ToolCall, Call]:
        """The recorded call that `given` names, and how it stands."""
        call_id, history = _id_of(given), self._core.history

        def is_it(call: ToolCall) -> bool:
            if isinstance(given, ToolCall):  # a later turn may use the id again
                return replace(call, raw=None) == replace(given, raw=None)
            return call.id == call_id

        # An SDK's call has the id that the server gave, which others of its reply may share.
        is_sdks = not isinstance(given, ToolCall | str)
        named = [
            (cast(ToolCall, message_of(self._log.get(state.seq)).parts[state.part]), state)
            for state in history.calls
            if call_id == state.id or (is_sdks and call_id == given_id(state.id))
        ]
        if found := [pair for pair in named if is_sdks or is_it(pair[0])]:
            return min(found, key=lambda pair: _rank(given, *pair)) if found[1:] else found[0]
        result = 0
        for record in backwards(self._log, history.spans):
            message = message_of(record)
            if any(answer.call_id == call_id for answer in message.tool_results):
                result = record.seq
            for call in filter(is_it, message.tool_calls):
                # The model has moved on from this call, so it is too late to run it.
                return call, Call(call.id, call.name, record.seq, 0, result, "too late")
        raise NotFound(f"No call has the id {call_id!r}. Append the model's reply first.")


def _rank(given: Any, call: ToolCall, state: Call) -> tuple[bool, bool, bool]:
    """Among calls that share an id, lowest for the one that says the same and has not yet run."""
    inner = field_of(given, "function") or given
    said = field_of(inner, "arguments") or field_of(inner, "input") or ""
    same = said in (call.arguments, arguments_of(call)) and field_of(inner, "name") == call.name
    return not same, bool(state.result), bool(state.runner)


_IS_ASYNC = "run is async: use `await conversation.aio.dispatch(...)`."
_BAD_JSON = "The arguments are not a valid JSON object, so the tool was not run. Call it again."


def _id_of(call: Any) -> str:
    call_id = call if isinstance(call, str) else field_of(call, "call_id") or field_of(call, "id")
    if not isinstance(call_id, str):
        raise InvalidInput("dispatch takes one of pending_calls, an SDK's tool call, or its id.")
    return call_id


def _as_content(output: Any) -> Any:
    """Text and content blocks as they are; other data as JSON; anything else as it prints."""
    if output is None or isinstance(output, str):
        return output or ""
    if isinstance(output, bytes):
        return output.decode("utf-8", "surrogateescape")
    try:
        data = plain(output, "output")
    except InvalidInput:
        return str(output)
    return data if isinstance(data, list) else as_text(data)


def _is_blocks(items: list[Any]) -> bool:
    """Whether a list is content blocks, and not data that happens to have a field "type"."""
    if not all(isinstance(item, dict) for item in items):
        return False
    try:
        parts = read_content(items, "openai", "content")
    except InvalidInput:
        return False
    return bool(parts) and all(
        isinstance(p, Text) or (isinstance(p, Media) and p.url) for p in parts
    )
