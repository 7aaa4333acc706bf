"""Decide what goes into a dataset: which video belongs with which audio, with what text, in which split."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from mtk_assets.dataset.export.template import DEFAULT, Template
from mtk_assets.dataset.export.tokens import TableRef, Tokens, Track
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.dataset.spelling import FIRST_PATTERNS, Spelling, Stream, in_order
from mtk_assets.errors import InputError
from mtk_assets.sources.listing import Source
from mtk_assets.sources.metadata import NO_TEXT
from mtk_assets.sources.texts import Texts, without_suffix

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Clip:
    """A video, a recording, or the two together."""

    digests: dict[Stream, str]  # the video streams come first
    names: dict[Stream, str]
    text: str
    split: str

    @property
    def lead(self) -> Stream:
        return next(iter(self.digests))

    @property
    def digest(self) -> str:
        return self.digests[self.lead]

    @property
    def separate_audio(self) -> Stream | None:
        """A stream of the audio file that was paired with a video, if one was."""
        return next((stream for stream, digest in self.digests.items() if digest != self.digest), None)

    def key(self, window: int) -> str:
        return f"{self.digest[:32]}-{window:05d}"


def hashed(purpose: str, name: str) -> int:
    """A number below 2**64 that depends on nothing else, so no other file can move it."""
    return int.from_bytes(hashlib.sha256(f"{purpose} {name}".encode()).digest()[:8])


class Corpus:
    def __init__(self, tables: Sequence[TableRef], settings: TrainingSettings) -> None:
        self.settings = settings
        if not tables:
            raise InputError("dataset export", "needs at least one --table TABLE.")
        opened = [Tokens(ref) for ref in tables]
        self.tokens: dict[str, Tokens] = {}  # by the names that mtk.json gives them
        for stream in in_order(tokens.stream for tokens in opened):
            for number, tokens in enumerate((each for each in opened if each.stream == stream), 1):
                self.tokens[f"{stream}.{number}" if number > 1 else stream] = tokens
        self.spelling = self._spelling()
        # For each digest and stream, the tables that have it. The first one's ids are used.
        self.holders: dict[str, dict[Stream, list[Tokens]]] = defaultdict(dict)
        for tokens in sorted(self.tokens.values(), key=lambda tokens: not tokens.is_video):
            for digest in tokens.lengths:
                self.holders[digest].setdefault(tokens.stream, []).append(tokens)
        audio = [tokens.stream for tokens in opened if not tokens.is_video]
        self.template = Template(settings.template or DEFAULT, self.spelling, audio, ())
        self.counts: Counter[str] = Counter()
        texts = self._texts() if settings.text else {}
        self.clips = [self._clip(digests, texts) for digests in self._pairs()]
        if not self.clips:
            raise InputError(" and ".join(tokens.location for tokens in opened), "no ids to export.")
        if all(clip.split == "val" for clip in self.clips):
            cause = f"puts all {len(self.clips)} sources in val, so train would be empty. Lower it."
            raise InputError("val_share", cause)

    @property
    def format_version(self) -> int:
        first = all(name in FIRST_PATTERNS and tokens.size <= 2**16 for name, tokens in self.tokens.items())
        return 1 if first and self.settings.format == "energon" and not self.settings.template else 2

    def owner(self, stream: Stream, digest: str) -> Tokens:
        return self.holders[digest][stream][0]

    def tracks(self, clips: Iterable[Clip]) -> Iterator[tuple[Stream, str, Track]]:
        """The tracks of these clips, each with its stream and digest, in the tables' order."""
        wanted: dict[Tokens, set[str]] = defaultdict(set)
        for clip in clips:
            for stream, digest in clip.digests.items():
                wanted[self.owner(stream, digest)].add(digest)
        for tokens, digests in wanted.items():
            yield from ((tokens.stream, digest, track) for digest, track in tokens.tracks(digests))

    def media(self, clip: Clip) -> Iterator[tuple[str, Source, str]]:
        """Each source to store: its part's name, the source, and the digest that it must have."""
        streams = {"media": clip.lead} | ({"sound": clip.separate_audio} if clip.separate_audio else {})
        for part, stream in streams.items() if self.settings.media else ():
            tokens, name = self.owner(stream, clip.digests[stream]), clip.names[stream]
            if name not in tokens.sources:
                raise InputError(f"{tokens.root}/{name}", "is gone. Tokenize again, then export.")
            yield part, tokens.sources[name], clip.digests[stream]

    def _spelling(self) -> Spelling:
        spelling = Spelling.of(self.settings)
        for tokens in self.tokens.values():
            first, (pattern, *markers) = self.tokens[tokens.stream], tokens.spec.spelling
            for fact, words in (
                ("checkpoint", "checkpoint"),
                ("codebook_size", "codebook size"),
                ("codebooks", "number of codebooks"),
            ):
                if getattr(tokens.recipe, fact) != getattr(first.recipe, fact):
                    cause = f"has another {words} than {first.location}, so their vocabularies clash"
                    raise InputError(tokens.location, f"{cause}. Tokenize both alike, or export them apart.")
            taken = [pattern.format(0), *markers] if tokens.stream not in spelling.sizes else []
            if clash := next(filter(spelling.lookalike.fullmatch, taken), None):
                raise InputError(tokens.location, f"spells a token as {clash}, and so does another stream.")
            codebooks = tokens.recipe.codebooks
            spelling = spelling.with_stream(tokens.stream, tokens.size * codebooks, codebooks, pattern, markers)
        return spelling

    def _split(self, digest: str) -> str:
        return "val" if hashed("split", digest) < self.settings.val_share * 2**64 else "train"

    def _texts(self) -> dict[str, str]:
        """By each source's place."""
        texts = Texts(self.settings.text_column)
        found: dict[str, str] = {}
        missing: set[str] = set()
        for tokens in self.tokens.values():
            own = texts.find(tokens.root, [name for names in tokens.names.values() for name in names])
            gone = [name for name, text in own.items() if text is None]
            if gone and len(gone) == len(own):  # a mount point with nothing mounted is still a folder
                cause = f"no longer holds the sources of {tokens.location}. Is it mounted? {NO_TEXT}"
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
        names = {stream: self.owner(stream, digest).names[digest] for stream, digest in digests.items()}
        holders = [(tokens, digest) for stream, digest in digests.items() for tokens in self.holders[digest][stream]]
        places = [tokens.place(name) for tokens, digest in holders for name in tokens.names[digest]]
        found = [text for place in places if (text := texts.get(place))]
        self.counts["duplicates"] += len(set(places)) - len(set(digests.values()))
        self.counts["texts_in_conflict"] += len(set(found)) > 1
        return Clip(
            digests,
            {stream: names[stream][0] for stream in names},
            found[0] if found else "",
            self._split(next(iter(digests.values()))),
        )

    def _pairs(self) -> Iterator[dict[Stream, str]]:
        """A video takes its own audio track, or else an audio file of its name. Each digest is used once."""
        videos = {digest for tokens in self.tokens.values() if tokens.is_video for digest in tokens.lengths}
        free = set(self.holders) - videos
        by_stem = defaultdict(list)
        for digest in sorted(free) if videos else ():
            for stem in self._stems(digest):
                by_stem[stem].append(digest)
        for digest in sorted(videos):
            digests = dict.fromkeys(self.holders[digest], digest)
            if all(self.tokens[stream].is_video for stream in digests):
                named = (audio for stem in self._stems(digest) for audio in by_stem.get(stem, ()) if audio in free)
                if audio := next(named, None):
                    free.remove(audio)
                    digests |= dict.fromkeys(self.holders[audio], audio)
            yield digests
        for digest in sorted(free):
            yield dict.fromkeys(self.holders[digest], digest)

    def _stems(self, digest: str) -> list[str]:
        """Side by side on the disk, or at the same place under each table's own folder."""
        named = [(t, name) for tables in self.holders[digest].values() for t in tables for name in t.names[digest]]
        return [without_suffix(name) for name in (*(t.place(name) for t, name in named), *(name for _, name in named))]
