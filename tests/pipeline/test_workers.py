"""However the work is divided, the table is the same."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from mtk_assets import CheckFailed, MtkError, read_rejects
from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.errors import OutOfMemory
from mtk_assets.pipeline import executors, loop, workers
from mtk_assets.pipeline.ray_cluster import ray_slots
from mtk_assets.sources import partitions
from mtk_assets.sources.layouts import tar as tar_layout
from mtk_assets.sources.partitions import WHOLE, Partition, Share
from mtk_assets.sources.source import ReadOptions, Source
from mtk_assets.tables.build import Builder, Plan
from mtk_assets.tables.cache import Run
from mtk_assets.tables.heartbeat import running
from mtk_assets.tables.table import Table
from mtk_assets.tables.update import fill_share
from tests.support.clips import write_wav
from tests.support.faulty import Mortal, WrongAtTheEnd
from tests.support.layouts import tar
from tests.support.servers import ray_cluster
from tests.support.tokenizers import before_reading, content, counts, fail, producer_of


@pytest.fixture
def local(update):
    """The table of a plain run on twelve sources, a copy and a bad file."""
    for number in range(9):
        write_wav(f"in/more/{number}.wav", seconds=0.2 + number, seed=10 + number)
    write_wav("in/twin.wav", seconds=0.2, seed=10)
    Path("in/bad.wav").write_text("not sound")
    update(out="local")
    return content("local")


@pytest.fixture
def tokenize(mtk, whispervq_checkpoint):
    return lambda *flags: mtk(
        "whispervq", "tokenize", "in", "--out", "out", "--checkpoint", whispervq_checkpoint, *flags
    )


def loads(path):
    return Path(f"in/{path}.txt").read_text().split()


def test_shards_and_a_commit_give_the_local_table(local, tokenize):
    shares = [json.loads(tokenize("--shard", f"{number}/3").out) for number in (2, 0)]
    early = tokenize("--commit")
    assert (early.code, Table("out").versions()) == (1, [])
    assert "have no rows by this recipe yet" in early.err
    shares.append(json.loads(tokenize("--shard", "1/3").out))

    committed = json.loads(tokenize("--commit").out)

    assert sum(share[count] for share in shares for count in counts()) == 14
    assert all(share["encoded"] for share in shares)
    assert {count: committed[count] for count in counts()} == counts(reused=13, rejected=1)
    assert committed["agreement"]["items"] >= 3
    assert content("out") == local


def test_a_commit_goes_ahead_without_a_source_that_a_shard_could_not_read(update, speech):
    model = before_reading(speech(), "a.wav", lambda: fail(OSError("no answer")))
    fill_share(Table("out"), "in", producer_of(model), Share(0, 1))

    assert update(only_commit=True).counts == counts(reused=2, rejected=1)
    assert read_rejects("out").retry.tolist() == [True]
    assert update().counts == counts(encoded=1, reused=2)


@pytest.mark.parametrize("share", ["3/3", "1", "-1/3", "0/0", "a/b"])
def test_a_shard_that_does_not_exist_is_refused(share, tokenize):
    assert tokenize(f"--shard={share}").code == 2


def test_two_decoders_give_the_local_table(local, update, speech):
    update(speech(decoders=2))

    assert content("out") == local


def test_ray_without_its_extra_says_how_to_get_it(update, tokenize, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)

    found = tokenize("--ray-address", "auto")

    assert found.code == 2
    assert "ray extra" in found.err


def test_the_slurm_example_gives_the_local_table(local, whispervq_checkpoint, mtk):
    """The script's own commands, with what Slurm would set."""
    script, fake = Path(__file__).parents[2] / "examples/tokenize.sbatch", Path("bin/mtk")
    fake.parent.mkdir()
    fake.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    fake.chmod(0o755)
    arguments = ["whispervq", "in", "out", "--checkpoint", whispervq_checkpoint]
    for slurm in ({"SLURM_ARRAY_TASK_ID": "0", "SHARDS": "2"}, {"SLURM_ARRAY_TASK_ID": "1", "SHARDS": "2"}, {}):
        environment = os.environ | slurm | {"PATH": f"{fake.parent.absolute()}:{os.environ['PATH']}"}
        command = subprocess.check_output(["bash", script, *arguments], env=environment, text=True).splitlines()
        assert ("--commit" in command) == (not slurm)
        assert mtk(*command).code == 0

    assert content("out") == local


@pytest.mark.slow
def test_a_worker_for_each_device_gives_the_local_table_though_one_dies(local, update, speech, caplog):
    Path("in/life").touch()

    run = update(speech(kind=Mortal, sources="in", device="cpu,cpu"))

    assert content("out") == local
    assert run.counts == counts(encoded=12, reused=1, rejected=1)
    assert "A worker on cpu was lost" in caplog.text
    assert len(loads("fast")) == len(set(loads("fast"))) >= 2
    assert str(os.getpid()) not in loads("fast")


@pytest.mark.slow
@pytest.mark.parametrize(("device", "processes"), [("auto", {2, 3}), ("cpu", {1})])
def test_a_long_run_on_a_cpu_goes_on_in_as_many_workers_as_are_fastest(
    device, processes, local, update, speech, monkeypatch
):
    monkeypatch.setattr("mtk_assets.core.devices.usable_gpus", lambda: 0)
    monkeypatch.setattr(partitions, "GROUP_SOURCES", 2)
    monkeypatch.setattr(executors, "WORTH_WORKERS", 0)
    monkeypatch.setattr(loop, "fastest_workers", lambda encode, cpus: encode() and 2)

    update(speech(kind=Mortal, sources="in", device=device))

    assert content("out") == local
    assert loads("fast")[0] == str(os.getpid())
    assert len(loads("fast")) in processes


