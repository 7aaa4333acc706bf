"""A table in format 3 opens, whole, with its corpus gone. With the corpus, its rows are reused, and so are 0.2's."""

import shutil

import pandas as pd
import pytest

from mtk_assets import export, read_rejects, read_sources, read_table
from tests.support.layouts import UTTERANCES
from tests.support.tokenizers import counts
from tests.support.weights import GOLDENS

MEASURED = ["seconds", "peak_db", "rms_db", "clipped_share", "chars_per_second"]


def test_the_table_opens_and_exports_with_its_texts_and_measurements(mtk):
    shutil.copytree(GOLDENS / "table-format-3", "table", symlinks=True)
    expected = pd.read_parquet("table/current").sort_values(["source", "index"], ignore_index=True)
    listed = pd.read_parquet("table/versions/000001-42167c60/sources.parquet").set_index("source")

    pd.testing.assert_frame_equal(read_table("table"), expected)

    sources = read_sources("table").set_index("source")
    assert sources[["text", "speaker"]].values.tolist() == [[u.text, u.speaker] for u in UTTERANCES * 2]
    assert sources.seconds.tolist() == pytest.approx([0.3, 0.5, 0.4] * 2, abs=1e-3)
    pd.testing.assert_frame_equal(sources[MEASURED], listed.loc[sources.index, MEASURED])
    assert read_rejects("table")[["source", "retry"]].values.tolist() == [["broken.wav", False]]
    assert mtk("status", "--verify", "table").code == 0
    assert export("table", "dataset", format="parquet", val_share=0)["with_text"] == 6


@pytest.mark.parametrize("name", ["table-format-2-cached", "table-format-3"])
def test_the_cached_rows_are_reused_with_nothing_encoded(name, update, speech):
    shutil.copytree(GOLDENS / name, "out", symlinks=True)
    shutil.copytree(GOLDENS / "corpora/webdataset", "corpus")
    for file in ("cuts.jsonl.gz", "long.flac"):
        shutil.copy(GOLDENS / "corpora" / file, "corpus")
    old, model = read_table("out"), speech()
    model.load = None

    run = update(model, root="corpus/{cuts.jsonl.gz,*.tar}")

    assert run.counts == counts(reused=6)
    pd.testing.assert_frame_equal(read_table("out"), old)
    assert read_sources("out").text.tolist() == [u.text for u in UTTERANCES * 2]
