"""Prove why a port's ids are not the reference's, by running the reference as ports do until it gives those ids.

The search starts at the first frame with a fault, and tries each change that could cause one there. It keeps a change
that removes the faults from there on, and goes on with those that are left.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import groupby, islice
from typing import Any, NamedTuple

import av
import numpy as np
import torch

from mtk_assets.media.blocks import AudioBlock
from mtk_assets.media.resample import resample_like_librosa, windows
from mtk_assets.parity.tokens.causes import Cause, EncoderName
from mtk_assets.parity.tokens.frames import ATTENTION_SECONDS, Framing
from mtk_assets.pipeline.audio import WINDOW_SECONDS, AudioModel
from mtk_assets.pipeline.encoded import Encoded

TRIAL_FAULTS, TRIAL_FRAMES = 6, 50  # a change is first tried up to so many faulty frames, or so many frames on
PROOF_SECONDS = 45  # and then up to so long after the first fault
BF16_DISTANCE = 0.02  # two runs in bf16 differ by this much, since the order of a sum changes how it is rounded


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


RESAMPLERS: dict[str, Callable[[Iterable[AudioBlock], int], Iterator[AudioBlock]]] = {
    "soxr, as in librosa": resample_like_librosa,
    "FFmpeg": _like_ffmpeg,
    "FFmpeg, in 16 bits": lambda blocks, rate: _like_ffmpeg(blocks, rate, "s16"),
    "torchaudio": lambda blocks, rate: windows(blocks, rate, WINDOW_SECONDS),
}


class Port(NamedTuple):
    """One way to run the encoder. The defaults are the reference's."""

    resampler: str | None = None
    bf16: str | None = None  # "weights" or "autocast"
    window: bool = True
    chunk: int | None = None  # samples
    pad_layers: bool = False


