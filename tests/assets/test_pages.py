"""What an asset's page says first."""

import html
import re
import shutil
import tarfile
from pathlib import Path

import dagster as dg
import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

from mtk_assets import read_table
from mtk_assets.assets.metadata import narrow_text
from mtk_assets.config import load_config
from mtk_assets.definitions import build_definitions
from mtk_assets.inspection.version_pages import version_page
from mtk_assets.media.limits import DEFAULT_LIMITS
from mtk_assets.models.whispervq.spec import WHISPERVQ
from mtk_assets.tables.table import Table
from tests.support.checkpoints import write_whispervq
from tests.support.clips import write_wav

TOKENS, CHECKPOINT = "whispervq_tokens", "whispervq_checkpoint"
TABLE = f"out/{TOKENS}"


@pytest.fixture
def run(whispervq_checkpoint):
    write_wav("in/a.wav", seconds=1)
    shutil.copytree(whispervq_checkpoint, "weights")
    speech = {"sources": "in", "checkpoint": "weights", "max_rejected_share": 1}

    def execute(key, **sections):
        config = load_config({"storage": {"root": "out"}, "speech": speech, "training": {"val_share": 0}} | sections)
        job = build_definitions(lambda: config).resolve_implicit_global_asset_job_def()
        return job.execute_in_process(instance=instance, asset_selection=[dg.AssetKey(key)], raise_on_error=False)

    with dg.DagsterInstance.ephemeral() as instance:
        yield execute


@pytest.fixture
def page(run):
    def materialize(key=TOKENS, **sections):
        made = run(key, **sections).asset_materializations_for_node(key)[-1]
        return {name: entry.value for name, entry in made.metadata.items()}

    return materialize


def test_a_table_says_what_changed_in_its_sources(page):
    for seed, name in enumerate("bc", 1):
        write_wav(f"in/{name}.wav", seconds=0.3, seed=seed)
    assert page()["changes"] == "Version 1: 3 rows from 3 sources."

    Path("in/a.wav").rename("in/moved.wav")
    write_wav("in/b.wav", seconds=0.3, seed=3)
    write_wav("in/d.wav", seconds=0.3, seed=4)
    Path("in/c.wav").write_bytes(b"")
    changes = "1 source added, 1 source changed, 1 source renamed, 1 source dropped, 1 new reject."
    assert page()["changes"] == f"Version 2: {changes}"
    for again in (page(), page()):
        assert re.fullmatch(r"No change\. The current version is 2, of [-\d: ]+ UTC\.", again["changes"])
        assert again["last_change"] == f"Version 2: {changes}"


def test_one_reject_in_the_place_of_another_is_a_change(page):
    Path("in/b.wav").touch()
    page()
    Path("in/b.wav").rename("in/c.wav")

    assert page()["changes"] == "Version 2: 1 new reject, 1 reject repaired or removed."


def test_the_preview_goes_on_into_later_parts(page, monkeypatch):
    monkeypatch.setattr("mtk_assets.tables.build.FILE_IDS", 1)
    write_wav("in/b.wav", seconds=0.3, seed=1)

    assert [row.data["source"] for row in page()["preview"].records] == ["a.wav", "b.wav"]


def test_each_version_has_an_inspect_page_for_as_long_as_it_is_kept(page, mtk):
    first = Path(page()["inspect"])
    write_wav("in/b.wav", seconds=0.3, seed=1)
    second = Path(page()["inspect"])
    assert [file.read_text().count("<audio") for file in (first, second)] == [1, 2]
    written = second.stat().st_ino

    mtk("gc", TABLE, "--keep", 1, "--days", 0)

    assert list(second.parent.iterdir()) == [second]
    assert Path(page()["inspect"]).stat().st_ino == written


def test_the_inspect_page_of_a_large_table_reads_only_what_is_new(page, monkeypatch):
    def add_tar(number):
        with tarfile.open(f"in/{number}.tar", "w") as tar:
            tar.add(write_wav("clip.wav", seconds=0.3, seed=number), "clip.wav")

    monkeypatch.setattr("mtk_assets.inspection.version_pages.MOST_SOURCES", 1)
    Path("in/a.wav").unlink()
    for number in range(3):
        add_tar(number)
    page()
    add_tar(3)
    file = Path(page()["inspect"])
    table, manifest = Table(TABLE), Table(TABLE).manifest()
    for partition in manifest.partitions[:3]:
        for name in partition.files:
            Path(TABLE, manifest.folder, name).unlink()
    Path(TABLE, manifest.folder, "rejects.parquet").unlink()
    html = file.read_text()
    file.unlink()

    version_page(table, manifest, WHISPERVQ, DEFAULT_LIMITS, load_config)

    assert "about 1 of the table's 4 sources" in html
    assert re.findall('aria-label="Original: (.*?)"', file.read_text()) == ["3.tar/clip.wav"]


def test_an_inspect_page_that_cannot_be_made_fails_nothing(page, monkeypatch):
    monkeypatch.setattr("mtk_assets.inspection.page.audio_player", lambda *_: 1 / 0)

    assert page()["inspect"] == "Skipped: division by zero. The next run tries again."


