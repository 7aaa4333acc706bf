"""The order and framing of a sample's text and media."""

from collections.abc import Collection, Mapping
from string import Formatter
from typing import Any

from mtk_assets.dataset.format import FRAMING, TEXT, Span
from mtk_assets.dataset.spelling import Spelling, Stream
from mtk_assets.errors import InputError

DEFAULT = "{text}{media}"


class Template:
    """Parsed once. What fills a field is never parsed, so a user's text stays text."""

    def __init__(self, text: str, spelling: Spelling, audio: Collection[Stream], columns: Collection[str]) -> None:
        try:
            parsed = list(Formatter().parse(text.replace("\\n", "\n")))
        except ValueError as error:
            raise InputError("template", f"cannot be read: {error}. Write a brace itself as {{{{ or }}}}.") from None
        groups = {"audio": set(audio)} | {stream: {stream} for stream in spelling.streams}
        known = [TEXT, "media", *groups, *columns]
        self.parts: list[tuple[str, str | None]] = []  # framing, and the field after it
        for framing, name, style, conversion in parsed:
            if name is not None and (name not in known or style or conversion):
                raise InputError("template", f"has a field that is not one of {', '.join(f'{{{n}}}' for n in known)}.")
            if self.parts and self.parts[-1][1] is None:  # the parser stops at each doubled brace
                framing = self.parts.pop()[0] + framing
            self.parts.append((framing, name))
        if token := spelling.lookalike.search("".join(framing for framing, _ in self.parts)):
            raise InputError("template", f"holds the media token {token[0]}. Each block gets its markers by itself.")

        names = [name for _, name in self.parts if name]
        self.fields = set(names)
        self.streams = groups | {"media": set(spelling.streams).difference(*(groups.get(n, ()) for n in names))}
        for stream in spelling.streams:
            if (count := sum(stream in self.streams.get(name, ()) for name in names)) != 1:
                cause = f"has {count} places for the {stream} ids, and needs one: {{{stream}}} or {{media}}."
                raise InputError("template", cause)

    def sequence(self, blocks: list[Span], text: str, columns: Mapping[str, Any]) -> list[Span]:
        spans: list[Span] = []
        for framing, name in self.parts:
            spans.append((FRAMING, framing))
            if name in self.streams:
                spans += [block for block in blocks if block[0] in self.streams[name]]
            elif name:
                value = text if name == TEXT else columns.get(name)
                spans.append((TEXT, "" if value is None else str(value)))
        return [span for span in spans if span[1]]
