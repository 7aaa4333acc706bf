"""Whatever happens in whatever order, no foreign file is lost and every published id is the reference's.

`make soak` takes 1,000 steps.
"""

import errno
import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from hashlib import sha256
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from mtk_assets.cli import main
from mtk_assets.core import digests
from mtk_assets.core.store import Store
from mtk_assets.dataset.export import TableRef, export
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.errors import CheckFailed, Mismatch, MtkError
from mtk_assets.models.whispervq.spec import WHISPERVQ
from mtk_assets.pipeline import verifier
from mtk_assets.sources.partitions import Share
from mtk_assets.tables import cache, heartbeat
from mtk_assets.tables.table import Table
from mtk_assets.tables.update import fill_share, update_table
from tests.support.corpora import stored_windows
from tests.support.layouts import tar
from tests.support.rounding import Rounding, write_values, wrong_above
from tests.support.tokenizers import before_reading, fail, producer_of

STEPS, STEPS_EACH = int(os.environ.get("SOAK_STEPS", "75")), 25
FOREIGN = [
    *("table/running/a.wav", "table/versions/v1/a.txt", "table/cache/x/a.parquet", "table/cache/x/a.json"),
    *("table/manifests/1.json", "table/notes.txt", "dataset.versions/notes.txt", "dataset.versions/v1/a.tar"),
]
ODD = 900  # the planted fault shows in a row that has a value this high

names = st.sampled_from([f"{letter}.wav" for letter in "abcdef"])
paths = st.sampled_from(["fast", "reference"])


class Killed(BaseException):
    pass


class Speech(Rounding):
    """A checkpoint is a number, which is added to every id. It has a real tokenizer's name, so it can be exported."""

    def __init__(self, weights, **options):
        super().__init__(offset=weights, **options)
        self.spec, self.checkpoint = WHISPERVQ, replace(self.checkpoint, digest=str(weights))

    @property
    def preprocessing(self):
        return {"sample_rate": 50, "samples_per_id": 1}


@contextmanager
def failing(after, killed, reads=False):
    """After that many changes to a store, one fails. After a kill all later ones fail too, so nothing cleans up.

    With `reads`, it is a store's reads and listings that count. Yields the faults, as they are injected.
    """
    calls, faults = count(), []

    def guarded(method, counts=lambda *_: True):
        def call(*args, **options):
            if counts(*args) and ((number := next(calls)) == after or (killed and number > after)):
                faults.append(Killed() if killed else OSError(errno.EIO, "Input/output error"))
                raise faults[-1]
            return method(*args, **options)

        return call

    with ExitStack() as stack:
        for name in ("read", "names") if reads else ("write", "create", "copy", "point", "remove"):
            stack.enter_context(mock.patch.object(Store, name, guarded(getattr(Store, name))))
        if reads:  # below the store, where a library could hide the error
            stack.enter_context(mock.patch("os.scandir", guarded(os.scandir, lambda path: "/table/" in str(path))))
        try:
            yield faults
        except (Killed, OSError, MtkError):
            if not faults:
                raise