class PortSearch:
    def __init__(
        self, model: AudioModel, reference: Any, blocks: Callable[[], Iterator[AudioBlock]], ids: np.ndarray
    ) -> None:
        """`reference` has `encode_like_a_port`. `ids` are (frames, codebooks), from the start of the source."""
        self.model, self.reference, self.blocks, self.ids = model, reference, blocks, ids
        self.hop, self.framing = model.samples_per_id, Framing.of(model.recipe)
        self._distances = cache(self._measure)
        self.frames_a_second = model.sample_rate / self.hop

    def causes(self, distances: np.ndarray, whole_source: bool) -> list[Cause]:
        """`distances` are of the ids from the reference's, in the frames that both have."""
        end = len(distances) - whole_source  # the last frame is judged apart, since ports pad it differently
        port, left, first = Port(), distances, _first(self._faulty(Port(), distances[:end]))
        horizon = min(len(self.ids), (first or 0) + round(PROOF_SECONDS * self.frames_a_second))
        while better := self._improve(port, left[: min(len(left) - whole_source, horizon)], horizon):
            port, left = better, self._distances(better, horizon)
        checked = len(self.ids) if port == Port() else horizon
        faulty, last = self._faulty(port, left), len(self.ids) - 1
        found = self._named(port, checked)

        if whole_source and len(left) == len(self.ids) and faulty[-1] and not port.chunk:
            row = next(
                islice(self._rows(port, None), last * self.hop // (WINDOW_SECONDS * self.model.sample_rate), None)
            )
            if len(row.samples) % self.hop:
                padded = self._encode(port._replace(pad_layers=True), row)
                own = self.reference.distances(Encoded(padded.ids[-1:], padded.latents[-1:]), self.ids[-1:])
                same = not self._faulty(port, own).any()
                # In a batch, the last frame also depends on the length of the longest clip, which is not known.
                if same or (not faulty[:-1].any() and (left[-1] > 0).sum() > 1):
                    how = "are those of transformers' own padding" if same else "differ, as they do in a padded batch"
                    place = {"position": last * self.framing.codebooks, "reproduced": same}
                    found.append(Cause.in_the_encoder("last_frame", f"The last frame's ids {how}.", **place))
                    faulty[-1] = False
        if found and faulty.any():
            position = int(faulty.argmax()) * self.framing.codebooks + int(left[faulty.argmax()].argmax())
            detail = f"That leaves faults in {faulty.sum()} of the frames, the first at {self.framing.where(position)}."
            found.append(Cause(cause="unexplained", detail=detail, position=position))
        return [cause.placed(self.framing) for cause in found]

    def _faulty(self, port: Port, distances: np.ndarray) -> np.ndarray:
        """By frame."""
        limit = BF16_DISTANCE if port.bf16 else self.model.exact_gate.distance
        return ~np.asarray((distances < limit).all(axis=1))

    def _improve(self, port: Port, distances: np.ndarray, horizon: int) -> Port | None:
        """The port with one more change, if one removes the first faults."""
        faults = np.flatnonzero(self._faulty(port, distances))
        if not len(faults):
            return None
        stop = min(len(distances), faults[:TRIAL_FAULTS][-1] + 4, faults[0] + TRIAL_FRAMES)
        best, reached = None, faults[:3][-1]  # short of the whole stretch, a change must remove three faults
        for trial in self._changes(port, int(faults[0])):
            left = self._distances(trial, horizon if 2 * stop > horizon else stop)[:stop]  # which saves a second run
            if len(left) < stop:
                continue
            # Any small change to the audio moves many of the ids that bf16 does, so that must explain nearly all.
            if trial.bf16 != port.bf16:
                if left.sum() < distances[:stop].sum() / 10 and not best:
                    return trial
            elif (first := _first(self._faulty(trial, left))) is None:
                return trial
            elif first > reached and len(faults) >= 3:
                best, reached = trial, first
        return best

    def _changes(self, port: Port, first: int) -> Iterator[Port]:
        """Those that could cause a first fault at this frame."""
        window = round(ATTENTION_SECONDS * self.frames_a_second)
        if port.window and window <= first < 2 * window:
            yield port._replace(window=False)
        from_start = first < window and port == Port()
        resampled = next(self.blocks()).rate != self.model.sample_rate
        if from_start and resampled:
            own = "soxr" if "resampler" in self.model.preprocessing else "torchaudio"
            yield from (Port(name) for name in RESAMPLERS if not name.startswith(own))
        if not port.chunk and first:
            yield port._replace(chunk=first * self.hop, pad_layers=True)
            tenth = self.model.sample_rate // 10
            if (size := (first * self.hop // tenth + 1) * tenth) < (first + 1) * self.hop:  # a cut inside that frame
                yield from (port._replace(chunk=size, pad_layers=layers) for layers in (True, False))
        if from_start and first < TRIAL_FRAMES:
            yield from (Port(bf16=how) for how in ("weights", "autocast"))
            yield from [Port(next(iter(RESAMPLERS)), "weights")] * (resampled and own != "soxr")

    def _rows(self, port: Port, frames: int | None) -> Iterator[Any]:
        """The encoder's inputs for the first `frames` frames, or for all."""
        rate, blocks = self.model.sample_rate, self.blocks()
        blocks = RESAMPLERS[port.resampler](blocks, rate) if port.resampler else blocks
        if frames is None:
            yield from (item.data for item in self.model.windows(blocks))
            return
        parts = islice(self.model.windows(blocks), math.ceil(frames * self.hop / rate / WINDOW_SECONDS))
        samples = np.concatenate([item.data.samples for item in parts])[: frames * self.hop]
        for start in range(0, len(samples), size := port.chunk or len(samples)):
            yield from (item.data for item in self.model.windows([AudioBlock(samples[start : start + size], rate)]))

    def _encode(self, port: Port, row: Any) -> Encoded:
        dtype = torch.bfloat16 if port.bf16 else torch.float32
        with self.model.explained("encoding"):
            return self.reference.encode_like_a_port(row, dtype, port.bf16 == "autocast", port.window, port.pad_layers)

    def _measure(self, port: Port, frames: int) -> np.ndarray:
        """Of the first `frames` of the ids, from those that this port would give."""
        results = [self._encode(port, row) for row in self._rows(port, frames)]
        run = Encoded(*(np.concatenate(parts)[:frames] for parts in zip(*results, strict=True)))
        return self.reference.distances(run, self.ids[: len(run.ids)])

    def _named(self, port: Port, checked: int) -> list[Cause]:
        scope = (
            f" Only the first {checked / self.frames_a_second:.0f} s were run so." if checked < len(self.ids) else ""
        )
        found = []

        def add(name: EncoderName, way: str, frame: int | None = None, **fields: Any) -> None:
            position = None if frame is None else frame * self.framing.codebooks
            detail = f"The reference gives these ids {way}.{scope}"
            found.append(Cause.in_the_encoder(name, detail, position=position, reproduced=True, **fields))

        if port.resampler:
            add("resampler", f"from audio that was resampled by {port.resampler}")
        if port.bf16:
            add("precision", "in bf16, but for a few")
        if port.chunk:
            seconds = port.chunk / self.model.sample_rate
            add("chunked", f"when it encodes pieces of {seconds:g} s", port.chunk // self.hop, chunk_seconds=seconds)
        if not port.window:
            add(
                "attention_window",
                "when it ignores its attention window",
                round(ATTENTION_SECONDS * self.frames_a_second),
            )
        return found


def _first(marked: np.ndarray) -> int | None:
    return int(marked.argmax()) if marked.any() else None
