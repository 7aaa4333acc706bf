"""Tell the user what a run made of the sources: which have no rows, no text, or are no longer in the table."""

import logging

from mtk_assets.core.wording import counted
from mtk_assets.media.blocks import SILENT_CHANNEL
from mtk_assets.media.limits import CONCEALED, UNLIKE_FRAMES
from mtk_assets.sources.corpus import Corpus
from mtk_assets.tables.build import EXAMPLES, Built
from mtk_assets.tables.changes import Changes
from mtk_assets.tables.format import Manifest, Tally
from mtk_assets.tables.table import Table

log = logging.getLogger(__name__)

WARNED_NOTES = (CONCEALED, SILENT_CHANNEL, UNLIKE_FRAMES)


def log_outcomes(total: Tally, built: list[Built]) -> None:
    for status, level in (("rejected", logging.WARNING), ("skipped", logging.INFO)):
        examples = [example for each in built for example in each.examples if example[1].status == status][:EXAMPLES]
        for name, outcome in examples:
            log.log(level, "%s is %s: %s", name, status, outcome.cause)
        if others := getattr(total, status) - len(examples):
            sources = counted(others, "more source" if examples else "source")
            log.log(level, "%s %s %s.", sources, "is" if others == 1 else "are", status)
    for note, count in total.notes.items():
        level = logging.WARNING if note in WARNED_NOTES else logging.INFO
        log.log(level, "%d of %d sources: %s.", count, total.sources, note)


def log_texts(table: Table, manifest: Manifest, corpus: Corpus) -> None:
    column, bare = corpus.options.text_column, manifest.with_rows - manifest.with_text
    if bare and (column or (not manifest.with_text and (corpus.shards or corpus.manifests))):
        partition = next(each for each in manifest.partitions if each.with_text < each.with_rows)
        records = table.records(manifest.only(lambda each: each is partition))
        name, record = next((name, record) for name, record in records.items() if not record.text)
        advice = f"If one of {', '.join(record.columns)} has it, name it with --text-column."
        if column:
            log.warning("%d of %d sources have no text under %s, such as %s.", bare, manifest.with_rows, column, name)
        else:
            log.warning("%s: no source has a text. %s", corpus.root, advice if record.columns else "Only ids are kept.")
    if fault := table.text_fault(manifest):
        log.warning("Some text cannot be read, which will stop an export. %s", fault)


def log_losses(table: Table, previous: Manifest, manifest: Manifest, changes: Changes) -> None:
    """Say which rows of the version before are not in this one."""
    if not (changes.lost or changes.changed):
        return
    moved = previous.source_root != manifest.source_root
    log.log(
        logging.WARNING if moved else logging.INFO,
        "%s: %sIt had %d sources: %d dropped, %d replaced by other content. Version %d has them until `mtk gc`.",
        table.store.location,
        f"was the table of {previous.source_root}, and is now that of {manifest.source_root}. " if moved else "",
        previous.with_rows,
        changes.lost,
        changes.changed,
        previous.version,
    )
