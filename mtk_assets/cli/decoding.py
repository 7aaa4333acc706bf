"""What the `decode` commands share: a source's rows in a table, and the checkpoint that made them."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtk_assets.cli.tokenize import settings_for
from mtk_assets.core.files import is_url
from mtk_assets.core.settings import STAND_IN
from mtk_assets.errors import InputError
from mtk_assets.pipeline.spec import TokenizerSpec

if TYPE_CHECKING:
    from mtk_assets.tables.format import Manifest


def table_rows(args: argparse.Namespace, spec: TokenizerSpec) -> "tuple[Manifest, list[dict[str, Any]]] | None":
    """None if the ids are in a file."""
    from mtk_assets.tables.table import Table

    if not (is_url(args.ids) or Path(args.ids).is_dir()):
        if args.source:
            raise InputError(args.ids, "is not a table, so --source does not apply.")
        return None
    manifest = (table := Table(args.ids)).manifest()
    if manifest.recipe.name != spec.name:
        raise InputError(args.ids, f"is a {manifest.recipe.name} table, not a {spec.name} one.")
    if args.source is None:
        raise InputError(args.ids, "is a table, so it takes --source, with a path from its `source` column.")
    return manifest, table.source_rows(manifest, args.source)


def with_own_checkpoint(args: argparse.Namespace, spec: TokenizerSpec, manifest: "Manifest") -> argparse.Namespace:
    """The arguments, naming the table's checkpoint: the one given, else the one recorded, else that of the settings."""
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
            return candidate
        causes.append(
            f"{found.label} has the digest {found.digest[:16]}. Give a copy of those weights as --checkpoint."
        )
    made_by = f"{manifest.weights}, digest {manifest.recipe.checkpoint!s:.16}"
    raise InputError(args.ids, f"can be decoded only by the weights that made it: {made_by}. {causes[0]}")


def _recorded(manifest: "Manifest") -> dict[str, str | None]:
    """Where the weights were when the table was made."""
    origin = re.sub(r"^stand-in \((.*)\)$", r"\1", manifest.weights or "")
    if match := re.fullmatch(r"([^/]+/[^/]+)@([0-9a-f]{40})", origin):
        return {"checkpoint": match[1], "revision": match[2]}
    return {"checkpoint": STAND_IN if manifest.recipe.stand_in and not Path(origin).exists() else origin}
