"""The demo, as `make run` and `make ui` give it, in a real browser."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

import dagster as dg
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import WORKSPACE, dagster_process, wait_for

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.slow


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("settings", [None, '[speech]\nsources = "talks"\n'])
def test_the_definitions_validate_with_every_group_and_with_speech_alone(settings):
    if settings:
        Path("mtk.toml").write_text(settings)

    dagster = Path(sys.executable).with_name("dagster")
    result = subprocess.run([dagster, "definitions", "validate", "-w", WORKSPACE], capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert "All code locations passed validation" in result.stdout + result.stderr


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
def test_the_ui_shows_the_demo_and_launches_a_run(mtk, monkeypatch):
    monkeypatch.setenv("DAGSTER_HOME", "home")
    assert mtk("demo").code == 0
    port = free_port()
    expect.set_options(timeout=60_000)

    with dagster_process("dagster", "dev", "--host", "127.0.0.1", "--port", str(port)), sync_playwright() as playwright:
        wait_for(lambda: is_listening(port))
        local_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[local_only])
        page = browser.new_page(base_url=f"http://127.0.0.1:{port}", viewport={"width": 1800, "height": 1400})

        page.goto("/asset-groups")
        for group in ("video", "speech", "mimi", "parity", "training", "engine"):
            expect(page.get_by_text(group, exact=True).first).to_be_visible()

        page.goto("/assets/cosmos_tokens")
        for text in ("codebook_share", "psnr_db", "stand-in ("):
            expect(page.get_by_text(text).first).to_be_visible()
        page.get_by_role("row").filter(has_text="reconstruction").get_by_text("Show Markdown").click()
        expect(page.get_by_alt_text("A chunk above the decode of its ids")).to_have_js_property("naturalWidth", 960)

        page.goto("/automation")
        for name in ("on_change", "refresh", "parity_sweep", "confirm_bs_opt"):
            expect(page.get_by_text(name, exact=True).first).to_be_visible()

        page.goto("/assets/audio_sources")
        page.get_by_role("button", name="Materialize").first.click()
        with dg.DagsterInstance.from_config("home") as instance:
            (run,) = wait_for(lambda: [run for run in instance.get_runs(ascending=True)[1:] if run.is_finished])
        assert (run.is_success, run.asset_selection) == (True, {dg.AssetKey("audio_sources")})
        browser.close()
