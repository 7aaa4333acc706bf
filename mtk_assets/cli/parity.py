"""`mtk parity`: compare audio with the exact decode, and ids with other ids."""

import argparse
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtk_assets.core.locks import device_lock
from mtk_assets.errors import CheckFailed

if TYPE_CHECKING:
    from mtk_assets.core.store import Store
    from mtk_assets.models.qwen3_codec.checkpoint import Codec
    from mtk_assets.parity.reports import Report
    from mtk_assets.parity.settings import ParitySettings

log = logging.getLogger(__name__)

CHUNKS, CONTEXTS = [8, 25, 300], [0, 25, 72, 144]


def register(commands: Any) -> None:
    parser = commands.add_parser("parity", help="find and explain differences in audio and ids", description=__doc__)
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=run.__doc__, description=run.__doc__)
        action.set_defaults(run=run)
        return action

    codec, chunking, tokens = add("codec", _codec), add("chunking", _chunking), add("tokens", _tokens)
    for action in (codec, chunking):
        action.add_argument("--dir", required=True, help="the folder of client_<i>.codes.npy and WAV files")
        action.add_argument("--model", "--checkpoint", help='a folder, a hub repo, or "stand-in"')
        action.add_argument("--revision", help="the hub repo's branch, tag or commit")
        action.add_argument("--device", help='"auto", "cpu", "cuda" or "cuda:N"')
        action.add_argument("--min-snr-db", type=float, metavar="DB", help="the floor for a stream (default: 40)")
        action.add_argument("--min-frame-snr-db", type=float, metavar="DB", help="and for each frame (default: 30)")
        action.add_argument("--max-capture-seconds", type=float, metavar="S", help="of one stream (default: 1800)")
        action.add_argument("--out", metavar="DIR", help="where the report goes (default: --dir)")
    chunking.add_argument("--stream", type=_at_least(0), metavar="I", help="whose codes to use (default: the longest)")
    chunking.add_argument(
        "--chunks", type=_at_least(1), nargs="+", default=CHUNKS, metavar="FRAMES", help=f"default: {CHUNKS}"
    )
    chunking.add_argument(
        "--contexts",
        type=_at_least(0),
        nargs="+",
        metavar="FRAMES",
        help=f"if given, each chunk size must pass with one of them (default: {CONTEXTS})",
    )
    tokens.add_argument(
        "a", metavar="A", help="a token table's folder or URL, TABLE@VERSION, or a file of ids as JSON or text"
    )
    tokens.add_argument("b", metavar="B", help="likewise")
    tokens.add_argument("--source", help="compare only this source of a table")
    tokens.add_argument("--row", type=_at_least(0), help="and only this row of it, from 0")
    tokens.add_argument("--min-equal-share", type=float, metavar="SHARE", help="from 0 to 1 (default: 1)")
    tokens.add_argument("--out", metavar="DIR", help="also write the report there, as JSON and HTML")


def _codec(args: argparse.Namespace) -> None:
    """Compare captured Qwen3-TTS streams with the exact decode of their codes."""
    from mtk_assets.parity.audio.codec_report import report_codec

    codec, settings, out = _open(args)
    with device_lock(codec.device):
        report = report_codec(Path(args.dir), codec, settings, out, on_row=_print)
    _conclude(report, out, f"{args.dir}: {report.summary}")


def _chunking(args: argparse.Namespace) -> None:
    """Measure what each chunk size and left context costs, and find the smallest context that passes."""
    from mtk_assets.parity.audio.chunking import report_chunking

    codec, settings, out = _open(args)
    with device_lock(codec.device):
        report = report_chunking(
            Path(args.dir),
            args.stream,
            codec,
            settings,
            args.chunks,
            args.contexts or CONTEXTS,
            required=bool(args.contexts),
        )
    for size in report.sizes:
        row = size.model_dump(exclude={"trials": {"__all__": {"frame_snr_db"}}})
        _print(row | ({"stand_in": True} if report.stand_in else {}))
    report.write(out)
    _conclude(report, out, f"{report.codes}: {report.summary}")


def _tokens(args: argparse.Namespace) -> None:
    """Compare the ids of two token tables, or those of another implementation."""
    from mtk_assets.config import load_config
    from mtk_assets.core.store import Store
    from mtk_assets.parity.tokens.comparison import report_tokens

    share = load_config(parity={"min_equal_share": args.min_equal_share}).parity.min_equal_share
    report = report_tokens(args.a, args.b, 1.0 if share is None else share, args.source, args.row)
    comparison, drawn = report.comparison, {"unequal_by_bin", "bin_ids", "seams"}
    fields = comparison.model_dump(exclude={"first": drawn, "worst": {"__all__": drawn}})
    _print({"passed": report.passed, **fields, "stand_in": report.stand_in})
    if report.stand_in:
        log.warning("Stand-in weights made these ids.")
    for found in comparison.worst:
        log.info("%s: %s", found.item, found.detail)
    out = Store(args.out) if args.out else None
    if out:
        report.write(out)
    _conclude(report, out, " ".join([f"{args.a} against {args.b}:", comparison.summary, *report.faults]))


def _open(args: argparse.Namespace) -> tuple["Codec", "ParitySettings", "Store"]:
    from mtk_assets.config import load_config
    from mtk_assets.core.store import Store
    from mtk_assets.models.qwen3_codec.checkpoint import Codec, codec_checkpoint
    from mtk_assets.parity.audio.captures import list_captures

    flags = {key: getattr(args, key) for key in ("revision", "min_snr_db", "min_frame_snr_db", "max_capture_seconds")}
    config = load_config(parity={"captures": args.dir, "checkpoint": args.model, **flags}, gpu={"device": args.device})
    list_captures(Path(args.dir), config.parity.max_capture_seconds)  # a wrong folder should not wait for a download
    hub = config.hub
    checkpoint = codec_checkpoint(config.parity.checkpoint, config.parity.revision, hub, config.parity.digest)
    return Codec(checkpoint, config.gpu.device), config.parity, Store(args.out or args.dir)


def _print(row: dict[str, Any]) -> None:
    print(json.dumps(row, allow_nan=False), flush=True)


def _conclude(report: "Report", out: "Store | None", summary: str) -> None:
    message = f"{summary} The report is {out.where(f'{report.stem}.html')}" if out else summary
    if not report.passed:
        raise CheckFailed(message)
    log.info("%s", message)


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if (value := int(text)) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more, not {value}")
        return value

    return whole_number
