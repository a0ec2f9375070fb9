"""A prompt's entries: laid out from steps, whole or clipped, and shown again as messages."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from turnfold.events.core import Edit, Entry
from turnfold.events.sources import Section
from turnfold.fold import wording
from turnfold.fold.clip import clip, clip_arguments, shares, shrink
from turnfold.fold.items import Item, edited, edited_part
from turnfold.fold.steps import Piece, Step
from turnfold.formats.writer import PAUSE as PAUSING
from turnfold.messages import (
    Media,
    Message,
    Reasoning,
    Role,
    Text,
    ToolCall,
    ToolResult,
    document_text,
    text_of,
    text_of_all,
    words_of,
)
from turnfold.tokens import JOIN_OVERHEAD, MESSAGE_OVERHEAD, Count

PAUSE = Entry("pause", 12)
OPENING = 400
_IMAGES = 0.75
"""A clipped result keeps its images if they take no more than this share of its room."""
OUTDATED = 'outdated by a newer result, under the rule "latest"'
CLIPPED = "clipped, because it is too large for the budget"


def size(entries: Iterable[Entry]) -> int:
    return sum(entry.tokens for entry in entries)


@dataclass(slots=True)
class Laid:
    entries: list[Entry]
    open_ended: bool
    """Whether a notice may join its last entry."""
    ends_in_reply: bool = False

    @property
    def size(self) -> int:
        return size(self.entries)


def lay(step: Step, count: Count, *, room: int | None = None, moved: bool = False) -> Laid | None:
    """A step's entries, within `room` if that is given and can be done.

    A step is `moved` when what stood before it has changed, which voids its signed thinking.
    """
    if step.kind == "aside":
        return _lay_aside(step, count, room)
    pieces = list(step.pieces)
    edits = [_dropped_thinking(piece) if moved else {} for piece in pieces]
    sizes = [dict.fromkeys(changes, 0) for changes in edits]
    for place, exchange in enumerate((e for e in step.exchanges if e.result), len(step.said)):
        piece = pieces[place]
        if exchange.outdated and (stub := stub_for(piece.item, piece.parts[0], count)):
            edits[place][piece.parts[0]], sizes[place][piece.parts[0]] = stub
    unknown = sum(not exchange.result for exchange in step.exchanges)
    unknown_size = MESSAGE_OVERHEAD + count(wording.UNKNOWN) if unknown else 0
    if room is not None and not _clip(step, edits, sizes, room - unknown * unknown_size, count):
        return None
    made = iter(map(_entry, pieces, edits, sizes))
    entries = [next(made) for _ in step.said]
    results = [
        next(made)
        if each.result
        else Entry("unknown", unknown_size, text=wording.UNKNOWN, call_id=each.call.id)
        for each in step.exchanges
    ]
    last = pieces[-1]
    waits = sum(each.call.answered_later and not each.result for each in step.exchanges)
    # Some servers pair by position alone, so results go in their calls' order by default.
    if results and unknown == waits and all(p.item.as_given for p in pieces[len(step.said) :]):
        results.sort(key=lambda entry: (entry.seq, entry.parts or ()))
        last = max(pieces, key=lambda piece: piece.item.seq)
    entries += results
    if step.kind == "user" and not words_of(pieces[0].item.message.parts).strip():
        # Anthropic refuses a blank turn, so it is sent as a pause.
        entries = [replace(entries[0], tokens=max(entries[0].tokens, PAUSE.tokens))]
    if step.kind == "turn" and not step.exchanges:
        return Laid(entries, False, True)
    return Laid(entries, not (last.item.message.sealed or waits))


def _lay_aside(step: Step, count: Count, room: int | None) -> Laid | None:
    """A notice, which names the message's parts if its own format may send those instead."""
    (piece,), why = step.said, _why_aside(step)
    item, whole = piece.item, notice(_aside(piece), count)
    assert whole
    tokens = max(whole.tokens, piece.size)
    if item.as_given and not item.edits and (room is None or tokens <= room):
        why = "as it came in its own format, and a notice in the others"
        entry = replace(whole, tokens=tokens, seq=step.seq, parts=piece.parts, why=why)
        return Laid([entry], False)
    short = notice(_aside(piece), count, room, item.message.ref)
    return Laid([replace(short, seq=step.seq, why=why)], True) if short else None


def stub_for(item: Item, part: int, count: Count) -> tuple[str, int] | None:
    """What stands in for an outdated result, and its size, unless the result is the shorter."""
    text = wording.outdated(item.message.ref)
    return (text, tokens) if (tokens := count(text)) < item.tokens[part] else None


