"""From a model to its production engine, or from several models to a table that compares them.

Each step reuses what is on disk, so any can be asked for first.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, Field

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core.digests import digest_of
from mtk_assets.core.store import Store
from mtk_assets.core.wording import counted
from mtk_assets.engine.backends.base import Backend, RunFolders, processor
from mtk_assets.engine.backends.cpu import CpuBackend
from mtk_assets.engine.backends.nvidia import NvidiaBackend
from mtk_assets.engine.backends.tools import Tools, backend_name, device_lock_for
from mtk_assets.engine.backends.trtexec import Trtexec
from mtk_assets.engine.clip import open_clip
from mtk_assets.engine.engines import Engine, Engines, supplied_engine
from mtk_assets.engine.layout import COMPARISON, DYNAMIC, KEPT, PLOT, PRODUCTION, PROFILE, REPORT, SEARCH, in_use
from mtk_assets.engine.model import Model, find_model
from mtk_assets.engine.output_check import OutputCheck, check_outputs, try_model
from mtk_assets.engine.profile import Profile, dependencies, describe, explain, measure, plot
from mtk_assets.engine.settings import BackendName, EngineSettings
from mtk_assets.errors import CheckFailed, MtkError

log = logging.getLogger(__name__)

FIRST_MAX_BATCH = 32  # an engine is tuned for its largest batch, and needs the memory for it

Record = TypeVar("Record", bound=BaseModel)


class RateCheck(BaseModel):
    passed: bool
    summary: str
    fps: float
    needed_fps: float


class Production(BaseModel):
    format_version: Literal[1] = 1
    backend: BackendName
    model: str
    engine: Engine
    frame_rate: RateCheck
    outputs: OutputCheck
    depends_on: str
    reused: bool = Field(default=False, exclude=True)  # its checks are from an earlier run

    @property
    def passed(self) -> bool:
        return self.frame_rate.passed and self.outputs.passed


@contextmanager
def open_chain(settings: EngineSettings, tools: Tools, hub: HubClient, root: Path) -> Iterator["Chain"]:
    """Holds the device lock, and keeps `mtk gc` away from the chain's files."""
    with device_lock_for(settings, tools):
        chain = Chain(find_model(settings, hub), settings, tools, root)
        with in_use(root):
            yield chain


