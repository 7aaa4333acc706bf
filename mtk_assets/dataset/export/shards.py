"""Write a corpus as WebDataset shards whose bytes depend on nothing but their samples."""

import hashlib
import io
import pickle
import tarfile
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tqdm import tqdm

from mtk_assets.core.digests import digest_of
from mtk_assets.core.files import open_file
from mtk_assets.dataset.export.corpus import Clip, Corpus, hashed
from mtk_assets.dataset.export.tokens import Track
from mtk_assets.dataset.export.windows import windows
from mtk_assets.dataset.format import Shard, Window
from mtk_assets.dataset.spelling import Stream
from mtk_assets.errors import InputError
from mtk_assets.sources.listing import Source

SHARD_BYTES = 256 * 2**20  # the most that a shard holds on average
BYTES_PER_ID = 8


class Spool:
    """Tracks on disk. They arrive in the tables' order, and are needed in the shards'."""

    def __init__(self, corpus: Corpus, file: IO[bytes]) -> None:
        self.file = file
        self.places: dict[tuple[Stream, str], int] = {}
        for tokens in corpus.tokens.values():
            for digest, track in tokens.tracks():
                if corpus.owner(tokens.stream, digest) is tokens:
                    self.places[tokens.stream, digest] = file.tell()
                    pickle.dump(track, file)

    def track(self, stream: Stream, digest: str) -> Track:
        self.file.seek(self.places[stream, digest])
        return pickle.load(self.file)


class Hashing:
    """Takes the digest of what is read through it, so that a file is fetched once."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.sha256 = file, hashlib.sha256()

    def read(self, size: int = -1) -> bytes:
        self.sha256.update(data := self.file.read(size))
        return data


def write_shards(corpus: Corpus, folder: Path) -> tuple[dict[str, Shard], Counter[str]]:
    """Holds the ids of one shard in memory at a time. Returns the shards by name, and counts of what they hold."""
    shards, counts, settings = {}, Counter[str](), corpus.settings
    with tempfile.TemporaryFile(dir=folder) as file:
        spool = Spool(corpus, file)
        for name, clips in tqdm(_assign(corpus), desc="writing", unit=" shards", disable=None, delay=1, leave=False):
            samples = []
            for clip in clips:
                tracks = {stream: spool.track(stream, digest) for stream, digest in clip.digests.items()}
                made = windows(clip, tracks, settings.max_tokens, settings.media)
                samples += [(clip.key(number), clip, window) for number, window in enumerate(made)]
                counts.update({f"{stream}_ids": track.ids.size for stream, track in tracks.items()})
                counts.update(
                    sources=1,
                    with_text=int(bool(made[0].text)),
                    transcripts_left_out=int(clip.text != made[0].text),
                    texts_like_tokens=int(bool(corpus.spelling.lookalike.search(made[0].text))),
                )
            samples.sort(key=lambda sample: hashed("order", sample[0]))
            shards[name] = _write(folder / name, samples, corpus)
    return shards, counts


def _assign(corpus: Corpus) -> list[tuple[str, list[Clip]]]:
    """A split's number of shards is a power of two, so until the split doubles a new source changes one shard."""
    sizes = Counter[str]()
    for clip in corpus.clips:
        size = BYTES_PER_ID * sum(
            corpus.owner(stream, digest).lengths[digest] for stream, digest in clip.digests.items()
        )
        size += sum(source.size for _, source, _ in _media(corpus, clip))
        sizes[corpus.split(clip)] += size
    assigned = defaultdict(list)
    for clip in corpus.clips:
        split = corpus.split(clip)
        count = 1 << (sizes[split] // SHARD_BYTES).bit_length()
        assigned[f"{split}-{hashed('shard', clip.digest) % count:05d}.tar"].append(clip)
    return sorted(assigned.items())


def _media(corpus: Corpus, clip: Clip) -> Iterator[tuple[str, Source, str]]:
    """Each source to store: its part's name, the source, and the digest that it must have."""
    streams = {"media": clip.lead} | ({"sound": clip.separate_audio} if clip.separate_audio else {})
    for part, stream in streams.items() if corpus.settings.media else ():
        tokens, name = corpus.owner(stream, clip.digests[stream]), clip.names[stream]
        if name not in tokens.sources:
            raise InputError(f"{tokens.root}/{name}", "is gone. Tokenize again, then export.")
        yield part, tokens.sources[name], clip.digests[stream]


def _write(path: Path, samples: list[tuple[str, Clip, Window]], corpus: Corpus) -> Shard:
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as tar:
        for key, clip, window in samples:
            for part, data in window.to_parts(corpus.spelling, corpus.format_version).items():
                tar.addfile(_member(f"{key}.{part}", len(data)), io.BytesIO(data))
            for part, source, digest in _media(corpus, clip) if key == window.media_key else ():
                if _copy(source, tar, f"{key}.{part}") != digest:
                    cause = "has changed since it was tokenized. Tokenize again, then export."
                    raise InputError(source.location, cause)
    with path.open("rb") as written:
        sha256 = hashlib.file_digest(written, "sha256").hexdigest()
    return Shard(samples=len(samples), bytes=path.stat().st_size, sha256=sha256)


def _copy(source: Source, tar: tarfile.TarFile, stem: str) -> str:
    """Returns the digest of what was copied."""
    digests = []
    for number, file in enumerate(source.files):
        name = (f"{stem}.{number:06d}" if source.is_folder else stem) + Path(file.name).suffix.lower()
        with open_file(file.location) as opened:
            tar.addfile(_member(name, file.size), content := Hashing(opened))
        digests.append(content.sha256.hexdigest())
    return digest_of(digests) if source.is_folder else digests[0]


def _member(name: str, size: int) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)  # its time and owner are zero
    member.size = size
    return member
