"""Shown values in the brief, and the notes tool."""

import json
from collections.abc import Iterator, Sequence
from typing import cast

from turnfold.errors import InvalidInput
from turnfold.events.log import Log, Record
from turnfold.events.sources import Section, Source
from turnfold.messages import Json
from turnfold.state.own_calls import NOTES_TOOL, call_key, has_call, took_back_since
from turnfold.state.values.events import Added, Choices, Hidden, Shown
from turnfold.state.values.values import append, as_json, history, stands, value_of
from turnfold.state.visibility import Setup, is_taken_back
from turnfold.text import shorten
from turnfold.tokens import o200k

LONGEST_NOTE = 2_000
LONGEST_NOTE_KEY = 100

_TITLE = "Saved values"
_AROUND_THE_VALUES = 40
"""The tokens of the title, the fence and the two sentences that offer a recall."""
_LEAST_TOKENS = 60
_TOOL: Json = {
    "type": "function",
    "function": {
        "name": NOTES_TOOL,
        "description": (
            "Save a short fact under a key. It stays in view when earlier steps are folded. "
            "The same key replaces it; empty text removes it."
        ),
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string"}, "text": {"type": "string"}},
            "required": ["key", "text"],
        },
    },
}


class ValueSource(Source):
    tool = _TOOL

    def __init__(self, log: Log) -> None:
        self._log = log

    def sections(self, context: str, tokens: int) -> list[Section]:
        return self._section(context, self._shown(), tokens)

    def notices(
        self, context: str, since: int, unsent: Sequence[Record], tokens: int
    ) -> list[Section]:
        choices = self._log.view(Choices)
        if choices.last_shown <= since:
            return []
        news = [key for key, (seq, to) in choices.shown.items() if seq > since and to != context]
        return self._section(context, news, tokens)

    def withdrawn(self, context: str, since: int) -> str:
        log, choices = self._log, self._log.view(Choices)
        if choices.last_withdrawn > since:
            return "a value was hidden"
        # This context may have been told of a note that another has taken back since.
        for writer in choices.writers - {context}:
            if took_back_since(log, writer, since):
                told = log.read("values", "", upto=since)
                notes = (r for r in told if getattr(r.event, "known_to", "") == writer)
                if any(is_taken_back(log, note.seq, writer) for note in notes):
                    return "a note was taken back"
        return ""

    def answer(self, context: str, arguments: Json) -> str:
        key, text = arguments.get("key"), arguments.get("text")
        if not isinstance(key, str) or not 0 < len(key := key.strip()) <= LONGEST_NOTE_KEY:
            raise InvalidInput(f"Give 'key' as a name of up to {LONGEST_NOTE_KEY} characters.")
        if text is None:
            raise InvalidInput("Give 'text': the fact to save.")
        if len(text := _as_text(text)) > LONGEST_NOTE:
            raise InvalidInput(f"A note can have {LONGEST_NOTE} characters. Save a shorter one.")
        last = next(history(self._log, key), None)
        shown = key in self._shown()
        is_taken = not cast(Added, last.event).note if last else shown
        if is_taken:
            raise InvalidInput("That key belongs to the application. Use another.")
        if text.strip():
            append(self._log, Added(key, 1, value=text, note=True), context)
            self._log.emit(Shown(key, known_to=context))
            return "Saved."
        if not shown:
            raise InvalidInput("There is no such note to remove. To save one, give its 'text'.")
        self._log.emit(Hidden(key, context=context))
        return "Removed."

    def recall(self, ref: str) -> str | None:
        seq = self._log.seq_of(ref)
        if not seq or not isinstance(self._log.get(seq).event, Shown):
            return None
        return "\n".join(self._lines(self._shown()))

    def _shown(self) -> list[str]:
        """The keys in the brief. Taking back the turn that removed a note restores the note."""
        choices = self._log.view(Choices)
        restored = (key for key, when in choices.unnoted.items() if is_taken_back(self._log, *when))
        return [*restored, *choices.shown]

    def _may_see(self, context: str, record: Record) -> bool:
        """A history that a framework filtered gets no note that the filter took out of it."""
        event = cast(Added, record.event)
        if event.note and event.context != context and self._log.view(Setup, context).private:
            return has_call(self._log, context, call_key(event.name, event.value))
        return stands(self._log, record)

    def _lines(self, keys: Sequence[str], context: str = "main") -> Iterator[str]:
        for key in keys:
            seen = (record for record in history(self._log, key) if self._may_see(context, record))
            if record := next(seen, None):
                text = _as_text(value_of(self._log, record))
                yield f"{key}: {text}".replace("\n", "\n  ")

    def _section(self, context: str, keys: list[str], tokens: int) -> list[Section]:
        """The most recent values that fit. Only when room is short is a long one cut."""
        room = max(tokens - _AROUND_THE_VALUES, _LEAST_TOKENS)
        lines: list[str] = []
        whole = True
        for place, line in enumerate(self._lines(keys[::-1], context)):
            share = max(_LEAST_TOKENS, room // min(3, len(keys) - place))
            if len(line) > share * 16 or o200k(line) > share:
                line, whole = _opening(line, share), False
            if (room := room - o200k(line) - 1) < 0 and lines:
                whole = False
                break
            lines.append(line)
        if not lines:
            return []
        ref = self._log.ref(self._log.view(Choices).last_shown)
        # A recall gives every note, which is more than a private history may see.
        whole = whole or self._log.view(Setup, context).private
        advice = "" if whole else f"Some are cut or left out. Recall ref {ref} for all of them."
        return [Section(_TITLE, "\n".join(reversed(lines)), advice)]


def _opening(line: str, tokens: int) -> str:
    """About this many tokens of it. The fold sees to it that the whole section fits."""
    cut = shorten(line, tokens * 4)
    if (size := o200k(cut)) > tokens:
        cut = shorten(cut, len(cut) * tokens // size)
    # Half a word could be half an internal id, which nothing would then recognise.
    words, _, last = cut.rpartition(" ")
    return f"{words} …" if words and last.endswith("…") and len(last) < 80 else cut


def _as_text(value: object) -> str:
    shown = as_json(value)
    return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)
