"""Dagster's UI in a real browser, and the metadata that it shows."""

import shutil
import subprocess
import sys
from pathlib import Path

import dagster as dg
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from mtk_assets.cli import main
from mtk_assets.config import load_config
from mtk_assets.definitions import build_definitions
from mtk_assets.tables.table import Table
from tests.support.browser import awkward_numbers, browser_page, needs_chromium
from tests.support.checkpoints import write_whispervq
from tests.support.clips import write_wav
from tests.support.servers import WORKSPACE, dagster_ui, wait_for

RECORDS = {dg.DagsterEventType.ASSET_MATERIALIZATION, dg.DagsterEventType.ASSET_CHECK_EVALUATION}
RIGHT_EDGE_OF_TEXT = """element => {
    const range = document.createRange();
    range.selectNodeContents(element);
    return range.getBoundingClientRect().right;
}"""
SECONDS_PLAYED = """audio => new Promise((resolve, reject) => {
    audio.ontimeupdate = () => audio.currentTime > 0.2 && resolve(audio.played.end(0));
    audio.onerror = reject;
    audio.play().catch(reject);
})"""
pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)


@pytest.mark.parametrize("settings", [None, '[speech]\nsources = "talks"\n'])
def test_the_definitions_validate_with_every_group_and_with_speech_alone(settings):
    if settings:
        Path("mtk.toml").write_text(settings)

    dagster = Path(sys.executable).with_name("dagster")
    result = subprocess.run([dagster, "definitions", "validate", "-w", WORKSPACE], capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert "All code locations passed validation" in result.stdout + result.stderr


def test_a_mistake_in_the_settings_is_a_message_with_no_traceback():
    Path("mtk.toml").write_text('[speech]\nsorces = "talks"\n')
    command = [sys.executable, "-m", "dagster", "asset", "materialize", "-m", "mtk_assets.definitions", "--select", "*"]

    result = subprocess.run(command, capture_output=True, text=True)

    assert result.returncode == 1
    assert "mtk.toml: speech.sorces is not a setting. Did you mean speech.sources?" in result.stderr
    assert 'File "' not in result.stderr


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The folder in which `mtk demo` has run, with `home` there as its DAGSTER_HOME."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("demo"))
        patch.setenv("DAGSTER_HOME", "home")
        assert main(["demo"]) == 0
    return folder


def test_the_documented_metadata_keeps_its_keys_and_types(demo):
    with dg.DagsterInstance.from_config(str(demo / "home")) as instance:
        run = instance.get_runs(ascending=True)[0]
        events = [entry.get_dagster_event() for entry in instance.all_logs(run.run_id, of_type=RECORDS)]
    found = set()
    for event in events:
        record = event.materialization if event.is_step_materialization else event.asset_check_evaluation_data
        owner = record.asset_key.to_user_string() + ("" if event.is_step_materialization else f":{record.check_name}")
        for key, value in record.metadata.items():
            found.add(f"{owner} {key} {type(value).__name__.removesuffix('MetadataValue')}")

    assert set(Path(__file__).with_name("public_metadata.txt").read_text().splitlines()) - found == set()


def value_of(page, key):
    """The cell beside a key of the metadata, on the Events tab."""
    return page.locator(f"xpath=//tr[td[1][.='{key}']]/td[2]")


@needs_chromium
def test_the_ui_shows_the_demo_and_launches_a_run(demo, monkeypatch):
    monkeypatch.chdir(demo)

    with dagster_ui("dagster", "dev") as url, browser_page(1280, 1400, base_url=url) as page:
        page.goto("/asset-groups")
        for group in ("video", "speech", "mimi", "parity", "training", "engine"):
            expect(page.get_by_text(group, exact=True).first).to_be_visible()

        page.goto("/assets/cosmos_tokens?view=events")
        expect(value_of(page, "weights_digest")).to_contain_text("(stand-in)")
        value_of(page, "reconstruction").get_by_text("Show Markdown").click()
        expect(page.get_by_alt_text("A chunk above the decode of its ids")).to_have_js_property("naturalWidth", 960)

        for report in ("codec_parity_report", "token_parity_report"):
            page.goto(f"/assets/{report}?view=events")
            expect(value_of(page, "verdict")).to_contain_text("Passed, on stand-in weights.")
            expect(value_of(page, "verdict").locator("p")).to_have_count(1)
            assert value_of(page, "verdict").locator("p").evaluate(RIGHT_EDGE_OF_TEXT) < 1256
            assert Path(value_of(page, "page").inner_text()).parent.name == "history"
            assert awkward_numbers(page.inner_text("body")) == []
            value_of(page, "plot").get_by_text("Show Markdown").click()
            expect(page.get_by_alt_text("The report's plot")).to_have_js_property("naturalWidth", 900)

        page.goto("/assets/mimi_tokens?view=events")
        page.goto(Path(value_of(page, "inspect").inner_text()).as_uri())
        for label in ("Original: ", "Decoded "):
            assert page.get_by_label(label).first.evaluate(SECONDS_PLAYED) > 0.2

        page.goto("/automation")
        for name in ("on_change", "refresh", "parity_sweep", "confirm_bs_opt"):
            expect(page.get_by_text(name, exact=True).first).to_be_visible()
        page.get_by_text("on_change", exact=True).first.click()
        expect(page.get_by_text("it runs every asset").first).to_be_visible()

        page.goto("/assets/audio_sources")
        page.get_by_role("button", name="Materialize").first.click()
        with dg.DagsterInstance.from_config("home") as instance:
            (run,) = wait_for(lambda: [run for run in instance.get_runs(ascending=True)[1:] if run.is_finished])
        assert (run.is_success, run.asset_selection) == (True, {dg.AssetKey("audio_sources")})


@needs_chromium
def test_a_tables_first_screen_has_the_figures_of_the_disk(whispervq_checkpoint):
    shutil.copytree(whispervq_checkpoint, "weights")
    for seed, seconds in enumerate([1, 2, 31]):
        write_wav(f"in/a-speaker/a-recording-with-a-long-name-{seed}.wav", seconds=seconds, seed=seed)
    for name, content in [("a", ""), ("b", ""), ("c", "not audio")]:
        Path(f"in/{name}.wav").write_text(content)
    Path("mtk.toml").write_text('[speech]\nsources = "in"\ncheckpoint = "weights"\nmax_rejected_share = 1\n')
    Path("home").mkdir()
    job = build_definitions(load_config).resolve_implicit_global_asset_job_def()
    with dg.DagsterInstance.from_config("home") as instance:
        job.execute_in_process(instance=instance, asset_selection=[dg.AssetKey("whispervq_tokens")])
        write_whispervq(Path("weights"), salt="other")
        job.execute_in_process(instance=instance, asset_selection=[dg.AssetKey("whispervq_tokens")])
    folder = Path("mtk-data/whispervq_tokens")
    first, second = (Table(str(folder)).manifest(version) for version in (1, 2))
    rows, rejects = pd.read_parquet(folder / "current"), pd.read_parquet(folder / "rejects.parquet")
    ids, earlier = np.concatenate(rows.ids), np.concatenate(pd.read_parquet(folder / first.folder / "rows").ids)
    expected = {
        "changes": f"Version 2: weights {first.recipe.checkpoint[:8]} → {second.recipe.checkpoint[:8]}.",
        "output": str((folder / "current").resolve()),
        "weights_digest": second.recipe.checkpoint[:16],
        "drift": f"Of {len(ids)} ids in 3 sources, {np.mean(ids != earlier):.2%} differ from version 1.",
        "rejects_file": str((folder / "rejects.parquet").resolve()),
        "dagster/row_count": str(len(rows)),
        "ids": str(len(ids)),
        "encoded": str(rows.source.nunique()),
    }

    with dagster_ui("dagster-webserver") as url, browser_page(1280, 1100, base_url=url) as page:
        page.goto("/assets/whispervq_tokens?view=events")

        for key, value in expected.items():
            expect(value_of(page, key)).to_have_text(value)
            expect(value_of(page, key)).to_be_in_viewport(ratio=1)
        causes = value_of(page, "rejects_by_cause").locator("td").all_inner_texts()
        assert causes == ["2", "a.wav", rejects.cause[0], "1", "c.wav", rejects.cause[2]]
        assert value_of(page, "rejected").inner_text() == str(len(rejects))
        assert float(value_of(page, "codebook_share").inner_text()) == pytest.approx(len(set(ids)) / 32768, rel=1e-3)
        preview = value_of(page, "preview").bounding_box()
        assert (preview["height"] < 250, preview["x"] + preview["width"] <= 1280) == (True, True)
        assert awkward_numbers(page.inner_text("body")) == []
