"""The engine group: onnx_model, dynamic_engine, bs_opt and production_engine."""

import glob
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dagster as dg
from pydantic import Field

from mtk_assets.assets.metadata import image, kept, narrow_text, place, rounded, short_digest
from mtk_assets.assets.reporting import is_shown, record_upstream, reported
from mtk_assets.assets.scope import TOP_LEVEL, Scope
from mtk_assets.assets.watch import Watch
from mtk_assets.core.digests import digest_of
from mtk_assets.core.settings import STAND_IN
from mtk_assets.core.store import Store
from mtk_assets.engine.backends.tools import Tools, open_tools
from mtk_assets.engine.layout import DYNAMIC, PLOT, PRODUCTION, PROFILE, REPORT, local_root, replaced
from mtk_assets.engine.settings import FILE_OPTIONS, EngineSettings
from mtk_assets.errors import InputError
from mtk_resources import DeepStream, OnnxRuntime, Storage, TensorRT

if TYPE_CHECKING:
    from mtk_assets.engine.chain import Chain
    from mtk_assets.engine.engines import Engine
    from mtk_assets.engine.model import Model
    from mtk_assets.engine.profile import Profile

CODE_VERSION = "1"
DEPS = {"onnx_model": [], "dynamic_engine": ["onnx_model"], "bs_opt": ["dynamic_engine"]}
RESOURCES = ("storage", "hub", "tensorrt", "deepstream", "onnx_runtime")
MEASURED = {"fps", "fps_per_stream", "images_per_second", "latency_p50_ms", "latency_p99_ms", "memory_mib"}

HOLDS, MATCHES = "holds_frame_rate", "outputs_match_onnx"
CHECKS = {
    "bs_opt": {HOLDS: "The streams that were asked for, or else at least one, hold the target."},
    "production_engine": {
        HOLDS: "In the pipeline, at its full batch, each stream holds the target, less an allowance for noise.",
        MATCHES: "With a different image in each row, the outputs are the source model's, run one image at a time.",
    },
}


class Measuring(dg.Config):
    again: bool = Field(default=False, description="Measure even if nothing that the last profile records has changed.")


def engine_resources(settings: EngineSettings) -> dict[str, Any]:
    return {
        "tensorrt": TensorRT(trtexec=str(settings.trtexec) if settings.trtexec else None),
        "deepstream": DeepStream(gst_launch=str(settings.gst_launch) if settings.gst_launch else None),
        "onnx_runtime": OnnxRuntime(),
    }


def engine_inputs(settings: EngineSettings, storage_root: str, watch: Watch) -> dict[str, object]:
    """What each asset reads outside Dagster, for the sensor."""
    if not settings.model:
        return {}
    from mtk_assets.engine.backends.deepstream import Template

    def values(*names: str) -> object:
        return settings.model_dump(mode="json", include=set(names))

    def replaced_in(folder: str) -> list[Path]:  # watching the engines that a run builds would start a second run
        with suppress(InputError):  # the run will say what is wrong
            return replaced(local_root(settings.folder or storage_root) / folder)
        return []

    model = settings.model
    # Exporters put a large model's weights beside it, as model.onnx.data or model.onnx_data.
    model_files = sorted(model.parent.glob(f"{glob.escape(model.name)}*")) if isinstance(model, Path) else []
    pipeline_files = [settings.video, settings.template, settings.parser, settings.labels]
    with suppress(InputError):
        pipeline_files += Template(settings.template, settings.parser, settings.labels).paths.values()
    versions = [version("onnxruntime"), version("av")]
    if settings.backend != "cpu":
        tools = open_tools(settings)
        tensorrt, deepstream = tools.tensorrt, tools.deepstream
        versions += [tensorrt.help(), deepstream.versions(), tensorrt.query_gpus("name,driver_version")]
    return {
        "onnx_model": [values("model", "input_name", "height", "width", "constants"), watch.files(model_files)],
        "dynamic_engine": [
            values("folder", "backend", "precision", "trtexec_args", "streams", "max_streams"),
            versions,
            watch.files([settings.dynamic_engine, *map(Path, settings.trtexec_values(*FILE_OPTIONS))]),
            watch.files(replaced_in(DYNAMIC)),
        ],
        "bs_opt": [values("target_fps", "headroom", "muxer_size", "hang_seconds"), watch.files(pipeline_files)],
        "production_engine": [values("fps_allowance", "output_tolerance"), watch.files(replaced_in(PRODUCTION))],
    }