def test_the_commands_take_an_assets_key_and_any_place_on_its_page(page, mtk):
    Path("mtk.toml").write_text('[storage]\nroot = "out"\nbase_url = "https://host/mtk"\n')
    Path("in/b.wav").touch()
    old = page()
    write_wav("in/c.wav", seconds=0.3, seed=1)
    linked = page(storage={"root": "out", "base_url": "https://host/mtk"})
    places = ["inspect", "output", "rejects_file", "dagster/uri"]
    versions = {
        1: [*(old[key] for key in places), f"{TOKENS}@1"],
        2: [*(linked[key] for key in places), TOKENS, f"{TABLE}/current/", f"{TABLE}/rejects.parquet"],
    }

    for version, names in versions.items():
        for name in names:
            assert f"version  {version}, of" in mtk("status", name).out, name
    assert mtk("status", "--verify", TOKENS).code == mtk("inspect", old["output"], "--samples", 0).code == 0
    assert "version 1, of" in Path("inspect.html").read_text()
    assert "holds no published table" in mtk("status", f"other/{TOKENS}").err


def test_a_checkpoint_swap_shows_both_digests_and_the_drift(page):
    old, before = page(CHECKPOINT)["weights_digest"], page()
    assert (before["weights_digest"], "drift" in before, page(CHECKPOINT)["changes"]) == (old, False, "No change.")

    write_whispervq(Path("weights"), salt="other")
    swapped, after, again = page(CHECKPOINT), page(), page()

    new = Table(TABLE).manifest().recipe.checkpoint[:16]
    a, b = (np.concatenate(pd.read_parquet(shown["output"]).ids) for shown in (before, after))
    assert (swapped["changes"], swapped["weights_digest"]) == (f"These weights replace {old}.", new)
    assert (after["changes"], after["weights_digest"]) == (f"Version 2: weights {old[:8]} → {new[:8]}.", new)
    assert after["drift"] == f"Of {len(a)} ids in 1 source, {np.mean(a != b):.2%} differ from version 1."
    assert ("drift" in again, again["last_change"]) == (False, f"{after['changes']} {after['drift']}")


def test_rejects_are_counted_by_cause_beside_the_full_list(page):
    for name in "bc":
        Path(f"in/{name}.wav").touch()
    Path("in/d.wav").write_text("not audio")

    shown = page()

    rejects = pd.read_parquet(shown["rejects_file"])
    counted = [(row.data["cause"], row.data["sources"]) for row in shown["rejects_by_cause"].records]
    assert list(rejects.source) == ["b.wav", "c.wav", "d.wav"]
    assert counted == list(rejects.cause.value_counts().items())
    assert [row.data["first"] for row in shown["rejects_by_cause"].records] == ["b.wav", "d.wav"]
    assert list(shown)[:6] == ["changes", "inspect", "output", "weights_digest", "rejects_by_cause", "rejects_file"]
    assert shown["ids"] == len(read_table(TABLE).ids[0])


def test_a_base_url_turns_the_places_into_links(page):
    Path("in/b.wav").touch()

    shown = page(storage={"root": "out", "base_url": "https://host/mtk"})

    version = f"https://host/mtk/{TOKENS}/{Table(TABLE).manifest().folder}"
    assert (shown["output"], shown["rejects_file"]) == (f"{version}/rows", f"{version}/rejects.parquet")
    assert Path(shown["dagster/uri"]).is_dir()


def test_a_verdict_has_short_lines_and_no_markup():
    text = "Failed. " + " ".join(["1. <b>*a*</b> [x](y) _z_ a_b.wav `c` &amp; \\ - # ~~d~~"] * 4)

    markdown = narrow_text(text).value

    lines = html.unescape(MarkdownIt().render(markdown)).removeprefix("<p>").removesuffix("</p>\n").split("<br />\n")
    assert " ".join(lines) == text
    assert max(map(len, lines)) <= 48
    assert "a_b.wav" in markdown


def test_a_dataset_says_how_it_grew(page):
    page("energon_dataset")
    write_wav("in/b.wav", seed=1)

    grown, same = page("energon_dataset"), page("energon_dataset")

    assert grown["changes"] == "It now has 2 samples, from speech version 2. It had 1."
    assert same["changes"] == "No change. It still has 2 samples, from speech version 2."


@pytest.mark.parametrize(
    ("section", "name", "file"),
    [
        ("speech", "whispervq", "model.safetensors"),
        ("speech", "whispervq", "config.json"),
        ("video", "cosmos", "encoder.jit"),
        ("mimi", "mimi", "model.safetensors"),
    ],
)
def test_a_checkpoint_that_is_cut_off_fails_its_own_asset(section, name, file, run, request):
    key, settings = f"{name}_checkpoint", {section: {"sources": "in", "checkpoint": "cut"}}
    cut = shutil.copytree(request.getfixturevalue(key), Path("cut")) / file
    assert run(key, **settings).success

    cut.write_bytes(cut.read_bytes()[:-5])

    assert (
        run(key, **settings).failure_data_for_node(key).user_failure_data.description.startswith(f"{cut.absolute()}: ")
    )
