"""mtk inside a user's own Dagster project."""

import subprocess
import sys
from pathlib import Path

import dagster as dg
import pytest

from mtk_assets import InputError, mtk_definitions, read_table
from mtk_assets.demo import DEMO
from tests.support.clips import write_wav
from tests.support.engine_builders import write_clip, write_model


class Bucket(dg.ConfigurableResource):
    folder: str


class Frames(dg.ConfigurableIOManager):
    """As one for a warehouse, it would not know what to do with an asset of mtk's."""

    def handle_output(self, context, obj):
        raise TypeError(f"{context.asset_key} is no data frame")

    def load_input(self, context):
        raise TypeError(f"{context.asset_key} is not stored")


@dg.asset(key=["raw", "recordings"])
def recordings(storage: Bucket) -> None:
    write_wav(f"{storage.folder}/fetched.wav", seconds=0.3)


@dg.asset(deps=[["a", "talks", "whispervq_tokens"], ["b", "whispervq_tokens"]])
def sources_seen(storage: Bucket) -> dg.MaterializeResult:
    tables = ["a/mtk-data/talks/whispervq_tokens", "b/mtk-data/whispervq_tokens"]
    return dg.MaterializeResult(metadata={"names": [name for table in tables for name in read_table(table).source]})


def project():
    own = dg.Definitions(
        assets=[recordings, sources_seen],
        resources={"storage": Bucket(folder="a/talks"), "io_manager": Frames()},
        executor=dg.multiprocess_executor.configured({"max_concurrent": 1}, name="theirs"),
    )
    return dg.Definitions.merge(own, mtk_definitions("a/mtk.toml", "a"), mtk_definitions("b/mtk.toml", key_prefix="b"))


@pytest.fixture
def merged(whispervq_checkpoint, monkeypatch):
    monkeypatch.setenv("MTK_WEBHOOK_URL", "set")
    write_wav("b/in/mine.wav", seconds=0.3)
    Path("a").mkdir()
    shared = f'automation.settle_seconds = 0\nspeech.checkpoint = "{whispervq_checkpoint}"\n'
    Path("a/mtk.toml").write_text(shared + 'corpus.talks.speech = {sources = "talks", deps = ["raw/recordings"]}')
    Path("b/mtk.toml").write_text(shared + 'speech.sources = "in"')
    dg.Definitions.validate_loadable(defs := project())
    return defs


def both_sides(defs):
    return sorted(dg.AssetSelection.assets(sources_seen).upstream().resolve(defs.resolve_asset_graph()))


def names_seen(result):
    return result.asset_materializations_for_node("sources_seen")[0].metadata["names"].value


def test_both_sides_are_materialized_in_one_run(merged):
    result = merged.resolve_implicit_global_asset_job_def().execute_in_process(asset_selection=both_sides(merged))

    assert names_seen(result) == ["fetched.wav", "mine.wav"]
    assert len(result.get_asset_materialization_events()) == 8


@pytest.mark.slow
def test_the_projects_executor_runs_mtks_steps(merged):
    Path("theirs.py").write_text("from tests.test_project import project\n\ndefs = project()\n")
    command = [Path(sys.executable).with_name("dagster"), "asset", "materialize", "-f", "theirs.py"]
    command += [
        "-d",
        Path(__file__).parents[1],
        "--select",
        "raw/recordings,a/talks/audio_sources,a/talks/whispervq_tokens",
    ]

    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert 'Launching subprocess for "a__talks__whispervq_tokens"' in done.stderr
    assert read_table("a/mtk-data/talks/whispervq_tokens").source.tolist() == ["fetched.wav"]


def test_each_sensor_runs_only_its_own_assets(merged):
    repository = merged.get_repository_def()
    for prefix in "ab":
        with dg.DagsterInstance.ephemeral() as instance:
            context = dg.build_sensor_context(instance, repository_def=repository)
            (request,) = repository.get_sensor_def(f"mtk_{prefix}_on_change").evaluate_tick(context).run_requests

        assert [key.path[0] for key in request.asset_selection] == [prefix] * 6


@pytest.mark.parametrize(("prefix", "start"), [(None, "mtk_"), ("a/b", "mtk_a_b_"), (["a", "b"], "mtk_a_b_")])
def test_every_name_is_in_the_namespace_and_every_key_has_the_prefix(prefix, start, monkeypatch):
    monkeypatch.setenv("MTK_WEBHOOK_URL", "set")
    monkeypatch.setattr("mtk_assets.project._writers", {})

    defs = mtk_definitions(DEMO | {"training": {"weight": 1}}, prefix)

    jobs = [job.name for job in defs.resolve_all_job_defs() if not job.name.startswith("__")]
    named = [*defs.resources, *(each.name for each in [*defs.sensors, *defs.schedules]), *jobs]
    assert [name.startswith(start) for name in named] == [True] * 15
    graph = defs.resolve_asset_graph()
    keys = [*graph.get_all_asset_keys(), *(check.asset_key for check in graph.asset_check_keys)]
    assert {tuple(key.path[:-1]) for key in keys} == {("a", "b") if prefix else ()}
    assert defs.executor is None


@pytest.mark.slow
@pytest.mark.usefixtures("quick_engines")
def test_the_engine_group_runs_under_a_prefix():
    engine = {"model": write_model("model.onnx"), "video": write_clip("clip.mp4", frames=30), "backend": "cpu"}
    defs = mtk_definitions({"engine": engine | {"max_streams": 1, "target_fps": 1}}, "edge")

    result = defs.resolve_job_def("mtk_edge_confirm_bs_opt_job").execute_in_process()

    made = [event.asset_key.to_user_string() for event in result.get_asset_materialization_events()]
    assert made == ["edge/onnx_model", "edge/dynamic_engine", "edge/bs_opt", "edge/production_engine"]


def test_a_missing_file_is_an_error_and_an_empty_one_is_no_demo():
    with pytest.raises(InputError, match=r"mtk\.toml: "):
        mtk_definitions()

    Path("mtk.toml").touch()

    assert not mtk_definitions().assets


def test_no_other_settings_file_is_read(monkeypatch):
    Path("mtk.toml").write_text("not TOML")
    Path("mine.toml").write_text('mimi.sources = "in"')
    monkeypatch.setenv("MTK_CONFIG", "missing.toml")

    subprocess.run(
        [sys.executable, "-c", "import mtk_assets; assert mtk_assets.mtk_definitions('mine.toml').assets"], check=True
    )


def test_two_files_may_not_write_to_one_place():
    for name in "ab":
        Path(f"{name}.toml").write_text(f'mimi.sources = "{name}"')
    mtk_definitions("a.toml", "a")
    mtk_definitions("a.toml", "again")

    with pytest.raises(
        InputError, match=r"b\.toml: writes to .*/mimi_tokens, and so does .*a\.toml.*\[storage\] root ="
    ):
        mtk_definitions("b.toml", "b")


@pytest.mark.parametrize("prefix", ["my-team", "", ["a", ""], [1]])
def test_a_prefix_that_dagster_refuses_is_shown_the_right_form(prefix):
    with pytest.raises(InputError, match="Use letters, digits and _"):
        mtk_definitions({}, prefix)
