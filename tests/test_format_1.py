"""What the first release stored still opens, whole. The expected values come from the files, read without mtk."""

import gzip
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from mtk_assets import read_rejects, read_table
from mtk_assets.dataset import AVLMDataModule
from mtk_assets.dataset.preview import samples
from tests.support.clips import write_wav
from tests.support.corpora import stored
from tests.support.weights import GOLDENS


@pytest.fixture(autouse=True)
def _a_copy():
    shutil.copytree(GOLDENS / "format-1", ".", symlinks=True, dirs_exist_ok=True)


@pytest.mark.parametrize(("table", "version", "ids"), [("video", 1, 800), ("speech", 1, 56), ("speech", 2, 69)])
def test_each_version_of_a_table_opens(table, version, ids, mtk):
    (folder,) = Path(table, "versions").glob(f"{version:06d}-*")
    expected = pd.read_parquet(folder / "rows").sort_values(["source", "index"], ignore_index=True)

    rows = read_table(table, version)

    pd.testing.assert_frame_equal(rows[expected.columns], expected)
    assert rows.ids.map(len).sum() == ids
    assert read_rejects(table, version).source.tolist() == ["broken.mp4"]
    assert mtk("status", "--verify", table).code == 0


def test_a_run_adds_a_version_to_an_old_table(mtk, whispervq_checkpoint):
    old = read_table("speech")
    write_wav("in/new.wav")

    found = mtk("whispervq", "tokenize", "in", "--out", "speech", "--checkpoint", whispervq_checkpoint)

    assert json.loads(found.out)["version"] == 3
    pd.testing.assert_frame_equal(read_table("speech", 2), old)


def test_an_old_table_is_reused_with_nothing_encoded(update, speech):
    old, model = read_table("reusable/table"), speech()
    model.load = None

    run = update(model, root="reusable/recordings", out="reusable/table")

    assert (run.counts["encoded"], run.counts["reused"]) == (0, 2)
    pd.testing.assert_frame_equal(read_table("reusable/table"), old)


def test_the_dataset_loads_and_old_tables_export_the_same_ids(mtk):
    def texts(dataset):
        module = AVLMDataModule(dataset, num_workers=0, pin_memory=False)
        return sorted(module.vocabulary.decode(tokens.tolist()) for _, tokens in samples(module, "train"))

    expected = sorted(gzip.decompress(parts["txt.gz"]).decode() for parts in stored("dataset").values())

    assert [text.removesuffix("<end>") for text in texts("dataset")] == expected
    assert len(expected) == 4
    assert mtk("dataset", "export", *"--table video --table speech --out new --val-share 0 --no-text".split()).code == 0
    assert texts("new") == sorted(text[text.index("<") :] for text in texts("dataset"))
