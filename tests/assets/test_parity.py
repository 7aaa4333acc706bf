import json
import shutil
from pathlib import Path

import dagster as dg
import pytest

from mtk_assets.assets.codec import codec_assets
from mtk_assets.assets.sweep import sweep_assets
from mtk_assets.assets.tokens import TokenTable
from mtk_assets.config import load_config
from mtk_assets.definitions import build_definitions
from mtk_assets.demo import DEMO
from mtk_assets.models.qwen3.codec import Codec
from mtk_assets.parity.settings import ParitySettings
from mtk_assets.pipeline.spec import TokenizerSettings
from mtk_assets.samples import SAMPLES
from mtk_resources import Gpu, Hub, Storage
from tests.support.rounding import ROUNDING, Rounding, draw_ids, make_table


def materialize(assets, key):
    """Run one asset alone. Gives its metadata, its data version, and whether its checks passed."""
    resources = {"storage": Storage(root="data"), "gpu": Gpu(device="cpu", precision="fp32"), "hub": Hub(offline=True)}
    result = dg.materialize(assets, selection=[key], resources=resources)
    made = result.asset_materializations_for_node(key)[-1]
    metadata = {name: entry.value for name, entry in made.metadata.items()}
    return metadata, made.tags["dagster/data_version"], [c.passed for c in result.get_asset_check_evaluations()]


def parity_keys(**sections):
    graph = build_definitions(lambda: load_config(sections)).resolve_asset_graph()
    assert not graph.external_asset_keys
    return {key.to_user_string() for key in graph.asset_keys_for_group("parity")}


def test_only_what_is_configured_is_defined():
    assert parity_keys() == set()
    assert parity_keys(speech={"sources": "."}) == {"token_parity_report"}
    assert parity_keys(parity={"captures": "."}) == {"codec_checkpoint", "codec_captures", "codec_parity_report"}


def test_the_codec_report_decodes_only_what_changed(codec_checkpoint, captures, monkeypatch):
    decoded, decode = [], Codec.decode
    monkeypatch.setattr(Codec, "decode", lambda self, codes: decoded.append(len(codes)) or decode(self, codes))
    assets = codec_assets(ParitySettings(captures=captures(0, 3, 5, 7, 8), checkpoint=codec_checkpoint))

    metadata, version, checks = materialize(assets, "codec_parity_report")
    assert (checks, metadata["failed_streams"], len(decoded)) == ([False], 4, 5)
    assert metadata["client/min_snr_db"] == pytest.approx(1.92, abs=0.01)
    assert metadata["verdict"].startswith("Failed. 4 of 5 streams failed")
    again, *rest = materialize(assets, "codec_parity_report")
    assert ({name for name in metadata if metadata[name] != again[name]}, rest) == ({"page", "data"}, [version, checks])
    assert len(decoded) == 5

    listed = materialize(assets, "codec_captures")[1]
    shutil.copy("captures/full_8.wav", "captures/client_8.wav")
    metadata, new_version, _ = materialize(assets, "codec_parity_report")
    assert (metadata["failed_streams"], decoded.count(8)) == (3, 1)  # stream 0 has 8 frames, and no player
    assert new_version != version
    assert materialize(assets, "codec_captures")[1] != listed


def test_a_folder_with_no_captures_fails_the_step(codec_checkpoint):
    with pytest.raises(dg.Failure, match="holds no captures"):
        materialize(codec_assets(ParitySettings(captures=Path(), checkpoint=codec_checkpoint)), "codec_parity_report")


