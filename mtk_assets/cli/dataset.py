"""mtk dataset export | preview"""

import argparse
import json
import logging
import warnings
from typing import Any

from mtk_assets.cli.summaries import dataset_summary
from mtk_assets.cli.tokenize import settings_for
from mtk_assets.config import Config
from mtk_assets.dataset.settings import FORMATS
from mtk_assets.demo import config_or_demo
from mtk_assets.errors import InputError

log = logging.getLogger(__name__)


def register(commands: Any) -> None:
    dataset = commands.add_parser("dataset", help="export tables for training, and preview the result")
    actions = dataset.add_subparsers(title="commands", metavar="COMMAND", required=True)

    export = actions.add_parser(
        "export",
        help="write tables as a dataset for Energon, Megatron, Hugging Face or Qwen3-TTS",
        description="Pack the ids and texts of tables into training samples, and split them into train and val.",
    )
    export.add_argument(
        "--table", action="append", metavar="TABLE[@VERSION]", help="a table to export; repeat it for several"
    )
    export.add_argument(
        "--out",
        required=True,
        metavar="DIR",
        help="the dataset to create or update; DIR becomes a link into DIR.versions",
    )
    export.add_argument("--format", choices=FORMATS, help="the dataset's file format (default: energon)")
    export.add_argument("--tokenizer", metavar="NAME", help="for megatron: a Hugging Face tokenizer's folder or repo")
    export.add_argument("--ref-audio", metavar="FILE", help="for qwen3-tts: a recording of the voice to learn")
    export.add_argument(
        "--template",
        metavar="TEXT",
        help="how a sample is laid out, such as 'Say: {text}\\n{audio}' (default: {text}{media})",
    )
    export.add_argument(
        "--val-share",
        type=float,
        metavar="SHARE",
        help="the share of the recordings to hold out for validation (default: 0.02)",
    )
    export.add_argument("--where", metavar="EXPR", help="keep the sources whose columns meet this SQL condition")
    export.add_argument(
        "--corpus-splits",
        action=argparse.BooleanOptionalAction,
        help="keep the corpus's own train, dev and test splits (default: on)",
    )
    export.add_argument("--split-column", metavar="COLUMN", help="take every source's split from this column")
    export.add_argument(
        "--group-by",
        metavar="EXPR",
        help="keep sources in one split if they share this column or SQL expression, such as speaker",
    )
    export.add_argument(
        "--pair",
        action=argparse.BooleanOptionalAction,
        help="join audio/1.wav to video/1.mp4; --no-pair joins no files (default: join only within a folder)",
    )
    export.add_argument(
        "--max-tokens",
        type=int,
        metavar="N",
        help="the most media tokens in a sample (default: 1920, with no limit for transcribed sources)",
    )
    export.add_argument("--codebooks", type=int, metavar="N", help="keep the first N codebooks (default: all)")
    export.add_argument("--text", action=argparse.BooleanOptionalAction, help="include the texts (default: on)")
    export.add_argument("--text-column", metavar="NAME", help="take the text from this column instead")
    export.add_argument(
        "--media", action=argparse.BooleanOptionalAction, help="also store the original media files (default: off)"
    )
    export.add_argument(
        "--index",
        action=argparse.BooleanOptionalAction,
        help="also write the index that Energon's join, aux and mount need (default: off)",
    )
    export.set_defaults(run=_export)

    preview = actions.add_parser("preview", help="show the first samples, as AVLMDataModule loads them")
    preview.add_argument(
        "dataset",
        nargs="?",
        metavar="DIR",
        help="an Energon dataset (default: the project's, or its blend)",
    )
    preview.add_argument("--split", default="train", help="the split to read (default: train)")
    preview.add_argument("-n", "--samples", type=int, default=3, metavar="N", help="how many to show (default: 3)")
    preview.add_argument("--full", action="store_true", help="show every id")
    preview.set_defaults(run=_preview)


def _export(args: argparse.Namespace) -> None:
    from mtk_assets.dataset.export import TableRef, export

    tables = [TableRef.parse(table) for table in args.table or ()]
    config = settings_for(args, "training")
    assert config.training.out
    made = export(tables, config.training.out, config.training, config.hub)
    for line in dataset_summary(made, args.out):
        log.info("%s", line)
    print(json.dumps(made.report))


def _project_dataset(config: Config) -> str:
    corpora = [corpus for corpus in config.corpora.values() if corpus.tokenizers] or [config]
    if any(corpus.training.weight for corpus in corpora) and not config.tokenizers:
        return config.training.blend_location(config.storage.location)
    return corpora[0].training.location("energon", corpora[0].storage.location)


def _preview(args: argparse.Namespace) -> None:
    if args.samples < 0:
        raise InputError("--samples", "cannot be negative.")
    if args.dataset is None:
        args.dataset = _project_dataset(config_or_demo())
    from mtk_assets.dataset.preview import preview

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: log.warning("%s", message)
        for text in preview(args.dataset, args.split, args.samples, args.full):
            print(text)
