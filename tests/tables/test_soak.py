"""Runs that are killed, starved of room or raced, with a reader looking on. `make soak` gives them more rounds."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest

from mtk_assets import WhisperVQ, read_table
from mtk_assets.core import store
from mtk_assets.tables.table import Table
from tests.support import job
from tests.support.clips import write_wav
from tests.support.tokenizers import content, ids_by_source, network

ROUNDS = int(os.environ.get("SOAK_ROUNDS", "5"))


@pytest.fixture
def start(whispervq_checkpoint):
    """Start a run in a process of its own, and return once it is about to list the sources."""
    processes = multiprocessing.get_context("forkserver")  # so that torch is imported once
    processes.set_forkserver_preload([job.__name__])

    def run(out="out"):
        ready = processes.Event()
        process = processes.Process(target=job.run, args=[Path.cwd(), out, whispervq_checkpoint, ready])
        process.start()
        assert ready.wait(300)
        return process

    return run


class Folder:
    """The sources, and every state in which a run may have found them."""

    def __init__(self, checkpoint):
        self.model, self.ids, self.states, self.seeds = WhisperVQ(checkpoint), {}, [], iter(range(100, 10**6))

    def change(self, count=6):
        for seed in [next(self.seeds) for _ in range(count)]:
            name = f"{seed % 40}.wav"  # in time, new content comes under old names
            self.ids[name] = self.model.encode(write_wav(f"in/{name}", seconds=4 + seed % 9, seed=seed)).tolist()
        self.states.append(dict(self.ids))


@pytest.fixture
def folder(whispervq_checkpoint):
    return Folder(whispervq_checkpoint)


@contextmanager
def reader_sees_only_whole_tables(folder, out="out"):
    seen, ended = [], threading.Event()

    def poll():
        while not ended.wait(0.02):
            try:
                if Table(out).versions():
                    seen.append(ids_by_source(read_table(out)) in folder.states)
                if Path(out, "current").is_symlink():
                    seen.append(ids_by_source(pd.read_parquet(Path(out, "current").resolve())) in folder.states)
            except Exception as error:
                seen.append(error)

    reader = threading.Thread(target=poll)
    reader.start()
    try:
        yield
        time.sleep(0.2)
    finally:
        ended.set()
        reader.join()
    assert set(seen) == {True}


def finish(process):
    process.join(300)
    return process.exitcode


def equals_an_undisturbed_run(start, mtk, out="out"):
    shutil.rmtree("undisturbed", ignore_errors=True)
    assert finish(start("undisturbed")) == 0
    return content(out) == content("undisturbed") and mtk("status", "--verify", out).code == 0


@pytest.mark.slow
def test_runs_that_are_killed_at_random_end_in_the_same_table(start, folder, mtk):
    chance, kills, left_behind = random.Random(0), 0, []
    with reader_sees_only_whole_tables(folder):
        folder.change()
        process, began = start(), time.monotonic()
        assert finish(process) == 0
        seconds = time.monotonic() - began
        while kills < ROUNDS:
            folder.change()
            process = start()
            time.sleep(chance.uniform(0, seconds))
            with suppress(psutil.NoSuchProcess):
                left_behind += psutil.Process(process.pid).children()
            process.kill()
            kills += finish(process) == -signal.SIGKILL
            assert finish(start()) == 0
            assert ids_by_source(read_table("out")) == folder.ids

    assert equals_an_undisturbed_run(start, mtk)
    for child in left_behind:
        assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_two_writers_at_once_both_end_well(start, folder, mtk):
    with reader_sees_only_whole_tables(folder):
        for _ in range(1 + ROUNDS // 3):
            folder.change()
            assert [finish(process) for process in [start(), start()]] == [0, 0]
            assert ids_by_source(read_table("out")) == folder.ids

    assert equals_an_undisturbed_run(start, mtk)
    assert len(os.listdir("out/versions")) == len(Table("out").versions())


@pytest.mark.slow
def test_a_source_that_keeps_changing_never_gets_the_ids_of_other_content(start, folder, mtk):
    forms = [write_wav(f"{seed}.wav", seconds=12, seed=seed).read_bytes() for seed in range(2)]
    ids = [folder.model.encode(f"{seed}.wav").tolist() for seed in range(2)]
    with reader_sees_only_whole_tables(folder):
        for turn in range(1 + ROUNDS // 3):
            folder.change(2)
            folder.states += [folder.ids | {"restless.wav": form} for form in ids]
            Path("in/restless.wav").write_bytes(forms[turn % 2])
            process = start()
            while process.is_alive():
                time.sleep(random.Random(turn).uniform(0.05, 1))
                Path("draft").write_bytes(forms[(turn := turn + 1) % 2])
                os.replace("draft", "in/restless.wav")
            assert finish(process) == finish(start()) == 0
            assert ids_by_source(read_table("out"))["restless.wav"] == ids[turn % 2]

    assert equals_an_undisturbed_run(start, mtk)


@pytest.fixture
def small_disk():
    Path("disk").mkdir()
    disk = Path("disk").absolute()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
def test_a_disk_that_fills_at_random_loses_nothing(small_disk, start, folder, mtk):
    chance, out, codes = random.Random(0), "disk/out", []
    with reader_sees_only_whole_tables(folder, out):
        for turn in range(1 + ROUNDS // 3):
            folder.change()
            Path("disk/ballast").write_bytes(bytes(shutil.disk_usage("disk").free - 4096 * chance.randrange(2 + turn)))
            codes.append(finish(start(out)))
            Path("disk/ballast").unlink()
            assert finish(start(out)) == 0
            assert ids_by_source(read_table(out)) == folder.ids

    assert job.NO_ROOM in codes
    assert set(codes) <= {0, job.NO_ROOM}
    assert equals_an_undisturbed_run(start, mtk, out)


def test_a_disk_that_fills_at_each_write_in_turn_loses_nothing(update, speech, monkeypatch):
    model, write = speech(), store._write_through
    network(model)  # loaded once
    update(model, out="before")
    write_wav("in/d.wav", seed=7)
    update(model, out="after")

    def filling(path, data):
        nonlocal room
        if (room := room - 1) < 0:
            write(path, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data)

    for writes in range(100):
        room, out = writes, shutil.copytree("before", f"out{writes}", symlinks=True)
        with monkeypatch.context() as patch:
            patch.setattr(store, "_write_through", filling)
            try:
                update(model, out=out)
                break
            except OSError as error:
                assert f"/{out}/" in error.filename  # noqa: PT017
        assert content(out) == content("before")
        assert not list(Path(out).rglob("*.tmp"))
        update(model, out=out)
        assert content(out) == content("after")

    assert 6 < writes < 99
