"""The channel that a table reads by default, and its measured columns."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile

from mtk_assets import InputError, WhisperVQ, export, read_rejects, read_sources, read_table
from mtk_assets.core.retention import Retention
from mtk_assets.core.store import Store
from mtk_assets.media.blocks import MIXED
from mtk_assets.parity.settings import ParitySettings
from mtk_assets.parity.tokens.comparison import open_ids
from mtk_assets.parity.tokens.sweep import sweep_table
from mtk_assets.pipeline import feeder
from mtk_assets.pipeline.reference_ids import in_sampling_order, update_reference_ids
from mtk_assets.sources.corpus import Corpus
from mtk_assets.sources.source import MEASURED
from mtk_assets.tables import measuring
from mtk_assets.tables.gc import collect
from mtk_assets.tables.originals import TableSources
from mtk_assets.tables.shards import cached_shards, read_metadata, read_rows, write_shard
from mtk_assets.tables.table import Table
from tests.support.tokenizers import ids_by_source
from tests.support.weights import GOLDENS

SPEECH, RATE = soundfile.read(GOLDENS / "ordinary/twins/silent_first_channel.wav", dtype="float32")


@pytest.fixture
def tokenize(update, speech):
    """`in` has a mono file, ordinary stereo, and a file with speech on the right alone."""
    shutil.rmtree("in")
    Path("in").mkdir()
    soundfile.write("in/mono.wav", SPEECH, RATE)
    soundfile.write("in/stereo.wav", np.stack([SPEECH, SPEECH / 2], axis=1), RATE)
    soundfile.write("in/right.wav", np.stack([0 * SPEECH, SPEECH], axis=1), RATE)
    Path("in/mono.txt").write_text("Twenty letters here.")
    return lambda out="out", **settings: update(speech(path="reference", **settings), out)


@pytest.fixture
def decoded_again(monkeypatch):
    names, decode = [], measuring.decode
    monkeypatch.setattr(measuring, "decode", lambda *args: names.append(args[1].name) or decode(*args))
    return names


def forget_measurements(table):
    """Leave the cache as mtk 0.2 did."""
    for shard in cached_shards(table.store.sizes("cache")):
        metadata = read_metadata(table.store, shard)
        for outcome in metadata.outcomes:
            outcome.measured = None
        fields = {name: value for name, value in metadata if name not in ("stored", "sha256")}
        write_shard(table.store, shard, read_rows(table.store, shard, metadata), **fields)
    table.store.remove("cache/stamps.json")


def test_by_default_only_a_source_whose_sound_is_elsewhere_is_mixed(tokenize, decoded_again):
    manifest = tokenize().manifest
    tokenize("first", channel=0), tokenize("mixed", channel="mix")

    auto, first, mixed = (ids_by_source(read_table(name)) for name in ("out", "first", "mixed"))
    assert auto == first | {"right.wav": mixed["right.wav"]} != first
    assert Table("out").sources(manifest)["notes"].to_pylist() == [[], [MIXED], []]
    assert (tokenize().counts["reused"], decoded_again) == (3, [])


def test_all_that_reads_a_recording_agrees_with_the_table(tokenize, speech, whispervq_checkpoint, mtk):
    manifest, model = tokenize().manifest, speech(path="reference")
    tokenize("first", channel=0)
    auto, first = (ids_by_source(read_table(name))["right.wav"] for name in ("out", "first"))

    reopened = TableSources(Table("out"), manifest, "audio").source("right.wav")
    assert model.encoder().encode([next(model.items(reopened)).data])[0].ids.tolist() == np.ravel(auto).tolist()
    assert WhisperVQ(whispervq_checkpoint).encode("in/right.wav").tolist() == np.ravel(auto).tolist()

    assert sweep_table(open_ids("out"), model, ParitySettings(), None).equal_share == 1
    against_source = ["--source", "right.wav", "--audio", "in/right.wav", "--checkpoint", whispervq_checkpoint]
    assert json.loads(mtk("parity", "tokens", "out", "out", *against_source).out)["against_source"]["a"]["faults"] == 0

    # These two stand for the original script, which reads channel 0.
    printed = mtk("whispervq", "ids", "--audio", "in/right.wav", "--model-dir", whispervq_checkpoint).out
    sources = in_sampling_order(Corpus("in", "audio", model.settings.read_options), Table("out").store)
    update_reference_ids(Store("reference"), sources, model, 3)
    for line in (printed, Path("reference/ids/right.wav.json").read_text()):
        assert json.loads(line)["ids"] == np.ravel(first).tolist()


def test_the_encode_command_reads_the_channel_that_a_table_would(tokenize, mtk, mimi_checkpoint):
    soundfile.write("mean.wav", SPEECH / 2, RATE, "FLOAT")

    def ids(*args):
        return json.loads(mtk("mimi", "encode", *args, "--checkpoint", mimi_checkpoint).out)["ids"]

    assert ids("in/right.wav") == ids("mean.wav") != ids("in/right.wav", "--channel", 0)


def test_the_upstream_check_is_given_the_channel_of_the_rows(tokenize, speech, update, monkeypatch):
    class Upstream:
        name = "another implementation"

        def verify(self, cases):
            channels.update({source.name: source.channel for source, _ in cases})
            return {}

    channels, model = {}, speech(path="reference")
    monkeypatch.setattr(model, "upstream_check", lambda lock: Upstream())

    update(model)

    assert channels == {"mono.wav": 0, "stereo.wav": 0, "right.wav": "mix"}


def test_cached_sources_with_several_channels_are_looked_at_again(tokenize, decoded_again):
    before = Table("out").digests(tokenize(channel=0).manifest)

    run = tokenize()

    after = Table("out").digests(run.manifest)
    assert [name for name in before if before[name] != after[name]] == ["right.wav"]
    assert (run.counts["encoded"], sorted(decoded_again)) == (1, ["right.wav", "stereo.wav"])


def test_an_older_table_gains_its_measurements_once_with_nothing_encoded(tokenize, decoded_again):
    Path("in/right.wav").unlink()
    tokenize(channel=0)
    expected = read_sources("out")
    forget_measurements(Table("out"))

    assert tokenize().counts["encoded"] == 0

    pd.testing.assert_frame_equal(read_sources("out"), expected)
    list(collect(Table("out"), Retention(keep=1, since=math.inf), set()))
    Path("in/stereo.wav").rename("in/renamed.wav")
    assert (tokenize().counts["encoded"], sorted(decoded_again)) == (0, ["mono.wav", "stereo.wav"])
    assert read_sources("out").rms_db.tolist() == expected.rms_db.tolist()


def test_older_rows_of_floats_at_the_scale_of_integers_are_dropped(tokenize, monkeypatch):
    soundfile.write("in/loud.wav", SPEECH * 32767, RATE, "FLOAT")
    with monkeypatch.context() as patch:  # as a release that did not look at the scale
        patch.setattr("mtk_assets.pipeline.audio.decode", lambda function, *args: function(*args))
        patch.setattr("mtk_assets.media.blocks.require_valid_samples", lambda *args: None)
        assert tokenize(channel=0).counts["rejected"] == 0
    forget_measurements(Table("out"))

    tokenize(channel=0)

    assert "loud.wav" not in set(read_table("out").source)
    assert "divide them by 32768" in read_rejects("out").cause[0]


@pytest.mark.parametrize(("channel", "keeps_rows"), [(0, True), ("auto", False), (1, False)])
def test_after_an_io_error_a_source_keeps_only_the_rows_of_the_same_channel(tokenize, monkeypatch, channel, keeps_rows):
    def failing(*args):
        raise OSError("Input/output error")

    assert tokenize(channel=0).manifest.options == {}  # as in every manifest from when 0 was the default
    forget_measurements(Table("out"))
    with monkeypatch.context() as patch:
        patch.setattr(measuring, "decode", failing)
        patch.setattr(feeder.Feeder, "_whole", failing)
        manifest = tokenize(channel=channel).manifest

    assert (manifest.retry, manifest.with_rows) == (3, 3 * keeps_rows)
    assert tokenize(channel=channel).manifest.retry == 0


def exported(where):
    export("out", "dataset", format="parquet", val_share=0, where=where)
    return sorted(pd.concat(map(pd.read_parquet, Path("dataset").glob("**/*.parquet"))).source)


def test_read_sources_and_a_filter_have_the_measured_columns(tokenize):
    tokenize()

    mono, right, _ = read_sources("out")[list(MEASURED)].to_numpy().tolist()

    seconds, peak, level = len(SPEECH) / RATE, *(20 * np.log10([abs(SPEECH).max(), np.sqrt(np.mean(SPEECH**2))]))
    assert mono == pytest.approx([seconds, peak, level, 0, 20 / seconds], abs=0.01)
    assert right == pytest.approx([seconds, peak - 6.02, level - 6.02, 0, np.nan], abs=0.01, nan_ok=True)
    assert exported(f"rms_db > {level - 3}") == ["mono.wav", "stereo.wav"]


def test_a_column_of_the_corpus_keeps_its_meaning(tokenize):
    Path("in/metadata.csv").write_text("file_name,text,Seconds\nmono.wav,One.,100\nright.wav,Two.,1\n")
    tokenize()

    assert read_sources("out").columns.tolist()[-6:] == ["Seconds", "measured_seconds", *MEASURED[1:]]
    assert exported("seconds > 1.5 AND measured_seconds < 9") == ["mono.wav"]


def test_a_filter_before_decoding_says_where_the_measured_columns_are(tokenize):
    with pytest.raises(InputError, match="give it to the --where of an export"):
        tokenize(where="seconds > 1")


def test_a_filter_on_a_table_with_no_measurements_says_how_to_add_them():
    shutil.copytree(GOLDENS / "table-format-2", "out", symlinks=True)

    with pytest.raises(InputError, match=r"before mtk measured rms_db\. Tokenize its corpus again"):
        exported("rms_db > -60")
