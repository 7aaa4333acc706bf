"""`mtk parity`: compare audio with its reference, and ids with other ids."""

import argparse
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtk_assets.cli.outputs import check_output
from mtk_assets.cli.tokenize import add_checkpoint_flags, device_lock_for, settings_for
from mtk_assets.config import Config, load_config
from mtk_assets.core.locks import device_lock
from mtk_assets.core.store import Store
from mtk_assets.errors import CheckFailed, InputError
from mtk_assets.models.qwen3.codec import Codec
from mtk_assets.models.registry import TOKENIZERS, spec_named
from mtk_assets.parity.settings import ParitySettings

if TYPE_CHECKING:
    from mtk_assets.parity.reports import Report
    from mtk_assets.parity.tokens.report import Sides
    from mtk_assets.parity.tokens.source_check import SourceCheck

log = logging.getLogger(__name__)

CHUNKS, CONTEXTS = [8, 25, 300], [0, 25, 72, 144]
MAX_SAMPLES = 15_000_000  # 10 minutes at 24 kHz, which are compared in 2 GB


def register(commands: Any) -> None:
    parser = commands.add_parser("parity", help="find and explain differences in audio and ids", description=__doc__)
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=run.__doc__, description=run.__doc__)
        action.set_defaults(run=run)
        return action

    audio, codec, decode = add("audio", _audio), add("codec", _codec), add("decode", _decode)
    chunking, tokens = add("chunking", _chunking), add("tokens", _tokens)
    audio.add_argument("reference", type=Path, metavar="REFERENCE", help="the right audio: a WAV or FLAC file")
    audio.add_argument("test", type=Path, metavar="TEST", help="the audio to judge")
    audio.add_argument(
        "--delay",
        type=int,
        default=0,
        metavar="SAMPLES",
        help="allow TEST to be exactly this late, or early if negative",
    )
    audio.add_argument("--resample", action="store_true", help="allow TEST to be resampled to another rate")
    audio.add_argument(
        "--hop", type=_at_least(64), metavar="SAMPLES", help="the length of the codec's frame (default: 80 ms)"
    )
    audio.add_argument(
        "--max-samples",
        type=_at_least(1),
        default=MAX_SAMPLES,
        metavar="N",
        help=f"refuse a file with more samples in all its channels (default: {MAX_SAMPLES})",
    )
    audio.add_argument("--out", metavar="DIR", help="also write a report to this folder, as JSON and HTML")
    decode.add_argument("codes", type=Path, metavar="CODES", help="a .npy file of integers, [frames, 16]")
    decode.add_argument("--output", type=Path, required=True, metavar="OUT.wav", help="the float32 WAV file to write")
    decode.add_argument("--ref-codes", type=Path, metavar="FILE", help="for a voice clone: the reference clip's codes")
    for action in (codec, chunking):
        action.add_argument(
            "--dir", required=True, help="the folder of captures: client_<i>.codes.npy and their WAV files"
        )
        action.add_argument("--out", metavar="DIR", help="where the report goes (default: --dir)")
    for action in (codec, chunking, decode):
        action.add_argument(
            "--model",
            "--checkpoint",
            metavar="WEIGHTS",
            help='the weights: a folder, a Hugging Face repo, or "stand-in"',
        )
        action.add_argument("--revision", help="that repo's branch, tag or commit")
        action.add_argument("--device", help="where to run: auto, cpu, cuda or cuda:N (default: auto)")
    for action in (audio, codec, chunking):
        action.add_argument(
            "--min-snr-db", type=float, metavar="DB", help="the lowest overall SNR that passes (default: 40)"
        )
        action.add_argument(
            "--min-frame-snr-db",
            type=float,
            metavar="DB",
            help="the lowest SNR of any one frame that passes (default: 30)",
        )
    for action in (audio, codec, chunking, decode):
        action.add_argument(
            "--max-capture-seconds",
            type=float,
            metavar="S",
            help="refuse audio or codes longer than this (default: 1800)",
        )
    for action, verb in ((codec, "accept"), (decode, "imitate")):
        action.add_argument(
            "--chunk",
            type=int,
            metavar="FRAMES",
            help=f"{verb} a decoder that starts afresh for each chunk of this size",
        )
        action.add_argument(
            "--context", type=int, metavar="FRAMES", help="the frames that such a decoder reads before each chunk"
        )
    chunking.add_argument(
        "--stream", type=_at_least(0), metavar="I", help="the number of the capture to use (default: the longest)"
    )
    chunking.add_argument(
        "--chunks",
        type=_at_least(1),
        nargs="+",
        default=CHUNKS,
        metavar="FRAMES",
        help=f"the chunk sizes to try (default: {CHUNKS})",
    )
    chunking.add_argument(
        "--contexts",
        type=_at_least(0),
        nargs="+",
        metavar="FRAMES",
        help=f"the left contexts to try; if given, each chunk size must pass with one (default: {CONTEXTS})",
    )
    tokens.add_argument("a", metavar="A", help="a token table, TABLE@VERSION, a file of ids, or a folder of such files")
    tokens.add_argument("b", metavar="B", help="the ids to compare with A, in any of those forms")
    tokens.add_argument("--source", help="compare only this source of a table or a folder")
    tokens.add_argument(
        "--row", type=_at_least(0), help="compare only this row, from 0: one video chunk, or 30 s of audio"
    )
    tokens.add_argument(
        "--min-equal-share", type=float, metavar="SHARE", help="the share of the ids that must be equal (default: 1)"
    )
    tokens.add_argument("--out", metavar="DIR", help="also write a report to this folder, as JSON and HTML")
    group: Any = tokens.add_argument_group("given the media, mtk lets rounding differences pass and names more causes")
    media = group.add_mutually_exclusive_group()
    media.add_argument("--audio", type=Path, metavar="FILE", help="the recording that the ids were made from")
    media.add_argument(
        "--frames", type=Path, nargs="+", metavar="IMAGE", help="the images that the ids were made from, in order"
    )
    group.add_argument(
        "--tokenizer", metavar="NAME", help="the tokenizer that made the ids (default: told from A, B and the media)"
    )
    add_checkpoint_flags(group)
    group.add_argument(
        "--codebooks", type=_at_least(1), metavar="N", help="the ids in a frame, if A and B are flat lists"
    )
    group.add_argument(
        "--convention", metavar="NAME", help="how the images are resized: square or aspect (default: square)"
    )
    group.add_argument(
        "--dump", metavar="DIR", help="write the reference's samples, mel, latents and ids to this folder"
    )


