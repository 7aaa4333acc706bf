"""Choosing a kernel, and giving it up."""

import gc
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from mtk_assets import CheckFailed, InputError, MtkError
from mtk_assets.kernels import packed, probe
from mtk_assets.kernels.plain import Kernel, Linear
from mtk_assets.models.mimi import model as mimi
from mtk_assets.models.mimi.config import Row
from mtk_assets.models.whispervq import model as whispervq
from mtk_assets.pipeline import verifier
from mtk_assets.pipeline.encoded import Pending
from mtk_assets.tables.table import Table
from tests.support.clips import write_wav
from tests.support.kernels import CPU
from tests.support.tokenizers import content, fail


@pytest.fixture(autouse=True)
def _a_small_probe_with_nothing_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(probe.USUAL_LAYER, "cpu", (64, 16))


@pytest.fixture
def plant(monkeypatch):
    """Make onednn the fastest kernel, and pass each of its products through a function."""

    def planted(change):
        def linear(weight, bias):
            return lambda x: change(Linear(weight, bias)(x))

        monkeypatch.setattr(packed, "ONEDNN", Kernel(linear))
        monkeypatch.setattr(probe, "kernel_speeds", lambda *_: {"plain": 1, "onednn": 2})

    return planted


def test_the_fastest_kernel_is_chosen_and_remembered(speech, monkeypatch):
    now = [0.0]

    def costing(seconds):
        return Kernel(lambda weight, bias: lambda x: now.append(now[-1] + seconds) or x @ weight.T)

    kernels = {"onednn": costing(3), "mkl": costing(4), "onnxruntime": costing(2), "plain": costing(5)}
    with monkeypatch.context() as patch:
        patch.setattr(probe, "load_kernel", kernels.get)
        patch.setattr(probe, "time", SimpleNamespace(perf_counter=lambda: now[-1]))
        assert speech().kernel_name == "onnxruntime"

    monkeypatch.setattr(probe, "kernel_speeds", None)
    assert speech().encoder().kernel == "onnxruntime"
    assert speech(kernel="mkl").kernel_name == "mkl"
    assert speech(kernel="mkl", precision="bf16").kernel_name == "plain"


@pytest.mark.parametrize(
    "operators",
    [
        SimpleNamespace(),
        SimpleNamespace(_reorder_linear_weight=lambda weight: weight),
        SimpleNamespace(
            _reorder_linear_weight=lambda weight, rows: weight,
            _linear_pointwise=lambda x, weight, *rest: x @ weight.T.bfloat16().float(),
        ),
    ],
    ids=["missing", "other arguments", "other result"],
)
def test_the_probe_leaves_out_a_kernel_whose_private_operators_changed(operators, monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", operators)

    assert {"plain", "onnxruntime"} <= probe.kernel_speeds(CPU).keys() <= {"plain", "onnxruntime", "mkl"}


def test_a_kernel_of_another_device_is_refused(update, speech):
    with pytest.raises(InputError, match=r"'split': does not run on cpu\. Use one of: auto, onednn"):
        update(speech(kernel="split"))


FAULTS = {
    "does not match the reference": lambda y: y.half().float(),
    "not finite": lambda y: y * torch.inf,
    "no such program": lambda y: fail(LookupError("no such program")),
}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("cause", FAULTS)
def test_a_kernel_that_fails_gives_way_to_the_plain_one_unless_the_user_set_it(cause, plant, update, speech, caplog):
    plant(FAULTS[cause])
    update(speech(kernel="plain"), out="plain")

    with pytest.raises(MtkError, match=f"{cause}.*--kernel plain"):
        update(speech(kernel="onednn"))
    agreement = update().manifest.agreement

    assert content("out") == content("plain")
    assert agreement.items == 3
    assert agreement.latent_error < 1e-5
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "in place of onednn" in warning
    assert cause in warning


@pytest.mark.parametrize("model", ["whispervq", "mimi"])
def test_an_overflow_in_the_search_of_a_codebook_alone_shows_in_the_latents(model, request):
    def linear(weight, bias):  # only a search has minus half of each row's squared length for its bias
        searches = bias is not None and torch.equal(bias, weight.square().sum(1) / -2)
        return Linear(weight, bias * torch.nan if searches else bias)

    given = request.getfixturevalue(f"{model}_checkpoint"), CPU, torch.float32
    clip = np.ones(8000, np.float32)
    if model == "mimi":
        (result,) = mimi.FastEncoder(*given, 1, Kernel(linear)).encode([Row(clip)])
    else:
        (result,) = whispervq.FastEncoder(*given, Kernel(linear)).encode([clip])

    assert not result.is_finite


def test_memory_that_runs_out_as_the_plain_kernel_loads_stops_the_run_with_one_message(plant, update, speech):
    plant(lambda y: y.no_such_method())
    model = speech()
    model.load = Mock(side_effect=[model.load("fast", torch.float32), MemoryError()])

    with pytest.raises(MtkError, match=r"loading on cpu failed.*Free some memory"):
        update(model)


def test_a_kernel_that_fails_the_gate_after_rows_were_kept_fails_the_run(plant, update, monkeypatch):
    monkeypatch.setattr(verifier, "TIME_SHARE", 0)
    write_wav("in/z.wav", seconds=30)
    plant(lambda y: y.half().float() if len(y) > 1000 else y)

    with pytest.raises(CheckFailed, match=r"^z\.wav.*does not match.*Nothing was published.*--kernel plain"):
        update()

    assert Table("out").versions() == []


def test_a_kernel_that_raises_is_freed_before_the_plain_one_loads(plant, speech):
    plant(lambda y: y.no_such_method())
    model, still_there = speech(), []
    encoder, load = model.encoder(), model.with_kernel("plain").load
    first = weakref.ref(encoder.network)
    model.load = lambda *args: still_there.append(first()) or load(*args)

    gc.disable()
    try:
        encoder.encode([np.zeros(800, np.float32)])
    finally:
        gc.enable()

    assert still_there == [None]


@pytest.mark.parametrize("shows", ["at a launch", "at the wait"])
def test_a_fault_that_leaves_the_device_unusable_names_the_kernel_and_the_way_out(shows, plant, speech):
    def illegal(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    plant(lambda y: y)
    model = speech()
    encoder = model.encoder()
    model.load, encoder.network.encode = illegal, illegal if shows == "at a launch" else lambda _: Pending(illegal)

    with pytest.raises(MtkError, match=r"onednn.*illegal memory access.*--kernel plain"):
        encoder.encode([np.zeros(800, np.float32)])


def test_a_gpu_is_probed_again_while_only_the_plain_kernel_works(speech, monkeypatch):
    def chosen(speeds):
        monkeypatch.setattr(probe, "kernel_speeds", lambda *_: speeds)
        model = speech()
        vars(model)["device"] = torch.device("cuda:0")
        return model.kernel_name

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")

    assert [chosen({"plain": 1}), chosen({"plain": 1, "split": 3}), chosen(None)] == ["plain", "split", "split"]
