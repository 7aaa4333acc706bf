"""Why bs_opt is what it is: decoding alone and the engine alone, beside the whole pipeline."""

import math
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mtk_assets.engine.backends.base import Backend, RunFolders

Stage = Literal["decoding", "engine", "both", "neither"]

SIMILAR = 1.25  # stages whose rates are within this ratio share the blame
EXPLAINED = 0.7  # a pipeline below this share of what its stages allow loses its time elsewhere


class Bottleneck(BaseModel):
    """Measured with `streams` streams. Rates are images a second, and latency is the engine's, for one batch."""

    streams: int
    stage: Stage | None  # None if decoding could not be measured alone
    summary: str
    decoding: float | None
    engine: float
    pipeline: float
    latency_p50_ms: float | None
    latency_p99_ms: float | None
    memory_mib: float | None
    costs: str  # the last three, in words


def limiting_stage(decoding: float, engine: float, pipeline: float, shared_cores: bool) -> Stage:
    """Stages that share cores add their times. Others overlap, and the slower one sets the rate."""
    allowed = 1 / (1 / decoding + 1 / engine) if shared_cores else min(decoding, engine)
    if pipeline < EXPLAINED * allowed:
        return "neither"
    if max(decoding, engine) < SIMILAR * min(decoding, engine):
        return "both"
    return "decoding" if decoding < engine else "engine"


def find_bottleneck(backend: Backend, engine: Path, streams: int, fps: float, folders: RunFolders) -> Bottleneck:
    """`fps` is the rate of each of these streams in the whole pipeline."""
    batch = backend.model.batch_for(streams)
    timing, decoded = backend.probe(engine, batch, folders), backend.run(None, streams, folders)
    memory = backend.peak_memory(engine, streams)
    decoding, alone, pipeline = decoded.fps * streams, timing.qps * streams / math.ceil(streams / batch), fps * streams

    rates = f"the engine alone {alone:,.0f} and the pipeline {pipeline:,.0f}"
    if decoded.fault:
        stage, summary = None, f"Decoding alone failed ({decoded.fault}), so the bottleneck is unknown."
    else:
        stage = limiting_stage(decoding, alone, pipeline, backend.shared_cores)
        finding, remedy = _wording(backend)[stage]
        summary = f"{finding}: decoding alone gives {decoding:,.0f} images/s, {rates}, so {remedy}."

    costs = []
    if timing.p50_ms and timing.p99_ms:
        costs.append(f"A batch of {batch} takes the engine {timing.p50_ms:.1f} ms (p50), {timing.p99_ms:.1f} ms (p99).")
    if memory:
        costs.append(f"Peak memory is {memory:,.0f} MiB, {backend.memory_scope}.")
    return Bottleneck(
        streams=streams,
        stage=stage,
        summary=summary,
        decoding=decoding or None,
        engine=alone,
        pipeline=pipeline,
        latency_p50_ms=timing.p50_ms,
        latency_p99_ms=timing.p99_ms,
        memory_mib=memory,
        costs=" ".join(costs),
    )


def _wording(backend: Backend) -> dict[Stage, tuple[str, str]]:
    lighter = "a dynamic batch, a smaller model" if backend.model.fixed_batch else "a smaller model or input"
    decoders, device = ("more cores", "more cores") if backend.shared_cores else ("more decoders", "a faster GPU")
    between = "other work on this machine" if backend.shared_cores else "nvinfer's scaling and the parser"
    return {
        "decoding": (
            "Decoding is the bottleneck",
            f"a lower resolution or bit rate, or {decoders}, would raise the answer",
        ),
        "engine": ("The model is the bottleneck", f"{lighter}, lower precision or {device} would raise the answer"),
        "both": (
            "Decoding and the model are about equally slow",
            "raising the answer much takes both lighter video and a lighter model, or more hardware",
        ),
        "neither": ("Neither decoding nor the model explains the rate", f"look at {between}"),
    }
