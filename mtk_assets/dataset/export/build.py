"""Build a version of a dataset in a folder of its own, check it, and point a link at it.

Only the shards that changed are written and read back. The rest are hard links to those of the version before.
"""

import contextlib
import filecmp
import logging
import os
import shutil
import signal
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.digests import digest_of
from mtk_assets.core.files import is_url
from mtk_assets.core.locks import device_lock
from mtk_assets.core.store import Store
from mtk_assets.core.wording import counted
from mtk_assets.dataset.export.megatron import MegatronWriter
from mtk_assets.dataset.export.parquet import ParquetWriter
from mtk_assets.dataset.export.qwen3_tts import Qwen3TtsWriter
from mtk_assets.dataset.export.shards import Group, ShardBuilder, plan_groups
from mtk_assets.dataset.export.survey import Survey
from mtk_assets.dataset.export.tables import InputTable, TableRef, open_tables, partitions_of, spelling_of
from mtk_assets.dataset.export.windows import DEFAULT_TEMPLATE, Template
from mtk_assets.dataset.export.writer import Writer
from mtk_assets.dataset.format import (
    FORMAT_VERSION,
    SPLITS,
    STAND_IN_FILE,
    STAND_IN_NOTICE,
    Info,
    Shard,
    read_info,
    split_of,
)
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.dataset.spelling import Spelling
from mtk_assets.dataset.verify import FileRecord, changed_files, read_record, size_and_digest
from mtk_assets.dataset.versions import (
    INFO,
    META,
    NAME_DIGITS,
    RECORD,
    SUFFIX,
    make_current,
    one_writer,
    reading,
    versions_folder,
)
from mtk_assets.errors import InputError
from mtk_assets.tables.table import database

log = logging.getLogger(__name__)

DRAFT = ".draft"
# These are reported even when they are 0.
COUNTS = ("sources", "with_text", "duplicates", "texts_in_conflict", "texts_like_tokens", "transcripts_left_out")
MOST_LEFT_OUT = 0.1  # max_tokens may leave out this share of the samples that have a text
WARNINGS = {  # by the count that each one reports
    "columns_in_conflict": "{of_sources} have copies that differ in a column of --where. The first name decides.",
    "cues_past_the_end": "{of_sources} have subtitles that go on after their media end. Those cues are in no sample.",
    "sources_without_group": "{of_sources} have no value for group_by, so each of their recordings is its own group.",
    "texts_like_tokens": "{of_sources} have text that looks like a media token. It is kept, but not spelled out.",
    "texts_too_long": "{of_sources} have a text of more bytes than max_tokens, which does not count it.",
    "followed_held_out": "Held out, since a copy, a segment or a group of theirs is in val or test: {sources}.",
    "samples_without_text": "Left out, since they should have a text and have none: {samples}.",
    "texts_in_conflict": "Left out, since copies of their audio have different transcripts: {samples}.",
    "transcripts_left_out": "Left out, since their text cannot be cut and they exceed max_tokens: {samples}.",
}


@dataclass(frozen=True)
class Export:
    folder: Path
    info: Info
    reused: bool

    @property
    def summary(self) -> dict[str, int | bool]:
        info = self.info
        facts = {"shards": len(info.shards), "stand_in": info.stand_in, "reused": self.reused}
        return info.samples | info.counts | facts

    @property
    def report(self) -> dict[str, int | bool | str]:
        return {**self.summary, "digest": self.info.digest, "folder": str(self.folder)}


def export(
    tables: Sequence[TableRef], out: str | Path, settings: TrainingSettings, hub: HubClient | None = None
) -> Export:
    """Make `out` a link to a checked dataset of the tables. No intact version is ever changed or removed.

    The command, the Python API and the assets all call this. It waits for any other step that is using the CPU.
    Example: `export([TableRef.parse("tokens/mimi@3")], "data", TrainingSettings(format="parquet")).summary`.
    """
    link, usable = usable_link(out), settings.for_format(settings.format)
    for name, value in settings:
        if getattr(usable, name) != value != TrainingSettings.model_fields[name].default:
            log.warning("%s has no effect on the %s format.", name, settings.format)

    with _remembering_interrupts() as stop_if_interrupted:
        opened = open_tables(tables, usable)
        if settings.codebooks and not any("codebooks" in table.recipe.preprocessing for table in opened.values()):
            log.warning("codebooks has no effect, since no table has several.")
        spelling, partitions = spelling_of(opened, usable), partitions_of(opened)
        with one_writer(link), database() as connection:
            survey = Survey(connection, partitions, usable, Store(versions_folder(link)))
            audio = [table.stream for table in opened.values() if not table.is_video]
            template = Template(usable.template or DEFAULT_TEMPLATE, spelling, audio, survey.columns)
            writer = _writer(survey, spelling, hub or HubClient(), link)
            groups = plan_groups(survey, writer)
            recipes = {name: table.recipe.digest for name, table in opened.items()}
            name = digest_of([[group.inputs for group in groups], recipes, usable.index])[:NAME_DIGITS]
            folder = versions_folder(link) / name
            with device_lock("cpu"), reading(folder):  # only now, so that bad settings are reported without a wait
                shutil.rmtree(folder.with_name(DRAFT), ignore_errors=True)  # a killed export may have left it
                if not (reused := _is_intact(folder)):
                    with _drafting(folder) as draft, tempfile.TemporaryFile(dir=draft) as scratch:
                        builder = ShardBuilder(survey, writer, template, draft, scratch)
                        _write_draft(builder, groups, opened, link.resolve(), stop_if_interrupted)
                info = read_info(folder)
                stop_if_interrupted()
                make_current(link, folder)
            _warn(info, survey)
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


