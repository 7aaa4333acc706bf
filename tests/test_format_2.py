"""A table in format 2 opens, whole, with its corpus gone."""

import shutil

import pandas as pd

from mtk_assets import export, read_sources, read_table
from tests.support.layouts import UTTERANCES
from tests.support.weights import GOLDENS


def test_the_table_opens_and_exports_with_its_texts(mtk):
    shutil.copytree(GOLDENS / "table-format-2", "table", symlinks=True)
    expected = pd.read_parquet("table/current").sort_values(["source", "index"], ignore_index=True)

    pd.testing.assert_frame_equal(read_table("table"), expected)

    sources = read_sources("table")
    assert sources.source[[1, 3]].tolist() == ["long.flac#t=0.52,1.02&channel=1", "shard-000000.tar/19-198-0000.flac"]
    assert sources[["text", "speaker"]].values.tolist() == [[u.text, u.speaker] for u in UTTERANCES + UTTERANCES[:2]]
    assert mtk("status", "--verify", "table").code == 0
    assert export("table", "dataset", format="parquet", val_share=0)["with_text"] == 5
