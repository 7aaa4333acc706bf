"""The commands that go over every corpus."""

import uuid
from pathlib import Path

import pytest

from mtk_assets.tables.table import Table
from tests.support.clips import write_wav

NAMES = ["talks", "books"]
GC = ("gc", "--keep", 1, "--days", 0)


def table(name):
    return f"mtk-data/{name}/whispervq_tokens"


@pytest.fixture(autouse=True)
def project(update):
    """Each corpus's table has two versions."""
    Path("mtk.toml").write_text("".join(f'corpus.{name}.speech.sources = "in"\n' for name in [*NAMES, "later"]))
    for number in range(2):
        write_wav(f"in/{number}.wav", seed=10 + number)
        for name in NAMES:
            update(out=table(name))


def versions():
    return [Table(table(name)).versions() for name in NAMES]


def export(mtk, name, out):
    assert mtk("dataset", "export", "--table", f"{table(name)}@1", "--out", out, "--val-share", 0).code == 0


def test_status_describes_and_verifies_each(mtk):
    described, verified = mtk("status"), mtk("status", "--verify")

    assert (described.code, described.out.count("version  2,"), "speech group is off" in described.out) == (0, 2, False)
    assert "not made yet: dagster asset materialize --select later/whispervq_tokens" in described.out
    assert (verified.code, verified.out.count("files are as they were written")) == (0, 2)


def test_status_describes_a_dataset(mtk):
    export(mtk, "talks", dataset := "mtk-data/talks/energon_dataset")

    alone = mtk("status", dataset).out

    facts = ["format   energon", "samples  4 in train, 0 in val", f"tables   {Path(table('talks')).resolve()}@1"]
    assert alone == "\n  ".join([dataset, *facts]) + "\n"
    assert alone in mtk("status").out


@pytest.mark.parametrize("command", [("status",), ("status", "--verify"), GC])
def test_a_damaged_corpus_is_named_and_stops_no_other(command, mtk):
    Path(table("talks"), "manifests/000002.json").write_text("{")

    result = mtk(*command)

    assert (result.code, table("books") in result.out) == (2, True)
    assert f"{table('talks')}/manifests/000002.json" in result.err
    assert result.err.endswith("mtk: corpus talks: failed, for the reasons above.\n")


def test_gc_collects_each_corpuss_versions_and_reports(mtk):
    folders = [Path("mtk-data", name, "token_parity_report/history") for name in ["", *NAMES]]
    folders.append(Path("mtk-data/codec_parity_report/history"))
    for folder in folders:
        folder.mkdir(parents=True)
        for day in "123":
            (folder / f"2020-01-0{day}T000000Z_{uuid.uuid4()}_report.json").write_text(day)

    def days():
        return ["".join(file.read_text() for file in sorted(folder.iterdir())) for folder in folders]

    assert mtk(*GC, "--dry-run").out.count("_report.json") == 8
    assert mtk("gc", folders[1].parent, "--keep", 2).code == 0
    assert (versions(), days()) == ([[1, 2]] * 2, ["123", "23", "123", "123"])

    assert mtk(*GC).code == 0

    assert (versions(), days()) == ([[2]] * 2, ["3"] * 4)


@pytest.mark.slow
@pytest.mark.parametrize("out", ["mtk-data/books/energon_dataset", "mtk-data/energon_dataset"])
def test_gc_spares_the_version_that_a_dataset_was_made_from(out, mtk):
    export(mtk, "books", out)

    assert mtk("gc", table("books"), "--keep", 1, "--days", 0).code == mtk(*GC).code == 0

    assert Table(table("books")).versions() == [1, 2]


@pytest.mark.slow
def test_gc_removes_no_version_while_it_cannot_tell_what_the_top_levels_dataset_needs(mtk):
    export(mtk, "books", "mtk-data/energon_dataset")
    Path("mtk-data/energon_dataset/.nv-meta/mtk.json").write_text("{")

    result = mtk(*GC)

    assert (result.code, "mtk.json: is damaged" in result.err) == (2, True)
    assert versions() == [[1, 2]] * 2


@pytest.mark.slow
def test_a_preview_needs_no_path(mtk):
    from mtk_assets.dataset.blend import write_blend

    export(mtk, "talks", link := Path("mtk-data/talks/energon_dataset"))
    assert f"{link}: 4 train" in mtk("dataset", "preview").out

    Path("mtk.toml").write_text(Path("mtk.toml").read_text() + "corpus.talks.training.weight = 1")
    assert "blended_dataset: does not exist" in mtk("dataset", "preview").err
    write_blend(Path("mtk-data/blended_dataset"), {link: 1})
    assert mtk("dataset", "preview").out.count(" tokens\n") == 3