def engine_assets(settings: EngineSettings, scope: Scope = TOP_LEVEL) -> list[dg.AssetsDefinition]:
    if not settings.model:
        return []
    resources = {scope.namespace + name for name in RESOURCES}
    common: dict[str, Any] = {"group": "engine", "code_version": CODE_VERSION, "required_resource_keys": resources}
    heavy = {**common, "pool": "gpu", "kinds": {"onnx"} if settings.backend == "cpu" else {"onnx", "tensorrt"}}

    def checks_of(asset: str) -> list[dg.AssetCheckSpec]:
        return [
            dg.AssetCheckSpec(name, asset=scope.key(asset), description=text) for name, text in CHECKS[asset].items()
        ]

    @scope.asset("onnx_model", **common, kinds={"onnx"})
    def onnx_model(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        """The ONNX model to size."""
        from mtk_assets.engine.model import find_model

        with reported(context, scope):
            model = find_model(settings, _resource(context, scope, "hub").client())
        return _model_result(model)

    @scope.asset("dynamic_engine", **heavy, deps=[onnx_model])
    def dynamic_engine(context: dg.AssetExecutionContext) -> Any:
        """An engine that takes any batch up to its largest, so that the search need not build one for each."""
        with _chain(context, scope, settings) as chain:
            yield from _record_model(context, scope, chain)
            result = _dynamic_engine_result(_resource(context, scope, "storage"), chain)
        yield result

    @scope.asset("bs_opt", **heavy, deps=[dynamic_engine], check_specs=checks_of("bs_opt"))
    def bs_opt(context: dg.AssetExecutionContext, config: Measuring) -> Any:
        """The most streams, batched one frame from each, at which every stream holds the target frame rate."""
        with _chain(context, scope, settings) as chain:
            # A profile that missed the target is always measured again.
            profile, reused = yield from _profile(
                context, scope, chain, accept=lambda saved: saved.fits and not config.again
            )
            result = _bs_opt_result(context, scope, chain, profile, reused)
        yield result

    @scope.asset("production_engine", **heavy, deps=[bs_opt], check_specs=checks_of("production_engine"))
    def production_engine(context: dg.AssetExecutionContext) -> Any:
        """The engine to deploy, with its batch fixed at bs_opt."""
        with _chain(context, scope, settings) as chain:
            profile, reused = yield from _profile(context, scope, chain, accept=lambda saved: True)
            if not (reused and is_shown(context, scope.key("bs_opt"), _profile_version(profile))):
                yield from _record(context, scope, "bs_opt", _bs_opt_result(context, scope, chain, profile, reused))
            production = chain.production(profile, reuse=True)
            storage = _resource(context, scope, "storage")
            (report,) = _kept(context, storage, chain, REPORT)
        verdict = "Passed" if production.passed else "Failed"
        metadata = {
            "verdict": narrow_text(f"{verdict}. {production.frame_rate.summary} {production.outputs.summary}"),
            **_engine_metadata(storage, chain, production.engine),
            "report": report,
        }
        checks: list[tuple[str, Any, dg.AssetCheckSeverity]] = [
            (HOLDS, production.frame_rate, _rate_severity(settings)),
            (MATCHES, production.outputs, dg.AssetCheckSeverity.ERROR),
        ]
        yield dg.MaterializeResult(
            data_version=dg.DataVersion(production.engine.digest),
            metadata=metadata,
            check_results=[
                dg.AssetCheckResult(
                    check_name=name,
                    passed=check.passed,
                    severity=severity,
                    description=check.summary,
                    metadata={
                        "model": production.model,
                        "reused": production.reused,
                        **_measured(check.model_dump(exclude={"passed", "summary"}), production.reused),
                    },
                )
                for name, check, severity in checks
            ],
        )

    return [onnx_model, dynamic_engine, bs_opt, production_engine]


def _resource(context: dg.AssetExecutionContext, scope: Scope, name: str) -> Any:
    return getattr(context.resources, scope.namespace + name)


@contextmanager
def _chain(context: dg.AssetExecutionContext, scope: Scope, settings: EngineSettings) -> Iterator["Chain"]:
    from mtk_assets.engine.chain import open_chain

    storage, hub, *tools = (_resource(context, scope, name) for name in RESOURCES)
    with reported(context, scope):
        root = local_root(settings.folder or storage.root)
        with open_chain(settings, Tools(*tools), hub.client(), root) as chain:
            yield chain


def _profile(
    context: dg.AssetExecutionContext, scope: Scope, chain: "Chain", accept: Callable[["Profile"], bool]
) -> Generator[Any, None, tuple["Profile", bool]]:
    """A profile, and whether it is the saved one. A dynamic engine built for it is recorded, even on a failure."""
    yield from _record_model(context, scope, chain)
    storage = _resource(context, scope, "storage")
    try:
        saved = chain.saved_profile()
        found = (saved, True) if saved and accept(saved) else (chain.measure_profile(), False)
    except Exception:
        if chain.dynamic.has_built:
            yield from _record(context, scope, "dynamic_engine", _dynamic_engine_result(storage, chain))
        raise
    engine = _dynamic_engine_result(storage, chain)
    if chain.dynamic.has_built or not is_shown(context, scope.key("dynamic_engine"), engine.data_version):
        yield from _record(context, scope, "dynamic_engine", engine)
    return found


def _record(context: dg.AssetExecutionContext, scope: Scope, name: str, result: dg.MaterializeResult) -> Iterator[Any]:
    return record_upstream(context, scope.key(name), result, CODE_VERSION, map(scope.key, DEPS[name]))


def _record_model(context: dg.AssetExecutionContext, scope: Scope, chain: "Chain") -> Iterator[Any]:
    result = _model_result(chain.backend.model)
    if not is_shown(context, scope.key("onnx_model"), result.data_version):
        yield from _record(context, scope, "onnx_model", result)


def _model_result(model: "Model") -> dg.MaterializeResult:
    shape = " x ".join(str(size or "batch") for size in model.shapes(model.fixed_batch or 0)[model.input_name])
    return dg.MaterializeResult(
        data_version=dg.DataVersion(digest_of([model.digest, model.height, model.width])),
        metadata={
            "weights_digest": short_digest(model.digest, model.stand_in),
            "model": model.label,
            "input": f"{model.input_name}: {shape}, {model.input_type}",
            "weight_type": model.weight_type,
        },
    )


def _dynamic_engine_result(storage: Storage, chain: "Chain") -> dg.MaterializeResult:
    engine = chain.dynamic_engine()
    # bs_opt may widen an engine that mtk built, which is no reason to measure again.
    digest = engine.digest if engine.supplied else digest_of(chain.dynamic.recipe)
    return dg.MaterializeResult(data_version=dg.DataVersion(digest), metadata=_engine_metadata(storage, chain, engine))


def _bs_opt_result(
    context: dg.AssetExecutionContext, scope: Scope, chain: "Chain", profile: "Profile", reused: bool
) -> dg.MaterializeResult:
    """The metadata and check of bs_opt. The verdict is logged too."""
    verdict = " ".join([profile.verdict, *profile.notes])
    if reused:
        verdict += f" This run measured nothing: the profile is that of {profile.measured_at:%F %R} UTC."
    context.log.info("%s", verdict)
    profile_file, plot_file = _kept(context, _resource(context, scope, "storage"), chain, PROFILE, PLOT)
    figures = profile.model_dump(include=MEASURED)
    if profile.bottleneck:
        figures |= profile.bottleneck.model_dump(include=MEASURED)
    return dg.MaterializeResult(
        data_version=_profile_version(profile),
        metadata={
            "bs_opt": profile.bs_opt,
            "plot": image("The probes and pipeline runs", chain.store.read(PLOT)),
            "verdict": verdict,
            "measured_at": f"{profile.measured_at:%F %T} UTC",
            "reused": reused,
            **_measured(figures, reused),
            "backend": profile.backend,
            "model": chain.backend.model.label,
            "stopped_by": profile.stopped_by,
            "bottleneck": profile.stage,
            "steady": not profile.unsteady,
            "details": dg.MetadataValue.json(profile.model_dump(mode="json")),
            "profile": profile_file,
            "plot_file": plot_file,
        },
        check_results=[
            dg.AssetCheckResult(
                check_name=HOLDS,
                passed=profile.fits,
                severity=_rate_severity(chain.settings),
                description=profile.verdict,
            )
        ],
    )


def _profile_version(profile: "Profile") -> dg.DataVersion:
    return dg.DataVersion(digest_of([profile.bs_opt, profile.depends_on]))


def _measured(figures: dict[str, Any], reused: bool) -> dict[str, Any]:
    """The UI plots every number at the time of its run, so figures from an earlier run go into one JSON value."""
    return {"earlier_figures": dg.MetadataValue.json(rounded(figures))} if reused else rounded(figures)


def _rate_severity(settings: EngineSettings) -> dg.AssetCheckSeverity:
    """A missed frame rate only warns in the demo, which runs on any machine, however busy."""
    return dg.AssetCheckSeverity.WARN if settings.model == STAND_IN else dg.AssetCheckSeverity.ERROR


def _kept(context: dg.AssetExecutionContext, storage: Storage, chain: "Chain", *files: str) -> list[Any]:
    """Links to this run's copies of `files`, which are in one folder."""
    paths = [chain.root / file for file in files]
    return kept(context, storage, Store(paths[0].parent), *(path.name for path in paths))


def _engine_metadata(storage: Storage, chain: "Chain", engine: "Engine") -> dict[str, Any]:
    return {
        "engine": place(storage, engine.path),
        "backend": chain.backend.name,
        "model": chain.backend.model.label,
        "max_batch": engine.max_batch,
        "precision": engine.precision,
        "supplied": engine.supplied,
        "tools": chain.backend.tools,
        "hardware": chain.backend.hardware,
    }
