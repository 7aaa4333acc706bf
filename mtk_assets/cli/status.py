"""mtk status"""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from mtk_assets.config import TOKENIZER_FOLDERS, Config, config_file, is_name
from mtk_assets.core.wording import counted
from mtk_assets.dataset.versions import is_dataset
from mtk_assets.demo import config_or_demo, is_demo, own_places
from mtk_assets.errors import CheckFailed, InputError
from mtk_assets.models.registry import TOKENIZERS

if TYPE_CHECKING:
    from mtk_assets.tables.table import Table

SHOWN_REJECTS = 5
INSIDE_A_TABLE = re.compile(
    r"(?P<table>.+?)/((versions|inspect)/(?P<version>[0-9]{6})-[0-9a-f]{8}(\.html)?|current|rejects\.parquet)"
    r"(/rows|/rejects\.parquet)?/?"
)


def register(commands: Any) -> None:
    parser = commands.add_parser("status", help="show the settings in force, and what the tables and datasets hold")
    parser.add_argument(
        "tables",
        nargs="*",
        metavar="TABLE",
        help="a table's folder, URL or asset key, or a dataset's folder (default: all that mtk.toml names)",
    )
    parser.add_argument(
        "--verify", action="store_true", help="check every file of these tables or datasets against its SHA-256"
    )
    parser.set_defaults(run=_status)


def _status(args: argparse.Namespace) -> None:
    if args.tables and args.verify:
        _verify(args.tables)
    elif args.tables:
        for location in args.tables:
            print(_describe_dataset(location) if is_dataset(location) else describe_table(location))
    elif args.verify:
        _verify_project(config_or_demo())
    else:
        _describe_project(config_or_demo())


def _describe_project(config: Config) -> None:
    from mtk_assets.tables.table import Table

    def describe(name: str, corpus: Config) -> None:
        for spec in corpus.tokenizers:
            if Table(location := corpus.storage.location(spec.tokens_asset)).versions():
                print(f"\n{describe_table(location)}")
            else:
                key = f"{name}/{spec.tokens_asset}" if name else spec.tokens_asset
                print(f"\n{location}\n  not made yet: dagster asset materialize --select {key}")
        for location in filter(is_dataset, corpus.dataset_locations()):
            print(f"\n{_describe_dataset(location)}")

    origin = config_file() or f"the defaults, with {', '.join(own_places())}"
    print(f"Settings: {'the demo, since there is no mtk.toml' if is_demo() else origin}")
    config.for_each_corpus(describe)
    in_use = {spec.section for corpus in config.corpora.values() for spec in corpus.tokenizers}
    for group in (spec.section for spec in TOKENIZERS if spec.section not in in_use):
        print(f"\nThe {group} group is off. To turn it on, set sources under [{group}].")
    if not config.parity.has_codec:
        print("\nThe codec's parity assets are off. To turn them on, set captures under [parity].")
    if not config.engine.model:
        print("\nThe engine group is off. To turn it on, set model and video under [engine].")


def _verify_project(config: Config) -> None:
    seen: list[str] = []

    def verify(name: str, corpus: Config) -> None:
        seen.extend(made := [*corpus.made_tables(), *filter(is_dataset, corpus.dataset_locations())])
        _verify(made)

    config.for_each_corpus(verify)
    if not seen:
        raise InputError("the settings", "name no table that has been made. Give a table's folder.")


def _verify(locations: list[str]) -> None:
    from mtk_assets.dataset.verify import verify as verify_dataset
    from mtk_assets.tables.verify import verify

    damaged = []
    for location in locations:
        if is_dataset(location):
            count, faults = verify_dataset(Path(location).expanduser())
        else:
            newest = (table := find_table(location)[0]).manifest()
            location = table.store.location
            count, faults = verify(table)
        print(f"{location}: {count - len(faults)} of {count} files are as they were written.")
        for name, fault in faults.items():
            if old := name.startswith("versions/") and not name.startswith(newest.folder):
                fault += ". It belongs to an old version, which is not rebuilt"
            print(f"  {name} {fault}.")
            if not old:
                damaged.append(location)
    if damaged:
        raise CheckFailed(f"{', '.join(dict.fromkeys(damaged))}: has damaged files. The next run rebuilds them.")


def _describe_dataset(location: str) -> str:
    from mtk_assets.dataset.format import read_info

    info = read_info(Path(location).expanduser())
    facts: dict[str, object] = {
        "format": info.format,
        "samples": ", ".join(f"{count:,} in {split}" for split, count in info.samples.items()),
        "tables": ", ".join(f"{table.location}@{table.version}" for table in info.tables.values()),
        "weights": info.stand_in and "stand-in: these ids mean nothing to a real model",
    }
    return _listed(location, facts)


def _listed(location: str, facts: dict[str, object]) -> str:
    return "\n".join([location, *(f"  {name:<9}{fact}" for name, fact in facts.items() if fact)])


def describe_table(location: str) -> str:
    table, version = find_table(location)
    manifest = table.manifest(version)
    recipe = manifest.recipe
    steps = [recipe.name, *filter(None, [recipe.precision]), *(f"{k} {v}" for k, v in recipe.preprocessing.items())]
    facts: dict[str, object] = {
        "version": f"{manifest.version}, of {manifest.created:%Y-%m-%d %H:%M} UTC",
        "holds": f"{counted(manifest.rows, 'row', ',')}, {counted(manifest.ids, 'id', ',')}",
        "sources": f"{manifest.sources:,} in {manifest.source_root}: "
        f"{manifest.skipped:,} skipped, {manifest.rejected:,} rejected",
        "recipe": f"{recipe.digest} ({', '.join(steps)})",
        "weights": manifest.weights,
        "checked": manifest.weights and manifest.evidence,
    }
    rejects = table.rejects(manifest).slice(0, SHOWN_REJECTS).to_pylist()
    causes = [f"  rejected {row['source']}: {row['cause']}" for row in rejects]
    return "\n".join([_listed(table.store.location, facts), *causes])


def find_table(given: str) -> "tuple[Table, int | None]":
    """A table and perhaps a version, from TABLE[@VERSION], an asset's key, or a path or link on the asset's page.

    Example: `find_table("data/mimi_tokens/versions/000002-1a2b3c4d/rows")` gives that table and 2.
    """
    from mtk_assets.tables.table import Table, table_and_version

    if given.startswith(("http://", "https://")):
        storage = config_or_demo().storage
        if storage.base_url and given.startswith(base := f"{storage.base_url.rstrip('/')}/"):
            given = storage.location(unquote(given.removeprefix(base)))
    if (inside := INSIDE_A_TABLE.fullmatch(given)) and (table := Table(inside["table"])).versions():
        return table, int(inside["version"]) if inside["version"] else None
    table, version = table_and_version(given)
    corpus, _, asset = (key := table.store.location).rpartition("/")
    is_key = asset in TOKENIZER_FOLDERS and (not corpus or is_name(corpus)) and not Path(key).exists()
    if is_key and not key.startswith("/") and (settings := config_or_demo().corpora.get(corpus)):
        table = Table(settings.storage.location(asset))
    return table, version
