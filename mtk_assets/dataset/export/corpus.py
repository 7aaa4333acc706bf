"""Decide what goes into a dataset: which video belongs with which speech, with what text, in which split."""

import hashlib
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from mtk_assets.dataset.format import STREAMS, Spelling, Stream, TableVersion
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.dataset.versions import table_location
from mtk_assets.errors import InputError
from mtk_assets.sources.listing import Source, list_sources
from mtk_assets.sources.metadata import NO_TEXT
from mtk_assets.sources.texts import Texts, without_suffix
from mtk_assets.tables.table import Table

log = logging.getLogger(__name__)

RECIPE_NAMES: dict[Stream, str] = {"video": "cosmos", "speech": "whispervq"}


@dataclass(frozen=True)
class Track:
    """One source's rows in one table."""

    ids: np.ndarray  # video: (chunks, t, h, w). speech: (ids,)
    starts: np.ndarray  # seconds, for each chunk or id
    end: float


class Tokens:
    """The version of a token table that was newest when this was made."""

    def __init__(self, stream: Stream, table: Table) -> None:
        self.stream, self.table, self.manifest = stream, table, table.manifest()
        self.recipe, self.root = self.manifest.recipe, self.manifest.source_root
        if self.recipe.name != RECIPE_NAMES[stream]:
            cause = f"is a {self.recipe.name} table, but {stream} needs a {RECIPE_NAMES[stream]} table."
            raise InputError(table.store.location, cause)
        self.size = self.recipe.codebook_size or 0
        if not 0 < self.size <= 2**16:
            raise InputError(table.store.location, f"has {self.size} codes, but a dataset stores ids in 16 bits.")
        self.names: dict[str, list[str]] = defaultdict(list)  # by digest, sorted
        self.lengths: dict[str, int] = {}  # in ids, by digest
        for row in table.sources(self.manifest).select(["source", "digest", "ids"]).sort_by("source").to_pylist():
            if row["ids"]:
                self.names[row["digest"]].append(row["source"])
                self.lengths[row["digest"]] = row["ids"]

    @cached_property
    def sources(self) -> dict[str, Source]:
        """As they are now, by name."""
        return {s.name: s for s in list_sources(self.root, "video" if self.stream == "video" else "audio")}

    @property
    def version(self) -> TableVersion:
        return TableVersion(location=table_location(self.table.store), version=self.manifest.version)

    def place(self, name: str) -> str:
        """A source's name in a form that is the same in every table that has it."""
        return os.path.normpath(f"{self.root}/{name}")

    def tracks(self) -> Iterator[tuple[str, Track]]:
        """Each digest's track, holding one part of the table at a time."""
        for part in self.table.parts(self.manifest):
            first = 0
            keys = zip(part["digest"].to_pylist(), part["source"].to_pylist(), strict=True)
            for (digest, source), run in groupby(keys):
                rows = part.slice(first, len(list(run)))
                first += len(rows)
                if digest in self.lengths and source == self.names[digest][0]:
                    each, starts = rows["ids"].to_numpy(), rows["start"].to_numpy()
                    ids, end = np.concatenate(each), float(starts[-1]) + rows["duration"][-1].as_py()
                    if not 0 <= ids.min() <= ids.max() < self.size:
                        raise InputError(self.table.store.location, f"{source} has ids outside its codebook.")
                    if self.stream == "video":
                        ids = ids.reshape(len(rows), *rows["grid"][0].as_py())
                    else:
                        rates = self.recipe.preprocessing
                        step = int(rates["samples_per_id"]) / int(rates["sample_rate"])
                        starts = np.concatenate(
                            [t + step * np.arange(len(row)) for t, row in zip(starts, each, strict=True)]
                        )
                    yield digest, Track(ids.astype(np.uint16), starts, end)


