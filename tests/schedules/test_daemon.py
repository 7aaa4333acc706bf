"""The real daemon keeps a small project fresh."""

import os
from pathlib import Path

import dagster as dg
import pytest

from mtk_assets import read_table
from tests.support.checkpoints import write_whispervq
from tests.support.clips import moving, write_frames, write_wav
from tests.support.engine_builders import write_clip, write_model
from tests.support.servers import dagster_process, wait_for

SPEECH = {"whispervq_tokens", "whispervq_reference_ids", "token_parity_report", "energon_dataset"}
ENGINE = {"onnx_model", "dynamic_engine", "bs_opt", "production_engine"}
SETTINGS = """
video = {{sources = "clips", checkpoint = "{cosmos}"}}
speech = {{sources = "talks", checkpoint = "whispervq"}}
engine = {{model = "model.onnx", video = "clip.mp4", backend = "cpu", max_streams = 1, target_fps = 1}}
training = {{val_share = 0}}
"""
AUTOMATION = """
[automation]
running = true
interval_seconds = 1
settle_seconds = 2
refresh_cron = "0 0 1 1 *"
parity_cron = "0 0 1 1 *"
bs_opt_cron = "0 0 1 1 *"
"""


class Runs:
    def __init__(self, instance):
        self.instance, self.taken = instance, 0

    def all(self):
        return self.instance.get_runs(ascending=True)

    def so_far(self):
        """What the next run has materialized, by asset."""
        if not (runs := self.all()[self.taken :]):
            return {}
        entries = self.instance.all_logs(runs[0].run_id, of_type=dg.DagsterEventType.ASSET_MATERIALIZATION)
        made = [entry.asset_materialization for entry in entries]
        return {one.asset_key.to_user_string(): {k: v.value for k, v in one.metadata.items()} for one in made}

    def next(self):
        (run,) = wait_for(lambda: [run for run in self.all()[self.taken :][:1] if run.is_finished])
        assert run.is_success, Path("dagster.log").read_text()[-5000:]
        made = self.so_far()
        self.taken += 1
        return made

    def wait_until_nothing_has_changed(self):
        (state,) = [state for state in self.instance.all_instigator_state() if state.instigator_name == "on_change"]

        def newest():
            return self.instance.get_ticks(state.instigator_origin_id, state.selector_id, limit=2)

        since = newest()[0].timestamp
        wait_for(lambda: any(t.timestamp > since and t.skip_reason == "Nothing has changed." for t in newest()))


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*.onnx")}


@pytest.mark.slow
def test_each_change_runs_what_depends_on_it_once(cosmos_checkpoint):
    Path("mtk.toml").write_text(SETTINGS.format(cosmos=cosmos_checkpoint) + AUTOMATION)
    write_frames("clips/one", moving(8))
    write_wav("talks/a.wav")
    write_whispervq(Path("whispervq"))
    write_model("model.onnx")
    write_clip("clip.mp4", frames=30)

    with dagster_process("dagster-daemon", "run"):
        wait_for(lambda: "Instance is configured" in Path("dagster.log").read_text())
        runs = Runs(dg.DagsterInstance.from_config("home"))
        assert len(runs.next()) == 14

        write_whispervq(Path("whispervq"), salt="new")
        wait_for(lambda: "whispervq_tokens" in runs.so_far())
        assert not runs.all()[-1].is_finished
        write_wav("talks/b.wav", seed=1)  # in mid-run, and too late for its table
        made = runs.next()
        assert set(made) == {"whispervq_checkpoint"} | SPEECH
        assert made["whispervq_tokens"]["encoded"] == 1
        assert set(runs.next()) == {"audio_sources"} | SPEECH
        assert read_table("mtk-data/whispervq_tokens").source.tolist() == ["a.wav", "b.wav"]

        write_model("model.onnx", seed=1)
        made = runs.next()
        assert (set(made), made["bs_opt"]["reused"]) == (ENGINE, False)

        engines = stamps("mtk-data")
        os.utime("model.onnx")
        os.utime("whispervq/model.safetensors")
        made = runs.next()
        assert (made["whispervq_tokens"]["encoded"], made["bs_opt"]["reused"]) == (0, True)
        assert stamps("mtk-data") == engines != {}

        runs.wait_until_nothing_has_changed()
        assert len(runs.all()) == 5


@pytest.mark.slow
def test_a_new_file_runs_its_corpus_alone_and_a_swap_runs_both_once():
    corpora = 'corpus.talks.speech.sources = "talks"\ncorpus.books.speech.sources = "books"\n'
    Path("mtk.toml").write_text(f'speech.checkpoint = "whispervq"\ntraining.val_share = 0\n{corpora}{AUTOMATION}')
    talks, books = ({f"{name}/{asset}" for asset in SPEECH} for name in ("talks", "books"))
    write_wav("talks/a.wav")
    write_wav("books/a.wav", seed=1)
    write_whispervq(Path("whispervq"))

    with dagster_process("dagster-daemon", "run"):
        wait_for(lambda: "Instance is configured" in Path("dagster.log").read_text())
        runs = Runs(dg.DagsterInstance.from_config("home"))
        assert (
            set(runs.next()) == {"whispervq_checkpoint", "talks/audio_sources", "books/audio_sources"} | talks | books
        )

        write_wav("talks/b.wav", seed=2)
        assert set(runs.next()) == {"talks/audio_sources"} | talks

        write_whispervq(Path("whispervq"), salt="new")
        made = runs.next()
        assert set(made) == {"whispervq_checkpoint"} | talks | books
        assert [made[f"{name}/whispervq_tokens"]["encoded"] for name in ("talks", "books")] == [2, 1]

        runs.wait_until_nothing_has_changed()
        assert len(runs.all()) == 3
