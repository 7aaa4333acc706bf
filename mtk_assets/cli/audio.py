"""mtk TOKENIZER tokenize | encode | decode, for any audio tokenizer."""

import argparse
import json
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mtk_assets.cli.decoding import add_source_flags, chosen_range, stand_in_note, table_rows, with_own_checkpoint
from mtk_assets.cli.outputs import check_output, save_text
from mtk_assets.cli.tokenize import (
    add_channel_flag,
    add_checkpoint_flags,
    add_model_flags,
    add_options,
    add_tokenize,
    settings_for,
)
from mtk_assets.core.locks import device_lock
from mtk_assets.errors import InputError
from mtk_assets.pipeline.spec import TokenizerSpec


def add_actions(actions: Any, spec: TokenizerSpec) -> None:
    add_tokenize(actions, spec)

    encode = actions.add_parser("encode", help="print the ids of one recording, as JSON")
    audio = encode.add_mutually_exclusive_group(required=True)
    audio.add_argument("file", nargs="?", type=Path, metavar="AUDIO", help="an audio file, or a video with audio")
    audio.add_argument("--audio", type=Path, metavar="FILE", help="another way to give AUDIO")
    encode.add_argument("--output", type=Path, metavar="FILE", help="also write the JSON to this file")
    add_model_flags(encode, path=None)
    add_channel_flag(encode, spec, "auto|N|mix")
    add_options(encode, spec)
    encode.set_defaults(run=partial(_encode, spec))

    if spec.decodes:
        decode = actions.add_parser("decode", help="turn ids back into audio")
        decode.add_argument(
            "ids", metavar="IDS", help="a table, a JSON file from `encode`, or a text file of a model's tokens"
        )
        add_source_flags(decode)
        decode.add_argument(
            "--output", type=Path, required=True, metavar="OUT.wav", help="the WAV, FLAC or Ogg file to write"
        )
        add_checkpoint_flags(decode)
        add_options(decode, spec)
        decode.set_defaults(run=partial(_decode, spec))


def _encode(spec: TokenizerSpec, args: argparse.Namespace) -> None:
    from mtk_assets.media.audio import read_audio
    from mtk_assets.pipeline.checked import CheckedEncoder

    check_output(args.output, recording := args.file or args.audio)
    config = settings_for(args, spec.section)
    if getattr(args, "channel", None) == "each":
        raise InputError("--channel", "cannot be each, since encode prints one line. Give a number, or use tokenize.")
    settings = config.section_of(spec)
    blocks = read_audio(recording, settings.limits, settings.single_channel)
    first = next(blocks)  # a bad file should not wait for a download
    model = config.open_model(spec)
    with device_lock(config.gpu.device):
        (windows,) = CheckedEncoder(model).encode([model.windows(chain([first], blocks))])
    ids = np.concatenate(windows).reshape(-1, model.recipe.codebooks)
    weights = {"checkpoint": model.checkpoint.digest, "stand_in": model.checkpoint.stand_in}
    fields = {"count": ids.size, "grid": ids.shape, **weights, "ids": ids.ravel().tolist()}
    print(line := json.dumps(fields))
    if args.output:
        save_text(args.output, f"{line}\n")


def _decode(spec: TokenizerSpec, args: argparse.Namespace) -> None:
    from mtk_assets.media.writing import write_audio
    from mtk_assets.parity.tokens.files import as_frames, read_ids
    from mtk_assets.pipeline.audio import ids_of_rows

    check_output(args.output, args.ids)
    given = getattr(args, "codebooks", None)
    if found := table_rows(args, spec):
        manifest, rows = found
        made_by = manifest.recipe.checkpoint
        config, start = with_own_checkpoint(args, spec, manifest, args.ids), rows[0]["start"]
        ids = ids_of_rows(rows, manifest.recipe)
    else:
        config, start = settings_for(args, spec.section), 0
        read = read_ids(Path(args.ids), spec, given)
        if read.tokenizer not in (None, spec.name):
            raise InputError(args.ids, f"holds {read.tokenizer} tokens, not {spec.name} ones.")
        width = given if "codebooks" in spec.options else spec.max_codebooks
        ids, made_by = as_frames(Path(args.ids), read, width), read.checkpoint
    if given and given > ids.shape[1]:
        raise InputError(args.ids, f"has {ids.shape[1]} codebooks, so --codebooks cannot be {given}.")
    model = config.open_model(spec)
    if made_by not in (None, model.checkpoint.digest):
        cause = f"was made by weights with the digest {made_by!s:.16}, not by {model.checkpoint.label}."
        raise InputError(args.ids, f"{cause} Give those as --checkpoint.")
    wanted = chosen_range(args, start, model.sample_rate, len(ids) * model.samples_per_id)
    with device_lock(config.gpu.device):
        blocks = model.decode(model.decoder(), ids[:, :given], args.ids, wanted)
        seconds = write_audio(args.output, blocks, model.sample_rate)
    print(f"Saved {seconds:.2f} s{stand_in_note(model.checkpoint)}: {args.output}")