def system_entries(items: Iterable[Item]) -> list[Entry]:
    """The system prompt. A message that only repeats another is left out, unless it is meant."""
    entries: list[Entry] = []
    seen: set[str] = set()
    for item in items:
        parts = tuple(range(len(item.tokens))) if item.as_given else None
        if item.as_given or item.message.text not in seen:
            entries.append(Entry("system", item.size, item.seq, parts, item.edits or None))
        seen.add(item.message.text)
    return entries


def notice(section: Section, count: Count, room: int | None = None, ref: str = "") -> Entry | None:
    text: str | None = wording.notice(section)
    if room is not None and not section.required:
        text = shortened(section, room - MESSAGE_OVERHEAD, count, ref, wording.NOTICE + " ")
    if text is None:
        return None
    return Entry("notice", MESSAGE_OVERHEAD + count(text), text=text, why=section.note)


def shortened(
    section: Section, tokens: int, count: Count, ref: str = "", label: str = "", line: int = 1
) -> str | None:
    """The section within `tokens`, with at least some of its text."""

    def made(characters: int) -> str:
        text = clip(section.text, max(characters, 80), len, ref, line=line, opening=OPENING)
        return label + wording.section(replace(section, text=text or ""))

    whole = label + wording.section(section)
    if len(whole) <= tokens * 16 and count(whole) <= tokens:
        return whole
    return shrink(made, len(section.text), tokens, count)


def finish(laid: Sequence[Laid], notices: Iterable[Entry] = ()) -> list[Entry]:
    """The entries in order, with notices joined where they may be, and never ending on a reply."""
    entries: list[Entry] = []
    open_ended, ends_in_reply = False, False
    for step in (*laid, *(Laid([entry], True) for entry in notices)):
        first = step.entries[0]
        joins = open_ended and first.kind == "notice" and first.parts is None
        entries += [replace(first, joins=True)] if joins else step.entries
        open_ended, ends_in_reply = step.open_ended, step.ends_in_reply
    return [*entries, PAUSE] if ends_in_reply else entries


def opening_reply(entries: list[Entry]) -> list[Entry]:
    """Entries that open with the model's turn, counting the pause that Anthropic needs ahead."""
    return [replace(entries[0], tokens=entries[0].tokens + PAUSE.tokens), *entries[1:]]


def _aside(piece: Piece) -> Section:
    message = piece.item.message
    parts = [message.parts[index] for index in piece.parts]
    if message.role == "system":
        return Section(wording.SYSTEM, words_of(parts) or text_of_all(parts), quoted=False)
    return Section(wording.stray_title(message.ref), text_of_all(parts))


def _why_aside(step: Step) -> str:
    if step.said[0].item.message.role == "system":
        return "sent as a notice, because it came after the first turn"
    return "quoted in a notice, because no call was waiting for it"


def _dropped_thinking(piece: Piece) -> dict[int, Edit]:
    parts = ((index, piece.item.message.parts[index]) for index in piece.parts)
    return {index: "" for index, part in parts if isinstance(part, Reasoning) and not part.needed}


def _entry(piece: Piece, edits: dict[int, Edit], sizes: dict[int, int]) -> Entry:
    item = piece.item
    why = ""
    if edits and wording.outdated(item.message.ref) in edits.values():
        why = OUTDATED
    elif any(edits.values()):
        why = CLIPPED
    elif edits:
        why = "kept, without its reasoning"
    rewritten = {index: item.edits[index] for index in piece.parts if index in item.edits}
    if rewritten and not why:
        why = "kept, with internal ids replaced"
    tokens = item.size_of(piece.parts, sizes) if sizes else piece.size
    parts = None if piece.is_whole else piece.parts
    return Entry("message", tokens, item.seq, parts, rewritten | edits or None, why)


def _clip(
    step: Step,
    edits: list[dict[int, Edit]],
    sizes: list[dict[int, int]],
    room: int,
    count: Count,
) -> bool:
    """Fills in edits and sizes so that the parts share `room`, and says whether they can."""
    pieces = list(step.pieces)
    places = [(n, i) for n, piece in enumerate(pieces) for i in piece.parts if i not in edits[n]]
    wanted = [pieces[n].item.tokens[i] for n, i in places]
    overhead = sum(p.item.size_of(p.parts, dict.fromkeys(p.parts, 0)) for p in pieces)
    if room < overhead:
        return False
    pages = page_texts(step, count) if sum(wanted) > room - overhead else {}
    for at, (n, index) in enumerate(places):
        if page := pages.get((pieces[n].item, index)):
            wanted[at] = min(wanted[at], page[1])
    for (n, index), share in zip(places, shares(wanted, room - overhead), strict=True):
        if share >= pieces[n].item.tokens[index]:
            continue
        text, _ = pages.get((pieces[n].item, index), ("", 0))
        if not (clipped := _clipped(pieces[n].item, index, text, share, count)):
            return False
        edits[n][index], sizes[n][index] = clipped
    is_changed = False
    for n, index in places:
        # Signed thinking is void after a change in its own turn, too.
        item = pieces[n].item
        thinks = isinstance(item.message.parts[index], Reasoning)
        if is_changed and thinks and item.has_bound_thinking:
            edits[n][index], sizes[n][index] = "", 0
        is_changed = is_changed or index in edits[n]
    return True


