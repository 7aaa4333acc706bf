import base64
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import dagster as dg
import pytest

from mtk_assets.assets.engine import engine_assets, engine_resources
from mtk_assets.config import load_config
from mtk_assets.definitions import build_definitions
from mtk_resources import Hub, Storage
from tests.support.engine_builders import write_clip, write_model
from tests.support.staleness import sync_statuses

pytestmark = pytest.mark.usefixtures("quick_engines")

KEYS = ["onnx_model", "dynamic_engine", "bs_opt", "production_engine"]
CHECKS = [
    ("bs_opt", "holds_frame_rate"),
    ("production_engine", "holds_frame_rate"),
    ("production_engine", "outputs_match_onnx"),
]


@pytest.fixture
def materialize(model, clip):
    def run(*keys, root="data", run_config=None, instance=None, **changes):
        settings = load_config({"engine": {"model": model, "video": clip, **changes}}).engine
        resources = {"storage": Storage(root=root), "hub": Hub(), **engine_resources(settings)}
        return dg.materialize(
            engine_assets(settings),
            resources=resources,
            selection=keys,
            run_config=run_config,
            instance=instance,
            raise_on_error=False,
        )

    return run


def recorded(result):
    """The last materialization of each asset, whichever step made it."""
    events = [event.materialization for event in result.get_asset_materialization_events()]
    return {event.asset_key.path[0]: event for event in events}


def metadata(result, key):
    return {name: entry.value for name, entry in recorded(result)[key].metadata.items()}


def checks(result):
    evaluations = result.get_asset_check_evaluations()
    return {(check.asset_key.path[0], check.check_name): check.passed or check.severity.value for check in evaluations}


def versions(result):
    return [recorded(result)[key].tags["dagster/data_version"] for key in KEYS]


def test_the_group_is_left_out_until_it_has_a_model(clip):
    def keys(engine):
        graph = build_definitions(lambda: load_config({"engine": engine})).resolve_asset_graph()
        return {key.path[0] for key in graph.get_all_asset_keys()}

    assert keys({}) == set()
    assert keys({"model": "absent.onnx", "video": clip}) == set(KEYS)


@pytest.mark.parametrize(
    ("key", "made", "checked"),
    [
        ("onnx_model", KEYS[:1], []),
        ("dynamic_engine", KEYS[:2], []),
        ("bs_opt", KEYS[:3], CHECKS[:1]),
        ("production_engine", KEYS, CHECKS),
    ],
)
def test_each_asset_works_with_nothing_materialized(materialize, key, made, checked):
    with dg.DagsterInstance.ephemeral() as instance:
        result = materialize(key, target_fps=0.001, max_streams=2, instance=instance)
        assets = engine_assets(load_config({"engine": {"model": "model.onnx", "video": "clip.mp4"}}).engine)
        assert sync_statuses(instance, assets, made) == ["FRESH"] * len(made)

    assert result.success
    assert metadata(result, key)["model"].endswith("model.onnx")
    assert (list(recorded(result)), checks(result)) == (made, dict.fromkeys(checked, True))
    engines = sorted(file.parent.name for file in Path("data").glob("*/model-*.onnx"))
    assert engines == [name for name in made if name.endswith("engine")]


@pytest.mark.slow
def test_what_an_asset_makes_for_one_upstream_is_recorded_as_that_ones(materialize, nvidia):
    with dg.DagsterInstance.ephemeral() as instance:
        alone, again = (materialize("production_engine", max_streams=1, instance=instance) for _ in range(2))

    made = recorded(alone)
    assert (list(made), list(recorded(again))) == (KEYS, ["production_engine"])
    assert (metadata(alone, "bs_opt")["bs_opt"], checks(alone)["bs_opt", "holds_frame_rate"]) == (1, True)
    own = {
        key: event.tags["dagster/data_version"] for key, event in recorded(materialize(*KEYS, max_streams=1)).items()
    }
    assert all(event.tags["dagster/data_version"] == own[key] for key, event in made.items())
    assert made["production_engine"].tags["dagster/input_data_version/bs_opt"] == own["bs_opt"]  # or it shows as stale


@pytest.mark.slow
def test_it_is_recorded_though_the_asset_then_fails(materialize, nvidia):
    nvidia.act(system="cannot-hold-one")
    missed = materialize("production_engine")
    nvidia.install("gst-launch-1.0", "exit 1")
    crashed = materialize("bs_opt", root="other")

    assert (missed.success, list(recorded(missed))) == (False, KEYS[:3])
    assert checks(missed) == {("bs_opt", "holds_frame_rate"): "ERROR"}
    assert (crashed.success, list(recorded(crashed))) == (False, KEYS[:2])


