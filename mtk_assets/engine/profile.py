"""The profile: bs_opt, the evidence for it, the stage that limits it, all that it depends on, and its plot."""

import io
import logging
import math
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from mtk_assets.core.digests import digest_of
from mtk_assets.core.wording import counted
from mtk_assets.engine.backends.base import Backend, RunFolders
from mtk_assets.engine.engines import Engine
from mtk_assets.engine.model import Model
from mtk_assets.engine.search import (
    Fit,
    Measurement,
    Stop,
    contradiction,
    first_guess,
    fit_power_law,
    probe_sizes,
    search,
)
from mtk_assets.engine.settings import BackendName, EngineSettings

log = logging.getLogger(__name__)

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


class Probe(BaseModel):
    batch: int
    qps: float
    images_per_second: float


class PipelineRun(BaseModel):
    streams: int
    fps: float
    fault: str | None
    note: str | None = None
    engine_max_batch: int  # which dynamic engine it ran on


class Profile(BaseModel):
    format_version: Literal[1] = 1
    backend: BackendName
    bs_opt: int
    target_fps: float
    headroom: float = 0
    streams: int | None = None  # that were asked to fit
    fps_per_stream: float
    images_per_second: float
    margin: float | None  # how far above the target the rate is, as a share of it
    stopped_by: Stop
    unsteady: str | None = None  # how the runs contradict each other
    bottleneck: Bottleneck | None = None
    measured_at: datetime | None = None
    notes: list[str] = []
    probes: list[Probe]
    fit: Fit
    runs: list[PipelineRun]
    model: Model
    engine: Engine
    clip: dict[str, Any]
    tools: dict[str, str]
    hardware: dict[str, str]
    depends_on: dict[str, str]

    @property
    def is_lower_bound(self) -> bool:
        return self.stopped_by in ("engine_maximum", "max_streams")

    @property
    def fits(self) -> bool:
        """Whether the streams that were asked for hold the rate, or else at least one."""
        return self.bs_opt >= (self.streams or 1)

    @property
    def stage(self) -> Stage | None:
        return self.bottleneck.stage if self.bottleneck else None

    @property
    def needed_fps(self) -> float:
        return self.target_fps * (1 + self.headroom)

    @property
    def verdict(self) -> str:
        """The answer and what stopped the search, any doubt about it, and what would raise it."""
        sentences = [self._answer()]
        if self.unsteady:
            sentences.append(f"The answer is unsteady: {self.unsteady}. Measure again on an idle machine.")
        if self.bottleneck:
            sentences += filter(None, [self.bottleneck.summary, self.bottleneck.costs])
        return " ".join(sentences)

    def _answer(self) -> str:
        above = self.bs_opt + 1
        missed = [run for run in self.runs if (run.streams, run.engine_max_batch) == (above, self.engine.max_batch)]
        where, needed = f"on the {self.backend} back end", f"{self.needed_fps:g} fps"
        if self.model.stand_in:
            where += ", with a stand-in model"
        if self.headroom:
            needed += f" (the target with {100 * self.headroom:g}% headroom)"
        if self.stopped_by == "nothing_holds":
            reason = f"one stream ran at {median(run.fps for run in missed):.1f} fps, and needs {needed}"
        else:
            reason = f"each stream ran at {self.fps_per_stream:.1f} fps, {self.margin:.1%} above the target"
            if self.streams and self.fits:
                return f"{counted(self.streams, 'stream')} can be served {where}: {reason}."
            if self.stopped_by == "frame_rate":
                reason += f", and {above} streams did not hold {needed}"
            elif self.stopped_by == "crash":
                reason += f", and {above} streams crashed ({next(run.fault for run in missed if run.fault)})"
            else:
                limit = "max_streams" if self.stopped_by == "max_streams" else "the engine's largest batch"
                reason += f", and {limit} capped the search, so this is a lower bound"
        answer = f"bs_opt is {self.bs_opt} {where}: {reason}."
        outcome = "could not be tried" if self.is_lower_bound else "cannot be served"
        return f"{counted(self.streams, 'stream')} {outcome}. {answer}" if self.streams else answer


def dependencies(backend: Backend, engine: Engine, settings: EngineSettings) -> dict[str, str]:
    """A digest of each thing whose change makes a profile stale."""
    model = backend.model
    parts = {
        "model": [model.digest, model.height, model.width, [each.values for each in model.constants]],
        "engine": [engine.digest, engine.max_batch],
        "clip": backend.clip.digest,
        "tools": backend.tools,
        "hardware": backend.hardware,
        "pipeline": [backend.name, backend.pipeline],
        "settings": [settings.target_fps, settings.headroom, settings.streams, settings.max_streams],
    }
    return {name: digest_of(part)[:16] for name, part in parts.items()}


