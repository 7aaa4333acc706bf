"""mtk gc"""

import argparse
import shutil
import time
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from mtk_assets.config import Config
from mtk_assets.core.retention import Retention, collect_reports, has_history
from mtk_assets.core.wording import counted
from mtk_assets.dataset import versions
from mtk_assets.demo import config_or_demo
from mtk_assets.engine.layout import PRODUCTION, SEARCH, unused_engines
from mtk_assets.errors import InputError

REPORTS = ("token_parity_report", "codec_parity_report")


def register(commands: Any) -> None:
    parser = commands.add_parser("gc", help="remove old versions, reports and engines, and compact the cache")
    parser.add_argument(
        "places",
        nargs="*",
        metavar="DIR",
        help="the tables, datasets or reports to clean (default: all that mtk.toml names)",
    )
    parser.add_argument("--dry-run", action="store_true", help="say what would be done, and change nothing")
    parser.add_argument(
        "--keep", type=int, default=3, metavar="N", help="keep the last N versions, engines or reports (default: 3)"
    )
    parser.add_argument(
        "--days", type=float, default=7, metavar="D", help="also keep what was in use in the last D days (default: 7)"
    )
    parser.set_defaults(run=_gc)


def _gc(args: argparse.Namespace) -> None:
    if args.keep < 1 or not args.days >= 0:
        raise InputError("--keep and --days", "must be at least 1 and at least 0.")
    config = config_or_demo()
    collector = _Collector(Retention(args.keep, since=time.time() - args.days * 86400), args.dry_run)
    if args.places:
        collector.places(args.places, config)
    else:
        collector.project(config)
    if collector.idle:
        print("Nothing to remove or merge.")


class _Collector:
    """Prints each step as it takes it."""

    def __init__(self, retention: Retention, dry_run: bool) -> None:
        self.retention, self.dry_run = retention, dry_run
        self.idle = True

    def project(self, config: Config) -> None:
        # The top level's datasets may be of any corpus's tables. If one cannot be read, no table is safe to collect.
        config.for_each_corpus(partial(self._corpus, self._datasets(config)))

    def _corpus(self, top_level_pins: list[versions.Pin], name: str, corpus: Config) -> None:
        pins = top_level_pins + (self._datasets(corpus) if name else [])
        for place in corpus.made_tables():
            self._table(place, pins)
        for place in map(corpus.storage.location, REPORTS):
            self._reports(place)
        if not name:
            engines = str(corpus.engine.folder or corpus.storage.root)
            self._engines(engines)
            for asset in (SEARCH, PRODUCTION):
                self._reports(f"{engines.rstrip('/')}/{asset}")

    def places(self, places: list[str], config: Config) -> None:
        from mtk_assets.tables.table import Table

        tables = [place for place in places if Table(place).versions()]
        for place in places:
            if not (place in tables or _link(place) or has_history(place)):
                raise InputError(place, "is no table or dataset that mtk has published, and holds no report.")
        exported = [place for corpus in config.corpora.values() for place in corpus.dataset_locations()]
        pins = [pin for place in dict.fromkeys(places + exported) for pin in self._dataset(place, place in places)]
        for place in dict.fromkeys(places):
            if place in tables:
                self._table(place, pins)
            else:
                self._reports(place)

    def _datasets(self, corpus: Config) -> list[versions.Pin]:
        return [pin for place in corpus.dataset_locations() for pin in self._dataset(place, collect=True)]

    def _dataset(self, place: str, collect: bool) -> list[versions.Pin]:
        """If `collect`, remove a dataset's old versions. Returns the table versions that the rest were made from."""
        if not (link := _link(place)):
            return []
        with nullcontext() if self.dry_run else versions.one_writer(link):
            unused = versions.unused_versions(link, self.retention) if collect else []
            pins = versions.pins(set(versions.all_versions(link)) - set(unused))
            for folder in unused:
                self._version(place, folder)
        return pins

    def _version(self, place: str, folder: Path) -> None:
        from mtk_assets.dataset.verify import own_files, remove_version

        present = {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}
        others = sorted(present - own_files(folder))
        if not self.dry_run:
            remove_version(folder)
        kept = f", except {counted(len(others), 'file')} that mtk does not list, such as {others[0]}" if others else ""
        self._say(place, [f"remove {folder}{kept}"])

    def _table(self, place: str, pins: list[versions.Pin]) -> None:
        from mtk_assets.tables.gc import collect
        from mtk_assets.tables.table import Table

        table = Table(place)
        pinned = {pin.version for pin in pins if pin.holds(table)}
        self._say(place, collect(table, self.retention, pinned, self.dry_run))

    def _reports(self, place: str) -> None:
        self._say(place, collect_reports(place, self.retention, self.dry_run))

    def _engines(self, folder: str) -> None:
        for path in unused_engines(folder, self.retention):
            if not self.dry_run:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            self._say("engines", [f"remove {path}"])

    def _say(self, place: str, steps: Iterable[str]) -> None:
        for what in steps:
            print(f"{place}: {'would ' * self.dry_run}{what}", flush=True)
            self.idle = False


def _link(place: str) -> Path | None:
    """The dataset's link, or None if `place` is not a dataset."""
    link = Path(place).expanduser().absolute()
    return link if link.is_symlink() and versions.all_versions(link) else None
