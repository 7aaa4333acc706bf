"""mtk status"""

import argparse
from pathlib import Path
from typing import Any

from mtk_assets.config import Config, config_file
from mtk_assets.dataset.settings import FORMATS
from mtk_assets.dataset.versions import is_dataset
from mtk_assets.demo.settings import config_or_demo, is_demo, own_places
from mtk_assets.errors import CheckFailed, InputError
from mtk_assets.models.registry import TOKENIZERS

SHOWN_REJECTS = 5


def register(commands: Any) -> None:
    parser = commands.add_parser("status", help="show the settings in force, and what the tables hold")
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="default: those that the settings name")
    parser.add_argument("--verify", action="store_true", help="compare every file with its digest, in datasets too")
    parser.set_defaults(run=_status)


def _status(args: argparse.Namespace) -> None:
    if args.verify:
        config = None if args.tables else config_or_demo()
        _verify([*made_tables(config), *filter(is_dataset, dataset_locations(config))] if config else args.tables)
    elif args.tables:
        print("\n".join(map(describe_table, args.tables)))
    else:
        _describe_project(config_or_demo())


def made_tables(config: Config) -> list[str]:
    from mtk_assets.tables.table import Table

    locations = map(config.storage.location, ["frame_sets", *(spec.tokens_asset for spec in TOKENIZERS)])
    return [location for location in locations if Table(location).versions()]


def dataset_locations(config: Config) -> list[str]:
    return [config.training.location(format, config.storage.location) for format in FORMATS]


def _describe_project(config: Config) -> None:
    from mtk_assets.tables.table import Table

    origin = config_file() or f"the defaults, with {', '.join(own_places())}"
    print(f"Settings: {'the demo, since there is no mtk.toml' if is_demo() else origin}")
    for spec in TOKENIZERS:
        group, name, location = spec.section, spec.tokens_asset, config.storage.location(spec.tokens_asset)
        if spec not in config.tokenizers:
            print(f"\nThe {group} group is off. To turn it on, set sources under [{group}].")
        elif not Table(location).versions():
            print(f"\n{location}\n  not made yet: dagster asset materialize --select {name}")
        else:
            print(f"\n{describe_table(location)}")
    if not config.parity.has_codec:
        print("\nThe codec's parity assets are off. To turn them on, set captures under [parity].")
    if not config.engine.model:
        print("\nThe engine group is off. To turn it on, set model and video under [engine].")


def _verify(locations: list[str]) -> None:
    from mtk_assets.dataset.verify import verify as verify_dataset
    from mtk_assets.tables.table import Table
    from mtk_assets.tables.verify import verify

    if not locations:
        raise InputError("the settings", "name no table that has been made. Give a table's folder.")
    damaged = []
    for location in locations:
        if is_dataset(location):
            count, faults = verify_dataset(Path(location).expanduser())
        else:
            newest = (table := Table(location)).manifest()
            count, faults = verify(table)
        print(f"{location}: {count - len(faults)} of {count} files are as they were written.")
        for name, fault in faults.items():
            if old := name.startswith("versions/") and not name.startswith(newest.folder):
                fault += ". It belongs to an old version, which is not rebuilt"
            print(f"  {name} {fault}.")
            damaged += [] if old else [location]
    if damaged:
        raise CheckFailed(f"{', '.join(dict.fromkeys(damaged))}: has damaged files. The next run rebuilds them.")


def describe_table(location: str) -> str:
    from mtk_assets.tables.table import Table

    table = Table(location)
    manifest = table.manifest()
    recipe = manifest.recipe
    steps = [recipe.name, *filter(None, [recipe.precision]), *(f"{k} {v}" for k, v in recipe.preprocessing.items())]
    facts = {
        "version": f"{manifest.version}, of {manifest.created:%Y-%m-%d %H:%M} UTC",
        "holds": f"{manifest.rows:,} rows, {manifest.ids:,} ids",
        "sources": f"{manifest.sources:,} in {manifest.source_root}: "
        f"{manifest.skipped:,} skipped, {manifest.rejected:,} rejected",
        "recipe": f"{recipe.digest} ({', '.join(steps)})",
        "weights": manifest.weights,
        "checked": manifest.weights and manifest.evidence,
    }
    lines = [location, *(f"  {name:<9}{fact}" for name, fact in facts.items() if fact)]
    rejects = table.rejects(manifest).slice(0, SHOWN_REJECTS).to_pylist()
    return "\n".join(lines + [f"  rejected {row['source']}: {row['cause']}" for row in rejects])
