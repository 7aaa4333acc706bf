"""Decode a raw sample's media from its bytes."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import av
import numpy as np

from mtk_assets.errors import InputError
from mtk_assets.media.blocks import require_valid_samples
from mtk_assets.media.container import open_container, packets
from mtk_assets.media.frame import at_rate
from mtk_assets.media.images import read_image
from mtk_assets.media.resample import resample
from mtk_assets.media.video import read_video

ROUNDING = 1e-3  # of a frame's time, in containers that count milliseconds


class Item(NamedTuple):
    kind: str
    data: bytes
    start: float = 0.0  # the stretch to take, in seconds from the first frame or sample
    stop: float = math.inf


def decode(item: Item, sample_rate: int, frame_rate: int | None, order: str) -> Iterator[np.ndarray]:
    """An item's images, as uint8 (height, width, 3), and its audio, as float32 (samples,)."""
    try:
        if item.kind == "image":
            yield np.asarray(read_image(item.data))
            return
        with open_container(item.data) as container:
            tracks = [stream.type for stream in container.streams if stream.type in ("audio", "video")]
        if item.kind not in tracks:
            raise InputError(item.kind, f"has no {item.kind} track.")
        media = _audio(item, sample_rate) if "audio" in tracks else iter(())
        if item.kind == "video":
            audio_first = tracks[0] == "audio" if order == "sequential" else order == "audio_video"
            media = chain(media, _frames(item, frame_rate)) if audio_first else chain(_frames(item, frame_rate), media)
        if (first := next(media, None)) is None:
            raise InputError(item.kind, f"holds nothing in the stretch that starts at {item.start:g} s.")
        yield from chain([first], media)
    except InputError as error:
        raise InputError(item.kind, error.cause) from None


def _frames(item: Item, rate: int | None) -> Iterator[np.ndarray]:
    frames, origin = read_video(item.data), None
    for tick, frame in enumerate(at_rate(frames, rate) if rate else frames):
        origin = frame.time if origin is None else origin
        time = ROUNDING + (tick / rate if rate else frame.time - origin)
        if time >= item.stop:
            return
        if time >= item.start:
            yield np.asarray(frame.image())


def _audio(item: Item, sample_rate: int) -> Iterator[np.ndarray]:
    """The mean of the channels, unlike `read_audio`. It yields nothing if the stretch is past the end."""
    blocks, read = [], 0
    with open_container(item.data) as container:
        stream = container.streams.audio[0]
        to_floats, rate = av.AudioResampler(format="flt"), 0
        for frame in (frame for packet in packets(item.data, container, stream) for frame in packet.decode()):
            assert isinstance(frame, av.AudioFrame)
            rate = frame.sample_rate
            first, last = (max(round(min(time * rate, 2**62)) - read, 0) for time in (item.start, item.stop))
            if not last:
                break
            (floats,) = to_floats.resample(frame)  # the rate stays, so nothing is held back
            blocks.append(floats.to_ndarray().reshape(floats.samples, -1)[first:last].mean(axis=1))
            read += floats.samples
    if sum(map(len, blocks)):
        require_valid_samples(item.kind, samples := np.concatenate(blocks))
        yield resample(samples, rate, sample_rate)
