"""Prove why a port's ids are not the reference's, by running the reference as ports do until it gives those ids.

The search starts at the first frame with a fault, and tries each change that could cause one there. It keeps a change
that removes the faults from there on, and goes on with those that are left.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import cache
from itertools import groupby, islice
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from mtk_assets.media.blocks import AudioBlock
from mtk_assets.media.resample import resample_like_librosa, windows
from mtk_assets.parity.tokens.causes import Cause, EncoderName
from mtk_assets.parity.tokens.frames import ATTENTION_SECONDS, Framing, only_the_last_frame_differs
from mtk_assets.pipeline.audio import WINDOW_SECONDS, AudioModel
from mtk_assets.pipeline.encoded import Encoded

TRIAL_FAULTS, TRIAL_FRAMES = 6, 50  # a change is first tried on this many faulty frames, and at most this many frames
PROOF_SECONDS = 45  # the change that is kept is checked this far past the first fault
EARLY_FRAMES = 4  # a first fault within these is more likely from another resampler or bf16 than from a cut
# Two runs in bf16 differ, since the order of a sum changes how it is rounded. These are the distances of their ids.
USUAL_BF16_DISTANCE, LARGEST_BF16_DISTANCE = 0.003, 0.02


def _like_ffmpeg(blocks: Iterable[AudioBlock], new_rate: int, layout: str = "flt") -> Iterator[AudioBlock]:
    for rate, part in groupby(blocks, lambda block: block.rate):
        resampler = av.AudioResampler(format=layout, layout="mono", rate=new_rate)
        for samples in (*(block.samples for block in part), None):
            frame = None
            if samples is not None:
                stored = (samples * 32768).round().clip(-32768, 32767).astype(np.int16) if layout == "s16" else samples
                frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(stored[None]), layout, "mono")
                frame.sample_rate = rate
            for done in resampler.resample(frame):
                yield AudioBlock(done.to_ndarray()[0] / np.float32(32768 if layout == "s16" else 1), new_rate)


SOXR = "soxr, as in librosa"
RESAMPLERS: dict[str, Callable[[Iterable[AudioBlock], int], Iterator[AudioBlock]]] = {
    SOXR: resample_like_librosa,
    "FFmpeg": _like_ffmpeg,
    "FFmpeg, in 16 bits": lambda blocks, rate: _like_ffmpeg(blocks, rate, "s16"),
    "torchaudio": lambda blocks, rate: windows(blocks, rate, WINDOW_SECONDS),
}


class FastBf16Convolutions(TorchFunctionMode):
    """Sum a bf16 convolution in fp32 and round once, as torch does, but 20 times as fast on a CPU without bf16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.conv1d or not args[0].is_cpu:
            return func(*args, **kwargs or {})
        rounded: list[Any] = [arg.bfloat16().float() if isinstance(arg, torch.Tensor) else arg for arg in args]
        with torch.autocast("cpu", enabled=False):
            return func(*rounded, **kwargs or {}).bfloat16()


class Port(NamedTuple):
    """One way to run the encoder. The defaults are the reference's."""

    resampler: str | None = None
    bf16: str | None = None  # "weights" or "autocast"
    window: bool = True
    chunk: int | None = None  # samples
    pad_layers: bool = False


