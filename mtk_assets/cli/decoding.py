"""What the `decode` commands share: a source's rows in a table, a range of time, and the table's own checkpoint."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtk_assets.checkpoints.checkpoint import Checkpoint
from mtk_assets.cli.outputs import check_output
from mtk_assets.cli.tokenize import settings_for
from mtk_assets.config import Config
from mtk_assets.core.files import is_url
from mtk_assets.core.settings import STAND_IN
from mtk_assets.errors import InputError
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_assets.sources.layouts.fields import parse_time
from mtk_assets.sources.names import whole_file

if TYPE_CHECKING:
    from mtk_assets.tables.format import Manifest


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--source", help="which recording or video of a table to decode, by its `source` column")
    parser.add_argument("--start", type=_seconds, metavar="TIME", help="decode from this time, in seconds or [H:]M:S")
    parser.add_argument("--end", type=_seconds, metavar="TIME", help="decode up to this time (default: the end)")


def _seconds(text: str) -> float:
    if (seconds := parse_time(text)) is None:
        raise argparse.ArgumentTypeError(f"{text} is no time. Give seconds or [H:]M:S, as in 90.5 or 1:30.5")
    return seconds


def chosen_range(args: argparse.Namespace, start: float, rate: int, count: int) -> range:
    """The frames or samples from --start to --end. The whole has `count`, at `rate` a second from `start` on."""
    if args.end is not None and args.end <= (args.start or 0):
        raise InputError("--end", "must be later than --start, which is 0 if left out.")
    first = 0 if args.start is None else max(0, round((args.start - start) * rate))
    stop = count if args.end is None else min(count, round((args.end - start) * rate))
    if first >= stop:
        cause = f"runs from {start:.2f} s to {start + count / rate:.2f} s, and has nothing from --start to --end."
        raise InputError(args.source or args.ids, cause)
    return range(first, stop)


def stand_in_note(checkpoint: Checkpoint) -> str:
    return ", decoded by stand-in weights" if checkpoint.stand_in else ""


def table_rows(args: argparse.Namespace, spec: TokenizerSpec) -> "tuple[Manifest, list[dict[str, Any]]] | None":
    """The rows of --source, whose file must not be the output. None if the ids are in a file."""
    from mtk_assets.tables.table import table_and_version

    table, version = table_and_version(args.ids)
    if Path(args.ids).is_file() or not (is_url(args.ids) or Path(table.store.location).is_dir()):
        if not Path(args.ids).exists():
            raise InputError(args.ids, "no such file or table.")
        if args.source:
            raise InputError(args.ids, "is not a table, so --source does not apply.")
        return None
    manifest = table.manifest(version)
    if manifest.recipe.name != spec.name:
        raise InputError(args.ids, f"is a {manifest.recipe.name} table, not a {spec.name} one.")
    if args.source is None:
        raise InputError(args.ids, "is a table, so it takes --source, with a path from its `source` column.")
    check_output(args.output, Path(manifest.source_base or manifest.source_root, whole_file(args.source)))
    return manifest, table.source_rows(manifest, args.source)


def with_own_checkpoint(args: argparse.Namespace, spec: TokenizerSpec, manifest: "Manifest", table: str) -> Config:
    """Settings that name the table's weights. Without --checkpoint, the recorded place is tried before mtk.toml's."""
    candidates = [args] if args.checkpoint else [argparse.Namespace(**vars(args) | _recorded(manifest)), args]
    causes = []
    for candidate in candidates:
        config = settings_for(candidate, spec.section)
        try:
            found = spec.find_checkpoint(config.section_of(spec), config.hub)
        except InputError as error:
            causes.append(str(error))
            continue
        if found.digest == manifest.recipe.checkpoint:
            return config
        causes.append(
            f"{found.label} has the digest {found.digest[:16]}. Give a copy of those weights as --checkpoint."
        )
    made_by = f"{manifest.weights}, digest {manifest.recipe.checkpoint!s:.16}"
    raise InputError(table, f"can be decoded only by the weights that made it: {made_by}. {causes[0]}")


def _recorded(manifest: "Manifest") -> dict[str, str | None]:
    """Where the weights were when the table was made."""
    found = manifest.weights_from or _from_old_label(manifest.weights or "")
    if manifest.recipe.stand_in and not found["revision"] and not Path(found["checkpoint"] or "").exists():
        return {"checkpoint": STAND_IN}  # each machine builds its own
    return {name: value for name, value in found.items() if value}


def _from_old_label(label: str) -> dict[str, str | None]:
    """The manifests of mtk 0.1 and 0.2 have only a label: FOLDER or REPO@COMMIT, perhaps within "stand-in (...)"."""
    origin = re.sub(r"^stand-in \((.*)\)$", r"\1", label)
    if match := re.fullmatch(r"([^/]+/[^/]+)@([0-9a-f]{40})", origin):
        return {"checkpoint": match[1], "revision": match[2]}
    return {"checkpoint": origin, "revision": None}
