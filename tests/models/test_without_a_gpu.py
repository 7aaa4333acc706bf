"""What would go wrong at first contact with a GPU, found without one."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.core import devices
from mtk_assets.core.devices import exact_inference
from mtk_assets.core.locks import is_locked
from mtk_assets.core.settings import GpuSettings
from mtk_assets.engine.backends.tools import device_lock_for, open_tools
from mtk_assets.engine.settings import EngineSettings
from mtk_assets.errors import MtkError, OutOfMemory
from mtk_assets.models.cosmos import reference as cosmos_reference
from mtk_assets.models.cosmos.decoder import Decoder as CosmosDecoder
from mtk_assets.models.cosmos.model import FastDecoder
from mtk_assets.models.cosmos.spec import COSMOS
from mtk_assets.models.mimi.config import Row
from mtk_assets.models.mimi.model import FastDecoder as FastMimiDecoder
from mtk_assets.models.mimi.reference import Decoder as MimiDecoder
from mtk_assets.models.mimi.spec import MIMI
from mtk_assets.models.qwen3.config import CodecConfig
from mtk_assets.models.qwen3.decoder import Decoder as Qwen3Decoder
from mtk_assets.models.registry import TOKENIZERS
from mtk_assets.models.whispervq.spec import WHISPERVQ
from mtk_assets.pipeline.verifier import Verifier
from mtk_assets.sources.listing import source_at
from tests.support.clips import moving, noise, write_frames, write_wav
from tests.support.cuda import SECOND_GPU, Operations, Tf32, fake_gpu
from tests.support.tokenizers import open_model

each_path = pytest.mark.parametrize("path", ["fast", "reference"])


@pytest.fixture(params=TOKENIZERS, ids=lambda spec: spec.name)
def case(request):
    """A way to open each tokenizer's model, and one input."""
    spec = request.param
    checkpoint = request.getfixturevalue(f"{spec.name}_checkpoint")
    source = write_frames("clip", moving(8, 32, 32)) if spec.modality == "video" else write_wav("a.wav", seconds=0.7)

    def opened(**options):
        return open_model(spec, checkpoint=checkpoint, **options)

    return opened, lambda: [*opened().items(source_at(".", str(source)))].pop().data


@each_path
def test_fp32_stays_exact_wherever_tf32_is_allowed(case, path):
    opened, data = case
    model = opened(path=path)
    verifier, encoder, given = Verifier(model), model.encoder(), data()
    expected = verifier.expected(given)

    with Tf32() as mode:
        (actual,) = encoder.encode([given])

    assert (mode.rounded, model.exact_gate.fault(verifier.compare(expected, actual))) == (0, None)


def test_a_trace_as_it_was_saved_would_fail_the_gate_in_tf32(cosmos_checkpoint):
    model = open_model(COSMOS, checkpoint=cosmos_checkpoint)
    verifier, frames = Verifier(model), np.stack(noise(8, 32, 32))
    expected = verifier.expected(frames)
    unpatched = model.reference().network
    for node in unpatched.graph.findAllNodes("aten::_convolution"):
        allowed = unpatched.graph.insertConstant(True)
        allowed.node().moveBefore(node)
        node.replaceInput(node.inputsSize() - 1, allowed)
    run = torch._C._create_function_from_graph("as_saved", unpatched.graph)
    unpatched.run = lambda video: run(unpatched.module._c, video)

    with Tf32(), exact_inference():
        (actual,) = unpatched.encode([frames])

    assert "the latents differ" in model.exact_gate.fault(verifier.compare(expected, actual))


def test_the_scripts_own_bf16_run_keeps_the_trace_as_it_was_saved(cosmos_checkpoint, monkeypatch):
    load = cosmos_reference.load_jit
    monkeypatch.setattr(cosmos_reference, "load_jit", lambda path, device: load(path, torch.device("cpu")))

    encoder = cosmos_reference.ReferenceEncoder(cosmos_checkpoint / "encoder.jit", SECOND_GPU, torch.bfloat16)

    assert {list(node.inputs())[-1].toIValue() for node in encoder.graph.findAllNodes("aten::_convolution")} == {True}


def test_a_full_gpu_is_not_taken_for_a_damaged_trace(cosmos_checkpoint, monkeypatch):
    def load(file, map_location, load=torch.jit.load):
        if map_location.type == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
        return load(file)

    monkeypatch.setattr(torch.jit, "load", load)
    model = open_model(COSMOS, checkpoint=cosmos_checkpoint)
    vars(model)["device"] = SECOND_GPU

    with pytest.raises(OutOfMemory, match="loading on cuda:1 failed: CUDA out of memory"):
        model.reference()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    with pytest.raises(MtkError, match="loading on cuda:1 failed: CUDA out of memory"):
        CosmosDecoder(COSMOS.find_decoder(model.settings, HubClient()), GpuSettings(device="cuda:1"), "reference")


@pytest.mark.parametrize(
    "text",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuFFT error: CUFFT_INTERNAL_ERROR",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_each_librarys_words_for_a_full_gpu_are_known(text, cosmos_checkpoint):
    with pytest.raises(OutOfMemory), open_model(COSMOS, checkpoint=cosmos_checkpoint).explained("encoding"):
        raise RuntimeError(text)


@pytest.fixture
def old_driver(monkeypatch):
    """NVML counts a GPU, and CUDA does not start."""

    def start(*_):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update it.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start)
    monkeypatch.delenv("MTK_GPU_DEVICE", raising=False)
    devices._warn_once.cache_clear()