def _writer(survey: Survey, spelling: Spelling, hub: HubClient, link: Path) -> Writer:
    settings = survey.settings
    if settings.format == "megatron":
        return MegatronWriter(settings, spelling, hub)
    if settings.format == "qwen3-tts":
        return Qwen3TtsWriter(survey, spelling, link)
    if settings.format == "parquet":
        return ParquetWriter(settings, spelling, survey.kinds, survey.has_rare_columns)
    from mtk_assets.dataset.export.energon import EnergonWriter  # imports torch

    return EnergonWriter(settings, spelling)


def _write_draft(
    builder: ShardBuilder,
    groups: list[Group],
    tables: dict[str, InputTable],
    previous: Path,
    stop_if_interrupted: Callable[[], None],
) -> None:
    writer, draft = builder.writer, builder.folder
    kept = _keep_unchanged(writer, groups, previous, draft)
    new = builder.write([group for group in groups if group.inputs not in kept.groups], stop_if_interrupted)
    files = dict(kept.files)
    for name in (name for group in new.values() for name in group.shards):
        _link_if_equal(previous / name, draft / name)
        files[name] = size_and_digest(draft / name)
    built = dict(sorted((kept.groups | new).items()))

    info = _describe(builder, tables, FileRecord(files=files, groups=built))
    _require_training_samples(info, builder.survey)
    (draft / INFO).write_text(info.model_dump_json(indent=1), encoding="utf-8")
    writer.finish(draft, info)
    if info.stand_in:
        (draft / STAND_IN_FILE).write_text(f"{STAND_IN_NOTICE}\n")
    stop_if_interrupted()
    builder.check()

    names = sorted(_files_in(draft))
    record = FileRecord(files={name: files.get(name) or size_and_digest(draft / name) for name in names}, groups=built)
    (draft / RECORD).write_text(record.to_json())
    written = {draft / name for name in [*names, RECORD] if name not in kept.files}
    for path in written | {path.parent for path in written} | {draft}:  # a power cut must not leave half a version
        _sync(path)
    stop_if_interrupted()


def _files_in(folder: Path) -> Iterator[str]:
    for parent, _, names in os.walk(folder):
        prefix = "" if parent == str(folder) else f"{os.path.relpath(parent, folder)}/"
        yield from (prefix + name for name in names)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def _keep_unchanged(writer: Writer, groups: list[Group], previous: Path, draft: Path) -> FileRecord:
    """Link the previous version's shards into the draft, where they are intact and their inputs have not changed."""
    kept = FileRecord(files={})
    if not (old := read_record(previous)):
        return kept
    damaged = changed_files(previous, old)
    for group in groups:
        if not (built := old.groups.get(group.inputs)):
            continue
        names = [name for shard in built.shards for name in writer.files(shard)]
        if not any(name in damaged for name in names):
            for name in names:
                try:
                    os.link(f"{previous}/{name}", f"{draft}/{name}")
                except OSError:  # the disk has no hard links
                    _sync(shutil.copyfile(previous / name, draft / name))
                kept.files[name] = old.files[name]
            kept.groups[group.inputs] = built
    return kept


def _link_if_equal(old: Path, new: Path) -> None:
    """If a shard was written again with the same bytes, replace it with a hard link to the old one."""
    with contextlib.suppress(OSError):
        if filecmp.cmp(old, new, shallow=False):
            os.link(old, new.with_suffix(".link"))
            new.with_suffix(".link").replace(new)