@dataclass(frozen=True)
class Clip:
    """A video, a recording, or the two together."""

    digests: dict[Stream, str]
    names: dict[Stream, str]
    text: str

    @property
    def lead(self) -> Stream:
        return "video" if "video" in self.digests else "speech"

    @property
    def digest(self) -> str:
        return self.digests[self.lead]

    @property
    def separate_sound(self) -> bool:
        return len(set(self.digests.values())) > 1

    def key(self, window: int) -> str:
        return f"{self.digest[:32]}-{window:05d}"


def hashed(purpose: str, name: str) -> int:
    """A number below 2**64 that depends on nothing else, so no other file can move it."""
    return int.from_bytes(hashlib.sha256(f"{purpose} {name}".encode()).digest()[:8])


class Corpus:
    def __init__(self, tables: Mapping[Stream, Table], settings: TrainingSettings) -> None:
        self.settings = settings
        self.tokens = {stream: Tokens(stream, tables[stream]) for stream in STREAMS if stream in tables}
        self.spelling = Spelling.of({stream: tokens.size for stream, tokens in self.tokens.items()}, settings)
        self.counts: Counter[str] = Counter()
        texts = self._texts() if settings.text else {}
        self.clips = [self._clip(digests, texts) for digests in self._pairs()]
        if not self.clips:
            raise InputError(" and ".join(t.table.store.location for t in self.tokens.values()), "no ids to export.")

    def split(self, clip: Clip) -> str:
        return "val" if hashed("split", clip.digest) < self.settings.val_share * 2**64 else "train"

    def _texts(self) -> dict[str, str]:
        """By each source's place."""
        texts = Texts(self.settings.text_column)
        found: dict[str, str] = {}
        missing: set[str] = set()
        for tokens in self.tokens.values():
            own = texts.find(tokens.root, [name for names in tokens.names.values() for name in names])
            gone = [name for name, text in own.items() if text is None]
            if gone and len(gone) == len(own):  # a mount point with nothing mounted is still a folder
                cause = f"no longer holds the sources of {tokens.table.store.location}. Is it mounted? {NO_TEXT}"
                raise InputError(tokens.root, cause)
            found |= {tokens.place(name): text for name, text in own.items() if text}
            missing |= {f"{tokens.root}/{name}" for name in gone}
        for count, names, notice in (
            ("sources_missing", missing, "sources are gone since they were tokenized, and have no text"),
            ("metadata_rows_unused", texts.unused(), "metadata rows name a file that has no tokens"),
        ):
            self.counts[count] = len(names)
            if names:
                log.warning("%d %s, such as %s.", len(names), notice, min(names))
        return found

    def _clip(self, digests: dict[Stream, str], texts: Mapping[str, str]) -> Clip:
        names = {stream: self.tokens[stream].names[digest] for stream, digest in digests.items()}
        places = [self.tokens[stream].place(name) for stream in names for name in names[stream]]
        found = [text for place in places if (text := texts.get(place))]
        self.counts["duplicates"] += len(set(places)) - len(set(digests.values()))
        self.counts["texts_in_conflict"] += len(set(found)) > 1
        return Clip(digests, {stream: names[stream][0] for stream in names}, found[0] if found else "")

    def _pairs(self) -> Iterator[dict[Stream, str]]:
        """A video takes its own sound track, or else a sound file of its name. Each digest is used once."""
        videos, sounds = (self.tokens[stream].lengths if stream in self.tokens else {} for stream in STREAMS)
        free = set(sounds) - set(videos)
        by_stem = defaultdict(list)
        for digest in sorted(free):
            for stem in self._stems("speech", digest):
                by_stem[stem].append(digest)
        for digest in sorted(videos):
            named = (sound for stem in self._stems("video", digest) for sound in by_stem.get(stem, ()) if sound in free)
            sound = digest if digest in sounds else next(named, "")
            free.discard(sound)
            yield {"video": digest, "speech": sound} if sound else {"video": digest}
        for digest in sorted(free):
            yield {"speech": digest}

    def _stems(self, stream: Stream, digest: str) -> list[str]:
        """Side by side on the disk, or at the same place under each table's own folder."""
        tokens = self.tokens[stream]
        names = tokens.names[digest]
        return [without_suffix(name) for name in (*map(tokens.place, names), *names)]
