"""What `mtk parity tokens` compares: two sides, each a table, a file of ids or a folder of such files."""

import difflib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.errors import InputError, from_os_error
from mtk_assets.media.blocks import Channel
from mtk_assets.parity.reports import Report
from mtk_assets.parity.tokens.causes import MOST_CODEBOOKS, VERDICTS, Cause, unswap_axes
from mtk_assets.parity.tokens.comparison import (
    Comparison,
    IdRow,
    Pair,
    TableIds,
    compare_tables,
    flat_ids,
    heading_of,
    open_ids,
    tally,
)
from mtk_assets.parity.tokens.files import IdFile, IdFolder, pair_names, read_ids, reference_recipe, refuse_negative
from mtk_assets.parity.tokens.frames import Framing
from mtk_assets.parity.tokens.source_check import Judged, SourceCheck
from mtk_assets.sources.names import split_channel
from mtk_assets.tables.format import Recipe

# The size of a 30 s row, for files with no recipe: in ids, as WhisperVQ's, or in frames of several ids, as Mimi's.
ROW_IDS, ROW_FRAMES = 750, 375
FRAME_SECONDS, CODEBOOK_SIZE = 0.08, 2048  # of every tokenizer whose frames have several ids

Side = TableIds | IdFolder | Path
Ids = list[IdRow] | IdFile  # one source, as a table or a file has it


class TokensReport(Report, frozen=True):
    stem: ClassVar[str] = "token_comparison"

    min_equal_share: float
    faults: list[str]
    comparison: Comparison
    against_source: dict[str, Judged] = Field(default_factory=dict)  # "a" and "b"


def report_tokens(sides: "Sides", min_equal_share: float | None, check: SourceCheck | None = None) -> TokensReport:
    """Without `min_equal_share`, every id must be equal. With a `check`, a near-tie with the reference passes too."""
    comparison, judged = sides.compare(), {}
    share = min_equal_share if min_equal_share is not None else 0 if check else 1
    faults = comparison.faults(share)
    if check:
        judged = {"a": check.judge(flat_ids(sides.pair.a)), "b": check.judge(flat_ids(sides.pair.b))}
        comparison = _with_proved_causes(comparison, judged["a"], judged["b"], check.tries_ports)
        for side, found in judged.items():
            if layout := [cause.cause for cause in found.causes if not cause.is_in_the_encoder]:
                faults.append(f"{side.upper()} is not written as the reference's ids are: {', '.join(layout)}.")
            if (found.ids - found.faults) / found.ids < (1 if min_equal_share is None else min_equal_share):
                faults.append(f"Faults in {side.upper()}: {found.faults}.")
    return TokensReport(
        passed=not faults,
        stand_in=any(recipe.stand_in for recipe in sides.recipes) or bool(check and check.model.checkpoint.stand_in),
        min_equal_share=share,
        faults=faults,
        comparison=comparison,
        against_source=judged,
    )


def _with_proved_causes(comparison: Comparison, a: Judged, b: Judged, tried_ports: bool) -> Comparison:
    """Replace what the pattern of the ids suggested with what running the reference showed."""
    if not (item := comparison.first) or not item.first:
        return comparison
    replaced = {"unexplained", *(VERDICTS if tried_ports else ())}
    kept = [cause for cause in item.causes if cause.cause not in replaced]
    # A cause that both sides have is no difference between them.
    shared = [cause for cause in a.causes if cause.reproduced and cause in b.causes]
    proved = [cause for cause in a.causes + b.causes if cause.is_in_the_encoder and cause not in shared]
    if any(cause.cause in (*VERDICTS, "shift", "truncated", "extra_tail") for cause in kept):
        proved = [cause for cause in proved if cause.cause != "unexplained"]  # these account for the faults
    if any(cause.chunk_seconds for cause in proved):  # pieces that end inside a frame shift the ids, and add some
        kept = [cause for cause in kept if cause.harmless]
    item = item.model_copy(update={"causes": kept + list(dict.fromkeys(proved))})
    return comparison.model_copy(update={"first": item, "worst": [item]})