def page_texts(step: Step, count: Count) -> dict[tuple[Item, int], tuple[str, int]]:
    """What would stand in for each of a step's web pages, and its size with any images."""
    texts = {}
    for (item, part), page in step.pages().items():
        text = shown = wording.page(item.message.ref, page.text)
        if isinstance(item.message.parts[part], Media):
            shown = wording.section(Section(wording.DOCUMENT, text))
        images = sum(item.pixels[part])
        texts[item, part] = text, item.tokens[part] if images else count(shown)
    return texts


def _clipped(item: Item, index: int, page: str, room: int, count: Count) -> tuple[Edit, int] | None:
    """What stands in for a part within `room`, and its size. A web `page` goes by that text."""
    part, ref = item.message.parts[index], item.message.ref
    if isinstance(part, ToolCall):
        name = count(part.name)
        arguments = clip_arguments(part, room - name, count, ref)
        return None if arguments is None else (arguments, name + count(arguments))
    if isinstance(part, Reasoning) and part.signed:
        return "", 0
    line = 0 if page else item.first_line(index)
    if document_text(part):
        document = Section(wording.DOCUMENT, page or text_of(part))
        quoted = shortened(document, room, count, ref, line=line)
        return None if quoted is None else (quoted, count(quoted))
    blocks = part.content if isinstance(part, ToolResult) else (part,)
    images = item.pixels[index]
    pixels = sum(tokens + JOIN_OVERHEAD for tokens in images if tokens)
    keeps_images = isinstance(part, ToolResult) and 0 < pixels <= room * _IMAGES and not all(images)
    pixels *= keeps_images
    whole = page or text_of_all(blocks)
    is_ask = item.message.role == "user" and isinstance(part, Text)
    if is_ask and (words := wording.without_quotes(whole)) != whole:
        whole = f"{words}\n{wording.left_out(ref)}"
    lost = (b for b, size in zip(blocks, images, strict=True) if not (keeps_images and size))
    if not all(isinstance(block, Text | Reasoning) or document_text(block) for block in lost):
        whole += "\n" + wording.TOO_LARGE
    text = clip(whole, room - pixels, count, ref, line=line, opening=OPENING)
    if text is None:
        return None
    if is_ask and not _opens_alike(text, whole):
        return None  # the thread does better
    if not keeps_images:
        return text, count(text)
    changes = [None if tokens else "" for tokens in images]
    changes[changes.index("")] = text
    return tuple(changes), pixels + count(text)


def _opens_alike(clipped: str, whole: str) -> bool:
    return clipped.lstrip().startswith(whole[:OPENING].lstrip()[:12].rstrip())


def show(entry: Entry, message_at: Callable[[int], Message]) -> Message:
    if entry.kind == "pause":
        return PAUSING
    if entry.kind == "unknown":
        return Message("tool", (ToolResult(entry.call_id, (Text(entry.text),)),))
    if entry.kind in ("system", "message"):
        return _recorded(entry, message_at(entry.seq))
    given = None if entry.parts is None else _recorded(entry, message_at(entry.seq))
    return Message("user", (Text(entry.text),), lasts=entry.lasts, stands_for=given)


def _recorded(entry: Entry, message: Message) -> Message:
    edits = entry.edits or {}
    if entry.kind == "system":
        return replace(edited(message, edits), declared=entry.parts is not None)
    if entry.kind == "message" and message.role == "system":  # an item that sets up the work
        message = replace(message, role="user")
    if entry.parts is None:
        return edited(message, edits)
    chosen = ((index, message.parts[index]) for index in entry.parts)
    parts = tuple(edited_part(part, edits[i]) if i in edits else part for i, part in chosen)
    role: Role = "tool" if parts and isinstance(parts[0], ToolResult) else message.role
    return replace(message, parts=parts, role=role, edited=bool(edits))


def show_all(entries: Iterable[Entry], message_at: Callable[[int], Message]) -> list[Message]:
    """As `show`, with each notice that joins merged in."""
    messages: list[Message] = []
    for entry in entries:
        if entry.joins:
            messages[-1] = _with(messages[-1], Text(entry.text))
        else:
            messages.append(show(entry, message_at))
    return messages


def _with(message: Message, text: Text) -> Message:
    if message.role != "tool":
        return replace(message, parts=(*message.parts, text))
    (result,) = message.tool_results
    return replace(message, parts=(replace(result, content=(*result.content, text)),))