def _audio(args: argparse.Namespace) -> None:
    """Compare two audio files, and name every fault. It needs no model, so it serves any codec."""
    from mtk_assets.parity.audio.pair import report_audio

    report, clips = report_audio(
        args.reference, args.test, _config(args).parity, args.delay, args.resample, args.hop, args.max_samples
    )
    _print(report.row())
    for side in report.sides.values():
        for found in side.faults:
            log.warning("%s: %s: %s", side.file, found.fault, found.detail)
    out = Store(args.out) if args.out else None
    if out:
        report.write(out, clips=clips)
    _conclude(report, out, f"{args.test}: {report.summary}")


def _decode(args: argparse.Namespace) -> None:
    """Write the exact audio of some Qwen3-TTS codes."""
    from mtk_assets.media.writing import write_audio
    from mtk_assets.parity.audio.chunking import References

    if args.output.suffix.lower() != ".wav":
        raise InputError(args.output, "must end in .wav.")
    check_output(args.output)
    if (args.chunk is None) != (args.context is None):
        raise InputError("--chunk and --context", "go together. Give both, or neither for the exact audio.")
    for file in filter(None, (args.codes, args.ref_codes)):
        file.stat()  # a wrong name should not wait for a download
    config = _config(args)
    codec = config.parity.open_codec(config.hub, config.gpu.device)
    with device_lock(codec.device):
        references = References.read(codec, args.codes, args.ref_codes, config.parity.max_capture_seconds)
        chunking = references.stated(args.chunk, args.context, [])
        audio, rate = references.chunked(chunking) if chunking else references.exact, codec.config.output_sample_rate
    write_audio(args.output, [audio], rate)
    weights = {"weights": codec.checkpoint.label, "stand_in": codec.checkpoint.stand_in}
    _print({"output": str(args.output), "frames": references.frames, "samples": len(audio), "rate": rate, **weights})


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
    """Compare two sets of ids, and say where and why they differ."""
    from mtk_assets.parity.tokens.report import Sides, report_tokens

    share = load_config(parity={"min_equal_share": args.min_equal_share}).parity.min_equal_share
    sides = Sides(args.a, args.b, args.source, args.row, args.codebooks)
    if args.audio or args.frames:  # the setting also serves the sweep, so only the flag may let faults pass
        with device_lock_for(args):
            report = report_tokens(sides, args.min_equal_share, _source_check(args, sides))
    elif args.dump:
        raise InputError("--dump", "needs --audio or --frames, the source to encode.")
    else:
        report = report_tokens(sides, share)
    comparison, drawn = report.comparison, {"unequal_by_bin", "bin_ids", "seams"}
    fields = comparison.model_dump(exclude={"first": drawn, "worst": {"__all__": drawn}})
    fields |= report.model_dump(include={"against_source"}) if report.against_source else {}
    _print({"passed": report.passed, **fields, "stand_in": report.stand_in})
    if report.stand_in:
        log.warning("Stand-in weights made these ids.")
    for found in comparison.worst:
        log.info("%s: %s", found.item, found.detail)
    for side, judged in report.against_source.items():
        log.info("%s: %s", side.upper(), judged.detail)
    for message in comparison.unreadable:
        log.warning("%s", message)
    out = Store(args.out) if args.out else None
    if out:
        report.write(out)
    _conclude(report, out, " ".join([f"{args.a} against {args.b}:", comparison.summary, *report.faults]))


