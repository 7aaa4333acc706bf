"""The sensor and the schedules, a tick at a time."""

import json
import os
import shutil
import threading
import time
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import dagster as dg
import pytest
from dagster._core.execution.plan import active
from dagster._core.remote_origin import RegisteredCodeLocationOrigin, RemoteRepositoryOrigin
from huggingface_hub import constants

from mtk_assets.assets import reporting
from mtk_assets.config import load_config
from mtk_assets.definitions import build_definitions
from mtk_schedules import triggers
from tests.support.clips import noise, write_frames, write_wav

DOWNSTREAM = {"token_parity_report", "energon_dataset"}
SPEECH = {"whispervq_tokens", "whispervq_reference_ids"} | DOWNSTREAM
ENGINE = {"dynamic_engine", "bs_opt", "production_engine"}
SETTINGS = """
automation = {settle_seconds = 0, timezone = "Europe/Berlin", parity_cron = "15 3 * * *"}
video = {sources = "clips", checkpoint = "cosmos"}
speech = {sources = "talks", checkpoint = "whispervq"}
parity = {captures = "captures", checkpoint = "codec"}
engine = {model = "model.onnx", video = "clip.mp4", backend = "cpu"}
"""


@pytest.fixture
def defs():
    """A project whose files are never opened, since a tick reads none."""
    Path("mtk.toml").write_text(SETTINGS)
    write_frames("clips/one", noise(1))
    write_wav("talks/a.wav")
    for name in ("cosmos/encoder.jit", "whispervq/model.safetensors", "codec/model.safetensors", "captures/full_0.wav"):
        write_wav(name)
    return build_definitions(load_config)


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as instance:
        yield instance


@pytest.fixture
def stored_instance():
    """A schedule's context cannot hold one that is only in memory."""
    with dg.instance_for_test() as instance:
        yield instance


@pytest.fixture
def tick(defs, instance):
    """Evaluate the sensor, which has seen the project once. Gives the assets asked for, or why there are none."""
    repository = defs.get_repository_def()

    def evaluate():
        context = dg.build_sensor_context(instance, repository_def=repository, cursor=evaluate.cursor)
        data = repository.get_sensor_def("on_change").evaluate_tick(context)
        evaluate.cursor = data.cursor
        if not data.run_requests:
            return data.skip_message
        (request,) = data.run_requests
        return {key.to_user_string() for key in request.asset_selection}

    evaluate.cursor = None
    assert len(evaluate()) == 17
    return evaluate


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("whispervq/model.safetensors", {"whispervq_checkpoint"} | SPEECH),
        ("talks/new.wav", {"audio_sources"} | SPEECH),
        ("talks/a.txt", {"audio_sources"} | SPEECH),
        ("cosmos/encoder.jit", {"cosmos_checkpoint", "cosmos_tokens"} | DOWNSTREAM),
        ("clips/one/2.png", {"video_sources", "frame_sets", "cosmos_tokens"} | DOWNSTREAM),
        ("codec/model.safetensors", {"codec_checkpoint", "codec_parity_report"}),
        ("captures/client_1.wav", {"codec_captures", "codec_parity_report"}),
        ("model.onnx", {"onnx_model"} | ENGINE),
        ("clip.mp4", {"bs_opt", "production_engine"}),
        ("cosmos/decoder.jit", "Nothing has changed."),
        ("captures/parity_diag.json", "Nothing has changed."),
        ("talks/.partial.wav", "Nothing has changed."),
    ],
)
def test_a_file_runs_what_depends_on_it_and_nothing_else(file, expected, tick):
    write_wav(file, seconds=1)

    assert tick() == expected
    assert tick() == "Nothing has changed."


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("VIDEO_CONVENTION", "aspect", {"frame_sets", "cosmos_tokens"} | DOWNSTREAM),
        ("GPU_PRECISION", "fp16", {"cosmos_tokens", "whispervq_tokens"} | DOWNSTREAM),
        ("GPU_BATCH_SIZE", "4", "Nothing has changed."),
        ("ENGINE_TARGET_FPS", "25", {"bs_opt", "production_engine"}),
        ("PARITY_MIN_SNR_DB", "30", {"codec_parity_report"}),
        ("TRAINING_VAL_SHARE", "0.1", {"energon_dataset"}),
    ],
)
def test_a_setting_runs_what_it_matters_to_and_so_does_going_back(variable, value, expected, tick, monkeypatch):
    monkeypatch.setenv(f"MTK_{variable}", value)
    assert tick() == expected

    monkeypatch.delenv(f"MTK_{variable}")
    assert tick() == expected


