import inspect
import io
import os
import pickle
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import lightning
import pytest
import torch
import yaml
from megatron import energon
from megatron.energon.epathlib.epath import DEFAULT_PROFILE_NAME

from mtk_assets.dataset import AVLMDataModule, AVLMSampleConfig
from mtk_assets.dataset.export import export
from mtk_assets.dataset.format import read_info
from mtk_assets.dataset.loading.prepared import Prepared
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.errors import InputError, MtkError
from tests.support.corpora import put, refs, stored, tokenize

pytestmark = pytest.mark.filterwarnings("ignore:Samples over seq_length")
QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


def plain(batch):
    return batch["__keys__"], batch["tokens"].tolist()


def take(module, count):
    return [plain(batch) for batch in islice(module.train_dataloader(), count)]


def keys(batches):
    return [key for batch in batches for key in batch["__keys__"]]


def split_keys(dataset, split):
    return sorted(key for key, parts in stored(dataset).items() if parts["shard"].startswith(split))


def through_a_checkpoint(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def test_it_has_the_original_arguments_in_order():
    parameters = inspect.signature(AVLMDataModule).parameters.values()
    given = [f"{p.name}={p.default}" for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD][1:]

    assert " ".join(given) == (
        "tokenizer=None audio_processor=None image_processor=None seq_length=2048 micro_batch_size=1 "
        "global_batch_size=1 num_workers=1 num_val_workers=None pin_memory=True shuffle_buffer_size=100 "
        "max_samples_per_sequence=None multimodal_sample_config=None task_encoder=None decoder_seq_length=None "
        "packing_buffer_size=None validation_task_encoder=None"
    )


@pytest.mark.parametrize("loss_on", ["all", "text", "media"])
def test_batches_are_shifted_padded_and_masked(dataset, loss_on):
    module = AVLMDataModule(dataset, micro_batch_size=8, num_workers=0, loss_on=loss_on)
    batch = next(iter(module.train_dataloader()))

    assert not batch["attention_mask"].all()
    for tokens, labels, real in zip(batch["tokens"], batch["labels"], batch["attention_mask"], strict=True):
        following = torch.cat([tokens[real][1:], torch.tensor([257])])
        counted = {"all": following >= 0, "text": following < 256, "media": following > 256}[loss_on]
        assert labels[real].tolist() == following.where(counted, -100).tolist()
        assert set(tokens[~real].tolist()) <= {256}
        assert set(labels[~real].tolist()) <= {-100}
    assert torch.equal(batch["loss_mask"], (batch["labels"] != -100).float())
    assert batch["audios"] is batch["images"] is batch["videos"] is None


def test_splitting_and_packing_keep_every_token_and_label(without_text):
    whole = {b["__keys__"][0]: b for b in AVLMDataModule(without_text, num_workers=0).read_split("train")}
    loader = AVLMDataModule(without_text, seq_length=64, packing_buffer_size=9, num_workers=0).read_split("train")
    with pytest.warns(UserWarning, match="split between frames"):
        batches = list(loader)

    pieces = {}
    for batch in batches:
        assert batch["cu_seqlens"][-1] == batch["tokens"].shape[1] <= 64
        for key, start, stop in zip(batch["__keys__"], batch["cu_seqlens"], batch["cu_seqlens"][1:], strict=False):
            assert batch["position_ids"][0, start:stop].tolist() == list(range(stop - start))
            pieces[key] = {name: batch[name][0, start:stop] for name in ("tokens", "labels")}
    assert len(batches) < len(pieces) == len(keys(batches))
    assert loader.split_samples == sum(batch["tokens"].shape[1] > 64 for batch in whole.values()) > 0
    for key, batch in whole.items():
        for name in ("tokens", "labels"):
            assert torch.equal(
                torch.cat([pieces[k][name] for k in sorted(pieces) if k.startswith(key)]), batch[name][0]
            )


def test_a_sample_that_cannot_fit_is_an_error_unless_skipping_is_asked_for(dataset, without_text, caplog):
    with pytest.raises(MtkError, match=r": has a block of 10 tokens, but seq_length is 9"):
        list(AVLMDataModule(without_text, seq_length=9, num_workers=1).read_split("train"))

    kept = keys(AVLMDataModule(dataset, seq_length=12, num_workers=0, skip_bad_samples=True).read_split("train"))

    skipped = [key for key in split_keys(dataset, "train") if key not in kept]
    assert len(skipped) == caplog.text.count("Skipped sample") > 0
    assert all(key in caplog.text for key in skipped)


def test_validation_starts_again_after_a_partial_pass(dataset):
    loader = AVLMDataModule(dataset, num_workers=0).val_dataloader()
    next(iter(loader))

    assert sorted(keys(loader)) == split_keys(dataset, "val")


def test_training_is_shuffled_by_the_seed_and_covers_the_split(dataset):
    first, again, other = (take(AVLMDataModule(dataset, num_workers=0, seed=seed), 400) for seed in (0, 0, 1))

    assert first == again != other
    assert sorted({batch_keys[0] for batch_keys, _ in first}) == split_keys(dataset, "train")


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": 0, "micro_batch_size": 3, "seq_length": 64, "max_samples_per_sequence": 2},
        pytest.param(
            {"num_workers": 2, "seq_length": 64, "packing_buffer_size": 7, "shuffle_buffer_size": 5},
            marks=pytest.mark.slow,
        ),
        {"num_workers": 0, "seq_length": 64, "packing_buffer_size": 7},
    ],
)
def test_a_run_that_is_restored_again_and_again_yields_the_same_batches(without_text, arguments):
    expected = take(AVLMDataModule(without_text, **arguments), 60)

    found, module = [], AVLMDataModule(without_text, **arguments)
    for count in (0, 13, 1, 0, 46):
        found += take(module, count)
        state = through_a_checkpoint(module.state_dict())
        module = AVLMDataModule(without_text, **arguments)
        module.load_state_dict(state)

    assert found == expected
    assert state["consumed_samples"] == 60 * module.micro_batch_size