class PortSearch:
    """`reference` has `encode_like_a_port`. `ids` are (frames, codebooks), from the start of the source."""

    def __init__(
        self, model: AudioModel, reference: Any, read: Callable[[], Iterator[AudioBlock]], ids: np.ndarray
    ) -> None:
        self.model, self.reference, self.read, self.ids = model, reference, read, ids
        self.hop, self.framing = model.samples_per_id, Framing.of(model.recipe)
        self.frame_rate = model.sample_rate / self.hop
        self.window = round(ATTENTION_SECONDS * self.frame_rate)
        self._distances = cache(self._measure)

    def causes(self, distances: np.ndarray, whole_source: bool) -> list[Cause]:
        """`distances` are those of the ids from the reference's, in the frames that both have."""
        apart = int(whole_source)  # the source's last frame is judged apart, since ports pad it differently
        port, first = Port(), int(self._faulty(Port(), distances).argmax())
        horizon = min(len(self.ids), first + round(PROOF_SECONDS * self.frame_rate))
        while better := self._improve(port, distances[: min(len(distances) - apart, horizon)], horizon):
            port, distances = better, self._distances(better, horizon)
        found, faulty = self._describe(port, horizon), self._faulty(port, distances)
        reaches_the_end = whole_source and len(distances) == len(self.ids) and not port.chunk
        if reaches_the_end and faulty[-1] and (last := self._last_frame(port, distances)):
            found.append(last)
            faulty[-1] = False
        if found and faulty.any():
            position = int(faulty.argmax()) * self.framing.codebooks + int(distances[faulty.argmax()].argmax())
            detail = f"That leaves faults in {faulty.sum()} of the frames, the first at {self.framing.where(position)}."
            found.append(Cause(cause="unexplained", detail=detail, position=position))
        return [cause.placed(self.framing) for cause in found]

    def _faulty(self, port: Port, distances: np.ndarray) -> np.ndarray:
        """Whether each frame has a fault."""
        limit = LARGEST_BF16_DISTANCE if port.bf16 else self.model.exact_gate.distance
        return ~np.asarray((distances < limit).all(axis=1))

    def _improve(self, port: Port, distances: np.ndarray, horizon: int) -> Port | None:
        """The port with one more change, if one removes the first faults."""
        faults = np.flatnonzero(self._faulty(port, distances))
        if not len(faults):
            return None
        best, reached = None, faults[:3][-1]  # a change that leaves later faults must remove the first three
        for trial in self._changes(port, int(faults[0])):
            stop = min(len(distances), faults[0] + TRIAL_FRAMES)
            if not (adds_bf16 := trial.bf16 != port.bf16):  # bf16 is judged by a sum, which needs many faults
                stop = min(stop, faults[:TRIAL_FAULTS][-1] + 4)
            # A trial that would cover half of the horizon runs to its end, which saves a second run if it is kept.
            left = self._distances(trial, horizon if 2 * stop > horizon else stop)[:stop]
            if len(left) < stop:
                continue
            if adds_bf16:
                if not best and _is_explained_by_bf16(distances[:stop], left):
                    return trial
            elif not (faulty := self._faulty(trial, left)).any():
                return trial
            elif faulty.argmax() > reached and len(faults) >= 3:
                best, reached = trial, faulty.argmax()
        return best

    def _changes(self, port: Port, first: int) -> list[Port]:
        """The changes that could cause a first fault at this frame, the likeliest first."""
        no_window = [port._replace(window=False)] if port.window and self.window <= first < 2 * self.window else []
        chunks, resamplers, bf16 = [], [], []
        if first and not port.chunk:
            chunks.append(port._replace(chunk=first * self.hop, pad_layers=True))
            tenth = self.model.sample_rate // 10
            if (size := (first * self.hop // tenth + 1) * tenth) < (first + 1) * self.hop:  # a cut inside that frame
                inside = [port._replace(chunk=size, pad_layers=layers) for layers in (True, False)]
                chunks = inside + chunks if size % self.model.sample_rate == 0 else chunks + inside
        if port == Port() and first < self.window:
            own = "soxr" if "resampler" in self.model.preprocessing else "torchaudio"
            if next(self.read()).rate != self.model.sample_rate:
                resamplers = [Port(name) for name in RESAMPLERS if not name.startswith(own)]
            if first < TRIAL_FRAMES:
                bf16 = [Port(bf16="weights"), Port(bf16="autocast")]
                bf16 += [each._replace(bf16="weights") for each in resamplers if each.resampler == SOXR]
        return no_window + (resamplers + bf16 + chunks if first < EARLY_FRAMES else chunks + resamplers + bf16)

    def _last_frame(self, port: Port, distances: np.ndarray) -> Cause | None:
        """The cause of faults in the source's last frame, if the audio does not fill that frame."""
        last = len(self.ids) - 1
        number = last * self.hop // (WINDOW_SECONDS * self.model.sample_rate)
        row = next(islice(self._windows(port), number, None)).data
        if not len(row.samples) % self.hop:
            return None
        padded = self._encode(port._replace(pad_layers=True), row)
        left = self.reference.distances(Encoded(padded.ids[-1:], padded.latents[-1:]), self.ids[-1:])
        position = last * self.framing.codebooks
        if not self._faulty(port, left).any():
            detail = "The last frame's ids are those of transformers' own padding."
            return Cause.in_the_encoder("last_frame", detail, position=position, reproduced=True)
        # In a batch, the last frame also depends on the length of the longest clip, which is not known.
        if not self._faulty(port, distances[:-1]).any() and only_the_last_frame_differs(distances > 0):
            detail = "Only the last frame differs, and the audio ends inside it."
            return Cause.in_the_encoder("last_frame", detail, position=position)
        return None

    def _windows(self, port: Port) -> Iterator[Any]:
        blocks = self.read()
        return self.model.windows(
            RESAMPLERS[port.resampler](blocks, self.model.sample_rate) if port.resampler else blocks
        )

    def _encode(self, port: Port, row: Any) -> Encoded:
        dtype = torch.bfloat16 if port.bf16 else torch.float32
        with self.model.explained("encoding"), FastBf16Convolutions() if port.bf16 else nullcontext():
            return self.reference.encode_like_a_port(row, dtype, port.bf16 == "autocast", port.window, port.pad_layers)

    def _measure(self, port: Port, frames: int) -> np.ndarray:
        """The distances of the ids from those that this port gives, in the first `frames` frames."""
        rate = self.model.sample_rate
        windows = islice(self._windows(port), math.ceil(frames * self.hop / rate / WINDOW_SECONDS))
        samples = np.concatenate([item.data.samples for item in windows])[: frames * self.hop]
        pieces = np.split(samples, range(port.chunk, len(samples), port.chunk)) if port.chunk else [samples]
        rows = (item.data for piece in pieces for item in self.model.windows([AudioBlock(piece, rate)]))
        results = [self._encode(port, row) for row in rows]
        run = Encoded(*(np.concatenate(parts)[:frames] for parts in zip(*results, strict=True)))
        return self.reference.distances(run, self.ids[: len(run.ids)])

    def _describe(self, port: Port, checked: int) -> list[Cause]:
        """A cause for each of the port's changes. They were checked on the first `checked` frames."""
        scope = f" That was checked on the first {checked / self.frame_rate:.0f} s." if checked < len(self.ids) else ""
        found = []

        def add(name: EncoderName, how: str, frame: int | None = None, **fields: Any) -> None:
            position = None if frame is None else frame * self.framing.codebooks
            detail = f"The reference gives these ids {how}.{scope}"
            found.append(Cause.in_the_encoder(name, detail, position=position, reproduced=True, **fields))

        if port.resampler:
            add("resampler", f"from audio that was resampled by {port.resampler}")
        if port.bf16:
            add("precision", "in bf16, but for a few")
        if port.chunk:
            seconds = port.chunk / self.model.sample_rate
            add("chunked", f"when it encodes pieces of {seconds:g} s", port.chunk // self.hop, chunk_seconds=seconds)
        if not port.window:
            add("attention_window", "when it ignores its attention window", self.window)
        return found


def _is_explained_by_bf16(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether bf16 explains the ids, given their distances from the reference's in fp32 and in bf16.

    Faint noise in the audio moves many of the ids that bf16 does, so bf16 must remove most of the distance.
    """
    return bool(after.sum() < before.sum() * (0.5 if after.max() < USUAL_BF16_DISTANCE else 0.3))
