from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from mtk_assets import InputError
from mtk_assets.media.video import read_video
from mtk_assets.media.writing import CODECS, write_video

COLOURS = [(220, 30, 30), (30, 220, 30), (30, 30, 220), (0, 0, 0), (255, 255, 255)]
FRAMES = [np.full((32, 48, 3), colour, np.uint8) for colour in COLOURS]


@pytest.mark.parametrize("suffix", CODECS)
def test_a_video_reads_back_with_its_times_and_colours(suffix):
    write_video(path := Path(f"new/take 1:2{suffix.upper()}"), FRAMES, 10)

    frames = list(read_video(path))
    assert [(frame.time, frame.notes) for frame in frames] == [(Fraction(n, 10), ()) for n in range(5)]
    np.testing.assert_allclose([np.asarray(frame.image()) for frame in frames], FRAMES, atol=4)


def test_a_failure_half_way_leaves_the_old_file():
    def frames():
        yield from FRAMES
        raise InputError("ids", "are damaged.")

    Path("clip.mp4").write_text("old")

    with pytest.raises(InputError):
        write_video(Path("clip.mp4"), frames(), 30)

    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("clip.mp4", "old")]
