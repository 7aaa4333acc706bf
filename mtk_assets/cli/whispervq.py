"""mtk whispervq ids | tokenize"""

import argparse
import logging
from pathlib import Path
from typing import Any

from mtk_assets.cli.tokenizers import add_model_flags, add_tokenize, build, device_lock_for, settings_for, tokenize
from mtk_assets.errors import CheckFailed, Mismatch

log = logging.getLogger(__name__)


def register(commands: Any) -> None:
    actions = commands.add_parser("whispervq", help="speech tokens").add_subparsers(metavar="ACTION", required=True)

    ids = actions.add_parser("ids", help='print {"count": N, "ids": [...]} for one recording')
    ids.add_argument("--audio", type=Path, required=True, metavar="F", help="an audio file, or a video with sound")
    add_model_flags(ids, "--model-dir", path="reference")
    ids.set_defaults(run=_ids)

    bulk = add_tokenize(actions, "recordings and sound tracks", "--model-dir")
    bulk.set_defaults(run=_tokenize)
    for parser in (ids, bulk):
        parser.add_argument("--reference-dir", metavar="D", help="a GLM-TTS checkout, to run and compare with")
        parser.add_argument("--reference-python", metavar="P", type=_program, help="the Python that runs the checkout")


def _program(name: str) -> str:
    import shutil

    return shutil.which(name) or name


def _ids(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from mtk_assets.media.audio import read_audio
    from mtk_assets.models.whispervq.reference_ids import ids_json
    from mtk_assets.models.whispervq.tokenizer import WhisperVQTokenizer, window_items
    from mtk_assets.models.whispervq.upstream import Upstream

    limits = settings_for(args, "speech").speech.limits
    windows = [item.data for item in window_items(read_audio(args.audio, limits))]
    tokenizer = build(args, "speech", WhisperVQTokenizer)
    with device_lock_for(args):
        ids = [tokenizer.encode([part])[0].ids for part in tqdm(windows, unit=" windows", disable=None, leave=False)]
    if len(ids) > 1:
        log.info("%s: %d windows of 30 s are joined. The first gave %d ids.", args.audio, len(ids), len(ids[0]))

    if isinstance(upstream := tokenizer.witness, Upstream):
        try:
            with device_lock_for(args):
                agreement = upstream.compare([(str(args.audio), *pair) for pair in zip(windows, ids, strict=True)])
            log.info("Against %s: %s.", upstream.folder, agreement)
        except Mismatch:
            raise
        except CheckFailed as error:  # callers of the original script had to pass a checkout, working or not
            log.warning("The ids were not compared. %s", error)
    print(ids_json(value for window in ids for value in window))


def _tokenize(args: argparse.Namespace) -> None:
    from mtk_assets.models.whispervq.tokenizer import WhisperVQTokenizer

    tokenize(args, "speech", WhisperVQTokenizer)
