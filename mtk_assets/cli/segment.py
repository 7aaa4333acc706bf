"""mtk segment"""

import argparse
import json
from typing import Any, get_args

from mtk_assets.cli.tokenize import settings_for
from mtk_assets.core.settings import Precision
from mtk_assets.media.limits import OnDamage
from mtk_assets.segmenting.settings import SegmentSettings


def register(commands: Any) -> None:
    default = SegmentSettings()
    parser = commands.add_parser("segment", help="cut long recordings in their pauses, and transcribe the clips")
    add = parser.add_argument
    add("sources", metavar="SOURCES", help="a recording, or a folder or manifest of them")
    add("--out", required=True, metavar="CLIPS.jsonl", help="the manifest to make, or to add new recordings to")
    add("--asr", metavar="MODEL|none", help=f"a Whisper model's folder or hub repo (default: {default.asr})")
    add("--revision", help="the hub repo's branch, tag or commit")
    add("--language", metavar="CODE", help="such as en (default: detected in each clip)")
    add("--min-seconds", type=float, metavar="S", help=f"the shortest clip (default: {default.min_seconds:g})")
    add("--max-seconds", type=float, metavar="S", help=f"the longest clip (default: {default.max_seconds:g})")
    add("--channel", metavar="auto|N|mix|each", help=f"with each, a channel is a speaker (default: {default.channel})")
    add("--where", metavar="EXPR", help="cut only these recordings, in SQL: \"source LIKE '2024/%%'\"")
    add("--limit", metavar="N", help="cut only the first N recordings, for a trial")
    add("--media-column", metavar="NAME", help="the column of the recordings, in a manifest of them")
    add("--on-damage", choices=get_args(OnDamage), help="for a few bad packets (default: reject)")
    add("--timeout-seconds", type=float, metavar="S", help="reject a recording whose decoder hangs")
    add("--max-rejected-share", type=float, metavar="SHARE", help="more exits with 1 (default: 0.1)")
    add("--device", help="for Whisper: auto, cpu, cuda or cuda:N (default: auto)")
    add("--precision", choices=get_args(Precision), help="of Whisper (default: fp32)")
    add("--batch-size", metavar="N", help="clips that Whisper takes at once (default: 4, or 16 on a GPU)")
    parser.set_defaults(run=_segment)


def _segment(args: argparse.Namespace) -> None:
    from mtk_assets.segmenting.run import segment

    config = settings_for(args, "segment")
    summary = segment(config.segment, args.out, config.gpu, config.hub)
    print(json.dumps(summary.report))
    summary.require_few_rejects(config.segment.max_rejected_share)