class Sides:
    def __init__(self, a: str, b: str, source: str | None, row: int | None, codebooks: int | None = None) -> None:
        """`source` and `row` pick the part of each side to compare. `codebooks` is for flat lists."""
        self.codebooks = codebooks
        self.a, self.b, self.source, self.row = _open(a), _open(b), source, row
        self.labels = [name if isinstance(side, Path) else side.label for name, side in ((a, self.a), (b, self.b))]
        self.recipes = [recipe for side in (self.a, self.b) if (recipe := _recipe(side))]
        self.files = {side: read_ids(side) for side in (self.a, self.b) if isinstance(side, Path)}
        if len(kinds := list(dict.fromkeys(recipe.name for recipe in self.recipes))) > 1:
            raise InputError(b, f"holds {kinds[1]} ids, and {a} holds {kinds[0]} ids. Compare tables of one tokenizer.")
        self.collections = [side for side in (self.a, self.b) if not isinstance(side, Path)]
        for side in self.collections:
            if isinstance(side, TableIds) and not side.manifest.rows:
                raise InputError(side.label, "has no rows to compare.")
        if source is not None and not self.collections:
            raise InputError(a, "--source picks from a table or a folder, and both sides are files.")
        if row is None and any(map(_is_reference, self.collections)):
            self.row = 0  # the reference's files hold no more

    def compare(self) -> Comparison:
        heading = Comparison(a=self.labels[0], b=self.labels[1])
        if isinstance(self.a, TableIds) and isinstance(self.b, TableIds):
            if self.source is None and self.row is None:
                return compare_tables(self.a, self.b)
            return tally(heading_of(self.a, self.b), [self.pair])
        if isinstance(self.a, Path) or isinstance(self.b, Path) or self.source is not None:
            return tally(heading, [self.pair])
        partners, unreadable = pair_names(list(self.a.sources), list(self.b.sources)), []

        def pairs() -> Iterator[Pair]:
            # A table is read once, in its own order. The folder's files can be opened in any.
            table = next((side for side in self.collections if isinstance(side, TableIds)), None)
            names = {pair[1] if table is self.b else pair[0]: pair for pair in partners.items()}
            for name, rows in table.read(names) if table else dict.fromkeys(names).items():
                try:
                    yield self._pair(*names[name], table_rows=rows)
                except (InputError, OSError) as error:
                    unreadable.append(str(error if isinstance(error, InputError) else from_os_error(error)))

        # A reference folder is a sample, so the other side may well have more.
        only_in_a, only_in_b = self.a.sources.keys() - partners.keys(), self.b.sources.keys() - set(partners.values())
        alone = {
            "only_in_a": [] if partners and _is_reference(self.b) else sorted(only_in_a),
            "only_in_b": [] if partners and _is_reference(self.a) else sorted(only_in_b),
        }
        return tally(heading, pairs()).model_copy(update=alone | {"unreadable": sorted(unreadable)})

    @cached_property
    def pair(self) -> Pair:
        """The one source to compare."""
        source = self.source
        if source is None and self.collections:
            first = self.collections[0]
            if len(first.sources) > 1:
                cause = f"has {len(first.sources)} sources. Say which to compare, as in --source {min(first.sources)}"
                raise InputError(first.label, cause)
            source = min(first.sources)
        return self._pair(_find(self.a, source or "ids"), _find(self.b, source or "ids"))

    def made_by(self) -> tuple[str | None, dict[str, Any]]:
        """The tokenizer and its options, as far as the sides show them."""
        if self.recipes:
            return self.recipes[0].name, dict(self.recipes[0].preprocessing)
        name = next((file.tokenizer for file in self.files.values() if file.tokenizer), None)
        codebooks = self.pair.a[0].framing.codebooks
        return name, {"codebooks": codebooks} if codebooks > 1 else {}

    @property
    def channel(self) -> Channel | None:
        """The channel in the source's name, or else that of the first side that is a table."""
        if (named := split_channel(self.source or "")[1]) is not None:
            return named
        channels = (side.manifest.options.get("channel", 0) for side in self.collections if isinstance(side, TableIds))
        return next((channel for channel in channels if channel != "each"), None)

    def require_weights(self, checkpoint: Checkpoint) -> None:
        if any(recipe.checkpoint != checkpoint.digest for recipe in self.recipes):
            raise InputError(checkpoint.label, "is not the checkpoint that made these ids. Give that as --checkpoint.")

    def _pair(self, name_a: str, name_b: str, table_rows: list[IdRow] | None = None) -> Pair:
        """One source's rows on each side, in one layout. `table_rows` spares reading a table again."""
        a, b, layout = _frames_first(self._read(self.a, name_a, table_rows), self._read(self.b, name_b, table_rows))
        rows_a, rows_b = self._pick(a, b, self.labels[0], name_a), self._pick(b, a, self.labels[1], name_b)
        if any(row.ids.min(initial=0) < 0 for row in rows_b):  # on one side alone it is padding, and a difference
            refuse_negative(self.labels[0], flat_ids(rows_a))
        (_, codebooks_a), (_, codebooks_b) = _grid(a), _grid(b)
        codebooks = codebooks_a or codebooks_b
        if codebooks_a and codebooks_b and codebooks_a != codebooks_b:
            if narrowed := _shared_codebooks(rows_a, rows_b, codebooks_a, codebooks_b):
                (rows_a, rows_b), codebooks = narrowed, min(codebooks_a, codebooks_b)
            else:
                codebooks = None
        row_ids = min(len(rows_a[0].ids), len(rows_b[0].ids))
        if not layout and (swapped := unswap_axes(flat_ids(rows_a), flat_ids(rows_b), row_ids)):
            layout, order = swapped
            if isinstance(b, list) or (codebooks_b and not codebooks_a):  # then B is the side whose order is known
                rows_a = _reordered(rows_a, order.argsort())
            else:
                rows_b = _reordered(rows_b, order)
        codebooks = codebooks or self.codebooks or 1
        known = Framing.of(self.recipes[0]) if self.recipes else Framing(1, FRAME_SECONDS if codebooks > 1 else None)
        rows_a = [row._replace(framing=known._replace(codebooks=codebooks)) for row in rows_a]
        return Pair(name_a, rows_a, rows_b, layout=layout)

    def _read(self, side: Side, name: str, table_rows: list[IdRow] | None) -> Ids:
        if isinstance(side, TableIds):
            return table_rows or dict(side.read([name]))[name]
        return self.files[side] if isinstance(side, Path) else read_ids(side.file(name))

    def _pick(self, own: Ids, other: Ids, label: str, name: str) -> list[IdRow]:
        """The rows of one side that `--row` chooses. A file may hold that row alone, or the whole source."""
        rows = own if isinstance(own, list) else _as_rows(own.parts)
        if self.row is None:
            return rows
        if isinstance(own, IdFile):
            ids = flat_ids(rows)
            sizes = [len(row.ids) for row in other] if isinstance(other, list) else [part.size for part in other.parts]
            if isinstance(other, list) or len(sizes) > len(rows) == 1:
                # The file stands for the other side's row, unless it is nearer the whole in length.
                if self.row >= len(sizes) or abs(len(ids) - sizes[self.row]) <= abs(len(ids) - sum(sizes)):
                    return rows
                rows = _as_rows(np.split(ids, np.cumsum(sizes[:-1])))
            elif len(rows) == 1:
                size = self._row_ids(own.parts[0], other.parts[0])
                if _is_one_row(ids, sizes[0], self.row, size):
                    return rows
                rows = _as_rows(np.split(ids, range(size, len(ids), size)))
        if self.row >= len(rows):
            raise InputError(label, f"has no row {self.row} for {name}. Its last is {len(rows) - 1}.")
        return [rows[self.row]]

    def _row_ids(self, *both: np.ndarray) -> int:
        """The number of ids in a row, for files that do not mark their rows."""
        if self.recipes:
            steps = self.recipes[0].preprocessing
            frames = int(steps["window_seconds"]) * int(steps["sample_rate"]) // int(steps["samples_per_id"])
            return frames * self.recipes[0].codebooks
        codebooks = next(filter(None, map(_codebooks, both)), None)
        return ROW_FRAMES * codebooks if codebooks else ROW_IDS