def _describe(builder: ShardBuilder, tables: dict[str, InputTable], record: FileRecord) -> Info:
    writer, template, survey = builder.writer, builder.template, builder.survey
    counts, samples, shards = Counter(dict.fromkeys(COUNTS, 0)), Counter(train=0, val=0), {}
    counts.update(+Counter(followed_held_out=survey.splits.moved, sources_without_group=survey.sources_without_group))
    for group in record.groups.values():
        counts.update(group.counts)
        for name, count in group.shards.items():
            samples[split_of(name)] += count
            file = record.files[name]
            shards[name] = Shard(samples=count, bytes=file.size, sha256=file.sha256, longest=group.longest.get(name))
    return Info(
        format_version=FORMAT_VERSION,
        format=writer.settings.format,
        digest=digest_of({name: shard.sha256 for name, shard in shards.items()} | writer.identity),
        tables={name: table.version for name, table in tables.items()},
        recipes={name: table.recipe for name, table in tables.items()},
        stand_in=any(table.recipe.stand_in for table in tables.values()),
        spelling=writer.spelling,
        template=template.parts,
        samples={split: samples[split] for split in SPLITS if split in samples},
        counts=dict(sorted(counts.items())),
        shards=dict(sorted(shards.items())),
    )


def _require_training_samples(info: Info, survey: Survey) -> None:
    settings, counts = survey.settings, Counter(info.counts)
    texts = counts["samples_with_text"] + (too_long := counts["transcripts_left_out"])
    if too_long > MOST_LEFT_OUT * texts:
        cause = f"{too_long:,} of {texts:,} utterances have over {settings.max_tokens:,} tokens, and cannot be cut"
        way_out = "Raise it, leave it unset, or choose the short ones with --where."
        raise InputError("max_tokens", f"{cause} without parting text and audio. The limit is a tenth. {way_out}")
    if not (sources := counts["sources"]) and counts["samples_without_text"]:
        raise InputError("template", "names {text}, but no sample has one. docs/corpora.md says where texts are found.")
    if not sources and counts["texts_in_conflict"]:
        root = survey.partitions[0].table.manifest.source_root
        raise InputError(root, "gives each recording several transcripts. Keep one copy of each, or pass --no-text.")
    if not sources:
        raise InputError("--where", f"{settings.where!r} keeps none of the {counts['left_out']:,} sources.")
    if not (info.samples["train"] or settings.split_column or survey.splits.listed):
        raise InputError("val_share", f"puts all {sources} sources in val, so train would be empty. Lower it.")


@contextlib.contextmanager
def _drafting(folder: Path) -> Iterator[Path]:
    """A new folder, which replaces `folder` if the block succeeds. Files that a user saved in the old one are kept."""
    draft = folder.with_name(DRAFT)
    try:
        (draft / META).mkdir(parents=True)
        yield draft
        for path in [path for path in folder.rglob("*") if path.is_symlink() or path.is_file()]:
            if not os.path.lexists(target := draft / path.relative_to(folder)):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, target, follow_symlinks=False)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _is_intact(folder: Path) -> bool:
    if not (folder / META).exists():  # gc leaves a user's own files
        return False
    record = read_record(folder)
    faults = changed_files(folder, record) if record else {RECORD: "is missing or damaged"}
    if faults:
        log.warning("Building %s again, since %s %s.", folder, *min(faults.items()))
    return not faults


def _warn(info: Info, survey: Survey) -> None:
    settings, sources = survey.settings, info.counts["sources"]
    for name, warning in WARNINGS.items():
        if count := info.counts.get(name):
            amounts = {f"{noun}s": counted(count, noun, ",") for noun in ("source", "sample")}
            log.warning("%s", warning.format(of_sources=f"{count} of {sources} sources", **amounts))
    if settings.text and not info.counts["with_text"]:
        log.warning("No sample has a text. docs/corpora.md says where texts are found, and --no-text silences this.")
    elif settings.text and (bare := sources - info.counts["with_text"]):
        log.warning("%d of %d sources have no text. A --template that names {text} leaves them out.", bare, sources)
    if not info.samples["train"]:
        log.warning("The corpus holds out every source, so train is empty. To train on them, pass --no-corpus-splits.")
    if settings.val_share and not settings.split_column and not info.samples["val"]:
        log.warning("No source falls in val, so that split is empty. %s", survey.splits.how_to_fill_val())
    if info.stand_in:
        log.warning(STAND_IN_NOTICE)


@contextlib.contextmanager
def _remembering_interrupts() -> Iterator[Callable[[], None]]:
    """Raise a Ctrl-C again at the end of the block, or when the function that this yields is called.

    It could otherwise be lost: Energon has `except BaseException`, and Python ignores errors in finalizers.
    """
    raised: list[BaseException] = []
    handler = signal.getsignal(signal.SIGINT)

    def remembering(*arguments: Any) -> None:
        try:
            handler(*arguments)  # type: ignore[misc, operator]
        except BaseException as interrupt:  # Dagster's handler has an exception of its own
            raised.append(interrupt)
            raise

    def stop_if_interrupted() -> None:
        if raised:
            raise raised[0]

    if handled := callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, remembering)
    try:
        yield stop_if_interrupted
    finally:
        if handled:
            signal.signal(signal.SIGINT, handler)
        stop_if_interrupted()