@pytest.mark.slow
@pytest.mark.usefixtures("drawing")
def test_a_second_run_measures_and_builds_nothing_even_after_widening(materialize, nvidia):
    nvidia.act(system="t4-yolov8s")
    first = materialize(*KEYS)
    work = nvidia.builds(), nvidia.pipelines()

    second = materialize(*KEYS)

    assert work[0] == [(1, 32), (1, 64), (41, 41)]
    assert (nvidia.builds(), nvidia.pipelines()) == work
    assert versions(second) == versions(first)
    assert list(checks(second).values()) == [True] * 3
    assert metadata(first, "dynamic_engine")["max_batch"] == 64
    shown = metadata(second, "bs_opt")
    assert (shown["bs_opt"], shown["backend"], shown["reused"]) == (41, "nvidia", True)
    assert base64.b64decode(shown["plot"].partition("base64,")[2][:-1]) == Path(shown["plot_file"]).read_bytes()
    assert len(shown["plot"]) < 200_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "rebuilds"),
    [
        pytest.param(lambda nvidia: write_model("model.onnx", seed=1), True, id="model"),
        pytest.param(lambda nvidia: nvidia.act(tensorrt="10.16.0"), True, id="TensorRT"),
        pytest.param(lambda nvidia: nvidia.act(gpu="L4"), True, id="GPU"),
        pytest.param(lambda nvidia: nvidia.install("nvidia-smi", "echo 580.1"), False, id="driver"),
        pytest.param(lambda nvidia: write_clip("clip.mp4", 39), False, id="clip"),
        pytest.param(lambda nvidia: Path("parser.so").write_text("new"), False, id="parser"),
        pytest.param(lambda nvidia: Path("data/bs_opt/profile.json").write_text("{"), False, id="damaged profile"),
        pytest.param(lambda nvidia: Path("data/bs_opt/profile.png").unlink(), False, id="lost plot"),
    ],
)
def test_a_change_makes_the_profile_stale(materialize, nvidia, change, rebuilds):
    Path("parser.so").touch()
    settings = {"video": write_clip("clip.mp4", 40), "parser": "parser.so", "max_streams": 1}
    materialize("bs_opt", **settings)

    change(nvidia)

    assert metadata(materialize("bs_opt", **settings), "bs_opt")["reused"] is False
    assert len(nvidia.builds()) == 1 + rebuilds


@pytest.mark.slow
def test_it_measures_again_when_asked(materialize, nvidia):
    materialize("bs_opt", max_streams=1)

    materialize("bs_opt", max_streams=1, run_config={"ops": {"bs_opt": {"config": {"again": True}}}})

    assert nvidia.pipelines() == [1, 1]


def test_a_reused_profile_gives_the_ui_no_figures_to_plot_and_each_run_keeps_its_own_copy(materialize, nvidia):
    first, second = (materialize("bs_opt", "production_engine", max_streams=1) for _ in range(2))
    measured, reused = metadata(first, "bs_opt"), metadata(second, "bs_opt")

    assert [name for name, value in reused.items() if type(value) in (int, float)] == ["bs_opt"]
    assert measured["fps_per_stream"] == reused["earlier_figures"]["fps_per_stream"] == 60.0
    assert "This run measured nothing" in reused["verdict"]
    for result in (first, second):
        report = Path(metadata(result, "production_engine")["report"])
        assert (result.run_id in report.name, json.loads(report.read_text())["format_version"]) == (True, 1)


@pytest.mark.slow
def test_a_runs_profile_outlasts_the_next_measurement_until_gc(materialize, nvidia, mtk):
    runs = [materialize("production_engine", max_streams=most) for most in (1, 2)]
    profiles = [Path(metadata(run, "bs_opt")["profile"]) for run in runs]
    reports = [Path(metadata(run, "production_engine")["report"]) for run in runs]
    assert [json.loads(profile.read_text())["bs_opt"] for profile in profiles] == [1, 2]
    Path("mtk.toml").write_text('[storage]\nroot = "data"\n')

    assert mtk("gc", "--keep", 1, "--days", 0).code == 0

    assert [sorted(file.exists() for file in files) for files in (profiles, reports)] == [[False, True]] * 2


@pytest.mark.slow
def test_the_confirming_job_measures_again_when_it_is_launched_by_hand(model, clip, nvidia):
    config = load_config({"engine": {"model": model, "video": clip, "max_streams": 1}})
    job = build_definitions(lambda: config).resolve_job_def("confirm_bs_opt_job")

    results = [job.execute_in_process() for _ in range(2)]

    assert [metadata(result, "bs_opt")["reused"] for result in results] == [False, False]
    assert nvidia.pipelines() == [1, 1] * 2  # the search's, and the production engine's


