"""WebDataset shards for Megatron-Energon."""

import hashlib
import io
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from mtk_assets.core.digests import digest_of
from mtk_assets.core.files import open_file
from mtk_assets.dataset.export.corpus import hashed
from mtk_assets.dataset.export.writer import Numbers, Sample, Writer
from mtk_assets.dataset.format import Info
from mtk_assets.errors import InputError
from mtk_assets.sources.listing import Source


class EnergonWriter(Writer):
    suffix, index_suffix = ".tar", ".tar.idx"

    def write(self, shard: Path, samples: Iterable[Sample]) -> None:
        """Holds the shard's ids in memory, to shuffle them: Energon reads a shard in order."""
        corpus = self.corpus
        with tarfile.open(shard, "w", format=tarfile.GNU_FORMAT) as tar:
            for key, clip, window in sorted(samples, key=lambda sample: hashed("order", sample.key)):
                for part, data in window.to_parts(corpus.spelling, corpus.format_version).items():
                    tar.addfile(_member(f"{key}.{part}", len(data)), io.BytesIO(data))
                for part, source, digest in corpus.media(clip) if key == window.media_key else ():
                    if _copy(source, tar, f"{key}.{part}") != digest:
                        cause = "has changed since it was tokenized. Tokenize again, then export."
                        raise InputError(source.location, cause)

    def finish(self, folder: Path, info: Info, reused: Mapping[str, Path]) -> None:
        from mtk_assets.dataset.export.energon_index import write_index  # imports torch

        write_index(folder, info, reused)

    def read_back(self, folder: Path, shards: list[str]) -> Iterator[tuple[str, Numbers]]:
        from mtk_assets.dataset.export.energon_check import read_back  # imports torch

        return read_back(folder, shards)


class Hashing:
    """Takes the digest of what is read through it, so that a file is fetched once."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.sha256 = file, hashlib.sha256()

    def read(self, size: int = -1) -> bytes:
        self.sha256.update(data := self.file.read(size))
        return data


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
