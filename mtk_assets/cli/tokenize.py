"""The flags and the `tokenize` command that every tokenizer has."""

import argparse
import json
import logging
import re
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal, get_args, get_origin

from mtk_assets.cli.summaries import next_after_table, table_summary
from mtk_assets.config import KEYS, Config, load_config
from mtk_assets.core.locks import device_lock
from mtk_assets.core.settings import CodePath, KernelName, Precision
from mtk_assets.errors import CheckFailed
from mtk_assets.media.limits import OnDamage
from mtk_assets.pipeline.spec import TokenizerSpec

log = logging.getLogger(__name__)


def add_checkpoint_flags(parser: argparse.ArgumentParser, *aliases: str) -> None:
    parser.add_argument(
        "--checkpoint", *aliases, metavar="WEIGHTS", help='the weights: a folder, a Hugging Face repo, or "stand-in"'
    )
    parser.add_argument("--revision", help="that repo's branch, tag or commit")
    parser.add_argument(
        "--device", help="where to run: auto, cpu, cuda, cuda:N, or several with commas (default: auto)"
    )


def add_model_flags(parser: argparse.ArgumentParser, *aliases: str, path: CodePath | None) -> None:
    add_checkpoint_flags(parser, *aliases)
    parser.add_argument(
        "--precision",
        choices=get_args(Precision),
        help="the model's arithmetic; fp16 and bf16 change some ids (default: fp32)",
    )
    implementation = f"the implementation to run: the plain reference, or mtk's fast one (default: {path or 'fast'})"
    parser.add_argument("--path", choices=get_args(CodePath), default=path, help=implementation)
    parser.add_argument(
        "--kernel",
        choices=get_args(KernelName),
        help="how the fast implementation multiplies matrices (default: the fastest on this device)",
    )


def add_tokenize(commands: Any, spec: TokenizerSpec) -> argparse.ArgumentParser:
    what = {"video": "videos and folders of frames", "audio": "recordings and audio tracks"}[spec.modality]
    parser = commands.add_parser(
        "tokenize",
        help=f"turn a corpus of {what} into a table of ids",
        description=f"Turn a corpus of {what} into a Parquet table of {spec.title} ids, and check a sample of them "
        "against the reference. A second run encodes only what is new.",
    )
    parser.add_argument(
        "sources",
        metavar="CORPUS",
        help="the corpus: a folder, manifest, tar or Parquet file, or a quoted glob, on a disk or at a URL",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the table to create or update: a folder or a URL")
    _add_corpus_flags(parser, spec)
    add_model_flags(parser, path=None)
    parser.add_argument(
        "--digest", metavar="HEX", help="refuse weights with any other digest, as `mtk fetch` prints it"
    )
    parser.add_argument(
        "--batch-size",
        type=_count,
        metavar="N",
        help="video chunks, or units of 30 s of audio, in a batch (default: auto)",
    )
    parser.add_argument(
        "--decoders", type=_count, metavar="N", help="processes that decode media for each device (default: auto)"
    )
    parser.add_argument(
        "--max-seconds", type=float, metavar="S", help="reject a source longer than this (default: 24 hours)"
    )
    parser.add_argument(
        "--timeout-seconds", type=float, metavar="S", help="reject a source if decoding stalls this long (default: 120)"
    )
    parser.add_argument(
        "--max-rejected-share",
        type=float,
        metavar="SHARE",
        help="fail if a larger share of the sources is rejected (default: 0.1)",
    )
    parser.add_argument(
        "--allow-shrink",
        action="store_true",
        default=None,
        help="update the table even if over a tenth of its sources are gone",
    )
    parser.add_argument(
        "--retry-rejects", action="store_true", default=None, help="retry sources that earlier runs rejected"
    )
    parser.add_argument("--ray-address", metavar="ADDRESS", help="encode on this Ray cluster: auto or HOST:PORT")
    step = parser.add_mutually_exclusive_group()
    step.add_argument(
        "--shard", type=_shard, metavar="I/N", help="encode part I of N, counted from 0, for a later --commit"
    )
    step.add_argument("--commit", action="store_true", help="publish the table once all --shard jobs are done")
    add_options(parser, spec)
    parser.set_defaults(run=partial(_tokenize, spec))
    return parser


def _add_corpus_flags(parser: argparse.ArgumentParser, spec: TokenizerSpec) -> None:
    parser.add_argument(
        "--where", metavar="EXPR", help="read only sources that meet this SQL condition, such as \"language = 'en'\""
    )
    parser.add_argument("--limit", type=_count, metavar="N", help="read only the first N sources, for a trial")
    parser.add_argument("--media-column", metavar="NAME", help="the column that has the media, or its suffix in a tar")
    parser.add_argument(
        "--text-column", metavar="NAME", help="the column that has the text, or the subtitles' language"
    )
    parser.add_argument(
        "--allow-missing-text",
        action="store_true",
        default=None,
        help="go on even if the corpus has transcripts that mtk cannot use",
    )
    if "allow_unrelated_frames" in spec.settings.model_fields:
        meaning = "take a folder of images that look unrelated as a clip"
        parser.add_argument("--allow-unrelated-frames", action="store_true", default=None, help=meaning)
    add_channel_flag(parser, spec, "auto|N|mix|each")
    add_damage_flag(parser)


def add_damage_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--on-damage",
        choices=get_args(OnDamage),
        help="reject a file with a few bad packets, or keep it and fill the gaps (default: reject)",
    )


