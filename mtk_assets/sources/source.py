"""A source, what a corpus says of it, and the choices by which a corpus is read."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mtk_assets.core.digests import Fault, digest_of
from mtk_assets.core.files import File
from mtk_assets.errors import InputError
from mtk_assets.media.blocks import Channel, Measurements
from mtk_assets.media.file import HEADERLESS

Modality = Literal["video", "audio"]
MEASURED = ("seconds", "peak_db", "rms_db", "clipped_share", "chars_per_second")  # the columns of every audio source


@dataclass(frozen=True)
class ReadOptions:
    channel: Channel | Literal["each"] = 0  # The settings default to "auto". A table that names no channel had 0.
    where: str | None = None
    limit: int | None = None
    media_column: str | None = None
    text_column: str | None = None
    allow_missing_text: bool = False


DEFAULT_OPTIONS = ReadOptions()


def is_missing(value: Any) -> bool:
    """pandas writes an empty cell as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


class Span(NamedTuple):
    """A segment of a file, in seconds from its first frame or sample."""

    offset: float
    duration: float | None = None  # None runs to the end
    rounded: bool = False  # True if the duration may just be the whole file's, rounded, as NeMo's is
    overrun: float = 0.1  # seconds by which it may pass the file's end, since manifests round their times

    @property
    def end(self) -> float:
        return float("inf") if self.duration is None else self.offset + self.duration


class Member(NamedTuple):
    """Media inside a shard."""

    position: int  # in a tar, the offset of its bytes. In a Parquet file, its row.
    size: int
    suffix: str
    digest: str
    column: str = ""  # in a Parquet file


class Cue(NamedTuple):
    """Timed text, in seconds from the source's first frame or sample."""

    start: float
    end: float
    text: str


@dataclass(frozen=True, slots=True)
class Record:
    """What a table keeps of a source, besides its rows."""

    text: str = ""
    cues: tuple[Cue, ...] = ()
    columns: dict[str, Any] = field(default_factory=dict)
    media: str = ""  # the digest of its content and span, which a video and its own audio share
    measured: dict[str, float | None] = field(default_factory=dict)  # MEASURED. Empty for video, and in old tables.


def with_pace(measured: dict[str, float | None], text: str) -> dict[str, float | None]:
    """The measured columns, with the `chars_per_second` of this text. It is None for no text."""
    seconds = measured["seconds"]
    return measured | {"chars_per_second": round(len(text) / seconds, 2) if text and seconds else None}


@dataclass(slots=True)
class Row:
    """One entry of a manifest or a shard, or the files beside one source, as a layout gives it."""

    name: str = ""  # a member's name in its shard, "line 12" or "row 12". Empty for the shard itself.
    line: int | None = None  # its number in a manifest
    paths: tuple[str, ...] = ()  # where its media may be
    key: str = ""  # the path or id as the manifest has it
    member: Member | None = None
    span: Span | None = None
    channel: int | Literal["mix"] | None = None
    text: str = ""  # from a text file, which wins over a column
    subtitles: dict[str, list[Cue]] = field(default_factory=dict)  # by language, which may be ""
    columns: dict[str, Any] = field(default_factory=dict)
    literals: dict[str, str] = field(default_factory=dict)  # by column: a float as it was written, such as 1.50
    fault: str = ""  # why its media cannot be used
    doubt: str = ""  # why its text may not be what is said in its media
    text_fault: tuple[str, str] | None = None  # a file with its text that cannot be read, and why

    @property
    def written(self) -> str:
        return self.key or "".join(self.paths[:1])


@dataclass(slots=True)
class Source:
    """A media file, a folder of frames or a shard's member, or a segment or a channel of one."""

    name: str  # its path under the root, with forward slashes
    location: str
    files: tuple[File, ...] = ()  # as they were before the digest was taken; a folder's frames are in order
    note: str = ""
    error: Fault | None = None  # why it cannot be read, if that is known before decoding
    digest: str = ""
    member: Member | None = None  # then its one file is the shard
    span: Span | None = None
    channel: Channel | None = None  # None until the run's options set it. A decoder takes None as 0.
    content: str = ""  # the digest of its bytes alone
    origin: str = ""  # the manifest and line that name it, for messages
    entry: str = ""  # MANIFEST:LINE, which becomes its name if that line is rejected
    sidecars: tuple[tuple[str, File], ...] = ()  # the text files beside a loose file, each with its kind
    text: str = ""
    cues: tuple[Cue, ...] = ()
    columns: dict[str, Any] | None = None
    text_fault: InputError | None = None  # This stops an export, but not tokenizing.
    measured: Measurements | None = None  # once its audio has been decoded, by this run or an earlier one
    session: Any = None  # its isolated.Session, while it is being read together with others
    next_offset: float | None = None  # of the session's next source, if there is one

    @property
    def is_folder(self) -> bool:
        return not self.member and (not self.files or self.files[0].location != self.location)

    @property
    def paths(self) -> list[Path]:
        """Its files, which must be on a disk."""
        return [Path(file.location) for file in self.files]

    @property
    def size(self) -> int:
        return self.member.size if self.member else sum(file.size for file in self.files)

    @property
    def media(self) -> str:
        """The digest of its content and span, without its channel. Where there is no header, the codec counts too."""
        suffix = self.member.suffix if self.member else os.path.splitext(self.files[0].name if self.files else "")[1]
        parts = [*(self.span or ())[:3], *HEADERLESS.get(suffix.lower(), ())]
        return digest_of([self.content, *parts]) if parts and self.content else self.content

    @property
    def record(self) -> Record:
        """A column with one of mtk's names gets a prefix. The one that merely holds the text is left out."""
        columns = {}
        for name, value in (self.columns or {}).items():
            if name.lower() not in ("source", "text"):
                columns[name] = value
            elif name.lower() == "source" or (value and not is_missing(value) and str(value).strip() != self.text):
                columns[f"corpus_{name.lower()}"] = value
        return Record(self.text, self.cues, columns, self.media)

    def set_content(self, digest: str) -> None:
        """A plain file's digest is that of its bytes, whether it is loose or in a shard."""
        self.content = digest
        self.digest = self.digest_with(self.channel)

    def digest_with(self, channel: Channel | None) -> str:
        """Rows are cached under the channel that was read. Until "auto" has chosen one, it counts as channel 0."""
        return self.media if channel in (None, 0, "auto") else digest_of([self.media, channel])

    def set_channel(self, channel: Channel) -> None:
        self.channel, self.digest = channel, self.digest_with(channel)

    def require_unchanged(self) -> None:
        for file in () if self.member else self.files:  # a member is compared with its digest as it is copied
            file.require_unchanged()