@pytest.mark.slow
def test_a_source_that_kills_every_worker_stops_the_run(update, speech, monkeypatch):
    monkeypatch.setattr(workers, "MOST_LOSSES", 1)
    Path("in/life").touch()

    with pytest.raises(MtkError, match=r"workers were lost while encoding the sources from c\.wav on: died \(Killed\)"):
        update(speech(kind=Mortal, sources="in", device="cpu,cpu"))


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as address:
        yield address


@pytest.mark.slow
def test_ray_gives_the_local_table(cluster, local, tokenize):
    found = tokenize("--ray-address", cluster, "--device", "cpu")

    assert json.loads(found.out.splitlines()[-1])["encoded"] == 12
    assert "Starting 2 workers" in found.err
    assert content("out") == local


@pytest.mark.slow
def test_rays_driver_opens_no_shard(cluster, local, update, speech, monkeypatch):
    files = sorted(Path("in").rglob("*.wav"))
    for number in range(3):
        tar(f"shards/{number}.tar", {file.name: file.read_bytes() for file in files[number::3]})
    update(root="shards", out="here")
    monkeypatch.setattr(tar_layout, "open_file", None)

    update(speech(ray_address=cluster), root="shards")

    assert content("out") == content("here")


@pytest.mark.slow
def test_ray_gives_the_local_table_when_it_loses_a_worker(cluster, local, update, speech, caplog):
    Path("in/life").touch()

    update(speech(kind=Mortal, sources="in", ray_address=cluster))

    assert content("out") == local
    assert "A worker on cpu was lost" in caplog.text
    assert len(loads("fast")) == len(set(loads("fast"))) >= 2


@pytest.mark.slow
def test_one_workers_mismatch_withdraws_the_shards_of_all(cluster, update, speech):
    with pytest.raises(CheckFailed, match=r"c\.wav: the fast path"):
        update(speech(kind=WrongAtTheEnd, ray_address=cluster))

    assert Table("out").versions() == []
    assert update().counts == counts(encoded=3)


@pytest.mark.slow
def test_ray_has_a_slot_for_each_gpu(cluster):
    with ray_slots(cluster, "auto") as slots:
        assert [device for device, _, _ in slots] == ["cuda", "cuda"]
        actors = [start() for _, _, start in slots]
        seen = [actor.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result(120) for actor in actors]

    assert sorted(seen) == ["0", "1"]


def builder_for(model, run="run", table="out"):
    return Builder(Plan(table, Run(run, model.recipe, model.columns, model.settings.limits), None, None))


def test_a_worker_that_differs_from_the_driver_does_no_work(speech):
    def work(builder, decoder=None):
        job = workers.Job(
            model.spec, model.settings, model.gpu, HubClient(), decoder or builder.cache.decoder, builder.plan
        )
        return workers._work(job, 1, workers.Task())

    model = speech()
    with running(Table("out").store) as run:
        assert "another recipe" in str(work(builder_for(speech(precision="bf16"), run)))
        assert "with av 1" in str(work(builder_for(model, run), decoder="av 1"))
        assert "all nodes share" in str(work(builder_for(model, run, table="own")))
        assert work(builder_for(model, run)) == []


class Scripted:
    """A worker that answers at once with what `answer` gives or raises for its task."""

    def __init__(self, answer):
        self.answer = answer

    def submit(self, function, job, cpus, task):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self.answer, task)

    def stop(self):
        pass


def dispatch(model, count, starts):
    listed = tuple(Source(str(number), f"/{number}") for number in range(count))
    slots = [workers.Slot("cuda", 4, start) for start in starts]
    partition = Partition("", "/", "audio", ReadOptions(), listed=listed)
    list(workers.dispatch(model, HubClient(), builder_for(model), [partition], slots))


def pieces(task):
    return [partition.piece.number for partition in task.partitions if partition.piece != WHOLE]


def test_one_partition_is_encoded_in_pieces_with_a_source_for_each_decoder_and_then_recorded(speech):
    tasks = []

    dispatch(speech(), 16, [lambda: Scripted(lambda task: tasks.extend(task.partitions) or [])] * 2)

    assert [partition.piece for partition in tasks] == [*(Share(number, 4) for number in range(4)), WHOLE]


def test_a_node_that_takes_its_idle_workers_with_it_is_one_loss(speech):
    done, node = [], {"era": 0}

    def start():
        def answer(task, era=node["era"]):
            if era == 0 and pieces(task) == [3]:
                node["era"] = 1
            if era < node["era"]:
                raise ConnectionError("the node is gone")
            return done.extend(pieces(task)) or []

        return Scripted(answer)

    dispatch(speech(), 4, [start] * 4)

    assert sorted(done) == [0, 1, 2, 3]


def test_a_gpu_that_has_no_room_is_left_out_unless_all_are_full(speech):
    done = []
    full = partial(Scripted, lambda task: OutOfMemory("no room") if task.partitions else [])

    dispatch(speech(), 4, [full, full, full, partial(Scripted, lambda task: done.extend(pieces(task)) or [])])

    assert sorted(done) == [0, 1, 2, 3]
    with pytest.raises(OutOfMemory):
        dispatch(speech(), 4, [full, full])


def test_a_shard_on_a_node_that_cannot_read_fails(update, tokenize, monkeypatch):
    monkeypatch.setattr("mtk_assets.pipeline.audio.decode", lambda *_: fail(OSError("No space left")))

    found = tokenize("--shard", "0/1")

    assert (found.code, json.loads(found.out)["retry"]) == (1, 3)
