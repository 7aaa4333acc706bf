"""Fit the narrow Cosmos stand-in to the sample clips, and write the weights that ship beside this file.

python -m mtk_assets.models.cosmos.fit_stand_in --minutes 30
"""

import argparse
import time

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from mtk_assets.media.frame import at_rate
from mtk_assets.media.video import read_video
from mtk_assets.models.cosmos import stand_in
from mtk_assets.models.cosmos.chunks import frame_size, resize
from mtk_assets.models.cosmos.stand_in import WEIGHTS, WIDTH
from mtk_assets.pipeline.video import FRAME_RATE
from mtk_assets.samples import SAMPLES

PEAK_RATE = 1.5e-3
LEVELS = torch.tensor(stand_in.LEVELS).view(6, 1, 1, 1)


def rounded(latents: Tensor) -> Tensor:
    """The quantizer's codes, with the gradient passing straight through the rounding."""
    half, offset = (LEVELS - 1) * 1.001 / 2, (1 - LEVELS % 2) / 2
    bounded = half * torch.tanh(latents + torch.atanh(offset / half)) - offset
    return (bounded + (bounded.round() - bounded).detach()) / (LEVELS // 2)


def fit(minutes: float) -> None:
    clips = []
    for path in sorted(SAMPLES.glob("video/*.mp4")):
        frames = [resize(f.image(), frame_size("square", *f.size)) for f in at_rate(read_video(path), FRAME_RATE)]
        clips.append(torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2) / 127.5 - 1)
    chunks = [clip[None, :, start : start + 8] for clip in clips for start in range(clip.shape[1] - 7)]

    torch.manual_seed(0)
    encoder, decoder = stand_in.encoder(WIDTH), stand_in.decoder(WIDTH)
    parameters = [*encoder.parameters(), *decoder.parameters()]
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.98), fused=True)
    errors: list[float] = []
    began = time.monotonic()
    while (done := (time.monotonic() - began) / (60 * minutes)) < 1:
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min((len(errors) + 1) / 100, 1, 2 * (1 - done))
        video = chunks[int(torch.randint(len(chunks), ()))]
        latents = encoder[:2](video)
        error = (decoder[1:](rounded(latents))[:, :, :8] - video).square().mean()
        optimizer.zero_grad()
        (error + 0.01 * (latents.abs() - 2).relu().mean()).backward()  # past 2, tanh passes no gradient
        torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        errors.append(error.item())
        if len(errors) % 100 == 0:
            print(f"step {len(errors)}: {10 * np.log10(4 / np.mean(errors[-100:])):.1f} dB", flush=True)

    weights = encoder.state_dict() | decoder.state_dict()
    save_file({name: tensor.bfloat16().contiguous() for name, tensor in weights.items()}, WEIGHTS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    fit(parser.parse_args().minutes)
