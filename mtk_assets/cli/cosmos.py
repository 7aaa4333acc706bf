"""mtk cosmos encode | decode | tokenize"""

import argparse
import logging
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mtk_assets.checkpoints.find import local_folder
from mtk_assets.cli.decoding import add_source_flags, chosen_range, stand_in_note, table_rows, with_own_checkpoint
from mtk_assets.cli.outputs import check_output, save_text
from mtk_assets.cli.tokenize import add_model_flags, add_options, add_tokenize, device_lock_for, settings_for
from mtk_assets.core.files import read_text
from mtk_assets.core.locks import device_lock
from mtk_assets.errors import InputError
from mtk_assets.models.cosmos.ids import CHUNK_FRAMES, Grid, from_text
from mtk_assets.models.cosmos.spec import COSMOS, DECODER_LAYOUT
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_assets.sources.names import VIDEO

log = logging.getLogger(__name__)

SQUARE_GRID = (2, 10, 10)


def add_actions(actions: Any, spec: TokenizerSpec) -> None:
    encode = actions.add_parser("encode", help="print the ids of eight frames")
    encode.add_argument("--frames", nargs="+", type=Path, required=True, metavar="IMAGE", help="eight images, in order")
    encode.add_argument("--output", metavar="FILE", help="also write the ids to this file")
    encode.add_argument("--text", action="store_true", help="print tokens such as <cosmos_17> instead of numbers")
    add_model_flags(encode, path=None)
    encode.set_defaults(run=_encode)

    decode = actions.add_parser("decode", help="turn ids back into a video or frames")
    decode.add_argument("ids", metavar="IDS", help="a text file of ids, or a table")
    decode.add_argument(
        "--output",
        required=True,
        metavar="OUT",
        help="the video to write, such as clip.mp4, or a new folder for PNG frames",
    )
    add_source_flags(decode)
    decode.add_argument(
        "--grid", type=_grid, metavar="TxHxW", help="the shape of each chunk in a text file (default: 2x10x10)"
    )
    add_model_flags(decode, path="reference")
    decode.set_defaults(run=_decode)

    add_options(encode, spec)
    bulk = add_tokenize(actions, spec)
    bulk.add_argument(
        "--max-pixels", type=int, metavar="N", help="reject a source with more pixels in a frame (default: 40 million)"
    )


def _encode(args: argparse.Namespace) -> None:
    from mtk_assets.api import Cosmos

    if len(args.frames) != CHUNK_FRAMES:
        cause = f"got {len(args.frames)} frames, but a chunk is exactly {CHUNK_FRAMES}. For a whole clip, use tokenize."
        raise InputError("--frames", cause)
    check_output(args.output, *args.frames)
    names = ("checkpoint", "revision", "convention", "device", "precision", "path", "kernel")
    model = Cosmos(**{name: getattr(args, name) for name in names})
    with device_lock_for(args):
        ids = model.encode(args.frames).ravel()
    line = model.to_text(ids) if args.text else ",".join(map(str, ids))
    print(f"{len(ids)} cosmos tokens:\n{line}")
    if args.output:
        save_text(args.output, line)
        print(f"Saved: {args.output}")


def _decode(args: argparse.Namespace) -> None:
    from mtk_assets.media.writing import write_frames, write_video
    from mtk_assets.models.cosmos.decoder import Clip, Decoder

    check_output(output := Path(args.output), args.ids)
    is_video = output.suffix.lower() in VIDEO | {".gif"} and not args.output.endswith("/")
    if not is_video and output.exists() and any(output.iterdir()):
        raise InputError(output, "is not empty, and old frames would mix with the new. Choose a new folder.")
    config = settings_for(args, COSMOS.section)
    if found := table_rows(args, COSMOS):
        if args.grid:
            raise InputError(args.ids, "is a table, and knows its own grid. Leave --grid out.")
        manifest, rows = found
        clip = Clip.of_rows(rows, manifest.recipe)
        if _has_decoder_alone(args):
            log.warning("The checkpoint has no encoder.jit, so nothing shows that it is the table's own.")
        else:
            config = with_own_checkpoint(args, COSMOS, manifest, args.ids)
    else:
        clip = Clip.of_chunks(_from_text(args))
    wanted = chosen_range(args, clip.start, clip.rate, clip.frames if is_video else clip.padded_frames)
    checkpoint = COSMOS.find_decoder(config.video, config.hub)
    with device_lock(config.gpu.device):
        decoded = clip.decode(Decoder(checkpoint, config.gpu, config.video.path), wanted)
        frames = tqdm(decoded, total=len(wanted), desc="decode", unit=" frames", disable=None)
        if is_video:
            write_video(output, frames, clip.rate)
            how = f" at {clip.rate} a second{stand_in_note(checkpoint)}"
        else:
            write_frames(output, frames)
            how = ""
    print(f"Saved {len(wanted)} frames{how}: {output}")


def _has_decoder_alone(args: argparse.Namespace) -> bool:
    folder = local_folder(args.checkpoint, DECODER_LAYOUT) if args.checkpoint else None
    return bool(folder and (folder / "decoder.jit").exists() and not (folder / "encoder.jit").exists())


def _from_text(args: argparse.Namespace) -> list[np.ndarray]:
    grid, chunks = args.grid or SQUARE_GRID, []
    for ids in from_text(read_text(Path(args.ids)), args.ids):
        if not args.grid and len(ids) != math.prod(grid):
            hint = "896 ids are 2x16x28 for a landscape chunk and 2x28x16 for a portrait one"
            raise InputError(args.ids, f"has {len(ids)} ids in a row, and text records no shape. Give --grid: {hint}.")
        if len(ids) % math.prod(grid):
            raise InputError(args.ids, f"has {len(ids)} ids in a row, which do not fill grids of {math.prod(grid)}.")
        chunks += list(ids.reshape(-1, *grid))
    return chunks


def _grid(text: str) -> Grid:
    if not (match := re.fullmatch(r"([1-9][0-9]*)[x,]([1-9][0-9]*)[x,]([1-9][0-9]*)", text.lower())):
        raise argparse.ArgumentTypeError("give steps, rows and columns, as in 2x16x28")
    return int(match[1]), int(match[2]), int(match[3])
