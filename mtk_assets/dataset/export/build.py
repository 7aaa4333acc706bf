"""Build a version of a dataset in a folder of its own, check it, and point a link at it."""

import contextlib
import filecmp
import io
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from mtk_assets.core.digests import digest_of
from mtk_assets.core.files import is_url
from mtk_assets.dataset.export.corpus import Corpus
from mtk_assets.dataset.export.shards import write_shards
from mtk_assets.dataset.export.tokens import TableRef
from mtk_assets.dataset.format import STAND_IN_NOTICE, Info, read_info
from mtk_assets.dataset.settings import CODE_VERSION, TrainingSettings
from mtk_assets.dataset.spelling import Stream
from mtk_assets.dataset.versions import META, NAME_DIGITS, SUFFIX, make_current, one_writer, reading, versions_folder
from mtk_assets.errors import InputError
from mtk_assets.tables.table import Table

log = logging.getLogger(__name__)

SPLITS = ("train", "val")
NOTICES = {
    "texts_in_conflict": "have copies with different texts. Each has the text of its first name",
    "transcripts_left_out": "exceed one sample, so their transcripts are left out. To keep them, raise max_tokens",
    "texts_like_tokens": "have text that looks like a media token. It is in their json, but left out of txt.gz",
}


@dataclass(frozen=True)
class Export:
    folder: Path
    info: Info
    reused: bool

    @property
    def summary(self) -> dict[str, int | bool]:
        info = self.info
        return {
            **info.samples,
            **info.counts,
            "shards": len(info.shards),
            "stand_in": info.stand_in,
            "reused": self.reused,
        }


def export(tables: Sequence[TableRef] | Mapping[Stream, Table], out: str | Path, settings: TrainingSettings) -> Export:
    """Make `out` a link to a checked dataset of the tables. No sound version is ever changed or removed."""
    link = usable_link(out)
    if isinstance(tables, Mapping):
        tables = [TableRef(table, stream=stream) for stream, table in tables.items()]
    corpus = Corpus(tables, settings)
    if all(corpus.split(clip) == "val" for clip in corpus.clips):
        cause = f"all {len(corpus.clips)} sources fall in val, so train would be empty. Lower val_share."
        raise InputError(link, cause)
    inputs = [
        [corpus.format_version, CODE_VERSION, settings.model_dump(exclude={"out"})],
        [tokens.manifest.digest for tokens in corpus.tokens.values()],
        [corpus.counts, digest_of([asdict(clip) for clip in corpus.clips])],
    ]
    folder = versions_folder(link) / digest_of(inputs)[:NAME_DIGITS]
    with one_writer(link), reading(folder):
        draft = folder.with_name(".draft")
        shutil.rmtree(draft, ignore_errors=True)  # what a killed export left
        if not (reused := _is_whole(folder)):
            try:
                _build(corpus, draft, previous=link)
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        info = read_info(folder)
        make_current(link, folder)

    for name, notice in NOTICES.items():
        if count := info.counts.get(name):
            log.warning("%d of %d sources %s.", count, info.counts["sources"], notice)
    if settings.val_share and not info.samples["val"]:
        log.warning("No source falls in val, so that split is empty. Raise val_share or add sources.")
    if info.stand_in:
        log.warning(STAND_IN_NOTICE)
    return Export(folder, info, reused)


def usable_link(out: str | Path) -> Path:
    if is_url(out):
        raise InputError(out, "is a URL, but a dataset is built on a disk. Give a folder with --out or training.out.")
    link = Path(os.path.abspath(Path(out).expanduser()))
    if link.is_symlink():
        free = link.readlink().parent.name.endswith(SUFFIX)
    else:
        free = not link.exists() or (link.is_dir() and link != Path.cwd() and not any(link.iterdir()))
    if not free:
        raise InputError(link, "is in use, and export would replace it with a link. Give a new name.")
    return link


def _is_whole(folder: Path) -> bool:
    try:
        read_info(folder)
    except InputError as error:
        if folder.exists():
            log.warning("Building %s again, since %s is missing or damaged.", folder, error.subject)
        return False
    return True


def _build(corpus: Corpus, draft: Path, previous: Path) -> None:
    from mtk_assets.dataset.export.check import check  # both import torch
    from mtk_assets.dataset.export.index import write_index

    draft.mkdir()
    shards, counts = write_shards(corpus, draft)
    counts.update(corpus.counts)
    recipes = {stream: tokens.recipe for stream, tokens in corpus.tokens.items()}
    info = Info(
        format_version=corpus.format_version,
        digest=digest_of({name: shard.sha256 for name, shard in shards.items()}),
        tables={stream: tokens.version for stream, tokens in corpus.tokens.items()},
        recipes=recipes,
        stand_in=any(recipe.stand_in for recipe in recipes.values()),
        spelling=corpus.spelling,
        samples={split: sum(s.samples for name, s in shards.items() if name.startswith(split)) for split in SPLITS},
        counts=dict(sorted(counts.items())),
        shards=shards,
    )
    for name in shards:
        _share(previous / name, draft / name)
    with contextlib.redirect_stdout(io.StringIO()):  # Energon prints its progress
        write_index(draft, info)
        check(draft, corpus)
    for path in (*draft.iterdir(), *(draft / META).iterdir(), draft):  # so that a power cut leaves no link to a stub
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def _share(old: Path, new: Path) -> None:
    """A shard that has not changed takes no more room, where the disk has hard links."""
    with contextlib.suppress(OSError):
        if filecmp.cmp(old, new, shallow=False):
            os.link(old, new.with_suffix(".link"))
            new.with_suffix(".link").replace(new)
