import base64
import io
import json
import uuid
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.core.store import Store
from mtk_assets.parity.reports import MAX_STEPS, Chart, Report, templates
from mtk_assets.parity.settings import ParitySettings
from mtk_assets.parity.tokens.comparison import open_ids
from mtk_assets.parity.tokens.sweep import SweepReport, sweep_table
from tests.support.browser import awkward_numbers, browser_page, needs_chromium, overflow
from tests.support.codec import CODEC_GOLDENS
from tests.support.rounding import Rounding, draw_ids, make_table


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(file).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append({"tag": tag, **dict(attributes)})

    def handle_data(self, data):
        self.text += data

    def having(self, key, value):
        return [tag for tag in self.tags if tag.get(key) == value]


@pytest.fixture
def codec_page(mtk, model, captures):
    folder = captures(1, 2, 3, 5, 8)
    (folder / "client_2.json").write_text(json.dumps({"chunks": [{"frames": n} for n in (6, 6, 6, 2)]}))
    mtk("parity", "codec", "--dir", folder, "--model", model)
    return folder / "codec_parity.html"


def test_the_page_marks_seams_and_holds_the_audio_of_the_worst_streams(codec_page):
    page = Page(codec_page)
    assert "it loses 1920 samples (80.0 ms) at frame 9" in page.text
    assert (len(page.having("role", "img")), [tag["tag"] for tag in page.having("class", "seam")].count("path")) == (
        4,
        3,
    )
    assert all(tag.get("src", tag.get("href", "#")).startswith(("data:", "#")) for tag in page.tags)
    players = {tag["aria-label"]: tag["src"] for tag in page.having("tag", "audio")}
    assert set(players) == {f"{side} audio of stream {i}" for side in ("exact", "client", "server") for i in (5, 2, 8)}
    played = io.BytesIO(base64.b64decode(players["client audio of stream 5"].partition(",")[2]))
    np.testing.assert_array_equal(soundfile.read(played)[0], soundfile.read(codec_page.with_name("client_5.wav"))[0])


def test_a_files_name_stays_text(mtk):
    name = '<img src="x">{{ 7 }}&amp;.wav'
    make_table("a", {name: draw_ids(50)})
    mtk("parity", "tokens", "a", make_table("b", {name: draw_ids(50, 1)}), "--out", ".")
    page = Page("token_comparison.html")
    assert name in page.text
    assert not page.having("tag", "img")


@given(count=st.integers(1, 22_500), where=st.floats(0, 1, exclude_max=True))
def test_one_bad_frame_shows_in_a_chart_of_any_length(count, where):
    chart, values = Chart(count, 0, 1), np.zeros(count)
    values[int(where * count)] = 1
    path = chart.path(values, width=1)
    assert f"V{chart.y(1)}H" in path
    assert path.count("V") <= MAX_STEPS
    assert path.endswith(f"H{chart.x(count)}")


def test_a_figure_that_rounds_to_zero_has_no_sign():
    page = templates().from_string("{% for n in values %}{{ n|figure(form) }} {% endfor %}")

    assert page.render(values=[-0.04, -0.0, -0.06, None], form=".1f") == "0.0 0.0 -0.1 \N{EN DASH} "


@pytest.fixture
def every_page(codec_page, mtk, model):
    """Each kind of report, on long names and on counts of one."""
    name, codes = "long" * 30 + ".wav", np.load(CODEC_GOLDENS / "narrow/golden.npz")["long_codes"]
    np.save("client_0.codes.npy", codes[:12])
    mtk("parity", "chunking", "--dir", ".", "--model", model, "--chunks", 1, 4, "--contexts", 0, 1, 72)
    noise = np.random.default_rng(0).normal(0, 0.1, 24000)
    soundfile.write("right.wav", noise, 24000, "FLOAT")
    soundfile.write(name, np.append([0, 0], -0.9999 * noise), 24000, "FLOAT")
    mtk("parity", "audio", "right.wav", name, "--delay", 1, "--out", ".")

    values = draw_ids(300).astype(float)
    values[7] += 0.4
    make_table("table", {name: values})
    make_table("table", {}, Rounding(offset=0.2, version=2))
    mtk("parity", "tokens", "table@1", "table", "--out", ".")
    sweep = sweep_table(open_ids("table"), Rounding(version=2), ParitySettings(sample_rows=1), None)
    SweepReport(passed=False, stand_in=True, sweeps={"rounding_tokens": sweep}).write(Store("."), str(uuid.uuid4()))

    pages = [codec_page, *Path.cwd().glob("*.html")]
    assert {page.stem for page in pages} == {kind.stem for kind in Report.__subclasses__()}
    return pages


def test_no_page_prints_a_number_awkwardly(every_page):
    texts = {page.stem: Page(page).text for page in every_page}

    assert "in 1 item." in texts["token_comparison"]
    assert {name: awkward_numbers(text) for name, text in texts.items()} == {name: [] for name in texts}


@pytest.mark.slow
@needs_chromium
def test_every_page_fits_a_phone_with_its_charts_and_players(every_page):
    with browser_page(390) as page:
        for file in reversed(every_page):
            page.goto(file.as_uri())
            widths = page.locator("path.line").evaluate_all("all => all.map(p => p.getBoundingClientRect().width)")
            assert (file.stem, overflow(page)) == (file.stem, 0)
            assert 240 < min(widths) <= max(widths) < 390
        durations = page.locator("audio").evaluate_all("all => all.map(audio => audio.duration)")
    assert durations == pytest.approx([1.12, 1.04, 1.12, 1.6, 1.6, 1.6, 0.8, 0.8, 0.8])