def _as_rows(parts: list[np.ndarray]) -> list[IdRow]:
    return [IdRow(number, None, part.ravel()) for number, part in enumerate(parts) if part.size]


def _is_one_row(ids: np.ndarray, other: int, row: int, size: int) -> bool:
    """Whether a file holds `row` alone and not the whole source. The other file has `other` ids, and a row `size`."""

    def in_row(whole: int) -> int:
        return min(max(whole - row * size, 0), size)

    if (ids[size:] < 0).all():  # it has nothing past one row, or only padding
        return True
    if len(ids) < other:
        return abs(len(ids) - in_row(other)) <= other - len(ids)
    return other <= size and len(ids) - other < abs(in_row(len(ids)) - other) and row > 0


def _open(name: str) -> Side:
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    if path.is_dir() and not (path / "manifests").is_dir() and (folder := IdFolder(path)).sources:
        return folder
    return open_ids(name)


def _recipe(side: Side) -> Recipe | None:
    return reference_recipe(side) if isinstance(side, Path) else side.recipe


def _is_reference(side: Side) -> bool:
    return isinstance(side, IdFolder) and side.recipe is not None


def _grid(read: Ids) -> tuple[int, int | None]:
    """The number of frames, and of codebooks if the side shows that it has several."""
    if isinstance(read, IdFile):
        return sum(map(len, read.parts)), _codebooks(read.parts[0])
    codebooks = read[0].framing.codebooks
    return sum(len(row.ids) for row in read) // codebooks, codebooks if codebooks > 1 else None


