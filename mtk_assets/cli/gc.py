"""mtk gc"""

import argparse
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mtk_assets.cli.status import dataset_locations, made_tables
from mtk_assets.config import Config
from mtk_assets.demo.settings import config_or_demo
from mtk_assets.errors import InputError


def register(commands: Any) -> None:
    parser = commands.add_parser("gc", help="remove what nothing needs any more, and merge small shards")
    parser.add_argument("places", nargs="*", metavar="DIR", help="tables or datasets (default: all in the settings)")
    parser.add_argument("--dry-run", action="store_true", help="say what would be done, and change nothing")
    parser.add_argument("--keep", type=int, default=3, metavar="N", help="the last N versions stay (default: 3)")
    parser.add_argument("--days", type=float, default=7, metavar="D", help="so does all in use since (default: 7)")
    parser.set_defaults(run=_gc)


def _gc(args: argparse.Namespace) -> None:
    if args.keep < 1 or not args.days >= 0:
        raise InputError("--keep and --days", "must be at least 1 and at least 0.")
    idle = True
    for place, what in _steps(args, config_or_demo(), time.time() - args.days * 86400):
        print(f"{place}: {'would ' * args.dry_run}{what}", flush=True)
        idle = False
    if idle:
        print("Nothing to remove or merge.")


def _steps(args: argparse.Namespace, config: Config, older_than: float) -> Iterator[tuple[object, str]]:
    from mtk_assets.dataset import versions
    from mtk_assets.engine.unused import unused_engines
    from mtk_assets.tables.gc import collect
    from mtk_assets.tables.table import Table

    exported = dataset_locations(config)
    places = args.places or [*exported, *made_tables(config)]
    links = {place: Path(place).expanduser().absolute() for place in [*places, *exported]}
    links = {place: link for place, link in links.items() if link.is_symlink() and versions.all_versions(link)}
    tables = {place: table for place in places if (table := Table(place)).versions()}
    if unknown := [place for place in args.places if place not in links | tables]:
        raise InputError(unknown[0], "is no table or dataset that mtk has published.")

    pinned = []
    for place, link in links.items():
        with nullcontext() if args.dry_run else versions.one_writer(link):
            unused = versions.unused_versions(link, args.keep, older_than) if place in places else []
            pinned += versions.pins(set(versions.all_versions(link)) - set(unused))
            yield from _remove(place, unused, args.dry_run)
    for place, table in tables.items():
        own = {pin.version for pin in pinned if pin.holds(table)}
        yield from ((place, what) for what in collect(table, args.keep, older_than, own, args.dry_run))
    if not args.places:
        engines = unused_engines(str(config.engine.folder or config.storage.root), older_than)
        yield from _remove("engines", engines, args.dry_run)


def _remove(place: str, paths: Iterable[Path], dry_run: bool) -> Iterator[tuple[object, str]]:
    for path in paths:
        if not dry_run:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        yield place, f"remove {path}"