@pytest.mark.parametrize("tool", ["trtexec", "deepstream-app", "nvidia-smi"])
def test_a_new_version_of_an_nvidia_tool_runs_the_engine_group(tool, tick, monkeypatch):
    def install(name, version):
        Path("bin", name).write_text(f"#!/bin/sh\necho {version}\n")
        Path("bin", name).chmod(0o755)

    Path("bin").mkdir()
    for name in ("trtexec", "gst-launch-1.0", "deepstream-app", "nvidia-smi"):
        install(name, 1)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    monkeypatch.setenv("MTK_ENGINE_BACKEND", "nvidia")
    tick()

    install(tool, 2)

    assert tick() == ENGINE


def test_an_engine_counts_when_it_is_replaced_but_not_when_it_is_built(tick):
    engine = write_wav("mtk-data/dynamic_engine/model-b1-32.onnx")
    note = write_wav(f"{engine}.json")
    assert tick() == "Nothing has changed."

    while engine.stat().st_ctime_ns <= note.stat().st_ctime_ns:
        write_wav(engine, seed=1)

    assert tick() == ENGINE


def test_a_parser_that_only_the_template_names_is_watched(tick, monkeypatch):
    Path("template.txt").write_text("[property]\ncustom-lib-path=parser.so\n")
    Path("parser.so").touch()
    monkeypatch.setenv("MTK_ENGINE_TEMPLATE", "template.txt")
    tick()

    Path("parser.so").write_text("new")

    assert tick() == {"bs_opt", "production_engine"}


def add_run(instance, status, tags):
    origin = RemoteRepositoryOrigin(RegisteredCodeLocationOrigin("mtk"), "repository").get_job_origin("job")
    return instance.add_run(dg.DagsterRun("job", status=status, tags=tags, remote_job_origin=origin))


def test_a_change_waits_for_a_run_in_the_queue_but_not_for_one_that_was_killed(tick, defs, instance, monkeypatch):
    monkeypatch.setattr(triggers, "DEAD_SECONDS", 0)
    tags = dg.DagsterRun.tags_for_sensor(defs.resolve_sensor_def("on_change"))
    add_run(instance, dg.DagsterRunStatus.STARTED, tags)
    queued = add_run(instance, dg.DagsterRunStatus.QUEUED, tags)
    write_wav("talks/new.wav")
    assert "still in the queue" in tick()

    instance.delete_run(queued.run_id)

    assert tick() == {"audio_sources"} | SPEECH


def test_a_schedule_adds_no_second_run_to_the_queue(defs, stored_instance):
    refresh = defs.resolve_schedule_def("refresh")
    add_run(stored_instance, dg.DagsterRunStatus.QUEUED, dg.DagsterRun.tags_for_schedule(refresh))

    assert "still in the queue" in refresh.evaluate_tick(dg.build_schedule_context(stored_instance)).skip_message


@pytest.mark.parametrize("name", ["on_change", "refresh"])
def test_a_project_does_not_wait_for_another_code_locations_run_of_the_same_name(name, defs, stored_instance):
    def requests(project):
        repository = project.get_repository_def()
        if name == "on_change":
            context = dg.build_sensor_context(stored_instance, repository_def=repository)
            return repository.get_sensor_def(name).evaluate_tick(context).run_requests
        context = dg.build_schedule_context(stored_instance, repository_def=repository)
        return repository.get_schedule_def(name).evaluate_tick(context).run_requests

    Path("other.toml").write_text(SETTINGS + 'storage = {root = "elsewhere"}')
    (request,) = requests(defs)
    add_run(stored_instance, dg.DagsterRunStatus.QUEUED, request.tags)

    assert len(requests(build_definitions(lambda: load_config(Path("other.toml"))))) == 1
    assert requests(defs) == []


def test_a_schedule_waits_for_its_run_for_as_long_as_that_has_a_heartbeat(defs, stored_instance, monkeypatch):
    def tick():
        return refresh.evaluate_tick(dg.build_schedule_context(stored_instance, repository_def=repository))

    refresh, repository = defs.resolve_schedule_def("refresh"), defs.get_repository_def()
    run = add_run(stored_instance, dg.DagsterRunStatus.STARTED, dg.DagsterRun.tags_for_schedule(refresh))
    assert "still at work" in tick().skip_message

    monkeypatch.setattr(triggers, "DEAD_SECONDS", 0)
    assert tick().run_requests

    def updated():
        return stored_instance.get_run_record_by_id(run.run_id).update_timestamp

    monkeypatch.setattr(reporting, "BEAT_SECONDS", 0.01)
    with reporting.heartbeat(SimpleNamespace(instance=stored_instance, run=run)):
        first = updated()
        assert any(time.sleep(0.01) or updated() > first for _ in range(3000))