class Chain:
    """Writes under `root`, in a folder for each asset."""

    def __init__(self, model: Model, settings: EngineSettings, tools: Tools, root: Path) -> None:
        self.settings, self.tools, self.root, self.store = settings, tools, root, Store(root)
        self.backend = open_backend(model, settings, tools)
        self.dynamic = Engines(self.backend, root / DYNAMIC, caches=root / DYNAMIC)
        self.check_model = cache(partial(try_model, self.backend, tools))

    def dynamic_engine(self) -> Engine:
        """The user's, or the widest built so far, or a first one."""
        if self.settings.dynamic_engine:
            return supplied_engine(self.settings.dynamic_engine, self.backend)
        fixed = self.backend.model.fixed_batch
        most = fixed or self.settings.most_streams
        if built := [width for width in self.dynamic.widths() if width <= most]:
            return self.dynamic.dynamic(max(built))
        self.check_model()
        return self.dynamic.dynamic(fixed or min(FIRST_MAX_BATCH, most))

    def saved_profile(self) -> Profile | None:
        """The last profile, unless something that it depends on has changed."""
        if not ((saved := self._read(PROFILE, Profile)) and (self.root / PLOT).exists()):
            return None
        now = dependencies(self.backend, self.dynamic_engine(), self.settings)
        if changed := [name for name in now if now[name] != saved.depends_on.get(name)]:
            log.info("The last profile is stale. Changed: %s.", ", ".join(changed))
        return None if changed else saved

    def measure_profile(self) -> Profile:
        folders = self._folders(SEARCH, "sweep")
        notes = self.backend.start(folders)
        engine = self.dynamic_engine()
        if engine.supplied:  # its outputs will be compared with the model's
            self.check_model()
        profile = measure(self.backend, engine, self.settings, folders)
        ceiling = self.settings.most_streams
        while profile.stopped_by == "engine_maximum" and not profile.engine.supplied and profile.bs_opt < ceiling:
            # The engine's largest batch was the limit. Double it until it exceeds the streams that this rate suggests.
            estimate, width = int(profile.images_per_second / profile.needed_fps), 2 * profile.bs_opt
            while width <= estimate:
                width *= 2
            width = min(width, ceiling)
            try:
                profile = self._measure_wider(profile, width, estimate, folders)
            except MtkError as error:
                notes.append(f"An engine for batches up to {width} was of no use. {error}")
                ceiling = width // 2
        profile = explain(profile, self.backend, folders, notes)
        image, kept = plot(profile), self.kept_name(profile)
        for record, png in ((kept, kept.removesuffix(".json") + ".png"), (PROFILE, PLOT)):
            self.store.write(png, image)
            self._write(record, profile)
        return profile

    def kept_name(self, profile: Profile) -> str:
        """Where a copy of the profile is kept. Only a measurement of the same model, clip and set-up replaces it."""
        model, engine = profile.model, profile.engine
        key = digest_of(profile.depends_on | {"engine": engine.digest if engine.supplied else self.dynamic.prefix})
        name = "stand-in" if model.stand_in else model.path.stem[:40]
        return f"{KEPT}/{name}-{model.width}x{model.height}-{key[:8]}.json"

    def _measure_wider(self, narrow: Profile, width: int, estimate: int, folders: RunFolders) -> Profile:
        """A wider engine is tuned for another batch and needs more memory, so it may do worse, or not run at all."""
        engine = self.dynamic.dynamic(width)
        try:
            profile = measure(self.backend, engine, self.settings, folders, start=estimate)
            if profile.bs_opt < narrow.bs_opt:
                raise MtkError(f"It held only {counted(profile.bs_opt, 'stream')}.")
        except MtkError:
            if not engine.supplied:  # or the next run would start from it
                engine.path.unlink()
            raise
        profile.runs[:0] = narrow.runs
        return profile

    def production(self, profile: Profile, reuse: bool = False) -> Production:
        """Build the engine for bs_opt and check it. `reuse` accepts checks passed since this profile was measured."""
        backend, settings = self.backend, self.settings
        if not (profile.fits or backend.model.stand_in):  # the demo goes on, however busy the machine is
            raise CheckFailed(f"There is no production engine to build. {profile.verdict}")
        engines, streams = Engines(backend, self.root / PRODUCTION, self.dynamic.caches), max(profile.bs_opt, 1)
        # mtk cannot know how a user's engine was built, and a fixed batch leaves nothing to build.
        as_measured = profile.engine.supplied or backend.model.fixed_batch
        engine = engines.copy_of(self.dynamic_engine()) if as_measured else engines.static(streams)
        allowance = backend.fps_allowance if settings.fps_allowance is None else settings.fps_allowance
        tolerance = backend.output_tolerance if settings.output_tolerance is None else settings.output_tolerance
        depends_on = digest_of([profile.model_dump(mode="json"), str(engine.path), engine.digest, allowance, tolerance])
        saved = self._read(REPORT, Production)
        if reuse and saved and saved.passed and saved.depends_on == depends_on:
            production = saved.model_copy(update={"reused": True})
        else:
            production = Production(
                backend=backend.name,
                model=backend.model.label,
                engine=engine,
                frame_rate=self._check_rate(engine, streams, allowance),
                outputs=check_outputs(backend, engine.path, streams, self.tools.onnx_runtime, tolerance),
                depends_on=depends_on,
            )
            self._write(REPORT, production)
        if production.passed:
            self.store.point(f"{PRODUCTION}/current{backend.suffix}", f"{PRODUCTION}/{engine.path.name}")
        return production

    def _check_rate(self, engine: Engine, streams: int, allowance: float) -> RateCheck:
        folders = self._folders(PRODUCTION, "production")
        self.backend.start(folders)
        run = self.backend.run(engine.path, streams, folders)
        needed = self.settings.needed_fps * (1 - allowance)
        summary = f"{describe(run, needed)} The bar is the needed rate less {100 * allowance:g}% for noise."
        return RateCheck(passed=run.fps >= needed, summary=summary, fps=run.fps, needed_fps=needed)

    def _folders(self, asset: str, stage: str) -> RunFolders:
        return RunFolders(self.root / asset, self.root / asset, stage).prepare()

    def _read(self, name: str, kind: type[Record]) -> Record | None:
        try:
            return kind.model_validate_json(self.store.read(name))
        except (FileNotFoundError, ValueError):  # a record that is damaged, or of another format, is measured again
            return None

    def _write(self, name: str, record: BaseModel) -> None:
        self.store.write(name, record.model_dump_json(indent=2).encode())