def add_channel_flag(parser: argparse.ArgumentParser, spec: TokenizerSpec, choices: str) -> None:
    if "channel" in spec.settings.model_fields:
        default = spec.settings.model_fields["channel"].default
        meaning = (
            "the audio channel, from 0; mix averages them; auto takes 0, or mixes if 0 lacks sound that another has"
            f"{'; each makes a source of every channel' if 'each' in choices else ''} (default: {default})"
        )
        parser.add_argument("--channel", type=_count, metavar=choices, help=meaning)


def add_options(parser: argparse.ArgumentParser, spec: TokenizerSpec) -> None:
    """A flag for each of the tokenizer's own settings."""
    for name in spec.options:
        field = spec.settings.model_fields[name]
        meaning = (field.description or "").rstrip(".")
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            metavar="N" if field.annotation is int else None,
            type=_count if field.annotation is int else str,
            choices=get_args(field.annotation) if get_origin(field.annotation) is Literal else None,
            help=f"{meaning[:1].lower()}{meaning[1:]} (default: {field.default})".replace("%", "%%"),
        )


def _count(text: str) -> int | str:
    return int(text) if text.isdecimal() else text  # the settings judge it, "auto" included


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", text)) or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text} is not I/N with I from 0 to N-1, as in 0/8")
    return int(match[1]), int(match[2])


def settings_for(args: argparse.Namespace, section: str) -> Config:
    """The settings, with each flag overriding the key of the same name in `section` or [gpu]."""
    flags = {
        name: {key: value for key, value in vars(args).items() if f"{name}.{key}" in KEYS} for name in (section, "gpu")
    }
    return load_config(None, **flags)


def device_lock_for(args: argparse.Namespace) -> AbstractContextManager[None]:
    return device_lock(load_config(gpu={"device": args.device}).gpu.device)


def _tokenize(spec: TokenizerSpec, args: argparse.Namespace) -> None:
    from mtk_assets.pipeline.tokenize import tokenize, tokenize_share
    from mtk_assets.sources.partitions import Share
    from mtk_assets.tables.table import Table

    table, config = Table(args.out), settings_for(args, spec.section)
    settings = config.section_of(spec)
    if args.shard:
        counts = tokenize_share(spec, settings, config.gpu, config.hub, table, Share(*args.shard))
        print(json.dumps(counts))
        # Bad files are judged at the commit, over the whole table. This is a sign of a bad node.
        if counts["retry"] > settings.max_rejected_share * (counts["encoded"] + counts["reused"] + counts["rejected"]):
            cause = f"{counts['retry']} sources could not be read here, more than max_rejected_share allows"
            raise CheckFailed(f"{settings.sources}: {cause}. Run this job again.")
        return

    run = tokenize(spec, settings, config.gpu, config.hub, table, commit=args.commit)
    for line in table_summary(run, table.store.location):
        log.info("%s", line)
    if run.manifest.rows and run.rejected_share <= settings.max_rejected_share:
        log.info("%s", next_after_table(table.store.location))
    print(json.dumps(run.summary(table)))
    run.require_few_rejects(settings.max_rejected_share, table)
