"""The profile: bs_opt, the evidence for it, and all that it depends on."""

import logging
from dataclasses import asdict
from typing import Any, Literal

from pydantic import BaseModel

from mtk_assets.core.digests import digest_of
from mtk_assets.engine.backends.base import Backend, RunFolders
from mtk_assets.engine.engines import Engine
from mtk_assets.engine.model import Model
from mtk_assets.engine.search import Fit, Measurement, Stop, first_guess, fit_power_law, probe_sizes, search
from mtk_assets.engine.settings import BackendName, EngineSettings

log = logging.getLogger(__name__)


class Probe(BaseModel):
    batch: int
    qps: float
    images_per_second: float


class PipelineRun(BaseModel):
    streams: int
    fps: float
    fault: str | None
    engine_max_batch: int  # which dynamic engine it ran on


class Profile(BaseModel):
    format_version: Literal[1] = 1
    backend: BackendName
    bs_opt: int
    target_fps: float
    fps_per_stream: float
    images_per_second: float
    margin: float | None  # how far above the target the rate is, as a share of it
    stopped_by: Stop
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
    def verdict(self) -> str:
        """One sentence on the answer, and on what stopped the search."""
        last = {run.streams: run for run in self.runs}
        above = self.bs_opt + 1
        if self.stopped_by == "nothing_holds":
            reason = f"one stream ran at {last[1].fps:.1f} fps, below the target of {self.target_fps:g}"
        else:
            reason = f"each stream ran at {self.fps_per_stream:.1f} fps, {self.margin:.1%} above the target, and "
            if self.stopped_by == "frame_rate":
                reason += f"{above} streams did not hold {self.target_fps:g} fps"
            elif self.stopped_by == "crash":
                reason += f"{above} streams crashed ({last[above].fault})"
            else:
                limit = "max_streams" if self.stopped_by == "max_streams" else "the engine's largest batch"
                reason += f"{limit} capped the search, so this is a lower bound"
        stand_in = ", with a stand-in model" if self.model.stand_in else ""
        return f"bs_opt is {self.bs_opt} on the {self.backend} back end{stand_in}: {reason}."


def dependencies(backend: Backend, engine: Engine, settings: EngineSettings) -> dict[str, str]:
    """A digest of each thing whose change makes a profile stale."""
    model = backend.model
    parts = {
        "model": [model.digest, model.height, model.width],
        "engine": [engine.digest, engine.max_batch],
        "clip": backend.clip.digest,
        "tools": backend.tools,
        "hardware": backend.hardware,
        "pipeline": [backend.name, backend.pipeline],
        "settings": [settings.target_fps, settings.max_streams],
    }
    return {name: digest_of(part)[:16] for name, part in parts.items()}


def measure(
    backend: Backend, engine: Engine, settings: EngineSettings, folders: RunFolders, start: int | None = None
) -> Profile:
    """Probe one engine, and search its range of batches."""
    target, top = settings.target_fps, min(engine.max_batch, settings.max_streams)
    clip = asdict(backend.clip) | {"path": str(backend.clip.path), "frames": backend.clip.frames}
    qps = {}
    for batch in probe_sizes(top):
        qps[batch] = backend.probe(engine.path, batch, folders)
        log.info("The engine alone, at a batch of %d: %.1f qps, %.0f images/s.", batch, qps[batch], batch * qps[batch])

    def run(streams: int) -> Measurement:
        result = backend.run(engine.path, streams, folders)
        log.info("%s", describe(result, target))
        return result

    found = search(run, start or first_guess(qps, target), top, target)
    return Profile(
        backend=backend.name,
        bs_opt=found.streams,
        target_fps=target,
        fps_per_stream=found.fps,
        images_per_second=found.fps * found.streams,
        margin=found.fps / target - 1 if found.streams else None,
        stopped_by="max_streams" if found.streams == settings.max_streams else found.stopped_by,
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


def describe(run: Measurement, target: float) -> str:
    if run.fault:
        return f"The pipeline, at a batch of {run.streams}, failed: {run.fault}."
    rates = f"{run.fps:.1f} fps a stream, {run.fps * run.streams:.0f} images/s"
    verb = "holds" if run.fps >= target else "misses"
    return f"The pipeline, at a batch of {run.streams}: {rates}, which {verb} {target:g}."