def measure(
    backend: Backend, engine: Engine, settings: EngineSettings, folders: RunFolders, start: int | None = None
) -> Profile:
    """Probe one engine, and search its range of batches."""
    target, fixed = settings.needed_fps, backend.model.fixed_batch
    top = settings.most_streams if fixed else min(engine.max_batch, settings.most_streams)
    clip = asdict(backend.clip) | {"path": str(backend.clip.path), "frames": backend.clip.frames}
    qps = {}
    for batch in [fixed] if fixed else probe_sizes(top):
        qps[batch] = backend.probe(engine.path, batch, folders).qps
        log.info("For a first guess, the engine alone at a batch of %d: %.0f images/s.", batch, batch * qps[batch])

    def run(streams: int) -> Measurement:
        result = backend.run(engine.path, streams, folders)
        log.info("%s", describe(result, target))
        return result

    start = start or first_guess(qps, target)
    if settings.streams and settings.streams <= 2 * start:  # one run may settle the question
        start = settings.streams
    found = search(run, start, top, target, backend.noise)
    return Profile(
        backend=backend.name,
        bs_opt=found.streams,
        target_fps=settings.target_fps,
        headroom=settings.headroom,
        streams=settings.streams,
        fps_per_stream=found.fps,
        images_per_second=found.fps * found.streams,
        margin=found.fps / settings.target_fps - 1 if found.streams else None,
        stopped_by="max_streams" if found.streams == settings.most_streams else found.stopped_by,
        unsteady=contradiction(found.runs, found.streams, target),
        measured_at=datetime.now(UTC),
        probes=[Probe(batch=batch, qps=rate, images_per_second=batch * rate) for batch, rate in qps.items()],
        fit=fit_power_law(qps, target),
        runs=[PipelineRun(**asdict(each), engine_max_batch=engine.max_batch) for each in found.runs],
        model=backend.model,
        engine=engine,
        clip=clip,
        tools=backend.tools,
        hardware=backend.hardware,
        depends_on=dependencies(backend, engine, settings),
    )


def explain(profile: Profile, backend: Backend, folders: RunFolders, notes: list[str]) -> Profile:
    """Add the bottleneck at the answer, these notes, and the runs' own."""
    streams = max(profile.bs_opt, 1)
    runs = [run for run in profile.runs if run.streams == streams]
    fps = profile.fps_per_stream or median(run.fps for run in runs)
    notes = [*notes, *sorted({run.note for run in runs if run.note})]
    for constant in backend.model.constants:
        notes.append(f"The input {constant.name} was measured as {','.join(f'{n:g}' for n in constant.values)}.")
    bottleneck = find_bottleneck(backend, profile.engine.path, streams, fps, folders)
    return profile.model_copy(update={"bottleneck": bottleneck, "notes": notes})


def describe(run: Measurement, target: float) -> str:
    if run.fault:
        return f"The pipeline, with {counted(run.streams, 'stream')}, failed: {run.fault}."
    rates = f"{run.fps:.1f} fps a stream, {run.fps * run.streams:.0f} images/s"
    verb = "meets" if run.fps >= target else "misses"
    return (
        f"The pipeline, with {counted(run.streams, 'stream')}: {rates}, which {verb} the {target:g} fps that it needs."
    )


def plot(profile: Profile) -> bytes:
    """A PNG with two panels, since a rate that falls with the batch is often taken for a slowdown."""
    from matplotlib.figure import Figure  # matplotlib takes a second to import
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    figure = Figure(figsize=(10, 4.4), dpi=90, layout="constrained")
    each, total = figure.subplots(1, 2)
    target, fit = profile.needed_fps, profile.fit
    sizes = np.geomspace(1, 1.3 * max(8, *(run.streams for run in profile.runs)), 50)
    probes = [(probe.batch, probe.qps) for probe in profile.probes]
    held = [(run.streams, run.fps) for run in profile.runs if run.fps >= target]
    missed = [(run.streams, run.fps) for run in profile.runs if 0 < run.fps < target]
    crashed = [(run.streams, target) for run in profile.runs if run.fault]
    series = [
        (f"needed, {target:g} fps", [(n, target) for n in sizes], "-", "black"),
        (f"fit, {fit.a:.4g} * n^{-fit.alpha:.2f}", [(n, fit.a * n**-fit.alpha) for n in sizes], ":", "gray"),
        ("engine alone", probes, "s", "gray"),
        ("pipeline held", held, "o", "tab:blue"),
        ("pipeline missed", missed, "v", "tab:orange"),
        ("pipeline crashed", crashed, "x", "tab:red"),
    ]
    for label, points, style, colour in series:
        if points:
            n, rate = np.array(points).T
            each.plot(n, rate, style, color=colour, label=label)
            total.plot(n, n * rate, style, color=colour)

    each.set(xscale="log", yscale="log", ylabel="batches a second (fps of each stream)")
    for axis in (each.xaxis, each.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
    total.set(ylabel="images a second", xlim=0, ylim=0)
    for panel in (each, total):
        panel.set_xlabel("batch size = streams")
        panel.grid(alpha=0.25)
        if profile.bs_opt:
            panel.axvline(profile.bs_opt, color="tab:blue", linestyle="--", linewidth=1)
    each.legend(fontsize="small")
    stand_in = ", stand-in model" if profile.model.stand_in else ""
    figure.suptitle(f"bs_opt = {profile.bs_opt} ({profile.backend} back end{stand_in})")

    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
