"""Whatever happens in whatever order, no foreign file is lost and every published id is the reference's.

`make soak` takes 1,000 steps.
"""

import errno
import os
import shutil
import tempfile
from contextlib import contextmanager, suppress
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
from mtk_assets.core.store import Store
from mtk_assets.dataset.export import export
from mtk_assets.dataset.settings import TrainingSettings
from mtk_assets.errors import Mismatch
from mtk_assets.models.whispervq.spec import WHISPERVQ
from mtk_assets.pipeline import verifier
from mtk_assets.tables import cache, heartbeat
from mtk_assets.tables.table import Table
from mtk_assets.tables.update import update_table
from tests.support.corpora import stored_windows
from tests.support.rounding import Rounding, write_values, wrong_above
from tests.support.tokenizers import before_reading, fail, producer_of

STEPS, STEPS_EACH = int(os.environ.get("SOAK_STEPS", "75")), 25
FOREIGN = ["running/a.wav", "versions/v1/a.txt", "cache/x/a.parquet", "cache/x/a.json", "manifests/1.json", "notes.txt"]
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
def failing(after, killed):
    """After that many changes to a store, one fails. After a kill all later ones fail too, so nothing cleans up."""
    changes = count()

    def guarded(method):
        def call(store, *args):
            if (number := next(changes)) == after or (killed and number > after):
                raise Killed if killed else OSError(errno.EIO, "Input/output error")
            return method(store, *args)

        return call

    methods = {name: guarded(getattr(Store, name)) for name in ("write", "create", "copy", "point", "remove")}
    with mock.patch.multiple(Store, **methods), suppress(Killed, OSError):
        yield


class Project(RuleBasedStateMachine):
    steps = 0

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir="."))
        self.root, self.table, self.dataset = self.folder / "in", Table(self.folder / "table"), self.folder / "dataset"
        self.weights, self.seeds = 0, count()
        self.values, self.foreign, self.exported = {}, set(), {}  # `values` by digest, of all that ever was a source
        self.add_or_change("first.wav", 40)
        self.tokenize("fast")

    def teardown(self):
        shutil.rmtree(self.folder)

    def run(self, path="fast", model=None, **options):
        producer = producer_of(model or Speech(self.weights, path=path, **options), locks_devices=False)
        return update_table(self.table, self.root, producer, allow_shrink=True)

    def collect(self, keep):
        assert main(["gc", str(self.folder / "table"), "--keep", str(keep), "--days", "0"]) in (0, 1)

    @rule(name=names, length=st.sampled_from([10, 100, 250]))
    def add_or_change(self, name, length, top=0):
        values = [*np.random.default_rng(next(self.seeds)).integers(500, size=length - 1), top]
        write_values(self.root / name, values)
        self.values[sha256((self.root / name).read_bytes()).hexdigest()] = np.array(values)

    @rule(name=names)
    def remove(self, name):
        (self.root / name).unlink(missing_ok=True)

    @rule(weights=st.integers(0, 2))
    def swap_the_checkpoint(self, weights):
        self.weights = weights

    @rule(name=st.sampled_from(FOREIGN))
    def put_a_foreign_file(self, name):
        Store(self.folder / "table").write(name, b"the user's")
        self.foreign.add(name)

    @rule(path=paths)
    def tokenize(self, path):
        manifest = self.run(path).manifest
        listed = self.table.sources(manifest).to_pydict()
        now = {file.name: sha256(file.read_bytes()).hexdigest() for file in self.root.iterdir()}
        assert dict(zip(listed["source"], listed["digest"], strict=True)) == now
        assert (manifest.rejected, manifest.recipe.checkpoint) == (0, str(self.weights))
        assert (self.folder / "table/current").samefile(self.table.store.path(f"{manifest.folder}/rows"))

    @rule(name=names, after=st.integers(0, 14), killed=st.booleans())
    def break_a_run(self, name, after, killed):
        self.add_or_change(name, 100)
        with failing(after, killed):
            self.run()

    @rule(name=names)
    def fail_to_read_a_source(self, name):
        self.add_or_change(name, 100)
        model = before_reading(Speech(self.weights), name, lambda: fail(OSError(errno.EIO, "Input/output error")))
        assert self.run(model=model).counts["rejected"] == 1

    @rule(after=st.integers(6, 18), gc=st.booleans(), path=paths)
    def plant_a_fault(self, after, gc, path):
        """The early check misses it, and the last batch shows it. A first run may be killed in between."""
        for number in range(7):
            self.add_or_change(f"z{number}.wav", 100, top=ODD * (number >= 3))
        with failing(after, killed=True), suppress(Mismatch):
            self.run(fault=wrong_above(ODD - 1))
        if gc:
            self.collect(keep=1)
        with pytest.raises(Mismatch):
            self.run(fault=wrong_above(ODD - 1))
        self.tokenize(path)

    @rule(keep=st.integers(1, 3), killed_after=st.none() | st.integers(0, 12))
    def gc(self, keep, killed_after):
        with failing(10**9 if killed_after is None else killed_after, killed=True):
            self.collect(keep)

    @precondition(lambda self: self.table.manifest().rows)
    @rule()
    def export(self):
        manifest = self.table.manifest()
        made = export({"speech": self.table}, self.dataset, TrainingSettings(val_share=0, text=False))
        digests = {digest for part in self.table.parts(manifest) for digest in part["digest"].to_pylist()}
        self.exported[made.folder] = sorted(self.reference(digest, manifest) for digest in digests)

    def reference(self, digest, manifest):
        return (self.values[digest] + int(manifest.recipe.checkpoint)).tolist()

    @invariant()
    def no_foreign_file_is_gone(self):
        Project.steps += 1
        assert all(Store(self.folder / "table").read(name) == b"the user's" for name in self.foreign)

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
    monkeypatch.setattr(heartbeat, "DEAD_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    limits = settings(
        max_examples=STEPS // STEPS_EACH + 2,  # Hypothesis ends a few of them early
        stateful_step_count=STEPS_EACH,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )

    run_state_machine_as_test(Project, settings=limits)

    assert Project.steps >= STEPS