def _frames_first(a: Ids, b: Ids) -> tuple[Ids, Ids, Cause | None]:
    """Transpose a file whose shape is [codebooks, frames], as transformers' is. If only one side is so, say that."""

    def shape(read: Ids) -> tuple[int, ...]:
        if isinstance(read, IdFile) and len(read.parts) == 1 and read.parts[0].ndim == 2 and len(read.parts[0]) > 1:
            return read.parts[0].shape
        return 0, 0

    def transposed(read: Any) -> IdFile:
        return read._replace(parts=[read.parts[0].T])

    def is_wide(read: Any) -> bool:
        return 0 < shape(read)[0] <= MOST_CODEBOOKS < shape(read)[1] and read.parts[0].max() < CODEBOOK_SIZE

    def is_crosswise(read: Ids, other: Ids) -> bool:
        (rows, columns), (frames, codebooks) = shape(read), _grid(other)
        fits = (rows == codebooks or columns == frames) and rows != frames and columns != codebooks
        return bool(codebooks and fits and 0 < rows <= MOST_CODEBOOKS)

    def cause(side: str, read: Ids) -> Cause:
        detail = f"{side} has its axes swapped: its shape is {list(shape(read))}, which is [codebooks, frames]."
        return Cause(cause="swapped_axes", detail=f"{detail} It was transposed before counting.", harmless=True)

    if is_wide(a) and is_wide(b):
        return transposed(a), transposed(b), None
    # With under 33 frames, either file could be the one. The number of codebooks is usually a power of two.
    prefer_a = shape(a)[0].bit_count() == 1 and shape(b)[0].bit_count() > 1
    if is_crosswise(a, b) and (prefer_a or not is_crosswise(b, a)):
        return transposed(a), b, cause("A", a)
    return (a, transposed(b), cause("B", b)) if is_crosswise(b, a) else (a, b, None)


def _reordered(rows: list[IdRow], order: np.ndarray) -> list[IdRow]:
    parts = np.split(flat_ids(rows)[order], np.cumsum([len(row.ids) for row in rows[:-1]], dtype=int))
    return [row._replace(ids=ids) for row, ids in zip(rows, parts, strict=True)]


def _shared_codebooks(a: list[IdRow], b: list[IdRow], codebooks_a: int, codebooks_b: int) -> list[list[IdRow]] | None:
    """Both sides with only the codebooks that both have, or None unless they are the same number of whole frames."""
    sides, shared = [(a, codebooks_a), (b, codebooks_b)], min(codebooks_a, codebooks_b)
    frames = {sum(len(row.ids) for row in rows) // count for rows, count in sides}
    if len(frames) > 1 or any(len(row.ids) % count for rows, count in sides for row in rows):
        return None
    return [[row._replace(ids=row.ids.reshape(-1, count)[:, :shared].ravel()) for row in rows] for rows, count in sides]


def _codebooks(ids: np.ndarray) -> int | None:
    return ids.shape[1] if ids.ndim == 2 and 1 < ids.shape[1] <= MOST_CODEBOOKS else None


def _find(side: Side, source: str) -> str:
    """The side's own name for a source."""
    if isinstance(side, Path):
        return source
    if source in (side.table.digests(side.manifest, [source]) if isinstance(side, TableIds) else side.sources):
        return source
    if isinstance(side, IdFolder) and (found := pair_names([source], list(side.sources))):
        return found[source]
    close = difflib.get_close_matches(source, side.sources, n=1, cutoff=0)
    raise InputError(side.label, f"has no source {source}. The nearest name is {close[0]}.")
