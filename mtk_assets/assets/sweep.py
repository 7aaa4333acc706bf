"""The parity group's audit of the token tables."""

from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, cast

import dagster as dg

from mtk_assets.assets.metadata import report_metadata, rounded, run_id
from mtk_assets.assets.reporting import reported
from mtk_assets.assets.scope import TOP_LEVEL, Scope
from mtk_assets.assets.tokens import TokenTable
from mtk_assets.core.digests import digest_of
from mtk_assets.core.locks import device_lock
from mtk_assets.core.settings import Precision
from mtk_assets.core.store import Store
from mtk_assets.errors import InputError
from mtk_assets.parity.settings import CODE_VERSION, ParitySettings
from mtk_resources import Gpu, Hub, Storage

if TYPE_CHECKING:
    from mtk_assets.parity.tokens.sweep import Sweep


def sweep_inputs(settings: ParitySettings) -> dict[str, object]:
    return {"token_parity_report": [settings.min_equal_share, settings.sample_rows]}


def sweep_assets(
    settings: ParitySettings, tables: list[TokenTable], scope: Scope = TOP_LEVEL
) -> list[dg.AssetsDefinition]:
    if not tables:
        return []
    agree = dg.AssetCheckSpec(
        "ids_agree",
        asset=scope.key("token_parity_report"),
        description="The sampled ids are those of the reference path, but for a few near-ties.",
    )

    @scope.asset(
        "token_parity_report",
        "parity",
        deps=[tokens.key for tokens in tables],
        kinds={"pytorch", "json"},
        code_version=str(CODE_VERSION),
        pool="gpu",
        check_specs=[agree],
    )
    def token_parity_report(context: dg.AssetExecutionContext, storage: Storage, gpu: Gpu, hub: Hub) -> Any:
        """A rotating sample of each token table, encoded again on the reference path, and the drift between recipes."""
        from mtk_assets.parity.plots import sweep_plot
        from mtk_assets.parity.tokens.comparison import TableIds
        from mtk_assets.parity.tokens.sweep import SweepReport, sweep_table

        with reported(context, scope):
            out = Store(storage.location(scope.folder("token_parity_report")))
            earlier = stored.sweeps if (stored := SweepReport.stored(out)) else {}
            sweeps, stand_in = {}, False
            for tokens in tables:
                name, table = tokens.name, tokens.table(storage)
                # An audit changes nothing, so a table is built only where there is none.
                manifest = table.newest() or (yield from tokens.upstream(context, storage, gpu, hub))
                if manifest.rows:  # silent films leave a speech table rightly empty
                    model = tokens.model(
                        Gpu(device=gpu.device, precision=cast(Precision, manifest.recipe.precision)), hub
                    )
                    with device_lock(gpu.device):
                        sweeps[name] = sweep_table(TableIds(table, manifest), model, settings, earlier.get(name))
                stand_in |= manifest.recipe.stand_in
            if not sweeps:
                raise InputError(
                    storage.location(scope.corpus).rstrip("/"), "its token tables have no rows to compare. Add sources."
                )
            report = SweepReport(passed=not any(s.fault for s in sweeps.values()), stand_in=stand_in, sweeps=sweeps)
            report.write(out, run_id(context))
            corpus = scope.corpus or ", ".join(dict.fromkeys(PurePosixPath(str(tokens.root)).name for tokens in tables))
            metadata = report_metadata(context, storage, out, report, report.summary, sweep_plot(report, corpus))
        figures = {f"{name}/{key}": value for name, s in sweeps.items() for key, value in _sweep_figures(s).items()}
        yield dg.MaterializeResult(
            data_version=dg.DataVersion(digest_of(report.model_dump(mode="json"))),
            metadata=metadata | rounded(figures),
            check_results=[
                dg.AssetCheckResult(
                    passed=report.passed,
                    description=" ".join(f"{name}: {sweep.summary}" for name, sweep in sweeps.items()),
                    metadata={"stand_in": stand_in},
                )
            ],
        )

    return [token_parity_report]


def _sweep_figures(sweep: "Sweep") -> dict[str, Any]:
    drift = {"drift_equal_share": sweep.drift.equal_share} if sweep.drift and sweep.drift.ids else {}
    counts = {field: sweep.total(field) for field in ("ids", "unequal", "near_ties", "faults")}
    equal = {"equal_share": sweep.equal_share} if sweep.sample else {}
    reach = {"coverage": sweep.coverage, "unchecked": len(sweep.unchecked)}
    return {"weights": sweep.weights, **equal, **counts, **reach, **drift}
