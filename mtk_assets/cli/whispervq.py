"""mtk whispervq ids | tokenize"""

import argparse
import logging
import shutil
from pathlib import Path
from typing import Any

from mtk_assets.cli.tokenize import add_model_flags, add_tokenize, settings_for
from mtk_assets.core.locks import device_lock
from mtk_assets.errors import CheckFailed, Mismatch
from mtk_assets.models.whispervq.spec import WHISPERVQ
from mtk_assets.pipeline.spec import TokenizerSpec

log = logging.getLogger(__name__)


def add_actions(actions: Any, spec: TokenizerSpec) -> None:
    ids = actions.add_parser("ids", help="print the ids of one recording, as JSON")
    ids.add_argument("--audio", type=Path, required=True, metavar="FILE", help="an audio file, or a video with audio")
    add_model_flags(ids, "--model-dir", path="reference")
    ids.set_defaults(run=_ids)

    bulk = add_tokenize(actions, spec)
    for parser in (ids, bulk):
        parser.add_argument(
            "--reference-dir", metavar="DIR", help="also run this GLM-TTS checkout, and compare the ids"
        )
        parser.add_argument(
            "--reference-python", metavar="PYTHON", type=_program, help="the Python that runs that checkout"
        )


def _program(name: str) -> str:
    return shutil.which(name) or name


def _ids(args: argparse.Namespace) -> None:
    from mtk_assets.media.audio import read_audio
    from mtk_assets.models.whispervq.config import SAMPLE_RATE
    from mtk_assets.pipeline.audio import window_items
    from mtk_assets.pipeline.checked import CheckedEncoder
    from mtk_assets.pipeline.reference_ids import ids_json

    config = settings_for(args, WHISPERVQ.section)
    windows = list(window_items(read_audio(args.audio, config.speech.limits), SAMPLE_RATE))
    model = config.open_model(WHISPERVQ)
    with device_lock(config.gpu.device):
        (ids,) = CheckedEncoder(model).encode([windows])
    if len(ids) > 1:
        log.info("%s: %d windows of 30 s are joined. The first gave %d ids.", args.audio, len(ids), len(ids[0]))

    if upstream := model.upstream_check(device_lock):
        cases = [(str(args.audio), window.data, own) for window, own in zip(windows, ids, strict=True)]
        try:
            with device_lock(config.gpu.device):
                agreement = upstream.compare(cases)
            log.info("Against %s: %s.", upstream.folder, agreement)
        except Mismatch:
            raise
        except CheckFailed as error:  # a checkout that cannot run is no reason to withhold the ids
            log.warning("The ids were not compared. %s", error)
    print(ids_json(value for window in ids for value in window))
