import time
import uuid
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets.core.retention import Retention, collect_reports, keep_report
from mtk_assets.core.store import Store


@given(times=st.lists(st.integers(0, 9), max_size=8), keep=st.integers(0, 9), since=st.integers(0, 10))
def test_a_thing_stays_if_it_is_among_the_last_or_was_used_lately(times, keep, since):
    expired = Retention(keep, since).expired(dict(enumerate(times)))

    for place, used in enumerate(times):
        assert (place not in expired) == (len(times) - place <= keep or used >= since)


@pytest.mark.parametrize("root", ["", "memory://"])
def test_a_kept_report_outlasts_the_next(root, tmp_path):
    store, run = Store(f"{root}{tmp_path}"), str(uuid.uuid4())
    store.write("report.html", b"failed")

    (kept,) = keep_report(store, ["report.html"], run)
    store.write("report.html", b"passed")

    (name,) = store.names("history")
    assert (kept, store.read(f"history/{name}")) == (store.where(f"history/{name}"), b"failed")
    assert name.endswith(f"_{run}_report.html")
    assert list(collect_reports(store.location, Retention(1, time.time() + 1))) == []


@pytest.mark.parametrize(("keep", "older_than", "left"), [(1, 2e9, "4"), (3, 2e9, "234"), (1, 86400 * 1.5, "34")])
def test_gc_leaves_the_last_reports_the_recent_ones_and_other_peoples_files(keep, older_than, left):
    store = Store("asset")
    for day in "1234":
        run = f"history/1970-01-0{day}T000000Z_{uuid.uuid4()}"
        for name in ("report.html", "report.json", "report.html.notes"):
            store.write(f"{run}_{name}", day.encode())

    planned = list(collect_reports("asset", Retention(keep, older_than), dry_run=True))
    assert list(collect_reports("asset", Retention(keep, older_than))) == planned

    def days(suffix):
        return "".join(file.read_text() for file in sorted(Path("asset/history").glob(f"*.{suffix}")))

    assert (days("html"), days("json"), days("notes")) == (left, left, "1234")