def test_a_run_that_waits_for_a_pool_is_not_taken_for_dead(monkeypatch):
    @dg.asset(pool="gpu")
    def heavy():
        pass

    def last_event():
        return max(event.timestamp for event in instance.all_logs(run.run_id))

    def reason_at(now):
        monkeypatch.setattr(triggers, "time", SimpleNamespace(time=lambda: now))
        return triggers.reason_to_wait(instance, {"mine": "yes"})

    assert active.CONCURRENCY_CLAIM_MESSAGE_INTERVAL < triggers.DEAD_SECONDS
    monkeypatch.setattr(active, "CONCURRENCY_CLAIM_MESSAGE_INTERVAL", 0)
    with dg.instance_for_test({"concurrency": {"pools": {"granularity": "op"}}}) as instance:
        slots = instance.event_log_storage
        slots.set_concurrency_slots("gpu", 1)
        slots.claim_concurrency_slot("gpu", holder := add_run(instance, dg.DagsterRunStatus.STARTED, {}).run_id, "step")
        options = {"instance": instance, "tags": {"mine": "yes"}}
        (waiting := threading.Thread(target=dg.materialize, args=[[heavy]], kwargs=options, daemon=True)).start()
        try:
            started = dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED], tags={"mine": "yes"})
            (record,) = next(
                found for _ in range(600) if (found := time.sleep(0.05) or instance.get_run_records(started))
            )
            run, touched = record.dagster_run, record.update_timestamp.timestamp()
            assert any(time.sleep(0.05) or last_event() > touched + 2 for _ in range(600))

            assert "still at work" in reason_at(touched + triggers.DEAD_SECONDS + 1)
            assert reason_at(time.time() + 2 * triggers.DEAD_SECONDS) is None
        finally:
            slots.free_concurrency_slots_for_run(holder)
            waiting.join(60)


def test_a_new_code_version_runs_its_asset(tick):
    cursor = json.loads(tick.cursor)
    cursor["whispervq_reference_ids"][0] = "0"
    tick.cursor = json.dumps(cursor)

    assert tick() == {"whispervq_reference_ids"}


def test_a_file_that_is_being_copied_waits_and_is_not_forgotten(tick, monkeypatch):
    write_wav("whispervq/model.safetensors", seconds=1)
    with monkeypatch.context() as patch:
        patch.setenv("MTK_AUTOMATION_SETTLE_SECONDS", "3600")
        assert "may still be being copied" in tick()

    assert tick() == {"whispervq_checkpoint"} | SPEECH


def test_a_tick_opens_no_shard(tick, monkeypatch):
    Path("shards").mkdir()
    Path("shards/0.tar").write_text("never read")
    monkeypatch.setenv("MTK_SPEECH_SOURCES", "shards")
    monkeypatch.setattr("mtk_assets.sources.partitions.index_shard", None)
    tick()

    Path("shards/1.tar").write_text("nor this")

    assert tick() == {"audio_sources"} | SPEECH
    assert tick() == "Nothing has changed."


def test_a_new_hub_commit_runs_and_an_outage_skips_the_tick(tick, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if server.commit else 503)
            self.end_headers()
            self.wfile.write(json.dumps({"id": "team/speech", "sha": server.commit}).encode())

        def log_message(self, *args):
            pass

    shutil.rmtree("whispervq")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("MTK_SPEECH_CHECKPOINT", "team/speech")
        seen = []
        for server.commit in ("a" * 40, None, "a" * 40, "b" * 40):
            seen.append(tick())
        server.shutdown()

    assert seen[0] == seen[3] == {"whispervq_checkpoint"} | SPEECH
    assert seen[1].startswith("The hub did not say which commit team/speech is at")
    assert seen[2] == "Nothing has changed."


def test_media_that_is_being_copied_does_not_cost_the_weekly_measurement(defs, stored_instance, monkeypatch):
    def requests(name):
        context = dg.build_schedule_context(stored_instance, repository_def=defs.get_repository_def())
        return len(defs.resolve_schedule_def(name).evaluate_tick(context).run_requests)

    monkeypatch.setenv("MTK_AUTOMATION_SETTLE_SECONDS", "3600")

    assert (requests("refresh"), requests("confirm_bs_opt")) == (0, 1)


def test_each_schedule_asks_for_its_own_work(defs, stored_instance):
    def request(name):
        context = dg.build_schedule_context(stored_instance, datetime(2030, 1, 1), repository_def=repository)
        (run,) = repository.get_schedule_def(name).evaluate_tick(context).run_requests
        job = repository.get_job(f"{name}_job")
        dg.validate_run_config(job, run.run_config)
        return {key.to_user_string() for key in job.asset_layer.selected_asset_keys}, run.run_config

    repository = defs.get_repository_def()
    sweep = repository.get_schedule_def("parity_sweep")

    assert len(request("refresh")[0]) == 16
    assert request("parity_sweep")[0] == {"token_parity_report"}
    assert request("confirm_bs_opt") == (
        {"bs_opt", "production_engine"},
        {"ops": {"bs_opt": {"config": {"again": True}}}},
    )
    assert (sweep.cron_schedule, sweep.execution_timezone) == ("15 3 * * *", "Europe/Berlin")
