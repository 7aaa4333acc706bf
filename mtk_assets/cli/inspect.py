"""mtk inspect"""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any

from mtk_assets.cli.decoding import with_own_checkpoint
from mtk_assets.cli.outputs import check_output
from mtk_assets.cli.status import find_table
from mtk_assets.cli.tokenize import add_checkpoint_flags, settings_for
from mtk_assets.core.files import is_url
from mtk_assets.core.store import Store
from mtk_assets.errors import InputError
from mtk_assets.models.registry import spec_named

MOST_SAMPLES = 100


def register(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="write an HTML page with a table's totals, and samples to see or hear")
    parser.add_argument(
        "table",
        metavar="TABLE[@VERSION]",
        help="the table's folder, URL or asset key, or a path copied from Dagster's UI",
    )
    parser.add_argument(
        "--out", default="inspect.html", metavar="PAGE", help="the file to write (default: inspect.html)"
    )
    parser.add_argument(
        "--samples",
        type=int,
        default=6,
        metavar="N",
        help="how many sources to play; with 0, no media or weights are opened (default: 6)",
    )
    add_checkpoint_flags(parser)
    parser.set_defaults(run=_inspect)


def _inspect(args: argparse.Namespace) -> None:
    from mtk_assets.inspection.page import inspect_page

    if not 0 <= args.samples <= MOST_SAMPLES:
        raise InputError("--samples", f"must be from 0 to {MOST_SAMPLES}, since the page holds their media.")
    out = os.path.expanduser(args.out)  # a shell leaves --out=~/NAME as it is, but the store would not
    folder, slash, name = out.rpartition("/")
    if not name or (not is_url(out) and Path(out).is_dir()):
        raise InputError(args.out, "is a folder. Give the page's name, as in --out inspect.html.")
    check_output(out)
    store = Store(folder or slash or ".")
    table, version = find_table(args.table)
    manifest = table.manifest(version)
    spec = spec_named(manifest.recipe.name, args.table)
    limits = settings_for(args, spec.section).section_of(spec).limits
    own_settings = partial(with_own_checkpoint, args, spec, manifest, args.table)
    store.write(name, inspect_page(table, manifest, spec, args.samples, limits, own_settings))
    print(f"Saved: {args.out}")