class Project(RuleBasedStateMachine):
    steps = 0

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir="."))
        self.root, self.table, self.dataset = self.folder / "in", Table(self.folder / "table"), self.folder / "dataset"
        self.corpus = f"{self.folder}/{{in,*.tar}}"
        self.weights, self.seeds = 0, count()
        self.values, self.foreign, self.exported = {}, set(), {}  # `values` by digest, of all that ever was a source
        self.sources = {}  # by name: the digest and the text that the corpus has now
        self.add_or_change("first.wav", 40)
        self.tokenize("fast")

    def teardown(self):
        shutil.rmtree(self.folder)

    def run(self, path="fast", model=None, **options):
        producer = producer_of(model or Speech(self.weights, path=path, **options), locks_devices=False)
        return update_table(self.table, self.corpus, producer, allow_shrink=True)

    def collect(self, keep, faults=()):
        places = [self.folder / "table", *[self.dataset] * self.dataset.is_symlink()]
        before = {folder for folder in self.exported if folder.exists()}
        current = self.dataset.resolve()
        try:
            assert main(["gc", *map(str, places), "--keep", str(keep), "--days", "0"]) == 0 or faults
        finally:
            removed = {folder for folder in before if not folder.exists()}
            assert current not in {folder.resolve() for folder in removed}
            self.exported = {folder: ids for folder, ids in self.exported.items() if folder not in removed}

    def add_sources_that_show_a_fault_late(self):
        for number in range(7):
            self.add_or_change(f"z{number}.wav", 100, top=(ODD + number) * (number >= 3))

    def fail_a_check(self):
        with pytest.raises(Mismatch):
            self.run(fault=wrong_above(ODD - 1))

    @rule(name=names, length=st.sampled_from([10, 100, 250]))
    def add_or_change(self, name, length, top=0):
        values = [*np.random.default_rng(next(self.seeds)).integers(500, size=length - 1), top]
        write_values(self.root / name, values)
        self.values[digest := sha256((self.root / name).read_bytes()).hexdigest()] = np.array(values)
        self.sources[name] = digest, self.sources.get(name, ("", ""))[1]

    @rule(name=names)
    def remove(self, name):
        (self.root / name).unlink(missing_ok=True)
        (self.root / name).with_suffix(".txt").unlink(missing_ok=True)
        self.sources.pop(name, None)

    @rule(name=names, text=st.sampled_from(["", "one", "two words"]))
    def edit_a_text(self, name, text):
        if name in self.sources:
            (self.root / name).with_suffix(".txt").write_text(text)
            self.sources[name] = self.sources[name][0], text

    @rule(
        shard=st.sampled_from(["0.tar", "1.tar", "2.tar"]),
        chosen=st.sets(names, max_size=3),
        text=st.sampled_from(["", "packed"]),
    )
    def write_a_shard(self, shard, chosen, text):
        """Of copies of loose files, and one source of its own. With none chosen, the shard is removed."""
        self.sources = {name: source for name, source in self.sources.items() if not name.startswith(shard)}
        (self.folder / shard).unlink(missing_ok=True)
        if not chosen:
            return
        own = np.random.default_rng(next(self.seeds)).integers(500, size=30)
        contents = {name: self.values[self.sources[name][0]] for name in chosen if name in self.sources}
        members = {}
        for name, values in (contents | {"own.wav": own}).items():
            members |= {name: (data := values.astype(float).tobytes()), name.replace(".wav", ".txt"): text}
            self.values[digest := sha256(data).hexdigest()] = values
            self.sources[f"{shard}/{name}"] = digest, text
        tar(self.folder / shard, members)

    @rule(weights=st.integers(0, 2))
    def swap_the_checkpoint(self, weights):
        self.weights = weights

    @rule(name=st.sampled_from(FOREIGN))
    def put_a_foreign_file(self, name):
        Store(self.folder).write(name, b"the user's")
        self.foreign.add(name)

    @rule(path=paths)
    def tokenize(self, path):
        manifest = self.run(path).manifest
        listed = self.table.sources(manifest).to_pydict()
        names = [name.removeprefix("in/") for name in listed["source"]]
        assert dict(zip(names, zip(listed["digest"], listed["text"], strict=True), strict=True)) == self.sources
        assert (manifest.rejected, manifest.recipe.checkpoint) == (0, str(self.weights))
        assert (self.folder / "table/current").samefile(self.table.store.path(f"{manifest.folder}/rows"))

    @rule(name=names, after=st.integers(0, 14), killed=st.booleans(), reads=st.booleans())
    def break_a_run(self, name, after, killed, reads):
        self.add_or_change(name, 100)
        with failing(after, killed, reads):
            self.run()

    @rule(name=names)
    def fail_to_read_a_source(self, name):
        self.add_or_change(name, 100)
        model = before_reading(
            Speech(self.weights), f"in/{name}", lambda: fail(OSError(errno.EIO, "Input/output error"))
        )
        assert self.run(model=model).counts["rejected"] == 1

    @rule(after=st.integers(6, 18), gc=st.booleans(), bad_read=st.integers(0, 20), path=paths)
    def plant_a_fault(self, after, gc, bad_read, path):
        """The early check misses it, and the last batch shows it. A first run may be killed in between."""
        self.add_sources_that_show_a_fault_late()
        with failing(after, killed=True), suppress(Mismatch):
            self.run(fault=wrong_above(ODD - 1))
        if gc:
            self.collect(keep=1)
        self.fail_a_check()
        with failing(bad_read, killed=False, reads=True):
            self.run(path)
        self.tokenize(path)

    @rule(commits=st.booleans(), gc=st.booleans(), path=paths)
    def fail_a_check_beside_another_writer(self, commits, gc, path):
        """The other's own check misses its fault, and it writes the wrong rows after the failure."""
        self.add_sources_that_show_a_fault_late()
        other = Speech(self.weights, fault=lambda batch: [data + (data.max() == ODD + 4) for data in batch])
        other = before_reading(other, "in/z4.wav", self.fail_a_check)
        if commits:
            with pytest.raises(CheckFailed, match="another run"):
                self.run(model=other)
        else:
            fill_share(self.table, self.corpus, producer_of(other, locks_devices=False), share=Share(0, 1))
        if gc:
            self.collect(keep=1)
        self.tokenize(path)

    @rule(keep=st.integers(1, 3), after=st.just(10**9) | st.integers(0, 12), reads=st.booleans())
    def gc(self, keep, after, reads):
        with failing(after, killed=not reads, reads=reads) as faults:
            self.collect(keep, faults)

    @precondition(lambda self: self.table.manifest().rows)
    @rule(after=st.integers(0, 6), reads=st.booleans())
    def kill_an_export(self, after, reads):
        with failing(after, killed=True, reads=reads):
            self.export()
        assert not self.dataset.is_symlink() or self.dataset.resolve() in {path.resolve() for path in self.exported}

    @precondition(lambda self: self.table.manifest().rows)
    @rule()
    def export(self):
        manifest = self.table.manifest()
        made = export([TableRef(self.table)], self.dataset, TrainingSettings(val_share=0, text=False))
        held = {digest for part in self.table.parts(manifest) for digest in part["digest"].to_pylist()}
        self.exported[made.folder] = sorted(self.reference(digest, manifest) for digest in held)

    def reference(self, digest, manifest):
        return (self.values[digest] + int(manifest.recipe.checkpoint)).tolist()

    @invariant()
    def no_foreign_file_is_gone(self):
        Project.steps += 1
        assert all(Store(self.folder).read(name) == b"the user's" for name in self.foreign)

    @invariant()
    def every_published_id_is_the_references(self):
        for manifest in map(self.table.manifest, self.table.versions()):
            found = {}
            for row in (row for part in self.table.parts(manifest) for row in part.to_pylist()):
                found.setdefault((row["source"], row["digest"]), []).extend(row["ids"])
            assert found == {(name, digest): self.reference(digest, manifest) for name, digest in found}
            assert sum(map(len, found.values())) == manifest.ids
        for folder, expected in self.exported.items():
            assert sorted(window.ids["speech"].tolist() for window in stored_windows(folder)) == expected


def test_no_sequence_of_events_loses_a_file_or_publishes_a_wrong_id(monkeypatch):
    monkeypatch.setattr(verifier, "TIME_SHARE", 0)  # so that the same items are checked in each replay
    monkeypatch.setattr(cache, "SHARD_IDS", 1)
    monkeypatch.setattr(digests, "SETTLED_NS", 0)  # so that unchanged partitions are not opened
    monkeypatch.setattr(heartbeat, "DEAD_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    limits = settings(
        max_examples=STEPS * 3 // 2 // STEPS_EACH + 3,  # Hypothesis ends some of them early
        stateful_step_count=STEPS_EACH,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )

    run_state_machine_as_test(Project, settings=limits)

    assert Project.steps >= STEPS