def test_the_sweep_moves_on_with_each_run_and_its_check_fails_on_a_fault():
    values = draw_ids(400).astype(float)
    values[350] += 0.4
    make_table("data/rounding_tokens", {"one.wav": values}, Rounding(offset=0.2))
    own = TokenizerSettings(sources="data/rounding_tokens-sources", checkpoint="none")
    tokens = TokenTable(ROUNDING, own)
    assets = sweep_assets(ParitySettings(sample_rows=2), [tokens])

    metadata, _, checks = materialize(assets, "token_parity_report")
    assert (checks, metadata["rounding_tokens/equal_share"], metadata["rounding_tokens/coverage"]) == ([True], 1, 0.5)
    metadata, _, checks = materialize(assets, "token_parity_report")
    assert (checks, metadata["rounding_tokens/equal_share"], metadata["rounding_tokens/faults"]) == ([False], 0.995, 1)
    assert metadata["verdict"].startswith("Failed")

    shutil.rmtree("data/rounding_tokens/cache")
    assert materialize(assets, "token_parity_report")[2] == [False]  # it repairs nothing
    make_table("data/rounding_tokens", {})
    repaired, _, checks = materialize(assets, "token_parity_report")
    assert (checks, repaired["verdict"][:6], repaired["plot"] == metadata["plot"]) == ([True], "Passed", False)
    assert "one.wav, row 3" in Path(metadata["page"]).read_text()  # the failure outlasts the repair
    assert [json.loads(Path(run["data"]).read_text())["passed"] for run in (metadata, repaired)] == [False, True]

    shutil.rmtree("data/rounding_tokens-sources")
    gone, _, checks = materialize(assets, "token_parity_report")
    assert (checks, gone["rounding_tokens/unchecked"], "rounding_tokens/equal_share" in gone) == (
        [False],
        1,
        False,
    )
    assert "one.wav: is gone" in Path(gone["page"]).read_text()


@pytest.mark.slow
def test_the_demos_captures_pass_and_its_faulty_ones_are_diagnosed(mtk):
    assets = codec_assets(load_config(DEMO).parity)
    folder = Path(materialize(assets, "codec_captures")[0]["folder"])
    metadata, _, checks = materialize(assets, "codec_parity_report")
    assert checks == [True]
    assert metadata["weights"].startswith("stand-in")
    assert "stand-in weights" in Path(metadata["page"]).read_text()

    result = mtk("parity", "codec", "--dir", folder.with_name("faulty"), "--model", "stand-in", "--out", "out")
    rows = [json.loads(line) for line in result.out.splitlines()]
    faults = [(row["exact_vs_client_chunked"]["fault"], row["full_server_vs_exact"]["fault"]) for row in rows]
    assert faults == [("seams", "ok"), ("ok", "dropped"), ("ok", "ok")]
    assert all(row["stand_in"] for row in rows)
    assert "Pass --chunk 25 --context 25 to accept that." in result.err


@pytest.mark.slow
def test_both_tokenizers_are_swept_with_nothing_materialized_and_show_their_drift():
    Path("media").mkdir()
    shutil.copy(SAMPLES / "video/city_portrait_226x402_2997fps.mp4", "media")
    shutil.copy(SAMPLES / "speech/austen-0880.wav", "media")
    own = {"sources": "media", "checkpoint": "stand-in"}
    figures = {}
    for precision in ("fp32", "fp16"):
        gpu = {"device": "cpu", "precision": precision}
        config = load_config({"video": own, "speech": own, "gpu": gpu, "parity": {"sample_rows": 3}})
        job = build_definitions(lambda config=config: config).resolve_implicit_global_asset_job_def()
        keys = ["token_parity_report", *(["cosmos_tokens", "whispervq_tokens"] if figures else [])]
        result = job.execute_in_process(asset_selection=list(map(dg.AssetKey, keys)))
        assert [check.passed for check in result.get_asset_check_evaluations()] == [True] * 5
        figures[precision] = result.asset_materializations_for_node("token_parity_report")[-1].metadata
    for table in ("cosmos_tokens", "whispervq_tokens"):
        assert figures["fp32"][f"{table}/equal_share"].value > 0.995
        assert f"{table}/drift_equal_share" not in figures["fp32"]
        assert figures["fp16"][f"{table}/drift_equal_share"].value > 0.9
    assert figures["fp16"]["cosmos_tokens/unequal"].value > 0
