import av
import numpy as np
import psutil
import pytest

from mtk_assets.media import video
from mtk_assets.media.video import RgbConverter


@pytest.fixture(autouse=True)
def nothing_tried_yet():
    video._padding_changes_nothing.cache_clear()
    yield
    video._padding_changes_nothing.cache_clear()


def noisy_frame(width, height, pix_fmt="yuv420p", colorspace=1):
    frame = av.VideoFrame(width, height, pix_fmt)
    frame.colorspace = colorspace
    for seed, plane in enumerate(frame.planes, start=1):
        plane.update(np.random.default_rng(seed).bytes(plane.buffer_size))
    return frame


def as_ffmpeg_does(frame):
    graph, size = av.filter.Graph(), f"{frame.width}x{frame.height}"
    kind = {"video_size": size, "pix_fmt": frame.format.name, "colorspace": str(frame.colorspace)}
    steps = [graph.add("scale", "flags=bicubic"), graph.add("format", "rgb24"), graph.add("buffersink")]
    graph.link_nodes(graph.add("buffer", time_base="1/30", **kind), *steps).configure()
    graph.push(frame)
    return graph.pull().to_ndarray()


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuvj420p", "yuv444p"])
@pytest.mark.parametrize("colorspace", [1, 2, 9])
def test_frames_of_any_size_have_the_pixels_of_rgb24(pix_fmt, colorspace):
    convert = RgbConverter()
    for size in [(64, 48), (854, 480), (50, 34), (51, 33), (2, 2)]:
        frame = noisy_frame(*size, pix_fmt, colorspace)

        assert np.array_equal(convert(frame), as_ffmpeg_does(frame))


def test_where_ffmpeg_has_other_code_for_rgb0_it_is_not_used(monkeypatch):
    graph, frame = video._graph, noisy_frame(64, 48)
    monkeypatch.setattr(video, "_graph", lambda kind, output: graph(kind, output.replace("rgb0", "bgr0")))

    assert np.array_equal(RgbConverter()(frame), as_ffmpeg_does(frame))


def test_an_image_keeps_its_pixels_and_then_frees_them():
    convert, first, other = RgbConverter(), noisy_frame(1280, 720), noisy_frame(1280, 720)
    other.planes[0].update(bytes(other.planes[0].buffer_size))
    kept, before = convert(first), psutil.Process().memory_info().rss

    for _ in range(100):
        convert(other)

    assert psutil.Process().memory_info().rss - before < 100 << 20
    assert np.array_equal(kept, as_ffmpeg_does(first))
