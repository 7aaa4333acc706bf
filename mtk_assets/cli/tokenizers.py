"""The flags and the `tokenize` command that every tokenizer has."""

import argparse
import json
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from mtk_assets.config import KEYS, load_config
from mtk_assets.settings import CodePath, Precision
from mtk_assets.turns import take_turn

if TYPE_CHECKING:
    from mtk_assets.tables.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def add_model_flags(parser: argparse.ArgumentParser, *aliases: str, path: CodePath | None) -> None:
    parser.add_argument("--checkpoint", *aliases, metavar="D", help='a local folder, a hub repo, or "stand-in"')
    parser.add_argument("--revision", help="the hub repo's branch, tag or commit")
    parser.add_argument("--device", help="auto, cpu, cuda or cuda:N (default: auto)")
    parser.add_argument("--precision", choices=get_args(Precision), help="default: fp32; the others change some ids")
    parser.add_argument("--path", choices=get_args(CodePath), default=path, help=f"default: {path or 'fast'}")


def add_tokenize(commands: Any, what: str, *aliases: str) -> argparse.ArgumentParser:
    parser = commands.add_parser("tokenize", help=f"turn a folder of {what} into a checked token table")
    parser.add_argument("sources", type=Path, metavar="SOURCE_DIR")
    parser.add_argument("--out", required=True, metavar="DIR", help="the table: a folder or an fsspec URL")
    add_model_flags(parser, *aliases, path=None)
    parser.add_argument("--batch-size", type=int, metavar="N", help="chunks, or 30 s loads of speech, in a batch")
    parser.add_argument("--max-rejected-share", type=float, metavar="SHARE", help="more exits with 1 (default: 0.1)")
    parser.add_argument("--allow-shrink", action="store_true", default=None, help="let many sources leave the table")
    return parser


def build(args: argparse.Namespace, section: str, factory: Callable[..., "Tokenizer"]) -> tuple["Tokenizer", Any]:
    """A tokenizer and its section of the settings, with each flag over the setting of the same name."""
    from mtk_resources import Hub

    flags = {
        name: {key: value for key, value in vars(args).items() if f"{name}.{key}" in KEYS} for name in (section, "gpu")
    }
    config = load_config(None, **flags)
    settings = getattr(config, section)
    return factory(settings, config.gpu, Hub(**config.hub.model_dump())), settings


def turn_for(args: argparse.Namespace) -> AbstractContextManager[None]:
    return take_turn(load_config(gpu={"device": args.device}).gpu.device)


def tokenize(args: argparse.Namespace, section: str, factory: Callable[..., "Tokenizer"]) -> None:
    from mtk_assets.media.sources import require_folder
    from mtk_assets.tables.table import Table
    from mtk_assets.tables.update import update_table

    require_folder(args.sources)  # before a checkpoint is downloaded for nothing
    table = Table(args.out)
    tokenizer, settings = build(args, section, factory)
    with turn_for(args):
        run = update_table(table, settings.sources, tokenizer, settings.allow_shrink)
    manifest = run.manifest
    log.info("Version %d: %s.", manifest.version, manifest.evidence)
    summary = {
        **run.counts,
        **manifest.model_dump(include={"version", "sources", "rows", "ids", "weights", "agreement", "witnessed"}),
        "stand_in": manifest.recipe.stand_in,
        "recipe": manifest.recipe.digest,
        "table": table.store.where(f"{manifest.folder}/rows"),
        "seconds": round(run.seconds, 2),
    }
    print(json.dumps(summary))
    run.require_few_rejects(settings.max_rejected_share, table)
