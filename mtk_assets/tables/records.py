"""Each source's text and columns: kept with a version, and read afresh where the corpus is still there."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from mtk_assets.core.files import is_url
from mtk_assets.errors import InputError
from mtk_assets.sources.corpus import Corpus, without_repeats
from mtk_assets.sources.isolated import Session
from mtk_assets.sources.listing import source_at
from mtk_assets.sources.memos import Memos
from mtk_assets.sources.names import normalized, split_channel, whole_file
from mtk_assets.sources.source import Modality, ReadOptions, Record, Source
from mtk_assets.sources.texts import NO_TEXT, text_in
from mtk_assets.tables.format import Manifest
from mtk_assets.tables.table import Table

log = logging.getLogger(__name__)


class TableSources:
    """The sources that have rows in one version. `text_column` overrides the one that the table was made with."""

    def __init__(self, table: Table, manifest: Manifest, modality: Modality, text_column: str | None = None) -> None:
        self.table, self.manifest, self.modality = table, manifest, modality
        self.options = ReadOptions(**manifest.options)
        self.text_column = text_column or self.options.text_column
        self.base = manifest.source_base or manifest.source_root  # the folder that names start from
        self.counts: Counter[str] = Counter()
        self.unused: set[str] = set()  # the files that metadata names, but that have no rows here
        self._memos = Memos(table.store, read_only=True)

    @cached_property
    def digests(self) -> dict[str, str]:
        return self.table.digests(self.manifest)

    def records(self, need_text: bool = True, names: Iterable[str] | None = None) -> dict[str, Record]:
        """By name. With `need_text`, a text that cannot be read is an error."""
        stored, records, lost = (
            self.table.records(self.manifest) if "records.parquet" in self.manifest.files else {},
            {},
            [],
        )
        fresh = {name: self._fresh(name) for name in (self.digests if names is None else names)}
        for name, source in fresh.items():
            old = stored.get(name) or Record(media=self.digests[name])
            if source is None or (source.member and source.member.digest != old.media):
                records[name] = self._with_chosen_text(name, old) if need_text else old
                if name not in stored:
                    lost.append(name)
            elif source.text_fault and need_text:
                raise _stopping_export(source.text_fault)
            else:
                records[name] = replace(source.record, media=old.media)
        if need_text:
            self._report(fresh, lost)
        return records

    @staticmethod
    def warn_unused(tables: "list[TableSources]") -> int:
        """Warn of the files that metadata names but that have rows in none of the tables. Returns their number."""
        if unused := set().union(*(table.unused for table in tables)):
            unused = unused.difference(*(table._places for table in tables))
        if unused:
            log.warning("%d metadata rows name a file that has no tokens, such as %s.", len(unused), min(unused))
        return len(unused)

    def source(self, name: str) -> Source:
        """Ready to be decoded. Raises InputError if it is not what was tokenized."""
        source = None
        if self.manifest.format_version == 1:  # which needs no listing
            with suppress(FileNotFoundError, NotADirectoryError):
                source = source_at(self.base, name)
        if not (source := source or self._fresh(name)):
            raise InputError(self._location(name), "is gone. Tokenize again.")
        source = replace(source, name=name)
        if source.channel is None:
            source.channel = split_channel(name)[1] if self.options.channel == "each" else self.options.channel
        self._memos.add_digests([source])
        if isinstance(source.error, OSError):
            raise source.error
        if source.digest != self.digests[name]:
            raise InputError(source.location, "has changed since it was tokenized. Tokenize again.")
        return source

    def is_folder(self, name: str) -> bool:
        return self.source(name).is_folder

    @contextmanager
    def open(self, name: str) -> Iterator[list[Path]]:
        """Its file, or its frames in order, on this machine's disk. Of a segment, it is the whole file."""
        with closing(Session(source := self.source(name))) as session:
            yield session.local(source).paths
            source.require_unchanged()

    def _report(self, fresh: dict[str, Source | None], lost: list[str]) -> None:
        """Raise or log what is wrong with the texts. `lost` are the sources that are gone and left no record."""
        corpus, _ = self._listed
        if corpus and corpus.findings.faults:
            raise _stopping_export(corpus.findings.faults[0])
        if lost and len(lost) == len(self.digests):  # a mount point with nothing mounted is still a folder
            cause = f"no longer holds the sources of {self.table.store.location}. Is it mounted?"
            raise _stopping_export(InputError(self.manifest.source_root, cause))
        if lost:
            log.warning(
                "%d sources are gone since they were tokenized, and have no text, such as %s.", len(lost), lost[0]
            )
        if kept := sum(source is None for source in fresh.values()) - len(lost):
            log.info("%d sources are gone, and have the text that %s kept.", kept, self.table.store.location)
        if corpus:
            for warning in corpus.findings.warnings_for([s for s in fresh.values() if s], self.text_column):
                log.warning("%s", warning)
            self.unused = corpus.findings.named - self._places
        self.counts.update(sources_missing=len(lost), metadata_rows_unused=len(self.unused))

    @cached_property
    def _listed(self) -> tuple[Corpus | None, dict[str, Source]]:
        options = replace(self.options, text_column=self.text_column)
        try:
            corpus = Corpus(self.manifest.source_root, self.modality, options, self._memos)
        except InputError:
            return None, {}
        folders = {folder for name in {name.rpartition("/")[0] for name in self.digests} for folder in _parents(name)}
        corpus.manifests = [(file, base) for file, base in corpus.manifests if file.version is not None]
        try:
            sources = [*corpus.loose(), *corpus.in_shards(name for name in corpus.shards if name in folders)]
        except InputError as error:
            corpus.findings.faults.append(error)
            sources = []
        return corpus, {source.name: source for source in without_repeats(sources)}

    @cached_property
    def _places(self) -> set[str]:
        return {normalized(self._location(whole_file(name))) for name in self.digests}

    def _location(self, name: str) -> str:
        return name if name.startswith("/") or is_url(name) else f"{self.base}/{name}"

    def _fresh(self, name: str) -> Source | None:
        """The source as the corpus has it now."""
        _, listed = self._listed
        source = listed.get(name) or listed.get(split_channel(name)[0])
        return source if source and (source.files or source.columns) else None

    def _with_chosen_text(self, name: str, record: Record) -> Record:
        """An export may name another column, or one of several that the table could not choose between."""
        if record.text and self.text_column == self.options.text_column:
            return record
        columns = {name.replace("corpus_text", "text"): value for name, value in record.columns.items()}
        text = text_in(columns, self.text_column, name)
        if self.text_column == self.options.text_column or text:
            return replace(record, text=text)
        if record.text:
            cause = f"is gone, and {self.table.store.location} kept no {self.text_column} for it."
            raise InputError(name, f"{cause} Leave --text-column out.")
        return record


def _stopping_export(fault: InputError) -> InputError:
    return InputError(fault.subject, f"{fault.cause} {NO_TEXT}")


def _parents(folder: str) -> Iterator[str]:
    while folder:
        yield folder
        folder = folder.rpartition("/")[0]
