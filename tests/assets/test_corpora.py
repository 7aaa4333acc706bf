"""Many corpora from one factory."""

import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import dagster as dg
import pytest
import yaml

from mtk_assets import read_table
from mtk_assets.config import load_config
from mtk_assets.definitions import build_definitions
from mtk_assets.demo import DEMO
from tests.support.checkpoints import write_whispervq
from tests.support.clips import write_wav


def definitions(**sections):
    return build_definitions(lambda: load_config(sections))


def names(keys):
    return {key.to_user_string() for key in keys}


def made(result):
    return [event.asset_key.to_user_string() for event in result.get_asset_materialization_events()]


@pytest.fixture
def materialize(whispervq_checkpoint):
    """Two corpora, of a recording each, with the weights 3 and 1."""
    write_wav("talks/a.wav", seconds=0.3)
    write_wav("books/b.wav", seconds=0.5, seed=1)

    def run(*keys, books_training=None, **books):
        corpus = {
            "talks": {"speech": {"sources": "talks"}, "training": {"weight": 3}},
            "books": {"speech": {"sources": "books", **books}, "training": books_training or {}},
        }
        speech, training = {"checkpoint": whispervq_checkpoint}, {"val_share": 0, "weight": 1}
        job = definitions(speech=speech, training=training, corpus=corpus).resolve_implicit_global_asset_job_def()
        selection = list(map(dg.AssetKey.from_user_string, keys)) or None
        return job.execute_in_process(asset_selection=selection, raise_on_error=False)

    return run


def test_a_corpus_has_every_asset_of_the_top_level_but_the_checkpoints():
    sections = {section: DEMO[section] for section in ("video", "speech", "mimi")}
    alone = names(definitions(**sections).resolve_asset_graph().get_all_asset_keys())

    graph = definitions(**sections, corpus={"talks": sections}).resolve_asset_graph()

    own = {f"talks/{name}" for name in alone if not name.endswith("_checkpoint")}
    assert names(graph.get_all_asset_keys()) == alone | own
    assert names(graph.asset_keys_for_group("talks")) == own
    parents = {parent for key in graph.asset_keys_for_group("talks") for parent in graph.get(key).parent_keys}
    assert names(parents) - own == {"cosmos_checkpoint", "whispervq_checkpoint", "mimi_checkpoint"}


def test_corpora_share_the_asset_of_each_checkpoint():
    checkpoints = {"a": None, "b": "team/tuned", "c": "team/tuned", "d": "kyutai/mimi"}
    corpus = {name: {"mimi": {"sources": name, "checkpoint": checkpoints[name]}} for name in checkpoints}

    graph = definitions(corpus=corpus).resolve_asset_graph()

    used = [
        names(graph.get(dg.AssetKey([name, "mimi_tokens"])).parent_keys) - {f"{name}/mimi_sources"} for name in corpus
    ]
    assert used == [{"mimi_checkpoint"}, {"b/mimi_checkpoint"}, {"b/mimi_checkpoint"}, {"mimi_checkpoint"}]
    assert not graph.external_asset_keys


@pytest.mark.slow
def test_each_corpus_has_its_own_rows_and_ends_before_the_next_begins(materialize):
    keys = [f"{name}/{asset}" for name in ("talks", "books") for asset in ("audio_sources", "whispervq_tokens")]

    assert made(materialize(*keys)) == keys

    assert read_table("mtk-data/talks/whispervq_tokens").source.tolist() == ["a.wav"]
    assert read_table("mtk-data/books/whispervq_tokens").source.tolist() == ["b.wav"]


@pytest.mark.slow
def test_a_fault_in_one_corpus_stops_only_it_and_the_blend(materialize):
    shutil.rmtree("talks")

    result = materialize()

    assert [event.step_key for event in result.get_step_failure_events()] == ["talks__audio_sources"]
    assets = ["audio_sources", "whispervq_tokens", "whispervq_reference_ids", "token_parity_report", "energon_dataset"]
    assert set(made(result)) == {"whispervq_checkpoint", *(f"books/{asset}" for asset in assets)}
    assert {path.name for path in Path("mtk-data").iterdir()} == {"books"}


@pytest.mark.slow
def test_the_blend_builds_only_what_is_missing_and_draws_by_weight(materialize):
    from megatron.energon import WorkerConfig, get_loader, get_train_dataset

    from mtk_assets.dataset import AVLMDataModule

    assert materialize("talks/energon_dataset").success
    write_wav("talks/late.wav", seed=2)

    assert made(materialize("blended_dataset")) == [
        "books/whispervq_tokens",
        "books/energon_dataset",
        "blended_dataset",
    ]

    shutil.move("mtk-data", "moved")
    blend = Path("moved/blended_dataset/metadataset.yaml")
    assert list(yaml.safe_load(blend.read_text())["splits"]) == ["train"]
    batches = islice(AVLMDataModule(blend.parent, num_workers=0).train_dataloader(), 400)
    lengths = [int(batch["attention_mask"].sum()) for batch in batches]
    assert len(set(lengths)) == 2
    assert lengths.count(min(lengths)) / 400 == pytest.approx(0.75, abs=0.08)
    workers = WorkerConfig(rank=0, world_size=1, num_workers=0)
    plain = get_train_dataset(
        blend.absolute(),
        batch_size=None,
        worker_config=workers,
        shuffle_buffer_size=None,
        max_samples_per_sequence=None,
    )
    keys = Counter(sample.__key__ for sample in islice(get_loader(plain), 400))
    assert sorted(count / 400 for count in keys.values()) == pytest.approx([0.25, 0.75], abs=0.08)


@pytest.mark.slow
def test_the_blend_replaces_its_own_file_and_no_other(materialize):
    assert materialize("blended_dataset").success
    assert materialize("blended_dataset").success
    (blend := Path("mtk-data/blended_dataset/metadataset.yaml")).write_text("mine")

    (failure,) = materialize("blended_dataset").get_step_failure_events()

    assert "lacks mtk's header" in failure.step_failure_data.user_failure_data.description
    assert blend.read_text() == "mine"


@pytest.mark.slow
def test_ids_of_two_checkpoints_are_not_blended(materialize):
    result = materialize("blended_dataset", checkpoint=write_whispervq(Path("other").absolute(), salt="other"))

    (failure,) = result.get_step_failure_events()
    said = failure.step_failure_data.user_failure_data.description
    assert "books/energon_dataset: its speech checkpoint differs from that of" in said
    assert not Path("mtk-data/blended_dataset").exists()


@pytest.mark.slow
def test_a_blend_that_the_data_module_would_refuse_is_not_written(materialize):
    result = materialize("blended_dataset", books_training={"video_begin": "<film>"})  # neither has any video

    (failure,) = result.get_step_failure_events()
    assert "its pair of video markers differs" in failure.step_failure_data.user_failure_data.description
    assert not Path("mtk-data/blended_dataset").exists()
