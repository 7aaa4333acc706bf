"""mtk segment"""

import argparse
import json
import logging
from typing import Any, get_args

from mtk_assets.cli.summaries import segment_summary
from mtk_assets.cli.tokenize import add_damage_flag, settings_for
from mtk_assets.core.settings import Precision
from mtk_assets.segmenting.settings import SegmentSettings

log = logging.getLogger(__name__)


def register(commands: Any) -> None:
    default = SegmentSettings()
    parser = commands.add_parser("segment", help="cut long recordings in their pauses, and transcribe the clips")
    add = parser.add_argument
    add("sources", metavar="RECORDINGS", help="a recording, or a folder or manifest of them")
    add("--out", required=True, metavar="CLIPS.jsonl", help="the manifest to make, or to add new recordings to")
    add(
        "--asr",
        metavar="MODEL|none",
        help=f"Whisper's folder or Hugging Face repo; none only cuts (default: {default.asr})",
    )
    add("--revision", help="that repo's branch, tag or commit")
    add("--language", metavar="CODE", help="the spoken language, such as en (default: detected in each clip)")
    add("--min-seconds", type=float, metavar="S", help=f"the shortest clip (default: {default.min_seconds:g})")
    add("--max-seconds", type=float, metavar="S", help=f"the longest clip (default: {default.max_seconds:g})")
    add(
        "--channel",
        metavar="auto|N|mix|each",
        help=f"the audio channel to read; each treats every channel as a speaker (default: {default.channel})",
    )
    add(
        "--where",
        metavar="EXPR",
        help="cut only recordings that meet this SQL condition, such as \"source LIKE '2024/%%'\"",
    )
    add("--limit", metavar="N", help="cut only the first N recordings, for a trial")
    add("--media-column", metavar="NAME", help="the manifest's column that names the recordings")
    add_damage_flag(parser)
    add(
        "--timeout-seconds",
        type=float,
        metavar="S",
        help="reject a recording if decoding stalls this long (default: 120)",
    )
    add("--max-rejected-share", type=float, metavar="SHARE", help="fail if a larger share is rejected (default: 0.1)")
    add("--device", help="where Whisper runs: auto, cpu, cuda or cuda:N (default: auto)")
    add("--precision", choices=get_args(Precision), help="Whisper's arithmetic (default: fp32)")
    add("--batch-size", metavar="N", help="clips that Whisper takes at once (default: 4, or 16 on a GPU)")
    parser.set_defaults(run=_segment)


def _segment(args: argparse.Namespace) -> None:
    from mtk_assets.segmenting.run import segment

    config = settings_for(args, "segment")
    summary = segment(config.segment, args.out, config.gpu, config.hub)
    for line in segment_summary(summary, args.out):
        log.info("%s", line)
    print(json.dumps(summary.report))
    summary.require_few_rejects(config.segment.max_rejected_share)