def open_backend(model: Model, settings: EngineSettings, tools: Tools) -> Backend:
    assert settings.video
    clip = open_clip(settings.video)
    if backend_name(settings, tools) == "cpu":
        return CpuBackend(model, clip, tools.onnx_runtime, settings.hang_seconds)
    trtexec = Trtexec(tools.tensorrt, settings.hang_seconds, settings.trtexec_args or ())
    host = processor(tools.onnx_runtime.cores())
    return NvidiaBackend(model, clip, settings, trtexec, tools.deepstream, host)


def compare_models(
    candidates: Sequence[EngineSettings], sizes: Sequence[tuple[int, int]], tools: Tools, root: Path
) -> list[Profile]:
    """Each model at each size that it can take. All are checked before the first is built."""
    hub = HubClient(offline=True)
    models = {find_model(settings, hub, size): settings for settings in candidates for size in sizes or (None,)}
    with device_lock_for(candidates[0], tools):
        chains = [Chain(model, settings, tools, root) for model, settings in models.items()]
        for chain in chains:
            chain.check_model()
        with in_use(root):
            profiles = [_measured(chain) for chain in chains]
    Store(root).write(COMPARISON, f"{comparison_table(profiles)}\n".encode())
    return profiles


def _measured(chain: Chain) -> Profile:
    model = chain.backend.model
    log.info("Measuring %s at %dx%d.", model.label, model.width, model.height)
    profile = chain.measure_profile()
    log.info("%s", profile.verdict)
    return profile


def comparison_table(profiles: Sequence[Profile]) -> str:
    """In Markdown, padded so that it reads well in a terminal too."""
    unique_names = len({each.model.path.name for each in profiles}) == len({each.model.path for each in profiles})
    rows = [
        _comparison_row(profile, profile.model.path.name if unique_names else str(profile.model.path))
        for profile in profiles
    ]
    widths = {title: max(len(title), *(len(row[title]) for row in rows)) for title in rows[0]}
    heading = [{title: title for title in widths}, {title: "-" * width for title, width in widths.items()}]
    return "\n".join(
        "| " + " | ".join(row[title].ljust(width) for title, width in widths.items()) + " |" for row in heading + rows
    )


def _comparison_row(profile: Profile, name: str) -> dict[str, str]:
    def number(value: float | None, digits: int = 0) -> str:
        return f"{value:,.{digits}f}" if value else "-"

    model, found = profile.model, profile.bottleneck
    assert found
    at_least, doubt = "+" if profile.is_lower_bound else "", " (unsteady)" if profile.unsteady else ""
    return {
        "model": "stand-in" if model.stand_in else " ".join(name.replace("|", r"\|").split()),
        "size": f"{model.width}x{model.height}",
        "engine": f"{profile.backend} {profile.engine.precision}",
        "bs_opt": f"{profile.bs_opt}{at_least}{doubt}",
        "fps a stream": number(found.pipeline / found.streams, 1),
        "bottleneck": profile.stage or "unknown",
        "decoding images/s": number(found.decoding),
        "engine images/s": number(found.engine),
        "p50 ms": number(found.latency_p50_ms, 1),
        "p99 ms": number(found.latency_p99_ms, 1),
        "MiB": number(found.memory_mib),
    }
