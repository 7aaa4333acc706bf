"""The pipeline's text and the reading of its log, on the real gst-launch-1.0 with stock elements for NVIDIA's."""

import shutil
import subprocess
from pathlib import Path

import pytest

from mtk_assets.engine.backends import deepstream
from mtk_assets.engine.backends.tools import DeepStream
from mtk_assets.engine.clip import open_clip
from mtk_assets.errors import MtkError
from tests.support.engine_builders import write_clip

LAUNCH, INSPECT = shutil.which("gst-launch-1.0"), shutil.which("gst-inspect-1.0")
FRAMES = 40

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not LAUNCH, reason="needs GStreamer, with its bad and libav plugins"),
]


@pytest.fixture(scope="module", autouse=True)
def _stock_elements():
    for element in ("h264parse", "avdec_h264", "compositor", "qtdemux"):
        if subprocess.run([INSPECT, element], capture_output=True).returncode:
            pytest.skip(f"GStreamer has no {element}")


def launched(path, streams=3, config=Path("config.txt"), infer="identity", decoder="avdec_h264"):
    """Only NVIDIA's elements and their properties are replaced. A compositor also makes one buffer of N."""
    stock = {"nvv4l2decoder": decoder, "nvstreammux": "compositor", "nvinfer": infer, f"batch-size={streams}": ""}
    arguments = []
    for argument in deepstream.command(open_clip(Path(path).absolute()), streams, [], config):
        if argument.startswith("config-file-path="):  # as the element's name, which its log lines then show
            arguments.append(argument.replace("config-file-path", "name", 1))
        else:
            arguments += stock[argument].split() if argument in stock else [argument]
    return DeepStream(LAUNCH).launch(arguments, idle_timeout=60)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mov", "clip.mkv"])
@pytest.mark.parametrize(("codec", "decoder"), [("libx264", "avdec_h264"), ("libx265", "avdec_h265")])
def test_each_kind_of_clip_gives_one_batch_for_each_frame(name, codec, decoder):
    done = launched(write_clip(name, FRAMES, codec), decoder=decoder)

    assert deepstream.judge(done, 3, FRAMES).fault is None
    assert done.out.count("last-message = chain") in (FRAMES, FRAMES + 1)  # Matroska rounds times to milliseconds


def test_the_rate_cannot_exceed_what_the_slowest_element_allows():
    run = deepstream.judge(launched(write_clip("clip.mp4", FRAMES), infer="identity sleep-time=20000"), 3, FRAMES)

    assert 0 < run.fps < 50 * 1.1  # the first batch is through before the clock starts


def test_decoding_alone_is_a_pipeline_too():
    assert deepstream.judge(launched(write_clip("clip.mp4", FRAMES), config=None), 3, FRAMES).fps > 0


def test_awkward_paths_arrive_as_they_are():
    folder = Path('R&D "new" it\'s! é\\a=b,c').absolute()
    folder.mkdir()

    done = launched(write_clip(folder / "my clip: 1.mp4", FRAMES), config=folder / "config.txt")

    assert deepstream.judge(done, 3, FRAMES).fault is None
    assert f"GstIdentity:{folder / 'config.txt'}.GstPad:src" in done.out


@pytest.mark.parametrize(
    ("infer", "cause"),
    [("identity error-after=10", "Failed after iterations"), ("identity eos-after=21", "only 20 of 40 batches")],
)
def test_a_run_that_fails_or_ends_early_has_no_rate(infer, cause):
    run = deepstream.judge(launched(write_clip("clip.mp4", FRAMES), infer=infer), 3, FRAMES)

    assert (run.fps, cause in run.fault) == (0, True)


def test_a_missing_element_is_a_wrong_set_up():
    with pytest.raises(MtkError, match='no element "nosuchdecoder"'):
        deepstream.judge(launched(write_clip("clip.mp4", FRAMES), decoder="nosuchdecoder"), 3, FRAMES)

    assert (DeepStream(LAUNCH).lacks("nosuchdecoder"), DeepStream(LAUNCH).lacks("queue")) == (True, False)
