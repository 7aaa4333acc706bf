"""What an export stores. docs/exports.md describes it for readers."""

import gzip
import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from mtk_assets.dataset.settings import Format
from mtk_assets.dataset.spelling import Spelling, Stream
from mtk_assets.dataset.versions import INFO
from mtk_assets.errors import InputError, brief
from mtk_assets.sources.columns import column_value, printable
from mtk_assets.tables.format import Recipe

FORMAT_VERSION = 3
STAND_IN_NOTICE = "These ids come from stand-in weights, which no real model shares."
STAND_IN_FILE = "STAND_IN_WEIGHTS.txt"  # says so beside the shards

SPLITS = ("train", "val", "test")
MARKERS = 2  # one before each block, and one after

TEXT, FRAMING = "text", "framing"  # a user's text, and a template's own, which may hold special tokens
Span = tuple[str, str | int]  # one of those and its string, or a stream and the number of frames in its next block


def fill_template(
    parts: Iterable[tuple[str, str | None]], text: str, columns: Mapping[str, Any], blocks: Mapping[str, list[Span]]
) -> list[Span]:
    """The spans of a sample or a prompt. A part is framing and the field after it, and `blocks` fill media fields."""
    spans: list[Span] = []
    for framing, name in parts:
        spans.append((FRAMING, framing))
        if name and name in blocks:
            spans += blocks[name]
        elif name:
            value = text if name == TEXT else column_value(columns, name)
            if isinstance(value, float) and value.is_integer():  # one 2.5 in a column makes its 2 a float
                value = int(value)
            spans.append((TEXT, "" if value is None else printable(str(value))))
    return [span for span in spans if span[1]]


def split_of(shard: str) -> str:
    return shard.split(".")[0].split("-")[0]


def array_part(stream: Stream) -> str:
    """Format 1 named the parts of its two streams after their tokenizers."""
    return {"video": "cosmos", "speech": "whispervq"}.get(stream, stream) + ".npy"


@dataclass(frozen=True)
class Window:
    """One sample: a stretch of one source. All but `ids` is its `json` part."""

    source: str
    digest: str
    sound: str | None  # the separate audio file, if there is one
    start: float
    end: float
    chunk_starts: list[float]
    sequence: list[Span]
    text: str
    media_key: str | None  # the sample that holds the source's bytes
    ids: dict[Stream, np.ndarray]  # (frames, ...), for the streams that it has
    stand_in: bool = False  # whether its ids come from stand-in weights. From format 3 on.

    def spans(self) -> Iterator[tuple[str, str | np.ndarray]]:
        """The sequence, with each block's ids. No span is empty."""
        taken = Counter[str]()
        for kind, value in self.sequence:
            if isinstance(value, str):
                yield kind, value
            else:
                yield kind, self.ids[kind][taken[kind] : taken[kind] + value]
                taken[kind] += value

    @property
    def has_text(self) -> bool:
        return any(kind == TEXT for kind, _ in self.sequence)

    @property
    def media_length(self) -> int:
        """The number of its ids and markers, which is what max_tokens limits."""
        return sum(ids.size + MARKERS for _, ids in self.spans() if not isinstance(ids, str))

    @property
    def length(self) -> int:
        """The most tokens that it can take: its media, one for each byte of text, and the end token."""
        return self.media_length + sum(len(text.encode()) for _, text in self.sequence if isinstance(text, str)) + 1

    def spelled(self, spelling: Spelling) -> str:
        """Text that looks like a media token is left out, since no reader could tell it from one."""
        words = []
        for is_text, grouped in groupby(self.spans(), lambda span: isinstance(span[1], str)):
            spans: list[tuple[str, Any]] = list(grouped)
            if not is_text:
                for stream, ids in spans:
                    (begin, end), numbers = spelling.markers[stream], spelling.numbers(stream, ids).tolist()
                    words += [begin, *map(spelling.pattern(stream).format, numbers), end]
                continue
            if spelling.lookalike.search(text := "".join(value for _, value in spans)):
                text = "".join(value for kind, value in spans if kind == FRAMING)
            words += [text] if text else []
        return spelling.separator.join(words)

    def to_parts(self, spelling: Spelling) -> dict[str, bytes]:
        facts = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "ids"}
        parts = {"json": json.dumps(facts).encode()}
        for stream, ids in self.ids.items():
            np.save(buffer := io.BytesIO(), ids)
            parts[array_part(stream)] = buffer.getvalue()
        return parts | {"txt.gz": gzip.compress(self.spelled(spelling).encode(), compresslevel=6, mtime=0)}

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> "Window":
        facts = json.loads(parts["json"])
        streams = [kind for kind, value in facts.get("sequence", ()) if isinstance(value, int)]
        streams = streams or [stream for stream in ("video", "speech") if array_part(stream) in parts]
        ids = {stream: np.load(io.BytesIO(parts[array_part(stream)])) for stream in dict.fromkeys(streams)}
        if "sequence" not in facts:  # format 1
            counts = facts.pop("speech_per_chunk")
            blocks = [block for count in counts for block in (("video", 1), ("speech", count))]
            spans = [(TEXT, facts["text"]), *blocks, ("speech", len(ids.get("speech", ())) - sum(counts))]
            facts["sequence"] = [span for span in spans if span[1]]
        return cls(**facts, ids=ids)


class Shard(BaseModel, frozen=True):
    samples: int
    bytes: int
    sha256: str
    longest: int | None = None  # the greatest `Window.length`, from format 3 on


class TableVersion(BaseModel, frozen=True):
    location: str  # a real path, or a URL
    version: int
    digest: str | None = None  # the manifest's, by which a table that was moved is known


class Info(BaseModel, frozen=True):
    """An export's mtk.json. Exports of equal input are equal in every byte but those of `tables`."""

    format_version: int
    format: Format = "energon"
    digest: str  # of the shards
    tables: dict[str, TableVersion]  # by stream, and then STREAM.2 and so on where a stream has several
    recipes: dict[str, Recipe]  # likewise
    stand_in: bool
    spelling: Spelling
    template: list[tuple[str, str | None]] | None = None  # framing, and the field after it. From format 3 on.
    samples: dict[str, int]  # by split
    counts: dict[str, int]
    shards: dict[str, Shard]


def read_info(path: str | Path) -> Info:
    """An export's description, once its shards are known to be all there."""
    folder = Path(path).resolve()
    file = folder / INFO
    try:
        stored = json.loads(file.read_bytes())
        if (found := stored["format_version"]) > FORMAT_VERSION:
            raise InputError(file, f"has format {found}, and this mtk reads up to {FORMAT_VERSION}. Upgrade mtk.")
        info = Info.model_validate(stored)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(folder, f"has no {INFO}, so it is not the output of `mtk dataset export`.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(file, f"is damaged ({brief(error)}). Export again.") from None
    for name, shard in info.shards.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != shard.bytes:
            raise InputError(folder / name, "is missing, or not as it was exported. Export again.")
    return info