@pytest.mark.slow
def test_the_answer_and_its_reason_are_logged_and_streams_that_do_not_fit_fail_the_check(materialize, nvidia, capfd):
    result = materialize("bs_opt", streams=24, run_config={"loggers": {"console": {"config": {"log_level": "INFO"}}}})

    assert checks(result) == {("bs_opt", "holds_frame_rate"): "ERROR"}
    assert re.search("24 streams cannot be served. bs_opt is 21 .* The model is the bottleneck", capfd.readouterr().err)


@pytest.mark.slow
def test_an_engine_put_in_place_of_mtks_is_measured_and_kept(materialize, nvidia):
    path = metadata(materialize("dynamic_engine", "bs_opt"), "dynamic_engine")["engine"]
    mine = nvidia.write_engine(path, max=6).read_bytes()

    result = materialize("dynamic_engine", "bs_opt")

    assert (metadata(result, "dynamic_engine")["supplied"], metadata(result, "bs_opt")["bs_opt"]) == (True, 6)
    assert (Path(path).read_bytes(), nvidia.builds()) == (mine, [(1, 32)])


@pytest.mark.slow
def test_0_is_recorded_fails_its_check_and_is_measured_again(materialize, nvidia):
    nvidia.act(system="cannot-hold-one")

    result = materialize(*KEYS)

    assert metadata(result, "bs_opt")["bs_opt"] == 0
    assert checks(result) == {("bs_opt", "holds_frame_rate"): "ERROR"}
    assert "no production engine to build" in result.failure_data_for_node("production_engine").error.message
    nvidia.act(system="exactly-one")
    assert metadata(materialize("bs_opt"), "bs_opt")["bs_opt"] == 1


@pytest.mark.slow
def test_a_failed_check_is_an_error_and_is_run_again(materialize, nvidia):
    nvidia.act(static_speed=0.5, outputs="nan")
    assert list(checks(materialize("production_engine")).values()) == [True, "ERROR", "ERROR"]

    nvidia.act(static_speed=1, outputs=None)
    assert list(checks(materialize("production_engine")).values()) == [True] * 3


def test_with_remote_storage_the_engines_need_a_folder(materialize):
    refused = materialize("bs_opt", root="s3://bucket/mtk")
    assert "set folder under [engine]" in refused.failure_data_for_node("bs_opt").user_failure_data.description

    result = materialize("production_engine", root="s3://bucket/mtk", folder="here", target_fps=0.001, max_streams=2)

    assert Path("here/production_engine/current.onnx").samefile(metadata(result, "production_engine")["engine"])


@pytest.mark.slow
def test_with_the_stand_in_a_missed_rate_is_only_a_warning(materialize):
    result = materialize(*KEYS, model="stand-in", target_fps=1e9)

    assert result.success
    assert checks(result) == {
        ("bs_opt", "holds_frame_rate"): "WARN",
        ("production_engine", "holds_frame_rate"): "WARN",
        ("production_engine", "outputs_match_onnx"): True,
    }
    assert all(metadata(result, key)["model"].startswith("stand-in") for key in KEYS)


@pytest.mark.slow
def test_the_dagster_command_measures_the_demo_from_nothing(tmp_path):
    command = [sys.executable, "-m", "dagster", "asset", "materialize", "--select", "bs_opt"]
    variables = {"DAGSTER_CLI_ASSET_MATERIALIZE_MODULE_NAME": "mtk_assets.definitions", "DAGSTER_HOME": str(tmp_path)}

    subprocess.run(command, env=os.environ | variables, check=True)

    with dg.DagsterInstance.from_config(str(tmp_path)) as instance:
        shown = instance.get_latest_materialization_event(dg.AssetKey("bs_opt")).asset_materialization.metadata
    profile = shown["details"].value
    assert (profile["backend"], profile["model"]["stand_in"], profile["clip"]["frames"]) == ("cpu", True, 132)
    assert "decoding alone gives" in shown["verdict"].value
    # The number depends on the machine. The evidence for it does not.
    above = [run["fps"] for run in profile["runs"] if run["streams"] == profile["bs_opt"] + 1]
    assert min(above) < 30
    assert profile["bs_opt"] == 0 or profile["fps_per_stream"] >= 30


def test_the_resources_are_the_tools(nvidia):
    resources = engine_resources(load_config().engine)

    assert "TensorRT" in resources["tensorrt"].run(arguments=["--help"], idle_timeout=60, cwd=None).out
    assert "GStreamer" in resources["deepstream"].launch(arguments=["--version"], idle_timeout=60).out
    assert resources["onnx_runtime"].session(model=write_model("a.onnx"), optimize=True).get_inputs()
