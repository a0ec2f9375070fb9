"""The brief: pins, the user's own words, and the sections that state contributes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from turnfold.events.core import Entry, Mention
from turnfold.events.sources import Section
from turnfold.fold import wording
from turnfold.fold.clip import shares, shrink
from turnfold.fold.items import Item
from turnfold.fold.laying import shortened, size
from turnfold.messages import Media, Message, Text, words_of
from turnfold.tokens import JOIN_OVERHEAD, MESSAGE_OVERHEAD, Count

_LEAST_ASK = 90
"""Enough for a title and a message's opening."""
_LABEL = 60
"""Enough for an attachment's name."""


@dataclass(frozen=True)
class Brief:
    """`opening` seldom changes from one fold to the next: the pins and the first message."""

    opening: list[str]
    rest: list[str]
    mentions: list[Mention]
    note: str
    count: Count

    @cached_property
    def whole(self) -> list[Entry]:
        return _entries(self.opening + self.rest, self.count, self.note)

    @property
    def halves(self) -> tuple[list[Entry], list[Entry]]:
        """For a digest's lasting layer to stand between, where the rest cannot spoil its cache."""
        if not self.rest:
            return self.whole, []
        return _entries(self.opening, self.count), _entries(self.rest, self.count, self.note)


def least_brief(sections: Sequence[Section], count: Count) -> int:
    """The size of a brief that holds only what it must."""
    required = [wording.section(section) for section in sections if section.required]
    return size(_entries(required, count))


def write_brief(
    sections: Sequence[Section],
    asks: Sequence[Item],
    count: Count,
    *,
    for_sections: int,
    for_main_asks: int = 0,
    for_other_asks: int = 0,
    latest: int = 0,
) -> Brief:
    """`asks` are the user's folded messages, oldest first. `latest` is the `seq` of the newest."""
    pins = [wording.section(section) for section in sections if section.required]
    words, mentions = _words(asks, latest, for_main_asks, for_other_asks, count)
    optional = [section for section in sections if not section.required]
    wanted = [count(wording.section(section)) + JOIN_OVERHEAD for section in optional]
    state, notes = [], [section.note for section in sections if section.note]
    for section, want, share in zip(optional, wanted, shares(wanted, for_sections), strict=True):
        if text := shortened(section, share - JOIN_OVERHEAD, count):
            state.append(text)
        if share < want:
            notes.append(f"{section.title} was {'shortened' if text else 'left out'} to fit.")
    return Brief([*pins, *words[:1]], [*words[1:], *state], mentions, " ".join(notes), count)


def _entries(blocks: list[str], count: Count, why: str = "") -> list[Entry]:
    text = "\n\n".join([wording.BRIEF, *blocks])
    return [Entry("brief", MESSAGE_OVERHEAD + count(text), text=text, why=why)] if blocks else []


def _words(
    asks: Sequence[Item], latest: int, for_main: int, for_others: int, count: Count
) -> tuple[list[str], list[Mention]]:
    """The first and the latest message, clipped if need be, then the others, shortest first."""
    has_latest = any(ask.seq == latest for ask in asks)
    asks = [own for ask in asks for own in _unwrapped(ask, count)]
    users = [ask for ask in asks if ask.message.role == "user"]
    systems = [ask for ask in asks if ask.message.role == "system"]
    places = dict.fromkeys(systems[:1] + systems[-1:], "earlier")
    places |= {ask: "latest" for ask in users[-1:] if has_latest}
    places |= dict.fromkeys(users[:1], "first")
    chosen: dict[Item, tuple[str, bool]] = {}

    def wish(ask: Item) -> tuple[Section, int]:
        message = ask.message
        parts = [i for i, part in enumerate(message.parts) if isinstance(part, Text | Media)]
        sizes = {i: _LABEL for i in parts if isinstance(message.parts[i], Media)}
        title = wording.ask_title(message.role, message.ref, places.get(ask, "earlier"))
        return Section(title, words_of(message.parts), quoted=False), ask.size_of(parts, sizes) + 16

    def take(ask: Item, room: int) -> int:
        section, _ = wish(ask)
        text = shortened(section, room - JOIN_OVERHEAD, count, ask.message.ref)
        text = text or _opening(section, room - JOIN_OVERHEAD, count)
        if text:
            chosen[ask] = text, text == wording.section(section)
        return count(text) + JOIN_OVERHEAD if text else 0

    wanted = [wish(ask)[1] for ask in places]
    used = sum(map(take, places, shares(wanted, for_main)))
    room = min(for_others + (for_main - used) // 3, for_main + for_others - used)
    others = sorted((ask for ask in asks if ask not in places), key=lambda a: (wish(a)[1], -a.seq))
    for place, ask in enumerate(others):
        want = wish(ask)[1]
        if room < min(want, _LEAST_ASK):
            break
        room -= take(ask, want if want <= room else max(_LEAST_ASK, room // (len(others) - place)))
    blocks = [chosen[ask][0] for ask in asks if ask in chosen]
    if blocks and len(blocks) < len(asks):
        blocks.append(wording.ASKS_LEFT_OUT)
    return blocks, [
        Mention(ask.seq, "brief" if whole else "brief-clipped")
        for ask, (_, whole) in chosen.items()
    ]


def _opening(section: Section, tokens: int, count: Count) -> str | None:
    """The first few words, for when there is no room even for a clip's mark."""

    def cut(length: int) -> str:
        return wording.section(replace(section, text=section.text.lstrip()[: length + 12] + "…"))

    return shrink(cut, 80, tokens, count)


def _unwrapped(ask: Item, count: Count) -> list[Item]:
    """The ask, or if it is part of a prompt that came back as history, the asks inside it."""
    message = ask.message
    texts = [part.text for part in message.parts if isinstance(part, Text)]
    found = [wording.asks_in(message.role, text) for text in texts]
    if all(inner is None for inner in found):
        return [ask]
    return [
        Item(ask.seq, Message(role, (Text(words),), ref=message.ref), count)
        for text, inner in zip(texts, found, strict=True)
        for role, words in ([(message.role, text)] if inner is None else inner)
    ]
