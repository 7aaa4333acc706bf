import gc
import re
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mtk_assets import MtkError
from mtk_assets.core import machine
from mtk_assets.pipeline import tuning
from mtk_assets.pipeline.encoded import Pending
from mtk_assets.pipeline.tuning import LARGEST, BatchSize, fastest_workers
from tests.support.clips import write_wav
from tests.support.tokenizers import content, network


def probe(key, rate):
    sizes, tried = BatchSize(None, "cuda", key), []
    while sizes.probing:
        tried.append(sizes.size)
        sizes.record(sizes.size, rate(sizes.size) / (1 if tried.count(sizes.size) > 1 else 100))  # a slow first batch
    return sizes.size, tried


@given(st.sampled_from([4, 8, 16, 32, 64, 1000]))
def test_the_size_doubles_until_the_device_is_full_and_is_remembered(full_at):
    size, _ = probe(full_at, lambda size: min(size, full_at))

    assert size == min(full_at, LARGEST)
    assert probe(full_at, None) == (size, [])


def test_a_size_that_is_given_wins_over_one_that_is_remembered():
    probe("key", lambda size: size)

    assert BatchSize(3, "cuda", "key").size == 3


def limit_memory(model, items):
    encoder = network(model)
    encode, sizes = encoder.encode, []

    def cramped(batch):
        sizes.append(len(batch))
        if len(batch) > items:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return encode(batch)

    encoder.encode = cramped
    return sizes


def test_a_batch_that_does_not_fit_is_halved_and_the_run_goes_on(update, speech, caplog):
    for number in range(13):
        write_wav(f"in/{number}.wav", seed=10 + number)
    update(out="roomy")
    sizes = limit_memory(model := speech(), items=5)

    update(model)

    assert sizes == [16, 8, 4, 4, 8, 4, 4]
    assert float(re.findall(r"batches of ([0-9.]+)\.", caplog.text)[-1]) < 5 * 0.5 / 30
    assert content("out") == content("roomy")
    assert "Memory ran out" in caplog.text


def test_the_halves_have_the_memory_of_the_batch_that_failed(update, speech):
    encoder = network(model := speech())
    encode, held, found = encoder.encode, weakref.WeakSet(), []

    def cramped(batch):
        found.append(len(held))
        held.add(activations := torch.empty(1))
        if len(found) == 1:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {activations.nbytes} bytes.")
        return encode(batch)

    encoder.encode = cramped
    gc.disable()
    try:
        update(model)
    finally:
        gc.enable()

    assert found == [0, 0, 0]


def test_a_batch_is_halved_too_if_memory_runs_out_at_the_wait_for_it(update, speech):
    update(out="roomy")
    limit_memory(model := speech(), items=1)
    encode = network(model).encode
    network(model).encode = lambda batch: Pending(lambda: list(encode(batch)))

    update(model)

    assert content("out") == content("roomy")


def test_one_item_that_does_not_fit_stops_the_run(update, speech):
    limit_memory(model := speech(), items=0)

    with pytest.raises(MtkError, match=r"out of memory.*Free some memory"):
        update(model)

    assert not Path("out/manifests").exists()


@pytest.mark.slow
def test_auto_probes_on_a_real_run_and_changes_no_id(update, speech, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("mtk_assets.pipeline.tuning.TRIALS", 1)
    monkeypatch.setattr("mtk_assets.pipeline.tuning.LARGEST", 2)
    write_wav("in/long.wav", seconds=270)
    update(out="fixed")

    update(speech(batch_size="auto"))

    assert content("out") == content("fixed")
    assert [file.read_text() for file in Path("mtk/batch-sizes").iterdir()] in (["1"], ["2"])


@pytest.mark.parametrize(
    ("cores", "useful_threads", "memory", "expected"),
    [(64, 8, 2**50, 8), (64, 64, 2**50, 1), (64, 1, 2**50, 32), (2, 1, 2**50, 1), (64, 8, 2**20, 1)],
)
def test_workers_double_while_that_pays_and_they_fit(cores, useful_threads, memory, expected, monkeypatch):
    threads = [cores]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(tuning, "usable_memory", lambda: memory)
    monkeypatch.setattr(tuning.timeit, "repeat", lambda *_, **__: [1 / min(threads[-1], useful_threads)])

    assert fastest_workers(lambda: None, cores) == expected
    assert threads[-1] == cores


@pytest.mark.parametrize(
    ("own", "limit"),
    [("0::/slurm/job/step", "slurm/job/memory.max"), ("4:memory:/slurm/job", "memory/slurm/job/memory.limit_in_bytes")],
)
def test_a_schedulers_limit_on_memory_is_found(own, limit, tmp_path, monkeypatch):
    for name, text in {"own": own, "memory.max": "max", limit: "1000000"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)

    assert machine.usable_memory() == 1_000_000