def _source_check(args: argparse.Namespace, sides: "Sides") -> "SourceCheck":
    """Encode --audio or --frames with the model that made the ids, as told from the flags and the two sides."""
    from mtk_assets.parity.tokens.comparison import flat_ids
    from mtk_assets.parity.tokens.source_check import check_audio, check_frames
    from mtk_assets.pipeline.verifier import Verifier

    _ = sides.pair  # bad ids, or a wrong name, should not wait for a download
    for file in args.frames or [args.audio]:
        file.stat()
    name, options = sides.made_by()
    # If nothing names the tokenizer, it is the first of this modality, and one with codebooks if the ids have them.
    modality, has_codebooks = "video" if args.frames else "audio", bool(args.codebooks or "codebooks" in options)
    candidates = [spec for spec in TOKENIZERS if spec.modality == modality]
    guess = min(candidates, key=lambda spec: ("codebooks" in spec.options) != has_codebooks).name
    spec = spec_named(args.tokenizer or name or guess, "--tokenizer")
    if spec.modality != modality:
        raise InputError("--audio" if args.audio else "--frames", f"{spec.name} makes ids from {spec.modality}.")
    flags = {key: options[key] for key in spec.options if key in options}
    flags |= {key: value for key, value in vars(args).items() if value is not None}
    model = settings_for(argparse.Namespace(**flags), spec.section).open_model(spec)
    sides.require_weights(model.checkpoint)
    if args.frames:
        check = check_frames(Verifier(model), args.frames)
    else:
        check = check_audio(Verifier(model), args.audio, sides.row, sides.channel, flat_ids(sides.pair.a))
    if args.dump:
        check.dump(Store(args.dump))
    return check


def _config(args: argparse.Namespace) -> Config:
    """The settings, with each flag overriding the setting of the same name."""
    flags = vars(args)
    same = ("revision", "min_snr_db", "min_frame_snr_db", "max_capture_seconds", "chunk", "context")
    parity = {"captures": flags.get("dir"), "checkpoint": flags.get("model"), **{key: flags.get(key) for key in same}}
    return load_config(parity=parity, gpu={"device": flags.get("device")})


def _open(args: argparse.Namespace) -> tuple[Codec, ParitySettings, Store]:
    from mtk_assets.parity.audio.captures import list_captures

    config = _config(args)
    list_captures(Path(args.dir), config.parity.max_capture_seconds)  # a wrong folder should not wait for a download
    return config.parity.open_codec(config.hub, config.gpu.device), config.parity, Store(args.out or args.dir)


def _print(row: dict[str, Any]) -> None:
    print(json.dumps(row, allow_nan=False), flush=True)


def _conclude(report: "Report", out: Store | None, summary: str) -> None:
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
