import threading
import time
from dataclasses import replace
from pathlib import Path

import av
import pytest

from mtk_assets import read_rejects, read_table
from mtk_assets.core import machine
from mtk_assets.core.settings import GpuSettings
from mtk_assets.errors import InputError
from mtk_assets.models.cosmos.spec import COSMOS
from mtk_assets.pipeline import feeder
from mtk_assets.pipeline.feeder import Waiting, decoders_for
from mtk_assets.tables.table import Table
from mtk_assets.tables.update import update_table
from tests.support.clips import moving, write_video
from tests.support.rounding import ROW, Rounding, draw_ids, make_table
from tests.support.tokenizers import content, ids_by_source, open_model, producer_of


class Dividing(Rounding):
    """Each part takes every n-th row, backwards. `during` is called as a part or a whole source begins."""

    def __init__(self, decoders, during=lambda: None):
        super().__init__()
        self.gpu = self.gpu.model_copy(update={"decoders": decoders})
        self.during, self.asked, self.read_whole = during, {}, []

    def items(self, source):
        self.read_whole.append(source.name)
        self.during()
        return super().items(source)

    def parts(self, source, most):
        self.asked[source.name] = most
        return [self.part(list(Rounding.items(self, source))[number::most]) for number in range(most)]

    def part(self, items):
        self.during()
        yield from reversed(items)


def test_the_parts_of_one_source_are_read_at_once_and_their_rows_put_in_order():
    ids, model = draw_ids(10 * ROW), Dividing(3, threading.Barrier(3, timeout=30).wait)

    make_table("out", {"a.wav": ids}, model)

    assert ids_by_source(read_table("out")) == {"a.wav": ids.tolist()}
    assert model.read_whole == []


def test_only_the_largest_and_the_last_sources_are_divided():
    sizes = {"a.wav": 1, "b.wav": 30} | {f"c{number}.wav": 1 for number in range(9)}
    sources = {name: draw_ids(rows * ROW, seed) for seed, (name, rows) in enumerate(sizes.items())}

    make_table("out", sources, model := Dividing(3))

    assert model.asked == {"b.wav": 3, "c7.wav": 2, "c8.wav": 3}


def test_parts_and_whole_sources_together_use_no_more_decoders_than_were_given():
    reading, most = [], []

    def during():
        reading.append(1)
        time.sleep(0.05)
        most.append(len(reading))
        reading.pop()

    make_table("out", {f"{seed}.wav": draw_ids(4 * ROW, seed) for seed in range(5)}, Dividing(4, during))

    assert max(most) <= 4


@pytest.mark.parametrize("error", [InputError("a.wav", "has other frames after a seek."), OSError("its decoder died")])
def test_if_a_part_fails_nothing_of_the_parts_is_kept(error):
    def part(items):
        yield from (replace(item, data=item.data * 0) for item in items)
        raise error

    ids, model = draw_ids(10 * ROW), Dividing(2)
    model.part = part

    make_table("out", {"a.wav": ids}, model)

    assert ids_by_source(read_table("out")) == {"a.wav": ids.tolist()}


def test_a_failed_part_ends_the_others():
    ended = threading.Event()

    def endless(item):
        try:
            while True:
                yield item
        finally:
            ended.set()

    def failing():
        yield from ()
        raise OSError("its decoder died")

    model, parts = Dividing(2), []
    model.parts = lambda source, most: parts.extend([endless(next(model.items(source))), failing()]) or parts

    make_table("out", {"a.wav": draw_ids(ROW)}, model)

    assert ended.wait(30)


@pytest.mark.slow
def test_a_long_video_and_a_damaged_one_give_the_table_and_rejects_of_one_decoder(cosmos_checkpoint):
    data = write_video("in/a.mp4", moving(180), rate=4, prepare=lambda s: s.options.update(g="20")).read_bytes()
    Path("in/b.mp4").write_bytes(data[: len(data) // 2] + bytes(2000) + data[len(data) // 2 + 2000 :])

    def run(decoders):
        model, whole = open_model(COSMOS, checkpoint=cosmos_checkpoint, decoders=decoders, max_rejected_share=1), []
        model.items = lambda source, items=model.items: whole.append(source.name) or items(source)
        update_table(Table(out := f"out{decoders}"), "in", producer_of(model))
        return whole, content(out), read_rejects(out)[["source", "cause"]].values.tolist()

    (_, rows, rejects), several = run(1), run(4)

    assert several == (["b.mp4"], rows, rejects)
    assert (len(rows), len(rejects)) == (169, 1)


@pytest.mark.slow
def test_a_video_with_a_damaged_middle_is_concealed_as_by_one_decoder(cosmos_checkpoint):
    path = write_video("in/a.mp4", moving(180), rate=4, prepare=lambda s: s.options.update(g="20"))
    with av.open(path) as container, path.open("r+b") as file:
        file.seek(list(container.demux())[125].pos)
        file.write(b"\xff" * 4)

    for decoders in (1, 4):
        model = open_model(COSMOS, checkpoint=cosmos_checkpoint, decoders=decoders, on_damage="conceal")
        update_table(Table(f"out{decoders}"), "in", producer_of(model))

    assert len(content("out4")) == 169
    assert content("out4") == content("out1")


def test_a_gpu_gets_a_decoder_for_each_core_and_a_cpu_for_every_eight():
    assert [decoders_for(GpuSettings(), device, 96) for device in ("cuda", "cpu")] == [96, 12]
    assert decoders_for(GpuSettings(), "cpu", 2) == 1


@pytest.mark.parametrize(("quota", "cpus"), [("250000 100000\n", 3), ("max 100000\n", 96), ("9900000 100000\n", 96)])
def test_a_containers_quota_limits_the_cores(quota, cpus, monkeypatch):
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(96), raising=False)
    monkeypatch.setattr(machine, "CPU_QUOTA", Path("cpu.max"))
    Path("cpu.max").write_text(quota)

    assert machine.usable_cpus() == cpus


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == feeder.__name__]


@pytest.mark.parametrize(
    ("decoders", "busy", "advice"), [(1, 1, "--decoders"), (8, 8, "More cores"), (8, 2, "More files or shards")]
)
def test_a_long_wait_is_told_once_with_what_would_help(decoders, busy, advice, caplog):
    account = Waiting("cosmos", decoders, cpus=8)

    for _ in range(20):
        account.add(waited=3, encoded=1, busy_decoders=busy)

    (message,) = warnings(caplog)
    assert "waited for decoding 75% of the time" in message
    assert advice in message


@pytest.mark.parametrize(("waited", "encoded"), [(5, 0), (60, 600)])
def test_a_short_or_small_wait_is_not(waited, encoded, caplog):
    Waiting("cosmos", 1, cpus=8).add(waited, encoded, busy_decoders=1)

    assert warnings(caplog) == []


def test_a_run_whose_one_source_cannot_be_divided_says_that_decoders_were_idle(monkeypatch, caplog):
    monkeypatch.setattr(feeder, "LEAST_SECONDS", 0.1)
    monkeypatch.setattr(feeder, "LEAST_SHARE", 0)
    model = Dividing(2, lambda: time.sleep(0.3))
    model.parts = lambda source, most: []

    make_table("out", {"a.wav": draw_ids(ROW)}, model)

    assert "Some of its 2 decoders had nothing to read" in warnings(caplog)[0]