@pytest.mark.usefixtures("old_driver")
def test_with_an_old_driver_auto_warns_and_cuda_is_refused(mtk, mimi_checkpoint):
    command = "mimi", "encode", write_wav("a.wav", seconds=0.2), "--checkpoint", mimi_checkpoint, "--device"

    auto, cuda, doctor = mtk(*command, "auto"), mtk(*command, "cuda"), mtk("doctor")

    assert (auto.code, cuda.code, doctor.code) == (0, 2, 0)
    assert all("driver on your system is too old" in text for text in (auto.err, cuda.err, doctor.out))


@pytest.mark.usefixtures("old_driver", "quick_engines")
def test_engine_sizing_takes_its_lock_with_an_old_driver(nvidia):
    with device_lock_for(settings := EngineSettings(), open_tools(settings)):
        assert is_locked(Path(tempfile.gettempdir(), "mtk-device-GPU%200"))


def test_a_trace_is_never_optimized(cosmos_checkpoint):
    encoder = open_model(COSMOS, checkpoint=cosmos_checkpoint).reference()

    for _ in range(3):
        encoder.encode([np.stack(noise(8, 32, 32))])
        assert "prim::profile" not in str(torch.jit.last_executed_optimized_graph())


@each_path
def test_a_callers_autocast_changes_nothing(case, path):
    opened, data = case
    (expected,) = opened(path=path).encoder().encode([data()])

    with torch.autocast("cpu", torch.bfloat16):
        (actual,) = opened(path=path).encoder().encode([data()])

    np.testing.assert_array_equal(actual.latents, expected.latents)


def test_cudnn_attention_is_off_only_while_a_model_runs():
    with exact_inference():
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_tf32_is_off_during_inference_and_restored_after():
    before = torch.backends.cudnn.conv.fp32_precision

    with exact_inference():
        assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"

    assert torch.backends.cudnn.conv.fp32_precision == before != "ieee"


@pytest.mark.parametrize(("path", "precision"), [("fast", "fp32"), ("fast", "bf16"), ("reference", "fp32")])
def test_an_encoder_keeps_every_tensor_on_its_gpu(case, path, precision):
    opened, data = case
    (expected,) = opened().encoder().encode([data()])
    model, batch = opened(path=path, precision=precision, kernel="plain"), [data(), data()]
    vars(model)["device"] = SECOND_GPU

    with fake_gpu():
        results = list(model.encoder().network.encode(batch))

    assert [result.ids.shape for result in results] == [expected.ids.shape] * 2


@pytest.mark.parametrize(("spec", "item"), [(MIMI, Row), (WHISPERVQ, np.array)], ids=["mimi", "whispervq"])
def test_the_same_audio_takes_as_many_launches_in_128_clips_as_in_4(spec, item, request):
    model = open_model(spec, checkpoint=request.getfixturevalue(f"{spec.name}_checkpoint"), kernel="plain")
    vars(model)["device"] = SECOND_GPU
    audio, counts = np.zeros(512 * model.samples_per_id, np.float32), []

    with fake_gpu():
        encoder = model.encoder().network
        for clips in (4, 128):
            with Operations() as operations:
                encoder.encode(list(map(item, np.split(audio, clips))))
            counts.append(operations.count)

    assert counts[0] == counts[1] > 100


@pytest.mark.parametrize("decoder", [FastDecoder, cosmos_reference.ReferenceDecoder])
def test_a_cosmos_decoder_keeps_every_tensor_on_its_gpu(cosmos_checkpoint, decoder):
    with fake_gpu():
        frames = decoder(cosmos_checkpoint / "decoder.jit", SECOND_GPU, torch.float32).decode(np.zeros((2, 2, 3), int))

    assert frames.shape == (9, 32, 48, 3)


@pytest.mark.parametrize("decoder", [MimiDecoder, FastMimiDecoder])
def test_a_mimi_decoder_keeps_every_tensor_on_its_gpu(mimi_checkpoint, decoder):
    with fake_gpu():
        blocks = list(decoder(mimi_checkpoint, SECOND_GPU).decode(np.zeros((60, 2), int)))

    assert [len(block) for block in blocks] == [50 * 1920, 10 * 1920]


def test_the_qwen3_decoder_keeps_every_tensor_on_its_gpu(codec_checkpoint):
    config = CodecConfig.read(codec_checkpoint / "speech_tokenizer/config.json")
    decoder = Qwen3Decoder(config).requires_grad_(False)

    with fake_gpu():
        audio = decoder.to(SECOND_GPU).decode(np.zeros((5, config.decoder_config.num_quantizers), int), chunk=3)

    assert audio.shape == (5 * config.hop,)


def test_a_tensor_left_on_the_cpu_is_caught(whispervq_checkpoint):
    model = open_model(WHISPERVQ, checkpoint=whispervq_checkpoint, kernel="plain")
    vars(model)["device"] = SECOND_GPU

    with fake_gpu():
        encoder = model.encoder().network
        encoder.positions = encoder.positions.cpu()
        with pytest.raises(RuntimeError, match="cpu and cuda:1"):
            encoder.encode([np.zeros(8000, np.float32)])