def test_a_loader_that_is_running_can_be_taken_back(dataset):
    module = AVLMDataModule(dataset, num_workers=0)
    batches = iter(module.train_dataloader())
    next(batches)
    state = module.state_dict()
    expected = [plain(next(batches)) for _ in range(5)]

    module.load_state_dict(state)

    assert [plain(next(batches)) for _ in range(5)] == expected


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.validated = torch.nn.Parameter(torch.zeros(())), [], []

    def training_step(self, batch):
        self.trained.append(plain(batch))
        return self.weight * 1

    def validation_step(self, batch):
        self.validated += [] if self.trainer.sanity_checking else batch["__keys__"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(module, steps, checkpoint=None):
    trainer, model = lightning.Trainer(max_steps=steps, accelerator="cpu", **QUIET), Recorder()
    trainer.fit(model, datamodule=module, ckpt_path=checkpoint)
    trainer.save_checkpoint("last.ckpt")
    return model


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_lightning_resumes_exactly_and_validates_everything(without_text, workers):
    arguments = {"num_workers": workers, "num_val_workers": 0, "seq_length": 64}
    epoch = read_info(without_text).samples["train"]
    expected = take(AVLMDataModule(without_text, **arguments), epoch + 5)

    first = fit(AVLMDataModule(without_text, **arguments), 5)
    second = fit(module := AVLMDataModule(without_text, **arguments), epoch + 5, "last.ckpt")

    assert first.trained + second.trained == expected
    assert second.validated == keys(module.val_dataloader())


@pytest.mark.parametrize("arguments", [{"virtual_epoch_length": 4}, {"repeat": False}])
def test_epochs_that_end_are_all_whole_under_lightning(dataset, arguments):
    module = AVLMDataModule(dataset, num_workers=0, **arguments)
    trainer, model = lightning.Trainer(max_epochs=2, limit_val_batches=0, accelerator="cpu", **QUIET), Recorder()

    trainer.fit(model, datamodule=module)

    assert len(model.trained) == 2 * len(module.train_dataloader())


def test_a_resume_goes_back_to_its_version_and_refuses_any_other_change(dataset):
    for n in range(3):
        put(f"media/{n}.wav", speech=5)
    old = export(refs(tokenize("media", ["speech"])), "out", TrainingSettings(val_share=0))
    module = AVLMDataModule("out", num_workers=0)
    take(module, 2)
    state, expected = module.state_dict(), take(module, 20)
    put("media/new.wav", speech=5)
    export(refs(tokenize("media", ["speech"])), "out", TrainingSettings(val_share=0))

    module = AVLMDataModule("out", num_workers=0)
    with pytest.warns(UserWarning, match="Resuming on the version"):
        module.load_state_dict(state)
    assert take(module, 20) == expected

    with pytest.raises(InputError, match="num_workers was 0 and is 1; micro_batch_size was 1 and is 2"):
        AVLMDataModule("out", micro_batch_size=2).load_state_dict(state)
    with pytest.raises(InputError, match=r"world_size was 2 and is 1\. To start the data afresh"):
        module.load_state_dict(state | {"made_with": state["made_with"] | {"world_size": 2}})
    shutil.rmtree(old.folder)
    for path in (dataset, "out"):
        with pytest.raises(InputError, match=f"not the data that the state was saved with, which was in {old.folder}"):
            AVLMDataModule(path, num_workers=0).load_state_dict(state)


def test_a_state_that_names_other_classes_is_refused(dataset):
    module = AVLMDataModule(dataset, num_workers=0)
    foreign = torch.tensor(list(pickle.dumps(Path("x"))), dtype=torch.uint8)

    with pytest.raises(InputError, match=r"names pathlib.*no part of a loader's state"):
        module.load_state_dict(module.state_dict() | {"dataloader_state": [foreign]})


def test_a_tiny_dataset_lowers_the_workers_and_has_an_empty_validation():
    put("media/a.wav", speech=5)
    export(refs(tokenize("media", ["speech"])), "out", TrainingSettings(val_share=0))
    module = AVLMDataModule("out", num_workers=4)

    with pytest.warns(UserWarning, match="each rank uses 1 workers, not 4"):
        assert len(take(module, 3)) == 3
    with pytest.warns(UserWarning, match="val split is empty"):
        assert list(module.val_dataloader()) == []
    assert len(fit(module, 2).trained) == 2
    with pytest.raises(InputError, match="no samples in its val split"):
        AVLMDataModule("out", split_part="val").train_dataloader()


def metadataset(**splits):
    Path("mix.yaml").write_text(
        yaml.dump({"__module__": "megatron.energon", "__class__": "MetadatasetV2", "splits": splits})
    )
    return "mix.yaml"


def test_a_metadataset_blends_exports(dataset):
    put("media/a.wav", speech=5)
    export(refs(tokenize("media", ["speech"])), "out", TrainingSettings(val_share=0))
    blend = [{"path": "out", "weight": 9}, {"path": str(dataset), "weight": 1}]
    module = AVLMDataModule(metadataset(train={"blend": blend}), num_workers=0)

    seen = keys(islice(module.train_dataloader(), 200))

    assert 150 < sum(key in stored("out") for key in seen) < 200
    with pytest.warns(UserWarning, match="val split is empty"):
        module.val_dataloader()


def test_a_blend_of_two_checkpoints_ids_is_refused(dataset):
    info = Path(shutil.copytree(dataset, "other"), ".nv-meta/mtk.json")
    info.write_text(info.read_text().replace('"planned"', '"another"'))

    with pytest.raises(InputError, match="blends video ids from different checkpoints"):
        AVLMDataModule(metadataset(train={"blend": [{"path": "other"}, {"path": str(dataset)}]}))


def test_a_blend_is_not_called_empty_because_one_dataset_lacks_the_split(dataset):
    splits = Path(shutil.copytree(dataset, "other"), ".nv-meta/split.yaml")
    splits.write_text(splits.read_text().replace("val:", "dev:"))
    module = AVLMDataModule(metadataset(val={"blend": [{"path": "other"}, {"path": str(dataset)}]}))

    with pytest.raises(InputError, match="blends a dataset whose val split is empty"):
        module.val_dataloader()


def test_an_epochs_length_follows_subsets_and_repetitions(dataset):
    part = {"path": str(dataset), "subset": {"range": [1, 4]}, "repetitions": 2}
    loader = AVLMDataModule(
        metadataset(train={"blend_epochized": [part]}), num_workers=0, repeat=False
    ).train_dataloader()

    assert len(loader) == len(keys(loader)) == 6


def test_jsonl_needs_a_metadataset_and_counts_in_the_datas_identity():
    Path("a.jsonl").write_text('{"text": "one"}\n')
    with pytest.raises(InputError, match="validation would see the training data"):
        AVLMDataModule("a.jsonl")
    before = Prepared(metadataset(train={"path": "a.jsonl"})).digest

    Path("a.jsonl").write_text('{"text": "two"}\n')

    assert Prepared("mix.yaml").digest != before


def test_a_url_that_the_default_encoder_cannot_read_gets_a_message(dataset):
    with pytest.raises(MtkError, match="is a TextSample, which needs a task_encoder of your own"):
        take(AVLMDataModule(f"msc://{DEFAULT_PROFILE_NAME}{dataset}", num_workers=0), 1)


def test_stand_in_ids_are_announced(dataset, caplog):
    AVLMDataModule(dataset)

    assert "stand-in weights" in caplog.text


class PartTypes(energon.TaskEncoder):
    cookers = (energon.Cooker(energon.stateless(lambda sample: sample)),)

    def batch(self, samples):
        return {part: type(data) for part, data in samples[0].items() if not part.startswith("__")}


def test_a_users_encoder_gets_every_part_as_bytes(dataset):
    module = AVLMDataModule(dataset, num_workers=0, validation_task_encoder=PartTypes())

    found = {part for batch in module.val_dataloader() for part in batch.items()}

    assert found == {(part, bytes) for part in ("json", "cosmos.npy", "whispervq.npy", "txt.gz")}
    assert "tokens" in next(iter(module.train_dataloader()))


@pytest.mark.parametrize(
    "arguments",
    [
        {"audio_processor": object()},
        {"decoder_seq_length": 9},
        {"auto_decode": True},
        {"dataset_config": "dataset.yaml"},
        {"part_filter": ["json"]},
        {"image_processor": object()},
        {"multimodal_sample_config": AVLMSampleConfig(video_frame_rate=1)},
        {"seq_length": 9, "task_encoder": PartTypes()},
    ],
)
def test_an_argument_with_no_effect_gets_a_warning(dataset, arguments):
    with pytest.warns(UserWarning, match=f"{next(iter(arguments))} has no effect"):
        AVLMDataModule(dataset, **arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"num_worker": 2}, "num_worker: is no argument"),
        ({"tokenizer": "gpt2"}, "must be a Hugging Face tokenizer, not a str"),
        ({"seq_length": 0}, "must be at least 1"),
        ({"loss_on": "video"}, "must be one of all, text, media"),
        ({"packing_buffer_size": 4, "micro_batch_size": 2}, "needs micro_batch_size=1"),
        ({"global_batch_size": 3, "micro_batch_size": 2}, "is not a multiple"),
    ],
)
def test_bad_arguments_are_refused(dataset, arguments, cause):
    with pytest.raises(InputError, match=cause):
        AVLMDataModule(dataset, **arguments).train_dataloader()


def test_a_folder_that_is_not_a_whole_dataset_is_refused(dataset):
    shutil.copytree(dataset, "copy")
    os.truncate("copy/train-00000.tar", 5120)
    with pytest.raises(InputError, match=r"train-00000\.tar: is missing, or not as it was exported"):
        AVLMDataModule("copy")

    shutil.rmtree("copy/.nv-meta")
    with pytest.raises(InputError, match=r"copy: has no \.nv-meta.*energon prepare"):
        AVLMDataModule("copy")
    with pytest.raises(InputError, match="nowhere: does not exist"):
        AVLMDataModule("nowhere")


@pytest.mark.slow
def test_two_ranks_with_two_workers_share_validation_and_resume(dataset, tmp_path):
    command = [sys.executable, Path(__file__).parents[1] / "support/rank.py", dataset, tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    zero, one = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))

    assert zero["val"]
    assert one["val"]
    assert sorted(zero["val"] + one["val"]) == split_keys(dataset, "val")
    assert not set(zero["straight"]) & set(one["straight"])
    assert zero["length"] == one["length"]
    for rank in (zero, one):
        assert rank["resumed"] == rank["straight"]
